"""The evidence of correlated outputs, as a function of one ratio of signal to noise.

The weights have the prior covariance t T T' times that of the noise. Given the ratio t, the noise's
covariance has a closed form. The values at every t come from one rotation of the rows. That has no
derivative, so derivatives come from a whole fit at each t.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float

from .._base.pair import Precise, pair_type
from .._linalg import lapack, triangular
from .._model import accuracy, correlated, matrix_t, rotation, student
from .._model import outputs as by_output
from .._model.accuracy import RANK_TOLERANCE
from .._model.conditioning import Settings
from .._model.correlated_summary import CorrelatedSummary
from .._model.prior import Prior
from .._model.summary import sizes
from . import spectrum
from .scale_mixture import GRID
from .single import Task
from .spectrum import NOISE_FLOOR, or_one

Number = Float[Array, ""]
Nodes = Float[Array, " M"]

_AT_ONCE = 16  # nodes, each of which takes (D + K) K numbers


class Regression(NamedTuple):
    """With w = mean + T u units, the residuals are (Z - A u) units. A's last K rows are zeros."""

    A: Float[Array, "D+K D"]
    Z: Float[Array, "D+K K"]
    n: Number  # rows less flat weights
    dof: Number  # of the guess at the noise: 0 if there is none
    units: Float[Array, " K"]
    sizes: Float[Array, " K"]  # the norms of the terms that cancel in the residuals


def regression(summary: CorrelatedSummary, given: Settings, task: Task) -> Regression:
    """T is the first output's basis, and the units are the guessed noises or the priors' sizes."""
    (_, d, k), basis = sizes((summary,)), by_output.of_prior(given.prior, 0)._basis
    X, Y = summary._joint._R[:, :d], summary._joint._R[:, d:]
    units = prior_sizes(given.prior, k) if task.learn_noise else jnp.broadcast_to(given.sigma, k)
    Y, Z = Y / units, (Y - X @ jnp.broadcast_to(given.prior.mean.T, (k, d)).T) / units
    norms = jnp.maximum(*(jnp.linalg.norm(lax.stop_gradient(a), axis=0) for a in (Y, Z)))
    dof = jnp.zeros(()) if task.learn_noise else given.noise_dof
    assert dof is not None  # a given noise is only a guess here
    n = summary._count - basis.flat(d).sum()
    return Regression(basis.adjoint(X.T).T, Z, n, dof, units, or_one(norms))


def prior_sizes(prior: Prior, k: int) -> Float[Array, " K"]:
    """Each output's prior scales over those of the first."""
    if not prior._per_output:
        return jnp.ones(k)
    totals = jnp.where(prior._scale == jnp.inf, 0, prior._scale).sum(0)
    return or_one(totals) / or_one(totals[0])


class Held(NamedTuple):
    """What the rotation finds, and the derivatives hold still."""

    rank: Precise
    repeats: Precise  # see `spectrum.repeats`
    floors: Precise  # (K,): over `sizes`, the least norm of each output's residuals


def held_type(k: int, dtype: DTypeLike) -> Held:
    return Held(pair_type((), dtype), pair_type((), dtype), pair_type((k,), dtype))


class Rotated(NamedTuple):
    """The regression without its flat weights, in orthogonal rows."""

    A: Float[Array, "D D"]
    Z: Float[Array, "D K"]
    spectrum: Float[Array, " D"]
    rest: Float[Array, "K K"]  # the rows that no weights can explain
    flat_rows: Float[Array, "D D+K"]  # those that determine the flat weights
    resolved: Bool[Array, ""]


def rotate(
    r: Regression, flat: Bool[Array, " D"], task: Task, dtype: DTypeLike
) -> tuple[Rotated, Held]:
    d, norms = len(flat), jnp.linalg.norm(r.A, axis=0)
    rows, flat_rows = spectrum.without(flat, jnp.hstack([r.A, r.Z])[:d])
    left = jnp.linalg.norm(rows[:, :d], axis=0)
    useful = ~flat & (left > RANK_TOLERANCE * norms)
    unit = or_one(jnp.where(useful, left, 0).max())
    rows = jnp.hstack([jnp.where(useful, rows[:, :d] / unit, 0), rows[:, d:]])
    rows, resolved = rotation.orthogonalise(rows, jnp.where(useful, norms / unit, 0))
    A, Z, e = rows[:, :d], rows[:, d:], (rows[:, :d] ** 2).sum(1)

    # A direction is a repeat only if every output vanishes in it.
    squares = (Z / r.sizes) ** 2
    rss = ((r.Z[d:] / r.sizes) ** 2).sum(0) + jnp.where(e[:, None] > 0, 0, squares).sum(0)
    z = jnp.sqrt(squares.mean(1))
    whole = spectrum.of_rows(A, e, z, rss.mean(), r.n, None, unit[None], jnp.ones(()), resolved)
    repeats = spectrum.repeats(whole, spectrum.rounding(dtype))
    repeats = repeats if task.learn_noise else jnp.zeros(())
    exact = (rss <= RANK_TOLERANCE**2) & (r.n - repeats > whole.rank)
    floors = jnp.where(exact, jnp.sqrt(abs(r.n)) * NOISE_FLOOR, accuracy.EPS)
    rotated = Rotated(A * unit, Z, e * unit**2, r.Z[d:], flat_rows, resolved)
    return rotated, Held(whole.rank, repeats, floors)


