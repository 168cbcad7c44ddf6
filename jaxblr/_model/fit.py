"""From data or a summary to the posterior and the evidence."""

from functools import partial
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from .._backend import host
from .._base import digits, inputs
from .._base.inputs import Input, first_bad
from .._base.pytree import require_one
from .._base.rows import Rows
from .._base.status import report
from . import correlated as by_covariance
from . import forms, spectral, wide
from .conditioning import Evidence, Settings
from .correlated_summary import CorrelatedSummary
from .eager import entry_point
from .forms import Plan
from .posterior import Posterior
from .prior import Prior
from .summarize import prepared
from .summary import Data, Summary, sizes

Result = TypeVar("Result", Posterior, Evidence)


@entry_point
def fit(
    X: Input,
    y: Input,
    prior: Prior,
    sigma_y: Input,
    *,
    noise_dof: Input | None = None,
    weights: Input | None = None,
    mask: Input | None = None,
    counts: Input | None = None,
    correlated: bool = False,
) -> Posterior:
    """The posterior of `w` in `y = X w + e`, where `e[i] ~ N(0, sigma_y² / weights[i])`.

    Args:
        X: The features, of shape `(N, D)`. No intercept is added.
        y: The targets: `(N,)`, or `(N, K)` for K regressions on the same X.
        prior: The prior of `w`.
        sigma_y: The noise SD: a scalar, or `(K,)`.
        noise_dof: If given, the noise is unknown, and `sigma_y` is a guess worth this many rows.
            The posterior is then Student-t. With 0 and a flat prior it is classical least squares.
        weights: The precision of each row, `(N,)`. A row of weight 0 does not exist.
        mask: Which rows exist: `(N,)`, or `(N, K)` for each output to have its own. The others may
            hold anything, NaN included.
        counts: How often each row occurs, `(N,)`. A count of 3 is the row three times.
        correlated: Whether the outputs' noises have an unknown covariance. Each output keeps its
            own posterior, and the evidence, predictions and draws become joint. It needs
            `noise_dof`, and the same `prior.scale / sigma_y` for every output.
    """
    rows, outputs = inputs.rows(X, y, weights, mask, counts=counts, any_form=True)
    settings = _settings("fit", rows, outputs, prior, sigma_y, noise_dof)
    plan = _plan(rows, outputs, settings, correlated)
    data = prepared(rows, outputs, settings, correlated=plan.correlated)
    return _reported(_posterior(data, settings, plan), rows, settings, plan)


@entry_point
def log_evidence(
    X: Input,
    y: Input,
    prior: Prior,
    sigma_y: Input,
    *,
    noise_dof: Input | None = None,
    weights: Input | None = None,
    mask: Input | None = None,
    counts: Input | None = None,
    correlated: bool = False,
) -> Float[Array, ""]:
    """The log marginal likelihood `log p(y | X)`: `fit(...).log_evidence` without the posterior."""
    rows, outputs = inputs.rows(X, y, weights, mask, counts=counts, any_form=True)
    settings = _settings("log_evidence", rows, outputs, prior, sigma_y, noise_dof)
    plan = _plan(rows, outputs, settings, correlated)
    data = prepared(rows, outputs, settings, correlated=plan.correlated)
    return _reported(_evidence(data, settings, plan), rows, settings, plan).log_evidence


@entry_point
def condition(
    summary: Summary, prior: Prior, sigma_y: Input, *, noise_dof: Input | None = None
) -> Posterior:
    """The posterior that `fit` gives on the rows behind `summary`, correlated if that is."""
    require_one("summary", summary, Summary, "condition")
    correlated = isinstance(summary, CorrelatedSummary)
    data, outputs = (summary if correlated else summary._checked(),), summary._outputs
    settings = _settings("condition", data, outputs, prior, sigma_y, noise_dof)
    plan = _plan(data, outputs, settings, correlated)
    return _reported(_posterior(data, settings, plan), data, settings, plan)


def _plan(data: Data, outputs: tuple[int, ...], settings: Settings, correlated: bool) -> Plan:
    inputs.switch("correlated", correlated)
    if correlated:
        by_covariance.require(data, outputs, settings)
    plan = Plan(outputs, bool(correlated), spectral.proportional(settings.prior))
    if not wide.suits(settings, data, plan.proportional):
        inputs.limit_features("X", sizes(data).d)
    return plan


