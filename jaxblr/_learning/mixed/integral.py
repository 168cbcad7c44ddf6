"""The posterior of the root and the noise, as weighted nodes."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from scipy import optimize, special

from ..terms import lattice
from . import limits
from .blas import times
from .density import Density
from .scores import Scores, folded, principal, summed
from .system import Each, Roots

# The eliminated terms are factored at each node if they leave the log of a variance in doubt. With
# a small factor the bar is the doubt of 50 degrees of freedom, and with any other that of 12.
_DOUBTFUL, _VERY_DOUBTFUL, _SMALL_FACTOR = 0.2, 0.4, 2_000_000
_CLOSE = 0.01  # in the variance of any combination of effects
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
    system, density = last.fitted.system, Density(last, False, tick)
    if not len(density.start()[0]):  # at most the noise is unknown, and it has a closed form
        only = Nodes(last.axes.root[None], np.array([last.fitted.noise]), np.ones(1))
        each = Nodes._make(a.repeat(lattice.MAX_NODES, 0) for a in only)
        each = each._replace(weights=each.weights / lattice.MAX_NODES)
        changes = np.zeros((lattice.MAX_NODES, 0))
        return _with_noise(last, Integral(each, only, changes, last.fitted.value))
    found = density.sample()
    spread = _spread(last, density.changes, found.weights)
    numbers = system.cross.size + system.plan.core.shape[0] ** 2
    if exact := spread > (_DOUBTFUL if numbers <= _SMALL_FACTOR else _VERY_DOUBTFUL):
        limits.require_room_for_factors(system.plan.terms, (_MAX_KEPT + 1) * numbers)
        density = Density(last, True, tick)
        found = density.sample()
    weights = found.weights
    nodes = Nodes(density.roots, np.where(weights > 0, density.noises, last.fitted.noise), weights)
    chosen, shares = recombined(density.moments(weights), weights)
    kept = Nodes(nodes.roots[chosen], nodes.noises[chosen], shares)
    if not exact:
        kept = kept._replace(roots=np.where(system.is_eliminated, _held(last, nodes), kept.roots))

    evidence = special.logsumexp(found.log_terms + density.to_proper)
    return _with_noise(last, Integral(nodes, kept, density.changes, float(evidence)))


def _with_noise(last: Scores, found: Integral) -> Integral:
    """If the heights were at the best noise, this integrates over it."""
    system, nodes = last.fitted.system, found.nodes
    if not system.closed:
        return found
    rss = nodes.noises * np.exp(-found.changes @ last.explained) * system.dof
    nodes = nodes._replace(noises=drawn_noises(rss, system.dof))
    return found._replace(nodes=nodes, log_evidence=found.log_evidence + noise_volume(system.dof))


def drawn_noises(rss: Each, dof: float) -> Each:
    """One for each node of the lattice."""
    return rss / special.chdtri(dof, lattice.points(1)[:, 0])


def noise_volume(dof: float) -> float:
    """The log of the evidence's integral over the log of the noise's variance, less its peak."""
    return float(special.gammaln(dof / 2) + dof / 2 - dof / 2 * np.log(dof / 2))


def _spread(last: Scores, changes: Float[np.ndarray, "N P"], weights: Each) -> float:
    """The largest SD that these changes give the log variance of the noise, or of any levels."""
    system, (i, j) = last.fitted.system, last.fitted.system.entries
    levels = changes[:, i == j] * last.precision.diagonal()
    logs = np.column_stack([levels, changes @ last.explained * (system.fixed.noise is None)])
    # A few large levels among many small ones make an evidence that is no quadratic.
    each = zip(system.one_ways, (last.axes.root**2).sum(1), system.is_eliminated)
    few = [2 / effect.effective_levels(variance) for effect, variance, held in each if held]
    return float(np.sqrt(max([*few, *(weights @ (logs - weights @ logs) ** 2)])))


def _held(last: Scores, nodes: Nodes) -> Float[np.ndarray, "K K"]:
    """The root of the mean covariance, or that of the search's factor if that is close enough."""
    system, (directions, lengths) = last.fitted.system, last.axes
    weights = nodes.weights * nodes.noises / (nodes.weights @ nodes.noises)
    mean = np.tensordot(weights, nodes.roots @ nodes.roots.mT, 1)
    apart = directions.T @ mean @ directions / np.outer(lengths, lengths) - np.eye(len(lengths))
    close = abs(apart[system.is_eliminated]).max(initial=0) < _CLOSE
    return last.axes.root if close else principal(system, mean).root


def doubts(last: Scores, found: Integral, X: Float[np.ndarray, "D E"]) -> Float[np.ndarray, " D"]:
    """How the eliminated terms spread the log variance of each X v, for the last weights v."""
    fitted, units = last.fitted, np.outer(last.axes.lengths, last.axes.lengths)
    whitened = (X @ fitted.border_root[len(fitted.R) - X.shape[1] :]).T
    variances, spreads = (whitened**2).sum(0), np.zeros(len(X))
    for j in np.flatnonzero(variances):
        pull = summed(fitted, times(fitted.through, whitened[:, j, None])) / units
        slope = folded(fitted.system, pull) / variances[j] - last.explained * fitted.system.closed
        moves, weights = found.changes @ slope, found.nodes.weights
        spreads[j] = weights @ (moves - weights @ moves) ** 2
    return spreads


def recombined(moments: Float[np.ndarray, "N F"], weights: Each) -> tuple[np.ndarray, np.ndarray]:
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
