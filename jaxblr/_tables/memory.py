"""What each fit of a table through time remembers: a window, or a halflife."""

import datetime
import numbers
import re
from fractions import Fraction
from typing import Any, NamedTuple

import narwhals as nw
import numpy as np
from jaxtyping import Float, Int

from .._base import inputs
from . import cells, key_order
from .cells import pandas
from .key_order import Column, Ticks

Span = float | str | datetime.timedelta | np.timedelta64

_DAY = 86_400 * 10**9
_AMOUNT = r"\d+(?:\.\d+)?"
_ISO = re.compile(rf"P(?P<date>(?:{_AMOUNT}[YMWD])*)(?:T(?P<time>(?:{_AMOUNT}[HMS])+))?")
# The months and the days in each unit of the calendar.
_UNITS = {
    r"y|yrs?|years?": (12, 0),
    r"q|quarters?": (3, 0),
    r"mo|months?": (1, 0),
    r"w|weeks?": (0, 7),
    r"d|days?": (0, 1),
}


class Duration(NamedTuple):
    months: int
    days: int
    nanoseconds: int


def remembered(
    times: Column,
    series: Int[np.ndarray, " T"],
    time: Int[np.ndarray, " N"],
    window: Any,
    halflife: Any,
) -> tuple[Float[np.ndarray, " N"] | None, Int[np.ndarray, " N"] | None]:
    """For each row in order, its discount of the earlier rows or else the first of its window.

    `times` and `series` are those of each distinct time, and `time` numbers each row's. Rows that
    tie are treated alike, so their order in the table does not matter.
    """
    counts = np.bincount(time)
    rows, begins = np.arange(len(time)), counts.cumsum() - counts  # the first row of each time
    first = np.maximum.accumulate(np.where(np.diff(series, prepend=-1), begins, 0))[time]
    last = (begins + counts - 1)[time]  # of the rows that tie with each
    if _is_duration(window):
        span, ticks = _duration("window", window), _ticks("window", times)
        distinct, ranks = np.unique(ticks.counts, return_inverse=True)
        distinct = distinct.astype(np.int64)
        oldest = np.searchsorted(
            distinct, _before(ticks._replace(counts=distinct), times, span), "right"
        )
        # One search over the ranks of the times serves all the series.
        offset = series * len(distinct)
        starts = np.searchsorted((offset + ranks)[time], offset + np.minimum(oldest[ranks], ranks))
        return None, np.maximum.accumulate(starts)[time]
    if window is not None:
        oldest = np.maximum(last + 1 - min(inputs.integer("window", window, 1), len(time)), first)
        return None, begins[time[oldest]]

    if halflife is None:
        return np.where(rows > first, 1.0, 0.0), None
    if _is_duration(halflife):
        clock, halflife = _clock(_ticks("halflife", times), times, _duration("halflife", halflife))
        clock = clock[time]
    elif isinstance(halflife, numbers.Real) and float(halflife) > 0:
        clock = last
    else:
        raise ValueError(
            f"halflife must be a positive number of rows or a duration, got {halflife!r}."
        )
    elapsed = np.diff(clock, prepend=clock[0]).clip(0)
    return np.where(rows > first, 0.5 ** (elapsed / halflife), 0.0), None


def require_one_zone(times: Column, window: Any, halflife: Any) -> None:
    """Offsets from UTC that change do not say where the calendar's days begin."""
    name, span = ("window", window) if halflife is None else ("halflife", halflife)
    if _is_duration(span) and any(_duration(name, span)[:2]) and len(cells.offsets(times)) > 1:
        raise ValueError(
            f"Column {times.name!r} has several offsets from UTC, so the days of {name} are "
            f"unclear. Convert it to times in one named zone, or give {name} in hours."
        )


def _is_duration(span: Any) -> bool:
    return isinstance(span, str | datetime.timedelta | np.timedelta64 | pandas().DateOffset)


def _ticks(name: str, times: Column) -> Ticks:
    if (ticks := key_order.ticks(times)) is None:
        raise TypeError(
            f"{name} is a duration, but column {times.name!r} has the type {times.dtype}. "
            f"Convert it to dates, or give {name} as a number of rows."
        )
    # pandas has no unit of days, and a span of hours needs none finer than seconds.
    return Ticks(ticks.kind, ticks.counts * np.int64(86_400), "s") if ticks.unit == "D" else ticks


