"""Passes over weighted rows, and the Gram matrix."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_batching import custom_vmap
from jaxtyping import Array, Float

from .._backend.schedule import for_cpu, in_chunks, pieces
from .._base.rows import Rows

# The most numbers of one data set that are widened to float64 at once. A GPU's products need more.
_BLOCK, _GPU_BLOCK = 2**21, 2**27
_MAX_FUSED_COLUMNS, _MAX_FUSED_ROWS = 9, 4096
_MAX_SERIAL_ROWS, _PIECE_ROWS, _SHARES = 128, 4096, 4  # on a GPU
_MAX_CPU_FUSED_COLUMNS, _MAX_TRANSPOSED_ROWS = 5, 2048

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
    n, d, k = rows.sizes

    def in_blocks(products: Callable[[Array, Array], Gram], most: int, rows: Rows) -> Gram:
        add = lambda total, X, Y: jax.tree.map(jnp.add, total, products(X, Y))
        return fold(add, (jnp.zeros((d, d)), jnp.zeros((d, k)), jnp.zeros(k)), rows, most)

    if for_cpu.value:
        if is_tiny(n, d, k) and d > 0 and d + k <= _MAX_CPU_FUSED_COLUMNS:
            return in_blocks(_fused_apart, _BLOCK, rows)
        short = n <= _MAX_TRANSPOSED_ROWS and k <= d
        return in_blocks(_one_product if short else _products, _BLOCK, rows)
    if is_tiny(n, d, k):
        sums = _sums_by_two_threads if 1 < n <= _MAX_SERIAL_ROWS else _sums
        # The signs cancel. Without them, XLA reads all of a float64 X again for each column.
        return in_blocks(lambda X, Y: _fused(sums, -X, -Y), _BLOCK, rows)
    # A GPU's products want much work at once, but a float64 copy must not outweigh narrower data.
    # `preferred_element_type` would spare the copy, but XLA then rounds the operands to TF32.
    if rows.X.dtype == jnp.float64:
        return in_blocks(_side_by_side, _GPU_BLOCK, rows)
    most = min(max(n * (d + k) // _SHARES, _BLOCK), _GPU_BLOCK)
    return _by_shares(partial(in_blocks, _side_by_side, most))(rows)


def _by_shares(function: Callable[[Rows], Gram]) -> Callable[[Rows], Gram]:
    """Under `vmap`, give `function` a share of the members at a time."""
    wrapped = custom_vmap(function)

    @wrapped.def_vmap
    def rule(size: int, batched: list[Rows], rows: Rows) -> tuple[Gram, tuple[bool, ...]]:
        mapped = batched[0]
        differ = any((mapped.X, mapped.weights, mapped.mask, mapped.counts))  # or X'WX is shared
        axes = jax.tree.map(lambda b: 0 if b else None, mapped)
        batch = jax.vmap(function, [axes], (0 if differ else None, 0, 0))
        route = lambda take: batch(jax.tree.map(lambda a, b: take(a) if b else a, rows, mapped))
        count = min(_SHARES, 1 + rows.X.size // _BLOCK) if mapped.X else 1
        return in_chunks(route, size, math.ceil(size / count)), (differ, True, True)

    return wrapped


def _products(X: Float[Array, "N D"], Y: Float[Array, "N K"]) -> Gram:
    inner = partial(jnp.einsum, "ni,nj->ij")
    return inner(X, X), inner(X, Y), (Y * Y).sum(0)


def _transposed(X: Float[Array, "N D"], Y: Float[Array, "N K"]) -> Gram:
    """`_products` from a transposed copy, since only that layout gets XLA's fast CPU product."""
    both = lax.optimization_barrier(jnp.vstack([X.T, Y.T])) @ X
    return both[: X.shape[1]], both[X.shape[1] :].T, (Y * Y).sum(0)


_one_product = custom_vmap(_transposed)


@_one_product.def_vmap
def _one_product_each(
    size: int, batched: list[bool], X: Array, Y: Array
) -> tuple[Gram, tuple[bool, ...]]:
    """Members that share X keep X'X apart, so that they share its factor too."""
    x_axis, y_axis = (0 if mapped else None for mapped in batched)
    products = _transposed if batched[0] else _products
    return jax.vmap(products, (x_axis, y_axis), (x_axis, 0, 0))(X, Y), (batched[0], True, True)


def _side_by_side(X: Float[Array, "N D"], Y: Float[Array, "N K"]) -> Gram:
    """`_products` as a batch of pieces, which fills a GPU and keeps each sum short."""
    n, d = X.shape
    count, length = pieces(n, max(_PIECE_ROWS, 8 * d))
    padded = (jnp.pad(a, ((0, count * length - n), (0, 0))) for a in (X, Y))
    parts = jax.vmap(_products)(*(a.reshape(count, length, a.shape[1]) for a in padded))
    return jax.tree.map(lambda a: a.sum(0), parts)


def _fused(
    sums: Callable[[list[Array]], list[Array]], X: Float[Array, "N D"], Y: Float[Array, "N K"]
) -> Gram:
    """All the sums in one loop that reads each row once. Tiny matrix products are far slower."""
    d, columns = X.shape[1], [a[:, j] for a in (X, Y) for j in range(a.shape[1])]
    left, right = np.triu_indices(len(columns))
    place = np.zeros((len(columns), len(columns)), int)
    place[left, right] = place[right, left] = range(len(left))
    G = jnp.stack(sums([columns[i] * columns[j] for i, j in zip(left, right)]))[place]
    return G[:d, :d], G[:d, d:], G.diagonal()[d:]


def _fused_apart(X: Float[Array, "N D"], Y: Float[Array, "N K"]) -> Gram:
    """`_fused` with a loop of its own for X'X, which the members of a batch may share."""
    d, k = X.shape[1], Y.shape[1]
    sums = jnp.stack(_sums([a * y for y in Y.T for a in (*X.T, y)])).reshape(k, d + 1).T
    return _fused(_sums, X, Y[:, :0])[0], sums[:d], sums[d]


def _sums(terms: list[Array]) -> list[Array]:
    return lax.reduce(terms, [0.0] * len(terms), _add, (0,))


def _sums_by_two_threads(terms: list[Array]) -> list[Array]:
    """The even and the odd rows as two windows, each of which XLA gives to one thread of a GPU.

    It shares a reduction among 32 threads, which take longer to combine short sums than to do them.
    """
    half, odd = divmod(len(terms[0]), 2)
    zeros, window = [0.0] * len(terms), [half + odd]
    halves = lax.reduce_window(terms, zeros, _add, window, [1], [(0, odd)], window_dilation=[2])
    return [a[0] + a[1] for a in halves]


def _add(left: Sequence[Array], right: Sequence[Array]) -> list[Array]:
    return list(map(lax.add, left, right))


def fold(step: Callable[[T, Array, Array], T], state: T, rows: Rows, most: int | None = None) -> T:
    """Thread `state` through `step(state, X, Y)` for blocks of the weighted rows."""
    n, d, k = rows.sizes
    count, length = pieces(n, max((most or _BLOCK) // (d + k), 4 * d))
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
