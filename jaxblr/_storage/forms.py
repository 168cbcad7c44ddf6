"""The stored quantities of the forms that a posterior may hold in place of its triangles.

They have the batch, D and K of that posterior. As in `results`, the names are in users' files.

- `Spectral`: Output k has the weights `mean` + `directions` v. The entries of v have the
  `variances` `(D, K)`, plus the products of the rows of `spread` `(Q, D, K)`. Those that move a
  weight with a proper prior are then multiplied by entry k of `multiples`. The outputs share
  `prior_scale` and `basis`, which give a T, and the rows' triangle `R`. With `directions` = T B, B
  has the `inverse` and the log determinant `log_volume`. `reach` holds the squares that cancel in
  `R` `directions`.
- `Deferred`: The rows `X`, or their triangle, and optionally their `weights` and the `mask`
  `(N, K)`. Each output's R is made from those.
- `LowRank`: `span`, `(N, D)`, has orthonormal rows, in the `units` of the prior's scales. `slots`
  are the indices of the flat weights, padded with D. `inner` is the posterior of the offsets from
  `prior_mean`: along the span, at the slots, and along one direction that stands for all the
  others. `skew` and `leak` bound the span's errors.
"""

import numpy as np

from .._base.pair import Pair
from .._model.deferred import Deferred
from .._model.low_rank import Frame
from .._model.problem import Basis
from .._model.spectral import Spectral
from .._model.spectral_factor import Design
from .._model.wide import LowRank
from .schema import Array, Axes, Inner, Reading, Record, RelativeError, Schema


class Divisor(Array):
    """An array of which the smallest entry too must survive narrowing."""

    def in_memory(self, a: np.ndarray, label: str, reading: Reading) -> np.ndarray | Pair:
        super().in_memory(np.asarray(a[a > 0].min(initial=1)), label, reading)
        return super().in_memory(a, label, reading)


SPECTRAL = Schema(
    "Spectral",
    Spectral,
    {
        "R": Array("*batch D D", held="design.R", precise=True),
        "prior_scale": Array("*batch D | *batch", held="design.basis.scale"),
        "basis": Array("*batch D D", held="design.basis.root", precise=True, optional=True),
        "directions": Array("*batch D D", held="design.directions", precise=True),
        "inverse": Array("*batch D D", held="design.inverse", precise=True),
        "log_volume": Array("*batch", held="design.log_volume", precise=True),
        "reach": Array("*batch D", held="design.reach", precise=True),
        "multiples": Array("*batch K", precise=True),
        "variances": Divisor("*batch D K", precise=True),
        "spread": Array("*batch Q D K", precise=True),
    },
    {"design": Design, "design.basis": Basis},
)

DEFERRED = Schema(
    "Deferred",
    Deferred,
    {
        "X": Array("*batch N D", precise=True),
        "weights": Array("*batch N", precise=True, optional=True),
        "mask": Array("*batch N K", "b", optional=True),
    },
)

FORMS = [SPECTRAL, DEFERRED]  # all but `LowRank`, whose inner posterior may have any of these


def _low_rank_axes(record: Record) -> Axes:
    (n, d), f = record["span"].shape[-2:], record["slots"].shape[-1]
    return {"N+F+1": (n + f + 1,), "D+1": (d + 1,), "1": (1,)}


def low_rank(inner: Schema) -> Schema:
    """That of a `LowRank` whose inner posterior has this schema."""
    fields = {
        "span": Array("*batch N D", held="frame.Q", precise=True),
        "units": Array("*batch D | *batch", held="frame.units", precise=True),
        "slots": Array("*batch F", "i", held="frame.slots", below="D+1"),
        "skew": RelativeError("*batch", held="frame.skew", precise=True),
        "leak": Array("*batch", held="frame.leak", precise=True),
        "prior_mean": Array("*batch D K | *batch D 1", held="origin", precise=True),
        "inner": Inner([inner], features="N+F+1"),
    }
    return Schema("LowRank", LowRank, fields, {"frame": Frame}, _low_rank_axes)
