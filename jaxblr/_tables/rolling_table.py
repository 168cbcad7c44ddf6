"""A regression through time for each group of a table, from a formula."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np
from jaxtyping import Bool, Float, Int

from .._base import inputs
from .._base.rows import Rows
from .._base.status import Status, report, warn
from .._model.conditioning import Settings
from . import (
    answers,
    drift_fits,
    drifts,
    expressions,
    intake,
    key_order,
    memory,
    rolling_fits,
    table_priors,
)
from . import formula as formulas
from . import report as reports
from . import table as tables
from .design import Design
from .drifts import Drifts
from .estimates import Forecast, Marginals
from .expressions import BOUNDS, Call
from .fit_table import noise_sd
from .memory import Span
from .rolling_fits import Series
from .table import Frame, NativeTable


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class RollingTableFit:
    """What `rolling_table` returns. Its tables follow the rows of the table that it was given."""

    _terms: list[str]
    _keys: Frame  # the columns `by` and `order`
    _fits: Marginals  # one for each group and time
    _fit_of: Int[np.ndarray, " N"]  # for each row, or -1 if it lacks a key
    _forecast: Forecast  # for the rows that are `_predicted`
    _predicted: Bool[np.ndarray, " N"]
    _drifts: Drifts | None = None

    @property
    def terms(self) -> list[str]:
        """The names of the weights."""
        return list(self._terms)

    @property
    def status(self) -> Int[np.ndarray, " rows"]:
        """The `Status` of the fit at each row that has its keys."""
        return self._fits.status[self._fit_of[self._fit_of >= 0]]

    @property
    def sigma_y(self) -> float | Float[np.ndarray, " G"]:
        """With a drift: the noise SD. With `by` there is one for each series, as in `variances`."""
        sigma = self._learned("sigma_y").sds[:, 0]
        return sigma.copy() if len(self._keys.columns) > 1 else float(sigma[0])

    def variances(self, level: float = 0.95) -> NativeTable:
        """With a drift: a table of the SD of each term's step, and of the noise, in each series.

        `estimate` is the maximum of the evidence, and the interval is the posterior's.
        """
        by = self._keys.select(self._keys.columns[:-1])
        return self._learned("variances").table(self._terms, by, level)

    def coefficients(self, level: float = 0.95, *, smoothed: bool = False) -> NativeTable:
        """A table with a row for each row and term: the fit once that row's time has been seen.

        With a drift, `smoothed` gives the coefficients at that time once all rows have been seen.
        """
        inputs.switch("smoothed", smoothed)
        fits = self._learned("smoothed=True").smoothed if smoothed else self._fits
        rows = np.flatnonzero(self._fit_of >= 0)
        values = answers.coefficients(self._terms, fits, self._fit_of[rows], level)
        return answers.per_group(self._keys[rows], values)

    def forecasts(self, level: float = 0.95) -> NativeTable:
        """A table that predicts each row from the fit at its group's time before, row for row."""
        values = self._forecast.columns(level) | {"status": self._forecast.status}
        return answers.per_row(self._keys, self._predicted, values)

    def _learned(self, name: str) -> Drifts:
        if self._drifts is None:
            raise ValueError(
                f"{name} needs a drift, and this fit has none. Call rolling_table with "
                'drift="learned".'
            )
        return self._drifts

    def __repr__(self) -> str:
        known = (self._forecast.status < Status.IMPROPER).sum()
        rows, terms = len(self._keys), self._terms[:12]
        title = f"RollingTableFit: {rows:,} rows, {known:,} with a forecast"
        if self._drifts is None:
            return f"{title}, terms {terms}"
        return reports.text([title, *self._drifts.describe(self._terms)])


