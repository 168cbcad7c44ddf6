"""Read numbers and group keys from a pandas, Polars or Arrow table."""

import numbers
from collections.abc import Sequence
from typing import Any, NamedTuple

import narwhals as nw
import numpy as np

from .._kernels.rows import Rows

Frame = nw.DataFrame[Any]


class Columns(NamedTuple):
    """The names of a model's columns."""

    y: str
    x: tuple[str, ...]
    by: tuple[str, ...]
    weights: str | None
    intercept: bool

    @property
    def terms(self) -> list[str]:
        return ["intercept"] * self.intercept + list(self.x)


def names(argument: str, value: Any) -> tuple[str, ...]:
    """One name or several, as a tuple."""
    found = (value,) if isinstance(value, str) or not np.iterable(value) else tuple(value)
    if not all(isinstance(name, str) for name in found):
        raise TypeError(
            f"{argument} must be a name or a list of names, got {type(value).__name__}."
        )
    if len(set(found)) < len(found):
        raise ValueError(f"{argument} has a name twice: {list(found)}.")
    return found


def frame(table: Any, wanted: Sequence[str], optional: str | None = None) -> Frame:
    """The wanted columns, and the optional one if it is there."""
    df = nw.from_native(table, pass_through=True)
    if not isinstance(df, nw.DataFrame):
        remedy = " Collect it first." if isinstance(df, nw.LazyFrame) else ""
        raise TypeError(
            f"Expected a pandas, Polars or Arrow table, got {type(table).__name__}.{remedy}"
        )
    if absent := [name for name in wanted if name not in df.columns]:
        raise ValueError(f"The table has no column {absent[0]!r}. It has {df.columns[:30]}.")
    return df.select(*dict.fromkeys(name for name in [*wanted, optional] if name in df.columns))


def gaps(df: Frame, name: str) -> np.ndarray:
    """Which rows of a column are null or NaN."""
    column = df[name]
    gap = column.is_null()
    if column.dtype.is_float():
        gap = gap | column.is_nan().fill_null(False)
    return gap.to_numpy().astype(bool)


def refuse(name: str, bad: np.ndarray, problem: str, remedy: str) -> None:
    if bad.any():
        first = ", ".join(map(str, np.flatnonzero(bad)[:5]))
        raise ValueError(
            f"Column {name!r} is {problem} in {bad.sum():,} of {len(bad):,} rows, "
            f"first at positions {first}. {remedy}"
        )


def floats(df: Frame, name: str, live: np.ndarray) -> np.ndarray:
    column = df[name]
    if not (column.dtype.is_numeric() or column.dtype == nw.Boolean or not len(column)):
        raise TypeError(
            f"Column {name!r} must hold numbers, but has type {column.dtype} and begins "
            f"{column.head(3).to_list()}. Convert it: text to numbers or to 0/1 columns, "
            "dates to days since a start."
        )
    values = column.cast(nw.Float64).to_numpy()
    refuse(name, live & np.isinf(values), "infinite", "Mend or drop those rows.")
    return values


def rows(df: Frame, columns: Columns, live: np.ndarray, length: int) -> Rows:
    """The model's numbers in float64, padded with masked rows. Absent columns count as 1."""

    def padded(name: str | None) -> np.ndarray:
        values = np.ones(length)
        if name in df.columns:
            values[: len(df)] = floats(df, name, live)  # type: ignore[arg-type]
        return values

    X = np.column_stack([padded(name) for name in (None,) * columns.intercept + columns.x])
    weights = None
    if columns.weights in df.columns:
        weights = padded(columns.weights)
        refuse(
            str(columns.weights),
            live & (weights[: len(df)] < 0),
            "negative",
            "Use 0 to drop a row.",
        )
    return Rows._make([X, padded(columns.y), weights, np.pad(live, (0, length - len(df)))])


def groups(df: Frame, by: Sequence[str]) -> tuple[np.ndarray, Frame]:
    """The number of each row's group, and the keys of the groups in ascending order."""
    ids = _ranks(df, by[0])
    for name in by[1:]:
        ranks = _ranks(df, name)
        ids = np.unique(ids * (ranks.max(initial=0) + 1) + ranks, return_inverse=True)[1]
    example = np.empty(ids.max(initial=-1) + 1, int)
    example[ids] = np.arange(len(ids))
    return ids, nw.maybe_reset_index(df.select(*by)[example])


def _ranks(df: Frame, name: str) -> np.ndarray:
    values = df[name].to_numpy()
    if values.dtype != object:
        return np.unique(values, return_inverse=True)[1]
    try:  # sorting only the distinct values is many times faster
        rank = {key: i for i, key in enumerate(sorted(set(values)))}
    except TypeError as error:
        raise TypeError(f"Column {name!r} mixes keys that cannot be compared: {error}.") from None
    return np.fromiter(map(rank.__getitem__, values), int, len(values))


def match(keys: Frame, known: Frame) -> np.ndarray:
    """The row of `known` that equals each row of `keys`, or -1."""
    if not len(keys):
        return np.zeros(0, int)
    new, old = [], []
    for name in keys.columns:
        pair = keys[name], known[name]
        if any(column.dtype == nw.Float32 for column in pair) and all(
            c.dtype.is_float() for c in pair
        ):
            pair = pair[0].cast(nw.Float32), pair[1].cast(nw.Float32)
        (kind, values), (expected, others) = map(_comparable, pair)
        if kind != expected:
            raise TypeError(
                f"Column {name!r} has keys like {pair[0][0]!r}, but those of the fit are like "
                f"{pair[1][0]!r}. Convert it to the same type."
            )
        new.append(values)
        old.append(others)
    position = {key: i for i, key in enumerate(zip(*old))}
    return np.array([position.get(key, -1) for key in zip(*new)], int)


def _comparable(column: nw.Series[Any]) -> tuple[Any, list[Any]]:
    """A kind of key, and values that are equal only if the keys are."""
    times = column.to_numpy()
    if times.dtype.kind in "mM" and column.dtype != nw.Date:
        # Python's times lose nanoseconds, and confuse the two hours at which clocks go back.
        unit = int(np.ones((), times.dtype.str.replace("M", "m")) // np.timedelta64(1, "ns"))
        zoned = getattr(column.dtype, "time_zone", None) is not None
        return (times.dtype.kind, zoned), [unit * tick for tick in times.view("int64").tolist()]
    values = column.to_list()
    is_number = isinstance(values[0], numbers.Number | np.bool_)
    return numbers.Number if is_number else type(values[0]), values
