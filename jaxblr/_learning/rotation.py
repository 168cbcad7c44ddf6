"""Rotate the rows of [A Z] until those of A are orthogonal: the left half of an SVD."""

from typing import Any

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from .._kernels.householder import RANK_TOLERANCE

# Up to here Jacobi's method, which is batched and keeps small columns' digits. Beyond, LAPACK.
MAX_JACOBI_ROWS = 32
_MAX_SWEEPS = 40


def orthogonalise(
    rows: Float[Array, "R D+K"], norms: Float[Array, " D"]
) -> tuple[Float[Array, "R D+K"], Bool[Array, ""]]:
    """The rotated rows, and whether nothing but rounding error was lost.

    A row of A that is rounding error, for columns of these original `norms`, becomes exactly 0.
    """
    r, d = len(rows), len(norms)

    def cleaned(rows: Array, negligible: Array) -> Array:
        null = (abs(rows[:, :d]) <= RANK_TOLERANCE * negligible).all(1)
        return jnp.where(null[:, None] & (jnp.arange(rows.shape[1]) < d), 0, rows)

    if r > MAX_JACOBI_ROWS:
        U = jnp.linalg.svd(jnp.nan_to_num(rows[:, :d]), full_matrices=False)[0]
        resolved = ((norms == 0) | (norms > 1e-11 * norms.max())).all()
        return cleaned(U.T @ rows, norms.max() / 8), resolved

    def sweep(state: Any) -> Any:
        rows, _, count = state
        start = cleaned(rows, norms), jnp.float64(0)
        return *lax.fori_loop(0, len(rows) - 1, lambda _, s: _round(*s, d), start), count + 1

    # Convergence is quadratic, so a sweep that meets only cosines below 1e-8 leaves none.
    first = jnp.pad(rows, ((0, r % 2), (0, 0))), jnp.float64(1), 0
    rows, _, count = lax.while_loop(lambda s: (s[1] > 1e-16) & (s[2] < _MAX_SWEEPS), sweep, first)
    return cleaned(rows, norms), count < _MAX_SWEEPS


def _round(rows: Float[Array, "R D+K"], worst: Float[Array, ""], d: int) -> tuple[Array, Array]:
    """Make each row of the upper half orthogonal to its partner below, then change partners."""
    a, b = jnp.split(rows, 2)
    aa, bb, ab = ((u[:, :d] * v[:, :d]).sum(1, keepdims=True) for u, v in [(a, a), (b, b), (a, b)])
    gap = (bb - aa) / 2
    tan = jnp.where(ab == 0, 0, ab / (gap + jnp.copysign(jnp.sqrt(gap * gap + ab * ab), gap)))
    cos = lax.rsqrt(1 + tan * tan)
    a, b = cos * (a - tan * b), cos * (b + tan * a)
    seats = [a, b] if len(a) == 1 else [a[:1], b[:1], a[1:-1], b[1:], a[-1:]]
    squared_cosine = jnp.where(ab == 0, 0, ab * ab / (aa * bb))
    return jnp.concatenate(seats), jnp.maximum(worst, squared_cosine.max())
