"""Make and merge summaries."""

import numbers
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jax.typing import DTypeLike

from .._backend import devices, host, padding
from .._base import inputs
from .._base.inputs import Input
from .._base.pytree import PyTree, require_one
from .._base.rows import Rows
from .._base.status import Status, report, warn_once
from . import correlated_summary, reduction
from .correlated_summary import partwise
from .counts import resolved
from .eager import entry_point
from .summary import Data, Summary, sizes

_BLOCK = 2**19  # how many numbers of a NumPy X are copied at once
MERGE_COST = 64  # a merge costs about as much as summarising this many rows per feature


@entry_point
def summarize(
    X: Input,
    y: Input,
    *,
    weights: Input | None = None,
    mask: Input | None = None,
    counts: Input | None = None,
    correlated: bool = False,
    mesh: Mesh | None = None,
) -> Summary:
    """Reduce data to a `Summary`. The arguments are those of `fit`.

    With `correlated`, it also holds how the outputs vary together, and `condition` and
    `learn_from_summary` give a correlated posterior from it.

    With a `mesh`, each of its devices summarises a share of the rows, and only summaries cross
    between them. That also happens by itself if the rows of X are visibly sharded.
    """
    rows, outputs = inputs.rows(X, y, weights, mask, counts=counts)
    devices.require_mesh(mesh)
    inputs.switch("correlated", correlated)
    summary = (reduced_jointly if correlated else reduced)(rows, outputs, mesh)
    return _reported(summary, lambda: inputs.bad_rows(rows))


def reduced(rows: Rows, outputs: tuple[int, ...], mesh: Mesh | None = None) -> Summary:
    return in_blocks(prepared(rows, outputs, mesh=mesh), outputs)


def reduced_jointly(
    rows: Rows, outputs: tuple[int, ...], mesh: Mesh | None = None, dtype: DTypeLike | None = None
) -> Summary:
    """The correlated summary."""
    correlated_summary.require_outputs(outputs)
    correlated_summary.require_whole_rows(rows)
    data = prepared(rows, outputs, mesh=mesh, correlated=True)
    return _correlated(data, dtype) if isinstance(data, Rows) else _merged_all(*data, dtype=dtype)


