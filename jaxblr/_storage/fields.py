"""A result as a flat dict of named leaves, which files and pickles both start from.

Nothing here computes, so the leaves may be anything. A `Pair` called x is the two fields `x` and
`x_low`. These names are stored: change one only with a new `VERSION` and a migration.
"""

import dataclasses
from typing import Any

from .._base.pair import Pair
from .._learning.learned import Learned, Pooled
from .._model.posterior import Posterior, State
from .._model.predictive import Predictive
from .._model.prior import Prior
from .._model.problem import Basis
from .._model.rolling import RollingFit
from .._model.summary import Summary
from . import unversioned

Fields = dict[str, Any]

VERSION = 2
CLASSES: dict[str, Any] = {
    cls.__name__: cls
    for cls in (Prior, Summary, Posterior, Predictive, Learned, Pooled, RollingFit)
}

_STATE = "packed_R", "mean", "rss", "magnitude", "count", "offset"


class LaterRelease(ValueError):
    """What was stored is sound, but this release cannot represent it."""

    def __init__(self, what: str) -> None:
        super().__init__(f"{what}, which needs a later jaxblr. Upgrade it.")


def of(value: Any) -> Fields:
    fields: Fields = {}
    for name, part in _parts(value).items():
        if isinstance(part, Pair):
            fields[name], fields[f"{name}_low"] = part
        else:
            fields[name] = part
    return fields


def _parts(value: Any) -> Fields:
    if isinstance(value, Prior):
        parts = {"mean": value.mean, "scale": value._scale, "root": value._root}
        return parts | {"scalar": not value._ndim, "per_output": value._ndim == 2 or None}
    if isinstance(value, Posterior):
        return dict(zip(_STATE, value._state, strict=True)) | {
            "prior_scale": value._basis.scale,
            "basis": value._basis.root,
            "sigma_y": value._sigma,
            "noise_dof": value._noise_dof,
            "log_evidence": value.log_evidence_per_output,
            "status": value.status,
            "origin": value._origin,
        }
    return {f.name.lstrip("_"): getattr(value, f.name) for f in dataclasses.fields(value)}


def result(kind: str, fields: Fields) -> Any:
    """Undo `of`. A field that has a default may be absent."""
    rest = unversioned.with_later_leaves(kind, fields)

    def take(name: str) -> Any:
        high = rest.pop(name)
        return Pair(high, rest.pop(f"{name}_low")) if f"{name}_low" in rest else high

    found: Any
    if kind == "Prior":
        leaves = take("mean"), take("scale"), take("root")
        found = Prior.tree_unflatten(
            (not take("scalar")) + bool(rest.pop("per_output", None)), leaves
        )
    elif kind == "Posterior":
        state, basis = State(*map(take, _STATE)), Basis(take("prior_scale"), take("basis"))
        others = map(take, ("sigma_y", "noise_dof", "log_evidence", "status", "origin"))
        found = Posterior(state, basis, *others)
    else:
        names = {f.name: f.name.lstrip("_") for f in dataclasses.fields(CLASSES[kind])}
        found = CLASSES[kind](**{own: take(name) for own, name in names.items() if name in rest})
    if unknown := [name for name, part in rest.items() if part is not None]:
        raise LaterRelease(f"This {kind} has the field {unknown[0]!r}")
    return found
