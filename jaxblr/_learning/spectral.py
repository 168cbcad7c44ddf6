"""One scale and one noise for each of many outputs, from one decomposition of X.

Each output has the search of `single` and the grid of `scale_mixture`, but in O(D) for each node.
`cpp/learning/spectral.cc` is the operation on one output in C++.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int

from .. import _backend
from .._backend import Kernel, Operation
from .._base.pair import array_type
from .._base.status import Status, worst
from .._model import accuracy, spectral
from .._model.conditioning import Settings
from .._model.posterior import Origin, Posterior, State
from .._model.prior import Prior
from .._model.problem import Basis
from .._model.spectral import Rotated, Spectral
from .._model.summary import Data, sizes
from . import components, implicit, integrated, one_scale, scale_mixture, single, spectrum
from .ascent import Point
from .learned import Learned, learned_type
from .single import Task
from .spectrum import Reduced, or_one

# The nodes' means lie near a curve, so a few directions hold their spread. The rest is dropped, and
# so is a direction that would add less than this share to every variance.
SPREADS, LEAST_SPREAD = 4, 1e-9


class _Shared(NamedTuple):
    """What the outputs' searches have in common."""

    spectrum: Float[Array, " D"]  # 0 for the flat directions
    flat: Bool[Array, " D"]
    columns: Float[Array, " D"]  # the lengths of those of A, less their flat parts
    n: Float[Array, ""]  # rows less flat weights
    noise_dof: Float[Array, ""] | None


class _Output(NamedTuple):
    products: Float[Array, " D"]
    rss: Float[Array, ""]
    size: Float[Array, ""]
    multiple: Float[Array, ""]  # of the prior's scales, as given
    sigma: Float[Array, ""]  # as given


class _Top(NamedTuple):
    multiple: Float[Array, ""]
    sigma: Float[Array, ""]
    repeats: Float[Array, ""]
    converged: Bool[Array, ""]
    steps: Int[Array, ""]


class _Mixture(NamedTuple):
    """One output's part of a `Spectral` posterior."""

    gains: Float[Array, " D"]
    variances: Float[Array, " D"]
    spread: Float[Array, "Q D"]
    multiple: Float[Array, ""]  # of the central prior
    sigma: Float[Array, ""]
    dof: Float[Array, ""]


_NO_MIXTURE = _Mixture._make([None] * len(_Mixture._fields))


class _Held(NamedTuple):
    """What the derivatives hold still. The last three are None unless there is a mixture."""

    factors: Point
    free: Bool[Array, " P"]
    repeats: Float[Array, ""]
    low: Float[Array, ""] | None
    high: Float[Array, ""] | None
    pivots: Int[Array, " Q"] | None


_Result = tuple[tuple[_Top, _Mixture], _Held]


def _reduced(shared: _Shared, output: _Output, task: Task) -> Reduced:
    """The search needs only the lengths of the columns of A, so one row stands for them."""
    longest = shared.columns.max()
    x_unit, y_unit = or_one(longest * output.multiple), or_one(output.size) ** 0.5
    seen = (shared.spectrum > 0) & (output.multiple > 0)
    e = jnp.where(seen, shared.spectrum, 1)
    z = output.products * lax.rsqrt(e) / y_unit
    unexplained = (shared.spectrum > 0) & ~seen
    left = jnp.where(unexplained, output.products**2 / or_one(shared.spectrum), 0).sum()
    dof = single.searched_dof(shared.noise_dof, task)
    rows = shared.columns[None], jnp.where(seen, e / or_one(longest) ** 2, 0), z
    rss = (output.rss + left) / y_unit**2
    return spectrum.of_rows(*rows, rss, shared.n, dof, x_unit[None], y_unit, jnp.bool(True))


def _learn(
    shared: _Shared, output: _Output, task: Task, integrate: bool, **static: DTypeLike
) -> _Result:
    reduced, repeats = _reduced(shared, output, task), jnp.zeros(())
    if task.learn_noise:
        repeats = spectrum.repeats(reduced, spectrum.rounding(static["stored"]))
    reduced = reduced._replace(n=reduced.n - repeats)
    factors, free, converged, steps = single.search_rows(reduced, output.sigma, task, True)
    held = _Held(factors, free, repeats, None, None, None)
    top = _top(shared, output, held, converged, steps)
    if not integrate:
        return (top, _NO_MIXTURE), held
    model, reduced = scale_mixture.model(reduced, output.sigma, shared.noise_dof)[:2]
    low, high = scale_mixture.grid(task, model, reduced)
    mixture, pivots = _mixed(
        shared, output, task, model, reduced, held._replace(low=low, high=high)
    )
    return (top, mixture), held._replace(low=low, high=high, pivots=pivots)


