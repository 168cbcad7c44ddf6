"""From data or a summary to the posterior and the evidence."""

from functools import partial
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from . import _conditioning, _inputs
from ._conditioning import Fitted, Settings
from ._inputs import Input, first_bad
from ._kernels.rows import Rows
from ._posterior import Posterior
from ._prior import Prior
from ._result import require_one
from ._status import report
from ._summary import Data, Summary, local, sizes

Result = TypeVar("Result", Posterior, Fitted)


def fit(
    X: Input,
    y: Input,
    prior: Prior,
    sigma_y: Input,
    *,
    noise_dof: Input | None = None,
    weights: Input | None = None,
    mask: Input | None = None,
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
        mask: Which rows exist, `(N,)`. The others may hold anything, NaN included.
    """
    rows, outputs = _inputs.rows(X, y, weights, mask)
    settings = _settings("fit", rows, outputs, prior, sigma_y, noise_dof)
    return _reported(_posterior(local(rows, outputs), settings, outputs), rows, settings)


def log_evidence(
    X: Input,
    y: Input,
    prior: Prior,
    sigma_y: Input,
    *,
    noise_dof: Input | None = None,
    weights: Input | None = None,
    mask: Input | None = None,
) -> Float[Array, ""]:
    """The log marginal likelihood `log p(y | X)`: `fit(...).log_evidence` without the posterior."""
    rows, outputs = _inputs.rows(X, y, weights, mask)
    settings = _settings("log_evidence", rows, outputs, prior, sigma_y, noise_dof)
    return _reported(_evidence(local(rows, outputs), settings), rows, settings).log_evidence


def condition(
    summary: Summary, prior: Prior, sigma_y: Input, *, noise_dof: Input | None = None
) -> Posterior:
    """The posterior that `fit` gives on the rows behind `summary`."""
    require_one("summary", summary, Summary, "condition")
    data, outputs = (summary,), summary._outputs
    settings = _settings("condition", data, outputs, prior, sigma_y, noise_dof)
    return _reported(_posterior(data, settings, outputs), data, settings)


def _settings(
    caller: str, data: Data, outputs: tuple[int, ...], prior: Prior, sigma: Input, noise_dof: Any
) -> Settings:
    require_one("prior", prior, Prior, caller)
    _, d, k = sizes(data)
    if prior.mean.shape not in ((), (d,)):
        raise ValueError(
            f"prior must be scalar or have the {d} features of the data, got {len(prior.mean)}."
        )
    if type(sigma) is not float:  # jit takes a Python float faster than it can be made an array
        expected = (
            f"a scalar or of shape ({k},)" if outputs else "a scalar (`weights` vary it by row)"
        )
        sigma = _inputs.shaped("sigma_y", sigma, expected, (), outputs)
    if isinstance(noise_dof, bool):
        raise TypeError(f"noise_dof must be a number, or None for known noise, got {noise_dof}.")
    if noise_dof is not None:
        noise_dof = _inputs.shaped("noise_dof", noise_dof, "a scalar or None", ())
    return Settings(prior, sigma, noise_dof)


def _rounded(data: Data, settings: Settings) -> Settings:
    """In the result's dtype, so that a posterior stores the very values it was fitted with."""
    dtype = _inputs.result_dtype(data, settings)
    return jax.tree.map(lambda a: a.astype(dtype), settings)


@partial(jax.jit, static_argnames="outputs")
def _posterior(data: Data, settings: Settings, outputs: tuple[int, ...]) -> Posterior:
    settings = _rounded(data, settings)
    fitted = _conditioning.run(data, settings, keep_state=True)
    return _conditioning.posterior(fitted, settings, outputs)


@jax.jit
def _evidence(data: Data, settings: Settings) -> Fitted:
    fitted = _conditioning.run(data, _rounded(data, settings), keep_state=False)
    return fitted._replace(log_evidence=fitted.log_evidence.sum())


def _reported(result: Result, data: Data, settings: Settings) -> Result:
    report(result.status, lambda: _culprit(data, settings))
    return result


def _culprit(data: Data, settings: Settings) -> str | None:
    prior, sigma, noise_dof = jax.tree.map(jnp.asarray, settings)
    dof = jnp.zeros(()) if noise_dof is None else noise_dof
    return (
        first_bad("prior.mean", ~jnp.isfinite(prior.mean), "NaN or infinite{where}")
        or first_bad("prior.scale", ~(prior.scale >= 0), "negative or NaN{where}. It must be an SD")
        or first_bad(
            "sigma_y", ~((sigma > 0) & jnp.isfinite(sigma)), "not a positive, finite SD{where}"
        )
        or first_bad("noise_dof", ~(dof >= 0), "negative or NaN. Use None for known noise")
        or (_inputs.bad_rows(data) if isinstance(data, Rows) else None)
    )
