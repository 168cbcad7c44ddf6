"""The operations that make a summary. `cpp/model/reduction.h` has the same ones in C++."""

import dataclasses
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int

from .. import _backend
from .._backend import Kernel, Operation
from .._base.pair import Precise, joined
from .._base.rows import Rows
from .._base.status import Status, nan_unless, worst
from .._linalg import householder, segments, triangular
from .._linalg.gram import gram, is_tiny
from .._linalg.householder import Triangle
from . import accuracy, derivatives, failures
from .accuracy import RANK_TOLERANCE
from .summary import (
    Data,
    Observations,
    Summary,
    observations,
    sizes,
    stacked,
    statuses,
    summary_type,
)

_ONE: Any = np.int32(1)


class SavedSummary(NamedTuple):
    """That from which the derivatives follow."""

    R: Precise
    z: Precise
    status: Int[Array, "*G"]


Summarised = tuple[Summary, SavedSummary]


def summary(data: Data, outputs: tuple[int, ...], dtype: DTypeLike) -> Summary:
    # Merges pile up by the thousand, and with them any error, so they always use reflections.
    n, d, _ = sizes(data)
    operation = _SUMMARIZE if isinstance(data, Rows) and n > d else _MERGE
    return _backend.run(operation, data, outputs=outputs, dtype=dtype)


def as_one(data: Data) -> Summary:
    """Data of either kind as one summary, inside an operation."""
    if isinstance(data, Rows) or len(data) > 1:
        return joined(summary(data, (sizes(data).k,), jnp.float64))
    return data[0]


def summaries(
    rows: Rows, ids: Int[Array, " N"], groups: int, outputs: tuple[int, ...], dtype: DTypeLike
) -> Summary:
    ids = ids if len(ids) else ids.astype(int)
    return _backend.run(_BY_GROUP, rows, ids, groups=groups, outputs=outputs, dtype=dtype)


def merged(batch: Summary) -> Summary:
    """The summary of all the members of a batch with one axis."""
    return _backend.run(_MERGE_BATCH, batch, dtype=batch.count.dtype)


def discounted(summary: Summary, factor: Float[Array, ""]) -> Summary:
    return _backend.run(_DISCOUNT, summary, factor, dtype=summary.count.dtype)


def _by_cholesky(
    data: Rows, outputs: tuple[int, ...], dtype: DTypeLike
) -> tuple[Summarised, Bool[Array, ""]]:
    (n, d, _), (XX, XY, YY) = data.sizes, gram(data)
    R = triangular.cholesky(XX)
    z = triangular.solve(R, XY, transposed=True)
    form = Triangle(R, z, YY - (z * z).sum(0), XX.diagonal(), YY)

    limits, error = accuracy.limits(dtype, d, "summary"), accuracy.rounding(n)
    magnitude = YY + form.x_norms @ triangular.solve(R, z) ** 2
    how = accuracy.Sensitivity(form.x_norms * triangular.variances(R), magnitude, jnp.zeros(()))
    result = _stored(form, observations(data), outputs, dtype)
    usable = (result[0]._status != Status.ILL_CONDITIONED) & jnp.isfinite(result[0]._count)
    accurate = (error * magnitude <= limits.cholesky_error * form.rss) | ~jnp.isfinite(YY)
    return result, accuracy.well_conditioned(limits, how, error) & usable & accurate.all()


def _by_householder(data: Data, outputs: tuple[int, ...], dtype: DTypeLike) -> Summarised:
    seen, d = observations(data), sizes(data).d
    form = householder.triangularize(seen.rows, jnp.zeros((d, d)), RANK_TOLERANCE)
    form = form._replace(rss=form.rss + seen.rss, y_norms=form.y_norms + seen.rss)
    return _stored(form, seen, outputs, dtype)


def _kept(each: Int[Array, " K"]) -> Bool[Array, " K"]:
    """Which outputs a summary keeps, given their statuses: see `summary.common_status`."""
    return (each == Status.OK) | (each.max() != Status.INVALID_INPUT)


