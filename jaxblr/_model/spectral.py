"""Many outputs, whose priors and noises are multiples of one, from one decomposition of X.

An output's weights are w = mean + T B M v, where B is the `Decomposition`, and M multiplies the
directions that are not flat by the output's multiple of the prior's scales. The entries of v are
independent, so an output needs D numbers where a triangle would have D² / 2.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int

from .. import _backend
from .._base.pair import Precise, joined, leading
from .._base.rows import Rows
from .._base.status import Status, nan_unless, worst
from .._linalg import householder, triangular
from . import accuracy, conditioning, counts, failures, formulas, reduction, student
from .conditioning import Settings
from .decomposition import Decomposition, Targets, decompose, flat_directions
from .posterior import Origin, Posterior, State, dense, posterior_operation
from .prior import Prior
from .problem import Basis
from .summary import Data, Observations, observations, sizes


def proportional(prior: Prior) -> bool:
    """Whether the outputs' scales are known to be multiples of one vector, up to their rounding."""
    if not prior._per_output:
        return True
    if prior._root is not None or isinstance(prior._scale, jax.core.Tracer):
        return False
    scale = np.asarray(prior._scale)
    finite = scale[(scale != np.inf).any(1)]
    with np.errstate(all="ignore"):
        multiples = finite.max(0, initial=0)
        error = finite - finite[:, multiples.argmax(), None] * (multiples / (multiples.max() or 1))
        return bool((abs(error) <= 8 * np.finfo(scale.dtype).eps * finite).all())


def multiples(prior: Prior, k: int) -> tuple[Basis, Float[Array, " K"]]:
    """One basis, and each output's multiple of it, for a prior that is `proportional`."""
    if not prior._per_output:
        return prior._basis, jnp.ones(k)
    sizes = jnp.where(prior._scale == jnp.inf, 0, prior._scale).max(0)
    largest = jnp.where(sizes.max() > 0, sizes.max(), 1)
    return Basis(prior._scale[:, sizes.argmax()], None), sizes / largest


class Design(NamedTuple):
    """What the outputs share."""

    R: Precise  # (D, D): the triangle of the rows, for `update`
    basis: Basis
    directions: Precise  # (D, D): T B
    inverse: Precise  # (D, D): of B
    log_volume: Precise
    reach: Precise  # (D,): the squares that cancel in each column of X T B


class Spectral(NamedTuple):
    """A `Form`. The scale matrix of an output's v is diag(variances) + spread'spread."""

    design: Design
    multiples: Precise  # (K,)
    variances: Precise  # (K, D)
    spread: Precise  # (K, Q, D). Q is 0 for a fit, and small for a mixture of fits

    def width(self, d: int) -> int:
        return d + leading(self.spread).shape[-2]

    def factor(self, post: Posterior) -> "_Factor":
        return _Factor(self, post._basis, post._sigma)

    def dense(self, post: Posterior) -> Posterior:
        factor, state, k = self.factor(post), post._state, len(self.multiples)

        def triangle(inverse: Array, variances: Array, spread: Array) -> Float[Array, "D D"]:
            unit = lax.rsqrt(variances)[:, None]
            widening = householder.widening(unit * spread.T)
            return householder.full_rank(triangular.solve(widening, unit * inverse))

        inverses = factor.along_directions(jnp.eye(len(state.mean))[None])
        R = jax.vmap(triangle)(inverses, self.variances, self.spread)
        offset = state.offset
        if self.spread.shape[1]:  # a mixture's evidence is not that of its rows
            flat = post._basis.flat(len(state.mean)).sum()
            parts = state.rss, state.count, flat, post._sigma, post._noise_dof
            offset = post.log_evidence_per_output - formulas.log_evidence(R, *parts)
        state = state._replace(factor=triangular.pack(R), offset=jnp.broadcast_to(offset, k))
        return dataclasses.replace(post, _state=state)

    def updated(self, post: Posterior, rows: Rows) -> Posterior | None:
        """A mixture has no such form once it has more rows, and nor do outputs with gaps."""
        if leading(self.spread).shape[-2] or (rows.mask is not None and rows.mask.ndim == 2):
            return None
        return _backend.run(_UPDATE, post, rows, dtype=post._dtype)


