"""The tables and the averages behind `means`."""

from collections.abc import Mapping, Sequence
from typing import Any

import narwhals as nw
import numpy as np
from scipy import sparse

from . import expressions
from . import table as tables
from .design import Design
from .expressions import Call
from .table import Frame, NativeTable

_MAX_ROWS, _MAX_PAIRED = 30_000_000, 1000


def settings(design: Design, keys: Mapping[str, Any], columns: Any) -> dict[str, list[Any]]:
    """The values that each column takes in turn: those that are given, or else its levels."""
    given = (
        columns if isinstance(columns, Mapping) else dict.fromkeys(tables.names("column", columns))
    )
    used = list(dict.fromkeys([*expressions.columns(*design.formula.predictors), *keys]))
    if not given:
        raise ValueError(f"means needs a column to set. The model has {used}.")
    found = {}
    for name, values in given.items():
        if name not in used:
            hint = tables.nearest(str(name), used)
            raise ValueError(f"The model does not use a column {name!r}.{hint} It has {used}.")
        values = _levels(design, keys, name) if values is None else values
        found[name] = (
            [values] if isinstance(values, str) or not np.iterable(values) else list(values)
        )
        if not found[name]:
            raise ValueError(f"means needs at least one value of {name!r}.")
    return found


def _levels(design: Design, keys: Mapping[str, Any], name: str) -> list[Any] | None:
    for i, levels in design.levels.items():
        factor = design.formula.factors[i]
        if name == (factor.arguments[0] if isinstance(factor, Call) else factor):
            return levels[:, 0].to_list()
    if name in keys:
        return list(dict.fromkeys(keys[name]))
    raise ValueError(f"Column {name!r} holds numbers, so give its values: {{{name!r}: [0, 1]}}.")


def stacked(
    table: NativeTable, others: Sequence[str], values: Mapping[str, list[Any]]
) -> tuple[Frame, Frame]:
    """Each combination of the values, and a copy of the table's other columns for each."""
    df = tables.frame(table, [name for name in others if name not in values])
    combinations = np.indices(list(map(len, values.values()))).reshape(len(values), -1)
    n, count = len(df), combinations.shape[1]
    if not 0 < n * count <= _MAX_ROWS:
        raise ValueError(
            f"means would average {n:,} rows for each of {count:,} settings, and takes from 1 to "
            f"{_MAX_ROWS:,} in all. Pass a sample of the rows, or fewer values."
        )
    grid = nw.from_dict(
        {name: [values[name][i] for i in each] for name, each in zip(values, combinations)},
        backend=df.implementation,
    )
    copies = nw.maybe_reset_index(df[np.tile(np.arange(n), count)])
    return grid, copies.with_columns(
        *nw.maybe_reset_index(grid[np.arange(count).repeat(n)]).iter_columns()
    )


def averages(grid: Frame, rows: int, pairs: bool) -> tuple[Frame, sparse.csr_array]:
    """The keys of the answers, and how each combines the totals of the copies."""
    each = sparse.eye_array(len(grid), format="csr") / rows
    if not pairs:
        return grid, each
    if not 2 <= len(grid) <= _MAX_PAIRED:
        raise ValueError(f"pairs takes from 2 to {_MAX_PAIRED:,} settings, got {len(grid):,}.")
    names = (
        grid[:, 0].to_list()
        if len(grid.columns) == 1
        else [", ".join(map(str, row)) for row in grid.rows()]
    )
    first, second = np.triu_indices(len(grid), 1)
    keys = {"first": [names[i] for i in first], "second": [names[i] for i in second]}
    return nw.from_dict(keys, backend=grid.implementation), each[first] - each[second]
