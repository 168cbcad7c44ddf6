"""The scale matrix of a posterior that differs from its prior only within the span of a few rows.

With w = origin + units z, the inner posterior is that of the coordinates

    [Q z,  w at the flat weights,  one spare direction outside the span].

The rows say nothing of the spare direction, and every other outside the span is like it.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, Shaped

from .._linalg import columns
from . import span
from .factor import Factor
from .posterior import safe_sqrt
from .span import Scalar, Scaled

_LEAST_SHARE = 1e-50  # of a row's squares, which counts as outside the span


class Frame(NamedTuple):
    """The inner coordinates."""

    Q: Float[Array, "N D"]
    units: Float[Array, "*D"]  # the prior's relative scales, with 0 for a flat weight
    slots: Int[Array, " F"]  # the flat weights, and then D for each slot that is not used
    skew: Scalar  # as in `Span`, like the next
    leak: Scalar

    @property
    def size(self) -> int:
        return len(self.Q) + len(self.slots) + 1

    def in_slots(self, a: Shaped[Array, "... D"]) -> Float[Array, "... F"]:
        return jnp.take(a, self.slots, -1, mode="fill", fill_value=0).astype(jnp.float64)

    def design(self, within: Float[Array, "M N"], rows: Scaled) -> Float[Array, "M R"]:
        """The inner rows that have these coordinates in the span, and nothing outside it."""
        flat = jnp.where(rows.factors[:, None] == 0, 0, self.in_slots(rows.X))
        return jnp.hstack([within, flat, jnp.zeros((len(within), 1))])

    def coordinates(
        self, X: Shaped[Array, "M D"], present: Array | None = None
    ) -> Float[Array, "M R"]:
        """The inner rows whose x'w each have the distribution of those of X, less the origin."""
        factors = jnp.ones(len(X)) if present is None else present.astype(jnp.float64)
        rows = Scaled(X, factors, self.units)
        within, outside = span.located(self.Q, rows, self.skew)
        # Only the root's square is ever used. That keeps its derivatives unless the root is 0.
        spare = safe_sqrt(outside + _LEAST_SHARE * (within**2).sum(1))
        return self.design(within, rows).at[:, -1].set(spare)

    def lifted(self, v: Float[Array, "... R"]) -> Float[Array, "... D"]:
        """The weights, less the origin, that lie in the span and have these coordinates."""
        return self.with_slots(v[..., : len(self.Q)] @ self.Q * self.units, v)

    def with_slots(self, w: Float[Array, "... D"], v: Float[Array, "... R"]) -> Array:
        return w.at[..., self.slots].set(v[..., len(self.Q) : -1], mode="drop")

    def matrix(self) -> Float[Array, "R D"]:
        """From the coordinates of the prior's basis to those of the inner prior's."""
        d = self.Q.shape[1]
        return jnp.vstack([self.Q, self.slots[:, None] == jnp.arange(d), jnp.zeros(d)])


class Lifted(NamedTuple):
    """The `Factor` of all the weights."""

    frame: Frame
    inner: Factor
    stretch: Float[Array, "#K D"]  # the posterior's basis over the one that the inner basis implies
    k: int

    def _spare(self) -> Float[Array, " #K"]:
        """The variance outside the span, for units of 1."""
        return self.inner.variances(jnp.eye(1, self.frame.size, self.frame.size - 1))[0]

    def diagonal(self) -> Float[Array, "D #K"]:
        frame, n = self.frame, len(self.frame.Q)
        padded = lambda block: jnp.pad(block.T, ((0, 0), (0, frame.size - n)))
        within = columns.mapped(lambda block: self.inner.variances(padded(block)).T, frame.Q)
        each = (within + self._spare()[:, None] * span.outside_of_axes(frame.Q)) * frame.units**2
        if len(frame.slots):
            each = frame.with_slots(each, self.inner.diagonal().T)
        return each.T

    def variances(self, X: Float[Array, "M D"]) -> Float[Array, "M #K"]:
        return self.inner.variances(self.frame.coordinates(X))

    def covariance(self, X: Float[Array, "M D"] | None) -> Float[Array, "#K M M"]:
        frame, Q = self.frame, self.frame.Q
        if X is None:
            d = Q.shape[1]
            rows, outside = frame.lifted(jnp.eye(frame.size)).T, span.residuals(Q, jnp.eye(d), Q.T)
            outside = (outside + outside.T) / 2 * frame.units * frame.units[..., None]
        else:
            scaled = Scaled(X, jnp.ones(len(X)), frame.units)
            within = span.located(Q, scaled, frame.skew)[0]
            rest = span.residuals(Q, scaled.whole(), within)
            rows, outside = frame.design(within, scaled), rest @ rest.T
        return self.inner.covariance(rows) + self._spare()[:, None, None] * outside

    def colour(self, t: Float[Array, "K P M"]) -> Float[Array, "K D M"]:
        """The part of t within the span drives the inner draw, so that a direction of which the
        rows say nothing keeps its draw however Q turns. The numbers beyond D fill what is left."""
        frame, Q, (n, d) = self.frame, self.frame.Q, self.frame.Q.shape
        t, filling = t[:, :d].mT, t[:, d:].mT
        t -= filling[..., :n] @ Q
        within = t @ Q.T
        v = self.inner.colour(filling.at[..., :n].add(within).mT).mT
        outside, spare = t - within @ Q, safe_sqrt(self._spare())[:, None, None]
        # What rounding left within the span could outweigh a small posterior SD there.
        excess = jax.lax.stop_gradient(spare * (outside @ Q.T))
        return frame.with_slots((spare * outside + (v[..., :n] - excess) @ Q) * frame.units, v).mT

    def influence(self, X: Float[Array, "M D"]) -> Float[Array, "M #K"]:
        return self.inner.influence(self.frame.coordinates(X))

    def distance(self, u: Float[Array, "K D M"]) -> Float[Array, "K M"]:
        k, d, m = u.shape
        frame = self.frame._replace(units=jnp.ones(d).at[self.frame.slots].set(0, mode="drop"))
        v = frame.coordinates((u.mT * self.stretch[:, None]).reshape(k * m, d))
        return self.inner.distance(v.reshape(k, m, -1).mT)

    def log_det(self) -> Float[Array, " #K"]:
        size, inner = self.frame.size, self.inner.log_det()
        spare = self.inner.distance(jnp.zeros((self.k, size, 1)).at[:, -1].set(1))[: len(inner), 0]
        others = self.frame.Q.shape[1] - size
        return inner + others * jnp.log(spare) + 2 * jnp.log(self.stretch).sum(1)
