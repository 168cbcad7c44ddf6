"""The gradient of the evidence in the terms' covariance, and its average information.

Let C be the covariance of the weights u, over the noise's variance. Changing the terms' covariance
from Λ Λ' to Λ (I + Δ) Λ' changes twice the evidence by u'Δ u / σ² - tr Δ (I - C). The average of
the observed and the expected information needs no traces: it is u'Δ (I - C) Γ u / 2σ².
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from scipy import linalg

from .system import Fit, Root, System

# A root must have an inverse. With this much, 1 - C still has six digits, and nothing else moves.
LEAST_ROOT = 1e-5


class Axes(NamedTuple):
    """The principal axes of a covariance. Within a cell, the longest comes first."""

    directions: Root
    lengths: Float[np.ndarray, " K"]

    @property
    def root(self) -> Root:
        return self.directions * self.lengths


def principal(system: System, cov: Root) -> Axes:
    """What is not positive is cut off."""
    directions, variances = np.eye(len(cov)), cov.diagonal().copy()
    for cell in (cell for cell in system.cells if cell.stop - cell.start > 1):
        sizes, turn = np.linalg.eigh(cov[cell, cell])
        variances[cell], directions[cell, cell] = sizes[::-1], turn[:, ::-1]
    return Axes(directions, np.sqrt(np.maximum(variances, LEAST_ROOT**2)))


class Scores(NamedTuple):
    """In the entries of the covariance on and above its diagonal, along its principal axes."""

    fitted: Fit
    axes: Axes
    slope: Root  # the gradient, as a symmetric matrix
    information: Float[np.ndarray, "P P"]  # allowing for a noise that moves too
    explained: Float[np.ndarray, " P"]  # the rate at which each entry lowers the log of the rss
    precision: Root  # what the rows know of the average level: its Z'P Z

    @property
    def gradient(self) -> Float[np.ndarray, " P"]:
        return folded(self.fitted.system, self.slope)


def folded(system: System, A: Float[np.ndarray, "*batch K K"]) -> Float[np.ndarray, "*batch P"]:
    """A gradient in a symmetric matrix, as one in its entries."""
    i, j = system.entries
    return A[..., i, j] * np.where(i == j, 1, 2)


def summed(fitted: Fit, x: Float[np.ndarray, "U+M P"]) -> Root:
    """The sum of x x' over each term's levels."""
    blocks = [np.einsum("gip,gjp->ij", part, part) for part in fitted.by_level(x)]
    return np.where(fitted.system.pattern, linalg.block_diag(*blocks), 0)


def scores(fitted: Fit, axes: Axes) -> Scores:
    """`fitted` must have the root of these axes."""
    system, (i, j), u = fitted.system, fitted.system.entries, fitted.mean
    fixed, units = system.fixed, np.outer(axes.lengths, axes.lengths)
    integrated = fitted.through.shape[1] - (0 if fixed.reml else fixed.flat)
    C = summed(fitted, fitted.through[:, :integrated])
    for t, total in zip(system.plan.order, fitted.reduced.levels.covariances()):
        C[system.effects[t], system.effects[t]] += total
    traces = np.where(system.pattern, np.diag(system.counts) - C, 0) / units
    fits = summed(fitted, u[:, None]) / units

    information = gram(fitted, u) / (2 * fitted.noise * np.outer(units[i, j], units[i, j]))
    explained = folded(system, fits) / fitted.rss
    if fixed.noise is None:
        information -= np.outer(explained, explained) * fitted.rss / (2 * fitted.noise)
    slope = (fits / fitted.noise - traces) / 2
    return Scores(fitted, axes, slope, information, explained, traces / system.counts)


def gram(fitted: Fit, u: Float[np.ndarray, " U+M"]) -> Float[np.ndarray, "P P"]:
    """u'Δ (I - C) Γ u, for the Δ and Γ of each two entries."""
    system = fitted.system
    moved = np.zeros((len(u), len(system.entries[0])))
    for effects, weights, part in zip(system.effects, fitted.by_level(u), fitted.by_level(moved)):
        for p, (i, j) in enumerate(np.transpose(system.entries) - effects.start):
            if 0 <= i < weights.shape[1]:
                part[:, i, p], part[:, j, p] = weights[:, j], weights[:, i]
    whitened = fitted.whiten(moved)
    return moved.T @ moved - whitened.T @ whitened