def _stored(
    form: Triangle, seen: Observations, outputs: tuple[int, ...], dtype: DTypeLike
) -> Summarised:
    """A summary with the status that its form deserves."""
    limits = accuracy.limits(dtype, len(form.R), "summary")
    valid = jnp.isfinite(form.x_norms).all() & jnp.isfinite(form.y_norms)
    accurate = accuracy.in_range(limits, form.x_norms)
    accurate &= jax.vmap(partial(accuracy.in_range, limits))(form.y_norms)
    each = worst(seen.status, valid=valid, accurate=accurate)
    status, kept = each.max(), _kept(each)
    z, residual = (a * nan_unless(kept) for a in (form.z, jnp.sqrt(form.rss)))
    spoil = nan_unless(kept.any())
    R, n = form.R * spoil, seen.n * spoil
    error = jnp.sqrt(jnp.maximum(seen.error, limits.storage_error) ** 2 + form.dropped)
    zeros = jnp.zeros_like(z), jnp.zeros_like(residual)
    result = Summary(
        R, z, residual, *zeros, n, seen.log_weight, error * spoil, status, _ONE, outputs
    )
    return result, SavedSummary(R, z, status)


def _moving(
    saved: SavedSummary,
    seen: Observations,
    ids: Array | None,
    outputs: tuple[int, ...],
    dtype: DTypeLike,
) -> Summarised:
    """Rebuild the summary for differentiation. Only its tangents are used, and that of the sum of
    squares travels in `_rss`, so the residual and the error are left at 0.
    """
    rows, z = seen.rows, saved.z
    if rows.sizes.k > 1:  # an output that is lost must not move the others
        lost = jnp.isnan(z[..., 0, :])
        y = jnp.where(lost if ids is None else lost.at[ids].get(mode="clip"), 0, rows.y)
        rows, z = rows._replace(y=y), jnp.where(lost[..., None, :], 0, z)
    R, z, cross, rss = derivatives.summary(dtype, rows, saved.R, z, ids)
    still = jnp.zeros_like(rss)
    parts = R, z, still, cross + seen.cross, rss + seen.rss, seen.n, seen.log_weight, still[..., 0]
    return Summary(*parts, saved.status, _ONE, outputs), SavedSummary(R, z, saved.status)


def _resume(
    saved: SavedSummary, data: Data, outputs: tuple[int, ...], dtype: DTypeLike
) -> Summarised:
    return _moving(saved, observations(data), None, outputs, dtype)


def _declared(d: int, outputs: tuple[int, ...], dtype: DTypeLike, *batch: int) -> Summarised:
    result = summary_type(d, outputs, dtype, *batch)
    return result, SavedSummary(result._R, result._z, result._status)


def _kernel(data: Data, outputs: tuple[int, ...], dtype: DTypeLike) -> Kernel:
    limits = accuracy.limits(dtype, sizes(data).d, "summary")
    return Kernel("summarize", {**limits._asdict(), "summarized": not isinstance(data, Rows)})


def _chunk(room: int, data: Data, **_: object) -> int:
    n, d, k = sizes(data)
    return room // ((n + d) * (d + k))


def shares_design(mapped: Data, data: Data) -> bool:
    """Whether members' data differ only in y, and their Gram matrix is worth sharing."""
    if not isinstance(mapped, Rows) or is_tiny(*sizes(data)):
        return False
    return not any((mapped.X, mapped.weights, mapped.mask))


_MERGE = Operation(
    _by_householder,
    lambda data, outputs, dtype: _declared(sizes(data).d, outputs, dtype),
    _kernel,
    resume=_resume,
    chunk=_chunk,
)
_SUMMARIZE = dataclasses.replace(
    _MERGE,
    attempt=_by_cholesky,
    tiny=lambda data, **_: is_tiny(*sizes(data)),
    shares=lambda mapped, data, **_: shares_design(mapped[0], data),
)


