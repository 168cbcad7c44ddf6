"""Predictions at new rows."""

import dataclasses
from collections.abc import Callable
from functools import partial

import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Shaped

from .. import _backend
from .._backend import Kernel, Operation, host, in_float64, padding
from .._base import inputs
from .._base.inputs import Input
from .._base.pair import array_type
from .._base.pytree import require_one
from .._base.rows import Rows
from .._base.status import nan_unless, report, worst
from . import correlated_predictive, formulas, student, wide
from .eager import entry_point
from .heavy_tails import tail_dof, with_tails
from .posterior import Posterior, covariance, factored, like_y, require_room, safe_sqrt
from .predictive import Predictive

MAX_COV_ROWS = 32_768


@entry_point
def predict(post: Posterior, X_new: Input, *, weights: Input | None = None) -> Predictive:
    """The predictive distribution at each row of `X_new`, `(M, D)`, in O(M) memory.

    `weights`, `(M,)`, are the precisions of the new observations, as in `fit`. A single row,
    `(D,)`, takes a scalar weight, and its predictive has no axis M.
    """
    require_one("post", post, Posterior, "predict")
    X = inputs.array("X_new", X_new)
    if single := X.shape == (post._n_features,):
        X = X[None]
        if weights is not None:
            weights = inputs.shaped("weights", weights, "a scalar for a single row", ())[None]
    X = inputs.design("X_new", X, post._n_features)
    weights = inputs.per_row("weights", weights, len(X))
    n = padding.length(X, post, weights)
    arguments = post._marginals, padding.resized(X, n), padding.resized(weights, n)
    cut = len(X) if n not in (None, len(X)) and padding.is_frequent(len(X)) else None
    pred = _predicted(*arguments, cut)
    report_rows(pred.status, X, weights)
    pred = reshaped(pred, ()) if single else first_rows(pred, len(X))
    return correlated_predictive.joint(post, with_tails(pred, tail_dof(post)))


def first_rows(pred: Predictive, n: int) -> Predictive:
    """The predictions without those for padding."""
    return pred if len(pred.mean) == n else _with_rows(pred, lambda a: padding.resized(a, n))


def reshaped(pred: Predictive, shape: tuple[int, ...]) -> Predictive:
    """The predictions with these axes in place of M."""
    return _with_rows(pred, lambda a: a.reshape(shape + a.shape[1:]))


def _with_rows(pred: Predictive, change: Callable[[Array], Array]) -> Predictive:
    names = "mean", "scale", "latent_scale"
    return dataclasses.replace(pred, **{name: change(getattr(pred, name)) for name in names})


@entry_point
def predict_cov(post: Posterior, X_new: Input, *, latent: bool = False) -> Float[Array, "*K M M"]:
    """The covariance of observations at the rows of `X_new`, or with `latent` of `X_new w`.

    It is that of each output alone. Between correlated outputs j and k it is the first matrix times
    `post.noise_cov[j, k] / post.noise_cov[0, 0]`.
    """
    X = new_rows("predict_cov", post, X_new)
    if len(X) > MAX_COV_ROWS:
        raise ValueError(
            f"X_new has {len(X):,} rows, but predict_cov takes at most {MAX_COV_ROWS:,}. "
            "Use predict for the variances, or sample_predictive for joint draws."
        )
    require_room("predict_cov", *post._outputs, len(X), len(X))
    n = padding.length(X, post)
    cov, status = _predict_cov(post._marginals, tail_dof(post), padding.resized(X, n), bool(latent))
    report_rows(status, X)
    return padding.resized(padding.resized(cov, len(X), -1), len(X), -2)


def new_rows(caller: str, post: Posterior, X_new: Input) -> Shaped[Array, "M D"]:
    require_one("post", post, Posterior, caller)
    return inputs.design("X_new", X_new, post._n_features)


def report_rows(status: Array, X: Shaped[Array, "M D"], weights: Input | None = None) -> None:
    """Raise on invalid input. The fit has already warned of anything milder."""

    def culprit() -> str | None:
        rows = Rows(X, X[:, :0], inputs.per_row("weights", weights, len(X)))
        return inputs.bad_rows(rows, "X_new")

    report(status, culprit, quiet=True)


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
    dof: Float[Array, "*K"],
    status: Array,
) -> Predictive:
    """Add the noise of `rows` to the variance of `x'w` at unit spread."""
    noise = post._sigma**2 / rows.precisions()[:, None]
    scale = jnp.where(rows.observed(), jnp.sqrt(variance + noise) * spread, jnp.inf + 0 * mean)
    mean, scale, latent = (like_y(post, a) for a in (mean, scale, safe_sqrt(variance) * spread))
    return Predictive(mean, scale, latent, dof, status)


def _marginals(post: Posterior, X: Array, weights: Array | None, dtype: DTypeLike) -> Predictive:
    post, X, weights = _backend.cast((post, X.astype(float), weights), jnp.float64)
    if weights is not None:
        X = jnp.where((weights == 0)[:, None] & ~jnp.isfinite(X), 0, X)
        X = X * nan_unless((weights >= 0) & jnp.isfinite(weights))[:, None]
    b, (X, status) = factored(post), screened(post, X)
    mean, variance = formulas.prediction(X, b.mean, b.factor)
    return predictive(post, mean, variance, b.spread, Rows(X, X, weights), b.dof, status)


def _declare(post: Posterior, X: Array, weights: Array | None, dtype: DTypeLike) -> Predictive:
    rows = array_type((X.shape[0], *post._outputs), dtype)
    dof = array_type(post._state.count.shape, dtype)
    return Predictive(rows, rows, rows, dof, array_type((), jnp.int32))


def _kernel(post: Posterior, *_: object, dtype: DTypeLike) -> Kernel | None:
    return Kernel("predict", pullback=not post._per_output) if post._has_kernels else None


_PREDICT = Operation(_marginals, _declare, _kernel)


def _joint(post: Posterior, tails: Array | None, X: Array, latent: bool) -> tuple[Array, Array]:
    b, (X, status) = factored(post), screened(post, X)
    noise = jnp.zeros(()) if latent else post._sigma[..., None, None] ** 2 * jnp.eye(len(X))
    if tails is not None and not latent:
        noise = student.inflate(noise, tails[..., None, None], 1)
    return covariance(post, b.factor.covariance(X) + noise), status


@host.jit
def compiled(post: Posterior, X: Array, weights: Array | None) -> Predictive:
    dtype = inputs.result_dtype(post, X, weights)
    if isinstance(post._form, wide.LowRank):
        return in_float64(wide.predicted, dtype, post, X, weights, inner=compiled)
    return _backend.run(_PREDICT, post, X, weights, dtype=dtype)


@partial(host.jit, static_argnums=3)
def _predicted(post: Posterior, X: Array, weights: Array | None, rows: int | None) -> Predictive:
    pred = compiled(post, X, weights)
    return pred if rows is None else _with_rows(pred, lambda a: a[:rows])


@partial(host.jit, static_argnames="latent")
def _predict_cov(
    post: Posterior, tails: Array | None, X: Array, latent: bool
) -> tuple[Array, Array]:
    return in_float64(_joint, inputs.result_dtype(post, X), post, tails, X, latent=latent)
