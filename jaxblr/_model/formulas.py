"""The posterior, the evidence and the prediction. The JAX path runs these lines, in float64.

The weights are written as w = m + T u, where m is the prior mean and T the prior's `Basis`. The
posterior mean minimises

    |Y - X w|² / sigma² + |P u|²,

where P is the identity with a zero for each flat weight, or in an update the earlier posterior's
R. The minimum is `rss`, and the posterior precision of u is R'R.
"""

import jax.numpy as jnp
from jaxtyping import Float

from .._linalg.factors import Array, Dense
from .._linalg.gram import gram
from .._linalg.triangular import cholesky, solve
from . import student
from .factor import Factor
from .problem import Problem, Solution


def posterior(problem: Problem) -> Solution:
    """By the Cholesky factor of the precision. `accuracy` says when that has enough digits."""
    m, T, sigma = problem.mean, problem.basis, problem.sigma
    XX, XY, YY = gram(problem.rows)
    Xe = XY - XX @ m  # X'e and e'e for the prior's residuals, e = Y - X m
    ee = YY - (m * (XY + Xe)).sum(0) + problem.rss

    R = cholesky(T.adjoint(T.adjoint(XX).T) / sigma**2 + problem.prior_precision())
    z = solve(R, T.adjoint(Xe) / sigma**2, transposed=True)
    u = solve(R, z)
    return Solution(R, u, ee / sigma**2 - (z * z).sum(0), XX.diagonal(), YY)


def log_evidence(
    R: Float[Array, "*K D D"],
    rss: Float[Array, " K"],
    n: Float[Array, ""],
    n_flat: Float[Array, ""],
    sigma: Float[Array, "*K"],
    noise_dof: Float[Array, ""] | None,
) -> Float[Array, " K"]:
    """log p(y | X) for n rows of weight 1: a Gaussian density, or with `noise_dof` a Student-t."""
    log_det = jnp.log(jnp.linalg.diagonal(R)).sum(-1)
    return student.log_density(rss, n - n_flat, noise_dof) - n * jnp.log(sigma) - log_det


def prediction(
    X: Float[Array, "M D"], mean: Float[Array, "D K"], factor: Dense | Factor
) -> tuple[Float[Array, "M K"], Float[Array, "M *K"]]:
    """The mean and the variance of x'w for each row x, if the noise is known."""
    return X @ mean, factor.variances(X)


def left_out(
    fitted: Float[Array, "*N"], residual: Float[Array, "*N"], leverage: Float[Array, "*N"]
) -> tuple[Float[Array, "*N"], Float[Array, "*N"]]:
    """The mean of a fitted row's x'w given the other rows, and its variance over the noise's."""
    odds = leverage / (1 - leverage)
    return fitted - residual * odds, odds
