"""The scale and the noise of one output, along a decomposition that many share.

It has the search of `single` and the grid of `scale_mixture`, but in O(D) for each node.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int

from .._backend import Operation
from .._base.pair import array_type
from . import components, implicit, one_scale, scale_mixture, single, spectrum
from .ascent import Point
from .scale_mixture import Span
from .single import Task
from .spectrum import Reduced, or_one

# The nodes' means lie near a curve, so a few directions hold their spread. The rest is dropped, and
# so is a direction that would add less than this share to every variance.
SPREADS, LEAST_SPREAD = 4, 1e-9


class Shared(NamedTuple):
    """What the outputs' searches have in common."""

    spectrum: Float[Array, " D"]  # 0 for the flat directions
    flat: Bool[Array, " D"]
    columns: Float[Array, " D"]  # the lengths of those of A, less their flat parts
    condition: Float[Array, ""]  # see `scale_mixture.model`
    n: Float[Array, ""]  # rows less flat weights
    noise_dof: Float[Array, ""] | None


class Output(NamedTuple):
    products: Float[Array, " D"]
    rss: Float[Array, ""]
    size: Float[Array, ""]
    multiple: Float[Array, ""]  # of the prior's scales, as given
    sigma: Float[Array, ""]  # as given


class Top(NamedTuple):
    multiple: Float[Array, ""]
    sigma: Float[Array, ""]
    repeats: Float[Array, ""]
    converged: Bool[Array, ""]
    steps: Int[Array, ""]


class Mixture(NamedTuple):
    """One output's part of a `Spectral` posterior."""

    gains: Float[Array, " D"]
    variances: Float[Array, " D"]
    spread: Float[Array, "Q D"]
    multiple: Float[Array, ""]  # of the central prior
    sigma: Float[Array, ""]
    dof: Float[Array, ""]


_NO_MIXTURE = Mixture._make([None] * len(Mixture._fields))


class _Held(NamedTuple):
    """What the derivatives hold still. The last two are None unless there is a mixture."""

    factors: Point
    free: Bool[Array, " P"]
    repeats: Float[Array, ""]
    span: Span | None
    pivots: Int[Array, " Q"] | None


_Result = tuple[tuple[Top, Mixture], _Held]


def _reduced(shared: Shared, output: Output, task: Task) -> Reduced:
    """The search needs only the lengths of the columns of A, so one row stands for them."""
    longest = shared.columns.max()
    x_unit, y_unit = or_one(longest * output.multiple), or_one(output.size) ** 0.5
    seen = (shared.spectrum > 0) & (output.multiple > 0)
    e = jnp.where(seen, shared.spectrum, 1)
    z = output.products * lax.rsqrt(e) / y_unit
    unexplained = (shared.spectrum > 0) & ~seen
    left = jnp.where(unexplained, output.products**2 / or_one(shared.spectrum), 0).sum()
    dof = single.searched_dof(shared.noise_dof, task)
    rows = shared.columns[None] / or_one(longest), jnp.where(seen, e / or_one(longest) ** 2, 0), z
    rss = (output.rss + left) / y_unit**2
    return spectrum.of_rows(*rows, rss, shared.n, dof, x_unit[None], y_unit, jnp.bool(True))


def _learn(
    shared: Shared, output: Output, task: Task, integrate: bool, **static: DTypeLike
) -> _Result:
    reduced, repeats = _reduced(shared, output, task), jnp.zeros(())
    if task.learn_noise:
        repeats = spectrum.repeats(
            reduced, spectrum.rounding(static["stored"]), task.hidden_columns
        )
    reduced = reduced._replace(n=reduced.n - repeats)
    factors, free, converged, steps = single.search_rows(reduced, output.sigma, task, True)
    held = _Held(factors, free, repeats, None, None)
    top = _top(shared, output, held, converged, steps)
    if not integrate:
        return (top, _NO_MIXTURE), held
    model, reduced = scale_mixture.model(reduced, shared.condition, output.sigma, shared.noise_dof)[
        :2
    ]
    held = held._replace(span=scale_mixture.grid(task, model, reduced))
    mixture, pivots = _mixed(shared, output, task, model, reduced, held)
    return (top, mixture), held._replace(pivots=pivots)


