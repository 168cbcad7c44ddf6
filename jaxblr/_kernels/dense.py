"""Linear algebra for any number of features: matrix products and LAPACK or cuSOLVER.

It has the interface of `unrolled`.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_batching import custom_vmap
from jaxtyping import Array, Float

from . import unrolled
from .rows import Rows, fold
from .schedule import budget, pieces

_PROBES = 4
MAX_FUSED_COLUMNS = 9
MAX_TRANSPOSED_ROWS = 64  # per feature
_OLD_JAX = jax.__version_info__ < (0, 11, 2)

# jaxlib 0.10 spreads a batched LAPACK call of this many operations over XLA's threads and blocks
# one of them until the rest finish. A few such calls at once block them all, for ever.
_THREADED_WORK = 200_000 if _OLD_JAX else 2**62

xp = jnp

Gram = tuple[Float[Array, "D D"], Float[Array, "D K"], Float[Array, " K"]]


def unpack(a: Float[Array, "..."], ndim: int | None = None) -> Float[Array, "..."]:
    return a


def pack(a: Float[Array, "..."]) -> Float[Array, "..."]:
    return a


def gram(rows: Rows, cpu: bool, shared: bool) -> Gram:
    """X'WX, X'WY and the diagonal of Y'WY."""
    (n, d), k = rows.X.shape, rows.Y.shape[1]
    return _gram(rows, block_length(n, d + k, cpu, shared), cpu)


def block_length(n: int, width: int, cpu: bool, shared: bool) -> int:
    """How many of N rows to widen at once. With 0, a fused loop reads them without a copy."""
    if cpu and not shared and width <= MAX_FUSED_COLUMNS and n > unrolled.MAX_ROWS:
        return 0  # a matrix product is slow on a few long columns
    return min(max(budget(cpu) // width, 1024), 8192 if cpu else budget(cpu))


_inner = partial(jnp.einsum, "ni,nj->ij")


def _products(X: Float[Array, "N D"], Y: Float[Array, "N K"], cpu: bool) -> Gram:
    if cpu and _OLD_JAX and len(X) <= MAX_TRANSPOSED_ROWS * X.shape[1]:
        # jaxlib 0.10 sends only this layout to its fast library. Longer copies cost too much.
        columns = lax.optimization_barrier(X.T)
        return jnp.inner(columns, columns), columns @ Y, (Y * Y).sum(0)
    return _inner(X, X), _inner(X, Y), (Y * Y).sum(0)


def _fused(rows: Rows) -> Gram:
    """Sum stretches of rows side by side, which bounds the rounding and occupies all cores."""
    count, _ = pieces(len(rows.X), unrolled.MAX_ROWS)
    length = len(rows.X) // count
    stretches = jax.tree.map(lambda a: a[: count * length].reshape(count, -1, *a.shape[1:]), rows)
    rest = jax.tree.map(lambda a: a[count * length :], rows)
    each = jax.vmap(lambda rows: tuple(map(unrolled.pack, unrolled.gram(rows, True, False))))
    X, Y = rest.weighted()
    return jax.tree.map(lambda a, b: a.sum(0) + b, each(stretches), _products(X, Y, cpu=False))


@partial(jax.custom_jvp, nondiff_argnums=(1, 2))
def _gram(rows: Rows, block: int, cpu: bool) -> Gram:
    if block == 0:
        return _fused(rows)
    d, k = rows.X.shape[1], rows.Y.shape[1]
    zeros = jnp.zeros((d, d)), jnp.zeros((d, k)), jnp.zeros(k)
    add = lambda total, X, Y: jax.tree.map(jnp.add, total, _products(X, Y, cpu))
    return fold(add, zeros, rows, block)


@_gram.defjvp
def _gram_jvp(block: int, cpu: bool, primals: Any, tangents: Any) -> Any:
    # Transposing the loop over blocks would write a whole gradient for each of them.
    (X, Y), (dX, dY) = jax.jvp(Rows.weighted, primals, tangents)
    half = _inner(X, dX)  # by symmetry, one large product serves for two
    return _gram(*primals, block, cpu), (
        half + half.T,
        _inner(dX, Y) + _inner(X, dY),
        2 * (Y * dY).sum(0),
    )


def _without_threads(function: Callable[..., Array]) -> Callable[..., Array]:
    """Make `function(A, *B)` run its batches on a CPU in pieces too small to be threaded."""

    @custom_vmap
    def wrapped(*args: Array) -> Array:
        *batch, rows, columns = args[-1].shape
        piece = max(1, (_THREADED_WORK - 1) // max(1, rows * rows * columns))
        if math.prod(batch) <= piece:
            return function(*args)

        def in_pieces(*args: Array) -> Array:
            flat = [a.reshape(-1, *a.shape[-2:]) for a in args]
            results = lax.map(lambda a: function(*a), flat, batch_size=piece)
            return results.reshape(*batch, *results.shape[1:])

        return lax.platform_dependent(*args, cpu=in_pieces, default=function)

    @wrapped.def_vmap
    def rule(size: int, batched: list[bool], *args: Array) -> tuple[Array, bool]:
        if not batched[0]:  # one matrix: the batch becomes more right-hand sides
            A, B = args[0], jnp.moveaxis(args[1], 0, -1)
            solved = wrapped(A, B.reshape(*B.shape[:-2], B.shape[-2] * size))
            return jnp.moveaxis(solved.reshape(B.shape), -1, 0), True
        return wrapped(*(a if b else lax.broadcast(a, [size]) for a, b in zip(args, batched))), True

    return wrapped


_cholesky = _without_threads(lambda A: jnp.linalg.cholesky(A.mT, symmetrize_input=False).mT)
triangularize = _without_threads(lambda A: jnp.linalg.qr(A, mode="r"))
# LAPACK reads by columns, so the transposed problem needs no copies.
_solves = [
    _without_threads(
        lambda R, B, t=t: lax.linalg.triangular_solve(R.mT, B.mT, lower=True, transpose_a=t).mT
    )
    for t in (False, True)
]


@jax.custom_jvp
def cholesky(A: Float[Array, "D D"]) -> Float[Array, "D D"]:
    """The upper triangular R with R'R = A."""
    return _cholesky(A)


@cholesky.defjvp
def _cholesky_jvp(primals: Any, tangents: Any) -> Any:
    R = cholesky(*primals)
    M = solve(R, solve(R, tangents[0], transposed=True).T, transposed=True)
    return R, ((jnp.triu(M) + jnp.triu(M, 1)) / 2) @ R


def solve(
    R: Float[Array, "D D"], B: Float[Array, "D M"], transposed: bool = False
) -> Float[Array, "D M"]:
    """Solve R x = B, or R'x = B, for upper triangular R, whose tangent need not be so."""
    return lax.custom_linear_solve(
        lambda x: (R.T if transposed else R) @ x,
        B,
        solve=lambda _, b: _solves[transposed](R, b),
        transpose_solve=lambda _, b: _solves[not transposed](R, b),
    )


def log_det(R: Float[Array, "D D"]) -> Float[Array, ""]:
    return jnp.log(R.diagonal()).sum()


def variances(R: Float[Array, "D D"], solve: Callable[..., Array] = solve) -> Float[Array, " D"]:
    """An estimate of the diagonal of the inverse of R'R, from a few fixed random draws."""
    rng, shape = np.random.RandomState(0), (len(R), _PROBES)
    probes = rng.choice([-1, 1], shape) * rng.uniform(0.5, 1.5, shape)
    draws = solve(lax.stop_gradient(R), jnp.asarray(probes))
    return (draws * draws).mean(1)
