"""From a table's summaries and its prior to the posteriors, alone or pooled."""

import dataclasses
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Bool, Float

from .._backend.padding import resized
from .._base.status import Status
from .._learning import learn_pooled, marginal
from .._model.accuracy import EPS, ORIGIN_ROUNDING, RANK_TOLERANCE
from .._model.summary import Summary
from . import dependence, estimates, evidence, table_data, table_priors, variances
from .dependence import Dependence
from .design import Design
from .estimates import Estimates
from .evidence import Evidence
from .table_data import Data
from .table_priors import TablePrior


class Options(NamedTuple):
    """The arguments of `fit_table`, checked. `prior` is its name, or "given" for a dict."""

    by: tuple[str, ...]
    pool: bool
    varying: tuple[bool, ...]  # for each column
    prior: str
    sigma_y: float | None
    weights: str | None
    missing: str
    noise: str
    cov: str
    reml: bool
    default_varying: bool  # if so, more rows may change `varying`


class Solution(NamedTuple):
    estimates: Estimates  # with groups, the last member is a new group
    sigma_y: Float[np.ndarray, "*G"]
    log_evidence: Float[np.ndarray, " G"]  # of each group alone, or one for all if they are pooled
    converged: bool
    population: Float[np.ndarray, "4 D"] | None
    cause: str  # the sentences that say what the rows leave open
    evidence: Evidence | None  # a stored model may lack it


def solve(
    design: Design, options: Options, data: Data, prior: TablePrior, integrate: bool = True
) -> Solution:
    # Flat columns that depend on each other are left out, and become open directions.
    top = data.triangle()[:, :-1]
    found = dependence.find(top)
    cause = dependence.sentences(top, found, design.terms)
    if cause and not prior.flat.all():
        found = _among(prior.flat, top)
    if not (kept := found.kept).any():
        raise ValueError("Every column of the model is 0 in every row. Give it an intercept.")
    if cause:
        fate = "depend on the prior" if kept.all() else "are NaN"
        cause += (
            f" So those weights {fate}. Predictions for rows like these hold. If a column only "
            "looks dependent because of a huge offset, as powers of dates do, centre it."
        )

    origin = np.eye(1, len(kept))[0] * data.origin
    summaries = table_data.with_columns(data.summaries, kept)
    weak = table_priors.weak(prior, options.prior, design)[kept]
    with jax.enable_x64(True):
        if options.pool:
            solution = _pooled(design, options, summaries, kept, weak, integrate)
        else:
            shifted = prior._replace(mean=np.where(prior.flat, 0, prior.mean - origin))
            solution = _alone(options, summaries, shifted, kept, weak, integrate)

    fits, population = _widened(solution.estimates, found, top), solution.population
    # Even an exact intercept is rounded when the origin is added back.
    rounded = EPS * abs(data.origin) > ORIGIN_ROUNDING * np.linalg.norm(fits.root[:, 0], axis=1)
    status = np.maximum(fits.status, np.int32(rounded & (prior.scale[0] > 0)))
    fits = fits._replace(mean=fits.mean + origin, status=status)
    if population is not None:
        population[0] += origin
        population[:, fits.of([-1]).weights()[1][0] >= Status.IMPROPER] = np.nan
    return solution._replace(estimates=fits, cause=f"{cause} {solution.cause}".strip())


def _alone(
    options: Options,
    summaries: Summary,
    prior: TablePrior,
    kept: Bool[np.ndarray, " D"],
    weak: Bool[np.ndarray, " K"],
    integrate: bool,
) -> Solution:
    """Each group, or the whole table, from its own rows."""
    R, rows, flat = summaries._R.high, np.asarray(summaries.count), prior.flat[kept]
    count, members = len(rows), len(rows) + bool(options.by)
    sigma = _guess(summaries) if options.sigma_y is None else np.full(count, options.sigma_y)

    # A group's own rows may leave open some flat weights that the whole table determines.
    lacking = np.flatnonzero(dependence.doubtful(R)) if count > 1 else np.zeros(0, int)
    within = _among(flat, R[lacking])
    unseen = np.zeros((members, len(flat)), bool)
    unseen[lacking] = ~within.kept
    summaries = table_data.with_stand_ins(summaries, unseen[:count])
    summaries = table_data.padded(summaries, members)

    proper = ((prior.scale > 0) & ~prior.flat).any()
    mode = "shared" if options.prior == "learned" else "fixed"
    fit = marginal.each if integrate or not proper else marginal.each_at_maximum
    held = mode if proper else None, options.sigma_y is None
    post = fit(summaries, prior.of(kept), resized(sigma, len(summaries.status), fill=1), *held)
    post = table_data.first(post, members)

    # With no row to spare, least squares still has its means, but nothing is known of the noise.
    rank = (flat & ~unseen).sum(1)
    saturated = (resized(rows, members, fill=-1) == rank) & (options.sigma_y is None and not proper)
    as_if_known: Any = {
        "status": np.where(saturated, np.int32(Status.OK), post.status),
        "_noise_dof": np.where(saturated, np.inf, post._noise_dof),
    }
    fits = estimates.of(dataclasses.replace(post, **as_if_known))
    fits = fits._replace(
        noise=np.where(saturated, np.nan, fits.noise),
        dof=np.where(saturated, 0, fits.dof if integrate else np.inf),
        status=post.status,
        open=unseen,
    )
    fits.root[lacking] = np.where(unseen[lacking, None], within.null, fits.root[lacking])

    # An open direction has 1 on the diagonal, so it adds nothing to the determinant of the rest.
    k = (weak & ~unseen[:count]).sum(1)
    root = fits.root[:count, weak]
    root = np.where(unseen[:count, None], np.eye(len(weak))[weak], root)
    peak = evidence.peak(root, k, fits.dof[:count])
    parts = Evidence(post.log_evidence[:count], peak, k, rows - rank[:count] + k)
    noise = fits.noise[:count] if options.by else fits.noise[0]

    cause = ""
    if open_groups := unseen.any(1).sum():
        cause = f"In {open_groups:,} groups the rows leave some weights open, so those are NaN. "
    if saturated.any():
        cause += (
            "A fit with no more rows than weights passes through them, and has infinite "
            'intervals. Add rows, drop terms, give sigma_y, or pass prior="learned".'
        )
    return Solution(fits, np.asarray(noise), parts.value, True, None, cause, parts)


