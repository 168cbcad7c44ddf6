"""Weigh models of one table against each other by their evidence."""

from collections.abc import Mapping
from typing import NamedTuple

import narwhals as nw
import numpy as np
from jaxtyping import Bool
from scipy.special import softmax

from . import dependence, table_priors
from .dependence import triangle
from .evidence import WeakEvidence
from .expressions import columns, label
from .group_answers import needing
from .table import NativeTable
from .table_data import TableData
from .table_fit import TableFit, fitted


def compare(models: Mapping[str, TableFit]) -> NativeTable:
    """A table of each model's `log_evidence`, and its `probability` if all were equally likely.

    It raises unless the evidences are comparable. The models must have the same rows, weights and
    response. What has an improper prior must match too: the flat columns, and an unknown noise.
    Each model's odds against the best are those that the two would get alone.
    """
    if not isinstance(models, Mapping) or not models:
        raise TypeError("compare takes a dict from name to model, such as {'a': a, 'b': b}.")
    for name, model in models.items():
        if not isinstance(model, TableFit):
            raise TypeError(f"{name!r} must be a TableFit, got {type(model).__name__}.")
        if not np.isfinite(model.log_evidence):
            raise ValueError(f"{name!r} has no evidence, since its fit failed. See blr.check.")
    fits = [_with_evidence(name, model) for name, model in models.items()]
    (first, *names), (one, *others) = models, fits
    flat = _span(one, one._prior.flat & ~_weak(one))
    for name, other in zip(names, others):
        if reason := _difference(one, other, flat):
            raise ValueError(f"{first!r} and {name!r} cannot be compared: {reason}")
    spans = [_span(m, m._prior.flat) for m in fits]
    odds = np.array(
        [[_log_odds(a, b, s.equals(t)) for b, t in zip(fits, spans)] for a, s in zip(fits, spans)]
    )
    if np.isnan(odds).any():
        largest = list(models)[np.argmax([span.rank for span in spans])]
        raise ValueError(
            f"{largest!r} has only one row to spare for each noise, which cannot judge its terms. "
            "Leave it out, add rows, or give all the models a sigma_y."
        )
    best = odds.min(1).argmax()
    for name, other in zip(models, fits):
        if _shrinks_weak_columns(other, fits[best]):
            raise ValueError(
                f"{list(models)[best]!r} and {name!r} cannot be compared: the first leaves weights "
                "free that the second shrinks, and may win for that alone. Pool the same groups "
                "in both, or give both the same prior."
            )
    evidence = fits[best].log_evidence + odds[:, best]
    table = {"name": list(models), "log_evidence": evidence, "probability": softmax(evidence)}
    return nw.from_dict(table, backend=one._keys.implementation).to_native()


def _with_evidence(name: str, model: TableFit) -> TableFit:
    """A model with the parts of its integrated evidence. `fit_groups` and stored ones lack them."""
    data, options = _data(model), model._options
    if options.prior == "population":
        raise ValueError(
            f"{name!r} has a given population, so its evidence is not integrated like the others'. "
            "Use its log_evidence, or give fit_table the prior as a dict."
        )
    if model._solution.evidence:
        return model
    options = options._replace(integrate=True, maximised=False)
    held = model._mixed or model._noisy
    return fitted(model._design, options, model._keys, data, model._next_prior, held and held.data)


def _log_odds(a: TableFit, b: TableFit, same_columns: bool) -> float:
    """NaN if making the prior would use up every row."""
    one, other = (WeakEvidence(*np.array(m._solution.evidence)[:, _fitted(m)]) for m in (a, b))
    if same_columns:  # the height of their prior cancels
        return one.flat.sum() - other.flat.sum()
    plain = one.value.sum() - other.value.sum()
    if a._options.sigma_y is not None or a._options.noise != "shared":
        return plain

    # These are the fewest rows that give both models a proper prior.
    spent = np.maximum(one.weak, other.weak) + 1
    if (spent >= one.rows).all():
        return np.nan
    fractional = one.fractional(spent).sum() - other.fractional(spent).sum()
    more = one.weak.sum() - other.weak.sum()
    if not more or (_variances(a) == _variances(b) and _is_learned(a) == _is_learned(b)):
        return fractional
    # With many weak columns the fractional prior takes many rows, and so fits the data too well
    # for a learned prior to rival it. Those columns therefore pay the larger of the two charges.
    return min(fractional, plain) if more > 0 else max(fractional, plain)


def _shrinks_weak_columns(a: TableFit, b: TableFit) -> bool:
    """Whether a learns a prior for weights that are weak in b.

    The weak prior's height is taken at the best weights, and ignores how large they are. So with a
    strong signal b wins even on data that a made. A win of a is still sound.
    """
    formula = b._design.formula
    fixed = set().union(*formula.terms) & b._design.levels.keys()
    categories = set(columns(*(formula.factors[i] for i in fixed)))
    if any(by <= categories for by in _groupings(a) - _groupings(b)):
        return True
    return a._options.prior == "learned" and any(_weak(b)) and set(a.terms) <= set(b.terms)


