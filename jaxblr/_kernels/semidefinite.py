"""The square root of a covariance matrix that may be singular."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Shaped

from . import dense, wide
from .pair import Pair, split
from .program import Kernel, Launch

Root = tuple[Float[Array, " D"], Pair]


@partial(jax.jit, static_argnames="dtype")
def square_root(cov: Shaped[Array, "D D"], dtype: Any) -> Root:
    """The SDs, and T with T T' = cov. The SDs are NaN unless `cov` is a covariance.

    An infinite variance counts as 1 in T.
    """
    return wide.run(_KERNEL, cov, dtype=dtype)


def _independent(C: Float[Array, "D D"], tolerance: float) -> Bool[Array, " D"]:
    """A largest set of independent variables, by Cholesky elimination with pivoting."""

    def eliminate(_: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        C, kept = state
        j = jnp.where(kept, -1, C.diagonal()).argmax()
        new = ~kept[j] & (C[j, j] > tolerance)
        return C - jnp.where(new, jnp.outer(C[j], C[j]) / C[j, j], 0), kept.at[j].max(new)

    return lax.fori_loop(0, len(C), eliminate, (C, jnp.zeros(len(C), bool)))[1]


def _root(cov: Shaped[Array, "D D"], dtype: Any, singular: bool) -> tuple[Root, Bool[Array, ""]]:
    eps, d = float(jnp.finfo(dtype).eps), len(cov)
    cov = cov.astype(jnp.float64)
    flat, pinned = cov.diagonal() == jnp.inf, cov.diagonal() == 0
    cov = jnp.where(jnp.diag(flat), 1.0, cov)
    unit = jnp.sqrt(jnp.where(pinned, 1.0, cov.diagonal()))
    C = cov / unit / unit[:, None]
    alone = (flat | pinned)[:, None] & ~jnp.eye(d, dtype=bool)
    valid = (abs(C - C.T) <= eps**0.5).all() & ~(alone & (C != 0)).any()
    C = (C + C.T) / 2
    if singular:
        kept = _independent(lax.stop_gradient(C), d * eps)
        R = dense.cholesky(jnp.where(kept & kept[:, None], C, jnp.eye(d)))
        R = dense.solve(R, jnp.where(kept[:, None], C, 0), transposed=True)
        valid &= (abs(C - R.T @ R) <= 16 * d * eps).all()
    else:
        R = dense.cholesky(C)
        valid &= (R.diagonal() ** 2 > d * 2.0**-52).all()
    scale = jnp.where(flat, jnp.inf, jnp.where(pinned, 0.0, unit))
    return (jnp.where(valid, scale, jnp.nan).astype(dtype), split((R * unit).T, dtype)), valid


def _careful(_: Launch, cov: Shaped[Array, "D D"], dtype: Any) -> Root:
    return _root(cov, dtype, singular=True)[0]


def _fast(_: Launch, cov: Shaped[Array, "D D"], dtype: Any) -> tuple[Root, Bool[Array, ""]]:
    return _root(cov, dtype, singular=False)


_KERNEL = Kernel(_careful, _fast)
