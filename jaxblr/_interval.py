"""Central intervals, for posteriors and predictives alike."""

import numbers

import jax
from jaxtyping import Array, Float

from . import _inputs, _student
from ._inputs import Input
from ._result import per_member


def central_interval(
    mean: Float[Array, "*entries"],
    scale: Float[Array, "*entries"],
    dof: Float[Array, "*batch"] | None,
    depth: int,
    level: Input,
) -> tuple[Array, Array]:
    # A Python number keeps its digits in 1 - level, which float32 would lose.
    if not isinstance(level, numbers.Real):
        level = _inputs.shaped("level", level, "a scalar", ())
    if not isinstance(level, jax.core.Tracer) and not 0 < level < 1:
        raise ValueError(f"level must lie strictly between 0 and 1, such as 0.95, got {level}.")
    return per_member(_student.interval, mean.dtype, depth, (mean, scale, dof), (1 - level) / 2)
