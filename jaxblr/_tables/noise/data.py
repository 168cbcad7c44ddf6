"""The rows that a model of the noise keeps, since no sums hold for all its parameters."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from ..._learning.mixed import limits
from ..._learning.mixed.sums import GroupedRows
from .. import table as tables
from .. import table_data
from ..design import Design
from ..mixed import data as mixed_data
from ..mixed.queries import Query
from ..table import Frame
from ..table_solution import TableOptions

MAX_SIGMA_COLUMNS = 500  # there are two fits for each


class KeptRows(NamedTuple):
    """Under ar1 they are in order of series, and then of time."""

    X: Float[np.ndarray, "N B"]  # the smooths' penalised columns, and then the fixed ones
    y: Float[np.ndarray, " N"]  # less the offsets and the origin
    weights: Float[np.ndarray, " N"]
    S: Float[np.ndarray, "N P"]  # the columns of sigma_formula, without its intercept
    levels: Int[np.ndarray, "N T"]  # in each grouping
    values: Float[np.ndarray, "N Q"]  # the columns of all the groupings, in their bases
    series: Int[np.ndarray, " N"]
    times: Float[np.ndarray, " N"]  # in steps. These two are 0 without ar1

    def taken(self, rows: Int[np.ndarray, " M"]) -> "KeptRows":
        # X lies by columns, along which this is several times faster than indexing.
        return KeptRows._make(a.T.take(rows, -1).T for a in self)

    def gaps(self) -> Float[np.ndarray, " N"]:
        """The steps since the row before, which are infinite for the first of a series."""
        gaps = np.full(len(self.times), np.inf)
        np.subtract(self.times[1:], self.times[:-1], out=gaps[1:])
        gaps[1:][self.series[1:] != self.series[:-1]] = np.inf
        return gaps


class NoisyData(NamedTuple):
    tails: str | float  # as it was given
    keys: Sequence[Frame]  # of each grouping
    bases: Sequence[Float[np.ndarray, "Q Q"]]
    series_keys: Frame | None
    rows: KeptRows

    def residuals(self, rows: KeptRows) -> Query:
        """Some of the rows, as their fitted values less y."""
        each = zip(
            rows.levels.T,
            np.split(rows.values, np.cumsum([*map(len, self.bases)], dtype=int), 1),
            self.keys,
        )
        Z = [GroupedRows(level, values, len(keys)).matrix() for level, values, keys in each]
        return Query(Z, rows.X, -rows.y, np.zeros(len(rows.y)))

    def plus(self, design: Design, new: "NoisyData") -> "NoisyData":
        """Both must have the same bases."""
        (old, more), each = (self.rows, new.rows), [*map(table_data.united, self.keys, new.keys)]
        rows, series_keys = KeptRows._make(map(np.concatenate, zip(old, more))), self.series_keys
        for t, (_, places, new_places) in enumerate(each):
            rows.levels[:, t] = np.append(places[old.levels[:, t]], new_places[more.levels[:, t]])
        if series_keys is not None and new.series_keys is not None:
            series_keys, places, new_places = table_data.united(series_keys, new.series_keys)
            rows.series[:] = np.append(places[old.series], new_places[more.series])
        rows = _in_order(design, rows, None)
        return self._replace(keys=[keys for keys, *_ in each], series_keys=series_keys, rows=rows)


def sigma_columns(design: Design, df: Frame, rows: np.ndarray) -> Float[np.ndarray, "N P"]:
    return design.matrix(design.formula.sigma_terms, df, rows)[:, 1:]


def read(
    design: Design,
    options: TableOptions,
    df: Frame,
    live: Bool[np.ndarray, " N"],
    origin: float,
    tails: str | float,
    bases: Sequence[np.ndarray] | None = None,
) -> NoisyData:
    formula, rows = design.formula, np.flatnonzero(live)
    if (count := len(design.names(formula.sigma_terms)) - 1) > MAX_SIGMA_COLUMNS:
        raise ValueError(
            f"sigma_formula has {count:,} columns, and may have {MAX_SIGMA_COLUMNS}. Merge some "
            'levels. For a noise in each of many groups, pass by= and noise="independent".'
        )
    grouped, n = mixed_data.groupings(design, options), len(rows)
    levels = [tables.groups(df, g.by, live) for g in grouped]
    keys = [known for _, known in levels]
    terms = mixed_data.terms_of(design, grouped, keys)
    limits.require_room(terms, len(grouped), len(design.terms) + 1, n)
    width = sum(term.size for term in terms[len(grouped) :]) + len(design.terms)
    limits.require_room_for_rows(n, width + count)

    X, (y, weights), start = np.empty((n, width), order="F"), np.ones((2, n)), 0
    for chunk in design.chunks(df, rows, True, options.weights, width):
        part = slice(start, start := start + len(chunk.X))
        X[part], y[part] = design.with_smooths(df, chunk), chunk.target(origin)
        weights[part] = 1 if chunk.weights is None else chunk.weights
    values = [g.values(design, df, rows) for g in grouped]
    if bases is None:
        bases = [
            mixed_data.level_basis(g, a * np.sqrt(weights[:, None]))
            for g, a in zip(grouped, values)
        ]
    series, series_keys = tables.groups(df, formula.series, live)
    kept = KeptRows(
        X,
        y,
        weights,
        sigma_columns(design, df, rows),
        np.column_stack([np.zeros((n, 0), int), *(ids for ids, _ in levels)]),
        np.hstack([np.zeros((n, 0)), *map(np.matmul, values, bases)]),
        series,
        design.steps(df, rows) if formula.serial else np.zeros(n),
    )
    return NoisyData(
        tails, keys, bases, series_keys if formula.series else None, _in_order(design, kept, rows)
    )


def _in_order(design: Design, rows: KeptRows, positions: np.ndarray | None) -> KeptRows:
    """`positions` are those of the rows in their table, if they come from one."""
    serial = design.formula.serial
    series, times = rows.series, rows.times
    later = (series[1:] > series[:-1]) | ((series[1:] == series[:-1]) & (times[1:] > times[:-1]))
    if not serial or later.all():
        return rows
    order = np.argsort(rows.times)
    if rows.series.any():
        order = order[np.argsort(rows.series[order], kind="stable")]
    rows = rows.taken(order)
    if (repeated := np.flatnonzero(rows.gaps() == 0)).size:
        where, remedy = "a time of the fitted rows", "Pass only rows that the model has not seen."
        if positions is not None:
            first, second = sorted(positions[order[repeated[0] - np.arange(2)]])
            where = f"the time of an earlier row, as those at positions {first} and {second} do"
            remedy = "Name the columns that tell the series apart in by=, or average such rows."
        raise ValueError(
            f"{serial.text} takes each time once in a series, and {len(repeated):,} rows repeat "
            f"{where}. {remedy}"
        )
    return rows
