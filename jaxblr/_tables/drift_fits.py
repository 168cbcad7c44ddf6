"""The fits and the forecasts of series whose drifts are learned, each from its own rows.

Each answer is a mixture over a few nodes of the drift's posterior, and a Student-t stands for it.
"""

from itertools import pairwise
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int
from scipy import special

from .._backend import host
from .._backend.padding import bucket, resized
from .._base.rows import Rows
from .._base.status import Status
from .._learning import drift
from .._learning.drift import Nodes, Walk
from .._learning.mixed import sampler, student_fit
from .._model import accuracy, smoothing
from .._model.posterior import Posterior
from .._model.prior import Prior
from . import estimates
from .estimates import Estimates, Forecast, Marginals, Members, Student, Values
from .table_priors import TablePrior

NORMALS = np.linspace(-3, 3, 31)  # where the quantiles of the SDs are kept
_AT_ONCE, _ROOM = 8, 2**22  # so many nodes are filtered together, if their numbers fit
_DOUBTFUL = 0.05  # the weight of the nodes that must be ill-conditioned for a mixture to be


class Mixtures(Marginals):
    """Here `dof` is `(M, D)`, since the drift leaves more doubt about some weights."""

    def marginals(self, members: Members) -> tuple[Student, Int[np.ndarray, "P D"]]:
        weights = Student(self.mean[members], self.scale[members], self.dof[members])
        return estimates.unless_open(weights, self.status[members, None], self.open[members])


class Series(NamedTuple):
    """The rows of one series, in order of time."""

    rows: Rows
    time: Int[np.ndarray, " N"]  # numbers the distinct times from 0
    gaps: Float[np.ndarray, " T"]  # before each time. The first is 0


class Found(NamedTuple):
    """For one series, or for several end to end."""

    filtered: Mixtures
    smoothed: Mixtures
    forecast: Forecast
    sds: Float[np.ndarray, "G 1+D"]  # of the noise and of each step, at the maximum
    quantiles: Float[np.ndarray, "G 1+D Q"]


class _Moments(NamedTuple):
    """Of some answers under each node, for a known noise. An answer that is open is NaN."""

    mean: Float[np.ndarray, "B *P"]
    variance: Float[np.ndarray, "B *P"]
    status: Int[np.ndarray, "B P"]


def run(
    prior: TablePrior,
    sigma: float | None,
    rows: Rows,
    time: Int[np.ndarray, " N"],
    series: Int[np.ndarray, " T"],
    clock: Float[np.ndarray, " T"],
    integrate: bool,
) -> Found:
    """The rows are in order of series and of time. `time` numbers the distinct pairs of those."""
    bounds, found = np.flatnonzero(np.diff(series, prepend=-1, append=-1)), []
    for first, last in pairwise(bounds):
        start, stop = np.searchsorted(time, [first, last])
        gaps = np.diff(clock[first:last], prepend=clock[first])
        one = Series(rows.part(start, stop), time[start:stop] - first, gaps)
        with jax.enable_x64(True):
            found.append(_fitted(prior, sigma, one, integrate))
    return jax.tree.map(lambda *parts: np.concatenate(parts), *found)


