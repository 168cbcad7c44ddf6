"""The careful route to the triangular form: Householder reflections, at any rank.

LAPACK's QR leaves noise in the rows of undetermined columns and runs matrix by matrix on a GPU.
This one leaves those rows exactly zero, and is batched everywhere.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from . import dense
from .rows import Rows, fold
from .schedule import budget
from .triangle import Model, Rest, Triangle

# A column is dependent if less than this fraction of it is new. A stored summary is good to 2⁻⁴⁸.
RANK_TOLERANCE = 2.0**-43

MIN_LAPACK_FEATURES = 16
MIN_LAPACK_ROWS = 1024

Form = tuple[Float[Array, "D D+K"], Float[Array, " K"]]  # [R z] and rss


def by_householder(
    rows: Rows, rest: Rest | None, model: Model | None, cpu: bool, dtype: Any
) -> Triangle:
    """The triangular form. `dtype` is the one that its derivatives will be rounded to."""
    form = _reduce(rows, model, budget(cpu), float(jnp.finfo(dtype).eps))
    if rest is None:
        return form
    form = form._replace(y_norms=form.y_norms + rest.rss)
    if model is None:
        return form._replace(rss=form.rss + rest.rss, cross=form.cross + rest.cross)
    rss = (rest.rss - 2 * (model.mean * rest.cross).sum(0)) * model.sharpness**2
    cross = model.whitened().adjoint(rest.cross * model.sharpness)
    shift = dense.solve(invertible(form.R), cross, transposed=True)
    return form._replace(
        z=form.z + shift, rss=form.rss + rss - (shift * (2 * form.z + shift)).sum(0)
    )


def by_reflections(rows: Rows, model: Model) -> Triangle:
    """The form of an update by a few rows. It costs O(N D²), and so do its derivatives."""
    X, Y = rows.weighted()
    d = X.shape[1]
    form = _start(model, d, Y.shape[1])
    top, rss = _absorb(form, jnp.concatenate(_whiten(X, Y, model))) if len(X) else form
    return Triangle(top[:, :d], top[:, d:], rss, None, (X * X).sum(0), (Y * Y).sum(0))


def invertible(R: Float[Array, "D D"]) -> Float[Array, "D D"]:
    """R with 1 for each zero pivot. Solving with it sets the undetermined unknowns to 0."""
    return R + jnp.diag(R.diagonal() == 0)


def _whiten(X: Array, Y: Array, model: Model | None) -> tuple[Array, Array]:
    """The problem's columns, each laid out as a row so that sums run along memory."""
    if model is None:
        return X.T, Y.T
    return model.whitened().adjoint(X.T), ((Y - X @ model.mean) * model.sharpness).T


def _start(model: Model | None, d: int, k: int) -> Form:
    """The form before any rows."""
    if model is not None and model.factor is not None:
        return jnp.pad(model.factor, ((0, 0), (0, k))), jnp.zeros(k)
    ridge = jnp.zeros(d) if model is None else model.ridge
    return ridge[:, None] * jnp.eye(d, d + k), jnp.zeros(k)


def _absorb(form: Form, columns: Float[Array, "D+K N"]) -> Form:
    """Reflect N rows into the triangle [R z] in O(N D²), and add the squares that remain to rss."""
    top, rss = form
    d = len(top)
    negligible = RANK_TOLERANCE**2 * ((top * top).sum(0) + (columns * columns).sum(1))

    def reflect(columns: Array, step: tuple[Array, Array]) -> tuple[Array, Array]:
        j, row = step
        v = columns[j]
        dots = (columns * v).sum(1)
        skip = (row[j] == 0) & (dots[j] <= negligible[j])
        square = jnp.where(skip, 1, row[j] ** 2 + dots[j])
        if len(v) == 1:  # a Givens rotation, which compiles to half as many kernels
            inverse = lax.rsqrt(square)
            new = (row[j] * row + dots) * inverse
            left = (row[j] * columns - row[:, None] * v) * inverse
        else:
            pivot = jnp.sqrt(square)
            new = (row[j] * row + dots) / pivot
            left = columns - ((row + new) / (row[j] + pivot))[:, None] * v
        ahead = jnp.arange(len(columns))[:, None] > j
        return jnp.where(ahead, jnp.where(skip, columns, left), 0), jnp.where(skip, 0, new)

    columns, top = lax.scan(reflect, columns, (jnp.arange(d), top))
    return top, rss + (columns[d:] ** 2).sum(1)