def _pooled(
    design: Design,
    options: Options,
    summaries: Summary,
    kept: Bool[np.ndarray, " D"],
    weak: Bool[np.ndarray, " K"],
    integrate: bool,
) -> Solution:
    R, rows, varying = summaries._R.high, np.sum(summaries.count), np.array(options.varying)[kept]
    model = learn_pooled.design(len(varying), options.cov, varying, options.noise, options.reml)
    model = model._replace(integrate=integrate, marginal=integrate)
    sigma = None if options.sigma_y is None else np.float64(options.sigma_y)
    terms = [term for term, used in zip(design.terms, kept) if used]
    unknown = variances.left_open(R, rows, varying, model.diagonal, sigma is None)
    if integrate:
        unknown.require_means(terms)
    learned = marginal.pooled(table_data.padded(summaries, len(R) + 1), sigma, model, options.noise)
    fits = estimates.of(table_data.first(learned.posterior, len(R) + 1))

    values = estimates.population(learned)
    values[2, unknown.between] = np.nan
    population = np.full((4, len(kept)), np.nan)
    population[:, kept] = values
    # Where the groups' own weights can fit every row, the maximum often lies at a noise of 0.
    spare = rows > len(R) * varying.sum() or sigma is not None or options.noise != "shared"
    noise = np.asarray(np.nan if unknown.noise else learned.sigma_y if spare else fits.noise[-1])
    cause = unknown.sentence(terms)

    # The means are taken to have the Student-t of least squares, with their integrated covariance.
    dof = np.array([rows - len(weak) if sigma is None else np.inf])
    root = _root(np.asarray(learned.mean_cov)[np.ix_(weak, weak)])
    root *= np.sqrt(1 - 2 / np.where(dof > 2, dof, np.inf))
    k, flat = np.array([weak.sum()]), np.ravel(learned.log_evidence)
    parts = Evidence(flat, evidence.peak(root[None], k, dof), k, rows - len(weak) + k)
    return Solution(fits, noise, flat, bool(learned.converged), population, cause, parts)


def _root(cov: Float[np.ndarray, "K K"]) -> Float[np.ndarray, "K K"]:
    """NaN if the fit failed."""
    try:
        return np.linalg.cholesky(cov)
    except np.linalg.LinAlgError:
        return np.full(cov.shape, np.nan)


def _among(flat: Bool[np.ndarray, " D"], R: Float[np.ndarray, "*batch M D"]) -> Dependence:
    """The flat columns that earlier flat columns explain."""
    shape, index = (*R.shape[:-2], len(flat)), np.flatnonzero(flat)
    kept, null = np.ones(shape, bool), np.zeros((*shape, len(flat)))
    if R.size and flat.any():
        kept[..., flat], null[..., index[:, None], index] = dependence.find(R[..., flat])
    return Dependence(kept, null)


def _guess(summaries: Summary) -> Float[np.ndarray, " G"]:
    """Each group's residual SD, or if its rows are fitted exactly, the size of its y."""
    residual = summaries._residual.high[:, 0]
    size = np.hypot(residual, np.linalg.norm(summaries._z.high[..., 0], axis=1))
    guess = np.where(residual > RANK_TOLERANCE * size, residual, size)
    return np.where(guess > 0, guess / np.sqrt(np.maximum(summaries.count, 1)), 1)


def _widened(fits: Estimates, found: Dependence, top: Float[np.ndarray, "M D"]) -> Estimates:
    """With the columns that were left out."""
    (kept, null), count = found, len(fits.mean)
    units = np.tile(dependence.lengths(top), (count, 1))
    units[:, ~top.any(0)] = estimates.NO_UNIT
    if kept.all():
        return fits._replace(units=units)
    mean, root = np.zeros(units.shape), np.tile(null, (count, 1, 1))
    unknown, index = np.tile(~kept, (count, 1)), np.flatnonzero(kept)
    mean[:, kept], unknown[:, kept] = fits.mean, fits.open
    root[:, index[:, None], index] = fits.root
    return fits._replace(mean=mean, root=root, open=unknown, units=units)
