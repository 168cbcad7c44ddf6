"""The operation behind `learn_pooled`: the best population, and each group's posterior in it.

`cpp/learning/pooling.cc` is the same operation in C++.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from .. import _backend
from .._backend import Kernel, Operation
from .._base.pair import leading, pair_type
from .._base.status import Status, nan_unless, worst
from .._linalg import lapack, triangular
from .._model.accuracy import POOLING
from .._model.posterior import Origin, Posterior, State, safe_sqrt
from .._model.prior import Prior
from .._model.problem import Basis
from .._model.summary import Summary
from . import ascent, implicit, mixed, pooled_mixture
from .ascent import RIDGE, Local, Objective, Options, Point, Summit
from .learned import Pooled
from .mixed import Design, Frame, Groups, Population
from .pooled_mixture import Proposal
from .spectrum import NOISE_FLOOR


class _Schedule(NamedTuple):
    """How much the search tries. The C++ gets these same numbers, in this order."""

    em_steps: int = 6  # before each climb from a fixed start
    many_groups: int = 500  # from this many on, a full covariance has only one fixed start
    scan_sizes: int = 12  # the points of the scan along each axis
    max_restarts: int = 4  # the climbs from peaks of the scan


_SCHEDULE = _Schedule()
# With more weights or hyperparameters than this, the time goes into large matrix products and
# eigenvalues, which XLA and LAPACK do faster than the kernel.
_MAX_NATIVE_SIZE = 300


def run(summaries: Summary, sigma: Array | None, design: Design, options: Options) -> Pooled:
    dtype = leading(summaries._count).dtype
    return _backend.run(_OPERATION, summaries, sigma, design=design, options=options, dtype=dtype)


class _Maximum(NamedTuple):
    """Where the search ended, from which the result and its derivatives follow."""

    x: Point
    spread: Float[Array, "D Q"]  # of the frame in which x lies
    converged: Bool[Array, ""]
    steps: Int[Array, ""]
    proposal: Proposal  # its fields are None unless the design integrates


def _learn(
    summaries: Summary, sigma: Array | None, design: Design, options: Options, dtype: Any
) -> tuple[Pooled, _Maximum]:
    at, guess = mixed.frame(summaries, design)
    data = mixed.groups(summaries, _backend.cast(sigma, jnp.float64), at)
    guess = guess if data.noise is None else data.noise
    unit, proposal = at.spread, Proposal(None, None, None)
    top, at = _search(data, at, guess, design, options)
    x = jnp.where(abs(top.x) < 1e-8, 0, top.x)  # a variance that is 0 should read as 0
    if design.integrate:
        proposal = pooled_mixture.proposal(design, data, at, unit, x)
    maximum = _Maximum(x, at.spread, top.converged, top.steps, proposal)
    return _result(maximum, summaries, sigma, data, at, design), maximum


def _resume(
    top: _Maximum, summaries: Summary, sigma: Array | None, design: Design, **_: Any
) -> tuple[Pooled, _Maximum]:
    top = lax.stop_gradient(top)
    at = mixed.frame(lax.stop_gradient(summaries), design)[0]._replace(spread=top.spread)
    data = mixed.groups(summaries, _backend.cast(sigma, jnp.float64), at)
    x = implicit.follow(partial(_evidence, design), top.x, jnp.ones(len(top.x), bool), data, at)
    return _result(top._replace(x=x), summaries, sigma, data, at, design), top._replace(x=x)


def _result(
    top: _Maximum, summaries: Summary, sigma: Array | None, data: Groups, at: Frame, design: Design
) -> Pooled:
    found = mixed.population(top.x, data, at, design)

    accurate = POOLING.accurate(found.noise, data.n.sum(), at.condition)
    valid = sigma is None or (sigma > 0) & jnp.isfinite(sigma)
    status = worst(Status.OK, valid=valid, proper=at.determined, accurate=accurate)
    good = status < Status.IMPROPER
    at = at._replace(unit=at.unit * nan_unless(good))
    noise = at.unit * jnp.sqrt(found.noise)
    mean = at.centre + at.unit * triangular.solve(at.R, found.mean[:, None])[:, 0]
    mean_root = at.unit * triangular.solve(
        at.R, triangular.solve(found.mean_factor, jnp.eye(len(mean)))
    )
    root = noise * found.root
    square = jnp.pad(root, ((0, 0), (0, len(root) - root.shape[1])))
    leaves = (
        mean,
        safe_sqrt((root * root).sum(1)),
        None if design.diagonal else square,
    )

    member = partial(_posterior, found, at, mean, summaries._outputs)
    each = data.gram, data.n, data.log_weight, found.log_det, found.squares, found.evidences
    posteriors = jax.vmap(member, -1)(*each, jnp.maximum(status, summaries._status))
    evidence, mean_dof = found.log_evidence, None
    if design.integrate:
        mixture = top.x, top.proposal, posteriors
        posteriors, mean_root, mean_dof, integral = pooled_mixture.posteriors(
            design, data, at, *mixture
        )
        evidence = integral if design.marginal else evidence
    return Pooled(
        Prior.tree_unflatten(1, leaves),
        noise.reshape(summaries._outputs),
        None,
        posteriors,
        evidence * nan_unless(good),
        top.converged & good,
        jnp.maximum(top.steps, 0),
        mean_root @ mean_root.T,
        mean_dof=mean_dof,
    )


def declare(summaries: Summary, sigma: Any, design: Design, dtype: Any, **_: Any) -> Any:
    (g, d, _k), outputs = leading(summaries._z).shape, summaries._outputs
    array: Any = lambda *shape, dtype=dtype: jax.ShapeDtypeStruct(shape, dtype)
    pair: Any = lambda *shape: pair_type(shape, dtype)
    factor = pair(g, *triangular.packed_shape(d))
    posteriors = Posterior(
        State(factor, pair(g, d, 1), pair(g, 1), array(g, 1), pair(g), pair(g, 1)),
        Basis(array(g, d), pair(g, d, d)),
        array(g),
        array(g),
        array(g, *outputs),
        array(g, dtype=jnp.int32),
        array(g, dtype=jnp.int32),
    )
    prior = Prior.tree_unflatten(1, (array(d), array(d), None if design.diagonal else pair(d, d)))
    search = array(dtype=bool), array(dtype=jnp.int32)
    fields = prior, array(*outputs), None, posteriors, array(), *search, array(d, d)
    result = Pooled(*fields, mean_dof=array(d) if design.integrate else None)
    size, spread = len(mixed.start(design)), pair(d, len(design.varying) or 1)
    node = pair(len(pooled_mixture.entries(design)[0]))
    proposal = Proposal(spread, node, node) if design.integrate else Proposal(None, None, None)
    return result, _Maximum(pair(size), spread, *search, proposal)


def _kernel(
    summaries: Summary, sigma: Any, design: Design, options: Options, **_: Any
) -> Kernel | None:
    d = leading(summaries._z).shape[1]
    if max(d, len(mixed.start(design))) > _MAX_NATIVE_SIZE:
        return None
    constants = {**POOLING._asdict(), **_SCHEDULE._asdict(), **pooled_mixture.CONSTANTS}
    constants |= {"ridge": RIDGE, "max_steps": options.max_steps, "tol": options.tol}
    constants |= {"noise_floor": NOISE_FLOOR, **design._asdict()}
    return Kernel("learn_pooled", constants)


_OPERATION = Operation(_learn, declare, _kernel, resume=_resume)


def _evidence(design: Design, x: Point, data: Groups, at: Frame) -> Float[Array, ""]:
    return mixed.population(x, data, at, design).log_evidence


class _Peaks(NamedTuple):
    """Spreads from which a climb may reach another maximum."""

    spreads: Float[Array, "M D Q"]
    values: Float[Array, " M"]  # the evidence of each, or -inf if it is not worth a climb


def _search(
    data: Groups, at: Frame, noise: Array, design: Design, options: Options
) -> tuple[Summit, Frame]:
    """The best of several climbs, each in a frame of its own.

    The first climbs begin at fixed sizes of the covariance. The later ones begin at the peaks of a
    scan through the best maximum so far. One loop does both, so that the climb is compiled once.
    """
    start, (d, q) = jnp.asarray(mixed.start(design)), at.spread.shape
    spreads = jnp.stack([at.spread, 30 * at.spread, 0.1 * at.spread])
    if design.diagonal:
        # Collinear columns, such as 1 and a year, can need huge variances that nearly cancel.
        directions = lapack.triangularize(at.R @ at.spread)
        inflation = jnp.linalg.norm(triangular.solve(directions, jnp.eye(q)), axis=1)
        spreads = jnp.concatenate([spreads, jnp.nan_to_num(3 * at.spread * inflation)[None]])
    spreads /= noise**0.5
    few = (data.n > 0).sum() < _SCHEDULE.many_groups
    fixed = jnp.where(few | design.diagonal, len(spreads), 1)
    rounding = lambda size: 1e-15 * data.n.sum() * (1 / noise + size)

    def climb(own: Frame) -> Summit:
        evaluate = lambda x: _local(*mixed.derivatives(x, data, own, design))
        error, everything = rounding(((at.R @ own.spread) ** 2).sum()), jnp.ones(len(start), bool)
        found = ascent.maximise(
            Objective(evaluate, start - jnp.inf, everything, error), start, options
        )
        # A climb that did not converge must not win by a rounding error.
        return found._replace(value=found.value + found.converged * rounding(0))

    def advance(state: Any) -> Any:
        i, best, peaks = state
        early, highest = i < fixed, peaks.values.argmax()
        own = at._replace(spread=jnp.where(early, spreads[i], peaks.spreads[highest]))
        em_steps = early * _SCHEDULE.em_steps
        own = lax.fori_loop(0, em_steps, lambda _, own: mixed.refined(data, own, design), own)
        found = climb(own)
        better = (i == 0) | found.beats(best[0])
        best = ascent.choose(better, (found, own.spread), best)
        peaks = peaks._replace(values=peaks.values.at[highest].set(-jnp.inf))
        if design.varying:
            rescan = jnp.where(early, i == fixed - 1, better)
            peaks = lax.cond(
                rescan, partial(_scan, data, at, noise, design), lambda *_: peaks, *best
            )
        return i + 1, best, peaks

    def unfinished(state: Any) -> Bool[Array, ""]:
        i, _, peaks = state
        return (i < fixed) | (
            (i < fixed + _SCHEDULE.max_restarts) & (peaks.values > -jnp.inf).any()
        )

    points = (q + (q > 1)) * _SCHEDULE.scan_sizes
    none = _Peaks(jnp.zeros((points, d, q)), jnp.full(points, -jnp.inf, jnp.float64))
    first = 0, (ascent.unvisited(start), at.spread), none
    top, spread = lax.while_loop(unfinished, advance, first)[1]
    return top, at._replace(spread=spread)


def _scan(
    data: Groups, at: Frame, noise: Array, design: Design, top: Summit, spread: Float[Array, "D Q"]
) -> _Peaks:
    """Vary the length of each principal axis of a covariance, and of all together, on a grid.

    Large groups can agree on one variance and small groups on another, and then each is a maximum.
    The grid runs from a length that no group can detect to one that explains all the variance of y.
    The covariance is that of `top`, the best maximum, which lies in a frame with this `spread`.
    """
    (d, q), count = spread.shape, (data.n > 0).sum()
    root = mixed.root(top.x, at._replace(spread=spread), design)
    least, most = jnp.sqrt(0.1 / count), jnp.sqrt(10 * data.n.sum() / count / noise)
    ratio = (most / least) ** (1 / (_SCHEDULE.scan_sizes - 1))
    grid = least * ratio ** jnp.arange(_SCHEDULE.scan_sizes)

    axes, parts = at.spread, at.R @ root
    if not design.diagonal:
        inner = (at.R @ axes).T @ parts
        axes = axes @ jnp.linalg.eigh(jnp.nan_to_num(inner @ inner.T))[1]
        parts = parts.T @ at.R @ axes
    lengths = jnp.maximum(jnp.linalg.norm(parts, axis=0), least)

    rays = np.vstack([np.eye(q, dtype=bool), *[np.ones(q, bool)] * (q > 1)])  # the axes that move
    factors = grid / (rays * lengths).max(1, keepdims=True)
    tried = jnp.maximum(lengths * jnp.where(rays[:, None], factors[..., None], 1), least)
    spreads = axes * tried[:, :, None]

    def along(data: Groups, spreads: Float[Array, "K D Q"]) -> Float[Array, " K"]:
        x = jnp.ones(spreads.shape[2])
        evidence = partial(_evidence, design._replace(diagonal=True), x, data)
        return lax.map(lambda spread: evidence(at._replace(spread=spread)), spreads)

    def along_axis(j: Array) -> Float[Array, " K"]:
        """The other axes stay as they are, so they are applied to the data only once."""
        gram, log_det = mixed.widened(data, at.R @ axes * lengths * (jnp.arange(q) != j))
        others = data._replace(gram=gram, log_weight=data.log_weight - log_det)
        return along(others, lax.dynamic_slice_in_dim(spreads[j], j, 1, axis=2))

    values = lax.map(along_axis, jnp.arange(q))
    if q > 1:
        values = jnp.vstack([values, along(data, spreads[q])])
    values = jnp.fmax(values, -jnp.inf)

    padded = jnp.pad(values, ((0, 0), (1, 1)), constant_values=-jnp.inf)
    peak = (values > padded[:, :-2]) & (values >= padded[:, 2:])
    # The peak next to the best maximum is that maximum again, unless it is higher.
    near = (abs(jnp.log(factors)) < jnp.log(ratio)) | ((grid == grid[-1]) & (factors < 1))
    known = near & top.converged & (values <= top.value + 1e-6)
    return _Peaks(spreads.reshape(-1, d, q), jnp.where(peak & ~known, values, -jnp.inf).ravel())


def _local(value: Float[Array, ""], gradient: Point, hessian: Float[Array, "P P"]) -> Local:
    """What the ascent needs. Its information is the curvature with positive eigenvalues."""
    curvature = -hessian
    sizes, axes = jnp.linalg.eigh(jnp.nan_to_num(curvature))
    largest = abs(sizes).max()
    information = axes * jnp.maximum(abs(sizes), RIDGE * largest) @ axes.T
    # A variance of 0 is stationary even when it is a minimum, so nudge the search off it.
    nudge = jnp.where(sizes[0] < -1e-6 * largest, 1e-3 * abs(sizes[0]) ** 0.5, 0)
    gradient += jnp.copysign(nudge, gradient @ axes[:, 0]) * axes[:, 0]
    return Local(value, gradient, curvature, information)


def _posterior(
    found: Population,
    at: Frame,
    mean: Float[Array, " D"],
    outputs: tuple[int, ...],
    gram: Float[Array, "D+1 D+1"],
    *own: Array,
) -> Posterior:
    (n, log_weight, log_det, rss, evidence, status), d = own, len(mean)
    u, cov = mixed.group_moments(found, at, gram)
    mean = mean[:, None] + at.unit * found.root @ u
    # A posterior stores a basis T and a factor R, and T R⁻¹ is a root of its covariance. R is the
    # multiple of I whose determinant gives the right evidence, and T holds the rest.
    size = jnp.exp(log_det / (2 * d))
    basis = size * at.unit * triangular.solve(at.R, triangular.cholesky(cov).T)
    magnitude = lax.stop_gradient(gram[d, d] / found.noise) ** 0.5
    factor = triangular.pack(size * jnp.eye(d))
    evidence *= nan_unless(status < Status.IMPROPER)
    return Posterior(
        State(factor, mean, rss[None], magnitude[None], n, log_weight[None] / 2),
        Basis(jnp.linalg.norm(basis, axis=1), basis),
        at.unit * jnp.sqrt(found.noise),
        jnp.float64(jnp.inf),
        evidence.reshape(outputs),
        status,
        jnp.int32(Origin.FIT),
    )
