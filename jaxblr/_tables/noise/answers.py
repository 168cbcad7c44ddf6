"""What a model with ar1, sigma_formula or tails answers."""

from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int
from scipy import sparse

from ..._learning.mixed import student_fit
from ..._learning.mixed.mixture import Mixture
from ..._learning.noise import serial, student_sums, tails
from ..._learning.noise.mixing import Noises, Residuals
from ..answers import Answer, Draws, Live
from ..design import Chunk
from ..estimates import Estimates, Prediction, Student, Values
from ..mixed import queries
from ..mixed.answers import MixedAnswers
from ..mixed.queries import Query
from ..table import Frame
from . import data as noisy_data
from . import model as noisy_model
from . import timeline, variances
from .model import Made, Noise
from .timeline import Chains, Places
from .whitening import Parameters, Table

Both = Float[np.ndarray, "2 4 P"]  # the `Marginal` without the noise, and with it

# A mean residual counts beyond so many standard errors, and this share of the residuals' SD.
_CLEAR, _SLIGHT = 3.3, 0.05
_FEW_ROWS = 20  # with fewer independent ones, that SD is too rough


class NewRows(NamedTuple):
    query: Query
    S: Float[np.ndarray, "M P"]  # centred
    places: Places

    def sds(self, gamma: Float[np.ndarray, " P"]) -> Values:
        """Of their noises, relative to that of an average row of weight 1."""
        return np.sqrt(self.query.noise) * np.exp(np.clip(self.S @ gamma, -100, 100))


