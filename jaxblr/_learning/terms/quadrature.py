"""The posterior, integrated over the root by importance sampling on a fixed lattice.

β and the noise have closed forms. Along the principal axes of the maximum, the root is a lower
triangular L. A node holds the logarithms of L's diagonal and its other entries, scaled so that all
are nearly independent. A cell of q effects has the prior density det(I + L' signal L)^(-q tail).
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from ..._linalg import factors
from ..._linalg.factors import Blocked, Dense
from .. import integrated
from . import axes, lattice
from .model import Fit, Model, Root, Structure, by_effect, evidence, fit, residual_dof


class Effort(NamedTuple):
    # Beyond each of these numbers of levels the root matters less, and beyond each of these numbers
    # of the rest's columns a node costs more. Either way there are then fewer nodes.
    level_limits: tuple[int, int] = (100, 3000)
    column_limits: tuple[int, int] = (64, 400)
    # With fewer spare rows, the maximum may have almost no noise, and be far from the bulk of the
    # posterior. So many smaller roots are then tried as a start.
    few_spare_rows: int = 10
    starts: int = 12


EFFORT = Effort()
CONSTANTS = {**EFFORT._asdict(), **lattice.CONSTANTS}

Wall = Float[Array, " P+1"] | None  # a node's log odds of lying on its side are linear in the node


class Proposal(NamedTuple):
    directions: Root
    logistic: lattice.Logistic


class Nodes(NamedTuple):
    roots: Float[Array, "N K K"]
    weights: Float[Array, " N"]
    centre: Root  # the root of the average node
    log_integral: Float[Array, ""]  # of the evidence times the unnormalised hyperprior


class Moments(NamedTuple):
    """A Student-t. The marginals of each level with the rest have the mixture's moments."""

    level_means: Float[Array, "G Q"]
    mean: Float[Array, " M"]
    factor: Blocked  # of the scale matrix, noise included. Its parts have no R
    noise: Float[Array, ""]  # the squared scale
    dof: Float[Array, ""]


def _coarseness(structure: Structure, model: Model) -> Int[Array, ""]:
    columns = sum(levels * effects for levels, effects in structure.rest)
    coarse = sum(columns > limit for limit in EFFORT.column_limits)
    if not structure.leading:
        return jnp.int32(coarse + (structure.size == 1))
    return jnp.maximum(coarse, (model.counts[0] > jnp.array(EFFORT.level_limits)).sum())


def _triangle(structure: Structure, node: Float[Array, " P"]) -> tuple[Root, Float[Array, ""]]:
    """L, and the log Jacobian of the node."""
    k, (j, i) = structure.size, structure.entries
    logs = node[np.flatnonzero(i == j)]
    widths = jnp.sqrt(1 + jnp.exp(2 * logs))[i]
    L = jnp.zeros((k, k)).at[i, j].set(jnp.where(i == j, jnp.exp(logs)[i], node * widths))
    return L, logs @ np.bincount(j) + jnp.log(widths).sum(where=i != j)


def height(structure: Structure, model: Model, directions: Root, wall: Wall, node: Array) -> Array:
    """The log of the posterior density, or of its share on one side of a wall."""
    L, jacobian = _triangle(structure, node)
    root, pattern = directions @ L, structure.pattern
    ratios = root.T @ jnp.where(pattern, model.signal, 0) @ root
    pivots = factors.cholesky(jnp.eye(len(L)) + ratios).diagonal()
    prior = -2 * (pattern.sum(1) * model.tail) @ jnp.log(pivots)
    share = 0 if wall is None else jax.nn.log_sigmoid(wall[:-1] @ node + wall[-1])
    return evidence(structure._replace(reml=True), model, root) + prior + jacobian + share


