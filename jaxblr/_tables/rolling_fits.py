"""The fits and the forecasts of series that lie end to end, a stretch of rows at a time.

A factor for every row would take D² numbers each, so only what the two tables show is kept.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Float, Int
from numpy.lib.stride_tricks import sliding_window_view

from .._backend import host
from .._backend.padding import bucket
from .._base.rows import Rows
from .._base.status import Status
from .._model import filtering
from .._model.conditioning import Settings
from .._model.posterior import Posterior
from .._model.predictive import Predictive
from . import estimates
from .estimates import Forecast, Marginals, Student

_ROOM = 2**21  # the least number of a stretch's numbers, and the most that NumPy gets at once
_PIECES = 8  # a stretch is cut into a batch, which fills the threads and the lanes

Numbers = Int[np.ndarray, " M"]
# For each row: the fit, its scales and degrees of freedom, and the forecast from the row before.
Filtered = tuple[Posterior, Float[Array, "*B N D"], Float[Array, "*B N"], Predictive]


class Series(NamedTuple):
    """Rows in order of series and of time, with what each fit remembers: see `filtering.run`."""

    rows: Rows
    factors: Float[np.ndarray, " N"] | None
    starts: Int[np.ndarray, " N"] | None
    ends: Int[np.ndarray, " T"]  # the last row of each time
    series: Int[np.ndarray, " T"]  # of each time

    def oldest(self) -> Int[np.ndarray, " N"]:
        """The first row that counts in each row's fit."""
        if self.factors is None:
            assert self.starts is not None
            return self.starts
        return np.maximum.accumulate(np.where(self.factors == 0, np.arange(len(self.factors)), 0))

    def rows_at(self, times: Numbers) -> tuple[Numbers, Numbers]:
        """All the rows of some times, and for each the place of its time among those."""
        first = np.where(times > 0, self.ends[times - 1] + 1, 0)
        counts = self.ends[times] + 1 - first
        places = np.arange(len(times)).repeat(counts)
        return np.arange(len(places)) + (first - counts.cumsum() + counts)[places], places


