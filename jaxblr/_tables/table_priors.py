"""The priors that `fit_table` offers by name."""

import numbers
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Bool, Float

from .._base import inputs
from .._base.pair import Pair, joined
from .._model.prior import Prior
from .design import Design


class TablePrior(NamedTuple):
    """The leaves of a `Prior`, in NumPy. A population, or a stored model, may have a root."""

    mean: Float[np.ndarray, " D"]
    scale: Float[np.ndarray, " D"]
    root: Float[np.ndarray, "D D"] | None = None

    @property
    def flat(self) -> Bool[np.ndarray, " D"]:
        return self.scale == np.inf

    def whole(self) -> Prior:
        return self.restricted(np.ones(len(self.mean), bool))

    def restricted(self, kept: Bool[np.ndarray, " D"]) -> Prior:
        root = None if self.root is None else Pair(self.root[kept][:, kept], None)
        return Prior.tree_unflatten(1, (self.mean[kept], self.scale[kept], root))


def of_prior(prior: Prior, d: int) -> TablePrior:
    """`prior` is in float64, and has one output."""
    mean, scale = (np.full(d, np.ravel(np.asarray(a)), float) for a in (prior.mean, prior._scale))
    root = None if prior._root is None else np.array(joined(jax.device_get(prior._root)), float)
    return TablePrior(mean, scale, root)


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


def given(prior: Any, design: Design) -> TablePrior:
    """What a dict says. The other columns are flat, and so are all if it is not a dict."""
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
    return TablePrior(mean, scale)


def standardised(design: Design, top: Float[np.ndarray, "D+1 D+1"], rows: float) -> TablePrior:
    """One SD of y for each SD of a column. `top` is the triangle of the table's weighted [X y]."""
    # Below the intercept's row, the columns are centred. A constant one keeps its own size.
    first = int(design.intercept)
    whole, spread = np.linalg.norm(top, axis=0), np.linalg.norm(top[first:], axis=0)
    spread = np.where(spread > 1e-12 * whole, spread, np.where(whole > 0, whole, rows**0.5))
    scale = spread[-1] / spread[:-1]
    scale[:first] = scale[design.term_of < 0] = np.inf
    return TablePrior(np.zeros(len(scale)), scale)


def weak(prior: TablePrior, name: str, design: Design) -> Bool[np.ndarray, " D"]:
    """The flat columns whose prior is given a height, so that the evidence can judge them."""
    marks = prior.flat & (name != "flat")
    marks[: design.intercept] = False
    return marks
