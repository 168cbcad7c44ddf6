"""Learn the prior that many data sets share."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Literal

import jax
import numpy as np

from .._backend import padding
from .._base import inputs
from .._base.status import warn_once
from .._model.eager import entry_point
from .._model.summary import Summary
from . import independent, pooled
from .groups import Pooling, groups_of
from .learn import options
from .learned import Pooled
from .pooled import Request

Cov = Literal["full", "diagonal"]
Noise = Literal["shared", "independent"]


@entry_point
def learn_pooled(
    summaries: Summary,
    *,
    cov: Cov = "full",
    varying: Sequence[bool] | np.ndarray | None = None,
    noise: Noise = "shared",
    reml: bool = True,
    integrate: bool = True,
    max_steps: int | None = None,
    tol: float | None = None,
) -> Pooled:
    """Learn the mean, the covariance and the noise of a population of regressions.

    This is a linear mixed model with one grouping. Each group's posterior includes the uncertainty
    of the population mean. A group with no rows gets the distribution of a new group, and one with
    invalid input is left out of the learning.

    Args:
        summaries: A batch, from `summarize_groups` or `jax.vmap(summarize)`, with one output.
        cov: Whether the weights' covariance between groups is `"full"` or `"diagonal"`.
        varying: One boolean per weight: whether it differs between groups. By default all do.
        noise: `"shared"`, or `"independent"` to draw each group's noise from a learned
            distribution.
        reml: Whether to integrate the population mean out of the evidence, or maximise over it.
        integrate: Whether `posterior` and `mean_cov` count the uncertainty of the learned
            covariance and noise.
        max_steps: As in `learn`.
        tol: As in `learn`.
    """
    if not isinstance(summaries, Summary):
        raise TypeError(
            f"summaries must be one batched jaxblr.Summary, got {type(summaries).__name__}. "
            "Make it with summarize_groups or jax.vmap(summarize)."
        )
    shape = summaries._batch_shape
    if len(shape) != 1 or not shape[0]:
        raise ValueError(
            f"summaries must be a batch of shape (groups,), got {shape}. Make it with "
            "summarize_groups or jax.vmap(summarize); for several populations use jax.vmap."
        )
    _, d, k = summaries._z.high.shape
    if k > 1:
        raise ValueError(f"learn_pooled takes one output, got {k}. Pool each column of y alone.")
    model = design(d, cov, varying, noise, reml, integrate)
    # Empty groups change nothing, and let different numbers of groups share compiled code.
    length = padding.length(summaries._R.high, summaries)
    groups = groups_of(_resized(summaries._checked(), length))
    request = Request(model, options(None, max_steps, tol or 1e-8), summaries._outputs, False)
    result = (independent if noise == "independent" else pooled).run(groups, None, request).learned
    result = dataclasses.replace(result, posterior=_resized(result.posterior, shape[0]))
    warn_once(result)
    return result


def _resized(batch: Any, length: int | None) -> Any:
    return jax.tree.map(lambda leaf: padding.resized(leaf, length), batch)


def design(
    d: int,
    cov: str,
    varying: Sequence[bool] | np.ndarray | None,
    noise: str,
    reml: bool,
    integrate: bool = False,
) -> Pooling:
    inputs.switch("integrate", integrate)
    inputs.one_of("cov", cov, "full", "diagonal")
    inputs.one_of("noise", noise, "shared", "independent")
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(varying)):
        raise TypeError("varying sets shapes, so under jit it must be a list or a NumPy array.")
    marks = np.ones(d, bool) if varying is None else np.asarray(varying)
    if marks.shape != (d,) or marks.dtype != bool:
        raise ValueError(f"varying must hold True or False for each of {d} weights, got {varying}.")
    indices = tuple(np.flatnonzero(marks).tolist())
    return Pooling(cov == "diagonal", indices, bool(reml), bool(integrate))
