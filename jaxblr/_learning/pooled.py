"""The kernel behind `learn_pooled`: the best population, and each group's posterior in it."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from .. import _student
from .._kernels import dense, triangle, wide
from .._kernels.pair import split
from .._kernels.program import Kernel, Launch
from .._learned import Pooled
from .._posterior import Posterior, State, safe_sqrt
from .._prior import Prior
from .._status import Status, nan_unless, worst
from .._summary import Summary
from . import ascent, implicit, mixed
from .ascent import RIDGE, Local, Objective, Options, Point, Summit
from .mixed import Design, Frame, Groups, Population

_EM_STEPS = 6
_MANY_GROUPS = 500


def run(summaries: Summary, sigma: Array | None, design: Design, options: Options) -> Pooled:
    dtype = summaries.count.dtype
    return wide.run(_KERNEL, summaries, sigma, design=design, options=options, dtype=dtype)


def _learn(
    _: Launch, summaries: Summary, sigma: Array | None, design: Design, options: Options, dtype: Any
) -> Pooled:
    at, guess = mixed.frame(lax.stop_gradient(summaries), design)
    data = mixed.groups(summaries, wide.cast(sigma, jnp.float64), at)
    still = lax.stop_gradient(data)
    guess = guess if still.noise is None else still.noise
    top, at = _search(still, at._replace(spread=at.spread / guess**0.5), guess, design, options)
    x = jnp.where(abs(top.x) < 1e-8, 0, top.x)  # a variance that is 0 should read as 0
    x = implicit.follow(partial(_evidence, design), x, jnp.ones(len(x), bool), data, at)
    found = mixed.population(x, data, at, design)

    # The Gram matrices lose the digits by which the noise lies below the spread between groups.
    accurate = found.noise > jnp.maximum(1e3 * mixed.MIN_NOISE, 1e-14 * data.n.sum())
    valid = sigma is None or (sigma > 0) & jnp.isfinite(sigma)
    status = worst(Status.OK, valid=valid, proper=at.determined, accurate=accurate)
    good = status < Status.IMPROPER
    at = at._replace(unit=at.unit * nan_unless(good))
    noise = at.unit * jnp.sqrt(found.noise)
    mean = at.centre + at.unit * dense.solve(at.R, found.mean[:, None])[:, 0]
    mean_root = at.unit * dense.solve(at.R, dense.solve(found.mean_factor, jnp.eye(len(mean))))
    root = noise * found.root
    square = jnp.pad(root, ((0, 0), (0, len(root) - root.shape[1])))
    leaves = (
        mean,
        safe_sqrt((root * root).sum(1)),
        None if design.diagonal else split(square, dtype),
    )

    member = partial(_posterior, found, at, mean, summaries._outputs, dtype)
    each = data.gram, data.n, data.log_weight, found.log_det, found.squares, found.evidences
    posteriors = jax.vmap(member, -1)(*each, jnp.maximum(status, summaries.status))
    result = Pooled(
        Prior.tree_unflatten(1, leaves),
        noise.reshape(summaries._outputs),
        found.dof,
        posteriors,
        found.log_evidence * nan_unless(good),
        top.converged & good,
        jnp.maximum(top.steps, 0),
        mean_root @ mean_root.T,
    )
    return wide.cast(result, dtype)


_KERNEL = Kernel(_learn)


def _evidence(design: Design, x: Point, data: Groups, at: Frame) -> Float[Array, ""]:
    return mixed.population(x, data, at, design).log_evidence


def _search(
    data: Groups, at: Frame, noise: Array, design: Design, options: Options
) -> tuple[Summit, Frame]:
    """The best of several climbs, each in a frame of its own. Many groups need only one."""
    start = mixed.start(design, len(at.R))
    spreads = jnp.stack([at.spread, 30 * at.spread, 0.1 * at.spread])
    if design.diagonal:
        # Collinear columns, such as 1 and a year, can need huge variances that nearly cancel.
        directions = dense.triangularize(at.R @ at.spread * noise**0.5)
        inflation = jnp.linalg.norm(dense.solve(directions, jnp.eye(len(directions))), axis=1)
        spreads = jnp.concatenate([spreads, jnp.nan_to_num(3 * at.spread * inflation)[None]])

    def evaluate(at: Frame, x: Point) -> Local:
        if not design.per_group:
            return _local(*mixed.derivatives(x, data, at, design))
        slope = jax.value_and_grad(lambda x: _evidence(design, x, data, at))
        (value, gradient), change = jax.linearize(slope, x)
        return _local(value, gradient, lax.map(lambda v: change(v)[1], jnp.eye(len(x))))

    def climb(i: Array, best: tuple[Summit, Array]) -> tuple[Summit, Array]:
        own = at._replace(spread=spreads[i])
        own = lax.fori_loop(0, _EM_STEPS, lambda _, own: mixed.refined(data, own, design), own)
        everything = jnp.ones(len(start), bool)
        rounding = 1e-15 * data.n.sum() * (1 / noise + ((at.R @ own.spread) ** 2).sum())
        objective = Objective(partial(evaluate, own), start - jnp.inf, everything, rounding)
        x = start.at[-1].mul(1 + i) if design.per_group else start  # ever heavier tails
        found = ascent.maximise(objective, x, options)
        return ascent.choose((i == 0) | found.beats(best[0]), (found, own.spread), best)

    climbs = jnp.where(((data.n > 0).sum() < _MANY_GROUPS) | design.diagonal, len(spreads), 1)
    top, spread = lax.fori_loop(0, climbs, climb, (ascent.unvisited(start), at.spread))
    return top, at._replace(spread=spread)


def _local(value: Float[Array, ""], gradient: Point, hessian: Float[Array, "P P"]) -> Local:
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
    dtype: Any,
    gram: Float[Array, "D+1 D+1"],
    *own: Array,
) -> Posterior:
    """One group's posterior given the population mean, widened by that mean's uncertainty."""
    (n, log_weight, log_det, rss, evidence, status), d = own, len(mean)
    G, directions = gram[:d, :d], at.R @ found.root
    U = dense.cholesky(jnp.eye(directions.shape[1]) + directions.T @ G @ directions)
    V = dense.solve(U, directions.T, transposed=True)  # V'V is the covariance over sigma²
    u = dense.solve(U, V @ (gram[:d, d:] - G @ found.mean[:, None]))
    mean = mean[:, None] + at.unit * found.root @ u

    unsure = dense.solve(found.mean_factor, jnp.eye(d) - G @ V.T @ V, transposed=True)
    unsure /= jnp.sqrt(_student.noise_ratio(rss, n, found.dof))
    cov = found.noise * V.T @ V + unsure.T @ unsure
    # Any basis T and factor R with the right T R⁻¹ will do, if det R keeps the evidence right.
    size = jnp.exp(log_det / (2 * d))
    basis = size * at.unit * dense.solve(at.R, dense.cholesky(cov).T)
    totals = jnp.stack([rss, lax.stop_gradient(gram[d, d] / found.noise) ** 0.5, n, log_weight])
    parts = triangle.compress(dense, size * jnp.eye(d)), mean, totals
    evidence *= nan_unless(status < Status.IMPROPER)
    return Posterior(
        State(*(split(a, dtype) for a in parts)),
        jnp.linalg.norm(basis, axis=1),
        split(basis, dtype),
        at.unit * jnp.sqrt(found.noise),
        found.dof,
        evidence.reshape(outputs),
        status,
    )