def _resume(
    held: _Held, shared: Shared, output: Output, task: Task, integrate: bool, **_: DTypeLike
) -> _Result:
    held = lax.stop_gradient(held)

    def rows(moving: tuple[Shared, Output], held: _Held) -> Reduced:
        reduced = _reduced(*moving, task)
        return reduced._replace(n=reduced.n - held.repeats)

    def evidence(logs: Point, moving: tuple[Shared, Output], held: _Held) -> Float[Array, ""]:
        reduced = rows(moving, held)
        x = single.as_given(reduced, moving[1].sigma) * (held.factors * jnp.exp(logs)) ** 2
        return components.value(reduced, components.parts(one_scale.form, reduced, x))

    logs = implicit.follow(jax.grad(evidence), jnp.zeros(2), held.free, (shared, output), held)
    held = held._replace(factors=held.factors * jnp.exp(logs))
    top = _top(shared, output, held, jnp.bool(True), jnp.int32(0))
    if not integrate:
        return (top, _NO_MIXTURE), held
    reduced = rows((shared, output), held)
    model, reduced = scale_mixture.model(reduced, shared.condition, output.sigma, shared.noise_dof)[
        :2
    ]
    return (top, _mixed(shared, output, task, model, reduced, held)[0]), held


def _share(shared: Shared, repeats: Float[Array, ""]) -> Float[Array, ""]:
    """A row and its repeats have one noise between them, so each holds only this share of it."""
    return 1 - repeats / jnp.where(repeats > 0, shared.n, 1)


def _top(shared: Shared, output: Output, held: _Held, converged: Array, steps: Array) -> Top:
    sigma = output.sigma * held.factors[1] * _share(shared, held.repeats) ** 0.5
    return Top(output.multiple * held.factors[0], sigma, held.repeats, converged, steps)


def _mixed(
    shared: Shared,
    output: Output,
    task: Task,
    model: scale_mixture.Model,
    reduced: Reduced,
    held: _Held,
) -> tuple[Mixture, Int[Array, " Q"]]:
    assert held.span is not None
    nodes = scale_mixture.on_grid(task, model, reduced, held.span)
    gain, within = nodes.weights @ nodes.gains, nodes.noises @ nodes.gains
    z = output.products * output.multiple / (reduced.x_unit[0] * reduced.y_unit)
    z = jnp.where(shared.flat, 0, z)
    spread, pivots = _few_rows(nodes.apart, z * z / within, held.pivots)

    share = _share(shared, held.repeats)
    noise = nodes.noises.sum()
    variance = noise * share * nodes.central  # that of the central prior
    unit = output.multiple / reduced.x_unit[0]
    mixture = Mixture(
        jnp.where(shared.flat, 1, gain * unit**2),
        jnp.where(shared.flat, noise * reduced.y_unit**2, within / variance),
        spread * z * lax.rsqrt(variance),
        jnp.sqrt(variance) * reduced.y_unit * unit,
        jnp.sqrt(noise * share) * reduced.y_unit,
        nodes.dof,
    )
    return mixture, pivots


def _few_rows(
    rows: Float[Array, "M D"], weights: Float[Array, " D"], pivots: Int[Array, " Q"] | None
) -> tuple[Float[Array, "Q D"], Int[Array, " Q"]]:
    """A few rows with nearly the same products, by Cholesky's method with pivoting.

    Each pivot is the column with the most left of its weighted square, or -1 if none has enough.
    """
    left, found, chosen = (rows * rows).sum(0), jnp.zeros((0, rows.shape[1])), []
    for q in range(SPREADS):
        best = jnp.where((left * weights).max() > LEAST_SPREAD, (left * weights).argmax(), -1)
        pivot = best if pivots is None else pivots[q]
        products = rows[:, pivot] @ rows - found[:, pivot] @ found
        row = jnp.where(pivot < 0, 0, products * lax.rsqrt(jnp.where(pivot < 0, 1, left[pivot])))
        left, found = left - row * row, jnp.vstack([found, row])
        chosen.append(pivot)
    return found, jnp.stack(chosen)


def _declare(shared: Shared, _: Output, task: Task, integrate: bool, stored: DTypeLike) -> _Result:
    array, d = partial(array_type, dtype=jnp.float64), shared.spectrum.shape[0]
    number = array(())
    top = Top(number, number, number, array((), dtype=bool), array((), dtype=jnp.int32))
    held = _Held(array((2,)), array((2,), dtype=bool), number, None, None)
    if not integrate:
        return (top, _NO_MIXTURE), held
    mixture = Mixture(array((d,)), array((d,)), array((SPREADS, d)), number, number, number)
    pivots = array((SPREADS,), dtype=jnp.int32)
    return (top, mixture), held._replace(span=Span(*[number] * 4), pivots=pivots)


def _chunk(room: int, shared: Shared, *_: object, **__: object) -> int:
    return room // (scale_mixture.GRID.nodes * shared.spectrum.shape[0])


OPERATION = Operation(_learn, _declare, resume=_resume, chunk=_chunk)
