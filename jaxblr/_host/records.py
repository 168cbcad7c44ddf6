"""Results as plain mathematical quantities, which outlive any layout in memory."""

import dataclasses
import datetime
from typing import Any

import jax
import narwhals as nw
import numpy as np

from .._kernels import choice, triangle
from .._kernels.pair import Pair
from .._kernels.triangle import Rest
from .._learned import Learned, Pooled
from .._posterior import Posterior, State
from .._prior import Prior
from .._summary import Summary
from .group_fit import GroupFit
from .table import Columns

Record = dict[str, Any]

_SUMMARY = "R", "z", "residual", "count", "log_weight"
_LEARNED = "prior", "sigma_y", "noise_dof", "posterior", "log_evidence", "converged", "steps"
_KINDS = Prior, Summary, Posterior, Learned, Pooled


def of(value: Any) -> Record:
    if isinstance(value, GroupFit):
        keys = {str(i): _key_record(column) for i, column in enumerate(value._keys.iter_columns())}
        return {
            "kind": "GroupFit",
            "learned": of(value._learned),
            "keys": keys,
            "library": str(value._keys.implementation),
            "columns": value._columns._asdict(),
            "bare_labels": value._bare_labels,
            "rows": value._n_rows,
        }
    if type(value) not in _KINDS:
        raise TypeError(
            "save(path, result) takes a Prior, Posterior, Summary, Learned or GroupFit "
            f"as its second argument, got {type(value).__name__}."
        )
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(value)):
        raise TypeError("save needs values, but the result is being traced. Call it outside jit.")
    wide = any(leaf.dtype == np.float64 for leaf in jax.tree.leaves(value))
    parts = {name: _plain(part) for name, part in _parts(jax.device_get(value)).items()}
    return {"kind": type(value).__name__, "dtype": "float64" if wide else "float32", **parts}


def _plain(part: Any) -> Any:
    if isinstance(part, _KINDS):
        return of(part)
    if isinstance(part, Pair):
        return np.asarray(sum(_plain(a) for a in part if a is not None))
    if isinstance(part, np.ndarray | np.generic):
        return np.asarray(part, None if part.dtype.kind in "bi" else np.float64)
    return part


def _parts(value: Any) -> Record:
    if isinstance(value, Prior):
        return {
            "mean": value.mean,
            "scale": value.scale,
            "root": value._root,
            "scalar": not value._ndim,
        }
    if isinstance(value, Summary):
        parts = {name: getattr(value, f"_{name}") for name in _SUMMARY}
        return parts | {"status": value.status, "outputs": value._outputs}
    if isinstance(value, Learned):
        return {
            name: getattr(value, name)
            for name in _LEARNED + ("mean_cov",) * isinstance(value, Pooled)
        }
    factor, mean, totals = map(_plain, value._state)
    k = mean.shape[-1]
    return {
        "mean": mean,
        "R": triangle.expand(factor, np),
        "prior_scale": value._prior_scale,
        "basis": value._prior_root,
        "sigma_y": value._sigma,
        "noise_dof": value._noise_dof,
        "rss": totals[..., :k],
        "magnitude": totals[..., k : 2 * k],
        "count": totals[..., -2],
        "log_weight": totals[..., -1],
        "log_evidence": value.log_evidence_per_output,
        "status": value.status,
    }


def result(record: Record, wanted: Any) -> Any:
    """Undo `of`, in the `wanted` dtype or else the stored one."""
    kind, dtype = record["kind"], np.dtype(wanted or record["dtype"])
    if jax.dtypes.canonicalize_dtype(dtype) != dtype:
        raise ValueError(
            f"This {kind} is float64, which JAX would round to float32. Switch on jax_enable_x64, "
            'or pass dtype="float32" to accept that.'
        )

    if dtype == np.float32 and record["dtype"] == "float64":
        for name, a in record.items():
            if isinstance(a, np.ndarray) and not _fits(a):
                raise ValueError(
                    f"The {name} of this {kind} is beyond float32. Load it in float64."
                )

    def one(name: str) -> Any:
        a = record[name]
        if isinstance(a, dict):
            return result(a, wanted)
        return a if a is None or a.dtype.kind != "f" else a.astype(dtype)

    def pair(a: Any) -> Any:
        if a is None or dtype == np.float64:
            return a if a is None else Pair(a, None)
        with np.errstate(invalid="ignore"):
            return Pair(a.astype(dtype), (a - a.astype(dtype)).astype(dtype))

    found: Any
    if kind == "Prior":
        leaves = one("mean"), one("scale"), pair(record["root"])
        found = Prior.tree_unflatten(1 - record["scalar"], leaves)
    elif kind == "Summary":
        R, z, residual, count, log_weight = (pair(record[name]) for name in _SUMMARY)
        slack = Rest(np.zeros_like(z.high), np.zeros_like(residual.high))  # type: ignore[arg-type]
        found = Summary(
            R, z, residual, slack, count, log_weight, one("status"), tuple(record["outputs"])
        )
    elif kind == "Posterior":
        scalars = np.stack([record["count"], record["log_weight"]], axis=-1)
        totals = np.concatenate([record["rss"], record["magnitude"], scalars], axis=-1)
        state = State(*map(pair, (triangle.fold(np, record["R"]), record["mean"], totals)))
        rest = map(one, ("sigma_y", "noise_dof", "log_evidence", "status"))
        found = Posterior(state, one("prior_scale"), pair(record["basis"]), *rest)
    else:
        cls = {"Learned": Learned, "Pooled": Pooled}[kind]
        found = cls(*(one(field.name) for field in dataclasses.fields(cls)))
    return jax.device_put(found)


def _fits(a: np.ndarray) -> bool:
    """Whether the largest finite entry keeps its digits in float32."""
    size, limit = abs(a[np.isfinite(a)] * 1.0).max(initial=0), choice.largest(np.float32)
    return bool(size == 0 or 1 / limit < size < limit)


def group_fit(record: Record) -> GroupFit:
    names = record["columns"]
    columns = Columns(**names)._replace(x=tuple(names["x"]), by=tuple(names["by"]))
    keys = {
        name: _key_column(record["keys"][str(i)], record["library"])
        for i, name in enumerate(columns.by)
    }
    learned = result(record["learned"], "float64")
    return GroupFit(learned, nw.from_dict(keys), columns, record["bare_labels"], record["rows"])


def _key_record(column: nw.Series[Any]) -> Record:
    values = column.to_list()
    if all(isinstance(v, str | int | float) for v in values):
        return {"type": "json", "values": values}
    if all(type(v) is datetime.date for v in values):
        return {"type": "date", "values": [v.isoformat() for v in values]}
    if (times := column.to_numpy()).dtype.kind in "mM":
        return {"type": "time", "values": times, "zone": getattr(column.dtype, "time_zone", None)}
    raise TypeError(
        f"Keys like {values[0]!r} in column {column.name!r} cannot be saved. "
        "Fit with keys that are text, numbers, dates or timestamps in a named time zone."
    )


def _key_column(record: Record, library: str) -> nw.Series[Any]:
    values = record["values"]
    if record["type"] == "date":
        values = list(map(datetime.date.fromisoformat, values))
    column = nw.new_series("", values, backend=library)  # type: ignore[arg-type]
    if zone := record.get("zone"):
        return column.dt.replace_time_zone("UTC").dt.convert_time_zone(zone)
    return column
