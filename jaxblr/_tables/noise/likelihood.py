"""The evidence as a function of the noise's parameters, with the terms' variances at their best.

A point x has the z of φ, if there is an ar1, and then the g of `Whitening.prior_axes`.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from scipy import linalg

from ..._learning.mixed.integral import Nodes
from ..._learning.mixed.mixture import Mixture
from ..._learning.mixed.scores import Axes
from ..mixed import queries
from .whitening import Each, Parameters, Reweighting, Whitening

Point = Float[np.ndarray, " P"]

# Beyond these, z and a row's relative log SD meet a wall. A series without shocks, or a level whose
# rows tie, would otherwise have no maximum.
MOST_Z, MOST_LOG_SD = 9.0, 7.0
_DIFFERENCE = 1e-4  # in z
_ROUNDING = 1e-6  # if a step with a smaller gain fails, it is for the rounding of the evidence
_MAX_STEPS, _HALVINGS = 200, 8


class Likelihood:
    """Each search for the terms' variances starts from the one before."""

    def __init__(
        self, whitening: Whitening, tick: Callable[[], object], reml: bool = False
    ) -> None:
        """With `reml`, the fixed weights are integrated out whatever the table's options say."""
        given, self.whitening, self.tick = whitening.table.options, whitening, tick
        self.options = given._replace(integrate=False, reml=reml or given.reml)
        self.axes, self.serial = whitening.prior_axes(), int(whitening.spacing is not None)
        self.columns, self.size = whitening.S @ self.axes, self.serial + self.axes.shape[1]
        self.near: Axes | None = None

    def parameters(self, x: Point) -> Parameters:
        spacing = self.whitening.spacing
        phi = float(spacing.phi(np.clip(x[0], -MOST_Z - 3, MOST_Z + 3))) if spacing else 0.0
        return Parameters(phi, self.axes @ x[self.serial :])

    def at(self, x: Point, precisions: Each | float = 1.0) -> "Trial":
        self.tick()
        trial = Trial(self, x, precisions)
        self.near = trial.top.last.axes
        return trial

    def height(self, x: Point, precisions: Each | float) -> float:
        """It is -inf where rounding has left no fit."""
        with suppress(np.linalg.LinAlgError, ValueError):
            return self.at(x, precisions).value
        return -np.inf


class Information(NamedTuple):
    """Fisher's, about g, for Gaussian noise."""

    matrix: Float[np.ndarray, "R R"]
    columns: Float[np.ndarray, "N R"]  # less what the noise's own SD takes
    free: Each  # the share of each row that the weights leave


