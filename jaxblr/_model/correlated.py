"""Outputs whose noises are correlated.

The noise covariance is inverse-Wishart, with noise_dof + K - 1 degrees of freedom and the scale
matrix noise_dof diag(sigma²), and the weights are matrix-normal. Each output alone then has the
posterior of a plain fit. All that is new is the triangle U with

    U'U = noise_dof I + E'E,

where E holds the residuals of the rows and of the prior, in units of each output's sigma.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int

from .. import _backend
from .._backend import Operation, cast, per_member
from .._base import status as statuses
from .._base.pair import Precise, array_type, joined, leading, pair_type
from .._base.pytree import keeps_float64, pytree
from .._base.rows import Rows
from .._base.status import Status, nan_unless, worst
from .._linalg import triangular
from . import accuracy, conditioning, counts, derivatives, matrix_t, reduction, student
from . import outputs as by_output
from .conditioning import Settings, Start
from .correlated_summary import (
    fields_of,
    joint_summary,
    joints,
    require_outputs,
    require_whole_rows,
)
from .posterior import Posterior, factored, require_room, safe_sqrt
from .prior import Prior
from .problem import Problem
from .summary import Data, Summary, observations, sizes

# Ratios of prior scales to noises that differ by less than this were rounded from the same one.
SAME_RATIO = 2e-6

_UNEQUAL_RATIOS = (
    "With correlated=True, prior.scale / sigma_y must be the same for every output, since the "
    "prior scales with the noise. Pass one sigma_y, or give each output a prior in proportion to "
    "its own, as in Prior(mean, scale[:, None] * sigma_y)."
)
_IMPROPER = (
    "IMPROPER: the data do not determine a weight that has a flat prior, or the covariance of the "
    "noise, so the values are NaN. That takes at least as many rows as outputs and flat weights "
    "together, and no output that is a combination of the others. Add rows, drop outputs, or pass "
    "a finite prior scale, sigma_y and a positive noise_dof."
)


class Noise(NamedTuple):
    """What a correlated posterior holds beside its marginals."""

    root: Precise  # U, (K, K). It is singular while the posterior is improper
    log_evidence: Precise
    offset: Precise  # the log evidence less `_log_evidence`: 0, unless the posterior was learned


@pytree
class CorrelatedPosterior(Posterior):
    """A `Posterior` whose outputs have correlated noises, and so correlated weights.

    `mean`, `std`, `cov`, `interval` and `log_evidence_per_output` describe each output alone.
    `log_evidence`, `log_prob`, `entropy`, predictions and draws are joint.
    """

    _noise: Noise = dataclasses.field(kw_only=True)

    @property
    @keeps_float64
    def noise_cov(self) -> Float[Array, "*batch K K"]:
        """The scale matrix of the noise. Its diagonal is `sigma_y ** 2`."""
        return per_member(_noise_cov, self.status.ndim, self, dtype=self._dtype)

    @property
    def log_evidence(self) -> Float[Array, "*batch"]:
        """The joint log marginal likelihood of the outputs: a matrix-t density."""
        return leading(self._noise.log_evidence)

    @property
    def _marginals(self) -> Posterior:
        return Posterior(**fields_of(Posterior, self))


def with_noise(marginals: Posterior, noise: Noise) -> CorrelatedPosterior:
    return CorrelatedPosterior(**fields_of(Posterior, marginals), _noise=noise)


def correlation_root(post: CorrelatedPosterior) -> Float[Array, "K K"]:
    """The triangle L for which L'L is the correlation of the noise. Call it in an operation."""
    return unit_columns(post._noise.root) * nan_unless(post.status < Status.IMPROPER)


def unit_columns(U: Float[Array, "K K"]) -> Float[Array, "K K"]:
    return U / jnp.linalg.norm(U, axis=0)


def _noise_cov(post: CorrelatedPosterior) -> Float[Array, "K K"]:
    b = factored(post._marginals)
    root = correlation_root(post) * b.sigma * b.spread
    return root.T @ root


def require(data: Data, outputs: tuple[int, ...], settings: Settings) -> None:
    """Raise unless the shapes are those of a correlated model."""
    require_outputs(outputs)
    if isinstance(data, Rows):
        require_whole_rows(data)
    if settings.noise_dof is None:
        raise ValueError(
            "Correlated outputs need noise_dof, since the covariance of their noise is unknown. "
            "Pass how many rows sigma_y is worth as a guess, or 0 to leave it all to the data."
        )


