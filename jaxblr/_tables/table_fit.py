"""What `fit_table` and `fit_groups` return."""

import dataclasses
import numbers
import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property, partial
from typing import Any, ClassVar, Literal

import numpy as np
from jaxtyping import Float, Int
from scipy import sparse

from .._base import display, inputs
from .._base.status import Status, failures, warn
from .._model.accuracy import LOO_EXCESS_LEVERAGE
from .._model.prior import Prior
from . import (
    answers,
    estimates,
    explained,
    expressions,
    intake,
    marginal_means,
    report,
    suggestions,
    table_data,
    table_priors,
)
from . import table as tables
from . import untransform as untransforms
from .design import Design
from .estimates import Members
from .group_answers import GroupAnswers, needing
from .mixed import data as mixed_data
from .mixed.answers import MixedAnswers
from .mixed.data import MixedData
from .mixed.model import Mixed, MixedModel
from .noise import data as noisy_data
from .noise import model as noisy_model
from .noise.answers import NoisyAnswers
from .noise.data import NoisyData
from .noise.model import Noisy
from .noise.whitening import Table
from .suggestions import Sample
from .table import Frame, NativeTable
from .table_data import TableData
from .table_priors import TablePrior
from .table_solution import TableOptions, TableSolution, solve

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
    _mixed: Mixed | None = None  # only a formula with bars or smooths has it
    _noisy: Noisy | None = None  # or this instead, with ar1, sigma_formula or tails
    _sample: Sample | None = None  # of the rows, until it is stored

    _advice: ClassVar[str] = " A TableFit has its own .predict, .coefficients and .update."

    @property
    def terms(self) -> list[str]:
        """The names of the weights, without those of bars and smooths."""
        return self._design.terms[: (self._design.term_of >= 0).sum()]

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
        For pooled groups or smooths with `integrate=False`, and after `fit_groups`, it is that of
        the maximum: the REML or the ML log likelihood.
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

    @property
    def r_squared(self) -> float | Float[np.ndarray, " G"]:
        """The share of y's weighted variance that the fitted values explain, with their effects.

        Without an intercept it is of y's squares. With `pool=False` there is one for each group.
        """
        data, each = needing(self._data, "r_squared"), bool(self._options.by) > self._options.pool
        fits, total = self._solution.estimates, explained.total(data, self._design.intercept, each)
        if self._mixed:
            left: Any = self._mixed.learned.residual
        elif isinstance(self._answers, NoisyAnswers):
            left = self._answers.residual
        else:
            left = explained.residual(data, fits, each)
        with np.errstate(all="ignore"):
            return 1 - left / total if each else float(1 - left / total)

    def coefficients(self, level: float = 0.95) -> NativeTable:
        """A table of the terms that do not vary, or with `by` a row for each group and term.

        `scale` is the classical standard error.
        """
        return answers.per_group(self._keys, self._coefficients(level))

    def effects(self, group: str, level: float = 0.95) -> NativeTable:
        """A table of how each level of a grouping differs from the population, for each term.

        For a smooth's text, such as `"s(x)"`, it is that smooth on a grid.
        """
        if self._terms is None:
            raise ValueError("Only pooled groups and smooths have effects. Use coefficients().")
        keys, values = self._terms.effects(group, level, self._keys.implementation)
        intake.require_free(keys.columns, intake.ESSENTIAL - {"status"})
        return answers.per_group(keys, values)

    def variances(self, level: float = 0.95) -> NativeTable:
        """A table with a row for each SD, in which `other` is null, and for each correlation.

        `estimate` is the maximum, and the interval is the posterior's. `edf` is a smooth's
        effective number of weights.
        """
        if self._terms:
            values = self._terms.variances(level)
        elif self._options.by:
            raise ValueError("These groups have no learned population. Their noise is sigma_y.")
        else:
            values = answers.of_noise(float(self.sigma_y), self._solution.estimates.dof[0], level)
        return answers.with_nulls(values, self._keys.implementation)

    def population(self, level: float = 0.95) -> NativeTable:
        """A table of each term's population mean, with its SD and interval, and `between_std`."""
        return answers.per_group(self._keys.select(), self._population(level))

    def contrast(self, weights: Mapping[str, float], level: float = 0.95) -> NativeTable:
        """A table of a weighted sum of the terms in each group, and its chance to be positive."""
        if not isinstance(weights, Mapping) or not weights:
            raise TypeError("contrast takes a dict from term to weight, such as {'a': 1, 'b': -1}.")
        x, fits, members = (
            np.zeros(len(self._design.terms)),
            self._solution.estimates,
            self._members,
        )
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
        std = sums.std
        if isinstance(self._answers, MixedAnswers):
            sums, std = self._answers.weights(x[None], bool(self._options.by))
        return answers.per_group(self._keys, answers.of_sums(sums, std, level, signed=True))

    def means(
        self,
        table: NativeTable,
        column: str | Sequence[str] | Mapping[str, Any],
        pairs: bool = False,
        *,
        level: float = 0.95,
        untransform: bool = False,
    ) -> NativeTable:
        """A table of the mean response over some rows, with a column set to each value in turn.

        The means are the population's: pooled groups' effects count only if their column is set.

        Args:
            table: The rows to average over.
            column: A category, several, or a dict that gives each column its values.
            pairs: Whether to give the difference of each `first` and `second` instead.
            level: The probability inside each interval.
            untransform: Whether to undo the left side on each mean, as in `predict`.
        """
        inputs.switch("pairs", pairs)
        inputs.switch("untransform", untransform)
        if pairs and untransform:
            raise ValueError("A difference cannot be undone. That of logarithms is a log ratio.")
        keys = self._known_keys
        values = marginal_means.settings(self._design, keys, column)
        intake.require_free(values, intake.ESSENTIAL - {"term", "status"})
        source = self._terms or self._answers
        if self._terms:
            whole = [g.by for g in self._terms.model.groupings if set(g.by) <= set(values)]
            keys = {name: keys[name] for by in whole for name in by}
        used = [*expressions.columns(*self._design.formula.predictors), *keys]
        grid, copies = marginal_means.stacked(table, used, values)
        df = self._design.cleaned(copies, keys, None)
        live = tables.present(df, df.columns, "Fill them in, or drop those rows.")
        rows, whole_keys = len(df) // len(grid), {"known": list(keys)} if self._terms else {}
        names, mix = marginal_means.averages(grid, rows, pairs)
        total = np.arange(len(grid)).repeat(rows)
        sums = source.sums(df, live, "population", total, mix, True, **whole_keys)
        if untransform:
            undo = untransforms.inverse(self._design)
            return answers.per_group(names, untransforms.of_rows(undo, sums.latent, level))
        return answers.per_group(names, answers.of_sums(sums.latent, sums.latent_std, level, pairs))

    def predict(
        self,
        new_table: NativeTable,
        level: float | Unseen = 0.95,
        *,
        latent: bool = False,
        untransform: bool = False,
        total_by: str | Sequence[str] | None = None,
        missing: Literal["raise", "keep"] = "raise",
        unseen: Unseen = "population",
    ) -> NativeTable:
        """A table of predictions of the formula's left side, with intervals for new observations.

        Args:
            new_table: It needs the predictors and the groupings. After a weighted fit, a table
                without the weights gets only `mean` and `latent_std`.
            level: The probability inside each interval. `unseen` may stand in its place.
            latent: Whether the interval is for the mean response, without the noise.
            untransform: Whether to undo a monotone left side, such as `np.log(y)`. The columns are
                then `median`, `lower` and `upper`.
            total_by: Columns, for each value of which to predict the sum of its rows. With `[]`
                there is one sum of all. By default the result is row for row.
            missing: With `"keep"`, a row with a gap gets nulls, or in pandas NaN, and so does its
                total.
            unseen: A group that was not fitted is a new draw from the population, or raises.
        """
        if isinstance(level, str):
            unseen, level = level, 0.95
        inputs.switch("latent", latent)
        inputs.switch("untransform", untransform)
        undo = untransforms.inverse(self._design) if untransform else None
        over = () if total_by is None else tables.names("total_by", total_by)
        df = self._frame(new_table, *over)
        live = tables.answerable(df, missing)
        nulls = answers.needing_weights(df, self._options.weights, latent)
        if total_by is None:
            rows = self._answers.rows(df, live, unseen, latent)
            if undo:
                values = untransforms.of_rows(undo, rows.latent if latent else rows.observed, level)
            else:
                values = rows.columns(level, latent)
            return answers.per_row(df, live, values, [name for name in nulls if name in values])

        response = self._design.formula.response
        intake.require_free(over, intake.RESERVED | {"median" if undo else "latent_std"})
        if not (undo or untransforms.is_linear(response)):
            raise ValueError(
                f"A sum of {expressions.label(response)} is no total of the column itself. Pass "
                "untransform=True for that, or add up the draws of sample()."
            )
        if self._lopsided:
            warn(self._lopsided, UserWarning)
        if not live.any():
            raise ValueError("The table has no complete row to take a total of.")
        tables.present(df, over, "A total needs a key in every row. Fill them in, or drop them.")
        total, keys = tables.groups(df, over)
        answered, numbers = np.unique(total[live], return_inverse=True)
        if undo:
            draws = self._answers.draws(df, live, unseen, latent)
            values = untransforms.of_totals(undo, draws, numbers, level)
            nulls = [] if latent or not nulls else list(values)
        else:
            if not isinstance(response, str):
                message = f"These are totals of {expressions.label(response)}, not of a raw column."
                warn(message, UserWarning)
            each = sparse.eye_array(len(answered), format="csr")
            values = self._answers.sums(df, live, unseen, numbers, each, latent).columns(
                level, latent
            )
        whole = np.bincount(total, ~live) == 0
        values = {name: a[whole[answered]] for name, a in values.items()}
        return answers.per_row(keys, whole, values, nulls, keep=True)

    def sample(
        self, table: NativeTable, draws: int, seed: int = 0, latent: bool = False
    ) -> Float[np.ndarray, "draws rows"]:
        """Joint draws of the formula's left side for a table's rows, or with `latent` of its mean.

        Rows of one group that was not fitted share one draw from the population.
        """
        inputs.switch("latent", latent)
        count, seed = inputs.integer("draws", draws, 1), inputs.integer("seed", seed, 0)
        df, weights = self._frame(table), self._options.weights
        if weights and weights not in df.columns and not latent:
            raise ValueError(
                f"The fit was weighted, so new observations need the column {weights!r}. Add it, "
                "or pass latent=True."
            )
        live = tables.present(df, df.columns, "Fill them in, or drop those rows.")
        if not len(df):
            return np.zeros((count, 0))
        return np.vstack([*self._answers.draws(df, live, "population", latent).parts(count, seed)])

    def residuals(self, table: NativeTable) -> NativeTable:
        """A table that predicts each of the fitted rows from all the others, row for row.

        `mean` and `std` are that prediction, `z` is `(y - mean) / std`, and `leverage` is the share
        of its own y in a row's fitted value. What was learned is held at its maximum.
        """
        data = needing(self._data, "residuals")
        df = intake.frame(table, self._design, self._known_keys, self._options.weights)
        live = tables.answerable(df, "raise" if self._options.missing == "raise" else "keep")
        live = tables.weighted(df, live, self._options.weights)
        values, cross, checksum = np.zeros((4, len(df))), np.zeros(len(self._design.terms)), 0
        for chunk, mean, scale, noise in self._answers.at_maximum(df, live):
            noise = noise * np.sqrt(chunk.noises())
            values[:, chunk.rows] = estimates.left_out(chunk.target(), mean, scale, noise)
            values[0, chunk.rows] += chunk.offset
            checksum += table_data.checksum_of(chunk)
            cross += chunk.target(data.origin) / chunk.noises() @ chunk.X
        if (values[3] > 1 + LOO_EXCESS_LEVERAGE).any():
            raise ValueError("These rows cannot have been in the fit. For new rows use predict.")
        if not data.agrees(checksum, cross):
            message = (
                "This is not the table that the model was fitted on. Residuals hold only for rows "
                "that were in the fit: for any others, use predict."
            )
            warn(message, UserWarning)
        return answers.per_row(
            df, live, dict(zip(("mean", "std", "z", "leverage"), values[:, live]))
        )

    def update(self, table: NativeTable) -> "TableFit":
        """A new model with these rows too. It keeps the levels and the knots."""
        design, options, old = self._design, self._options, needing(self._data, "update")
        df = intake.frame(table, design, self._known_keys, options.weights)
        if not len(df):
            return self
        read_keys = (
            (*options.by, *design.formula.keys) if isinstance(design.formula.source, str) else ()
        )
        live = tables.weighted(df, intake.complete(df, read_keys, options.missing), options.weights)
        varying = intake.by_group(options, old.groups.whole)
        new = table_data.read(design, df, live, options.by, options.weights, varying, old.origin)
        keys, data = table_data.combined(self._keys, old, *new, varying)
        del new  # it may be as large as the model
        mixed = self._mixed and self._mixed.data
        if mixed:
            mixed = mixed.plus(mixed_data.read(design, options, df, live, data, mixed))
        noisy = self._noisy and self._noisy.data
        if noisy:
            more = noisy_data.read(design, options, df, live, old.origin, noisy.tails, noisy.bases)
            noisy = noisy.plus(design, more)
        design = design.extended(df, np.flatnonzero(live))
        return fitted(design, options, keys, data, self._next_prior, mixed or noisy, self._sample)

    @property
    def _next_prior(self) -> TablePrior:
        """A stored model may hold a proper prior under the name "weak", which no new fit takes."""
        weak = self._options.prior == "weak"
        return table_priors.given("weak", self._design) if weak else self._prior

    @property
    def _members(self) -> Members:
        """Those that were fitted. Under a model of the noise, all groups share the first."""
        count = len(self._keys) if self._options.by else 1
        return np.zeros(count, int) if self._noisy else np.arange(count)

    @cached_property
    def _known_keys(self) -> dict[str, Any]:
        """The keys that each column of a grouping had."""
        series = self._noisy.data.series_keys if self._noisy else None
        frames = [self._keys, *self._groupings, *([] if series is None else [series])]
        return {name: keys[name] for keys in frames for name in keys.columns}

    @property
    def _groupings(self) -> Sequence[Frame]:
        """The keys of each bar."""
        held = self._mixed or self._noisy
        return held.data.keys if held else ()

    @cached_property
    def _answers(self) -> GroupAnswers | MixedAnswers:
        design, options, fits = self._design, self._options, self._solution.estimates
        if self._noisy:
            table = Table(design, options, needing(self._data, "It"), self._prior, self._noisy.data)
            return NoisyAnswers(table, self._noisy.noise, fits)
        if not self._mixed:
            return GroupAnswers(design, options, self._keys, self._data, self._prior, fits)
        model = MixedModel(
            design, options, needing(self._data, "It"), self._prior, self._mixed.data
        )
        return MixedAnswers(model, self._mixed.learned, fits)

    @cached_property
    def _terms(self) -> MixedAnswers | None:
        """What knows the variances and the effects. For pooled groups it is made when needed."""
        options = self._options
        if isinstance(self._answers, MixedAnswers):
            return self._answers
        if not options.pool or options.prior == "population" or not any(options.varying):
            return None
        data, noises = needing(self._data, "That"), np.ones(len(self._keys))
        if options.noise != "shared":
            noises = self._solution.estimates.noise[:-1] / self.sigma_y
        mixed, data = mixed_data.of_groups(self._design, options, self._keys, data, noises)
        model = MixedModel(self._design, options, data, self._next_prior, mixed)
        learned, mixture, solution = model.learn()
        return MixedAnswers(model, learned, solution.estimates, mixture)

    def _coefficients(self, level: float) -> answers.Answer:
        if isinstance(self._answers, MixedAnswers):
            return self._answers.coefficients(level)
        return answers.coefficients(self.terms, self._solution.estimates, self._members, level)

    def _population(self, level: float) -> answers.Answer:
        if self._solution.means is None:
            raise ValueError("Only pooled groups have a population. Use coefficients().")
        return answers.population(self.terms, self._solution.means, len(self._keys), level)

    def _frame(self, table: NativeTable, *others: str) -> Frame:
        options, used = self._options, expressions.columns(*self._design.formula.predictors)
        df = tables.frame(table, [*used, *self._known_keys, *others], optional=options.weights)
        keys = {name: () for name in others if name not in used} | self._known_keys
        return self._design.cleaned(df, keys, options.weights)

    @property
    def _batch_shape(self) -> tuple[int, ...]:
        return ()

    @property
    def _cause(self) -> str:
        return self._solution.cause

    @property
    def _lopsided(self) -> str:
        return self._answers.lopsided if isinstance(self._answers, NoisyAnswers) else ""

    @cached_property
    def _suggestions(self) -> Sequence[str]:
        """What the residuals suggest."""
        if self._sample is None or not len(df := self._sample.df):
            return ()
        z = suggestions.standardised(self._design, self._answers, df)
        groupings = [keys.columns for keys in (self._keys, *self._groupings) if keys.columns]
        normal = not (self._noisy and self._noisy.noise.heavy)
        return suggestions.of_residuals(self._design, self._sample, z, groupings, normal)

    def _report(self) -> report.Report:
        options, facts = self._options, [f"{self._solution.rows:,.0f} rows"]
        for keys in () if options.by else self._groupings:
            facts += [f"{len(keys):,} groups by {':'.join(keys.columns)}"]
        if options.by:
            how = "pooled" if options.pool else "each alone"
            facts += [f"{len(self._keys):,} groups by {', '.join(options.by)}", how]
        if (heavy := self._noisy and self._noisy.noise.heavy) and heavy.gross:
            facts += [f"gross errors left out: {heavy.gross:,}"]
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
        parts: list[Any] = [
            display.title(self, *facts),
            self._design.formula.text,
            *(f"log sigma {text}" for text in filter(None, [self._design.formula.sigma_formula])),
            table,
            f"{note}.",
        ]
        if isinstance(self._answers, MixedAnswers):
            with suppress(MemoryError):  # a fit at the maximum may be too large to integrate
                parts += report.of_variances(self._answers.variances(0.95))
        dof = "" if self.noise_dof is None else f", noise_dof {self.noise_dof:.3g}"
        share = "" if options.by else f", R² {self.r_squared:.3f}"
        last = f"sigma_y {sigma:.5g}{dof}{share}, log evidence {self.log_evidence:.2f}"
        return [
            *parts,
            last if self.converged else f"{last}, NOT converged",
            *filter(None, [self._cause, self._lopsided]),
            *self._suggestions,
        ]

    def __repr__(self) -> str:
        return report.text(self._report())

    def _repr_html_(self) -> str:
        return report.as_html(self._report())


