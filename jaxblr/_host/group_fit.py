"""What `fit_groups` returns."""

import dataclasses
from typing import Any, Literal

import jax
import narwhals as nw
import numpy as np
from jaxtyping import Array, Float, Int

from .. import _display, _inputs
from .._interval import central_interval
from .._learned import Pooled
from .._posterior import Posterior
from .._predict import predict
from .._prior import Prior
from . import table as tables
from .table import Columns

RESERVED = {"term", "mean", "std", "lower", "upper", "status"}


def bucket(n: int) -> int:
    """The next of four sizes per doubling."""
    step = 1 << max(n.bit_length() - 3, 6)
    return -(-max(n, 1) // step) * step


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class GroupFit:
    """A regression for each group of a table, and the population that they come from."""

    _learned: Pooled  # its last posterior is that of a new group
    _keys: tables.Frame
    _columns: Columns
    _bare_labels: bool
    _n_rows: int

    @property
    def labels(self) -> list[Any]:
        """The groups' keys in ascending order, as tuples if `by` was a list."""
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
        """The noise SD. With `noise="per_group"`, the scale of the groups' noises."""
        return float(self._learned.sigma_y)

    @property
    def noise_dof(self) -> float | None:
        """With `noise="per_group"`, how alike the groups' noises are. Otherwise None."""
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
        d, prior = len(self.terms), self.prior
        mean, between = (np.broadcast_to(a, d).astype(float) for a in (prior.mean, prior.scale))
        std = np.sqrt(np.diag(self._learned.mean_cov))
        half = _quantile(None, level) * std
        ends = {"lower": mean - half, "upper": mean + half}
        return {"term": self.terms, "mean": mean, "std": std, **ends, "between_std": between}

    def coefficients(self, level: float = 0.95) -> Any:
        """A table with a row for each group and term: its mean, SD, interval and status."""
        post, d, count = self._learned.posterior, len(self.terms), len(self._keys)
        with jax.enable_x64(True):
            parts = post.mean, post.std, *post.interval(level)
        values = dict(
            zip(("mean", "std", "lower", "upper"), (np.array(a)[:-1].ravel() for a in parts))
        )
        keys = nw.maybe_reset_index(self._keys[np.repeat(np.arange(count), d)])
        status = np.repeat(self.status, d)
        return _beside(keys, {"term": self.terms * count, **values, "status": status}).to_native()

    def predict(
        self,
        new_table: Any,
        unseen: Literal["population", "raise"] = "population",
        *,
        level: float = 0.95,
    ) -> Any:
        """A table of predictions, row for row, with intervals for new observations.

        A group that was not in the fit is predicted as a new draw from the population, unless
        `unseen="raise"`. The column of weights is used if the table has it.
        """
        _inputs.one_of("unseen", unseen, "population", "raise")
        columns = self._columns
        df = tables.frame(new_table, [*columns.by, *columns.x], optional=columns.weights)
        for name in df.columns:
            tables.refuse(name, tables.gaps(df, name), "missing", "Fill them in, or drop them.")
        ids, keys = tables.groups(df, columns.by)
        ids = tables.match(keys, self._keys)[ids]
        if unseen == "raise":
            problem, remedy = "a group that was not fitted", 'unseen="population" predicts those.'
            tables.refuse(", ".join(columns.by), ids < 0, problem, remedy)

        n, post = len(df), self._learned.posterior
        length = min(bucket(n), max(64, 2**20 // len(self.terms) ** 2))
        total = max(1, -(-n // length)) * length
        rows = tables.rows(df, columns._replace(y=""), np.ones(n, bool), total)
        inputs = np.pad(ids % (len(self._keys) + 1), (0, total - n)), rows.X, rows.weights
        with jax.enable_x64(True):
            parts = [
                _predict_rows(post, *jax.tree.map(lambda a, i=i: a[i : i + length], inputs))
                for i in range(0, total, length)
            ]
            quantiles = _quantile(None if self.noise_dof is None else post.dof, level)
        mean, std, latent, scale = (np.concatenate(a)[:n, 0] for a in zip(*parts))
        half = scale * np.broadcast_to(quantiles, len(self._keys) + 1)[ids]
        values = {"mean": mean, "std": std, "latent_std": latent}
        values |= {"lower": mean - half, "upper": mean + half}
        return _beside(df, values).select(*values).to_native()

    @property
    def _batch_shape(self) -> tuple[int, ...]:
        return ()

    def __repr__(self) -> str:
        table, columns = self._population(0.95), self._columns
        model = f"{columns.y} by {', '.join(columns.by)}"
        title = _display.title(self, model, f"{len(self._keys):,} groups", f"{self._n_rows:,} rows")
        dof = "" if self.noise_dof is None else f", noise_dof {self.noise_dof:.3g}"
        state = "converged" if self.converged else "NOT converged"
        last = f"  sigma_y {self.sigma_y:.5g}{dof}, log evidence {self.log_evidence:.2f}, {state}"
        return "\n".join([title, _display.table("term", table.pop("term"), table), last])


def _beside(df: tables.Frame, values: dict[str, Any]) -> tables.Frame:
    series = (nw.new_series(name, v, backend=df.implementation) for name, v in values.items())
    return df.with_columns(*series)


def _quantile(dof: Float[Array, " G"] | None, level: float) -> np.ndarray:
    """The half-width of a central interval, in scales."""
    with jax.enable_x64(True):
        zero = np.zeros(np.shape(0 if dof is None else dof))
        return np.asarray(central_interval(zero, zero + 1, dof, zero.ndim, level)[1])  # type: ignore[arg-type]


@jax.jit
def _predict_rows(
    post: Posterior, ids: Array, X: Array, weights: Array | None
) -> tuple[Array, ...]:
    def one(i: Array, x: Array, weight: Array | None) -> Any:
        return predict(post[i], x[None], weights=None if weight is None else weight[None])

    pred = jax.vmap(one)(ids, X, weights)
    return pred.mean, pred.std, pred.latent_std, pred.scale
