"""The scale matrix of a posterior's weights, for all of its outputs, at unit spread.

Whatever takes a posterior reads it through `Factor`. A posterior stores packed triangles, for which
there are kernels, or where those would be too large another `Form`: see `forms.py`.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple, Protocol, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from .._base.rows import Rows
from .._linalg import triangular
from .._linalg.factors import Dense
from .problem import Basis

if TYPE_CHECKING:
    from .posterior import Posterior

T = TypeVar("T")


class Factor(Protocol):
    """The scale matrix of output k is S S', for a root S of shape (D, P).

    An axis #K has the length 1 if all outputs share their matrix.
    """

    def diagonal(self) -> Float[Array, "D #K"]:
        """That of S S'."""

    def variances(self, X: Float[Array, "M D"]) -> Float[Array, "M #K"]:
        """x'S S'x for each row."""

    def covariance(self, X: Float[Array, "M D"] | None) -> Float[Array, "#K M M"]:
        """X S S'X', where None stands for the identity."""

    def colour(self, t: Float[Array, "K P M"]) -> Float[Array, "K D M"]:
        """S t."""

    def influence(self, X: Float[Array, "M D"]) -> Float[Array, "M #K"]:
        """How rounding reaches `variances`: a relative error e in each column of the rows that
        were fitted moves x'S S'x by about e sqrt(influence * x'S S'x)."""

    def distance(self, u: Float[Array, "K D M"]) -> Float[Array, "K M"]:
        """u' precision u, for offsets from the mean in the coordinates of the prior's basis."""

    def log_det(self) -> Float[Array, " #K"]:
        """Of that precision."""


class Form(Protocol):
    """What a posterior may store in place of packed triangles. It is a pytree of arrays."""

    def width(self, d: int) -> int:
        """P: how many standard normal numbers make one draw of one output."""

    def factor(self, post: "Posterior") -> Factor:
        """Inside an operation, where the leaves are in float64."""

    def dense(self, post: "Posterior") -> "Posterior":
        """The same posterior in triangles, inside an operation."""

    def updated(self, post: "Posterior", rows: Rows) -> "Posterior | None":
        """`update`, from and to stored posteriors, or None if that takes triangles."""


class Triangles(NamedTuple):
    """S = T R⁻¹, with one R for all outputs or one for each."""

    basis: Basis
    R: Float[Array, "#K D D"]

    def _map(self, function: Callable[..., T], *per_factor: Array) -> T:
        axes = Dense(0 if self.basis.scale.ndim == 2 else None, 0), *[0] * len(per_factor)  # type: ignore[arg-type]
        return jax.vmap(function, axes)(self.basis.factor(self.R), *per_factor)

    def _root(self) -> Float[Array, "#K D D"]:
        return self.colour(jnp.broadcast_to(jnp.eye(self.R.shape[-1]), self.R.shape))

    def diagonal(self) -> Float[Array, "D #K"]:
        return (self._root() ** 2).sum(-1).T

    def variances(self, X: Float[Array, "M D"]) -> Float[Array, "M #K"]:
        return self._map(lambda factor: factor.variances(X)).T

    def covariance(self, X: Float[Array, "M D"] | None) -> Float[Array, "#K M M"]:
        V = self._root().mT if X is None else self._map(lambda factor: factor.whiten(X.T))
        return V.mT @ V

    def colour(self, t: Float[Array, "K D M"]) -> Float[Array, "K D M"]:
        if len(self.R) == len(t):
            return self._map(Dense.colour, t)
        return jax.vmap(self.basis.factor(self.R[0]).colour)(t)

    def influence(self, X: Float[Array, "M D"]) -> Float[Array, "M #K"]:
        pulls = jax.vmap(triangular.solve)(self.R, self._map(lambda factor: factor.whiten(X.T)))
        return ((jnp.linalg.norm(self.R, axis=1)[:, :, None] * pulls) ** 2).sum(1).T

    def distance(self, u: Float[Array, "K D M"]) -> Float[Array, "K M"]:
        return (((self.R[0] if len(self.R) == 1 else self.R) @ u) ** 2).sum(1)

    def log_det(self) -> Float[Array, " #K"]:
        return Dense(self.R, self.R).log_det()
