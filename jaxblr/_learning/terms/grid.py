"""The integral over a few blocks, on a grid that no peak of the posterior can escape.

A block's root is r = unit sinh(t), and the nodes lie at t = (index + 1/2) step. The density is even
and smooth in t, and no peak is much narrower than a step, so a plain sum is very accurate.

As t falls, the fit to y only gets worse, and the rest of the log density rises by at most the
block's columns plus 1 for each unit of t. So a box's upper corner bounds all of it. The search
halves boxes, and drops those whose bound is far below the highest node. Each fit reflects rows,
because a Gram matrix would hide the peaks at which small differences of columns explain y.

`cpp/learning/terms/grid.h` is the same in C++.
"""

import itertools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from ..._base.rows import Rows
from ..._linalg import factors, householder
from ..._model import student
from ..._model.accuracy import RANK_TOLERANCE
from .. import integrated
from .model import Model


class _Effort(NamedTuple):
    grid_effects: int = 3  # the most blocks, which the C++ cannot exceed
    grid_columns: int = 64
    grid_nodes: int = 1024
    grid_reach: float = 160  # the largest t
    grid_depth: float = 12  # a node whose log density is further below the best is left out
    # If the nodes run out above this depth, the posterior is broad, and the steps grow.
    grid_least_depth: float = 8
    grid_coarsening: float = 1.4
    grid_rounding: float = 1e-30  # the least rss, over the size of the squares that cancel in it
    grid_tail: float = 0.025  # the probability of the noisiest nodes: see `_caps`


_EFFORT = _Effort()
CONSTANTS = _EFFORT._asdict()
_CHUNK = 32  # so many heights are found at once


class Residual(NamedTuple):
    """As in `integrated.Regression`, in the model's units."""

    rss: Float[Array, ""]
    size: Float[Array, ""]


class Integral(NamedTuple):
    """The Student-t with the mixture's moments."""

    mean: Float[Array, " M"]
    upper: Float[Array, "M M"]  # upper'upper is the scale matrix
    noise: Float[Array, ""]  # the squared scale
    ratios: Float[Array, " K"]  # see `integrated.central`
    condition: Float[Array, ""]  # the typical growth of a rounding error


class _Nodes(NamedTuple):
    indices: Int[Array, "N K"]
    heights: Float[Array, " N"]  # from the highest down. Those of unused nodes are -inf
    rss: Float[Array, " N"]


def suits(columns: int, blocks: int) -> bool:
    return blocks <= _EFFORT.grid_effects and columns <= _EFFORT.grid_columns


def _units(model: Model) -> Float[Array, " K"]:
    """Neither the rows nor the hyperprior can tell smaller roots from 0."""
    return lax.stop_gradient(jnp.maximum(model.counts, model.signal.diagonal())) ** -0.5


def _basis(model: Model, roots: Float[Array, " K"]) -> Float[Array, " M+1"]:
    return jnp.append(jnp.where(model.flat, 1, roots[model.effect]), 1)


def _absorbed(
    start: Float[Array, "M M"], rows: Float[Array, "R M+1"], tolerance: float = 0.0
) -> householder.Triangle:
    return householder.triangularize(Rows(rows[:, :-1], rows[:, -1:]), start, tolerance)


def _fit(model: Model, roots: Float[Array, " K"]) -> householder.Triangle:
    assert model.rows is not None
    return _absorbed(jnp.diag(1.0 - model.flat), model.rows * _basis(model, roots))


def _differentiable(model: Model, roots: Array, form: householder.Triangle) -> householder.Triangle:
    """The same fit, with the derivatives that the Gram matrix gives it."""
    m, basis = len(model.flat), _basis(model, roots)
    change = basis[:, None] * (model.gram - lax.stop_gradient(model.gram)) * basis
    top = jnp.eye(m + 1).at[:m].set(jnp.hstack([form.R, form.z]))
    change = factors.solve(top, factors.solve(top, change, transposed=True).T, transposed=True)
    R = factors.cholesky(jnp.eye(m) + change[:m, :m])
    z = factors.solve(R, change[:m, m:], transposed=True)
    return form._replace(
        R=R @ form.R, z=R @ form.z + z, rss=form.rss + change[m, m] - z.T @ z[:, 0]
    )


