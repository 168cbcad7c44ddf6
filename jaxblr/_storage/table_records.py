"""The records of the fits of formulas, for files and pickles. `docs/files.md` describes them."""

from collections.abc import Callable
from typing import Any

import jax
import narwhals as nw
import numpy as np

from .._tables import formula
from .._tables.design import Design
from .._tables.estimates import (
    Estimates,
    Forecast,
    Linked,
    Means,
    OpenDirections,
    Separate,
    Student,
    of_roots,
)
from .._tables.evidence import Evidence
from .._tables.formula import Columns
from .._tables.rolling_table import RollingTableFit
from .._tables.table import Frame
from .._tables.table_data import TableData, Triangles, triangles_of
from .._tables.table_fit import TableFit
from .._tables.table_priors import TablePrior
from .._tables.table_solution import TableOptions, TableSolution
from . import keys, records
from .records import Record


def of_frame(df: Frame) -> Record:
    columns = [keys.to_record(column) for column in df.iter_columns()]
    return {"library": str(df.implementation), "names": df.columns, "columns": columns}


def _frame(record: Record) -> Frame:
    if "table" in record:  # only a pickle can hold one
        return nw.from_native(record["table"])
    library, columns = record["library"], zip(record["names"], record["columns"], strict=True)
    found = {name: keys.from_record(column, library, name) for name, column in columns}
    return nw.from_dict(found, backend=None if found else library)


_TUPLES: dict[str, Any] = {
    c.__name__: c
    for c in (
        *(Columns, TableOptions, TableSolution, Evidence, TablePrior, TableData, Triangles),
        *(Estimates, Separate, Linked, OpenDirections, Means),
    )
}


def _shapes(value: Any) -> str:
    return str([a.shape for a in value if isinstance(a, np.ndarray) and a.ndim])


def _plain(value: Any) -> Any:
    if hasattr(value, "_asdict"):
        parts = {name: _plain(part) for name, part in value._asdict().items()}
        return {"tuple": [type(value).__name__, _shapes(value)], **parts}
    return list(value) if isinstance(value, tuple) else value


def _typed(value: Any) -> Any:
    if isinstance(value, dict):
        kind, shapes = value["tuple"]
        typed = _TUPLES[kind](**{n: _typed(part) for n, part in value.items() if n != "tuple"})
        if _shapes(typed) != shapes:
            raise ValueError(f"the arrays of its {kind} do not match")
        return typed
    return tuple(value) if isinstance(value, list) else value


def of(model: TableFit, frame: Callable[[Frame], Record] = of_frame) -> Record:
    design = model._design
    return {
        "kind": "TableFit",
        "formula": _plain(design.formula.source),
        "terms": design.terms,
        "kinds": [list(item) for item in design.kinds.items()],
        "levels": [[i, frame(levels)] for i, levels in design.levels.items()],
        "constants": [list(item) for item in design.constants.items()],
        "keys": frame(model._keys),
        **{n: _plain(getattr(model, f"_{n}")) for n in ("options", "data", "prior", "solution")},
    }


def table_fit(record: Record) -> TableFit:
    design = Design(formula.read(_typed(record["formula"])))
    design.kinds, design.constants = dict(record["kinds"]), dict(record["constants"])
    design.levels = {i: _frame(levels) for i, levels in record["levels"]}
    if len(design.term_of) != len(record["terms"]):
        raise ValueError("its formula, keys and arrays do not match")
    design.terms, labels = list(record["terms"]), _frame(record["keys"])
    if "data" in record:
        options, *rest = (_typed(record[n]) for n in ("options", "data", "prior", "solution"))
        members = len(labels) + 1 if options.by else 1
        if rest[1] is None or len(rest[2].estimates.dof) != members:
            raise ValueError("its keys and arrays do not match")
        if rest[0] is None and not options.maximised:
            raise ValueError("it lacks its data")
        return TableFit(design, options, labels, *rest)

    given = {"default_varying": all(record["options"]["varying"])} | record["options"]
    options = TableOptions(**given)
    options = options._replace(by=tuple(options.by), varying=tuple(options.varying))
    if options.noise == "per_group":  # the stored answers stay, and more rows get its successor
        options = options._replace(noise="independent")
    with jax.enable_x64(True):
        groups = triangles_of(records.result(record["summaries"], "float64"))
    shared, origin = np.zeros((0, len(design.terms) + 1)), float(record.get("origin", 0))
    data, old = TableData(groups, shared, int(record["checksum"]), origin), record["solution"]
    means, dof, parts = old["population"], old.get("mean_dof"), old.get("evidence")
    if means is not None:
        means = Means._make([*means, np.full(len(design.terms), np.inf) if dof is None else dof])
    solution = TableSolution(
        of_roots(**old["estimates"]),
        float(groups.count.sum()),
        old["sigma_y"],
        old["log_evidence"],
        old["converged"],
        old["cause"],
        parts and Evidence(**parts),
        means,
    )
    return TableFit(design, options, labels, data, TablePrior(**record["prior"]), solution)


def of_rolling(fit: RollingTableFit) -> Record:
    """For pickles alone: the keys stay a table, with their gaps and their index."""
    (observed, latent, status), table = fit._forecast, fit._keys.to_native()
    forecast = observed._asdict() | {"latent_scale": latent.scale, "status": status}
    parts = {"fits": _plain(fit._fits), "fit_of": fit._fit_of, "predicted": fit._predicted}
    return {
        "kind": "RollingTableFit",
        "terms": fit._terms,
        "keys": table,
        "forecast": forecast,
        **parts,
    }


def rolling_fit(record: Record) -> RollingTableFit:
    parts: Any = record["forecast"]
    new, latent = (
        Student(parts["mean"], parts[name], parts["dof"]) for name in ("scale", "latent_scale")
    )
    rest = record["fit_of"], Forecast(new, latent, parts["status"]), record["predicted"]
    return RollingTableFit(
        record["terms"],
        nw.from_native(record["keys"]),
        _typed(record["fits"]) if "tuple" in record["fits"] else of_roots(**record["fits"]),
        *rest,
    )
