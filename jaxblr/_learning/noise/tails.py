"""Student-t noise, as rounds of reweighted fits. `docs/model.md` states the model.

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
MOST_GROSS, MOST_GROSS_IF_EXACT = 0.25, 0.05  # shares of the rows
TINY = 1e-200  # a variance that stands for 0
ROUNDING = 16 * RANK_TOLERANCE  # a scale of this fraction of y stands for 0 too
LEAST_WORKING = 1e-6  # a smaller working precision would need a huge residual to pull as it should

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
    penalty: Float[Array, ""] | float = 0.0  # what the prior adds to the fit's sum of squares

    @property
    def free(self) -> Each:
        """One less each row's leverage."""
        return namespace(*self).maximum(1 - self.precisions * self.variances, 0)

    @property
    def spare(self) -> Float[Array, ""]:
        """The rows less the effective number of weights."""
        return (self.counts * self.free).sum()


class Tails(NamedTuple):
    noises: Noises  # its variance is the squared scale of the Student-t
    precisions: Each  # for the next fit
    gross: Bool[Array, " N"]


def least_variance(size: Float[Array, ""] | float) -> Float[Array, ""]:
    """Beside fitted values whose mean square is `size`, any less is rounding error."""
    return namespace(size).maximum(ROUNDING**2 * size, TINY)


def reweighted(
    fit: Round,
    before: Noises,
    learn_scale: Any,
    learn_dof: Any,
    least: Float[Array, ""] | float = TINY,
) -> Tails:
    """The next round's. The flags may be traced, and the first round has the precisions 1.

    A learned variance is at least `least`. With `least_variance`, an exact fit does not take its
    rounding errors for noise.
    """
    xp, (residuals, variances, precisions, counts, penalty) = namespace(*fit), fit
    squares, free = precisions * residuals**2, fit.free
    held = lambda variance: xp.where(learn_scale, xp.maximum(variance, least), before.variance)

    # A row is judged by the others alone, so that it cannot hide by pulling the fit to itself.
    spare, rss = fit.spare, (counts * squares).sum() + penalty
    copy = xp.minimum(counts, 1)  # what is left out
    share = 1 - copy * precisions * variances
    judged = (share > RANK_TOLERANCE**0.5) & (spare > 2)
    share = xp.where(judged, share, 1)
    own = copy * squares / share
    others = xp.maximum(rss - own, RANK_TOLERANCE * rss) / xp.maximum(spare - 1, 1)
    apart = xp.where(judged, residuals**2 / (share * (share + variances)), 0)
    # It fades out, since the rounds would cycle around a sharp limit.
    excess = xp.minimum(apart / (GROSS**2 * held(others)), 1e100)
    kept = 1 / (1 + excess**2)

    used = counts * kept
    variance = held((used * squares).sum() / xp.maximum((used * free).sum(), RANK_TOLERANCE))
    # While its own pull still inflates the variance, its distance counts in the others' scale.
    distant = xp.maximum(apart, variance * GROSS**2 * excess)
    expected = kept * (residuals**2 + variance * variances) + (1 - kept) * distant
    seen = Residuals(expected, xp.ones(()))
    noises = before._replace(variance=variance).with_better_variance(seen, used)
    noises = noises._replace(variance=held(noises.variance))
    if learn_dof is not False:
        dof = noises.with_better_dof(seen, PRIOR, used).dof
        noises = noises._replace(dof=xp.where(learn_dof, dof, noises.dof))
    return Tails(noises, noises.precisions(seen), excess > 1)


def working(fit: Round, dof: Float[Array, ""]) -> tuple[Each, Each]:
    """The precisions and the residuals of the last fit, whose noise is held at the scale.

    That fit has the mean of the rounds, whose own covariance is too small. Its precisions have the
    Fisher information, (dof + 1) / (dof + 3), as their mean, and like the curvature of the density
    they fall fast beyond one scale.
    """
    precisions = namespace(*fit, dof).maximum(fit.precisions**2 * dof / (dof + 2), LEAST_WORKING)
    return precisions, fit.precisions * fit.residuals / precisions


def is_exact(noises: Noises, size: Float[Array, ""]) -> Bool[Array, ""]:
    return noises.variance <= 2 * least_variance(size)


def collapsed(tails: Tails, counts: Each, size: Float[Array, ""]) -> Bool[Array, ""]:
    """Whether the scale describes only a part of the rows, as it does if most lie on one plane.

    `size` is the mean square of the fitted values, beside which a scale may be rounding error.
    """
    xp, gross = namespace(counts), (counts * tails.gross).sum()
    share = xp.where(is_exact(tails.noises, size), MOST_GROSS_IF_EXACT, MOST_GROSS)
    return gross > xp.maximum(share * counts.sum(), 2)
