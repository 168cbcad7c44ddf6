"""The posterior of the root and the noise, as weighted nodes.

Along the principal axes of the maximum, the root is a lower triangular L, held as in
`terms/quadrature.py`. Under its prior, each eigenvalue of L L' is flat in its logarithm once it is
above 1, where the levels show it. Such variances then give the classical t intervals. That prior is
improper, so the evidence takes the one of pooled groups instead.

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
from .blas import times
from .scores import Scores, folded, principal, summed
from .search import by_cell, level_root
from .system import Each, Reduced, Roots, System

_BLOCK = 2**17  # the numbers of the border's factors that exist at a time
_CLOSE = 0.01  # in the variance of any combination of effects
_MANY_DOF = 1000  # more hardly change an interval
_MAX_KEPT, _KEPT_ERROR = 60, 5e-3  # the moments that the kept nodes match, and what may be left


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
    # The search has factored them already, and that serves if it ended close enough.
    apart = (mean.root @ mean.root.T - last.axes.root @ last.axes.root.T) @ last.axes.directions
    apart = last.axes.directions.T @ apart / np.outer(last.axes.lengths, last.axes.lengths)
    mean = last.axes if abs(apart[held]).max(initial=0) < _CLOSE else mean
    kept = Nodes(np.where(held, mean.root, roots[chosen]), noises[chosen], shares)
    if system.closed:
        noises = noises * np.exp(-density.changes @ last.explained) * system.dof
        noises /= special.chdtri(system.dof, lattice.points(1)[:, 0])
    evidence = special.logsumexp(found.log_terms + density.to_proper)
    if system.closed:  # the heights are at the best noise, and this integrates over it
        half = system.dof / 2
        evidence += special.gammaln(half) + half - half * np.log(half)
    return Integral(Nodes(roots, noises, weights), kept, density.changes, float(evidence))


def doubts(last: Scores, found: Integral, X: Float[np.ndarray, "D E"]) -> Float[np.ndarray, " D"]:
    """How the eliminated terms spread the log variance of each X v, for the last weights v."""
    fitted, lengths = last.fitted, last.axes.lengths
    whitened = (X @ fitted.border_root[len(fitted.R) - X.shape[1] :]).T
    variances, spreads = (whitened**2).sum(0), np.zeros(len(X))
    for j in np.flatnonzero(variances):
        pull = summed(fitted, times(fitted.through, whitened[:, j, None])) / np.outer(
            lengths, lengths
        )
        slope = folded(fitted.system, pull) / variances[j] - last.explained * fitted.system.closed
        moves, weights = found.changes @ slope, found.nodes.weights
        spreads[j] = weights @ (moves - weights @ moves) ** 2
    return spreads


class _Density:
    """It remembers what it found at the last nodes that it was given."""

    def __init__(self, last: Scores, tick: Callable[[], object]) -> None:
        self.last, self.tick, self.system = last, tick, last.fitted.system
        # The noise is an entry of the nodes only if it has no closed form.
        self.free_noise = self.system.fixed.noise is None and not self.system.closed

    def start(self) -> tuple[np.ndarray, np.ndarray]:
        """The centre and the widths that a balanced design would have."""
        (j, i), counts = self.system.entries, self.system.counts
        variances = self.last.axes.lengths**2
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
        covs, self.roots = L @ L.mT, self.last.axes.directions @ L
        prior, proper = _priors(system, covs)
        self.to_proper = proper - prior

        noise = self.last.fitted.noise
        self.noises = np.exp(nodes[:, -1]) if self.free_noise else np.full(n, noise)
        evidence = self._of_border(self.last.fitted.reduced) + self._of_eliminated(covs)
        return evidence + jacobian + prior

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
        # Levels that the rows tell well count for more, and make the evidence more skewed.
        precision, variances = last.precision.diagonal(), last.axes.lengths**2
        uneven = 2 * last.information.diagonal()[i == j] / (system.counts * precision**2)
        uneven = np.maximum(np.minimum(uneven, 1 / (precision * variances)), 1)
        root = level_root(last) * np.sqrt(np.where(system.is_eliminated, uneven, 1))
        relative = root @ (covs - np.diag(variances)) @ root.T
        relative = by_cell(system, relative, lambda d: 3 - 3 / np.cbrt(np.maximum(1 + d, 1e-6)))
        changes = (np.linalg.inv(root) @ relative @ np.linalg.inv(root).T)[:, i, j]
        self.changes = changes * held
        # The border's own curvature is already in its evidence.
        pull = (2 * changes - self.changes) @ last.information
        return self.changes @ last.gradient - np.vecdot(self.changes, pull) / 2

    def moments(self, weights: Each) -> Float[np.ndarray, "N F"]:
        """What answers depend on: the means of the border's weights, and powers of variances."""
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
        centred, fourth = apart / np.sqrt(typical[: apart.shape[1]]), (squares / typical) ** 0.25
        # The variance of the fourth root is about 1 / 8 dof, so it decides the degrees of freedom.
        spread = (fourth - weights @ fourth) ** 2
        spread /= weights @ spread + 1 / (8 * min(system.dof, _MANY_DOF))
        return np.hstack([centred, squares / (weights @ squares) / 2, 2 * fourth, spread / 4])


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
    return flat, proper


def _recombined(moments: Float[np.ndarray, "N F"], weights: Each) -> tuple[np.ndarray, np.ndarray]:
    """A few of the nodes, and weights with which they have the same main moments as all.

    By Carathéodory's theorem, one more node than there are moments is enough.
    """
    root = np.sqrt(weights)
    left, matched = (moments - np.einsum("n,nf->f", weights, moments)).T * root, [root]
    # Each turn takes the moment that those before it explain least.
    while len(matched) <= _MAX_KEPT:
        sizes = np.sqrt(np.einsum("fn,fn->f", left, left))
        if sizes.max() < _KEPT_ERROR:
            break
        matched.append(left[sizes.argmax()] / sizes.max())
        left -= np.outer(np.einsum("fn,n->f", left, matched[-1]), matched[-1])
    shares = root * optimize.nnls(matched, np.eye(len(matched))[0])[0]
    chosen = np.flatnonzero(shares > 0)
    return chosen, shares[chosen] / shares.sum()
