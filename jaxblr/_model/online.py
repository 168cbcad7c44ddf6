"""A posterior that takes its data a few rows at a time, and that can move or forget."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import jax
import numpy as np
from jax.typing import DTypeLike

from .._backend import host, padding
from .._base import inputs
from .._base.guards import deliberate
from .._base.inputs import Input
from .._base.pytree import require_one
from .._base.rows import Rows
from .._base.status import Status, report
from . import conditioning, forms, reduction
from . import correlated as by_covariance
from .conditioning import Settings
from .correlated import CorrelatedPosterior
from .correlated_summary import partwise, require_whole_rows
from .drift import discounted, moved
from .eager import entry_point
from .fit import _culprit, _settings, in_dtype, require_prior
from .heavy_tails import require_normal, tail_dof, with_tails
from .posterior import Posterior, dense
from .prior import Prior
from .summary import Summary

Forgetful = TypeVar("Forgetful", Summary, Posterior)


@deliberate
def init(
    n_features: int,
    prior: Prior,
    sigma_y: Input,
    *,
    noise_dof: Input | None = None,
    n_outputs: int | None = None,
    correlated: bool = False,
    dtype: DTypeLike | None = None,
) -> Posterior:
    """The posterior before any data, for `update` to add rows to.

    With a flat weight or `noise_dof=0` it is `IMPROPER` until the rows determine it.

    Args:
        n_features: The number of columns of X.
        prior: As in `fit`.
        sigma_y: As in `fit`.
        noise_dof: As in `fit`.
        n_outputs: K, if y will have shape `(N, K)`.
        correlated: As in `fit`. It needs `n_outputs` and `noise_dof`.
        dtype: float32 or float64, which every update keeps. By default, the dtype that JAX gives
            the prior and the noise.
    """
    d = inputs.integer("n_features", n_features, 1)
    inputs.limit_features("The model", d)
    outputs = () if n_outputs is None else (inputs.integer("n_outputs", n_outputs, 1),)
    if n_outputs is None and inputs.array("sigma_y", sigma_y).ndim == 1:
        raise ValueError("sigma_y must be a scalar, unless n_outputs gives one output for each.")
    rows = Rows(np.zeros((0, d), "f4"), np.zeros((0, *outputs), "f4"))  # type: ignore[arg-type]
    settings = _settings("init", rows, outputs, prior, sigma_y, noise_dof)
    inputs.switch("correlated", correlated)
    if correlated:
        by_covariance.require(rows, outputs, settings)
    if dtype is None:
        dtype = inputs.result_dtype(settings)
    elif np.dtype(dtype) not in (np.float32, np.float64):
        raise TypeError(
            f"dtype must be float32 or float64, got {np.dtype(dtype)}. The rows may have any dtype."
        )
    elif jax.dtypes.canonicalize_dtype(dtype) != np.dtype(dtype):
        raise ValueError("dtype is float64, which JAX allows only with jax_enable_x64. Set that.")
    post = _init(rows, settings, np.dtype(dtype), bool(correlated))
    return _reported(post, lambda: _culprit(rows, settings, correlated))


@entry_point
def update(
    post: Posterior,
    X: Input,
    y: Input,
    *,
    weights: Input | None = None,
    mask: Input | None = None,
    counts: Input | None = None,
) -> Posterior:
    """The posterior that `fit` gives on the rows behind `post` and these, in O(N D²).

    The result has the structure and dtype of `post`, so it can be the carry of a `lax.scan`. Its
    evidence is that of all the rows so far. The other arguments are those of `fit`: one row is
    `x[None], y[None]`.
    """
    require_one("post", post, Posterior, "update")
    require_normal(post, "update", "Call learn again, on the old rows and the new.")
    rows, outputs = inputs.rows(X, y, weights, mask, post._n_features, counts, any_form=True)
    if outputs != post._outputs:
        raise ValueError(
            f"y must have shape {(len(rows.X), *post._outputs)} to match the outputs of post, "
            f"got {rows.y.shape}. The first fit, or n_outputs in init, sets them."
        )
    if isinstance(post, CorrelatedPosterior):
        require_whole_rows(rows)
    return _reported(_update(post, padding.padded(rows, post)), lambda: inputs.bad_rows(rows))


@entry_point
def drift(post: Posterior, step: Prior) -> Posterior:
    """The posterior of `w + d`, where the change `d` is drawn from `step`.

    With `update` it makes a square-root Kalman filter. The result has the structure and dtype of
    `post`, and its `dof`, `sigma_y` and `log_evidence`. If the noise is unknown, `step` scales with
    it as the prior does. A step must be finite, and must not move what the prior pins.
    """
    require_one("post", post, Posterior, "drift")
    require_prior("step", step, "drift", post._n_features, post._outputs)
    problem = (
        "step is not finite, or moves a direction that the prior pins. Give the step a scale of 0 "
        "there, or the prior a positive one."
    )
    if isinstance(post, CorrelatedPosterior) and by_covariance.unequal_ratios(step, post._sigma):
        problem = (
            "The outputs are correlated and were given different sigma_y, so one step cannot scale "
            "with the noise of each. Use discount, or fit with one sigma_y."
        )
    return _reported(
        _drift(post, step), lambda: None if post.status == Status.INVALID_INPUT else problem
    )


@entry_point
def discount(summary: Forgetful, factor: Input) -> Forgetful:
    """Forget some of a `Summary` or a `Posterior`. The result keeps its dtype.

    For a summary, multiply every sum by `factor`, the count included. That raises the likelihood
    of the rows to the power `factor` and leaves the prior whole. So
    `merge(discount(summary, 0.99), new)` remembers about the last 100 steps, and a weight that is
    no longer observed returns to its prior.

    For a posterior, divide the covariance by a positive `factor`, which forgets the prior too. The
    mean, `dof`, `sigma_y` and `log_evidence` stay as they are.
    """
    require_one(
        "summary", summary, Posterior if isinstance(summary, Posterior) else Summary, "discount"
    )
    factor = inputs.shaped("factor", factor, "a scalar", ())
    if isinstance(summary, Posterior):
        problem = "not positive and finite. A posterior takes a factor such as 0.99"
        culprit = lambda: inputs.first_bad("factor", ~((factor > 0) & (factor < np.inf)), problem)
        result: Any = _reported(_discount_posterior(summary, factor), culprit)
    else:
        problem = "negative or not finite. Use a number from 0 (forget all) to 1 (forget nothing)"
        culprit = lambda: inputs.first_bad("factor", ~((factor >= 0) & (factor < np.inf)), problem)
        result = partwise(lambda part: _discount_summary(part, factor), summary)
        report(result.status, lambda: summary._cause or culprit())
    return result


def _reported(post: Posterior, culprit: Callable[[], str | None]) -> Posterior:
    # Being improper is a stage on the way, and no cause for a warning.
    if not isinstance(post.status, jax.core.Tracer) and int(post.status) != Status.IMPROPER:
        report(post.status, culprit)
    return post


@partial(host.jit, static_argnames=("dtype", "correlated"))
def _init(rows: Rows, settings: Settings, dtype: DTypeLike, correlated: bool) -> Posterior:
    settings = in_dtype(settings, dtype)
    if correlated:
        return by_covariance.posterior(settings, rows, dtype)
    return conditioning.posterior(settings, rows, rows.y.shape[1:], dtype)


@host.jit
def _drift(post: Posterior, step: Prior) -> Posterior:
    return by_covariance.after_step(_changed(post, lambda plain: moved(plain, step)), step)


@host.jit
def _discount_posterior(post: Posterior, factor: jax.Array) -> Posterior:
    return _changed(post, lambda plain: discounted(plain, factor))


def _changed(post: Posterior, change: Callable[[Posterior], Posterior]) -> Posterior:
    return with_tails(by_covariance.changed(dense(post), change), tail_dof(post))


_update = host.jit(forms.updated)
_discount_summary = jax.jit(reduction.discounted)
