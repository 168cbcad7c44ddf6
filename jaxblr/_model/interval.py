"""Central intervals, for posteriors and predictives alike."""

import numbers

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from .._backend import Kernel, Operation, cast, per_member, run
from .._base import inputs
from .._base.inputs import Input
from . import student


def central_interval(
    mean: Float[Array, "*entries"],
    scale: Float[Array, "*entries"],
    dof: Float[Array, "*batch"],
    depth: int,
    level: Input,
) -> tuple[Array, Array]:
    tail = tail_of(level)
    if dof.ndim > depth:  # each output has its own, and so counts as a member of the batch
        mean, scale = (jnp.moveaxis(a, -1, depth) for a in (mean, scale))
        lower, upper = central_interval(mean, scale, dof, depth + 1, level)
        return jnp.moveaxis(lower, depth, -1), jnp.moveaxis(upper, depth, -1)
    return per_member(_INTERVAL, depth, (mean, scale, dof), tail, dtype=mean.dtype)


def tail_of(level: Input) -> Input:
    """The probability above a central interval."""
    # A Python number keeps its digits in 1 - level, which float32 would lose.
    if not isinstance(level, numbers.Real):
        level = inputs.shaped("level", level, "a scalar", ())
    if not isinstance(level, jax.core.Tracer) and not 0 < level < 1:
        raise ValueError(f"level must lie strictly between 0 and 1, such as 0.95, got {level}.")
    return (1 - level) / 2


def upper_quantile(tail: Float[Array, ""], dof: Float[Array, ""]) -> Float[Array, ""]:
    """`student.upper_quantile` by its kernel, which takes no time to compile."""
    return run(_INTERVAL, (jnp.zeros(()), jnp.ones(()), dof), tail, dtype=jnp.float64)[1]


def _declare(
    member: tuple[Array, Array, Array], tail: Float[Array, ""], dtype: DTypeLike
) -> tuple[jax.ShapeDtypeStruct, ...]:
    return (jax.ShapeDtypeStruct(member[0].shape, dtype),) * 2


def _by_student(
    member: tuple[Array, Array, Array | None], tail: Float[Array, ""], dtype: DTypeLike
) -> tuple[Array, Array]:
    return student.interval(*cast((*member, tail), jnp.float64))


def _by_gaussian(
    member: tuple[Array, Array, Array], tail: Float[Array, ""], dtype: DTypeLike
) -> tuple[tuple[Array, Array], Array]:
    """This quantile costs far less, and is right if the noise is known."""
    mean, scale, dof = member
    return _by_student((mean, scale, None), tail, dtype), dof == jnp.inf


_INTERVAL = Operation(
    _by_student, _declare, lambda member, tail, dtype: Kernel("interval"), attempt=_by_gaussian
)
