"""Leave-one-out predictions in closed form."""

import dataclasses
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float

from .._backend import host, in_float64, padding
from .._base import inputs
from .._base.inputs import Input
from .._base.pair import joined
from .._base.pytree import require_one
from .._base.rows import Rows
from .._base.status import nan_unless, report, worst
from . import accuracy, conditioning, correlated_predictive, formulas, spectral, student, wide
from .conditioning import Settings
from .correlated import CorrelatedPosterior
from .correlated_summary import require_whole_rows
from .counts import as_weights, tallies
from .eager import entry_point
from .heavy_tails import require_normal
from .posterior import Factored, Origin, Posterior, factored, like_y
from .predict import first_rows, predictive
from .predictive import Predictive
from .prior import Prior
from .problem import Basis

_COUNT_ROUNDING = 1e-12  # relative: a sum of fractional counts depends on their order
_REFUSALS = {
    Origin.FIT: (
        "these rows cannot have been in the fit. Give loo the X, y, weights and mask of fit."
    ),
    Origin.MIXTURE: (
        "post is a mixture over learned values, and needs all of its rows to take these out. "
        "Give loo the X, y, weights and mask that it was learned from."
    ),
    Origin.OPAQUE: (
        "post is a mixture from which no row can be taken out: its groups have independent noises, "
        "or jaxblr 0.1.0 stored it. Give loo blr.fit(X, y, learned.prior, learned.sigma_y)."
    ),
}


@entry_point
def loo(
    post: Posterior,
    X: Input,
    y: Input,
    *,
    weights: Input | None = None,
    mask: Input | None = None,
    counts: Input | None = None,
) -> Predictive:
    """For each row, its predictive distribution given all the other rows.

    Pass the data of the fit, or some of its rows. `loo(...).log_prob(y).sum()` is the leave-one-out
    score. A row that does not exist gets mean 0, infinite SDs and log density 0. With `counts`, one
    copy of the row is left out, so each count must be 0 or at least 1.

    A posterior from `learn` or `learn_pooled` is not learned again without each row. Give it all
    of its rows, since it takes a part of them only if none has a leverage above 1/2.
    """
    require_one("post", post, Posterior, "loo")
    require_normal(post, "loo", "Hold rows out with learn's `mask`, and score them with predict.")
    rows, outputs = inputs.rows(X, y, weights, mask, post._n_features, counts, any_form=True)
    if outputs != post._outputs:
        raise ValueError(
            f"y must have shape {(len(rows.X), *post._outputs)} to match the fit, "
            f"got {(len(rows.X), *outputs)}."
        )
    if isinstance(post, CorrelatedPosterior):
        require_whole_rows(rows)
    pred = _compiled(post, padding.padded(rows, post), inputs.surely(post._origin, Origin.FIT))
    pred = first_rows(_reported(pred, post, rows), len(rows.X))
    return correlated_predictive.first_left_out(pred)


def _reported(pred: Predictive, post: Posterior, rows: Rows) -> Predictive:
    def culprit() -> str | None:
        cause = _REFUSALS[Origin(int(post._origin))] if post.status < pred.status else None
        problem = "between 0 and 1{where}, so no whole copy can be left out. Pass it as a weight"
        fractions = _without_a_copy(jax.tree.map(jnp.asarray, rows))
        return inputs.bad_rows(rows) or inputs.first_bad("counts", fractions, problem) or cause

    report(pred.status, culprit)
    return pred


def _without_a_copy(rows: Rows) -> Bool[Array, " N"]:
    """Which rows exist, but not with a count from which 1 can be taken."""
    if rows.counts is None:
        return jnp.zeros(len(rows.X), bool)
    return rows.live() & ~((rows.counts >= 1) & jnp.isfinite(rows.counts))


@partial(host.jit, static_argnames="surely_a_fit")
def _compiled(post: Posterior, rows: Rows, surely_a_fit: bool) -> Predictive:
    dtype = inputs.result_dtype(post, rows)
    return in_float64(_loo, dtype, post, rows, stored=post._dtype, surely_a_fit=surely_a_fit)


def _refitted(post: Posterior, rows: Rows, wanted: Bool[Array, ""]) -> Posterior:
    """If `wanted`, the fit that stands for a mixture: under its basis, and with its mean.

    A mixture's own covariance would not do. It is not that of a prior and these rows, and near a
    leverage of 1 the difference outweighs what is left of a row.
    """
    b, (scale, root) = factored(post), post._basis
    X, Y = rows.weighted()
    # The prior's mean is the one from which the residuals pull the weights to where they are.
    pull = X.T @ jnp.where(rows.observed(), Y - X @ b.mean, 0) / b.sigma**2

    def shift(T: Basis, pull: Float[Array, "D K"]) -> Float[Array, "D K"]:
        return T.apply(jnp.where(T.flat(len(pull))[:, None], 0, T.adjoint(pull)))

    if post._per_output:
        shifts, scale = jax.vmap(shift)(b.basis, pull.T[..., None])[..., 0].T, scale.T
    else:
        shifts, scale = shift(b.basis, pull), jnp.broadcast_to(scale, len(pull))
    # Where it is not wanted, the fit must stay proper, or its NaN would spoil the derivative.
    mean, scale = jnp.where(wanted, b.mean - shifts, 0), jnp.where(wanted, scale, 1)
    if post._form is None:
        settings = Settings(Prior.tree_unflatten(2, (mean, scale, root)), post._sigma, None)
        fit = joined(conditioning.posterior(settings, rows, post._outputs, jnp.float64))
    else:
        fit = spectral.refitted(post, rows, mean)
    # Its rss replaces that of the rows, and whatever else the noise has seen stays.
    state = post._state._replace(factor=fit._state.factor, rss=fit._state.rss)
    basis = fit._basis._replace(
        scale=fit._basis.scale if post._basis.scale.ndim else fit._basis.scale[0]
    )
    refitted = dataclasses.replace(post, _state=state, _basis=basis)
    return jax.tree.map(partial(jnp.where, wanted), refitted, post)