def report(status: Int[Array, ""], culprit: Callable[[], str | None]) -> None:
    """`status.report`, with the further ways in which a correlated posterior can be improper."""
    if not isinstance(status, jax.core.Tracer) and int(status) == Status.IMPROPER:
        statuses.warn(_IMPROPER)
    else:
        statuses.report(status, culprit)


def same_ratios(prior: Prior, sigma: Float[Array, "*K"]) -> Bool[Array, ""]:
    """Whether the prior over the noise is the same for every output.

    NaN passes, since it is the fault of one output.
    """
    scale, root = prior._basis
    flat, sigma = scale == jnp.inf, jnp.reshape(sigma, (-1, 1))
    ratios = jnp.where(flat, 0, scale) / sigma
    differs = (abs(ratios - ratios[0]) > SAME_RATIO * ratios[0]).any()
    if root is None:
        return ~differs
    root, each = leading(root), jnp.where(flat, 1, sigma)
    if not prior._per_output:
        return ~(differs | (root.any(0) & (abs(each - each[0]) > SAME_RATIO * each[0])).any())
    root = root / each[:, None]
    size = jnp.linalg.norm(root[0], axis=1, keepdims=True)
    return ~(differs | (abs(root - root[0]) > SAME_RATIO * size).any())


def unequal_ratios(prior: Prior, sigma: Float[Array, "*K"]) -> str | None:
    same = same_ratios(prior, sigma)
    return None if isinstance(same, jax.core.Tracer) or same else _UNEQUAL_RATIOS


def posterior(settings: Settings, data: Data, dtype: DTypeLike) -> CorrelatedPosterior:
    """From rows, or from correlated summaries."""
    _, d, k = sizes(data)
    if settings.sigma.ndim or settings.prior._per_output:
        require_room("The factors of correlated outputs with their own sigma_y", k, d, d)
    if isinstance(data, Rows):
        return _posterior(settings, counts.resolved(data, dtype), data, dtype)
    return _posterior(settings, tuple(summary._checked() for summary in data), joints(data), dtype)


def updated(post: CorrelatedPosterior, rows: Rows) -> CorrelatedPosterior:
    return _posterior(post, counts.resolved(rows, post._dtype), rows, post._dtype)


def changed(post: Posterior, change: Callable[[Posterior], Posterior]) -> Posterior:
    """Move or widen the weights of any posterior, and leave its noise as it is."""
    marginals = change(post._marginals)
    if not isinstance(post, CorrelatedPosterior):
        return marginals
    return at_least(with_noise(marginals, post._noise), marginals.status_per_output.min())


def after_step(post: Posterior, step: Prior) -> Posterior:
    """The posterior, invalid if this step was random and not in proportion to each noise."""
    if not isinstance(post, CorrelatedPosterior):
        return post
    return at_least(post, worst(Status.OK, valid=same_ratios(step, post._sigma)))


def at_least(post: CorrelatedPosterior, status: Int[Array, ""]) -> CorrelatedPosterior:
    """The posterior with no better a status than this for any output."""
    failed = status >= Status.IMPROPER
    spoilt = lambda a: jnp.where(failed, jnp.nan, a)
    return dataclasses.replace(
        post,
        log_evidence_per_output=spoilt(post.log_evidence_per_output),
        status=jnp.maximum(post.status, status),
        _statuses=None if post._statuses is None else jnp.maximum(post._statuses, status),
        _noise=post._noise._replace(log_evidence=jax.tree.map(spoilt, post._noise.log_evidence)),
    )


def _posterior(start: Start, plain: Data, joint: Data, dtype: DTypeLike) -> CorrelatedPosterior:
    before = start._marginals if isinstance(start, Posterior) else start
    marginals = conditioning.posterior(before, plain, (sizes(plain).k,), dtype)
    mean, noise, status = _backend.run(_JOINT, start, joint, marginals, dtype=dtype)
    marginals = dataclasses.replace(marginals, _state=marginals._state._replace(mean=mean))
    return at_least(with_noise(marginals, noise), status)


class _Equivalent(NamedTuple):
    """A few rows that have the sums of squares and products of the data."""

    rows: Rows
    status: Int[Array, ""] | int
    error: Float[Array, ""] | float


