"""The evidence as a function of variances.

Without the prior mean and the flat weights, an output is a draw from N(0, C), or from a Student-t
of that scale, where C = A diag(v) A' + noise I. A point x holds the variances v, which the outputs
share, and then the noise of each output.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from .._linalg.tiny import total
from .._model import student
from .._model.accuracy import RANK_TOLERANCE
from .._model.prior import Prior
from .._model.summary import Observations
from .ascent import Local, Point
from .rotation import orthogonalise

# Where the evidence keeps rising as the noise shrinks, its SD stops at this fraction of |y|.
NOISE_FLOOR = 1e-8


class Problem(NamedTuple):
    """The data in orthogonal rows, and in units that bring A and y near 1."""

    A: Float[Array, "R D"]
    Z: Float[Array, "K R"]  # 0 where the row of A is
    rss: Float[Array, " K"]  # the squares that no weights can explain
    n: Float[Array, ""]  # rows less flat weights
    dof: Float[Array, ""] | None
    floor: Float[Array, " K"]  # of the noise
    x_unit: Float[Array, " #D"]
    y_unit: Float[Array, ""]
    resolved: Bool[Array, ""]
    spectrum: Float[Array, " R"]  # the eigenvalues of A A'
    rank: Float[Array, ""]

    @property
    def spare(self) -> Float[Array, ""]:
        """The number of dimensions that hold only noise. Forgetting can make it negative."""
        return self.n - self.rank

    @property
    def least_squares(self) -> Float[Array, ""]:
        """The variance of the least-squares weights, which collinear columns make huge."""
        squares = jnp.where(self.spectrum > 0, self.Z**2 / self.spectrum, 0)
        return total(squares.mean(0)) / jnp.maximum(self.rank, 1)


def reduce(source: Observations, prior: Prior, dof: Array | None, each_column: bool) -> Problem:
    X, Y = source.rows.weighted()
    d = X.shape[1]
    basis, flat = prior._basis, prior._basis.flat(d)
    A, Z = basis.adjoint(X.T).T, Y - X @ jnp.broadcast_to(prior.mean.T, (Y.shape[1], d)).T
    rss = source.rss
    size, norms = jnp.maximum(total(Y * Y, 0), total(Z * Z, 0)) + rss, total(A * A, 0) ** 0.5

    rows = without(flat, jnp.hstack([A, Z]))
    left = total(rows[:, :d] ** 2, 0) ** 0.5
    useful = ~flat & (left > RANK_TOLERANCE * norms)
    left, norms = jnp.where(useful, left, 0), jnp.where(useful, norms, 0)
    x_unit, y_unit = or_one(left if each_column else left.max()[None]), or_one(size.max()) ** 0.5
    rows = jnp.hstack([jnp.where(useful, rows[:, :d] / x_unit, 0), rows[:, d:] / y_unit])
    rows, resolved = orthogonalise(rows, norms / x_unit)

    A, Z, size = rows[:, :d], rows[:, d:].T, or_one(size / y_unit**2)
    spectrum = total(A * A)
    live, rank = spectrum > 0, total(1.0 * (spectrum > 0))
    rss = rss / y_unit**2 + total(jnp.where(live, 0, Z * Z))
    n = source.n - flat.sum()
    exact = rss <= RANK_TOLERANCE**2 * size
    floor = jnp.where(exact | (n <= rank), NOISE_FLOOR**2 * size, 1e-20 * rss / n)
    Z, rss = jnp.where(live, Z, 0), jnp.where(exact, 0, rss)
    return Problem(A, Z, rss, n, dof, floor, x_unit, y_unit, resolved, spectrum, rank)


def or_one(a: Float[Array, "..."]) -> Float[Array, "..."]:
    return jnp.where(a == 0, 1.0, a)


def without(flat: Bool[Array, " D"], rows: Float[Array, "R D+K"]) -> Float[Array, "R D+K"]:
    """Project the flat columns out of all columns, which integrates their weights out."""

    def project(state: tuple[Array, Array]) -> tuple[Array, Array]:
        pending, rows = state
        j = pending.argmax()
        dots = total(rows[:, j, None] * rows, 0)
        return pending.at[j].set(False), rows - rows[:, j, None] * dots / or_one(dots[j])

    return lax.while_loop(lambda state: state[0].any(), project, (flat, rows))[1]


class Terms(NamedTuple):
    """For one output, with Cᵢ the derivative of C in the i-th of (v, noise)."""

    log_det: Float[Array, ""]
    squares: Float[Array, ""]  # y'C⁻¹y
    traces: Float[Array, " P"]  # tr C⁻¹Cᵢ
    fits: Float[Array, " P"]  # y'C⁻¹CᵢC⁻¹y
    trace_pairs: Float[Array, "P P"]  # tr C⁻¹CᵢC⁻¹Cⱼ
    fit_pairs: Float[Array, "P P"]  # y'C⁻¹CᵢC⁻¹CⱼC⁻¹y


# The terms within the rows of A, from the problem, v, and one output's noise and row of Z.
Form = Callable[[Problem, Array, Array, Array], Terms]


def with_noise(t: Terms, v: Float[Array, " P"], noise: Array, rows: Any) -> Terms:
    """From the terms of the variances v alone, to those with the noise's entries too.

    C is linear in all the variances, so a term's entries, weighted by them, have a known sum.
    """

    def extended(a: Array, whole: Array) -> Array:
        return jnp.concatenate([a, (whole - total(a * v))[..., None] / noise], axis=-1)

    traces, fits = extended(t.traces, rows), extended(t.fits, t.squares)
    pairs = (extended(extended(a, b[:-1]).T, b) for a, b in zip(t[4:], (traces, fits)))
    return Terms(t.log_det, t.squares, traces, fits, *pairs)


def terms(form: Form, problem: Problem, v: Array, noise: Float[Array, " K"]) -> Terms:
    """The terms of each output, with the dimensions that hold only noise."""

    def one(noise: Array, z: Array, rss: Array) -> Terms:
        last = jnp.arange(len(v) + 1) == len(v)
        once, twice = jnp.where(last, 1 / noise, 0), jnp.where(last & last[:, None], noise**-2, 0)
        m, q = problem.spare, rss / noise
        rest = Terms(m * jnp.log(noise), q, m * once, q * once, m * twice, q * twice)
        return jax.tree.map(jnp.add, form(problem, v, noise, z), rest)

    return jax.vmap(one)(noise, problem.Z, problem.rss)


def values(problem: Problem, t: Terms) -> Float[Array, " K"]:
    """The log evidence of each output, up to a constant."""
    return student.log_density(t.squares, problem.n, problem.dof) - t.log_det / 2


def _weight(problem: Problem, t: Terms) -> Float[Array, " K"]:
    return 1 / student.noise_ratio(t.squares, problem.n, problem.dof)


def growth(problem: Problem, t: Terms) -> tuple[Array, Float[Array, " K"]]:
    """The factors by which MacKay's fixed-point iteration multiplies v and the noise."""
    fits, traces = _weight(problem, t)[:, None] * t.fits, t.traces
    return fits[:, :-1].sum(0) / or_one(traces[:, :-1].sum(0)), fits[:, -1] / traces[:, -1]


