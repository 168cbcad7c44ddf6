"""One regression for each group of a table's rows."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Literal

import jax
import numpy as np

from .._backend.padding import bucket
from .._base.pytree import require_one
from .._base.rows import Rows
from .._base.status import Status, warn_once
from .._learning import independent, learn_pooled, marginal
from .._learning.learn import options
from .._learning.learn_pooled import Cov, Noise
from .._learning.learned import Pooled
from .._model.fit import _culprit, _settings, condition
from .._model.posterior import Posterior
from .._model.prior import Prior
from .._model.summarize import by_group
from .._model.summary import Summary
from . import dependence, variances
from . import table as tables
from .group_fit import RESERVED, GroupFit
from .table import Columns


def fit_groups(
    table: Any,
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
) -> GroupFit:
    """Fit a regression to each group of rows, under a prior learned from all of them.

    It computes in float64, whatever JAX's settings are.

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
            that fewer than two groups can tell from the earlier ones.
        noise: `"shared"`, or `"independent"` to give each group a noise of its own.
        reml: Whether to integrate the population mean out of the evidence.
        integrate: Whether the intervals count the uncertainty of the learned covariance and noise.
            Without it, those from few groups are too narrow.
    """
    columns = _columns(y, x, by, weights, intercept)
    terms = columns.terms
    marked = terms if varying is None else tables.names("varying", varying)
    if unknown := [name for name in marked if name not in terms]:
        raise ValueError(f"varying names {unknown[0]!r}, which is not among the terms {terms}.")
    design = learn_pooled.design(
        len(terms), cov, [t in marked for t in terms], noise, reml, integrate
    )
    if prior is not None and (varying is not None or cov != "full"):
        raise ValueError("cov and varying shape a learned prior. Drop them, or drop `prior`.")

    df = tables.frame(table, [y, *columns.x, *columns.by, *[weights] * (weights is not None)])  # type: ignore[list-item]
    live = tables.complete(df, missing)
    found, keys = tables.groups(df, columns.by, live)
    if len(keys) == 1 and prior is None and design.varying:
        raise ValueError("One group cannot show how groups differ. Pass `prior`, or varying=[].")
    # Padding lets tables of similar sizes share compiled code. An empty group is also a new one.
    rows = tables.rows(df, columns, live, bucket(len(df)))
    ids = np.zeros(len(rows.X), np.int32)
    ids[rows.mask] = found
    with jax.enable_x64(True):
        prior, sigma = _held(rows, prior, sigma_y)
        summaries = by_group(rows, ids, bucket(len(keys) + 1), ())
        if prior is None:
            if varying is None:
                marks = variances.varying(np.asarray(summaries._R.high))
                design = design._replace(varying=tuple(np.flatnonzero(marks).tolist()))
            learned = marginal.pooled(summaries, sigma, design, noise)
        elif noise == "independent":
            learned = independent.run(summaries, sigma, prior, design, options(None, None, 1e-8))
        else:
            learned = _under(prior, sigma, summaries)
            if integrate and sigma is None and noise == "shared":
                each = independent.with_uncertain_noise(summaries, learned.posterior)
                learned = dataclasses.replace(learned, posterior=each)
        posteriors = jax.tree.map(lambda a: np.asarray(a)[: len(keys) + 1], learned.posterior)
        learned = dataclasses.replace(learned, posterior=jax.device_put(posteriors))
    result = GroupFit(learned, keys, columns, isinstance(by, str), int(live.sum()))
    if (result.status == Status.IMPROPER).any():
        result = dataclasses.replace(result, _cause=_cause(result, rows, ids, prior))
    warn_once(result)
    return result


def _held(rows: Rows, prior: Prior | None, sigma_y: Any) -> tuple[Prior | None, Any]:
    """The prior and the noise that were given, checked and in float64."""
    if prior is not None:
        require_one("prior", prior, Prior, "fit_groups")
        prior = prior._unrounded()
    elif sigma_y is None:
        return None, None
    sigma = 1.0 if sigma_y is None else sigma_y
    given = _settings("fit_groups", rows, (), prior or Prior(), sigma, None)
    (mean, scale), sigma = map(np.asarray, (given.prior.mean, given.prior._scale)), given.sigma
    # Finding the culprit compiles several programs, so NumPy looks first.
    valid = np.isfinite(mean).all() and (scale >= 0).all() and 0 < float(sigma) < np.inf
    if not valid:
        raise ValueError(_culprit((), given))
    return prior, None if sigma_y is None else np.float64(sigma)


def _cause(result: GroupFit, rows: Rows, ids: np.ndarray, prior: Prior | None) -> str:
    """Which columns make groups improper: over the whole table, or in the first such group."""
    X, terms = np.asarray(rows.X), np.array(result.terms, object)
    live = np.asarray(rows.mask) & (True if rows.weights is None else np.asarray(rows.weights) > 0)
    flat = np.broadcast_to(True if prior is None else np.isinf(np.asarray(prior.scale)), len(terms))
    remedy = "Drop such columns from x, or give them a finite scale in `prior`."
    if found := dependence.describe(X[live][:, flat], list(terms[flat])):
        return f"{found} {remedy}"
    first = int(np.argmax(result.status == Status.IMPROPER))
    found = dependence.describe(X[live & (ids == first)][:, flat], list(terms[flat]))
    if found and prior is not None:
        return f"In the group {result.labels[first]!r}: {found} {remedy}"
    return ""


def _columns(y: str, x: Any, by: Any, weights: str | None, intercept: bool) -> Columns:
    if not isinstance(y, str) or not isinstance(weights, str | None):
        raise TypeError("y and weights must each be the name of one column.")
    columns = Columns(y, tables.names("x", x), tables.names("by", by), weights, bool(intercept))
    if not columns.by:
        raise ValueError(
            "by must name a column, but is empty. For one regression on all the rows, use "
            "blr.fit or blr.learn."
        )
    if not columns.terms:
        raise ValueError("The model needs an intercept or a column in x.")
    taken = RESERVED.intersection(columns.by) | {
        t for t in columns.terms[1:] if intercept and t == "intercept"
    }
    if taken:
        raise ValueError(f"The results use the name {taken.pop()!r}. Rename that column.")
    return columns


@jax.jit
def _conditioned(summaries: Summary, prior: Prior, sigma: Any) -> Posterior:
    return jax.vmap(lambda summary: condition(summary, prior, sigma))(summaries)


def _under(prior: Prior, sigma: Any, summaries: Summary) -> Pooled:
    """Fit under a given prior, and learn the noise unless it is given too."""
    from scipy.optimize import minimize  # JAX requires SciPy, but this part is slow to load

    def loss(log_sigma: np.ndarray) -> float:
        return -np.nansum(_conditioned(summaries, prior, np.exp(log_sigma[0])).log_evidence)

    residual, z, n = map(np.asarray, (summaries._residual.high, summaries._z.high, summaries.count))
    converged, steps = True, 0
    if sigma is None:
        size = np.sqrt((np.sum(residual**2) + np.sum(z**2)) / max(n.sum(), 1)) or 1.0
        start = min(np.log(size) - np.arange(0, 24, 2)[:, None], key=loss)
        settings = {"initial_simplex": [start, start + 0.2], "xatol": 1e-7, "fatol": np.inf}
        bounds = [(np.log(size) - 28, None)]
        found = minimize(loss, start, method="Nelder-Mead", bounds=bounds, options=settings)
        sigma, converged, steps = np.exp(found.x[0]), found.success, found.nit
    post, d = _conditioned(summaries, prior, sigma), z.shape[1]
    evidence = np.where(n > 0, post.log_evidence, 0).sum()
    parts: Any = prior, sigma, None, post, evidence, converged, steps, np.zeros((d, d))
    return Pooled(*jax.device_put(parts))
