"""Forecasts of sums over rows, which count the covariances between those rows."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy.special import softmax

from .dependence import triangle
from .estimates import Estimates, Forecast, Student
from .table_data import TableData

_NODES = 13  # for the size of the population's covariance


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
    shares: Shares, fits: Estimates, factor: np.ndarray | float, one_noise: bool
) -> tuple[Forecast, dict[str, np.ndarray]]:
    """The totals, and their SDs. `factor` is the `dependence` of the groups' weights."""
    each, status = fits.latent(shares.member, shares.x)
    noise = Student(each.mean, fits.noise[shares.member] * np.sqrt(shares.noise), each.dof)
    latent, latent_std = (factor * shares.summed(a**2) for a in (each.scale, each.std))
    square, variance = (
        latent + shares.summed(noise.scale**2),
        latent_std + shares.summed(noise.std**2),
    )
    dof, worst = np.zeros(len(square)), np.zeros(len(square), np.int32)
    dof[shares.total] = each.dof
    np.maximum.at(worst, shares.total, status)
    if not one_noise:  # Welch and Satterthwaite's degrees of freedom
        own = each.scale**2 + noise.scale**2
        with np.errstate(all="ignore"):
            dof = np.fmax(
                1 / shares.summed((own / shares.summed(own)[shares.total]) ** 2 / each.dof), 0 * dof
            )
    mean = shares.summed(each.mean + shares.offset)
    observed, beneath = (Student(mean, np.sqrt(a), dof) for a in (square, latent))
    return Forecast(observed, beneath, worst), {
        "std": np.sqrt(variance),
        "latent_std": np.sqrt(latent_std),
    }


def dependence(
    shares: Shares, fits: Estimates, data: TableData, varying: Bool[np.ndarray, " D"]
) -> Float[np.ndarray, " T"]:
    """The latent variance of each total, over what it would be if the groups were independent.

    Groups are tied by the population's mean, and by how strongly all of them are shrunk. So this
    integrates the mean in closed form, and the size of the covariance between groups on a grid.
    The shape of that covariance, and each group's noise, are taken from the fit.
    """
    # A new group's weights, given those that do not vary, have the covariance F F'.
    kept = ~fits.open.directions[fits.open.pattern[-1]].any(0)
    root, varying = fits.weights[1][-1][kept][:, kept], varying[kept]
    order, q = np.argsort(varying, kind="stable"), varying.sum()
    F = np.zeros((len(root), q))
    F[varying] = triangle(root[order].T).T[len(root) - q :, len(root) - q :]
    # A last group without rows stands for the new ones.
    rows = np.pad(data.groups.rows()[..., [*kept, True]], ((0, 1), (0, 0), (0, 0)))
    rows, x = rows / fits.noise[:, None, None], shares.x[:, kept]
    A, own, groups = rows[..., :-1] @ F, x @ F, np.count_nonzero(data.groups.count)
    signal = (A * A).sum() / data.groups.count.sum()

    def node(size: float) -> tuple[float, np.ndarray, np.ndarray, np.ndarray]:
        """Its log weight, each share's mean, and the variances of each share and of each total."""
        prior = np.broadcast_to(np.eye(q, q + rows.shape[2]), (len(A), q, q + rows.shape[2]))
        R = triangle(np.hstack([prior, np.dstack([size * A, rows])]))
        top = triangle(R[:, q:, q:].reshape(-1, rows.shape[2]))
        top = np.pad(top, ((0, rows.shape[2] - len(top)), (0, 0)))
        inverse, pivots = np.linalg.inv(top[:-1, :-1]), np.linalg.diagonal(R)[:, :q]
        a = np.einsum("pi,pij->pj", size * own, np.linalg.inv(R[:, :q, :q])[shares.member])
        through = np.einsum("pi,pij->pj", a, R[shares.member, :q, q:])
        load = (x - through[:, :-1]) @ inverse  # how a share moves with the population's mean
        height = -np.log(abs(pivots)).sum() - np.log(abs(top.diagonal()[:-1])).sum()
        height += np.log(size) - np.log1p(size**2 * signal) - top[-1, -1] ** 2 / 2
        alone = (a * a).sum(1)
        together = shares.summed(alone) + sum(shares.summed(column) ** 2 for column in load.T)
        return height, through[:, -1] + load @ top[:-1, -1], alone + (load * load).sum(1), together

    # The nodes are close together near the fitted size, and reach a factor of e^4 to either side.
    width = groups**-0.5
    steps = np.linspace(-1, 1, _NODES) * np.arcsinh(4 / width)
    heights, means, each, whole = map(np.array, zip(*map(node, np.exp(width * np.sinh(steps)))))
    weights = softmax(heights + np.log(np.cosh(steps)))
    apart = means - weights @ means
    whole = weights @ (whole + np.array([shares.summed(a) for a in apart]) ** 2)
    independent = shares.summed(weights @ (each + apart**2))
    return np.divide(whole, independent, out=np.ones(len(whole)), where=independent > 0)
