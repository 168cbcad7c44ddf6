"""Find and name the columns that leave a fit undetermined."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

# Columns are called dependent at the first tolerance, and nearly dependent at the second.
EXACTLY, NEARLY = 1e-12, 1e-7
_MAX_NAMED = 5
_CACHED = 2**13  # numbers. With more, BLAS also starts its threads


def triangle(rows: Float[np.ndarray, "*batch N D"]) -> Float[np.ndarray, "*batch M D"]:
    """R of the QR decomposition: at most D rows with the same Gram matrix."""
    return np.linalg.qr(rows, mode="r")  # type: ignore[return-value]


def tall_triangle(
    pick: Callable[[np.ndarray], Float[np.ndarray, "M D"]], rows: Int[np.ndarray, " N"]
) -> Float[np.ndarray, "D D"]:
    """The square `triangle` of many rows, which are picked and reduced while they fit the cache."""
    width = pick(rows[:0]).shape[1]
    length = max(_CACHED // width, 4 * width)
    tops = [triangle(pick(rows[start : start + length])) for start in range(0, len(rows), length)]
    return triangle(np.vstack([*tops, np.zeros((width, width))]))


class Dependence(NamedTuple):
    """The columns that the columns before them explain."""

    kept: Bool[np.ndarray, "*batch D"]
    null: Float[np.ndarray, "*batch D D"]  # for each of the other columns, a w with X w = 0


def lengths(X: Float[np.ndarray, "*batch N D"]) -> Float[np.ndarray, "*batch 1 D"]:
    """Of the columns, without overflow. A column of zeros gets 1."""
    largest = abs(X).max(-2, keepdims=True)
    largest = np.where(largest > 0, largest, 1)
    return largest * np.maximum(np.linalg.norm(X / largest, axis=-2, keepdims=True), 1)


def doubtful(R: Float[np.ndarray, "G D D"]) -> Bool[np.ndarray, " G"]:
    """Which triangles may have a dependent column. The first such column has a tiny pivot."""
    squares = np.einsum("gij,gij->gj", R, R)
    return (np.linalg.diagonal(R) ** 2 <= NEARLY**2 * squares).any(1)


def independent(
    X: Float[np.ndarray, "*batch N D"], tolerance: float = EXACTLY
) -> Bool[np.ndarray, "*batch D"]:
    """Which columns are not combinations of the columns before them.

    With a ridge as small as the tolerance, one factorisation gets past every dependent column.
    Column j of the inverse is then the v that combines column j with the earlier ones best, scaled
    so that |X v|² + |tolerance v|² = 1. The column is dependent if the ridge has the larger part.
    """
    d = X.shape[-1]
    ridge = np.broadcast_to(tolerance * np.eye(d), (*X.shape[:-2], d, d))
    inverse = np.linalg.inv(triangle(np.concatenate([X / lengths(X), ridge], axis=-2)))
    return ((tolerance * inverse) ** 2).sum(-2) < 0.5


def with_stand_ins(
    rows: Float[np.ndarray, "*batch N W"], marks: Bool[np.ndarray, "*batch D"]
) -> Float[np.ndarray, "*batch N+D W"]:
    """Each marked one of the first D columns gives way to one that is 1 in a new row, and else 0.

    A flat weight fits that row exactly. So the other weights, the residual and the volume are those
    of the model without the column, and yet every member of a batch has one shape.
    """
    d, width = marks.shape[-1], rows.shape[-1]
    marks = np.pad(marks, [(0, 0)] * (marks.ndim - 1) + [(0, width - d)])[..., None, :]
    return np.concatenate([np.where(marks, 0, rows), np.where(marks, np.eye(d, width), 0)], axis=-2)


def find(X: Float[np.ndarray, "*batch N D"], tolerance: float = EXACTLY) -> Dependence:
    kept, unit, d = independent(X, tolerance), lengths(X), X.shape[-1]
    if kept.all():
        return Dependence(kept, np.zeros((*kept.shape, d)))
    # Each dependent column is regressed on all the kept ones. Beside a huge offset, what is left of
    # it may lie within the tolerance, and yet be all that determines a later column's weight.
    X = X / unit
    rows = with_stand_ins(X, ~kept)
    Q, R = np.linalg.qr(rows)
    targets = Q[..., :-d, :].mT @ np.where(kept[..., None, :], 0, X)
    weights = np.linalg.solve(R, np.where(kept[..., None], targets, 0))
    return Dependence(kept, (rows[..., -d:, :] - weights) * unit / unit.mT)


def sentences(
    X: Float[np.ndarray, "N D"],
    columns: Dependence,
    terms: Sequence[str],
    tolerance: float = EXACTLY,
) -> str:
    """One for each of the first few dependent columns."""
    unit, nearly, texts = lengths(X)[0], "nearly " if tolerance > EXACTLY else "", []
    for j in np.flatnonzero(~columns.kept)[:_MAX_NAMED].tolist():
        used = abs(columns.null[:j, j]) * unit[:j] > 1e3 * tolerance * unit[j]
        others = [repr(terms[k]) for k in np.flatnonzero(used).tolist()]
        if len(others) > _MAX_NAMED:
            others[_MAX_NAMED:] = [f"and {len(others) - _MAX_NAMED:,} more"]
        if not others:
            texts.append(f"Column {terms[j]!r} is 0 in every row.")
        elif others == ["'intercept'"]:
            texts.append(f"Column {terms[j]!r} is {nearly}constant, like the intercept.")
        else:
            texts.append(f"Column {terms[j]!r} is {nearly}a combination of {', '.join(others)}.")
    return " ".join(texts)


def describe(X: Float[np.ndarray, "N D"], terms: Sequence[str]) -> str:
    """The sentences for the dependent columns, or else the nearly dependent ones, or ""."""
    for tolerance in (EXACTLY, NEARLY) if X.size else ():
        if text := sentences(X, find(X, tolerance), terms, tolerance):
            return text
    return ""
