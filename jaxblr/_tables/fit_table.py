"""One regression, or one for each group, from a table and a formula."""

import numbers
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np

from .._base import inputs
from .._learning.learn_pooled import Cov, Noise
from . import formula as formulas
from . import table as tables
from . import table_fit, table_priors
from .design import Design
from .table import NativeTable
from .table_fit import TableFit
from .table_solution import TableOptions

NamedPrior = Literal["weak", "flat", "learned"] | Mapping[str, tuple[float, float]]


def fit_table(
    table: NativeTable,
    formula: str,
    *,
    by: str | Sequence[str] | None = None,
    pool: bool = True,
    varying: str | Sequence[str] | None = None,
    prior: NamedPrior = "weak",
    sigma_y: float | None = None,
    weights: str | None = None,
    missing: Literal["raise", "drop"] = "raise",
    noise: Noise = "shared",
    cov: Cov = "full",
    reml: bool = True,
) -> TableFit:
    """Fit a formula such as `"np.log(wage) ~ education + gender * union"` to a table.

    Whatever is learned is integrated out. It computes in float64, whatever JAX's settings are.

    Args:
        table: A pandas, Polars or Arrow table. Results come as the same kind.
        formula: The response and the terms. It is checked, and never run as code.
        by: The column, or columns, whose values say which group a row is in.
        pool: Whether the groups share a learned population, or each is fitted alone.
        varying: The terms that differ between pooled groups. By default all do, except those
            that fewer than two groups can tell from the others.
        prior: `"weak"` and `"flat"` give least squares, and only `"weak"` lets `compare` judge
            the terms. `"learned"` shrinks the standardised columns by one learned scale. A dict
            gives some terms a `(mean, scale)` of their own, and leaves the rest weak.
        sigma_y: If given, the noise SD is held at this value.
        weights: The column of row precisions.
        missing: `"drop"` leaves out the rows with a missing value or key, and warns.
        noise: For pooled groups, as in `fit_groups`.
        cov: For pooled groups, as in `fit_groups`.
        reml: For pooled groups, as in `fit_groups`. The intervals and the evidence integrate the
            population's mean either way.
    """
    keys = () if by is None else tables.names("by", by)
    inputs.switch("pool", pool)
    inputs.switch("reml", reml)
    pool, kind = bool(pool and keys), table_priors.kind(prior)
    if pool and kind != "weak":
        raise ValueError("Pooled groups learn their prior. Drop `prior`, or pass pool=False.")
    if not pool and (varying is not None or (noise, cov, reml) != ("shared", "full", True)):
        raise ValueError(
            "varying, noise, cov and reml describe pooled groups. Drop them, or pass `by` and "
            "leave pool=True."
        )
    table_fit.require_pooling(cov, noise)
    table_fit.require_free(keys)
    parsed = formulas.written_for(formula, tables.column_names(table), [*keys, weights])
    df = table_fit.frame(table, Design(parsed), dict.fromkeys(keys, ()), weights)
    live = tables.weighted(df, table_fit.complete(df, keys, missing), weights)
    design = Design.learned(parsed, df, live, missing)
    if not any(marks := table_fit.marks(design, varying)):
        raise ValueError("varying names no term, so the groups do not differ. Drop `by` instead.")
    rest = noise_sd(sigma_y), weights, missing, noise, cov, bool(reml), varying is None
    options = TableOptions(keys, pool, marks, kind, *rest)

    built = table_priors.given(prior, design)
    labels, data = table_fit.first_data(design, options, df, live)
    if pool and len(labels) < 3:
        raise ValueError(
            f"Pooling needs at least three groups to learn how they differ, got {len(labels)}. "
            "Pass pool=False to fit each alone."
        )
    if kind == "learned":
        built = table_priors.standardised(design, data.triangle(), data.groups.count.sum())
    return table_fit.fitted(design, options, labels, data, built)


def noise_sd(sigma_y: Any) -> float | None:
    if sigma_y is None:
        return None
    if not isinstance(sigma_y, numbers.Real):
        sigma_y = np.asarray(inputs.shaped("sigma_y", sigma_y, "a scalar", ()))
    if not 0 < float(sigma_y) < np.inf:
        raise ValueError(f"sigma_y must be a positive, finite SD, or None, got {sigma_y}.")
    return float(sigma_y)
