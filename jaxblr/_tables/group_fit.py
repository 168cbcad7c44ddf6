"""What `fit_groups` returns."""

import dataclasses
from functools import cached_property
from typing import Any, ClassVar, Literal

import jax
import narwhals as nw
import numpy as np
from jaxtyping import Int

from .._base import display
from .._learning.learned import Pooled
from .._model.prior import Prior
from . import answers, estimates
from . import table as tables
from .estimates import Estimates
from .table import Columns

RESERVED = {"term", "mean", "std", "lower", "upper", "status"}


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class GroupFit:
    """A regression for each group of a table, and the population that they come from."""

    _learned: Pooled  # its last posterior is that of a new group
    _keys: tables.Frame
    _columns: Columns
    _bare_labels: bool
    _n_rows: int
    _cause: str = ""  # why groups are improper, for messages

    _advice: ClassVar[str] = (
        " A GroupFit holds many regressions: use its own .predict and .coefficients, and to add "
        "rows, call fit_groups on the longer table."
    )

    @property
    def labels(self) -> list[Any]:
        """The groups' keys in order, as tuples if `by` was a list."""
        return [key[0] for key in self._keys.rows()] if self._bare_labels else self._keys.rows()

    @property
    def terms(self) -> list[str]:
        """The names of the weights."""
        return self._columns.terms

    @property
    def prior(self) -> Prior:
        """The population of the weights, on the host in float64."""
        return jax.device_get(self._learned.prior)

    @property
    def sigma_y(self) -> float:
        """The noise SD. If each group has its own, the scale of the groups' noises."""
        return float(self._learned.sigma_y)

    @property
    def noise_dof(self) -> float | None:
        """If each group has its own noise, how alike those are. Otherwise None."""
        return None if self._learned.noise_dof is None else float(self._learned.noise_dof)

    @property
    def log_evidence(self) -> float:
        """The log evidence of the whole table: the REML or the ML log likelihood."""
        return float(self._learned.log_evidence)

    @property
    def converged(self) -> bool:
        """Whether the search reached a maximum."""
        return bool(self._learned.converged)

    @property
    def status(self) -> Int[np.ndarray, " G"]:
        """The `Status` of each group, in the order of `labels`."""
        return np.asarray(self._learned.status)[:-1]

    def population(self, level: float = 0.95) -> Any:
        """A table of each term's population mean, with its SD and interval, and `between_std`."""
        return nw.from_dict(self._population(level), backend=self._keys.implementation).to_native()

    def _population(self, level: float) -> dict[str, Any]:
        found = estimates.population(self._learned)
        return answers.population(self.terms, found, len(self._keys), level)

    def coefficients(self, level: float = 0.95) -> Any:
        """A table with a row for each group and term: its mean, SD, interval and status."""
        values = answers.coefficients(self.terms, self._estimates.of(slice(-1)), level)
        del values["scale"], values["dof"]
        return answers.per_group(self._keys, values)

    def predict(
        self,
        new_table: Any,
        unseen: Literal["population", "raise"] = "population",
        *,
        level: float = 0.95,
        missing: Literal["raise", "keep"] = "raise",
    ) -> Any:
        """A table of predictions, row for row, with intervals for new observations.

        A group that was not in the fit is predicted as a new draw from the population, unless
        `unseen="raise"`. After a weighted fit, a table without the weights gets only `mean` and
        `latent_std`. With `missing="keep"`, a row with a missing value or key gets nulls, or in
        pandas NaN.
        """
        columns = self._columns
        df = tables.frame(new_table, [*columns.by, *columns.x], optional=columns.weights)
        live = tables.answerable(df, missing)
        ids = answers.fitted_groups(df, live, self._keys, self._estimates, unseen)
        X, _, weights, _ = tables.rows(df, columns._replace(y=""), live, len(df))
        weights = None if weights is None else weights[live]
        found = self._estimates.forecast(ids, X[live], weights)
        nulls = answers.needing_weights(df, columns.weights)
        return answers.per_row(df, live, found.columns(level), nulls)

    @cached_property
    def _estimates(self) -> Estimates:
        return estimates.of(self._learned.posterior)

    @property
    def _batch_shape(self) -> tuple[int, ...]:
        return ()

    def __repr__(self) -> str:
        table, columns = self._population(0.95), self._columns
        model = f"{columns.y} by {', '.join(columns.by)}"
        title = display.title(self, model, f"{len(self._keys):,} groups", f"{self._n_rows:,} rows")
        dof = "" if self.noise_dof is None else f", noise_dof {self.noise_dof:.3g}"
        state = "converged" if self.converged else "NOT converged"
        last = f"  sigma_y {self.sigma_y:.5g}{dof}, log evidence {self.log_evidence:.2f}, {state}"
        lines = [title, display.table("term", table.pop("term"), table), last]
        return "\n".join(lines + [f"  {self._cause}"] * bool(self._cause))
