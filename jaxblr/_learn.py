"""Learn the prior scale and the noise of one data set from its evidence."""

import numbers
import warnings
from functools import partial
from typing import Any, Literal

import jax
import jax.numpy as jnp

from . import _fit, _inputs
from ._conditioning import Settings
from ._inputs import Input
from ._kernels.rows import Rows
from ._learned import Learned
from ._learning import single
from ._learning.ascent import Options
from ._learning.single import Task
from ._prior import Prior
from ._result import require_one
from ._status import NOT_CONVERGED, Status, nan_unless, report
from ._summary import Data, Summary, _summarize, local, sizes

ScaleMode = Literal["shared", "ard", "fixed"]


def learn(
    X: Input,
    y: Input,
    prior: Prior | None = None,
    sigma_y: Input | None = None,
    *,
    scale_mode: ScaleMode = "shared",
    noise_dof: Input | None = None,
    weights: Input | None = None,
    mask: Input | None = None,
    optimizer: Any = None,
    max_steps: int | None = None,
    tol: float | None = None,
) -> Learned:
    """Fit with the prior scale and the noise that maximise the evidence.

    Args:
        X: The features, `(N, D)`. No intercept is added.
        y: The targets, `(N,)` or `(N, K)`. The outputs share the prior; each has its own noise.
        prior: Gives the mean, the flat and pinned weights, and the relative scales. By default
            the mean is 0 and the scales are equal.
        sigma_y: If given, the noise is held at this value.
        scale_mode: `"shared"` learns one multiplier of the prior's scales, `"ard"` one for each
            weight, and `"fixed"` none.
        noise_dof: If given, the noise is integrated out, as in `fit`.
        weights: The precision of each row, as in `fit`.
        mask: Which rows exist, as in `fit`.
        optimizer: An optax transformation to use in place of Newton's method.
        max_steps: The most steps to take: by default 200, or 5,000 with an `optimizer`.
        tol: Stop once a Newton step would add less than this to the log evidence: by default
            1e-10, or 1e-7 with an `optimizer`.
    """
    rows, outputs = _inputs.rows(X, y, weights, mask)
    search = options(optimizer, max_steps, tol)
    return _run("learn", rows, outputs, prior, sigma_y, scale_mode, noise_dof, search)


def learn_from_summary(
    summary: Summary,
    prior: Prior | None = None,
    sigma_y: Input | None = None,
    *,
    scale_mode: ScaleMode = "shared",
    noise_dof: Input | None = None,
    optimizer: Any = None,
    max_steps: int | None = None,
    tol: float | None = None,
) -> Learned:
    """What `learn` gives on the rows behind `summary`."""
    require_one("summary", summary, Summary, "learn_from_summary")
    data, search = (summary,), options(optimizer, max_steps, tol)
    return _run(
        "learn_from_summary", data, summary._outputs, prior, sigma_y, scale_mode, noise_dof, search
    )


def options(optimizer: Any, max_steps: int | None, tol: float | None) -> Options:
    if optimizer is not None and not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise TypeError(
            f"optimizer must be an optax transformation such as optax.adam(0.1), got {optimizer!r}."
        )
    if tol is not None and not (isinstance(tol, numbers.Real) and tol > 0):
        raise ValueError(f"tol must be a positive Python number, got {tol!r}.")
    steps, gain = (200, 1e-10) if optimizer is None else (5000, 1e-7)
    steps = steps if max_steps is None else _inputs.integer("max_steps", max_steps, 0)
    return Options(optimizer, steps, float(tol or gain))


def _run(
    caller: str,
    data: Data,
    outputs: tuple[int, ...],
    prior: Prior | None,
    sigma_y: Input | None,
    scale_mode: str,
    noise_dof: Input | None,
    search: Options,
) -> Learned:
    _inputs.one_of("scale_mode", scale_mode, "shared", "ard", "fixed")
    if scale_mode == "fixed" and prior is None:
        raise ValueError('scale_mode="fixed" keeps the scales of `prior`, so pass one.')
    prior, sigma = Prior() if prior is None else prior, 1.0 if sigma_y is None else sigma_y
    given = _fit._settings(caller, data, outputs, prior, sigma, noise_dof)
    if scale_mode == "ard" and prior._root is not None:
        raise ValueError(
            'scale_mode="ard" learns independent weights, but the prior has correlations. '
            'Pass Prior(mean, scale), or use scale_mode="shared".'
        )
    task = Task(scale_mode, sigma_y is None, search)
    learned = _learn(local(data, outputs) if isinstance(data, Rows) else data, given, outputs, task)
    report(learned.status, lambda: _fit._culprit(data, given))
    stopped = ~learned.converged & (learned.status < Status.IMPROPER)
    if not isinstance(stopped, jax.core.Tracer) and stopped:
        warnings.warn(f"NOT_CONVERGED: {NOT_CONVERGED}", RuntimeWarning, stacklevel=3)
    return learned


@partial(jax.jit, static_argnames=("outputs", "task"))
def _learn(data: Data, given: Settings, outputs: tuple[int, ...], task: Task) -> Learned:
    given = _fit._rounded(data, given)
    if task.learn_noise:
        given = given._replace(sigma=jnp.broadcast_to(given.sigma, outputs))
    # Fewer rows than features are smaller than their summary.
    n, d, _ = sizes(data)
    if n > d or (isinstance(data, Rows) and n in (0, d)):
        data = (_summarize(data, outputs, given.sigma.dtype),)
    found, converged, steps = single.run(data, given, task)
    post = _fit._posterior(data, found, outputs)

    good = post.status < Status.IMPROPER
    spoil = nan_unless(good).astype(found.sigma.dtype)
    mean, scale, root = found.prior.mean, found.prior.scale, found.prior._root
    prior = Prior.tree_unflatten(mean.ndim, (mean, jnp.where(good, scale, spoil), root))
    sigma = jnp.broadcast_to(found.sigma * spoil, outputs)
    return Learned(prior, sigma, found.noise_dof, post, post.log_evidence, converged & good, steps)