def require_prior(name: str, prior: Prior, caller: str, d: int, outputs: tuple[int, ...]) -> None:
    require_one(name, prior, Prior, caller)
    if prior.mean.shape[:1] not in ((), (d,)):
        raise ValueError(
            f"{name} must be scalar or have the {d} features of the data, got {len(prior.mean)}."
        )
    if prior._per_output and name != "prior":
        raise ValueError(f"{name} must have one set of scales, but has one for each output.")
    if prior.mean.shape[1:] not in ((), outputs):
        raise ValueError(
            f"{name} has a mean for each of {prior.mean.shape[1]} outputs, but a row of y has the "
            f"shape {outputs}. Give its mean and scale one column for each output, or the shape "
            f"({d},). For a covariance matrix, use Prior.from_cov."
        )


def _settings(
    caller: str,
    data: Data,
    outputs: tuple[int, ...],
    prior: Prior,
    sigma: Input,
    noise_dof: Input | None,
) -> Settings:
    _, d, k = sizes(data)
    require_prior("prior", prior, caller, d, outputs)
    if type(sigma) is not float:  # jit takes a Python float faster than it can be made an array
        expected = (
            f"a scalar or of shape ({k},)" if outputs else "a scalar (`weights` vary it by row)"
        )
        sigma = inputs.shaped("sigma_y", sigma, expected, (), outputs)
    if isinstance(noise_dof, bool):
        raise TypeError(f"noise_dof must be a number, or None for known noise, got {noise_dof}.")
    if noise_dof is not None:
        noise_dof = inputs.shaped("noise_dof", noise_dof, "a scalar or None", ())
    return Settings(prior, sigma, noise_dof)


def _rounded(data: Data, settings: Settings) -> Settings:
    """In the result's dtype, so that a posterior stores the very values it was fitted with."""
    return in_dtype(settings, inputs.result_dtype(data, settings))


def in_dtype(settings: Settings, dtype: DTypeLike) -> Settings:
    """The prior's mean is not stored, and so keeps any further digits that it has."""
    rounded = jax.tree.map(lambda a: jnp.asarray(a, dtype), settings)
    prior, mean = rounded.prior, settings.prior.mean
    if digits.narrow.value and mean.dtype == jnp.float64:
        prior = prior._with(mean, prior._scale, prior._root)
    return rounded._replace(prior=prior)


@partial(host.jit, static_argnames="plan")
def _posterior(data: Data, settings: Settings, plan: Plan) -> Posterior:
    settings = _rounded(data, settings)
    return forms.posterior(settings, data, plan=plan, dtype=settings.sigma.dtype)


@partial(host.jit, static_argnames="plan")
def _evidence(data: Data, settings: Settings, plan: Plan) -> Evidence:
    settings = _rounded(data, settings)
    return forms.evidence(settings, data, plan=plan, dtype=settings.sigma.dtype)


def _reported(result: Result, data: Data, settings: Settings, plan: Plan) -> Result:
    tell = by_covariance.report if plan.correlated else report
    tell(result.status, lambda: _culprit(data, settings, plan.correlated))
    return result


def _culprit(data: Data, settings: Settings, correlated: bool = False) -> str | None:
    prior, sigma, noise_dof = jax.tree.map(jnp.asarray, settings)
    dof = jnp.zeros(()) if noise_dof is None else noise_dof
    return (
        first_bad("prior.mean", ~jnp.isfinite(prior.mean), "NaN or infinite{where}")
        or first_bad(
            "prior.scale", ~(prior._scale >= 0), "negative or NaN{where}. It must be an SD"
        )
        or first_bad(
            "sigma_y", ~((sigma > 0) & jnp.isfinite(sigma)), "not a positive, finite SD{where}"
        )
        or first_bad("noise_dof", ~(dof >= 0), "negative or NaN. Use None for known noise")
        or (inputs.bad_rows(data) if isinstance(data, Rows) else "".join(s._cause for s in data))
        or (by_covariance.unequal_ratios(prior, sigma) if correlated else None)
    )
