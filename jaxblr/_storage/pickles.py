"""Pickle each result as its version and its declared fields, which `jaxblr._unpickle` reads."""

import copyreg
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._base import columns
from .._base.status import Status
from . import migrations, unversioned
from .files import RESULT
from .kinds import PYTREES
from .schema import VERSION, Reading, Record

_SCHEMAS = {schema.kind: schema for schema in PYTREES}


def _unpickle(record: Record) -> Any:
    """Every pickle names this function, so it must stay in `jaxblr` under this name."""
    record = dict(record)
    migrations.require_readable(version := record.pop("version"))
    if record["kind"] == "Status":
        return Status(record["value"])
    if "fields" not in record:
        return RESULT.read(migrations.current(record, version), "the result", Reading())

    leaves, arrays = {"kind": record["kind"], **record["fields"]}, record["jax_arrays"]
    wide = any(leaves[name].dtype == np.float64 for name in arrays)
    if not wide or jax.enable_x64.value:  # otherwise JAX would round the values
        leaves |= {name: _to_jax(leaves[name], weak) for name, weak in arrays.items()}
    result = _SCHEMAS[record["kind"]].from_leaves(migrations.current(leaves, version))
    if record.get("given"):
        vars(result)["_given"] = record["given"]
    return columns.attach(result, record.get("names"))


def _to_jax(a: np.ndarray, weak: bool) -> jax.Array:
    if not weak:
        return jax.device_put(a)
    # Only a Python number makes a weakly typed array, which keeps that type when it is filled.
    with jax.enable_x64(a.itemsize == 8 and jax.enable_x64.value):
        if a.ndim == 0:
            return jnp.asarray(a.item())
        return jnp.full(a.shape, a.dtype.type(0).item()).at[...].set(a)


def _on_host(leaves: Record) -> Record:
    """JAX's own pickles round float64 as they open, so its arrays are stored as NumPy's."""
    arrays = {
        name: bool(jax.typeof(a).weak_type)
        for name, a in leaves.items()
        if isinstance(a, jax.Array) and not jnp.issubdtype(a.dtype, jax.dtypes.extended)
    }
    fields = leaves | {name: np.asarray(leaves[name]) for name in arrays}
    return {"kind": fields.pop("kind"), "fields": fields, "jax_arrays": arrays}


def _reduce(value: Any) -> tuple[Any, tuple[Record]]:
    if isinstance(value, Status):
        record: Record = {"kind": "Status", "value": int(value)}
    elif schema := _SCHEMAS.get(type(value).__name__):
        record = _on_host(schema.leaves(value))
        record["given"] = vars(value).get("_given")  # a prior's arguments, before JAX rounded them
        record["names"] = columns.of_result(value)
    else:
        record = RESULT.write(value, pickling=True)
    return _unpickle, ({"version": VERSION, **record},)


def _from_unversioned(kind: str, fields: Record) -> Any:
    record = {"kind": kind, **fields}
    return _unpickle({"version": 2, **(_on_host(record) if kind in _SCHEMAS else record)})


_unpickle.__module__ = "jaxblr"
for _class in (*(schema.cls for schema in RESULT.schemas), Status):
    copyreg.pickle(_class, _reduce)
unversioned.install(_from_unversioned, Status)
