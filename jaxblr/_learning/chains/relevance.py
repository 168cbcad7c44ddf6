"""ARD's scales for the chains. Each level is drawn from its conditional, which has a closed form.

`cpp/learning/chains/relevance.h` is the same in C++.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from .. import horseshoe
from . import walk
from .walk import Fit, Random, State, Target, Weights


class Relevance(NamedTuple):
    """A `walk.Scales`."""

    lattice: horseshoe.Lattice
    signal: Weights  # the columns' squared norms: 1, but with derivatives
    owner: Int[Array, " D"]
    movable: Bool[Array, " D"]

    @property
    def levels(self) -> int:
        return horseshoe.LEVELS

    def ridge(self, state: State) -> Weights:
        ratios, unseen = self.lattice.ratios[state], horseshoe.UNSEEN * self.lattice.centre
        return self.signal / jnp.where(self.movable, ratios, unseen)[self.owner]

    def log_prior(self, state: State) -> Float[Array, ""]:
        return jax.nn.logsumexp(horseshoe.log_joint(self.lattice, state, self.movable))

    def redraw(self, target: Target, random: Random, fit: Fit) -> Fit:
        """The global scale is drawn for this, and summed out for the jumps."""
        d, joint = len(self.owner), horseshoe.log_joint(self.lattice, fit.state, self.movable)
        priors = jnp.log(horseshoe.LOCAL)[_level(joint, random(jnp.array(d)))]
        return lax.fori_loop(0, d, partial(_redraw, target, self, random, priors), fit)


def scales(target: Target, lattice: horseshoe.Lattice, signal: Weights) -> Relevance:
    order = walk.ranking(target, jnp.eye(len(signal)))
    return Relevance(lattice, signal, jnp.argsort(order), target.useful[order])


def _level(heights: Float[Array, " L"], random: Float[Array, ""]) -> Int[Array, ""]:
    """Draw a level, given the logs of their odds."""
    below = jnp.exp(heights - heights.max()).cumsum()
    return (below[:-1] < below[-1] * random).sum()


def _redraw(
    target: Target, scales: Relevance, random: Random, priors: Array, i: Array, fit: Fit
) -> Fit:
    """Draw level i given the others and its log prior.

    The weights follow its weight j along u. Its precision is a sum of squares, so nothing cancels.
    """
    j = (scales.owner == i).argmax()
    r, p = target.regression, fit.root[j]
    u, ridge = (fit.root @ p / (p @ p)).at[j].set(1), (fit.ridge * target.useful).at[j].set(0)
    Au, e = r.A @ u, r.z - r.A @ fit.mean
    precision = Au @ Au + ridge @ u**2
    step = (Au @ e - ridge @ (u * fit.mean)) / precision
    free = fit.mean + step * u  # the mean if weight j were flat
    rss = r.rss + ((e - step * Au) ** 2).sum() + ridge @ free**2
    ratios = scales.lattice.ratios
    left = 1 / (1 + precision * ratios)
    heights = priors + (jnp.log(left) - target.misfit(rss + free[j] ** 2 * precision * left)) / 2
    level = _level(heights, random(i))
    own = 1 / ratios[level]
    variance = 1 / (precision + own)
    root = fit.root - jnp.outer(u, p) + jnp.outer(u * jnp.sqrt(variance / (p @ p)), p)
    mean = free - u * (free[j] * own * variance)
    new = Fit(fit.state.at[i].set(level), fit.ridge.at[j].set(own), mean, root, *fit[4:])
    return jax.tree.map(partial(jnp.where, target.useful[j]), new, fit)
