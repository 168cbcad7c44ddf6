"""From the rows to the posterior, as a mixture over a few values of the noise's parameters."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float
from scipy import special
from tqdm.auto import tqdm

from ..._learning.mixed import integral, limits, sampler
from ..._learning.mixed.mixture import Mixture
from ..._learning.noise import serial, tails
from ..._learning.noise.mixing import Residuals
from ..mixed.model import Learned, MixedModel
from ..table_solution import TableSolution
from . import rounds, search
from .data import NoisyData
from .likelihood import MOST_Z, Likelihood
from .search import Found
from .whitening import Parameters, Reweighting, Table, Whitening

Quantiles = Float[np.ndarray, " Z"]  # at `sampler.NORMALS`

# With less doubt than this about z, and about each row's log SD, the maximum serves alone.
_CERTAIN = 0.02
_HERMITE_NODES, _LEAST_NODES = 7, 32  # for one parameter, and for more
# So far beyond its median, z gives a random walk, whose intercept has no finite variance.
_WALK = 2.0


class Heavy(NamedTuple):
    """The Student-t of the whitened noise, and the rows of its last fit: see `tails.working`."""

    dof: float
    variance: float  # its squared scale
    spare: float  # the rows less the effective weights
    gross: int  # how many rows are gross errors
    precisions: Float[np.ndarray, " N"]
    shifts: Float[np.ndarray, " N"]


class Noise(NamedTuple):
    """What was learned. The first node is the maximum, and its share may be 0."""

    used: Bool[np.ndarray, " N"]
    phis: Float[np.ndarray, " M"]
    gammas: Float[np.ndarray, "M P"]
    shares: Float[np.ndarray, " M"]
    learned: Sequence[Learned]
    heavy: Heavy | None
    # Of φ, each gamma and the dof, as far as they are learned. None without an integral.
    quantiles: Float[np.ndarray, "L Z"] | None


class Noisy(NamedTuple):
    """What a model with ar1, sigma_formula or tails holds, beside what any other does."""

    data: NoisyData
    noise: Noise


def model_at(whitening: Whitening, parameters: Parameters, heavy: Heavy | None) -> MixedModel:
    change = Reweighting(heavy.precisions, heavy.shifts, heavy.variance) if heavy else Reweighting()
    return whitening.model(parameters, change, whitening.table.options)


def learn(table: Table) -> tuple[Noise, TableSolution, Whitening, list[tuple[MixedModel, Mixture]]]:
    """Also returns what the answers would otherwise make again."""
    options = table.options
    with tqdm(desc="Learning the noise", unit=" fits", disable=None, delay=3, leave=False) as bar:
        found = search.maximum(table, bar.update)
        top, likelihood = found.top, found.top.likelihood
        near, whitening = top.top.last.axes, likelihood.whitening
        if whitening.rounded:
            whitening = Whitening(table, found.start.used)
        heavy, gain = _working(found)
        points, weights, quantiles = top.x[None], np.ones(1), None
        if options.integrate:
            points, weights, quantiles, volume = _integral(found)
            gain += volume
        system = top.model.system
        numbers = system.cross.size + system.plan.core.shape[0] ** 2
        limits.require_room_for_factors(system.terms, len(points) * numbers)
        parameters = list(map(likelihood.parameters, points))
        models, fits = [], []
        for each in parameters:
            bar.update()
            models.append(model_at(whitening, each, heavy))
            fits.append(models[-1].learn(near))
    learned, mixtures, (solution, *_) = zip(*fits)
    phis, gammas = map(np.array, zip(*parameters))
    noise = Noise(found.start.used, phis, gammas, weights, learned, heavy, quantiles)
    parts = solution.evidence and solution.evidence._replace(flat=solution.evidence.flat + gain)
    solution = solution._replace(
        rows=float(len(found.start.used)),
        sigma_y=np.asarray(solution.sigma_y / whitening.shock(phis[0])),
        log_evidence=solution.log_evidence + gain,
        converged=solution.converged and found.converged,
        evidence=parts,
    )
    return noise, solution, whitening, list(zip(models, mixtures))


def _working(found: Found) -> tuple[Heavy | None, float]:
    """Also returns what turns the last fit's evidence into Laplace's for the Student-t."""
    if not found.heavy:
        return None, 0.0
    fit, (variance, dof, gross) = rounds.round_of(found.top), found.heavy
    noises = found.heavy.noises
    precisions, residuals = np.where(
        gross, (fit.precisions, fit.residuals), tails.working(fit, noises.dof)
    )
    gaussian = (
        np.log(precisions / (2 * np.pi * variance)) - precisions * residuals**2 / variance
    ) / 2
    gain = noises.log_density(_seen(fit.residuals**2)) - gaussian.sum() + found.start.log_density
    spare, errors = max(float(fit.free[~gross].sum()), 1), gross.sum() + (~found.start.used).sum()
    return Heavy(dof, variance, spare, int(errors), precisions, residuals - fit.residuals), float(
        gain
    )


def _seen(squares: Any) -> Residuals:
    return Residuals._make([squares, 1.0])


def _integral(found: Found) -> tuple[np.ndarray, np.ndarray, Float[np.ndarray, "L Z"], float]:
    """The points, their weights, the quantiles, and the log of the integral over the maximum.

    z has its own density, along which g is held. g is Gaussian.
    """
    top, likelihood = found.top, found.top.likelihood
    centre, root = _of_g(found)
    sds = np.linalg.norm(likelihood.axes @ root, axis=1)
    quantiles = [*((likelihood.axes @ centre)[:, None] + np.outer(sds, sampler.NORMALS))]
    doubt, volume = (
        np.linalg.norm(likelihood.columns @ root, axis=1).max(),
        found.pooling.log_volume,
    )
    normals, weights = _rule(len(top.x))
    points = centre + normals[:, likelihood.serial :] @ root.T
    if spacing := likelihood.whitening.spacing:
        zs, more = _of_z(found)
        median, one_sd = np.interp([0, 1], sampler.NORMALS, zs)
        z = np.interp(normals[:, 0], sampler.NORMALS, zs).clip(-MOST_Z, min(median + _WALK, MOST_Z))
        points, doubt, volume = (
            np.column_stack([z, points]),
            max(doubt, one_sd - median),
            volume + more,
        )
        quantiles.insert(0, spacing.phi(zs))
    if found.heavy:
        dofs, more = _of_tails(found)
        quantiles, volume = quantiles + dofs, volume + more
    table = np.reshape(quantiles, (-1, len(sampler.NORMALS)))
    if doubt < _CERTAIN:
        return top.x[None], np.ones(1), table, volume
    return np.vstack([top.x, points]), np.append(0, weights), table, volume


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
    top, dof = found.top, found.heavy.dof if found.heavy else np.inf
    # Under heavy tails the rows keep their precisions, which overstates what they tell.
    likelihood, power = top.likelihood, 1 - 2 / (dof + 3)
    if not likelihood.options.reml:
        likelihood = Likelihood(likelihood.whitening, likelihood.tick, reml=True)
    value = lambda z: likelihood.height(np.append(min(z, MOST_Z), top.x[1:]), top.precisions)
    peak, rows = value(top.x[0]), len(likelihood.whitening.rows.y)
    height = lambda z: (
        power * (np.array([value(a) for a in z[:, 0]]) - peak) + serial.log_prior(z[:, 0])
    )
    width = top.z_information() ** -0.5
    if width < _CERTAIN:  # then the density is Gaussian, and one more point gives its width
        width /= np.sqrt(2 * power * (peak - value(top.x[0] + width)))
        volume = serial.log_prior(top.x[0]) + np.log(width * np.sqrt(2 * np.pi))
        return top.x[0] + width * sampler.NORMALS, float(volume)
    return sampler.along(height, min(top.x[0], np.log(rows) / 2 + 1), width)


def _of_tails(found: Found) -> tuple[list[Quantiles], float]:
    """Those of the dof if that is learned, and the volume of the dof and the scale."""
    assert found.heavy
    noises, gross, fit = found.heavy.noises, found.heavy.gross, rounds.round_of(found.top)
    table = found.top.likelihood.whitening.table
    seen = _seen((fit.residuals**2 + noises.variance * fit.variances)[~gross])
    learn_scale, dof = (
        table.options.sigma_y is None,
        len(seen.squares) * search.efficiency(found.heavy),
    )
    volume = integral.noise_volume(dof) if learn_scale else 0.0
    if table.data.tails != "student":
        return [], volume

    def height(excess: float) -> float:
        """In the log of the dof's excess over its least, with the scale at its best."""
        other = noises._replace(dof=tails.PRIOR.least + np.exp(np.clip(excess, -30, 30)))
        for _ in range(4 * learn_scale):
            other = other.with_better_variance(seen)
        prior = np.log(other.dof * tails.PRIOR.rate**2) - tails.PRIOR.rate * other.dof + excess
        return float(other.log_density(seen) - peak + prior)

    peak, centre = noises.log_density(seen), np.log(found.heavy.dof - tails.PRIOR.least + 0.01)
    width = min(1, (2 + found.heavy.dof) / np.sqrt(len(seen.squares)))
    logs, more = sampler.along(lambda x: np.array([height(a) for a in x[:, 0]]), centre, width)
    return [tails.PRIOR.least + np.exp(logs.clip(-30, 30))], volume + more
