"""Fit many outputs, whose priors and noises are multiples of one, from one decomposition of X.

`cpp/model/spectral.h` is `along` and `fits` in C++.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int

from .. import _backend
from .._backend import Kernel, Operation
from .._base.pair import Precise, array_type, joined, leading
from .._base.pytree import PyTree
from .._base.rows import Rows
from .._base.status import Status, nan_unless, worst
from .._linalg import triangular
from .._linalg.factors import namespace
from . import accuracy, counts, failures, formulas, reduction, student
from .conditioning import Settings
from .decomposition import Decomposition, decomposition, flat_directions
from .posterior import Origin, Posterior, State, posterior_operation
from .prior import Prior
from .problem import Basis
from .spectral_factor import Design, SpectralFactor
from .summary import Data, observations, sizes


class Spectral(NamedTuple):
    """The `Form` of a `SpectralFactor`."""

    design: Design
    multiples: Precise  # (K,)
    variances: Precise  # (D, K)
    spread: Precise  # (Q, D, K). Q is 0 for a fit, and small for a mixture of fits

    @property
    def _spreads(self) -> int:
        return leading(self.spread).shape[-3]

    def width(self, d: int) -> int:
        return d + self._spreads

    def factor(self, post: Posterior) -> SpectralFactor:
        return SpectralFactor(*self, post._basis, post._sigma)

    def dense(self, post: Posterior) -> Posterior:
        R, state = self.factor(post).triangles(), post._state
        if self._spreads:  # a mixture's evidence is not that of its rows
            flat = post._basis.flat(len(state.mean)).sum()
            of_rows = formulas.log_evidence(
                R, state.rss, state.count, flat, post._sigma, post._noise_dof
            )
            state = state._replace(offset=post.log_evidence_per_output - of_rows)
        return dataclasses.replace(post, _state=state._replace(factor=triangular.pack(R)))

    def updated(self, post: Posterior, rows: Rows) -> Posterior | None:
        """A mixture has no such form once it has more rows, and nor do outputs with gaps."""
        if self._spreads or rows.has_gaps:
            return None
        return _backend.run(_UPDATE, post, rows, dtype=post._dtype)


def is_mixture(form: object) -> bool:
    return isinstance(form, Spectral) and form._spreads > 0


def proportional(prior: Prior) -> bool:
    """Whether the outputs' scales are known to be multiples of one vector, up to their rounding."""
    if not prior._per_output:
        return True
    if prior._root is not None or isinstance(prior._scale, jax.core.Tracer):
        return False
    scale: Any = np.asarray(prior._scale)
    with np.errstate(all="ignore"):
        return bool(are_multiples(scale, *_largest_and_shares(scale), scale.dtype).all())


def _largest_and_shares(scale: Float[Array, "D K"]) -> tuple[Array, Array]:
    xp = namespace(scale)
    sizes = xp.where(scale < xp.inf, scale, 0).max(0)
    return scale[:, sizes.argmax()], sizes / xp.where(sizes.max() > 0, sizes.max(), 1)


def are_multiples(
    scale: Float[Array, "D K"], of: Float[Array, " D"], multiples: Array, dtype: DTypeLike
) -> Bool[Array, " K"]:
    error = abs(scale - of[:, None] * multiples)
    return ((scale == np.inf) | (error <= 8 * np.finfo(dtype).eps * scale)).all(0)


def multiples_of(prior: Prior) -> tuple[Basis, Float[Array, "*K"]]:
    """One basis, and each output's multiple of it, for a prior that is `proportional`."""
    if not prior._per_output:
        return prior._basis, jnp.ones(())
    scale, multiples = _largest_and_shares(prior._scale)
    return Basis(scale, None), multiples


def determined(parts: Decomposition, flat: Bool[Array, " D"]) -> Bool[Array, ""]:
    """Whether the rows determine all these flat directions."""
    return (((parts.spectrum > 0) & (parts.reach <= accuracy.RANK_TOLERANCE**-2)) | ~flat).all()


