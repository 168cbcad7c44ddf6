"""ARD's hyperprior: each weight's scale is half-Cauchy, times a global scale that all share.

Without the global scale, each strong weight would be charged for its size, and a few spare rows
could not repay them all. Both kinds of scale lie on one lattice, whose *levels* double an SD.
`cpp/learning/horseshoe.h` is the same in C++.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import nn
from jaxtyping import Array, Bool, Float, Int

LEVELS = 56  # enough for any signal that float64 can tell from its noise
_DEPTH = 10  # how far the log variances reach below both the centre and the noise
# A weight that no row sees keeps a half-Cauchy, which has no variance. With this multiple of the
# centre, a normal distribution has the same 95% interval.
UNSEEN = 26.5
CONSTANTS = {"levels": LEVELS, "depth": _DEPTH, "unseen": UNSEEN}

# The half-Cauchy's mass at one level if the global scale is at another, up to a constant.
LOCAL = 1 / np.cosh(np.log(2) * np.subtract.outer(np.arange(LEVELS), np.arange(LEVELS)))


class Lattice(NamedTuple):
    """A *ratio* is the prior variance of a weight whose column has the norm 1, over the noise."""

    centre: Float[Array, ""]  # the least ratio of the global scale
    ratios: Float[Array, " L"]
    log_global: Float[Array, " L"]  # the global scale's prior


def lattice(n: Float[Array, ""], count: Int[Array, ""]) -> Lattice:
    """For so many weights. At the centre, all of them together have the variance of the noise.

    As for one scale, the tail is flat if there are spare rows, and otherwise a half-Cauchy's.
    """
    centre = jnp.maximum(n, 1) / jnp.maximum(count, 1)
    above = jnp.arange(LEVELS) - jnp.ceil((jnp.log(jnp.maximum(centre, 1)) + _DEPTH) / jnp.log(4))
    tail = jnp.where(n > count, 0, -jnp.log(2) * above)
    return Lattice(centre, centre * 4**above, jnp.where(above < 0, -jnp.inf, tail))


def log_joint(
    lattice: Lattice, levels: Int[Array, " D"], useful: Bool[Array, " D"]
) -> Float[Array, " L"]:
    """The log prior of the weights' levels, together with each level of the global scale."""
    return lattice.log_global + jnp.log(LOCAL)[levels].sum(0, where=useful[:, None])


def posterior(
    lattice: Lattice, likelihoods: Float[Array, "L D"], useful: Bool[Array, " D"]
) -> Float[Array, "L D"]:
    """The probability of each weight's levels, if their likelihoods are independent."""
    marginals = LOCAL @ likelihoods
    shared = nn.softmax(lattice.log_global + jnp.log(marginals).sum(1, where=useful))
    return likelihoods * (LOCAL @ (shared[:, None] / marginals))
