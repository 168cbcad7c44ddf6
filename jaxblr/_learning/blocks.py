"""A variance for each block of weights, by one Cholesky factor for each step of the search.

There may be thousands of weights, so unlike the other searches this one rotates no rows.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from .._linalg import triangular
from .._model.accuracy import RANK_TOLERANCE
from .._model.conditioning import Settings
from .._model.problem import Basis
from .._model.summary import Data, observations
from . import ascent, components, integrated, spectrum
from .ascent import Objective, Options, Summit
from .components import Terms
from .spectrum import Problem, or_one

# A variance of 0 is evaluated at this signal-to-noise ratio, where its derivative has digits left.
_LEAST_SIGNAL = 1e-7
_NOISE_FLOOR = 1e-11  # of an exact fit, relative to the variance of y
_STARTS = 1.0, 1e-3, 1e3  # the share of y's variance that each block has at first
_MAX_FEATURES_TO_RESTART = 500


def membership(
    basis: Basis, blocks: tuple[int, ...]
) -> tuple[Float[Array, "D P"], Bool[Array, ""]]:
    """Which block each proper column of the basis is in, and whether each is in only one."""
    member, proper = np.eye(max(blocks) + 1)[list(blocks)], ~basis.flat(len(blocks))[:, None]
    if basis.root is None:
        return jnp.asarray(member * proper), jnp.bool(True)
    # The entries of a row that are far below its largest are the rounding of zeros.
    sizes = abs(lax.stop_gradient(basis.root)) * proper.T
    touched = (sizes > 1e-9 * sizes.max(1, keepdims=True)).T @ member > 0
    return 1.0 * touched, (touched.sum(1) <= 1).all()


class Blocks(NamedTuple):
    """The problem, whose rows are not orthogonal here, and what its form needs beside it."""

    problem: Problem
    G: Float[Array, "D D"]
    member: Float[Array, "D P"]
    valid: Bool[Array, ""]


def reduce(data: Data, given: Settings, blocks: tuple[int, ...]) -> Blocks:
    at, (member, valid) = integrated.regression(data, given), membership(given.prior._basis, blocks)
    d, flat = len(blocks), given.prior._basis.flat(len(blocks))
    rows = spectrum.without(flat, jnp.column_stack([at.A, at.z]))[0]
    A, z = rows[:, :d], rows[:, d]
    A *= ~flat & (jnp.linalg.norm(A, axis=0) > RANK_TOLERANCE * jnp.linalg.norm(at.A, axis=0))
    x_unit, size = jnp.sqrt((A * A).sum(0) @ member), z @ z + at.rss
    member *= x_unit > 0
    x_unit, y_unit = or_one(x_unit), jnp.sqrt(or_one(size))
    A, rss = A * (member @ (1 / x_unit)), at.rss / y_unit**2
    exact, n = at.rss <= RANK_TOLERANCE**2 * at.size, jnp.maximum(at.n, 1)
    floor = jnp.where(exact, _NOISE_FLOOR, 1e-20 * rss) / n
    rest = floor, x_unit, y_unit, jnp.bool(True), jnp.ones(len(A)), jnp.float64(len(A))
    return Blocks(Problem(A, z / y_unit, rss, at.n, given.noise_dof, *rest), A.T @ A, member, valid)


def repeats(blocks: Blocks, data: Data, given: Settings, tolerance: float) -> Float[Array, ""]:
    """As `spectrum.repeats`. The rows are rotated for it only if y may be fitted exactly."""

    def count() -> Float[Array, ""]:
        problem = spectrum.reduce(observations(data), given.prior, None, True)[0]
        return spectrum.repeats(problem, tolerance)

    return lax.cond(blocks.problem.rss < spectrum.GAP**2, count, lambda: jnp.float64(0))


def _form(blocks: Blocks, problem: Problem, v: Float[Array, " P"], noise: Array) -> Terms:
    """In the whitened weights u, of whose precision the data give the share H."""
    v, eye, member = v + _LEAST_SIGNAL * noise, jnp.eye(len(blocks.G)), blocks.member
    z, spread = problem.z, jnp.sqrt(or_one(member @ v) / noise)
    R = triangular.cholesky(eye + spread * blocks.G * spread[:, None])
    root = triangular.solve(R, eye)
    H, u = eye - root @ root.T, root @ (spread * (z @ problem.A) @ root)
    e = z - problem.A @ (spread * u)
    squares, u, per_block = (e @ e + u @ u) / noise, u / jnp.sqrt(noise), member / v
    log_det = len(z) * jnp.log(noise) + 2 * jnp.log(R.diagonal()).sum()
    once = H.diagonal() @ per_block, (u * u) @ per_block
    pairs = (per_block.T @ M @ per_block for M in (H * H, u * H * u[:, None]))
    return components.with_noise(Terms(log_det, squares, *once, *pairs), v, noise, len(z))


def form(blocks: Blocks) -> components.Form:
    return partial(_form, blocks)


def search(blocks: Blocks, objective: Objective, as_given: Array, options: Options) -> Summit:
    """The best of several climbs. What cannot move keeps its value in `as_given`."""
    problem, p = blocks.problem, blocks.member.shape[1]
    size = problem.rss + problem.z @ problem.z
    noise = jnp.maximum((problem.rss + 0.1 * size) / jnp.maximum(problem.n, 1), problem.floor)

    def climb(best: Summit, share: Array) -> tuple[Summit, Any]:
        x = jnp.append(jnp.full(p, share * size / p), noise)
        found = ascent.maximise(objective, jnp.where(objective.movable, x, as_given), options)
        return ascent.choose((best.steps < 0) | found.beats(best), found, best), None

    starts = _STARTS if len(blocks.G) <= _MAX_FEATURES_TO_RESTART else _STARTS[:1]
    return lax.scan(climb, ascent.unvisited(as_given), jax.device_put(np.array(starts)))[0]
