"""What a mixed model answers about rows, groups and smooths."""

from collections.abc import Iterator, Sequence
from functools import cached_property, reduce
from typing import Any

import narwhals as nw
import numpy as np
from jaxtyping import Bool, Float, Int
from scipy import sparse

from ..._base.status import Status
from ..._learning.mixed.integral import Nodes
from ..._learning.mixed.mixture import Combinations, Marginal, Mixture
from .. import estimates
from ..answers import Answer, Draw, Draws, Live
from ..design import Chunk
from ..estimates import Estimates, Means, Prediction, Student, Values
from ..table import Frame
from ..table_priors import TablePrior
from ..table_solution import TableSolution
from . import queries, variances
from .model import Learned, MixedModel
from .queries import Query


class MixedAnswers:
    """It has the methods of `GroupAnswers`, and more."""

    def __init__(
        self, model: MixedModel, learned: Learned, fits: Estimates, mixture: Mixture | None = None
    ) -> None:
        self.model, self.learned, self._fits = model, learned, fits
        if mixture:
            self._mixture = mixture

    @cached_property
    def _mixture(self) -> Mixture:
        return self.model.mixture(self.learned, self.model.options.integrate)

    @cached_property
    def _at_maximum(self) -> Mixture:
        integrated = self.model.options.integrate
        return self.model.mixture(self.learned, False) if integrated else self._mixture

    @cached_property
    def _nodes(self) -> Nodes:
        """The intervals of the variances need an integral, even if no other answer does."""
        model, nodes = self.model, self.learned.nodes
        if nodes is None:
            options = model.options._replace(integrate=True, reml=True)
            twin = MixedModel(model.design, options, model.fixed, model.prior, model.data)
            nodes = twin.learn()[0].nodes
        assert nodes is not None
        return nodes

    def _changed(self, query: Query) -> tuple[Combinations, Values, Bool[np.ndarray, " P"]]:
        """In the system's coordinates, with what those leave of each mean, and which are open."""
        rows, shift = queries.in_coordinates(self.model, query)
        X = query.X[:, -len(self.model.design.terms) :]
        unknown = self._fits.open.of_rows(np.zeros(len(X), int), X)
        return rows, shift + X[:, 0] * self.model.fixed.origin, unknown

    def _marginals(
        self, query: Query, mixture: Mixture | None = None
    ) -> Float[np.ndarray, "2 4 P"]:
        """The `Marginal` without the noise, and with it."""
        rows, shift, unknown = self._changed(query)
        both = (mixture or self._mixture).marginals(rows, query.noise)
        both[:, 0] += shift
        return np.where(unknown, np.nan, both)

    def _status(self, mean: Values) -> Int[np.ndarray, " P"]:
        return np.where(np.isnan(mean), np.int32(Status.IMPROPER), self._fits.status)

    def _prediction(self, both: Float[np.ndarray, "2 4 P"]) -> Prediction:
        latent, observed = map(Marginal._make, both)
        estimates.warn_if_open(self._status(latent.mean), self._fits.status)
        return Prediction(_student(observed), _student(latent), observed.std, latent.std)

    def rows(self, df: Frame, live: Live, unseen: str, latent: bool) -> Prediction:
        both = np.zeros((2, 4, live.sum()))
        for _, part, query in queries.of_rows(self.model, df, live, unseen):
            both[..., part] = self._marginals(query)
        return self._prediction(both)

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
        chunks = queries.of_rows(self.model, df, live, unseen, known=known)
        parts = (
            query.combined(queries.adding(total[part], mix.shape[1])) for _, part, query in chunks
        )
        return self._prediction(self._marginals(reduce(Query.plus, parts).combined(mix)))

    def draws(self, df: Frame, live: Live, unseen: str, latent: bool) -> Draws:
        query = queries.stacked([q for *_, q in queries.of_rows(self.model, df, live, unseen)])
        sds = np.sqrt(np.where(latent, 0, query.noise))
        return self._draws(query, lambda count, rng: sds * rng.normal(size=(count, len(sds))))

    def _draws(self, query: Query, noise: Draw) -> Draws:
        rows, shift, unknown = self._changed(query)
        shift[unknown] = np.nan
        estimates.warn_if_open(self._status(shift), self._fits.status)
        draw = lambda count, rng: shift + self._mixture.draws(rows, noise, count, rng)
        return Draws(draw, len(shift) + sum(Z.shape[1] for Z in query.Z))

    def at_maximum(self, df: Frame, live: Live) -> Iterator[tuple[Chunk, Values, Values, Values]]:
        for chunk, _, query in queries.of_rows(self.model, df, live, "raise", response=True):
            latent = Marginal._make(self._marginals(query, self._at_maximum)[0])
            yield chunk, latent.mean - chunk.offset, latent.scale, np.sqrt(self.learned.noise)

    def weights(self, X: Float[np.ndarray, "P D"], grouped: bool) -> tuple[Student, Values]:
        """Combinations of the fixed weights, or of those of each group of `by`, and their SDs."""
        query = (queries.of_groups if grouped else queries.of_dense)(self.model, X)
        latent = Marginal._make(self._marginals(query)[0])
        return _student(latent), latent.std

    def coefficients(self, level: float) -> Answer:
        design, grouped = self.model.design, bool(self.model.options.by)
        w, std = self._shown(grouped)
        terms = design.terms[: (design.term_of >= 0).sum()]
        values = {"mean": w.mean, "std": std, "scale": w.scale, "dof": w.dof, **w.ends(level)}
        return {"term": terms * (len(std) // len(terms)), **values, "status": self._status(w.mean)}

    def _shown(self, grouped: bool) -> tuple[Student, Values]:
        """The weights that have a name."""
        shown = self.model.design.term_of >= 0
        w, std = self.weights(np.eye(len(shown))[shown], grouped)
        with np.errstate(divide="ignore"):
            doubts = 0 if grouped else self.learned.doubts[shown]
            return w._replace(dof=1 / (1 / w.dof + doubts / 2)), std

    def with_population(self, solution: TableSolution) -> TableSolution:
        """For groups that `by` names."""
        model, (w, _) = self.model, self._shown(False)
        root, (picked, basis) = (
            np.zeros((len(w.mean),) * 2),
            (model.groupings[0].picked, model.data.bases[0]),
        )
        root[np.ix_(picked, picked)] = basis @ model.system.units @ self.learned.root
        root *= np.sqrt(self.learned.noise)
        between = np.linalg.norm(root, axis=1)
        means = Means(w.mean, np.where(w.dof > 2, w.std, w.scale), between, w.dof)
        return solution._replace(
            means=means, population=TablePrior(np.nan_to_num(w.mean), between, root)
        )

    def variances(self, level: float) -> Answer:
        draws = variances.values(self.model, self._nodes)
        return variances.table(self.model, self.learned, draws, self._nodes.weights, level)

    def effects(self, name: str, level: float, backend: Any) -> tuple[Frame, Answer]:
        """Keys, and for each of them an equal share of the answer's rows."""
        model, spaceless = self.model, lambda text: "".join(str(text).split())
        for t, grouping in enumerate(model.groupings):
            if name == grouping.name or set(spaceless(name).split(":")) == set(grouping.by):
                keys, query = model.data.keys[t], queries.of_levels(model, t)
                return keys, self._effects(grouping.effects * len(keys), query, level)
        for s, smooth in enumerate(model.design.smooths):
            if spaceless(name) == spaceless(smooth.text):
                grid, query = queries.of_curve(model, s)
                values = self._effects([smooth.text] * len(query.X), query, level)
                return nw.from_dict(grid, backend=backend), values
        known = [*(g.name for g in model.groupings), *(s.text for s in model.design.smooths)]
        raise ValueError(f"The model has no grouping or smooth {name!r}. It has {known}.")

    def _effects(self, terms: list[str], query: Query, level: float) -> Answer:
        w = Marginal._make(self._marginals(query)[0])
        return {"term": terms, "mean": w.mean, "std": w.std, **_student(w).ends(level)}


def _student(marginal: Marginal) -> Student:
    return Student(marginal.mean, marginal.scale, marginal.dof)
