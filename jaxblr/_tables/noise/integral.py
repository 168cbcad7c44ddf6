"""The posterior of the noise's parameters, as a few weighted points.

z has its own density, along which g is held. g is Gaussian. The tails keep their best values.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from scipy import special

from ..._learning.mixed import sampler
from ..._learning.mixed.integral import noise_volume
from ..._learning.mixed.sampler import NORMALS
from ..._learning.noise import serial, tails
from . import rounds, search
from .likelihood import MOST_Z, Likelihood
from .search import Found

Quantiles = Float[np.ndarray, " Z"]  # at `NORMALS`

# With less doubt than this about z, and about each row's log SD, the maximum serves alone.
_CERTAIN = 0.02
_HERMITE_NODES, _LEAST_NODES = 7, 32  # for one parameter, and for more
# So far beyond its median, z gives a random walk, whose intercept has no finite variance.
_WALK = 2.0


class Integral(NamedTuple):
    points: Float[np.ndarray, "M P"]  # the first is the maximum
    shares: Float[np.ndarray, " M"]
    quantiles: Float[np.ndarray, "L Z"] | None  # as in `Noise`
    log_volume: float  # of the evidence's integral, over the evidence at the maximum


def at_maximum(found: Found) -> Integral:
    return Integral(found.top.x[None], np.ones(1), None, 0.0)


def integral(found: Found) -> Integral:
    top, likelihood, volume = found.top, found.top.likelihood, found.pooling.log_volume
    normals, shares = _rule(len(top.x))
    centre, root = _of_g(found)
    points = centre + normals[:, likelihood.serial :] @ root.T
    sds = np.linalg.norm(likelihood.axes @ root, axis=1)
    quantiles = (likelihood.axes @ centre)[:, None] + np.outer(sds, NORMALS)
    doubt = np.linalg.norm(likelihood.columns @ root, axis=1).max()
    if spacing := likelihood.whitening.spacing:
        zs, more = _of_z(found)
        median, one_sd = np.interp([0, 1], NORMALS, zs)
        z = np.interp(normals[:, 0], NORMALS, zs).clip(-MOST_Z, min(median + _WALK, MOST_Z))
        points, quantiles = np.column_stack([z, points]), np.vstack([spacing.phi(zs), quantiles])
        doubt, volume = max(doubt, one_sd - median), volume + more
    if found.heavy:
        dofs, more = _of_tails(found)
        quantiles, volume = np.vstack([quantiles, *dofs]), volume + more
    if doubt < _CERTAIN:
        return at_maximum(found)._replace(quantiles=quantiles, log_volume=volume)
    return Integral(np.vstack([top.x, points]), np.append(0, shares), quantiles, volume)


def _rule(size: int) -> tuple[Float[np.ndarray, "M P"], Float[np.ndarray, " M"]]:
    """For a standard normal. It has the exact mean and covariance."""
    if size <= 1:
        nodes, weights = special.roots_hermitenorm(_HERMITE_NODES)
        return nodes[:, None][:, :size], weights / weights.sum()
    half = max(_LEAST_NODES // 2, size + 8)
    rng, strata = np.random.default_rng(0), special.ndtri((1 + (np.arange(half) + 0.5) / half) / 2)
    nodes = np.transpose([rng.permutation(strata) * rng.choice([-1, 1], half) for _ in range(size)])
    nodes = np.linalg.qr(nodes)[0] * np.sqrt(half)
    return np.vstack([nodes, -nodes]), np.full(2 * half, 0.5 / half)


def _of_g(found: Found) -> tuple[Float[np.ndarray, " R"], Float[np.ndarray, "R R"]]:
    """The mean and the root of the covariance."""
    top, efficiency = found.top, search.efficiency(found.heavy)
    g, (matrix, columns, free) = top.x[top.likelihood.serial :], top.information()
    precision = efficiency * matrix + np.eye(len(g)) / found.pooling.sd**2
    root = np.linalg.inv(np.linalg.cholesky(precision)).T
    # An SD that few rows tell is skewed upward. To first order that moves its mean by this much.
    variances = ((columns @ root) ** 2).sum(1)
    return g + root @ (2 * efficiency**2 * (free * variances) @ columns @ root), root


def _of_z(found: Found) -> tuple[Quantiles, float]:
    top, likelihood = found.top, found.top.likelihood
    if not likelihood.options.reml:
        likelihood = Likelihood(likelihood.whitening, likelihood.tick, reml=True)
    # Under heavy tails the rows keep their precisions, which overstates what they tell.
    power = 1 - 2 / (found.heavy.dof + 3) if found.heavy else 1

    def value(z: float) -> float:
        return power * likelihood.height(np.append(min(z, MOST_Z), top.x[1:]), top.precisions)

    def height(zs: sampler.Nodes) -> sampler.Each:
        return np.array([*map(value, zs[:, 0])]) - peak + serial.log_prior(zs[:, 0])

    peak, width = value(top.x[0]), top.z_information() ** -0.5
    if width < _CERTAIN:
        # Many rows make the density Gaussian, unless they leave φ open, as short series may.
        curvature = 2 * (peak - value(top.x[0] + width)) / width**2
        if (width := max(curvature, 1) ** -0.5) < 2 * _CERTAIN:
            volume = serial.log_prior(top.x[0]) + np.log(width * np.sqrt(2 * np.pi))
            return top.x[0] + width * NORMALS, float(volume)
    walk = np.log(len(likelihood.whitening.rows.y)) / 2 + 1  # beyond it the evidence is level
    return sampler.along(height, np.clip(top.x[0], -walk, walk), width)


def _of_tails(found: Found) -> tuple[list[Quantiles], float]:
    """Those of the dof if that is learned, and the volume of the dof and the scale."""
    heavy, fit = found.heavy, rounds.round_of(found.top)
    assert heavy
    table, least, rate = found.top.likelihood.whitening.table, tails.PRIOR.least, tails.PRIOR.rate
    seen = rounds.each_row((fit.residuals**2 + heavy.variance * fit.variances)[~heavy.gross])
    learn_scale, rows = table.options.sigma_y is None, len(seen.squares)
    volume = noise_volume(rows * search.efficiency(heavy)) if learn_scale else 0.0
    if table.data.tails != "student":
        return [], volume

    def height(excess: float) -> float:
        """In the log of the dof's excess over its least, with the scale at its best."""
        other = heavy._replace(dof=least + np.exp(np.clip(excess, -30, 30))).noises
        for _ in range(4 * learn_scale):
            other = other.with_better_variance(seen)
        prior = np.log(other.dof * rate**2) - rate * other.dof + excess
        return float(other.log_density(seen) - peak + prior)

    peak = heavy.noises.log_density(seen)
    centre, width = np.log(heavy.dof - least + 0.01), min(1, (2 + heavy.dof) / np.sqrt(rows))
    logs, more = sampler.along(lambda x: np.array([*map(height, x[:, 0])]), centre, width)
    return [least + np.exp(logs.clip(-30, 30))], volume + more
