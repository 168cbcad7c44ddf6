"""What a model without bars or smooths answers about rows."""

from collections.abc import Iterator
from functools import cached_property

import numpy as np
from jaxtyping import Bool, Int
from scipy import sparse

from .._base.status import Status
from .._learning.population import Population
from . import answers, estimates, table_solution, totals
from . import table as tables
from .answers import Draws, Live
from .design import Chunk, Design
from .estimates import Estimates, Prediction, Student, Values
from .table import Frame
from .table_data import TableData
from .table_priors import TablePrior
from .table_solution import TableOptions


class GroupAnswers:
    """Each method takes a table, and the rows of it that have no gap."""

    def __init__(
        self,
        design: Design,
        options: TableOptions,
        keys: Frame,
        data: TableData | None,
        prior: TablePrior,
        fits: Estimates,
    ) -> None:
        self._design, self._options, self._keys = design, options, keys
        self._data, self._prior, self._fits = data, prior, fits

    @cached_property
    def _at_maximum(self) -> Estimates:
        options, data = self._options._replace(integrate=False), needing(self._data, "residuals")
        return table_solution.solve(self._design, options, self._keys, data, self._prior).estimates

    @cached_property
    def _joint(self) -> tuple[Bool[np.ndarray, " D"], Population]:
        """Only totals need it, so a model does not carry it until then."""
        return table_solution.joint(self._options, needing(self._data, "total_by"))

    def _chunks(
        self, df: Frame, live: Live, response: bool = False
    ) -> Iterator[tuple[Chunk, slice]]:
        start = 0
        for chunk in self._design.chunks(df, np.flatnonzero(live), response, self._options.weights):
            yield chunk, slice(start, start := start + len(chunk.X))

    def rows(self, df: Frame, live: Live, unseen: str, latent: bool) -> Prediction:
        """Of each live row. `latent` matters only where other rows tell of its noise."""
        ids = answers.fitted_groups(df, live, self._keys, self._fits, unseen)
        values, status = np.zeros((4, len(ids))), np.zeros(len(ids), np.int32)
        for chunk, rows in self._chunks(df, live):
            new, mean, status[rows] = self._fits.forecast(
                ids[rows], chunk.X, chunk.weights, chunk.offset
            )
            values[:, rows] = *new, mean.scale
        estimates.warn_if_open(status, self._fits.status[ids])
        new = Student(*values[:3])
        mean = new._replace(scale=values[3])
        return Prediction(new, mean, new.std, mean.std)

    def sums(
        self,
        df: Frame,
        live: Live,
        unseen: str,
        total: Int[np.ndarray, " M"],
        mix: sparse.csr_array,
        latent: bool,
    ) -> Prediction:
        """`total` numbers the total of each live row, and each row of `mix` combines the totals."""
        options, fits = self._options, self._fits
        ids = answers.fitted_groups(df, live, self._keys, fits, unseen)
        group = tables.groups(df, options.by, live)[0]
        count = group.max() + 1
        pairs, share = np.unique(total * count + group, return_inverse=True)
        x = np.zeros((len(pairs), len(self._design.terms)))
        noise, offset = np.zeros((2, len(pairs)))
        for chunk, rows in self._chunks(df, live):
            np.add.at(x, share[rows], chunk.X)
            np.add.at(offset, share[rows], chunk.offset)
            np.add.at(noise, share[rows], chunk.noises())

        # The shares of one group in the totals that a row of `mix` combines become one share.
        member, mixed = np.zeros(count, int), mix[:, pairs // count].tocoo()
        member[group] = ids
        pairs, share = np.unique(mixed.row * count + pairs[mixed.col] % count, return_inverse=True)
        add = sparse.csr_array((mixed.data, (share, mixed.col)), shape=(len(pairs), len(x)))
        parts = pairs // count, member[pairs % count], add @ x, add**2 @ noise, add @ offset
        shares, factor = totals.Shares(*parts), np.ones(())
        linked = options.pool and options.prior != "population" and len(pairs) > mix.shape[0]
        if linked and fits.status.max() < Status.IMPROPER:
            kept, joint = self._joint
            factor = joint.dependence(shares.total, shares.member, shares.x[:, kept])
        noises = options.noise if options.pool or not options.by else "separate"
        prediction, status = totals.forecast(shares, fits, factor, noises)
        estimates.warn_if_open(status, fits.status[ids].max())
        return prediction

    def draws(self, df: Frame, live: Live, unseen: str, latent: bool) -> Draws:
        """Of all the live rows together."""
        fits, group = self._fits, tables.groups(df, self._options.by, live)[0]
        ids, member = (
            answers.fitted_groups(df, live, self._keys, fits, unseen),
            np.zeros(group.max() + 1, int),
        )
        member[group], chunks = ids, [chunk for chunk, _ in self._chunks(df, live)]
        X, noise = (np.concatenate(parts) for parts in zip(*((c.X, c.noises()) for c in chunks)))
        mean, status = fits.latent(ids, X)
        estimates.warn_if_open(status, fits.status[ids])
        centre = mean.mean + np.concatenate([c.offset + np.zeros(len(c.X)) for c in chunks])
        sigma = 0 if latent else fits.noise[ids] * np.sqrt(noise)
        # Groups that share their noise share the chi-squared of their Student-t.
        dof, shared = fits.dof[member], self._options.pool and self._options.noise == "shared"
        dof = np.where(dof > 0, np.minimum(dof, 1e30), np.nan)[: 1 if shared else None]

        def draw(count: int, rng: np.random.Generator) -> Values:
            weights = fits.weights.deviations_drawn(member, count, rng)
            apart = sigma * rng.normal(size=(count, len(X)))
            for j, column in enumerate(X.T):
                apart += column * weights[:, group, j]
            spread = np.sqrt(dof / rng.chisquare(dof, (count, len(dof))))
            return centre + apart * (spread if shared else spread[:, group])

        return Draws(draw, len(X) + len(member) * X.shape[1])

    def at_maximum(self, df: Frame, live: Live) -> Iterator[tuple[Chunk, Values, Values, Values]]:
        """For chunks of fitted rows: their fitted values, the SDs of those, and the noise SD."""
        fits = self._at_maximum
        ids = answers.fitted_groups(df, live, self._keys, fits, "raise")
        for chunk, rows in self._chunks(df, live, response=True):
            mean, scale, _ = fits.latent(ids[rows], chunk.X)[0]
            yield chunk, mean, scale, fits.noise[ids[rows]]


def needing(data: TableData | None, caller: str) -> TableData:
    if data is None:
        raise ValueError(
            f"{caller} needs a summary of the rows, which this model lacks, since an earlier "
            "release of jaxblr stored it. Call fit_groups on the table again."
        )
    return data
