"""What a table's fit keeps of the drifts that it learned, and how it shows them."""

from collections.abc import Sequence
from typing import NamedTuple

import narwhals as nw
import numpy as np
from jaxtyping import Float, Int
from scipy import interpolate, special

from . import answers, clock, report
from .answers import Answer
from .drift_fits import NORMALS, Mixtures
from .estimates import checked_level
from .key_order import Column
from .table import Frame, NativeTable


class Drifts(NamedTuple):
    """The SDs of each series are those of its noise, and of each term's step. NaN is unknown."""

    smoothed: Mixtures
    sds: Float[np.ndarray, "G 1+D"]
    quantiles: Float[np.ndarray, "G 1+D Q"]  # of their posterior, at `NORMALS`
    rows: Int[np.ndarray, " G"]  # a row of each series in the table
    step: str  # how long it lasts, in words

    def table(self, terms: Sequence[str], keys: Frame, level: float) -> NativeTable:
        """`keys` has the columns `by`, for each row of the table."""
        values = self._values(terms, level)
        table = nw.from_native(answers.with_nulls(values, keys.implementation), eager_only=True)
        if not keys.columns:
            return table.to_native()
        keys = nw.maybe_reset_index(keys[self.rows.repeat(1 + len(terms))])
        return keys.with_columns(*(table[n] for n in values if n not in keys.columns)).to_native()

    def _values(self, terms: Sequence[str], level: float) -> Answer:
        z, known = special.ndtri((1 + checked_level(level)) / 2), self.quantiles[..., :1] > 0
        logs = np.log(np.where(known, self.quantiles, 1))
        ends = np.exp(interpolate.make_interp_spline(NORMALS, logs, 1, axis=2)([-z, z]))
        ends = np.where(known, ends, self.quantiles[..., :1])
        numbers = (np.roll(a, -1, axis=1).ravel() for a in (self.sds, ends[..., 0], ends[..., 1]))
        nulls = [None] * self.sds.size
        return {
            "group": [*["drift"] * len(terms), "noise"] * len(self.sds),
            "term": [*terms, None] * len(self.sds),
            "other": nulls,
            **dict(zip(("estimate", "lower", "upper"), numbers)),
            "edf": nulls,
        }

    def describe(self, terms: Sequence[str]) -> report.Report:
        (table,) = report.of_variances(
            self._replace(sds=self.sds[:1], quantiles=self.quantiles[:1])._values(terms, 0.95)
        )
        note = "SDs, with 95% intervals"
        if len(self.sds) > 1:
            known = [a[~np.isnan(a)] for a in np.roll(self.sds, -1, axis=1).T]
            quartiles = [np.percentile(a if len(a) else np.nan, [25, 50, 75]) for a in known]
            table = {
                "SD": table["SD"],
                **dict(zip(["25%", "median", "75%"], np.transpose(quartiles))),
            }
            note = f"Quartiles of the SDs of {len(self.sds):,} series"
        return [
            table,
            f"{note}. A drift's is that of a step of {self.step}. They were learned from all the "
            "rows, so the forecasts are not strictly out of sample.",
        ]


def read_times(column: Column) -> tuple[Float[np.ndarray, " T"], str]:
    """The times as numbers of steps, and how long a step lasts."""
    times, dated = clock.read(column)
    found = clock.Clock.of(times, dated, column.name)
    unit = "" if dated else f" in {column.name!r}"
    return found.steps(times), found.in_words(dated) + unit
