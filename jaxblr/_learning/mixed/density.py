"""The posterior density of the root, and of the noise if that has no closed form.

Along the principal axes of the maximum, the root is a lower triangular L, held as in
`terms/quadrature.py`. Under its prior, each eigenvalue of L L' is flat in its logarithm once it is
above 1, where the levels show it. Such variances then give the classical t intervals. That prior is
improper, so the evidence takes the one of pooled groups instead.
"""

from collections.abc import Callable, Iterator

import numpy as np
from jaxtyping import Float, Int
from scipy import special

from . import sampler
from .scores import Scores
from .search import by_cell, level_root
from .system import Each, Reduced, Roots, System

_BLOCK = 2**17  # the numbers of the border's factors that exist at a time
_FEW_SPARE_ROWS = 10
_POOR_SHARE = 0.3  # an effective share of the nodes
_MANY_DOF = 1000  # more hardly change an interval
_VAGUE, _TAIL_LOGS = 2.0, (2, 4, 6, 8)  # the variance of a log variance, and steps above its mean


class Density:
    """The border's evidence is exact. Unless all is `exact`, the eliminated terms' is a quadratic.

    Its attributes are what it found at the last nodes that it was given.

    Attributes:
        roots: As `System` takes them.
        noises: The variance, or if that is integrated in closed form its squared scale.
        changes: The entries of the eliminated terms' covariance, in which the quadratic is.
        to_proper: What the proper prior would add to each height.
    """

    def __init__(self, last: Scores, exact: bool, tick: Callable[[], object]) -> None:
        self._last, self._exact, self._tick, self._system = last, exact, tick, last.fitted.system
        system, (i, j) = self._system, self._system.entries
        self._free_noise = system.fixed.noise is None and not system.closed
        # With few spare rows the noise is in doubt, and moves all the large roots together. The
        # nodes then hold those relative to the largest.
        large = (i == j) & (last.axes.lengths[i] > 1)
        spare = system.dof - sum(term.size for term in system.terms)
        self._pilot = int(np.append(np.where(i == j, last.axes.lengths[i], 0), 0).argmax())
        self._follows = large & (spare < _FEW_SPARE_ROWS) & (system.fixed.noise is None)
        self._follows &= np.arange(len(i)) != self._pilot

    def sample(self) -> sampler.Sample:
        """If one term can take another's place, their roots do not move together after all."""
        found = sampler.sample(self.height, *self.start())
        squares = found.weights @ found.weights
        if self._follows.any() and squares * len(found.weights) * _POOR_SHARE > 1:
            follows, self._follows = self._follows, np.zeros_like(self._follows)
            other = sampler.sample(self.height, *self.start())
            if other.weights @ other.weights < squares:
                return other
            self._follows = follows
            self.height(found.nodes)
        return found

    def start(self) -> tuple[np.ndarray, np.ndarray]:
        """The centre and the widths that a balanced design would have."""
        (j, i), counts = self._system.entries, self._system.counts
        variances = self._last.axes.lengths**2
        typical = variances + (1 + variances) * np.sqrt(2 / counts) / 2
        blur = (1 + 1 / typical)[j]
        centre = np.where(i == j, np.log(typical)[j] / 2, 0)
        width = np.minimum(np.sqrt(np.where(i == j, blur / 2, 1) * blur / counts[j]), 1)
        centre[self._follows] -= centre[self._pilot : self._pilot + 1]
        if self._follows.any() or self._system.saturating.any():
            width[self._pilot] = 1
        if self._free_noise:
            centre = np.append(centre, np.log(self._last.fitted.noise))
            width = np.append(width, np.sqrt(2 / self._system.dof))
        return centre, width

    def height(self, nodes: Float[np.ndarray, "N P"]) -> Each:
        system, (j, i), n = self._system, self._system.entries, len(nodes)
        entries = nodes[:, : len(i)] + np.outer(nodes[:, self._pilot], self._follows)
        entries = np.clip(entries, -40, np.where(i == j, 40, np.inf))
        logs = entries[:, i == j]
        stretch = np.sqrt(1 + np.exp(2 * logs))[:, i]
        L = np.zeros((n, *system.pattern.shape))
        L[:, i, j] = np.where(i == j, np.exp(logs)[:, i], entries * stretch)
        jacobian = logs @ np.bincount(j) + np.log(stretch[:, i != j]).sum(1)
        covs, self.roots = L @ L.mT, self._last.axes.directions @ L
        prior, proper = _priors(system, covs)
        self.to_proper = proper - prior

        noise, evidence = self._last.fitted.noise, np.full(n, -np.inf)
        self.noises = np.exp(nodes[:, -1]) if self._free_noise else np.full(n, noise)
        for reduced, part in self._parts(np.arange(n)):
            R = reduced.factors(self.roots[part], self.noises[part])
            given = None if system.closed else self.noises[part]
            evidence[part], self.noises[part] = reduced.log_evidence(R, given, True)
        return evidence + self._quadratic(covs) + jacobian + prior

    def _parts(self, nodes: Int[np.ndarray, " N"]) -> Iterator[tuple[Reduced, np.ndarray]]:
        """A few of these nodes at a time, with their border. Those that have none are left out."""
        length = 1 if self._exact else 1 + _BLOCK // len(self._system.gram) ** 2
        for start in range(0, len(nodes), length):
            self._tick()
            reduced = self._last.fitted.reduced
            try:
                if self._exact:
                    reduced = Reduced(self._system, self.roots[nodes[start]])
            except np.linalg.LinAlgError:
                continue
            yield reduced, nodes[start : start + length]

    def _quadratic(self, covs: Roots) -> Each:
        """What the eliminated terms' covariance adds to the evidence, by moving from the last."""
        last, system, (i, j) = self._last, self._system, self._system.entries
        self.changes = np.zeros((len(covs), len(i)))
        if self._exact or not system.plan.order:
            return np.zeros(len(covs))
        # Levels that the rows tell well count for more, and make the evidence more skewed.
        precision, variances = last.precision.diagonal(), last.axes.lengths**2
        uneven = 2 * last.information.diagonal()[i == j] / (system.counts * precision**2)
        uneven = np.maximum(np.minimum(uneven, 1 / (precision * variances)), 1)
        root = level_root(last) * np.sqrt(np.where(system.is_eliminated, uneven, 1))
        relative = by_cell(system, root @ (covs - np.diag(variances)) @ root.T, _straightened)
        changes = (np.linalg.inv(root) @ relative @ np.linalg.inv(root).T)[:, i, j]
        self.changes = changes * system.is_eliminated[i]
        # The border's own curvature is already in its evidence.
        pull = (2 * changes - self.changes) @ last.information
        return self.changes @ last.gradient - np.vecdot(self.changes, pull) / 2

    def moments(self, weights: Each) -> Float[np.ndarray, "N F"]:
        """What answers depend on: the means of the border's weights, and powers of variances."""
        system = self._system
        means, variances = np.zeros((2, len(weights), len(system.gram) - 1))
        for reduced, part in self._parts(np.flatnonzero(weights > 0)):
            means[part], roots = reduced.posteriors(self.roots[part], self.noises[part])
            variances[part] = np.einsum("nij,nij->ni", roots, roots)
        apart = means - weights @ means
        # The variances of a new level, and those of a typical one that is eliminated.
        new = np.einsum("nij,nij->ni", self.roots, self.roots)
        new, many = new[:, self._exact | ~system.is_eliminated], new[:, system.is_eliminated]
        shares = many / (1 + many) if self._exact else many[:, :0]
        noises = np.where(weights > 0, self.noises, 0)[:, None]
        squares = np.hstack([noises * variances + apart**2, noises * new, noises * shares, noises])
        typical = (weights @ np.sqrt(squares)) ** 2
        centred, fourth = apart / np.sqrt(typical[: apart.shape[1]]), (squares / typical) ** 0.25
        # The variance of the fourth root is about 1 / 8 dof, so it decides the degrees of freedom.
        spread = (fourth - weights @ fourth) ** 2
        spread /= weights @ spread + 1 / (8 * min(system.dof, _MANY_DOF))
        powers = squares / (weights @ squares) / 2, 2 * fourth, spread / 4
        # Where a variance is in doubt by orders of magnitude, intervals need its distribution too.
        logs = np.log(np.where(weights[:, None] > 0, squares / typical, 1) + 1e-300)
        logs -= weights @ logs
        vague = logs[:, weights @ logs**2 > _VAGUE]
        tails = [special.expit(vague - log) for log in _TAIL_LOGS]
        return np.hstack([centred, shares, *powers, *tails])


