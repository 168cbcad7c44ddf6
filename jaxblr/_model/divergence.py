"""The Kullback-Leibler divergence of a posterior p from a prior or a posterior q.

B is p's scale matrix in the coordinates where q's is the identity. No matrix is ever inverted or
squared on the way to it: q measures the columns of p's root.
"""

import math
from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float

from .._backend import Operation, cast, per_member
from .._base import inputs
from .._base.pair import array_type
from .._base.pytree import warn_if_rounded
from .._base.status import nan_unless
from .._linalg import lapack
from . import accuracy, density, student
from .correlated import CorrelatedPosterior
from .density import Ellipsoid, broadcast, coarsest, ellipsoid
from .eager import entry_point
from .posterior import Posterior, factored
from .prior import Prior
from .roots import _first_order_only
from .support import support

# Limits on the entries of B, over all the outputs that have their own. The first is on those that
# are visited in blocks, and the second on those that a Student-t q needs at once.
MAX_VISITED, MAX_HELD = 2**28, 2**24
_BLOCK = 2**20  # entries

# Below this |B - I|², its series has more digits than the difference of a trace and a logarithm.
_CLOSE = 1e-9
_NODES = 320

_eigenvectors = lapack.without_deadlock(lambda A: jnp.linalg.eigh(A)[1])


@entry_point
def kl(post: Posterior, other: Posterior | Prior) -> Float[Array, "*batch"]:
    """The divergence `E[log post(w) - log other(w)]` for `w ~ post`, summed over the outputs.

    A `Prior` is the Gaussian that it states. The result is `inf` if that has a flat weight, or if
    the two differ in what they pin. Batches broadcast. If the outputs of `post` are correlated, it
    is the divergence of their joint distribution. Those of `other` must not be.

    Against a Student-t it is a quadrature, good to 1e-6, whose second derivatives are NaN.
    """
    batch = _common_batch(post, other)
    gaussian = isinstance(other, Prior) or inputs.surely(other._noise_dof, np.inf)
    entries = _entries(post, other)
    if entries > MAX_VISITED and not _by_variances(post, other):
        raise ValueError(
            f"kl would compare {entries:,} covariances, but takes at most {MAX_VISITED:,}. A "
            "Prior(mean, scale) has no such limit. Or average log_prob over draws from blr.sample."
        )
    traced = isinstance(other, Posterior) and isinstance(other._noise_dof, jax.core.Tracer)
    if entries > MAX_HELD and not (gaussian or traced):
        raise ValueError(
            f"kl from a Student-t would hold {entries:,} covariances, but takes at most "
            f"{MAX_HELD:,}. Average the difference of log_prob over draws from blr.sample."
        )
    stored = coarsest(post._dtype, *(a.dtype for a in jax.tree.leaves(other)))
    pair = broadcast(post, batch), broadcast(other, batch)
    static = {"dtype": inputs.result_dtype(post, other), "stored": stored}
    return per_member(_FROM_GAUSSIAN if gaussian else _FROM_ANY, len(batch), pair, **static)


def _common_batch(post: Posterior, other: Posterior | Prior) -> tuple[int, ...]:
    for name, value, kinds in ("post", post, (Posterior,)), ("other", other, (Posterior, Prior)):
        if not isinstance(value, kinds):
            expected = " or ".join(f"a jaxblr.{kind.__name__}" for kind in kinds)
            hint = " Pass its .posterior." if hasattr(value, "posterior") else ""
            if isinstance(value, Prior):
                hint = " blr.init makes one from a prior."
            raise TypeError(f"{name} must be {expected}, got {type(value).__name__}.{hint}")
        warn_if_rounded(name, value)
    if isinstance(other, CorrelatedPosterior):
        raise NotImplementedError(
            "kl has no closed form if the outputs of `other` are correlated. Average "
            "post.log_prob(w) - other.log_prob(w) over the draws w = blr.sample(key, post, 1000)."
        )
    shape = (post._n_features, *post._outputs)
    if isinstance(other, Prior):
        given = other.mean.shape[len(other._batch_shape) :]
        matches = given == shape[: len(given)]
    else:
        given = (other._n_features, *other._outputs)
        matches = given == shape
    if not matches:
        raise ValueError(f"other must have weights of the shape {shape} of post's, got {given}.")
    try:
        return np.broadcast_shapes(post._batch_shape, other._batch_shape)
    except ValueError:
        raise ValueError(
            f"post is a batch of shape {post._batch_shape}, and other of {other._batch_shape}, "
            "which do not broadcast. For all pairs, use jax.vmap twice."
        ) from None


def _factors(post: Posterior, other: Posterior | Prior) -> int:
    """How many matrices B there are: one, or one for each output."""

    def shared(a: Posterior | Prior) -> bool:
        if isinstance(a, Prior):
            return not a._per_output
        return a._form is None and a._sigma.ndim == a.status.ndim

    return 1 if shared(post) and shared(other) else math.prod(post._outputs)


