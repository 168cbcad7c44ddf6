"""The tables that fits answer with, in the library of the table that they were given."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import narwhals as nw
import numpy as np
from jaxtyping import Bool, Float, Int
from scipy import special

from .._base import inputs
from .._base.status import Status, warn
from . import key_order
from . import table as tables
from .estimates import Estimates, Marginals, Means, Members, Student, checked_level
from .table import Frame, NativeTable

Answer = dict[str, Any]
Live = Bool[np.ndarray, " N"]  # the rows without a gap
Draw = Callable[[int, np.random.Generator], Float[np.ndarray, "S M"]]

_BLOCK = 2**22  # the numbers that are drawn at a time


class Draws(NamedTuple):
    """Joint draws of some rows."""

    draw: Draw
    size: int  # the numbers that one draw takes

    def parts(self, count: int, seed: int) -> Iterator[Float[np.ndarray, "S M"]]:
        rng, step = np.random.default_rng(seed), 1 + _BLOCK // self.size
        return (self.draw(min(step, count - start), rng) for start in range(0, count, step))


def of_sums(sums: Student, std: np.ndarray, level: float, signed: bool) -> Answer:
    sign = {"prob_positive": sums.prob_positive()} if signed else {}
    return {"mean": sums.mean, "std": std, **sums.ends(level), **sign}


def of_noise(sigma: float, dof: float, level: float) -> Answer:
    """The variances of a model that has no other."""
    tails = (1 + checked_level(level) * np.array([[-1], [1]])) / 2
    ends = sigma * (np.sqrt(dof / special.chdtri(dof, tails)) if dof < np.inf else tails**0)
    names = {"group": ["noise"], "term": [None], "other": [None], "estimate": np.array([sigma])}
    return names | {"lower": ends[0], "upper": ends[1], "edf": [None]}


def with_nulls(values: Answer, backend: Any) -> NativeTable:
    """A table of `variances`. A column that is all null still has its type."""
    if backend.is_pandas_like():
        return nw.from_dict(
            values | {"edf": np.array(values["edf"], float)}, backend=backend
        ).to_native()
    types = {
        name: nw.String() if name in ("group", "term", "other") else nw.Float64() for name in values
    }
    return nw.from_dict(values, types, backend=backend).to_native()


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
    repeats = len(values["lower"]) // max(len(keys), 1)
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


def needing_weights(df: Frame, weights: str | None, latent: bool = False) -> Sequence[str]:
    """The columns that cannot be predicted, since the table lacks the fit's weights. It warns."""
    if weights is None or weights in df.columns:
        return ()
    if latent:
        return ("std",)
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


def refuse_unseen(name: str, live: Bool[np.ndarray, " N"], ids: Int[np.ndarray, " M"]) -> None:
    new = live.copy()
    new[live] = ids < 0
    remedy = 'Drop those rows, or call predict with unseen="population".'
    tables.refuse(name, new, "a group that was not fitted", remedy)


def fitted_groups(
    df: Frame, live: Bool[np.ndarray, " N"], keys: Frame, fits: Estimates, unseen: str
) -> Int[np.ndarray, " M"]:
    """The member for each live row. A group that was not fitted gets -1, the last."""
    inputs.one_of("unseen", unseen, "population", "raise")
    if not keys.columns:
        return np.zeros(live.sum(), int)
    groups, present = tables.groups(df, keys.columns, live)
    ids = key_order.match(present, keys)[groups]
    if unseen == "raise":
        refuse_unseen(", ".join(keys.columns), live, ids)
    new = ids < 0
    if new.any() and fits.status[-1] == Status.IMPROPER:
        message = (
            f"IMPROPER: {new.sum():,} rows are in groups that were not fitted, so their "
            "predictions are NaN. A new group needs a learned population, or a finite prior scale "
            "for every term."
        )
        warn(message)
    return ids
