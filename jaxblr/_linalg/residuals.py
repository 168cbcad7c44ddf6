"""Residuals that keep their digits when y and X w nearly cancel."""

from functools import partial

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from .._base.rows import Rows


def residuals(
    rows: Rows, w: Float[Array, "*G D K"], ids: Int[Array, " N"] | None = None
) -> Float[Array, "N K"]:
    """The weighted Y - X w, with about 19 more bits than float64 gives it, and no derivative.

    X w is written as A B, where each entry of A has the size of its term. The leading parts of A
    and B have so few bits that their product is exact, and what they leave is small. With `ids`,
    each row has the weights of its group.
    """
    rows, w = lax.stop_gradient((rows, w))
    X, Y = rows._replace(weights=None, mask=rows.live()).weighted()
    unit = lax.reduce_precision(abs(w).max(-1), exponent_bits=11, mantissa_bits=0)  # a power of 2
    A = X * (unit if ids is None else unit.at[ids].get(mode="clip"))
    B = w / jnp.where(unit == 0, 1, unit)[..., None]
    A1, B1 = _leading(A, -1), _leading(B, -2)
    times = jnp.matmul if ids is None else partial(times_by_group, ids)
    e = (Y - times(A1, B1)) - (times(A1, B - B1) + times(A - A1, B))
    return e * jnp.sqrt(rows.precisions())[:, None]


def _leading(a: Float[Array, "..."], axis: int) -> Float[Array, "..."]:
    """Round to a common grid along the axis, whose step is about 2⁻¹⁹ of the largest entry."""
    large = 2.0**34 * abs(a).max(axis, keepdims=True)
    return (a + large) - large


def times_by_group(
    ids: Int[Array, " N"], A: Float[Array, "N D"], B: Float[Array, "G D M"]
) -> Array:
    """Each row of A times the matrix of its group."""
    return (A[..., None] * B.at[ids].get(mode="clip")).sum(1)
