"""The operation behind `learn`: the prior and the noise that maximise one output's evidence.

`cpp/learning/learning.cc` is the same operation in C++.
"""

import dataclasses
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int

from .. import _backend
from .._backend import Kernel, Operation
from .._base.pair import joined, leading, pair_type
from .._base.status import Status, nan_unless
from .._model import conditioning, predict, student
from .._model.conditioning import Settings
from .._model.summary import Data, observations, sizes
from . import ascent, blocks, components, implicit, integrated, one_scale, relevance, spectrum
from .ascent import Objective, Options, Point, Summit
from .spectrum import Reduced
from .terms import search


class Task(NamedTuple):
    scale_mode: str
    learn_noise: bool
    options: Options
    blocks: tuple[int, ...] | None = None  # for each weight, which of several shared scales it has
    marginal: bool = False  # whether the evidence is integrated too: see `marginal.py`
    hidden_columns: int = 0  # that X had before it was compressed: see `spectrum.repeats`

    @property
    def one_scale(self) -> bool:
        """Whether the prior's scales keep their proportions."""
        return self.scale_mode != "ard" and self.blocks is None

    def scales(self, d: int) -> int:
        """How many multipliers of the prior's scales there are."""
        return d if self.scale_mode == "ard" else max(self.blocks or [0]) + 1


class Found(NamedTuple):
    settings: Settings
    converged: Bool[Array, ""]
    steps: Int[Array, ""]
    block_scales: Float[Array, " P"] | None
    repeats: Float[Array, ""]  # the rows that say nothing of the noise: see `spectrum.repeats`


class _Maximum(NamedTuple):
    """Where the search ended, from which the derivatives follow."""

    factors: Point  # for `_scaled`
    free: Bool[Array, " P"]  # which of them lie off their bounds
    repeats: Float[Array, ""]
    share: Float[Array, ""]  # of the rows that are not repeats


def run(data: Data, settings: Settings, task: Task) -> Found:
    """Search from a summary or from fewer rows than features. Without rows, `settings` stay."""
    operation = _ARD if task.scale_mode == "ard" else _ONE_SCALE
    return _backend.run(operation, data, settings, task=task, dtype=settings.sigma.dtype)


def searched_dof(noise_dof: Array | None, task: Task) -> Array | None:
    """If both are learned, the maximum is the same for every noise_dof, so we climb the Gaussian
    evidence. At noise_dof=0 the evidence is flat along a whole line through that maximum."""
    return None if task.learn_noise and task.scale_mode != "fixed" else noise_dof


def _searched(given: Settings, task: Task) -> Settings:
    """The model whose evidence is climbed."""
    return given._replace(noise_dof=searched_dof(given.noise_dof, task))


def _learn(restart: bool, data: Data, given: Settings, task: Task, dtype: DTypeLike) -> Any:
    """ARD first climbs once, so that a batch does not wait for a few members' restarts."""
    given = _backend.cast(given, jnp.float64)
    model, tolerance = _searched(given, task), spectrum.rounding(dtype)
    repeats = jnp.zeros(())
    if task.blocks is None:
        ard = task.scale_mode == "ard"
        reduced = spectrum.reduce(observations(data), model.prior, model.noise_dof, ard)[0]
        n = reduced.n
        if task.learn_noise:
            repeats = spectrum.repeats(reduced, tolerance, task.hidden_columns)
        reduced = reduced._replace(n=n - repeats)
        factors, free, converged, steps = search_rows(reduced, model.sigma, task, restart)
    else:
        n = integrated.regression(data, model).n
        repeats = blocks.repeats(data, model, tolerance) if task.learn_noise else repeats
        factors, free, converged, steps = blocks.maximum(
            data, model, task.blocks, task.learn_noise, repeats, task.options
        )
        separate = blocks.membership(given.prior._basis, task.blocks)[1]
        given = given._replace(sigma=given.sigma * nan_unless(separate))
    share = jnp.where(repeats > 0, 1 - repeats / n, 1)
    top = _Maximum(factors, free, repeats, share)
    result = _found(given, top, task, dtype, converged, steps), top
    return result if restart else (result, relevance.distinct(reduced))


def _resume(
    top: _Maximum, data: Data, given: Settings, task: Task, dtype: DTypeLike
) -> tuple[Found, _Maximum]:
    given, top = _backend.cast(given, jnp.float64), jax.lax.stop_gradient(top)

    moving = integrated.in_basis(data, given.prior), _searched(given, task)
    still = jnp.zeros_like(top.factors)
    logs = implicit.follow(partial(_score, task), still, top.free, moving, top)
    top = top._replace(factors=top.factors * jnp.exp(logs))
    return _found(given, top, task, dtype, jnp.bool(True), jnp.int32(0)), top


