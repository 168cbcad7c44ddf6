"""The joint distribution of the outputs of each new row, where their noises are correlated."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from .._backend import padding, per_member
from .._base import inputs
from .._base.columns import by_name
from .._base.inputs import Input
from .._base.pytree import keeps_float64, pytree
from .._base.rows import Rows
from .._base.status import nan_unless, worst
from .._linalg import householder, triangular
from . import accuracy, matrix_t, student
from .correlated import CorrelatedPosterior, correlation_root
from .correlated_summary import fields_of
from .density import broadcast
from .posterior import Factored, Posterior, require_room, safe_sqrt
from .predictive import Predictive, leading_shape

_MOST_PADDED = 2**24  # numbers in the rows' covariances. A padded copy of more takes much memory


class LeftOut(NamedTuple):
    """A row that is left out takes its residual out of the noise.

    Its scale matrix is then diag(scale) L'(I - pull pull')L diag(scale). For new rows, all three
    are None.
    """

    scale: Float[Array, "*batch M K"] | None = None
    pull: Float[Array, "*batch M K"] | None = None
    rest: Float[Array, "*batch M"] | None = None  # 1 - |pull|², which float32 could not recover


@pytree
class CorrelatedPredictive(Predictive):
    """A `Predictive` in which the outputs of each row have a multivariate Student-t.

    `cov` and `log_prob` are joint. All else, `cdf` and `interval` too, describes each output alone.
    """

    # The triangle L, for which L'L is the correlation of the noise.
    _root: Float[Array, "*batch K K"] = dataclasses.field(kw_only=True)
    _left_out: LeftOut = dataclasses.field(kw_only=True)

    @property
    @keeps_float64
    def cov(self) -> Float[Array, "*batch M K K"]:
        """The covariance of the outputs of each new observation."""
        require_room("cov", *self.mean.shape, self.mean.shape[-1])
        return self._jointly(partial(per_member, _cov, self.status.ndim, dtype=self.mean.dtype))

    @by_name
    @keeps_float64
    def log_prob(self, y_new: Input) -> Float[Array, "*batch M"]:
        """The joint log density of each row of `y_new`, which has the shape of `mean`.

        It may have more leading axes. A row of weight 0 gives 0, whatever it holds, and so does a
        row that is masked whole.
        """
        y, member = inputs.array("y_new", y_new), self.mean.shape[self.status.ndim :]
        lead = leading_shape("y_new", y.shape, self._batch_shape, member, "the predictions")
        gaps = inputs.masked_rows(y_new, y.ndim - 1)
        if gaps is not None and not np.broadcast_to(y_new.mask, y.shape)[gaps].all():
            raise ValueError(
                "y_new has a row that is masked in part, but the density of correlated outputs is "
                "that of whole rows. Mask the whole row, or fit without correlated=True."
            )
        # Each member takes all of its own leading axes at once.
        depth, dtype = self.status.ndim, inputs.result_dtype(y, self.mean)
        extra = len(lead) - depth
        if lead:
            ahead, behind = range(extra), range(depth, len(lead))
            y = jnp.moveaxis(jnp.broadcast_to(y, lead + member), ahead, behind)
            members = broadcast(self, lead[extra:]), y
            densities = per_member(_log_prob, depth, members, dtype=dtype)
            densities = jnp.moveaxis(densities, behind, ahead)
        else:
            densities = self._jointly(lambda *pair: per_member(_log_prob, 0, pair, dtype=dtype), y)
        return densities if gaps is None else jnp.where(gaps, 0, densities)

    def _jointly(self, function: Callable[..., Array], *others: Array) -> Array:
        """`_by_row` for a function of the whole predictive, and of other arrays with its rows."""
        if self.mean.ndim < 2 or self.mean.size * self.mean.shape[-1] > _MOST_PADDED:
            return function(self, *others)
        fields = {name: vars(self)[name] for name in ("mean", "scale", "latent_scale", "_left_out")}
        arrays, tree = jax.tree.flatten((others, fields))

        def apply(*arrays: Array) -> Array:
            others, fields = jax.tree.unflatten(tree, arrays)
            return function(dataclasses.replace(self, **fields), *others)

        return self._by_row(apply, *arrays)


def _with_root(
    pred: Predictive, root: Float[Array, "K K"], left_out: LeftOut
) -> CorrelatedPredictive:
    return CorrelatedPredictive(**fields_of(Predictive, pred), _root=root, _left_out=left_out)


def joint(post: Posterior, marginals: Predictive) -> Predictive:
    """The predictions of any posterior, given those of each output alone."""
    if not isinstance(post, CorrelatedPosterior):
        return marginals
    root = per_member(correlation_root, 0, post, dtype=marginals.mean.dtype)
    return _with_root(marginals, root, LeftOut())


def first_left_out(pred: Predictive) -> Predictive:
    """Any result of `loo`, without the padding that its means have lost already."""
    if not isinstance(pred, CorrelatedPredictive):
        return pred
    left_out = jax.tree.map(lambda a: padding.resized(a, len(pred.mean)), pred._left_out)
    return dataclasses.replace(pred, _left_out=left_out)


def conditional_share(result: Posterior | Predictive) -> Float[np.ndarray, "*batch 1 K"] | float:
    """Each output's SD given the others, over its own: how much finer its digits must be.

    The result must not be traced.
    """
    if isinstance(result, CorrelatedPosterior):
        U = np.asarray(result._noise.root.high, float)
    elif isinstance(result, CorrelatedPredictive):
        U = np.asarray(result._root, float)
    else:
        return 1.0
    regular = (np.linalg.diagonal(U)[..., None] > 0).all(-2, keepdims=True)
    U = np.where(regular, U, np.eye(U.shape[-1]))
    shares = 1 / (np.linalg.norm(U, axis=-2) * np.linalg.norm(np.linalg.inv(U), axis=-1))
    single_row = isinstance(result, Predictive) and result.mean.ndim == shares.ndim
    return shares if single_row else shares[..., None, :]


def _cov(pred: CorrelatedPredictive) -> Float[Array, "M K K"]:
    L, (whole, pull, rest) = pred._root, pred._left_out
    scale = pred.scale if whole is None else whole
    if pull is not None and rest is not None:
        shrunk = pull / (1 + jnp.sqrt(rest))[:, None]
        L = L - shrunk[:, :, None] * (pull @ L)[:, None]
    absent = scale == jnp.inf
    root = L * jnp.where(absent, 0, scale)[..., None, :]
    unbounded = absent[..., None] & jnp.eye(scale.shape[-1], dtype=bool)
    return student.inflate(jnp.where(unbounded, jnp.inf, root.mT @ root), pred.dof, 1)


def _log_prob(member: tuple[CorrelatedPredictive, Float[Array, "... K"]]) -> Float[Array, "..."]:
    pred, y = member
    L, (whole, pull, rest), k = pred._root, pred._left_out, len(pred._root)
    scale = pred.scale if whole is None else whole
    # A missing target gives NaN, but leaves the other rows' gradients alone.
    absent, missing = (scale == jnp.inf).any(-1), jnp.isnan(y).any(-1)
    scale = jnp.where(absent[..., None], 1.0, scale)
    t = matrix_t.whitened(L, jnp.where((absent | missing)[..., None], 0.0, y - pred.mean) / scale)
    squares, log_det = (t * t).sum(-1), jnp.log(scale * L.diagonal()).sum(-1)
    if pull is not None and rest is not None:
        squares += (t * pull).sum(-1) ** 2 / rest
        log_det += jnp.log(rest) / 2
    density = student.log_density(squares, float(k), pred.dof) - log_det
    return jnp.where(absent, 0.0, jnp.where(missing, jnp.nan, density))


def refitted_root(
    post: CorrelatedPosterior, b: Factored, rows: Rows, wanted: Bool[Array, ""]
) -> CorrelatedPosterior:
    """If `wanted`, a mixture with the noise of the fit `b` that stands for it: see `loo`."""
    X, Y = rows.weighted()
    residuals, eye = (Y - X @ b.mean) / b.sigma, jnp.eye(len(b.sigma))
    basis = b.basis
    if post._per_output:
        basis = jax.tree.map(lambda a: a[0], basis)
    u = jnp.where(basis.flat(len(b.mean))[:, None], 0, basis.adjoint(X.T @ residuals) / b.sigma[0])
    # What the noise was before any rows is uncorrelated.
    Z = jnp.vstack([safe_sqrt(student.finite(post._noise_dof)) * eye, residuals, u])
    root = householder.full_rank(jnp.where(wanted, Z, jnp.eye(len(Z), len(eye))))
    noise = post._noise._replace(root=jnp.where(wanted, root, post._noise.root))
    return dataclasses.replace(post, _noise=noise)


def left_out(
    post: CorrelatedPosterior,
    b: Factored,
    marginals: Predictive,
    rows: Rows,
    residual: Float[Array, "N K"],
    complement: Float[Array, "N #K"],
    residual_error: Float[Array, "N K"],
    leverage_error: Float[Array, "N #K"],
) -> CorrelatedPredictive:
    """The joint leave-one-out predictions, from the quantities of `loo`."""
    L = correlation_root(post)
    live, total = rows.live(), b.spread**2 * student.finite(b.dof)
    unit = jnp.sqrt(total * complement)
    pull = matrix_t.whitened(L, residual / unit)
    rest = 1 - (pull * pull).sum(1)

    amplified = (triangular.solve(L, jnp.eye(len(L))) ** 2).sum(1)
    error = 2 * jnp.sqrt((residual_error / unit) ** 2 @ amplified * (1 - rest))
    error += (leverage_error / complement).max(1) * (1 - rest)
    proper = ~(live & (post._noise_dof == 0) & (rest <= 4 * error))
    accurate = ~live | (error <= accuracy.LOO_VARIANCE * rest)
    status = worst(marginals.status, proper=proper.all(), accurate=accurate.all())

    variance = total / (student.finite(b.dof - 1) * complement * rows.precisions()[:, None])
    scale = jnp.where(live[:, None], b.sigma * jnp.sqrt(variance), jnp.inf)
    parts = LeftOut(scale, pull, rest * nan_unless(proper))
    return _with_root(dataclasses.replace(marginals, status=status), L, parts)