def proposal(structure: Structure, model: Model, best: Root, wall: Wall = None) -> Proposal:
    """Start from the best root with the widths of a balanced design, and adapt to the weights."""
    (j, i), (directions, variances) = structure.entries, axes.principal(structure, model, best)
    density = partial(height, structure, model, directions, wall)

    def start(size: Array) -> tuple[Array, Array]:
        """The centre and the variances of the nodes, for a multiple of the best covariance."""
        typical = size * variances + (1 + size * variances) * jnp.sqrt(2 / model.counts)
        blur = (1 + 1 / typical)[j]
        spread = jnp.where(i == j, blur / 2, 1) * blur / model.counts[j]
        return jnp.where(i == j, jnp.log(typical)[j] / 2, 0), spread

    sizes = (10 * (1 + variances.max())) ** -jnp.linspace(0, 1, EFFORT.starts)
    centres, spreads = jax.vmap(start)(sizes)
    few = (model.spare < EFFORT.few_spare_rows) & (model.noise is None)
    scanned = lambda: jax.nn.softmax(jnp.fmax(lax.map(density, centres), -jnp.inf))
    weights = lax.cond(few, scanned, lambda: jnp.eye(EFFORT.starts)[0])
    spread = weights @ spreads
    if structure.rest:
        central = directions @ _triangle(structure, weights @ centres)[0]
        unbalanced = _uncertainty(structure, model, central)
        spread = jnp.where((i == j) & (j >= structure.leading), unbalanced[j], 0).clip(spread)
    # The lattice's coordinates are not alike, so they go to the entries by the size of their axes.
    rank = jnp.argsort(jnp.argsort(-variances))
    order = jnp.argsort(jnp.argsort(rank[j] * structure.size + rank[i])).astype(jnp.int32)
    # The rest's terms can leave so few rows that the noise is in doubt, and it moves all the roots.
    guess = lattice.matched(centres, weights, spread, order, sheared=bool(structure.rest))
    return Proposal(directions, lattice.adapted(density, guess, _coarseness(structure, model)))


def _uncertainty(structure: Structure, model: Model, root: Root) -> Float[Array, " K"]:
    """The variance of the log SD of each of the rest's effects, up to 1.

    The levels of a smooth are far from balanced. Each counts by the square of the data's share in
    its precision.
    """
    (i, j), R = structure.links, fit(structure, model, root).factor.rest.R
    shares = 1 - (factors.solve(R, jnp.eye(len(model.flat))) ** 2).sum(1)
    squares = by_effect(structure, model, jnp.where(i == j, shares[i] ** 2, 0)).diagonal()
    return 1 / jnp.fmax(2 * squares, 1)


def nodes(structure: Structure, model: Model, proposal: Proposal, wall: Wall = None) -> Nodes:
    density = partial(height, structure, model, proposal.directions, wall)
    points, weights, integral = lattice.weighted(
        density, proposal.logistic, _coarseness(structure, model)
    )
    root = lambda node: proposal.directions @ _triangle(structure, node)[0]
    roots = jax.vmap(root)(jnp.where(weights[:, None] > 0, points, 0))
    return Nodes(roots, weights, root(weights @ points), integral)


def given(fitted: Fit) -> Moments:
    """The posterior for one root, with its noise taken as known."""
    (levels, through, rest), sigma = fitted.factor, jnp.sqrt(fitted.noise)
    root = lambda factor: Dense(sigma * factor.colour(jnp.eye(factor.R.shape[-1])))
    factor = Blocked(root(levels), sigma * through, root(rest))
    return Moments(fitted.level_means, fitted.mean, factor, fitted.noise, jnp.float64(jnp.inf))


def posterior_dof(structure: Structure, model: Model) -> Float[Array, ""]:
    dof = residual_dof(structure, model)
    if model.noise is None:
        return dof
    return jnp.float64(jnp.inf) if model.noise_dof is None else dof + model.noise_dof


def moments(
    structure: Structure, model: Model, nodes: Nodes, extra: Callable[[Moments], Array]
) -> tuple[Moments, Array]:
    """Also returns the average of `extra` over the nodes."""
    structure = structure._replace(reml=True)
    dof = posterior_dof(structure, model)
    # Squares about these means do not cancel.
    origin = lax.stop_gradient(fit(structure, model, nodes.centre))
    outer = lambda a, b: integrated.deflation(dof) * a[..., :, None] * b[..., None, :]

    def terms(root: Root) -> tuple[Array, ...]:
        one = given(fit(structure, model, root))
        b, v = one.level_means - origin.level_means, one.mean - origin.mean
        alone, shared = one.factor.levels.T, one.factor.rest.T
        through = one.factor.through
        bb = alone @ alone.mT + through @ through.mT + outer(b, b)
        bv, vv = through @ shared.T + outer(b, v), shared @ shared.T + outer(v, v)
        return b, v, bb, bv, vv, one.noise, extra(one)

    b, v, bb, bv, vv, noise, average = lattice.average(terms, nodes.roots, nodes.weights)
    upper, bv = factors.cholesky(vv - outer(v, v)), bv - outer(b, v)
    through = factors.solve(upper, bv.reshape(-1, len(v)).T, transposed=True).T.reshape(bv.shape)
    alone = factors.cholesky(bb - outer(b, b) - through @ through.mT)
    factor = Blocked(Dense(alone.mT), through, Dense(upper.T))
    return Moments(origin.level_means + b, origin.mean + v, factor, noise, dof), average
