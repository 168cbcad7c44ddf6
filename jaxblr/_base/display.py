"""How results print."""

from collections.abc import Callable, Iterable, Sequence
from functools import wraps
from typing import Any, TypeVar

import jax
import numpy as np
from numpy.typing import ArrayLike

from .status import Status

T = TypeVar("T")
_MAX_ROWS = 12


def if_concrete(describe: Callable[[T], str]) -> Callable[[T], str]:
    """The leaves of a pytree can be anything: tracers, shapes or axes."""

    @wraps(describe)
    def wrapped(result: T) -> str:
        leaves = jax.tree.leaves(result)
        arrays = all(isinstance(a, jax.Array | np.ndarray | np.generic) for a in leaves)
        if leaves and arrays and not any(isinstance(a, jax.core.Tracer) for a in leaves):
            return describe(result)
        return object.__repr__(result)

    return wrapped


def title(result: Any, *facts: str) -> str:
    """A result's first line: its type, its batch shape, the facts and its statuses."""
    codes, counts = np.unique(np.asarray(result.status), return_counts=True)
    names, many = [Status(int(code)).name for code in codes], np.ndim(result.status) > 0
    statuses = [f"{n:,} {name}" if many else name for name, n in zip(names, counts)]
    batch = f" batch {result._batch_shape}" if result._batch_shape else ""
    return f"{type(result).__name__}{batch}: {', '.join([*facts, *statuses])}"


def number(a: ArrayLike) -> str:
    formats: Any = {"float_kind": "{:.5g}".format}
    return np.array2string(np.asarray(a, float), threshold=_MAX_ROWS, formatter=formats)


def table(
    heading: str, names: Iterable[str], columns: dict[str, Sequence[float]], most: int = _MAX_ROWS
) -> str:
    """The first rows, with a name for each."""
    values = np.column_stack([np.ravel(column) for column in columns.values()])
    labels = [heading, *(name for name, _ in zip(names, values[:most]))]
    cells = [list(columns), *([f"{v:.5g}" for v in row] for row in values[:most])]
    width, sizes = max(map(len, labels)), [2 + max(map(len, column)) for column in zip(*cells)]
    lines = [
        f"  {a:{width}}" + "".join(map(str.rjust, row, sizes)) for a, row in zip(labels, cells)
    ]
    if len(values) > most:
        lines.append(f"  and {len(values) - most:,} more")
    return "\n".join(lines)


def entries(name: str, columns: dict[str, Any]) -> str:
    """A table with a row for each entry of some arrays of one shape."""
    shape = np.shape(next(iter(columns.values())))
    return table("", (f"{name}{list(index)}" for index in np.ndindex(shape)), columns)
