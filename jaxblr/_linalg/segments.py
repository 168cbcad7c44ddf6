"""The triangular form of each group of rows, for rows in any order and with no padding."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int

from .._base.rows import Rows
from .householder import Triangle


def triangularize(rows: Rows, ids: Int[Array, " N"], groups: int, tolerance: float) -> Triangle:
    """By modified Gram-Schmidt, which gives as accurate an R as Householder reflections do."""
    d = rows.X.shape[1]
    total = partial(jax.ops.segment_sum, segment_ids=ids, num_segments=groups)
    columns = jnp.hstack(rows.weighted())
    norms = total(columns * columns)

    def eliminate(columns: Array, j: Array) -> tuple[Array, Any]:
        v, ahead = columns[:, j, None], jnp.arange(columns.shape[1]) > j
        dots = total(columns * v)
        square, norm = dots[:, j, None], norms[:, j, None]
        dependent = square <= tolerance**2 * norm
        row, step = (jnp.where(dependent, 0, dots / a) for a in (jnp.sqrt(square), square))
        columns = jnp.where(ahead, columns - v * step.at[ids].get(mode="clip"), 0)
        return columns, (row, jnp.where(dependent & (square > 0), square / norm, 0))

    columns, (top, dropped) = lax.scan(eliminate, columns, jnp.arange(d))
    top, rss = top.swapaxes(0, 1), total(columns[:, d:] ** 2)
    return Triangle(
        top[..., :d], top[..., d:], rss, norms[:, :d], norms[:, d:], dropped.sum((0, 2))
    )
