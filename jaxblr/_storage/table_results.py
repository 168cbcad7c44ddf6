"""The stored quantities of the fits of tables.

These names are in users' files: change one only with a new `VERSION` and a migration. The axes are
D terms, of which Q vary, G groups, and M members: the groups and a new one.

A table without groups has one member.

- `TableFit`: The records `design`, `options`, `prior`, `solution` and optionally `data`, and
  `mixed` or `noisy`; the `suggestions` that it prints; `keys`, a table of the groups. `formula`:
  its text with `.` written out, or a record of `Columns` or `Formulas`. `terms`: the names of the
  weights. `kinds`: pairs of a column and what it held, such as numbers or dates. `levels`: pairs of
  a factor's number and a table of its levels. `constants`: pairs of a transform's text and its
  state in formulaic, which is pairs too. A smooth's state lists for each column its `knots`, `mean`
  and `period`, and the `coefficients` of each penalised column. Those multiply how far x goes into
  each interval, its squares, its cubes, how far x is beyond each end, and 1. Its `ranges` hold the
  ends of each column in each level. A power or a reciprocal on the left side has the `sign` of its
  argument, which is 0 if it had both. The time x of an `ar1` counts (x - `origin`) / `tick` ticks,
  which are rounded within twice the `slack`, and a step has so many `ticks`.
- `Columns`: `y`, `x` and `intercept`, as given to `fit_groups`.
- `Formulas`: `text` and `sigma_formula`.
- `Options`: The arguments `by`, `pool`, `sigma_y`, `weights`, `missing`, `noise`, `cov`, `reml` and
  `integrate`. `prior` is its name, or `"given"`, or `"population"`. `varying` has a boolean for
  each term, and with `default_varying`, `update` chooses those again. With `maximised`, the
  evidence and the noise are those of the maximum. With `tuple_labels`, each label is a tuple.
- `TablePrior`: `mean`, `scale` and optionally `root`, as in a `Prior` of rank 1.
- `Data`: For each group, `R` `(G, H, D)` with H = D or Q, and `z`, `residual`, `count`,
  `log_weight`, `error` and `status` as in a summary. `shared`: the remaining rows of [X y], which
  belong to no group. `origin`: a number that was taken from y. `checksum`: a sum of hashes of the
  responses and weights.
- `Solution`: The record `estimates`; the number of `rows`, `sigma_y`, `log_evidence`, `converged`,
  and in `cause` what the rows leave open. Optionally `noise_dof`, and the records `evidence`,
  `means` and `population`, which is a `TablePrior`.
- `Evidence`: What `compare` needs, in the shape of `log_evidence`: the log evidence under `flat`
  priors of density 1, the log `peak` of the weak weights' posterior, the number of `weak` columns,
  and the `rows` less the other flat columns.
- `Means`: For each term, the population's `mean`, its `std` and `dof`, and `between_std`.
- `Estimates`: `weights`, a record of one of the next two forms. For each member, the `noise` scale,
  `dof`, `status` and a `pattern`. For each pattern, `open_directions` `(D, D)` along which the rows
  leave the weights undetermined, and the sizes of X's columns in `units`.
- `Dense`: Member m has the weights `mean[m] + root[m] t`, for a standard Student-t vector t. `mean`
  is `(M, D)` and `root` `(M, D, D)`.
- `Blocked`: Member m has the weights `mean` + v, with v = `shared_root` t. To those at the indices
  `varying` it adds `deviations[m] + through[m] t + level_root[m] t[m]`. All the t are one standard
  Student-t vector. `deviations` is `(M, Q)`, `through` `(M, Q, D)` and `level_root` `(M, Q, Q)`.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from .._base.status import Status
from .._tables import formula
from .._tables.design import Design
from .._tables.estimates import (
    Estimates,
    Linked,
    Means,
    OpenDirections,
    Separate,
)
from .._tables.evidence import WeakEvidence
from .._tables.formula import Columns, Formula
from .._tables.table_data import TableData, Triangles
from .._tables.table_fit import TableFit
from .._tables.table_priors import TablePrior
from .._tables.table_solution import TableOptions, TableSolution
from . import mixed_results, noise_results
from .keys import Table
from .schema import Array, Axes, Pairs, Part, Plain, Reading, Record, Schema, Several

TEXT, SWITCH = Plain(str), Plain(bool)


class Formulas(NamedTuple):
    text: str
    sigma_formula: str


class Source(Part):
    """A formula's text, the record of the columns that stand for one, or that of two texts."""

    def write(self, value: Formula, pickling: bool) -> str | Record:
        source = Formulas(value.text, value.sigma_formula) if value.sigma_formula else value.source
        return source if isinstance(source, str) else super().write(source, pickling)

    def read(self, stored: Any, label: str, reading: Reading) -> Formula:
        source = stored if isinstance(stored, str) else super().read(stored, label, reading)
        return formula.parse(*source) if isinstance(source, Formulas) else formula.read(source)


def _design(formula: Formula, terms: list[str], **settled: Any) -> Design:
    design = Design(formula)
    vars(design).update(settled)
    if len(design.term_of) != len(terms):
        raise ValueError("its formula does not match its terms")
    design.terms = terms
    return design