def _height(model: Model, roots: Float[Array, " K"], form: householder.Triangle) -> Array:
    """The log density of t, up to a constant."""
    n, rss = model.n - model.flat.sum(), form.rss[0]
    if model.noise is None:
        fit = -n / 2 * jnp.log(rss)
    else:
        fit = student.log_density(rss / model.noise, n, model.noise_dof)
    jacobian = jnp.log(_units(model) ** 2 + roots**2).sum() / 2
    prior = -model.tail @ jnp.log1p(model.signal.diagonal() * roots**2)
    return fit - jnp.log(form.R.diagonal()).sum() + prior + jacobian


def _roots(model: Model, steps: Float[Array, " K"], indices: Int[Array, "*N K"]) -> Array:
    return _units(model) * jnp.sinh((indices + 0.5) * steps)


def _search(model: Model, steps: Float[Array, " K"]) -> _Nodes:
    size, k = _EFFORT.grid_nodes, len(steps)
    corners = np.array(list(itertools.product([0, 1], repeat=k)))[1:]

    def height(index: Int[Array, " K"]) -> Float[Array, " 2"]:
        roots = _roots(model, steps, index)
        form = _fit(model, roots)
        return jnp.append(jnp.fmax(_height(model, roots, form), -jnp.inf), form.rss)

    def halve(state: tuple[Array, _Nodes]) -> tuple[Array, _Nodes]:
        stride, (indices, heights, rss) = state[0] // 2, state[1]
        children = (indices[:, None] - stride * corners).reshape(-1, k)
        used = (children >= 0).all(1) & (heights > -jnp.inf).repeat(len(corners))
        children = children[jnp.nonzero(used, size=len(used))[0]]

        def measure(i: Array, found: Array) -> Array:
            return found.at[i].set(jax.vmap(height)(children.reshape(-1, _CHUNK, k)[i]))

        found = jnp.zeros((len(used) // _CHUNK, _CHUNK, 2))
        found = lax.fori_loop(0, -(-used.sum() // _CHUNK), measure, found).reshape(-1, 2)
        new = jnp.where(jnp.arange(len(used)) < used.sum(), found[:, 0], -jnp.inf)
        heights, kept = lax.top_k(jnp.append(heights, new), size)
        floor = heights[0] - _EFFORT.grid_depth - (model.counts + 1) @ steps * (stride - 1)
        heights = jnp.where(heights < floor, -jnp.inf, heights)
        indices, rss = jnp.vstack([indices, children]), jnp.append(rss, found[:, 1])
        return stride, _Nodes(indices[kept], heights, rss[kept])

    top = (_EFFORT.grid_reach / steps).astype(int)
    highest, rss = height(top)
    heights = jnp.full(size, -jnp.inf, float).at[0].set(highest)
    first = _Nodes(jnp.tile(top, (size, 1)), heights, jnp.full(size, rss))
    stride = 2 ** jnp.frexp(1.0 * top.max())[1].astype(int)
    return lax.while_loop(lambda state: state[0] > 1, halve, (stride, first))[1]


def _nodes(model: Model) -> tuple[Float[Array, "N K"], _Nodes]:
    """Also returns their roots."""

    def crowded(state: tuple[Array, _Nodes]) -> Bool[Array, ""]:
        return state[1].heights[-1] > state[1].heights[0] - _EFFORT.grid_least_depth

    def coarsen(state: tuple[Array, _Nodes]) -> tuple[Array, _Nodes]:
        steps = state[0] * _EFFORT.grid_coarsening
        return steps, _search(model, steps)

    steps = (jnp.minimum(model.counts, jnp.maximum(model.n - model.flat.sum(), 1)) + 1) ** -0.5
    zeros = jnp.zeros((_EFFORT.grid_nodes, len(steps)))
    level = _Nodes(zeros.astype(int), zeros[:, 0], zeros[:, 0])  # it starts the loop
    steps, nodes = lax.while_loop(crowded, coarsen, (steps / _EFFORT.grid_coarsening, level))
    used = nodes.heights[:, None] > -jnp.inf
    return _roots(model, steps, jnp.where(used, nodes.indices, nodes.indices[0])), nodes


def _caps(nodes: _Nodes) -> Float[Array, " N"]:
    """The share of each node's weight that counts for the covariance, if the noise is learned.

    With few spare rows, a remote chance that y is all noise would decide it. So no node counts for
    more than the noisiest ones typically do.
    """
    rss = jnp.where(nodes.heights > -jnp.inf, nodes.rss, 1)
    order = jnp.argsort(-rss)
    weights = jax.nn.softmax(nodes.heights)[order]
    shares = jnp.clip(_EFFORT.grid_tail - (weights.cumsum() - weights), 0, weights)
    return jnp.minimum(1, jnp.exp(shares @ jnp.log(rss[order]) / _EFFORT.grid_tail) / rss)


def integral(
    model: Model, residual: Residual, dof: Float[Array, ""], precisions: Float[Array, " K"]
) -> Integral:
    """`precisions` are those of `integrated.central`."""
    assert model.rows is not None
    m, n = len(model.flat), model.n - model.flat.sum()
    data = _absorbed(jnp.zeros((m, m)), model.rows[:-1], RANK_TOLERANCE)
    # Only an exact fit with rows to spare needs the floor that the model's last row has.
    rss, spare = data.rss[0] + residual.rss, (data.R.diagonal() > 0).sum() < model.n
    exact = spare & (rss <= RANK_TOLERANCE**2 * residual.size)
    floor = jnp.where(exact, model.rows[-1, -1] ** 2, 0)
    left = jnp.sqrt(rss + floor + _EFFORT.grid_rounding * residual.size)
    # With a known noise, what no weights can fit is a constant that could swamp the heights.
    left *= model.noise is None or model.noise_dof is not None
    rows = jnp.zeros((m + 1, m + 1)).at[:m].set(jnp.hstack([data.R, data.z])).at[m, m].set(left)
    model = model._replace(rows=rows)
    held = lax.stop_gradient(model)
    all_roots, nodes = _nodes(held)
    heights, caps = nodes.heights, _caps(nodes) if model.noise is None else jnp.ones_like(nodes.rss)

    @jax.checkpoint
    def add(sums: Float[Array, "M+1 M+1"], roots: Array, cap: Array) -> tuple[Array, Array]:
        """The column of ones takes the mean out of the triangle's other rows."""
        form = _differentiable(model, roots, _fit(held, roots))
        size = jnp.exp((_height(model, roots, form) - heights[0]) / 2)
        noise = form.rss[0] / n
        if model.noise is not None:
            noise = model.noise * student.noise_ratio(form.rss[0] / model.noise, n, model.noise_dof)
        root = _basis(model, roots)[:m, None] * factors.solve(form.R, jnp.eye(m))
        mean = root @ form.z[:, 0]
        between = jnp.sqrt(integrated.deflation(dof)) * jnp.append(1, mean)
        rows = jnp.vstack([jnp.pad(jnp.sqrt(noise) * root.T, ((0, 0), (1, 0))), between])
        condition = jnp.sqrt(held.gram.diagonal()[:m] @ (lax.stop_gradient(root) ** 2).sum(1))
        sums = householder.full_rank(jnp.vstack([sums, size * jnp.sqrt(cap) * rows]))
        return sums, jnp.hstack([size**2, noise, condition, mean])

    def step(sums: Array, node: tuple[Array, Array, Array]) -> tuple[Array, Array]:
        skip = lambda sums, *_: (sums, jnp.zeros(m + 3))
        return lax.cond(node[0] > -jnp.inf, add, skip, sums, *node[1:])

    sums, each = lax.scan(step, jnp.zeros((m + 1, m + 1)), (heights, all_roots, caps))
    weights, counted = each[:, 0] / each[:, 0].sum(), each[:, 0] * caps
    upper, noise = sums[1:, 1:] / jnp.sqrt(counted.sum()), counted @ each[:, 1] / counted.sum()
    ratios = integrated.central(weights[:, None], all_roots**2, precisions)
    return Integral(weights @ each[:, 3:], upper, noise, ratios, weights @ each[:, 2])
