"""Groups whose population is given, so that they share only what is learned of the noise."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import Int

from .._base.status import Status
from .._learning import independent
from .._learning.learned import Pooled
from .._model.fit import condition
from .._model.posterior import Posterior
from .._model.prior import Prior
from .._model.summary import Summary
from . import dependence
from .table import Frame
from .table_data import TableData, Triangles
from .table_priors import TablePrior

_STEP, _STEPS = 2, 14  # of the log of the noise, on the way down from the largest that can be best


def fit(
    groups: Triangles, population: TablePrior, sigma_y: float | None, noise: str, integrate: bool
) -> Pooled:
    """Call it where float64 is switched on."""
    summaries, d = groups.summaries(), len(population.mean)
    prior, sigma = population.whole(), None if sigma_y is None else np.float64(sigma_y)
    if noise == "independent":
        return independent.under(summaries, sigma, prior)

    if sigma is None:
        sigma = _best_noise(groups, summaries, prior)
    post = _conditioned(summaries, prior, sigma)
    evidence = np.where(groups.count > 0, post.log_evidence, 0).sum()
    parts: Any = prior, sigma, None, post, evidence, True, 0, np.zeros((d, d))
    if integrate and sigma_y is None:
        post = independent.with_uncertain_noise(summaries, post)
    return dataclasses.replace(Pooled(*parts), posterior=post)


def _best_noise(groups: Triangles, summaries: Summary, prior: Prior) -> np.float64:
    from scipy.optimize import minimize_scalar  # JAX requires SciPy, but this part is slow to load

    def loss(log_sigma: float) -> float:
        return -np.nansum(_conditioned(summaries, prior, np.exp(log_sigma)).log_evidence)

    # A prior that conflicts with the rows gives a second maximum, so a grid finds the start.
    misfit = np.append(groups.z - groups.R @ np.asarray(prior.mean), groups.residual)
    start = min(np.log(np.linalg.norm(misfit) or 1) - _STEP * np.arange(_STEPS), key=loss)
    bounds, precision = (start - _STEP, start + _STEP), {"xatol": 1e-7}
    return np.exp(minimize_scalar(loss, bounds=bounds, options=precision).x)


@jax.jit
def _conditioned(summaries: Summary, prior: Prior, sigma: np.float64) -> Posterior:
    return jax.vmap(lambda summary: condition(summary, prior, sigma))(summaries)


def cause(
    status: Int[np.ndarray, " G"],
    keys: Frame,
    data: TableData,
    population: TablePrior,
    terms: Sequence[str],
) -> str:
    """Which columns make groups improper: over the whole table, or in the first such group."""
    if not (improper := np.flatnonzero(status == Status.IMPROPER)).size:
        return ""
    flat = np.isinf(np.asarray(population.whole().scale))
    names = [term for term, marked in zip(terms, flat) if marked]
    remedy = "Drop such columns from x, or give them a finite scale in `prior`."
    if text := dependence.describe(data.triangle()[:, :-1][:, flat], names):
        return f"{text} {remedy}"
    if text := dependence.describe(data.groups.R[improper[0]][:, flat], names):
        key = ", ".join(map(repr, keys.row(int(improper[0]))))
        return f"In the group {key}: {text} {remedy}"
    return ""