def fitted(
    design: Design,
    options: TableOptions,
    keys: Frame,
    data: TableData,
    prior: TablePrior,
    held: MixedData | NoisyData | None = None,
    sample: Sample | None = None,
) -> TableFit:
    """Solve, and warn of whatever went wrong."""
    options = intake.with_varying(options, data, design)
    made = partial(TableFit, design, options, keys, data, prior, _sample=sample)
    if isinstance(held, NoisyData):
        table = Table(design, options, data, prior, held)
        noise, solution, parts = noisy_model.learn(table)
        source = NoisyAnswers(table, noise, solution.estimates, parts)
        solution = source.with_population(solution) if options.by else solution
        model = made(solution, _noisy=Noisy(held, noise))
        vars(model)["_answers"] = source
    elif mixed := held:
        terms = MixedModel(design, options, data, prior, mixed)
        learned, mixture, solution = terms.learn()
        model = made(solution, Mixed(mixed, learned))
        # The factor is at hand, and would be slow to make again.
        vars(model)["_answers"] = MixedAnswers(terms, learned, solution.estimates, mixture)
    else:
        model = made(solve(design, options, keys, data, prior))
    if lines := failures(model):
        warn("\n".join(lines))
    elif model._cause:
        warn(model._cause, UserWarning)
    return model
