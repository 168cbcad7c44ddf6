"""The posterior of drifting weights at each row, given all the rows.

With w = mean + T u, a row's filtered posterior is |R u|², and the next step adds B e to u for a
standard normal e. With v = u + B e, reflections turn |e|² + |R (v - B e)|² into |C e + K v|² and a
part in v alone. Later rows see only v, so their posterior |S v|² replaces that part. Eliminating e
then leaves the S of u. Neither R nor B is ever inverted, so flat priors and singular steps are no
special cases.
"""

import dataclasses
from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from .. import _backend
from .._base.status import nan_unless, worst
from .._linalg import householder, triangular
from . import accuracy, drift, outputs, student
from .posterior import Posterior, posterior_operation, safe_sqrt
from .prior import Prior

Square = Float[Array, "D D"]
Means = Float[Array, "D K"]


def smoothed(path: Posterior, step: Prior, elapsed: Float[Array, " N"] | None) -> Posterior:
    """`path` is the batch of filtered posteriors, and so is the result."""
    if path._sigma.ndim == 1:  # the outputs share their factor
        return _backend.run(_SMOOTH, path, step, elapsed, dtype=path._dtype)

    def alone(k: outputs.Index) -> Posterior:
        own = jax.vmap(partial(outputs.of_posterior, output=k))(path)
        return smoothed(own, outputs.of_prior(step, k), elapsed)

    join = partial(outputs.joined_posteriors, own_bases=path._per_output, own_counts=False)
    return jax.vmap(join, 1)(outputs.each(alone, *path._outputs))


def _smooth(path: Posterior, step: Prior, elapsed: Array | None, dtype: DTypeLike) -> Posterior:
    path, step = _backend.cast((path, step), jnp.float64)
    n, d, last = len(path.status), path._n_features, path[-1]
    times = jnp.ones(n - 1) if elapsed is None else elapsed[1:].astype(float)
    T, coordinates = last._basis, drift.coordinates(last._basis, d)
    B = coordinates(step._basis.apply(jnp.eye(d)))
    # A singular root has directions of u that move no weight, and the means say nothing of those.
    # So they are unknowns beside e, without a ridge.
    hidden = jnp.zeros((d, 0)) if T.root is None else jnp.eye(d) - coordinates(T.root)
    is_hidden = hidden.diagonal() > 0.5
    hidden, ridge = jnp.where(is_hidden, hidden, 0), jnp.diag(jnp.append(jnp.ones(d), ~is_hidden))
    m = len(ridge)

    def back(
        later: tuple[Square, Means], row: tuple[Square, Means, Array]
    ) -> tuple[tuple[Square, Means], tuple[Square, Means]]:
        (S, mean), (R, filtered, time) = later, row
        moves = jnp.hstack([B * safe_sqrt(time), hidden])
        # The rows of S only give this matrix full rank. They change neither C nor K.
        zeros = jnp.zeros((m, d))
        rows = jnp.block([[ridge, zeros], [-R @ moves, R], [zeros.T, S]])
        C, K = jnp.split(householder.full_rank(rows)[:m], [m], axis=1)
        mean -= time * step._mean_columns(d)
        mean += T.apply(moves @ triangular.solve(C, K @ coordinates(mean - filtered)))
        # This is C + K moves, whose terms would cancel after a large step.
        top = triangular.solve(C, ridge, transposed=True)
        S = householder.full_rank(jnp.block([[top, K], [S @ moves, S]]))[m:, m:]
        return (S, mean), (S, mean)

    R, means = triangular.unpack(path._state.factor), path._state.mean
    end = triangular.invertible(R[-1]), means[-1]
    earlier = lax.scan(back, end, (R[:-1], means[:-1], times), reverse=True)[1]
    factors, means = (jnp.concatenate([a, b[None]]) for a, b in zip(earlier, end))
    factors *= nan_unless(triangular.determined(R[-1]).all())
    magnitudes = lax.cummax(lax.stop_gradient(path._state.magnitude), reverse=True)
    return jax.vmap(partial(_posterior, last, dtype))(factors, means, magnitudes)


def _posterior(
    last: Posterior, dtype: DTypeLike, R: Square, mean: Means, magnitude: Float[Array, " K"]
) -> Posterior:
    """It has the noise and the evidence of the last, for which the offset takes R's determinant."""
    state = last._state
    offset = state.offset + jnp.log(R.diagonal() / triangular.unpack(state.factor).diagonal()).sum()
    state = state._replace(factor=triangular.pack(R), mean=mean, offset=offset, magnitude=magnitude)
    post = dataclasses.replace(last, _state=state)
    statuses = _statuses(lax.stop_gradient(post), dtype)
    return dataclasses.replace(
        post, status=statuses.max(), _statuses=statuses if len(statuses) > 1 else None
    )


def _statuses(post: Posterior, dtype: DTypeLike) -> Int[Array, " K"]:
    """Those of the last row, unless this row's own factor is too sensitive."""
    (packed, mean, rss, magnitude, count, _), d = post._state, post._n_features
    R, limits = triangular.unpack(packed), accuracy.limits(dtype, d)
    norms, variances = (R * R).sum(0), triangular.variances(R)
    how = accuracy.Sensitivity(norms * variances, magnitude**2, (norms + variances).sum())
    noise = student.noise_ratio(rss, count - post._basis.flat(d).sum(), post._noise_dof)
    fit = accuracy.Outcome(mean, rss, noise, post.log_evidence_per_output, count)
    error = max(accuracy.rounding(0), limits.storage_error)
    accurate = accuracy.within_tolerances(limits, how, fit, error)
    return worst(post.status_per_output, accurate=accurate & accuracy.storable(limits, how, fit))


_SMOOTH = posterior_operation(_smooth)
