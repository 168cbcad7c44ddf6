"""The summed evidence of groups whose weights are drawn from one population.

The work is in a frame where the pooled least-squares fit is 0, its residual SD is 1 and the
average group's X'X is I. That takes the columns' scales and collinearity out, so Gram matrices are
accurate enough. Groups lie along the last axis, where XLA vectorises over them.
"""

import math
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from .. import _student
from .._kernels import dense
from .._kernels.householder import RANK_TOLERANCE
from .._kernels.lanes import total
from .._status import Status
from .._summary import Summary, opened
from .ascent import Point
from .components import NOISE_FLOOR

MAX_NOISE_DOF = 1e6
# Keeps the search finite if every group is fitted exactly. A result near it is flagged.
MIN_NOISE = 1e-13


class Design(NamedTuple):
    diagonal: bool
    varying: tuple[int, ...]
    per_group: bool
    reml: bool


class Frame(NamedTuple):
    """Weights are `centre + unit * R⁻¹ β`."""

    centre: Float[Array, " D"]
    R: Float[Array, "D D"]
    unit: Float[Array, ""]
    spread: Float[Array, "D Q"]  # times `shape(x)`, a root of the weights' covariance over sigma²
    determined: Bool[Array, ""]


class Groups(NamedTuple):
    """The data in a frame. An invalid group is empty."""

    gram: Float[Array, "D+1 D+1 G"]  # of [X y]
    n: Float[Array, " G"]
    log_weight: Float[Array, " G"]
    noise: Float[Array, ""] | None  # the variance, if it is held


class Population(NamedTuple):
    """All that follows from a point, in the frame."""

    log_evidence: Float[Array, ""]
    root: Float[Array, "D Q"]  # of the covariance of the weights over sigma², outside the frame
    mean: Float[Array, " D"]
    mean_factor: Float[Array, "D D"]  # the upper Cholesky factor of the precision of `mean`
    noise: Float[Array, ""]
    dof: Float[Array, ""] | None
    gram: Float[Array, "D+1 D+1 G"]  # [X y]'C⁻¹[X y], with C a group's covariance over sigma²
    log_det: Float[Array, " G"]  # of C
    squares: Float[Array, " G"]  # each group's rss over sigma²
    evidences: Float[Array, " G"]  # each group's, given the mean


def _open(summaries: Summary) -> tuple[Array, ...]:
    def one(summary: Summary) -> tuple[Array, ...]:
        s = opened((summary,))
        assert s.rest is not None
        parts = s.rows.X, s.rows.y[:, 0], s.rest.cross[:, 0], s.rest.rss[0], s.n, s.log_weight
        return tuple(jnp.where(s.status < Status.IMPROPER, a, 0) for a in parts)

    return jax.vmap(one)(summaries)


def frame(summaries: Summary, design: Design) -> tuple[Frame, Float[Array, ""]]:
    """The frame, and a first guess at the noise in it."""
    R, z, _, rss, n, _ = _open(summaries)
    d, count = R.shape[1], jnp.maximum((n > 0).sum(), 1)
    rows = jnp.dstack([R, z]).reshape(-1, d + 1)
    top = dense.triangularize(jnp.pad(rows, ((0, 1), (0, 0))))
    norms, pooled = jnp.linalg.norm(top, axis=0), top[:d, :d]
    determined = (abs(pooled.diagonal()) > RANK_TOLERANCE * norms[:d]).all() & (n.sum() > d)
    determined &= count > bool(design.varying)  # one group says nothing of how groups differ
    size = norms[d] ** 2 + rss.sum()
    unit = jnp.sqrt((top[d, d] ** 2 + rss.sum()) / n.sum())
    unit = jnp.where(size == 0, NOISE_FLOOR, jnp.maximum(unit, RANK_TOLERANCE * size**0.5))
    spare = (n - (R.diagonal(0, 1, 2) != 0).sum(1)).sum()
    noise = jnp.where(spare > 0, jnp.clip(rss.sum() / spare / unit**2, MIN_NOISE, 1), 1)

    centre, pooled = dense.solve(pooled, top[:d, d:])[:, 0], pooled / jnp.sqrt(count)
    # With nothing varying, one direction of length 0 keeps the shapes from being empty.
    pick = np.eye(d)[:, design.varying or [0]]
    columns = pooled @ pick
    if design.diagonal:
        spread = pick / jnp.linalg.norm(columns, axis=0)
    else:
        spread = dense.solve(dense.triangularize(columns), jnp.array(pick.T), transposed=True).T
    return Frame(centre, pooled, unit, spread * bool(design.varying), determined), noise


def groups(summaries: Summary, sigma: Array | None, at: Frame) -> Groups:
    R, z, cross, rss, n, log_weight = _open(summaries)
    d = len(at.R)
    # [X y] in the frame is [X y] T.
    T = jnp.column_stack([dense.solve(at.R, jnp.eye(d)), -at.centre / at.unit])
    T = jnp.vstack([T, jnp.eye(d + 1)[d] / at.unit])
    rows = jnp.einsum("gij,jk->ikg", jnp.dstack([R, z]), T)
    edge = T[d, :, None, None] * (T.T @ jnp.vstack([cross.T, rss / 2]))
    gram = total(rows[:, None] * rows[:, :, None], 0) + edge + edge.swapaxes(0, 1)
    gram += MIN_NOISE * n * np.diag(np.arange(d + 1) == d)[..., None]
    return Groups(gram, n, log_weight, None if sigma is None else (sigma / at.unit) ** 2)


def start(design: Design, d: int) -> Point:
    """The point where the covariance is the frame's, and the rest is as for a shared noise."""
    q = len(design.varying) or 1
    shape = np.ones(q) if design.diagonal else np.eye(q)[np.triu_indices(q)]
    return jnp.array([*shape, *([0.0] * (d + 1) + [0.3]) * design.per_group])


