"""Public calls keep what JAX would drop on the way in: names, and without x64 float64 digits."""

import dataclasses
from collections.abc import Callable
from functools import wraps
from typing import Any, ParamSpec, TypeVar

import jax
import numpy as np

from .._base import columns, digits
from .._base.guards import deliberate
from .._base.pytree import Batchable, holds_float64
from .._base.status import Status, warn
from . import accuracy
from .correlated_predictive import conditional_share
from .posterior import Posterior
from .predictive import Predictive
from .prior import Prior

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_MEAN_ERROR = accuracy.limits(np.float32, 1).mean_error
_ROUNDING = 2.0**-24  # the largest relative error of rounding to float32


def entry_point(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    return deliberate(columns.by_name(_keeps_digits(function)))


def _keeps_digits(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Let a public function read float64 arguments whole, and still return float32.

    A float64 result among the arguments makes the new result float64 too, on the host.
    """

    @wraps(function)
    def wrapped(*args: Any, **options: Any) -> Any:
        if not digits.would_be_rounded():
            return function(*args, **options)
        values = *args, *options.values()
        if any(isinstance(value, Batchable) and holds_float64(value) for value in values):
            with jax.enable_x64(True):
                return jax.device_get(function(*args, **options))
        if not any(map(_is_wide, values)):
            return function(*args, **options)
        with digits.kept():
            options = {name: _with_given_mean(value) for name, value in options.items()}
            result = function(*map(_with_given_mean, args), **options)
        return _flagged(result)

    return wrapped


def _is_wide(value: object) -> bool:
    if isinstance(value, Prior):
        return any(map(digits.is_wide, (value.mean, *jax.tree.leaves(value._root))))
    return digits.is_wide(value)


def _with_given_mean(value: Any) -> Any:
    """A prior with the mean as it was given. Rounding its scales harms nothing."""
    if type(value) is np.ndarray:  # JAX may hold a float32 copy of this very object, and use it
        return value.view()
    if not isinstance(value, Prior) or value._given is None:
        return value
    mean = value._given[1][0]
    if (mean.astype(np.float32) == mean).all():
        return value
    mean = np.broadcast_to(mean.astype(float).T, value.mean.shape[::-1]).T
    return value._with(mean, value._scale, value._root)


def _flagged(result: Any) -> Any:
    """The result, with `ILL_CONDITIONED` wherever float32 is too coarse for its means."""
    if isinstance(result, Posterior | Predictive):
        coarse = _too_coarse(result)
        if not coarse.any():
            return result
        before = result.status_per_output if isinstance(result, Posterior) else result.status
        if not (coarse := coarse & (np.asarray(before) == Status.OK)).any():
            return result
        warn(
            "ILL_CONDITIONED: float32 is too coarse for some means, next to their SDs, so they "
            "are rounded. Switch on jax_enable_x64, or subtract an offset from y."
        )
        each = np.where(coarse, np.int32(Status.ILL_CONDITIONED), before)
        if isinstance(result, Posterior) and result._statuses is not None:
            result = dataclasses.replace(result, _statuses=jax.device_put(each))
        status = each.max(tuple(range(result.status.ndim, each.ndim)))
        return dataclasses.replace(result, status=jax.device_put(status))
    for name in "posterior", "forecast":  # of a learned or a rolling result
        if (part := getattr(result, name, None)) and (flagged := _flagged(part)) is not part:
            result = dataclasses.replace(result, **{name: flagged})
    return result


@np.errstate(all="ignore")
def _too_coarse(result: Posterior | Predictive) -> np.ndarray:
    """For each member, or output of a posterior, whether rounding moves a mean too far."""
    share = conditional_share(result)
    if isinstance(result, Predictive):
        error = np.spacing(abs(np.asarray(result.mean))) / 2
    elif np.ndim(share) or _may_be_too_coarse(result):
        error = abs(np.asarray(result._state.mean.low))
    else:
        return np.False_  # type: ignore[return-value]
    scale = np.asarray(result.scale) * share
    coarse = (error.reshape(scale.shape) > _MEAN_ERROR * scale) & (scale > 0)
    if isinstance(result, Posterior):
        return coarse.any(result.status.ndim)
    return coarse.any(tuple(range(result.status.ndim, coarse.ndim)))


def _may_be_too_coarse(post: Posterior) -> bool:
    """No mean lies more SDs from 0 than the state's magnitude, and that spares us the SDs."""
    state, dof = post._state, np.asarray(post._noise_dof)[..., None]
    magnitude, rss, count = map(np.asarray, (state.magnitude, state.rss.high, state.count.high))
    noise_ratio = np.where(dof < np.inf, (dof + rss) / (dof + count[..., None]), 1)
    return bool((_ROUNDING * magnitude > _MEAN_ERROR * np.sqrt(noise_ratio)).any())
