"""Store a float64 number in float32 without the drift that repeated rounding causes."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

# The relative error of a number that has been through storage and a few operations.
PAIR_EPS = 2.0**-46


class Pair(NamedTuple):
    """The number `high + low`: 48 bits in float32. In float64 there is no low part."""

    high: Float[Array, "..."]
    low: Float[Array, "..."] | None


def split(x: Float[Array, "..."], dtype: Any) -> Pair:
    """Store `x`. The high part carries the whole derivative."""
    if dtype == jnp.float64:
        return Pair(x, None)
    # XLA may cancel a conversion to float32 and back, but it keeps reduce_precision.
    high = lax.reduce_precision(x, exponent_bits=8, mantissa_bits=23)
    return Pair(high.astype(dtype), lax.stop_gradient(x - high).astype(dtype))


def join(pair: Pair) -> Float[Array, "..."]:
    """The stored number, in float64."""
    high = pair.high.astype(jnp.float64)
    return high if pair.low is None else high + pair.low