def run(settings: Settings, data: Series) -> tuple[Marginals, Forecast]:
    """The weights at the end of each time, and each row's forecast from the time before its own."""
    (n, d, _), count = data.rows.sizes, len(data.ends)
    (means, scales), closed = np.empty((2, count, d)), np.zeros((count, d), bool)
    fits = Marginals(means, scales, np.empty(count), np.empty(count, "i4"), closed)
    forecasts = [*np.empty((4, n)), np.empty(n, "i4")]  # the fields of a `Predictive`
    followed = np.append(np.diff(data.series) == 0, False)
    tied = np.append(np.diff(data.ends) > 1, False) & followed
    mended: list[tuple[Numbers, Forecast]] = []

    def forecast(source: estimates.Estimates, members: Numbers, times: Numbers) -> None:
        rows, places = data.rows_at(times)
        X, weights = jax.tree.map(lambda a: a[rows], (data.rows.X, data.rows.weights))
        mended.append((rows, source.forecast(members[places], X, weights, 0)))

    for start, (post, scale, dof, ahead) in _stretches(settings, data):
        for whole, part in zip(forecasts, jax.tree.leaves(ahead)):
            whole[start : start + len(part)] = part[: n - start]
        times = slice(*np.searchsorted(data.ends, [start, start + len(dof)]))
        ends = data.ends[times] - start
        last = slice(len(ends)) if len(ends) and ends[-1] < len(ends) else ends
        status = post.status[last]
        fits.mean[times], fits.scale[times] = post._state.mean.high[last, :, 0], scale[last]
        fits.dof[times], fits.status[times] = dof[last], status

        # The filter forecasts only the very next row, and nothing from a fit with open weights.
        others = np.flatnonzero(tied[times] | (status >= Status.IMPROPER))
        for chosen in np.array_split(others, 1 + 8 * len(others) * d * d // _ROOM):
            if not len(chosen):
                continue
            picked = jax.tree.map(partial(np.take, indices=ends[chosen], axis=0), post)
            source, chosen = estimates.of_posteriors(picked, partial=True), times.start + chosen
            for whole, part in zip(fits, source.kept_marginals()):
                whole[chosen] = part
            forecast(source, np.flatnonzero(followed[chosen]), chosen[followed[chosen]] + 1)

    no_rows = jax.tree.map(lambda a: np.zeros_like(a[None, :1]), data.rows)
    prior = estimates.of_posteriors(_filtered(settings, no_rows, None, None, 0, None)[0], True)
    first = np.flatnonzero(np.append(True, ~followed[:-1]))
    forecast(prior, np.zeros_like(first), first)
    for rows, (observed, latent, codes) in mended:
        parts = observed.mean, observed.scale, latent.scale, observed.dof, codes
        for whole, part in zip(forecasts, parts):
            whole[rows] = part
    return fits, _as_forecast(*forecasts)


def _as_forecast(*fields: np.ndarray) -> Forecast:
    mean, scale, latent_scale, dof, status = fields
    return Forecast(Student(mean, scale, dof), Student(mean, latent_scale, dof), status)


def _stretches(settings: Settings, data: Series) -> Iterator[tuple[int, Filtered]]:
    """The first row of each stretch, and the filter's results for its rows.

    Each is filtered afresh from the oldest row that it remembers. There are at most D stretches, so
    that costs no more than the SDs of the weights do.
    """
    (n, d, _), oldest = data.rows.sizes, data.oldest()
    longest = int((np.arange(n) - oldest).max()) + 1
    length = bucket(min(n, max(_ROOM, n * d) // (d * d // 2 + 3 * d + 12)))
    count = _PIECES if 2 * _PIECES * longest <= length else 1
    for start in range(0, n, length):
        firsts = np.arange(start, start + length, length // count)
        before = firsts[(firsts > 0) & (firsts < n)]
        skipped = bucket(int((before - oldest[before - 1]).max(initial=0)))
        cut = partial(_pieces, first=start - skipped, last=start + length, overlap=skipped)
        rows, factors, starts = jax.tree.map(
            partial(cut, count=count), (data.rows, data.factors, data.starts)
        )
        if starts is not None:  # the rows beyond the data keep the last window's length or less
            places = np.arange(starts.shape[1])
            starts = np.maximum(starts - (firsts - skipped)[:, None], places + 1 - longest)
            starts = np.maximum.accumulate(starts.clip(0, places), axis=1)
        window = None if starts is None else bucket(longest)
        yield start, _filtered(settings, rows, factors, starts, skipped, window)


def _pieces(a: np.ndarray, first: int, last: int, overlap: int, count: int) -> np.ndarray:
    """Some rows as a batch of overlapping pieces. Rows that do not exist are 0, and so masked."""
    widths = [(max(-first, 0), max(last - len(a), 0))] + [(0, 0)] * (a.ndim - 1)
    step = (last - first - overlap) // count
    windows = sliding_window_view(np.pad(a[max(first, 0) : last], widths), overlap + step, axis=0)
    return np.moveaxis(windows[::step], -1, 1).copy()


def _filtered(settings: Settings, *batch: Any) -> Filtered:
    """In NumPy, with the pieces end to end again."""
    with jax.enable_x64(True):
        results = _each_piece(settings, *batch)
    return jax.tree.map(lambda a: np.asarray(a).reshape(-1, *a.shape[2:]), results)


@partial(host.jit, static_argnums=(4, 5))
def _each_piece(
    settings: Settings,
    rows: Rows,
    factors: Float[Array, "B N"] | None,
    starts: Int[Array, "B N"] | None,
    skipped: int,
    window: int | None,
) -> Filtered:
    one = partial(filtering.run, settings, step=None, window=window, skipped=skipped)
    post, forecast, *_ = jax.vmap(one)(rows, factors, starts)
    return post, post.scale, post.dof, forecast
