"""What can go wrong with the values of a result, and how the user hears of it."""

import enum
import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int


class Status(enum.IntEnum):
    """The state of a result, per batch member. A larger value takes precedence."""

    OK = 0
    ILL_CONDITIONED = 1
    IMPROPER = 2
    INVALID_INPUT = 3


_ADVICE = {
    Status.ILL_CONDITIONED: (
        "the problem is too sensitive to rounding for this dtype, so the values are a best effort. "
        "Centre and rescale the columns of X and y, drop near-duplicate columns, narrow the prior "
        "or use float64. If y is fitted exactly, give noise_dof a positive value."
    ),
    Status.IMPROPER: (
        "the data do not determine a weight that has a flat prior, or leave no degrees of freedom "
        "for the noise, so the values are NaN. Add rows, drop dependent columns, or use a finite "
        "prior scale and a positive noise_dof."
    ),
    Status.INVALID_INPUT: (
        "an input is NaN, infinite or out of range, so the values are NaN. Leave bad rows out with "
        "`mask`, keep sigma_y positive, keep weights, prior scales and noise_dof non-negative, and "
        "keep a prior covariance symmetric and positive semi-definite."
    ),
}


def check(result: Any) -> None:
    """Raise `ValueError` unless every member of a result is `OK`. Call it outside `jit`.

    The message gives each cause, its remedy and the first members that have it.
    """
    if not hasattr(result, "status"):
        raise TypeError(f"check expects a jaxblr result, got {type(result).__name__}.")
    if isinstance(result.status, jax.core.Tracer):
        raise TypeError(
            "check needs values, but the result is being traced. Return the result from jit or "
            "vmap and check it there, or compare result.status with Status.OK."
        )
    status = np.asarray(result.status)
    lines = []
    for code in reversed(_ADVICE):
        failed = np.argwhere(status == code).tolist()
        if failed:
            first = ", ".join(str(i[0] if len(i) == 1 else tuple(i)) for i in failed[:5])
            where = f" in {len(failed)} of {status.size} members (first at {first})"
            lines.append(f"{code.name}{where if status.ndim else ''}: {_ADVICE[code]}")
    if lines:
        raise ValueError("\n".join(lines))


def report(status: Int[Array, ""], culprit: Callable[[], str | None], warn: bool = True) -> None:
    """In an eager call, raise or warn as the status demands. `culprit` describes a bad input."""
    if isinstance(status, jax.core.Tracer):
        return
    code = Status(int(status))
    if code == Status.INVALID_INPUT:
        raise ValueError(f"{code.name}: {culprit() or _ADVICE[code]}")
    if code != Status.OK and warn:
        warnings.warn(f"{code.name}: {_ADVICE[code]}", RuntimeWarning, stacklevel=4)


def worst(
    inherited: Int[Array, ""] | int,
    *,
    valid: Bool[Array, ""] | bool = True,
    proper: Bool[Array, ""] | bool = True,
    accurate: Bool[Array, ""] | bool = True,
) -> Int[Array, ""]:
    own = jnp.where(accurate, Status.OK, Status.ILL_CONDITIONED)
    own = jnp.where(valid, jnp.where(proper, own, Status.IMPROPER), Status.INVALID_INPUT)
    return jnp.maximum(inherited, own).astype(jnp.int32)


def nan_unless(good: Bool[Array, "..."]) -> Float[Array, "..."]:
    """A factor of 1 or NaN. Unlike `where`, multiplying by it spoils the derivative too."""
    return jnp.where(good, 1.0, jnp.nan)
