"""The kernel behind `learn`: the prior and the noise that maximise one data set's evidence."""

from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from .. import _conditioning
from .._conditioning import Settings
from .._kernels import wide
from .._kernels.pair import join, split
from .._kernels.program import Kernel, Launch
from .._kernels.schedule import budget
from .._prior import Prior
from .._status import nan_unless
from .._summary import Data, opened, sizes
from . import ascent, components, implicit, relevance, shared
from .ascent import Objective, Options, Point
from .components import Problem


class Task(NamedTuple):
    scale_mode: str
    learn_noise: bool
    options: Options


class Found(NamedTuple):
    settings: Settings
    converged: Bool[Array, ""]
    steps: Int[Array, ""]


def run(data: Data, settings: Settings, task: Task) -> Found:
    """What `settings` gives is kept if the data cannot say better."""
    kernel = _ARD_KERNEL if task.scale_mode == "ard" else _KERNEL
    return wide.run(kernel, data, settings, task=task, dtype=settings.sigma.dtype)


def _learn(fast: bool, launch: Launch, data: Data, given: Settings, task: Task, dtype: Any) -> Any:
    """The fast route climbs once, so that a batch does not wait for a few members' restarts."""
    if fast and launch.size == 1:
        return _learn(False, launch, data, given, task, dtype), True
    given, k = wide.cast(given, jnp.float64), sizes(data)[2]
    searched = given
    if task.learn_noise and k == 1 and task.scale_mode != "fixed":
        # Any noise_dof then has the Gaussian's maximum, and 0 has a whole ridge through it.
        searched = given._replace(noise_dof=None)
    source, still = lax.stop_gradient((opened(data), searched))
    problem = components.reduce(source, still.prior, still.noise_dof, task.scale_mode == "ard")
    sds, free, converged, steps = _search(problem, still, task, restart=not fast)

    def evidence(logs: Point, inputs: Any, sds: Point) -> Float[Array, ""]:
        settings = _scaled(inputs[1], sds * jnp.exp(logs), task, jnp.float64)
        return _conditioning.careful_evidence(launch.cpu, opened(inputs[0]), settings)

    logs = implicit.follow(evidence, jnp.zeros_like(sds), free, (data, searched), sds)
    found = _scaled(given, sds * jnp.exp(logs), task, dtype)
    # A scale that the dtype cannot hold would turn its weight flat, or pin it.
    scale, limits = found.prior.scale, jnp.finfo(dtype)
    held = (scale == 0) | (scale == jnp.inf) | ((scale > limits.tiny) & (scale < limits.max))
    found = found._replace(sigma=found.sigma * nan_unless(given.valid() & held.all()))
    result = Found(wide.cast(found, dtype), converged, steps)
    return (result, relevance.distinct(problem)) if fast else result


def _chunk(launch: Launch, data: Data, *_: Any, **__: Any) -> int:
    # Short chunks also keep one slow member from holding many others in the loops.
    n, d, k = sizes(data)
    return budget(launch.cpu) // (4 * k * (n + 1) * (d + 1))


_KERNEL = Kernel(partial(_learn, False), chunk=_chunk)
_ARD_KERNEL = _KERNEL._replace(fast=partial(_learn, True), redo=16)


def _scaled(given: Settings, factors: Point, task: Task, dtype: Any) -> Settings:
    """Multiply the prior's scales by the first factors, and a learned noise by the rest."""
    prior, sigma, dof = given
    p = len(factors) - (sigma.size if task.learn_noise else 0)
    if task.learn_noise:
        sigma = sigma * factors[p:].reshape(sigma.shape)
    flat = prior.scale == jnp.inf
    factor = jnp.where(flat, 1.0, factors[:p] if task.scale_mode == "ard" else factors[0])
    scale = jnp.where(flat, jnp.inf, jnp.where(flat, 0, prior.scale) * factor)
    root = prior._root and split(join(prior._root) * factor[:, None], dtype)
    leaves = jnp.broadcast_to(prior.mean, scale.shape), scale, root
    return Settings(Prior.tree_unflatten(scale.ndim, leaves), sigma, dof)


def _search(
    problem: Problem, given: Settings, task: Task, restart: bool
) -> tuple[Point, Array, Array, Array]:
    """The factors for `_scaled`, which of them lie off their bounds, convergence and steps."""
    ard, fixed = task.scale_mode == "ard", task.scale_mode == "fixed"
    p, k = len(problem.x_unit), len(problem.rss)
    sigma = jnp.broadcast_to(given.sigma, (k,))
    as_given = (jnp.concatenate([problem.x_unit, sigma]) / problem.y_unit) ** 2
    form: components.Form = shared.form
    if ard:
        form = relevance.form if restart else relevance.distinct_form(problem)
    objective = Objective(
        partial(components.evaluate, form, problem),
        lower=jnp.concatenate([jnp.zeros(p), problem.floor * task.learn_noise]),
        movable=jnp.array([not fixed] * p + [task.learn_noise] * k),
    )
    held = as_given[:1] if fixed else None, None if task.learn_noise else as_given[p:]
    start = shared.start(problem, *held)
    if ard:
        start = jnp.concatenate([start[0] * (problem.A != 0).any(0), start[1:]])
        start *= nan_unless(restart | relevance.distinct(problem))  # to stop at once
    if ard and restart:
        top = relevance.search(problem, objective, start, task.options)
    else:
        top = ascent.maximise(objective, start, task.options)

    informed = problem.n > 0
    moved = objective.movable & informed
    factors = jnp.where(moved, jnp.sqrt(top.x / as_given), 1.0)
    size = p + k * task.learn_noise
    converged = ~informed | (top.converged & problem.resolved)
    free = moved & (top.x > objective.lower)
    return factors[:size], free[:size], converged, jnp.maximum(top.steps, 0)