def rolling_table(
    table: NativeTable,
    formula: str,
    *,
    order: str,
    window: Span | None = None,
    halflife: Span | None = None,
    drift: Literal["learned"] | None = None,
    integrate: bool = True,
    by: str | Sequence[str] | None = None,
    prior: Literal["flat", "weak"] | Mapping[str, tuple[float, float]] = "flat",
    sigma_y: float | None = None,
    weights: str | None = None,
    missing: Literal["raise", "drop"] = "raise",
) -> RollingTableFit:
    """Fit a formula at every time of a table, and forecast each row from the earlier ones.

    Args:
        table: A pandas, Polars or Arrow table, with its rows in any order.
        formula: As in `fit_table`, without bars, smooths or ar1. Only with a drift may its
            transforms take constants from the data.
        order: The column of times, numbers or ordered categories. Rows that tie never forecast each
            other.
        window: Each fit has the last so many rows, or those within a duration such as `"30D"`.
            Rows that tie stay in a window together. Days, weeks, months and years follow the
            calendar.
        halflife: The number of rows, or the duration, after which a row counts half. Without this,
            `window` or `drift`, each fit has all the rows so far.
        drift: With `"learned"` each coefficient takes a random walk, whose variance grows with the
            time in `order`. Each series learns its steps and its noise from the evidence of all its
            rows, so the forecasts are not strictly out of sample.
        integrate: Whether the answers allow for the doubt about a learned drift and its noise.
            Otherwise they take the maximum of the evidence as known.
        by: The column, or columns, that split the table into series, which are fitted apart.
        prior: `"flat"` or `"weak"` for least squares, or a dict from term to `(mean, scale)`.
            A dict needs `sigma_y`, and leaves the other terms flat.
        sigma_y: If given, the noise SD is held at this value.
        weights: The column of row precisions.
        missing: With `"drop"`, a row with a gap is not fitted, but takes up its place in a window.
            It still gets a forecast if only its response is missing.
    """
    groups = () if by is None else tables.names("by", by)
    if not isinstance(order, str) or order in groups:
        raise TypeError(f"order must be the name of one column that is not in by, got {order!r}.")
    if sum(mode is not None for mode in (window, halflife, drift)) > 1:
        raise ValueError("Give at most one of window, halflife and drift.")
    if drift is not None and not (isinstance(drift, str) and drift == "learned"):
        raise ValueError(
            f'drift must be "learned" or None, got {drift!r}. For a given step, use blr.rolling.'
        )
    inputs.switch("integrate", integrate)
    sigma = noise_sd(sigma_y)
    parsed = formulas.written_for(formula, tables.column_names(table), [*groups, order, weights])
    _require_causal(parsed, table_priors.kind(prior), sigma, drift is not None)
    intake.require_free([*groups, order])
    df = intake.frame(table, Design(parsed), dict.fromkeys(groups, ()), weights, order)
    fitted = intake.complete(df, groups, missing)
    placed = tables.present(df, [*groups, order], None)
    predicted = placed & tables.present(
        df, [*expressions.columns(*parsed.predictors), *filter(None, [weights])], None
    )
    first = df[order][int(placed.argmax())]
    if isinstance(first, str | bytes) and not key_order.is_ordered(df[order]):
        raise TypeError(
            f"Column {order!r} holds text such as {first!r}, which may not sort by time. Convert "
            "it to dates, numbers or ordered categories."
        )
    design = Design.learned(parsed, df, fitted, missing, also=predicted)
    given = table_priors.given(prior, design)
    if drift is None:
        _require_known_levels(design, ~given.flat)

    # All the series are put end to end, and the filter restarts at the first row of each.
    time, keys = tables.groups(df, [*groups, order], placed)
    series = tables.groups(keys, groups)[0]
    ranked = np.argsort(time, kind="stable")
    place, n = np.full(len(df), -1), len(time)
    place[np.flatnonzero(placed)[ranked]], time = np.arange(n), time[ranked]
    X, (y, w, offset), mask = np.zeros((n, len(design.terms))), np.ones((3, n)), np.zeros(n, bool)
    for wanted, response in (fitted, True), (predicted & ~fitted, False):
        for chunk in design.chunks(df, np.flatnonzero(wanted), response, weights):
            places = place[chunk.rows]
            X[places], mask[places], y[places] = (
                chunk.X,
                response,
                chunk.target() if response else 0,
            )
            offset[places] = chunk.offset
            w[places] = 1 if chunk.weights is None else chunk.weights
    times = tables.frame(table, [*groups, order])
    rows = Rows._make([X, y, None if weights is None else w, mask, None])
    ends = np.append(np.flatnonzero(np.diff(time)), n - 1)
    fits: Marginals
    if drift is None:
        memory.require_one_zone(times[order], window, halflife)
        factors, starts = memory.remembered(keys[order], series, time, window, halflife)
        dof: Any = np.float64(0) if sigma is None else None
        settings = Settings(given.whole(), np.float64(sigma or 1), dof)  # type: ignore[arg-type]
        fits, forecast = rolling_fits.run(settings, Series(rows, factors, starts, ends, series))
        learned = None
    else:
        clock, step = drifts.read_times(keys[order])
        found = drift_fits.run(given, sigma, rows, time, series, clock, integrate)
        examples = np.flatnonzero(placed)[ranked[ends[np.diff(series, prepend=-1) > 0]]]
        learned = Drifts(found.smoothed, found.sds, found.quantiles, examples, step)
        fits, forecast = found.filtered, found.forecast
    forecast = forecast.of_rows(place[predicted], offset)
    if (fits.status == Status.INVALID_INPUT).any():
        raise ValueError("The table has numbers whose squares overflow. Rescale its columns.")
    if (fits.status == Status.ILL_CONDITIONED).any():
        report(np.int32(Status.ILL_CONDITIONED), lambda: None)  # type: ignore[arg-type]
    if learned is not None and (failed := np.isnan(learned.sds[:, 0])).any():
        message = (
            f"IMPROPER: {failed.sum():,} of {len(failed):,} series have too few rows to learn a "
            "drift from, so their answers are NaN. A series needs more rows than it has columns."
        )
        warn(message)
    elif learned is None and not (forecast.status < Status.IMPROPER).any():
        message = (
            "IMPROPER: no row has a forecast. Each fit needs more rows than it has columns, and "
            "with a halflife a row counts by its share. Lengthen the window or the halflife."
        )
        warn(message)
    return RollingTableFit(
        design.terms, times, fits, np.where(placed, time[place], -1), forecast, predicted, learned
    )