class _Factor(NamedTuple):
    """The `Factor` of a spectral posterior."""

    form: Spectral
    basis: Basis  # the posterior's own
    sigma: Float[Array, " K"]

    @property
    def flat(self) -> Bool[Array, " D"]:
        return self.basis.flat(len(self.form.design.reach))

    @property
    def stretch(self) -> Float[Array, "K D"]:
        """M."""
        return jnp.where(flat_directions(self.flat), 1, self.form.multiples[:, None])

    def _variances(self, V: Float[Array, "M D"]) -> Float[Array, "M K"]:
        """For rows that are written along the directions."""

        def add(q: Array, total: Array) -> Array:
            return total + (V @ (self.stretch * self.form.spread[:, q]).T) ** 2

        total, count = V**2 @ (self.stretch**2 * self.form.variances).T, self.form.spread.shape[1]
        return lax.fori_loop(0, count, add, total) if count else total

    def diagonal(self) -> Float[Array, "D K"]:
        return self._variances(self.form.design.directions)

    def variances(self, X: Float[Array, "M D"]) -> Float[Array, "M K"]:
        return self._variances(X @ self.form.design.directions)

    def covariance(self, X: Float[Array, "M D"] | None) -> Float[Array, "K M M"]:
        V = self.form.design.directions if X is None else X @ self.form.design.directions
        apart = (self.stretch[:, None] * self.form.spread) @ V.T
        return (V * (self.stretch**2 * self.form.variances)[:, None]) @ V.T + apart.mT @ apart

    def colour(self, t: Float[Array, "K P M"]) -> Float[Array, "K D M"]:
        own, shared = jnp.split(t, [len(self.flat)], axis=1)
        v = jnp.sqrt(self.form.variances)[..., None] * own + self.form.spread.mT @ shared
        return jnp.einsum("ji,kim->kjm", self.form.design.directions, self.stretch[..., None] * v)

    def influence(self, X: Float[Array, "M D"]) -> Float[Array, "M K"]:
        """As for triangles, but without the products of different directions."""
        design, variances = self.form.design, self.stretch**2 * self.form.variances
        pulls = variances * (
            variances * design.reach / self.sigma[:, None] ** 2 + self.form.variances
        )
        return (X @ design.directions) ** 2 @ pulls.T

    def _rounding(self) -> Float[Array, "K D"]:
        """The posterior's scales over the exact multiples that they stand for."""
        exact = self.form.multiples[:, None] * self.form.design.basis.scale
        regular = (exact > 0) & (exact < jnp.inf) & (self.basis.root is None)
        ratio = jnp.where(regular, self.basis.scale, 1) / jnp.where(regular, exact, 1)
        return jnp.broadcast_to(ratio, self.form.variances.shape)

    def along_directions(self, u: Float[Array, "#K D M"]) -> Float[Array, "K D M"]:
        """The v for offsets u in each output's own basis."""
        u, flat = self._rounding()[..., None] * u, self.flat[:, None]
        parts = jnp.where(flat, u, 0), jnp.where(flat, 0, u)
        of_flat, of_rest = (jnp.einsum("ij,kjm->kim", self.form.design.inverse, a) for a in parts)
        to_flat = jnp.where(flat_directions(self.flat), self.form.multiples[:, None], 1)
        return of_flat + to_flat[..., None] * of_rest

    def _widening(self) -> tuple[Float[Array, "K Q D"], Float[Array, "K Q Q"]]:
        """The spread P in units of the independent SDs, and the factor of I + P P'."""
        P = self.form.spread * lax.rsqrt(self.form.variances)[:, None]
        return P, jax.vmap(triangular.cholesky)(jnp.eye(P.shape[1]) + P @ P.mT)

    def distance(self, u: Float[Array, "K D M"]) -> Float[Array, "K M"]:
        t = self.along_directions(u) * lax.rsqrt(self.form.variances)[..., None]
        if not self.form.spread.shape[1]:
            return (t * t).sum(1)
        P, R = self._widening()
        solve = lambda R, b: triangular.solve(R, triangular.solve(R, b, transposed=True))
        along = jax.vmap(solve)(R, P @ t)
        return ((t - P.mT @ along) ** 2).sum(1) + (along * along).sum(1)

    def log_det(self) -> Float[Array, " K"]:
        logs = jnp.log(self._rounding() ** 2 / self.form.variances).sum(1)
        if self.form.spread.shape[1]:
            logs -= 2 * jnp.log(jnp.linalg.diagonal(self._widening()[1])).sum(1)
        return logs - 2 * self.form.design.log_volume