def equivalent(joint: Data, d: int) -> _Equivalent:
    """From the rows themselves, or from summaries of [X Y]. Call it inside an operation."""
    if isinstance(joint, Rows):
        n, _, k = joint.sizes
        if n <= d + k:
            return _Equivalent(counts.as_weights(joint), Status.OK, 0.0)
        joint = (joined(joint_summary(joint, jnp.float64)),)
    seen = observations(joint)
    return _Equivalent(Rows(seen.rows.X[:, :d], seen.rows.X[:, d:]), seen.status, seen.error)


def _shared_problem(start: Start, rows: Rows) -> tuple[Problem, Float[Array, " K"]]:
    """The problem of all the outputs under the first one's prior and noise, which they then share.

    Also returns the units of each output in that problem.
    """
    _, d, k = rows.sizes
    if isinstance(start, Settings):
        basis, sigma = by_output.of_prior(start.prior, 0)._basis, start.sigma
        mean = jnp.broadcast_to(start.prior.mean.T, (k, d)).T
        P = jnp.where(basis.flat(d), 0.0, 1.0)[:, None]
    else:
        basis = jax.tree.map(lambda a: a[0], start._basis) if start._per_output else start._basis
        sigma, mean, factor = start._sigma, start._state.mean, start._state.factor
        P = triangular.unpack(factor[0] if sigma.ndim else factor)
    sigma = jnp.broadcast_to(sigma, (k,))
    units = sigma / sigma[0]
    # A row that does not exist may hold NaN, which must not reach the derivatives.
    usable = (rows.live() | rows.dormant())[:, None]
    X, Y = (jnp.where(usable, a.astype(jnp.float64), 0) for a in (rows.X, rows.y))
    rows = rows._replace(X=X, y=Y / units, mask=usable[:, 0])
    return Problem(rows, jnp.zeros(k), jnp.zeros((d, k)), mean / units, basis, P, sigma[0]), units


def _root_of(rows: Rows, above: Float[Array, "M K"]) -> Float[Array, "K K"]:
    """The triangle of the rows of X, stacked under some more. It has a derivative at any rank."""
    ones = lambda a: a if a is None else jnp.concatenate([jnp.ones(len(above), a.dtype), a])
    Z = jnp.vstack([above, rows.X])
    stacked = Rows(Z, jnp.zeros(len(Z)), ones(rows.weights), ones(rows.mask))
    summary: Summary = _backend.run(reduction._MERGE, stacked, outputs=(), dtype=jnp.float64)
    return joined(summary._R)


def moving_triangle(Z: Float[Array, "N K"], R: Float[Array, "K K"]) -> Float[Array, "K K"]:
    """The triangle R of Z, which has full rank, with derivatives in Z that keep it triangular."""
    R = lax.stop_gradient(R)
    Q = triangular.solve(R, Z.T, transposed=True, once=True)
    return triangular.cholesky(Q @ Q.T) @ R


