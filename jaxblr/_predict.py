"""Predictions at new rows."""

from functools import partial

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Shaped

from . import _inputs
from ._inputs import Input
from ._kernels.lanes import total
from ._kernels.rows import Rows
from ._kernels.unrolled import MAX_FEATURES
from ._kernels.wide import in_float64
from ._posterior import Posterior, belief, covariance, dof_or_inf, like_y, safe_sqrt
from ._predictive import Predictive
from ._result import require_one
from ._status import nan_unless, report, worst

MAX_COV_ROWS = 32_768


def predict(post: Posterior, X_new: Input, *, weights: Input | None = None) -> Predictive:
    """The predictive distribution at each row of `X_new`, `(M, D)`, in O(M) memory.

    `weights`, `(M,)`, are the precisions of the new observations, as in `fit`.
    """
    X = new_rows("predict", post, X_new)
    pred = _predict(post, X, _inputs.per_row("weights", weights, len(X)))
    report_rows(pred.status, X, weights)
    return pred


def predict_cov(post: Posterior, X_new: Input, *, latent: bool = False) -> Float[Array, "*K M M"]:
    """The covariance of observations at the rows of `X_new`, or with `latent` of `X_new w`."""
    X = new_rows("predict_cov", post, X_new)
    if len(X) > MAX_COV_ROWS:
        raise ValueError(
            f"X_new has {len(X):,} rows, but predict_cov takes at most {MAX_COV_ROWS:,}. "
            "Use predict for the variances, or sample_predictive for joint draws."
        )
    cov, status = _predict_cov(post, X, bool(latent))
    report_rows(status, X)
    return cov


def new_rows(caller: str, post: Posterior, X_new: Input) -> Shaped[Array, "M D"]:
    require_one("post", post, Posterior, caller)
    return _inputs.design("X_new", X_new, post._n_features)


def report_rows(status: Array, X: Shaped[Array, "M D"], weights: Input | None = None) -> None:
    """Raise on invalid input. The fit has already warned of anything milder."""

    def culprit() -> str | None:
        rows = Rows(X, X[:, :0], _inputs.per_row("weights", weights, len(X)))
        return _inputs.bad_rows(rows, "X_new")

    report(status, culprit, warn=False)


def screened(post: Posterior, X: Shaped[Array, "M D"]) -> tuple[Float[Array, "M D"], Array]:
    """X with NaN throughout its bad rows, and the status of a prediction from it."""
    finite = jnp.isfinite(X).all(1)
    return X * nan_unless(finite)[:, None], worst(post.status, valid=finite.all())


def predictive(
    post: Posterior,
    mean: Float[Array, "M K"],
    variance: Float[Array, "M #K"],
    spread: Float[Array, "#M K"],
    rows: Rows,
    dof: Float[Array, ""] | None,
    status: Array,
) -> Predictive:
    """Add the noise of `rows` to the variance of `x'w` at unit spread."""
    noise = post._sigma**2 / rows.precisions()[:, None]
    scale = jnp.where(rows.live()[:, None], jnp.sqrt(variance + noise) * spread, jnp.inf + 0 * mean)
    mean, scale, latent = (like_y(post, a) for a in (mean, scale, safe_sqrt(variance) * spread))
    return Predictive(mean, scale, latent, dof_or_inf(dof), status, dof is None)


def _marginals(post: Posterior, X: Array, weights: Array | None) -> Predictive:
    if weights is not None:
        X = jnp.where((weights == 0)[:, None] & ~jnp.isfinite(X), 0, X)
        X = X * nan_unless((weights >= 0) & jnp.isfinite(weights))[:, None]
    b, few = belief(post), X.shape[1] <= MAX_FEATURES
    # Written out for a few features, all of it fuses into one pass over X.
    mean = total(X[..., None] * b.mean, 1) if few else X @ b.mean
    finite = total(0 * X) == 0
    status, spoil = worst(post.status, valid=finite.all()), nan_unless(finite)[:, None]
    return predictive(
        post, mean * spoil, b.variances(X) * spoil, b.spread, Rows(X, X, weights), b.dof, status
    )


def _joint(post: Posterior, X: Array, latent: bool) -> tuple[Array, Array]:
    b, (X, status) = belief(post), screened(post, X)
    V = b.whiten(X)
    noise = 0 if latent else post._sigma[..., None, None] ** 2 * jnp.eye(len(X))
    return covariance(post, V.mT @ V + noise), status


@jax.jit
def _predict(post: Posterior, X: Array, weights: Array | None) -> Predictive:
    return in_float64(_marginals, _inputs.result_dtype(post, X, weights), post, X, weights)


@partial(jax.jit, static_argnames="latent")
def _predict_cov(post: Posterior, X: Array, latent: bool) -> tuple[Array, Array]:
    return in_float64(_joint, _inputs.result_dtype(post, X), post, X, latent=latent)
