"""How a solution and a summary move with their inputs. No factorisation is differentiated.

Each rule is written in terms of the operation's own results, so JAX gets reverse mode by
transposing it, and higher derivatives by differentiating it again.
"""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float

from .._base.rows import Rows
from .._base.status import nan_unless
from .._linalg.residuals import residuals, times_by_group
from .._linalg.tiny import inner
from .._linalg.triangular import cholesky, determined, invertible, solve, upper_half
from . import accuracy
from .problem import Problem

Share = Float[Array, "N 1"] | None  # see `_awakened`
_SolutionInputs = tuple[Problem, Share, Array, Array, Array, Array | None]
_SummaryInputs = tuple[Array, Array, Share, Array, Array, Array, Array | None]

_REFINEMENTS = 2  # each one shrinks the rounding error by the factor eps * condition number


def _awakened(rows: Rows, defined: Callable[[], Array]) -> tuple[Rows, Share]:
    """The rows with the weight 1 in place of 0, and the share of that weight which each row has.

    Rows are scaled by the roots of their weights, and a root has no derivative at 0. So the rules
    take a dormant row unscaled, and multiply its terms by its share, which is 0 but moves.
    `defined()` says which rows can be woken. The others get a NaN derivative.
    """
    if rows.weights is None or not jnp.issubdtype(rows.weights.dtype, jnp.floating):
        return rows, None
    dormant = rows.dormant()
    weights = differentiable_if(defined() | ~dormant, rows.weights)
    share = jnp.where(dormant, weights.astype(jnp.float64), 1)[:, None]
    return rows._replace(weights=jnp.where(dormant, 1, weights)), share


def _shared(share: Share, a: Float[Array, "N M"]) -> Float[Array, "N M"]:
    return a if share is None else share * a


def _change(share: Share, d_share: Share, a: Float[Array, "N M"], da: Array) -> Float[Array, "N M"]:
    """The change of a that moves a' diag(share) a as much as those of a and of the shares do."""
    return da if share is None or d_share is None else share * da + d_share * a / 2


def solution(
    problem: Problem, R: Array, u: Array, rss: Array, squared: bool = False
) -> tuple[Array, Array, Array]:
    """Return a problem's solution, with its derivative in the problem.

    The `squared` rule makes fewer passes over the rows. `accuracy.may_square` says when it holds.
    """
    rows = problem.rows
    # If R is singular, a change of X can change its rank, which no triangular tangent expresses.
    # So can a weight that leaves 0. Changes of anything else cannot, and keep their derivatives.
    if jnp.issubdtype(rows.X.dtype, jnp.floating):
        defined = determined(R).all() | ~rows.live()[:, None]
        rows = rows._replace(X=differentiable_if(defined, rows.X))
    rows, share = _awakened(rows, lambda: determined(R).all())
    if share is not None:  # the prior's rows follow those of the data
        share = jnp.pad(share, ((0, len(R)), (0, 0)), constant_values=1)
    e = None if squared else residuals(rows, problem.mean + problem.basis.apply(u))
    problem = problem._replace(rows=Rows(*rows.weighted()), P=problem.prior_factor())
    return _solution(problem, share, R, u, rss, e)


@jax.custom_jvp
def _solution(
    problem: Problem, share: Share, R: Array, u: Array, rss: Array, e: Array | None
) -> tuple[Array, Array, Array]:
    return R, u, rss


