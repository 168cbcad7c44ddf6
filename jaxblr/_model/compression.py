"""Far more features than rows: the same problem in the few coordinates of a `Frame`."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Shaped

from .._backend import Operation, run
from .._base.pair import array_type
from .._base.rows import LARGEST_DORMANT, Rows
from .._base.status import nan_unless
from .._linalg import columns
from . import counts, span
from .accuracy import SPAN
from .conditioning import Settings
from .low_rank import Frame
from .prior import Prior
from .span import Scalar, Scaled


class Shifted(NamedTuple):
    """Rows whose targets are measured from those of the prior's mean."""

    rows: Rows
    scaled: Scaled  # each by the root of its weight
    squares: Float[Array, " K"]  # of the weighted targets
    cancelled: Float[Array, " K"]  # the squares of the terms that the shift cancels in them

    def tolerance(self, sigma: Float[Array, "*K"]) -> Scalar:
        """For the span. Its errors reach the residuals in proportion to the targets."""
        return jnp.fmin(SPAN.skew, SPAN.noise_share * (sigma / jnp.sqrt(self.squares)).min())

    def within(self, frame: Frame, L: Float[Array, "N R"]) -> Rows:
        """The inner rows, given the coordinates of the scaled ones."""
        factors = self.scaled.factors[:, None]
        design = frame.design(L / jnp.where(factors == 0, 1, factors), self.scaled)
        return self.rows._replace(X=design)


def shifted(rows: Rows, origin: Float[Array, "D #K"], units: Float[Array, "*D"]) -> Shifted:
    weighted = counts.as_weights(rows)
    factors = lax.stop_gradient(_factors(weighted, units))
    offsets, terms = times(rows.X, origin, factors != 0)
    Y = rows.Y - offsets
    if weighted.weights is not None:  # a row that cannot be given a weight has no derivative in it
        Y = jnp.where(factors[:, None] == 0, jnp.nan, Y)

    def total(squares: Float[Array, "N #K"]) -> Float[Array, " #K"]:
        return lax.stop_gradient(factors**2 @ jnp.where(weighted.observed(), squares, 0))

    squares, moved = total(Y**2), rows._replace(y=Y.reshape(rows.y.shape))
    return Shifted(moved, Scaled(rows.X, factors, units), squares, total(terms))


def _factors(rows: Rows, units: Float[Array, "*D"]) -> Float[Array, " N"]:
    """The roots of the weights. A row of weight 0 has a derivative in it, so it too must lie in
    the span, but it may hold anything and must not outweigh the others."""
    factors = jnp.where(rows.live(), jnp.sqrt(rows.precisions()), 0)
    if rows.weights is None:
        return factors
    norms = jnp.sqrt(Scaled(rows.X, jnp.ones(len(factors)), units).squares())
    dormant = rows._replace(weights=None).live() & ~rows.live() & (norms < LARGEST_DORMANT)
    typical = jnp.where(rows.live(), factors * norms, 0).max()
    shrunk = jnp.where((typical > 0) & (norms > 0), typical / norms, 1)
    return jnp.where(dormant, shrunk, factors)


def times(
    X: Shaped[Array, "N D"], origin: Float[Array, "D #K"], present: Bool[Array, " N"]
) -> tuple[Float[Array, "N #K"], Float[Array, "N #K"]]:
    """X origin for the rows that are present, and the sums of the squares of its terms."""
    offsets, terms = run(_TIMES, *lax.stop_gradient((X, origin)), present)
    return _product(jnp.where(present[:, None], X.astype(jnp.float64), 0), origin, offsets), terms


def _times(X: Array, origin: Array, present: Array) -> tuple[Array, Array]:
    def term(X: Array, origin: Array) -> tuple[Array, Array]:
        X = jnp.where(present[:, None], X.astype(jnp.float64), 0)
        return X @ origin.T, X**2 @ origin.T**2

    return columns.total(term, X, origin.T)


# Most priors have the mean 0, which spares a pass over X.
_TIMES = Operation(
    _times,
    lambda X, origin, _: (array_type((X.shape[0], origin.shape[1]), jnp.float64),) * 2,
    attempt=lambda X, origin, _: ((jnp.zeros(()),) * 2, (origin == 0).all()),
)


@jax.custom_jvp
def _product(A: Array, B: Array, value: Array) -> Array:
    return value


_product.defjvps(lambda dA, _, A, B, __: dA @ B, lambda dB, _, A, B, __: A @ dB, None)


class Compressed(NamedTuple):
    """With w = origin + frame.lifted(v), the problem of v."""

    frame: Frame
    origin: Float[Array, "D #K"]
    settings: Settings
    rows: Rows
    cancelled: Float[Array, " K"]


def compressed(settings: Settings, rows: Rows, dtype: DTypeLike, any_noise: bool) -> Compressed:
    """With `any_noise` it holds for every multiple of the prior's scales and of the noise."""
    (n, d, _), prior, sigma = rows.sizes, settings.prior, settings.sigma.astype(jnp.float64)
    origin = prior._mean_columns(d).astype(jnp.float64)
    units, slots, scale = _split(prior, n, dtype)
    sigma = lax.stop_gradient(0 * sigma if any_noise else sigma)
    noise = jnp.zeros(()) if any_noise else (sigma / (scale[-1] if scale.ndim else scale)).min()

    moved = shifted(rows, origin, units)
    found = span.basis(moved.scaled, noise, moved.tolerance(sigma))
    found = span.moving(found, moved.scaled, span.phantom(found, noise))
    frame = Frame(found.Q, units, slots, found.skew, found.leak)
    zeros = jnp.zeros(scale.shape, dtype) * nan_unless(settings.valid()).astype(dtype)
    inner = settings._replace(prior=Prior.tree_unflatten(scale.ndim, (zeros, scale, None)))
    return Compressed(frame, origin, inner, moved.within(frame, found.L), moved.cancelled)


def _split(prior: Prior, n: int, dtype: DTypeLike) -> tuple[Array, Array, Array]:
    """The frame's units and slots, and the inner prior's scale."""
    if not prior._scale.ndim:
        return jnp.ones(()), jnp.zeros(0, jnp.int32), prior._scale
    d = len(prior._scale)
    flat = prior._basis.flat(d)
    units = jnp.where(flat, 0, prior._basis.scale.astype(jnp.float64))
    multiples = jnp.ones(())
    if prior._per_output:
        largest = units.max(1)
        units, multiples = units[largest.argmax()], largest / jnp.maximum(largest.max(), 1e-300)
    slots = jnp.nonzero(flat, size=n, fill_value=d)[0].astype(jnp.int32)
    # More flat weights than rows are improper, and a flat spare direction makes the inner fit so.
    inner_flat = jnp.hstack([jnp.zeros(n, bool), slots < d, flat.sum() > n])
    return units, slots, jnp.where(inner_flat, jnp.inf, multiples[..., None]).T.astype(dtype)