class Outputs(NamedTuple):
    """Their problems. At the weights w, the squares are |z - R w|² + rss - 2 w'cross."""

    decomposition: Decomposition
    R: Float[Array, "D D"]
    flat: Bool[Array, " D"]  # which directions are
    valid_prior: Bool[Array, ""]  # in what all the outputs share
    scale: Float[Array, "*D"]  # of the basis, or 0 if that has a root
    z: Float[Array, "D K"]
    rss: Float[Array, " K"]
    cross: Float[Array, "D K"]  # zero: see `Problem`
    n: Float[Array, ""]  # these four are as in `Observations`
    log_weight: Float[Array, ""]
    status: Int[Array, ""]
    error: Float[Array, ""]
    mean: Float[Array, "D #K"]  # the prior's
    multiples: Float[Array, "*K"]
    sigma: Float[Array, "*K"]
    noise_dof: Float[Array, ""] | None
    earlier_rss: Float[Array, " K"] | None = None  # for an update, these three are as in `State`
    earlier_magnitude: Float[Array, " K"] | None = None
    earlier_offset: Float[Array, " K"] | None = None


def posed(
    data: Data,
    settings: Settings,
    dtype: DTypeLike,
    multiples: tuple[Basis, Float[Array, "*K"]] | None = None,
) -> tuple[Outputs, Design]:
    """Inside an operation. `dtype` is that in which the posterior will be stored."""
    (prior, sigma, dof), d, data = settings, sizes(data).d, (reduction.as_one(data),)
    seen, (basis, factors) = observations(data), multiples or multiples_of(prior)
    R, flat = seen.rows.X, flat_directions(basis.flat(d))
    parts = decomposition(R, basis, accuracy.eigenvalue_gap(dtype))
    valid = (basis.scale >= 0).all() & (dof is None or dof >= 0)
    least = max(accuracy.rounding(d), accuracy.limits(dtype, d).storage_error)
    tally = seen.n, seen.log_weight, jnp.int32(seen.status), jnp.maximum(seen.error, least)
    mean = prior._mean_columns(d)
    targets = seen.rows.Y, seen.rss, seen.cross
    scale = basis.scale if basis.root is None else jnp.zeros(())
    outputs = Outputs(parts, R, flat, valid, scale, *targets, *tally, mean, factors, sigma, dof)
    return outputs, Design(R, basis, parts.directions, parts.inverse, parts.log_volume, parts.reach)


class Along(NamedTuple):
    """The residuals of the prior's mean, along the directions."""

    mean: Float[Array, "D #K"]
    products: Float[Array, "D K"]  # with the columns R directions
    rss: Float[Array, " K"]  # of least squares
    size: Float[Array, " K"]  # the squares that cancel in them
    valid: Bool[Array, " K"]

    def weights(self, outputs: Outputs, gains: Float[Array, "D K"]) -> Float[Array, "D K"]:
        return self.mean + outputs.decomposition.directions @ (gains * self.products)


def along(outputs: Outputs) -> Along:
    """An invalid output gets harmless values, or 0 * NaN would spoil the others' derivatives."""
    valid, parts = jnp.isfinite(outputs.rss + outputs.mean.sum(0)), outputs.decomposition
    z, rss = jnp.where(valid, outputs.z, 0), jnp.where(valid, outputs.rss, 1)
    given = jnp.where(jnp.isfinite(outputs.mean), outputs.mean, 0)
    # Through the rows, the derivative in the prior's mean would be huge terms that cancel. So it
    # goes through `move`, which is zero, wherever the directions can express it.
    scale = jnp.broadcast_to(outputs.scale, len(z))[:, None]
    regular = (scale > 0) & (scale < jnp.inf)
    mean = jnp.where(scale > 0, lax.stop_gradient(given), given)
    move = parts.inverse @ jnp.where(regular, (given - mean) / jnp.where(regular, scale, 1), 0)

    residuals, cross = z - outputs.R @ mean, jnp.where(valid, outputs.cross, 0)
    size = lax.stop_gradient(jnp.maximum((z * z).sum(0), (residuals**2).sum(0)) + rss)
    products, rss = _rotated(parts, residuals, rss - 2 * (mean * cross).sum(0), cross)
    products -= parts.spectrum[:, None] * move
    return Along(mean + parts.directions @ move, products, rss, size, valid)


@jax.custom_jvp
def _rotated(
    parts: Decomposition, z: Float[Array, "D K"], rss: Array, cross: Array
) -> tuple[Float[Array, "D K"], Float[Array, " K"]]:
    turned, e = parts.left @ z, parts.spectrum[:, None]
    return jnp.sqrt(e) * turned, rss + jnp.where(e > 0, 0, turned**2).sum(0)