def triangle(Z: Float[Array, "N K"]) -> Float[Array, "K K"]:
    """`householder.full_rank` by LAPACK, which is faster, and has no derivative."""
    R = lapack.triangularize(lax.stop_gradient(Z))
    return jnp.where(R.diagonal()[:, None] < 0, -R, R)


def moving_triangle(Z: Float[Array, "N K"]) -> Float[Array, "K K"]:
    return correlated.moving_triangle(Z, triangle(Z))


class Fit(NamedTuple):
    """The fit at one ratio."""

    log_det: Number  # of the rows' covariance over the noise
    U: Float[Array, "K K"]  # as in `_model/correlated.py`
    rss: Float[Array, " K"]


def guess_rows(r: Regression, held: Held) -> Float[Array, "K K"]:
    """The rows that stand for the guess at the noise, and for its floor."""
    return jnp.diag(jnp.sqrt(student.finite(r.dof) + (held.floors * r.sizes) ** 2))


def rotated_fit(
    rotated: Rotated, guess: Array, t: Number, reduce: Callable[[Array], Array] = triangle
) -> Fit:
    growth = 1 + t * rotated.spectrum
    residuals = jnp.vstack([rotated.Z * lax.rsqrt(growth)[:, None], rotated.rest])
    U = reduce(jnp.vstack([guess, residuals]))
    return Fit(jnp.log(growth).sum(), U, (residuals**2).sum(0))


def whole_fit(
    r: Regression, flat: Bool[Array, " D"], held: Held, x: Number
) -> tuple[Fit, Float[Array, "D D"], Float[Array, "D K"]]:
    """Also the factor of the precision of u, and its mean."""
    d, ridge = len(flat), jnp.diag(jnp.where(flat, 0, jnp.exp(-x / 2)))
    rows = jnp.vstack([jnp.pad(ridge, ((0, 0), (0, len(r.units)))), jnp.hstack([r.A, r.Z])])
    R = moving_triangle(jnp.vstack([rows, jnp.pad(guess_rows(r, held), ((0, 0), (d, 0)))]))
    u = triangular.solve(R[:d, :d], R[:d, d:])
    rss = ((rows[:, d:] - rows[:, :d] @ u) ** 2).sum(0)
    log_det = 2 * jnp.log(R.diagonal()[:d]).sum() + (d - flat.sum()) * x
    return Fit(log_det, R[d:, d:], rss), R[:d, :d], u


def log_evidence_at(
    task: Task, n: Number, dof: Number, t: Number, fitted: Fit
) -> tuple[Number, Float[Array, "K K"]]:
    """The log evidence of n rows up to a constant, and a root of the noise's scale matrix.

    An unknown covariance is at its best value. That is also its integral under Jeffreys' prior.
    """
    log_det, U, rss = fitted
    k, root = len(U), U * lax.rsqrt(student.finite(dof) + n)
    density = -n * jnp.log(U.diagonal()).sum()
    if not task.learn_noise:
        guessed = matrix_t.log_density(U, rss, n, jnp.where(dof > 0, dof, 1))
        density = jnp.where(dof > 0, guessed, density)
    elif task.scale_mode == "fixed":
        # The covariance keeps its best shape, at the size that holds the geometric mean of the
        # outputs' prior scales.
        log_excess = jnp.log(t * (root**2).sum(0)).mean()
        density += k * n * (log_excess - jnp.exp(log_excess)) / 2
        root *= jnp.exp(-log_excess / 2)
    return density - k * log_det / 2, root


def each_node(function: Callable[[Number], Array | tuple], x: Nodes) -> Array | tuple:
    return lax.map(function, x, batch_size=_AT_ONCE)


def chunk(room: int, summary: CorrelatedSummary, *_: object, **__: object) -> int:
    d, k = sizes((summary,))[1:]
    return room // (GRID.nodes * (d + k) ** 2)
