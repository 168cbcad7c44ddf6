"""Fits whose evidence, like their posterior, is integrated over all that they learn.

A maximised evidence never penalises a useless term, so only these can be compared. A learned noise
has the measure ds² / s², as with `noise_dof=0`. All of this works on batches in float64.
"""

import dataclasses
import math
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from scipy.special import multigammaln

from .._backend import host
from .._base.pair import leading
from .._linalg.factors import Blocked, Dense
from .._model import conditioning
from .._model.conditioning import Settings
from .._model.forms import Plan
from .._model.posterior import Posterior
from .._model.prior import Prior
from .._model.summary import Summary
from . import independent, scale_mixture, single
from . import pooled as pooled_groups
from .groups import Groups, Pooling
from .integrated import Plain
from .learn import _learn, options
from .pooled import Request
from .population import Population
from .single import Task

_SEARCH = options(None, None, None)


@partial(host.jit, static_argnames=("scale_mode", "learn_noise"))
def each(
    summaries: Summary, prior: Prior, sigma: jax.Array, scale_mode: str | None, learn_noise: bool
) -> Posterior:
    """Each member alone, with `sigma` as its noise or as a guess at it.

    `scale_mode` is as in `learn`, or None if the prior has only flat and pinned weights.
    """
    conjugate = learn_noise and scale_mode != "fixed"

    def one(summary: Summary, sigma: jax.Array) -> Posterior:
        given = Settings(prior, sigma, jnp.zeros(()) if conjugate else None)
        post = conditioning.posterior(given, (summary,), (), jnp.float64)
        if scale_mode is None or (scale_mode == "fixed" and not learn_noise):
            return post
        task = Task(scale_mode, learn_noise, _SEARCH)
        plain = Plain(post.log_evidence, post.status, jnp.zeros(()))
        post = scale_mixture.run((summary,), given, plain, task._replace(marginal=True))
        if scale_mode == "fixed":
            return post
        # The posterior's hyperprior may be improper, and so is not that of the evidence.
        plain = Plain(post.log_evidence, post.status, single.run((summary,), given, task).repeats)
        return scale_mixture.run((summary,), given, plain, task)

    return jax.vmap(one)(summaries, sigma)


@partial(host.jit, static_argnames=("scale_mode", "learn_noise"))
def each_at_maximum(
    summaries: Summary, prior: Prior, sigma: jax.Array, scale_mode: str, learn_noise: bool
) -> Posterior:
    task = Task(scale_mode, learn_noise, _SEARCH)
    one = lambda summary, sigma: _learn(
        (summary,), Settings(prior, sigma, None), task, Plan(()), False
    )
    return jax.vmap(one)(summaries, sigma).posterior


def pooled(groups: Groups, sigma: np.float64 | None, pooling: Pooling, noise: str) -> Population:
    """As NumPy's arrays. If `pooling.marginal` is set, this adds the hyperprior's constants."""
    own_noises = noise == "independent"
    request = Request(pooling, options(None, None, 1e-8), () if own_noises else None, True)
    run = independent.run if own_noises else pooled_groups.run
    result, q = jax.device_get(run(groups, sigma, request)), len(pooling.varying)
    levels, through, rest = result.factor
    factor = Blocked(Dense(levels.T[:, :q, :q]), through[:, :q], rest)
    result = result._replace(deviations=result.deviations[:, :q], factor=factor)
    if not pooling.marginal:
        return result
    counts, (size, *others) = np.asarray(leading(groups.count)), pooling.structure.cells
    # The matrix half-Cauchy is a matrix beta distribution, in units of the average row.
    beta = 2 * multigammaln(size / 2, size) - multigammaln(size, size)
    per_row = np.count_nonzero(counts) / counts.sum()
    constant = (1 + len(others)) * (size * math.log(2) + size**2 / 2 * math.log(per_row) - beta)
    if sigma is None and not own_noises and (half := (counts.sum() - len(result.mean)) / 2) > 0:
        constant += math.lgamma(half) - half * math.log(half) + half
    evidence = result.learned.log_evidence + constant
    return result._replace(learned=dataclasses.replace(result.learned, log_evidence=evidence))
