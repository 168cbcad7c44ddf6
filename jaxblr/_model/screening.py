"""The result of `screen`."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from .._backend import per_member
from .._base import display
from .._base.inputs import Input, surely
from .._base.pytree import Batchable, PerOutput, PerRow, keeps_float64, pytree
from .._base.status import Status
from . import student
from .interval import central_interval

_CAUSE = (
    "Each candidate has a status of its own. One that X explains, as an intercept does a constant, "
    "is ILL_CONDITIONED with values that rest on the priors alone, or IMPROPER if those are flat. "
    "Keep the entries whose status is Status.OK."
)


@pytree
class Screening(Batchable):
    """For each candidate, what a fit with that one column added says of it.

    Arrays are `(M,)`, or `(M, K)` if y was `(N, K)`.

    Attributes:
        mean: The mean of the candidate's weight.
        scale: Its Student-t scale. It equals `std` if the noise is known.
        log_bayes_factor: The log evidence with the candidate, less that without it.
        status: A `Status` for each entry.
    """

    mean: PerRow
    scale: PerRow
    log_bayes_factor: PerRow
    status: Int[Array, "*batch M"] | Int[Array, "*batch M K"]
    # A quantile is dear, so the degrees of freedom are not stored for each entry.
    _dof: PerOutput  # without a candidate, and with an axis K only if the outputs may differ
    _flat: Bool[Array, "*batch M"]  # which candidates use one up

    @property
    @keeps_float64
    def dof(self) -> PerRow:
        """`noise_dof + rows - flat weights` of each fit, or `inf` if the noise is known."""
        return _for_each(self, self._dof, self._dof - 1)

    @property
    @keeps_float64
    def std(self) -> PerRow:
        """The standard deviation of the candidate's weight, which is infinite at `dof <= 2`."""
        if surely(self._dof, np.inf):
            return self.scale
        return per_member(_std, len(self._batch_shape), self, dtype=self.scale.dtype)

    @keeps_float64
    def interval(self, level: Input = 0.95) -> tuple[Array, Array]:
        """The lower and upper ends of the central credible interval of each candidate's weight."""
        dof = jnp.stack([self._dof, self._dof - 1])
        dof = jnp.where(dof > 0, dof, 1)  # no proper fit has it
        origin, unit = jnp.zeros_like(dof), jnp.ones_like(dof)
        return _ends(self, central_interval(origin, unit, dof, dof.ndim, level)[1])

    @property
    def _batch_shape(self) -> tuple[int, ...]:
        return self._flat.shape[:-1]

    @property
    def _cause(self) -> str:
        explicable = np.isin(self.status, (Status.ILL_CONDITIONED, Status.IMPROPER))
        return _CAUSE if explicable.any() else ""

    @display.if_concrete
    def __repr__(self) -> str:
        title = display.title(self, f"shape {self.mean.shape[len(self._batch_shape) :]}")
        if self._batch_shape:
            return title
        columns = {"mean": self.mean, "std": self.std, "log_bayes_factor": self.log_bayes_factor}
        return f"{title}\n{display.entries('candidate', columns)}"


@jax.jit
def _for_each(found: Screening, proper: PerOutput, flat: PerOutput) -> PerRow:
    """One of two values for each entry, as its candidate's prior is. A failed one gets NaN."""

    def spread(a: Array) -> Array:
        return jnp.expand_dims(a, range(a.ndim, found.status.ndim))

    proper, flat = (spread(jnp.expand_dims(a, len(found._batch_shape))) for a in (proper, flat))
    chosen = jnp.where(spread(found._flat), flat, proper)
    return jnp.where(found.status < Status.IMPROPER, chosen, jnp.nan)


def _std(found: Screening) -> Array:
    return student.inflate(found.scale, _usable(found, found.dof, jnp.inf), 0.5)


@jax.jit
def _ends(found: Screening, quantiles: Float[Array, "2 ..."]) -> tuple[Array, Array]:
    quantile = _for_each(found, quantiles[0], quantiles[1])
    half = jnp.where(found.scale == 0, 0, quantile) * _usable(found, found.scale, 1)
    return found.mean - half, found.mean + half


def _usable(found: Screening, values: Array, stand_in: float) -> Array:
    """A failed entry that a loss leaves out must not put 0 * NaN in the gradient of the others."""
    return jnp.where(found.status < Status.IMPROPER, values, stand_in)
