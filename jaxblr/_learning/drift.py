"""Learn from the evidence of a series how fast each weight drifts, and how large the noise is.

The noise SD and each step's effect on a typical time are the *sizes*. Their direction is uniform on
the sphere, so the prior has no units and any of them may be 0. Their length is integrated in closed
form, unless the noise is given. The evidence is the filter's.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float
from scipy import optimize, special

from .._backend import host, padding
from .._base.rows import Rows
from .._model import filtering
from .._model.conditioning import Settings
from .._model.posterior import Posterior
from .._model.prior import Prior
from .mixed import sampler
from .mixed.integral import recombined
from .mixed.sampler import Each
from .terms import lattice

Sizes = Float[np.ndarray, "*N 1+P"]  # the noise's, and those of the weights that move
SDs = Float[np.ndarray, "*N 1+D"]  # of the noise, and of each weight's step

_AT_ONCE = 64  # nodes
_LEAST_NOISE = 1e-6  # of the largest size. The filter cannot take a noise of 0
_SAFE_NOISE = 1e-4  # with less, it may doubt its digits
_DIFFERENCE = 1e-4  # for the gradient, in the logarithm of a variance
_NEGLIGIBLE = 1e-2  # in the log evidence


class Walk(NamedTuple):
    """One series, in float64. Its prior and its rows must determine all the weights."""

    rows: Rows
    elapsed: Float[np.ndarray, " N"]
    prior: Prior


class Nodes(NamedTuple):
    sds: SDs
    weights: Each


class Drift(NamedTuple):
    best: SDs  # the maximum of the evidence
    draws: Nodes  # of the posterior
    kept: Nodes  # a few nodes with the same mixture. Each has the scale of its noise, not a draw
    bounded: bool  # the evidence is not, if steps fit more rows exactly than there are steps


@partial(host.jit, static_argnames="skipped")
def filtered(walk: Walk, sds: SDs, dof: float | None, skipped: int = 0) -> Posterior:
    """The posteriors at each row, for a batch of noises and steps. Call it with x64."""

    def one(sds: Array) -> Posterior:
        settings = Settings(walk.prior, sds[0], None if dof is None else jnp.asarray(dof))
        step, elapsed = Prior(0.0, sds[1:]), jnp.asarray(walk.elapsed)
        return filtering.run(settings, walk.rows, None, None, step, None, skipped, elapsed)[0]

    return jax.vmap(one)(jnp.asarray(sds))


class Evidence:
    """Of the sizes, up to a constant.

    Args:
        walk: The series.
        effects: For each weight, the SD that a step of SD 1 adds to a typical time, in units of a
            noise of SD 1. A weight without an effect does not move.
        noise: The noise SD if `dof` is infinite, and otherwise that of a fit without steps.
        dof: The rows less the flat weights, or `inf` if the noise is known.
    """

    def __init__(self, walk: Walk, effects: Float[np.ndarray, " D"], noise: float, dof: float):
        self._walk, self.noise, self.dof = walk, noise, dof
        self.free: Bool[np.ndarray, " 1+D"] = np.append(True, effects > 0)
        self._units = noise / np.append(1, effects)[self.free]

    def __call__(self, sizes: Sizes) -> tuple[Each, SDs]:
        """The log evidence of each node, and its SDs at the best length."""
        known, sds = self.dof == np.inf, np.zeros((len(sizes), len(self.free)))
        sizes = sizes / (sizes[:, :1] if known else sizes.max(1, keepdims=True))
        sizes[:, 0] = np.maximum(sizes[:, 0], _LEAST_NOISE)
        sds[:, self.free] = self._units * sizes
        length, parts = min(padding.bucket(len(sds) + 1), _AT_ONCE), []
        for start in range(0, len(sds), length):
            some = np.resize(sds[start : start + length], (length, sds.shape[1]))
            last = filtered(self._walk, some, None if known else 0.0, len(self._walk.elapsed) - 1)
            parts.append([np.ravel(a) for a in (last.log_evidence, last._state.rss.high)])
        evidence, rss = np.hstack(parts)[:, : len(sds)]
        return np.fmax(evidence, -np.inf), sds if known else sds * np.sqrt(rss / self.dof)[:, None]


def learn(evidence: Evidence, times: int, reach: float) -> Drift:
    """`times` counts the distinct ones. No size is expected far beyond `reach` times the noise."""
    if evidence.free[1:].any():
        sizes, (sds, weights) = _posterior(evidence, 1 / times, reach)
        best, bounded = _settled(evidence, sizes)
        sds = np.where(weights[:, None] > 0, sds, best)
    else:
        best, bounded = np.append(evidence.noise, np.zeros(len(evidence.free) - 1)), True
        sds, weights = np.tile(best, (lattice.MAX_NODES, 1)), np.ones(lattice.MAX_NODES)
        weights /= len(weights)
    draws = np.ones((len(sds), 1))
    if evidence.dof < np.inf:
        draws = np.sqrt(evidence.dof / special.chdtri(evidence.dof, lattice.points(1)))
    chosen, shares = recombined(_moments(sds[:, evidence.free], weights), weights)
    return Drift(best, Nodes(sds * draws, weights), Nodes(sds[chosen], shares), bounded)


def _posterior(evidence: Evidence, faint: float, reach: float) -> tuple[Sizes, Nodes]:
    """The maximum, and nodes. A step begins to show at about `faint` times the noise."""
    grid = np.ones((32, evidence.free.sum()))
    grid[:, 1:] = np.geomspace(faint, 100 * reach, len(grid))[:, None]
    climbed = partial(_maximum, evidence, faint=faint, most=reach / _LEAST_NOISE)
    best = climbed(grid[evidence(grid)[0].argmax()])
    nodes, highest = _sample(evidence, best, faint)
    # The evidence may have several maxima, and the nodes have seen more of it than the search did.
    rivals = np.array([best, climbed(highest)])
    first, second = evidence(rivals)[0]
    if second > first + 1:
        nodes = _sample(evidence, rivals[1], faint)[0]
    return rivals[int(second > first)], nodes


def _settled(evidence: Evidence, best: Sizes) -> tuple[SDs, bool]:
    """The SDs of the maximum, and whether the evidence has stopped rising at the least noise."""
    rivals = np.tile(best, (3, 1))
    if evidence.dof < np.inf:
        rivals[1:, 0] = np.maximum(best[0], np.array([2 * _LEAST_NOISE, _SAFE_NOISE]) * best.max())
    heights, sds = evidence(rivals)
    _, near, safe = heights > heights[0] - _NEGLIGIBLE
    return sds[2 if safe else 0], near


def _pilot(evidence: Evidence, sizes: Sizes) -> int:
    """The size that is held at 1. If the noise may be 0, all ratios to it would move together."""
    return 0 if evidence.dof == np.inf else int(sizes.argmax())


def _maximum(evidence: Evidence, start: Sizes, faint: float, most: float) -> Sizes:
    """It climbs in log(1 + (size / faint)²), in which a size of 0 is an ordinary bound."""
    pilot, p = _pilot(evidence, start), len(start) - 1
    as_sizes = lambda logs: np.insert(faint * np.sqrt(np.expm1(logs)), pilot, 1, axis=-1)
    logs = np.log1p((np.delete(start, pilot) / start[pilot] / faint) ** 2)
    origin = evidence(start[None])[0][0]

    def loss(logs: np.ndarray) -> tuple[float, np.ndarray]:
        above, below = (np.maximum(logs + h * np.eye(p), 0) for h in (_DIFFERENCE, -_DIFFERENCE))
        losses = np.fmin(origin - evidence(as_sizes(np.vstack([logs, above, below])))[0], 1e30)
        return losses[0], (losses[1 : 1 + p] - losses[1 + p :]) / (above - below).diagonal()

    bounds = [(0, 2 * np.log(most / faint))] * p
    options = {"ftol": 1e-10, "gtol": 1e-6}
    found = optimize.minimize(
        loss, logs, jac=True, method="L-BFGS-B", bounds=bounds, options=options
    )
    return as_sizes(found.x)


def _sample(evidence: Evidence, best: Sizes, faint: float) -> tuple[Nodes, Sizes]:
    """Nodes of the posterior, and the sizes of the one with the most evidence."""
    pilot, seen = _pilot(evidence, best), list[np.ndarray]()

    def height(nodes: sampler.Nodes) -> Each:
        logs = np.insert(nodes.clip(-40, 40), pilot, 0, axis=1)
        seen[:] = np.exp(logs), *evidence(np.exp(logs))
        return seen[1] + logs.sum(1) - len(best) / 2 * special.logsumexp(2 * logs, 1)

    centre = np.log(np.hypot(np.delete(best, pilot) / best[pilot], faint))
    weights = sampler.sample(height, centre, np.ones(len(centre))).weights
    sizes, heights, sds = seen
    return Nodes(sds, weights), sizes[heights.argmax()]


def _moments(sds: Float[np.ndarray, "N P"], weights: Each) -> Float[np.ndarray, "N F"]:
    """Answers are smooth in the logs of the SDs, and level off. So are these curves."""
    logs, (i, j) = np.log(sds), np.triu_indices(sds.shape[1])
    z, relative = np.tanh((logs - weights @ logs) / 2), sds / (weights @ sds)
    curves = np.hstack([z, z[:, i] * z[:, j], *(z**power for power in range(3, 7))])
    return np.hstack([4 * curves, np.sqrt(relative), relative])
