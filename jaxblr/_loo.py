"""Leave-one-out predictions in closed form."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from . import _inputs, _student
from ._inputs import Input
from ._kernels import choice
from ._kernels.pair import PAIR_EPS
from ._kernels.rows import Rows
from ._kernels.wide import in_float64
from ._posterior import Posterior, belief, like_y
from ._predict import predictive
from ._predictive import Predictive
from ._result import require_one
from ._status import nan_unless, report, worst


def loo(
    post: Posterior, X: Input, y: Input, *, weights: Input | None = None, mask: Input | None = None
) -> Predictive:
    """For each row, its predictive distribution given all the other rows.

    Pass the data of the fit, or some of its rows. `loo(...).log_prob(y).sum()` is the leave-one-out
    score. A row that does not exist gets mean 0, infinite SDs and log density 0.
    """
    require_one("post", post, Posterior, "loo")
    rows, outputs = _inputs.rows(X, y, weights, mask, post._n_features)
    if outputs != post._outputs:
        raise ValueError(
            f"y must have shape {(len(rows.X), *post._outputs)} to match the fit, "
            f"got {(len(rows.X), *outputs)}."
        )
    return _reported(_compiled(post, rows), post, rows)


def _reported(pred: Predictive, post: Posterior, rows: Rows) -> Predictive:
    def culprit() -> str | None:
        foreign = (
            "these rows cannot have been in the fit. Give loo the X, y, weights and mask of fit."
        )
        return _inputs.bad_rows(rows) or (foreign if post.status < pred.status else None)

    report(pred.status, culprit)
    return pred


@jax.jit
def _compiled(post: Posterior, rows: Rows) -> Predictive:
    return in_float64(_loo, _inputs.result_dtype(post, rows), post, rows, stored=post._dtype)


def _loo(post: Posterior, rows: Rows, stored: Any) -> Predictive:
    b = belief(post)
    X, Y = rows.weighted()
    finite = (jnp.isfinite(X).all(1) & jnp.isfinite(Y).all(1))[:, None]
    V = b.whiten(X) / post._sigma[..., None, None]
    leverage = (V * V).sum(1).T
    room, residual = 1 - leverage, (Y - X @ b.mean) / b.sigma

    # Everything is divided by 1 - leverage, so find out how well that is known. Rounding in the
    # factor reaches it through the row's influence on the weights, scaled by the columns' norms.
    norms = jnp.linalg.norm(b.R, axis=1)[:, :, None]
    influence = ((norms * jax.vmap(choice.solve)(b.R, V)) ** 2).sum(1).T
    eps = PAIR_EPS if stored == jnp.float32 else choice.rounding(len(X))
    gram_error = jnp.minimum(choice.rounding(len(X)) * influence, choice.fast_tolerance(stored))
    doubt = eps * (1 + jnp.sqrt(influence)) + gram_error
    valid = finite & ~(room < -1e-3 - 100 * doubt)
    proper = ~((room <= 4 * doubt) & jnp.isinf(post._prior_scale).any())
    accurate = doubt <= 2e-3 * room

    spread, dof = b.spread, b.dof
    live = rows.live()[:, None]
    if dof is not None and post._noise_dof is not None:
        total, dof = _student.finite(post._noise_dof) + b.rss, dof - 1
        rest = total - residual**2 / room
        proper &= ~(live & (dof <= 0))
        # The fit's rss is good to its tolerance at worst, which an outlier's removal magnifies.
        size = ((X**2).sum(0) @ b.mean**2 + (Y**2).sum(0)) / b.sigma**2
        rss_error = eps * (total + jnp.sqrt(size * total))
        rss_error += jnp.minimum(
            choice.rounding(len(X)) * size, choice.fast_tolerance(stored) * total
        )
        accurate &= rss_error + residual**2 * doubt / room**2 <= 2e-3 * rest
        spread = jnp.sqrt(rest / _student.finite(dof))

    spoil = nan_unless(valid & proper)
    precision = rows.precisions()[:, None]
    mean = (X @ b.mean - b.sigma * residual * leverage / room) / jnp.sqrt(precision) * spoil
    variance = post._sigma**2 * leverage / room / precision * spoil
    status = worst(post.status, valid=valid.all(), proper=proper.all(), accurate=accurate.all())
    pred = predictive(post, mean, variance, spread, rows, dof, status)
    absent = like_y(post, jnp.broadcast_to(~live, mean.shape))
    return dataclasses.replace(pred, latent_scale=jnp.where(absent, pred.scale, pred.latent_scale))