def _score(task: Task, logs: Point, moving: tuple[Data, Settings], top: _Maximum) -> Point:
    """The gradient of the log evidence in the logarithms of the factors, as MacKay gives it.

    That in a weight's log scale is its posterior mean square, in units of the scale, less 1. Those
    of all the scales and the noise add up to rss less the rows. So only a fit is differentiated.
    """
    (data, (prior, sigma, dof)), factors = moving, top.factors * jnp.exp(logs)
    d = sizes(data).d
    owners = np.arange(d) if task.scale_mode == "ard" else np.array(task.blocks or [0] * d)
    flat, scale = prior._basis.flat(d), factors[owners]
    settings = integrated.centred(jnp.where(flat, jnp.inf, scale), sigma * factors[-1])
    post = conditioning.posterior(settings, data, (), jnp.float64)
    u, state = predict.compiled(post, jnp.eye(d), None), joined(post._state)

    # The search left the repeats out.
    n, rss, live = state.count - flat.sum() - top.repeats, state.rss[0], ~flat & (scale > 0)
    weight = 1 / student.noise_ratio(rss, n, dof)
    squares = (weight * u.mean**2 + u.latent_scale**2) / jnp.where(live, scale, 1) ** 2
    each = jnp.where(live, squares - 1, 0)
    return jnp.append(jnp.zeros(len(logs) - 1).at[owners].add(each), weight * rss - n - each.sum())


def _found(
    given: Settings, top: _Maximum, task: Task, dtype: DTypeLike, converged: Array, steps: Array
) -> Found:
    settings = _scaled(given, top.factors, task)
    # A row and its repeats have one noise between them, so each holds only a share of it.
    settings = _storable(settings._replace(sigma=settings.sigma * top.share**0.5), given, dtype)
    block_scales = None if task.blocks is None else top.factors[:-1]
    return Found(settings, converged, steps, block_scales, top.repeats)


def _storable(best: Settings, given: Settings, dtype: DTypeLike) -> Settings:
    """NaN if a scale would overflow and turn flat, or if even the largest would be pinned to 0."""
    scale = best.prior._scale
    held = is_storable(jnp.where(scale == jnp.inf, 0, scale).max(), dtype)
    return best._replace(sigma=best.sigma * nan_unless(given.valid() & held))


def is_storable(scale: Float[Array, "..."], dtype: DTypeLike) -> Bool[Array, "..."]:
    return (scale == 0) | ((scale > jnp.finfo(dtype).tiny) & (scale < jnp.finfo(dtype).max))


def _declare(data: Data, given: Settings, task: Task, dtype: DTypeLike) -> tuple[Found, _Maximum]:
    (prior, _, dof), d, ard = given, sizes(data)[1], task.scale_mode == "ard"
    array: Any = partial(jax.ShapeDtypeStruct, dtype=dtype)
    shape = (d,) if ard or task.blocks else prior._scale.shape
    count = task.scales(d) + 1
    root = None if prior._root is None else pair_type(leading(prior._root).shape, dtype)
    prior = prior._with(array(prior.mean.shape or shape), array(shape), root)
    settings = Settings(prior, array(()), None if dof is None else array(()))
    best = Found(
        settings,
        array((), dtype=bool),
        array((), dtype=jnp.int32),
        array((task.scales(d),)) if task.blocks else None,
        array(()),
    )
    factors: Any = pair_type((count,), dtype)
    return best, _Maximum(factors, array((count,), dtype=bool), array(()), array(()))


def _storable_range(dtype: DTypeLike) -> dict[str, float]:
    return {"tiny": float(jnp.finfo(dtype).tiny), "huge": float(jnp.finfo(dtype).max)}


def constants(task: Task, noise_dof: Array | None, dtype: DTypeLike) -> dict[str, float]:
    """What a kernel needs to search for one scale."""
    return {
        "rounding": spectrum.rounding(dtype),
        "hidden_columns": task.hidden_columns,
        "grid_step": one_scale.GRID_STEP,
        "ridge": ascent.RIDGE,
        "learn_scale": task.scale_mode != "fixed",
        "learn_noise": task.learn_noise,
        "student": searched_dof(noise_dof, task) is not None,
        "max_steps": min(task.options.max_steps, 2**31 - 1),
        "tol": task.options.tol,
        **_storable_range(dtype),
    }


