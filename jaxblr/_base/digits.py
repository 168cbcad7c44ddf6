"""Read float64 data whole where JAX would round it, and still give results in float32."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import jax
import numpy as np
from jax.extend.core import get_opaque_trace_state

# True where x64 is on only so that data can be read. Compiled programs are cached by its value.
narrow = jax.make_user_context(False)

with jax.core.eval_context():
    _EAGER = get_opaque_trace_state()


def is_eager() -> bool:
    return get_opaque_trace_state() == _EAGER


def would_be_rounded() -> bool:
    """Whether x64 is off and may be switched on. Under a transformation, that would not last."""
    return not jax.enable_x64.value and get_opaque_trace_state() == _EAGER


def is_wide(value: object) -> bool:
    """Whether this is data on the host that may have more digits than float32 holds."""
    if isinstance(value, np.ndarray):
        return value.itemsize > 4
    if isinstance(value, list | tuple):
        return bool(value) and (type(value[0]) in (int, float) or any(map(is_wide, value)))
    return hasattr(type(value), "__array__") and not isinstance(value, jax.Array | np.generic)


@contextmanager
def kept() -> Iterator[None]:
    with jax.enable_x64(True), narrow(True):
        yield


def kept_for(*values: object) -> AbstractContextManager[None]:
    """A context in which these values keep their digits, if they need one."""
    return kept() if would_be_rounded() and any(map(is_wide, values)) else nullcontext()