COLUMNS = Schema("Columns", Columns, {"y": TEXT, "x": Several(TEXT), "intercept": SWITCH})
FORMULAS = Schema("Formulas", Formulas, {"text": TEXT, "sigma_formula": TEXT})
OPTIONS = Schema(
    "Options",
    TableOptions,
    {
        "by": Several(TEXT),
        "pool": SWITCH,
        "varying": Several(SWITCH, "D"),
        "default_varying": SWITCH,
        "prior": Plain(str, ("weak", "flat", "learned", "given", "population")),
        "sigma_y": Plain(float, optional=True),
        "weights": Plain(str, optional=True),
        "missing": Plain(str, ("raise", "drop")),
        "noise": Plain(str, ("shared", "independent")),
        "cov": Plain(str, ("full", "diagonal")),
        "reml": SWITCH,
        "integrate": SWITCH,
        "maximised": SWITCH,
        "tuple_labels": SWITCH,
    },
)

DATA = Schema(
    "Data",
    TableData,
    {
        "R": Array("G H D", held="groups.R"),
        "z": Array("G H", held="groups.z"),
        "residual": Array("G", held="groups.residual"),
        "count": Array("G", held="groups.count"),
        "log_weight": Array("G", held="groups.log_weight"),
        "error": Array("G", held="groups.error"),
        "status": Array("G", "i", among=Status, held="groups.status"),
        "shared": Array("N D+1"),
        "checksum": Plain(int),
        "origin": Plain(float),
    },
    {"groups": Triangles},
)

TABLE_PRIOR = Schema(
    "TablePrior",
    TablePrior,
    {"mean": Array("D"), "scale": Array("D"), "root": Array("D D", optional=True)},
)

DENSE = Schema("Dense", Separate, {"mean": Array("M D"), "root": Array("M D D")})
BLOCKED = Schema(
    "Blocked",
    Linked,
    {
        "mean": Array("D"),
        "varying": Array("Q", "i", below="D"),
        "deviations": Array("M Q"),
        "level_root": Array("M Q Q"),
        "through": Array("M Q D"),
        "shared_root": Array("D D"),
    },
)
ESTIMATES = Schema(
    "Estimates",
    Estimates,
    {
        "weights": Part([DENSE, BLOCKED]),
        "noise": Array("M"),
        "dof": Array("M"),
        "status": Array("M", "i", among=Status),
        "open_directions": Array("J D D", held="open.directions"),
        "units": Array("J D", held="open.units"),
        "pattern": Array("M", "i", below="J", held="open.pattern"),
    },
    {"open": OpenDirections},
)

MEANS = Schema("Means", Means, dict.fromkeys(("mean", "std", "between_std", "dof"), Array("D")))
EVIDENCE = Schema(
    "Evidence", WeakEvidence, dict.fromkeys(("flat", "peak", "weak", "rows"), Array("E"))
)
SOLUTION = Schema(
    "Solution",
    TableSolution,
    {
        "estimates": Part([ESTIMATES]),
        "rows": Plain(float),
        "sigma_y": Array("*alone"),
        "noise_dof": Plain(float, optional=True),
        "log_evidence": Array("E"),
        "converged": SWITCH,
        "cause": TEXT,
        "evidence": Part([EVIDENCE], optional=True),
        "means": Part([MEANS], optional=True),
        "population": Part([TABLE_PRIOR], optional=True),
    },
)


def _table_axes(record: Record) -> Axes:
    by, pool = record["options"]["by"], record["options"]["pool"]
    m, d = len(record["solution"]["estimates"]["status"]), len(record["terms"])
    g, m = (m - 1, m) if by else (1, 1)
    if record.get("noisy"):  # its groups share one member
        g, m = len(record["data"]["count"]), 1
    alone = (g,) if by and not pool else ()
    return {"G": (g,), "M": (m,), "*alone": alone, "E": alone or (1,), "D+1": (d + 1,)}


def _table_fit(_suggestions: Sequence[str] | None, **parts: Any) -> TableFit:
    model = TableFit(**parts)
    vars(model)["_suggestions"] = _suggestions or ()
    if model._keys.columns != list(model._options.by):
        raise ValueError("its keys do not match its options")
    if model._options.pool and model._solution.means is None:
        raise ValueError("it lacks the means of its population")
    if model._data is None and isinstance(model._design.formula.source, str):
        raise ValueError("it lacks its data")
    if model._data is not None:
        g, h, d = model._data.groups.R.shape
        if not g or h not in (d, max(sum(model._options.varying), 1)):
            raise ValueError("its groups do not have a row for each term that varies")
    noise_results.require_consistent(model._design, model._options, model._noisy)
    if model._mixed or not model._noisy:
        mixed_results.require_consistent(model._design, model._options, model._mixed)
    return model


TABLE_FIT = Schema(
    "TableFit",
    TableFit,
    {
        "formula": Source([COLUMNS, FORMULAS], held="_design.formula"),
        "terms": Several(TEXT, "D", list, held="_design.terms"),
        "kinds": Pairs(TEXT, held="_design.kinds"),
        "levels": Pairs(Table(), held="_design.levels"),
        "constants": Pairs(Pairs(Plain(object)), held="_design.constants"),
        "options": Part([OPTIONS], held="_options"),
        "keys": Table("G", held="_keys"),
        "data": Part([DATA], held="_data", optional=True),
        "prior": Part([TABLE_PRIOR], held="_prior"),
        "solution": Part([SOLUTION], held="_solution"),
        "mixed": Part([mixed_results.MIXED], held="_mixed", optional=True),
        "noisy": Part([noise_results.NOISY], held="_noisy", optional=True),
        "suggestions": Several(TEXT, held="_suggestions", optional=True),
    },
    {"": _table_fit, "_design": _design},
    _table_axes,
)
