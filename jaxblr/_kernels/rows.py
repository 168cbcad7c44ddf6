"""Weighted rows of data, and the two ways to pass over them."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Shaped

from .schedule import pieces


class Rows(NamedTuple):
    """Data as the user gave it, in any dtype. Widening it whole would triple its memory."""

    X: Shaped[Array, "N D"]
    y: Shaped[Array, " N"] | Shaped[Array, "N K"]
    weights: Shaped[Array, " N"] | None = None
    mask: Bool[Array, " N"] | None = None

    @property
    def Y(self) -> Shaped[Array, "N K"]:
        # Reshaped only here, since XLA copies a reshaped array that enters a loop.
        return self.y if self.y.ndim == 2 else self.y[:, None]

    @property
    def complete(self) -> bool:
        """Whether every row is known to exist."""
        return self.weights is None and self.mask is None

    def live(self) -> Bool[Array, " N"]:
        """Which rows exist."""
        live = jnp.ones(len(self.X), bool) if self.mask is None else self.mask
        return live if self.weights is None else live & (self.weights != 0)

    def precisions(self) -> Float[Array, " N"]:
        """The weights, with 1 for the rows that do not exist."""
        weights = 1.0 if self.weights is None else self.weights.astype(jnp.float64)
        return jnp.where(self.live(), weights, 1.0)

    def weigh(self, values: Shaped[Array, "N ..."]) -> Float[Array, "N ..."]:
        """Widen, zero the rows that do not exist, and scale the others by their root weights."""
        values, per_row = values.astype(jnp.float64), (slice(None),) + (None,) * (values.ndim - 1)
        if not self.complete:
            values = _zero_unless(self.live()[per_row], values)
        return values if self.weights is None else values * jnp.sqrt(self.precisions())[per_row]

    def weighted(self) -> tuple[Float[Array, "N D"], Float[Array, "N K"]]:
        weigh = self._with_wide_weights().weigh
        return weigh(self.X), weigh(self.Y)

    def columns(self) -> list[Float[Array, " N"]]:
        """The weighted columns of X and then Y, which XLA reads in place."""
        weigh = self._with_wide_weights().weigh
        return [weigh(a[:, j]) for a in (self.X, self.Y) for j in range(a.shape[1])]

    def _with_wide_weights(self) -> "Rows":
        """The columns' shares of a weight's gradient nearly cancel, so they must add in float64."""
        return self if self.weights is None else self._replace(weights=self.weights.astype(float))

    def pairs(self) -> list[tuple[int, int]]:
        """The columns whose products a fit needs: all but those of two different outputs."""
        d, k = self.X.shape[1], self.Y.shape[1]
        return [(i, j) for i in range(d + k) for j in range(i, d + k) if i < d or i == j]

    def tally(self) -> tuple[Float[Array, ""], Float[Array, ""]]:
        """The number of rows that exist, and the sum of their log weights."""
        live = self.live()
        if self.complete:
            return jnp.float64(len(self.X)), jnp.float64(0)
        if self.weights is None:
            return live.sum(dtype=jnp.int32).astype(jnp.float64), jnp.float64(0)
        count, log_weight = sums([live.astype(jnp.float64), jnp.log(self.precisions())])
        return count, log_weight


@jax.custom_jvp
def _zero_unless(live: Bool[Array, "..."], values: Float[Array, "..."]) -> Float[Array, "..."]:
    # On a CPU, `where` becomes a branch, and an irregular mask then doubles the time of a fit.
    return (values.view(jnp.int64) & -live.astype(jnp.int64)).view(jnp.float64)


_zero_unless.defjvps(None, lambda change, _, live, values: jnp.where(live, change, 0))


@jax.custom_jvp
def sums(terms: Sequence[Float[Array, " N"]]) -> list[Float[Array, ""]]:
    """Sum several vectors in one loop, into which XLA fuses whatever computes them."""
    zeros = [jnp.float64(0)] * len(terms)
    return lax.reduce(list(terms), zeros, lambda a, b: list(map(lax.add, a, b)), (0,))


@sums.defjvp
def _sums_jvp(primals: Any, tangents: Any) -> Any:
    # JAX cannot transpose a reduction over several operands.
    return sums(*primals), [term.sum() for term in tangents[0]]


def fold(step: Callable[..., Any], state: Any, rows: Rows, most: int) -> Any:
    """Thread `state` through `step(state, X, Y)` for weighted blocks of at most `most` rows."""
    return blocks(lambda state, *block: step(state, *_only(*block).weighted()), state, rows, most)


def _only(block: Rows, new: Bool[Array, " N"] | None) -> Rows:
    """A block from `blocks`, without the rows that were in the one before."""
    if new is None:
        return block
    return block._replace(mask=new if block.mask is None else new & block.mask)


def blocks(step: Callable[..., Any], state: Any, arrays: Any, most: int, unroll: int = 1) -> Any:
    """Thread `state` through `step(state, block, new)` for equal blocks of the arrays' rows.

    If the last block overlaps the one before, `new` marks the rows to count. Otherwise it is None.
    """
    n = len(jax.tree.leaves(arrays)[0])
    count, length = pieces(n, most)
    if count == 1:
        return step(state, arrays, None)

    def body(i: Array, state: Any) -> Any:
        start = jnp.minimum(i * length, n - length)
        take = partial(lax.dynamic_slice_in_dim, start_index=start, slice_size=length)
        new = start + jnp.arange(length) >= i * length if n % length else None
        return step(state, jax.tree.map(take, arrays), new)

    return lax.fori_loop(0, count, body, state, unroll=unroll)
