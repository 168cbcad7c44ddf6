"""From the data of a mixed model to its variances, its evidence and its posterior."""

from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from tqdm.auto import tqdm

from ..._base.status import Status
from ..._learning.mixed import integral, search
from ..._learning.mixed.integral import Nodes
from ..._learning.mixed.mixture import Mixture
from ..._learning.mixed.scores import Axes
from ..._learning.mixed.sums import Term, spans
from ..._learning.mixed.system import Fixed, Reduced, Root, System
from ..._model.accuracy import POOLING
from .. import dependence, estimates, evidence, table_priors
from ..design import Design
from ..estimates import Estimates, OpenDirections, Separate
from ..table_data import TableData
from ..table_priors import TablePrior
from ..table_solution import TableOptions, TableSolution
from . import data as mixed_data
from .coordinates import Coordinates, coordinates
from .data import Grouping, MixedData


class Learned(NamedTuple):
    """What was found of the variances."""

    root: Root  # at the maximum
    noise: float  # its variance there
    edf: Float[np.ndarray, " K"]  # the effective number of weights of each effect
    residual: float  # the weighted sum of squares that the fitted values leave
    nodes: Nodes | None  # these two are None without an integral
    kept: Nodes | None
    # The variance of the log of each fixed weight's variance, which the kept nodes leave out.
    doubts: Float[np.ndarray, " D"]

    @property
    def best(self) -> Nodes:
        return Nodes(self.root[None], np.array([self.noise]), np.ones(1))


class Mixed(NamedTuple):
    """What a model with bars or smooths holds, beside what any other does."""

    data: MixedData
    learned: Learned


