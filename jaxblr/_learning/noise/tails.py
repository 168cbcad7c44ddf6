"""Student-t noise, as rounds of reweighted fits. `docs/model.md` derives each step.

The formulas take JAX arrays, or for tables NumPy's.
"""

import numbers
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Array, Bool, Float

from ..._linalg.factors import namespace
from ..._model.accuracy import RANK_TOLERANCE
from .mixing import DofPrior, Noises, Residuals

# The prior is Gamma(2, 0.1) above 1. Its posterior is about symmetric in the root of the dof, so
# the mode is taken there.
PRIOR = DofPrior(least=1.0, most=1e4, power=1.5, rate=0.1)
# The first rounds have Cauchy tails, which lead away from a fit that outliers hold.
CAUCHY_ROUNDS = 5
# A row that lies so many scales off is a gross error. It says nothing of the scale or the dof,
# since one such row would otherwise give heavy tails to all the others.
GROSS = 300.0
_MOST_GROSS, _MOST_GROSS_IF_EXACT = 0.25, 0.05  # shares of the rows
_TINY = 1e-200  # a variance that stands for 0

Each = Float[Array, " N"]


def checked(tails: Any) -> str | float:
    """The argument `tails`: "normal", "student", or the degrees of freedom."""
    if isinstance(tails, str) and tails in ("normal", "student"):
        return tails
    if isinstance(tails, numbers.Real) and not isinstance(tails, bool) and float(tails) >= 1:
        return "normal" if tails == np.inf else float(tails)
    raise ValueError(
        f'tails must be "normal", "student", or degrees of freedom of 1 or more, got {tails!r}.'
    )


class Round(NamedTuple):
    """What one Gaussian fit has shown. Each row is scaled so that its noise is like any other's."""

    residuals: Each  # 0 for a row that does not exist
    variances: Each  # of the fitted values, over the fit's noise variance
    precisions: Each  # the factors that the fit had on the rows' weights
    counts: Each


class Tails(NamedTuple):
    noises: Noises  # its variance is the squared scale of the Student-t
    precisions: Each  # for the next fit
    gross: Bool[Array, " N"]


def reweighted(fit: Round, before: Noises, learn_scale: bool, learn_dof: Any) -> Tails:
    """The next round's. `learn_dof` may be traced, and the first round has the precisions 1."""
    xp, (residuals, variances, precisions, counts) = namespace(*fit), fit
    squares, free = precisions * residuals**2, xp.maximum(1 - precisions * variances, 0)
    held = lambda variance: xp.maximum(variance, _TINY) if learn_scale else before.variance

    # A row is judged by the others alone, so that it cannot hide by pulling the fit to itself.
    spare, rss = (counts * free).sum(), (counts * squares).sum()
    judged = (free > RANK_TOLERANCE**0.5) & (spare > 2)
    share = xp.where(judged, free, 1)
    others = xp.maximum(rss - squares / share, RANK_TOLERANCE * rss) / xp.maximum(spare - 1, 1)
    apart = xp.where(judged, residuals**2 / (share * (share + variances)), 0)
    gross = apart > GROSS**2 * held(others)

    used = xp.where(gross, 0, counts)
    variance = held((used * squares).sum() / xp.maximum((used * free).sum(), RANK_TOLERANCE))
    seen = Residuals(xp.where(gross, apart, residuals**2 + variance * variances), xp.ones(()))
    noises = before._replace(variance=variance)
    if learn_scale:
        noises = noises.with_better_variance(seen, used)
    if learn_dof is not False:
        dof = noises.with_better_dof(seen, PRIOR, used).dof
        noises = noises._replace(dof=xp.where(learn_dof, dof, noises.dof))
    return Tails(noises, noises.precisions(seen), gross)


def working(fit: Round, dof: Float[Array, ""]) -> tuple[Each, Each]:
    """The precisions and the residuals of the last fit, whose noise is held at the scale.

    That fit has the mean of the rounds, whose own covariance is too small. Its precisions have the
    Fisher information, (dof + 1) / (dof + 3), as their mean, and like the curvature of the density
    they fall fast beyond one scale.
    """
    factors = fit.precisions * dof / (dof + 2)
    return fit.precisions * factors, fit.residuals / namespace(factors).maximum(factors, _TINY)


def collapsed(tails: Tails, counts: Each, size: Float[Array, ""]) -> Bool[Array, ""]:
    """Whether the scale describes only a part of the rows, as it does if most lie on one plane.

    `size` is the mean square of the fitted values, beside which a scale may be rounding error.
    """
    xp, gross = namespace(counts), (counts * tails.gross).sum()
    exact = tails.noises.variance <= xp.maximum(RANK_TOLERANCE**2 * size, 1e10 * _TINY)
    share = xp.where(exact, _MOST_GROSS_IF_EXACT, _MOST_GROSS)
    return gross > xp.maximum(share * counts.sum(), 2)
