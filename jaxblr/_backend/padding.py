"""Let eager calls on data of different lengths share compiled programs.

JAX compiles for each shape, and keeps every program in memory. So outside `jit`, rows are padded
to one of a few lengths, and the padding is masked out.
"""

import math
from collections import Counter
from functools import partial
from typing import Any

import jax
import numpy as np
from jaxtyping import Array

from .._base.pytree import PyTree
from .._base.rows import Rows, Sizes
from .library import backend

# A native call compiles in milliseconds, so copying more numbers than this would cost more.
_MAX_NATIVE_COPY = 2**17
# Anywhere, a copy of more numbers than this of many outputs would take too much memory.
_MAX_OUTPUTS_COPY = 2**24
# Cutting off the padding is faster in a program of its own, which so many calls of one length
# repay. Only a few lengths get one, since JAX keeps them all.
_CALLS_TO_REPAY, _MOST_LENGTHS = 100, 16
_calls: Counter[int] = Counter()
_frequent: set[int] = set()
_HOST = "cpu"  # the platform whose arrays NumPy reads in place
# In bytes that go to the host and back: what any trip costs, and what a small program does.
_LEAST_TRIP, _PROGRAM_COST = 2**19, 2**26
_travelled: Counter[tuple[tuple[int, ...], int]] = Counter()


def is_frequent(n: int) -> bool:
    """Count a call on n rows, and say whether that length deserves a program."""
    if n not in _frequent and len(_frequent) < _MOST_LENGTHS:
        _calls[n] += 1
        if _calls[n] > _CALLS_TO_REPAY:
            _frequent.add(n)
    return n in _frequent


def bucket(n: int) -> int:
    """The length to pad to: a power of two, or for long data one of four lengths per doubling."""
    if n <= 2**16:
        return n if n <= 1 else max(16, 1 << (n - 1).bit_length())
    step = 1 << (n.bit_length() - 3)
    return -(-n // step) * step


def length(X: Array, *others: PyTree) -> int | None:
    """The length for a call on the rows of X and these arguments, or None to leave them alone."""
    if any(map(_is_spread, jax.tree.leaves((X, others)))):
        return None
    like_y = len(X) * max(map(_outputs, others), default=1)
    if like_y > max(_MAX_OUTPUTS_COPY, X.size):
        return None
    large = max(X.size, like_y) > _MAX_NATIVE_COPY
    if large and jax.default_backend() == "cpu" and backend() == "native":
        return None
    if X.size > _MAX_NATIVE_COPY and X.ndim == 2 and Sizes(len(X), X.shape[1], 1).wide:
        return None
    # With few rows and many features the cost grows with N², and padding could change the route.
    n = len(X)
    return -(-n // 16) * 16 if X.ndim == 2 and 16 < n < X.shape[1] // 2 else bucket(n)


def _is_spread(a: object) -> bool:
    """Whether it is traced, or lies on several devices."""
    if isinstance(a, jax.core.Tracer):
        return True
    return (sharding := getattr(a, "sharding", None)) is not None and sharding.num_devices > 1


def _outputs(argument: PyTree) -> int:
    """The number of outputs of some rows or of a result. Each added row gets as many entries."""
    is_rows = isinstance(argument, Rows)
    return math.prod(argument.y.shape[1:] if is_rows else getattr(argument, "_outputs", ()))


def resized(a: Any, length: int | None, axis: int = 0, fill: int = 0) -> Any:
    """`a` cut short along an axis, or followed by copies of `fill`."""
    if a is None or length is None or length == a.shape[axis]:
        return a
    if type(a) is np.ndarray and axis == fill == 0 and length > len(a):
        longer = np.zeros((length, *a.shape[1:]), a.dtype)
        longer[: len(a)] = a
        return longer
    if isinstance(a, jax.Array) and not _goes_by_host(a, length):
        return _resized(a, length, axis, fill)
    shape = list(a.shape)
    shape[axis] = length
    common = tuple(map(slice, map(min, shape, a.shape)))
    result = np.full(shape, fill, a.dtype)
    result[common] = np.asarray(a)[common]
    if not isinstance(a, jax.Array):
        return result
    if a.committed:
        return jax.device_put(result, a.sharding)
    # A longer array is on its way into `jit`, which moves it faster than `device_put` does.
    return jax.device_put(result) if length < a.shape[axis] else result


@partial(jax.jit, static_argnums=(1, 2, 3))
def _resized(a: Array, length: int, axis: int, fill: int) -> Array:
    widths = [(0, 0, 0)] * a.ndim
    widths[axis] = 0, length - a.shape[axis], 0
    return jax.lax.pad(a, np.array(fill, a.dtype), widths)


def _goes_by_host(a: jax.Array, length: int) -> bool:
    """Whether NumPy should do the work. Any change of shape on a device takes a program.

    An accelerator's array makes the trip until the trips of its shape have cost as much as that.
    """
    if isinstance(a, jax.core.Tracer) or len(devices := a.devices()) > 1:
        return False
    if next(iter(devices)).platform == _HOST:
        return True
    _travelled[a.shape, length] += max(a.nbytes, _LEAST_TRIP)
    return _travelled[a.shape, length] <= _PROGRAM_COST


def padded(rows: Rows, *others: PyTree) -> Rows:
    """The rows at the length for a call with these other arguments."""
    n = length(rows.X, rows, others)
    if n is None or rows.sizes.wide:  # a factor of low rank would keep the padding
        return rows
    X, y, weights, mask, counts = rows
    live: Any = np.arange(n) < len(X) if mask is None else resized(mask, n)
    return Rows(resized(X, n), resized(y, n), resized(weights, n), live, resized(counts, n))