@_rotated.defjvp
def _rotated_rule(primals: PyTree, tangents: PyTree) -> tuple[PyTree, PyTree]:
    """The same results without `left`, which has no derivative."""
    parts, z = lax.stop_gradient(primals[:2])
    unexplained = parts.left.T @ jnp.where(parts.spectrum[:, None] > 0, 0, parts.left @ z)

    def plain(parts: Decomposition, z: Array, rss: Array, cross: Array) -> PyTree:
        C, e, cross = parts.images, parts.spectrum[:, None], parts.directions.T @ cross
        products = C.T @ z + cross
        fitted = jnp.where(e > 0, products / jnp.where(e > 0, e, 1), 0)
        residuals = z - C @ fitted  # whose value is mostly rounding
        residuals = unexplained + (residuals - lax.stop_gradient(residuals))
        return products, rss + (residuals**2 - 2 * fitted * cross).sum(0)

    return _rotated(*primals), jax.jvp(plain, primals, tangents)[1]


class Fits(NamedTuple):
    mean: Float[Array, "D K"]
    variances: Float[Array, "D K"]
    rss: Float[Array, " K"]  # these three are as in `State`
    magnitude: Float[Array, " K"]
    offset: Float[Array, " K"]
    evidence: Float[Array, " K"]
    statuses: Int[Array, " K"]


def fits(outputs: Outputs, targets: Along, limits: accuracy.Limits, has_root: bool) -> Fits:
    parts, n, dof, k = outputs.decomposition, outputs.n, outputs.noise_dof, len(targets.rss)
    sigma, multiples = outputs.sigma, outputs.multiples
    valid = targets.valid & (sigma > 0) & (sigma < jnp.inf) & (multiples >= 0)
    sigma, multiples = jnp.where(valid, sigma, 1), jnp.where(valid, multiples, 1)
    earlier_rss, earlier_magnitude, earlier_offset = (
        jnp.zeros(k) if a is None else jnp.where(valid, a, 0) for a in outputs[-3:]
    )
    flat, e = outputs.flat[:, None], parts.spectrum[:, None]
    ratio = (jnp.where(flat, 1, multiples) / sigma) ** 2
    precision = jnp.where(flat, ratio, 1 + ratio * e)
    gains, shrunk = ratio / precision, ~flat & (e > 0)
    left = jnp.where(shrunk, targets.products**2 / (jnp.where(shrunk, e, 1) * precision), 0)
    rss = earlier_rss + (targets.rss + left.sum(0)) / sigma**2
    log_det = jnp.log(precision).sum(0) - 2 * parts.log_volume

    free, offset = n - flat.sum(), earlier_offset + outputs.log_weight / 2
    proper = determined(parts, outputs.flat) & (dof is None or dof + free > 0)
    density = student.log_density(jnp.where(proper, rss, 1), jnp.where(proper, free, 1), dof)
    evidence = density - n * jnp.log(sigma) - log_det / 2 + offset

    mean, norms = targets.weights(outputs, gains), (outputs.R**2).sum(0)
    size = targets.size + norms @ (targets.mean**2 + (mean - targets.mean) ** 2)
    magnitude = lax.stop_gradient(earlier_magnitude**2 + size / sigma**2)
    extent = (precision + 1 / precision).sum(0)
    how = accuracy.Sensitivity(parts.reach[:, None] * gains, magnitude, extent)
    fit = accuracy.Outcome(mean, rss, student.noise_ratio(rss, free, dof), evidence, n)
    accurate = accuracy.within_tolerances(limits, how, fit, outputs.error) & parts.resolved
    accurate &= accuracy.storable(limits, how, fit) & accuracy.holds_variances(
        limits, 1 / precision
    )
    if has_root:
        accurate &= accuracy.root_suffices(limits, fit)
    valid &= outputs.valid_prior
    statuses = worst(outputs.status, valid=valid, proper=proper, accurate=accurate)
    evidence = withheld(evidence, statuses)
    return Fits(mean, 1 / precision, rss, jnp.sqrt(magnitude), offset, evidence, statuses)


def withheld(a: Float[Array, " K"], statuses: Int[Array, " K"]) -> Float[Array, " K"]:
    """NaN for the outputs that have failed. Only a failure of all of them spoils the derivative."""
    a = failures.withheld(a, failures.alone(statuses))
    return a * nan_unless(statuses.min() < Status.IMPROPER)


