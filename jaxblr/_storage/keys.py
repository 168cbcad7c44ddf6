"""Tables of keys as records.

Arrow and Polars encode their own columns. pandas cannot without Arrow, which its users may lack.

A table is its `library`, the `names` of its columns, and a record for each in `columns`. The pandas
table of a rolling fit also has an `index`: pairs of a level's name and its record. A column's
record has one of these as its `type`:

- `arrow`: Arrow, Polars, or pandas with an `ArrowDtype`. `values`: the bytes of an Arrow IPC stream
  with one column.
- `numpy`: pandas numbers, booleans, durations, timestamps without a zone. `values`, and the pandas
  `dtype`.
- `instants`: pandas timestamps with a zone. `values` in UTC, and `zone`: a name, or an offset in
  seconds. A `dateutil` zone has neither, and comes back as UTC.
- `periods`: pandas periods. `values`: the ordinals, and `dtype`.
- `intervals`: pandas intervals. The records `left` and `right`, and `closed`.
- `categories`: pandas categories. `values`: the codes, the record `categories`, and `ordered`.
- `objects`: pandas text, and Python objects. `dtype`, and `values`: a JSON list. Text, integers,
  floats and booleans are themselves. Bytes, decimals, fractions, complex numbers, dates and times,
  periods, intervals, UUIDs, paths, IP addresses and tuples of these are `[kind, parts...]`.
- `gaps`: pandas, with missing values. The booleans `missing`, and a record of the other rows in
  `present`.
"""

import datetime
import decimal
import fractions
import ipaddress
import pathlib
import uuid
import zoneinfo
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import narwhals as nw
import numpy as np

from .._tables.key_order import Column, arrow
from .._tables.table import Frame
from . import streams
from .schema import Field, LaterRelease, Reading, Record, refuse_unknown

# The fields of each type of column.
_FIELDS = {
    "arrow": ("values",),
    "numpy": ("values", "dtype"),
    "objects": ("values", "dtype"),
    "periods": ("values", "dtype"),
    "instants": ("values", "zone"),
    "intervals": ("left", "right", "closed"),
    "categories": ("values", "categories", "ordered"),
    "gaps": ("missing", "present"),
}
# These come back exactly from their own text. A file can name no other constructor.
_FROM_TEXT: dict[str, tuple[Any, Callable[[str], Any]]] = {
    "decimal": (decimal.Decimal, decimal.Decimal),
    "fraction": (fractions.Fraction, fractions.Fraction),
    "complex": (complex, complex),
    "date": (datetime.date, datetime.date.fromisoformat),
    "time": (datetime.time, datetime.time.fromisoformat),
    "uuid": (uuid.UUID, uuid.UUID),
    "path": (pathlib.Path, pathlib.Path),
    "interface": (ipaddress.IPv4Interface | ipaddress.IPv6Interface, ipaddress.ip_interface),
    "address": (ipaddress.IPv4Address | ipaddress.IPv6Address, ipaddress.ip_address),
    "network": (ipaddress.IPv4Network | ipaddress.IPv6Network, ipaddress.ip_network),
}


@dataclass(frozen=True)
class Table(Field):
    """A table of keys. One without columns has any length."""

    rows: str = ""
    whole: bool = False  # whether it has the rows of the user's table, and in pandas their index

    def write(self, value: Frame, pickling: bool) -> Record:
        native = value.to_native()
        if pickling and self.whole:  # far faster for many rows
            return {"table": native}
        try:
            columns = [to_record(column) for column in value.iter_columns()]
        except (TypeError, ValueError):
            if pickling:  # the table's library can pickle keys that have no record
                return {"table": native}
            raise
        record: Record = {"library": str(value.implementation), "names": value.columns}
        if self.whole and value.implementation.is_pandas_like():
            levels = map(native.index.get_level_values, range(native.index.nlevels))
            record["index"] = [[_encoded(i.name, "index"), _of_index(i, "index")] for i in levels]
        return record | {"columns": columns}

    def read(self, stored: Record, label: str, reading: Reading) -> Frame:
        if "table" in stored:  # only a pickle can hold one
            return nw.from_native(stored["table"])
        refuse_unknown(stored, ("library", "names", "columns", "index"), "table")
        library, named = stored["library"], zip(stored["names"], stored["columns"], strict=True)
        columns = {name: from_record(column, library, name) for name, column in named}
        for column in columns.values() if self.rows else ():
            reading.require(self.rows, (len(column),), label)
        frame = nw.from_dict(columns, backend=None if columns else library)
        if stored.get("index") is None:
            return frame
        pd = nw.get_native_namespace(frame)
        levels = [_index(level, pd).rename(_decoded(name)) for name, level in stored["index"]]
        index = pd.MultiIndex.from_arrays(levels) if len(levels) > 1 else levels[0]
        return nw.from_native(frame.to_native().set_axis(index))


