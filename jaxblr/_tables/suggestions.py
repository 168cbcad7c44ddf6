"""What the residuals of a sample of the rows suggest.

A finding needs odds of about a thousand to one, and a size that would change an interval.
"""

import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy import special

from .._learning.noise.mixing import Noises, Residuals
from . import cells, clock, expressions
from . import table as tables
from .design import Design
from .estimates import left_out
from .expressions import Expression
from .formula import quoted
from .group_answers import GroupAnswers
from .mixed.answers import MixedAnswers
from .table import Frame, NativeTable

Values = Float[np.ndarray, " M"]

_RUNS, _RUN, _LEAST_ROWS = 8, 512, 20  # the sample has runs of rows, which keep their neighbours
_CHANCE, _ROUNDING = 1e-3, 1e-12
_LEAST_SKEW, _LEAST_BEND = 0.15, 0.15  # of the span of the middle 90%, and in SDs
_MANY_VALUES = 10
_MOST_TIED = 1 / 3  # with more of y at one value, heavy tails would fit only those rows
_LEAST_CORRELATION, _LEAST_SD_RATIO, _MOST_DOF = 0.2, 1.5, 10
_TIME = re.compile(
    r"(.*[\W_])?(date|time|year|yr|quarter|month|week|day|hour|period|t)(s|time|stamp)?([\W_].*)?",
    re.I,
)


class Sample(NamedTuple):
    df: Frame
    times: Sequence[Frame]  # each has a column that may hold the times of those rows


def sample(table: NativeTable, design: Design, df: Frame, live: Bool[np.ndarray, " N"]) -> Sample:
    rows = np.arange(len(df))
    if len(df) > _RUNS * _RUN:
        rows = np.add.outer(np.linspace(0, len(df) - _RUN, _RUNS).astype(int), rows[:_RUN]).ravel()
    rows, times = rows[live[rows]], []
    dated = [name for name, kind in design.kinds.items() if kind != "numbers"]
    named = [n for n in tables.column_names(table) if isinstance(n, str) and _TIME.fullmatch(n)]
    response = expressions.columns(design.formula.response)
    for name in [name for name in dict.fromkeys(dated + named) if name not in response][:3]:
        with suppress(ValueError):  # the name may occur twice
            column = tables.frame(df.to_native() if name in df.columns else table, [name])
            if not column[name].dtype.is_nested():
                times.append(column[rows])
    return Sample(df[rows], times)


def standardised(design: Design, answers: GroupAnswers | MixedAnswers, df: Frame) -> Values:
    """The residuals of fitted rows over their SDs, or NaN if a row decides its own fit.

    They are NaN too if they are only rounding errors.
    """
    live, z = np.ones(len(df), bool), []
    y = design.values(design.formula.response, df, np.arange(len(df)))
    with warnings.catch_warnings(action="ignore"):
        if not design.formula.serial:  # this needs no other fit
            observed, latent, *_ = answers.rows(df, live, "population", True)
            sds = np.sqrt(observed.scale**2 - 2 * latent.scale**2)
            return np.where(sds > _ROUNDING * abs(y).max(), (y - observed.mean) / sds, np.nan)
        for chunk, mean, scale, noise in answers.at_maximum(df, live):
            z.append(left_out(chunk.target(), mean, scale, noise * np.sqrt(chunk.noises()))[2])
    return np.concatenate(z)


