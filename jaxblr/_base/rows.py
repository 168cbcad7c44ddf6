"""Weighted rows of data."""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Shaped

# Padding may hold anything. Beyond this, its products would overflow.
LARGEST_DORMANT = 1e60


class Sizes(NamedTuple):
    n: int  # rows
    d: int  # features
    k: int  # outputs

    @property
    def wide(self) -> bool:
        """Whether there are so many features that a fit keeps a factor of low rank."""
        return self.n > 0 and self.d >= max(1024, 4 * self.n)


class Rows(NamedTuple):
    """Data as the user gave it, in any dtype. A float64 copy of it would triple its memory."""

    X: Shaped[Array, "N D"]
    y: Shaped[Array, " N"] | Shaped[Array, "N K"]
    weights: Shaped[Array, " N"] | None = None
    # The kernels of a fit take no mask for each output, and no counts: see `_model/forms.py`.
    mask: Bool[Array, " N"] | Bool[Array, "N K"] | None = None
    counts: Shaped[Array, " N"] | None = None

    @property
    def Y(self) -> Shaped[Array, "N K"]:
        return self.y if self.y.ndim == 2 else self.y[:, None]

    @property
    def sizes(self) -> Sizes:
        return Sizes(self.X.shape[0], self.X.shape[1], math.prod(self.y.shape[1:]))

    @property
    def has_gaps(self) -> bool:
        """Whether each output has a mask of its own."""
        return self.mask is not None and self.mask.ndim == 2

    def part(self, start: int, stop: int | None = None) -> "Rows":
        """The rows from `start` up to `stop`, with their weights and mask."""
        return Rows._make(a if a is None else a[start:stop] for a in self)

    def live(self) -> Bool[Array, " N"]:
        """Which rows exist, for any output."""
        live = jnp.ones(len(self.X), bool) if self.mask is None else self.mask
        live = live if live.ndim == 1 else live.any(1)
        for factor in self.weights, self.counts:
            live = live if factor is None else live & (factor != 0)
        return live

    def observed(self) -> Bool[Array, "N #K"]:
        """Which entries of Y exist."""
        live = self.live()[:, None]
        return live if self.mask is None or self.mask.ndim == 1 else live & self.mask

    def precisions(self) -> Float[Array, " N"]:
        """The weights, with 1 for the rows that do not exist."""
        weights = 1.0 if self.weights is None else self.weights.astype(jnp.float64)
        return jnp.where(self.live(), weights, 1.0)

    def weighted(self) -> tuple[Float[Array, "N D"], Float[Array, "N K"]]:
        """X and Y in float64, with each row scaled by the root of its weight, or else zeroed."""
        X, Y = self.X.astype(jnp.float64), self.Y.astype(jnp.float64)
        if self.weights is None and self.mask is None and self.counts is None:
            return X, Y
        live, root = self.live()[:, None], jnp.sqrt(self.precisions())[:, None]
        return jnp.where(live, X, 0) * root, jnp.where(self.observed(), Y, 0) * root

    def dormant(self) -> Bool[Array, " N"]:
        """Which rows have the weight 0, but could be given more. They have a derivative in it."""
        if self.weights is None:
            return jnp.zeros(len(self.X), bool)
        entries = jnp.hstack([self.X.astype(jnp.float64), self.Y.astype(jnp.float64)])
        usable = (self.weights == 0) & (abs(entries) < LARGEST_DORMANT).all(1)
        return usable if self.mask is None else usable & self.mask

    def tally(self) -> tuple[Float[Array, ""], Float[Array, ""]]:
        """The number of rows that exist, and the sum of their log weights."""
        if self.weights is None and self.mask is None:
            return jnp.float64(len(self.X)), jnp.float64(0)
        return self.live().sum(dtype=jnp.float64), jnp.log(self.precisions()).sum()
