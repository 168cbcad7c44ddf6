"""Rotate the rows of [A Z] until those of A are orthogonal: the left half of an SVD."""

from typing import Any

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from .._kernels.householder import RANK_TOLERANCE
from .._kernels.lanes import batch_last, spread, total

# Up to here Jacobi's method, which is batched and keeps small columns' digits. Beyond, LAPACK.
MAX_JACOBI_ROWS = 32
_MAX_SWEEPS = 40


def orthogonalise(
    rows: Float[Array, "R D+K"], norms: Float[Array, " D"]
) -> tuple[Float[Array, "R D+K"], Bool[Array, ""]]:
    """The rotated rows, and whether nothing but rounding error was lost.

    A row of A that is rounding error, for columns of these original `norms`, becomes exactly 0.
    """
    if len(rows) <= MAX_JACOBI_ROWS:
        return _by_jacobi(rows, norms)
    U = jnp.linalg.svd(jnp.nan_to_num(rows[:, : len(norms)]), full_matrices=False)[0]
    resolved = ((norms == 0) | (norms > 1e-11 * norms.max())).all()
    return _cleaned(U.T @ rows, jnp.full_like(norms, norms.max() / 8)), resolved


def _cleaned(rows: Float[Array, "R D+K *batch"], norms: Float[Array, "D *batch"]) -> Array:
    null = total(1.0 * (abs(rows[:, : len(norms)]) > RANK_TOLERANCE * norms), 1) == 0
    return jnp.where(null[:, None] & spread(jnp.arange(rows.shape[1]) < len(norms), norms), 0, rows)


@batch_last
def _by_jacobi(rows: Float[Array, "R D+K *batch"], norms: Array) -> tuple[Array, Array]:
    def sweep(state: Any) -> Any:
        rows, _, count = state
        start = _cleaned(rows, norms), jnp.zeros_like(rows[::2, 0], bool)
        rows, pending = lax.fori_loop(1, len(rows), lambda _, s: _round(len(norms), *s), start)
        return rows, pending.any(0), count + 1

    even = jnp.concatenate([rows, jnp.zeros_like(rows[: len(rows) % 2])])
    first = even, jnp.ones_like(norms[0], bool), 0
    even, pending, _ = lax.while_loop(lambda s: s[1].any() & (s[2] < _MAX_SWEEPS), sweep, first)
    return _cleaned(even, norms)[: len(rows)], ~pending


def _round(d: int, rows: Float[Array, "R D+K *batch"], pending: Array) -> tuple[Array, Array]:
    """Make each row of the upper half orthogonal to its partner below, then change partners."""
    a, b = jnp.split(rows, 2)
    aa, bb, ab = (total(u[:, :d] * v[:, :d], 1) for u, v in [(a, a), (b, b), (a, b)])
    gap = (bb - aa) / 2
    tan = jnp.where(ab == 0, 0, ab / (gap + jnp.copysign(jnp.sqrt(gap * gap + ab * ab), gap)))
    tan, cos = tan[:, None], lax.rsqrt(1 + tan * tan)[:, None]
    a, b = cos * (a - tan * b), cos * (b + tan * a)
    seats = [a, b] if len(a) == 1 else [a[:1], b[:1], a[1:-1], b[1:], a[-1:]]
    # Convergence is quadratic, so a sweep that meets only cosines below 1e-8 leaves none.
    return jnp.concatenate(seats), pending | (ab * ab > 1e-16 * aa * bb)
