"""The tables that fits answer with, in the library of the table that they were given."""

from collections.abc import Sequence
from typing import Any

import narwhals as nw
import numpy as np
from jaxtyping import Bool, Int

from .._base import inputs
from .._base.status import Status, warn
from . import key_order
from . import table as tables
from .estimates import Estimates, Marginals, Means, Members, Student
from .table import Frame, NativeTable

Answer = dict[str, Any]


def population(terms: Sequence[str], means: Means, groups: int, level: float) -> Answer:
    mean, std, between, dof = map(np.array, means)
    # Where no variance exists, `std` holds the scale.
    scale = std * np.sqrt(1 - 2 / np.where(dof > 2, dof, np.inf))
    ends = Student(mean, scale, dof).ends(level)
    if groups > 1 and np.isfinite(dof).any():
        # The hyperprior understates the spread of a few groups that clearly differ. There the
        # t interval of their own spread is exact, so no integrated interval is narrower.
        t = Student(mean, between / np.sqrt(groups), np.full(len(mean), groups - 1.0)).ends(level)
        ends = {
            "lower": np.fmin(ends["lower"], t["lower"]),
            "upper": np.fmax(ends["upper"], t["upper"]),
        }
    return {"term": list(terms), "mean": mean, "std": std, **ends, "between_std": between}


def coefficients(
    terms: Sequence[str], fits: Estimates | Marginals, members: Members, level: float
) -> Answer:
    """A row for each of these members and each term."""
    weights, status = fits.marginals(members)
    w = Student(*(a.ravel() for a in weights))
    values = {"mean": w.mean, "std": w.std, "scale": w.scale, "dof": w.dof, **w.ends(level)}
    return {"term": list(terms) * len(members), **values, "status": status.ravel()}


def per_group(keys: Frame, values: Answer) -> NativeTable:
    """A table in which each row of `keys` has an equal share of the rows. It may be empty.

    A key keeps its column, in place of a value of the same name.
    """
    if not keys.columns:
        return nw.from_dict(values, backend=keys.implementation).to_native()
    values = {name: a for name, a in values.items() if name not in keys.columns}
    repeats = len(values["mean"]) // max(len(keys), 1)
    return _beside(
        nw.maybe_reset_index(keys[np.arange(len(keys)).repeat(repeats)]), values
    ).to_native()


def per_row(
    df: Frame,
    live: Bool[np.ndarray, " N"],
    values: Answer,
    nulls: Sequence[str] = (),
    keep: bool = False,
) -> NativeTable:
    """A table with the rows of `df`, and in pandas its index. `values` are for the live rows.

    The columns in `nulls` are null in every row. With `keep` it has the columns of `df` too.
    """
    names = [*df.columns, *values] if keep else list(values)
    if live.all() and not nulls:
        return _beside(df, values)[names].to_native()
    whole = {name: np.zeros(len(live), a.dtype) for name, a in values.items()}
    for name, a in values.items():
        whole[name][live] = a
    mark = nw.generate_temporary_column_name(8, names)
    shown = (nw.when(nw.col(mark) & (n not in nulls)).then(nw.col(n)).alias(n) for n in values)
    return _beside(df, whole | {mark: live}).with_columns(shown)[names].to_native()


def needing_weights(df: Frame, weights: str | None) -> tuple[str, ...]:
    """The columns that cannot be predicted, since the table lacks the fit's weights. It warns."""
    if weights is None or weights in df.columns:
        return ()
    message = (
        f"The fit was weighted, and this table has no column {weights!r}, so the noise of its rows "
        f"is unknown: std, lower and upper are null. Add {weights!r} to get them."
    )
    warn(message, UserWarning)
    return "std", "lower", "upper"


def _beside(df: Frame, values: Answer) -> Frame:
    if not df.columns:
        return nw.from_dict(values, backend=df.implementation)
    series = (nw.new_series(name, v, backend=df.implementation) for name, v in values.items())
    return df.with_columns(*series)


def fitted_groups(
    df: Frame, live: Bool[np.ndarray, " N"], keys: Frame, fits: Estimates, unseen: str
) -> Int[np.ndarray, " M"]:
    """The member for each live row. A group that was not fitted gets -1, the last."""
    inputs.one_of("unseen", unseen, "population", "raise")
    if not keys.columns:
        return np.zeros(live.sum(), int)
    groups, present = tables.groups(df, keys.columns, live)
    ids = key_order.match(present, keys)[groups]
    new = live.copy()
    new[live] = ids < 0
    if unseen == "raise":
        problem, remedy = "a group that was not fitted", 'unseen="population" predicts those.'
        tables.refuse(", ".join(keys.columns), new, problem, remedy)
    if new.any() and fits.status[-1] == Status.IMPROPER:
        message = (
            f"IMPROPER: {new.sum():,} rows are in groups that were not fitted, so their "
            "predictions are NaN. A new group needs a learned population, or a finite prior scale "
            "for every term."
        )
        warn(message)
    return ids