def _entries(post: Posterior, other: Posterior | Prior) -> int:
    return _factors(post, other) * post._n_features**2


def _by_variances(post: Posterior, other: Posterior | Prior) -> bool:
    """Whether the trace is a sum of p's variances, and is long enough for that to matter."""
    return isinstance(other, Prior) and other._root is None and _entries(post, other) > _BLOCK


def _of_prior(prior: Prior, shape: tuple[int, ...], stored: DTypeLike) -> Ellipsoid:
    mean = jnp.broadcast_to(prior.mean.T, shape[::-1]).T
    spread = nan_unless(jnp.isfinite(mean).all(0) & (prior._scale >= 0).all())
    span = support(prior._basis, shape[0], stored)
    return Ellipsoid(mean, spread, jnp.float64(jnp.inf), span, None, jnp.zeros(1))


def _kl(
    pair: tuple[Posterior, Posterior | Prior], dtype: DTypeLike, stored: DTypeLike, gaussian: bool
) -> Float[Array, ""]:
    post, other = cast(pair, jnp.float64)
    p, rounding = ellipsoid(post, stored), accuracy.off_range(stored)
    if isinstance(other, Prior):
        q, flat = _of_prior(other, p.mean.shape, stored), (other._scale == jnp.inf).any()
    else:
        q, flat = ellipsoid(other, stored), jnp.bool(False)
    shift, rank = (p.mean - q.mean).T[..., None], p.support.rank
    trace, mismatch, apart = _compared(post, other, p, q, rounding)
    apart |= q.support.excludes(shift, rounding * (abs(p.mean) + abs(q.mean)).T[..., None])[:, 0]
    apart |= flat | (rank != q.support.rank)

    ratio = (p.spread / q.spread) ** 2
    trace, distance = ratio * trace, q.distance(shift)[:, 0] / q.spread**2
    log_det = 2 * (p.log_volume() - q.log_volume())

    def from_gaussian() -> Float[Array, " K"]:
        close = (mismatch < _CLOSE) & (ratio == 1)
        normal = jnp.where(close, mismatch / 4, (trace - rank - log_det) / 2) + distance / 2
        heavy = (p.dof <= 2) & (rank > 0)
        tails = trace / (jnp.where(p.dof <= 2, 3, student.finite(p.dof)) - 2)
        tails += student.entropy(rank, jnp.float64(jnp.inf)) - student.entropy(rank, p.dof)
        return jnp.where(heavy, jnp.inf, normal + jnp.where(p.dof == jnp.inf, 0, tails))

    def from_student() -> Float[Array, " K"]:
        if _entries(post, other) > MAX_HELD:  # an eager call has been refused
            return jnp.full(ratio.shape, jnp.nan)
        return _student_terms(post, other, p, q) - log_det / 2

    each = from_gaussian() if gaussian else lax.cond(_known(other), from_gaussian, from_student)
    each = jnp.where(apart, jnp.inf, jnp.where(each < 0, 0, each))
    # The mean of log q depends only on the marginals of p, since the outputs of q are independent.
    return (each * nan_unless(~jnp.isnan(ratio))).sum() + density.total_correlation(post, p)


def _known(post: Posterior) -> Bool[Array, ""]:
    return post._noise_dof == jnp.inf