@_solution.defjvp
def _solution_rule(
    primals: _SolutionInputs, tangents: _SolutionInputs
) -> tuple[tuple[Array, Array, Array], tuple[Array, Array, Array]]:
    """With Z the stacked rows and r the residuals, R'R = Z'Z, Z'r = 0 and rss = r'r keep holding.

    So  dR = upper_half(M + M') R  with  M = (Z R⁻¹)'(dZ R⁻¹),  dZ'r + Z'dr = 0  and  drss = 2 r'dr.
    Without the accurate residuals `e`, the products of rows come first, as in a Gram matrix.
    """
    (problem, share, R, u, rss, e), (change, d_share) = primals, tangents[:2]

    # Multiplying a column of T by c is equivalent to dividing that column of P by c. Differentiate
    # through P, because the terms through the data are huge and cancel. Pinned weights, those that
    # the data hardly move, and full covariances must still go through T.
    scale, d_scale = problem.basis.scale, change.basis.scale
    regular = (scale > 0) & (scale < jnp.inf) & (problem.basis.root is None)
    regular &= ((R * R).sum(0) > 1 + 1e-6).reshape(*scale.shape, -1).any(-1)
    stretch = jnp.where(regular, d_scale / jnp.where(regular, scale, 1), 0).reshape(-1)
    basis = change.basis._replace(scale=jnp.where(regular, 0, d_scale))
    change = change._replace(basis=basis, P=change.P - problem.P * stretch)

    def stacked(p: Problem) -> tuple[Array, ...]:
        """Z, r, and what a summary adds to Z'r and to r'r."""
        X, Y, w = p.rows.X, p.rows.Y, p.mean + p.basis.apply(u)
        Z = jnp.vstack([p.basis.adjoint(X.T).T / p.sigma, p.P])
        misfit = Y - X @ w if e is None else _with_value(e, Y - X @ w)
        r = jnp.vstack([misfit / p.sigma, -p.P @ u])
        rest = p.rss - 2 * (w * p.cross).sum(0)
        return Z, r, p.basis.adjoint(p.cross) / p.sigma**2, rest / p.sigma**2

    (Z, r, cross, _), (dZ, dr, d_cross, d_rest) = jax.jvp(stacked, (problem,), (change,))
    dZ = _change(share, d_share, Z, dZ)
    if e is None:
        dr = _change(share, d_share, r, dr)
        du = solve(R, solve(R, inner(Z, dr) + inner(dZ, r) + d_cross, transposed=True))
        M = solve(R, solve(R, inner(dZ, Z), transposed=True).T, transposed=True)
    else:
        # Rounding leaves Q = Z R⁻¹ slightly off orthonormal. With few rows and a small noise, that
        # would give the derivative a relative error of eps times the squared condition number.
        # So we factor Q'Q = U'U and whiten with U R instead of R, which makes Q orthonormal.
        Q = _whiten(R, Z.T, once=True)
        U = cholesky(jax.lax.stop_gradient(Q @ _shared(share, Q.T)) + jnp.diag(~determined(R)))
        Q = solve(U, Q, transposed=True).T
        whiten = lambda B: solve(U, _whiten(R, B), transposed=True)

        r -= Q @ (Q.T @ _shared(share, r) + whiten(cross))
        dr = _change(share, d_share, r, dr)
        step = Q.T @ dr + whiten(dZ.T @ r + d_cross)
        du = solve(invertible(R), solve(U, step))
        # The step leaves rss as it is, but its rounding error cancels that of r'dr.
        dr, d_rest = dr - _shared(share, Q @ step), d_rest - 2 * (du * cross).sum(0)
        # M must belong to R as it was rounded, not to U R. Where a prior's root moves, a
        # prediction cancels M against terms of that R, both as large as the condition number.
        M = solve(U, Q.T @ _whiten(R, dZ.T).T)
    dR = upper_half(M + M.T) @ R + R * stretch
    return (R, u, rss), (dR, du - stretch[:, None] * u, 2 * (r * dr).sum(0) + d_rest)


def _with_value(value: Array, x: Array) -> Array:
    """A more accurate value for x, which keeps the derivatives of x."""
    return jax.lax.stop_gradient(value) + (x - jax.lax.stop_gradient(x))


def _whiten(
    R: Float[Array, "D D"], B: Float[Array, "D M"], once: bool = False
) -> Float[Array, "D M"]:
    """Solve R'x = B, with 0 for the undetermined unknowns."""
    return jnp.where(determined(R)[:, None], solve(invertible(R), B, transposed=True, once=once), 0)


def summary(
    dtype: DTypeLike, rows: Rows, R: Array, z: Array, ids: Array | None
) -> tuple[Array, ...]:
    """Return the R and z of the rows [X Y], or of each group of them, and zeros for cross and rss.

    They move so that R'R = X'X, R'z + cross = X'Y and z'z + rss = diag(Y'Y) keep holding.
    """
    fitted = lambda R, z: solve(invertible(R), z)
    # A row that would raise the rank moves R by the root of its weight, which has no tangent.
    rows, share = _awakened(rows, partial(_within_span, *jax.lax.stop_gradient((rows.X, R)), ids))
    e = residuals(rows, (fitted if ids is None else jax.vmap(fitted))(R, z), ids)
    return _summary(dtype, *rows.weighted(), share, R, z, e, ids)


