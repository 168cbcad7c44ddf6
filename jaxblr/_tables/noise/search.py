"""The parameters of the noise at which the evidence is highest."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool
from scipy import special

from ..._learning.integrated import central
from ..._learning.noise import tails
from ..._learning.noise.mixing import Noises
from ..._learning.noise.tails import Round, Tails
from .likelihood import Likelihood, Trial, climb
from .whitening import Each, Table, Whitening

_FLAT_SD = 100.0  # of g, under which the maximum is that of the likelihood to six digits
_PRIOR_SDS = np.exp(np.arange(-7, 3, 0.125))  # it is half-Cauchy
_STARTS = 0.0, 0.6, 0.9, 0.98  # of φ. A term's variance may stand in for a small one
_TOL, _ROUGH_TOL = 1e-9, 1e-4
_MAX_TURNS, _MAX_ROUNDS, _SETTLED = 50, 200, 1e-4


class Pooling(NamedTuple):
    """What the rows say of the prior SD of g, in a Gaussian approximation."""

    sd: float  # that which shrinks g as much as their mixture does
    log_volume: float  # of the likelihood times the prior, over the likelihood at the point


class Found(NamedTuple):
    top: Trial
    used: Bool[np.ndarray, " N"]  # the rows that are not left out as gross errors
    heavy: Tails | None
    pooling: Pooling
    converged: bool
    log_density: float  # of the rows that are left out


def maximum(table: Table, tick: Callable[[], object]) -> Found:
    options, given = table.options._replace(integrate=False), table.data.tails
    used, heavy, lost = np.ones(len(table.data.rows.y), bool), None, 0.0
    shaped = table.design.formula.serial or table.data.rows.S.size
    if given != "normal" and shaped:
        first, heavy = _without_time(Likelihood(Whitening(table, used, False), options, tick))
        used, residuals = ~heavy.gross, first.residuals[0]
        squares = np.maximum(residuals[~used] ** 2, heavy.noises.variance)
        lost = -float(np.log(squares).sum() - (~used).sum() * np.log(heavy.noises.variance) / 2)
    likelihood = Likelihood(Whitening(table, used, exact=False), options, tick)
    x, spacing = (
        np.zeros(likelihood.serial + likelihood.axes.shape[1]),
        likelihood.whitening.spacing,
    )
    if heavy:
        x[likelihood.serial :] = np.linalg.lstsq(likelihood.axes, first.parameters.gamma)[0]
        x[: likelihood.serial] = spacing.z(_by_signs(residuals[used], likelihood)) if spacing else 0
    top = likelihood.at(x, heavy.precisions[used] if heavy and not spacing else 1.0)
    if spacing and not heavy and table.design.formula.mixed:
        starts = (likelihood.at(np.append(spacing.z(phi), x[1:])) for phi in _STARTS[1:])
        top = max(top, *starts, key=lambda trial: trial.value)
    if given != "normal":
        top, heavy = _rounds(top, _cauchy(top), False, tails.CAUCHY_ROUNDS)
        noises = (
            heavy.noises if given == "student" else heavy.noises._replace(dof=np.float64(given))
        )
        top, heavy = _rounds(top, noises, given == "student", _MAX_ROUNDS)

    pooling, converged = Pooling(1.0 if table.options.integrate else _FLAT_SD, 0.0), True
    for _ in range(_MAX_TURNS if len(x) else 0):
        before, sd = top, pooling.sd
        top, converged = climb(top, sd, _ROUGH_TOL / 10 if heavy else _TOL)
        settled = not heavy or (top.value - before.value < _ROUGH_TOL and top is before)
        if heavy:
            top, heavy = _rounds(top, heavy.noises, given == "student", _MAX_ROUNDS)
        if table.options.integrate and likelihood.axes.size:
            pooling = _pooled(top, sd, efficiency(top, heavy))
        if settled and abs(np.log(pooling.sd / sd)) < 1e-3:
            break
    if heavy:
        _require_spread(top, heavy, (~used).sum())
    return Found(top, used, heavy, pooling, converged, lost)


def efficiency(top: Trial, heavy: Tails | None) -> float:
    """The information about a log SD, over that of Gaussian rows."""
    return float(heavy.noises.dof / (heavy.noises.dof + 3)) if heavy else 1.0


def _pooled(top: Trial, sd: float, efficiency: float) -> Pooling:
    """`top` is the maximum under the prior SD `sd`."""
    sizes, turn = np.linalg.eigh(efficiency * top.information().matrix)
    g, variances = top.x[top.likelihood.serial :] @ turn, _PRIOR_SDS[:, None] ** 2
    pulls, sizes = (sizes + sd**-2) * g, np.maximum(sizes, 0)
    heights = (pulls**2 / (sizes + 1 / variances) - np.log1p(sizes * variances)).sum(1) / 2
    heights += special.log_softmax(np.log(_PRIOR_SDS) - np.log1p(_PRIOR_SDS**2))
    variance = central(special.softmax(heights), variances[:, 0], sizes.mean())
    return Pooling(
        float(np.sqrt(variance)), special.logsumexp(heights) - g @ (pulls - sizes * g / 2)
    )


def round_of(top: Trial) -> Round:
    residuals, variances = top.residuals
    ones = np.ones(len(residuals))
    return Round(residuals, variances, top.precisions * ones, ones)  # type: ignore[arg-type]


def _cauchy(top: Trial) -> Noises:
    return Noises(np.float64(top.noise), np.float64(1))  # type: ignore[arg-type]


def _rounds(top: Trial, noises: Noises, learn_dof: bool, most: int) -> tuple[Trial, Tails]:
    """Reweight the rows until their precisions settle, or until the rest are fitted exactly."""
    learn_scale = top.model.options.sigma_y is None
    for left in reversed(range(most)):
        least = tails.least_variance(_size(top))
        heavy = tails.reweighted(round_of(top), noises, learn_scale, learn_dof, least)
        moved = (
            abs(heavy.precisions - top.precisions).max(),
            abs(np.log(heavy.noises.variance / noises.variance)),
        )
        if max(moved) < _SETTLED or not left or tails.is_exact(heavy.noises, _size(top)):
            break
        top, noises = top.likelihood.at(top.x, heavy.precisions), heavy.noises
    return top, heavy


def _size(top: Trial) -> float:
    """The mean square of the whitened fitted values."""
    return float((top.model.top[:-1, -1] ** 2).sum() / np.sum(round_of(top).precisions))


def _without_time(likelihood: Likelihood) -> tuple[Trial, Tails]:
    """A rough fit with Cauchy tails, which finds the gross errors.

    They must go before the rows are whitened, since each would spoil the row after it too.
    """
    top = likelihood.at(np.zeros(likelihood.axes.shape[1]))
    top, heavy = _rounds(top, _cauchy(top), False, 2 * tails.CAUCHY_ROUNDS)
    if likelihood.axes.size:
        residuals, variances = top.residuals
        logs, columns = (
            np.log(residuals**2 + heavy.noises.variance * variances + 1e-300) / 2,
            likelihood.columns,
        )
        g = np.linalg.solve(
            columns.T @ columns + np.eye(len(top.x)), (logs - logs.mean()) @ columns
        )
        top = likelihood.at(g, top.precisions)
        for _ in range(3):
            top, heavy = _rounds(top, _cauchy(top), False, tails.CAUCHY_ROUNDS)
            top = climb(top, 1.0, 0.1)[0]
        top, heavy = _rounds(top, _cauchy(top), False, tails.CAUCHY_ROUNDS)
    return top, heavy


def _by_signs(residuals: Each, likelihood: Likelihood) -> float:
    """φ from the signs of neighbours. From 0, an outlier would hold the search there."""
    near = likelihood.whitening.gaps[1:] <= 1
    agreement = np.sign(residuals[1:] * residuals[:-1])[near].sum() / (near.sum() + 2)
    return float(np.sin(np.pi / 2 * agreement))


def _require_spread(top: Trial, heavy: Tails, left_out: int) -> None:
    gross = np.append(heavy.gross, np.ones(left_out, bool))
    if tails.collapsed(heavy._replace(gross=gross), np.ones(len(gross)), _size(top)):
        raise ValueError(
            f"Under heavy tails, {gross.sum():,} of the {len(gross):,} rows lie hundreds of scales "
            "from the fit. Either most of y's values tie, as with many zeros, or a code such as "
            '99999 stands for a gap. Mend those rows, or use tails="normal".'
        )