def of_residuals(
    design: Design, own: Sample, z: Values, groupings: Sequence[Sequence[str]], normal: bool
) -> list[str]:
    """`z` are the standardised residuals, or NaN. `normal` is whether the model's tails are."""
    rows, found = np.flatnonzero(np.isfinite(z)), []
    if len(rows) < _LEAST_ROWS or not np.median(abs(z[rows])):
        return []
    df, z, formula = own.df[rows], z[rows], design.formula
    if not formula.serial:
        categories = [expressions.columns(formula.factors[i]) for i in design.levels]
        times = [column[rows] for column in own.times]
        before, after, remedy = _neighbours(df, times, [(), *groupings, *categories])
        scores = _normal_scores(z)
        correlation = scores[before] @ scores[after] / max(len(after), 1) / scores.var()
        least = max(_LEAST_CORRELATION, -special.ndtri(_CHANCE) / np.sqrt(len(after) + 1))
        # Many weights leave a negative correlation in the residuals of any noise.
        few = not (groupings or formula.smooths) and len(design.terms) < len(z) / 10
        if correlation > least or (few and correlation < -least):
            found.append(
                f"Neighbouring residuals have a correlation of {correlation:.2f}. {remedy}"
            )
            z, df = z[after] - correlation * z[before], df[after]
    terms = list(_terms(design, df, groupings))
    if name := _bending(design, terms, z):
        found.append(f"The residuals bend with {name}. Write s({name}), or transform y.")
    if name := _unequal(design, terms, z):
        whole = f"{formula.sigma_formula} + {name}" if formula.sigma_formula else f"~{name}"
        found.append(f'The residuals differ in size. Pass sigma_formula="{whole}".')
    y = design.values(formula.response, df, np.arange(len(df)))
    if normal and np.unique(y, return_counts=True)[1].max() < _MOST_TIED * len(y) and _heavy(z):
        low, middle, high = np.quantile(z, [0.05, 0.5, 0.95])
        if abs(high + low - 2 * middle) > max(_LEAST_SKEW, 3 / np.sqrt(len(z))) * (high - low):
            how = "np.log or np.sqrt" if high + low > 2 * middle else "a power above 1"
            found.append(f"The residuals are skewed. Transform y by {how}.")
        else:
            found.append('The residuals have heavy tails. Pass tails="student".')
    return found


def _normal_scores(x: Values) -> Values:
    """By rank, so that no outlier decides. Ties share theirs."""
    _, inverse, counts = np.unique(x, return_inverse=True, return_counts=True)
    return special.ndtri((counts.cumsum() - counts / 2) / len(x))[inverse]


def _neighbours(
    df: Frame, times: Sequence[Frame], series: Sequence[Sequence[str]]
) -> tuple[np.ndarray, np.ndarray, str]:
    """Pairs of rows that follow each other: in time if a column gives that, or else as they lie."""
    for (name,), column in ((frame.columns, frame) for frame in times):
        with suppress(TypeError, ValueError):  # it may hold anything
            read = cells.read(column, (), (), [name], {})
            tables.present(read, [name], "A time is missing.")
            when = clock.read(read[name])[0]
            for by in (by for by in series if name not in by):
                ids = tables.groups(df, by)[0]
                order = np.lexsort([when, ids])
                same = np.diff(ids[order]) == 0
                if 2 * same.sum() > len(df) and np.diff(when[order])[same].all():
                    keys = ", ".join(map(quoted, by))
                    keys = f", by=[{keys}]" if len(by) > 1 else keys and f", by={keys}"
                    return order[:-1][same], order[1:][same], f"Add ar1({quoted(name)}{keys})."
    remedy = "If the rows lie in order of time, add ar1(time, by=g), and if in groups, (1 | g)."
    return np.arange(len(df) - 1), np.arange(1, len(df)), remedy


class _Term(NamedTuple):
    """Something on which the residuals might depend."""

    name: str
    factor: Expression | None  # None for a grouping
    columns: Float[np.ndarray, "M Q"] | Int[np.ndarray, " M"]  # or each row's level

    def fit(self, y: Values) -> tuple[float, float]:
        """The chance that it would fit noise so well, and the SD of its fitted values."""
        X, y = self.columns, y - y.mean()
        if X.ndim == 1:
            counts = np.bincount(X)
            fitted, rank = np.bincount(X, y)[X] / counts[X], int(np.count_nonzero(counts)) - 1
        else:
            weights, _, rank, _ = np.linalg.lstsq(X := X - X.mean(0), y)  # type: ignore[assignment]
            fitted = X @ weights
        if not (0 < rank < len(y) / 3 and y.any()):
            return 1, 0
        share = min(fitted.var() / y.var(), 1)
        return special.betaincc(rank / 2, (len(y) - rank - 1) / 2, share), fitted.std()

    def curved(self) -> "_Term | None":
        """A cubic in the ranks of a plain number that has many values."""
        X = self.columns
        if X.ndim == 1 or X.shape[1] > 1 or len(np.unique(X)) < _MANY_VALUES:
            return None
        return self._replace(columns=np.vander(special.ndtr(_normal_scores(X[:, 0])), 4)[:, :3])


