"""The records in files: plain mathematical quantities, which outlive any layout in memory."""

from typing import Any

import jax
import narwhals as nw
import numpy as np

from .._base import columns as named
from .._base.inputs import MAX_FEATURES
from .._base.status import Status
from .._linalg import triangular
from .._model import accuracy
from .._model.posterior import Origin
from .._tables.fit_groups import of_learned
from .._tables.formula import Columns
from .._tables.table_fit import TableFit
from . import fields, keys

Record = dict[str, Any]

# The kinds that can be saved, and the fields of each that float32 holds as a pair.
_PAIRS = {
    "Prior": ("root",),
    "Summary": ("R", "z", "residual", "cross", "rss", "count", "log_weight"),
    "Posterior": ("packed_R", "mean", "rss", "count", "offset", "basis"),
    "Learned": (),
    "Pooled": (),
    "Predictive": (),
    "RollingFit": (),
}
_CLASSES = tuple(fields.CLASSES[kind] for kind in _PAIRS)
# The field that is infinite where a column of the basis is flat.
_SCALES = {"Prior": "scale", "Posterior": "prior_scale"}
_DTYPES = {"float32": np.float32, "float64": np.float64}
# By NumPy's kinds.
_NOT_REAL = {"status": "i", "steps": "i", "origin": "i", "flat": "b", "converged": "b"}


class Float64Needed(ValueError):
    """The record is sound, but cannot be had in float32."""


def of(value: Any) -> Record:
    if type(value) not in _CLASSES:
        raise TypeError(
            "save(path, result) takes a Prior, Posterior, Predictive, Summary, Learned, Pooled, "
            f"RollingFit or TableFit as its second argument, got {type(value).__name__}."
        )
    leaves = jax.tree.leaves(value)
    if any(isinstance(leaf, jax.core.Tracer) for leaf in leaves):
        raise TypeError("save needs values, but the result is being traced. Call it outside jit.")
    kind, wide = type(value).__name__, any(leaf.dtype == np.float64 for leaf in leaves)
    record = {name: _plain(part) for name, part in fields.of(value).items()}
    for name in _PAIRS[kind]:
        if (low := record.pop(f"{name}_low", None)) is not None:
            record[name] = np.asarray(record[name] + low)
    if kind == "Summary":
        del record["cross"], record["rss"], record["copies"]
        record["status"] = _plain(value.status)
    if kind == "Posterior":
        record["R"] = triangular.unpack(record.pop("packed_R"), np)
    if kind in _SCALES:
        record["flat"] = np.asarray(record[_SCALES[kind]] == np.inf)
    if kind == "Prior":
        record["scale"] = _plain(value.scale)
        record["per_output"] = value._per_output or None
    if names := named.of(value):
        record["names"] = names
    return {"kind": kind, "dtype": "float64" if wide else "float32", **record}


def _plain(part: Any) -> Any:
    if isinstance(part, _CLASSES):
        return of(part)
    if isinstance(part, jax.Array | np.ndarray | np.generic):
        return np.asarray(part).astype(part.dtype if part.dtype.kind in "bi" else np.float64)
    return part


def from_version_1(record: Record) -> Record:
    kind = record["kind"]
    new = dict(record)
    new |= {n: from_version_1(new[n]) for n in ("prior", "posterior", "learned") if n in new}
    if kind in _SCALES:
        new["flat"] = np.asarray(new[_SCALES[kind]] == np.inf)
    if kind == "Summary":
        new["error"] = np.full(new["count"].shape, accuracy.PAIR_EPS * (new["dtype"] == "float32"))
    if kind == "Posterior":
        new["offset"] = new.pop("log_weight")[..., None] / 2 + np.zeros(new["rss"].shape[-1:])
        new["integrated"] = False
    return new


