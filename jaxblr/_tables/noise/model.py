"""From the rows to the posterior, as a mixture over a few values of the noise's parameters."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float
from tqdm.auto import tqdm

from ..._learning.mixed import limits
from ..._learning.mixed.mixture import Mixture
from ..._learning.noise import tails
from ..mixed.model import Learned, MixedModel
from ..table_solution import TableSolution
from . import integral, rounds, search
from .data import NoisyData
from .search import Found
from .whitening import Parameters, Reweighting, Table, Whitening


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


def _model_at(whitening: Whitening, parameters: Parameters, heavy: Heavy | None) -> MixedModel:
    change = Reweighting(heavy.precisions, heavy.shifts, heavy.variance) if heavy else Reweighting()
    return whitening.model(parameters, change, whitening.table.options)


class Made(NamedTuple):
    """What a fit has at hand, and its answers would otherwise make again."""

    whitening: Whitening
    models: Sequence[MixedModel]
    mixtures: Sequence[Mixture | None]

    @classmethod
    def again(cls, table: Table, noise: Noise) -> "Made":
        whitening = Whitening(table, noise.used)
        each = map(Parameters, noise.phis, noise.gammas)
        models = [_model_at(whitening, parameters, noise.heavy) for parameters in each]
        return cls(whitening, models, [None] * len(models))


def learn(table: Table) -> tuple[Noise, TableSolution, Made]:
    with tqdm(desc="Learning the noise", unit=" fits", disable=None, delay=3, leave=False) as bar:
        found = search.maximum(table, bar.update)
        top, used, whitening = found.top, found.start.used, found.top.likelihood.whitening
        if whitening.rounded:
            whitening = Whitening(table, used)
        heavy, gain = _working(found)
        nodes = (integral.integral if table.options.integrate else integral.at_maximum)(found)
        system = top.model.system
        numbers = system.cross.size + system.plan.core.shape[0] ** 2
        limits.require_room_for_factors(system.terms, len(nodes.points) * numbers)
        parameters, models, fits = list(map(top.likelihood.parameters, nodes.points)), [], []
        for each in parameters:
            bar.update()
            models.append(_model_at(whitening, each, heavy))
            fits.append(models[-1].learn(top.top.last.axes))
    learned, mixtures, (solution, *_) = zip(*fits)
    phis, gammas = map(np.array, zip(*parameters))
    gain += nodes.log_volume
    parts = solution.evidence and solution.evidence._replace(flat=solution.evidence.flat + gain)
    solution = solution._replace(
        rows=float(len(used)),
        sigma_y=np.asarray(solution.sigma_y / whitening.shock(phis[0])),
        log_evidence=solution.log_evidence + gain,
        converged=solution.converged and found.converged,
        evidence=parts,
    )
    noise = Noise(used, phis, gammas, nodes.shares, learned, heavy, nodes.quantiles)
    return noise, solution, Made(whitening, models, mixtures)


def _working(found: Found) -> tuple[Heavy | None, float]:
    """Also returns what turns the last fit's evidence into Laplace's for the Student-t."""
    if not found.heavy:
        return None, 0.0
    fit, (variance, dof, gross) = rounds.round_of(found.top), found.heavy
    working = tails.working(fit, found.heavy.noises.dof)
    precisions, residuals = np.where(gross, (fit.precisions, fit.residuals), working)
    gaussian = np.log(precisions / (2 * np.pi * variance)) - precisions * residuals**2 / variance
    student = found.heavy.noises.log_density(rounds.each_row(fit.residuals**2))
    gain = float(student + found.start.log_density - gaussian.sum() / 2)
    spare, errors = max(float(fit.free[~gross].sum()), 1), gross.sum() + (~found.start.used).sum()
    return Heavy(dof, variance, spare, int(errors), precisions, residuals - fit.residuals), gain