def _shape(x: Point, q: int, design: Design) -> Float[Array, "Q Q"]:
    """A symmetric root: unlike a Cholesky factor, it has no false maxima where it is singular."""
    if design.diagonal:
        return jnp.diag(x[:q])
    place, upper = np.zeros((q, q), int), np.triu_indices(q)
    place[upper] = place.T[upper] = range(len(upper[0]))
    return x[place]


def population(x: Point, data: Groups, at: Frame, design: Design) -> Population:
    """The evidence at `x`, with the mean and a shared noise at their best for it."""
    d, q = at.spread.shape
    root = at.spread @ _shape(x, q, design)

    def widen(state: tuple[Array, Array], column: Array) -> tuple[tuple[Array, Array], None]:
        """Add one direction to C, by the Sherman-Morrison formula."""
        gram, log_det = state
        a = total(gram[:d] * column[:, None, None], 0)
        pivot = 1 + total(a[:d] * column[:, None], 0)
        return (gram - a * (a / pivot)[:, None], log_det + jnp.log(pivot)), None

    (gram, log_det), _ = lax.scan(widen, (data.gram, 0 * data.n), (at.R @ root).T)
    top = dense.cholesky(gram.sum(-1))
    factor, noise, dof = top[:d, :d], top[d, d] ** 2 / (data.n.sum() - d * design.reml), None
    target = top[:d, d]
    if design.per_group:
        # These have no closed form, so x holds how far they lie from those of a shared noise.
        target, noise = target + x[-d - 2 : -2] * noise**0.5, noise * jnp.exp(x[-2])
        dof = 1 / (x[-1] ** 2 + 1 / MAX_NOISE_DOF)
    mean = dense.solve(factor, target[:, None])[:, 0]
    if dof is not None:  # the Fisher information of a Student-t, for Laplace's approximation
        factor = dense.cholesky((gram[:d, :d] * (dof + data.n) / (dof + data.n + 2)).sum(-1))
    noise = noise if data.noise is None else data.noise

    residual = jnp.append(-mean, 1)
    squares = jnp.tensordot(jnp.outer(residual, residual), gram) / noise
    jacobian = data.log_weight - log_det - data.n * jnp.log(noise * at.unit**2)
    each = _student.log_density(squares, data.n, dof) + jacobian / 2
    evidence, factor = each.sum(), factor / noise**0.5
    if design.reml:
        precisions = abs(factor.diagonal() * at.R.diagonal()) / at.unit
        evidence += d / 2 * math.log(2 * math.pi) - jnp.log(precisions).sum()
    return Population(evidence, root, mean, factor, noise, dof, gram, log_det, squares, each)


def _slope(found: Population, reml: bool) -> tuple[Array, Array, Array, Array]:
    """With one noise, a change Δ of the covariance adds tr(Δ (B - S)) / 2 to a group's evidence.

    Returns B and S, and the scores t and the root V of the mean's covariance that B is made from.
    """
    d = len(found.mean)
    S = found.gram[:d, :d]
    t = (found.gram[:d, d] - total(S * found.mean[:, None], 1)) / found.noise**0.5
    V = dense.solve(found.mean_factor, jnp.eye(d)) / found.noise**0.5
    B = t * t[:, None]
    if reml:
        SV = jnp.tensordot(V, S, (0, 0))
        B += total(SV[:, None] * SV[:, :, None], 0)
    return B, S, t, V


def derivatives(x: Point, data: Groups, at: Frame, design: Design) -> tuple[Array, Point, Array]:
    """The evidence with a shared noise, its gradient and its Hessian, by a few matrix products."""
    found, (d, q) = population(x, data, at, design), at.spread.shape
    B, S, t, V = _slope(found, design.reml)
    root, slope = at.R @ found.root, (B - S).sum(-1)
    moves = at.R @ at.spread @ jax.vmap(lambda x: _shape(x, q, design))(jnp.eye(len(x)))
    changes = moves @ root.T + root @ moves.mT  # of the covariance, for each entry of x

    over_groups = partial(jnp.tensordot, axes=(-1, -1))
    twice = -jnp.einsum("pij,jkli,qkl->pq", changes, over_groups(S, 2 * B - S), changes)
    twice += 2 * jnp.einsum("pia,ij,qja->pq", moves, slope, moves)
    # The best mean and noise move too.
    shift = jnp.einsum("pij,aij->pa", changes, over_groups(S, t)) @ V
    twice += 2 * shift @ shift.T
    if design.reml:
        sharpen = V.T @ jnp.einsum("pij,aijb->pab", changes, over_groups(S, S)) @ V
        twice += jnp.einsum("pab,qab->pq", sharpen, sharpen)
    if data.noise is None:
        explained = jnp.tensordot(changes, t @ t.T)
        twice += jnp.outer(explained, explained) / (data.n.sum() - d * design.reml)
    return found.log_evidence, jnp.tensordot(changes, slope) / 2, twice / 2


def refined(data: Groups, at: Frame, design: Design) -> Frame:
    """The frame with its covariance moved by a step of EM, which gets orders of magnitude right."""
    design, directions = design._replace(per_group=False, reml=False), at.R @ at.spread
    B, S, *_ = _slope(population(start(design, len(at.R)), data, at, design), reml=False)
    change = directions.T @ (B - S).sum(-1) @ directions / (data.n > 0).sum()
    second = 1.01 * jnp.eye(len(change)) + change  # a little more than 1 keeps it definite
    step = jnp.diag(second.diagonal() ** 0.5) if design.diagonal else dense.cholesky(second).T
    return at._replace(spread=at.spread @ step)
