"""The square root of a symmetric matrix with a unit diagonal, which may be singular."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from . import triangular


def independent(
    C: Float[Array, "D D"], tolerance: Float[Array, ""] | float, most: Int[Array, ""] | None = None
) -> Bool[Array, " D"]:
    """A largest set of independent variables, or `most` of them, by Cholesky with pivoting."""

    def eliminate(_: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        C, kept = state
        j = jnp.where(kept, -1, C.diagonal()).argmax()
        new = ~kept[j] & (C[j, j] > tolerance)
        return C - jnp.where(new, jnp.outer(C[j], C[j]) / C[j, j], 0), kept.at[j].max(new)

    return lax.fori_loop(
        0, len(C) if most is None else most, eliminate, (C, jnp.zeros(len(C), bool))
    )[1]


def root(C: Float[Array, "D D"], kept: Bool[Array, " D"]) -> Float[Array, "D D"]:
    """R with R'R = C, if all other variables are combinations of the `kept` ones.

    The rows of R for the other variables are 0.
    """
    R = triangular.cholesky(jnp.where(kept & kept[:, None], C, jnp.eye(len(C))))
    return jnp.where(kept, R, triangular.solve(R, jnp.where(kept[:, None], C, 0), transposed=True))
