"""Read numbers and group keys from a pandas, Polars or Arrow table."""

import difflib
import importlib
from collections.abc import Sequence
from typing import Any, NoReturn

import narwhals as nw
import numpy as np

from .._base import inputs
from .._base.status import warn
from .._learning.mixed.sums import nesting
from . import key_order

NativeTable = Any  # of pandas, Polars or Arrow, none of which need be installed
Frame = nw.DataFrame[Any]


def names(argument: str, value: Any) -> tuple[str, ...]:
    """One name or several, as a tuple."""
    listed = (value,) if isinstance(value, str) or not np.iterable(value) else tuple(value)
    if not all(isinstance(name, str) for name in listed):
        raise TypeError(
            f"{argument} must be a name or a list of names, got {type(value).__name__}. "
            "Names must be text: rename numbered columns with table.rename(columns=str)."
        )
    if len(set(listed)) < len(listed):
        raise ValueError(f"{argument} has a name twice: {list(listed)}.")
    return listed


def frame(table: NativeTable, wanted: Sequence[str], optional: str | None = None) -> Frame:
    """The wanted columns, and the optional one if it is there. A named index level is a column."""
    # Narwhals refuses a table in which any name occurs twice, so the others are dropped first.
    if nw.dependencies.is_pandas_like_dataframe(table):
        names = [*table.columns, *(n for n in table.index.names if n and n not in table.columns)]
        positions, width = _positions(names, wanted, optional), len(table.columns)
        table = table.iloc[:, [i for i in positions if i < width]].copy(deep=False)
        for name in (names[i] for i in positions if i >= width):
            table[name] = table.index.get_level_values(name)
    elif nw.dependencies.is_pyarrow_table(table):
        table = _plain(table.select(_positions(table.column_names, wanted, optional)))
    df = nw.from_native(table, pass_through=True)
    if not isinstance(df, nw.DataFrame):
        _refuse(table, df)
    if not (positions := _positions(df.columns, wanted, optional)):
        # Not every library remembers the length of a table without columns.
        if df.implementation.is_pandas_like():
            return nw.from_native(table.assign(row=0))
        return nw.from_dict({"row": np.zeros(len(table))}, backend=df.implementation)
    if positions != list(range(len(df.columns))):
        df = df[:, positions]
    for name in df.columns if df.implementation.is_polars() else ():
        if name.startswith("^") and name.endswith("$"):
            raise ValueError(f"Polars reads the name {name!r} as a pattern. Rename that column.")
    return df


def column_names(table: NativeTable) -> list[Any]:
    """Of a native table, in which a name may occur twice."""
    if nw.dependencies.is_pyarrow_table(table):
        return table.column_names
    if nw.dependencies.is_pandas_like_dataframe(table):
        return list(table.columns)
    df = nw.from_native(table, pass_through=True)
    return df.columns if isinstance(df, nw.DataFrame) else _refuse(table, df)


def _refuse(table: NativeTable, df: Any) -> NoReturn:
    remedy = " Collect it first." if isinstance(df, nw.LazyFrame) else ""
    raise TypeError(
        f"Expected a pandas, Polars or Arrow table, got {type(table).__name__}.{remedy}"
    )


def _positions(present: list[Any], wanted: Sequence[str], optional: str | None) -> list[int]:
    texts = [name if isinstance(name, str) else None for name in present]
    used = dict.fromkeys([*wanted, optional] if optional and optional in texts else wanted)
    for name in used:
        if name not in texts:
            hint = nearest(name, list(filter(None, texts)))
            raise ValueError(f"The table has no column {name!r}.{hint} It has {present[:30]}.")
        if (count := texts.count(name)) > 1:
            raise ValueError(f"The table has {count} columns named {name!r}. Keep one of them.")
    return list(map(texts.index, used))


def nearest(name: str, known: Sequence[str]) -> str:
    """A sentence that suggests a known name, or "" if none is like this one."""
    lower = {other.lower(): other for other in known}
    near = difflib.get_close_matches(name.lower(), lower, 1)
    return f" Did you mean {lower[near[0]]!r}?" if near else ""


def _plain(table: Any) -> Any:
    """Arrow cannot pick rows from runs, or from the views in which Polars hands over text."""
    pa, plain = key_order.pyarrow(), {"string_view": "large_string", "binary_view": "large_binary"}
    for i, (name, column) in enumerate(zip(table.column_names, table.columns)):
        if pa.types.is_run_end_encoded(column.type):
            column = importlib.import_module("pyarrow.compute").run_end_decode(column)
        t = column.type
        if pa.types.is_dictionary(t) and str(t.value_type) in plain:
            column = column.cast(pa.dictionary(t.index_type, plain[str(t.value_type)], t.ordered))
        elif str(t) in plain:
            column = column.cast(plain[str(t)])
        table = table.set_column(i, name, column)
    return table


def gaps(df: Frame, name: str) -> np.ndarray:
    """Which rows of a column are null or NaN."""
    column = df.get_column(name)
    if isinstance(getattr(native := column.to_native(), "dtype", None), np.dtype):
        return native.array.isna()  # in these types of pandas, NaN is the null
    gap = column.is_null()
    if column.dtype.is_float():
        gap = gap | column.is_nan().fill_null(False)
    return gap.to_numpy().astype(bool)


