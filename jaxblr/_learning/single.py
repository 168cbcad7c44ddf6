"""The operation behind `learn`: the prior and the noise that maximise one data set's evidence.

`cpp/learning.cc` is the same operation in C++.
"""

import dataclasses
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from .. import _backend
from .._backend import Kernel, Operation
from .._base.pair import leading, pair_type
from .._base.rows import Rows
from .._base.status import Status, nan_unless
from .._model import accuracy, conditioning
from .._model.conditioning import Settings
from .._model.summary import Data, observations, sizes
from . import ascent, blocks, components, implicit, relevance, rotation, shared
from .ascent import Objective, Options, Point, Summit
from .blocks import Blocks
from .components import Problem


class Task(NamedTuple):
    scale_mode: str
    learn_noise: bool
    outputs: tuple[int, ...]  # the shape of a row of y
    options: Options
    blocks: tuple[int, ...] | None = None  # for each weight, which of several shared scales it has
    marginal: bool = False  # whether the evidence is integrated too: see `marginal.py`

    def scales(self, d: int) -> int:
        """How many multipliers of the prior's scales there are."""
        return d if self.scale_mode == "ard" else max(self.blocks or [0]) + 1


class Found(NamedTuple):
    settings: Settings
    converged: Bool[Array, ""]
    steps: Int[Array, ""]
    block_scales: Float[Array, " P"] | None


class _Maximum(NamedTuple):
    """Where the search ended, from which the derivatives follow."""

    factors: Point  # for `_scaled`
    free: Bool[Array, " P"]  # which of them lie off their bounds


def run(data: Data, settings: Settings, task: Task) -> Found:
    """Search from a summary or from fewer rows than features. Without rows, `settings` stay."""
    operation = _ARD if task.scale_mode == "ard" else _ONE_SCALE
    return _backend.run(operation, data, settings, task=task, dtype=settings.sigma.dtype)


def _widened(given: Settings, task: Task) -> Settings:
    """The settings in float64, with one noise for each output if the noise is learned."""
    given = _backend.cast(given, jnp.float64)
    shape = task.outputs if task.learn_noise else given.sigma.shape
    return given._replace(sigma=jnp.broadcast_to(given.sigma, shape))


def _searched(data: Data, given: Settings, task: Task) -> Settings:
    """The model whose evidence is climbed."""
    if task.learn_noise and sizes(data)[2] == 1 and task.scale_mode != "fixed":
        # The maximum is then the same for every noise_dof, so we climb the Gaussian evidence.
        # At noise_dof=0 the evidence is flat along a whole line through that maximum.
        return given._replace(noise_dof=None)
    return given


def _learn(restart: bool, data: Data, given: Settings, task: Task, dtype: Any) -> Any:
    """ARD first climbs once, so that a batch does not wait for a few members' restarts."""
    given = _widened(given, task)
    model = _searched(data, given, task)
    ard = task.scale_mode == "ard"
    if task.blocks is None:
        problem, split = (
            components.reduce(observations(data), model.prior, model.noise_dof, ard),
            None,
        )
    else:
        split = blocks.reduce(data, model, task.blocks)
        problem, given = split.problem, given._replace(sigma=given.sigma * nan_unless(split.valid))
    factors, free, converged, steps = _search(problem, split, model, task, restart)
    result = _found(given, factors, task, dtype, converged, steps), _Maximum(factors, free)
    return result if restart else (result, relevance.distinct(problem))


def _resume(top: _Maximum, data: Data, given: Settings, task: Task, dtype: Any) -> Any:
    given = _widened(given, task)

    def evidence(logs: Point, moving: Any, factors: Point) -> Float[Array, ""]:
        settings = _scaled(moving[1], factors * jnp.exp(logs), task)
        return conditioning.evidence(settings, moving[0], jnp.float64).log_evidence

    moving = data, _searched(data, given, task)
    logs = implicit.follow(evidence, jnp.zeros_like(top.factors), top.free, moving, top.factors)
    factors = jax.lax.stop_gradient(top.factors) * jnp.exp(logs)
    found = _found(given, factors, task, dtype, jnp.bool(True), jnp.int32(0))
    return found, top._replace(factors=factors)


