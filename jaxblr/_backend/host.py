"""How an eager call runs its program: Ctrl-C stops it, and it reads NumPy's arrays in place.

JAX copies an array unless it begins on a 64-byte boundary, which NumPy's large ones seldom do. That
copy costs several times as much as a fit. So JAX gets a flat view that begins at the boundary
before the array, and an operation skips the few entries in between.
"""

import dataclasses
import time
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
from .library import backend, interrupt
from .program import Layout, group

Function = TypeVar("Function", bound=Callable[..., PyTree])
T = TypeVar("T")

_PATIENCE = 0.5  # how many seconds Ctrl-C waits for the work to end
_MOST_BRIEF = 2**14  # a call on so few numbers is over before a person would stop it
_ALIGNMENT = 64
# A smaller copy stays in the cache, and costs less than a program for each distance to a boundary.
_LEAST_BYTES = 2**22


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _View:
    """An array as the entries of `flat` from `skip` on."""

    flat: Array | np.ndarray
    skip: int = dataclasses.field(metadata={"static": True})
    shape: tuple[int, ...] = dataclasses.field(metadata={"static": True})

    def array(self) -> Array:
        return lax.slice_in_dim(self.flat, self.skip, None).reshape(self.shape)


# While a function is traced: the arrays that it was given, and the view behind each.
_viewed: ContextVar[tuple[tuple[Array, _View], ...]] = ContextVar("viewed", default=())


def jit(function: Function, **options: Any) -> Function:
    """`jax.jit` for work that may be long. An eager call waits for its result.

    If the first argument is `Rows`, their X and y are passed without a copy where that is possible.
    """

    @wraps(function)
    def weighed(*args: PyTree, **named: PyTree) -> tuple[PyTree, Array | None]:
        result = function(*args, **named)
        return result, ballast((args, result))

    @wraps(function)
    def opening(rows: Rows, *args: PyTree, **named: PyTree) -> PyTree:
        views = {name: a for name, a in rows._asdict().items() if isinstance(a, _View)}
        arrays = {name: view.array() for name, view in views.items()}
        token = _viewed.set(tuple(zip(arrays.values(), views.values())))
        try:
            return weighed(rows._replace(**arrays), *args, **named)
        finally:
            _viewed.reset(token)

    plain, of_views = jax.jit(weighed, **options), jax.jit(opening, **options)

    @wraps(function)
    def call(data: PyTree, *args: PyTree, **named: PyTree) -> PyTree:
        large = [n for n in "Xy" if spares_a_copy(getattr(data, n))] if type(data) is Rows else []
        if not large or any(map(_is_traced, jax.tree.leaves((data, args, named)))):
            return awaited(plain(data, *args, **named)[0])
        viewed = data._replace(**{name: _view(getattr(data, name)) for name in large})
        # The caller may change its arrays as soon as this returns.
        return jax.block_until_ready(awaited(of_views(viewed, *args, **named)[0]))

    return cast(Function, call)


def ballast(values: PyTree, members: int = 1) -> Array | None:
    """Some arithmetic for a large program, so that XLA runs it while Python listens for Ctrl-C.

    XLA runs a program of under 1,000 operations on the caller's thread, and counts none in kernels.
    """
    size = sum(a.size for a in jax.tree.leaves(values) if _is_traced(a))
    return lax.iota(np.float32, 4096) ** 2 if size > members * _MOST_BRIEF else None


def awaited(result: T, *queued: PyTree) -> T:
    """Wait for a program's result. Unlike a conversion to NumPy, this wait hears Ctrl-C.

    That stops the program, and those that were launched after it for the `queued` results.
    """
    if not _is_traced(first := jax.tree.leaves(result)[0]):
        try:
            first.block_until_ready()
        except KeyboardInterrupt:
            _stop([jax.tree.leaves(one)[0] for one in (result, *queued)])
            raise
    return result


def _stop(results: list[Any]) -> None:
    """Only the kernels that are running hear an interrupt, so it is repeated for those that follow.

    XLA's own work cannot be stopped, and is left to finish in the background.
    """
    deadline = time.monotonic() + _PATIENCE
    while time.monotonic() < deadline and not all(a.is_ready() for a in results):
        interrupt()
        time.sleep(0.005)


def _is_traced(a: object) -> bool:
    return isinstance(a, jax.core.Tracer)


def spares_a_copy(a: Any) -> bool:
    """Whether JAX would copy an array of which the kernels can read a view."""
    if type(a) is not np.ndarray or a.nbytes < _LEAST_BYTES or a.ctypes.data % _ALIGNMENT == 0:
        return False
    as_it_is = a.flags.c_contiguous and a.flags.aligned
    as_it_is &= jax.dtypes.canonicalize_dtype(a.dtype) == a.dtype
    return as_it_is and jax.default_backend() == "cpu" and backend() == "native"


def _view(a: np.ndarray) -> _View:
    """The skipped entries are never used. They share a page with the first, so they do exist."""
    skip = a.ctypes.data % _ALIGNMENT // a.itemsize
    boundary = as_strided(a.reshape(-1), (skip + 1,), (-a.itemsize,), writeable=False)[skip:]
    flat = as_strided(boundary, (skip + a.size,), (a.itemsize,), writeable=False)
    return _View(flat, skip, a.shape)


def with_views(arguments: Layout, arrays: list[Array]) -> tuple[Layout, list[Array]]:
    """An operation's arguments, with the view in place of an array that was cut from one."""
    for array, view in _viewed.get():
        values = zip(arguments.types, group(arrays, arguments.types))
        types = tuple(t._replace(skip=view.skip) if parts[0] is array else t for t, parts in values)
        arguments = arguments._replace(types=types)
        arrays = [cast(Array, view.flat) if a is array else a for a in arrays]
    return arguments, arrays