def _compared(
    post: Posterior, other: Posterior | Prior, p: Ellipsoid, q: Ellipsoid, rounding: float
) -> tuple[Float[Array, " #K"], Float[Array, " #K"], Bool[Array, " #K"]]:
    """At unit spreads: the trace of B, |B - I|² or else inf, and whether p leaves q's support."""
    factor, k, width = factored(post).factor, _factors(post, other), density.width(post)
    if _by_variances(post, other):
        variances = factor.diagonal().T[..., None]
        trace = q.support.coordinates(q.support.coordinates(variances)).sum((1, 2))
        return trace, jnp.float64(jnp.inf), q.support.excludes(variances, jnp.zeros(()))[:, 0]

    def excess(t: Float[Array, "k P M"]) -> tuple[Array, tuple[Array, Array]]:
        """t'(B - I) t / 2, whose gradient is (B - I) t."""
        offsets = factor.colour(t)
        squares = q.distance(offsets)
        return (squares - p.distance(offsets)).sum() / 2, (squares, offsets)

    columns = min(width, max(1, _BLOCK // (k * width)))

    @jax.checkpoint
    def block(start: Array) -> tuple[Array, Array, Array]:
        t = jnp.where(jnp.arange(width)[:, None] == start + jnp.arange(columns), 1.0, 0.0)
        E, (squares, offsets) = jax.grad(excess, has_aux=True)(jnp.tile(t, (k, 1, 1)))
        apart = q.support.excludes(offsets, rounding * abs(offsets))
        return squares.sum(1), (E * E).sum((1, 2)), apart.any(1)

    traces, mismatches, apart = lax.map(block, jnp.arange(0, width, columns))
    return traces.sum(0), mismatches.sum(0), apart.any(0)


def _student_terms(post: Posterior, other: Posterior, p: Ellipsoid, q: Ellipsoid) -> Array:
    """The divergence of each output from a Student-t, but for the determinants."""
    k, width = _factors(post, other), density.width(other)
    whiten = partial(density.whiten, other, q)
    M = whiten(factored(post).factor.colour(jnp.tile(jnp.eye(density.width(post)), (k, 1, 1))))
    shifts = whiten((p.mean - q.mean).T[..., None])[..., 0] / q.spread[:, None]
    # Eigenvectors have no derivative where eigenvalues repeat, so they stay still. The entries off
    # the diagonal of B are then zeros that move.
    V = jax.vmap(_eigenvectors)(lax.stop_gradient(jnp.nan_to_num(M @ M.mT)))
    M = V.mT @ M
    B = M @ M.mT
    constant = lambda dof: student.log_density(jnp.zeros(()), p.support.rank, dof)

    def of_output(parts: tuple[Array, ...]) -> Float[Array, ""]:
        output, shift, ratio, rank, dof, other_dof = parts
        own, shift = ratio * B[output % k], shift @ V[output % k]
        values, moving = own.diagonal(), jnp.where(jnp.eye(width), 0, own - lax.stop_gradient(own))

        def under_q(a: Float[Array, " nodes"]) -> tuple[Array, Array]:
            stretch = a[:, None] * values
            y = shift / (1 + stretch)
            return jnp.log1p(stretch).sum(1), y @ shift - ((a[:, None] * y) @ moving * y).sum(1)

        under_p = lambda a: (rank * jnp.log1p(a), jnp.zeros(()))
        cross = _mean_penalty(under_q, values.sum(), shift @ shift, rank, dof, other_dof)
        # The same rule for both terms gives equal distributions a divergence of 0.
        return cross - _mean_penalty(under_p, rank, 0.0, rank, dof, dof)

    each = partial(jnp.broadcast_to, shape=p.spread.shape)
    numbers = map(each, ((p.spread / q.spread) ** 2, p.support.rank, p.dof, q.dof))
    together = max(1, _BLOCK // (width * (width + _NODES)))
    parts = jnp.arange(len(shifts)), shifts, *numbers
    penalties = lax.map(jax.checkpoint(of_output), parts, batch_size=together)
    unknown_curvature = _first_order_only(B.sum() + shifts.sum())
    return constant(p.dof) - constant(q.dof) + penalties + unknown_curvature


def _mean_penalty(
    measure: Callable[[Array], tuple[Array, Array]],
    trace: Array,
    distance: Array | float,
    rank: Array,
    dof: Array,
    other_dof: Array,
) -> Float[Array, ""]:
    """The mean under p of (ν + rank) / 2 log(1 + Q / ν), for q's squared distance Q and dof ν.

    A draw from p is a Gaussian one over √g, where g = χ² / dof. By Frullani's integral, the mean of
    the logarithm is that of (exp(-x g) - exp(-x g (1 + Q / ν))) dx / x, and both of those means
    have closed forms. `measure(a)` gives their log det(I + a B) and δ'(I + a B)⁻¹δ, for the
    difference δ of the means. The trapezoid rule in log x converges geometrically.
    """
    dof, nu = student.finite(dof), student.finite(other_dof)
    first = -30 - jnp.log1p((trace + distance) / nu)
    last = 60 + jnp.log1p(nu / jnp.where(trace > 0, trace, 1))
    first, step = lax.stop_gradient((first, (last - first) / (_NODES - 1)))
    x = jnp.exp(first + step * jnp.arange(_NODES))
    log_det, squares = measure(2 * x / nu)
    log_share = -log_det / 2 - dof / 2 * jnp.log1p(squares / nu / (1 + dof / (2 * x)))
    terms = -jnp.exp(-dof / 2 * jnp.log1p(2 * x / dof)) * jnp.expm1(log_share)
    # With few degrees of freedom the terms go on, as a geometric series.
    rest = -terms[-1] * jnp.exp(-step * dof / 2) / jnp.expm1(-step * dof / 2)
    return (nu + rank) / 2 * step * (terms.sum() + rest)


def _declare(pair: object, dtype: DTypeLike, stored: DTypeLike) -> Array:
    return array_type((), dtype)


_FROM_GAUSSIAN = Operation(partial(_kl, gaussian=True), _declare)
_FROM_ANY = Operation(
    partial(_kl, gaussian=False),
    _declare,
    attempt=lambda pair, **static: (_kl(pair, gaussian=True, **static), _known(pair[1])),
)
