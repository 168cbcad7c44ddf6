"""What the estimator remembers of its rows, whose weights count them. All is in float64."""

import dataclasses
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Float

from .._kernels.pair import Pair
from .._summary import Summary, merge
from .stream import summarize_stream

Array = Float[np.ndarray, "..."]


def length(n: int, base: int) -> int:
    """JAX compiles for each shape, so rows go to it in a few lengths only."""
    return next(base**power for power in range(5, 64) if base**power >= n)


def padded(a: Array, rows: int) -> Array:
    return np.pad(a, [(0, rows - len(a))] + [(0, 0)] * (a.ndim - 1))


class Seen(NamedTuple):
    """A flat intercept absorbs any shift exactly, and one to the heaviest row keeps most digits."""

    data: Any  # a Summary, the rows (X, Y) while they are far smaller, or None
    origin: Array | None  # None if there is no intercept
    heaviest: float = 0.0

    def design(self, X: Array) -> Array:
        return X if self.origin is None else np.insert(X - self.origin, 0, 1, axis=1)

    @property
    def n(self) -> float:
        return float(self.data.count) if isinstance(self.data, Summary) else len(self.data[0])

    def added(self, X: Array, Y: Array, counts: Array | None) -> "Seen":
        i, weight = (0, 1.0) if counts is None else (counts.argmax(), counts.max())
        seen = self._moved(X[i].copy(), weight) if weight > self.heaviest else self
        X, earlier = seen.design(X), seen.data
        if isinstance(earlier, tuple):
            counts = None if counts is None else np.append(np.ones(len(earlier[0])), counts)
            X, Y, earlier = np.vstack([earlier[0], X]), np.vstack([earlier[1], Y]), None
        if earlier is None and counts is None and X.shape[1] > max(len(X), 100):
            return seen._replace(data=(X.copy(), Y.copy()))

        rows = length(len(X), 4)
        block = rows if rows * X.shape[1] < 2**19 else None
        summary = summarize_stream([(X, Y, counts)], chunk_size=block)
        if counts is not None:  # as precisions they gave the right sums, but not the right count
            total, zero = (Pair(jax.numpy.float64(a), None) for a in (counts.sum(), 0))
            summary = dataclasses.replace(summary, _count=total, _log_weight=zero)
        summary = summary if earlier is None else merge(earlier, summary)
        return seen._replace(data=jax.device_get(summary))

    def _moved(self, origin: Array, weight: float) -> "Seen":
        if self.origin is None:
            return self
        data, step = self.data, np.append(0, self.origin - origin)
        shifted = lambda X: X + X[:, :1] * step
        if isinstance(data, Summary):
            data = dataclasses.replace(data, _R=jax.tree.map(shifted, data._R))
        elif data is not None:
            data = shifted(data[0]), data[1]
        return Seen(data, origin, weight)


def output(summary: Summary, k: int) -> Summary:
    """The summary of one column of y."""
    own = lambda tree: jax.tree.map(lambda a: a[..., k : k + 1], tree)
    parts = {name: own(getattr(summary, name)) for name in ("_z", "_residual", "_slack")}
    return dataclasses.replace(summary, **parts, _outputs=())
