"""The posterior of drifting weights at each row, given all the rows.

With w = mean + T u, a row's filtered posterior is |R u|², and the next step adds B e to u for a
standard normal e. With v = u + B e, reflections turn |e|² + |R (v - B e)|² into |C e + K v|² and a
part in v alone. Later rows see only v, so their posterior |S v|² replaces that part. Eliminating e
then leaves the S of u. Neither R nor B is ever inverted, so flat priors and singular steps are no
special cases. `cpp/model/smoothing.h` is the same recursion in C++.
"""

import dataclasses
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from .. import _backend
from .._backend import Kernel, Operation
from .._base.status import nan_unless, worst
from .._linalg import householder, triangular
from . import accuracy, drift, outputs, student
from .posterior import Posterior, posterior_operation, safe_sqrt
from .prior import Prior

Square = Float[Array, "D D"]
Means = Float[Array, "D K"]


class _Path(NamedTuple):
    factors: Float[Array, "N half D+1"]  # packed
    means: Float[Array, "N D K"]  # of u


class _Moves(NamedTuple):
    """What a step of length 1 adds to u."""

    root: Square
    shift: Means
    # Under a singular prior some directions of u move no weight, so the means say nothing of them.
    # They are unknowns beside e, without a ridge. The other columns are 0.
    hidden: Square | None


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
    (n, d, k), last = path._state.mean.shape, path[-1]
    T, origin, coordinates = last._basis, last._state.mean, drift.coordinates(last._basis, d)
    hidden = None
    if T.root is not None:
        hidden = jnp.eye(d) - coordinates(T.root)
        hidden = jnp.where(hidden.diagonal() > 0.5, hidden, 0)
    shift = jnp.broadcast_to(coordinates(step._mean_columns(d)), (d, k))
    moves = _Moves(coordinates(step._basis.apply(jnp.eye(d))), shift, hidden)
    filtered = _Path(path._state.factor, jax.vmap(coordinates)(path._state.mean - origin))
    elapsed = jnp.ones(n) if elapsed is None else elapsed.astype(float)
    factors, means = _backend.run(_BACKWARD, filtered, moves, elapsed)

    factors *= nan_unless(triangular.determined(triangular.unpack(last._state.factor)).all())
    means = origin + jax.vmap(T.apply)(means)
    magnitudes = lax.cummax(lax.stop_gradient(path._state.magnitude), reverse=True)
    return jax.vmap(partial(_posterior, last, dtype))(factors, means, magnitudes)


def _backward(filtered: _Path, step: _Moves, elapsed: Float[Array, " N"]) -> _Path:
    d = len(step.root)
    hidden = jnp.zeros((d, 0)) if step.hidden is None else step.hidden
    ridge = jnp.diag(jnp.append(jnp.ones(d), hidden.diagonal() == 0))
    m = len(ridge)

    def back(
        later: tuple[Square, Means], row: tuple[_Path, Array]
    ) -> tuple[tuple[Square, Means], _Path]:
        (S, mean), ((packed, centre), time) = later, row
        R, moves = triangular.unpack(packed), jnp.hstack([step.root * safe_sqrt(time), hidden])
        # The rows of S only give this matrix full rank. They change neither C nor K.
        zeros = jnp.zeros((m, d))
        rows = jnp.block([[ridge, zeros], [-R @ moves, R], [zeros.T, S]])
        C, K = jnp.split(householder.full_rank(rows)[:m], [m], axis=1)
        mean -= time * step.shift
        mean += moves @ triangular.solve(C, K @ (mean - centre))
        # This is C + K moves, whose terms would cancel after a large step.
        top = triangular.solve(C, ridge, transposed=True)
        S = householder.full_rank(jnp.block([[top, K], [S @ moves, S]]))[m:, m:]
        return (S, mean), _Path(triangular.pack(S), mean)

    S, mean = triangular.invertible(triangular.unpack(filtered.factors[-1])), filtered.means[-1]
    rows = jax.tree.map(lambda a: a[:-1], filtered), elapsed[1:]
    earlier = lax.scan(back, (S, mean), rows, reverse=True)[1]
    return _Path._make(
        jnp.vstack([a, b[None]]) for a, b in zip(earlier, (triangular.pack(S), mean))
    )


def _posterior(
    last: Posterior, dtype: DTypeLike, packed: Array, mean: Means, magnitude: Float[Array, " K"]
) -> Posterior:
    """It has the noise and the evidence of the last, for which the offset takes R's determinant."""
    state = last._state
    own, old = (triangular.unpack(a).diagonal() for a in (packed, state.factor))
    offset = state.offset + jnp.log(own / old).sum()
    state = state._replace(factor=packed, mean=mean, offset=offset, magnitude=magnitude)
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
_BACKWARD = Operation(
    _backward, lambda filtered, *_: filtered, lambda *_: Kernel("filter", {"backward": True})
)
