"""One regression, or one for each group, from a table and a formula."""

import numbers
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np

from .._base import inputs
from .._learning.learn_pooled import Cov, Noise
from .._learning.noise import tails as heavy_tails
from . import formula as formulas
from . import intake, suggestions, table_fit, table_priors
from . import table as tables
from .design import Design
from .mixed import data as mixed_data
from .mixed.data import MixedData
from .noise import data as noisy_data
from .noise.data import NoisyData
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
    integrate: bool = True,
    sigma_formula: str | None = None,
    tails: str | float = "normal",
) -> TableFit:
    """Fit a formula such as `"np.log(wage) ~ gender * union + s(age) + (1 | firm)"` to a table.

    Whatever is learned is integrated out. It computes in float64, whatever JAX's settings are.

    Args:
        table: A pandas, Polars or Arrow table. Results come as the same kind.
        formula: The response and the terms. It is checked, and never run as code.
        by: The column, or columns, whose values say which group a row is in. It is for formulas
            without bars or smooths, and its answers have a row for each group.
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
        reml: `False` finds the variances by maximum likelihood. Unless `integrate` is off, the
            intervals and the evidence integrate the fixed weights either way.
        integrate: `False` takes the learned variances as known, as lme4 and mgcv do.
        sigma_formula: Terms such as `"~ x + f"`, in which the log of the noise SD is linear.
        tails: `"student"` gives the noise heavy tails, and learns how heavy. A number fixes their
            degrees of freedom. That posterior is approximate.
    """
    keys = () if by is None else tables.names("by", by)
    inputs.switch("pool", pool)
    inputs.switch("reml", reml)
    inputs.switch("integrate", integrate)
    pool, kind = bool(pool and keys), table_priors.kind(prior)
    parsed = formulas.written_for(
        formula, tables.column_names(table), [*keys, weights], sigma_formula
    )
    tails = heavy_tails.checked(tails)
    noisy = bool(parsed.serial or parsed.sigma_formula or tails != "normal")
    if parsed.mixed and (keys or varying is not None or (noise, cov) != ("shared", "full")):
        raise ValueError(
            f"A formula with {(parsed.bars or parsed.smooths)[0].text} takes no by, varying, noise "
            "or cov. Write the groups in it, as in (x | g) or (x || g)."
        )
    if noisy and keys and (not pool or noise == "independent"):
        levels = ":".join(f"C({formulas.quoted(key)})" for key in keys)
        raise ValueError(
            "ar1, sigma_formula and tails describe one noise for all groups, so they take neither "
            f'pool=False nor noise="independent". For an SD in each group, put {levels} in '
            "sigma_formula. For groups that share nothing, fit each group's rows alone."
        )
    if not reml and kind not in ("weak", "flat"):
        raise ValueError("reml=False maximises over flat weights. Drop it, or drop `prior`.")
    if pool and kind not in ("weak", "flat"):
        raise ValueError(
            "Pooled groups learn their prior. Drop `prior`, or pass pool=False. For priors on the "
            "population's means, write the groups in the formula, as in y ~ x + (x | g)."
        )
    if not (pool or parsed.mixed) and (
        varying is not None or (noise, cov, reml or noisy) != ("shared", "full", True)
    ):
        raise ValueError(
            "varying, noise, cov and reml describe pooled groups. Drop them, or pass `by` and "
            "leave pool=True."
        )
    intake.require_pooling(cov, noise)
    intake.require_free(keys)
    df = intake.frame(table, Design(parsed), dict.fromkeys((*keys, *parsed.keys), ()), weights)
    live = tables.weighted(df, intake.complete(df, (*keys, *parsed.keys), missing), weights)
    design = Design.learned(parsed, df, live, missing)
    if not any(marks := intake.marks(design, varying)):
        raise ValueError("varying names no term, so the groups do not differ. Drop `by` instead.")
    rest = noise_sd(sigma_y), weights, missing, noise, cov, bool(reml), varying is None
    options = TableOptions(keys, pool, marks, kind, *rest, bool(integrate), pool and not integrate)

    built = table_priors.given(prior, design)
    labels, data = intake.first_data(design, options, df, live)
    if pool and len(labels) < 3:
        raise ValueError(
            f"Pooling needs at least three groups to learn how they differ, got {len(labels)}. "
            "Pass pool=False to fit each alone."
        )
    if kind == "learned":
        built = table_priors.standardised(design, data.triangle(), data.groups.count.sum())
    held: MixedData | NoisyData | None = None
    if noisy:  # its rows hold the columns that vary, so an update cannot change those
        options = intake.with_varying(options, data, design)._replace(default_varying=False)
        held = noisy_data.read(design, options, df, live, data.origin, tails)
    elif parsed.mixed:
        held = mixed_data.read(design, options, df, live, data)
    sample = suggestions.sample(table, design, df, live)
    return table_fit.fitted(design, options, labels, data, built, held, sample)


def noise_sd(sigma_y: Any) -> float | None:
    if sigma_y is None:
        return None
    if not isinstance(sigma_y, numbers.Real):
        sigma_y = np.asarray(inputs.shaped("sigma_y", sigma_y, "a scalar", ()))
    if not 0 < float(sigma_y) < np.inf:
        raise ValueError(f"sigma_y must be a positive, finite SD, or None, got {sigma_y}.")
    return float(sigma_y)
