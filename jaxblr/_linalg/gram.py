"""Passes over weighted rows, and the Gram matrix."""

from collections.abc import Callable
from functools import partial
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from .._backend.schedule import pieces
from .._base.rows import Rows

_BLOCK = 2**21  # the most numbers of one data set that are widened to float64 at once
_MAX_FUSED_COLUMNS, _MAX_FUSED_ROWS = 9, 4096
_MAX_GATHERED_COLUMNS = 40

T = TypeVar("T")
U = TypeVar("U")
Gram = tuple[Float[Array, "D D"], Float[Array, "D K"], Float[Array, " K"]]


def is_tiny(n: int, d: int, k: int) -> bool:
    """Whether the Gram matrix of these sizes is summed entry by entry."""
    return d + k <= _MAX_FUSED_COLUMNS and n <= _MAX_FUSED_ROWS


def gram(rows: Rows) -> Gram:
    """X'WX, X'WY and the diagonal of Y'WY."""

    def of_outputs(y: Array) -> tuple[Array, tuple[Array, Array]]:
        XX, XY, YY = _gram(rows._replace(y=y))
        return XX, (XY, YY)

    sums: tuple[Array, tuple[Array, Array]] = by_outputs(of_outputs, rows)
    return sums[0], *sums[1]


def by_outputs(function: Callable[..., tuple[T, U]], rows: Rows, *others: Array) -> tuple[T, U]:
    """`function(y, *others)`, for a block of outputs at a time if they are many.

    The last axis of `others` is K. The function returns what is the same for all outputs, and then
    arrays with that last axis. The blocks are wide enough to outweigh the work on X in each.
    """
    _, d, k = rows.sizes
    count, width = pieces(k, max(_BLOCK // (4 * d), 8 * d))
    if count == 1:
        return function(rows.y, *others)

    # The last block overlaps its neighbour, since dynamic slices stay in bounds.
    @jax.jit
    def block(start: Array) -> tuple[T, U]:
        return function(*(lax.dynamic_slice_in_dim(a, start, width, -1) for a in (rows.y, *others)))

    def step(i: Array, results: tuple[T, U]) -> tuple[T, U]:
        common, part = block(i * width)
        put = partial(lax.dynamic_update_slice_in_dim, start_index=i * width, axis=-1)
        return common, jax.tree.map(put, results[1], part)

    common, part = jax.eval_shape(block, 0)
    whole = jax.tree.map(lambda a: jnp.zeros((*a.shape[:-1], k), a.dtype), part)
    return lax.fori_loop(0, count, step, (jax.tree.map(jnp.zeros_like, common), whole))


def _gram(rows: Rows) -> Gram:
    _, d, k = rows.sizes
    if is_tiny(*rows.sizes):
        return _in_blocks(_fused, rows)
    if d + k > _MAX_GATHERED_COLUMNS:
        return _in_blocks(_products, rows)
    return lax.platform_dependent(rows, cpu=partial(_in_blocks, _products), default=_gathered)


def _in_blocks(products: Callable[[Array, Array], Gram], rows: Rows) -> Gram:
    _, d, k = rows.sizes
    add = lambda total, X, Y: jax.tree.map(jnp.add, total, products(X, Y))
    return fold(add, (jnp.zeros((d, d)), jnp.zeros((d, k)), jnp.zeros(k)), rows)


def _gathered(rows: Rows) -> Gram:
    """Each pair of columns as one sum. A GPU's matrix product needs a float64 copy of the rows."""
    _, d, k = rows.sizes
    sides = (rows._replace(X=rows.X[:, i]).weighted()[0] for i in np.triu_indices(d))
    XX = _symmetric(jnp.multiply(*sides).sum(0), d)
    i, j = np.divmod(np.arange(d * k), k)
    XY = jnp.multiply(*rows._replace(X=rows.X[:, i], y=rows.Y[:, j]).weighted()).sum(0)
    return XX, XY.reshape(d, k), (rows.weighted()[1] ** 2).sum(0)


def _symmetric(upper: Float[Array, " P"], d: int) -> Float[Array, "D D"]:
    place, (left, right) = np.zeros((d, d), int), np.triu_indices(d)
    place[left, right] = place[right, left] = range(len(upper))
    return upper[place]


def _products(X: Float[Array, "N D"], Y: Float[Array, "N K"]) -> Gram:
    inner = partial(jnp.einsum, "ni,nj->ij")
    return inner(X, X), inner(X, Y), (Y * Y).sum(0)


def _fused(X: Float[Array, "N D"], Y: Float[Array, "N K"]) -> Gram:
    """All the sums in one loop that reads each row once. Tiny matrix products are far slower."""
    d, columns = X.shape[1], [a[:, j] for a in (X, Y) for j in range(a.shape[1])]
    left, right = np.triu_indices(len(columns))
    terms = [columns[i] * columns[j] for i, j in zip(left, right)]
    sums = lax.reduce(terms, [0.0] * len(terms), lambda a, b: list(map(lax.add, a, b)), (0,))
    G = _symmetric(jnp.stack(sums), len(columns))
    return G[:d, :d], G[:d, d:], G.diagonal()[d:]


def fold(step: Callable[[T, Array, Array], T], state: T, rows: Rows) -> T:
    """Thread `state` through `step(state, X, Y)` for blocks of the weighted rows."""
    n, d, k = rows.sizes
    count, length = pieces(n, max(_BLOCK // (d + k), 4 * d))
    if count == 1:
        return step(state, *rows.weighted())

    # XLA may transpose a whole matrix to suit the loop's body, which it cannot do to a vector.
    flat = jax.tree.map(jnp.ravel, rows)

    def body(i: Array, state: T) -> T:
        # The last block overlaps the one before, so mask the rows that were already counted.
        start = jnp.minimum(i * length, n - length)
        block = jax.tree.map(partial(_rows_from, start, length), rows, flat)
        new = block.live() & (start + jnp.arange(length) >= i * length)
        return step(state, *(block._replace(mask=new) if n % length else block).weighted())

    return lax.fori_loop(0, count, body, state)


def _rows_from(start: Array, length: int, like: Array, flat: Array) -> Array:
    width = like.size // len(like)
    return lax.dynamic_slice_in_dim(flat, start * width, length * width).reshape(
        -1, *like.shape[1:]
    )
