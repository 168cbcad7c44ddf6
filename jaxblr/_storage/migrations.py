"""From the records of each earlier version to those of the next. `unversioned` leads to version 2.

A step hands on or refuses every field that it does not know, so that none is ever dropped.

Each version is read as the next in this way:

- Pickles of 0.1.0, and Flax checkpoints: They hold a result's leaves by position, which are given
  the names of version 2.
- Version 1: A prior is flat where its scale is infinite. A summary's `error` is 2⁻⁴⁶ in float32 and
  0 in float64, and a posterior's `offset` is half its `log_weight`.
- Version 2: The booleans `flat` become infinite scales, `scalar` and `per_output` become `rank`,
  and `integrated` an `origin` of 2. A table's fit gets the `Dense` form. A `GroupFit` becomes a
  `TableFit` without `data`, since it kept none.
"""

import datetime
from typing import Any

import jax
import narwhals as nw
import numpy as np

from .._model import accuracy
from .._model.posterior import Origin
from .._model.summary import Summary
from .._tables import estimates, table_data
from .._tables.fit_groups import of_learned
from .._tables.formula import Columns
from . import keys
from .results import POOLED, SUMMARY
from .schema import VERSION, LaterRelease, Reading, Record, refuse_unknown
from .table_results import DATA, ESTIMATES, TABLE_FIT
from .unversioned import filled

# For a kind with a basis: the field that is infinite where a column is flat, and that of the root.
_BASES = {"Prior": ("scale", "root"), "Posterior": ("prior_scale", "basis")}
_NESTED = "prior", "posterior", "forecast", "learned"
_CONSTANTS = "center scale ddof alpha norms2 knots lower_bound upper_bound constraints cyclic"


def require_readable(version: int) -> None:
    if version > VERSION:
        raise LaterRelease(f"This has format version {version}")


def current(record: Record, version: int) -> Record:
    """A record, or the leaves of a pytree, as today's version has them."""
    for step in (_from_version_1, _from_version_2)[version - 1 :]:
        record = step(record)
    return record


def current_estimator(state: Record) -> Record:
    # An estimator that was stored before these options existed goes on as it began.
    state = {"integrate": False, "standardize": False, "tails": "normal", "_names": {}, **state}
    if "sigma_y_" in state:
        state.setdefault("tail_dof_", np.full(np.shape(state["sigma_y_"]), np.inf)[()])
    require_readable(version := state.pop("_version", 1))
    if version < 3 and "_seen" in state:
        data, origin, heaviest = state["_seen"]
        rows = {"summary": data} if isinstance(data, Summary) else {"X": data[0], "Y": data[1]}
        state["_seen"] = rows | {"origin": origin, "heaviest": heaviest}
    return state


def _from_version_1(record: Record) -> Record:
    kind = record["kind"]
    new: Record = record | {
        name: _from_version_1(record[name]) for name in _NESTED if name in record
    }
    if kind in _BASES:
        new["flat"] = np.asarray(new[_BASES[kind][0]] == np.inf)
    if kind == "Summary":
        error = accuracy.PAIR_EPS if new["dtype"] == "float32" else 0.0
        new["error"] = np.full(new["count"].shape, error)
    if kind == "Posterior":
        new["offset"] = new.pop("log_weight")[..., None] / 2 + np.zeros(new["rss"].shape[-1:])
        new["integrated"] = False
    if kind == "GroupFit":
        places = map(str, range(len(new["columns"]["by"])))
        columns = {i: column_from_version_1(new["keys"][i], new["library"]) for i in places}
        new["keys"] = new["keys"] | columns
    return new


def column_from_version_1(record: Record, library: Any) -> Record:
    if record["type"] not in ("json", "date", "time"):
        return record
    refuse_unknown(record, ("type", "values", "zone"), "column")
    values, dtype = record["values"], None
    if record["type"] == "date":
        values = list(map(datetime.date.fromisoformat, values))
    elif record["type"] == "json" and all(type(v) is int and 0 <= v < 2**64 for v in values):
        dtype = nw.UInt64() if max(values, default=0) >= 2**63 else None
    column = nw.new_series("key", values, dtype, backend=library)
    if zone := record.get("zone"):
        column = column.dt.replace_time_zone("UTC").dt.convert_time_zone(zone)
    return keys.to_record(column)


def _from_version_2(record: Record) -> Record:
    tables = {"GroupFit": _group_fit, "TableFit": _table_fit, "RollingTableFit": _rolling_table_fit}
    return tables.get(record["kind"], _pytree)(record)


