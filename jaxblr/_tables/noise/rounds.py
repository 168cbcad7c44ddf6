"""The rounds of `_learning/noise/tails.py`, on a table's whitened rows."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool

from ..._learning.noise import tails
from ..._learning.noise.mixing import Noises, Residuals
from ..._learning.noise.tails import Round
from .likelihood import Likelihood, Trial, climb
from .whitening import Each, Table, Whitening

_MAX_ROUNDS, _SETTLED = 200, 1e-4
_SHIFT = 2  # so many gross errors at the end of a series may be a new level


class Tails(NamedTuple):
    """Those that a fit has shown."""

    variance: float  # the squared scale
    dof: float
    gross: Bool[np.ndarray, " N"]

    @property
    def noises(self) -> Noises:
        return Noises._make(np.array([self.variance, self.dof]))


class Start(NamedTuple):
    """Where the search begins."""

    top: Trial
    used: Bool[np.ndarray, " N"]  # the rows that are not left out as gross errors
    log_density: float  # of the others


def round_of(top: Trial) -> Round:
    (residuals, variances), ones = top.residuals, np.ones(len(top.residuals[0]))
    parts: Any = residuals, variances, top.precisions * ones, ones, top.top.last.fitted.penalty
    return Round(*parts)


def each_row(squares: Any) -> Residuals:
    return Residuals._make([squares, 1.0])


def settled(top: Trial, before: Tails | None = None) -> tuple[Trial, Tails]:
    """Reweight the rows until their precisions settle."""
    given = top.likelihood.whitening.table.data.tails
    if before is None:
        top, before = _cauchy(top)
        before = before if given == "student" else before._replace(dof=float(given))
    return _rounds(top, before.noises, given == "student", _MAX_ROUNDS)


def _cauchy(top: Trial, count: int = tails.CAUCHY_ROUNDS) -> tuple[Trial, Tails]:
    return _rounds(top, Noises._make(np.array([top.noise, 1])), False, count)


def _rounds(top: Trial, noises: Noises, learn_dof: bool, most: int) -> tuple[Trial, Tails]:
    learn_scale = top.model.options.sigma_y is None
    for left in reversed(range(most)):
        size, before = _size(top), noises.variance
        least = tails.least_variance(size)
        noises, precisions, gross = tails.reweighted(
            round_of(top), noises, learn_scale, learn_dof, least
        )
        moved = max(
            np.abs(precisions - top.precisions).max(), abs(np.log(noises.variance / before))
        )
        if moved < _SETTLED or not left or tails.is_exact(noises, size):
            break
        top = top.likelihood.at(top.x, np.asarray(precisions))
    return top, Tails(float(noises.variance), float(noises.dof), np.asarray(gross))


def _size(top: Trial) -> Any:
    """The mean square of the whitened fitted values."""
    return (top.model.top[:-1, -1] ** 2).sum() / np.sum(round_of(top).precisions)


def start(table: Table, tick: Callable[[], object]) -> Start:
    """From a rough fit with Cauchy tails and without ar1, which finds the gross errors.

    They must go before the rows are whitened, since each would spoil the row after it too.
    """
    whole = Whitening(table, np.ones(len(table.data.rows.y), bool), in_time=False)
    likelihood = Likelihood(whole, tick)
    top, heavy = _cauchy(likelihood.at(np.zeros(likelihood.size)), 2 * tails.CAUCHY_ROUNDS)
    if not (table.design.formula.serial or likelihood.size):
        return Start(top, np.ones(len(heavy.gross), bool), 0.0)
    if likelihood.size:
        # A level with a far larger noise would look like gross errors, so its size comes first.
        (residuals, variances), columns = top.residuals, likelihood.columns
        logs = np.log(residuals**2 + heavy.variance * variances + tails.TINY) / 2
        g = np.linalg.solve(columns.T @ columns + np.eye(likelihood.size), logs @ columns)
        top = likelihood.at(g, top.precisions)
        for _ in range(3):
            top = climb(_cauchy(top)[0], 1.0, 0.1)[0]
        top, heavy = _cauchy(top)

    used, residuals, gamma = ~heavy.gross, top.residuals[0], top.parameters.gamma
    _require_no_shift(table, heavy.gross)
    likelihood = Likelihood(Whitening(table, used), tick)
    x = np.linalg.lstsq(likelihood.axes, gamma)[0]
    if spacing := likelihood.whitening.spacing:
        x = np.append(spacing.z(_by_signs(residuals[used], likelihood.whitening.gaps)), x)
    # The density of a gross error is about that of a Cauchy's tail.
    lost = np.log(np.sqrt(heavy.variance) / np.fmax(residuals[~used] ** 2, heavy.variance)).sum()
    return Start(likelihood.at(x), used, float(lost))


def _by_signs(residuals: Each, gaps: Each) -> float:
    """φ from the signs of neighbours. From 0, an outlier would hold the search there."""
    signs = (np.sign(residuals[1:]) * np.sign(residuals[:-1]))[gaps[1:] <= 1]
    return float(np.sin(np.pi / 2 * signs.sum() / (len(signs) + 2)))


def _require_no_shift(table: Table, gross: Bool[np.ndarray, " N"]) -> None:
    """Forecasts would go on from the old level, with all the confidence of the rows before."""
    if not (call := table.design.formula.serial):
        return
    first = table.data.rows.gaps() == np.inf
    rows, last = np.arange(len(gross)), np.roll(first, -1)
    runs = rows - np.maximum.accumulate(np.where(gross, np.where(first, rows - 1, -1), rows))
    if (longest := runs[last].max()) >= _SHIFT:
        raise ValueError(
            f"A series of {call.text} ends with {longest:,} rows that lie hundreds of scales from "
            "the fit. If they are errors, drop them. If they are real, give their level a term, "
            'take logarithms of a growing y, or use tails="normal".'
        )


def require_spread(top: Trial, heavy: Tails, used: Bool[np.ndarray, " N"]) -> None:
    gross: Any = np.append(heavy.gross, np.ones((~used).sum(), bool))
    if tails.collapsed(tails.Tails(heavy.noises, gross, gross), gross | True, _size(top)):
        raise ValueError(
            f"Under heavy tails, {gross.sum():,} of the {len(gross):,} rows lie hundreds of scales "
            "from the fit. Either most of y's values tie, as with many zeros, or a code such as "
            '99999 stands for a gap. Mend those rows, or use tails="normal".'
        )
