"""Fits whose evidence, like their posterior, is integrated over all that they learn.

A maximised evidence never penalises a useless term, so only these can be compared. A learned noise
has the measure ds² / s², as with `noise_dof=0`. All of this works on batches in float64.
"""

import dataclasses
import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from scipy.special import multigammaln

from .._model import conditioning
from .._model.conditioning import Settings
from .._model.posterior import Posterior
from .._model.prior import Prior
from .._model.summary import Summary
from . import independent, learn_pooled, scale_mixture, single
from .integrated import Plain
from .learn import _learn, options
from .learned import Pooled
from .mixed import Design
from .single import Task

_SEARCH = options(None, None, None)


@partial(jax.jit, static_argnames=("scale_mode", "learn_noise"))
def each(
    summaries: Summary, prior: Prior, sigma: Any, scale_mode: str | None, learn_noise: bool
) -> Posterior:
    """Each member alone, with `sigma` as its noise or as a guess at it.

    `scale_mode` is as in `learn`, or None if the prior has only flat and pinned weights.
    """
    conjugate = learn_noise and scale_mode != "fixed"

    def one(summary: Summary, sigma: Any) -> Posterior:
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


@partial(jax.jit, static_argnames=("scale_mode", "learn_noise"))
def each_at_maximum(
    summaries: Summary, prior: Prior, sigma: Any, scale_mode: str, learn_noise: bool
) -> Posterior:
    task = Task(scale_mode, learn_noise, _SEARCH)
    one = lambda summary, sigma: _learn((summary,), Settings(prior, sigma, None), task, (), False)
    return jax.vmap(one)(summaries, sigma).posterior


def pooled(summaries: Summary, sigma: Any, design: Design, noise: str) -> Pooled:
    """If `design.marginal` is set, this adds the constants that the sampling leaves out."""
    search = options(None, None, 1e-8)
    if noise == "independent":
        found = independent.run(summaries, sigma, None, design, search)
    else:
        found = learn_pooled.run(summaries, sigma, design, search)
    if not design.marginal:
        return found
    counts, (d, q) = np.asarray(summaries.count), (len(found.mean_cov), len(design.varying))
    size, blocks = (1, q) if design.diagonal else (q, 1)
    # The matrix half-Cauchy is a matrix beta distribution, in units of the average row.
    beta = 2 * multigammaln(size / 2, size) - multigammaln(size, size)
    per_row = np.count_nonzero(counts) / counts.sum()
    constant = blocks * (size * math.log(2) + size**2 / 2 * math.log(per_row) - beta)
    if sigma is None and noise == "shared" and (half := (counts.sum() - d) / 2) > 0:
        constant += math.lgamma(half) - half * math.log(half) + half
    return dataclasses.replace(found, log_evidence=np.asarray(found.log_evidence) + constant)
