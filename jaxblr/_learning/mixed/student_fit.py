"""The Student-t that stands for a mixture of Student-t distributions with one mean.

It has the mixture's absolute moments of order 1/2 and 1, which exist for all but the heaviest
tails. A Student-t is a normal times s, where s² is its dof over a chi-squared. So the *excess*,
log E s - 2 log E √s, tells the dof, and those of independent factors add up.
"""

from functools import cache, partial

import numpy as np
from jaxtyping import Float
from scipy import special

Values = Float[np.ndarray, " P"]
Each = Float[np.ndarray, "N P"]

# Scales that spread evenly over orders of magnitude are far from a Student-t's. So below this dof,
# the scale moves until a 95% interval holds a mass in this range.
_HEAVY, _HELD = 4, (0.94, 0.98)


def fitted(
    weights: Float[np.ndarray, " N"], scales: Each, dof: float, apart: Each | None = None
) -> tuple[Values, Values]:
    """The scale and the degrees of freedom, from those of components that lie so far `apart`."""
    spreads = scales if apart is None else np.sqrt(scales**2 + apart**2)
    first, half = weights @ spreads, weights @ np.sqrt(spreads)
    if len(weights) == 1 or dof <= 1:
        return first, np.full(len(first), dof)
    inverse_dofs, excesses, log_means = _table()
    own_excess, own_log_mean = (np.interp(1 / dof, inverse_dofs, a) for a in (excesses, log_means))
    with np.errstate(all="ignore"):
        excess = own_excess + np.fmax(np.log(first / half**2), 0)
        scale = first * np.exp(own_log_mean - np.interp(excess, excesses, log_means))
        dofs = 1 / np.interp(excess, excesses, inverse_dofs)
    if (heavy := dofs < _HEAVY).any():
        halves = scale[heavy] * special.stdtrit(dofs[heavy], 0.975)
        own = np.maximum(scales[:, heavy], 1e-100 * halves)
        shifts = 0 * own if apart is None else apart[:, heavy] / own
        scale[heavy] *= _correction(weights, halves / own, shifts, dof)
    return scale, dofs


def _correction(weights: Float[np.ndarray, " N"], halves: Each, shifts: Each, dof: float) -> Values:
    """The factor nearest to 1 for intervals that are given in units of each component's scale."""
    grid = np.linspace(-12, 12, 1001)
    below = partial(np.interp, xp=grid, fp=special.stdtr(dof, np.sinh(grid)))
    held = lambda h, shifts: weights @ (below(np.asinh(shifts + h)) - below(np.asinh(shifts - h)))
    masses, logs = held(halves, shifts), np.zeros(halves.shape[1])
    off = (masses < _HELD[0]) | (masses > _HELD[1])
    wanted, halves, shifts = masses[off].clip(*_HELD), halves[:, off], shifts[:, off]
    for step in 2.0 ** np.arange(2, -12, -1):
        logs[off] += step * np.sign(wanted - held(halves * np.exp(logs[off]), shifts))
    return np.exp(logs)


@cache
def _table() -> Float[np.ndarray, "3 S"]:
    """1 / dof from 0 to nearly 1, with the excess and log E s."""
    inverse = special.expit(np.linspace(-9, 14, 4000))
    half = 0.5 / inverse
    log_moment = lambda power: np.log(half**power / special.poch(half - power, power))
    return np.pad(
        [inverse, log_moment(0.5) - 2 * log_moment(0.25), log_moment(0.5)], ((0, 0), (1, 0))
    )