class NoisyAnswers(MixedAnswers):
    """It mixes the answers of each node. Its own model is that of the maximum."""

    def __init__(
        self, table: Table, noise: Noise, fits: Estimates, made: Made | None = None
    ) -> None:
        self.table, self.noise = table, noise
        self.whitening, models, mixtures = made or Made.again(table, noise)
        self.parameters, self.nodes = list(map(Parameters, noise.phis, noise.gammas)), []
        for model, learned, mixture in zip(models, noise.learned, mixtures):
            node = MixedAnswers(model, learned, fits, mixture)
            if noise.heavy and table.options.integrate and table.options.sigma_y is None:
                node._mixture.dof = noise.heavy.spare  # its fit took the scale as known
            self.nodes.append(node)
        self._used = np.flatnonzero(noise.shares).tolist()
        super().__init__(self.nodes[0].model, noise.learned[0], fits)

    def _marginals(self, query: Query, mixture: Mixture | None = None) -> Both:
        return self._mixed([self.nodes[k]._marginals(query) for k in self._used])

    def _mixed(self, each: Sequence[Both]) -> Both:
        weights, count = self.noise.shares[self._used], each[0].shape[-1]
        means, stds, scales, dofs = np.transpose(each, (2, 0, 1, 3)).reshape(4, len(weights), -1)
        apart = means - (mean := weights @ means)
        scale, dof = student_fit.fitted(weights, np.hypot(scales, apart), np.inf)
        with np.errstate(divide="ignore"):
            dof = 1 / (1 / dof + weights @ (1 / dofs))
        std = np.sqrt(weights @ (stds**2 + apart**2))
        return np.reshape([mean, std, scale, dof], (4, 2, count)).swapaxes(0, 1)

    def _with_tails(self, both: Both, shocks: Values) -> Both:
        """So far the noise was Gaussian, with the scale for its SD."""
        if not (heavy := self.noise.heavy):
            return both
        (_, latent_std, latent_scale, _), (mean, std, scale, dof) = both
        with np.errstate(all="ignore"):
            shares = np.nan_to_num(1 - (latent_scale / scale) ** 2)
            wider, inverse = student_sums.fitted(heavy.dof, shares, np.fmax(shocks, 1))
            noise = Student(mean, np.sqrt(np.fmax(std**2 - latent_std**2, 0)), np.array(heavy.dof))
            observed = mean, np.hypot(latent_std, noise.std), scale * wider, 1 / (1 / dof + inverse)
        return np.array([both[0], observed])

    def _new_rows(
        self,
        df: Frame,
        live: Live,
        unseen: str,
        latent: bool,
        known: Sequence[str] | None = None,
        left_out: bool = False,
    ) -> Iterator[tuple[Chunk, slice, NewRows]]:
        """With `latent` they have no neighbours, since those tell only of the noise."""
        design, data, spacing = self.table.design, self.table.data, self.whitening.spacing
        places = timeline.apart(live.sum())
        if spacing and not latent and live.any():
            if (weights := self.table.options.weights) and weights not in df.columns:
                raise ValueError(
                    f"The fit was weighted, and under ar1 a row's mean depends on its weight. Add "
                    f"the column {weights!r}, or pass latent=True."
                )
            series = np.zeros(live.sum(), int)
            if data.series_keys is not None:
                series = queries.levels(df, live, data.series_keys, unseen)[0]
            times = design.steps(df, np.flatnonzero(live))
            places = timeline.placed(self.whitening.rows, series, times, spacing.typical, left_out)
        for chunk, part, query in queries.of_rows(
            self.model, df, live, unseen, left_out, known, 8 * len(self.nodes)
        ):
            S = noisy_data.sigma_columns(design, df, chunk.rows) - self.whitening.centre
            yield chunk, part, NewRows(query, S, places.taken(part))

    def _given_neighbours(self, new: NewRows, k: int) -> Query:
        """The means of the rows at a node, with what the residuals beside them add."""
        (phi, gamma), places, query = self.parameters[k], new.places, new.query
        if not (np.minimum(places.since, places.until) < np.inf).any():
            return query
        shares = serial.bridge(phi, places.since, places.until)[:2]
        for neighbours, share in zip((places.before, places.after), shares):
            rows = self.whitening.rows.taken(neighbours)
            beside = self.table.data.residuals(rows)
            for Z, wider in zip(beside.Z, query.Z):
                Z.resize(wider.shape)
            origin = rows.X[:, -len(self.table.design.terms)] * self.table.fixed.origin
            sds = np.exp((rows.S - self.whitening.centre) @ gamma) / np.sqrt(rows.weights)
            # A row of weight 0 has an infinite noise, of which the others tell nothing.
            factors = -share * np.nan_to_num(new.sds(gamma), posinf=0) / sds
            beside = beside._replace(offset=beside.offset - origin)
            query = query.plus(beside.combined(sparse.diags_array(factors, format="csr")))
        return query

    def _sds(self, new: NewRows, k: int) -> Values:
        """Of the noises at a node, over that of its whitened rows."""
        return new.sds(self.parameters[k].gamma) / self.whitening.shock(self.parameters[k].phi)

    def rows(self, df: Frame, live: Live, unseen: str, latent: bool) -> Prediction:
        both = np.zeros((2, 4, live.sum()))
        for _, part, new in self._new_rows(df, live, unseen, latent):
            since, until, each = new.places.since, new.places.until, []
            for k in self._used:
                left = serial.bridge(self.parameters[k].phi, since, until)[2]
                query = self._given_neighbours(new, k)._replace(noise=left * self._sds(new, k) ** 2)
                each.append(self.nodes[k]._marginals(query))
            shocks = serial.shocks(self._typical_phi, np.minimum(since, until))
            both[..., part] = self._with_tails(self._mixed(each), shocks)
        return self._prediction(both)

    @property
    def _typical_phi(self) -> float:
        return float(self.noise.shares @ self.noise.phis)

    def _all_rows(self, *arguments: object) -> NewRows:
        query, S, places = zip(*(new for *_, new in self._new_rows(*arguments)))  # type: ignore[arg-type]
        return NewRows(
            queries.stacked(query), np.vstack(S), Places._make(map(np.concatenate, zip(*places)))
        )

    def sums(
        self,
        df: Frame,
        live: Live,
        unseen: str,
        total: Int[np.ndarray, " M"],
        mix: sparse.csr_array,
        latent: bool,
        known: Sequence[str] | None = None,
    ) -> Prediction:
        new, each = self._all_rows(df, live, unseen, latent, known), []
        chains, adding = Chains(new.places, total), mix @ queries.adding(total, mix.shape[1])
        for k in self._used:
            noise = mix**2 @ chains.sums(self.parameters[k].phi, self._sds(new, k))[0]
            query = self._given_neighbours(new, k).combined(adding)._replace(noise=noise)
            each.append(self.nodes[k]._marginals(query))
        noise, squares = chains.sums(self._typical_phi, new.sds(self.parameters[0].gamma))
        with np.errstate(invalid="ignore"):
            shocks = (mix**2 @ noise) ** 2 / (mix**4 @ squares)
        return self._prediction(self._with_tails(self._mixed(each), shocks))

    def draws(self, df: Frame, live: Live, unseen: str, latent: bool) -> Draws:
        new, heavy = self._all_rows(df, live, unseen, latent), self.noise.heavy
        chains = Chains(new.places, np.zeros(len(new.S), int))

        def standard(count: int, rng: np.random.Generator, shocks: Values) -> Values:
            if not heavy:
                return rng.normal(size=(count, len(shocks)))
            scale, inverse = student_sums.fitted(heavy.dof, np.ones(len(shocks)), shocks)
            return scale * rng.standard_t(1 / np.maximum(inverse, 1e-9), (count, len(shocks)))

        def noise(k: int, count: int, rng: np.random.Generator) -> Values:
            sds = np.where(latent, 0, self._sds(new, k))
            return chains.drawn(self.parameters[k].phi, sds, partial(standard, count, rng))

        each = [
            self.nodes[k]._draws(self._given_neighbours(new, k), partial(noise, k))
            for k in self._used
        ]

        def draw(count: int, rng: np.random.Generator) -> Values:
            chosen = rng.choice(len(each), count, p=self.noise.shares[self._used])
            values = np.empty((count, len(new.S)))
            for k in np.unique(chosen):
                values[chosen == k] = each[k].draw((chosen == k).sum(), rng)
            return values

        return Draws(draw, each[0].size)

    def at_maximum(self, df: Frame, live: Live) -> Iterator[tuple[Chunk, Values, Values, Values]]:
        """Given its neighbours, a row's noise is independent of all the others."""
        best, heavy = self.nodes[0], self.noise.heavy
        for chunk, _, new in self._new_rows(df, live, "raise", False, left_out=True):
            mean, _, scale, _ = best._marginals(self._given_neighbours(new, 0), best._at_maximum)[0]
            left = serial.bridge(self.parameters[0].phi, new.places.since, new.places.until)[2]
            noise = np.sqrt(best.learned.noise * left) * self._sds(new, 0)
            if heavy:
                squares = (chunk.target() + chunk.offset - mean) ** 2 + scale**2
                weights = Noises(noise**2, heavy.dof).precisions(Residuals(squares, 1.0))  # type: ignore[arg-type]
                scale = np.minimum(scale * weights * np.sqrt(heavy.dof / (heavy.dof + 2)), noise)
            yield chunk, mean - chunk.offset, scale, noise / np.sqrt(chunk.noises())

    @cached_property
    def _residuals(self) -> Values:
        """Of all the rows at the maximum, without their neighbours."""
        data, best = self.table.data, self.nodes[0]
        combinations, shift = queries.in_coordinates(best.model, data.residuals(data.rows))
        return -best._at_maximum.moments(combinations)[0] - shift

    @property
    def residual(self) -> float:
        """The weighted sum of squares that the fitted values leave."""
        return float(self.table.data.rows.weights @ self._residuals**2)

    @cached_property
    def lopsided(self) -> str:
        """A sentence if the rows' precisions have clearly moved the fit away from their mean."""
        phi, rows, e = self.parameters[0].phi, self.whitening.rows, self._residuals[self.noise.used]
        if self.noise.heavy:
            e = e[abs(e) <= tails.GROSS * np.median(abs(e))]
        independent = max(len(e) * min(1, (1 - phi) / (1 + phi)), len(np.unique(rows.series)))
        least = e.std() * max(_CLEAR / np.sqrt(independent), _SLIGHT)
        if independent < _FEW_ROWS or abs(e.mean()) <= least:
            return ""
        return (
            f"The residuals average {e.mean():.3g}, so means and totals are off by about that much "
            "in each row. Transform y if it is skewed, or add a curve or a trend that is missing."
        )

    @cached_property
    def _integrated(self) -> "NoisyAnswers":
        """The intervals of the parameters need an integral, even if no other answer does."""
        if self.noise.quantiles is not None:
            return self
        table = self.table._replace(options=self.table.options._replace(integrate=True, reml=True))
        noise, solution, made = noisy_model.learn(table)
        return NoisyAnswers(table, noise, solution.estimates, made)

    def variances(self, level: float) -> Answer:
        other = self._integrated
        return variances.table(
            self.whitening,
            self.model,
            self.noise,
            other.noise,
            [node.model for node in other.nodes],
            level,
        )
