"""The posterior of ARD, integrated over each weight's scale while the others are held.

Each scale is held at the value that shrinks its weight as much as its integral does on average.
The law of total variance then adds the variance of that shrinkage to the covariance.
`cpp/relevance_mixture.cc` is the same in C++.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from .. import _backend
from .._backend import Kernel, Operation
from .._base.rows import Rows
from .._linalg import triangular
from .._model import accuracy, student
from .._model.conditioning import Settings
from .._model.posterior import Posterior
from .._model.summary import Data, sizes
from . import integrated
from .components import NOISE_FLOOR, or_one
from .integrated import Moments, Plain
from .single import Task


class _Schedule(NamedTuple):
    """The C++ gets these same numbers, in this order."""

    rounds: int = 12
    damping: float = 0.8
    below: float = 9  # how far the grid of a log variance reaches beyond its problem's scales
    above: float = 7
    least_precision: float = 1e-9  # of the data on a weight, relative to the hyperprior's centre
    spare_rows: int = 3  # with fewer, the maximum tends to fit the noise, and is a poor start


_SCHEDULE = _Schedule()


def _nodes(outputs: int) -> int:
    """More outputs make the integrand sharper."""
    return 24 * min(4, math.ceil(math.sqrt(outputs)))


def run(data: Data, given: Settings, top: Settings, plain: Plain, task: Task) -> Posterior:
    """`top` is the maximum of the evidence, from which the rounds start."""
    return _backend.run(_OPERATION, data, given, top, plain, task=task, dtype=given.sigma.dtype)


class _Shrinkage(NamedTuple):
    """For each output and weight."""

    ratio: Float[Array, "K D"]  # the prior variance over the noise that gives the average shrinkage
    excess: Float[Array, "K D"]  # the variance of the weight's mean over its scale


def _shrinkage(
    precision: Float[Array, "K D"],
    estimate: Float[Array, "K D"],
    noise: Float[Array, " K"],
    relative: Float[Array, " K"],
    centre: Float[Array, " D"],
) -> _Shrinkage:
    """Integrate each weight's scale, given what the data and the other priors say of that weight.

    They say `estimate`, with the variance `noise / precision`. An output's ratio is `relative`
    times the shared one, whose hyperprior is centred on `centre`.
    """
    relative, noise = relative[:, None], noise[:, None]
    low = jnp.minimum(centre, (1 / (precision * relative)).min(0))
    high = jnp.maximum(centre, ((1 / precision + estimate**2 / noise) / relative).max(0))
    x = jnp.linspace(
        jnp.log(low) - _SCHEDULE.below, jnp.log(high) + _SCHEDULE.above, _nodes(len(noise))
    )
    ratios = jnp.exp(x)[:, None] * relative
    left = 1 / (1 + precision * ratios)  # the share of the estimate that shrinkage takes away
    heights = (jnp.log(left) - estimate**2 * precision / noise * left).sum(1) / 2
    weights = jax.nn.softmax(heights + integrated.half_cauchy(x - jnp.log(centre)), 0)[:, None]
    average = (weights * left).sum(0)
    excess = (weights * (estimate * (left - average)) ** 2).sum(0)
    return _Shrinkage((weights * ratios * left).sum(0) / average, excess)


def _integrate(
    data: Data, given: Settings, top: Settings, plain: Plain, task: Task, dtype: Any
) -> Posterior:
    given, top, plain = _backend.cast((given, top, plain), jnp.float64)
    at = integrated.regression(data, given)
    (d, k), flat = at.cross.shape, given.prior._basis.flat(len(at.T))
    W, norms = integrated.apart_from_flat(at.A, flat)
    useful, units = (norms > 0) & ~flat, jnp.where(norms > 0, norms, or_one(norms.max()))
    at = at.changed(W / units)
    A = at.A * (norms > 0)
    G, slope = A.T @ A, (A.T @ at.Z + at.cross).T
    signal = jnp.where(useful, integrated.signal(G, flat), 1)
    centre = jnp.maximum(at.n, 1) / jnp.maximum(useful.sum(), 1) / signal
    sigma = jnp.broadcast_to(given.sigma, k)
    dof: Any = 0.0 if task.learn_noise else given.noise_dof

    def posterior(ratio: Float[Array, "K D"]) -> tuple[Moments, _Shrinkage]:
        ridge, eye = ~flat / ratio, jnp.eye(d)
        root = jax.vmap(lambda p: triangular.solve(triangular.cholesky(G + jnp.diag(p)), eye))(
            ridge
        )
        cov = root @ root.mT
        mean, variance = (cov * slope[:, None]).sum(2), jnp.linalg.diagonal(cov)
        rss = ((at.Z - A @ mean.T) ** 2).sum(0) + at.rss + (ridge * mean**2).sum(1)
        rss -= 2 * (mean * at.cross.T).sum(1)
        noise = sigma**2 * student.noise_ratio(rss / sigma**2, at.n, dof)
        exact = rss <= accuracy.RANK_TOLERANCE**2 * or_one(at.size)
        noise += task.learn_noise * exact * NOISE_FLOOR**2 * or_one(at.size)

        logs = jnp.log(noise if task.learn_noise else sigma**2)
        precision = jnp.maximum(1 / variance - ridge, _SCHEDULE.least_precision / centre)
        estimate = mean / variance / precision
        found = _shrinkage(precision, estimate, noise, jnp.exp(logs.mean() - logs), centre)
        return Moments(mean, cov, noise), found

    def advance(ratio: Array, _: None) -> tuple[Array, None]:
        new = jnp.where(useful, posterior(ratio)[1].ratio, centre)
        return ratio * (new / ratio) ** _SCHEDULE.damping, None

    trusted = useful & (at.n >= useful.sum() + _SCHEDULE.spare_rows)
    learned = top.prior.scale / or_one(given.prior.scale) * units / top.sigma.reshape(-1, 1)
    start = jnp.where(trusted, jnp.fmax(learned**2, centre), centre)
    start = lax.stop_gradient(jnp.broadcast_to(start, (k, d)))
    (mean, cov, noise), found = posterior(lax.scan(advance, start, length=_SCHEDULE.rounds)[0])

    dof = None if dof is None else dof + at.n
    variance = jnp.linalg.diagonal(cov)
    slopes = cov / variance[:, None]  # how each weight follows a change of another
    between = slopes * jnp.where(useful, found.excess, 0)[:, None] @ slopes.mT
    scale = noise[:, None, None] * cov + integrated.deflation(dof) * between
    error = accuracy.rounding(d) * variance.sum(1).max()
    accurate = error < accuracy.limits(dtype, d).variance_error
    return integrated.of_moments(at, Moments(mean, scale, noise), dof, plain, accurate, dtype)


def _declare(data: Data, given: Settings, *_: Any, task: Task, dtype: Any) -> Posterior:
    unknown = task.learn_noise or given.noise_dof is not None
    return integrated.stored_type(sizes(data)[1], task.outputs, unknown, dtype)


def _kernel(data: Data, *_: Any, task: Task, dtype: Any) -> Kernel | None:
    _n, d, k = sizes(data)
    constants = *accuracy.limits(dtype, d), NOISE_FLOOR, *_SCHEDULE, _nodes(k)
    switches = not isinstance(data, Rows), task.learn_noise
    return (
        None
        if d > integrated.MAX_NATIVE_FEATURES
        else Kernel("relevance_mixture", (*constants, *switches))
    )


def _chunk(room: int, data: Data, *_: Any, **__: Any) -> int:
    d, k = sizes(data)[1:]
    return room // (8 * k * d * (d + _nodes(k)))


_OPERATION = Operation(_integrate, _declare, _kernel, chunk=_chunk)