def _joint(
    start: Start, joint: Data, marginals: Posterior, dtype: DTypeLike
) -> tuple[Float[Array, "D K"], Noise, Int[Array, ""]]:
    """The mean, the noise, and the status of what the outputs share."""
    start, marginals = cast((start, marginals), jnp.float64)
    state, prior_dof, (d, k) = marginals._state, marginals._noise_dof, marginals._state.mean.shape
    data = equivalent(joint, d)
    problem, units = _shared_problem(start, data.rows)
    solved = conditioning._by_householder(lax.stop_gradient(problem))
    _, u, _ = derivatives.solution(problem, solved.R, solved.u, solved.rss)
    mean = problem.mean + problem.basis.apply(u)

    if isinstance(start, CorrelatedPosterior):
        earlier, offset, valid = start._noise.root, start._noise.offset, jnp.bool(True)
    else:
        assert isinstance(start, Settings)
        earlier, offset = safe_sqrt(student.finite(prior_dof)) * jnp.eye(k), jnp.zeros(())
        valid = same_ratios(start.prior, start.sigma)
    residuals = (problem.rows.y - problem.rows.X @ mean) / problem.sigma
    above = jnp.vstack([earlier, problem.prior_factor() @ u])
    root = _root_of(problem.rows._replace(X=residuals), above)

    limits = accuracy.limits(dtype, d, "fit" if isinstance(start, Settings) else "update")
    error = jnp.maximum(data.error, max(accuracy.rounding(len(residuals)), limits.storage_error))
    if isinstance(start, Posterior):
        error += limits.update_error * jnp.sqrt(state.count)
    # The rows of `amplified` say how each output's rounding reaches the whitened outputs.
    regular = triangular.determined(root).all()
    amplified = triangular.solve(triangular.invertible(root), jnp.eye(k)) ** 2
    magnitude = state.magnitude**2 @ amplified
    singular = ~regular | (
        magnitude.max() * jnp.maximum(accuracy.RANK_TOLERANCE, 8 * error) ** 2 > 1
    )
    fitted, proper = marginals.status < Status.IMPROPER, (prior_dof > 0) | ~singular

    # A posterior that has failed gets stand-in values, which keep its derivative finite.
    usable = valid & fitted & proper & regular
    U = jnp.where(usable, root, jnp.eye(k))
    U = moving_triangle(U, U)
    evidence = _log_evidence(marginals, U, usable) + offset

    dof = student.finite(prior_dof + state.count - problem.basis.flat(d).sum())
    how = accuracy.sensitivity(problem, solved._replace(R=triangular.invertible(solved.R)))
    misfit = dof * jnp.minimum(k * state.rss @ amplified, 1)
    whitened = accuracy.Outcome(mean, misfit, jnp.ones(k), evidence, state.count)
    accurate = accuracy.within_tolerances(
        limits, how._replace(magnitude=dof * magnitude), whitened, error
    )
    status = worst(data.status, proper=proper, accurate=accurate.all() & regular)
    # An output that has failed says so itself, and spoils only what is joint.
    status = worst(jnp.where(fitted, status, Status.OK), valid=valid)

    # The marginals' mean is good enough for each output, but not for the difference of two that
    # are nearly the same. Reflections are.
    mean = state.mean + lax.stop_gradient(jnp.where(usable, mean * units - state.mean, 0))
    # As in `conditioning`, a cotangent of 0 times this NaN must give 0.
    evidence = _backend.in_float64(jnp.multiply, jnp.float64, evidence, nan_unless(usable))
    return mean, Noise(jnp.where(usable, U, root), evidence, offset), status


def _declare(
    start: Start, joint: Data, marginals: Posterior, dtype: DTypeLike
) -> tuple[Precise, Noise, Array]:
    d, k = marginals._state.mean.shape
    noise = Noise(pair_type((k, k), dtype), pair_type((), dtype), pair_type((), dtype))
    return pair_type((d, k), dtype), noise, array_type((), jnp.int32)


_JOINT = Operation(_joint, _declare)


def _log_evidence(
    marginals: Posterior, U: Float[Array, "K K"], usable: Bool[Array, ""] | bool = True
) -> Float[Array, ""]:
    """`formulas.log_evidence` of all the outputs, with the matrix-t in place of their Student-t."""
    state, prior_dof, k = marginals._state, marginals._noise_dof, len(U)
    log_sigma = jnp.broadcast_to(jnp.log(marginals._sigma), (k,))
    free = jnp.where(usable, state.count - marginals._basis.flat(len(state.mean)).sum(), 1)
    density = matrix_t.log_density(U, jnp.where(usable, state.rss, 1), free, prior_dof)
    # Without degrees of freedom, the measure of the noise is in the units of y, not of sigma.
    density -= jnp.where(prior_dof == 0, (k - 1) * log_sigma.sum(), 0)
    return density + common_evidence(marginals).sum()


def common_evidence(post: Posterior) -> Float[Array, " K"]:
    """The part of each output's log evidence that is the same under any model of the noise."""
    state = post._state
    pivots = jnp.linalg.diagonal(triangular.unpack(state.factor))
    log_det = jnp.log(jnp.where(pivots == 0, 1, pivots)).sum(-1)
    return state.offset - state.count * jnp.log(post._sigma) - log_det


def with_evidence(
    marginals: Posterior, U: Float[Array, "K K"], log_evidence: Float[Array, ""]
) -> CorrelatedPosterior:
    """The posterior whose later rows add to this evidence. Call it inside an operation."""
    return with_noise(marginals, Noise(U, log_evidence, log_evidence - _log_evidence(marginals, U)))
