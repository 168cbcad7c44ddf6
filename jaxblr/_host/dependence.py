"""Name the columns that leave a fit undetermined."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

# Columns are called dependent at the first tolerance, and nearly dependent at the second.
_TOLERANCES = {"": 1e-12, "nearly ": 1e-7}
_MAX_NAMED = 5


def triangle(rows: Float[np.ndarray, "*batch N D"]) -> Float[np.ndarray, "*batch M D"]:
    """R of the QR decomposition: at most D rows with the same Gram matrix."""
    return np.linalg.qr(rows, mode="r")  # type: ignore[return-value]


class Dependence(NamedTuple):
    """The columns that the columns before them explain."""

    kept: Bool[np.ndarray, " D"]
    null: Float[np.ndarray, "D D"]  # for each of the other columns, a w with X w = 0
    sentences: list[str]


def find(X: Float[np.ndarray, "N D"], terms: Sequence[str], nearly: str = "") -> Dependence:
    unit = np.maximum(abs(X).max(0), np.finfo(float).tiny)
    unit *= np.maximum(np.linalg.norm(X / unit, axis=0), 1)
    (d,), tolerance = unit.shape, _TOLERANCES[nearly]
    R = triangle(np.vstack([X / unit, np.zeros((d, d))]))
    kept, null, sentences = np.ones(d, bool), np.zeros((d, d)), []
    while kept.any():
        # Each column of the inverse holds the weights by which the earlier ones explain it. Their
        # rounding counts too, in proportion to those weights.
        index, pivots = np.flatnonzero(kept), R.diagonal()
        with np.errstate(all="ignore"):
            weights = np.linalg.inv(R + np.diag(abs(pivots) <= tolerance))
            weights /= weights.diagonal().copy()
        dependent = abs(pivots) <= tolerance * abs(weights).sum(0)
        if not dependent.any():
            break
        i = dependent.argmax()
        j, weights = index[i], weights[:, i]
        kept[j], null[index, j] = False, weights * (unit[j] / unit[index])
        others = [repr(terms[k]) for k in index[:i][abs(weights[:i]) > 1e3 * tolerance]]
        sentences.append(_sentence(terms[j], others, nearly))
        R = triangle(np.delete(R, i, 1))
    return Dependence(kept, null, sentences[:_MAX_NAMED])


def _sentence(term: str, others: list[str], nearly: str) -> str:
    if not others:
        return f"Column {term!r} is 0 in every row."
    if others == ["'intercept'"]:
        return f"Column {term!r} is {nearly}constant, like the intercept."
    return f"Column {term!r} is {nearly}a combination of {', '.join(others)}."


def describe(X: Float[np.ndarray, "N D"], terms: Sequence[str]) -> str:
    """A sentence for each column that the columns before it explain, or "" if there is none."""
    found = (" ".join(find(X, terms, nearly).sentences) for nearly in _TOLERANCES)
    return next(filter(None, found), "") if X.size else ""
