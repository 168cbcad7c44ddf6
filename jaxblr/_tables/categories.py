"""The levels of a formula's categories, and the columns that code them."""

from typing import Any

import narwhals as nw
import numpy as np
from jaxtyping import Float, Int

from . import cells, key_order
from . import table as tables
from .expressions import Call, Expression, formulaic, label, options_of
from .formula import quoted
from .key_order import Column
from .table import Frame

MAX_LEVELS = 1000


def is_c(factor: Expression) -> bool:
    return isinstance(factor, Call) and factor.function == "C"


def is_category(factor: Expression, df: Frame, row: int) -> bool:
    """A column of Python objects is judged by the given row."""
    return is_c(factor) or (
        isinstance(factor, str) and not cells.counts_as_numbers(df.get_column(factor), row)
    )


def listed(factor: Expression) -> list[Any]:
    """The levels that the formula gives, if it does."""
    if (levels := options_of(factor).get("levels")) is None:
        return []
    plain = isinstance(levels, list | tuple) and all(np.isscalar(level) for level in levels)
    if not plain or len(set(levels)) < max(len(levels), 1):
        raise ValueError(f"In {label(factor)[:100]}, levels must list each level once.")
    return list(levels)


def levels(factor: Expression, column: Column, missing: str) -> Frame:
    """In order, with the reference first."""
    name = column.name
    if given := listed(factor):
        return _limited(nw.new_series(name, given, backend="pandas")).to_frame()
    if column.dtype == nw.Categorical and column.implementation.is_pandas_like():
        # The order of pandas' categories is how users choose the reference level.
        native = column.to_native()
        if hasattr(native, "cat"):
            column = nw.from_native(native.cat.as_ordered(), series_only=True)
    distinct = _limited(tables.distinct(column)[1])
    values, insist = distinct.to_list(), f"write C({quoted(name)})"
    # Someone who has said that this is a category may well have a level called NA. But if gaps
    # are being dropped, another reader of the same file would drop that level without an error.
    if missing == "drop":
        remedy = "If it is a level, list the levels in C(), or drop the gaps before the fit."
        cells.require_no_gap_marks(name, values, remedy)
    if is_c(factor):
        return distinct.to_frame()
    if cells.is_text(distinct):
        cells.require_no_gap_marks(name, values, f"If it is a level, {insist}.")
        if kind := cells.looks_like(values):
            raise ValueError(f"Column {name!r} holds {kind} as text. Convert it, or {insist}.")
    if (tidy := cells.tidied(distinct)) is not distinct:
        tidy = tidy.unique(maintain_order=True)
        distinct = tidy if key_order.is_ordered(column) else tidy.sort()
    cells.require_one_spelling(name, distinct.to_list(), f"If they are two levels, {insist}.")
    return distinct.to_frame()


def _limited(levels: Column) -> Column:
    if len(levels) > MAX_LEVELS:
        raise ValueError(
            f"Column {levels.name!r} has {len(levels):,} levels, such as "
            f"{levels[:1].to_list()[0]!r}, and a formula takes at most {MAX_LEVELS:,}. "
            f"If it names groups, write (1 | {quoted(levels.name)}), or pass it as by=."
        )
    return levels


def codes(
    factor: Expression, column: Column, levels: Frame, rows: Int[np.ndarray, " M"]
) -> Int[np.ndarray, " M"]:
    """The number of each cell's level. `rows` are the cells' positions in their table."""
    ids, distinct = tables.distinct(column)
    known = levels.get_column(levels.columns[0])
    numbers = key_order.match_columns([distinct], [known])
    if (numbers < 0).any() and not is_c(factor):
        tidy = cells.tidied(distinct)
        numbers = np.where(numbers < 0, key_order.match_columns([tidy], [known]), numbers)
    if (numbers < 0).any():
        new = distinct[np.flatnonzero(numbers < 0)[:5]]
        raise ValueError(
            f"Column {column.name!r} has the new levels {new.to_list()}, first at position "
            f"{rows[(numbers < 0)[ids].argmax()]}. The model knows {len(levels):,}, beginning "
            f"{known[:10].to_list()}. Drop or recode those rows, or fit again with "
            f"C({quoted(column.name)}, levels=[...])."
        )
    return numbers.astype(np.int16)[ids]


def coding(
    factor: Expression, levels: list[Any], reduced: bool
) -> tuple[list[str], Float[np.ndarray, "C L"]]:
    """The names of a category's columns, and their values at each level."""
    name, *base = options_of(factor).get("contrasts", ["treatment"])
    if base and base[0] not in levels:
        raise ValueError(f"In {label(factor)}, {base[0]!r} is not among {levels[:10]}.")
    contrasts = getattr(formulaic(".transforms").ContrastsRegistry, name)(*base)
    pattern = contrasts.get_factor_format(levels, reduced)
    fields = contrasts.get_coding_column_names(levels, reduced)
    values = np.array(contrasts.get_coding_matrix(levels, reduced), float).T
    # A polynomial's zeros come rounded, and an empty cell would turn those into a column.
    values[abs(values) < 1e-14] = 0
    return [pattern.format(name=label(factor), field=field) for field in fields], values


def equal(column: Column, text: str) -> np.ndarray:
    """Which cells hold this text."""
    ids, distinct = tables.distinct(column)
    name = column.name
    values, wanted = (
        [cells.tidy(str(value)) for value in distinct.to_list()],
        cells.tidy(text),
    )
    remedy = "Or compute the comparison as a new column."
    cells.require_no_gap_marks(name, [value for value in values if value != wanted], remedy)
    for value in values:
        cells.require_one_spelling(name, [wanted, value], remedy)
    return np.array([value == wanted for value in values])[ids]
