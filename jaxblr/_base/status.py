"""What can go wrong with the values of a result, and how the user hears of it."""

import enum
import inspect
import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from .guards import deliberate

_PACKAGE = __name__.partition(".")[0] + "."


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
        "or use float64. If y is fitted exactly, give noise_dof a positive value. With ARD or "
        "blocks, the cause may instead be too few rows or too collinear columns for so many "
        "scales, above all beyond 128 features: learn one scale, or pass integrate=False."
    ),
    Status.IMPROPER: (
        "the data do not determine a weight that has a flat prior, or leave no degrees of freedom "
        "for the noise, so what is open is NaN. Add rows, drop dependent columns, or use a finite "
        "prior scale and a positive noise_dof."
    ),
    Status.INVALID_INPUT: (
        "an input is NaN, infinite or out of range, so the values are NaN. Leave bad rows out with "
        "`mask`, keep sigma_y positive, keep weights, prior scales and noise_dof non-negative, and "
        "keep a prior covariance symmetric and positive semi-definite."
    ),
}
NOT_CONVERGED = (
    "the search stopped short of a maximum of the evidence, so the values are the best it found. "
    "Raise max_steps or tol, use the default optimizer, or rescale the columns of X."
)


@deliberate
def check(result: Any) -> None:
    """Raise `ValueError` unless every member of a result is `OK`. Call it outside `jit`.

    A learned result must also have converged. The message gives each cause, its remedy and the
    first members that have it.
    """
    if not hasattr(result, "status"):
        raise TypeError(f"check expects a jaxblr result, got {type(result).__name__}.")
    if isinstance(result.status, jax.core.Tracer):
        raise TypeError(
            "check needs values, but the result is being traced. Return the result from jit or "
            "vmap and check it there, or compare result.status with Status.OK."
        )
    if lines := failures(result):
        raise ValueError("\n".join(lines))


def failures(result: Any) -> list[str]:
    """A line for each thing that went wrong in a result, or in any of its members."""
    status = np.asarray(result.status)
    causes = [(code.name, status == code, _ADVICE[code]) for code in reversed(_ADVICE)]
    if hasattr(result, "converged"):
        stopped = ~np.asarray(result.converged)
        usable = (status < Status.IMPROPER).any(tuple(range(stopped.ndim, status.ndim)))
        causes.append(("NOT_CONVERGED", stopped & usable, NOT_CONVERGED))
    lines = []
    for name, bad, advice in causes:
        if bad.any():
            first = (i[0] if len(i) == 1 else tuple(i) for i in np.argwhere(bad)[:5].tolist())
            where = f" in {bad.sum()} of {bad.size} members (first at {', '.join(map(str, first))})"
            lines.append(f"{name}{where if bad.ndim else ''}: {advice}")
    cause = getattr(result, "_cause", "")  # a result from a table can name the columns at fault
    return [*lines, cause] if lines and cause else lines


def warn(message: str, category: type[Warning] = RuntimeWarning) -> None:
    """Warn at the line that called into the library, however deep inside it this is."""
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_globals.get("__name__", "").startswith(_PACKAGE):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)


def warn_once(result: Any) -> None:
    """In an eager call, warn of all that went wrong in a batch. No member spoils the others."""
    if not isinstance(result.status, jax.core.Tracer) and (lines := failures(result)):
        warn("\n".join(lines))


def report(status: Int[Array, ""], culprit: Callable[[], str | None], quiet: bool = False) -> None:
    """In an eager call, raise or warn as the status demands. `culprit` describes a bad input."""
    if isinstance(status, jax.core.Tracer):
        return
    code = Status(np.asarray(status).item())
    if code == Status.INVALID_INPUT:
        raise ValueError(f"{code.name}: {culprit() or _ADVICE[code]}")
    if code != Status.OK and not quiet:
        warn(f"{code.name}: {_ADVICE[code]}")


def worst(
    inherited: Int[Array, ""] | int,
    *,
    valid: Bool[Array, ""] | bool = True,
    proper: Bool[Array, ""] | bool = True,
    accurate: Bool[Array, ""] | bool = True,
) -> Int[Array, ""]:
    status = jnp.where(accurate, Status.OK, Status.ILL_CONDITIONED)
    status = jnp.where(valid, jnp.where(proper, status, Status.IMPROPER), Status.INVALID_INPUT)
    return jnp.maximum(inherited, status).astype(jnp.int32)


def nan_unless(good: Bool[Array, "..."]) -> Float[Array, "..."]:
    """A factor of 1 or NaN. Unlike `where`, multiplying by it spoils the derivative too."""
    return jnp.where(good, 1.0, jnp.nan)
