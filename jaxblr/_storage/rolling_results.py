"""The stored quantities of regressions through time.

These names are in users' files. The axes are N rows, D terms, M fits, P forecasts and G series.

- `RollingFit`: The records `posterior` and `forecast`; `log_evidence`, `log_evidence_per_row`;
  optionally the prior `drift`, and `elapsed`.
- `RollingTableFit`: `terms`; `keys`, a table of the columns `by` and `order`; `fits`, a record of
  `Marginals`, `Mixtures` or `Estimates`; for each row, its member in `fit_of` or -1, and whether it
  is `predicted`; the record `forecast`, and optionally `drifts`.
- `Marginals`: For each member and weight, the `mean`, the `scale` and whether the rows leave it
  `open`. For each member, `dof` and `status`.
- `Mixtures`: Those of `Marginals`, with a `dof` for each member and weight.
- `Drifts`: `smoothed`, a record of `Mixtures`. For each series: `sds`, of the noise and then of
  each term's step; their `quantiles`, at 31 even normal scores from -3 to 3; and one of its rows in
  the table, in `rows`. `step` says in words how long a step lasts.
- `Forecast`: For each predicted row, `mean`, `scale`, `latent_scale`, `dof` and `status`.
"""

from typing import Any

import numpy as np

from .._base.status import Status
from .._model.rolling import RollingFit
from .._tables.drift_fits import NORMALS, Mixtures
from .._tables.drifts import Drifts
from .._tables.estimates import Forecast, Marginals, Student
from .._tables.rolling_table import RollingTableFit
from .keys import Table
from .results import POSTERIOR, PREDICTIVE, PRIOR
from .schema import Array, Part, PytreeSchema, Reading, Schema, Several
from .table_results import ESTIMATES, TEXT

ROLLING_FIT = PytreeSchema(
    "RollingFit",
    RollingFit,
    {
        "log_evidence": Array("*batch"),
        "log_evidence_per_row": Array("*batch N"),
        "posterior": Part([POSTERIOR], "*batch N"),
        "forecast": Part([PREDICTIVE], "*batch N"),
        "drift": Part([PRIOR], "*batch", held="_step", optional=True),
        "elapsed": Array("*batch N", held="_elapsed", optional=True),
    },
)


def _forecast(observed: Student, latent: np.ndarray, status: np.ndarray) -> Forecast:
    return Forecast(observed, observed._replace(scale=latent), status)


FORECAST = Schema(
    "Forecast",
    Forecast,
    {
        "mean": Array("P", held="observed.mean"),
        "scale": Array("P", held="observed.scale"),
        "dof": Array("P", held="observed.dof"),
        "latent_scale": Array("P", held="latent.scale"),
        "status": Array("P", "i", among=Status),
    },
    {"": _forecast, "observed": Student, "latent": lambda scale: scale},
)

MARGINALS = Schema(
    "Marginals",
    Marginals,
    {
        "mean": Array("M D"),
        "scale": Array("M D"),
        "dof": Array("M"),
        "status": Array("M", "i", among=Status),
        "open": Array("M D", "b"),
    },
)
MIXTURES = Schema("Mixtures", Mixtures, {**MARGINALS.fields, "dof": Array("M D")})

DRIFTS = Schema(
    "Drifts",
    Drifts,
    {
        "smoothed": Part([MIXTURES]),
        "sds": Array("G 1+D"),
        "quantiles": Array("G 1+D Q"),
        "rows": Array("G", "i", below="N"),
        "step": TEXT,
    },
)


class RollingFits(Part):
    """A record may hold whole estimates, of which a rolling fit shows only the marginals."""

    def read(self, stored: Any, label: str, reading: Reading) -> Marginals:
        fits = super().read(stored, label, reading)
        return fits if isinstance(fits, Marginals) else fits.kept_marginals()


ROLLING_TABLE_FIT = Schema(
    "RollingTableFit",
    RollingTableFit,
    {
        "terms": Several(TEXT, "D", list, held="_terms"),
        "keys": Table("N", whole=True, held="_keys"),
        "fits": RollingFits([MARGINALS, MIXTURES, ESTIMATES], held="_fits"),
        "fit_of": Array("N", "i", below="M", held="_fit_of"),
        "predicted": Array("N", "b", held="_predicted"),
        "forecast": Part([FORECAST], held="_forecast"),
        "drifts": Part([DRIFTS], held="_drifts", optional=True),
    },
    axes=lambda record: {
        "P": (int(np.count_nonzero(record["predicted"])),),
        "1+D": (1 + len(record["terms"]),),
        "Q": NORMALS.shape,
    },
)
