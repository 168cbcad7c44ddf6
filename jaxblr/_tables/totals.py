"""Forecasts of sums over rows, which count the covariances between those rows."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from .estimates import Estimates, Forecast, Student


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
    shares: Shares, fits: Estimates, factor: Float[np.ndarray, " T"] | float, one_noise: bool
) -> tuple[Forecast, dict[str, Float[np.ndarray, " T"]]]:
    """The totals, and their SDs. A total's latent variance is `factor` times that of its shares."""
    each, status = fits.latent(shares.member, shares.x)
    noise = Student(each.mean, fits.noise[shares.member] * np.sqrt(shares.noise), each.dof)
    latent_square = factor * shares.summed(each.scale**2)
    latent_variance = factor * shares.summed(each.std**2)
    square = latent_square + shares.summed(noise.scale**2)
    variance = latent_variance + shares.summed(noise.std**2)

    dof, worst = np.zeros(len(square)), np.zeros(len(square), np.int32)
    dof[shares.total] = each.dof
    np.maximum.at(worst, shares.total, status)
    if not one_noise:  # Welch and Satterthwaite's degrees of freedom
        squares = each.scale**2 + noise.scale**2
        with np.errstate(all="ignore"):
            fractions = squares / shares.summed(squares)[shares.total]
            dof = np.fmax(1 / shares.summed(fractions**2 / each.dof), 0 * dof)
    mean = shares.summed(each.mean + shares.offset)
    observed, latent = (Student(mean, np.sqrt(a), dof) for a in (square, latent_square))
    deviations = {"std": np.sqrt(variance), "latent_std": np.sqrt(latent_variance)}
    return Forecast(observed, latent, worst), deviations