def _straightened(change: np.ndarray) -> np.ndarray:
    """From the share by which balanced levels vary more, to that in which evidence is a square."""
    x = np.log(np.maximum(1 + change, 1e-6))
    return np.sign(x) * np.sqrt(2 * np.maximum(x + np.expm1(-x), 0))


def _priors(system: System, covs: Roots) -> tuple[Each, Each]:
    """The log densities of L under the prior of the posterior, and under that of the evidence."""
    flat, proper = np.zeros((2, len(covs)))
    for cell in system.cells:
        sizes = np.maximum(np.linalg.eigvalsh(covs[:, cell, cell]), 0)
        q, ratio = sizes.shape[1], system.counts[cell.start] / system.fixed.rows
        i, j = np.triu_indices(q, 1)
        flat -= np.log1p(sizes).sum(1) / 2 + np.log1p(sizes[:, i] + sizes[:, j]).sum(1)
        beta = 2 * special.multigammaln(q / 2, q) - special.multigammaln(q, q)
        proper += q * np.log(2) + q * q / 2 * np.log(ratio) - beta
        proper -= q * np.log1p(ratio * sizes).sum(1)
    # If the weights can fit every row, the evidence stays level as the noise goes to 0.
    signal = np.linalg.diagonal(covs) @ (system.saturating * system.counts / system.fixed.rows)
    return flat - np.log1p(signal) / 2, proper
