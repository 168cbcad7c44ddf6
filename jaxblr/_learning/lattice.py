"""Deterministic importance sampling: a fixed lattice, mapped through logistic distributions."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from .._base.pair import Precise

# Korobov lattices: a prime number of nodes, and a primitive root that spreads them well.
_LATTICES = np.array([(509, 142), (127, 56), (31, 11)])


class _Effort(NamedTuple):
    nodes_per_entry: int = 10  # the least for each entry of a node, if some lattice has that many
    adaptations: int = 2
    least_share: float = 0.2  # the effective share of the nodes, below which weights are tempered


_EFFORT = _Effort()
CONSTANTS = {
    **_EFFORT._asdict(),
    "lattice_nodes": _LATTICES[:, 0],
    "lattice_roots": _LATTICES[:, 1],
}

Height = Callable[[Float[Array, " P"]], Float[Array, ""]]  # a log density, up to a constant


class Proposal(NamedTuple):
    centre: Precise  # (P,)
    width: Precise  # (P,)


def weighted(
    height: Height, proposal: Proposal, level: Any
) -> tuple[Float[Array, "M P"], Float[Array, " M"], Float[Array, ""]]:
    """The nodes, their weights, and the logarithm of the density's integral.

    A higher `level` uses fewer of the nodes, and gives the rest the weight 0.
    """
    size, index = len(proposal.centre), jnp.arange(_LATTICES[0, 0])
    level = jnp.minimum(level, (_LATTICES[1:, 0] >= _EFFORT.nodes_per_entry * size).sum())
    steps = jnp.array([[pow(a, j, m) for j in range(size)] for m, a in _LATTICES.tolist()])[level]
    m = jnp.asarray(_LATTICES[:, 0])[level]
    points = ((index[:, None] * steps + m // 2) % m + 0.5) / m
    nodes = proposal.centre + proposal.width * jax.scipy.special.logit(points)

    @jax.checkpoint
    def if_used(step: tuple[Array, Array]) -> Array:
        return lax.cond(step[0] < m, height, lambda _: -jnp.inf, step[1])

    heights = lax.map(if_used, (index, nodes)) - jnp.log(points * (1 - points)).sum(1)
    usable = heights > -jnp.inf
    heights = jnp.where(usable, heights, 0)

    def enough(power: Any) -> Array:
        weights = jax.nn.softmax(power * lax.stop_gradient(heights), where=usable)
        return weights @ weights * m * _EFFORT.least_share < 1

    # If a few nodes would take all the weight, move the target toward the proposal.
    halve = lambda i, power: power + jnp.where(enough(power), 1, -1) * 0.25 / 2.0**i
    power = jnp.where(enough(1.0), 1.0, lax.fori_loop(0, 12, halve, 0.5))
    integral = jax.nn.logsumexp(heights, where=usable) + jnp.log(proposal.width).sum() - jnp.log(m)
    return nodes, jax.nn.softmax(power * heights, where=usable), integral


def adapted(
    height: Height, centre: Float[Array, " P"], sd: Float[Array, " P"], level: Any
) -> Proposal:
    """From a guess at the target's means and SDs, to a proposal a little wider than the target."""
    inflation = 0.55 * (1 + 0.8 / len(centre))  # a logistic's SD is 1.8 times its width

    def adapt(_: Array, old: Proposal) -> Proposal:
        nodes, weights, _integral = weighted(height, old, level + 1)
        centre = weights @ nodes
        return Proposal(centre, inflation * jnp.sqrt(weights @ (nodes - centre) ** 2))

    return lax.fori_loop(0, _EFFORT.adaptations, adapt, Proposal(centre, 1.5 * inflation * sd))


def average(function: Callable[[Array], Any], nodes: Array, weights: Float[Array, " M"]) -> Any:
    """The weighted sum of a function's pytrees, in the memory of one."""

    @jax.checkpoint
    def term(node: Array, weight: Array) -> Any:
        return jax.tree.map(lambda a: weight * a, function(node))

    def add(sums: Any, step: tuple[Array, Array]) -> tuple[Any, None]:
        added = lambda: jax.tree.map(jnp.add, sums, term(*step))
        return lax.cond(step[1] > 0, added, lambda: sums), None

    zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(function, nodes[0]))
    return lax.scan(add, zeros, (nodes, weights))[0]