def _kernel(data: Data, given: Settings, task: Task, dtype: DTypeLike) -> Kernel | None:
    if task.options.optimizer is not None:
        return None
    d, ard, storable = sizes(data)[1], task.scale_mode == "ard", _storable_range(dtype)
    if task.blocks:
        model = blocks.constants(data, task.blocks, task.learn_noise, dtype)
        return Kernel("learn_blocks", {**model, **search.constants(task.options), **storable})
    of_relevance = {
        "distinct_eigenvalue": relevance.DISTINCT_EIGENVALUE,
        "distinct_rows": relevance.DISTINCT_ROWS,
        "warm_up": relevance.WARM_UP,
        "restarts": relevance.restarts(d).ravel().tolist() if ard else (),
        "ard": ard,
    }
    of_search = constants(task, given.noise_dof, dtype)
    return Kernel("learn", {**spectrum.constants(data, dtype), **of_search, **of_relevance})


def _chunk(room: int, data: Data, *_: object, **__: object) -> int:
    # Short chunks also keep one slow member from holding many others in the loops.
    n, d, _k = sizes(data)
    return room // (8 * (n + 1) * (d + 1))


_ONE_SCALE = Operation(partial(_learn, True), _declare, _kernel, resume=_resume, chunk=_chunk)
_ARD = dataclasses.replace(_ONE_SCALE, attempt=partial(_learn, False))


class Reported(NamedTuple):
    """The learned values that a failed fit replaces by NaN, and by False."""

    scale: Float[Array, "*D"]
    sigma: Float[Array, ""]
    converged: Bool[Array, ""]


def reported(best: Found, status: Int[Array, ""]) -> Reported:
    """This is an operation so that the native path leaves XLA no arithmetic to compile."""
    values = Reported(best.settings.prior._scale, best.settings.sigma, best.converged)
    return _backend.run(_REPORT, values, status)


def _reported(values: Reported, status: Int[Array, ""]) -> Reported:
    good = status < Status.IMPROPER
    scale, sigma = jnp.where(good, values.scale, jnp.nan), values.sigma * nan_unless(good)
    return Reported(scale, sigma, values.converged & good)


_REPORT = Operation(_reported, lambda values, _: values, lambda *_: Kernel("report_learned"))


def _scaled(given: Settings, factors: Point, task: Task) -> Settings:
    """Multiply the prior's scales by the first factors, and the noise by the last."""
    prior, sigma, dof = given
    flat, factor = prior._scale == jnp.inf, factors[:-1] if task.scale_mode == "ard" else factors[0]
    if task.blocks is not None:
        factor = factors[np.array(task.blocks)]
    scale = jnp.where(flat, jnp.inf, jnp.where(flat, 0, prior._scale) * factor)
    root = None if prior._root is None else prior._root * jnp.where(flat, 1, factor[..., None])
    mean = jnp.broadcast_to(prior.mean, prior.mean.shape or scale.shape)
    return Settings(prior._with(mean, scale, root), sigma * factors[-1], dof)


def _climb(
    reduced: Reduced, objective: Objective, given: Point, task: Task, restart: bool
) -> Summit:
    """From the best shared scale."""
    ends = jnp.stack([given[0], given[-1]])
    start = one_scale.start(reduced, ends, task.scale_mode != "fixed", task.learn_noise)
    if task.scale_mode != "ard":
        return ascent.maximise(objective, start, task.options)
    start = jnp.append(start[0] * (reduced.A != 0).any(0), start[1])
    if restart:
        return relevance.search(reduced, objective, start, task.options)
    # A member that will be redone with restarts gets a NaN, which ends this climb at once.
    start *= nan_unless(relevance.distinct(reduced))
    return ascent.maximise(objective, start, task.options)


def as_given(reduced: Reduced, sigma: Float[Array, ""]) -> Point:
    """The variances of the prior as it was given, and of this noise."""
    return (jnp.append(reduced.x_unit, sigma) / reduced.y_unit) ** 2


def search_rows(
    reduced: Reduced, sigma: Float[Array, ""], task: Task, restart: bool
) -> tuple[Point, Array, Array, Array]:
    """The factors for `_scaled`, which of them lie off their bounds, convergence and steps."""
    p, given = len(reduced.x_unit), as_given(reduced, sigma)
    form: components.Form = one_scale.form
    if task.scale_mode == "ard":
        form = relevance.form if restart else relevance.distinct_form(reduced)
    movable = jnp.full(p, task.scale_mode != "fixed")
    objective = Objective(
        partial(components.evaluate, form, reduced),
        lower=jnp.append(jnp.zeros(p), reduced.floor if task.learn_noise else 0),
        movable=jnp.append(movable, task.learn_noise),
    )
    top = _climb(reduced, objective, given, task, restart)

    informed = reduced.n > 0
    moved = objective.movable & informed
    factors = jnp.where(moved, jnp.sqrt(top.x / given), 1.0)
    converged = ~informed | (top.converged & reduced.resolved)
    return factors, moved & (top.x > objective.lower), converged, jnp.maximum(top.steps, 0)
