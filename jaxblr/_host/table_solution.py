"""From a table's summaries and its prior to the posteriors, alone or pooled."""

from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Bool, Float

from .._backend.padding import resized
from .._base.status import Status
from .._learning import learn_pooled, marginal
from .._model.accuracy import RANK_TOLERANCE
from . import dependence, estimates, table_data
from .dependence import Dependence
from .design import Design
from .estimates import Estimates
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


class Solution(NamedTuple):
    estimates: Estimates  # with groups, the last member is a new group
    sigma_y: Float[np.ndarray, "*G"]
    log_evidence: Float[np.ndarray, " G"]  # of each group alone, or one for all if they are pooled
    converged: bool
    population: Float[np.ndarray, "4 D"] | None
    cause: str  # the sentences that name dependent columns


def solve(
    design: Design, options: Options, data: Data, prior: TablePrior, integrate: bool = True
) -> Solution:
    top = data.triangle()[:, :-1]
    found = dependence.find(top, design.terms)
    cause = " ".join(found.sentences)
    # Flat columns that depend on each other are left out, and become open directions.
    if not found.kept.all():
        found = _among(prior.flat, top)
    summaries, count = table_data.with_columns(data.summaries, found.kept), len(data.counts)
    members = count + bool(options.by)
    summaries = table_data.padded(summaries, members)
    first = lambda post: jax.tree.map(lambda a: np.asarray(a)[:members], post)
    widened = lambda own: _widened(own, found, np.linalg.norm(top, axis=0))

    with jax.enable_x64(True):
        if not options.pool:
            sigma = _guess(data) if options.sigma_y is None else np.full(count, options.sigma_y)
            sigma = resized(sigma, len(summaries.status), fill=1)
            mode = "shared" if options.prior == "learned" else "fixed"
            proper = ((prior.scale > 0) & ~prior.flat).any()
            fit = marginal.each if integrate or not proper else marginal.each_at_maximum
            held = mode if proper else None, options.sigma_y is None
            post = first(fit(summaries, prior.of(found.kept), sigma, *held))
            own = widened(estimates.of(post, partial=prior.root is None))
            if not integrate:  # the noise is taken as known
                own = own._replace(dof=own.dof * np.inf)
            noise = own.noise[:count] if options.by else own.noise[0]
            return Solution(own, np.asarray(noise), post.log_evidence[:count], True, None, cause)

        varying = np.array(options.varying)[found.kept]
        model = learn_pooled.design(len(varying), options.cov, varying, options.noise, options.reml)
        model = model._replace(integrate=integrate, marginal=integrate)
        sigma_y = None if options.sigma_y is None else np.float64(options.sigma_y)
        learned = marginal.pooled(summaries, sigma_y, model, options.noise)
        own = widened(estimates.of(first(learned.posterior)))
        population = np.full((4, len(found.kept)), np.nan)
        population[:, found.kept] = estimates.population(learned)
    population[:, own.of([-1]).weights()[1][0] >= Status.IMPROPER] = np.nan
    rest = bool(learned.converged), population, cause
    return Solution(own, np.asarray(learned.sigma_y), np.ravel(learned.log_evidence), *rest)


def _among(flat: Bool[np.ndarray, " D"], top: Float[np.ndarray, "M D"]) -> Dependence:
    kept, null = np.ones(len(flat), bool), np.zeros((len(flat),) * 2)
    if flat.any():
        kept[flat], null[np.ix_(flat, flat)], _ = dependence.find(top[:, flat], [""] * flat.sum())
    if not kept.any():
        raise ValueError("Every column of the model is 0 in every row. Give it an intercept.")
    return Dependence(kept, null, [])


def _guess(data: Data) -> Float[np.ndarray, " G"]:
    """Each group's residual SD, or if its rows are fitted exactly, the size of its y."""
    residual, size = (
        data.summaries._residual.high[:, 0],
        np.linalg.norm(data.triangles()[..., -1], axis=1),
    )
    guess = np.where(residual > RANK_TOLERANCE * size, residual, size)
    return np.where(guess > 0, guess / np.sqrt(np.maximum(data.counts, 1)), 1)


def _widened(own: Estimates, found: Dependence, units: Float[np.ndarray, " D"]) -> Estimates:
    """With the columns that were left out."""
    (kept, null, _), count = found, len(own.mean)
    units = np.broadcast_to(np.where(units > 0, units, 1e-100), (count, len(kept)))
    if kept.all():
        return own._replace(units=units)
    mean, root = np.zeros(units.shape), np.tile(null, (count, 1, 1))
    unknown, index = np.tile(~kept, (count, 1)), np.flatnonzero(kept)
    mean[:, kept], root[:, index[:, None], index], unknown[:, kept] = own.mean, own.root, own.open
    return own._replace(mean=mean, root=root, open=unknown, units=units)
