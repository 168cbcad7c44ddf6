"""Learn one ratio of signal to noise for all outputs, and the covariance of their noises.

The search is over that ratio t alone: see `correlated_evidence`.
"""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int

from .. import _backend
from .._backend import Operation, cast, host
from .._base import inputs
from .._base.pair import Precise, array_type, pair_type
from .._base.rows import Rows
from .._base.status import Status, nan_unless, worst
from .._model import accuracy, correlated, fit, student, summarize
from .._model import outputs as by_output
from .._model.accuracy import RANK_TOLERANCE
from .._model.conditioning import Settings
from .._model.correlated import CorrelatedPosterior
from .._model.correlated_summary import CorrelatedSummary
from .._model.posterior import stored_type
from .._model.prior import Prior
from .._model.summary import Data, sizes
from . import ascent, correlated_mixture, implicit
from .correlated_evidence import (
    Fit,
    Held,
    Number,
    Regression,
    chunk,
    each_node,
    guess_rows,
    held_type,
    log_evidence_at,
    moving_triangle,
    prior_sizes,
    regression,
    rotate,
    rotated_fit,
    triangle,
    whole_fit,
)
from .learned import Learned
from .single import Task
from .spectrum import NOISE_FLOOR, or_one

_SCAN = 64  # ratios that are tried across the spectrum, and half as many again beyond it
# How far beyond the spectrum the scan goes, in log t: to the floor of the noise, or if the weights
# can fit every row, to where the evidence has stopped changing.
_REACH, _PLATEAU = 60.0, 24.0


def learn(
    data: Data, outputs: tuple[int, ...], given: Settings, task: Task, integrate: bool
) -> Learned:
    """From rows, or from one correlated summary."""
    if not task.one_scale:
        raise ValueError(
            'Correlated outputs share one learned scale, so they take neither scale_mode="ard" '
            "nor blocks. Learn the scales without correlated=True, and pass them in the prior."
        )
    if not task.learn_noise and given.noise_dof is None:
        raise ValueError(
            "The covariance of correlated outputs is always learned, so sigma_y cannot hold it. "
            "Drop sigma_y, or pass noise_dof: how many rows it is worth as a guess."
        )
    inputs.limit_features("X", sizes(data).d)
    if isinstance(data, Rows):
        summary = summarize.reduced_jointly(data, outputs, dtype=inputs.result_dtype(data, given))
    else:
        (summary,) = data
    assert isinstance(summary, CorrelatedSummary)
    learned = _learn(summary, given, task, integrate)

    def culprit() -> str | None:
        if not task.learn_noise and task.scale_mode == "fixed":
            return fit._culprit(data, given, correlated=True)
        return fit._culprit(data, given) or (
            "Correlated outputs share the pattern of their prior scales, but the columns of "
            "prior.scale are not in proportion. Pass a scale of shape (features,)."
        )

    correlated.report(learned.status, culprit)
    return learned


@partial(host.jit, static_argnames=("task", "integrate"))
def _learn(summary: CorrelatedSummary, given: Settings, task: Task, integrate: bool) -> Learned:
    given = fit._rounded((summary,), given)
    (prior, sigma, noise_dof), dtype = given, given.sigma.dtype
    if not task.learn_noise and task.scale_mode == "fixed":
        post = correlated.posterior(given, (summary,), dtype)
        sigma, good = jnp.broadcast_to(sigma, summary._outputs), post.status < Status.IMPROPER
        return Learned(prior, sigma, noise_dof, post, post.log_evidence, good, jnp.int32(0))

    best = _backend.run(_SEARCH, summary, given, task=task, dtype=dtype)
    # The search returns no mean, since it would round it.
    mean = jnp.broadcast_to(prior.mean.T, best.scale.shape[::-1]).T
    dof = jnp.zeros((), dtype) if noise_dof is None else noise_dof
    top = Settings(Prior.tree_unflatten(2, (mean, best.scale, best.root)), best.sigma, dof)
    post = correlated.at_least(correlated.posterior(top, (summary,), dtype), best.status)
    if noise_dof is None:
        post = _backend.run(_GAUSSIAN, post, dtype=dtype)
    if integrate:
        post = correlated_mixture.posterior(summary, given, best.x, post, task)

    good = post.status < Status.IMPROPER
    scale, sigma = (jnp.where(good, a, jnp.nan) for a in (best.scale, best.sigma))
    prior = top.prior._with(mean.astype(dtype), scale, best.root)
    return Learned(prior, sigma, dof, post, post.log_evidence, best.converged & good, best.steps)


