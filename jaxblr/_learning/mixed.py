"""The summed evidence of groups whose weights are drawn from one population.

The work is in a frame: coordinates in which the least-squares fit to all the rows is 0, its
residual SD is 1 and the average group's X'X is I. That removes the columns' scales and
collinearity, so Gram matrices are accurate enough. Groups lie along the last axis, where XLA
vectorises over them. `cpp/learning/` holds the same formulas in C++.
"""

import math
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from .._base.status import Status
from .._linalg import lapack, triangular
from .._linalg.tiny import total
from .._model import student
from .._model.accuracy import POOLING
from .._model.summary import Summary, observations
from .ascent import Point
from .spectrum import NOISE_FLOOR


class Design(NamedTuple):
    diagonal: bool
    varying: tuple[int, ...]
    reml: bool
    integrate: bool = False
    marginal: bool = False  # whether the evidence is integrated too: see `marginal.py`


class Frame(NamedTuple):
    """Weights are `centre + unit * R⁻¹ β`."""

    centre: Float[Array, " D"]
    R: Float[Array, "D D"]
    unit: Float[Array, ""]
    spread: Float[Array, "D Q"]  # times `shape(x)`, a root of the weights' covariance over sigma²
    condition: Float[Array, ""]  # 1 over the least fraction of any column that the others leave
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
    gram: Float[Array, "D+1 D+1 G"]  # [X y]'C⁻¹[X y], with C a group's covariance over sigma²
    log_det: Float[Array, " G"]  # of C
    squares: Float[Array, " G"]  # each group's rss over sigma²
    evidences: Float[Array, " G"]  # each group's, given the mean


def _valid_parts(summaries: Summary) -> tuple[Array, ...]:
    """Each group's R, z, cross, rss, count and log weight, with zeros for an invalid group."""

    def one(summary: Summary) -> tuple[Array, ...]:
        s = observations((summary,))
        parts = s.rows.X, s.rows.y[:, 0], s.cross[:, 0], s.rss[0], s.n, s.log_weight
        return tuple(jnp.where(s.status < Status.IMPROPER, a, 0) for a in parts)

    return jax.vmap(one)(summaries)


def frame(summaries: Summary, design: Design) -> tuple[Frame, Float[Array, ""]]:
    """The frame, and a first guess at the noise in it."""
    R, z, _, rss, n, _ = _valid_parts(summaries)
    d, count = R.shape[1], jnp.maximum((n > 0).sum(), 1)
    rows = jnp.dstack([R, z]).reshape(-1, d + 1)
    top = lapack.triangularize(jnp.pad(rows, ((0, 1), (0, 0))))
    # A point's offset of the mean depends on these signs, which must be the same on both paths.
    top *= jnp.where(top.diagonal() < 0, -1, 1)[:, None]
    tolerance, floor = POOLING.rank_tolerance, POOLING.min_noise
    norms, pooled = jnp.linalg.norm(top, axis=0), top[:d, :d]
    condition = (norms[:d] * jnp.linalg.norm(triangular.solve(pooled, jnp.eye(d)), axis=1)).max()
    determined = (condition * tolerance < 1) & (n.sum() > d)
    determined &= count > bool(design.varying)  # one group says nothing of how groups differ
    size = norms[d] ** 2 + rss.sum()
    unit = jnp.sqrt((top[d, d] ** 2 + rss.sum()) / n.sum())
    unit = jnp.where(size == 0, NOISE_FLOOR, jnp.maximum(unit, tolerance * size**0.5))
    spare = (n - (R.diagonal(0, 1, 2) != 0).sum(1)).sum()
    noise = jnp.where(spare > 0, jnp.clip(rss.sum() / spare / unit**2, floor, 1), 1)

    centre, pooled = triangular.solve(pooled, top[:d, d:])[:, 0], pooled / jnp.sqrt(count)
    # With nothing varying, one direction of length 0 keeps the shapes from being empty.
    pick = np.eye(d)[:, design.varying or [0]]
    columns = pooled @ pick
    if design.diagonal:
        spread = pick / jnp.linalg.norm(columns, axis=0)
    else:
        spread = triangular.solve(
            lapack.triangularize(columns), jnp.array(pick.T), transposed=True
        ).T
    return Frame(centre, pooled, unit, spread * bool(design.varying), condition, determined), noise