def _loo(post: Posterior, rows: Rows, stored: DTypeLike, surely_a_fit: bool) -> Predictive:
    if isinstance(post._form, wide.LowRank):
        return wide.left_out(post, rows, partial(_loo, stored=stored, surely_a_fit=surely_a_fit))
    mixture = post._origin == Origin.MIXTURE
    seen = tallies(rows)[0] @ rows.observed()
    whole = (seen >= post._state.count * (1 - _COUNT_ROUNDING)).all()
    if not surely_a_fit and (post._form is None or spectral.is_mixture(post._form)):
        post = _refitted(post, as_weights(rows), mixture & whole)
    b, live, precision = factored(post), rows.observed(), rows.precisions()[:, None]
    X, Y = rows.weighted()  # one copy of each
    fitted = jnp.where(live, X @ b.mean, 0)
    leverage = jnp.where(live, b.factor.variances(X) / post._sigma**2, 0)
    complement, residual = 1 - leverage, (Y - fitted) / b.sigma
    error = _rounding(b, b.factor.influence(X) / post._sigma**2, stored)

    valid = (jnp.isfinite(X).all(1) & ~_without_a_copy(rows))[:, None] & jnp.isfinite(Y)
    valid &= ~(complement < -accuracy.LOO_EXCESS_LEVERAGE - 100 * error.leverage)
    valid &= ~(mixture & ~whole & (leverage > accuracy.LOO_MIXTURE_LEVERAGE))
    valid &= post._origin != Origin.OPAQUE
    proper = ~((complement <= 4 * error.leverage) & jnp.isinf(post._basis.scale).any())
    # The error of the held-out mean, in SDs of the observation at unit spread.
    mean_error = (error.residual + abs(residual) * error.leverage / complement) / jnp.sqrt(
        complement
    )
    accurate = error.leverage <= accuracy.LOO_VARIANCE * complement
    dof, known = b.dof - 1, b.dof == jnp.inf
    rest = b.spread**2 * student.finite(b.dof) - jnp.where(known, 0, residual**2 / complement)
    proper &= ~(live & (dof <= 0))
    rest_error = error.rss + 2 * mean_error * abs(residual) / jnp.sqrt(complement)
    accurate &= known | (rest_error <= accuracy.LOO_VARIANCE * rest)
    spread = jnp.sqrt(rest / student.finite(dof))
    accurate &= mean_error <= accuracy.LOO_MEAN * spread

    spoil = nan_unless(valid & proper)
    mean, variance = formulas.left_out(fitted, b.sigma * residual, leverage)
    mean = mean / jnp.sqrt(precision) * spoil
    variance = post._sigma**2 * variance / precision * spoil
    accurate = (accurate | ~live).all()
    status = worst(post.status, valid=valid.all(), proper=proper.all(), accurate=accurate)
    pred = predictive(post, mean, variance, spread, rows, dof, status)
    absent = like_y(post, jnp.broadcast_to(~live, mean.shape))
    pred = dataclasses.replace(pred, latent_scale=jnp.where(absent, pred.scale, pred.latent_scale))
    if not isinstance(post, CorrelatedPosterior):
        return pred
    if not surely_a_fit:
        post = correlated_predictive.refitted_root(post, b, rows, mixture & whole)
    errors = error.residual, error.leverage
    return correlated_predictive.left_out(post, b, pred, rows, residual, complement, *errors)


class _Rounding(NamedTuple):
    """The estimated rounding errors of 1 - leverage, of each residual and of rss.

    They are harmless in a fit, but leave-one-out predictions divide by 1 - leverage.
    """

    leverage: Float[Array, "N #K"]
    residual: Float[Array, "N K"]
    rss: Float[Array, " K"]


def _rounding(b: Factored, influence: Float[Array, "N #K"], stored: DTypeLike) -> _Rounding:
    """The errors of either route, since a posterior does not record which it took.

    `influence` plays the part of `accuracy.Sensitivity.condition`, for one row.
    """
    eps = accuracy.rounding(len(influence))
    tolerance = accuracy.limits(stored, len(b.mean)).cholesky_error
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
