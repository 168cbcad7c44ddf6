"""The evidence of one output as a function of variances.

Without the prior mean and the flat weights, y is a draw from N(0, C), or from a Student-t of that
scale, where C = A diag(v) A' + noise I. A point x holds the variances v, and then the noise.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from .._linalg.tiny import total
from .._model import student
from .ascent import Local, Point
from .spectrum import Problem, or_one


class Terms(NamedTuple):
    """With Cᵢ the derivative of C in the i-th of (v, noise)."""

    log_det: Float[Array, ""]
    squares: Float[Array, ""]  # y'C⁻¹y
    traces: Float[Array, " P"]  # tr C⁻¹Cᵢ
    fits: Float[Array, " P"]  # y'C⁻¹CᵢC⁻¹y
    trace_pairs: Float[Array, "P P"]  # tr C⁻¹CᵢC⁻¹Cⱼ
    fit_pairs: Float[Array, "P P"]  # y'C⁻¹CᵢC⁻¹CⱼC⁻¹y


# The terms within the rows of A, from the problem, v and the noise.
Form = Callable[[Problem, Array, Array], Terms]


def with_noise(t: Terms, v: Float[Array, " P"], noise: Array, rows: Any) -> Terms:
    """From the terms of the variances v alone, to those with the noise's entries too.

    C is linear in all the variances, so a term's entries, weighted by them, have a known sum.
    """

    def extended(a: Array, whole: Array) -> Array:
        return jnp.concatenate([a, (whole - total(a * v))[..., None] / noise], axis=-1)

    traces, fits = extended(t.traces, rows), extended(t.fits, t.squares)
    pairs = (extended(extended(a, b[:-1]).T, b) for a, b in zip(t[4:], (traces, fits)))
    return Terms(t.log_det, t.squares, traces, fits, *pairs)


def terms(form: Form, problem: Problem, x: Point) -> Terms:
    """Those of the form, with the dimensions that hold only noise."""
    noise, last = x[-1], jnp.arange(len(x)) == len(x) - 1
    once, twice = jnp.where(last, 1 / noise, 0), jnp.where(last & last[:, None], noise**-2, 0)
    m, q = problem.spare, problem.rss / noise
    rest = Terms(m * jnp.log(noise), q, m * once, q * once, m * twice, q * twice)
    return jax.tree.map(jnp.add, form(problem, x[:-1], noise), rest)


def value(problem: Problem, t: Terms) -> Float[Array, ""]:
    """The log evidence, up to a constant."""
    return student.log_density(t.squares, problem.n, problem.dof) - t.log_det / 2


def _weight(problem: Problem, t: Terms) -> Float[Array, ""]:
    return 1 / student.noise_ratio(t.squares, problem.n, problem.dof)


def growth(problem: Problem, t: Terms) -> Point:
    """The factors by which MacKay's fixed-point iteration multiplies the variances."""
    return _weight(problem, t) * t.fits / or_one(t.traces)


def evaluate(form: Form, problem: Problem, x: Point) -> Local:
    t = terms(form, problem, x)
    weight = _weight(problem, t)
    curvature, information = weight * t.fit_pairs - t.trace_pairs / 2, t.trace_pairs / 2
    information = information.at[-1, -1].add(jnp.maximum(-problem.spare, 0) / x[-1] ** 2)
    if problem.dof is not None:
        outer = lambda a: jnp.outer(a, a) / (2 * (student.finite(problem.dof) + problem.n))
        curvature -= outer(weight * t.fits)
        # Without the last factor, the information would be singular at dof 0.
        information -= outer(t.traces) * (1 - 1e-6)
    return Local(value(problem, t), (weight * t.fits - t.traces) / 2, curvature, information)
