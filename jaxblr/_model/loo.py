"""Leave-one-out predictions in closed form."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from .._backend import in_float64, padding
from .._base import inputs
from .._base.inputs import Input
from .._base.pytree import require_one
from .._base.rows import Rows
from .._base.status import nan_unless, report, worst
from .._linalg import triangular
from . import accuracy, student
from .posterior import Factored, Posterior, factored, like_y
from .predict import first_rows, predictive
from .predictive import Predictive


def loo(
    post: Posterior, X: Input, y: Input, *, weights: Input | None = None, mask: Input | None = None
) -> Predictive:
    """For each row, its predictive distribution given all the other rows.

    Pass the data of the fit, or some of its rows. `loo(...).log_prob(y).sum()` is the leave-one-out
    score. A row that does not exist gets mean 0, infinite SDs and log density 0.
    """
    require_one("post", post, Posterior, "loo")
    if post._integrated:
        raise ValueError(
            "post is a mixture over learned values, so no row can be taken out of it. Give loo "
            "the posterior at the maximum: blr.fit(X, y, learned.prior, learned.sigma_y)."
        )
    rows, outputs = inputs.rows(X, y, weights, mask, post._n_features)
    if outputs != post._outputs:
        raise ValueError(
            f"y must have shape {(len(rows.X), *post._outputs)} to match the fit, "
            f"got {(len(rows.X), *outputs)}."
        )
    return first_rows(
        _reported(_compiled(post, padding.padded(rows, post)), post, rows), len(rows.X)
    )


def _reported(pred: Predictive, post: Posterior, rows: Rows) -> Predictive:
    def culprit() -> str | None:
        foreign = (
            "these rows cannot have been in the fit. Give loo the X, y, weights and mask of fit."
        )
        return inputs.bad_rows(rows) or (foreign if post.status < pred.status else None)

    report(pred.status, culprit)
    return pred


@jax.jit
def _compiled(post: Posterior, rows: Rows) -> Predictive:
    return in_float64(_loo, inputs.result_dtype(post, rows), post, rows, stored=post._dtype)


def _loo(post: Posterior, rows: Rows, stored: Any) -> Predictive:
    b, live, precision = factored(post), rows.live()[:, None], rows.precisions()[:, None]
    X, Y = rows.weighted()
    V = b.whiten(X) / post._sigma[..., None, None]
    leverage = (V * V).sum(1).T
    complement, residual = 1 - leverage, (Y - X @ b.mean) / b.sigma
    error = _rounding(b, V, stored)

    valid = (jnp.isfinite(X).all(1) & jnp.isfinite(Y).all(1))[:, None]
    valid &= ~(complement < -accuracy.LOO_EXCESS_LEVERAGE - 100 * error.leverage)
    proper = ~((complement <= 4 * error.leverage) & jnp.isinf(post._basis.scale).any())
    # The error of the held-out mean, in SDs of the observation at unit spread.
    mean_error = (error.residual + abs(residual) * error.leverage / complement) / jnp.sqrt(
        complement
    )
    accurate, spread, dof = error.leverage <= accuracy.LOO_VARIANCE * complement, b.spread, b.dof
    if dof is not None:
        dof, rest = dof - 1, spread**2 * student.finite(dof) - residual**2 / complement
        proper &= ~(live & (dof <= 0))
        accurate &= (
            error.rss + 2 * mean_error * abs(residual) / jnp.sqrt(complement)
            <= accuracy.LOO_VARIANCE * rest
        )
        spread = jnp.sqrt(rest / student.finite(dof))
    accurate &= mean_error <= accuracy.LOO_MEAN * spread

    spoil = nan_unless(valid & proper)
    mean = (X @ b.mean - b.sigma * residual * leverage / complement) / jnp.sqrt(precision) * spoil
    variance = post._sigma**2 * leverage / complement / precision * spoil
    accurate = (accurate | ~live).all()
    status = worst(post.status, valid=valid.all(), proper=proper.all(), accurate=accurate)
    pred = predictive(post, mean, variance, spread, rows, dof, status)
    absent = like_y(post, jnp.broadcast_to(~live, mean.shape))
    return dataclasses.replace(pred, latent_scale=jnp.where(absent, pred.scale, pred.latent_scale))


class _Rounding(NamedTuple):
    """The estimated rounding errors of 1 - leverage, of each residual and of rss.

    They are harmless in a fit, but leave-one-out predictions divide by 1 - leverage.
    """

    leverage: Float[Array, "N #K"]
    residual: Float[Array, "N K"]
    rss: Float[Array, " K"]


def _rounding(b: Factored, V: Float[Array, "#K D N"], stored: Any) -> _Rounding:
    """The errors of either route, since a posterior does not record which it took.

    `influence` plays the part of `accuracy.Sensitivity.condition`, for one row.
    """
    norms = jnp.linalg.norm(b.R, axis=1)[:, :, None]
    influence = ((norms * jax.vmap(triangular.solve)(b.R, V)) ** 2).sum(1).T
    eps, tolerance = (
        accuracy.rounding(V.shape[2]),
        accuracy.limits(stored, V.shape[1]).cholesky_error,
    )
    gram_leverage = jnp.minimum(eps * influence, tolerance)
    gram_rss = jnp.minimum(eps * b.magnitude, tolerance * (b.spread**2 * (1 + b.n) + b.rss))
    eps = accuracy.PAIR_EPS if stored == jnp.float32 else eps
    variance_error, residual_error = eps * jnp.sqrt(influence), eps * jnp.sqrt(b.magnitude)
    misfit = jnp.sqrt(abs(b.rss))
    return _Rounding(
        leverage=eps + variance_error + gram_leverage,
        residual=residual_error + variance_error * misfit + jnp.sqrt(gram_leverage * gram_rss),
        rss=residual_error * misfit + gram_rss,
    )
