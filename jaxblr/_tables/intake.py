"""How a fit, or an update, takes its options and its rows."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
from jaxtyping import Bool

from .._base import inputs
from . import cells, expressions, table_data, variances
from . import table as tables
from .design import Design
from .table import Frame, NativeTable
from .table_data import TableData
from .table_solution import TableOptions

# The names of the answers' columns. A key of `fit_groups` displaces one that is not essential.
ESSENTIAL = {"term", "mean", "std", "lower", "upper", "status"}
RESERVED = ESSENTIAL | {"scale", "dof", "prob_positive"}


def require_free(names: Collection[str], taken: set[str] = RESERVED) -> None:
    if clashes := taken.intersection(names):
        raise ValueError(f"The results use the name {clashes.pop()!r}. Rename that column.")


def require_pooling(cov: str, noise: str) -> None:
    inputs.one_of("cov", cov, "full", "diagonal")
    inputs.one_of("noise", noise, "shared", "independent")


def marks(design: Design, varying: str | Sequence[str] | None) -> tuple[bool, ...]:
    """Which columns `varying` names. None names all."""
    named = np.full(len(design.terms), varying is None)
    for term in () if varying is None else tables.names("varying", varying):
        named |= design.select("varying", term)
    return tuple(named.tolist())


def frame(
    table: NativeTable, design: Design, keys: Mapping[str, Any], weights: str | None, *others: str
) -> Frame:
    """The columns that a fit reads. `keys` has the known keys of each column in `by`."""
    if not isinstance(weights, str | None):
        raise TypeError(f"weights must be the name of a column, got {type(weights).__name__}.")
    used = expressions.columns(*design.formula.expressions)
    df = tables.frame(table, [*used, *keys, *others, *filter(None, [weights])])
    return design.cleaned(df, keys, weights)


def complete(df: Frame, by: Sequence[str], missing: str) -> Bool[np.ndarray, " N"]:
    """Which rows a fit can use."""
    for name in (name for name in by if cells.is_text(df[name])):
        keys = cells.distinct(df[name])
        cells.require_no_padded_twins(name, keys)
        # Another reader of the same file would drop such a group's rows, and raise no error.
        if missing == "drop":
            remedy = 'If it is a key, drop the gaps before the fit, and not by missing="drop".'
            cells.require_no_gap_marks(name, keys, remedy)
    return tables.complete(df, missing)


def with_varying(options: TableOptions, data: TableData, design: Design) -> TableOptions:
    """With the columns that these rows let vary, unless the user named them."""
    if not (options.pool and options.default_varying):
        return options
    marked = variances.varying(data.groups.R, design.intercept)
    return options._replace(varying=tuple(marked.tolist()))


def by_group(options: TableOptions, whole: bool) -> table_data.Varying:
    """The columns for which each group keeps a row. Learning needs at least one."""
    if whole:
        return np.arange(len(options.varying))
    return np.flatnonzero(options.varying) if any(options.varying) else np.zeros(1, int)


def first_data(
    design: Design, options: TableOptions, df: Frame, live: Bool[np.ndarray, " N"]
) -> tuple[Frame, TableData]:
    """The keys and the data of a new fit."""
    # A group needs its whole triangle if it has its own noise, or if more rows may make more vary.
    whole = not options.pool or options.noise != "shared" or options.default_varying
    varying = by_group(options, whole)
    # A given population is of the weights themselves, and not of their distance from an origin.
    origin = 0.0 if options.prior == "population" else design.origin(df, np.flatnonzero(live))
    return table_data.read(design, df, live, options.by, options.weights, varying, origin)