class Rotated(NamedTuple):
    """Data along the directions."""

    design: Design
    along: Decomposition
    mean: Float[Array, "D #K"]  # the prior's
    size: Float[Array, " K"]  # the squares that cancel in Y - X mean
    seen: Observations
    valid: Bool[Array, " K"]
    resolved: Bool[Array, ""]

    @property
    def flat(self) -> Bool[Array, " D"]:
        """Which directions are."""
        return flat_directions(self.design.basis.flat(len(self.mean)))

    def weights(self, gains: Float[Array, "K D"]) -> Float[Array, "D K"]:
        """Those that take these multiples of the targets' products with the directions."""
        return self.mean + self.design.directions @ (gains * self.along.products).T


def rotated(data: Data, mean: Array, basis: Basis, dtype: DTypeLike) -> Rotated:
    """Inside an operation. `dtype` is that in which the posterior will be stored."""
    _, d, k = sizes(data)
    if isinstance(data, Rows) or len(data) > 1:
        data = (joined(reduction.summary(data, (k,), jnp.float64)),)
    seen, mean = observations(data), jnp.broadcast_to(mean.T, (*mean.shape[1:], d)).T.reshape(d, -1)
    R, z = seen.rows.X, seen.rows.Y
    # An invalid output gets harmless values, or 0 * NaN would spoil the others' derivatives.
    valid = jnp.isfinite(seen.rss) & jnp.isfinite(mean).all(0)
    z, rss = jnp.where(valid, z, 0), jnp.where(valid, seen.rss, 1)
    mean = jnp.where(jnp.isfinite(mean), mean, 0)
    # Through the rows, the derivative in a scale would be huge terms that cancel. So a scale acts
    # as the prior's precision instead, as in `derivatives`.
    regular = (basis.scale > 0) & (basis.scale < jnp.inf) & (basis.root is None)
    moving = jnp.broadcast_to(jnp.where(regular, basis.scale, 1), d)
    stretch = moving / lax.stop_gradient(moving)
    still = basis._replace(scale=jnp.where(regular, lax.stop_gradient(basis.scale), basis.scale))
    cross = _zero(seen.cross)
    targets = Targets(z - R @ mean, rss - 2 * (mean * cross).sum(0), still.adjoint(cross))
    ridge, gap = jnp.where(basis.flat(d), 0, stretch**-2), accuracy.eigenvalue_gap(dtype)
    along, verdict = decompose(still.adjoint(R.T).T, targets, ridge, jnp.float64(gap))
    along = along._replace(log_volume=along.log_volume - jnp.log(stretch).sum())
    directions, norms = still.apply(along.B), (R * R).sum(0)
    reach = lax.stop_gradient(norms @ directions**2)
    size = lax.stop_gradient(jnp.maximum((z * z).sum(0), (targets.z**2).sum(0)) + rss)
    design = Design(R, basis, directions, along.inverse * stretch, along.log_volume, reach)
    return Rotated(design, along, mean, size, seen, valid, verdict.resolved)


@jax.custom_jvp
def _zero(a: Array) -> Array:
    """An array that is known to be 0, and so need not be computed, with its derivative."""
    return jnp.zeros_like(a)


_zero.defjvps(lambda da, _, __: da)


class Earlier(NamedTuple):
    """What the rows before an update add, as in `State`."""

    rss: Float[Array, " K"] | float = 0.0
    magnitude: Float[Array, " K"] | float = 0.0
    offset: Float[Array, " K"] | float = 0.0


