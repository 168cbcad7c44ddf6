"""Let an eager call's kernels read a large NumPy array where it lies.

JAX copies an array unless it begins on a 64-byte boundary, which NumPy's large ones seldom do. For
many outputs that copy costs several times as much as the fit. So JAX gets a flat view that begins
at the boundary before the array, and an operation skips the few entries in between.
"""

import dataclasses
from collections.abc import Callable
from contextvars import ContextVar
from functools import wraps
from typing import Any, TypeVar, cast

import jax
import numpy as np
from jax import lax
from jaxtyping import Array
from numpy.lib.stride_tricks import as_strided

from .._base.pytree import PyTree
from .._base.rows import Rows
from .library import backend
from .program import Layout, group

Function = TypeVar("Function", bound=Callable[..., PyTree])

_ALIGNMENT = 64
_LEAST_BYTES = 2**22  # a smaller copy stays in the cache


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _View:
    """An array as the entries of `flat` from `skip` on."""

    flat: Array | np.ndarray
    skip: int = dataclasses.field(metadata={"static": True})
    shape: tuple[int, ...] = dataclasses.field(metadata={"static": True})


# While a function is traced: the array that it was given, and the view behind it.
_viewed: ContextVar[tuple[Array, _View] | None] = ContextVar("viewed", default=None)


def jit(function: Function, **options: Any) -> Function:
    """`jax.jit` for a function of data, which passes the y of `Rows` without a copy if it can."""
    plain = jax.jit(function, **options)

    @wraps(function)
    def opening(rows: Rows, *args: PyTree, **named: PyTree) -> PyTree:
        view = cast(_View, rows.y)
        y = lax.slice_in_dim(view.flat, view.skip, None).reshape(view.shape)
        token = _viewed.set((y, view))
        try:
            return function(rows._replace(y=y), *args, **named)
        finally:
            _viewed.reset(token)

    of_view = jax.jit(opening, **options)

    @wraps(function)
    def call(data: PyTree, *args: PyTree, **named: PyTree) -> PyTree:
        if not (isinstance(data, Rows) and _would_be_copied(data.y, (data, args, named))):
            return plain(data, *args, **named)
        # The caller may change its array as soon as this returns.
        viewed = data._replace(y=cast(Array, _view(np.asarray(data.y))))
        return jax.block_until_ready(of_view(viewed, *args, **named))

    return cast(Function, call)


def _would_be_copied(a: Any, arguments: PyTree) -> bool:
    if type(a) is not np.ndarray or a.nbytes < _LEAST_BYTES or a.ctypes.data % _ALIGNMENT == 0:
        return False
    as_it_is = a.flags.c_contiguous and a.flags.aligned
    as_it_is &= jax.dtypes.canonicalize_dtype(a.dtype) == a.dtype
    traced = any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(arguments))
    return as_it_is and not traced and jax.default_backend() == "cpu" and backend() == "native"


def _view(a: np.ndarray) -> _View:
    """The skipped entries are never used. They share a page with the first, so they do exist."""
    skip = a.ctypes.data % _ALIGNMENT // a.itemsize
    boundary = as_strided(a.reshape(-1), (skip + 1,), (-a.itemsize,), writeable=False)[skip:]
    flat = as_strided(boundary, (skip + a.size,), (a.itemsize,), writeable=False)
    return _View(flat, skip, a.shape)


def with_views(arguments: Layout, arrays: list[Array]) -> tuple[Layout, list[Array]]:
    """An operation's arguments, with the view in place of an array that was cut from one."""
    if (viewed := _viewed.get()) is None:
        return arguments, arrays
    y, view = viewed
    values = zip(arguments.types, group(arrays, arguments.types))
    types = tuple(t._replace(skip=view.skip) if parts[0] is y else t for t, parts in values)
    return arguments._replace(types=types), [
        cast(Array, view.flat) if a is y else a for a in arrays
    ]
