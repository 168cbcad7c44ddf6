"""The stored quantities of a model with ar1, sigma_formula or tails.

These names are in users' files. The axes are R rows, of which U are used, B dense columns, P
columns of sigma_formula, T groupings with Q effects in all, and W nodes.

- `Noisy`: For a model of the noise. `tails` as it was given; `keys` and `bases` as in `Mixed`, and
  optionally `series_keys`. For each row: its dense columns `X`, `y` less the offsets and the
  origin, `weights`, the columns `S` of `sigma_formula`, its `levels` and `values` in each grouping,
  its `series`, its steps in `times`, and whether it is `used`. For each node, of which the first is
  the maximum: `phis`, `gammas`, `shares`, and in `learned` a record of `Variances`. Optionally the
  record `heavy`, and the `quantiles` of φ, each γ and the dof, at 241 even normal scores from -6 to
  6. Its `Estimates` have one member, even with groups.
- `Variances`: `root`, `noise`, `edf`, `residual`, `nodes`, `kept` and `doubts`, as in `Mixed`.
- `Heavy`: The Student-t's `dof`, its squared scale in `variance`, the `spare` rows, and the number
  of `gross` errors. For each used row, the `precisions` and the `shifts` of y in the last fit.
"""

import numpy as np

from .._learning.mixed.sampler import NORMALS
from .._tables.design import Design
from .._tables.mixed import data as mixed_data
from .._tables.mixed.model import Learned
from .._tables.noise.data import KeptRows, NoisyData
from .._tables.noise.model import Heavy, Noise, Noisy
from .._tables.table_solution import TableOptions
from .keys import Table
from .mixed_results import LEARNED, Apart, each
from .schema import Array, Part, Plain, Schema, Several

VARIANCES = Schema("Variances", Learned, LEARNED)
HEAVY = Schema(
    "Heavy",
    Heavy,
    {
        "dof": Plain(float),
        "variance": Plain(float),
        "spare": Plain(float),
        "gross": Plain(int),
        "precisions": Array("U"),
        "shifts": Array("U"),
    },
)
NOISY = Schema(
    "Noisy",
    Noisy,
    {
        "tails": Plain(object, held="data.tails"),
        "keys": each(Table("L"), "data.keys"),
        "bases": each(Array("Q Q"), "data.bases"),
        "series_keys": Apart(Table("L"), held="data.series_keys", optional=True),
        "X": Array("R B", held="data.rows.X"),
        "y": Array("R", held="data.rows.y"),
        "weights": Array("R", held="data.rows.weights"),
        "S": Array("R P", held="data.rows.S"),
        "levels": Array("R T", "i", held="data.rows.levels"),
        "values": Array("R Q", held="data.rows.values"),
        "series": Array("R", "i", held="data.rows.series"),
        "times": Array("R", held="data.rows.times"),
        "used": Array("R", "b", held="noise.used"),
        "phis": Array("W", held="noise.phis"),
        "gammas": Array("W P", held="noise.gammas"),
        "shares": Array("W", held="noise.shares"),
        "learned": Several(Part([VARIANCES]), "W", held="noise.learned"),
        "heavy": Part([HEAVY], held="noise.heavy", optional=True),
        "quantiles": Array("quantities Z", held="noise.quantiles", optional=True),
    },
    {"data": NoisyData, "data.rows": KeptRows, "noise": Noise},
    lambda record: {"U": (int(np.count_nonzero(record["used"])),), "Z": NORMALS.shape},
)


def require_consistent(design: Design, options: TableOptions, noisy: Noisy | None) -> None:
    formula = design.formula
    if noisy is None:
        if formula.serial or formula.sigma_formula:
            raise ValueError("its formula does not match its noise")
        return
    (tails, keys, bases, series_keys, rows), noise = noisy
    groupings = mixed_data.groupings(design, options)
    terms = mixed_data.terms_of(design, groupings, keys)
    width = sum(term.size for term in terms[len(keys) :]) + len(design.terms)
    effects, sigma = [len(g.effects) for g in groupings], len(design.names(formula.sigma_terms)) - 1
    pairs = [
        ([known.columns for known in keys], [list(g.by) for g in groupings]),
        ([] if series_keys is None else series_keys.columns, list(formula.series)),
        (list(map(len, bases)), effects),
        (
            [a.shape[1] for a in (rows.X, rows.S, rows.levels, rows.values)],
            [width, sigma, len(keys), sum(effects)],
        ),
        (tails == "normal", noise.heavy is None),
    ]
    if (
        any(a != b for a, b in pairs)
        or ((rows.levels < 0) | (rows.levels >= [*map(len, keys)])).any()
    ):
        raise ValueError("its rows do not match its formula")
