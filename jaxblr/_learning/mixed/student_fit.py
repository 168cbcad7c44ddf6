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
        return scale, 1 / np.interp(excess, excesses, inverse_dofs)


@cache
def _table() -> Float[np.ndarray, "3 S"]:
    """1 / dof from 0 to nearly 1, with the excess and log E s."""
    inverse = special.expit(np.linspace(-9, 14, 4000))
    half = 0.5 / inverse
    log_moment = lambda power: np.log(half**power / special.poch(half - power, power))
    return np.pad(
        [inverse, log_moment(0.5) - 2 * log_moment(0.25), log_moment(0.5)], ((0, 0), (1, 0))
    )