class _Best(NamedTuple):
    """The maximum of the evidence."""

    scale: Float[Array, "D K"]  # with `root`, the basis of each output's prior
    root: Precise | None
    sigma: Float[Array, " K"]
    x: Precise  # log t, which stays finite at t = 0
    status: Int[Array, ""]
    converged: Bool[Array, ""]
    steps: Int[Array, ""]


class _Top(NamedTuple):
    """Where the search ended, from which the derivatives follow."""

    x: Precise
    pinned: Bool[Array, ""]  # whether t is 0
    free: Bool[Array, ""]  # whether x moves with the data
    proper: Bool[Array, ""]
    held: Held


def _search(
    summary: CorrelatedSummary, given: Settings, task: Task, dtype: DTypeLike
) -> tuple[_Best, _Top]:
    given = cast(given, jnp.float64)
    r, flat = regression(summary, given, task), given.prior._basis.flat(sizes((summary,)).d)
    rotated, held = rotate(r, flat, task, dtype)
    n, e, k, fixed = r.n - held.repeats, rotated.spectrum, len(r.units), task.scale_mode == "fixed"
    fit_at = partial(rotated_fit, rotated, guess_rows(r, held))
    # The search is in units of the ratio at which the strongest signal equals its noise.
    unit, spare = 1 / or_one(e.max()), n > held.rank

    def height(s: Number, reduce: Callable[[Array], Array] = triangle) -> Number:
        return log_evidence_at(task, n, r.dof, s * unit, fit_at(s * unit, reduce))[0]

    def evaluate(point: ascent.Point) -> ascent.Local:
        one = jnp.ones(())
        with_slope = lambda s: jax.jvp(partial(height, reduce=moving_triangle), (s,), (one,))
        (value, slope), (_, bend) = jax.jvp(with_slope, (point[0],), (one,))
        # Where the evidence is flat, its curvature is rounding error.
        least = 1e-12 * k * ((e * unit / (1 + point[0] * unit * e)) ** 2).sum()
        return ascent.Local(
            value, slope[None], -bend.reshape(1, 1), (abs(bend) + least)[None, None]
        )

    # Beyond the spectrum the evidence is concave in log t, as in `one_scale`.
    nothing = fit_at(jnp.zeros(()))
    low = -jnp.log(unit * (nothing.U**2).sum(0) / n).mean() if fixed else jnp.log(0.05)
    high = jnp.maximum(jnp.log(20 / (unit * e.min(where=e > 0, initial=1 / unit))), low + 1)
    beyond = high + jnp.where(spare, _REACH, _PLATEAU) * jnp.linspace(0, 1, _SCAN // 2 + 1)[1:]
    scan = jnp.exp(jnp.hstack([jnp.linspace(low, high, _SCAN), beyond]))
    start = scan[jnp.nanargmax(jnp.asarray(each_node(height, scan)))]
    # If no weight has a scale to learn, the prior stays as it is.
    movable = (n > 0) & (fixed | (held.rank > 0))
    start = jnp.where(movable, start, 1 / r.units[0] ** 2)
    lower = jnp.exp(low - _PLATEAU) if fixed else jnp.zeros(())
    objective = ascent.Objective(evaluate, lower[None], movable[None])
    summit = ascent.maximise(objective, start[None], task.options)

    t = summit.x[0] * unit
    pivots = triangle(jnp.vstack([rotated.Z, rotated.rest])).diagonal()
    proper = (r.dof > 0) | ((n > 0) & (pivots > RANK_TOLERANCE * r.sizes).all())
    plateau = ~spare & (t * e.min(where=e > 0, initial=jnp.inf) > 1 / NOISE_FLOOR)
    free = movable & (t > 0) & ~plateau & (fixed | (n > k) | (r.dof > 0))
    top = _Top(jnp.log(jnp.maximum(t, accuracy.EPS**2 * unit)), t == 0, free, proper, held)
    converged = ~movable | (summit.converged & rotated.resolved)
    return _best(r, given, top, fit_at(t), task, converged, jnp.maximum(summit.steps, 0)), top


def _resume_search(
    top: _Top, summary: CorrelatedSummary, given: Settings, task: Task, dtype: DTypeLike
) -> tuple[_Best, _Top]:
    given, top = cast(given, jnp.float64), lax.stop_gradient(top)
    r, flat = regression(summary, given, task), given.prior._basis.flat(sizes((summary,)).d)

    def evidence(x: ascent.Point, r: Regression, still: tuple[Array, Held]) -> Number:
        flat, held = still
        fitted = whole_fit(r, flat, held, x[0])[0]
        return log_evidence_at(task, r.n - held.repeats, r.dof, jnp.exp(x[0]), fitted)[0]

    x = implicit.follow(jax.grad(evidence), top.x[None], top.free[None], r, (flat, top.held))[0]
    top, fitted = top._replace(x=x), whole_fit(r, flat, top.held, x)[0]
    return _best(r, given, top, fitted, task, jnp.bool(True), jnp.int32(0)), top


def _best(
    r: Regression,
    given: Settings,
    top: _Top,
    fitted: Fit,
    task: Task,
    converged: Bool[Array, ""],
    steps: Int[Array, ""],
) -> _Best:
    (d, k), n = (r.A.shape[1], len(r.units)), r.n - top.held.repeats
    noise = sigma = r.units
    if task.learn_noise:
        noise *= jnp.linalg.norm(log_evidence_at(task, n, r.dof, jnp.exp(top.x), fitted)[1], axis=0)
        # A row and its repeats have one noise between them, so each holds only a share of it.
        sigma = noise * jnp.sqrt(n / r.n)
    factors = jnp.where(top.pinned, 0, jnp.exp(top.x / 2)) * noise
    # The fit that follows says why there is no maximum, and needs valid stand-ins to do so.
    sigma, factors = (jnp.where(top.proper, a, r.units) for a in (sigma, factors))

    scale, root = by_output.of_prior(given.prior, 0)._basis
    scale = jnp.broadcast_to(scale, d)[:, None]
    flat = scale == jnp.inf
    scale = jnp.where(flat, jnp.inf, jnp.where(flat, 0, scale) * factors)
    root = None if root is None else root * jnp.where(flat, 1, factors).T[:, None]
    valid = given.valid() & correlated.same_ratios(given.prior, prior_sizes(given.prior, k))
    status = worst(Status.OK, valid=valid, proper=top.proper)
    return _Best(scale, root, sigma, top.x, status, converged, steps)


def _declare_search(
    summary: CorrelatedSummary, given: Settings, task: Task, dtype: DTypeLike
) -> tuple[_Best, _Top]:
    _, d, k = sizes((summary,))
    number, flag, integer = pair_type((), dtype), array_type((), bool), array_type((), jnp.int32)
    root = None if given.prior._root is None else pair_type((k, d, d), dtype)
    scale, sigma = array_type((d, k), dtype), array_type((k,), dtype)
    best = _Best(scale, root, sigma, number, integer, flag, integer)
    return best, _Top(number, flag, flag, flag, held_type(k, dtype))


_SEARCH = Operation(_search, _declare_search, resume=_resume_search, chunk=chunk)


def _gaussian(post: CorrelatedPosterior, dtype: DTypeLike) -> CorrelatedPosterior:
    """The fit at the maximum, with the evidence that it has if its covariance is known.

    That is what was maximised, and what `learn` reports for independent outputs.
    """
    post = cast(post, jnp.float64)
    state, L = post._state, correlated.correlation_root(post)
    n = state.count - post._basis.flat(len(state.mean)).sum()
    gaussian = student.log_density(state.rss, n, None)
    gain = gaussian - student.log_density(state.rss, n, post._noise_dof)
    each = (correlated.common_evidence(post) + gaussian) * nan_unless(post.status < Status.IMPROPER)
    state = state._replace(offset=state.offset + jnp.where(jnp.isfinite(gain), gain, 0))
    marginals = dataclasses.replace(post._marginals, _state=state, log_evidence_per_output=each)
    evidence = each.sum() - n * jnp.log(L.diagonal()).sum()
    return correlated.with_evidence(marginals, post._noise.root, evidence)


_GAUSSIAN = Operation(_gaussian, stored_type)
