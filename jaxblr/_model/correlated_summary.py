"""Sufficient statistics of outputs whose noises are correlated."""

import dataclasses
from collections.abc import Callable

import jax.numpy as jnp
from jax.typing import DTypeLike

from .. import _backend
from .._backend import Operation
from .._base.pair import joined
from .._base.pytree import PyTree, pytree
from .._base.rows import Rows
from . import counts, reduction
from .summary import Summary, summary_type

MAX_OUTPUTS = 1024  # the noise has K² numbers, and every call on it takes about K³ operations


@pytree
class CorrelatedSummary(Summary):
    """A `Summary` that also holds how the outputs vary together."""

    _joint: Summary  # of the D + K features [X Y], with a target of zeros

    def _checked(self) -> Summary:
        """The summary of each output alone, which is all that a kernel may read."""
        return Summary(**fields_of(Summary, self))._checked()


def fields_of(kind: type, result: object) -> dict[str, PyTree]:
    """The fields that a correlated result shares with this plain kind of result."""
    return {field.name: getattr(result, field.name) for field in dataclasses.fields(kind)}


def _together(marginals: Summary, joint: Summary) -> CorrelatedSummary:
    return CorrelatedSummary(**fields_of(Summary, marginals), _joint=joint)


def joints(summaries: tuple[Summary, ...]) -> tuple[Summary, ...]:
    """The summaries of [X Y], from those that are correlated."""
    return tuple(s._joint._checked() for s in summaries if isinstance(s, CorrelatedSummary))


def partwise(function: Callable[..., Summary], *summaries: Summary) -> Summary:
    """Apply a function of plain summaries to summaries that may be correlated."""
    joint = joints(summaries)
    if 0 < len(joint) < len(summaries):
        raise ValueError(
            "Only some of the summaries are correlated. Pass correlated=True to every call of "
            "summarize, or to none."
        )
    marginals = function(*(summary._checked() for summary in summaries))
    return _together(marginals, function(*joint)) if joint else marginals


def require_outputs(outputs: tuple[int, ...]) -> None:
    if not outputs:
        raise ValueError(
            "correlated=True needs several outputs: a y of shape (rows, outputs), or n_outputs in "
            "init. For one output, drop it."
        )
    if outputs[0] > MAX_OUTPUTS:
        raise ValueError(
            f"correlated=True takes at most {MAX_OUTPUTS:,} outputs, since their noise is a full "
            f"matrix, got {outputs[0]:,}. Drop it, which leaves each output's own answers as they "
            "are, or fit the outputs in groups."
        )


def require_whole_rows(rows: Rows) -> None:
    if rows.has_gaps:
        raise ValueError(
            "Correlated outputs must have the same rows, but each has gaps of its own. Pass "
            "mask=mask.all(1) to drop the rows with a gap, or fit without correlated=True."
        )


def of_rows(rows: Rows, dtype: DTypeLike) -> CorrelatedSummary:
    return _together(_plain(rows, dtype), joint_summary(rows, dtype))


def joint_summary(rows: Rows, dtype: DTypeLike) -> Summary:
    return _backend.run(_JOINT, rows, dtype=dtype)


def _plain(rows: Rows, dtype: DTypeLike) -> Summary:
    if rows.counts is None:
        return reduction.summary(rows, rows.y.shape[1:], dtype)
    return counts.resolved(rows, dtype)[0]  # type: ignore[return-value]


def _joint(rows: Rows, dtype: DTypeLike) -> Summary:
    common = rows.X.dtype if rows.X.dtype == rows.y.dtype else jnp.float64
    columns = jnp.hstack([rows.X.astype(common), rows.y.astype(common)])
    return joined(_plain(rows._replace(X=columns, y=jnp.zeros(len(columns), common)), dtype))


_JOINT = Operation(_joint, lambda rows, dtype: summary_type(rows.sizes.d + rows.sizes.k, (), dtype))
