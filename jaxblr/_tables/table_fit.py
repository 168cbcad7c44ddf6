"""What `fit_table` and `fit_groups` return."""

import dataclasses
import html
import numbers
import textwrap
import warnings
from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from typing import Any, ClassVar, Literal

import numpy as np
from jaxtyping import Bool, Float, Int

from .._base import display, inputs
from .._base.status import Status, failures, warn
from .._learning.population import Population
from .._model.accuracy import LOO_EXCESS_LEVERAGE
from .._model.prior import Prior
from . import (
    answers,
    cells,
    estimates,
    expressions,
    table_data,
    table_priors,
    table_solution,
    totals,
    variances,
)
from . import table as tables
from .design import Design
from .estimates import Estimates, Forecast, Members, Student
from .table import Frame, NativeTable
from .table_data import TableData
from .table_priors import TablePrior
from .table_solution import TableOptions, TableSolution, solve

# The names of the answers' columns. A key of `fit_groups` displaces one that is not essential.
ESSENTIAL = {"term", "mean", "std", "lower", "upper", "status"}
RESERVED = ESSENTIAL | {"scale", "dof", "prob_positive"}
_MAX_SHOWN, _MAX_NAME, _WIDTH = 40, 30, 80

Unseen = Literal["population", "raise"]


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class TableFit:
    """A regression with named terms, for a whole table or for each of its groups."""

    _design: Design
    _options: TableOptions
    _keys: Frame  # it has no columns if there are no groups
    _data: TableData | None  # a stored model may lack them
    _prior: TablePrior
    _solution: TableSolution

    _advice: ClassVar[str] = " A TableFit has its own .predict, .coefficients and .update."

    @property
    def terms(self) -> list[str]:
        """The names of the weights."""
        return list(self._design.terms)

    @property
    def labels(self) -> list[Any]:
        """The groups' keys in order, as tuples if `by` has several columns.

        After `fit_groups` they are tuples whenever `by` was a list.
        """
        if len(self._options.by) == 1 and not self._options.tuple_labels:
            return [key for (key,) in self._keys.rows()]
        return self._keys.rows() if self._options.by else []

    @property
    def prior(self) -> Prior | None:
        """The population of pooled groups' weights, on the host in float64. Otherwise None."""
        population = self._solution.population
        return None if population is None else population.whole()

    @property
    def noise_dof(self) -> float | None:
        """If each pooled group has its own noise, how alike those are. Otherwise None."""
        return self._solution.noise_dof

    @property
    def sigma_y(self) -> float | Float[np.ndarray, " G"]:
        """The noise SD, or the scale of pooled groups' own noises.

        With `pool=False` there is one for each group, in the order of `labels`.
        """
        sigma = self._solution.sigma_y
        return sigma.copy() if sigma.ndim else float(sigma)

    @property
    def log_evidence(self) -> float:
        """The log marginal likelihood, with all that was learned integrated out.

        With `pool=False` it is the sum over the groups that have one. Use `compare` to weigh it.
        After `fit_groups` it is that of the maximum: the REML or the ML log likelihood.
        """
        each = self._solution.log_evidence
        return np.nan if np.isnan(each).all() else float(np.nansum(each))

    @property
    def status(self) -> Status | Int[np.ndarray, " G"]:
        """The `Status` of the fit, or of each group in the order of `labels`."""
        status = self._solution.estimates.status[self._members]
        return status if self._options.by else Status(status[0])

    @property
    def converged(self) -> bool:
        """Whether the search for the population reached a maximum. It is True without one."""
        return self._solution.converged

    def coefficients(self, level: float = 0.95) -> NativeTable:
        """A table with a row for each group and term. `scale` is the classical standard error."""
        return answers.per_group(self._keys, self._coefficients(level))

    def population(self, level: float = 0.95) -> NativeTable:
        """A table of each term's population mean, with its SD and interval, and `between_std`."""
        return answers.per_group(self._keys.select(), self._population(level))

    def contrast(self, weights: Mapping[str, float], level: float = 0.95) -> NativeTable:
        """A table of a weighted sum of the terms in each group, and its chance to be positive."""
        if not isinstance(weights, Mapping) or not weights:
            raise TypeError("contrast takes a dict from term to weight, such as {'a': 1, 'b': -1}.")
        x, fits, members = np.zeros(len(self.terms)), self._solution.estimates, self._members
        for term, weight in weights.items():
            columns = np.flatnonzero(self._design.select("contrast", term))
            if len(columns) != 1:
                names = [self.terms[j] for j in columns]
                raise ValueError(f"The term {term!r} has the columns {names}. Name one of them.")
            if not isinstance(weight, numbers.Real) or not np.isfinite(float(weight)):
                raise ValueError(f"The weight of {term!r} must be a number, got {weight!r}.")
            x[columns] += float(weight)
        sums, status = fits.latent(members, np.broadcast_to(x, (len(members), len(x))))
        estimates.warn_if_open(status, fits.status[members])
        values = {"mean": sums.mean, "std": sums.std, **sums.ends(level)}
        return answers.per_group(self._keys, values | {"prob_positive": sums.prob_positive()})

    def predict(
        self,
        new_table: NativeTable,
        level: float | Unseen = 0.95,
        *,
        total_by: str | Sequence[str] | None = None,
        missing: Literal["raise", "keep"] = "raise",
        unseen: Unseen = "population",
    ) -> NativeTable:
        """A table of predictions of the formula's left side, with intervals for new observations.

        Args:
            new_table: It needs the predictors and the `by` columns. After a weighted fit, a table
                without the weights gets only `mean` and `latent_std`.
            level: The probability inside each interval. `unseen` may stand in its place.
            total_by: Columns, for each value of which to predict the sum of its rows. With `[]`
                there is one sum of all. By default the result is row for row.
            missing: With `"keep"`, a row with a gap gets nulls, or in pandas NaN, and so does its
                total.
            unseen: A group that was not fitted is a new draw from the population, or raises.
        """
        if isinstance(level, str):
            unseen, level = level, 0.95
        over = () if total_by is None else tables.names("total_by", total_by)
        df = self._frame(new_table, *over)
        live, fits = tables.answerable(df, missing), self._solution.estimates
        ids = answers.fitted_groups(df, live, self._keys, fits, unseen)
        nulls = answers.needing_weights(df, self._options.weights)
        if total_by is not None:
            return self._totals(df, live, ids, over, level, nulls)
        forecast = self._forecast(df, live, ids)
        estimates.warn_if_open(forecast.status, fits.status[ids])
        return answers.per_row(df, live, forecast.columns(level), nulls)

    def residuals(self, table: NativeTable) -> NativeTable:
        """A table that predicts each of the fitted rows from all the others, row for row.

        `mean` and `std` are that prediction, `z` is `(y - mean) / std`, and `leverage` is the share
        of its own y in a row's fitted value. What was learned is held at its maximum.
        """
        data = self._needing_data("residuals")
        df = frame(table, self._design, self._keys.to_dict(), self._options.weights)
        live = tables.answerable(df, "raise" if self._options.missing == "raise" else "keep")
        live, fits = tables.weighted(df, live, self._options.weights), self._at_maximum
        ids = answers.fitted_groups(df, live, self._keys, fits, "raise")
        values, cross, start, checksum = np.zeros((4, len(ids))), np.zeros(len(self.terms)), 0, 0
        for chunk in self._design.chunks(df, np.flatnonzero(live), True, self._options.weights):
            rows, start = slice(start, start + len(chunk.X)), start + len(chunk.X)
            weights = 1 if chunk.weights is None else chunk.weights
            values[:, rows] = fits.left_out(ids[rows], chunk.X, chunk.target(), weights)
            values[0, rows] += chunk.offset
            checksum += table_data.checksum_of(chunk)
            cross += weights * chunk.target(data.origin) @ chunk.X
        if (values[3] > 1 + LOO_EXCESS_LEVERAGE).any():
            raise ValueError("These rows cannot have been in the fit. For new rows use predict.")
        if not data.agrees(checksum, cross):
            message = (
                "This is not the table that the model was fitted on. Residuals hold only for rows "
                "that were in the fit: for any others, use predict."
            )
            warn(message, UserWarning)
        return answers.per_row(df, live, dict(zip(("mean", "std", "z", "leverage"), values)))

    def update(self, table: NativeTable) -> "TableFit":
        """A new model with these rows too. It keeps the levels and the knots."""
        design, options, old = self._design, self._options, self._needing_data("update")
        df = frame(table, design, self._keys.to_dict(), options.weights)
        if not len(df):
            return self
        read_keys = options.by if isinstance(design.formula.source, str) else ()
        live = tables.weighted(df, complete(df, read_keys, options.missing), options.weights)
        varying = _by_group(options, old.groups.whole)
        new = table_data.read(design, df, live, options.by, options.weights, varying, old.origin)
        keys, data = table_data.combined(self._keys, old, *new, varying)
        del new  # it may be as large as the model
        return fitted(design, options, keys, data, self._next_prior)

    def _needing_data(self, caller: str) -> TableData:
        if self._data is None:
            raise ValueError(
                f"{caller} needs a summary of the rows, which this model lacks, since an earlier "
                "release of jaxblr stored it. Call fit_groups on the table again."
            )
        return self._data

    @property
    def _next_prior(self) -> TablePrior:
        """A stored model may hold a proper prior under the name "weak", which no new fit takes."""
        weak = self._options.prior == "weak"
        return table_priors.given("weak", self._design) if weak else self._prior

    @property
    def _members(self) -> Members:
        """Those that were fitted."""
        return np.arange(len(self._keys) if self._options.by else 1)

    @cached_property
    def _at_maximum(self) -> Estimates:
        options, data = self._options._replace(integrate=False), self._needing_data("residuals")
        return solve(self._design, options, self._keys, data, self._prior).estimates

    @cached_property
    def _joint(self) -> tuple[Bool[np.ndarray, " D"], Population]:
        """Only totals need it, so a model does not carry it until then."""
        return table_solution.joint(self._options, self._needing_data("total_by"))

    def _coefficients(self, level: float) -> answers.Answer:
        return answers.coefficients(self.terms, self._solution.estimates, self._members, level)

    def _population(self, level: float) -> answers.Answer:
        if self._solution.means is None:
            raise ValueError("Only pooled groups have a population. Use coefficients().")
        return answers.population(self.terms, self._solution.means, len(self._keys), level)

    def _frame(self, table: NativeTable, *others: str) -> Frame:
        options, used = self._options, expressions.columns(*self._design.formula.predictors)
        df = tables.frame(table, [*used, *options.by, *others], optional=options.weights)
        keys = {name: () for name in others if name not in used} | self._keys.to_dict()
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
    ) -> NativeTable:
        options, fits = self._options, self._solution.estimates
        require_free(over, RESERVED | {"latent_std"})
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
            part, start = share[start:][: len(chunk.X)], start + len(chunk.X)
            np.add.at(x, part, chunk.X)
            np.add.at(offset, part, chunk.offset)
            with np.errstate(divide="ignore"):
                np.add.at(noise, part, 1 if chunk.weights is None else 1 / chunk.weights)
        answered, numbers = np.unique(total[live][example], return_inverse=True)
        shares, factor = totals.Shares(numbers, ids[example], x, noise, offset), np.ones(())
        linked = options.pool and options.prior != "population" and len(numbers) > len(answered)
        if linked and fits.status.max() < Status.IMPROPER:
            kept, joint = self._joint
            factor = joint.dependence(numbers, shares.member, x[:, kept])
        noises = options.noise if options.pool or not options.by else "separate"
        forecast, deviations = totals.forecast(shares, fits, factor, noises)
        estimates.warn_if_open(forecast.status, fits.status[ids].max())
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
        options, facts = self._options, [f"{self._solution.rows:,.0f} rows"]
        if options.by:
            how = "pooled" if options.pool else "each alone"
            facts += [f"{len(self._keys):,} groups by {', '.join(options.by)}", how]
        if not options.pool:
            facts += [f"{options.prior} prior"]
        with warnings.catch_warnings(action="ignore"):  # a term may be NaN in every group
            sigma = np.nanmedian(self._solution.sigma_y)
            if options.pool:
                table, note = self._population(0.95), "The population's means"
                del table["std"]
            elif options.by:
                means = self._solution.estimates.marginals(self._members)[0].mean
                quartiles = np.nanpercentile(means, [25, 50, 75], axis=0)
                table = {"term": self.terms, **dict(zip(["25%", "median", "75%"], quartiles))}
                note = "Quartiles of the groups' means, and their median noise"
            else:
                table, note = self._coefficients(0.95), "Means"
                table = {name: table[name] for name in ("term", "mean", "std", "lower", "upper")}
        if "lower" in table:
            note += ", with 95% intervals"
        dof = "" if self.noise_dof is None else f", noise_dof {self.noise_dof:.3g}"
        last = f"sigma_y {sigma:.5g}{dof}, log evidence {self.log_evidence:.2f}"
        below = [f"{note}.", last if self.converged else f"{last}, NOT converged", self._cause]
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


def _by_group(options: TableOptions, whole: bool) -> table_data.Varying:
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
    varying = _by_group(options, whole)
    # A given population is of the weights themselves, and not of their distance from an origin.
    origin = 0.0 if options.prior == "population" else design.origin(df, np.flatnonzero(live))
    return table_data.read(design, df, live, options.by, options.weights, varying, origin)


def fitted(
    design: Design, options: TableOptions, keys: Frame, data: TableData, prior: TablePrior
) -> TableFit:
    """Solve, and warn of whatever went wrong."""
    if options.pool and options.default_varying:
        marked = variances.varying(data.groups.R, design.intercept)
        options = options._replace(varying=tuple(marked.tolist()))
    model = TableFit(design, options, keys, data, prior, solve(design, options, keys, data, prior))
    if lines := failures(model):
        warn("\n".join(lines))
    elif model._cause:
        warn(model._cause, UserWarning)
    return model