def _pytree(record: Record) -> Record:
    """Of a file, which has a `dtype`, or of a pickle."""
    kind, in_file = record["kind"], "dtype" in record
    new: Record = record | {
        name: _pytree(record[name]) for name in _NESTED if in_file and name in record
    }
    if kind in _BASES and in_file:
        (name, root), flat = _BASES[kind], new.pop("flat")
        infinite = new[name] == np.inf
        if flat.shape != infinite.shape or (new[root] is None and (flat != infinite).any()):
            raise ValueError(f"the flat columns of its {kind} do not match its scales")
        new[name] = np.where(flat, np.inf, np.where(infinite, 1, new[name]))
    if kind == "Prior":
        outputs = new.pop("per_output", None) or (in_file and new["mean"].ndim > new["scale"].ndim)
        new["rank"] = 0 if new.pop("scalar") else 2 if outputs else 1
    if kind == "Summary" and not in_file and "copies" not in new:
        new["copies"] = filled(new["status"], 1)
    if kind == "Posterior" and "origin" not in new:
        origin = Origin.OPAQUE if new.pop("integrated") else Origin.FIT
        new["origin"] = filled(new["status"], int(origin))
        if new["noise_dof"] is None:
            new["noise_dof"] = filled(new["count"], np.inf)
    if kind == "Predictive":
        new.pop("gaussian", None)  # its dof says as much
    return new


def _picked(record: Record, names: str, what: str) -> list[Any]:
    refuse_unknown(record, names.split(), what)
    return [record.get(name) for name in names.split()]


def _group_fit(record: Record) -> Record:
    fields = "kind learned columns keys key_table library bare_labels rows cause"
    _, learned, names, columns, table, library, bare, rows, cause = _picked(record, fields, "fit")
    y, x, by, weights, intercept = _picked(names, "y x by weights intercept", "list of columns")
    stored = {"table": table}
    if table is None:
        in_order = _picked(columns, " ".join(map(str, range(len(by)))), "list of keys")
        stored = {"library": library, "names": by, "columns": in_order}
    frame = keys.Table().read(stored, "its keys", Reading())
    with jax.enable_x64(True):
        if isinstance(learned, dict):
            learned = POOLED.from_record(_pytree(learned), Reading(np.dtype(np.float64)))
        source = Columns(y, tuple(x), intercept)
        model = of_learned(learned, frame, source, weights, bare, rows, cause or "")
    return TABLE_FIT.record(model, pickling=True)


def _estimates(record: Record) -> Record:
    fields = _picked(record, "mean root noise dof status open units", "record of estimates")
    return ESTIMATES.record(estimates.of_roots(*fields), pickling=True)


def _table_fit(record: Record) -> Record:
    new, solution = dict(record), dict(record["solution"])
    for _, state in new["constants"]:
        refuse_unknown(state, _CONSTANTS.split(), "transform")
    new["constants"] = [[text, list(state.items())] for text, state in new["constants"]]

    options = {"integrate": True, "maximised": False, "tuple_labels": False, **new["options"]}
    options.setdefault("default_varying", all(options["varying"]))
    if options["noise"] == "per_group":  # the stored answers stay, and more rows get its successor
        options["noise"] = "independent"

    with jax.enable_x64(True):
        summaries = SUMMARY.from_record(_pytree(new.pop("summaries")), Reading())
        groups = table_data.triangles_of(jax.device_get(summaries))
    shared = np.zeros((0, len(new["terms"]) + 1))
    data = table_data.TableData(groups, shared, new.pop("checksum"), new.pop("origin", None) or 0.0)

    solution |= {"estimates": _estimates(solution["estimates"]), "rows": float(groups.count.sum())}
    population, dof = solution.pop("population"), solution.pop("mean_dof", None)
    if population is not None:
        means = dict(zip(("mean", "std", "between_std"), population, strict=True))
        dof = np.full(population.shape[1:], np.inf) if dof is None else dof
        solution["means"] = {"kind": "Means", **means, "dof": dof}
    if evidence := solution.get("evidence"):
        solution["evidence"] = {"kind": "Evidence", **evidence, "weak": evidence["weak"] * 1.0}
    return new | {
        "options": {"kind": "Options", **options},
        "data": DATA.record(data, pickling=True),
        "prior": {"kind": "TablePrior", **new["prior"]},
        "solution": {"kind": "Solution", **solution},
    }


def _rolling_table_fit(record: Record) -> Record:
    return record | {
        "keys": {"table": record["keys"]},
        "fits": _estimates(record["fits"]),
        "forecast": {"kind": "Forecast", **record["forecast"]},
    }
