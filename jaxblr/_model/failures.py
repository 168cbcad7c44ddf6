"""Keep an output that has failed from spoiling the others, in their values or their derivatives."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from .._base.status import Status


def alone(statuses: Int[Array, " K"]) -> Bool[Array, " K"]:
    """The outputs that have failed for a reason that some other output does not share."""
    return (statuses >= Status.IMPROPER) & (statuses > statuses.min())


@jax.custom_jvp
def withheld(a: Float[Array, "..."], failed: Bool[Array, "..."]) -> Float[Array, "..."]:
    """`a` with NaN where it has `failed`. Use it only inside an operation.

    A derivative sums over the outputs, where 0 * NaN would spoil it. So it sees the constant 1 in
    those places. That never shows, since an operation's derivative returns only its tangents.
    """
    return jnp.where(failed, jnp.nan, a)


@withheld.defjvp
def _withheld_rule(
    primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Array, Array]:
    a, failed = primals
    return jnp.where(failed, 1, a), jnp.where(failed, 0, tangents[0])
