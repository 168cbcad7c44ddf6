"""The marginal distributions of new observations."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Int

from .._backend import Operation, cast, padding, per_member
from .._base import display, inputs
from .._base.columns import by_name
from .._base.inputs import Input, surely
from .._base.pair import array_type
from .._base.pytree import Batchable, PerOutput, PerRow, PyTree, keeps_float64, pytree
from . import student
from .interval import central_interval

T = TypeVar("T")
Shape = tuple[int, ...]
Points = tuple[Array, Array, Array, Array]  # y, and the mean, scale and dof of its distribution


@pytree
class Predictive(Batchable):
    """The distribution of each new observation, and of the function value `x'w` beneath it.

    Arrays are `(M,)`, or `(M, K)` if y was `(N, K)`. For a single row they lack the axis M.

    Attributes:
        mean: The mean of both.
        scale: The Student-t scale of an observation. It equals `std` if the noise is known.
        latent_scale: The Student-t scale of `x'w`.
        dof: The degrees of freedom, `inf` if the noise is known. They are `(K,)` if the outputs
            were fitted with masks of their own.
        status: A `Status`.
    """

    mean: PerRow
    scale: PerRow
    latent_scale: PerRow
    dof: PerOutput
    status: Int[Array, "*batch"]

    @property
    def std(self) -> PerRow:
        """The standard deviation of a new observation."""
        return self._sd(self.scale)

    @property
    def latent_std(self) -> PerRow:
        """The standard deviation of `x'w`."""
        return self._sd(self.latent_scale)

    @keeps_float64
    def interval(self, level: Input = 0.95, latent: bool = False) -> tuple[Array, Array]:
        """The lower and upper ends of central intervals: of observations, or of `x'w`."""
        scale = self.latent_scale if latent else self.scale
        ends = lambda mean, scale: central_interval(mean, scale, self.dof, self.status.ndim, level)
        return self._by_row(ends, self.mean, scale, others=level)

    @by_name
    @keeps_float64
    def log_prob(self, y_new: Input) -> PerRow:
        """The log density of each entry of `y_new`, which has the shape of `mean`.

        It may have more leading axes. A row of weight 0 gives 0, whatever it holds, and so does a
        masked entry.
        """
        return self._at(y_new, _LOG_PROB, (self.scale,), (self.dof,), 0.0)

    @by_name
    @keeps_float64
    def cdf(self, y_new: Input, latent: bool = False) -> PerRow:
        """The probability that an observation, or `x'w`, is at most each entry of `y_new`.

        The shapes are those of `log_prob`. A row of weight 0 gives 1/2, whatever it holds, and so
        does a masked entry.
        """
        operation = _GAUSSIAN_CDF if surely(self.dof, np.inf) else _CDF
        scale = self.latent_scale if latent else self.scale
        return self._at(y_new, operation, (scale,), (self.dof,), 0.5)

    def _at(
        self,
        y_new: Input,
        operation: Operation,
        scales: tuple[PerRow, ...],
        dofs: tuple[PerOutput, ...],
        if_masked: float,
    ) -> Array:
        y, member = inputs.array("y_new", y_new), self.mean.shape[self.status.ndim :]
        lead = leading_shape("y_new", y.shape, self._batch_shape, member, "the predictions")
        dtype = inputs.result_dtype(y, self.mean, scales)

        def evaluate(*parts: Array) -> Array:
            whole = (jnp.broadcast_to(a, lead + a.shape[a.ndim - len(member) :]) for a in parts)
            each = (jnp.broadcast_to(a, lead + a.shape[self.status.ndim :]) for a in dofs)
            return per_member(operation, len(lead), (*whole, *each), dtype=dtype)

        parts = y, self.mean, *scales
        values = evaluate(*parts) if lead else self._by_row(evaluate, *parts)
        return jnp.where(y_new.mask, if_masked, values) if inputs.is_masked(y_new) else values

    @property
    def _batch_shape(self) -> tuple[int, ...]:
        return self.status.shape

    @keeps_float64
    def _sd(self, scale: Array) -> Array:
        if surely(self.dof, np.inf):
            return scale
        inflate = lambda a: per_member(_inflate, self.status.ndim, (a, self.dof), dtype=a.dtype)
        return self._by_row(inflate, scale)

    def _by_row(self, function: Callable[..., T], *arrays: Array, others: PyTree = ()) -> T:
        """Apply a function that treats each row alone, with the rows padded if that helps."""
        alone = self.mean.ndim > self.dof.ndim and not self._batch_shape
        n = padding.length(arrays[0], arrays, self.dof, others) if alone else None
        results = function(*(padding.resized(a, n, fill=1) for a in arrays))
        return jax.tree.map(lambda a: padding.resized(a, n and len(arrays[0])), results)

    @display.if_concrete
    def __repr__(self) -> str:
        title = display.title(self, f"shape {self.mean.shape[self.status.ndim :]}")
        if self._batch_shape:
            return title
        columns: dict[str, Any] = {
            "mean": self.mean,
            "std": self.std,
            "latent_std": self.latent_std,
        }
        if not self.mean.ndim:
            return f"{title}\n{display.table('', ['y'], columns)}"
        return f"{title}\n{display.entries('y', columns)}"


def leading_shape(name: str, shape: Shape, batch: Shape, member: Shape, owner: str) -> Shape:
    """The axes of an argument before those of one member, broadcast against the batch."""
    lead = shape[: max(len(shape) - len(member), 0)]
    fits = all(a == b or 1 in (a, b) for a, b in zip(lead[::-1], batch[::-1]))
    if shape[len(lead) :] != member or not fits:
        raise ValueError(f"{name} must have the shape {batch + member} of {owner}, got {shape}.")
    return np.broadcast_shapes(lead, batch)


def _inflate(member: tuple[Array, Array]) -> Array:
    return student.inflate(*member, 0.5)


def log_prob_at(member: Points, dtype: DTypeLike) -> Array:
    y, mean, scale, dof = cast(member, jnp.float64)
    # A missing target gives NaN, but leaves the other rows' gradients alone.
    absent, missing = scale == jnp.inf, jnp.isnan(y)
    scale = jnp.where(absent, 1.0, scale)
    t = jnp.where(absent | missing, 0.0, y - mean) / scale
    density = student.log_density(t * t, 1.0, dof) - jnp.log(scale)
    return jnp.where(absent, 0.0, jnp.where(missing, jnp.nan, density))


def cdf_at(member: Points, dtype: DTypeLike, gaussian: bool = False) -> Array:
    y, mean, scale, dof = cast(member, jnp.float64)
    absent, missing = scale == jnp.inf, jnp.isnan(y) | jnp.isnan(mean + scale)
    certain = (scale == 0) | jnp.isinf(y)
    regular = ~(absent | missing | certain)
    t = jnp.where(regular, y - mean, 0.0) / jnp.where(regular, scale, 1.0)
    below = student.cdf(t, None if gaussian else dof)
    below = jnp.where(certain, jnp.where(y >= mean, 1.0, 0.0), below)
    return jnp.where(absent, 0.5, jnp.where(missing, jnp.nan, below))


def _declare(member: Points, dtype: DTypeLike) -> Array:
    return array_type(member[1].shape, dtype)


_LOG_PROB = Operation(log_prob_at, _declare)
_GAUSSIAN_CDF = Operation(partial(cdf_at, gaussian=True), _declare)
_CDF = Operation(
    cdf_at,
    _declare,
    attempt=lambda member, dtype: (cdf_at(member, dtype, True), (member[3] == jnp.inf).all()),
)