def to_record(column: Column) -> Record:
    """The keys and their type."""
    native = column.to_native()
    if (array := arrow(column)) is not None:
        return {"type": "arrow", "values": streams.of_arrow(array)}
    if not column.implementation.is_polars():
        return _of_pandas(native, column.name)
    if column.dtype == nw.Object:
        return _of_objects(native.to_list(), "object", column.name)
    return {"type": "arrow", "values": streams.of_polars(native)}


def from_record(record: Record, library: str, name: str) -> Column:
    """Undo `to_record`."""
    module, kind = nw.Implementation.from_string(library).to_native_namespace(), _type(record)
    if library == "pyarrow":
        native = streams.arrow(record["values"])
    elif library != "polars":
        native = _pandas_column(record, module)
    elif kind == "arrow":
        native = streams.polars(record["values"])
    else:
        native = module.Series(list(map(_decoded, record["values"])), dtype=module.Object)
    return nw.from_native(native, series_only=True).alias(name)


def _type(record: Record) -> str:
    kind = record["type"]
    if kind not in _FIELDS:
        raise LaterRelease(f"This column has the type {kind!r}")
    refuse_unknown(record, ("type", *_FIELDS[kind]), "column")
    return kind


def _of_index(index: Any, name: str) -> Record:
    series = index.to_series(index=range(len(index)))
    return to_record(nw.from_native(series, series_only=True).alias(name))


def _index(record: Record, pd: Any) -> Any:
    column = _pandas_column(record, pd)
    return pd.Index(column, dtype=column.dtype, tupleize_cols=False)


def _of_pandas(column: Any, name: str) -> Record:
    if (missing := column.isna().to_numpy(bool)).any():
        return {"type": "gaps", "missing": missing, "present": _of_pandas(column[~missing], name)}
    part = lambda index: _of_index(index, name)
    dtype, array = column.dtype, column.array
    if dtype.name == "category":
        parts = {"categories": part(dtype.categories), "ordered": bool(dtype.ordered)}
        return {"type": "categories", "values": np.array(array.codes), **parts}
    if dtype.name == "interval":
        ends = {"left": part(array.left), "right": part(array.right)}
        return {"type": "intervals", **ends, "closed": array.closed}
    if dtype.name.startswith("period"):
        return {"type": "periods", "values": np.array(array.asi8), "dtype": dtype.name}
    if (zone := getattr(dtype, "tz", None)) is not None:
        instants = column.dt.tz_convert(None).to_numpy()
        return {"type": "instants", "values": instants, "zone": _of_zone(zone)}
    values = column.to_numpy()
    stored = values.dtype.name if dtype.name.startswith("Sparse") else dtype.name
    if values.dtype.kind in "biufcmM":
        return {"type": "numpy", "values": values, "dtype": stored}
    return _of_objects(values.tolist(), "object" if values.dtype.kind == "S" else stored, name)


def _pandas_column(record: Record, pd: Any) -> Any:
    part = lambda name: _index(record[name], pd)
    kind, values = _type(record), record.get("values")
    if kind == "gaps":
        present, missing = _pandas_column(record["present"], pd), record["missing"]
        return present.set_axis(np.flatnonzero(~missing)).reindex(range(len(missing)))
    if kind == "arrow":
        return pd.Series(pd.arrays.ArrowExtensionArray(streams.arrow(record["values"])))
    if kind == "categories":
        return pd.Series(pd.Categorical.from_codes(values, part("categories"), record["ordered"]))
    if kind == "intervals":
        ends = part("left"), part("right")
        return pd.Series(pd.arrays.IntervalArray.from_arrays(*ends, record["closed"]))
    if kind == "periods":
        return pd.Series(pd.arrays.PeriodArray(values, dtype=pd.PeriodDtype(record["dtype"])))
    if kind == "instants":
        zone = record["zone"]  # pandas chooses the class for a name, as it did for the original
        zone = zone if isinstance(zone, str) and _zone(zone) else _zone(zone)
        return pd.Series(values).dt.tz_localize("UTC").dt.tz_convert(zone)
    if kind == "objects":
        values = list(map(_decoded, record["values"]))
    return pd.Series(values, dtype=record["dtype"])