def _merge_batch(batch: Summary, dtype: DTypeLike) -> Summary:
    """Summarise the members' rows as one data set, and add what they hold beside their rows."""
    seen = stacked(batch)
    rows = joined(_backend.run(_MERGE, seen.rows, outputs=batch._outputs, dtype=dtype))
    each = worst(jnp.maximum(statuses(rows), seen.status), valid=~jnp.isnan(seen.rss))
    kept, still = _kept(each), lax.stop_gradient(seen.rss)
    return dataclasses.replace(
        rows,
        _residual=lax.stop_gradient(jnp.sqrt(rows._residual**2 + still)) * nan_unless(kept),
        _cross=rows._cross + seen.cross,
        _rss=rows._rss + jnp.where(kept, seen.rss - still, 0),
        _count=seen.n * nan_unless(kept.any()),
        _log_weight=seen.log_weight,
        _error=lax.stop_gradient(jnp.hypot(rows._error, seen.error)),
        _status=each.max(),
    )


_MERGE_BATCH = Operation(
    _merge_batch, lambda batch, dtype: summary_type(batch._z.shape[1], batch._outputs, dtype)
)


def _grouped(rows: Rows, ids: Array, groups: int) -> Observations:
    """The rows, with a count and a sum of log weights for each group."""
    known = ((ids >= 0) & (ids < groups)) | ~rows.live()
    n, log_weight = (
        jax.ops.segment_sum(a, ids, groups)
        for a in (rows.live().astype(float), jnp.log(rows.precisions()))
    )
    return observations(rows)._replace(
        n=n, log_weight=log_weight, status=worst(0, valid=known.all())
    )


def _by_group(
    rows: Rows, ids: Array, groups: int, outputs: tuple[int, ...], dtype: DTypeLike
) -> Summarised:
    ids = ids.astype(int)
    seen, forms = (
        _grouped(rows, ids, groups),
        segments.triangularize(rows, ids, groups, RANK_TOLERANCE),
    )

    def store(form: Triangle, n: Array, log_weight: Array) -> Summarised:
        return _stored(form, seen._replace(n=n, log_weight=log_weight), outputs, dtype)

    return jax.vmap(store)(forms, seen.n, seen.log_weight)


def _resume_groups(
    saved: SavedSummary, rows: Rows, ids: Array, groups: int, **static: Any
) -> Summarised:
    return _moving(saved, _grouped(rows, ids.astype(int), groups), ids.astype(int), **static)


def _group_kernel(rows: Rows, ids: Array, dtype: DTypeLike, **_: object) -> Kernel:
    return Kernel("summarize_groups", accuracy.limits(dtype, rows.sizes.d, "summary")._asdict())


_BY_GROUP = Operation(
    _by_group,
    lambda rows, _, groups, outputs, dtype: _declared(rows.sizes.d, outputs, dtype, groups),
    _group_kernel,
    resume=_resume_groups,
)


def _discount(summary: Summary, factor: Float[Array, ""], dtype: DTypeLike) -> Summary:
    valid, big = (factor >= 0) & (factor < jnp.inf), accuracy.limits(dtype, 1).largest
    factor = factor.astype(jnp.float64) * nan_unless(valid)
    lost = failures.alone(statuses(summary))
    z, residual = (failures.withheld(a, lost) for a in (summary._z, summary._residual))
    R, z, residual = (a * jnp.sqrt(factor) for a in (summary._R, z, residual))
    x_norms, y_norms = (R * R).sum(0), (z * z).sum(0) + residual**2

    def faded(a: Array, norms: Array) -> Array:
        # A column that is no longer observed decays for ever. Drop it before it underflows.
        return a - lax.stop_gradient(jnp.where(norms < 4 / big**2, a, 0))

    storable = (x_norms < big**2).all() & (y_norms < big**2).all()
    return Summary(
        faded(R, x_norms),
        faded(z, y_norms),
        faded(residual, y_norms),
        summary._cross * factor,
        summary._rss * factor,
        summary._count * factor,
        summary._log_weight * factor,
        summary._error,
        worst(summary._status, valid=valid, accurate=storable),
        _ONE,
        summary._outputs,
    )


_DISCOUNT = Operation(
    _discount,
    lambda summary, _, dtype: summary_type(sizes((summary,)).d, summary._outputs, dtype),
    lambda summary, _, dtype: Kernel("discount", accuracy.limits(dtype, 1)._asdict()),
)
