"""The records of the fits of formulas, for files and pickles. `docs/files.md` describes them."""

from collections.abc import Callable
from typing import Any

import jax
import narwhals as nw
import numpy as np

from .._tables import formula
from .._tables.design import Design
from .._tables.estimates import Estimates, Forecast, Student
from .._tables.evidence import Evidence
from .._tables.rolling_table import RollingTableFit
from .._tables.table import Frame
from .._tables.table_data import Data
from .._tables.table_fit import TableFit
from .._tables.table_priors import TablePrior
from .._tables.table_solution import Options, Solution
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


def of(model: TableFit, frame: Callable[[Frame], Record] = of_frame) -> Record:
    design, solution = model._design, model._solution
    answers = solution._asdict() | {"estimates": solution.estimates._asdict()}
    answers["evidence"] = solution.evidence and solution.evidence._asdict()
    if solution.population is not None:
        answers |= {"population": solution.population[:3], "mean_dof": solution.population[3]}
    return {
        "kind": "TableFit",
        "formula": design.formula.text,
        "terms": design.terms,
        "kinds": [list(item) for item in design.kinds.items()],
        "levels": [[i, frame(levels)] for i, levels in design.levels.items()],
        "constants": [list(item) for item in design.constants.items()],
        "options": model._options._asdict(),
        "keys": frame(model._data.keys),
        "summaries": records.of(model._data.summaries),
        "checksum": model._data.checksum,
        "origin": model._data.origin,
        "prior": model._prior._asdict(),
        "solution": answers,
    }


def table_fit(record: Record) -> TableFit:
    design = Design(formula.parse(record["formula"]))
    design.kinds, design.constants = dict(record["kinds"]), dict(record["constants"])
    design.levels = {i: _frame(levels) for i, levels in record["levels"]}
    options = Options(**{"default_varying": all(record["options"]["varying"])} | record["options"])
    options = options._replace(by=tuple(options.by), varying=tuple(options.varying))
    if options.noise == "per_group":  # the stored answers stay, and more rows get its successor
        options = options._replace(noise="independent")
    with jax.enable_x64(True):
        summaries = jax.tree.map(np.asarray, records.result(record["summaries"], "float64"))
    origin = float(record.get("origin", 0))
    data = Data(_frame(record["keys"]), summaries, int(record["checksum"]), origin)
    found, prior = Estimates(**record["solution"]["estimates"]), TablePrior(**record["prior"])
    parts = record["solution"].get("evidence")
    answers = record["solution"] | {"estimates": found, "evidence": parts and Evidence(**parts)}
    dof = answers.pop("mean_dof", None)
    if (population := answers["population"]) is not None:
        dof = np.full(np.shape(population)[1:], np.inf) if dof is None else dof
        answers["population"] = np.vstack([population, dof])
    solution = Solution(**answers)

    g, d = len(data.keys) if options.by else 1, len(record["terms"])
    m = g + bool(options.by)
    expected = [(m, d), (m, d, d), (m,), (m,), (m,), (m, d), (m, d), (d,), (d,), (g, d, d), (d,)]
    shapes = [np.shape(a) for a in (*found, *prior[:2], data.R, options.varying)]
    each = (g,) if options.by and not options.pool else ()
    expected += [() if prior.root is None else (d, d), (4, d) if options.pool else ()]
    expected += [each or (1,), each]
    rest: Any = prior.root, solution.population, solution.log_evidence, solution.sigma_y
    shapes += map(np.shape, rest)
    shapes += map(np.shape, solution.evidence or ())
    expected += [each or (1,) for _ in solution.evidence or ()]
    if shapes != expected or len(design.term_of) != d or data.keys.columns != list(options.by):
        raise ValueError("its formula, keys and arrays do not match")
    design.terms = list(record["terms"])
    return TableFit(design, options, data, prior, solution)


def of_rolling(fit: RollingTableFit) -> Record:
    """For pickles alone: the keys stay a table, with their gaps and their index."""
    (observed, latent, status), table = fit._forecast, fit._keys.to_native()
    forecast = observed._asdict() | {"latent_scale": latent.scale, "status": status}
    parts = {"fits": fit._fits._asdict(), "fit_of": fit._fit_of, "predicted": fit._predicted}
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
        record["terms"], nw.from_native(record["keys"]), Estimates(**record["fits"]), *rest
    )
