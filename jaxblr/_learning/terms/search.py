"""The root at which the evidence is highest: the best of several climbs."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from ..._backend.operation import Constants
from ..._linalg import factors
from .. import ascent, implicit
from ..ascent import RIDGE, Local, Matrix, Objective, Options, Point, Summit
from . import axes, scores
from .model import Model, Root, Structure, evidence, fit, rescaled


class Schedule(NamedTuple):
    """How much the search tries."""

    em_steps: int = 6  # before each climb from a fixed start
    many_levels: int = 500  # from this many on, a single full root has only one fixed start
    many_columns: int = 500  # beyond this many in the rest's terms, there is only one climb
    many_effects: int = 10  # beyond this many in the rest's terms, there is no scan
    scan_sizes: int = 12  # the points of the scan along each axis
    max_restarts: int = 4  # the climbs from peaks of the scan
    huge_root: float = 1e5  # the weights are nearly free, and Gram matrices still have digits
    least_noise: float = 1e-13  # of the first guess
    # Newton's method costs the cube of the root's entries. Beyond this many, a model with a leading
    # term climbs by secants, whose steps are more, and whose estimate of the gain is rougher.
    many_entries: int = 100
    secant_steps: int = 10  # times `max_steps`
    secant_tol: float = 0.01  # times `tol`


SCHEDULE = Schedule()


def constants(options: Options) -> Constants:
    """What a kernel needs to search."""
    limits = {"max_steps": min(options.max_steps, 2**31 - 1), "tol": options.tol}
    return {**SCHEDULE._asdict(), **limits, "ridge": RIDGE, "least_root": scores.LEAST_ROOT}


class Maximum(NamedTuple):
    """The best root is `spread` times the one that x holds."""

    x: Point
    spread: Root
    converged: Bool[Array, ""]
    steps: Int[Array, ""]

    def root(self, structure: Structure) -> Root:
        return self.spread @ structure.root(self.x)


class _Peaks(NamedTuple):
    """Roots from which a climb may reach another maximum."""

    roots: Float[Array, "S K K"]
    values: Float[Array, " S"]  # the evidence of each, or -inf if it is not worth a climb


_State = tuple[Int[Array, ""], tuple[Summit, Root], _Peaks]


def maximum(structure: Structure, model: Model, options: Options) -> Maximum:
    """Each climb begins at the identity of a rescaled model.

    The first climbs begin at fixed sizes of the root. The later ones begin at the peaks of a scan
    through the best maximum so far. One loop does both, so that the climb is compiled once.
    """
    k, start, noise = structure.size, structure.identity(), _noise_guess(structure, model)
    spreads = _starts(structure, model) / noise**0.5
    thorough = sum(levels * effects for levels, effects in structure.rest) <= SCHEDULE.many_columns
    few = (model.counts.max() < SCHEDULE.many_levels) | (structure.cells != (structure.leading,))
    fixed = jnp.where(few & thorough, len(spreads), 1)
    if not structure.leading:  # the last start is needed only if it lies beyond the others
        fixed -= thorough & ~((model.spare > 0.5) & (spreads[-1] > spreads[1]).any())

    def refined(_: Array, spread: Root) -> Root:
        return spread @ scores.em_step(structure, rescaled(structure, model, spread))

    def climb(spread: Root) -> Summit:
        scaled, rounding = rescaled(structure, model, spread), 1e-15 * model.n
        error = rounding * (1 / noise + (spread * spread).sum())
        top = _climb(structure, scaled, options, error)
        # A climb that did not converge must not win by a rounding error.
        return top._replace(value=top.value + jnp.where(top.converged, rounding / noise, 0))

    def advance(state: _State) -> _State:
        i, best, peaks = state
        early, highest = i < fixed, peaks.values.argmax()
        spread = jnp.where(early, spreads[i], peaks.roots[highest])
        spread = lax.fori_loop(0, jnp.where(early, SCHEDULE.em_steps, 0), refined, spread)
        top = climb(spread)
        better = (i == 0) | top.beats(best[0])
        best = ascent.choose(better, (top, spread), best)
        peaks = peaks._replace(values=peaks.values.at[highest].set(-jnp.inf))
        if thorough and k - structure.leading <= SCHEDULE.many_effects:
            rescan = jnp.where(early, i == fixed - 1, better)
            scan = partial(_scan, structure, model, noise)
            peaks = lax.cond(rescan, scan, lambda *_: peaks, *best)
        return i + 1, best, peaks

    def unfinished(state: _State) -> Bool[Array, ""]:
        i, _, peaks = state
        return (i < fixed) | ((i < fixed + SCHEDULE.max_restarts) & (peaks.values > -jnp.inf).any())

    points = (k + (k > 1)) * SCHEDULE.scan_sizes
    none = _Peaks(jnp.zeros((points, k, k)), jnp.full(points, -jnp.inf, float))
    first = jnp.int32(0), (ascent.unvisited(start), jnp.eye(k)), none
    top, spread = lax.while_loop(unfinished, advance, first)[1]
    x = jnp.where(abs(top.x) < 1e-8, 0, top.x)  # a variance that is 0 should read as 0
    return Maximum(x, spread, top.converged, jnp.maximum(top.steps, 0))


def _climb(structure: Structure, model: Model, options: Options, error: Array) -> Summit:
    """From the identity. `error` is that of the evidence."""
    start = structure.identity()
    if structure.leading and len(start) > SCHEDULE.many_entries:
        steps = min(options.max_steps * SCHEDULE.secant_steps, 2**31 - 1)
        patient = options._replace(max_steps=steps, tol=options.tol * SCHEDULE.secant_tol)
        return ascent.by_secants(partial(scores.slope, structure, model), start, patient, error)
    evaluate = lambda x: _local(*scores.derivatives(structure, model, x))
    # Only the roots of blocks meet an optax optimiser, which needs a bound.
    lower = jnp.full_like(start, -jnp.inf if options.optimizer is None else 0)
    objective = Objective(evaluate, lower, jnp.ones(len(start), bool), error)
    return ascent.maximise(objective, start, options)


def followed(structure: Structure, model: Model, top: Maximum) -> Maximum:
    """The same maximum, with the derivatives that the model's give it."""

    def height(x: Point, model: Model, spread: Root) -> Float[Array, ""]:
        return evidence(structure, model, spread @ structure.root(x))

    free = jnp.ones(len(top.x), bool)
    return top._replace(x=implicit.follow(jax.grad(height), top.x, free, model, top.spread))