def in_blocks(data: Data, outputs: tuple[int, ...], dtype: DTypeLike | None = None) -> Summary:
    """`of_data`, but an eager call takes a tall NumPy X in blocks that fit the CPU's cache.

    That is for an X which JAX must copy, as one in Fortran order. A copy into new memory can cost
    ten times as much as its summary.
    """
    n, d, _ = sizes(data)
    length = max(_BLOCK // d, MERGE_COST * d)
    worthwhile = n >= 8 * length and jax.default_backend() == "cpu"
    if not (worthwhile and isinstance(data, Rows)):
        return of_data(data, outputs, dtype)
    if not isinstance(data.X, np.ndarray) or host.spares_a_copy(data.X):
        return of_data(data, outputs, dtype)

    def block(start: int) -> Summary:
        return of_data(data.part(start, start + length), outputs, dtype)

    total = block(0)
    if isinstance(total.status, jax.core.Tracer):  # a traced loop would be compiled block by block
        return of_data(data, outputs, dtype)
    for start in range(length, n, length):
        total = of_data((total, block(start)), outputs, dtype)
        # A column can be too small in one block and yet fine as a whole. Waiting for the status
        # also frees this block's memory for the next.
        if int(total.status) != Status.OK:
            return of_data(data, outputs, dtype)
    return total


def prepared(
    rows: Rows,
    outputs: tuple[int, ...],
    *others: PyTree,
    mesh: Mesh | None = None,
    correlated: bool = False,
) -> Data:
    """The padded rows if they are in one place, and otherwise a summary from each device."""
    sharding = devices.of_rows(rows.X, mesh)
    if sharding is None or rows.has_gaps or rows.sizes.d > inputs.MAX_FEATURES:
        return padding.padded(rows, others)
    if correlated:
        return devices.by_device(_correlated, rows, sharding, None)
    return devices.by_device(of_data, rows, sharding, outputs)


@entry_point
def merge(*summaries: Summary, axis: int | None = None, axis_name: Hashable = None) -> Summary:
    """The summary of all the rows behind the given ones. Order and grouping do not matter.

    Args:
        *summaries: One or more, with the same features and outputs.
        axis: Merge the members along this axis of a batch. Any other batch axes stay.
        axis_name: Merge across this axis of `jax.shard_map`, `jax.pmap` or `jax.vmap`, as
            `jax.lax.psum` adds across it. Every instance gets the whole summary.
    """
    if not summaries:
        raise ValueError("merge needs at least one summary.")
    if axis is not None:
        if len(summaries) > 1:
            raise ValueError("merge takes one batch with `axis`. Merge each, and then the results.")
        merged = _along(summaries[0], axis)
        if axis_name is not None:
            return merge(merged, axis_name=axis_name)
        if merged._batch_shape:
            warn_once(merged)
            return merged
        return _reported(merged, lambda: summaries[0]._cause)
    for summary in summaries:
        if isinstance(summary, Summary) and summary._batch_shape:
            raise ValueError(
                f"summary is a batch of shape {summary._batch_shape}. Pass axis=0 to merge its "
                "members, or use jax.vmap(blr.merge) to merge batches member by member."
            )
        require_one("summary", summary, Summary, "merge")
    if axis_name is not None:
        local = summaries[0] if len(summaries) == 1 else merge(*summaries)
        return _along(partwise(partial(_gathered, axis_name=axis_name), local), 0)
    shapes = [(sizes((summary,)).d, summary._outputs) for summary in summaries]
    if len(set(shapes)) > 1:
        listed = " and ".join(f"{d} features with rows of y of shape {k}" for d, k in set(shapes))
        raise ValueError(f"The summaries must have the same features and outputs, got {listed}.")
    return _reported(_merged_all(*summaries), lambda: max(summary._cause for summary in summaries))


def _merged_all(*summaries: Summary, dtype: DTypeLike | None = None) -> Summary:
    return partwise(lambda *parts: of_data(parts, parts[0]._outputs, dtype), *summaries)


def _along(batch: Summary, axis: int) -> Summary:
    if not isinstance(batch, Summary):
        require_one("summary", batch, Summary, "merge")
    shape = batch._batch_shape
    if not isinstance(axis, numbers.Integral) or not -len(shape) <= axis < len(shape):
        raise ValueError(
            f"axis must be an axis of the batch, whose shape is {shape}, got {axis!r}."
        )
    if not shape[axis]:
        raise ValueError("merge needs at least one summary, but the batch is empty.")
    return partwise(partial(_merged, axis=int(axis) % len(shape)), batch)


@partial(jax.jit, static_argnames="axis")
def _merged(batch: Summary, axis: int) -> Summary:
    merge_last, last = reduction.merged, len(batch._batch_shape) - 1
    for _ in range(last):
        merge_last = jax.vmap(merge_last)
    return merge_last(jax.tree.map(lambda a: jnp.moveaxis(a, axis, last), batch))


def _gathered(summary: Summary, axis_name: Hashable) -> Summary:
    """The batch of all the instances' summaries, known to be the same in each."""
    varying = jax.typeof(summary._R.high).manual_axis_type.varying
    if not varying:
        return jax.lax.all_gather(summary, axis_name)
    return jax.lax.all_gather(summary, axis_name, to="invarying")


@entry_point
def summarize_groups(
    X: Input,
    y: Input,
    group: Input,
    n_groups: int,
    *,
    weights: Input | None = None,
    mask: Input | None = None,
) -> Summary:
    """A batch of `n_groups` summaries: member `g` is that of the rows with `group == g`.

    The rows may come in any order, and a group may have none. A bad row spoils only its own group.
    An id outside `range(n_groups)` raises, or under `jit` makes every member `INVALID_INPUT`.
    """
    rows, outputs = inputs.rows(X, y, weights, mask)
    n_groups = inputs.integer("n_groups", n_groups, 1)
    ids = inputs.per_row("group", group, len(rows.X))
    if len(ids) and not jnp.issubdtype(ids.dtype, jnp.integer):
        raise TypeError(
            f"group must hold integers from 0 to n_groups - 1, got dtype {ids.dtype}. "
            "np.unique(keys, return_inverse=True) makes them."
        )
    longer, size, numbers = padding.padded(rows, ids), n_groups, ids
    if longer is not rows:
        # An id beyond the groups must not land in one that was added as padding.
        size, numbers = padding.bucket(n_groups), np.asarray(ids, np.int64)
        numbers = padding.resized(np.where(numbers < n_groups, numbers, -1), len(longer.X))
    summaries = by_group(longer, numbers, size, outputs)
    summaries = jax.tree.map(lambda a: padding.resized(a, n_groups), summaries)
    if not isinstance(summaries.status, jax.core.Tracer) and jax.device_get(summaries.status).any():
        outside = jax.tree.map(jnp.asarray, rows).live() & ((ids < 0) | (ids >= n_groups))
        if message := inputs.first_bad("group", outside, f"not in range({n_groups}){{where}}"):
            raise ValueError(f"{message} Mask those rows, or raise n_groups.")
        warn_once(summaries)
    return summaries


def _reported(summary: Summary, culprit: Callable[[], str | None]) -> Summary:
    report(summary.status, culprit)
    return summary


@partial(host.jit, static_argnames=("outputs", "dtype"))
def of_data(data: Data, outputs: tuple[int, ...], dtype: DTypeLike | None = None) -> Summary:
    dtype = dtype or inputs.result_dtype(data)
    if isinstance(data, Rows) and data.counts is not None:
        return resolved(data, dtype)[0]  # type: ignore[return-value]
    return reduction.summary(data, outputs, dtype)


@partial(host.jit, static_argnames="dtype")
def _correlated(rows: Rows, dtype: DTypeLike | None) -> Summary:
    return correlated_summary.of_rows(rows, dtype or inputs.result_dtype(rows))


@partial(host.jit, static_argnames=("groups", "outputs"))
def by_group(rows: Rows, ids: Any, groups: int, outputs: tuple[int, ...]) -> Summary:
    return reduction.summaries(rows, ids, groups, outputs, inputs.result_dtype(rows))