class Trial:
    """The model at one point. Its variances are in units of the whitened noise's."""

    def __init__(self, likelihood: Likelihood, x: Point, precisions: Each | float) -> None:
        self.likelihood, self.x, self.precisions = likelihood, x, precisions
        self.parameters, whitening = likelihood.parameters(x), likelihood.whitening
        self.model = whitening.model(self.parameters, Reweighting(precisions), likelihood.options)
        self.top = self.model.maximum(likelihood.near)
        self.noise = self.top.noise
        self._k, self._rho = whitening.coefficients(self.parameters.phi)
        logs, z = likelihood.columns @ x[likelihood.serial :], x[: likelihood.serial]
        self._beyond = z - z.clip(-MOST_Z, MOST_Z), logs - logs.clip(-MOST_LOG_SD, MOST_LOG_SD)
        wall = len(logs) * (self._beyond[0] ** 2).sum() + (self._beyond[1] ** 2).sum()
        self.value = self.top.value + self.model.log_jacobian - wall

    @cached_property
    def _mixture(self) -> Mixture:
        fit = self.top.last.fitted
        nodes = Nodes(fit.root[None], np.array([fit.noise]), np.ones(1))
        return Mixture(fit.system, nodes, False, fit.reduced)

    def _moments(self, now: Each, before: Each) -> tuple[Each, Each]:
        query = self.likelihood.whitening.mixed(self.parameters.gamma, now, before)
        rows, shift = queries.in_coordinates(self.model, query)
        means, variances = self._mixture.moments(rows)
        return -(means + shift), variances

    @cached_property
    def residuals(self) -> tuple[Each, Each]:
        """The means and the variances of the whitened ones, without their precisions."""
        return self._moments(self._k, -self._k * self._rho)

    def gradient(self) -> Point:
        """It is the posterior mean of that of the rows' log density."""
        likelihood, (k, rho), (w, variances) = self.likelihood, (self._k, self._rho), self.residuals
        whitening, noise = likelihood.whitening, self.top.last.fitted.noise
        excess = self.precisions * (w**2 / noise + variances) - whitening.counts
        pulls, along_z = excess - 2 * self._beyond[1][whitening.now], np.zeros(0)
        if spacing := whitening.spacing:
            # The mean of each whitened residual times the residual before it.
            earlier, own = self._moments(0 * k, np.ones(len(k)))
            covariances = (self._moments(k, 1 - k * rho)[1] - own - variances) / 2
            products = self.precisions * k * (w * earlier / noise + covariances)
            phis = spacing.phi(self.x[0] + _DIFFERENCE * np.array([-1, 1]))
            (k0, rho0), (k1, rho1) = map(whitening.coefficients, phis)
            change = ((rho1 - rho0) * products - np.log(k1 / k0) * excess).sum()
            along_z = change / (2 * _DIFFERENCE) - 2 * len(likelihood.columns) * self._beyond[0]
            pulls += rho * products - np.append((rho * products)[1:], 0)
        return np.append(along_z, pulls @ likelihood.columns[whitening.now])

    def information(self) -> Information:
        columns = self.likelihood.columns[self.likelihood.whitening.now]
        free = np.maximum(1 - self.precisions * self.residuals[1], 1e-12)
        if self.model.options.sigma_y is None:
            columns = columns - free @ columns / free.sum()
        steps, rho = np.diff(columns, axis=0), self._rho[1:]
        serial = steps.T * (free[1:] * rho**2 / (1 - rho**2)) @ steps
        return Information(2 * columns.T * free @ columns + serial, columns, free)

    def z_information(self) -> float:
        """About that of a long series, and no less than what a random walk's rows have."""
        return 1 + len(self.likelihood.whitening.rows.y) * (1 - self.parameters.phi**2) / 2


def climb(start: Trial, prior_sd: float, tol: float) -> tuple[Trial, bool]:
    """To the maximum, by BFGS from the Fisher information. Each g has a prior of this SD.

    Also returns whether it converged.
    """
    likelihood, here = start.likelihood, start
    shrinkage = (np.arange(len(start.x)) >= likelihood.serial) / prior_sd**2
    height = lambda trial: trial.value - shrinkage @ trial.x**2 / 2
    along_z = start.z_information() * np.eye(likelihood.serial)
    curvature = linalg.block_diag(along_z, start.information().matrix) + np.diag(shrinkage)
    gradient, gain = here.gradient() - shrinkage * here.x, 0.0
    for _ in range(_MAX_STEPS):
        step = np.linalg.solve(curvature, gradient)
        if (gain := step @ gradient / 2) < tol + 1e-14 * abs(here.value):
            return here, True
        moves = [
            *step[: likelihood.serial],
            abs(likelihood.columns @ step[likelihood.serial :]).max() / 2,
        ]
        step /= max(1, *np.abs(moves))
        for halving in range(_HALVINGS if gain > _ROUNDING else 1):
            with suppress(np.linalg.LinAlgError):
                there = likelihood.at(here.x + step / 3**halving, here.precisions)
                if height(there) > height(here):
                    break
        else:
            break
        before, gradient = gradient, there.gradient() - shrinkage * there.x
        move, fall = there.x - here.x, before - gradient
        # Powell's damping keeps the curvature positive.
        pushed = curvature @ move
        if move @ fall < 0.2 * move @ pushed:
            fall += (pushed - fall) * (0.2 * move @ pushed - move @ fall) / (move @ (pushed - fall))
        curvature += np.outer(fall, fall) / (move @ fall) - np.outer(pushed, pushed) / (
            move @ pushed
        )
        here = there
    return here, gain < 1e-3
