"""The evidence of a model with weak columns.

A weak prior is flat, so it leaves the posterior alone. Its height is that of a prior with the
information of one row: the posterior's own peak, over sqrt(n) for each column. So the charge for a
column depends on nothing but the number of rows.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from scipy.special import gammaln

from .dependence import triangle

Each = Float[np.ndarray, " G"]


class WeakEvidence(NamedTuple):
    """For each group that is fitted alone, or once for the whole table."""

    flat: Each  # the log evidence if every flat or weak prior has the density 1
    peak: Each  # the log density of the weak weights' posterior, at its mean
    weak: Each  # the number of weak columns that the rows determine
    rows: Each  # less the other flat columns

    @property
    def value(self) -> Each:
        return self.flat + self.peak - self.weak / 2 * np.log(np.maximum(self.rows, 1))

    def fractional(self, spent: Each) -> Each:
        """O'Hagan's, for an unknown noise, where so many rows' worth of the data makes the prior.

        It omits a term that all models share if they spend the same. Unlike `value`, it allows for
        a residual that is small by chance when few rows are spare.
        """
        fit = self.flat + self.peak - gammaln(self.rows / 2)
        volume = gammaln((self.rows - self.weak) / 2) - gammaln((spent - self.weak) / 2)
        return (1 - spent / self.rows) * fit + volume


def peak(root: Float[np.ndarray, "G K D"], k: Each, dof: Each) -> Each:
    """The highest log density of a Student-t in k dimensions, whose scale matrix is root root'."""
    with np.errstate(all="ignore"):
        pivots = np.linalg.diagonal(triangle(root.mT)) if root.shape[1] else np.ones((len(root), 0))
        half = np.minimum(dof, 1e7) / 2  # more would lose the difference of the two gammas
        shape = gammaln(half + k / 2) - gammaln(half) - k / 2 * np.log(2 * np.pi * half)
        return shape - np.log(abs(pivots)).sum(1)


def of_mixture(
    flat: Each, cov: Float[np.ndarray, "K K"], spare: float, noisy: bool
) -> WeakEvidence:
    """The weak weights are taken to have the Student-t of least squares, with this covariance.

    `spare` is the number of rows less the flat columns, and `noisy` whether the noise is unknown.
    """
    dof, k = np.array([spare if noisy else np.inf]), np.array([len(cov)])
    try:
        root = np.linalg.cholesky(cov) * np.sqrt(1 - 2 / np.where(dof > 2, dof, np.inf))
    except np.linalg.LinAlgError:  # the fit failed
        root = np.full(cov.shape, np.nan)
    return WeakEvidence(flat, peak(root[None], k, dof), k, spare + k)
