"""Arithmetic on matrices so small that only a batch of them can fill a vector register."""

from collections.abc import Callable
from functools import reduce
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_batching import custom_vmap
from jaxtyping import Array, Float

from . import triangular


def total(a: Float[Array, "..."], axis: int = -1) -> Float[Array, "..."]:
    """A sum. A short one is written out, since XLA's reductions cost far more than its terms."""
    if not 0 < a.shape[axis] <= 10:
        return a.sum(axis)
    return reduce(jnp.add, (lax.index_in_dim(a, i, axis, False) for i in range(a.shape[axis])))


def inner(A: Float[Array, "N D"], B: Float[Array, "N M"]) -> Float[Array, "D M"]:
    """A'B. With few columns it is a sum, which XLA fuses with what makes and uses the rows."""
    if max(A.shape[1], B.shape[1]) > triangular.MAX_UNROLLED:
        return A.T @ B
    return (A[:, :, None] * B[:, None, :]).sum(0)


def batch_last(function: Callable[..., tuple[Array, ...]]) -> Callable[..., Any]:
    """Under `vmap`, give `function` the batch as a last axis, along which XLA vectorises."""
    wrapped = custom_vmap(function)

    @wrapped.def_vmap
    def rule(
        size: int, batched: list[bool], *args: Array
    ) -> tuple[tuple[Array, ...], tuple[bool, ...]]:
        whole = (a if b else lax.broadcast(a, [size]) for a, b in zip(args, batched))
        results = wrapped(*(jnp.moveaxis(a, 0, -1) for a in whole))
        return jax.tree.map(lambda a: jnp.moveaxis(a, -1, 0), results), (True,) * len(results)

    return wrapped


def spread(a: Array, like: Array) -> Array:
    """Give `a` last axes of length 1, so that it broadcasts with the batch axes of `like`."""
    return a.reshape(a.shape + (1,) * (like.ndim - a.ndim))


def inverse(A: Float[Array, "D D"]) -> tuple[Float[Array, "D D"], Float[Array, " D"]]:
    """The inverse of a symmetric matrix, and pivots that are all positive if it is definite."""
    if len(A) <= 32:
        return _by_sweeps(A)
    R = triangular.cholesky(A)
    root = triangular.solve(R, jnp.eye(len(A)))
    return root @ root.T, R.diagonal() ** 2


@batch_last
def _by_sweeps(A: Float[Array, "D D *batch"]) -> tuple[Array, Array]:
    def sweep(A: Array, _: None) -> tuple[Array, Array]:
        """Eliminate the first variable and move it last: a moving index is not vectorised."""
        row = jnp.concatenate([A[0, 1:], -jnp.ones_like(A[0, :1])])
        rest = jnp.pad(A[1:, 1:], [(0, 1)] * 2 + [(0, 0)] * (A.ndim - 2))
        return rest - row * (row / A[0, 0])[:, None], A[0, 0]

    A, pivots = lax.scan(sweep, A, length=len(A))
    return -A, pivots
