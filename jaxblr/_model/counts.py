"""Rows that stand for several copies of themselves.

A row with the count c and the weight w adds the squares of one row of weight c w. But it adds c to
the number of rows, and c log w to the sum of their log weights.
"""

import dataclasses

import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from .. import _backend
from .._backend import Operation
from .._base.pair import joined
from .._base.rows import Rows
from .._base.status import nan_unless
from . import reduction
from .summary import Data, Summary, summary_type


def as_weights(rows: Rows) -> Rows:
    """Rows without counts that have the same squares. Call it inside an operation."""
    if rows.counts is None:
        return rows
    counts, weights = _counts_and_weights(rows)
    # Two negative factors must not pass for a weight.
    return rows._replace(weights=counts * weights * nan_unless(counts >= 0), counts=None)


def tally(rows: Rows) -> tuple[Float[Array, ""], Float[Array, ""]]:
    """`Rows.tally`, with each row as often as it counts."""
    if rows.counts is None:
        return rows.tally()
    counts, log_weights = tallies(rows)
    return counts.sum(), log_weights.sum()


def tallies(rows: Rows) -> tuple[Float[Array, " N"], Float[Array, " N"]]:
    """What each row adds to `tally`."""
    if rows.counts is None:
        return rows.live().astype(jnp.float64), jnp.log(rows.precisions())
    counts, weights = _counts_and_weights(rows)
    counts = jnp.where(weights == 0, 0, counts)
    return counts, counts * jnp.log(jnp.where(weights == 0, 1, weights))


def _counts_and_weights(rows: Rows) -> tuple[Float[Array, " N"], Float[Array, " N"]]:
    """Both in float64. A row that does not exist may hold anything, so it gets a weight of 0.

    But where only a count or a weight of 0 keeps a row out, the other stays, for the derivative.
    """
    assert rows.counts is not None
    counts = rows.counts.astype(jnp.float64)
    weights = jnp.ones(len(counts)) if rows.weights is None else rows.weights.astype(jnp.float64)
    usable = (counts >= 0) & (weights >= 0) & jnp.isfinite(counts + weights)
    kept = rows.live() | (usable & rows._replace(weights=None, counts=None).live())
    return jnp.where(kept, counts, 0), jnp.where(kept, weights, 0)


def resolved(data: Data, dtype: DTypeLike) -> Data:
    """The data as the kernels take them: rows with counts become their summary."""
    if not isinstance(data, Rows) or data.counts is None:
        return data
    return (_backend.run(_SUMMARY, data, dtype=dtype),)


def _summary(rows: Rows, dtype: DTypeLike) -> Summary:
    summary = joined(reduction.summary(as_weights(rows), rows.y.shape[1:], dtype))
    count, log_weight = tally(rows)
    count *= nan_unless(jnp.isfinite(summary._count))
    return dataclasses.replace(summary, _count=count, _log_weight=log_weight)


_SUMMARY = Operation(
    _summary, lambda rows, dtype: summary_type(rows.sizes.d, rows.y.shape[1:], dtype)
)
