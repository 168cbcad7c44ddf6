"""The triangular form of stacked rows by Householder reflections, at any rank.

LAPACK's QR leaves rounding noise in the rows of undetermined columns, and on a GPU it runs one
matrix at a time. This one leaves those rows exactly zero, and is batched everywhere.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from .._base.rows import Rows
from . import lapack
from .gram import by_outputs, fold
from .triangular import solve, upper_half

MIN_LAPACK_FEATURES = 16
MIN_LAPACK_ROWS = 1024
_MIN_PROJECTED = 48  # outputs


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
    transform: Callable[..., tuple[Array, Array]] = lambda X, Y: (X, Y),
    *per_output: Array,
) -> Triangle:
    """The form of the transformed rows stacked under the triangle `start`, in O(N D²).

    A column counts as dependent if less than the fraction `tolerance` of it is new. The transform
    gets some of the rows of X and Y, and the same outputs' columns of each array in `per_output`.
    """

    def of_outputs(y: Array, *parts: Array) -> tuple[tuple[Array, ...], tuple[Array, ...]]:
        form = _triangularize(
            rows._replace(y=y), start, tolerance, lambda X, Y: transform(X, Y, *parts)
        )
        return (form.R, form.x_norms, jnp.asarray(form.dropped)), (form.z, form.rss, form.y_norms)

    (R, x_norms, dropped), (z, rss, y_norms) = by_outputs(of_outputs, rows, *per_output)
    return Triangle(R, z, rss, x_norms, y_norms, dropped)


def _triangularize(
    rows: Rows,
    start: Float[Array, "D D"],
    tolerance: float,
    transform: Callable[[Array, Array], tuple[Array, Array]],
) -> Triangle:
    n, d, k = rows.sizes
    # LAPACK is many times faster on a tall, wide matrix, so let it shorten that to a square first.
    tall = d >= MIN_LAPACK_FEATURES and k <= d and n >= MIN_LAPACK_ROWS + 4 * d

    def step(state: tuple[Triangle, Array], X: Array, Y: Array) -> tuple[Triangle, Array]:
        form, square = state
        form = form._replace(
            x_norms=form.x_norms + (X * X).sum(0), y_norms=form.y_norms + (Y * Y).sum(0)
        )
        X, Y = transform(X, Y)
        if k >= max(_MIN_PROJECTED, 2 * d):
            return _projected(form, X, Y, tolerance), square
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


class _Reflection(NamedTuple):
    """It moves a column's part v into the triangle, where `old` becomes `pivot`."""

    v: Float[Array, " N"]
    old: Float[Array, ""]
    pivot: Float[Array, ""]
    dependent: Bool[Array, ""]  # if so, the part is dropped instead
    dropped: Float[Array, ""]


def _reflected(
    top: Float[Array, "D C"], columns: Float[Array, "C N"], tolerance: float
) -> tuple[Float[Array, "C N"], tuple[Float[Array, "D C"], _Reflection]]:
    """What D reflections leave of the columns, the new top rows, and the reflections."""
    norms = (top * top).sum(0) + (columns * columns).sum(1)

    def reflect(
        columns: Array, step: tuple[Array, Array]
    ) -> tuple[Array, tuple[Array, _Reflection]]:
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
        reflection = _Reflection(v, row[j], pivot, dependent, dropped)
        return columns, (jnp.where(dependent, 0, new), reflection)

    return lax.scan(reflect, columns, (jnp.arange(len(top)), top))


def _absorb(form: Triangle, block: Float[Array, "N D+K"], tolerance: float) -> Triangle:
    """Reflect a block of rows into the triangle, and add the squares that remain to rss."""
    d = len(form.R)
    columns, (top, reflections) = _reflected(jnp.hstack([form.R, form.z]), block.T, tolerance)
    rss, dropped = form.rss + (columns[d:] ** 2).sum(1), form.dropped + reflections.dropped.sum()
    return form._replace(R=top[:, :d], z=top[:, d:], rss=rss, dropped=dropped)


def _projected(
    form: Triangle, X: Float[Array, "N D"], Y: Float[Array, "N K"], tolerance: float
) -> Triangle:
    """`_absorb` for many outputs, which then need only matrix products.

    Undoing the reflections of X gives the orthonormal columns Q with [old R; X] = Q R.
    """
    R, reflections = _reflected(form.R, X.T, tolerance)[1]

    def undo(columns: Array, step: tuple[Array, _Reflection]) -> tuple[Array, Array]:
        after, (v, old, pivot, dependent, _) = step
        before = (old * after - (columns * v).sum(1)) / pivot
        undone = columns + ((before + after) / (old + pivot))[:, None] * v
        return jnp.where(dependent, columns, undone), jnp.where(dependent, after, before)

    steps = jnp.eye(len(R)), reflections
    columns, top = lax.scan(undo, jnp.zeros_like(X.T), steps, reverse=True)
    z = top.T @ form.z + columns @ Y
    # The barrier keeps XLA from fusing these products with their sums, which it can get wrong.
    residuals = lax.optimization_barrier((form.z - top @ z, Y - columns.T @ z))
    rss = form.rss + sum((e * e).sum(0) for e in residuals)
    return form._replace(R=R, z=z, rss=rss, dropped=form.dropped + reflections.dropped.sum())
