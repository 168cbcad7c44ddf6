"""The factor of many outputs that share one `Decomposition`.

An output's weights are w = mean + T B M v, where M multiplies the directions that are not flat by
the output's multiple of the prior's scales. The entries of v are independent, or nearly so, and so
an output needs about D numbers where a triangle would have D² / 2.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from .._base.pair import Precise
from .._linalg import householder, triangular
from .decomposition import flat_directions
from .problem import Basis


class Design(NamedTuple):
    """What the outputs share: the rows' triangle, one basis, and part of their `Decomposition`."""

    R: Precise
    basis: Basis
    directions: Precise
    inverse: Precise
    log_volume: Precise
    reach: Precise


class SpectralFactor(NamedTuple):
    """A `Factor`. The scale matrix of an output's v is diag(variances) + spread'spread."""

    design: Design
    multiples: Float[Array, " K"]
    own: Float[Array, "D K"]  # the variances
    spread: Float[Array, "Q D K"]
    basis: Basis  # the posterior's, in which each output has its own scales
    sigma: Float[Array, " K"]

    @property
    def _flat(self) -> Bool[Array, " D"]:
        return self.design.basis.flat(len(self.own))

    @property
    def _stretch(self) -> Float[Array, "D K"]:
        """M."""
        return jnp.where(flat_directions(self._flat)[:, None], 1, self.multiples)

    def _along(self, V: Float[Array, "M D"]) -> Float[Array, "M K"]:
        """The variances of rows that are written along the directions."""
        add = lambda total, row: (total + (V @ (self._stretch * row)) ** 2, None)
        return lax.scan(add, V**2 @ (self._stretch**2 * self.own), self.spread)[0]

    def diagonal(self) -> Float[Array, "D K"]:
        return self._along(self.design.directions)

    def variances(self, X: Float[Array, "M D"]) -> Float[Array, "M K"]:
        return self._along(X @ self.design.directions)

    def covariance(self, X: Float[Array, "M D"] | None) -> Float[Array, "K M M"]:
        V = self.design.directions if X is None else X @ self.design.directions
        apart = jnp.einsum("mi,qik->kmq", V, self._stretch * self.spread)
        return (V * (self._stretch**2 * self.own).T[:, None]) @ V.T + apart @ apart.mT

    def colour(self, t: Float[Array, "K P M"]) -> Float[Array, "K D M"]:
        alone, together = jnp.split(t, [len(self.own)], axis=1)
        v = jnp.sqrt(self.own).T[..., None] * alone + self.spread.T @ together
        return jnp.einsum("ji,kim->kjm", self.design.directions, self._stretch.T[..., None] * v)

    def influence(self, X: Float[Array, "M D"]) -> Float[Array, "M K"]:
        """As for triangles, but without the products of different directions."""
        variances = self._stretch**2 * self.own
        pulls = variances * (variances * self.design.reach[:, None] / self.sigma**2 + self.own)
        return (X @ self.design.directions) ** 2 @ pulls

    def _rounding(self) -> Float[Array, "K D"]:
        """The posterior's scales over the exact multiples that they stand for."""
        exact = self.multiples[:, None] * jnp.where(self._flat, 0, self.design.basis.scale)
        regular = (exact > 0) & (self.basis.root is None)
        return jnp.where(regular, self.basis.scale, 1) / jnp.where(regular, exact, 1)

    def _whitened(self, u: Float[Array, "#K D M"]) -> Float[Array, "K D M"]:
        """The v for offsets u in each output's own basis, over the roots of its own variances."""
        u, flat = self._rounding()[..., None] * u, self._flat[:, None]
        parts = jnp.where(flat, u, 0), jnp.where(flat, 0, u)
        of_flat, of_rest = (jnp.einsum("ij,kjm->kim", self.design.inverse, a) for a in parts)
        to_flat = jnp.where(flat_directions(self._flat), self.multiples[:, None], 1)
        return (of_flat + to_flat[..., None] * of_rest) * lax.rsqrt(self.own).T[..., None]

    def _apart(self) -> Float[Array, "K D Q"]:
        """The spread in those units: the P of the scale matrix I + P P'."""
        return (self.spread * lax.rsqrt(self.own)).T

    def _core(self) -> Float[Array, "K Q Q"]:
        """The factor of I + P'P."""
        P = self._apart()
        return jax.vmap(triangular.cholesky)(jnp.eye(P.shape[2]) + P.mT @ P)

    def distance(self, u: Float[Array, "K D M"]) -> Float[Array, "K M"]:
        t, P = self._whitened(u), self._apart()
        if not len(self.spread):
            return (t * t).sum(1)
        solve = lambda R, b: triangular.solve(R, triangular.solve(R, b, transposed=True))
        along = jax.vmap(solve)(self._core(), P.mT @ t)
        return ((t - P @ along) ** 2).sum(1) + (along * along).sum(1)

    def log_det(self) -> Float[Array, " K"]:
        logs = jnp.log(self._rounding() ** 2 / self.own.T).sum(1)
        if len(self.spread):
            logs -= 2 * jnp.log(jnp.linalg.diagonal(self._core())).sum(1)
        return logs - 2 * self.design.log_volume

    def triangles(self) -> Float[Array, "K D D"]:
        """The R of each output's precision."""

        def triangle(rows: Float[Array, "D D"], P: Float[Array, "D Q"]) -> Float[Array, "D D"]:
            if P.size:
                rows = triangular.solve(householder.widening(P), rows)
            return householder.full_rank(rows)

        return jax.vmap(triangle)(self._whitened(jnp.eye(len(self.own))[None]), self._apart())