def _terms(design: Design, df: Frame, groupings: Sequence[Sequence[str]]) -> Iterator[_Term]:
    formula, rows = design.formula, np.arange(len(df))
    axes = [a for smooth in formula.smooths for a in smooth.arguments if a not in formula.factors]
    for i, factor in enumerate([*formula.factors, *axes]):
        name = quoted(factor) if isinstance(factor, str) else expressions.label(factor)
        if i in design.levels:
            yield _Term(name, factor, design.codes(i, df, rows))
        else:
            yield _Term(name, factor, np.atleast_2d(design.values(factor, df, rows)).T)
    modelled = expressions.columns(*(formula.factors[i] for t in formula.sigma_terms for i in t))
    for by in (by for by in groupings if not set(by) <= set(modelled)):
        yield _Term(":".join(f"C({quoted(key)})" for key in by), None, tables.groups(df, by)[0])


def _clearest(terms: Sequence[_Term], y: Values, tests: int) -> _Term | None:
    chances = [term.fit(y)[0] for term in terms]
    return terms[int(np.argmin(chances))] if chances and min(chances) * tests < _CHANCE else None


def _bending(design: Design, terms: Sequence[_Term], z: Values) -> str:
    """The number along which the residuals clearly curve, unless it has a smooth already."""
    smooth = expressions.columns(*design.formula.smooths)
    plain = (t for t in terms if t.factor and not {*expressions.columns(t.factor)} & {*smooth})
    curves = list(filter(None, map(_Term.curved, plain)))
    best = _clearest(curves, scores := _normal_scores(z), len(curves))
    # Ranks of skewed residuals move with their size too, so the residuals themselves must agree.
    clear = best and best.fit(scores)[1] > _LEAST_BEND and _clearest([best], z, len(curves))
    return best.name if best and clear else ""


def _unequal(design: Design, terms: Sequence[_Term], z: Values) -> str:
    """The term that best explains the sizes of the residuals, if one clearly does."""
    formula, sizes = design.formula, _normal_scores(abs(z))
    used = expressions.columns(*(formula.factors[i] for t in formula.sigma_terms for i in t))
    terms = [t for t in terms if not (t.factor and {*expressions.columns(t.factor)} <= {*used})]
    spline = "cr({}, df=4, constraints='center')".format
    curves = [c._replace(name=spline(c.name)) for c in map(_Term.curved, terms) if c]
    tests = len(terms) + len(curves)
    best = _clearest(terms, sizes, tests) or _clearest(curves, sizes, tests)
    logs = np.log(abs(z) + np.median(abs(z)) / 10)
    return best.name if best and np.exp(4 * best.fit(logs)[1]) > _LEAST_SD_RATIO else ""


def _heavy(z: Values) -> bool:
    """By the likelihood of a Student-t, beside that of a normal."""
    seen, best = Residuals(z**2, np.ones(())), -np.inf  # type: ignore[arg-type]
    for dof in 2.0, 4.0, _MOST_DOF, 2.0 * _MOST_DOF:
        noises = Noises(np.median(z**2), np.float64(dof))  # type: ignore[arg-type]
        for _ in range(8):
            noises = noises.with_better_variance(seen)
        if (height := float(noises.log_density(seen))) > best:
            best, heavy = height, dof <= _MOST_DOF
    normal = -len(z) / 2 * (1 + np.log(2 * np.pi * np.mean(z**2)))
    return heavy and best - normal > -np.log(_CHANCE)
