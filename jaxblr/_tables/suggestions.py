"""What the residuals of a sample of the rows suggest about the noise.

A finding needs odds of about a thousand to one, and a size that would change an interval.
"""

import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float
from scipy import special

from .._learning.noise.mixing import Noises, Residuals
from . import cells, clock, expressions
from . import table as tables
from .design import Design
from .estimates import left_out
from .formula import quoted
from .group_answers import GroupAnswers
from .mixed.answers import MixedAnswers
from .table import Frame, NativeTable

Values = Float[np.ndarray, " M"]

_RUNS, _RUN, _LEAST_ROWS = 8, 512, 20  # the sample has runs of rows, which keep their neighbours
_CHANCE, _ROUNDING = 1e-3, 1e-12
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
    df, z = own.df[rows], z[rows]
    categories = [expressions.columns(design.formula.factors[i]) for i in design.levels]
    if not design.formula.serial:
        times = [column[rows] for column in own.times]
        before, after, remedy = _neighbours(df, times, [(), *groupings, *categories])
        scores = _normal_scores(z)
        correlation = scores[before] @ scores[after] / max(len(after), 1) / scores.var()
        if correlation > max(_LEAST_CORRELATION, -special.ndtri(_CHANCE) / np.sqrt(len(after) + 1)):
            found.append(
                f"Neighbouring residuals have a correlation of {correlation:.2f}. {remedy}"
            )
            z, df = (z[after] - correlation * z[before]), df[after]
    if term := _unequal(design, df, z, groupings):
        found.append(
            f'The size of the residuals changes with {term}. Put that in sigma_formula="~{term}".'
        )
    y = design.values(design.formula.response, df, np.arange(len(df)))
    if normal and np.unique(y, return_counts=True)[1].max() < _MOST_TIED * len(y) and _heavy(z):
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


def _unequal(design: Design, df: Frame, z: Values, groupings: Sequence[Sequence[str]]) -> str:
    """The term that best explains the sizes of the residuals, if one clearly does."""
    sizes = np.column_stack([_normal_scores(abs(z)), np.log(abs(z) + np.median(abs(z)) / 10)])
    sizes, tests = sizes - sizes.mean(0), []
    for name, fitted, rank in _fits(design, df, sizes, groupings):
        if 0 < rank < len(z) / 3:
            share = min(fitted[:, 0].var() / max(sizes[:, 0].var(), 1e-300), 1)
            chance = special.betaincc(rank / 2, (len(z) - rank - 1) / 2, share)
            tests.append((chance, np.exp(4 * fitted[:, 1].std()), name))
    chance, ratio, name = min(tests, default=(1, 1, ""))
    return name if chance * len(tests) < _CHANCE and ratio > _LEAST_SD_RATIO else ""


def _fits(
    design: Design, df: Frame, sizes: Float[np.ndarray, "M 2"], groupings: Sequence[Sequence[str]]
) -> Iterator[tuple[str, Float[np.ndarray, "M 2"], int]]:
    """For each factor and grouping that sigma_formula lacks: its fit to the sizes, and its rank."""
    formula, rows = design.formula, np.arange(len(df))
    modelled = [formula.factors[i] for term in formula.sigma_terms for i in term]
    axes = [axis for smooth in formula.smooths for axis in smooth.arguments]
    for number, factor in enumerate([*formula.factors, *axes]):
        name = quoted(factor) if isinstance(factor, str) else expressions.label(factor)
        if factor in modelled:
            continue
        if number in design.levels:
            yield name, *_by_level(design.codes(number, df, rows), sizes)
        else:
            X = np.atleast_2d(design.values(factor, df, rows)).T
            X = X - X.mean(0)
            weights, _, rank, _ = np.linalg.lstsq(X, sizes)
            yield name, X @ weights, int(rank)
    for by in (by for by in groupings if not set(by) <= set(expressions.columns(*modelled))):
        yield (
            ":".join(f"C({quoted(key)})" for key in by),
            *_by_level(tables.groups(df, by)[0], sizes),
        )


def _by_level(ids: np.ndarray, sizes: Float[np.ndarray, "M 2"]) -> tuple[np.ndarray, int]:
    counts = np.bincount(ids)
    means = np.transpose([np.bincount(ids, column) for column in sizes.T])
    return means[ids] / counts[ids, None], int(np.count_nonzero(counts)) - 1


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