def _within_span(X: Float[Array, "N D"], R: Array, ids: Array | None) -> Bool[Array, " N"]:
    """Whether each row is surely a combination of the rows of R, or of its group's R."""

    def null_space(R: Float[Array, "D D"]) -> Float[Array, "D D"]:
        N = solve(invertible(R), jnp.diag(jnp.where(determined(R), 0.0, 1.0)))
        return N * nan_unless(accuracy.rank_is_clear(R))

    N = null_space(R) if ids is None else jax.vmap(null_space)(R)
    times = jnp.matmul if ids is None else partial(times_by_group, ids)
    X, norms = X.astype(jnp.float64), jnp.linalg.norm(R, axis=-2)
    sizes = times(abs(X), abs(N)) + (norms if ids is None else norms.at[ids].get(mode="clip"))
    return (abs(times(X, N)) <= accuracy.RANK_TOLERANCE * sizes).all(1)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _summary(
    dtype: DTypeLike,
    X: Array,
    Y: Array,
    share: Share,
    R: Array,
    z: Array,
    e: Array,
    ids: Array | None,
) -> tuple[Array, ...]:
    return R, z, jnp.zeros_like(z), jnp.zeros_like(z[..., 0, :])


@_summary.defjvp
def _summary_rule(
    dtype: DTypeLike, primals: _SummaryInputs, tangents: _SummaryInputs
) -> tuple[tuple[Array, ...], tuple[Array, ...]]:
    """With X = Q R and residuals e:  dR = Q'dX,  dz = Q'dY,  dcross = dX'e  and  drss = 2 e'dY.

    That holds at any rank. `cross` exists because no dz can stand for dX'e when R is singular.
    """
    (X, Y, share, R, z, accurate, ids), (dX, dY, d_share) = primals, tangents[:3]
    dX, dY = _change(share, d_share, X, dX), _change(share, d_share, Y, dY)
    if ids is None:
        Q = _whiten(R, X.T, once=True).T
        Q = _orthonormal(Q, Q.T @ _shared(share, Q), determined(R), jnp.matmul)
        w = solve(invertible(R), z)
        e, smooth, products = Y - X @ w, accuracy.smooth(R, dtype), lambda A, B: A.T @ B
        times: Callable[[Array, Array], Array] = jnp.matmul
        d_rss = lambda e: 2 * (e * dY).sum(0)
    else:
        total = partial(jax.ops.segment_sum, segment_ids=ids, num_segments=len(R))
        times = partial(times_by_group, ids)
        products = lambda A, B: total(A[:, :, None] * B[:, None])
        inverse = jax.vmap(lambda R: _whiten(R, jnp.eye(len(R))).T)(R)
        Q = times(X, inverse)
        Q = _orthonormal(Q, products(Q, _shared(share, Q)), jax.vmap(determined)(R), times)
        e = Y - times(X, inverse @ z)
        smooth = jax.vmap(accuracy.smooth, (0, None))(R, dtype).at[ids].get(mode="clip")[:, None]
        d_rss = lambda e: total(2 * e * dY)
    e = _with_value(accurate, e)
    for _ in range(_REFINEMENTS):
        e -= times(Q, jax.lax.stop_gradient(products(Q, _shared(share, e))))
    Q, e = differentiable_if(smooth, Q), differentiable_if(smooth, e)
    zeros = jnp.zeros_like(z), jnp.zeros_like(z[..., 0, :])
    return (R, z, *zeros), (products(Q, dX), products(Q, dY), products(dX, e), d_rss(e))


def _orthonormal(
    Q: Array, QQ: Array, determined: Bool[Array, "... D"], times: Callable[[Array, Array], Array]
) -> Array:
    """Remove the rounding error of Q'Q = I, which would square the condition number."""
    error = jax.lax.stop_gradient(QQ - jnp.where(determined[..., None], jnp.eye(Q.shape[1]), 0))
    small = abs(error).max((-2, -1), keepdims=True) < 1e-6  # one step cannot mend more
    return Q - times(Q, jnp.where(small, error, 0))


@jax.custom_jvp
def differentiable_if(defined: Bool[Array, "..."], x: Float[Array, "..."]) -> Float[Array, "..."]:
    """x, with a NaN derivative where that is not `defined`."""
    return x


differentiable_if.defjvps(None, lambda dx, x, defined, _: dx * nan_unless(defined).astype(dx.dtype))