def _before(ticks: Ticks, times: Column, span: Duration) -> Int[np.ndarray, " T"]:
    """Each time less the span, rounded down to a tick."""
    counts, fixed, zone = ticks.counts, span.nanoseconds, _zone(times)
    if span.months or (span.days and zone):
        step = pandas().DateOffset(months=span.months, days=span.days)
        wall = _on_the_wall(ticks, times)
        earlier = wall - step
        if span.months and not span.days:
            # In monthly rows that are dated at the month's end, 30 April follows 31 March.
            monthly = np.logical_and.accumulate(wall.is_month_end)
            earlier = earlier.where(~monthly, earlier + pandas().offsets.MonthEnd(0))
        if zone:  # of an hour that came twice, the later one is taken
            standard = np.zeros(len(earlier), bool)
            earlier = earlier.tz_localize(zone, ambiguous=standard, nonexistent="shift_forward")
        counts = earlier.as_unit(ticks.unit).asi8
    else:
        fixed += span.days * _DAY
    longest = max(int(counts[-1]) - int(ticks.counts[0]) + 1, 0)
    return counts - min(-(-fixed // ticks.nanoseconds), longest)


def _clock(ticks: Ticks, times: Column, span: Duration) -> tuple[np.ndarray, float]:
    """The times and the span, in a unit in which the span has one length."""
    if span.months:
        if span.days or span.nanoseconds:
            raise ValueError("halflife must be in months or in shorter units, but not in both.")
        wall = _on_the_wall(ticks, times).to_numpy()
        month = wall.astype("M8[M]")
        start, end = (a.astype(wall.dtype) for a in (month, month + np.timedelta64(1, "M")))
        return month.astype(int) + (wall - start) / (end - start), span.months
    counts = _on_the_wall(ticks, times).asi8 if span.days and _zone(times) else ticks.counts
    return counts.astype(np.int64), (span.days * _DAY + span.nanoseconds) / ticks.nanoseconds


def _zone(times: Column) -> Any:
    if isinstance(times.dtype, nw.Datetime) and not times.implementation.is_pandas_like():
        return times.dtype.time_zone
    return getattr(times[0], "tzinfo", None)


def _on_the_wall(ticks: Ticks, times: Column) -> Any:
    """A pandas index of what the local clocks showed."""
    if ticks.kind in ("duration", "time of day"):
        raise TypeError(
            f"Months and years need dates, but column {times.name!r} has the type {times.dtype}. "
            "Give the span in days or a shorter unit."
        )
    utc = pandas().DatetimeIndex(ticks.counts.astype(f"M8[{ticks.unit}]"), tz="UTC")
    return utc.tz_convert(_zone(times) or "UTC").tz_localize(None)


def _duration(name: str, span: Any) -> Duration:
    """The calendar's units are taken out first, since pandas gives each unit a fixed length."""
    try:
        duration = _of_text(span) if isinstance(span, str) else _of_object(span)
        if min(duration) >= 0 and any(duration):
            return duration
    except (ValueError, OverflowError):
        pass
    raise ValueError(
        f"{name} must be a number of rows or a positive duration, such as '12h', '30D', '3 months' "
        f"or 'P1Y6M', with whole months. Got {span!r}."
    )


def _of_object(span: Any) -> Duration:
    if isinstance(span, np.timedelta64) and np.datetime_data(span.dtype)[0] in ("Y", "M"):
        return Duration(int(span.astype("m8[M]").astype(int)), 0, 0)
    if isinstance(span, pandas().DateOffset) and span.kwds:
        return _of_text("".join(f"{span.n * count}{unit}" for unit, count in span.kwds.items()))
    if (length := pandas().Timedelta(span)) is pandas().NaT:
        raise ValueError(span)
    return Duration(0, *divmod(length.as_unit("ns").value, _DAY))


def _of_text(text: str) -> Duration:
    if iso := _ISO.fullmatch(text.strip().upper()):
        text = iso["date"].replace("M", "mo") + (iso["time"] or "").lower()
    months = days = Fraction(0)
    for unit, (in_months, in_days) in _UNITS.items():
        pattern = re.compile(rf"({_AMOUNT}) *(?:{unit})(?![a-z]),?", re.I)
        amount = sum(map(Fraction, pattern.findall(text)))
        months += amount * in_months
        days += amount * in_days
        text = pattern.sub("", text)
    # pandas would read a bare number as nanoseconds, and "6MS", its month starts, as milliseconds.
    if (
        months % 1
        or "MS" in text
        or not re.fullmatch(r"(\d[^Pp]*[A-Za-zµ:][^Pp]*)?", text := text.strip())
    ):
        raise ValueError(text)
    rest = pandas().Timedelta(text).as_unit("ns").value if text else 0
    return Duration(int(months), int(days), rest + int(days % 1 * _DAY))