def _found(given: Settings, factors: Point, task: Task, dtype: Any, *search: Array) -> Found:
    settings = _storable(_scaled(given, factors, task), given, dtype)
    block_scales = None if task.blocks is None else factors[: max(task.blocks) + 1]
    return Found(settings, search[0], search[1], block_scales)


def _storable(found: Settings, given: Settings, dtype: Any) -> Settings:
    """A scale that the dtype cannot hold would turn its weight flat, or pin it. Make that NaN."""
    scale, limits = found.prior._scale, jnp.finfo(dtype)
    held = (scale == 0) | (scale == jnp.inf) | ((scale > limits.tiny) & (scale < limits.max))
    return found._replace(sigma=found.sigma * nan_unless(given.valid() & held.all()))


def _declare(data: Data, given: Settings, task: Task, dtype: Any) -> tuple[Found, _Maximum]:
    (prior, sigma, dof), (_, d, k), ard = given, sizes(data), task.scale_mode == "ard"
    array: Any = partial(jax.ShapeDtypeStruct, dtype=dtype)
    shape = (d,) if ard or task.blocks else prior._scale.shape
    count = task.scales(d) + k * task.learn_noise
    root = None if prior._root is None else pair_type(leading(prior._root).shape, dtype)
    prior = prior._with(array(prior.mean.shape or shape), array(shape), root)
    noise = array(task.outputs if task.learn_noise else sigma.shape)
    settings = Settings(prior, noise, None if dof is None else array(()))
    found = Found(
        settings,
        array((), dtype=bool),
        array((), dtype=jnp.int32),
        array((task.scales(d),)) if task.blocks else None,
    )
    return found, _Maximum(pair_type((count,), dtype), array((count,), dtype=bool))  # type: ignore[arg-type]


def _kernel(data: Data, given: Settings, task: Task, dtype: Any) -> Kernel | None:
    optimizer, max_steps, tol = task.options
    if optimizer is not None or task.blocks:
        return None
    d, ard, limits = sizes(data)[1], task.scale_mode == "ard", jnp.finfo(dtype)
    student = _searched(data, given, task).noise_dof is not None
    constants = (
        *accuracy.limits(dtype, d, "fit"), *rotation.CONSTANTS, components.NOISE_FLOOR,
        shared.GRID_STEP,
        relevance.DISTINCT_EIGENVALUE, relevance.DISTINCT_ROWS, relevance.WARM_UP,
        not isinstance(data, Rows), ard, task.scale_mode != "fixed", task.learn_noise, student,
        min(max_steps, 2**31 - 1), tol, float(limits.tiny), float(limits.max),
        *(relevance.restarts(d).flat if ard else ()),
    )  # fmt: skip
    return Kernel("learn", constants)


def _chunk(room: int, data: Data, *_: Any, **__: Any) -> int:
    # Short chunks also keep one slow member from holding many others in the loops.
    n, d, k = sizes(data)
    return room // (8 * k * (n + 1) * (d + 1))


_ONE_SCALE = Operation(partial(_learn, True), _declare, _kernel, resume=_resume, chunk=_chunk)
_ARD = dataclasses.replace(_ONE_SCALE, attempt=partial(_learn, False))


class Reported(NamedTuple):
    """The learned values that a failed fit replaces by NaN, and by False."""

    scale: Float[Array, "*D"]
    sigma: Float[Array, "*K"]
    converged: Bool[Array, ""]


def reported(found: Found, status: Int[Array, ""], outputs: tuple[int, ...]) -> Reported:
    """This is an operation so that the native path leaves XLA no arithmetic to compile."""
    values = Reported(found.settings.prior._scale, found.settings.sigma, found.converged)
    return _backend.run(_REPORT, values, status, outputs=outputs)