def _data(model: TableFit) -> TableData:
    return needing(model._data, "compare")


def _groupings(model: TableFit) -> set[frozenset[str]]:
    """The columns of each grouping that is pooled."""
    bars = {frozenset(bar.by) for bar in model._design.formula.bars}
    return {frozenset(model._options.by)} if model._options.pool else bars


def _variances(model: TableFit) -> tuple[set[frozenset[str]], set[str]]:
    return _groupings(model), {smooth.text for smooth in model._design.formula.smooths}


def _is_learned(model: TableFit) -> bool:
    return any(_variances(model)) or model._options.prior == "learned"


def _fitted(model: TableFit) -> Bool[np.ndarray, " G"]:
    return ~np.isnan(model._solution.log_evidence)


def _weak(model: TableFit) -> Bool[np.ndarray, " D"]:
    return table_priors.weak(model._prior, model._options.prior, model._design)


class _Span(NamedTuple):
    """What some flat columns bring to the evidence, however they are named or combined."""

    names: str
    rank: int
    log_volume: float
    log_residual: float  # how much of y they leave

    def equals(self, other: "_Span") -> bool:
        close = np.isclose(self[1:], other[1:], 0, 1e-5)
        return close[0] and close[1] and (close[2] or self.names == other.names)


def _difference(a: TableFit, b: TableFit, flat: _Span) -> str:
    """Why they cannot be compared, or "". `flat` is the span of the flat columns of a."""
    if (rows := [m._solution.rows for m in (a, b)])[0] != rows[1]:
        return (
            f"they have {rows[0]:,.0f} and {rows[1]:,.0f} rows. Fit both on one table, and drop "
            "its incomplete rows first."
        )
    if _data(a).checksum != _data(b).checksum:
        left, right = (label(m._design.formula.response) for m in (a, b))
        if left != right:
            return f"their responses differ: {left} and {right}. Give both the same left side."
        return "their rows or their weights differ. Fit both on one table, with the same weights."
    have = _fitted(a), _fitted(b)
    if not (have[0].all() and have[1].all()) and not np.array_equal(*have):
        return "different groups lack an evidence. Drop the groups with too few rows first."
    other = _span(b, b._prior.flat & ~_weak(b))
    if not flat.equals(other) and not _span(a, a._prior.flat).equals(_span(b, b._prior.flat)):
        if flat.names == other.names:
            return (
                f"their flat columns {flat.names} have different values or units. Fit both on one "
                "table."
            )
        return (
            f"their flat columns differ: {flat.names} and {other.names}. A flat prior has no "
            "scale, so the evidence cannot judge such a column. Give both an intercept and the "
            "default prior, and fit the same groups alone in both or in neither."
        )
    if len({(m._options.noise, m._options.sigma_y is None) for m in (a, b)}) > 1:
        return (
            "they treat the noise differently, and the prior of an unknown noise has no scale. "
            "Give both a sigma_y or neither, and the same `noise`."
        )
    if _noises(a) != _noises(b):
        return (
            "one has no more rows than columns, or a noise for each group where the other has one "
            "for all, so their priors of the noise differ. Give both a sigma_y."
        )
    return ""


def _span(model: TableFit, columns: Bool[np.ndarray, " D"]) -> _Span:
    data, options = _data(model), model._options
    names = str([term for term, marked in zip(model._design.terms, columns) if marked])
    if not columns.any():
        return _Span(names, 0, 0, 0)
    if options.by and not options.pool:
        groups, names = (
            data.groups.members(_fitted(model)),
            f"{names} in each {', '.join(options.by)}",
        )
        rows = np.pad(groups.rows(), ((0, 0), (0, 1), (0, 0)))
        rows[:, -1, -1] = groups.residual
    else:
        rows = data.triangle()[None]
    rows = rows[..., [*columns, True]]
    kept, y = dependence.independent(rows[..., :-1]), rows[..., -1]
    pivots = abs(np.linalg.diagonal(triangle(dependence.with_stand_ins(rows, ~kept))))
    with np.errstate(divide="ignore"):
        left = np.log(np.linalg.norm(pivots[:, -1]) + 1e-9 * np.linalg.norm(y))
    return _Span(names, kept.sum(), np.log(pivots[:, :-1]).sum(), left)


def _noises(model: TableFit) -> int:
    """How many noises have an improper prior."""
    options, data, prior = model._options, _data(model), model._prior
    unknown = np.isfinite(model._solution.log_evidence) & (options.sigma_y is None)
    if not _is_learned(model) and (~prior.flat & (prior.scale > 0)).any():
        # Where the weights can fit every row, the noise gets a proper prior.
        unknown &= data.groups.count > (np.linalg.diagonal(data.groups.R) != 0)[
            :, prior.scale > 0
        ].sum(1)
    return int(unknown.sum())
