"""The parameters of the noise at which the evidence is highest."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import special

from ..._learning.integrated import central
from . import rounds
from .likelihood import MOST_LOG_SD, Likelihood, Trial, climb
from .rounds import Start, Tails
from .whitening import Table, Whitening

_FLAT_SD = 100.0  # of g, under which the maximum is that of the likelihood to six digits
_PRIOR_SDS = np.exp(np.arange(-7, 3, 0.125))  # it is half-Cauchy
_STARTS = 0.6, 0.9, 0.98  # of φ, beside 0. A term's variance may stand in for the correlation
_TOL, _TOL_WITH_TAILS = 1e-9, 1e-5
_MAX_TURNS = 50


class Pooling(NamedTuple):
    """What the rows say of the prior SD of g, in a Gaussian approximation."""

    sd: float  # that which shrinks g as much as their mixture does
    log_volume: float  # of the likelihood times the prior, over the likelihood at the point


class Found(NamedTuple):
    top: Trial
    start: Start
    heavy: Tails | None
    pooling: Pooling
    converged: bool


def maximum(table: Table, tick: Callable[[], object]) -> Found:
    """It takes turns between the parameters, the rows' precisions and the prior SD of g."""
    normal, pooled = table.data.tails == "normal", table.options.integrate
    start = (_start if normal else rounds.start)(table, tick)
    top, heavy = (start.top, None) if normal else rounds.settled(start.top)
    pooling, converged = Pooling(1.0 if pooled else _FLAT_SD, 0.0), True
    for _ in range(_MAX_TURNS if len(top.x) else 0):
        before, sd = top, pooling.sd
        top, converged = climb(top, sd, _TOL if normal else _TOL_WITH_TAILS)
        still = normal or top is before
        if heavy:
            top, heavy = rounds.settled(top, heavy)
        if pooled and top.likelihood.axes.size:
            pooling = _pooled(top, sd, efficiency(heavy))
        if still and abs(np.log(pooling.sd / sd)) < 1e-3:
            break
    if heavy:
        rounds.require_spread(top, heavy, start.used)
    _require_noise(top)
    return Found(top, start, heavy, pooling, converged)


def _start(table: Table, tick: Callable[[], object]) -> Start:
    used = np.ones(len(table.data.rows.y), bool)
    likelihood = Likelihood(Whitening(table, used, compress=True), tick)
    top = likelihood.at(np.zeros(likelihood.size))
    if (spacing := likelihood.whitening.spacing) and top.model.system.terms:
        others = (likelihood.at(np.append(spacing.z(phi), top.x[1:])) for phi in _STARTS)
        top = max(top, *others, key=lambda trial: trial.value)
        likelihood.near = top.top.last.axes
    return Start(top, used, 0.0)


def _require_noise(top: Trial) -> None:
    """Rows that are fitted exactly would get no noise, and then decide all the weights."""
    logs = top.likelihood.whitening.S @ top.parameters.gamma
    if abs(logs).max() <= MOST_LOG_SD:
        return
    least, fit = logs < logs.min() + 1, rounds.round_of(top)
    if (fit.precisions * fit.residuals**2)[least].sum() < top.noise * fit.free[least].sum() / 4:
        raise ValueError(
            f"Under sigma_formula, the noise of {least.sum():,} rows goes to 0, as it does in a "
            "level whose y is constant. Those rows would then decide all the weights. Drop them, "
            "merge their levels with others, or take that term out of sigma_formula."
        )


def efficiency(heavy: Tails | None) -> float:
    """The information about a log SD, over that of Gaussian rows."""
    return heavy.dof / (heavy.dof + 3) if heavy else 1.0


def _pooled(top: Trial, sd: float, efficiency: float) -> Pooling:
    """`top` is the maximum under the prior SD `sd`."""
    sizes, turn = np.linalg.eigh(efficiency * top.information().matrix)
    g, variances = top.x[top.likelihood.serial :] @ turn, _PRIOR_SDS[:, None] ** 2
    pulls, sizes = (sizes + sd**-2) * g, np.maximum(sizes, 0)
    heights = (pulls**2 / (sizes + 1 / variances) - np.log1p(sizes * variances)).sum(1) / 2
    heights += special.log_softmax(np.log(_PRIOR_SDS) - np.log1p(_PRIOR_SDS**2))
    variance = central(special.softmax(heights), variances[:, 0], sizes.mean())
    volume = special.logsumexp(heights) - g @ (pulls - sizes * g / 2)
    return Pooling(float(np.sqrt(variance)), volume)
