"""From the parameters of the noise to rows whose noises are independent and equal."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float
from scipy import linalg, sparse

from ..._learning.mixed import blas
from ..._learning.mixed.sums import Sums
from ..._learning.noise import serial
from ..._learning.noise.serial import Spacing
from ..dependence import tall_triangle
from ..design import Design
from ..mixed import data as mixed_data
from ..mixed.data import MixedData
from ..mixed.model import MixedModel
from ..mixed.queries import Query
from ..table_data import TableData, Triangles
from ..table_priors import TablePrior
from ..table_solution import TableOptions
from .data import NoisyData

Each = Float[np.ndarray, " N"]

_MANY_ALIKE = 8  # rows with one gap are replaced by a triangle if they are so many times more
_ALIKE = 0.01  # in the log of a gap


class Parameters(NamedTuple):
    phi: float  # the correlation at the typical gap, or 0
    gamma: Float[np.ndarray, " P"]  # the weights of sigma_formula


class Reweighting(NamedTuple):
    """What heavy tails change in the whitened rows."""

    precisions: Each | float = 1.0
    shifts: Each | float = 0.0  # of y
    noise: float | None = None  # the variance at which it is held


class Table(NamedTuple):
    """What a fit is given."""

    design: Design
    options: TableOptions
    fixed: TableData  # of the rows as they are
    prior: TablePrior
    data: NoisyData


class Whitening:
    """A whitened row is k (now - rho before), where both are over their relative SDs.

    Attributes:
        rows: Those that are used.
        pairs: The rows that `now` and `before` number, times the roots of their weights.
        gaps: Between each two, in typical gaps.
        counts: How many rows each pair stands for.
        rounded: Whether some gaps were rounded, which moves a maximum by under 1% of its SD.
        S: The centred columns of sigma_formula, for each of `pairs`.
    """

    def __init__(
        self,
        table: Table,
        used: Bool[np.ndarray, " N"],
        in_time: bool = True,
        compress: bool = False,
    ) -> None:
        data, self.table = table.data, table
        self.rows = rows = data.rows if used.all() else data.rows.taken(np.flatnonzero(used))
        n, self.spacing, self.centre = len(rows.y), None, rows.S.mean(0)
        self.pairs, self.S = data.residuals(rows), rows.S - self.centre
        self.now, self.before = np.arange(n), np.arange(-1, n - 1).clip(0)
        self.gaps, self.counts = np.full(n, np.inf), np.ones(n)
        self._log_weight, self.rounded = 0.0, False
        if table.options.weights:
            self.pairs = self.pairs.combined(
                sparse.diags_array(np.sqrt(rows.weights), format="csr")
            )
            self._log_weight = np.log(rows.weights).sum()
        if in_time and (call := table.design.formula.serial):
            gaps = rows.gaps()
            if not (gaps < np.inf).any():
                raise ValueError(f"In {call.text}, no series has two rows. Drop that term, or by.")
            self.spacing = Spacing.of(gaps[gaps < np.inf])
            self.gaps = gaps / self.spacing.typical
            if compress and not (self.S.size or self.pairs.Z):
                self._compress()
        self.pairs = self.pairs._replace(X=np.ascontiguousarray(self.pairs.X))

    def _compress(self) -> None:
        """Pairs with one gap are whitened alike, so any with the same sums of products serve.

        Gaps that differ by less than a percent count as one.
        """
        columns = *self.pairs.X.T, self.pairs.offset
        beside = lambda rows: np.stack([c.take(r) for r in (rows, rows - 1) for c in columns]).T
        width = 2 * len(columns)
        bins = (np.log(self.gaps).clip(-50, 50) / _ALIKE + 50.5 / _ALIKE).astype(np.int16)
        sizes = np.bincount(bins)
        order, ends = np.argsort(bins, kind="stable"), sizes.cumsum()
        alone, tops, gaps, counts = np.ones(len(bins), bool), [], [], []
        for k in np.flatnonzero(sizes > _MANY_ALIKE * width):
            rows = order[ends[k] - sizes[k] : ends[k]]
            own = self.gaps[rows]
            equal = own.min() == own.max()
            tops.append(tall_triangle(beside, rows))
            gaps.append(own[0] if equal else own.mean())
            counts.append(len(rows) / width)
            alone[rows], self.rounded = False, self.rounded or not equal
        if not tops:
            return
        both = np.vstack([beside(np.flatnonzero(alone)), *tops]).reshape(-1, len(columns))
        self.gaps = np.append(self.gaps[alone], np.repeat(gaps, width))
        self.counts = np.append(self.counts[alone], np.repeat(counts, width))
        self.pairs = Query([], both[:, :-1], both[:, -1], np.zeros(len(both)))
        self.now, self.before = np.arange(len(both)).reshape(-1, 2).T
        self.S = np.zeros((len(both), 0))

    def shock(self, phi: float) -> float:
        """The SD of the whitened noise, over that of the noise itself.

        Unless the latter is given, it is that of one shock, which the rows tell whatever φ is.
        """
        return 1.0 if self.table.options.sigma_y else float(np.sqrt((1 - phi) * (1 + phi)))

    def coefficients(self, phi: float) -> tuple[Each, Each]:
        """k and rho."""
        if not self.spacing:
            return np.ones(len(self.gaps)), np.zeros(len(self.gaps))
        rho, left = serial.step(phi, self.gaps)
        return self.shock(phi) / np.sqrt(left), rho

    def mixed(self, gamma: Float[np.ndarray, " P"], now: Each, before: Each) -> Query:
        """Each pair's two rows, over their relative SDs and times these factors, added up."""
        columns, inverse_sds = np.column_stack([self.before, self.now]), np.exp(-self.S @ gamma)
        values = np.column_stack([before, now]) * inverse_sds[columns]
        parts = values.ravel(), columns.ravel(), np.arange(0, values.size + 1, 2)
        return self.pairs.combined(sparse.csr_array(parts, shape=(len(columns), len(inverse_sds))))

    def model(
        self, parameters: Parameters, change: Reweighting, options: TableOptions
    ) -> MixedModel:
        (design, _, fixed, prior, data), (k, rho) = self.table, self.coefficients(parameters.phi)
        k, d = k * np.sqrt(change.precisions), len(design.terms)
        rows = self.mixed(parameters.gamma, k, -k * rho)
        Xy = np.column_stack(
            [rows.X[:, -d:], np.sqrt(change.precisions) * change.shifts - rows.offset]
        )
        top = tall_triangle(Xy.__getitem__, np.arange(len(Xy)))
        # S is centred, so the relative SDs add nothing to the volume.
        log_weight = self._log_weight + 2 * (self.counts * np.log(k)).sum()
        groups = fixed.groups
        parts = top[:-1, :-1], top[:-1, -1], abs(top[-1, -1]), float(len(self.rows.y)), log_weight
        worst = groups.error.max(), groups.status.max()
        whole = fixed._replace(
            groups=Triangles._make(np.array([a]) for a in (*parts, *worst)), shared=top[:0]
        )

        basis = mixed_data.fixed_basis(top)
        dense = top @ basis
        if rows.Z or rows.X.shape[1] > d:
            dense = np.hstack([rows.X[:, :-d], blas.tall_times(Xy, basis)])
        terms = mixed_data.terms_of(design, mixed_data.groupings(design, options), data.keys)
        sums = MixedData(data.keys, data.bases, basis, Sums.of(terms, rows.Z, dense))
        if change.noise:
            options = options._replace(sigma_y=float(np.sqrt(change.noise)))
        return MixedModel(design, options, whole, prior, sums)

    def prior_axes(self) -> Float[np.ndarray, "P R"]:
        """The gamma = axes g for which a standard normal g gives each term a variance of 1.

        That variance is over the term's distinct values, so a rare level is like any other, and
        neither the reference level nor a column's unit matters.
        """
        design, blocks = self.table.design, [np.zeros((0, 0))]
        owners = design.owners(design.formula.sigma_terms)[1:]
        for term in np.unique(owners):
            S = self.S[:, owners == term]
            units = np.where(np.ptp(S, axis=0) > 0, np.ptp(S, axis=0), np.inf)
            labels = np.einsum("np,p->n", S, np.cos(np.arange(S.shape[1])) / units).round(12)
            S = S[np.unique(labels, return_index=True)[1]] / units
            _, sizes, turn = np.linalg.svd(S - S.mean(0), full_matrices=False)
            kept = sizes > 1e-9 * sizes.max(initial=0)
            blocks.append(
                turn[kept].T / sizes[kept] / units[:, None] * np.sqrt(len(S) / max(kept.sum(), 1))
            )
        return linalg.block_diag(*blocks)
