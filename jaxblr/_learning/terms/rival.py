"""The integral over blocks, one of which may take another's place. The root is diagonal.

If either of two blocks can explain y, the posterior has a peak for each, and one proposal would
cover only one. So a soft wall parts the space between the peaks, and each side gets a lattice.
`cpp/learning/terms/rival.h` is the same in C++.
"""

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


def _rival(structure: Structure, model: Model, best: Logs) -> tuple[Logs, Bool[Array, ""]]:
    """The highest peak at which some block has given way to another, and whether there is one."""
    height = lambda logs: quadrature.height(structure, model, jnp.eye(len(best)), None, logs)

    def candidate(absent: Bool[Array, " K"]) -> tuple[Logs, Float[Array, ""]]:
        logs = _without(structure, model, best, absent)
        apart = jnp.minimum((best - logs).max(), (logs - best).max()) > _EFFORT.rival_distance
        return logs, jnp.where(apart, jnp.fmax(height(logs), -jnp.inf), -jnp.inf)

    logs, heights = lax.map(candidate, jnp.eye(len(best), dtype=bool))
    return logs[heights.argmax()], heights.max() > height(best) - _EFFORT.rival_depth


def nodes(structure: Structure, model: Model, root: Root) -> Nodes:
    """`root` is the maximum."""
    held, root = lax.stop_gradient((model, root))

    def on_side(start: Root, wall: Float[Array, " K+1"] | None) -> Nodes:
        proposal = quadrature.proposal(structure, held, start, wall)
        return quadrature.nodes(structure, model, proposal, wall)

    if not 1 < structure.size <= _EFFORT.rival_effects:
        return on_side(root, None)
    best = jnp.fmax(jnp.log(root.diagonal()), 0)
    other, exists = _rival(structure, held, best)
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
