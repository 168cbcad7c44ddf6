"""What a mixed model answers about rows, groups and smooths."""

from collections.abc import Sequence
from functools import cached_property

import narwhals as nw
import numpy as np
from jaxtyping import Bool, Float, Int
from scipy import sparse

from ..._base import inputs
from ..._base.status import Status
from ..._learning.mixed.integral import Nodes
from ..._learning.mixed.mixture import Combinations, Marginal, Mixture
from ..._learning.mixed.sums import GroupedRows, spans
from .. import answers, estimates, key_order, smooths
from .. import table as tables
from ..answers import Answer, Draws
from ..estimates import Estimates, Prediction, Student
from ..expressions import label
from ..table import Frame
from . import variances
from .model import Learned, MixedModel

Live = Bool[np.ndarray, " N"]
_GRID = {1: 200, 2: 40}  # the points along each axis of a smooth of so many


class MixedAnswers:
    """It has the methods of `GroupAnswers`, and more."""

    def __init__(
        self, model: MixedModel, learned: Learned, fits: Estimates, mixture: Mixture | None = None
    ) -> None:
        self.model, self.design, self.learned, self._fits = model, model.design, learned, fits
        if mixture:
            self.mixture = mixture

    @cached_property
    def mixture(self) -> Mixture:
        return self.model.mixture(self.learned, self.model.options.integrate)

    @cached_property
    def _at_maximum(self) -> Mixture:
        return self.model.mixture(self.learned, False)

    def _levels(
        self, df: Frame, live: Live, unseen: str, known: Sequence[str] | None
    ) -> list[tuple[np.ndarray, int] | None]:
        """For each grouping, the level of each live row and their number, with the new ones last.

        With `known`, a grouping is left out unless that lists all its columns.
        """
        inputs.one_of("unseen", unseen, "population", "raise")
        found = list[tuple[np.ndarray, int] | None]()
        for grouping, keys in zip(self.model.groupings, self.model.data.keys):
            if known is not None and not set(grouping.by) <= set(known):
                found.append(None)
                continue
            groups, present = tables.groups(df, grouping.by, live)
            ids = key_order.match(present, keys)
            if unseen == "raise":
                answers.refuse_unseen(grouping.name, live, ids[groups])
            new = np.flatnonzero(ids < 0)
            ids[new] = len(keys) + np.arange(len(new))
            found.append((ids[groups], len(keys) + len(new)))
        return found

    def _chunks(
        self,
        df: Frame,
        live: Live,
        unseen: str,
        response: bool = False,
        known: Sequence[str] | None = None,
    ):  # type: ignore[no-untyped-def]
        """Each chunk of the live rows, with their positions among those and their sparse columns."""
        model, design, levels, start = (
            self.model,
            self.design,
            self._levels(df, live, unseen, known),
            0,
        )
        width = sum(size for smooth in design.smooths for _, size in smooth.blocks)
        for chunk in design.chunks(
            df, np.flatnonzero(live), response, model.options.weights, width
        ):
            n, Z = len(chunk.X), []
            part, start = slice(start, start + n), start + n
            for grouping, basis, term, found in zip(
                model.groupings, model.data.bases, model.system.terms, levels
            ):
                if found is None:
                    Z.append(sparse.csr_array((n, term.size)))
                else:
                    values = grouping.values(design, df, chunk.rows) @ basis
                    Z.append(GroupedRows(found[0][part], values, found[1]).matrix())
            each = [s.penalised(design.inputs(s, df, chunk.rows)).T for s in design.smooths]
            yield chunk, part, Combinations(Z, np.hstack([*each, chunk.X]))

    def _changed(self, rows: Combinations) -> tuple[Combinations, np.ndarray, np.ndarray]:
        """In the system's coordinates, with what those leave of each mean, and which are open."""
        (centre, axes, *_), d = self.model.coordinates, len(self.design.terms)
        X = rows.X[:, -d:]
        unknown = self._fits.open.of_rows(np.zeros(len(X), int), X)
        shift = X @ centre + X[:, 0] * self.model.fixed.origin
        return rows._replace(X=np.hstack([rows.X[:, :-d], X @ axes])), shift, unknown

    def _marginals(
        self,
        rows: Combinations,
        noise: np.ndarray,
        offset: np.ndarray | float,
        mixture: Mixture | None = None,
    ) -> np.ndarray:
        """The `Marginal` without and with the noise, `(2, 4, P)`."""
        rows, shift, unknown = self._changed(rows)
        both = np.array((mixture or self.mixture).marginals(rows, noise))
        both[:, 0] += shift + offset
        return np.where(unknown, np.nan, both)

    def _prediction(self, both: Float[np.ndarray, "2 4 P"]) -> Prediction:
        latent, observed = (Marginal(*part) for part in both)
        status = np.where(np.isnan(latent.mean), np.int32(Status.IMPROPER), self._fits.status)
        estimates.warn_if_open(status, self._fits.status)
        students = (Student(m.mean, m.scale, m.dof) for m in (observed, latent))
        return Prediction(*students, observed.std, latent.std)

    def rows(self, df: Frame, live: Live, unseen: str) -> Prediction:
        both = np.zeros((2, 4, live.sum()))
        for chunk, part, rows in self._chunks(df, live, unseen):
            both[..., part] = self._marginals(rows, chunk.noises(), chunk.offset)
        return self._prediction(both)

    def sums(
        self,
        df: Frame,
        live: Live,
        unseen: str,
        total: Int[np.ndarray, " M"],
        mix: sparse.csr_array,
        known: Sequence[str] | None = None,
    ) -> Prediction:
        parts: list = []
        for chunk, part, rows in self._chunks(df, live, unseen, known=known):
            add = (
                GroupedRows(total[part], np.ones((len(chunk.X), 1)), mix.shape[1])
                .matrix()
                .T.tocsr()
            )
            new = [
                add @ a
                for a in (chunk.noises(), chunk.offset + np.zeros(len(chunk.X)), rows.X, *rows.Z)
            ]
            parts = [a + b for a, b in zip(parts, new)] or new
        noise, offset, X, *Z = parts
        return self._prediction(
            self._marginals(
                Combinations([mix @ a for a in Z], mix @ X), mix**2 @ noise, mix @ offset
            )
        )

    def draws(self, df: Frame, live: Live, unseen: str, latent: bool) -> Draws:
        chunks, _, parts = zip(*self._chunks(df, live, unseen))
        Z = [sparse.vstack(each, "csr") for each in zip(*(rows.Z for rows in parts))]
        rows, shift, unknown = self._changed(Combinations(Z, np.vstack([rows.X for rows in parts])))
        estimates.warn_if_open(np.where(unknown, Status.IMPROPER, 0), self._fits.status)
        shift += np.concatenate([chunk.offset + np.zeros(len(chunk.X)) for chunk in chunks])
        noise = (
            np.zeros(len(shift)) if latent else np.concatenate([chunk.noises() for chunk in chunks])
        )
        draw = lambda count, rng: (
            np.where(unknown, np.nan, shift) + self.mixture.draws(rows, noise, count, rng)
        )
        return Draws(draw, len(shift) + sum(a.shape[1] for a in Z))

    def at_maximum(self, df: Frame, live: Live):  # type: ignore[no-untyped-def]
        """For chunks of fitted rows: their fitted values, the SDs of those, and the noise SD."""
        for chunk, _, rows in self._chunks(df, live, "raise", response=True):
            latent = Marginal(
                *self._marginals(rows, np.zeros(len(chunk.X)), 0, self._at_maximum)[0]
            )
            yield chunk, latent.mean, latent.scale, np.sqrt(self.learned.noise)

    def _without_groups(self, X: Float[np.ndarray, "P B"]) -> Combinations:
        """X may lack the smooths' columns, which come first."""
        terms, width = (
            self.model.system.terms[: len(self.model.groupings)],
            len(self.model.data.sums.XX) - 1,
        )
        Z = [sparse.csr_array((len(X), term.size)) for term in terms]
        return Combinations(Z, np.pad(X, ((0, 0), (width - X.shape[1], 0))))

    def fixed(self, X: Float[np.ndarray, "P D"]) -> Marginal:
        """Of combinations of the weights that do not vary."""
        return Marginal(*self._marginals(self._without_groups(X), np.zeros(len(X)), 0)[0])

    def coefficients(self, level: float) -> Answer:
        shown = self.design.term_of >= 0
        w = self.fixed(np.eye(len(shown))[shown])
        with np.errstate(divide="ignore"):
            dof = 1 / (1 / w.dof + self.learned.doubts[shown] / 2)
        status = np.where(np.isnan(w.mean), np.int32(Status.IMPROPER), self._fits.status)
        values = {"mean": w.mean, "std": w.std, "scale": w.scale, "dof": dof}
        ends = Student(w.mean, w.scale, dof).ends(level)
        return {"term": self.design.terms[: shown.sum()], **values, **ends, "status": status}

    def variances(self, level: float) -> Answer:
        return variances.table(self.model, self.learned, self._nodes, level)

    @cached_property
    def _nodes(self) -> Nodes:
        """The intervals of the variances need an integral, even if no other answer does."""
        if self.learned.nodes:
            return self.learned.nodes
        model = self.model
        options = model.options._replace(integrate=True, reml=True)
        nodes = (
            MixedModel(self.design, options, model.fixed, model.prior, model.data).learn()[0].nodes
        )
        assert nodes is not None
        return nodes

    def effects(self, name: str, level: float, backend: nw.Implementation) -> tuple[Frame, Answer]:
        """Keys, and for each of them an equal share of the answer's rows."""
        groupings, spaceless = self.model.groupings, lambda text: "".join(str(text).split())
        for t, grouping in enumerate(groupings):
            if name == grouping.name or set(spaceless(name).split(":")) == set(grouping.by):
                keys, basis = self.model.data.keys[t], self.model.data.bases[t]
                rows = self._without_groups(np.zeros((len(keys) * len(basis), 0)))
                rows.Z[t] = sparse.kron(sparse.eye_array(len(keys)), basis, "csr")  # type: ignore[index]
                return keys, self._effects(grouping.effects * len(keys), rows, level)
        for s, smooth in enumerate(self.design.smooths):
            if spaceless(name) == spaceless(smooth.text):
                return self._curve(s, level, backend)
        known = [*(g.name for g in groupings), *(smooth.text for smooth in self.design.smooths)]
        raise ValueError(f"The model has no grouping or smooth {name!r}. It has {known}.")

    def _effects(self, terms: Sequence[str], rows: Combinations, level: float) -> Answer:
        w = Marginal(*self._marginals(rows, np.zeros(len(terms)), 0)[0])
        ends = Student(w.mean, w.scale, w.dof).ends(level)
        return {"term": list(terms), "mean": w.mean, "std": w.std, **ends}

    def _curve(self, s: int, level: float, backend: nw.Implementation) -> tuple[Frame, Answer]:
        """A smooth on a grid over its range, for each of its levels."""
        design, smooth = self.design, self.design.smooths[s]
        axes = [
            np.linspace(*spline.knots[[0, -1]], _GRID[len(smooth.splines)])
            for spline in smooth.splines
        ]
        by, *grid = map(
            np.ravel, np.meshgrid(range(len(smooth.levels or [0])), *axes, indexing="ij")
        )
        given = smooths.Inputs(grid, None if smooth.levels is None else by)
        sizes = [sum(size for _, size in other.blocks) for other in design.smooths]
        sizes += [
            int((design.term_of >= 0).sum()),
            *(len(other.free_names) for other in design.smooths),
        ]
        X, places = np.zeros((len(by), sum(sizes))), spans(sizes)
        X[:, places[s]], X[:, places[len(design.smooths) + 1 + s]] = (
            smooth.penalised(given).T,
            smooth.free(given).T,
        )
        keys: dict = dict(zip(map(label, smooth.call.arguments), grid))
        if smooth.levels is not None:
            keys = {label(smooth.call.options["by"]): [smooth.levels[i] for i in by]} | keys
        return nw.from_dict(keys, backend=backend), self._effects(
            [smooth.text] * len(by), self._without_groups(X), level
        )
