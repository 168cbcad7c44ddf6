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
    objective: Callable[[Point, PyTree, PyTree], Float[Array, ""]],
    x: Point,
    free: Bool[Array, " P"],
    data: PyTree,
    constants: PyTree,
) -> Point:
    """Return `x`, a maximum of `objective(x, data, constants)`, moving with `data` as it should.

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
        gradient = jax.jit(jax.grad(objective))
        push = jax.jvp(lambda data: gradient(x, data, constants), (data,), tangents[:1])[1]
        curvature = -hessian(lambda x: gradient(x, data, constants), x)[1]
        free &= curvature.diagonal() > 0
        curvature = jnp.where(free & free[:, None], curvature, jnp.eye(len(x)))
        R = triangular.cholesky(curvature + RIDGE * jnp.diag(curvature.diagonal()))
        return x, triangular.solve(R, triangular.solve(R, jnp.where(free, push, 0)[:, None], True))[
            :, 0
        ]

    return position(data, lax.stop_gradient((x, free, constants)))


def hessian(gradient: Callable[[Point], Point], x: Point) -> tuple[Point, Float[Array, "P P"]]:
    """The gradient and its Jacobian, a column at a time to bound the memory."""
    value, change = jax.linearize(gradient, x)
    return value, lax.map(change, jnp.eye(len(x)))