def _require_causal(
    formula: formulas.Formula, prior: str, sigma: float | None, learns: bool
) -> None:
    """A fit that `learns` its drift has seen all the rows, so its transforms may see them too."""
    if terms := formula.bars or formula.smooths or [*filter(None, [formula.serial])]:
        raise ValueError(
            f"{terms[0].text} learns a variance from the whole table, "
            "so forecasts would look ahead. Use fit_table, or pass groups as by=."
        )
    if prior == "learned":
        raise ValueError(
            'prior="learned" comes from the whole table, so forecasts would look ahead. Use '
            '"flat", or a dict from term to (mean, scale).'
        )
    if prior == "given" and sigma is None:
        reason = (
            "a drift learns the noise only under a flat prior"
            if learns
            else "learning the noise would look ahead"
        )
        raise ValueError(f"A dict as prior needs sigma_y, since {reason}.")
    for node in () if learns else expressions.nodes(*formula.expressions):
        if not isinstance(node, Call) or callable(node.function) or node.function == "C":
            continue
        options = node.options
        bounded = None not in map(options.get, BOUNDS)
        spline = bounded and "df" not in options and options.get("constraints") != "center"
        scaled = all(options.get(key, True) is not True for key in ("center", "scale"))
        if not (spline or scaled or options.get("raw")):
            raise ValueError(
                f"{node.text} takes constants from the whole table, so forecasts would look ahead. "
                "Write them out, as in I((x - 50) / 10), poly(x, 2, raw=True) or "
                "bs(x, knots=[3, 6], lower_bound=0, upper_bound=9)."
            )


def _require_known_levels(design: Design, proper: Bool[np.ndarray, " D"]) -> None:
    """A later row may bring a new reference level, which changes what such a prior means."""
    formula = design.formula
    for i in design.levels:
        factor = formula.factors[i]
        if isinstance(factor, Call) and "levels" in factor.options:
            continue
        for t in set(design.term_of[proper]):
            if any(i in term and set(formula.terms[t]) <= set(term) for term in formula.terms):
                (name, *_) = expressions.columns(factor)
                raise ValueError(
                    f"The prior of {formula.label(formula.terms[t])!r} depends on the levels of "
                    f"{name!r}, and finding them would look ahead. Write C({name}, levels=[...])."
                )
