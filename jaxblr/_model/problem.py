"""The least-squares problem that every fit is. `formulas` states it and solves it."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from .._base.pair import Precise
from .._base.rows import Rows
from .._linalg.factors import Dense, namespace


class Basis(NamedTuple):
    """The matrix T of w = m + T u, for which u has a standard normal prior.

    T is `root`, or if there is none the diagonal matrix of `scale`. A scale of `inf` marks an entry
    of u as flat, and counts as 1 in T. A pinned weight has a zero in T. So neither is a special
    case in any formula.
    """

    scale: Float[Array, "*D"]
    root: Precise | None  # (D, D)

    def flat(self, d: int) -> Bool[Array, " D"]:
        """Outputs that have their own bases still have the same flat entries."""
        flat = self.scale == jnp.inf
        return flat.any(0) if flat.ndim == 2 else jnp.broadcast_to(flat, (d,))

    def stretch(self, d: int) -> Float[Array, " D"]:
        """Ones, with the derivative of the logs of the scales that are on the diagonal of T."""
        regular = (self.scale > 0) & (self.scale < jnp.inf) & (self.root is None)
        moving = jnp.broadcast_to(jnp.where(regular, self.scale, 1), d)
        return moving / jax.lax.stop_gradient(moving)

    def factor(self, R: Float[Array, "*batch D D"] | None = None) -> Dense:
        """The root T R⁻¹ of the covariance of w, where u has the precision R'R."""
        if self.root is not None:
            return Dense(self.root, R)  # type: ignore[arg-type]
        xp = namespace(self.scale, R)
        return Dense(xp.atleast_1d(xp.where(self.scale == xp.inf, 1.0, self.scale))[..., None], R)

    def apply(self, u: Float[Array, "... D M"]) -> Float[Array, "... D M"]:
        """T u."""
        return self.factor().colour(u)

    def adjoint(self, x: Float[Array, "D M"]) -> Float[Array, "D M"]:
        """T'x."""
        return self.factor().whiten(x)


class Problem(NamedTuple):
    """Minimise (|Y - X w|² + rss - 2 w'cross) / sigma² + |P u|² over u, for each output.

    `rss` and `cross` are the part of a summary that is not rows. `cross` is zero, and is there only
    to carry a derivative: see `derivatives.summary`.
    """

    rows: Rows
    rss: Float[Array, " K"]
    cross: Float[Array, "D K"]
    mean: Float[Array, "D K"]
    basis: Basis
    P: Float[Array, "*K D D"] | Float[Array, "*K D 1"]  # a column stands for a diagonal matrix
    sigma: Float[Array, "*K"]  # a scalar if the outputs share their noise, and so their factor

    def prior_factor(self) -> Float[Array, "D D"]:
        return jnp.diag(self.P[:, 0]) if self.P.shape[1] == 1 else self.P

    def prior_precision(self) -> Float[Array, "D D"]:
        return jnp.diag(self.P[:, 0] ** 2) if self.P.shape[1] == 1 else self.P.T @ self.P


class Solution(NamedTuple):
    """The factor of the precision, the minimiser and the minimum."""

    R: Float[Array, "*K D D"]
    u: Float[Array, "D K"]
    rss: Float[Array, " K"]
    # The squared norms of the weighted columns of X and Y, from which errors are estimated.
    x_norms: Float[Array, " D"]
    y_norms: Float[Array, " K"]


def for_each_noise(
    function: Callable[..., tuple[Array, ...]],
    problem: Problem,
    R: Array | None,
    *per_output: Array,
) -> tuple[Array, ...]:
    """Call `function(problem, R, *per_output)` once, or once for each output with its own noise.

    The function's results are likewise a factor R, and then arrays whose last axis is K.
    """
    if problem.sigma.ndim == 0:
        return function(problem, R, *per_output)

    def one(P: Array, sigma: Array, R: Array | None, *columns: Array) -> tuple[Array, list[Array]]:
        Y, rss, cross, mean, *rest = (a[..., None] for a in columns)
        single = Problem(problem.rows._replace(y=Y), rss, cross, mean, problem.basis, P, sigma)
        R, *results = function(single, R, *rest)
        return R, [a[..., 0] for a in results]

    columns = problem.rows.Y, problem.rss, problem.cross, problem.mean, *per_output
    mapped = jax.vmap(one, (0, 0, 0, *[-1] * len(columns)), (0, -1))
    R, results = mapped(problem.P, problem.sigma, R, *columns)
    return R, *results