class MixedModel:
    """The system of a table, in the coordinates of its prior."""

    def __init__(
        self,
        design: Design,
        options: TableOptions,
        fixed: TableData,
        prior: TablePrior,
        data: MixedData,
    ) -> None:
        self.design, self.options, self.fixed, self.prior = design, options, fixed, prior
        self.data, self.top = data, fixed.triangle()
        self.groupings: list[Grouping] = mixed_data.groupings(design, options)
        self.coordinates: Coordinates = coordinates(design, self.top, prior, fixed.origin)

    @cached_property
    def system(self) -> System:
        options, rows = self.options, float(self.fixed.groups.count.sum())
        terms = mixed_data.terms_of(self.design, self.groupings, self.data.keys)
        change = np.linalg.solve(self.data.basis, self.coordinates.change())
        sums, proper = self.data.sums.with_columns(change), self.coordinates.proper
        if options.prior == "learned" and proper:
            terms, proper = [*terms, Term("prior", proper, (1,))], 0
        noise = None if options.sigma_y is None else options.sigma_y**2
        fixed = Fixed(proper, int(self.coordinates.flat.sum()), rows, noise, options.reml)
        self._require_data(fixed, sums.XX)
        sums.XX[-1, -1] += POOLING.min_noise * max(sums.XX[-1, -1], noise or 0)
        return System(terms, sums, fixed)

    @cached_property
    def labels(self) -> list[tuple[str, str, str]]:
        """For each effect: its group, its name, and the text of its term."""
        labels = [(g.name, effect, g.text) for g in self.groupings for effect in g.effects]
        labels += [(s.text, name, s.text) for s in self.design.smooths for name, _ in s.blocks]
        return [*labels, ("prior", "scale", 'prior="learned"')]

    def _require_data(self, fixed: Fixed, XX: Float[np.ndarray, "B B"]) -> None:
        for grouping, keys in zip(self.groupings, self.data.keys):
            if len(keys) == 1:
                raise ValueError(
                    f"In {grouping.text}, {grouping.name} has one level, which cannot show how "
                    "levels differ. Drop that term."
                )
            if len(keys) >= fixed.rows and fixed.noise is None:
                raise ValueError(
                    f"In {grouping.text}, {grouping.name} has a level for each row, so it looks "
                    "like the noise. Drop that term, or give sigma_y, as a meta-analysis does."
                )
        least = (POOLING.rank_tolerance * np.linalg.norm(self.top[:, -1])) ** 2
        if fixed.rows <= fixed.flat or (XX[-1, -1] <= least and fixed.noise is None):
            raise ValueError(
                "The terms that do not vary fit y exactly, so nothing is left to learn a variance "
                "from. Drop some terms, or add rows."
            )
        blocks = [(s.text, name, size) for s in self.design.smooths for name, size in s.blocks]
        for (text, name, _), span in zip(blocks, spans([size for *_, size in blocks])):
            if not XX.diagonal()[span].any():
                raise ValueError(
                    f"In {text}, {name} is 0 in every row. Drop its level or the term."
                )

    def maximum(
        self, near: Axes | None = None, tick: Callable[[], object] = tuple
    ) -> search.Maximum:
        try:
            return search.maximum(self.system, self.options.integrate, tick, near)
        except search.Unidentified as error:
            raise ValueError(self._unidentified(error)) from None

    @property
    def log_jacobian(self) -> float:
        """What the weights of the rows, and the coordinates, add to the system's log evidence."""
        integrated = self.options.reml or self.options.integrate
        volume = self.coordinates.log_jacobian if integrated else 0
        return float(self.fixed.groups.log_weight.sum() / 2 + volume)

    def learn(self, near: Axes | None = None) -> tuple[Learned, Mixture, TableSolution]:
        system, options = self.system, self.options
        with tqdm(
            desc="Learning the variances", unit=" steps", disable=None, delay=3, leave=False
        ) as bar:
            top = self.maximum(near, bar.update)
            found = integral.integral(top.last, bar.update) if options.integrate else None
            doubts = np.zeros(len(self.top) - 1)
            if found and system.plan.order:
                doubts = integral.doubts(top.last, found, self.coordinates.axes)
            nodes, kept = (found.nodes, found.kept) if found else (None, None)
            learned = Learned(top.root, top.noise, top.edf, top.residual, nodes, kept, doubts)
            value, converged = found.log_evidence if found else top.value, top.converged
            held, last = system.is_eliminated, top.last.fitted
            same = kept and (kept.roots[:, held] == last.root[held]).all()
            reduced = last.reduced if same else None
            del top, last  # a factor may be most of the memory
            mixture = self.mixture(learned, options.integrate, reduced)
        return learned, mixture, self._solution(learned, mixture, value, converged)

    def mixture(
        self, learned: Learned, integrated: bool, reduced: Reduced | None = None
    ) -> Mixture:
        nodes = learned.kept if integrated and learned.kept else learned.best
        return Mixture(self.system, nodes, integrated, reduced)

    def _unidentified(self, error: search.Unidentified) -> str:
        marked = [label for label, marked in zip(self.labels, error.effects) if marked]
        texts = " and ".join(dict.fromkeys(text for *_, text in marked))
        names = list(dict.fromkeys(name for _, name, _ in marked))[:10]
        if error.noise:
            return (
                f"The rows cannot tell {texts} from the noise, since each level has too few of "
                "them. Let fewer terms vary, or give sigma_y."
            )
        if not any(text in texts for text in (g.text for g in self.groupings)):
            return (
                f"The rows cannot tell how much {texts} bends in {names}, since it has too few "
                "distinct values there, or other terms fit each of them. Drop or merge such "
                "levels, or use the column as a plain term."
            )
        return (
            f"The rows cannot tell the variances of {names} in {texts}. That happens if a slope is "
            "constant within its groups, if other terms use up the differences between the levels, "
            "or if two terms have the same groups. Drop one of those, or write || for |."
        )

    def _solution(
        self, learned: Learned, mixture: Mixture, value: float, converged: bool
    ) -> TableSolution:
        system, options, fixed = self.system, self.options, self.system.fixed
        centre, axes, flat, null, cause = self.coordinates
        value += self.log_jacobian
        mean, cov = mixture.last_weights(axes.shape[1])
        mean = centre + axes @ mean + self.fixed.origin * np.eye(1, len(centre))[0]
        root = axes @ np.linalg.cholesky(cov)
        weak = table_priors.weak(self.prior, options.prior, self.design) & flat
        noisy, parts = fixed.noise is None, None
        if options.integrate:
            parts = evidence.of_mixture(
                np.array([value]), root[weak] @ root[weak].T, system.dof, noisy
            )

        least = max(POOLING.accurate_noise, POOLING.accurate_noise_per_row * fixed.rows)
        # Where the weights can fit every row, the maximum often lies at a noise of 0.
        averaged = options.integrate and system.saturating.any()
        noise = max(learned.noise, mixture.weights @ mixture.noises if averaged else 0)
        converged = converged or bool(averaged)
        status = self.fixed.groups.status.max()
        if noise * fixed.rows <= least * system.gram[-1, -1]:
            status = max(status, Status.ILL_CONDITIONED)
        X = self.top[:, :-1]
        units = np.where(X.any(0), dependence.lengths(X), estimates.NO_UNIT)
        sigma, root = np.sqrt(noise), np.pad(root, ((0, 0), (0, len(root) - len(cov))))
        fits = Estimates(
            Separate(mean[None], root[None]),
            np.array([sigma]),
            np.array([np.inf]),
            np.array([status], np.int32),
            OpenDirections(np.zeros(1, int), null[None], units),
        )
        return TableSolution(
            fits, fixed.rows, np.asarray(sigma), np.array([value]), converged, cause, parts
        )
