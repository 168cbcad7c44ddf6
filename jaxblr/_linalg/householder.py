"""The triangular form of stacked rows by Householder reflections, at any rank.

LAPACK's QR leaves rounding noise in the rows of undetermined columns, and on a GPU it runs one
matrix at a time. This one leaves those rows exactly zero, and is batched everywhere.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from .._base.rows import Rows
from . import lapack
from .gram import fold
from .triangular import solve, upper_half

MIN_LAPACK_FEATURES = 16
MIN_LAPACK_ROWS = 1024


class Triangle(NamedTuple):
    """Rows [X Y] reduced to |Y - X u|² = |z - R u|² + rss, with R upper triangular."""

    R: Float[Array, "D D"]
    z: Float[Array, "D K"]
    rss: Float[Array, " K"]
    x_norms: Float[Array, " D"]  # the squared norms of the columns of X, as they were given
    y_norms: Float[Array, " K"]
    # The sum of the squared fractions that were dropped from columns that counted as dependent.
    dropped: Float[Array, ""] | float = 0.0


def triangularize(
    rows: Rows,
    start: Float[Array, "D D"],
    tolerance: float,
    transform: Callable[[Array, Array], tuple[Array, Array]] = lambda X, Y: (X, Y),
) -> Triangle:
    """The form of the transformed rows stacked under the triangle `start`, in O(N D²).

    A column counts as dependent if less than the fraction `tolerance` of it is new.
    """
    n, d, k = rows.sizes
    # LAPACK is many times faster on a tall, wide matrix, so let it shorten that to a square first.
    tall = d >= MIN_LAPACK_FEATURES and k <= d and n >= MIN_LAPACK_ROWS + 4 * d

    def step(state: tuple[Triangle, Array], X: Array, Y: Array) -> tuple[Triangle, Array]:
        form, square = state
        form = form._replace(
            x_norms=form.x_norms + (X * X).sum(0), y_norms=form.y_norms + (Y * Y).sum(0)
        )
        X, Y = transform(X, Y)
        if not tall:
            return _absorb(form, jnp.hstack([X, Y]), tolerance), square
        if k > 1:  # LAPACK reflects outputs into each other. Their norms still tell of a bad one
            Y = jnp.where(jnp.isfinite(Y), Y, 0)
        return form, lapack.triangularize(jnp.vstack([square, jnp.hstack([X, Y])]))

    zeros = map(jnp.zeros, [(d, k), k, d, k, ()])
    state = Triangle(start, *zeros), jnp.zeros((d + k, d + k) if tall else ())
    form, square = fold(step, state, rows)
    return _absorb(form, square, tolerance) if tall else form


@jax.custom_jvp
def full_rank(Z: Float[Array, "N D"]) -> Float[Array, "D D"]:
    """The triangular R with R'R = Z'Z, for independent columns. It has derivatives."""
    d = Z.shape[1]
    return triangularize(Rows(Z, Z[:, :0]), jnp.zeros((d, d)), 0.0).R


@full_rank.defjvp
def _full_rank_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    R = full_rank(*primals)
    Q, dQ = (solve(R, Z.T, transposed=True) for Z in (*primals, *tangents))
    return R, upper_half(Q @ dQ.T + dQ @ Q.T) @ R


def widening(P: Float[Array, "D M"]) -> Float[Array, "D D"]:
    """The upper triangular U with U U' = I + P P'. Reversed, it is a QR's factor.

    If R is the factor of a precision and P = R B, then U⁻¹R is that of the covariance plus B B'.
    """
    return full_rank(jnp.vstack([jnp.eye(len(P)), P[::-1].T])).T[::-1, ::-1]


def _absorb(form: Triangle, block: Float[Array, "N D+K"], tolerance: float) -> Triangle:
    """Reflect a block of rows into the triangle, and add the squares that remain to rss."""
    d, top, columns = len(form.R), jnp.hstack([form.R, form.z]), block.T
    norms = (top * top).sum(0) + (columns * columns).sum(1)

    def reflect(columns: Array, step: tuple[Array, Array]) -> tuple[Array, Any]:
        j, row = step
        v = columns[j]
        dots = (columns * v).sum(1)
        dependent = (row[j] == 0) & (dots[j] <= tolerance**2 * norms[j])
        pivot = jnp.sqrt(row[j] ** 2 + dots[j])
        new = (row[j] * row + dots) / pivot
        left = columns - ((row + new) / (row[j] + pivot))[:, None] * v
        ahead = jnp.arange(len(columns))[:, None] > j
        columns = jnp.where(ahead, jnp.where(dependent, columns, left), 0)
        dropped = jnp.where(dependent & (dots[j] > 0), dots[j] / norms[j], 0)
        return columns, (jnp.where(dependent, 0, new), dropped)

    columns, (top, dropped) = lax.scan(reflect, columns, (jnp.arange(d), top))
    rss, dropped = form.rss + (columns[d:] ** 2).sum(1), form.dropped + dropped.sum()
    return form._replace(R=top[:, :d], z=top[:, d:], rss=rss, dropped=dropped)