def result(record: Record, wanted: Any) -> Any:
    """Undo `of`, in the `wanted` dtype or else the stored one."""
    if record["kind"] == "GroupFit":
        with jax.enable_x64(True):
            return group_fit(record, result(record["learned"], "float64"), key_frame(record))
    parts = dict(record)
    kind, stored = parts.pop("kind"), _DTYPES[parts.pop("dtype")]
    dtype, names = np.dtype(wanted or stored), parts.pop("names", None) or {}
    _check(kind, parts)
    if jax.dtypes.canonicalize_dtype(dtype) != dtype:
        raise Float64Needed(
            f"This {kind} is float64, which JAX would round to float32. Switch on jax_enable_x64, "
            'or pass dtype="float32" to accept that.'
        )
    if dtype == np.float32 and stored == np.float64:
        _prepare_to_narrow(kind, parts)

    if kind in _SCALES:  # in memory, the scale itself marks the flat columns
        flat, scale = parts.pop("flat"), parts[_SCALES[kind]]
        if parts.get("root", parts.get("basis")) is None and (flat != (scale == np.inf)).any():
            raise ValueError(f"the flat columns of its {kind} do not match its scales")
        parts[_SCALES[kind]] = np.where(flat, np.inf, np.where(scale == np.inf, 1, scale))
    if kind == "Prior":
        parts["per_output"] = parts.get("per_output") or parts["mean"].ndim > parts["scale"].ndim
    if kind == "Summary":
        parts["cross"], parts["rss"] = np.zeros_like(parts["z"]), np.zeros_like(parts["residual"])
        parts["outputs"] = tuple(parts["outputs"])
    if kind == "Posterior":
        parts["packed_R"] = triangular.pack(parts.pop("R"), np)
    for name, a in list(parts.items()):
        if isinstance(a, dict):
            parts[name] = result(a, wanted)
        elif isinstance(a, np.ndarray) and a.dtype.kind == "f":
            parts[name] = high = a.astype(dtype)
            if name in _PAIRS[kind]:
                with np.errstate(invalid="ignore"):
                    parts[f"{name}_low"] = (a - high).astype(dtype) if dtype == np.float32 else None
    names = {role: list(map(str, own)) for role, own in names.items()}
    return named.attach(jax.device_put(fields.result(kind, parts)), names)


def _prepare_to_narrow(kind: str, parts: Record) -> None:
    """Raise unless the largest finite entry of each array keeps its digits in float32."""
    limit = accuracy.limits(np.float32, 1).largest
    if kind == "Summary":
        parts["error"] = np.asarray(np.maximum(parts["error"], accuracy.PAIR_EPS))
    for name, a in parts.items():
        size = abs(a[np.isfinite(a)] * 1.0).max(initial=0) if isinstance(a, np.ndarray) else 0
        if size and not 1 / limit < size < limit:
            raise Float64Needed(f"The {name} of this {kind} is beyond float32. Load it in float64.")


def _check(kind: str, parts: Record) -> None:
    """Raise unless the arrays fit together, so that damage shows now and not at the first use."""
    for name, shapes in _shapes(kind, parts).items():
        a = parts[name]
        if (None if a is None else a.shape) not in shapes:
            raise ValueError(f"the {name} of its {kind} has the wrong shape")
        if a is not None and a.dtype.kind != _NOT_REAL.get(name, "f"):
            raise ValueError(f"the {name} of its {kind} has the dtype {a.dtype}")
    if "status" in parts and not np.isin(parts["status"], list(Status)).all():
        raise ValueError(f"its {kind} has an unknown status")
    if "origin" in parts and not np.isin(parts["origin"], list(Origin)).all():
        raise ValueError(f"its {kind} has an unknown origin")


