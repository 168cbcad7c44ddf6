"""The posterior of far more features than rows: a small inner posterior, and its `Frame`."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Shaped

from .._backend import cast, run
from .._base.inputs import MAX_FEATURES
from .._base.pair import joined, leading
from .._base.rows import Rows
from .._base.status import worst
from .._linalg import triangular
from . import accuracy, compression, conditioning, span
from .accuracy import SPAN
from .conditioning import Settings
from .factor import Factor
from .low_rank import Frame, Lifted
from .posterior import Posterior, dense, factored, posterior_operation
from .predictive import Predictive
from .prior import Prior
from .problem import Basis
from .span import Scaled
from .summary import Data

Fit = Callable[[Settings, Rows, DTypeLike], Posterior]  # hashable, and cached by its value


def suits(settings: Settings, data: Data, proportional: bool) -> bool:
    prior = settings.prior
    one_basis = prior._root is None and (proportional or not prior._per_output)
    return isinstance(data, Rows) and data.sizes.wide and one_basis


class LowRank(NamedTuple):
    """The `Form` in which w = origin + frame.lifted(v), and v has the posterior `inner`."""

    frame: Frame
    origin: Float[Array, "D #K"]
    inner: Posterior

    def width(self, d: int) -> int:
        size, form = self.inner._n_features, self.inner._form
        return d + (size if form is None else form.width(size))

    def factor(self, post: Posterior) -> Factor:
        inner = factored(self.inner._marginals).factor
        return Lifted(self.frame, inner, jnp.atleast_2d(self._stretch(post)), post._state.rss.size)

    def dense(self, post: Posterior) -> Posterior:
        inner = _embedded(_triangles(self.of(post)), self.frame.matrix(), self._stretch(post))
        # Flat weights beyond the slots left no trace, so no later rows can determine them.
        whole = not len(self.frame.slots) or ~self.inner._basis.flat(self.frame.size)[-1]
        state, status = (
            inner._state._replace(mean=post._state.mean),
            worst(post.status, valid=whole),
        )
        return dataclasses.replace(inner, _state=state, _basis=post._basis, status=status)

    def updated(self, post: Posterior, rows: Rows) -> Posterior:
        from .forms import updated  # which chooses among the forms, and so imports this one

        n, d = len(leading(self.frame.Q)) + len(rows.X), post._n_features
        if rows.sizes._replace(n=n).wide:
            return (
                run(_UPDATE, post, rows, inner=updated, dtype=post._dtype) if len(rows.X) else post
            )
        if d > MAX_FEATURES:
            raise ValueError(
                f"post has {d:,} features, and so holds at most {d // 4:,} rows, but these would "
                f"make {n:,}. Masked rows count too. Drop rows, or use up to {MAX_FEATURES:,} "
                "features, which take any number."
            )
        return updated(dense(post), rows)

    def of(self, post: Posterior) -> Posterior:
        """The inner posterior, with any doubt that has since been cast on the whole."""
        return dataclasses.replace(self.inner, status=post.status)

    def _stretch(self, post: Posterior) -> Float[Array, "*K D"]:
        """It differs from 1 only by the rounding of the stored scales."""
        implied = lifted_scale(self.frame, self.inner._basis.scale)
        regular = (implied > 0) & (implied < jnp.inf)
        stretch = jnp.where(regular, post._basis.scale, 1) / jnp.where(regular, implied, 1)
        return jnp.broadcast_to(stretch, (*stretch.shape[:-1], post._n_features))


def posterior(settings: Settings, rows: Rows, inner: Fit, dtype: DTypeLike) -> Posterior:
    return run(_FIT, settings, rows, inner=inner, dtype=dtype)


def _fitted(settings: Settings, rows: Rows, inner: Fit, dtype: DTypeLike) -> Posterior:
    small = compression.compressed(settings, rows, dtype, any_noise=False)
    post = inner(small.settings, small.rows, dtype)
    return lifted(LowRank(small.frame, small.origin, post), small.cancelled, dtype)


_FIT = posterior_operation(_fitted)


def lifted_scale(frame: Frame, scale: Float[Array, "*K R"] | Float[Array, ""]) -> Array:
    """The prior scales of all the weights, from those of the inner basis."""
    if not scale.ndim:
        return scale
    spare = scale[..., -1:]
    units = jnp.broadcast_to(frame.units, frame.Q.shape[1])
    return frame.with_slots(units * jnp.where((units == 0) & (spare == jnp.inf), 0, spare), scale)


def lifted(form: LowRank, cancelled: Float[Array, " K"], dtype: DTypeLike) -> Posterior:
    """The posterior of all the weights, from an inner one as an operation returned it."""
    frame, inner = form.frame, cast(joined(form.inner), jnp.float64)
    state, mean = inner._state, form.origin + frame.lifted(inner._state.mean.T).T
    magnitude = lax.stop_gradient(jnp.sqrt(state.magnitude**2 + cancelled / inner._sigma**2))
    noise_ratio = factored(inner._marginals).spread ** 2
    evidence = inner.log_evidence_per_output.ravel()
    fit = accuracy.Outcome(mean, state.rss, noise_ratio, evidence, state.count)
    limits, leak = accuracy.limits(dtype, frame.size), frame.leak / _noise(inner)
    accurate = accuracy.span_suffices(limits, frame.skew, leak, magnitude**2, fit)

    state, status = state._replace(magnitude=magnitude), worst(inner.status, accurate=accurate)
    inner = dataclasses.replace(inner, _state=state, status=status)
    state = state._replace(factor=form._replace(inner=inner), mean=mean)
    basis = Basis(lifted_scale(frame, inner._basis.scale), None)
    return dataclasses.replace(inner, _state=state, _basis=basis)


def _noise(inner: Posterior) -> Float[Array, ""]:
    """The least noise of any output, in the units of the scaled rows."""
    scale = inner._basis.scale
    return lax.stop_gradient((inner._sigma / (scale[..., -1] if scale.ndim else scale)).min())


def predicted(
    post: Posterior,
    X: Shaped[Array, "M D"],
    weights: Array | None,
    inner: Callable[[Posterior, Array, Array | None], Predictive],
) -> Predictive:
    """`predict` inside an operation, by that of the inner posterior. It reads X only once."""
    form: LowRank = post._state.factor
    if weights is not None:
        X = jnp.where((weights == 0)[:, None] & ~jnp.isfinite(X), 0, X)
    pred = inner(form.of(post), form.frame.coordinates(X), weights)
    return _moved(pred, compression.times(X, form.origin, jnp.ones(len(X), bool))[0])


def left_out(
    post: Posterior, rows: Rows, inner: Callable[[Posterior, Rows], Predictive]
) -> Predictive:
    """`loo` inside an operation, by that of the inner posterior."""
    form: LowRank = post._state.factor
    offsets = compression.times(rows.X, form.origin, rows.live())[0]
    y = (rows.Y - offsets).reshape(rows.y.shape)
    small = rows._replace(X=form.frame.coordinates(rows.X, rows.live()), y=y)
    return _moved(inner(form.of(post), small), jnp.where(rows.observed(), offsets, 0))


def _moved(pred: Predictive, offsets: Float[Array, "M #K"]) -> Predictive:
    offsets = offsets if pred.mean.ndim == 2 else offsets[:, 0]
    return dataclasses.replace(pred, mean=pred.mean + offsets)


def _triangles(inner: Posterior) -> Posterior:
    return inner if inner._form is None else inner._form.dense(inner)


def _embedded(inner: Posterior, C: Float[Array, "R S"], stretch: Float[Array, "*K S"]) -> Posterior:
    """The same posterior in coordinates of which C gives the old ones. The directions that C
    ignores are like the spare one. The caller replaces the basis."""
    (old, new), state = C.shape, inner._state
    flat = Settings(Prior.tree_unflatten(0, (0.0, jnp.inf, None)), jnp.ones(()), None)

    def one(packed: Array, stretch: Array) -> tuple[Array, Array]:
        R = triangular.unpack(packed)
        Z = jnp.vstack([R @ C, R[-1, -1] * (jnp.eye(new) - C.T @ C)]) * stretch
        settings = jax.tree.map(jnp.float64, flat)
        fit = conditioning.posterior(settings, Rows(Z, jnp.zeros(len(Z))), (), jnp.float64)
        growth = (new - old) * jnp.log(jnp.where(R[-1, -1] == 0, 1, R[-1, -1]))
        return fit._state.factor.high, growth + jnp.log(stretch).sum()

    mapped = jax.vmap(one) if inner._sigma.ndim else one
    factor, growth = mapped(state.factor, jnp.broadcast_to(stretch, (*inner._sigma.shape, new)))
    # The rows of C are orthonormal only to rounding, which a huge column would magnify.
    mean = C.T @ state.mean
    mean += lax.stop_gradient(C.T @ (state.mean - C @ mean))
    state = state._replace(factor=factor, mean=mean, offset=state.offset + growth)
    return dataclasses.replace(inner, _state=state)


def _updated(
    post: Posterior, rows: Rows, inner: Callable[[Posterior, Rows], Posterior], dtype: DTypeLike
) -> Posterior:
    """The new span is that of the old basis and the new rows."""
    post = cast(post, jnp.float64)
    form: LowRank = post._state.factor
    old, before, n = form.frame, _triangles(form.of(post)), len(form.frame.Q)
    moved, noise = compression.shifted(rows, form.origin, old.units), _noise(before)

    # Each row of the old basis is as long as what the posterior knows along it.
    R = lax.stop_gradient(triangular.unpack(before._state.factor))
    lengths = jnp.linalg.norm(R, axis=-2).reshape(-1, old.size).max(0)[:n] * noise
    lengths = jnp.where((lengths > 0) & (lengths < jnp.inf), lengths, 1)
    factors = jnp.hstack([lengths, jnp.ones(len(rows.X))])
    both = Scaled(jnp.vstack([old.Q, moved.scaled.whole()]), factors, jnp.ones(()))
    earlier = SPAN.noise_share / before._state.magnitude.max()
    found = span.basis(both, noise, jnp.fmin(moved.tolerance(before._sigma), earlier))
    # A row of zeros in the old basis stands for a phantom feature, which it keeps.
    kept = jnp.where((found.L[:n] == 0).all(1), lengths, 0)
    found = span.moving(
        found, both, jnp.hstack([kept, jnp.full(len(rows.X), span.phantom(found, noise))])
    )

    errors = jnp.maximum(old.skew, found.skew), jnp.hypot(old.leak, found.leak)
    frame = Frame(found.Q, old.units, old.slots, *lax.stop_gradient(errors))
    C = jax.scipy.linalg.block_diag(found.L[:n] / lengths[:, None], jnp.eye(old.size - n))
    after = inner(run(_GROW, before, C, dtype=dtype), moved.within(frame, found.L[n:]))
    return lifted(LowRank(frame, form.origin, after), moved.cancelled, dtype)


def _grown(inner: Posterior, C: Float[Array, "R S"], dtype: DTypeLike) -> Posterior:
    (old, new), scale = C.shape, inner._basis.scale
    if scale.ndim:  # the new coordinates have the scale of the first
        scale = jnp.pad(scale, [(0, 0)] * (scale.ndim - 1) + [(new - old, 0)], "edge")
    return dataclasses.replace(_embedded(inner, C, jnp.ones(())), _basis=Basis(scale, None))


_UPDATE, _GROW = posterior_operation(_updated), posterior_operation(_grown)
