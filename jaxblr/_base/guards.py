"""Keep JAX's transfer guard and debugging modes from objecting to what a call does on purpose.

An eager call sends its Python numbers and the mask of its padding, and reads its status back. Those
transfers are explicit in JAX's sense, as the ones inside `jax.device_put` are. Infinity is an
ordinary value here: the `dof` of a known noise, or the scale of a flat weight.
"""

from collections.abc import Callable
from contextlib import ExitStack
from functools import wraps
from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np

from .digits import is_eager

Function = TypeVar("Function", bound=Callable[..., Any])

_GUARDS: Any = (
    jax.transfer_guard_host_to_device,
    jax.transfer_guard_device_to_host,
    jax.transfer_guard_device_to_device,
)
_SENDING, _FETCHING, _MOVING = _GUARDS
_OF_IMPLICIT = "log", "disallow"  # the stricter levels also cover explicit transfers, and so stay
_STATIC = "blocks", "varying"  # these arrays set shapes, and never leave the host


def deliberate(function: Function) -> Function:
    """Mark a public function. NumPy arguments are the caller's transfers, and stay guarded."""

    @wraps(function)
    def wrapped(*args: Any, **options: Any) -> Any:
        guarded = _SENDING.value or _FETCHING.value or _MOVING.value
        if not (guarded or jax.debug_nans.value or jax.debug_infs.value):
            return function(*args, **options)
        data = *args, *(value for name, value in options.items() if name not in _STATIC)
        sends = any(isinstance(a, np.ndarray) and a.ndim for a in data)
        with ExitStack() as stack:
            for guard in _GUARDS:
                if guard.value in _OF_IMPLICIT and not (sends and guard is _SENDING):
                    stack.enter_context(guard("allow"))
            stack.enter_context(jax.debug_infs(False))
            if not (jax.debug_nans.value and is_eager()):
                return function(*args, **options)
            with jax.debug_nans(False):
                return _without_nans(function(*args, **options), function.__qualname__)

    return cast(Function, wrapped)


def _without_nans(result: Any, source: str) -> Any:
    """Object to NaN in plain arrays. Masked rows may hold it, and so may a result with a status:
    a flat start is improper until its rows arrive, and the call reports any other cause."""
    for a in result if isinstance(result, tuple) else [result]:
        if isinstance(a, jax.Array) and jnp.isnan(a).any():
            raise FloatingPointError(
                f"invalid value (nan) encountered in {source}. jaxblr.check gives the cause of a "
                "result's NaNs."
            )
    return result


def mark_members(cls: type) -> None:
    """Make every public method and property of a class `deliberate`."""
    for name, member in list(vars(cls).items()):
        if name.startswith("_") and name not in ("__init__", "__repr__"):
            continue
        if name.startswith("tree_"):  # JAX calls these for every argument
            continue
        if isinstance(member, property) and member.fget:
            setattr(cls, name, property(deliberate(member.fget)))
        elif isinstance(member, classmethod):
            setattr(cls, name, classmethod(deliberate(member.__func__)))
        elif callable(member):
            setattr(cls, name, deliberate(member))