def _fitted(prior: TablePrior, sigma: float | None, data: Series, integrate: bool) -> Found:
    X, y, weights, mask, _ = jax.tree.map(np.asarray, data.rows)
    weights = mask * (1.0 if weights is None else weights)
    walk = _walk(prior, data)
    times = data.gaps.cumsum()[np.unique(data.time[weights > 0])]
    still, residual = _without_steps(walk, sigma)
    dependent = still.open.directions[-1].any(0)
    spare = int(np.count_nonzero(weights) - (prior.flat & ~dependent).sum())
    if still.status[0] >= Status.IMPROPER or (spare < 1 and len(times) > 1):
        return _failed(data, max(still.status[0], Status.IMPROPER))

    squares = weights @ X**2
    rounding = accuracy.PARTIAL_RESIDUAL * np.sqrt(weights @ y**2) or estimates.NO_UNIT
    spread = max(residual, rounding) / np.sqrt(max(spare, 1))
    noise, dof = (sigma, np.inf) if sigma else (spread, spare)
    # A prior for the dependent columns changes no answer that the rows determine.
    scale = np.where(dependent, noise / np.sqrt(np.where(squares > 0, squares, 1)), prior.scale)
    walk = walk._replace(prior=prior._replace(scale=scale).whole())
    # If constant weights fit the rows exactly, there is no noise with which to compare a step.
    shown = (squares > 0) & (len(times) > 1) & (sigma is not None or residual > rounding)
    effects = np.zeros(len(scale))
    if (moves := shown & (scale > 0)).any():
        effects[moves] = np.sqrt(squares[moves] / len(times) * np.diff(times).mean())
    evidence = drift.Evidence(walk, effects, noise, dof)
    best, draws, kept, bounded = drift.learn(evidence, len(times), max(1, spread / noise))
    if not bounded:
        still = still._replace(status=np.full_like(still.status, Status.ILL_CONDITIONED))

    nodes = kept if integrate else Nodes(best[None], np.ones(1))
    answers = _answers(walk, data, nodes, dof if integrate else np.inf, still)
    quantiles = np.array(
        [sampler.weighted_quantiles(a, draws.weights, special.ndtr(NORMALS)) for a in draws.sds.T]
    )
    known = np.where(np.append(True, shown | (scale == 0)), 1, np.nan)
    return Found(*answers, (best * known)[None], (quantiles * known[:, None])[None])


def _without_steps(walk: Walk, sigma: float | None) -> tuple[Estimates, float]:
    """The fit that shows which weights are open, and the norm of its residuals."""
    (n, d, _), unit = walk.rows.sizes, sigma or float(abs(walk.rows.y).max()) or 1.0
    last = drift.filtered(walk, np.append(unit, np.zeros(d))[None], None if sigma else 0.0, n - 1)
    last = jax.tree.map(lambda a: np.asarray(a)[0], last)
    return estimates.of_posteriors(last, partial=True), unit * last._state.rss.high.item() ** 0.5


def _walk(prior: TablePrior, data: Series) -> Walk:
    """A masked row comes first, whose fit is the prior. More follow, so that lengths share code."""
    length = bucket(len(data.time) + 1)
    elapsed = np.where(np.diff(data.time, prepend=0), data.gaps[data.time], 0)
    padded = lambda a: np.roll(resized(a, length), 1, axis=0)
    return Walk(jax.tree.map(padded, data.rows), padded(elapsed), prior.whole())


def _failed(data: Series, status: int) -> Found:
    (n, d, _), count = data.rows.sizes, len(data.gaps)
    nan = lambda *shape: np.full(shape, np.nan)
    closed = np.zeros((count, d), bool)
    fits = Mixtures._make([*nan(3, count, d), np.full(count, status, "i4"), closed])
    forecast = Forecast(Student(*nan(3, n)), Student(*nan(3, n)), np.full(n, status, "i4"))
    return Found(fits, fits, forecast, nan(1, 1 + d), nan(1, 1 + d, len(NORMALS)))


