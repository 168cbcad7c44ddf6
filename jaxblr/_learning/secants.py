"""Newton's step without the curvature, from how the gradient has changed: L-BFGS.

`cpp/learning/secants.h` is the same in C++.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

MEMORY = 32  # steps


class Secants(NamedTuple):
    """The last steps, newest first, and by how much the gradient fell along each."""

    moves: Float[Array, "M P"]
    falls: Float[Array, "M P"]
    x: Float[Array, " P"]
    gradient: Float[Array, " P"]


def none(x: Float[Array, " P"]) -> Secants:
    zeros = jnp.zeros((MEMORY, len(x)))
    return Secants(zeros, zeros, x, jnp.zeros_like(x))


def added(known: Secants, x: Float[Array, " P"], gradient: Float[Array, " P"]) -> Secants:
    """A step along which the objective is not concave would spoil the estimate, and is left out."""
    move, fall = x - known.x, known.gradient - gradient
    put = lambda new, old: jnp.where(move @ fall > 0, jnp.vstack([new, old[:-1]]), old)
    return Secants(put(move, known.moves), put(fall, known.falls), x, gradient)


def step(known: Secants) -> Float[Array, " P"]:
    """The estimated inverse curvature times the gradient, by Nocedal's two loops."""
    moves, falls, _, gradient = known
    products = (moves * falls).sum(1)
    inverses = jnp.where(products > 0, 1 / products, 0)

    def remove(rest: Array, secant: tuple[Array, Array, Array]) -> tuple[Array, Array]:
        move, fall, inverse = secant
        share = inverse * (move @ rest)
        return rest - share * fall, share

    def restore(total: Array, secant: tuple[Array, ...]) -> tuple[Array, None]:
        move, fall, inverse, share = secant
        return total + (share - inverse * (fall @ total)) * move, None

    rest, shares = lax.scan(remove, gradient, (moves, falls, inverses))
    first = 1 / jnp.maximum(jnp.linalg.norm(gradient), 1)  # the first step is at most 1 long
    scale = jnp.where(products[0] > 0, products[0] / (falls[0] @ falls[0]), first)
    return lax.scan(restore, scale * rest, (moves, falls, inverses, shares), reverse=True)[0]
