"""The evidence of fewer rows than features under a diagonal prior, in O(N² D).

With the flat weights set aside, the whitened targets b have the covariance I + A A' = R'R, which is
only N × N. Solving with R' leaves a regression on the flat columns alone.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Bool

from .. import _backend
from .._backend import Operation
from .._base.pair import array_type
from .._base.rows import Rows
from .._base.status import Status
from .._linalg import triangular
from . import accuracy, conditioning, student
from .conditioning import Evidence, Settings
from .prior import Prior
from .summary import Data

MAX_FLAT = 4  # a member with more flat weights takes the route for many rows
_MIN_FEATURES = 64  # with fewer, that route is fast enough


def suits(settings: Settings, data: Data) -> bool:
    if not isinstance(data, Rows) or settings.prior._root is not None or settings.sigma.ndim:
        return False
    if data.has_gaps or data.counts is not None:
        return False
    n, d, _ = data.sizes
    return settings.prior._ndim < 2 and n > 0 and d >= max(_MIN_FEATURES, 3 * n)


def evidence(
    settings: Settings, rows: Rows, otherwise: Callable[..., Evidence], dtype: DTypeLike
) -> Evidence:
    """`otherwise` takes the same data and dtype, if this form is not accurate enough for them."""
    return _backend.run(_OPERATION, settings, rows, otherwise=otherwise, dtype=dtype)


def _by_rows(
    settings: Settings, rows: Rows, dtype: DTypeLike, **_: object
) -> tuple[Evidence, Bool[Array, ""]]:
    prior, sigma, dof = _backend.cast(settings, jnp.float64)
    live, dormant = rows.live(), rows.dormant()
    X, Y = rows._replace(weights=rows.precisions(), mask=live | dormant).weighted()
    (n, d), flat = X.shape, prior._basis.flat(X.shape[1])
    mean = jnp.broadcast_to(prior.mean, (d,))
    A, b = X * (jnp.where(flat, 0, prior.scale) / sigma), (Y - (X @ mean)[:, None]) / sigma
    K = _outer(A)
    C = jnp.eye(n) + jnp.where(live & live[:, None], K, 0)
    R = triangular.cholesky(C)

    (picked,) = jnp.nonzero(flat, size=MAX_FLAT)
    given = jnp.hstack([X[:, picked] / sigma, b])
    columns = triangular.solve(R, jnp.where(live[:, None], given, 0), transposed=True)
    weights, log_det = live.astype(float), 2 * jnp.log(R.diagonal()).sum()
    if rows.weights is not None:
        # A row of weight 0 counts only in the derivative, by what the others leave of it.
        V = triangular.solve(R, jnp.where(live[:, None] & dormant, K, 0), transposed=True)
        columns = jnp.where(dormant[:, None], given - V.T @ columns, columns)
        weights = jnp.where(dormant, rows.weights, weights)
        log_det += jnp.where(dormant, weights * (K.diagonal() - (V * V).sum(0)), 0).sum()
    scale = jnp.where(jnp.arange(MAX_FLAT) < flat.sum(), jnp.inf, 0)
    rest = Settings(Prior.tree_unflatten(1, (jnp.zeros(MAX_FLAT), scale, None)), jnp.ones(()), dof)
    reduced = Rows(columns[:, :MAX_FLAT], columns[:, MAX_FLAT:], weights)
    post = conditioning.posterior(rest, reduced, Y.shape[1:], jnp.float64)
    count, log_weight = rows.tally()
    each = post.log_evidence_per_output + (log_weight - log_det) / 2 - count * jnp.log(sigma)

    rss = post._state.rss.high
    noise = student.noise_ratio(rss, count - flat.sum(), dof)
    size = (live @ (Y * Y) + live @ (X * X) @ mean**2) / sigma**2
    fit = accuracy.Outcome(jnp.zeros_like(b), rss, noise, each, count)
    trusted = accuracy.row_space_suffices(
        accuracy.limits(dtype, n), C, R, d, post._state.magnitude**2, size, fit
    )
    trusted &= settings.valid() & (flat.sum() <= MAX_FLAT) & (post.status == Status.OK)
    return Evidence(each.sum(), post.status), trusted


@jax.custom_jvp
def _outer(A: Array) -> Array:
    return A @ A.T


@_outer.defjvp
def _outer_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    half = tangents[0] @ primals[0].T  # by symmetry, one large product serves for two
    return _outer(*primals), half + half.T


def _declare(*_: object, dtype: DTypeLike, **__: object) -> Evidence:
    return Evidence(array_type((), dtype), array_type((), jnp.int32))


def _by_features(
    settings: Settings, rows: Rows, otherwise: Callable[..., Evidence], dtype: DTypeLike
) -> Evidence:
    return _backend.cast(otherwise(settings, rows, dtype), jnp.float64)


_OPERATION = Operation(_by_features, _declare, attempt=_by_rows)
