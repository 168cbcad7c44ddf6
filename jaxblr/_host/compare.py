"""Weigh models of one table against each other by their evidence."""

from collections.abc import Mapping
from typing import Any

import narwhals as nw
import numpy as np
from scipy.special import softmax

from . import dependence
from .dependence import triangle
from .formula import label
from .table_fit import TableFit


def compare(models: Mapping[str, TableFit]) -> Any:
    """A table of each model's `log_evidence`, and its `probability` if all were equally likely.

    It raises unless the evidences are comparable. The models must have the same rows, weights and
    response. What has an improper prior must match too: the flat columns, and an unknown noise.
    """
    if not isinstance(models, Mapping) or not models:
        raise TypeError("compare takes a dict from name to model, such as {'a': a, 'b': b}.")
    for name, model in models.items():
        if not isinstance(model, TableFit):
            raise TypeError(f"{name!r} must be a result of fit_table, got {type(model).__name__}.")
        if not np.isfinite(model.log_evidence):
            raise ValueError(f"{name!r} has no evidence, since its fit failed. See blr.check.")
    (first, one), *others = models.items()
    for name, other in others:
        if reason := _difference(one, other):
            raise ValueError(f"{first!r} and {name!r} cannot be compared: {reason}")
    evidence = np.array([model.log_evidence for model in models.values()])
    table = {"name": list(models), "log_evidence": evidence, "probability": softmax(evidence)}
    return nw.from_dict(table, backend=one._data.keys.implementation).to_native()


def _difference(a: TableFit, b: TableFit) -> str:
    if (rows := [m._data.counts.sum() for m in (a, b)])[0] != rows[1]:
        return (
            f"they have {rows[0]:,.0f} and {rows[1]:,.0f} rows. Fit both on one table, and drop "
            "its incomplete rows first."
        )
    if a._data.checksum != b._data.checksum:
        left, right = (label(m._design.formula.response) for m in (a, b))
        if left != right:
            return f"their responses differ: {left} and {right}. Give both the same left side."
        return "their rows or their weights differ. Fit both on one table, with the same weights."
    failed = [np.isnan(m._solution.log_evidence) for m in (a, b)]
    if (failed[0].any() or failed[1].any()) and not np.array_equal(*failed):
        return "different groups lack an evidence. Drop the groups with too few rows first."
    (flat, names), (other, other_names) = map(_flat_part, (a, b))
    if names == other_names and not np.allclose(flat, other, 0, 1e-5):
        return f"their flat columns {names} have different values or units. Fit both on one table."
    if not np.allclose(flat, other, 0, 1e-5):
        return (
            f"their flat columns differ: {names} and {other_names}. A flat prior has no scale, so "
            'the evidence cannot judge such a column. Use prior="weak". In a pooled model every '
            "column's mean is flat, so only varying and cov may differ."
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


def _flat_part(model: TableFit) -> tuple[np.ndarray, str]:
    """What the flat columns bring to the evidence, however they are named or combined.

    That is their number, the volume that they span, and how much of y they leave.
    """
    data, options, flat = model._data, model._options, model._prior.flat.copy()
    names = str([term for term, is_flat in zip(model.terms, flat) if is_flat])
    if not flat.any():
        return np.zeros(3), names
    flat[flat] = dependence.find(data.triangle()[:, :-1][:, flat], [""] * flat.sum()).kept
    alone = bool(options.by) and not options.pool
    rows = (
        data.triangles()[~np.isnan(model._solution.log_evidence)]
        if alone
        else data.triangle()[None]
    )
    R = abs(np.linalg.diagonal(triangle(rows[..., [*flat, True]])))
    left = np.log(np.linalg.norm(R[:, -1]) + 1e-9 * np.linalg.norm(rows[..., -1]))
    part = [R[:, :-1].size, np.log(R[:, :-1]).sum(), left]
    return np.array(part), names + f" in each {', '.join(options.by)}" * alone


def _noises(model: TableFit) -> int:
    """How many noises have an improper prior."""
    options, data, prior = model._options, model._data, model._prior
    unknown = np.isfinite(model._solution.log_evidence) & (options.sigma_y is None)
    if not options.pool and options.prior != "learned" and (~prior.flat & (prior.scale > 0)).any():
        # Where the weights can fit every row, the noise gets a proper prior.
        unknown &= data.counts > (np.linalg.diagonal(data.R) != 0)[:, prior.scale > 0].sum(1)
    return int(unknown.sum())