@partial(jax.custom_jvp, nondiff_argnums=(2, 3))
def _reduce(rows: Rows, model: Model | None, room: int, eps: float) -> Triangle:
    (n, d), k = rows.X.shape, rows.Y.shape[1]
    # LAPACK is many times faster on a tall, wide matrix, so let it shorten that to a square first.
    tall = d >= MIN_LAPACK_FEATURES and k <= d and n >= MIN_LAPACK_ROWS + 4 * d

    def step(state: Any, X: Array, Y: Array) -> Any:
        so_far, x_norms, y_norms = state
        columns = jnp.concatenate(_whiten(X, Y, model))
        if tall:
            so_far = dense.triangularize(jnp.concatenate([so_far.T, columns], axis=1).T)
        else:
            so_far = _absorb(so_far, columns)
        return so_far, x_norms + (X * X).sum(0), y_norms + (Y * Y).sum(0)

    start = _start(model, d, k)
    state = jnp.zeros((d + k, d + k)) if tall else start, jnp.zeros(d), jnp.zeros(k)
    so_far, *norms = fold(step, state, rows, max(room // 4 // (d + k), 4 * d))
    top, rss = _absorb(start, so_far.T) if tall else so_far
    cross = jnp.zeros((d, k)) if model is None else None
    return Triangle(top[:, :d], top[:, d:], rss, cross, *norms)


@_reduce.defjvp
def _reduce_jvp(room: int, eps: float, primals: Any, tangents: Any) -> Any:
    """Move the form so that R'R = X'X, R'z + cross = X'Y and z'z + rss = diag(Y'Y) keep holding.

    With X = Q R and residuals e, that takes dR = Q'dX, dz = Q'dY, dcross = dX'e and drss = 2 e'dY,
    at any rank. `cross` exists because no dz can stand for dX'e when R is singular.
    """
    form, model = _reduce(*primals, room, eps), primals[1]
    (X, Y), (dX, dY) = jax.jvp(_columns, primals, tangents)
    R, determined = invertible(form.R), form.R.diagonal() != 0
    Q = jnp.where(determined[:, None], dense.solve(R, X, transposed=True), 0)
    Q = Q - _skew(Q, R, determined, model) @ Q
    e = Y - dense.solve(R, form.z).T @ X
    if model is None:
        Q, e = (differentiable_if(smooth(form, eps), a) for a in (Q, e))
    still = map(jnp.zeros_like, (form.x_norms, form.y_norms))
    change = Triangle(Q @ dX.T, Q @ dY.T, 2 * (e * dY).sum(1), dX @ e.T, *still)
    if model is None:
        return form, change

    # A proper posterior's R is invertible and used as a triangle. So let z stand for cross, and
    # rotate [R z] to keep it triangular.
    shift = dense.solve(R, change.cross, transposed=True)
    spin = jnp.tril(dense.solve(R, change.R.T, transposed=True).T, -1)
    spin = spin - spin.T
    return form, change._replace(
        R=jnp.triu(change.R - spin @ form.R),
        z=change.z + shift - spin @ form.z,
        rss=change.rss - 2 * (shift * form.z).sum(0),
        cross=None,
    )


def _columns(rows: Rows, model: Model | None) -> tuple[Array, Array]:
    """The whitened columns of all rows that can move, an earlier posterior's among them."""
    X, Y = _whiten(*rows.weighted(), model)
    if model is None or model.factor is None:
        return X, Y
    return jnp.hstack([X, model.factor.T]), jnp.pad(Y, ((0, 0), (0, len(X))))


def _skew(
    Q: Float[Array, "D N"],
    R: Float[Array, "D D"],
    determined: Bool[Array, " D"],
    model: Model | None,
) -> Float[Array, "D D"]:
    """How far rounding has left Q from orthonormal, or 0 if too far to mend in one step.

    Left in, it would square the condition number in the derivative of the mean.
    """
    if model is not None:
        Q = jnp.hstack([Q, dense.solve(R, jnp.diag(model.ridge), transposed=True)])
    skew = lax.stop_gradient(Q @ Q.T - jnp.diag(determined))
    return jnp.where(abs(skew).max() < 1e-6, skew, 0)


def smooth(form: Triangle, eps: float) -> Bool[Array, ""]:
    """Whether a summary has second derivatives. They grow with its condition number."""
    condition = form.x_norms @ dense.variances(invertible(form.R))
    return (form.R.diagonal() != 0).all() & (condition < (0.01 / eps) ** 2)


@jax.custom_jvp
def differentiable_if(smooth: Bool[Array, "..."], x: Float[Array, "..."]) -> Float[Array, "..."]:
    return x


differentiable_if.defjvps(None, lambda dx, x, smooth, _: dx * jnp.where(smooth, 1.0, jnp.nan))


def kink(R: Float[Array, "D D"], rows: Rows) -> Float[Array, ""]:
    """Zero, with a NaN derivative in X if R is singular.

    A change in X can then change the rank, which no triangular tangent can express. Changes in y,
    the weights, the prior and the noise cannot, and keep their derivatives.
    """
    X = rows._replace(weights=lax.stop_gradient(rows.weights)).weigh(rows.X)
    return _nan_slope((R.diagonal() == 0).any(), X)


@jax.custom_jvp
def _nan_slope(where: Bool[Array, ""], x: Float[Array, "..."]) -> Float[Array, ""]:
    # It must depend on both, or vmap would batch its tangent and not its value.
    return jnp.where(where, 0.0, 0 * x[:1, :1].sum())


_nan_slope.defjvps(None, lambda dx, _, where, x: dx.sum() * jnp.where(where, jnp.nan, 0.0))
