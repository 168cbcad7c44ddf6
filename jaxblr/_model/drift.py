"""Let the weights of a posterior move, or forget some of what it knows.

Both keep the mean's coordinates, and replace the factor R by U⁻¹R for a triangular U.
`cpp/model/drift.h` is the same operation in C++.
"""

import dataclasses
from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float

from .. import _backend
from .._backend import Kernel, Operation
from .._base.rows import Rows
from .._base.status import nan_unless, worst
from .._linalg import householder, triangular
from . import accuracy, outputs
from .conditioning import SETTLED_FIELDS, posterior_type
from .posterior import Posterior, safe_sqrt
from .prior import Prior
from .problem import Basis


def moved(post: Posterior, step: Prior) -> Posterior:
    if post._per_output or post._has_gaps:
        return _apart(post, lambda one, k: moved(one, outputs.of_prior(step, k)))
    return _backend.run(_DRIFT, post, step, dtype=post._dtype)


def discounted(post: Posterior, factor: Float[Array, ""]) -> Posterior:
    if post._per_output or post._has_gaps:
        return _apart(post, lambda one, _: discounted(one, factor))
    return _backend.run(_DISCOUNT, post, factor, dtype=post._dtype)


def _apart(post: Posterior, change: Callable[[Posterior, outputs.Index], Posterior]) -> Posterior:
    each = outputs.each(lambda k: change(outputs.of_posterior(post, k), k), *post._outputs)
    return outputs.joined_posteriors(each, post._per_output, post._has_gaps)


def lasting(step: Prior, time: Float[Array, ""]) -> Prior:
    """The step whose mean and variance are so many times as large. It is NaN for a bad time."""
    time *= nan_unless((time >= 0) & (time < jnp.inf))
    times = lambda factor, a: factor * jnp.where((time == 0) & ~jnp.isfinite(a), 0, a)
    scale, root = jax.tree.map(partial(times, safe_sqrt(time)), (step._scale, step._root))
    return step._with(times(time, step.mean), scale, root)


def _row_sizes(T: Basis, d: int) -> Float[Array, "D 1"]:
    if T.root is None:
        return T.apply(jnp.ones((d, 1)))
    return jnp.linalg.norm(lax.stop_gradient(T.root), axis=1, keepdims=True)


def coordinates(T: Basis, d: int) -> Callable[[Float[Array, "D M"]], Float[Array, "D M"]]:
    """What solves T u = w by least squares. An entry of u that the others can replace is 0."""
    sizes = _row_sizes(T, d)
    unit = jnp.where(sizes == 0, 1, sizes)
    if T.root is None:
        return lambda w: w / unit
    rows = Rows(lax.stop_gradient(T.root) / unit, jnp.eye(d) / unit)
    form = householder.triangularize(rows, jnp.zeros((d, d)), accuracy.RANK_TOLERANCE)
    inverse = triangular.solve(triangular.invertible(form.R), form.z)

    def solve(w: Array) -> Array:
        u = inverse @ w
        for _ in range(2):  # these steps change no value, but carry the derivatives in T
            u += inverse @ (w - T.root @ u)
        return u

    return solve


def _in_basis(T: Basis, step: Prior, d: int, dtype: DTypeLike) -> tuple[Array, Bool[Array, ""]]:
    """B such that T B is a root of the step's covariance, and whether there is one."""
    valid = (step._basis.scale >= 0) & (step._basis.scale < jnp.inf)
    moves = jnp.hstack([step._basis.apply(jnp.eye(d)), step._mean_columns(d)])
    B, sizes = coordinates(T, d)(moves), _row_sizes(T, d)
    allowed = (sizes != 0) | (moves == 0)
    if T.root is not None:
        left, size = (
            jnp.linalg.norm(lax.stop_gradient(a / jnp.where(sizes == 0, 1, sizes)), axis=0)
            for a in (moves - T.root @ B, moves)
        )
        allowed &= left <= accuracy.off_range(dtype) * size
    return B[:, :d], valid.all() & allowed.all() & jnp.isfinite(moves).all()