def _reported(values: Reported, status: Int[Array, ""], outputs: tuple[int, ...]) -> Reported:
    good = status < Status.IMPROPER
    sigma = jnp.broadcast_to(values.sigma * nan_unless(good), outputs)
    return Reported(jnp.where(good, values.scale, jnp.nan), sigma, values.converged & good)


def _declare_reported(values: Any, status: Any, outputs: tuple[int, ...]) -> Any:
    return values._replace(sigma=jax.ShapeDtypeStruct(outputs, values.sigma.dtype))


_REPORT = Operation(_reported, _declare_reported, lambda *_, **__: Kernel("report_learned"))


def _scaled(given: Settings, factors: Point, task: Task) -> Settings:
    """Multiply the prior's scales by the first factors, and a learned noise by the rest."""
    prior, sigma, dof = given
    p = len(factors) - (sigma.size if task.learn_noise else 0)
    if task.learn_noise:
        sigma = sigma * factors[p:].reshape(sigma.shape)
    flat, factor = prior._scale == jnp.inf, factors[:p] if task.scale_mode == "ard" else factors[0]
    if task.blocks is not None:
        factor = factors[np.array(task.blocks)]
    scale = jnp.where(flat, jnp.inf, jnp.where(flat, 0, prior._scale) * factor)
    root = None if prior._root is None else prior._root * jnp.where(flat, 1, factor[..., None])
    mean = jnp.broadcast_to(prior.mean, prior.mean.shape or scale.shape)
    return Settings(prior._with(mean, scale, root), sigma, dof)


def _climb(
    problem: Problem, objective: Objective, as_given: Point, task: Task, restart: bool
) -> Summit:
    """From the best shared scale."""
    ard, p = task.scale_mode == "ard", len(problem.x_unit)
    scale = as_given[:1] if task.scale_mode == "fixed" else None
    start = shared.start(problem, scale, None if task.learn_noise else as_given[p:])
    if ard:
        start = jnp.concatenate([start[0] * (problem.A != 0).any(0), start[1:]])
        # A member that will be redone with restarts gets a NaN, which ends this climb at once.
        start *= nan_unless(restart | relevance.distinct(problem))
    if ard and restart:
        return relevance.search(problem, objective, start, task.options)
    return ascent.maximise(objective, start, task.options)


def _search(
    problem: Problem, split: Blocks | None, given: Settings, task: Task, restart: bool
) -> tuple[Point, Array, Array, Array]:
    """The factors for `_scaled`, which of them lie off their bounds, convergence and steps."""
    ard, fixed = task.scale_mode == "ard", task.scale_mode == "fixed"
    p, k = len(problem.x_unit), len(problem.rss)
    sigma = jnp.broadcast_to(given.sigma, (k,))
    as_given = (jnp.concatenate([problem.x_unit, sigma]) / problem.y_unit) ** 2
    form: components.Form = shared.form
    if ard:
        form = relevance.form if restart else relevance.distinct_form(problem)
    movable = jnp.full(p, not fixed)
    if split is not None:
        form, movable = blocks.form(split), split.member.any(0)
    objective = Objective(
        partial(components.evaluate, form, problem),
        lower=jnp.concatenate([jnp.zeros(p), problem.floor * task.learn_noise]),
        movable=jnp.append(movable, jnp.full(k, task.learn_noise)),
    )
    if split is not None:
        top = blocks.search(split, objective, as_given, task.options)
    else:
        top = _climb(problem, objective, as_given, task, restart)

    informed = problem.n > 0
    moved = objective.movable & informed
    factors = jnp.where(moved, jnp.sqrt(top.x / as_given), 1.0)
    size = p + k * task.learn_noise
    converged = ~informed | (top.converged & problem.resolved)
    free = moved & (top.x > objective.lower)
    return factors[:size], free[:size], converged, jnp.maximum(top.steps, 0)
