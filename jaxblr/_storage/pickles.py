"""Pickle each result as a versioned record of plain fields, which `jaxblr._unpickle` reads."""

import copyreg
from collections import namedtuple
from typing import Any

import jax
import jax.numpy as jnp
import narwhals as nw
import numpy as np

from .._base import columns
from .._base.status import Status
from .._tables.rolling_table import RollingTableFit
from .._tables.table import Frame
from .._tables.table_fit import TableFit
from . import fields, records, table_records, unversioned
from .records import Record


def _unpickle(record: Record) -> Any:
    """Every pickle names this function, so it must stay in `jaxblr` under this name."""
    require_readable(record["version"])
    if record["kind"] == "Status":
        return Status(record["value"])
    if record["kind"] == "TableFit":
        return table_records.table_fit(record)
    if record["kind"] == "RollingTableFit":
        return table_records.rolling_fit(record)
    if record["kind"] == "GroupFit":
        table = record.get("key_table")
        frame = records.key_frame(record) if table is None else nw.from_native(table)
        with jax.enable_x64(True):
            return records.group_fit(record, jax.device_put(record["learned"]), frame)

    parts, arrays = dict(record["fields"]), record["jax_arrays"]
    wide = any(parts[name].dtype == np.float64 for name in arrays)
    if not wide or jax.enable_x64.value:  # otherwise JAX would round the values
        parts |= {name: _to_jax(parts[name], weak) for name, weak in arrays.items()}
    result = fields.result(record["kind"], parts)
    if record.get("given"):
        vars(result)["_given"] = record["given"]
    return columns.attach(result, record.get("names"))


def require_readable(version: int) -> None:
    if version > fields.VERSION:
        raise fields.LaterRelease(f"This pickle has format version {version}")


def _to_jax(a: np.ndarray, weak: bool) -> jax.Array:
    if not weak:
        return jax.device_put(a)
    # Only a Python number makes a weakly typed array, which keeps that type when it is filled.
    with jax.enable_x64(a.itemsize == 8 and jax.enable_x64.value):
        if a.ndim == 0:
            return jnp.asarray(a.item())
        return jnp.full(a.shape, a.dtype.type(0).item()).at[...].set(a)


def _record(kind: str, parts: fields.Fields) -> Record:
    """JAX's own pickles round float64 as they open, so its arrays are stored as NumPy's."""
    arrays = {
        name: bool(jax.typeof(a).weak_type)
        for name, a in parts.items()
        if isinstance(a, jax.Array) and not jnp.issubdtype(a.dtype, jax.dtypes.extended)
    }
    plain = parts | {name: np.asarray(parts[name]) for name in arrays}
    return {"kind": kind, "fields": plain, "jax_arrays": arrays}


class GroupFit:
    """It becomes a `TableFit` as its state is set."""

    def __setstate__(self, old: Record) -> None:
        record = {"columns": old["_columns"]._asdict(), "cause": old.get("_cause")}
        record |= {"bare_labels": old["_bare_labels"], "rows": old["_n_rows"]}
        self.__dict__ = vars(records.group_fit(record, old["_learned"], old["_keys"]))
        self.__class__ = TableFit  # type: ignore[assignment]


Columns = namedtuple("Columns", "y x by weights intercept")


def _frame_record(df: Frame) -> Record:
    try:
        return table_records.of_frame(df)
    except (TypeError, ValueError):
        return {"table": df.to_native()}


def _reduce(value: Any) -> tuple[Any, tuple[Record]]:
    if isinstance(value, Status):
        record: Record = {"kind": "Status", "value": int(value)}
    elif isinstance(value, TableFit):
        record = table_records.of(value, _frame_record)
    elif isinstance(value, RollingTableFit):
        record = table_records.of_rolling(value)
    else:
        record = _record(type(value).__name__, fields.of(value))
        record["given"] = vars(value).get("_given")  # a prior's arguments, before JAX rounded them
        record["names"] = columns.of(value)
    return _unpickle, ({"version": fields.VERSION, **record},)


_unpickle.__module__ = "jaxblr"
for _class in (*fields.CLASSES.values(), TableFit, RollingTableFit, Status):
    copyreg.pickle(_class, _reduce)
unversioned.install(
    lambda kind, parts: _unpickle({"version": 2, **_record(kind, parts)}),
    Status,
    [GroupFit, Columns],
)
