"""The priors that `fit_table` offers by name, from the first table's moments."""

import numbers
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from .._base import inputs
from .._base.pair import Pair
from .._model.prior import Prior
from . import dependence
from .dependence import triangle
from .design import Design

WIDTH = 2.5  # of the weak prior, in SDs of y
_UNSEEN = 1000  # how much wider it is where the data show no scale


class TablePrior(NamedTuple):
    """The leaves of a `Prior`, in NumPy."""

    mean: Float[np.ndarray, " D"]
    scale: Float[np.ndarray, " D"]
    root: Float[np.ndarray, "D D"] | None = None

    @property
    def flat(self) -> Bool[np.ndarray, " D"]:
        return self.scale == np.inf

    def of(self, kept: Bool[np.ndarray, " D"]) -> Prior:
        root = None if self.root is None else Pair(self.root[kept][:, kept], None)
        return Prior.tree_unflatten(1, (self.mean[kept], self.scale[kept], root))


def kind(prior: Any) -> str:
    if isinstance(prior, Mapping):
        return "given"
    if not isinstance(prior, str):
        raise TypeError(
            'prior must be "weak", "flat", "learned" or a dict from term to (mean, scale), got '
            f"{type(prior).__name__}."
        )
    inputs.one_of("prior", prior, "weak", "flat", "learned")
    return prior


def given(prior: Any, design: Design) -> tuple[TablePrior, Bool[np.ndarray, " D"]]:
    """What a dict says, with the other columns flat, and which columns it names."""
    d = len(design.terms)
    mean, scale, named = np.zeros(d), np.full(d, np.inf), np.zeros(d, bool)
    for term, pair in prior.items() if isinstance(prior, Mapping) else ():
        columns = design.select("prior", term)
        valid = isinstance(pair, tuple | list | np.ndarray) and len(pair) == 2
        valid = valid and all(isinstance(a, numbers.Real) for a in pair)
        if not (valid and np.isfinite(pair[0]) and pair[1] >= 0):
            raise ValueError(
                f"prior[{term!r}] must be a finite mean and an SD of 0 or more, got {pair!r}."
            )
        if (named & columns).any():
            raise ValueError(f"prior names a column of {term!r} twice. Keep one of the entries.")
        (mean[columns], scale[columns]), named = pair, named | columns
    return TablePrior(mean, scale), named


def build(prior: Any, design: Design, top: Float[np.ndarray, "D+1 D+1"], rows: float) -> TablePrior:
    """`top` is the triangle of the table's weighted [X y]."""
    (mean, scale, _), named = given(prior, design)
    rest, first = ~named, int(design.intercept)
    rest[:first] = False
    if kind(prior) == "flat" or not rest.any():
        return TablePrior(mean, scale)

    # Below the intercept's row, the columns are centred. A constant one keeps its own size.
    whole, spread = np.linalg.norm(top, axis=0), np.linalg.norm(top[first:], axis=0)
    varies = spread > 1e-12 * whole
    spread = np.where(varies, spread, np.where(whole > 0, whole, rows**0.5))
    if kind(prior) == "learned":
        return TablePrior(mean, np.where(rest, spread[-1] / spread[:-1], scale))

    used = np.flatnonzero(rest | (np.arange(len(rest)) < first))
    kept, null, _ = dependence.find(top[:, used], [""] * len(used))
    directions = _UNSEEN * null / spread[used]
    directions[np.ix_(kept, kept)] = np.linalg.inv(triangle(top[:, used[kept]]))
    root = np.diag(np.where(scale == np.inf, 1, scale))
    directions = WIDTH * (1 if varies[-1] else _UNSEEN) * spread[-1] * directions[first:, first:]
    if not kept.all():
        # A rotation keeps the covariance, and leaves no column of X @ root that is only rounding.
        directions = (
            directions @ np.linalg.qr(np.random.default_rng(0).normal(size=directions.shape)).Q
        )
    root[np.ix_(rest, rest)] = directions
    return TablePrior(mean, np.where(rest, np.linalg.norm(root, axis=1), scale), root)