def _shapes(kind: str, parts: Record) -> dict[str, list[Any]]:
    """The shapes that each array may have. None stands for null."""
    if kind == "Prior":
        shape = parts["scale"].shape
        mean = [shape] if parts["scalar"] else [shape, (*shape, *parts["mean"].shape[-1:])]
        root = [None] if parts["scalar"] else [None, (*shape, shape[-1])]
        if parts.get("per_output"):
            *batch, d, k = shape
            mean, root = [shape], [None, (*batch, k, d, d)]
        return {"mean": mean, "scale": [shape], "flat": [shape], "root": root}
    if kind == "Predictive":
        batch, rows = parts["status"].shape, parts["mean"].shape
        like_y = [rows] * (rows[: len(batch)] == batch)
        return {"status": [batch], "dof": [batch]} | dict.fromkeys(
            ("mean", "scale", "latent_scale"), like_y
        )
    if kind == "RollingFit":
        rows = parts["posterior"]["status"].shape
        if (
            parts["posterior"]["kind"],
            parts["forecast"]["kind"],
            parts["forecast"]["status"].shape,
        ) != ("Posterior", "Predictive", rows):
            raise ValueError("its RollingFit lacks a posterior or a forecast for each row")
        return {"log_evidence": [rows[:-1]], "log_evidence_per_row": [rows]}
    if kind in ("Learned", "Pooled"):
        if (parts["prior"]["kind"], parts["posterior"]["kind"]) != ("Prior", "Posterior"):
            raise ValueError(f"its {kind} lacks a prior or a posterior")
        batch = parts["converged"].shape
        shapes: dict[str, list[Any]] = {n: [batch] for n in ("log_evidence", "converged", "steps")}
        d, k = parts["posterior"]["mean"].shape[-2:]
        shapes |= {"sigma_y": [batch, (*batch, k)], "noise_dof": [None, batch]}
        if parts.get("block_scales") is not None:
            blocks = parts["block_scales"].shape[len(batch) :][:1]
            shapes["block_scales"] = [(*batch, *blocks), (*batch, *blocks, k)]
        if parts.get("mean_dof") is not None:
            shapes["mean_dof"] = [(*batch, d)]
        return shapes | ({"mean_cov": [(*batch, d, d)]} if kind == "Pooled" else {})

    *axes, d, k = parts[{"Summary": "z", "Posterior": "mean"}[kind]].shape
    if not (1 <= d <= MAX_FEATURES and k):
        raise ValueError(f"its {kind} has {d:,} features and {k:,} outputs")
    one, per_output, square = tuple(axes), (*axes, k), (*axes, d, d)
    shapes = {"status": [one], "count": [one]}
    if kind == "Summary":
        if list(parts["outputs"]) not in [[k]] + [[]] * (k == 1):
            raise ValueError("the outputs of its Summary do not match z")
        shapes |= {"R": [square], "z": [(*axes, d, k)], "residual": [per_output]}
        return shapes | {"log_weight": [one], "error": [one]}
    shapes |= {name: [per_output] for name in ("rss", "magnitude", "offset")}
    if "origin" in parts:
        shapes["origin"] = [one]
    own_bases = parts["prior_scale"].ndim == len(axes) + 2
    return shapes | {
        "mean": [(*axes, d, k)],
        "sigma_y": [per_output] if own_bases else [one, per_output],
        "R": [(*parts["sigma_y"].shape, d, d)],
        "prior_scale": [one, (*axes, d), (*axes, k, d)],
        "flat": [parts["prior_scale"].shape],
        "basis": [None, (*axes, k, d, d) if own_bases else square],
        "noise_dof": [None, one],
        "log_evidence": [per_output] + [one] * (k == 1),
    }


def key_frame(record: Record) -> nw.DataFrame[Any]:
    library, by = record["library"], record["columns"]["by"]
    columns = {n: keys.from_record(record["keys"][str(i)], library, n) for i, n in enumerate(by)}
    return nw.from_dict(columns)


def group_fit(record: Record, learned: Any, frame: nw.DataFrame[Any]) -> TableFit:
    names = record["columns"]
    columns = Columns(names["y"], tuple(names["x"]), names["intercept"])
    rest = record["bare_labels"], record["rows"], record.get("cause") or ""
    return of_learned(learned, frame, columns, names["weights"], *rest)
