"""The integral over many blocks, one of which may take another's place. The root is diagonal.

If either of two blocks can explain y, the posterior has a peak for each, and one proposal would
cover only one. So a soft wall parts the space between the peaks, and each side gets a lattice.
`cpp/learning/terms/rival.h` is the same in C++.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from ..._linalg import factors
from . import quadrature
from .model import Model, Root, Structure, fit
from .quadrature import Nodes

Logs = Float[Array, " K"]  # of the root's diagonal


class _Effort(NamedTuple):
    rival_steps: int = 8
    rival_start: float = 10  # times the largest root
    rival_distance: float = 1  # one log must fall by this much, and another rise
    rival_depth: float = 12  # a peak whose log density is further below the best is left out
    rival_effects: int = 10  # with more blocks than this, none is looked for


_EFFORT = _Effort()
CONSTANTS = _EFFORT._asdict()


def _without(structure: Structure, model: Model, best: Logs, absent: Bool[Array, " K"]) -> Logs:
    """MacKay's steps for the other blocks, from above. Unlike EM's, they shrink a root quickly."""
    total = lambda a: jnp.zeros(len(best)).at[model.effect].add(jnp.where(model.flat, 0, a))

    def step(_: Array, logs: Logs) -> Logs:
        fitted = fit(structure, model, jnp.diag(jnp.exp(logs)))
        inverse = factors.solve(fitted.factor.rest.R, jnp.eye(len(model.flat)))
        squares, shares = total(fitted.mean**2), total(1 - (inverse**2).sum(1))
        moved = jnp.fmax(jnp.log(squares / fitted.noise / shares) / 2, 0)
        return jnp.where(absent | ~(shares > 0), 0, moved)

    start = jnp.where(absent, 0, best.max() + jnp.log(_EFFORT.rival_start))
    return lax.fori_loop(0, _EFFORT.rival_steps, step, start)


def _rivals(structure: Structure, model: Model, best: Logs) -> tuple[Logs, Logs, Bool[Array, ""]]:
    """The highest peak, the highest at which some block has taken another's place, and if any has.

    The evidence's maximum need not be the first: it may lie where two blocks share the work.
    """
    height = lambda logs: quadrature.height(structure, model, jnp.eye(len(best)), None, logs)
    logs = lax.map(partial(_without, structure, model, best), jnp.eye(len(best), dtype=bool))
    logs = jnp.vstack([best, logs])
    heights = jnp.fmax(lax.map(height, logs), -jnp.inf)
    first = logs[heights.argmax()]
    apart = jnp.minimum((first - logs).max(1), (logs - first).max(1)) > _EFFORT.rival_distance
    others = jnp.where(apart, heights, -jnp.inf)
    return first, logs[others.argmax()], others.max() > heights.max() - _EFFORT.rival_depth


def nodes(structure: Structure, model: Model, root: Root) -> Nodes:
    """`root` is the maximum."""
    held, root = lax.stop_gradient((model, root))

    def on_side(start: Root, wall: Float[Array, " K+1"] | None) -> Nodes:
        proposal = quadrature.proposal(structure, held, start, wall)
        return quadrature.nodes(structure, model, proposal, wall)

    if not 1 < structure.size <= _EFFORT.rival_effects:
        return on_side(root, None)
    best, other, exists = _rivals(structure, held, jnp.fmax(jnp.log(root.diagonal()), 0))
    root = jnp.where(exists, jnp.diag(jnp.exp(best)), root)
    normal = 2 * (best - other) / jnp.linalg.norm(best - other)
    wall = jnp.where(exists, jnp.append(normal, -normal @ (best + other) / 2), 0)

    def side(one: tuple[Array, Root, Array]) -> Nodes:
        empty = jax.tree.map(jnp.zeros_like, jax.eval_shape(on_side, root, wall))
        return lax.cond(one[0], on_side, lambda *_: empty, *one[1:])

    used, starts = jnp.array([True, exists]), jnp.stack([root, jnp.diag(jnp.exp(other))])
    both = lax.map(side, (used, starts, jnp.stack([wall, -wall])))
    used &= jnp.array([True, jnp.isfinite(both.log_integral[1])])
    shares = jax.nn.softmax(both.log_integral, where=used)
    weights = jnp.where(used[:, None], shares[:, None] * both.weights, 0).ravel()
    integral = jax.nn.logsumexp(both.log_integral, where=used) + jnp.where(exists, 0, jnp.log(2))
    return Nodes(jnp.concatenate(both.roots), weights, both.centre[shares.argmax()], integral)