def _resume(
    held: _Held, shared: _Shared, output: _Output, task: Task, integrate: bool, **_: DTypeLike
) -> _Result:
    held = lax.stop_gradient(held)

    def rows(moving: tuple[_Shared, _Output], held: _Held) -> Reduced:
        reduced = _reduced(*moving, task)
        return reduced._replace(n=reduced.n - held.repeats)

    def evidence(logs: Point, moving: tuple[_Shared, _Output], held: _Held) -> Float[Array, ""]:
        reduced = rows(moving, held)
        x = single.as_given(reduced, moving[1].sigma) * (held.factors * jnp.exp(logs)) ** 2
        return components.value(reduced, components.parts(one_scale.form, reduced, x))

    logs = implicit.follow(evidence, jnp.zeros(2), held.free, (shared, output), held)
    held = held._replace(factors=held.factors * jnp.exp(logs))
    top = _top(shared, output, held, jnp.bool(True), jnp.int32(0))
    if not integrate:
        return (top, _NO_MIXTURE), held
    reduced = rows((shared, output), held)
    model, reduced = scale_mixture.model(reduced, output.sigma, shared.noise_dof)[:2]
    return (top, _mixed(shared, output, task, model, reduced, held)[0]), held


def _share(shared: _Shared, repeats: Float[Array, ""]) -> Float[Array, ""]:
    """A row and its repeats have one noise between them, so each holds only this share of it."""
    return 1 - repeats / jnp.where(repeats > 0, shared.n, 1)


def _top(shared: _Shared, output: _Output, held: _Held, converged: Array, steps: Array) -> _Top:
    sigma = output.sigma * held.factors[1] * _share(shared, held.repeats) ** 0.5
    return _Top(output.multiple * held.factors[0], sigma, held.repeats, converged, steps)


