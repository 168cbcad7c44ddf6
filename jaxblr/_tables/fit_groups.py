"""One regression for each group of a table's rows, from the names of its columns."""

from collections.abc import Sequence
from typing import Literal

import jax
import numpy as np

from .._base import inputs
from .._learning.learn_pooled import Cov, Noise
from .._learning.learned import Pooled
from .._model.fit import require_prior
from .._model.prior import Prior
from . import estimates, formula, intake, table_fit, table_priors, table_solution
from . import table as tables
from .design import Design
from .fit_table import noise_sd
from .formula import Columns
from .table import Frame, NativeTable
from .table_fit import TableFit
from .table_priors import TablePrior
from .table_solution import TableOptions


def fit_groups(
    table: NativeTable,
    *,
    y: str,
    x: str | Sequence[str],
    by: str | Sequence[str],
    intercept: bool = True,
    prior: Prior | None = None,
    sigma_y: float | None = None,
    weights: str | None = None,
    missing: Literal["raise", "drop"] = "raise",
    cov: Cov = "full",
    varying: str | Sequence[str] | None = None,
    noise: Noise = "shared",
    reml: bool = True,
    integrate: bool = True,
) -> TableFit:
    """Fit a regression to each group of rows, under a prior learned from all of them.

    This is `fit_table` with `by`, for columns of numbers and without a formula. Its `log_evidence`
    is that of the maximum, as in lme4. It computes in float64, whatever JAX's settings are.

    Args:
        table: A pandas, Polars or Arrow table. Results come as the same kind.
        y: The column of targets.
        x: The columns of predictors. With `[]` there is only the intercept.
        by: The column, or columns, whose values say which group a row is in.
        intercept: Whether to add a term `"intercept"` before the predictors.
        prior: If given, every group is fitted alone under this prior over the terms.
        sigma_y: If given, the noise SD is held at this value.
        weights: The column of row precisions.
        missing: `"drop"` leaves out the rows with a missing value or key, and warns.
        cov: Whether the terms' covariance between groups is `"full"` or `"diagonal"`.
        varying: The terms that differ between groups. By default all do, except those
            that fewer than two groups can tell from the others.
        noise: `"shared"`, or `"independent"` to give each group a noise of its own.
        reml: Whether to integrate the population mean out of the evidence.
        integrate: Whether the intervals count the uncertainty of the learned covariance and noise.
            Without it, those from few groups are too narrow.
    """
    if not isinstance(y, str):
        raise TypeError(f"y must be the name of one column, got {type(y).__name__}.")
    if not (keys := tables.names("by", by)):
        raise ValueError(
            "by must name a column, but is empty. For one regression on all the rows, use "
            "blr.fit or blr.learn."
        )
    if prior is not None and (varying is not None or cov != "full"):
        raise ValueError("cov and varying shape a learned prior. Drop them, or drop `prior`.")
    inputs.switch("integrate", integrate)
    intake.require_pooling(cov, noise)
    intake.require_free(keys, intake.ESSENTIAL)
    design = Design(formula.read(Columns(y, tables.names("x", x), bool(intercept))))
    options = TableOptions(
        by=keys,
        pool=True,
        varying=intake.marks(design, varying),
        prior="weak" if prior is None else "population",
        sigma_y=noise_sd(sigma_y),
        weights=weights,
        missing=missing,
        noise=noise,
        cov=cov,
        reml=bool(reml),
        default_varying=varying is None and prior is None,
        integrate=bool(integrate),
        maximised=True,
        tuple_labels=not isinstance(by, str),
    )
    given = table_priors.given("weak", design) if prior is None else _checked(prior, design)

    df = intake.frame(table, design, dict.fromkeys(keys, ()), weights)
    live = tables.complete(df, missing)
    tables.weighted(df, live, weights)  # a group whose weights are all 0 keeps its label
    labels, data = intake.first_data(design, options, df, live)
    if np.count_nonzero(data.groups.count) == 1 and prior is None and any(options.varying):
        raise ValueError("One group cannot show how groups differ. Pass `prior`, or varying=[].")
    return table_fit.fitted(design, options, labels, data, given)


def _checked(prior: Prior, design: Design) -> TablePrior:
    d = len(design.terms)
    require_prior("prior", prior, "fit_groups", d, ())
    with jax.enable_x64(True):
        given = table_priors.of_prior(prior._unrounded(), d)
    if not np.isfinite(given.mean).all():
        raise ValueError(f"prior.mean is NaN or infinite: {given.mean}.")
    if not (given.scale >= 0).all():
        raise ValueError(f"prior.scale is negative or NaN: {given.scale}. It must be an SD.")
    return given


def of_learned(
    learned: Pooled,
    keys: Frame,
    columns: Columns,
    weights: str | None,
    bare_labels: bool,
    rows: int,
    cause: str = "",
) -> TableFit:
    """A model without data, from a posterior for each group and last for a new one."""
    design, post = Design(formula.read(columns)), learned.posterior
    if (*post._batch_shape, post._n_features) != (len(keys) + 1, len(design.terms)):
        raise ValueError("its keys and terms do not match its posteriors")
    design.kinds = dict.fromkeys([columns.y, *columns.x], "numbers")
    # How it was learned is not known, and without data nothing asks.
    options = TableOptions(
        by=tuple(keys.columns),
        pool=True,
        varying=intake.marks(design, None),
        prior="weak",
        sigma_y=None,
        weights=weights,
        missing="raise",
        noise="shared" if learned.noise_dof is None else "independent",
        cov="full",
        reml=True,
        default_varying=True,
        maximised=True,
        tuple_labels=not bare_labels,
    )
    solution = table_solution.of_learned(learned, estimates.of_posteriors(post), float(rows), cause)
    return TableFit(design, options, keys, None, table_priors.given("weak", design), solution)