def groups(summaries: Summary, sigma: Array | None, at: Frame) -> Groups:
    R, z, cross, rss, n, log_weight = _valid_parts(summaries)
    d = len(at.R)
    # [X y] in the frame is [X y] T.
    T = jnp.column_stack([triangular.solve(at.R, jnp.eye(d)), -at.centre / at.unit])
    T = jnp.vstack([T, jnp.eye(d + 1)[d] / at.unit])
    rows = jnp.einsum("gij,jk->ikg", jnp.dstack([R, z]), T)
    edge = T[d, :, None, None] * (T.T @ jnp.vstack([cross.T, rss / 2]))
    gram = total(rows[:, None] * rows[:, :, None], 0) + edge + edge.swapaxes(0, 1)
    gram += POOLING.min_noise * n * np.diag(np.arange(d + 1) == d)[..., None]
    return Groups(gram, n, log_weight, None if sigma is None else (sigma / at.unit) ** 2)


def start(design: Design) -> Float[np.ndarray, " P"]:
    """The point where the covariance is the frame's."""
    q = len(design.varying) or 1
    return np.ones(q) if design.diagonal else np.eye(q)[np.triu_indices(q)]


def _shape(x: Point, q: int, design: Design) -> Float[Array, "Q Q"]:
    """The root of the covariance that x holds, relative to the frame's spread.

    It is symmetric, because a triangular root has false maxima where it is singular.
    """
    if design.diagonal:
        return jnp.diag(x)
    place, upper = np.zeros((q, q), int), np.triu_indices(q)
    place[upper] = place.T[upper] = range(len(upper[0]))
    return x[place]


def root(x: Point, at: Frame, design: Design) -> Float[Array, "D Q"]:
    """A root of the covariance of the weights over sigma², outside the frame."""
    return at.spread @ _shape(x, at.spread.shape[1], design)


def widened(data: Groups, directions: Float[Array, "D Q"]) -> tuple[Array, Float[Array, " G"]]:
    """Each group's [X y]'C⁻¹[X y] and log det C, for C = I + X directions directions' X'."""
    d = len(directions)

    def add(state: tuple[Array, Array], column: Array) -> tuple[tuple[Array, Array], None]:
        """Add one direction to C, by the Sherman-Morrison formula."""
        gram, log_det = state
        a = total(gram[:d] * column[:, None, None], 0)
        pivot = 1 + total(a[:d] * column[:, None], 0)
        return (gram - a * (a / pivot)[:, None], log_det + jnp.log(pivot)), None

    return lax.scan(add, (data.gram, 0 * data.n), directions.T)[0]


def population(x: Point, data: Groups, at: Frame, design: Design) -> Population:
    """The evidence at `x`, with the mean and the noise at their best for it."""
    d, spread = len(at.R), root(x, at, design)
    gram, log_det = widened(data, at.R @ spread)
    top = triangular.cholesky(gram.sum(-1))
    factor, noise = top[:d, :d], top[d, d] ** 2 / (data.n.sum() - d * design.reml)
    mean = triangular.solve(factor, top[:d, d:])[:, 0]
    noise = noise if data.noise is None else data.noise

    residual = jnp.append(-mean, 1)
    squares = jnp.tensordot(jnp.outer(residual, residual), gram) / noise
    jacobian = data.log_weight - log_det - data.n * jnp.log(noise * at.unit**2)
    each = student.log_density(squares, data.n, None) + jacobian / 2
    evidence, factor = each.sum(), factor / noise**0.5
    if design.reml:
        precisions = abs(factor.diagonal() * at.R.diagonal()) / at.unit
        evidence += d / 2 * math.log(2 * math.pi) - jnp.log(precisions).sum()
    return Population(evidence, spread, mean, factor, noise, gram, log_det, squares, each)


