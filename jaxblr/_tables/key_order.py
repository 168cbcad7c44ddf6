"""Rank and match the keys of groups exactly, whichever library holds them."""

import datetime
import numbers
from collections.abc import Sequence
from typing import Any, NamedTuple

import narwhals as nw
import numpy as np

Column = nw.Series[Any]

_NANOSECONDS = {"D": 86_400 * 10**9, "s": 10**9, "ms": 10**6, "us": 10**3, "ns": 1}
_TIMES = datetime.date, datetime.timedelta, np.datetime64, np.timedelta64
_FEW_KEYS = 1000
_MICROSECOND = datetime.timedelta(microseconds=1)


class Ticks(NamedTuple):
    """A column of times as integers, since Python's own times lose nanoseconds."""

    kind: str
    counts: np.ndarray
    unit: str

    @property
    def nanoseconds(self) -> int:
        """In one tick."""
        return _NANOSECONDS[self.unit]

    def days(self) -> np.ndarray:
        """Equal times give equal numbers, whatever their unit."""
        per_day = _NANOSECONDS["D"] // self.nanoseconds
        whole, part = np.divmod(self.counts.astype(np.int64), per_day)
        return whole + part / per_day


def ranks(column: Column) -> np.ndarray:
    """Number the distinct keys from 0: in ascending order, or in that of ordered categories."""
    if (coded := _codes(column)) is None:
        return _ascending(column)
    codes, ordered = coded
    rows = np.full(int(codes.max()) + 1, -1)
    rows[codes] = np.arange(len(codes))
    examples, inverse = rows[rows >= 0], (np.cumsum(rows >= 0) - 1)[codes]
    if not ordered:
        return _ascending(column[examples])[inverse]
    # An Arrow dictionary may list a value twice.
    seen: dict[Any, int] = {}
    places = [seen.setdefault(key, len(seen)) for key in _comparable(column[examples])]
    return np.array(places, int)[inverse]


def match(keys: nw.DataFrame[Any], known: nw.DataFrame[Any]) -> np.ndarray:
    """The row of `known` that equals each row of `keys`, or -1."""
    # Keys are compared in Python, so the library first picks those of very many that may match.
    rows, name = np.arange(len(known)), keys.columns[0]
    mine, theirs = keys[name], known[name]
    plain = mine.dtype == theirs.dtype and (mine.dtype.is_integer() or mine.dtype == nw.String)
    if plain and len(known) > max(10 * len(keys), _FEW_KEYS) and len(keys):
        rows = np.union1d(np.flatnonzero(theirs.is_in(mine.to_list()).to_numpy()), [0])
        known = known[rows]
    found = match_columns(list(keys.iter_columns()), [known[name] for name in keys.columns])
    return np.append(rows, -1)[found]


def match_columns(keys: Sequence[Column], known: Sequence[Column]) -> np.ndarray:
    if not len(keys[0]):
        return np.zeros(0, int)
    new, old = [], []
    for pair in zip(keys, known):
        values, others = map(_matchable, pair, [_narrowest(*pair)] * 2)
        if {kind for kind, _ in values}.isdisjoint(kind for kind, _ in others):
            raise TypeError(
                f"Column {pair[0].name!r} has keys like {pair[0][0]!r}, but those of the fit "
                f"are like {pair[1][0]!r}. Convert it to the same type."
            )
        new.append(values)
        old.append(others)
    position = {key: i for i, key in enumerate(zip(*old))}
    if len(position) < len(known[0]):
        names, types = [key.name for key in keys], [key.dtype for key in known]
        raise TypeError(
            f"The keys in {names} have a type too coarse to tell the fit's groups apart. "
            f"Convert them to the types of the fit, {types}."
        )
    return np.array([position.get(key, -1) for key in zip(*new)], int)


def is_ordered(column: Column) -> bool:
    """Whether the column holds categories whose order has a meaning."""
    coded = _codes(column[:0])
    return coded is not None and coded[1]


