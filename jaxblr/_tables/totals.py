"""Forecasts of sums over rows, which count the covariances between those rows."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from .estimates import Estimates, Prediction, Student, Values


class Shares(NamedTuple):
    """The part of a total that lies in one group."""

    total: Int[np.ndarray, " P"]
    member: Int[np.ndarray, " P"]  # -1 for a new group
    x: Float[np.ndarray, "P D"]  # the sum of its rows of X
    noise: Float[np.ndarray, " P"]  # the sum of 1 / weight
    offset: Float[np.ndarray, " P"]

    def summed(self, values: np.ndarray) -> np.ndarray:
        return np.bincount(self.total, values)


def forecast(
    shares: Shares, fits: Estimates, factor: Float[np.ndarray, " T"] | float, noises: str
) -> tuple[Prediction, Int[np.ndarray, " T"]]:
    """The totals and their statuses. A latent variance is `factor` times that of its shares.

    The groups' `noises` are "shared", "independent", or "separate" if each was fitted alone.
    """
    each, status = fits.latent(shares.member, shares.x)
    noise = Student(each.mean, fits.noise[shares.member] * np.sqrt(shares.noise), each.dof)
    latent_square = factor * shares.summed(each.scale**2)
    latent_variance = factor * shares.summed(each.std**2)
    square = latent_square + shares.summed(noise.scale**2)
    variance = latent_variance + shares.summed(noise.std**2)

    dof, worst = np.zeros(len(square)), np.zeros(len(square), np.int32)
    dof[shares.total] = each.dof
    np.maximum.at(worst, shares.total, status)
    if noises == "separate":
        dof = _welch(shares.total, each.scale**2 + noise.scale**2, each.dof)
    elif noises == "independent":
        dof, latent_square, square = _of_independent(shares, each, noise, factor)
    mean = shares.summed(each.mean + shares.offset)
    observed, latent = (Student(mean, np.sqrt(a), dof) for a in (square, latent_square))
    return Prediction(observed, latent, np.sqrt(variance), np.sqrt(latent_variance)), worst


def _welch(total: Int[np.ndarray, " P"], squares: Values, dof: Values) -> Values:
    """Welch and Satterthwaite's degrees of freedom of each total."""
    with np.errstate(all="ignore"):
        fractions = squares / np.bincount(total, squares)[total]
        return np.fmax(1 / np.bincount(total, fractions**2 / dof), 0)


def _of_independent(
    shares: Shares, latent: Student, noise: Student, factor: Values | float
) -> tuple[Values, Values, Values]:
    """The dof of each total, and its squared scales without and with the noise.

    Many heavy tails add up to a wider centre, so what is summed is the variance of the Gaussian
    that each share stands for. Noises that have no variance do not average out: they add up as a
    stable law does, and count as one share.
    """
    width, heavy = np.exp(2 / latent.dof), latent.dof <= 2
    of_weights = (
        np.broadcast_to(factor, shares.total.max() + 1)[shares.total] * latent.scale**2 * width
    )
    index = np.full(shares.total.max() + 1, 2.0)
    np.fmin.at(index, shares.total, latent.dof)
    stable = shares.summed(np.where(heavy, noise.scale ** index[shares.total], 0)) ** (2 / index)
    together = shares.summed(np.where(heavy, of_weights, 0)) + stable * np.exp(2 / index)
    apart = np.where(heavy, 0, of_weights + noise.scale**2 * width)

    total, variances = np.append(shares.total, range(len(index))), np.append(apart, together)
    dof = _welch(total, variances, np.append(latent.dof, index))
    narrowing = np.exp(-2 / dof)
    return dof, narrowing * shares.summed(of_weights), narrowing * np.bincount(total, variances)