def fits_type(outputs: Outputs, **_: object) -> Fits:
    matrix, vector = (array_type(a.shape, jnp.float64) for a in (outputs.z, outputs.rss))
    return Fits(matrix, matrix, vector, vector, vector, vector, array_type(vector.shape, jnp.int32))


def constants(limits: accuracy.Limits, has_root: bool) -> dict[str, float]:
    return {**limits._asdict(), "has_root": has_root}


_FITS = Operation(
    lambda outputs, **static: fits(outputs, along(outputs), **static),
    fits_type,
    lambda _, **static: Kernel("fit_spectral", constants(**static)),
)


def assembled(
    outputs: Outputs, design: Design, found: Fits, basis: Basis, spread: Array | None = None
) -> Posterior:
    """The posterior whose outputs have this basis, which is their multiples of the design's."""
    d, k = found.mean.shape
    spread = jnp.zeros((0, d, k)) if spread is None else spread
    form = Spectral(design, jnp.broadcast_to(outputs.multiples, k), found.variances, spread)
    return Posterior(
        State(form, found.mean, found.rss, found.magnitude, outputs.n, found.offset),
        basis,
        jnp.broadcast_to(outputs.sigma, k),
        jnp.float64(jnp.inf) if outputs.noise_dof is None else outputs.noise_dof,
        found.evidence,
        found.statuses.max(),
        jnp.int32(Origin.MIXTURE if len(spread) else Origin.FIT),
        found.statuses,
    )


def _solved(outputs: Outputs, design: Design, basis: Basis, dtype: DTypeLike) -> Posterior:
    limits, has_root = accuracy.limits(dtype, len(outputs.R)), basis.root is not None
    found = _backend.run(_FITS, outputs, limits=limits, has_root=has_root)
    return assembled(outputs, design, found, basis)


def posterior(settings: Settings, data: Data, dtype: DTypeLike) -> Posterior:
    """The prior must be `proportional`."""
    return _backend.run(_FIT, settings, data, dtype=dtype)


def _fit(settings: Settings, data: Data, dtype: DTypeLike) -> Posterior:
    settings = _backend.cast(settings, jnp.float64)
    return _solved(*posed(data, settings, dtype), settings.prior._basis, dtype)


def _posed_as(
    post: Posterior, data: Data, mean: Float[Array, "D K"], dtype: DTypeLike
) -> tuple[Outputs, Design]:
    """Under the scales and the noise of a spectral posterior, and this prior mean."""
    form, prior = post._state.factor, Prior.tree_unflatten(2, (mean, None, None))
    settings = Settings(prior, post._sigma, post._noise_dof)
    return posed(data, settings, dtype, (form.design.basis, form.multiples))


def refitted(post: Posterior, rows: Rows, mean: Float[Array, "D K"]) -> Posterior:
    """The fit of these rows under the posterior's own basis, and in its shapes."""
    problem = _posed_as(post, joined(counts.resolved(rows, jnp.float64)), mean, jnp.float64)
    fit = _solved(*problem, post._basis, jnp.float64)
    form = fit._state.factor._replace(spread=jnp.zeros_like(post._state.factor.spread))
    return dataclasses.replace(fit, _state=fit._state._replace(factor=form))


def _update(post: Posterior, rows: Rows, dtype: DTypeLike) -> Posterior:
    """The earlier rows act as their triangle would, with targets that the mean fits exactly."""
    post = _backend.cast(post, jnp.float64)
    state, R = post._state, post._state.factor.design.R
    summary = lambda rows: joined(reduction.summary(rows, post._outputs, jnp.float64))
    before = dataclasses.replace(summary(Rows(R, R @ state.mean)), _count=state.count)
    after = summary(rows) if rows.counts is None else joined(counts.resolved(rows, jnp.float64))[0]
    outputs, design = _posed_as(post, (before, after), state.mean, dtype)
    # More rows can cure any other status, so that is judged afresh.
    rss = jnp.where(post.status_per_output == Status.INVALID_INPUT, jnp.nan, outputs.rss)
    error = (
        outputs.error
        + accuracy.limits(dtype, len(R)).update_error * lax.stop_gradient(outputs.n) ** 0.5
    )
    outputs = outputs._replace(
        rss=rss,
        error=error,
        earlier_rss=state.rss,
        earlier_magnitude=state.magnitude,
        earlier_offset=state.offset,
    )
    return _solved(outputs, design, post._basis, dtype)


_FIT, _UPDATE = posterior_operation(_fit), posterior_operation(_update)
