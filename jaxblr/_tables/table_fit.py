"""What `fit_table` returns."""

import dataclasses
import html
import numbers
import textwrap
import warnings
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, ClassVar, Literal

import numpy as np
from jaxtyping import Bool, Float, Int

from .._base import display
from .._base.status import Status, failures, warn
from .._model.accuracy import LOO_EXCESS_LEVERAGE
from . import answers, cells, estimates, expressions, table_data, table_priors, totals, variances
from . import table as tables
from .design import Design
from .estimates import Estimates, Forecast, Student
from .table import Frame
from .table_data import Data
from .table_priors import TablePrior
from .table_solution import Options, Solution, solve

RESERVED = {"term", "mean", "std", "scale", "dof", "lower", "upper", "status", "prob_positive"}
_MAX_SHOWN, _MAX_NAME, _WIDTH = 40, 30, 80


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class TableFit:
    """A regression with named terms, for a whole table or for each of its groups."""

    _design: Design
    _options: Options
    _data: Data
    _prior: TablePrior
    _solution: Solution

    _advice: ClassVar[str] = " A TableFit has its own .predict, .coefficients and .update."

    @property
    def terms(self) -> list[str]:
        """The names of the weights."""
        return list(self._design.terms)

    @property
    def labels(self) -> list[Any]:
        """The groups' keys in order, as tuples if `by` has several columns."""
        return (
            [key if len(key) > 1 else key[0] for key in self._data.keys.rows()]
            if self._options.by
            else []
        )

    @property
    def sigma_y(self) -> float | Float[np.ndarray, " G"]:
        """The noise SD. With `pool=False`, one for each group in the order of `labels`."""
        sigma = self._solution.sigma_y
        return sigma.copy() if sigma.ndim else float(sigma)

    @property
    def log_evidence(self) -> float:
        """The log marginal likelihood, with all that was learned integrated out.

        With `pool=False` it is the sum over the groups that have one. Use `compare` to weigh it.
        """
        each = self._solution.log_evidence
        return np.nan if np.isnan(each).all() else float(np.nansum(each))

    @property
    def status(self) -> Status | Int[np.ndarray, " G"]:
        """The `Status` of the fit, or of each group in the order of `labels`."""
        status = self._groups.status
        return status.copy() if self._options.by else Status(status[0])

    @property
    def converged(self) -> bool:
        """Whether the search for the population reached a maximum. It is True without one."""
        return self._solution.converged

    def coefficients(self, level: float = 0.95) -> Any:
        """A table with a row for each group and term. `scale` is the classical standard error."""
        return answers.per_group(
            self._data.keys, answers.coefficients(self.terms, self._groups, level)
        )

    def population(self, level: float = 0.95) -> Any:
        """A table of each term's population mean, with its SD and interval, and `between_std`."""
        return answers.per_group(self._data.keys.select(), self._population(level))

    def contrast(self, weights: Mapping[str, float], level: float = 0.95) -> Any:
        """A table of a weighted sum of the terms in each group, and its chance to be positive."""
        if not isinstance(weights, Mapping) or not weights:
            raise TypeError("contrast takes a dict from term to weight, such as {'a': 1, 'b': -1}.")
        x, count = np.zeros(len(self.terms)), len(self._groups.mean)
        for term, weight in weights.items():
            columns = np.flatnonzero(self._design.select("contrast", term))
            if len(columns) != 1:
                names = [self.terms[j] for j in columns]
                raise ValueError(f"The term {term!r} has the columns {names}. Name one of them.")
            if not isinstance(weight, numbers.Real) or not np.isfinite(float(weight)):
                raise ValueError(f"The weight of {term!r} must be a number, got {weight!r}.")
            x[columns] += float(weight)
        found, status = self._groups.at(np.arange(count), np.broadcast_to(x, (count, len(x))))
        estimates.warn_if_open(status, self._groups.status)
        values = {"mean": found.mean, "std": found.std, **found.ends(level)}
        return answers.per_group(self._data.keys, values | {"prob_positive": found.prob_positive()})

    def predict(
        self,
        new_table: Any,
        level: float = 0.95,
        *,
        total_by: str | Sequence[str] | None = None,
        missing: Literal["raise", "keep"] = "raise",
        unseen: Literal["population", "raise"] = "population",
    ) -> Any:
        """A table of predictions of the formula's left side, with intervals for new observations.

        Args:
            new_table: It needs the predictors and the `by` columns. After a weighted fit, a table
                without the weights gets only `mean` and `latent_std`.
            level: The probability inside each interval.
            total_by: Columns, for each value of which to predict the sum of its rows. With `[]`
                there is one sum of all. By default the result is row for row.
            missing: With `"keep"`, a row with a gap gets nulls, or in pandas NaN, and so does its
                total.
            unseen: A group that was not fitted is a new draw from the population, or raises.
        """
        over = () if total_by is None else tables.names("total_by", total_by)
        df = self._frame(new_table, *over)
        live, found = tables.answerable(df, missing), self._solution.estimates
        ids = answers.fitted_groups(df, live, self._data.keys, found, unseen)
        nulls = answers.needing_weights(df, self._options.weights)
        if total_by is not None:
            return self._totals(df, live, ids, over, level, nulls)
        forecast = self._forecast(df, live, ids)
        estimates.warn_if_open(forecast.status, found.status[ids])
        return answers.per_row(df, live, forecast.columns(level), nulls)

    def residuals(self, table: Any) -> Any:
        """A table that predicts each of the fitted rows from all the others, row for row.

        `mean` and `std` are that prediction, `z` is `(y - mean) / std`, and `leverage` is the share
        of its own y in a row's fitted value. What was learned is held at its maximum.
        """
        df = frame(table, self._design, self._data.keys.to_dict(), self._options.weights)
        live = tables.answerable(df, "raise" if self._options.missing == "raise" else "keep")
        live, found = tables.weighted(df, live, self._options.weights), self._at_maximum
        ids = answers.fitted_groups(df, live, self._data.keys, found, "raise")
        values, start, checksum, cross = np.zeros((4, len(ids))), 0, 0, 0
        for chunk in self._design.chunks(df, np.flatnonzero(live), True, self._options.weights):
            rows, start = slice(start, start + len(chunk.X)), start + len(chunk.X)
            weights = 1 if chunk.weights is None else chunk.weights
            values[:, rows] = found.left_out(ids[rows], chunk.X, chunk.target(), weights)
            values[0, rows] += chunk.offset
            checksum += table_data.checksum_of(chunk)
            cross += weights * chunk.target(self._data.origin) @ chunk.X
        if (values[3] > 1 + LOO_EXCESS_LEVERAGE).any():
            raise ValueError("These rows cannot have been in the fit. For new rows use predict.")
        if not self._data.agrees(checksum, cross):
            message = (
                "This is not the table that the model was fitted on. Residuals hold only for rows "
                "that were in the fit: for any others, use predict."
            )
            warn(message, UserWarning)
        return answers.per_row(df, live, dict(zip(("mean", "std", "z", "leverage"), values)))

    def update(self, table: Any) -> "TableFit":
        """A new model with these rows too. It keeps the levels and the knots."""
        design, options = self._design, self._options
        df = frame(table, design, self._data.keys.to_dict(), options.weights)
        if not len(df):
            return self
        live = tables.weighted(df, complete(df, options.by, options.missing), options.weights)
        new = table_data.read(design, df, live, options.by, options.weights, self._data.origin)
        return fitted(design, options, table_data.combined(self._data, new), self._next_prior)

    @property
    def _next_prior(self) -> TablePrior:
        """A stored model may hold a proper prior under the name "weak", which no new fit takes."""
        weak = self._options.prior == "weak"
        return table_priors.given("weak", self._design) if weak else self._prior

    @property
    def _groups(self) -> Estimates:
        return self._solution.estimates.of(slice(len(self._data.counts)))

    @cached_property
    def _at_maximum(self) -> Estimates:
        return solve(self._design, self._options, self._data, self._prior, False).estimates

    def _population(self, level: float) -> dict[str, Any]:
        if self._solution.population is None:
            raise ValueError("Only pooled groups have a population. Use coefficients().")
        found = self._solution.population.copy()
        return answers.population(self.terms, found, len(self._data.keys), level)

    def _frame(self, table: Any, *others: str) -> Frame:
        options, used = self._options, expressions.columns(*self._design.formula.predictors)
        df = tables.frame(table, [*used, *options.by, *others], optional=options.weights)
        keys = {name: () for name in others if name not in used} | self._data.keys.to_dict()
        return self._design.cleaned(df, keys, options.weights)

    def _forecast(self, df: Frame, live: np.ndarray, ids: np.ndarray) -> Forecast:
        values, status, start = np.zeros((4, len(ids))), np.zeros(len(ids), np.int32), 0
        for chunk in self._design.chunks(df, np.flatnonzero(live), False, self._options.weights):
            rows, start = slice(start, start + len(chunk.X)), start + len(chunk.X)
            new, latent, status[rows] = self._solution.estimates.forecast(
                ids[rows], chunk.X, chunk.weights, chunk.offset
            )
            values[:, rows] = *new, latent.scale
        new = Student(*values[:3])
        return Forecast(new, new._replace(scale=values[3]), status)

    def _totals(
        self,
        df: Frame,
        live: np.ndarray,
        ids: np.ndarray,
        over: tuple[str, ...],
        level: float,
        nulls: Sequence[str],
    ) -> Any:
        options, found = self._options, self._solution.estimates
        if taken := (RESERVED | {"latent_std"}).intersection(over):
            raise ValueError(f"The results use the name {taken.pop()!r}. Rename that column.")
        if not live.any():
            raise ValueError("The table has no complete row to take a total of.")
        if not isinstance(response := self._design.formula.response, str):
            message = f"These are totals of {expressions.label(response)}, not of the raw column."
            warn(message, UserWarning)
        tables.present(df, over, "A total needs a key in every row. Fill them in, or drop them.")
        total, keys = tables.groups(df, over)
        group = tables.groups(df, options.by, live)[0]
        pairs = total[live] * (group.max() + 1) + group
        _, example, share = np.unique(pairs, return_index=True, return_inverse=True)
        x, start = np.zeros((len(example), len(self.terms))), 0
        noise, offset = np.zeros((2, len(example)))
        for chunk in self._design.chunks(df, np.flatnonzero(live), False, options.weights):
            own, start = share[start:][: len(chunk.X)], start + len(chunk.X)
            np.add.at(x, own, chunk.X)
            np.add.at(offset, own, chunk.offset)
            with np.errstate(divide="ignore"):
                np.add.at(noise, own, 1 if chunk.weights is None else 1 / chunk.weights)
        answered, numbers = np.unique(total[live][example], return_inverse=True)
        shares, factor = totals.Shares(numbers, ids[example], x, noise, offset), np.ones(())
        if options.pool and found.status.max() < Status.IMPROPER:
            factor = totals.dependence(shares, found, self._data, np.array(options.varying))
        one_noise = not options.by or (options.pool and options.noise == "shared")
        forecast, deviations = totals.forecast(shares, found, factor, one_noise)
        estimates.warn_if_open(forecast.status, found.status[ids].max())
        values = forecast.columns(level) | deviations
        whole = np.bincount(total, ~live) == 0
        values = {name: a[whole[answered]] for name, a in values.items()}
        return answers.per_row(keys, whole, values, nulls, keep=True)

    @property
    def _batch_shape(self) -> tuple[int, ...]:
        return ()

    @property
    def _cause(self) -> str:
        return self._solution.cause

    def _summary(self) -> tuple[list[str], dict[str, Any], list[str]]:
        """The lines above a table of the terms, that table, and the lines below it."""
        options, facts = self._options, [f"{self._data.counts.sum():,.0f} rows"]
        if options.by:
            how = "pooled" if options.pool else "each alone"
            facts += [f"{len(self._data.keys):,} groups by {', '.join(options.by)}", how]
        facts += [f"{options.prior} prior"] * (not options.pool)
        with warnings.catch_warnings(action="ignore"):  # a term may be NaN in every group
            sigma = np.nanmedian(self._solution.sigma_y)
            if options.pool:
                table, note = self._population(0.95), "The population's means"
                del table["std"]
            elif options.by:
                quartiles = np.nanpercentile(self._groups.weights()[0].mean, [25, 50, 75], axis=0)
                table = {"term": self.terms, **dict(zip(["25%", "median", "75%"], quartiles))}
                note = "Quartiles of the groups' means, and their median noise"
            else:
                table, note = answers.coefficients(self.terms, self._groups, 0.95), "Means"
                table = {name: table[name] for name in ("term", "mean", "std", "lower", "upper")}
        note += ", with 95% intervals" * ("lower" in table)
        last = f"sigma_y {sigma:.5g}, log evidence {self.log_evidence:.2f}"
        below = [f"{note}.", last + ", NOT converged" * (not self.converged), self._cause]
        return (
            [display.title(self, *facts), self._design.formula.text],
            table,
            list(filter(None, below)),
        )

    def __repr__(self) -> str:
        above, table, below = self._summary()
        half = _MAX_NAME // 2
        names = [
            n if len(n) <= _MAX_NAME else f"{n[: half - 1]}…{n[-half:]}" for n in table.pop("term")
        ]
        wrap = lambda text, indent="  ": textwrap.fill(
            text, _WIDTH, initial_indent=indent, subsequent_indent="  "
        )
        rows = display.table("term", names, table, _MAX_SHOWN)
        return "\n".join([wrap(above[0], ""), wrap(above[1]), rows, *map(wrap, below)])

    def _repr_html_(self) -> str:
        above, table, below = self._summary()
        cell = lambda tag, v: (
            f"<{tag}>{html.escape(v if isinstance(v, str) else f'{v:.5g}')}</{tag}>"
        )
        lines = lambda texts: f"<p>{'<br>'.join(map(html.escape, texts))}</p>"
        rows = ["".join(cell("th", name) for name in table)]
        rows += ["".join(cell("td", v) for v in row) for row in zip(*table.values())]
        return f"{lines(above)}<table><tr>{'</tr><tr>'.join(rows)}</tr></table>{lines(below)}"


def frame(table: Any, design: Design, keys: Mapping[str, Any], weights: Any, *others: str) -> Frame:
    """The columns that a fit reads. `keys` has the known keys of each column in `by`."""
    if not isinstance(weights, str | None):
        raise TypeError(f"weights must be the name of a column, got {type(weights).__name__}.")
    if taken := RESERVED.intersection([*keys, *others]):
        raise ValueError(f"The results use the name {taken.pop()!r}. Rename that column.")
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


def fitted(design: Design, options: Options, data: Data, prior: TablePrior) -> TableFit:
    """Solve, and warn of whatever went wrong."""
    if options.pool and options.default_varying:
        options = options._replace(varying=tuple(variances.varying(data.R).tolist()))
    model = TableFit(design, options, data, prior, solve(design, options, data, prior))
    if lines := failures(model):
        warn("\n".join(lines))
    elif model._cause:
        warn(model._cause, UserWarning)
    return model
