"""Store a float64 number in float32 without the drift that repeated rounding causes."""

from typing import Any, NamedTuple, cast

import jax
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from .pytree import PyTree


class Pair(NamedTuple):
    """The number `high + low`: 48 bits in float32. In float64 there is no low part."""

    high: Float[Array, "..."]
    low: Float[Array, "..."] | None


# A field that is a `Pair` in a stored result, and one float64 array inside an operation.
Precise = Any


def array_type(shape: tuple[int, ...], dtype: DTypeLike) -> Array:
    """The declaration of an array among an operation's results. It stands where the array will."""
    return cast(Array, jax.ShapeDtypeStruct(shape, dtype))


def pair_type(shape: tuple[int, ...], dtype: DTypeLike) -> Pair:
    """The declaration of a pair among an operation's results."""
    part = array_type(shape, dtype)
    return Pair(part, None if dtype == np.float64 else part)


def joined(tree: PyTree) -> PyTree:
    """An operation's result in the form that it has inside another: each pair as one array."""

    def join(node: PyTree) -> PyTree:
        if not isinstance(node, Pair):
            return node
        high, low = node
        if low is None:
            return high
        # An operation adds up the two parts of a cotangent, so only one part may receive it.
        traced = isinstance(low, jax.core.Tracer)
        return high.astype(np.float64) + (jax.lax.stop_gradient(low) if traced else low)

    return jax.tree.map(join, tree, is_leaf=lambda node: isinstance(node, Pair))


def leading(value: Precise) -> Float[Array, "..."]:
    """An array with the shape of a precise field, in either of its forms."""
    return value.high if isinstance(value, Pair) else value