def evaluate(form: Form, problem: Problem, x: Point) -> Local:
    k = len(problem.rss)
    t = terms(form, problem, x[:-k], x[-k:])
    weight = _weight(problem, t)[:, None]
    gradient = (weight * t.fits - t.traces) / 2
    curvature, information = weight[..., None] * t.fit_pairs - t.trace_pairs / 2, t.trace_pairs / 2
    information = information.at[:, -1, -1].add(jnp.maximum(-problem.spare, 0) / x[-k:] ** 2)
    if problem.dof is not None:
        outer = lambda a: (
            a[:, None] * a[..., None] / (2 * (student.finite(problem.dof) + problem.n))
        )
        curvature -= outer(weight * t.fits)
        # Without the last factor, the information would be singular at dof 0.
        information -= outer(t.traces) * (1 - 1e-6)
    gradient = jnp.concatenate([gradient[:, :-1].sum(0), gradient[:, -1]])
    return Local(values(problem, t).sum(), gradient, _joined(curvature), _joined(information))


def _joined(M: Float[Array, "K P P"]) -> Any:
    if len(M) == 1:
        return M[0]
    edge = M[:, -1, :-1]
    return jnp.block([[M[:, :-1, :-1].sum(0), edge.T], [edge, jnp.diag(M[:, -1, -1])]])