def group_moments(
    found: Population, at: Frame, gram: Float[Array, "D+1 D+1"]
) -> tuple[Float[Array, "Q 1"], Float[Array, "D D"]]:
    """One group's posterior given the population mean, widened by that mean's uncertainty.

    Returns its mean less the population's, as multiples of `found.root`, and its covariance in the
    frame.
    """
    d = len(at.R)
    G, directions = gram[:d, :d], at.R @ found.root
    U = triangular.cholesky(jnp.eye(directions.shape[1]) + directions.T @ G @ directions)
    V = triangular.solve(U, directions.T, transposed=True)  # V'V is the covariance over sigma²
    u = triangular.solve(U, V @ (gram[:d, d:] - G @ found.mean[:, None]))
    unsure = triangular.solve(found.mean_factor, jnp.eye(d) - G @ V.T @ V, transposed=True)
    return u, found.noise * V.T @ V + unsure.T @ unsure


def _slope(found: Population, at: Frame, reml: bool) -> tuple[Array, Array, Array, Array]:
    """A change Δ of the covariance adds tr(Δ (B - S)) / 2 to a group's evidence.

    Returns B and S, and the parts of B: the scores t, and S times a root of the mean's covariance.
    All are in the Q directions of the spread. Changing to those before taking any products keeps
    the digits of a variance that is far larger than the others.
    """
    d, directions = len(at.R), at.R @ at.spread
    Z = jnp.tensordot(directions, found.gram[:d], (0, 0))
    S = jnp.tensordot(directions, Z[:, :d], (0, 1))
    t = (Z[:, d] - total(Z[:, :d] * found.mean[:, None], 1)) / found.noise**0.5
    V = triangular.solve(found.mean_factor, jnp.eye(d)) / found.noise**0.5
    SV = jnp.tensordot(V, Z[:, :d], (0, 1))
    B = t * t[:, None]
    if reml:
        B += total(SV[:, None] * SV[:, :, None], 0)
    return B, S, t, SV


def derivatives(x: Point, data: Groups, at: Frame, design: Design) -> tuple[Array, Point, Array]:
    """The evidence, its gradient and its Hessian, by a few matrix products."""
    found, (d, q) = population(x, data, at, design), at.spread.shape
    B, S, t, SV = _slope(found, at, design.reml)
    shape, slope = _shape(x, q, design), (B - S).sum(-1)
    moves = jax.vmap(lambda x: _shape(x, q, design))(jnp.eye(len(x)))
    changes = moves @ shape + shape @ moves  # of the covariance, for each entry of x

    over_groups = partial(jnp.tensordot, axes=(-1, -1))
    twice = -jnp.einsum("pij,jkli,qkl->pq", changes, over_groups(S, 2 * B - S), changes)
    twice += 2 * jnp.einsum("pia,ij,qja->pq", moves, slope, moves)
    # The best mean, its covariance and the best noise move with x too.
    shift = jnp.einsum("pij,aij->pa", changes, over_groups(SV, t))
    twice += 2 * shift @ shift.T
    if design.reml:
        sharpen = jnp.einsum("pij,aibj->pab", changes, over_groups(SV, SV))
        twice += jnp.einsum("pab,qab->pq", sharpen, sharpen)
    if data.noise is None:
        explained = jnp.tensordot(changes, t @ t.T)
        twice += jnp.outer(explained, explained) / (data.n.sum() - d * design.reml)
    return found.log_evidence, jnp.tensordot(changes, slope) / 2, twice / 2


def refined(data: Groups, at: Frame, design: Design) -> Frame:
    """The frame after one step of EM on its spread. EM finds the order of magnitude quickly."""
    design = design._replace(reml=False)
    x = jnp.asarray(start(design))
    B, S, *_ = _slope(population(x, data, at, design), at, reml=False)
    change = (B - S).sum(-1) / (data.n > 0).sum()
    second = 1.01 * jnp.eye(len(change)) + change  # a little more than 1 keeps it definite
    step = jnp.diag(second.diagonal() ** 0.5) if design.diagonal else triangular.cholesky(second).T
    return at._replace(spread=at.spread @ step)
