"""The least-squares problem that every fit is, its triangular form, and the Cholesky route to it.

With weights w = mean + T u, the problem is to minimise over u

    |Y - X w|² / sigma² + sum(ridge * u²) + rest.rss / sigma² - 2 w' rest.cross / sigma².

In an update, the earlier posterior is the prior: its mean is `mean`, and |factor u|² takes the
place of the ridge.

The triangular form is |z - R u|² + rss. The functions take an `algebra`, which is the module
`dense`, `small` or `unrolled`, and arrays of that algebra.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float


class Basis(NamedTuple):
    """The map T = diag(scale) mix, in which the prior is standard normal.

    A pinned weight has scale 0, and a flat one has scale 1 and ridge 0, so neither is a special
    case in any formula.
    """

    scale: Any  # (D, 1)
    mix: Any  # (D, D), or None for the identity

    def apply(self, u: Any) -> Any:
        """T u."""
        return self.scale * (u if self.mix is None else self.mix @ u)

    def adjoint(self, x: Any) -> Any:
        """T'x."""
        return self.scale * x if self.mix is None else self.mix.T @ (self.scale * x)

    def both_sides(self, G: Any) -> Any:
        """T'G T."""
        G = self.scale * G * self.scale.T
        return G if self.mix is None else self.mix.T @ G @ self.mix

    def squared(self) -> "Basis":
        return Basis(self.scale * self.scale, None if self.mix is None else self.mix * self.mix)


class Model(NamedTuple):
    """The prior and the noise."""

    mean: Any  # (D, 1), or (D, K) in an update
    basis: Basis
    ridge: Any  # (D,)
    sharpness: Any  # (1,): 1 / sigma
    factor: Any = None  # (D, D) in an update, where the ridge is 0

    def whitened(self) -> Basis:
        """T / sigma."""
        return self.basis._replace(scale=self.basis.scale * self.sharpness)


class Rest(NamedTuple):
    """The part of a summary that is not rows."""

    cross: Float[Array, "D K"]
    rss: Float[Array, " K"]


class Triangle(NamedTuple):
    """The triangular form. `cross` is zero, and is there for its derivative: see `householder`."""

    R: Any  # (D, D)
    z: Any  # (D, K)
    rss: Any  # (K,)
    cross: Any  # (D, K), or None when its derivative is zero too
    x_norms: Any  # (D,): the squared norms of the weighted columns of X, before any change of basis
    y_norms: Any  # (K,): likewise for Y

    def finite(self) -> Bool[Array, ""]:
        """Whether the data were."""
        return jnp.isfinite(self.x_norms).all() & jnp.isfinite(self.y_norms).all()


def unpack(algebra: Any, tree: Any) -> Any:
    return jax.tree.map(algebra.unpack, tree)


def by_cholesky(algebra: Any, gram: Any, rest: Rest | None, model: Model | None) -> Triangle:
    """The fast route. It squares the condition number, and gives NaN if R is singular."""
    G, b, c = gram
    if rest is not None:
        b, c = b + rest.cross, c + rest.rss
    norms = G.diagonal(), c
    if model is not None:
        T, residual = model.whitened(), b - G @ model.mean
        c = (c - (model.mean * (b + residual)).sum(0)) * (model.sharpness * model.sharpness)
        b = T.adjoint(residual * model.sharpness)
        G = T.both_sides(G) + algebra.xp.diag(model.ridge)
        if model.factor is not None:
            G = G + model.factor.T @ model.factor
    R = algebra.cholesky(G)
    z = algebra.solve(R, b, transposed=True)
    return Triangle(R, z, c - (z * z).sum(0), None, *norms)


class Sensitivity(NamedTuple):
    """How much a relative change e in each column of the data can move the answers.

    It moves variances by the fraction e sqrt(condition), and residuals by e sqrt(magnitude). The
    Cholesky route's rounding moves them by e condition, and rss by e magnitude.
    """

    condition: Float[Array, ""]
    magnitude: Float[Array, " K"]
    per_weight: Float[Array, " D"]  # the terms whose sum is `condition`
    extent: Float[Array, ""]  # bounds the squares of the entries of R and of its inverse


def sensitivity(algebra: Any, R: Any, u: Any, form: Triangle, model: Model | None) -> Sensitivity:
    x_norms, y_norms = form.x_norms[:, None], form.y_norms
    if model is not None:
        y_norms = y_norms + (x_norms * model.mean * model.mean).sum(0)
        y_norms = y_norms * (model.sharpness * model.sharpness)
        x_norms = model.whitened().squared().adjoint(x_norms)
        if model.factor is not None:
            x_norms = x_norms + (model.factor * model.factor).sum(0)[:, None]
    variances = algebra.variances(R)[:, None]
    return Sensitivity(
        condition=algebra.pack((x_norms * variances).sum(0))[0],
        magnitude=algebra.pack(y_norms + (x_norms * u * u).sum(0)),
        per_weight=algebra.pack((x_norms * variances)[:, 0]),
        extent=algebra.pack((x_norms + variances).sum(0))[0],
    )


def compress(algebra: Any, R: Any) -> Any:
    """`fold`, as one array."""
    return algebra.pack(fold(algebra.xp, R))


def fold(xp: Any, R: Any) -> Any:
    """Fold a triangle's lower rows into the zeros of its upper ones, to halve what is written."""
    d = R.shape[-1]
    upper, lower = R[..., : (d + 1) // 2, :], R[..., ::-1, ::-1][..., : (d + 1) // 2, :]
    upper, lower = (
        xp.concatenate(a, axis=-1) for a in [(upper[..., :1], upper), (lower, lower[..., :1])]
    )
    return xp.where(xp.tri((d + 1) // 2, d + 1, dtype=bool), lower, upper)


def expand(folded: Float[Array, "*batch half D+1"], xp: Any = jnp) -> Float[Array, "*batch D D"]:
    """Undo `fold`."""
    upper, lower = folded[..., : (folded.shape[-1] - 1) // 2, 1:], folded[..., ::-1, -2::-1]
    return xp.triu(xp.concatenate([upper, lower], axis=-2))
