"""Noise variances that are drawn from one distribution, for each group or for each row.

Given the variances, the model is the plain one on reweighted rows. Given that fit, each has a
residual sum of squares, from which its precision and the distribution follow. So
`noise="independent"` and `tails="student"` alternate between the same two steps. The formulas take
JAX arrays, or for tables NumPy's.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Array, Float

from ..._linalg.factors import namespace
from ..._model import student

DIFFERENCE = 0.01  # in log dof


class Residuals(NamedTuple):
    """A residual sum of squares is about its noise variance times a chi-squared."""

    squares: Float[Array, "*G"]
    dof: Float[Array, "*G"]


class DofPrior(NamedTuple):
    """What is climbed gains power log(dof) - rate dof, between two bounds."""

    least: float
    most: float
    power: float = 0.0
    rate: float = 0.0


class Noises(NamedTuple):
    """A scaled inverse chi-squared distribution."""

    variance: Float[Array, ""]
    dof: Float[Array, ""]

    def precisions(self, seen: Residuals) -> Float[Array, " G"]:
        """Each expected precision, relative to that of a new group or row."""
        return (self.dof + seen.dof) / (self.dof + seen.squares / self.variance)

    def log_density(
        self, seen: Residuals, counts: Float[Array, " G"] | float = 1.0
    ) -> Float[Array, ""]:
        each = student.log_density(seen.squares / self.variance, seen.dof, self.dof)
        return (counts * (each - seen.dof / 2 * namespace(each).log(self.variance))).sum()

    def with_better_variance(
        self, seen: Residuals, counts: Float[Array, " G"] | float = 1.0
    ) -> "Noises":
        weights = counts / (self.dof + seen.squares / self.variance)
        variance = (weights * seen.squares).sum() / (weights * seen.dof).sum()
        return self._replace(
            variance=namespace(variance).where(variance > 0, variance, self.variance)
        )

    def with_better_dof(
        self, seen: Residuals, prior: DofPrior, counts: Float[Array, " G"] | float = 1.0
    ) -> "Noises":
        """Newton's step in log dof. Differences cost less than derivatives of gamma functions."""
        xp, h = namespace(*seen, *self), DIFFERENCE

        def height(dof: Float[Array, ""]) -> Float[Array, ""]:
            likelihood = self._replace(dof=dof).log_density(seen, counts)
            return likelihood + prior.power * xp.log(dof) - prior.rate * dof

        points = self.dof * np.exp([[-h], [0.0], [h]])  # mapped, so that JAX compiles one height
        below, here, above = xp.apply_along_axis(lambda point: height(point[0]), 1, points)
        slope, bend = (above - below) / (2 * h), (2 * here - above - below) / h**2
        dof = self.dof * xp.exp(slope / (xp.maximum(bend, abs(slope)) + 1e-6))
        return self._replace(dof=xp.clip(dof, prior.least, prior.most))