def _of_zone(zone: datetime.tzinfo) -> str | float:
    """A zone's name, or its fixed offset in seconds. A zone with neither becomes UTC."""
    name = getattr(zone, "key", None) or getattr(zone, "zone", None)
    return name or (zone.utcoffset(None) or datetime.timedelta()).total_seconds()


def _zone(stored: str | float) -> datetime.tzinfo:
    if isinstance(stored, str):
        return zoneinfo.ZoneInfo(stored)
    return datetime.timezone(datetime.timedelta(seconds=stored))


def _of_objects(values: list[Any], dtype: str, name: str) -> Record:
    return {"type": "objects", "values": [_encoded(v, name) for v in values], "dtype": dtype}


def _encoded(value: Any, name: str) -> Any:
    """A JSON scalar, or a list that begins with the name of the value's kind."""
    if isinstance(value, np.datetime64 | np.timedelta64):
        return ["ticks", int(value.astype(np.int64)), value.dtype.name]
    value = value.item() if isinstance(value, np.generic) else value
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, bytes):
        return ["bytes", value.hex()]
    if isinstance(value, tuple):
        return ["tuple", *(_encoded(v, name) for v in value)]
    kind = type(value).__name__ if type(value).__module__.startswith("pandas") else None
    if isinstance(value, datetime.datetime):
        zone = value.tzinfo and _of_zone(value.tzinfo)
        if kind:
            return ["Timestamp", _encoded(value.asm8, name), zone]  # type: ignore[attr-defined]
        utc = value if value.tzinfo is None else value.astimezone(datetime.UTC)
        return ["datetime", utc.isoformat(), zone]
    if kind == "Timedelta":
        return [kind, _encoded(value.asm8, name)]
    if kind == "Period":
        return [kind, value.ordinal, value.freqstr]
    if kind == "Interval":
        return [kind, _encoded(value.left, name), _encoded(value.right, name), value.closed]
    if isinstance(value, datetime.timedelta):
        return ["timedelta", value.days, value.seconds, value.microseconds]
    for tag, (cls, _) in _FROM_TEXT.items():
        if isinstance(value, cls):
            return [tag, str(value)]
    raise TypeError(
        f"Keys like {value!r} in column {name!r} cannot be saved, since a file holds no code to "
        f"make a {type(value).__name__}. Convert the column to text or numbers, and fit again."
    )


def _decoded(stored: Any) -> Any:
    match stored:
        case ["ticks", count, dtype]:
            return np.int64(count).astype(dtype)
        case ["bytes", digits]:
            return bytes.fromhex(digits)
        case ["tuple", *parts]:
            return tuple(map(_decoded, parts))
        case ["timedelta", *parts]:
            return datetime.timedelta(*parts)
        case ["datetime", text, zone]:
            moment = datetime.datetime.fromisoformat(text)
            return moment if zone is None else moment.astimezone(_zone(zone))
        case ["Timestamp" | "Timedelta" | "Period" | "Interval" as kind, *parts]:
            return _pandas_scalar(kind, *map(_decoded, parts))
        case [tag, text]:
            return _FROM_TEXT[tag][1](text)
    return stored


def _pandas_scalar(kind: str, *parts: Any) -> Any:
    pd = nw.Implementation.PANDAS.to_native_namespace()
    if kind == "Period":
        return pd.Period(ordinal=parts[0], freq=parts[1])
    if kind == "Timestamp":
        moment, zone = pd.Timestamp(parts[0]), parts[1]
        return moment if zone is None else moment.tz_localize("UTC").tz_convert(_zone(zone))
    return pd.Timedelta(*parts) if kind == "Timedelta" else pd.Interval(*parts)
