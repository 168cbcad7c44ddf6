"""The rows that the estimator accepts, and what it remembers of them, all in float64."""

import copy
import dataclasses
import datetime
from typing import Any, NamedTuple

import jax
import narwhals as nw
import numpy as np
from jaxtyping import Float

from .._backend.padding import bucket, resized
from .._base.pair import Pair
from .._model.summarize import merge, summarize
from .._model.summary import Summary
from .stream import summarize_stream

Array = Float[np.ndarray, "..."]

_TIMES = datetime.date, datetime.time, datetime.timedelta, np.datetime64, np.timedelta64
_CONSTANT = 2.0**-50  # a column that varies by less than this fraction does so by rounding alone
_NUMBERS = {bool, int, float, np.float32, np.float64, np.int32, np.int64}


class TrainingData(NamedTuple):
    """The rows so far, with the highest-weighted row subtracted from X to avoid cancellation.

    With a flat intercept, that shift does not change the predictions. A row's weight counts it.
    """

    # A Summary, or None at first. Or the rows (X, Y) while they are far smaller, or must be kept.
    data: Any
    origin: Array | None  # None if there is no intercept
    heaviest: float = 0.0
    counts: Array | None = None  # of rows that are kept

    def design(self, X: Array) -> Array:
        return X if self.origin is None else np.insert(X - self.origin, 0, 1, axis=1)

    @property
    def n(self) -> float:
        return float(self.data.count) if isinstance(self.data, Summary) else self._counts.sum()

    @property
    def _counts(self) -> Array:
        return np.ones(len(self.data[0])) if self.counts is None else self.counts

    def spreads(self) -> Array:
        """Each column's SD, or without an intercept its root mean square.

        A constant column has its size instead, or 1 if that is 0.
        """
        X = np.asarray(self.data._R.high) if isinstance(self.data, Summary) else self.data[0]
        X = X if self.counts is None else X * np.sqrt(self.counts)[:, None]
        if self.origin is None:
            sizes = np.linalg.norm(X, axis=0) / np.sqrt(self.n)
            return np.where(sizes > 0, sizes, 1)
        ones, X, sizes = X[:, 0], X[:, 1:], abs(self.origin)
        centred = X - np.outer(ones, ones @ X / (ones @ ones))
        spreads = np.linalg.norm(centred, axis=0) / np.sqrt(self.n)
        return np.where(spreads > _CONSTANT * sizes, spreads, np.where(sizes > 0, sizes, 1))

    def added(self, X: Array, Y: Array, counts: Array | None, keep: bool) -> "TrainingData":
        """With `keep`, the rows are never summarised."""
        i, weight = (0, 1.0) if counts is None else (counts.argmax(), counts.max())
        seen = self._moved(X[i].copy(), weight) if weight > self.heaviest else self
        X, earlier = seen.design(X), seen.data
        if isinstance(earlier, tuple):
            if counts is not None or self.counts is not None:
                counts = np.append(self._counts, np.ones(len(X)) if counts is None else counts)
            X, Y, earlier = np.vstack([earlier[0], X]), np.vstack([earlier[1], Y]), None
        if keep or (earlier is None and counts is None and X.shape[1] > max(len(X), 100)):
            return seen._replace(data=(X.copy(), Y.copy()), counts=copy.copy(counts))

        rows = bucket(max(len(X), 1024))  # so that the folds of a small data set share a program
        if rows * X.shape[1] < 2**17:
            X, Y, weights, mask = (resized(a, rows) for a in (X, Y, counts, np.ones(len(X), bool)))
            summary = summarize(X, Y, weights=weights, mask=mask)
        else:
            summary = summarize_stream([(X, Y, counts)])
        if counts is not None:  # as precisions they gave the right sums, but not the right count
            total, zero = (Pair(jax.numpy.float64(a), None) for a in (counts.sum(), 0))
            summary = dataclasses.replace(summary, _count=total, _log_weight=zero)
        summary = summary if earlier is None else merge(earlier, summary)
        return seen._replace(data=jax.tree.map(np.asarray, summary), counts=None)

    def _moved(self, origin: Array, weight: float) -> "TrainingData":
        if self.origin is None:
            return self
        data, step = self.data, np.append(0, self.origin - origin)
        shifted = lambda X: X + X[:, :1] * step
        if isinstance(data, Summary):
            data = dataclasses.replace(data, _R=jax.tree.map(shifted, data._R))
        elif data is not None:
            data = shifted(data[0]), data[1]
        return TrainingData(data, origin, weight, self.counts)


def require_plain(name: str, value: Any, declared: str = "") -> None:
    """Raise if converting `value` to floats would strip it of a unit or of a mask.

    Times would become ticks of whatever unit they happen to have. Nulls become NaN, which
    scikit-learn refuses. `declared` is the type of the column that the values come from.
    """
    if value is None or type(value) in _NUMBERS:
        return
    if isinstance(value, list | tuple):
        for item in () if _NUMBERS.issuperset(map(type, value)) else value:
            require_plain(name, item, declared)
    elif isinstance(value, _TIMES) or _has_unit(value):
        _refuse(name, declared or type(value).__name__)
    elif isinstance(value, np.ndarray):
        if np.any(getattr(value, "mask", False)):
            raise ValueError(
                f"{name} is a {type(value).__name__} with masked entries. "
                "Drop those rows, or fill them in."
            )
        if value.dtype.kind in "mM":
            _refuse(name, declared or value.dtype)
        if value.dtype == object:
            require_plain(name, list(value.flat), declared)
    elif hasattr(value, "iloc") and value.ndim == 2:  # pandas, whose names may be repeated
        for i, (label, dtype) in enumerate(value.dtypes.items()):
            if dtype.kind not in "biuf" or _has_unit(dtype):
                require_plain(f"Column {label!r} of {name}", value.iloc[:, i])
    elif isinstance(table := nw.from_native(value, pass_through=True), nw.DataFrame):
        for label, dtype in table.schema.items():
            if not dtype.is_numeric():
                require_plain(f"Column {label!r} of {name}", table[label].to_native())
    elif hasattr(value, "__array__"):
        dtype = getattr(value, "dtype", getattr(value, "type", ""))
        if _has_unit(dtype):
            _refuse(name, dtype)
        require_plain(name, np.asarray(value), "" if str(dtype) == "object" else str(dtype))


def _has_unit(value: object) -> bool:
    """Whether it is a quantity of Pint, Astropy or unyt, a pandas period, or the dtype of one."""
    # A table's columns pass for attributes, so only arrays may have one that their class lacks.
    owner = value if isinstance(value, np.ndarray) else type(value)
    names = (name for name in ("unit", "units", "freqstr") if hasattr(owner, name))
    return any(getattr(value, name) is not None for name in names)


def _refuse(name: str, kind: object) -> None:
    raise TypeError(
        f"{name} has the type {kind}, whose unit would be lost. Convert it to plain numbers, in "
        'the same way for fit and predict: for example (t - start) / np.timedelta64(1, "D").'
    )