def _drift(post: Posterior, step: Prior, dtype: DTypeLike) -> Posterior:
    post, step = _backend.cast((post, step), jnp.float64)
    d = post._n_features
    B, valid = _in_basis(post._basis, step, d, dtype)
    widening = lambda R: householder.widening(R @ B)
    shift = step.mean[:, None] if step.mean.ndim == 1 else step.mean
    return _widened(post, widening, shift, valid, accuracy.DRIFT_MARGIN, dtype)


def _discount(post: Posterior, factor: Float[Array, ""], dtype: DTypeLike) -> Posterior:
    post, factor = _backend.cast((post, factor.astype(float)), jnp.float64)
    # A pinned weight has nothing to forget, and its row of R must not fade away.
    free = post._basis.apply(jnp.eye(post._n_features)).any(0)
    widening = lambda R: jnp.diag(jnp.where(free & triangular.determined(R), factor**-0.5, 1))
    return _widened(post, widening, 0, (factor > 0) & (factor < jnp.inf), 0, dtype)


def _widened(
    post: Posterior,
    widening: Callable[[Array], Array],
    shift: Array | float,
    valid: Bool[Array, ""],
    margin: float,
    dtype: DTypeLike,
) -> Posterior:
    """The offset takes the change of R's determinant, so that the evidence stays as it is.

    A step far larger than a posterior SD makes terms of the size of U cancel. They join the
    state's magnitude, so that later updates still count their rounding.

    While weights are undetermined, that size counts twice. Such steps leave the earlier rows tiny
    beside the next, whose new part can then pass for rounding error and be dropped. The step after
    it makes what was dropped large again.
    """
    state = post._state
    R = triangular.unpack(state.factor.reshape(-1, *state.factor.shape[-2:]))
    U = jax.vmap(widening)(R)
    wider = jax.vmap(triangular.solve)(U, R)
    factor = triangular.pack(wider).reshape(state.factor.shape)
    offset = state.offset - jnp.log(jnp.linalg.diagonal(U)).sum(1)
    cancelled = margin * jnp.linalg.norm(lax.stop_gradient(U), axis=(1, 2))
    cancelled = jnp.where(jax.vmap(triangular.determined)(R).all(1), cancelled, cancelled**2)
    if margin:
        cancelled += margin * jax.vmap(_hidden)(*lax.stop_gradient((R, U, wider)))
    magnitude = jnp.hypot(lax.stop_gradient(state.magnitude), cancelled)
    state = state._replace(
        factor=factor, mean=state.mean + shift, offset=offset, magnitude=magnitude
    )
    accurate = ~(cancelled > accuracy.most_cancelled(dtype))
    statuses = worst(post.status_per_output, valid=valid, accurate=accurate)
    return dataclasses.replace(
        post,
        _state=state,
        log_evidence_per_output=post.log_evidence_per_output * nan_unless(valid),
        status=statuses.max(),
        _statuses=statuses if len(statuses) > 1 else None,
    )


def _hidden(R: Array, U: Array, wider: Array) -> Float[Array, ""]:
    """The condition number of R, if rounding has spoilt it and a large step would hide that.

    Later updates judge a posterior afresh, and would see only the wider factor.
    """
    pivots = jnp.where(triangular.determined(wider), wider.diagonal(), jnp.inf)
    condition = jnp.linalg.norm(R / pivots)
    large = (U * U).sum() > len(U) + accuracy.MODEST_STEP
    return jnp.where(large & (condition * accuracy.RANK_TOLERANCE > 1), condition, 0)


def _declare(post: Posterior, _: object, dtype: DTypeLike) -> Posterior:
    return posterior_type(post, post._n_features, post._outputs, dtype)


def constants(dtype: DTypeLike) -> dict[str, float]:
    """What a kernel needs to take a step."""
    return {
        "rank_tolerance": accuracy.RANK_TOLERANCE,
        "off_range": accuracy.off_range(dtype),
        "margin": accuracy.DRIFT_MARGIN,
        "modest_step": accuracy.MODEST_STEP,
        "most_cancelled": accuracy.most_cancelled(dtype),
    }


def _kernel(post: Posterior, change: Prior | Array, dtype: DTypeLike) -> Kernel:
    given = {**constants(dtype), "moves": isinstance(change, Prior)}
    return Kernel("drift", given, unchanged=SETTLED_FIELDS)


_DRIFT, _DISCOUNT = Operation(_drift, _declare, _kernel), Operation(_discount, _declare, _kernel)
