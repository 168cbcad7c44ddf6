"""Times as numbers of steps, in which monthly dates are evenly spaced."""

from typing import NamedTuple

import narwhals as nw
import numpy as np
from jaxtyping import Float

from . import cells, key_order
from . import table as tables
from .key_order import Column

Times = Float[np.ndarray, " M"]

_MONTH = 365.2425 / 12  # days
_UNITS = {"year": 12 * _MONTH, "month": _MONTH, "day": 1, "hour": 1 / 24}
_UNITS |= {"minute": 1 / 1440, "second": 1 / 86_400}
# The share of a tick by which a time may miss it. That takes in the lengths of months, their last
# working days, summer time, and decimals that were rounded.
_MONTH_SLACK, _DAY_SLACK, _DECIMAL_SLACK = 0.15, 0.05, 0.1


class Clock(NamedTuple):
    """A step is the longest time of which all gaps are multiples, or else 1, or a day."""

    origin: float
    tick: float
    slack: float
    ticks: float  # in one step

    @classmethod
    def of(cls, times: Times, dated: bool, name: str) -> "Clock":
        times = times if (times[1:] > times[:-1]).all() else np.unique(times)
        if not dated:
            _require_no_digits(name, times)
        gaps, since = np.diff(times), times - times[0]
        if not len(gaps):
            return cls(float(times[0]), 1.0, 0.0, 1.0)
        least, grids = gaps.min(), list[tuple[float, float]]()
        # Rows that are exactly 28 or 30 days apart are not monthly.
        if dated and not (least < 300 and len(gaps) > 1 and (gaps == least).all()):
            grids += [(_MONTH, _MONTH_SLACK), (1.0, _DAY_SLACK)]
        if (since == since.round()).all() and since[-1] < 2**53:
            grids.append((1.0, 0.0))
        counts = (gaps / gaps[gaps < 1.5 * least].mean()).round().sum()
        for tick, slack in [*grids, (since[-1] / counts, _DECIMAL_SLACK)]:
            if least > tick / 2 and (clock := _on_grid(times, tick, slack)):
                return clock
        return cls(float(times[0]), 1.0, 0.0, 1.0)

    def in_words(self, dated: bool) -> str:
        """How long a step lasts."""
        length = self.tick * self.ticks
        if not dated:
            return f"{length:g}"
        counts = {unit: length / days for unit, days in _UNITS.items()}
        whole = (unit for unit, n in counts.items() if n > 0.5 and np.isclose(n, round(n), 1e-6))
        unit = next(whole, "second")
        return f"{counts[unit]:g} {unit}{'' if np.isclose(counts[unit], 1) else 's'}"

    def steps(self, times: Times) -> Times:
        ticks = (times - self.origin) / self.tick
        if self.slack:
            ticks = np.where(abs(ticks - ticks.round()) <= 2 * self.slack, ticks.round(), ticks)
        return ticks / self.ticks


def _on_grid(times: Times, tick: float, slack: float) -> Clock | None:
    ticks = (times - times[0]) / tick
    misses = ticks - ticks.round()
    gaps = np.diff(ticks.round())
    if np.ptp(misses) > 2 * slack or gaps.max() > 2**53 or gaps.min() < 1:
        return None
    common = 1 if gaps.min() == 1 else np.gcd.reduce(gaps.astype(np.int64))
    return Clock(float(times[0]), float(tick), slack, float(common))


def _require_no_digits(name: str, times: Times) -> None:
    """202012 and 202101 would be 89 steps apart."""
    for unit, digits, most in (100, "%Y%m", 12), (10_000, "%Y%m%d", 31):
        years = 1700 * unit < times[0] and times[-1] < 2200 * unit
        if years and np.ptp(times // 100) and np.isin(times % 100, np.arange(most) + 1).all():
            raise ValueError(
                f"{name} looks like dates written as digits, such as {times[0]:.0f}, which are "
                f"not evenly spaced. Convert it to dates, with the format {digits!r}."
            )


def read(column: Column) -> tuple[Times, bool]:
    """A column without gaps as numbers, and whether those are days."""
    column = checked(column)
    ticks = None if cells.kind(column) == "numbers" else key_order.ticks(column)
    return finite(column.name, ticks.days() if ticks else tables.numbers(column)), bool(ticks)


def checked(column: Column) -> Column:
    """A period of pandas stands for its start."""
    if not column.dtype.is_numeric() and isinstance(column[0], cells.pandas().Period):
        starts = cells.pandas().PeriodIndex(column.to_list()).to_timestamp()
        return nw.from_native(starts.to_series(name=column.name), series_only=True)
    if not cells.counts_as_numbers(column, 0):
        raise TypeError(
            f"Column {column.name!r} must hold times, but has values such as {column[0]!r}. "
            "Convert it to dates, or to numbers."
        )
    return column


def finite(name: str, times: Times) -> Times:
    tables.refuse(name, ~np.isfinite(times), "infinite", "Mend or drop those rows.")
    return times
