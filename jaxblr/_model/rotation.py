"""Rotate the rows of [A Z] until those of A are orthogonal: the left half of an SVD."""

import math
from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_batching import custom_vmap
from jaxtyping import Array, Bool, Float

from .._linalg.tiny import batch_last, spread, total
from .accuracy import RANK_TOLERANCE

# Up to this many rows we use Jacobi's method, which keeps the digits of small columns and runs
# on a whole batch at once. For more rows an ordinary SVD is faster.
MAX_JACOBI_ROWS = 32
_MAX_SWEEPS = 40
# Jacobi's method converges quadratically, so a sweep that meets no larger cosine is the last.
_SETTLED_COSINE = 1e-8
# An ordinary SVD loses the digits of a column that is smaller than this share of the largest.
RESOLVED_RANGE = 1e-11

CONSTANTS = {
    "max_jacobi_rows": MAX_JACOBI_ROWS,
    "max_sweeps": _MAX_SWEEPS,
    "settled_cosine": _SETTLED_COSINE,
    "resolved_range": RESOLVED_RANGE,
}

_Turn = tuple[Array, tuple[Array, Array], Array]  # the rows, their `_angles`, and which are pending


def orthogonalise(
    rows: Float[Array, "R D+K"], norms: Float[Array, " D"]
) -> tuple[Float[Array, "R D+K"], Bool[Array, ""]]:
    """The rotated rows, and whether the rotations settled.

    A row of A that is rounding error, for columns of these original `norms`, becomes exactly 0.
    """
    if len(rows) <= MAX_JACOBI_ROWS:
        return _by_jacobi(rows, norms)
    return _of_many_rows(rows, norms)


def _by_svd(rows: Float[Array, "R D+K"], norms: Float[Array, " D"]) -> tuple[Array, Array]:
    U = jnp.linalg.svd(jnp.nan_to_num(rows[:, : len(norms)]), full_matrices=False)[0]
    return _cleaned(U.T @ rows, jnp.full_like(norms, norms.max() / 8)), jnp.bool(True)


@custom_vmap
def _of_many_rows(rows: Float[Array, "*batch R D+K"], norms: Array) -> tuple[Array, Array]:
    """By an ordinary SVD, unless that would lose the small columns of some member.

    A GPU takes the SVDs of such matrices one at a time, so a batch there uses Jacobi's method.
    """
    by_jacobi, by_svd = _by_jacobi, _by_svd
    for _ in norms.shape[:-1]:
        by_jacobi, by_svd = jax.vmap(by_jacobi), jax.vmap(by_svd)
    graded = ((norms > 0) & (norms <= RESOLVED_RANGE * norms.max(-1, keepdims=True))).any()
    either = partial(lax.cond, graded, by_jacobi, by_svd)
    if math.prod(norms.shape[:-1]) == 1:
        return either(rows, norms)
    return lax.platform_dependent(rows, norms, cpu=either, default=by_jacobi)


@_of_many_rows.def_vmap
def _of_a_batch(
    size: int, batched: list[bool], *args: Array
) -> tuple[tuple[Array, Array], tuple[bool, bool]]:
    whole = (a if b else lax.broadcast(a, [size]) for a, b in zip(args, batched))
    return _of_many_rows(*whole), (True, True)


def _cleaned(rows: Float[Array, "R D+K *batch"], norms: Float[Array, "D *batch"]) -> Array:
    null = total(1.0 * (abs(rows[:, : len(norms)]) > RANK_TOLERANCE * norms), 1) == 0
    return jnp.where(null[:, None] & spread(jnp.arange(rows.shape[1]) < len(norms), norms), 0, rows)


@batch_last
def _by_jacobi(rows: Float[Array, "R D+K *batch"], norms: Array) -> tuple[Array, Array]:
    """Sweep over all pairs of rows until every pair is orthogonal.

    Between orthogonal rows of equal length, rounding alone decides the angle. XLA may compute a
    value anew for each use and round each copy differently, and a cosine and a tangent of different
    angles would change the rows' lengths. So the angles are the state of a loop, which XLA stores
    once. That loop has at least two rounds, since XLA would inline a single one.
    """

    def turn(_: int, state: _Turn) -> _Turn:
        rows, (tan, unsettled), pending = state
        rows = _round(rows, tan)
        return rows, _angles(rows[:, : len(norms)]), pending | unsettled

    def sweep(state: tuple[Array, Array, int]) -> tuple[Array, Array, int]:
        rows, _, count = state
        rows = _cleaned(rows, norms)
        start = rows, _angles(rows[:, : len(norms)]), jnp.zeros_like(rows[::2, 0], bool)
        rows, _, pending = lax.fori_loop(0, max(len(rows) - 1, 2), turn, start)
        return rows, pending.any(0), count + 1

    even = jnp.concatenate([rows, jnp.zeros_like(rows[: len(rows) % 2])])
    first = even, jnp.ones_like(norms[0], bool), 0
    even, pending, _ = lax.while_loop(lambda s: s[1].any() & (s[2] < _MAX_SWEEPS), sweep, first)
    return _cleaned(even, norms)[: len(rows)], ~pending


def _angles(A: Float[Array, "R D *batch"]) -> tuple[Array, Array]:
    """The tangent that makes each row of the upper half orthogonal to its partner below.

    Also returns whether the two are still far from it.
    """
    a, b = jnp.split(A, 2)
    aa, bb, ab = total(a * a, 1), total(b * b, 1), total(a * b, 1)
    gap = (bb - aa) / 2
    divisor = gap + jnp.copysign(jnp.sqrt(gap * gap + ab * ab), gap)
    return jnp.where(divisor == 0, 0, ab / divisor), ab * ab > _SETTLED_COSINE**2 * aa * bb


def _round(rows: Float[Array, "R D+K *batch"], tan: Float[Array, "pairs *batch"]) -> Array:
    """Rotate each row of the upper half with its partner below, then change partners."""
    a, b = jnp.split(rows, 2)
    tan, cos = tan[:, None], lax.rsqrt(1 + tan * tan)[:, None]
    a, b = cos * (a - tan * b), cos * (b + tan * a)
    return jnp.concatenate([a, b] if len(a) == 1 else [a[:1], b[:1], a[1:-1], b[1:], a[-1:]])
