"""The marginal distributions of new observations."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from . import _display, _inputs, _student
from ._inputs import Input
from ._interval import central_interval
from ._result import Batchable, PerRow, per_member, pytree, static


@pytree
class Predictive(Batchable):
    """The distribution of each new observation, and of the function value `x'w` beneath it.

    Arrays are `(M,)`, or `(M, K)` if y was `(N, K)`.

    Attributes:
        mean: The mean of both.
        scale: The Student-t scale of an observation. It equals `std` if the noise is known.
        latent_scale: The Student-t scale of `x'w`.
        dof: The degrees of freedom, `inf` if the noise is known.
        status: A `Status`.
    """

    mean: PerRow
    scale: PerRow
    latent_scale: PerRow
    dof: Float[Array, "*batch"]
    status: Int[Array, "*batch"]
    _gaussian: bool = static()

    @property
    def std(self) -> PerRow:
        """The standard deviation of a new observation."""
        return self._sd(self.scale)

    @property
    def latent_std(self) -> PerRow:
        """The standard deviation of `x'w`."""
        return self._sd(self.latent_scale)

    def interval(self, level: Input = 0.95, latent: bool = False) -> tuple[Array, Array]:
        """The lower and upper ends of central intervals: of observations, or of `x'w`."""
        scale = self.latent_scale if latent else self.scale
        return central_interval(self.mean, scale, self._dof, self.status.ndim, level)

    def log_prob(self, y_new: Input) -> PerRow:
        """The log density of each entry of `y_new`, which has the shape of `mean`.

        It may have more leading axes. A row of weight 0 gives 0, whatever it holds.
        """
        y = _inputs.array("y_new", y_new)
        member = self.mean.shape[self.status.ndim :]
        lead = y.shape[: -len(member)]
        fits = all(a == b or 1 in (a, b) for a, b in zip(lead[::-1], self._batch_shape[::-1]))
        if y.shape[-len(member) :] != member or not fits:
            raise ValueError(
                f"y_new must have the shape {self.mean.shape} of the predictions, got {y.shape}."
            )
        lead = np.broadcast_shapes(lead, self._batch_shape)
        parts = [jnp.broadcast_to(a, lead + member) for a in (y, self.mean, self.scale)]
        dof = None if self._gaussian else jnp.broadcast_to(self.dof, lead)
        return per_member(_log_prob, _inputs.result_dtype(parts), len(lead), (*parts, dof))

    @property
    def _batch_shape(self) -> tuple[int, ...]:
        return self.status.shape

    @property
    def _dof(self) -> Float[Array, "*batch"] | None:
        return None if self._gaussian else self.dof

    def _sd(self, scale: Array) -> Array:
        if self._gaussian:
            return scale
        return per_member(_inflate, scale.dtype, self.status.ndim, (scale, self.dof))

    @_display.if_concrete
    def __repr__(self) -> str:
        title = _display.title(self, f"shape {self.mean.shape[self.status.ndim :]}")
        if self._batch_shape:
            return title
        columns = {"mean": self.mean, "std": self.std, "latent_std": self.latent_std}
        return f"{title}\n{_display.entries('y', columns)}"


def _inflate(member: tuple[Array, Array]) -> Array:
    return _student.inflate(*member, 0.5)


def _log_prob(member: tuple[Array, Array, Array, Array | None]) -> Array:
    y, mean, scale, dof = member
    # A missing target gives NaN, but leaves the other rows' gradients alone.
    absent, missing = scale == jnp.inf, jnp.isnan(y)
    scale = jnp.where(absent, 1.0, scale)
    t = jnp.where(absent | missing, 0.0, y - mean) / scale
    density = _student.log_density(t * t, 1.0, dof) - jnp.log(scale)
    return jnp.where(absent, 0.0, jnp.where(missing, jnp.nan, density))
