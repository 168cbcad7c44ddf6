"""Climb to a maximum above lower bounds: by Newton's method, or with an optax optimiser.

`cpp/learning/ascent.h` is Newton's method in C++.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from .._base.pytree import PyTree
from .._linalg.tiny import batch_last, inverse, spread, total
from . import secants

T = TypeVar("T")
Point = Float[Array, " P"]
Matrix = Float[Array, "P P"]

# Duplicate columns make the curvature singular, because a whole line of points is equally high.
# Adding this to its scaled diagonal lets Newton's method settle on one of them.
RIDGE = 1e-9


class Local(NamedTuple):
    """The objective around a point."""

    value: Float[Array, ""]
    gradient: Point
    curvature: Matrix  # minus the Hessian
    information: Matrix  # a positive semi-definite stand-in for it, better far from the maximum


class Slope(NamedTuple):
    """The same without the curvature. Such an objective must have no bounds."""

    value: Float[Array, ""]
    gradient: Point


class Objective(NamedTuple):
    evaluate: Callable[[Point], Local]
    lower: Point
    movable: Bool[Array, " P"]
    rounding: Float[Array, ""] | float = 0.0  # of the value, if it is more than a few ulp


class Options(NamedTuple):
    optimizer: Any
    max_steps: int
    tol: float  # the gain in the objective that is not worth another step


class Summit(NamedTuple):
    x: Point
    value: Float[Array, ""]
    converged: Bool[Array, ""]
    steps: Int[Array, ""]

    def beats(self, other: "Summit") -> Bool[Array, ""]:
        """Whether this summit is higher. Within 1e-6, one that converged wins."""
        margin = jnp.where(self.converged & ~other.converged, -1e-6, 1e-6)
        return (self.value > other.value + margin) | (other.value != other.value)


# The best point so far and its Newton step, and then what each way of climbing remembers.
_Newton = tuple[Summit, Point, Array, Array | float, PyTree]  # the gain, the share to try, secants
_Optax = tuple[Summit, Point, Point, PyTree]  # θ, and the optimiser's state
# At a point: the value, the step from there, what that gains, and the secants if there are any.
_Plan = tuple[Array, Point, Array, PyTree]


def unvisited(x: Point) -> Summit:
    return Summit(x, jnp.float64(-jnp.inf), jnp.bool(False), jnp.int32(-1))


def maximise(objective: Objective, start: Point, options: Options) -> Summit:
    return (_newton if options.optimizer is None else _with_optax)(objective, start, options)


def choose(condition: Bool[Array, ""], a: T, b: T) -> T:
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), a, b)


def by_secants(
    evaluate: Callable[[Point], Slope], start: Point, options: Options, rounding: Array
) -> Summit:
    """Climb with no bounds, where the curvature would cost too much."""

    def plan(x: Point, known: secants.Secants) -> _Plan:
        value, gradient = evaluate(x)
        step = secants.step(known := secants.added(known, x, gradient))
        return value, step, gradient @ step / 2, known

    return _climb(plan, secants.none(start), start, -jnp.inf, rounding, options)


def _newton(objective: Objective, start: Point, options: Options) -> Summit:
    def plan(x: Point, _: None) -> _Plan:
        local = objective.evaluate(x)
        return local.value, *_step(objective, x, local), None

    return _climb(plan, None, start, objective.lower, objective.rounding, options)


def _climb(
    plan: Callable[[Point, Any], _Plan],
    memory: PyTree,
    start: Point,
    lower: Point | float,
    rounding: Float[Array, ""] | float,
    options: Options,
) -> Summit:
    """Each pass of the loop tries one point, so a batch never waits for a line search."""

    def attempt(state: _Newton) -> _Newton:
        best, step, gain, length, memory = state
        x = jnp.maximum(lower, best.x + length * step)
        value, new_step, new_gain, new_memory = plan(x, memory)
        # Near the top the gradient is still accurate, while changes of the value are noise.
        noise = rounding + 1e-13 * abs(value) + jnp.where(gain < 1e-5, 1e-6, 0)
        rise = value - best.value
        better = (rise >= 0.1 * length * gain - noise) & jnp.isfinite(new_gain)
        # If the objective rose as if it had no curvature, the next step is twice as long.
        straight = (best.steps >= 0) & (rise > 1.6 * length * gain + noise) & (new_gain > gain / 2)
        here = Summit(x, value, new_gain <= options.tol, best.steps + 1)
        onward = here, new_step, new_gain, jnp.where(straight, 2 * length, 1.0), new_memory
        back = best._replace(steps=here.steps), step, gain, length / 3, memory
        return choose(better, onward, back)

    def unfinished(state: _Newton) -> Bool[Array, ""]:
        best, _, _, length, _ = state
        alive = (best.steps < 0) | (jnp.isfinite(best.value) & (length > 1e-12))
        return alive & ~best.converged & (best.steps < options.max_steps)

    first: _Newton = unvisited(start), 0 * start, jnp.float64(0), 1.0, memory
    best, step, *_ = lax.while_loop(unfinished, attempt, first)
    return _finished(lower, best, step)


def _finished(lower: Point | float, best: Summit, step: Point) -> Summit:
    """Take the last Newton step too. It doubles the correct digits of x, and lands on bounds."""
    return best._replace(x=jnp.maximum(lower, best.x + jnp.where(best.converged, step, 0)))


def _step(objective: Objective, x: Point, local: Local) -> tuple[Point, Float[Array, ""]]:
    """The step to the top of a quadratic model within the bounds, and about what it gains."""
    size = local.information.diagonal()
    free = objective.movable & (size != 0) & ~((x <= objective.lower) & (local.gradient <= 0))
    unit = jnp.where(free, lax.rsqrt(abs(size)), 0)
    gradient, eye = jnp.where(free, unit * local.gradient, 0), jnp.eye(len(x))
    curvature, information = (
        jnp.where(free & free[:, None], unit * M * unit[:, None] + RIDGE * eye, eye)
        for M in (local.curvature, local.information)
    )
    # Near the top we use the curvature if it is definite, and otherwise the information.
    (newton, pivots), (scoring, _) = map(inverse, (curvature, information))
    near = (pivots > 0).all() & (abs(gradient) < 0.5).all()
    room = jnp.where(free, (objective.lower - x) / unit, -jnp.inf)
    (step,) = _within(jnp.where(near, newton, scoring), gradient, room)
    exact = jnp.where(step <= room, objective.lower - x, unit * step)
    return exact, total(gradient * step) / 2


@batch_last
def _within(P: Float[Array, "P P *batch"], gradient: Array, room: Array) -> tuple[Array]:
    """Walk towards the top of the quadratic model whose inverse curvature is P.

    A variable that meets its bound, which is `room` away, stays there, and the others go on.
    """

    def slide(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        position, target, P = state
        share = jnp.where(target < room, (room - position) / (target - position), jnp.inf)
        hit = (spread(jnp.arange(len(position)), position) == share.argmin(0)) & (target < room)
        column = total(jnp.where(hit, P, 0), 1)
        pull = jnp.where(hit.any(0), column / total(jnp.where(hit, column, 0), 0), 0)
        moved = target + pull * total(jnp.where(hit, room - target, 0), 0)
        P = jnp.where(hit | hit[:, None], 0, P - pull * column[:, None])
        position += jnp.minimum(share.min(0), 1) * (target - position)
        return position, jnp.where(hit, room, moved), P

    first = 0 * gradient, total(P * gradient, 1), P
    return lax.while_loop(lambda state: (state[1] < room).any(), slide, first)[1:2]


def _with_optax(objective: Objective, start: Point, options: Options) -> Summit:
    """The optimiser sees x = lower + unit sinh²(θ): a logarithm, but smooth through the bound."""
    import optax  # it takes a while to load, and few calls need it

    optimizer = optax.with_extra_args_support(options.optimizer)
    size = objective.evaluate(start).information.diagonal()
    movable = objective.movable & (size > 0)
    unit = jnp.where(movable, 0.1 * lax.rsqrt(size), 1.0)

    def place(theta: Point) -> Point:
        return jnp.where(movable, objective.lower + unit * jnp.sinh(theta) ** 2, start)

    @jax.custom_jvp
    def loss(theta: Point) -> Float[Array, ""]:
        return -objective.evaluate(place(theta)).value

    @loss.defjvp
    def loss_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
        x, change = jax.jvp(place, primals, tangents)
        local = objective.evaluate(x)
        return -local.value, -jnp.where(movable, local.gradient, 0) @ change

    def advance(state: _Optax) -> _Optax:
        best, best_step, theta, memory = state
        local = objective.evaluate(place(theta))
        step, gain = _step(objective, place(theta), local)
        here = Summit(place(theta), local.value, gain <= options.tol, best.steps + 1)
        kept = here.converged | (here.value > best.value)
        best, best_step = choose(kept, (here, step), (best._replace(steps=here.steps), best_step))
        grad = jnp.where(movable, -local.gradient * unit * jnp.sinh(2 * theta), 0)
        updates, memory = optimizer.update(
            grad, memory, theta, value=-local.value, grad=grad, value_fn=loss
        )
        return best, best_step, theta + updates, memory

    def unfinished(state: _Optax) -> Bool[Array, ""]:
        best, _, theta, _ = state
        return jnp.isfinite(theta).all() & ~best.converged & (best.steps < options.max_steps)

    # The gradient in θ vanishes on the bound, so start a little off it.
    theta = jnp.maximum(jnp.arcsinh(jnp.sqrt(abs(start - objective.lower) / unit)), 0.5)
    first = unvisited(start), 0 * start, theta, optimizer.init(theta)
    return _finished(objective.lower, *lax.while_loop(unfinished, advance, first)[:2])
