"""The matrix-t formulas. All take float64.

A standard matrix-t has n rows of K entries. Given their covariance the rows are independent and
Gaussian, and that is inverse-Wishart with dof + K - 1 degrees of freedom and the scale dof I. So
each column alone is a standard Student-t. Times a triangle L, the columns have the correlation L'L.
"""

import jax.numpy as jnp
from jax import lax
from jax.scipy.special import gammaln
from jaxtyping import Array, Float

from .._linalg import householder, triangular
from . import student

Number = Float[Array, ""]
Triangle = Float[Array, "K K"]

_BLOCK = 2**20  # entries of the draws whose densities are taken at once


def whitened(L: Triangle, rows: Float[Array, "... K"]) -> Float[Array, "... K"]:
    """The rows times the inverse of L."""
    return triangular.solve(L, rows.reshape(-1, len(L)).T, transposed=True).T.reshape(rows.shape)


def _log_peak(n: Number, k: int, dof: Number) -> Number:
    """The log density at 0. Each column adds a degree of freedom to those after it."""
    order = jnp.arange(k)
    peaks = student.log_density(jnp.zeros(k), n, dof + order)
    return (peaks + n / 2 * jnp.log1p(order / dof)).sum()


def _log_growth(U: Triangle, rss: Float[Array, " K"], dof: Number) -> Number:
    """log det(I + E'E / dof), in the terms of `log_density`."""
    # Next to a large dof, a pivot has lost the digits of what the rows added.
    explained = (jnp.triu(U, 1) ** 2).sum(0)
    slight = jnp.maximum(rss, explained) < dof / 2
    added = jnp.where(slight, rss - explained, 0)
    return jnp.where(slight, jnp.log1p(added / dof), jnp.log(U.diagonal() ** 2 / dof)).sum()


def log_density(U: Triangle, rss: Float[Array, " K"], n: Number, dof: Number) -> Number:
    """The log density of a standard matrix-t at n rows E, where U'U = dof I + E'E.

    `rss` is the diagonal of E'E. At `dof=0` the measure of the covariance S is dS / det(S)^K.
    """
    k, zero = len(U), dof == 0
    nu = jnp.where(zero, 1.0, student.finite(dof))
    proper = _log_peak(n, k, nu) - (nu + k - 1 + n) / 2 * _log_growth(U, rss, nu)

    n = jnp.where(zero, n, 1)
    improper = gammaln((n + jnp.arange(k)) / 2) - (n + k - 1) / 2 * jnp.log(U.diagonal() ** 2 / 2)
    improper += (k - 1) / 4 * jnp.log(jnp.pi) - n / 2 * jnp.log(2 * jnp.pi)
    return jnp.where(zero, improper.sum(), proper)


def log_prob(
    draws: Float[Array, "M P K"], L: Triangle, n: Number, dof: Number
) -> Float[Array, " M"]:
    """The log density of each draw, whose columns lie in a span of n of the P dimensions."""
    (_, p, k), dof = draws.shape, student.finite(dof)

    def growth(draw: Float[Array, "P K"]) -> Number:
        E = whitened(L, draw)
        E = E if k <= p else E.T  # the determinant is the same from either side
        U = householder.full_rank(jnp.vstack([jnp.sqrt(dof) * jnp.eye(min(p, k)), E]))
        return _log_growth(U, (E * E).sum(0), dof)

    growths = lax.map(growth, draws, batch_size=max(1, _BLOCK // (p * k)))
    return _log_peak(n, k, dof) - n * jnp.log(L.diagonal()).sum() - (dof + k - 1 + n) / 2 * growths


def total_correlation(L: Triangle, n: Number, dof: Number) -> Number:
    """By how much the entropy falls short of the sum of those of the columns."""
    k, dof = len(L), student.finite(dof)
    # The mean of `_log_growth` is a sum over Student-t's with ever more degrees of freedom.
    dofs = dof + jnp.arange(k)
    penalties = student.entropy(n, dofs) + student.log_density(jnp.zeros(k), n, dofs)
    entropy = (penalties * (dof + k - 1 + n) / (dofs + n)).sum() - _log_peak(n, k, dof)
    return k * student.entropy(n, dof) - entropy - n * jnp.log(L.diagonal()).sum()