def ticks(column: Column) -> Ticks | None:
    """A column of dates, times or durations that has no gaps, or None if it holds anything else."""
    if column.dtype.is_temporal():
        values = _values(column)
        return values if isinstance(values, Ticks) else None
    if column.dtype not in (nw.Object, nw.Unknown) or not isinstance(column[0], _TIMES):
        return None
    keys = _matchable(column, None)
    if len(kinds := {str(kind) for kind, _ in keys}) > 1:
        raise TypeError(f"Column {column.name!r} mixes {sorted(kinds)}. Convert it to one type.")
    return Ticks(kinds.pop(), np.array([count // 1000 for _, count in keys]), "us")


def _narrowest(*columns: Column) -> Any:
    """The least precise float type among these keys, or None if none is a float."""
    kinds: set[Any] = set()
    for values in map(_values, columns):
        if not isinstance(values, Ticks):
            kinds |= set(map(type, values)) if isinstance(values, list) else {values.dtype.type}
    return next((t for t in (np.float16, np.float32, np.float64, float) if t in kinds), None)


def _matchable(column: Column, rounding: Any) -> list[tuple[Any, Any]]:
    """`_comparable`, but blind to what libraries change as they hand a column to each other.

    A date equals its midnight, and fractional numbers are rounded to the given float type.
    """
    keys = _comparable(column)
    for i, (kind, value) in enumerate(keys):
        if kind == "date":
            keys[i] = _timestamp(None), value
        elif kind == "number" and rounding and not isinstance(value, int | complex):
            keys[i] = kind, float(rounding(float(value)))
    return keys


def pyarrow() -> Any:
    """The module, which is needed only by those who have its tables."""
    return nw.Implementation.PYARROW.to_native_namespace()


def arrow(column: Column) -> Any:
    """The Arrow array beneath a column of Arrow, or of pandas with an Arrow type, or else None."""
    native = column.to_native()
    if column.implementation.is_pyarrow():
        return native
    on_arrow = hasattr(getattr(native, "dtype", None), "pyarrow_dtype")
    return native.array.__arrow_array__() if on_arrow else None


def _codes(column: Column) -> tuple[np.ndarray, bool] | None:
    """For categories and text, the code of each row and whether the codes' order has a meaning."""
    native, array = column.to_native(), arrow(column)
    if column.dtype == nw.String and column.implementation.is_polars():
        return native.rank("dense").to_numpy(), False
    if getattr(getattr(native, "dtype", None), "storage", None) == "pyarrow":
        array = native.array.__arrow_array__()
    if array is not None:
        if str(array.type) in ("string", "large_string"):
            array = array.dictionary_encode()
        if not hasattr(array.type, "ordered"):
            return None
        return array.combine_chunks().indices.to_numpy(), array.type.ordered
    if column.dtype not in (nw.Categorical, nw.Enum):
        return None
    if column.implementation.is_polars():
        return native.to_physical().to_numpy(), column.dtype == nw.Enum
    return native.cat.codes.to_numpy(), native.cat.ordered


def _ascending(column: Column) -> np.ndarray:
    values = _values(column)
    if not isinstance(values, list):
        counts = values.counts if isinstance(values, Ticks) else values
        if counts.dtype.kind == "i" and counts.min() >= 0 and counts.max() <= len(counts):
            return (np.cumsum(np.bincount(counts) > 0) - 1)[counts]  # such codes need no sorting
        return np.unique(counts, return_inverse=True)[1]
    try:
        # Python confuses the two hours at which clocks go back.
        if any(issubclass(kind, datetime.datetime) for kind in set(map(type, values))):
            values = list(map(_exact, values))
            if len(kinds := {str(kind) for kind, _ in values}) > 1:
                raise TypeError(" and ".join(sorted(kinds)))
        # Sorting only the distinct values is many times faster.
        rank = {key: i for i, key in enumerate(sorted(set(values)))}
    except TypeError as error:
        raise TypeError(
            f"Column {column.name!r} mixes keys that cannot be compared: {error}. "
            "Convert them to one type, such as text."
        ) from None
    return np.fromiter(map(rank.__getitem__, values), int, len(values))


def _comparable(column: Column) -> list[tuple[Any, Any]]:
    """Each key's kind and value, which are equal only if the keys are."""
    values = _values(column)
    if isinstance(values, Ticks):
        return [(values.kind, n * _NANOSECONDS[values.unit]) for n in values.counts.tolist()]
    return list(map(_exact, values if isinstance(values, list) else values.tolist()))


def _values(column: Column) -> Ticks | np.ndarray | list[Any]:
    """The keys without loss. Text stays out of NumPy, which pads it and drops trailing NULs."""
    if column.dtype.is_nested():
        raise TypeError(
            f"Column {column.name!r} has the nested type {column.dtype}, which cannot be a key. "
            "Split it into plain columns, and list those in `by`."
        )
    if (array := arrow(column)) is not None:
        return _of_arrow(array)
    return (_of_polars if column.implementation.is_polars() else _of_pandas)(column)


def _of_arrow(array: Any) -> Ticks | np.ndarray | list[Any]:
    types = pyarrow().types
    if types.is_dictionary(array.type):
        array = array.cast(array.type.value_type)
    t = array.type
    if getattr(t, "extension_name", "").startswith("pandas."):  # periods, stored as bare integers
        return array.to_pandas().tolist()
    if types.is_timestamp(t):
        kind, unit = _timestamp(t.tz), t.unit
    elif types.is_date(t):
        kind, unit = "date", "D" if types.is_date32(t) else "ms"
    elif types.is_time(t) or types.is_duration(t):
        kind, unit = "time of day" if types.is_time(t) else "duration", t.unit
    elif types.is_integer(t) or types.is_floating(t) or types.is_boolean(t):
        return array.to_numpy()
    else:
        text = types.is_string(t) or types.is_large_string(t)
        return array.to_numpy().tolist() if text else array.to_pylist()
    return Ticks(kind, array.cast(f"int{t.bit_width}").to_numpy(), unit)


def _of_polars(column: Column) -> Ticks | np.ndarray | list[Any]:
    native, t = column.to_native(), column.dtype
    if t == nw.Datetime:
        kind, unit = _timestamp(native.dtype.time_zone), native.dtype.time_unit
    elif t == nw.Duration:
        kind, unit = "duration", native.dtype.time_unit
    elif t in (nw.Date, nw.Time):
        kind, unit = ("date", "D") if t == nw.Date else ("time of day", "ns")
    else:
        fits = t.is_float() or (t.is_integer() and t not in (nw.Int128, nw.UInt128))
        return native.to_numpy() if fits else native.to_list()
    return Ticks(kind, native.to_physical().to_numpy(), unit)


def _of_pandas(column: Column) -> Ticks | np.ndarray | list[Any]:
    native = column.to_native()
    zone = getattr(native.dtype, "tz", None)
    values = (native if zone is None else native.dt.tz_convert(None)).to_numpy()
    if values.dtype.kind in "mM":
        kind = "duration" if values.dtype.kind == "m" else _timestamp(zone)
        return Ticks(kind, values.view(np.int64), np.datetime_data(values.dtype)[0])
    return values.tolist() if values.dtype == object else values


def _timestamp(zone: Any) -> str:
    return "timestamp" if zone is None else "timestamp with a zone"


def _exact(value: Any) -> tuple[Any, Any]:
    """The kind and value of a Python key. Times become nanoseconds, as they do in `Ticks`."""
    if isinstance(value, str | bytes):
        return "text" if isinstance(value, str) else "bytes", value
    if isinstance(value, np.datetime64 | np.timedelta64):
        kind = "duration" if isinstance(value, np.timedelta64) else _timestamp(None)
        unit = np.datetime_data(value.dtype)[0]
        unit = unit if unit in _NANOSECONDS else "s"
        count = value.astype(f"{value.dtype.kind}8[{unit}]").astype(np.int64)
        return kind, int(count) * _NANOSECONDS[unit]
    if isinstance(value, int | float | np.bool_ | numbers.Number):
        return "number", value.item() if isinstance(value, np.generic) else value
    if isinstance(value, datetime.datetime):
        if hasattr(value, "asm8"):  # pandas has it in UTC, with its nanoseconds
            return _timestamp(value.tzinfo), _exact(value.asm8)[1]
        since = value - datetime.datetime(1970, 1, 1, tzinfo=value.tzinfo and datetime.UTC)
        return _timestamp(value.tzinfo), _exact(since)[1]
    if isinstance(value, datetime.timedelta):
        if hasattr(value, "asm8"):
            return _exact(value.asm8)
        return "duration", value // _MICROSECOND * 1000
    if isinstance(value, datetime.date):
        return "date", (value - datetime.date(1970, 1, 1)).days * _NANOSECONDS["D"]
    if isinstance(value, datetime.time) and value.tzinfo is None:
        seconds = 3600 * value.hour + 60 * value.minute + value.second
        return "time of day", seconds * 10**9 + value.microsecond * 1000
    if isinstance(value, tuple):
        return "tuple", value
    return (type(value), getattr(value, "freqstr", None)), value