def _noise_guess(structure: Structure, model: Model) -> Float[Array, ""]:
    if model.noise is not None:
        return model.noise
    rss = fit(structure, model, SCHEDULE.huge_root * jnp.eye(structure.size)).rss
    guess = jnp.fmin(jnp.fmax(rss / model.spare, SCHEDULE.least_noise), 1)
    return jnp.where(model.spare > 0.5, guess, 1)


def _starts(structure: Structure, model: Model) -> Float[Array, "S K K"]:
    eye, q = jnp.eye(structure.size), structure.leading
    starts = [eye, 30 * eye, 0.1 * eye]
    if q > structure.cells[0]:
        # Collinear columns, such as 1 and a year, can need huge variances that nearly cancel.
        inverse = factors.solve(factors.cholesky(model.ZZ.sum(0) / model.counts[0]), eye[:q, :q])
        inflation = jnp.nan_to_num(jnp.linalg.norm(inverse, axis=1), nan=1)
        starts.append(3 * eye.at[:q, :q].multiply(inflation))
    if not q:
        starts.append(jnp.diag(_freeing(structure, model)))
    return jnp.stack(starts)


def _freeing(structure: Structure, model: Model) -> Float[Array, " K"]:
    """For each of the rest's effects, the SD that leaves the least certain of its weights free.

    A column that is small or collinear within its term has a maximum of its own that far out.
    """
    gram = model.gram[:-1, :-1]
    seen = (gram.diagonal() > 0) & ~model.flat
    ridge = jnp.where(gram.diagonal() > 0, gram.diagonal() / SCHEDULE.huge_root**2, 1)
    inverse = factors.solve(factors.cholesky(gram + jnp.diag(ridge)), jnp.eye(len(gram)))
    sizes = jnp.where(seen, jnp.linalg.norm(inverse, axis=1), 0)
    return jnp.ones(structure.size).at[model.effect].max(sizes)


def _scan(structure: Structure, model: Model, noise: Array, top: Summit, spread: Root) -> _Peaks:
    """Vary the length of each principal axis of the best root, and of all together, on a grid.

    Large groups can agree on one variance and small groups on another, and then each is a maximum.
    The grid runs from a length that no level can detect to one that explains all the variance of y.
    """
    k, least = structure.size, jnp.sqrt(0.1 / model.counts.max())
    most = jnp.sqrt(10 * model.n / model.counts.min() / noise)
    directions, variances = axes.principal(structure, model, spread @ structure.root(top.x))
    lengths = jnp.fmax(jnp.sqrt(variances), least)
    if not structure.leading:  # see `_freeing`
        most = jnp.maximum(most, lengths.max())
    ratio = (most / least) ** (1 / (SCHEDULE.scan_sizes - 1))
    grid = least * ratio ** jnp.arange(SCHEDULE.scan_sizes)

    rays = np.vstack([np.eye(k, dtype=bool), *[np.ones(k, bool)] * (k > 1)])  # the axes that move
    growth = grid / jnp.where(rays, lengths, 0).max(1, keepdims=True)
    tried = jnp.maximum(lengths * jnp.where(rays[:, None], growth[..., None], 1), least)
    roots = (directions * tried[:, :, None]).reshape(-1, k, k)
    values = lax.map(partial(evidence, structure, model), roots).reshape(growth.shape)
    values = jnp.fmax(values, -jnp.inf)

    padded = jnp.pad(values, ((0, 0), (1, 1)), constant_values=-jnp.inf)
    peak = (values > padded[:, :-2]) & (values >= padded[:, 2:])
    # The peak next to the best maximum is that maximum again, unless it is higher.
    near = (abs(jnp.log(growth)) < jnp.log(ratio)) | ((grid == grid[-1]) & (growth < 1))
    known = near & top.converged & (values <= top.value + 1e-6)
    return _Peaks(roots, jnp.where(peak & ~known, values, -jnp.inf).ravel())


def _local(value: Float[Array, ""], gradient: Point, hessian: Matrix) -> Local:
    """What the ascent needs. Its information is the curvature with positive eigenvalues."""
    curvature = -hessian
    sizes, directions = jnp.linalg.eigh(jnp.nan_to_num(curvature))
    largest, lowest = abs(sizes).max(), directions[:, 0]
    information = directions * jnp.maximum(abs(sizes), RIDGE * largest) @ directions.T
    # A variance of 0 is stationary even when it is a minimum, so nudge the search off it.
    nudge = jnp.where(sizes[0] < -1e-6 * largest, 1e-3 * abs(sizes[0]) ** 0.5, 0)
    gradient += jnp.copysign(nudge, gradient @ lowest) * lowest
    return Local(value, gradient, curvature, information)
