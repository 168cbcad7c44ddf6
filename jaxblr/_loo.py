"""Leave-one-out predictions in closed form."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from . import _inputs, _student
from ._inputs import Input
from ._kernels import choice
from ._kernels.pair import PAIR_EPS
from ._kernels.rows import Rows
from ._kernels.wide import in_float64
from ._posterior import Belief, Posterior, belief, like_y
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
    b, live, precision = belief(post), rows.live()[:, None], rows.precisions()[:, None]
    X, Y = rows.weighted()
    V = b.whiten(X) / post._sigma[..., None, None]
    leverage = (V * V).sum(1).T
    room, residual = 1 - leverage, (Y - X @ b.mean) / b.sigma
    error = _rounding(b, V, stored)

    valid = (jnp.isfinite(X).all(1) & jnp.isfinite(Y).all(1))[:, None]
    valid &= ~(room < -1e-3 - 100 * error.room)
    proper = ~((room <= 4 * error.room) & jnp.isinf(post._prior_scale).any())
    # The error of the held-out mean, in SDs of the observation at unit spread.
    slip = (error.residual + abs(residual) * error.room / room) / jnp.sqrt(room)
    accurate, spread, dof = error.room <= 2e-3 * room, b.spread, b.dof
    if dof is not None:
        dof, rest = dof - 1, spread**2 * _student.finite(dof) - residual**2 / room
        proper &= ~(live & (dof <= 0))
        accurate &= error.rss + 2 * slip * abs(residual) / jnp.sqrt(room) <= 2e-3 * rest
        spread = jnp.sqrt(rest / _student.finite(dof))
    accurate &= slip <= 0.02 * spread

    spoil = nan_unless(valid & proper)
    mean = (X @ b.mean - b.sigma * residual * leverage / room) / jnp.sqrt(precision) * spoil
    variance = post._sigma**2 * leverage / room / precision * spoil
    accurate = (accurate | ~live).all()
    status = worst(post.status, valid=valid.all(), proper=proper.all(), accurate=accurate)
    pred = predictive(post, mean, variance, spread, rows, dof, status)
    absent = like_y(post, jnp.broadcast_to(~live, mean.shape))
    return dataclasses.replace(pred, latent_scale=jnp.where(absent, pred.scale, pred.latent_scale))


class _Rounding(NamedTuple):
    """Errors that a fit can live with, but that dividing by 1 - leverage magnifies."""

    room: Float[Array, "N #K"]
    residual: Float[Array, "N K"]
    rss: Float[Array, " K"]


def _rounding(b: Belief, V: Float[Array, "#K D N"], stored: Any) -> _Rounding:
    """The errors of either route, since a posterior does not record which it took.

    `influence` plays the part of `triangle.Sensitivity.condition`, for one row.
    """
    norms = jnp.linalg.norm(b.R, axis=1)[:, :, None]
    influence = ((norms * jax.vmap(choice.solve)(b.R, V)) ** 2).sum(1).T
    eps, tolerance = choice.rounding(V.shape[2]), choice.fast_tolerance(stored, V.shape[1])
    gram_room = jnp.minimum(eps * influence, tolerance)
    gram_rss = jnp.minimum(eps * b.magnitude, tolerance * (b.spread**2 * (1 + b.n) + b.rss))
    eps = PAIR_EPS if stored == jnp.float32 else eps
    turn, slip, misfit = (
        eps * jnp.sqrt(influence),
        eps * jnp.sqrt(b.magnitude),
        jnp.sqrt(abs(b.rss)),
    )
    return _Rounding(
        room=eps + turn + gram_room,
        residual=slip + turn * misfit + jnp.sqrt(gram_room * gram_rss),
        rss=slip * misfit + gram_rss,
    )
