"""Deterministic importance sampling: a fixed lattice, mapped through logistic distributions."""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from ..._backend.operation import Constants

# Korobov lattices: a prime number of nodes, and a primitive root that spreads them well.
_SIZES, _GENERATORS = (509, 127, 31), (142, 56, 11)
_NODES_PER_ENTRY = 10  # the least for each entry of a node, if some lattice has that many
_ADAPTATIONS = 2
_LEAST_SHARE = 0.2  # the effective share of the nodes, below which their weights are tempered
MAX_NODES = _SIZES[0]
CONSTANTS: Constants = {
    "lattice_sizes": _SIZES,
    "lattice_generators": _GENERATORS,
    "nodes_per_entry": _NODES_PER_ENTRY,
    "adaptations": _ADAPTATIONS,
    "least_share": _LEAST_SHARE,
}

Height = Callable[[Float[Array, " P"]], Float[Array, ""]]  # a log density, up to a constant
Tree = TypeVar("Tree")


class Logistic(NamedTuple):
    centre: Float[Array, " P"]
    width: Float[Array, " P"]
    order: Int[Array, " P"]  # which of the lattice's coordinates each entry takes
    # How far each entry moves with the *pilot*, which takes the first coordinate. None is 0.
    slope: Float[Array, " P"] | None


def points(size: int, which: int = 0) -> Float[np.ndarray, "M P"]:
    """A lattice in the unit cube of so many dimensions. The first is the finest."""
    m, steps = _SIZES[which], [pow(_GENERATORS[which], j, _SIZES[which]) for j in range(size)]
    return ((np.outer(np.arange(m), steps) + m // 2) % m + 0.5) / m


def weighted(
    height: Height, proposal: Logistic, coarseness: Int[Array, ""]
) -> tuple[Float[Array, "M P"], Float[Array, " M"], Float[Array, ""]]:
    """The nodes, their weights, and the logarithm of the density's integral.

    A higher `coarseness` uses fewer of the nodes, and gives the rest the weight 0.
    """
    size, index = len(proposal.centre), jnp.arange(MAX_NODES)
    which = jnp.minimum(coarseness, sum(m >= _NODES_PER_ENTRY * size for m in _SIZES[1:]))
    lattices = [np.resize(points(size, k), (MAX_NODES, size)) for k in range(len(_SIZES))]
    m, cube = jnp.array(_SIZES)[which], jnp.array(np.stack(lattices))[which][:, proposal.order]
    offsets = proposal.width * jax.scipy.special.logit(cube)
    nodes = proposal.centre + offsets
    if proposal.slope is not None:
        nodes += jnp.outer(offsets[:, proposal.order.argmin()], proposal.slope)

    @jax.checkpoint
    def if_used(step: tuple[Array, Array]) -> Array:
        return lax.cond(step[0] < m, height, lambda _: -jnp.inf, step[1])

    heights = lax.map(if_used, (index, nodes)) - jnp.log(cube * (1 - cube)).sum(1)
    usable = heights > -jnp.inf
    heights = jnp.where(usable, heights, 0)

    def enough(power: Array | float) -> Array:
        weights = jax.nn.softmax(power * lax.stop_gradient(heights), where=usable)
        return weights @ weights * m * _LEAST_SHARE < 1

    # If a few nodes would take all the weight, move the target toward the proposal.
    halve = lambda i, power: power + jnp.where(enough(power), 1, -1) * 0.25 / 2.0**i
    power = jnp.where(enough(1.0), 1.0, lax.fori_loop(0, 12, halve, 0.5))
    integral = jax.nn.logsumexp(heights, where=usable) + jnp.log(proposal.width).sum() - jnp.log(m)
    return nodes, jax.nn.softmax(power * heights, where=usable), integral


def matched(
    nodes: Float[Array, "M P"],
    weights: Float[Array, " M"],
    variances: Float[Array, " P"],
    order: Int[Array, " P"],
    sheared: bool,
) -> Logistic:
    """A proposal a little wider than the weighted nodes, blurred by these variances."""
    centre, pilot, slope = weights @ nodes, order.argmin(), None
    apart, peers = nodes - centre, jnp.full(len(centre), len(centre), float)
    if sheared:
        covariances = weights * apart[:, pilot] @ apart
        slope = (covariances / (covariances + variances)[pilot]).at[pilot].set(0)
        apart -= jnp.outer(apart[:, pilot], slope)
        peers = peers.at[pilot].set(1)  # it carries the long tail of all, so it gets the most room
    inflation = 0.55 * (1 + 0.8 / peers)  # a logistic's SD is 1.8 times its width
    return Logistic(centre, inflation * jnp.sqrt(weights @ apart**2 + variances), order, slope)


def adapted(height: Height, guess: Logistic, coarseness: Int[Array, ""]) -> Logistic:
    """From a guess at the target, to a proposal that matches it."""

    def adapt(_: Array, old: Logistic) -> Logistic:
        nodes, weights, _integral = weighted(height, old, coarseness + 1)
        return matched(nodes, weights, jnp.zeros_like(old.width), old.order, old.slope is not None)

    return lax.fori_loop(0, _ADAPTATIONS, adapt, guess._replace(width=1.5 * guess.width))


def average(function: Callable[[Array], Tree], nodes: Array, weights: Float[Array, " M"]) -> Tree:
    """The weighted sum of a function's pytrees, in the memory of one."""

    @jax.checkpoint
    def term(node: Array, weight: Array) -> Tree:
        return jax.tree.map(lambda a: weight * a, function(node))

    def add(sums: Tree, step: tuple[Array, Array]) -> tuple[Tree, None]:
        added = lambda: jax.tree.map(jnp.add, sums, term(*step))
        return lax.cond(step[1] > 0, added, lambda: sums), None

    zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(function, nodes[0]))
    return lax.scan(add, zeros, (nodes, weights))[0]