def present(df: Frame, names: Sequence[str], remedy: str | None) -> np.ndarray:
    """Which rows have a value in all these columns. With a `remedy`, a gap raises."""
    live = np.ones(len(df), bool)
    for name in names:
        gap = gaps(df, name)
        if remedy:
            refuse(name, gap, "missing", remedy)
        live &= ~gap
    return live


def complete(df: Frame, missing: str) -> np.ndarray:
    """Which rows a fit can use. It warns of the others, or raises."""
    inputs.one_of("missing", missing, "raise", "drop")
    remedy = 'Fill them in, or pass missing="drop".'
    live = present(df, df.columns, remedy if missing == "raise" else None)
    if not live.any():
        raise ValueError(f"The table has {len(df):,} rows, and none with all of {df.columns}.")
    if not live.all():
        where = [name for name in df.columns if gaps(df, name).any()]
        message = f"Dropped {(~live).sum():,} of {len(df):,} rows, for missing values in {where}."
        warn(message, UserWarning)
    return live


def weighted(df: Frame, live: np.ndarray, weights: str | None) -> np.ndarray:
    """The live rows, without those of weight 0."""
    if weights is not None and not (live := live & (floats(df, weights, live) != 0)).any():
        raise ValueError(f"Column {weights!r} is 0 in every row, so there is nothing to fit.")
    return live


def answerable(df: Frame, missing: str) -> np.ndarray:
    """Which rows can be predicted."""
    inputs.one_of("missing", missing, "raise", "keep")
    remedy = 'Fill them in, drop them, or pass missing="keep".'
    return present(df, df.columns, remedy if missing == "raise" else None)


def refuse(name: str, bad: np.ndarray, problem: str, remedy: str) -> None:
    if bad.any():
        first = ", ".join(map(str, np.flatnonzero(bad)[:5]))
        raise ValueError(
            f"Column {name!r} is {problem} in {bad.sum():,} of {len(bad):,} rows, "
            f"first at positions {first}. {remedy}"
        )


def numbers(column: key_order.Column) -> np.ndarray:
    """A column of numbers in float64, with NaN for its gaps."""
    array, name = key_order.arrow(column), column.name
    if column.dtype.is_numeric() or column.dtype == nw.Boolean:
        native = column.to_native()
        if isinstance(getattr(native, "dtype", None), np.dtype):  # a plain column of pandas
            return native.to_numpy(float)
        # Arrow's safe cast refuses to round integers beyond 2^53.
        wide = column.cast(nw.Float64) if array is None else array.cast("float64", safe=False)
        return wide.to_numpy()
    if array is None and column.dtype in (nw.Object, nw.Unknown):
        objects = np.fromiter(column.to_list(), object, len(column))
        if (values := inputs.from_objects(objects)) is None:
            raise TypeError(f"Column {name!r} must hold numbers, but has {inputs.misfit(objects)}")
        return values
    raise TypeError(
        f"Column {name!r} must hold numbers, but has type {column.dtype} and begins "
        f"{column.head(3).to_list()}. Convert it: text to numbers or to 0/1 columns, "
        "dates to days since a start."
    )


def floats(df: Frame, name: str, live: np.ndarray) -> np.ndarray:
    """`numbers`, which must be finite in the live rows."""
    column = df.get_column(name)
    if not len(column) or (not live.any() and column.is_null().all()):
        return np.full(len(column), np.nan)  # a column without values may have any type
    values = numbers(column)
    refuse(name, live & np.isnan(values), "missing", "Mend or drop those rows.")
    refuse(name, live & np.isinf(values), "infinite", "Mend or drop those rows.")
    return values


def groups(
    df: Frame, by: Sequence[str], live: np.ndarray | None = None
) -> tuple[np.ndarray, Frame]:
    """The number of each live row's group, and the keys of the groups in order."""
    if not by:
        return np.zeros(len(df) if live is None else live.sum(), int), df.select()
    if df.columns != list(by):
        df = df[:, [df.columns.index(name) for name in by]]
    if live is not None and not live.all():
        df = df[np.flatnonzero(live), :]
    if not len(df):
        return np.zeros(0, int), df
    ids = key_order.ranks(df.get_column(by[0]))
    for name in by[1:]:
        ids = _paired(ids, key_order.ranks(df.get_column(name)))
    return ids, nw.maybe_reset_index(df[_examples(ids)])


def _paired(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Number the distinct pairs of two ranks, in order."""
    levels = second.max() + 1
    if (parents := nesting(second, first, levels)) is not None:  # then only the levels need sorting
        return np.argsort(np.argsort(parents, kind="stable"))[second]
    return np.unique(first * levels + second, return_inverse=True)[1]


def distinct(column: key_order.Column) -> tuple[np.ndarray, key_order.Column]:
    """`groups` of one column that has no gaps."""
    ids = key_order.ranks(column)
    return ids, nw.maybe_reset_index(column[_examples(ids)])


def _examples(ids: np.ndarray) -> np.ndarray:
    """A row of each group."""
    rows = np.empty(ids.max() + 1, int)
    rows[ids] = np.arange(len(ids))
    return rows
