"""The answers of `screen` again, from explicit residuals, in a form that JAX can differentiate.

`covariates` takes a basis of X alone, which has no derivative where X has dependent columns. Here
the prior's rows are stacked under X, which gives every proper fit a full rank. The weights stay in
the inner product, since their roots have no derivative at 0.
"""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from .._base.rows import LARGEST_DORMANT, Rows
from .._base.status import Status
from .._linalg import householder, triangular
from .added_column import BLOCK, Answers, weight
from .candidates import Candidates
from .conditioning import Settings
from .covariates import flat_gain, model


def answers(
    status: Int[Array, "M K"], rows: Rows, candidates: Candidates, settings: Settings, scale: Array
) -> tuple[Answers, Float[Array, " K"]]:
    """A failed entry gets stand-ins throughout, so that it spoils no other's derivative."""
    (n, d, k), good = rows.sizes, status < Status.IMPROPER
    mean, T, flat, sigma, noise_dof, _ = model(settings, d, k)
    count, live, present = rows.tally()[0], rows.live(), rows.live() | rows.dormant()
    precisions = jnp.ones(n) if rows.weights is None else rows.weights.astype(jnp.float64)
    precisions = jnp.pad(jnp.where(present, precisions, 0.0), (0, d), constant_values=1)

    X, Y = rows._replace(weights=None, mask=present).weighted()
    usable = good.any(0)
    factors = usable if len(T) == k else usable.any(keepdims=True)
    T = jnp.where(factors[:, None, None], T, 0.0)
    sigma = jnp.where(factors, sigma, 1.0)
    ridge = jnp.where(flat & factors[:, None], 0.0, sigma[:, None])
    Q = jax.vmap(lambda T, ridge: _basis(jnp.vstack([X @ T, jnp.diag(ridge)]), precisions))(
        T, ridge
    )

    def residuals(Q: Float[Array, "N+D D"], column: Float[Array, " N"]) -> Float[Array, " N+D"]:
        column = jnp.pad(column, (0, d))
        for _ in range(2):
            column -= Q @ ((precisions * column) @ Q)
        return column

    E = (jnp.where(usable, Y, 0.0) - X @ jnp.where(usable, mean, 0.0)).T
    E = jax.vmap(residuals, (None, 0))(Q[0], E) if len(Q) == 1 else jax.vmap(residuals)(Q, E)
    E /= sigma[:, None]
    free = jnp.broadcast_to(count - flat.sum(1), (k,))
    gain = flat_gain(jnp.where(usable, E**2 @ precisions, 1.0), free, noise_dof)

    @jax.checkpoint
    def one(candidate: tuple[Array, Array, Bool[Array, " K"]]) -> tuple[Array, Array, Array]:
        column, scale, good = candidate
        column = column.astype(jnp.float64)
        read = good.any() & (live | (present & (abs(column) < LARGEST_DORMANT)))
        own = jax.vmap(residuals, (0, None))(Q, jnp.where(read, column, 0.0)) / sigma[:, None]
        s = jnp.where(good, own**2 @ precisions, 1.0)
        b = jnp.where(good, (own * E) @ precisions, 0.0)
        w = weight(s, b, jnp.where(good, scale.astype(jnp.float64), 1.0))
        rss = (E - w.mean[:, None] * own) ** 2 @ precisions + w.penalty
        return w.described(jnp.where(good, rss, 1.0), jnp.where(good, free, 1.0), noise_dof, gain)

    columns = candidates.lines() if candidates.transposed else candidates.lines().T
    values = lax.map(one, (columns, scale, good), batch_size=max(1, BLOCK // ((n + d) * k)))
    kept = (jnp.where(good, a, jnp.nan) for a in values)
    return Answers._make((*kept, status)), noise_dof + free


def _basis(Z: Float[Array, "N D"], precisions: Float[Array, " N"]) -> Float[Array, "N D"]:
    """Q with the span of Z and Q'W Q = I. Only the factor of a matrix near I is differentiated."""
    R = householder.full_rank(lax.stop_gradient(Z * jnp.sqrt(precisions)[:, None]))
    near = triangular.solve(R, Z.T, transposed=True, once=True)
    U = triangular.cholesky((near * precisions) @ near.T)
    return triangular.solve(U, near, transposed=True, once=True).T