def _answers(
    walk: Walk, data: Series, nodes: Nodes, dof: float, still: Estimates
) -> tuple[Mixtures, Mixtures, Forecast]:
    X, _, weights, *_ = jax.tree.map(np.asarray, data.rows)
    count = len(nodes.weights)
    size = _AT_ONCE if _AT_ONCE * walk.rows.X.size * (X.shape[1] + 8) <= _ROOM else 1
    batches = np.resize(nodes.sds, (-(-count // size), size, 1 + X.shape[1]))
    parts = [_under_nodes(walk, data, sds) for sds in batches]
    filtered, smoothed, ahead = jax.tree.map(lambda *a: np.concatenate(a)[:count], *parts)

    def marginals(moments: _Moments) -> Mixtures:
        mixture, status = _mixed(nodes.weights, moments, dof)
        failed = (status >= Status.IMPROPER)[:, None]
        open = (np.isnan(mixture.mean) | still.open.of_weights(np.zeros(1, int))) & ~failed
        status = np.maximum(status, still.status)
        return Mixtures._make([*(np.where(open, np.nan, a) for a in mixture), status, open])

    with np.errstate(divide="ignore"):
        noise = nodes.sds[:, :1] ** 2 / (1 if weights is None else weights)
    new, status = _mixed(nodes.weights, ahead._replace(variance=ahead.variance + noise), dof)
    open = still.open.of_rows(np.zeros(len(X), int), X)
    new, status = estimates.unless_open(new, np.maximum(status, still.status), open)
    # A forecast has one dof. Of its x'w it shows only the SD, which this scale keeps.
    ratio = (1 - 2 / new.dof) / (1 - 2 / dof) if dof > 2 else 1
    squares = nodes.weights @ (ahead.variance + (ahead.mean - new.mean) ** 2)
    latent = new._replace(scale=np.sqrt(squares * np.where(new.dof > 2, ratio, 1)))
    return marginals(filtered), marginals(smoothed), Forecast(new, latent, status)


def _under_nodes(
    walk: Walk, data: Series, sds: Float[np.ndarray, "B 1+D"]
) -> tuple[_Moments, _Moments, _Moments]:
    """Of the weights at each time, filtered and smoothed, and of each row's x'w before its time."""
    count, X, length = len(data.gaps), np.asarray(data.rows.X), bucket(len(data.gaps) + 1)
    # The prior, and the last row of each time. The last of all is repeated, and no time passes.
    ends = np.searchsorted(data.time, np.arange(length))
    path = jax.tree.map(lambda a: np.asarray(a)[:, ends], drift.filtered(walk, sds, None))
    smoothed = _smoothed(path, sds, np.roll(resized(data.gaps, length), 1))

    def of(post: Posterior) -> Estimates:
        members = lambda a: np.asarray(a)[:, : count + 1].reshape(-1, *a.shape[2:])
        return estimates.of_posteriors(jax.tree.map(members, post), partial=True)

    def of_weights(fits: Estimates) -> _Moments:
        mean, scale, _, status, _ = fits.kept_marginals()
        parts = mean, scale**2, status
        return _Moments(*(a.reshape(len(sds), -1, *a.shape[1:])[:, 1:] for a in parts))

    fits, before = of(path), (count + 1) * np.arange(len(sds))[:, None] + data.time
    (mean, scale, _), status = fits.latent(before.ravel(), np.tile(X, (len(sds), 1)))
    mean, scale, status = (a.reshape(before.shape) for a in (mean, scale, status))
    variance = scale**2 + data.gaps[data.time] * (sds[:, 1:] ** 2 @ X.T**2)
    return of_weights(fits), of_weights(of(smoothed)), _Moments(mean, variance, status)


@host.jit
def _smoothed(paths: Posterior, sds: Values, elapsed: Values) -> Posterior:
    one = lambda path, sds: smoothing.smoothed(path, Prior(0.0, sds[1:]), jnp.asarray(elapsed))
    return jax.vmap(one)(paths, sds)


def _mixed(
    weights: Float[np.ndarray, " B"], nodes: _Moments, dof: float
) -> tuple[Student, Int[np.ndarray, " P"]]:
    mean = np.tensordot(weights, nodes.mean, 1)
    scales = np.sqrt(nodes.variance + (nodes.mean - mean) ** 2).reshape(len(weights), -1)
    scale, dofs = (a.reshape(mean.shape) for a in student_fit.fitted(weights, scales, dof))
    status, doubt = nodes.status.max(0), weights @ (nodes.status != Status.OK)
    status = np.where((status == Status.ILL_CONDITIONED) & (doubt < _DOUBTFUL), 0, status)
    return Student(mean, scale, np.where(np.isnan(mean), np.nan, dofs)), status