def fitted(
    problem: Rotated,
    multiples: Float[Array, " K"],
    settings: Settings,
    dtype: DTypeLike,
    earlier: Earlier = Earlier(),
) -> Posterior:
    """The fit under `settings`, whose prior has these multiples of the problem's basis."""
    along, flat, seen = problem.along, problem.flat, problem.seen
    (k, d), e, dof = along.products.shape, along.spectrum, settings.noise_dof
    sigma, undetermined = jnp.broadcast_to(settings.sigma, k), flat & (e == 0)
    valid = problem.valid & (sigma > 0) & (sigma < jnp.inf) & (multiples >= 0)
    given, sigma, multiples = sigma, jnp.where(valid, sigma, 1), jnp.where(valid, multiples, 1)
    ratio = (jnp.where(flat, 1, multiples[:, None]) / sigma[:, None]) ** 2
    precision = jnp.where(flat, 0, 1) + ratio * jnp.where(undetermined, 1, e)
    gains = ratio / precision
    shrunk = jnp.where(
        flat | (e == 0), 0, along.products**2 / (jnp.where(e == 0, 1, e) * precision)
    )
    rss = earlier.rss + (along.rss + shrunk.sum(1)) / sigma**2
    log_det = jnp.log(precision).sum(1) - 2 * along.log_volume

    free, offset = seen.n - flat.sum(), earlier.offset + seen.log_weight / 2 + jnp.zeros(k)
    proper = ~undetermined.any() & (dof is None or dof + free > 0)
    density = student.log_density(jnp.where(proper, rss, 1), jnp.where(proper, free, 1), dof)
    evidence = density - seen.n * jnp.log(sigma) - log_det / 2 + offset

    mean, reach = problem.weights(gains), problem.design.reach
    norms = (problem.design.R**2).sum(0)
    size = problem.size + norms @ (problem.mean**2 + (mean - problem.mean) ** 2)
    magnitude = lax.stop_gradient(earlier.magnitude**2 + size / sigma**2)
    extent = (precision + 1 / precision).sum(1)
    how = accuracy.Sensitivity((gains @ reach)[None], magnitude, extent)
    fit = accuracy.Outcome(mean, rss, student.noise_ratio(rss, free, dof), evidence, seen.n)
    limits = accuracy.limits(dtype, d)
    error = jnp.maximum(seen.error, max(accuracy.rounding(d), limits.storage_error))
    accurate = accuracy.within_tolerances(limits, how, fit, error) & accuracy.storable(
        limits, how, fit
    )
    if settings.prior._root is not None:
        accurate &= accuracy.root_suffices(limits, fit)
    valid &= (problem.design.basis.scale >= 0).all() & (dof is None or dof >= 0)
    proper &= ~(flat & (reach > accuracy.RANK_TOLERANCE**-2)).any()
    statuses = worst(seen.status, valid=valid, proper=proper, accurate=accurate & problem.resolved)

    form = Spectral(problem.design, multiples, 1 / precision, jnp.zeros((k, 0, d)))
    state = State(form, mean, rss, jnp.sqrt(how.magnitude), seen.n, offset)
    dof = jnp.float64(jnp.inf) if dof is None else dof
    return assembled(state, settings.prior._basis, given, dof, evidence, statuses, Origin.FIT)


def assembled(
    state: State,
    basis: Basis,
    sigma: Float[Array, " K"],
    noise_dof: Float[Array, ""],
    evidence: Float[Array, " K"],
    statuses: Int[Array, " K"],
    origin: Origin,
) -> Posterior:
    evidence = jnp.where(failures.alone(statuses), jnp.nan, evidence)
    evidence *= nan_unless(statuses.min() < Status.IMPROPER)
    return Posterior(
        state, basis, sigma, noise_dof, evidence, statuses.max(), jnp.int32(origin), statuses
    )


def posterior(settings: Settings, data: Data, dtype: DTypeLike) -> Posterior:
    """The prior must be `proportional`."""
    return _backend.run(_FIT, settings, data, dtype=dtype)


def _fit(settings: Settings, data: Data, dtype: DTypeLike) -> Posterior:
    settings = _backend.cast(settings, jnp.float64)
    basis, factors = multiples(settings.prior, sizes(data).k)
    return fitted(rotated(data, settings.prior.mean, basis, dtype), factors, settings, dtype)


def _update(post: Posterior, rows: Rows, dtype: DTypeLike) -> Posterior:
    """The earlier rows act as their triangle would, with targets that the mean fits exactly."""
    post = _backend.cast(post, jnp.float64)
    state, form = post._state, post._state.factor
    summary = lambda rows: joined(reduction.summary(rows, post._outputs, jnp.float64))
    before = summary(Rows(form.design.R, form.design.R @ state.mean))
    before = dataclasses.replace(before, _count=state.count)
    after = summary(rows) if rows.counts is None else joined(counts.resolved(rows, jnp.float64))[0]
    problem = rotated((before, after), state.mean, form.design.basis, dtype)
    problem = problem._replace(valid=problem.valid & (post._statuses != Status.INVALID_INPUT))
    scale = post._basis.scale.T if post._per_output else post._basis.scale
    prior = Prior.tree_unflatten(2, (state.mean, scale, post._basis.root))
    earlier = Earlier(state.rss, lax.stop_gradient(state.magnitude), state.offset)
    result = fitted(
        problem, form.multiples, Settings(prior, post._sigma, post._noise_dof), dtype, earlier
    )
    return dataclasses.replace(result, _origin=post._origin)


_FIT, _UPDATE = posterior_operation(_fit), posterior_operation(_update)
