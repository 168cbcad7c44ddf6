"""The Student-t that stands for a mixture of Student-t distributions with one mean.

It has the mixture's absolute moments of order 1/2 and 1, which exist for all but the heaviest
tails. A Student-t is a normal times s, where s² is its dof over a chi-squared. So the *excess*,
log E s - 2 log E √s, tells the dof, and those of independent factors add up.
"""

from functools import cache

import numpy as np
from jaxtyping import Float
from scipy import special

Values = Float[np.ndarray, " P"]

# Scales that spread evenly over orders of magnitude are far from a Student-t's. So below this dof,
# if mixing adds this much excess, the scale grows until a 95% interval holds at least this much.
_HEAVY, _MIXED, _LEAST_HELD = 4, 0.01, 0.94


def fitted(
    weights: Float[np.ndarray, " N"], scales: Float[np.ndarray, "N P"], dof: float
) -> tuple[Values, Values]:
    """The scale and the degrees of freedom, from those of the components."""
    first, half = weights @ scales, weights @ np.sqrt(scales)
    if len(weights) == 1 or dof <= 1:
        return first, np.full(len(first), dof)
    inverse_dofs, excesses, log_means = _table()
    own_excess, own_log_mean = (np.interp(1 / dof, inverse_dofs, a) for a in (excesses, log_means))
    with np.errstate(all="ignore"):
        excess = own_excess + np.fmax(np.log(first / half**2), 0)
        scale = first * np.exp(own_log_mean - np.interp(excess, excesses, log_means))
        dofs = 1 / np.interp(excess, excesses, inverse_dofs)
    if (heavy := (dofs < _HEAVY) & (excess > own_excess + _MIXED)).any():
        halves = scale[heavy] * special.stdtrit(dofs[heavy], 0.975)
        scale[heavy] *= _widening(weights, np.log(halves / scales[:, heavy]), dof)
    return scale, dofs


def _widening(
    weights: Float[np.ndarray, " N"], logs: Float[np.ndarray, "N P"], dof: float
) -> Values:
    """The least factor from 1 up for intervals that reach exp(logs) of each component's scale."""
    grid = np.linspace(-8, 12, 400)
    masses = 2 * special.stdtr(dof, np.exp(grid)) - 1
    short = lambda logs: weights @ np.interp(logs, grid, masses) < _LEAST_HELD
    growth, narrow = np.zeros(logs.shape[1]), short(logs)
    for step in 2.0 ** np.arange(2, -12, -1):
        growth[narrow] += step * short(logs[:, narrow] + growth[narrow] + step)
    return np.exp(growth)


@cache
def _table() -> Float[np.ndarray, "3 S"]:
    """1 / dof from 0 to nearly 1, with the excess and log E s."""
    inverse = special.expit(np.linspace(-9, 14, 4000))
    half = 0.5 / inverse
    log_moment = lambda power: np.log(half**power / special.poch(half - power, power))
    return np.pad(
        [inverse, log_moment(0.5) - 2 * log_moment(0.25), log_moment(0.5)], ((0, 0), (1, 0))
    )
