"""The evidence of one output as a function of variances.

Without the prior mean and the flat weights, y is a draw from N(0, C), or from a Student-t of that
scale, where C = A diag(v) A' + noise I. A point x holds the variances v, and then the noise.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from .._linalg.tiny import total
from .._model import student
from .ascent import Local, Point
from .spectrum import Reduced, or_one


class Parts(NamedTuple):
    """With Cᵢ the derivative of C in the i-th of (v, noise)."""

    log_det: Float[Array, ""]
    squares: Float[Array, ""]  # y'C⁻¹y
    traces: Float[Array, " P"]  # tr C⁻¹Cᵢ
    fits: Float[Array, " P"]  # y'C⁻¹CᵢC⁻¹y
    trace_pairs: Float[Array, "P P"]  # tr C⁻¹CᵢC⁻¹Cⱼ
    fit_pairs: Float[Array, "P P"]  # y'C⁻¹CᵢC⁻¹CⱼC⁻¹y


# The parts within the rows of A, from the problem, v and the noise.
Form = Callable[[Reduced, Array, Array], Parts]


def with_noise(t: Parts, v: Float[Array, " P"], noise: Array, rows: Array | int) -> Parts:
    """From the parts of the variances v alone, to those with the noise's entries too.

    C is linear in all the variances, so a part's entries, weighted by them, have a known sum.
    """

    def extended(a: Array, whole: Array | int) -> Array:
        return jnp.concatenate([a, (whole - total(a * v))[..., None] / noise], axis=-1)

    traces, fits = extended(t.traces, rows), extended(t.fits, t.squares)
    paired = lambda pairs, singles: extended(extended(pairs, singles[:-1]).T, singles)
    trace_pairs, fit_pairs = paired(t.trace_pairs, traces), paired(t.fit_pairs, fits)
    return Parts(t.log_det, t.squares, traces, fits, trace_pairs, fit_pairs)


def parts(form: Form, reduced: Reduced, x: Point) -> Parts:
    """Those of the form, with the dimensions that hold only noise."""
    noise, last = x[-1], jnp.arange(len(x)) == len(x) - 1
    once, twice = jnp.where(last, 1 / noise, 0), jnp.where(last & last[:, None], noise**-2, 0)
    m, q = reduced.spare, reduced.rss / noise
    rest = Parts(m * jnp.log(noise), q, m * once, q * once, m * twice, q * twice)
    return jax.tree.map(jnp.add, form(reduced, x[:-1], noise), rest)


def value(reduced: Reduced, t: Parts) -> Float[Array, ""]:
    """The log evidence, up to a constant."""
    return student.log_density(t.squares, reduced.n, reduced.dof) - t.log_det / 2


def _weight(reduced: Reduced, t: Parts) -> Float[Array, ""]:
    return 1 / student.noise_ratio(t.squares, reduced.n, reduced.dof)


def growth(reduced: Reduced, t: Parts) -> Point:
    """The factors by which MacKay's fixed-point iteration multiplies the variances."""
    return _weight(reduced, t) * t.fits / or_one(t.traces)


def evaluate(form: Form, reduced: Reduced, x: Point) -> Local:
    t = parts(form, reduced, x)
    weight = _weight(reduced, t)
    curvature, information = weight * t.fit_pairs - t.trace_pairs / 2, t.trace_pairs / 2
    information = information.at[-1, -1].add(jnp.maximum(-reduced.spare, 0) / x[-1] ** 2)
    if reduced.dof is not None:
        outer = lambda a: jnp.outer(a, a) / (2 * (student.finite(reduced.dof) + reduced.n))
        curvature -= outer(weight * t.fits)
        # Without the last factor, the information would be singular at dof 0.
        information -= outer(t.traces) * (1 - 1e-6)
    return Local(value(reduced, t), (weight * t.fits - t.traces) / 2, curvature, information)
