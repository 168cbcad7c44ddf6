"""The derivative of a maximum's position, by the implicit function theorem."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from .._base.pytree import PyTree
from .._linalg import triangular
from .ascent import RIDGE, Point


def follow(
    score: Callable[[Point, PyTree, PyTree], Point],
    x: Point,
    free: Bool[Array, " P"],
    data: PyTree,
    constants: PyTree,
) -> Point:
    """Return `x`, a maximum whose gradient is `score(x, data, constants)`, moving with `data`.

    Entries that are not `free` stay where they are.
    """

    @jax.custom_jvp
    def position(data: PyTree, still: PyTree) -> Point:
        return still[0]

    @position.defjvp
    def position_jvp(
        primals: tuple[PyTree, PyTree], tangents: tuple[PyTree, PyTree]
    ) -> tuple[Point, Point]:
        data, (_, free, constants) = primals
        x = position(*primals)  # not the x outside, so that higher derivatives are right too
        gradient = jax.jit(score)
        push = jax.jvp(lambda data: gradient(x, data, constants), (data,), tangents[:1])[1]
        curvature = -_jacobian(lambda x: gradient(x, data, constants), x)
        free &= curvature.diagonal() > 0
        curvature = jnp.where(free & free[:, None], curvature, jnp.eye(len(x)))
        R = triangular.cholesky(curvature + RIDGE * jnp.diag(curvature.diagonal()))
        whitened = triangular.solve(R, jnp.where(free, push, 0)[:, None], transposed=True)
        return x, triangular.solve(R, whitened)[:, 0]

    return position(data, lax.stop_gradient((x, free, constants)))


def _jacobian(gradient: Callable[[Point], Point], x: Point) -> Float[Array, "P P"]:
    """A row at a time to bound the memory, and in reverse mode, for which fits have kernels."""
    pullback = jax.vjp(gradient, x)[1]
    return lax.map(pullback, jnp.eye(len(x)))[0]
