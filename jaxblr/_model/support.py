"""Where a prior's weights can be: the span of its basis T, which may be singular.

Offsets from the mean have the shape (K, D, M). An axis #K has the length 1 if the outputs share T.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int

from .._base.rows import Rows
from .._linalg import householder, triangular
from . import accuracy
from .problem import Basis

Offsets = Float[Array, "K D M"]

_FURTHEST_DRAW = 10  # in SDs


class Axes(NamedTuple):
    """The span of a diagonal T: the weights that are not pinned."""

    rank: Int[Array, " #K"]
    log_volume: Float[Array, " #K"]  # of the image of a unit cube, within the span
    inverse: Float[Array, "#K D 1"]  # with 0 for a pinned weight

    def coordinates(self, offsets: Offsets) -> Offsets:
        """The shortest u with T u = offsets."""
        return self.inverse * offsets

    def idle(self, u: Offsets) -> Offsets:
        """The part of u that moves no weight."""
        return jnp.where(self.inverse == 0, u, 0)

    def excludes(self, offsets: Offsets, error: Offsets) -> Bool[Array, "K M"]:
        """Whether the offsets leave the span by more than such an error in each entry can."""
        return (abs(self.idle(offsets)) > error).any(1)


class Span(NamedTuple):
    """That of a full T, with the methods of `Axes`."""

    rank: Int[Array, " #K"]
    log_volume: Float[Array, " #K"]
    inverse: Float[Array, "#K D D"]
    null: Float[Array, "#K D D"]  # projects u on the null space of T
    outside: Float[Array, "#K D D"]  # gives the part of an offset that lies outside the span
    norms: Float[Array, "#K D 1"]  # of the rows of T
    slack: Float[Array, "#K D 1"]  # how far the columns that count as dependent may move a draw

    def coordinates(self, offsets: Offsets) -> Offsets:
        return _times(self.inverse, offsets)

    def idle(self, u: Offsets) -> Offsets:
        return _times(self.null, u)

    def excludes(self, offsets: Offsets, error: Offsets) -> Bool[Array, "K M"]:
        terms = _times(abs(self.inverse), abs(offsets)).max(1, keepdims=True)
        allowed = _times(abs(self.outside), error + self.slack)
        allowed += accuracy.RANK_TOLERANCE * self.norms * terms
        return (abs(_times(self.outside, offsets)) > allowed).any(1)


def support(basis: Basis, d: int, dtype: DTypeLike) -> Axes | Span:
    """`dtype` is the one in which the basis was given."""
    if basis.root is not None:
        return jax.vmap(partial(_span, dtype=dtype))(basis.root.reshape(-1, d, d))
    diagonal = basis.apply(jnp.ones((1, d, 1)))
    free = diagonal != 0
    diagonal = jnp.where(free, diagonal, 1)
    return Axes(free.sum((1, 2)), jnp.log(diagonal).sum((1, 2)), jnp.where(free, 1 / diagonal, 0))


def _times(A: Float[Array, "#K D D"], B: Offsets) -> Offsets:
    return (A[0] if len(A) == 1 else A) @ B


def _span(T: Float[Array, "D D"], dtype: DTypeLike) -> Span:
    """Write T = F C, where F keeps a largest set of independent columns and zeroes the others.

    Derivatives hold for changes that keep the rank.
    """
    d, eye, still = len(T), jnp.eye(len(T)), lax.stop_gradient(T)
    norms = jnp.linalg.norm(still, axis=1, keepdims=True)
    unit = jnp.where(norms == 0, 1, norms)
    # A direction that only the rounding of T has opened is no part of the span.
    tolerance = max(accuracy.RANK_TOLERANCE, float(jnp.finfo(dtype).eps) * (4 + d**0.5))
    form = householder.triangularize(Rows(still / unit, eye / unit), jnp.zeros((d, d)), tolerance)
    kept = triangular.determined(form.R)
    F, dropped = jnp.where(kept, T, 0), jnp.where(kept, 0, T)

    left_inverse = triangular.solve(triangular.invertible(form.R), form.z)
    outside = jnp.where(kept.all(), 0, eye - F @ left_inverse)
    change = left_inverse @ (F - lax.stop_gradient(F))  # 0, but it carries two derivatives
    left_inverse -= (change - change @ change) @ left_inverse

    C = jnp.where(kept, eye, left_inverse @ dropped)
    W = triangular.cholesky(C @ C.T + jnp.diag(~kept))
    shortest = triangular.solve(W, triangular.solve(W, C, transposed=True)).T

    # The units of the rows factor out only of a square determinant.
    unit = jnp.where(kept.all(), unit, 1)
    V = householder.full_rank(jnp.vstack([F / unit, jnp.diag(~kept)]))
    log_volume = jnp.log(unit).sum() + jnp.log(V.diagonal()).sum() + jnp.log(W.diagonal()).sum()
    slack = _FURTHEST_DRAW * tolerance * abs(dropped).sum(1, keepdims=True)
    return Span(
        kept.sum(), log_volume, shortest @ left_inverse, eye - shortest @ C, outside, norms, slack
    )