def _mixed(
    shared: _Shared,
    output: _Output,
    task: Task,
    model: scale_mixture.Model,
    reduced: Reduced,
    held: _Held,
) -> tuple[_Mixture, Int[Array, " Q"]]:
    assert held.low is not None and held.high is not None
    nodes = scale_mixture.on_grid(task, model, reduced, held.low, held.high)
    gain, within = nodes.weights @ nodes.gains, nodes.noises @ nodes.gains
    z = output.products * output.multiple / (reduced.x_unit[0] * reduced.y_unit)
    z = jnp.where(shared.flat, 0, z)
    spread, pivots = _few_rows(nodes.apart, z * z / within, held.pivots)

    share = _share(shared, held.repeats)
    noise = nodes.noises.sum()
    variance = noise * share * nodes.central  # that of the central prior
    unit = output.multiple / reduced.x_unit[0]
    mixture = _Mixture(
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


def _declare(
    shared: _Shared, _: _Output, task: Task, integrate: bool, stored: DTypeLike
) -> _Result:
    array, d = partial(array_type, dtype=jnp.float64), shared.spectrum.shape[0]
    number = array(())
    top = _Top(number, number, number, array((), dtype=bool), array((), dtype=jnp.int32))
    held = _Held(array((2,)), array((2,), dtype=bool), number, None, None, None)
    if not integrate:
        return (top, _NO_MIXTURE), held
    mixture = _Mixture(array((d,)), array((d,)), array((SPREADS, d)), number, number, number)
    pivots = array((SPREADS,), dtype=jnp.int32)
    return (top, mixture), held._replace(low=number, high=number, pivots=pivots)


def _kernel(
    shared: _Shared, _: _Output, task: Task, integrate: bool, stored: DTypeLike
) -> Kernel | None:
    if task.options.optimizer is not None:
        return None
    constants = {
        **spectrum.thresholds(shared.spectrum.shape[0], stored),
        **single.constants(task, shared.noise_dof, stored),
        **scale_mixture.constants(task),
        "least_spread": LEAST_SPREAD,
    }
    return Kernel("learn_spectral", constants)


def _chunk(room: int, shared: _Shared, *_: object, **__: object) -> int:
    return room // (scale_mixture.GRID.nodes * shared.spectrum.shape[0])


_ONE_OUTPUT = Operation(_learn, _declare, _kernel, resume=_resume, chunk=_chunk)


def learn(data: Data, given: Settings, task: Task, integrate: bool) -> Learned:
    """The prior must be `proportional`."""
    dtype = given.sigma.dtype
    return _backend.run(_OPERATION, data, given, task=task, integrate=integrate, dtype=dtype)


def _all_outputs(
    data: Data, given: Settings, task: Task, integrate: bool, dtype: DTypeLike
) -> Learned:
    given, (_, d, k) = _backend.cast(given, jnp.float64), sizes(data)
    basis, multiples = spectral.multiples(given.prior, k)
    problem = spectral.rotated(data, given.prior.mean, basis, dtype)
    along, flat = problem.along, problem.flat
    e = jnp.where(flat, 0, along.spectrum)
    columns = lax.stop_gradient(jnp.sqrt(e @ along.inverse**2))
    shared = _Shared(e, flat, columns, problem.seen.n - flat.sum(), given.noise_dof)
    sigma = jnp.broadcast_to(given.sigma, k)
    usable = (sigma > 0) & (sigma < jnp.inf)
    outputs = _Output(
        along.products, along.rss, problem.size, multiples, jnp.where(usable, sigma, 1)
    )
    one = partial(_backend.run, _ONE_OUTPUT, shared, task=task, integrate=integrate, stored=dtype)
    top, mixture = jax.vmap(one)(outputs)

    sigma = jnp.where(usable & _storable(top.multiple, basis, dtype), top.sigma, jnp.nan)
    prior = _multiplied(given.prior, basis, top.multiple, d)
    post = spectral.fitted(problem, top.multiple, Settings(prior, sigma, given.noise_dof), dtype)
    if integrate:
        post = _of_mixtures(problem, post, mixture, shared.n - top.repeats, dtype)
    good = post.status_per_output < Status.IMPROPER
    prior = prior._with(prior.mean, jnp.where(good, prior._scale, jnp.nan), prior._root)
    if task.scale_mode == "fixed":
        prior = given.prior
    converged, steps = (top.converged & good).all() & problem.resolved, top.steps.max()
    sigma, evidence = jnp.where(good, sigma, jnp.nan), post.log_evidence
    return Learned(prior, sigma, given.noise_dof, post, evidence, converged, steps)


def _storable(multiples: Float[Array, " K"], basis: Basis, dtype: DTypeLike) -> Bool[Array, " K"]:
    return single.is_storable(
        multiples * jnp.where(basis.scale == jnp.inf, 0, basis.scale).max(), dtype
    )


def _bases(basis: Basis, multiples: Float[Array, " K"], d: int) -> Basis:
    """One for each output."""
    flat = basis.flat(d)
    scale = jnp.where(flat, jnp.inf, jnp.where(flat, 0, basis.scale) * multiples[:, None])
    stretch = jnp.where(flat, 1, multiples[:, None, None])
    return Basis(scale, None if basis.root is None else basis.root * stretch)


def _multiplied(prior: Prior, basis: Basis, multiples: Float[Array, " K"], d: int) -> Prior:
    scale, root = _bases(basis, multiples, d)
    return Prior.tree_unflatten(2, (jnp.broadcast_to(prior.mean.T, scale.shape).T, scale.T, root))


def _of_mixtures(
    problem: Rotated, top: Posterior, mixture: _Mixture, n: Float[Array, " K"], dtype: DTypeLike
) -> Posterior:
    """As `integrated.of_mixture` stores one output. `n` counts each one's free rows."""
    mean, largest = problem.weights(mixture.gains), accuracy.limits(dtype, 1).largest
    accurate = (abs(mean).max(0) < largest) & (mixture.multiple < largest)
    statuses = worst(top.status_per_output, proper=mixture.dof > 0, accurate=accurate)
    # The outputs share their degrees of freedom, so they get the fewest that any of them has.
    fewest = jnp.where(statuses < Status.IMPROPER, n, n.max()).argmin()
    count, noise_dof = n[fewest] + problem.flat.sum(), mixture.dof[fewest] - n[fewest]
    form = Spectral(problem.design, mixture.multiple, mixture.variances, mixture.spread)
    magnitude = jnp.sqrt(problem.size) / lax.stop_gradient(mixture.sigma)
    state = State(form, mean, jnp.full_like(n, n[fewest]), magnitude, count, jnp.zeros_like(n))
    basis = _bases(problem.design.basis, mixture.multiple, len(mean))
    evidence = top.log_evidence_per_output
    return spectral.assembled(
        state, basis, mixture.sigma, noise_dof, evidence, statuses, Origin.MIXTURE
    )


def _declare_all(*args: Data | Settings, dtype: DTypeLike, **static: object) -> Learned:
    return learned_type(jax.eval_shape(partial(_all_outputs, dtype=dtype, **static), *args), dtype)


_OPERATION = Operation(_all_outputs, _declare_all)
