"""The posterior of the root and the noise, as weighted nodes.

Along the principal axes of the maximum, the root is a lower triangular L, held as in
`terms/quadrature.py`. A cell of q effects has the prior density det(I + L'L levels / rows)^(1/2 - q).
So variances that stand well above the noise give the classical t intervals.

The border's evidence is exact at every node. That of the eliminated terms, which have many levels,
is a quadratic in the inverse cube root of their levels' covariance, where it has no skew.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from scipy import optimize, special

from ..terms import lattice
from . import sampler
from .scores import Scores, folded, principal, summed
from .search import by_cell, level_root
from .system import Each, Reduced, Roots

_BLOCK = 2**17  # the numbers of the border's factors that exist at a time
_MAX_KEPT, _KEPT_ERROR = 60, 1e-3  # the moments that the kept nodes match, and what may be left


class Nodes(NamedTuple):
    roots: Roots
    noises: Each  # the variance, or if that is integrated in closed form its squared scale
    weights: Each


class Integral(NamedTuple):
    nodes: Nodes  # here each noise is a draw
    kept: Nodes  # a few of them, under which the weights have about the same mixture
    changes: Float[np.ndarray, "N P"]  # of the eliminated terms' covariance, as `Scores` has it
    log_evidence: float


def integral(last: Scores, tick: Callable[[], object]) -> Integral:
    system, density = last.fitted.system, _Density(last, tick)
    found = sampler.sample(density.height, *density.start())
    roots, weights = density.roots, found.weights
    noises = np.where(weights > 0, density.noises, last.fitted.noise)
    chosen, shares = _recombined(density.moments(weights), weights)

    # Predictions take the eliminated terms at their mean covariance, so they are factored once.
    held = system.is_eliminated
    mean = principal(
        system, np.tensordot(weights * noises, roots @ roots.mT, 1) / (weights @ noises)
    )
    kept = Nodes(np.where(held, mean.root, roots[chosen]), noises[chosen], shares)
    if system.closed:
        noises = noises * np.exp(-density.changes @ last.explained) * system.dof
        noises /= special.chdtri(system.dof, lattice.points(1)[:, 0])
    # An evidence needs a proper prior, which has the power -q.
    evidence = special.logsumexp(found.log_terms - density.log_signal / 2) + density.constant()
    return Integral(Nodes(roots, noises, weights), kept, density.changes, float(evidence))


def doubts(last: Scores, found: Integral, X: Float[np.ndarray, "D E"]) -> Float[np.ndarray, " D"]:
    """How the eliminated terms spread the log variance of each X v, for the last weights v."""
    fitted, lengths = last.fitted, last.axes.lengths
    whitened = (X @ fitted.border_root[len(fitted.R) - X.shape[1] :]).T
    variances, spreads = (whitened**2).sum(0), np.zeros(len(X))
    for j in np.flatnonzero(variances):
        pull = summed(fitted, fitted.through @ whitened[:, j, None]) / np.outer(lengths, lengths)
        slope = folded(fitted.system, pull) / variances[j] - last.explained * fitted.system.closed
        moves, weights = found.changes @ slope, found.nodes.weights
        spreads[j] = weights @ (moves - weights @ moves) ** 2
    return spreads


class _Density:
    """It remembers what it found at the last nodes that it was given."""

    def __init__(self, last: Scores, tick: Callable[[], object]) -> None:
        self.last, self.tick, self.system = last, tick, last.fitted.system
        self.widths = self.system.pattern.sum(1)
        # The noise is an entry of the nodes only if it has no closed form.
        self.free_noise = self.system.fixed.noise is None and not self.system.closed

    def start(self) -> tuple[np.ndarray, np.ndarray]:
        """The centre and the widths that a balanced design would have."""
        (j, i), counts, variances = (
            self.system.entries,
            self.system.counts,
            self.last.axes.lengths**2,
        )
        typical = variances + (1 + variances) * np.sqrt(2 / counts) / 2
        blur = (1 + 1 / typical)[j]
        centre = np.where(i == j, np.log(typical)[j] / 2, 0)
        width = np.minimum(np.sqrt(np.where(i == j, blur / 2, 1) * blur / counts[j]), 1)
        if self.free_noise:
            centre = np.append(centre, np.log(self.last.fitted.noise))
            width = np.append(width, np.sqrt(2 / self.system.dof))
        return centre, width

    def height(self, nodes: sampler.Nodes) -> Each:
        system, (j, i), n = self.system, self.system.entries, len(nodes)
        entries = np.clip(nodes[:, : len(i)], -40, np.where(i == j, 40, np.inf))
        logs = entries[:, i == j]
        stretch = np.sqrt(1 + np.exp(2 * logs))[:, i]
        L = np.zeros((n, *system.pattern.shape))
        L[:, i, j] = np.where(i == j, np.exp(logs)[:, i], entries * stretch)
        jacobian = logs @ np.bincount(j) + np.log(stretch[:, i != j]).sum(1)
        signal = np.linalg.diagonal(
            by_cell(system, L @ L.mT * system.counts / system.fixed.rows, _log1p)
        )
        self.log_signal, self.roots = signal.sum(1), self.last.axes.directions @ L

        self.noises = (
            np.exp(nodes[:, -1]) if self.free_noise else np.full(n, self.last.fitted.noise)
        )
        evidence = self._of_border(self.last.fitted.reduced) + self._of_eliminated(L @ L.mT)
        return evidence + jacobian - signal @ (self.widths - 0.5)

    def _of_border(self, reduced: Reduced) -> Each:
        n, m = len(self.roots), len(reduced.gram)
        values, length = np.zeros(n), 1 + _BLOCK // m**2
        for start in range(0, n, length):
            self.tick()
            part = slice(start, start + length)
            R = reduced.factors(self.roots[part], self.noises[part])
            given = None if self.system.closed else self.noises[part]
            values[part], self.noises[part] = reduced.log_evidence(R, given, True)
        return values

    def _of_eliminated(self, covs: Roots) -> Each:
        last, system, (i, j) = self.last, self.system, self.system.entries
        held = system.is_eliminated[i]
        self.changes = np.zeros((len(covs), len(i)))
        if not held.any():
            return np.zeros(len(covs))
        root = level_root(last)
        relative = root @ (covs - np.diag(last.axes.lengths**2)) @ root
        relative = by_cell(system, relative, lambda d: 3 - 3 / np.cbrt(np.maximum(1 + d, 1e-6)))
        changes = (np.linalg.inv(root) @ relative @ np.linalg.inv(root))[:, i, j]
        self.changes = changes * held
        # The border's own curvature is already in its evidence.
        pull = (2 * changes - self.changes) @ last.information
        return self.changes @ last.gradient - np.vecdot(self.changes, pull) / 2

    def constant(self) -> float:
        """What the heights leave out of the evidence."""
        system, total = self.system, 0.0
        for cell in system.cells:
            q, ratio = cell.stop - cell.start, system.counts[cell.start] / system.fixed.rows
            beta = 2 * special.multigammaln(q / 2, q) - special.multigammaln(q, q)
            total += q * np.log(2) + q * q / 2 * np.log(ratio) - beta
        half = system.dof / 2
        return total + (special.gammaln(half) + half - half * np.log(half) if system.closed else 0)

    def moments(self, weights: Each) -> Float[np.ndarray, "N F"]:
        """What the answers depend on: the means of the border's weights, and powers of variances."""
        system, used = self.system, np.flatnonzero(weights > 0)
        means, variances = np.zeros((2, len(weights), len(system.gram) - 1))
        length = 1 + _BLOCK // len(system.gram) ** 2
        for start in range(0, len(used), length):
            part = used[start : start + length]
            means[part], roots = self.last.fitted.reduced.posteriors(
                self.roots[part], self.noises[part]
            )
            variances[part] = np.einsum("nij,nij->ni", roots, roots)
        apart = means - weights @ means
        new = np.einsum("nij,nij->ni", self.roots, self.roots)[:, ~system.is_eliminated]
        noises = np.where(weights > 0, self.noises, 0)[:, None]
        squares = np.hstack([noises * variances + apart**2, noises * new, noises])
        typical = (weights @ np.sqrt(squares)) ** 2
        ratios = squares / typical
        centred = apart / np.sqrt(typical[: apart.shape[1]])
        return np.hstack([centred, ratios / (weights @ ratios) / 2, ratios**0.5, 2 * ratios**0.25])


def _log1p(a: np.ndarray) -> np.ndarray:
    return np.log1p(np.maximum(a, 0))


def _recombined(moments: Float[np.ndarray, "N F"], weights: Each) -> tuple[np.ndarray, np.ndarray]:
    """A few of the nodes, and weights with which they have the same main moments as all.

    By Carathéodory's theorem, one more node than there are moments is enough.
    """
    root = np.sqrt(weights)
    directions, sizes, _ = np.linalg.svd(root[:, None] * (moments - weights @ moments), False)
    left = np.sqrt(np.cumsum(sizes[::-1] ** 2)[::-1] / moments.shape[1])
    matched = np.column_stack([root, directions[:, : min((left > _KEPT_ERROR).sum(), _MAX_KEPT)]])
    shares = root * optimize.nnls(matched.T, np.eye(matched.shape[1])[0])[0]
    chosen = np.flatnonzero(shares > 0)
    return chosen, shares[chosen] / shares.sum()
