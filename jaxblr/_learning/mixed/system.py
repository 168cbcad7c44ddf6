"""The evidence of a root, and the weights given it.

Terms with many levels are *eliminated*. The other terms and the fixed columns are the *border*,
which is dense and small. So once the first are eliminated, many roots of the border cost little.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float
from numpy.typing import ArrayLike
from scipy import linalg, optimize

from ..terms.model import Structure
from . import limits
from .blas import times
from .elimination import Elimination, Plan
from .one_way import OneWay
from .sums import Sums, Term, spans

Root = Float[np.ndarray, "K K"]
Roots = Float[np.ndarray, "N K K"]
Each = Float[np.ndarray, " N"]


class Fixed(NamedTuple):
    """What the model knows beside its terms. The fixed columns are the proper, then the flat."""

    proper: int  # their weights are standard normal, whatever the noise is
    flat: int
    rows: float
    noise: float | None  # its variance, if that is given
    reml: bool


class System:
    """A root has a row for each effect of each term, in units in which a level's Z'Z is about I.

    Attributes:
        units: Times a root, it gives the root for the columns of the sums.
        effects: Each term's rows of a root.
        counts: The number of levels of each effect.
        one_ways: Each effect alone.
        bordering: The numbers of the border's terms, whose columns there are `spans`.
    """

    def __init__(self, terms: Sequence[Term], sums: Sums, fixed: Fixed) -> None:
        self.terms, self.fixed, grouped = terms, fixed, len(sums.squares)
        structure = Structure(tuple(c for term in terms for c in term.cells), 0)
        self.pattern, self.entries = structure.pattern, structure.entries
        self.effects = spans([term.effects for term in terms])
        self.cells = spans(structure.cells)
        self.counts = self.by_effect([float(t.levels) for t in terms])
        self.plan = Plan(terms, sums, limits.eliminated(terms[:grouped]))
        core, width = self.plan.order[len(self.plan.links) :], fixed.proper + fixed.flat + 1
        limits.require_room(terms, grouped, width, 0, core)
        self.bordering = [t for t in range(len(terms)) if t not in self.plan.order]
        self.spans = spans([terms[t].size for t in self.bordering])

        small = [t for t in self.bordering if t < grouped]
        rows = lambda a: np.hstack([*(sums.between(a, b).toarray() for b in small), sums.ZX[a]])
        last = np.hstack([*(sums.ZX[b].T for b in small), sums.XX])
        self.gram = np.vstack([*map(rows, small), last])
        self.cross = np.vstack([last[:0], *map(rows, self.plan.order)])

        dense = self.spans[len(small) :]
        means = [squares.mean(2) for squares in sums.squares]
        means += [self.gram.diagonal()[span].mean() for span in dense]
        mean = np.where(self.pattern, linalg.block_diag(np.zeros((0, 0)), *means), 0)
        self.units = np.linalg.inv(np.linalg.cholesky(mean, upper=True))

        pairs = [
            (squares[i, i], ZX[i :: len(squares), -1])
            for squares, ZX in zip(sums.squares, sums.ZX)
            for i in range(len(squares))
        ]
        pairs += [(self.gram.diagonal()[span], self.gram[span, -1]) for span in dense]
        self.one_ways = [OneWay(a / a.mean(), b / np.sqrt(a.mean())) for a, b in pairs]

    @cached_property
    def saturating(self) -> Bool[np.ndarray, " K"]:
        """The effects of the terms that, with the smaller ones, may fit every row exactly."""
        sizes = np.array([term.size for term in self.terms])
        marks = (sizes <= sizes[:, None]) @ sizes + self.fixed.proper >= self.dof
        marks &= self.fixed.noise is None
        if marks.any() and not self.plan.order:  # groupings share directions, which spares rows
            gram = self.gram[:-1, :-1]
            norms = np.sqrt(np.where(gram.diagonal() > 0, gram.diagonal(), 1))
            rank = np.linalg.matrix_rank(gram / norms / norms[:, None], hermitian=True)
            marks &= rank - self.fixed.flat >= self.dof
        return self.by_effect(marks)

    def by_effect(self, values: ArrayLike) -> np.ndarray:
        """Each term's value, for each of its effects."""
        return np.repeat(values, np.array([term.effects for term in self.terms], int))

    @property
    def dof(self) -> float:
        """Of the noise, given the root."""
        return self.fixed.rows - self.fixed.flat

    @property
    def closed(self) -> bool:
        """Whether the noise can be integrated out in closed form."""
        return self.fixed.noise is None and not self.fixed.proper

    @cached_property
    def is_eliminated(self) -> Bool[np.ndarray, " K"]:
        return self.by_effect(np.isin(np.arange(len(self.terms)), self.plan.order))

    def scaled(self, roots: Roots, noises: Each, A: np.ndarray, colour: bool = False) -> np.ndarray:
        """Λ'A for each root of the border, or with `colour` Λ A. A may have a last row for y."""
        roots, m = self.units @ roots, len(self.gram) - 1
        scales, full = np.ones((len(roots), A.shape[-2])), []
        scales[:, m - self.fixed.flat - self.fixed.proper : m - self.fixed.flat] = (
            noises[:, None] ** -0.5
        )
        for t, span in zip(self.bordering, self.spans):
            root = roots[:, self.effects[t], self.effects[t]]
            if max(self.terms[t].cells) == 1:
                scales[:, span] = np.tile(np.linalg.diagonal(root), self.terms[t].levels)
            else:
                full.append((span, root if colour else root.mT))
        A = np.multiply(scales[..., None], A, order="C")
        for span, root in full:
            part = A[:, span].reshape(len(A), -1, root.shape[1], A.shape[2])
            A[:, span] = (root[:, None] @ part).reshape(len(A), -1, A.shape[2])
        return A


class Reduced:
    """The border, once the other terms are eliminated under their part of a root."""

    def __init__(self, system: System, root: Root) -> None:
        self.system, root = system, system.units @ root
        blocks = [root[system.effects[t], system.effects[t]] for t in system.plan.order]
        self.levels = Elimination(system.plan, blocks)
        self.coupling = self.levels.whiten(self.levels.root.T @ system.cross)
        self.gram = system.gram - times(self.coupling.T, self.coupling)

    def factors(self, roots: Roots, noises: Each) -> Float[np.ndarray, "N M+1 M+1"]:
        """R for each root. Its last column is the whitened mean, and then the root of the rss.

        Where rounding has left no factor, it is NaN.
        """
        scaled, penalised = (
            self.system.scaled,
            np.arange(len(self.gram) - 1 - self.system.fixed.flat),
        )
        A = scaled(roots, noises, scaled(roots, noises, self.gram).mT)
        A[:, penalised, penalised] += 1
        for one in A:
            if linalg.lapack.dpotrf(one.T, lower=True, overwrite_a=True)[1]:
                one[:] = np.nan
        return A

    def posteriors(self, roots: Roots, noises: Each) -> tuple[np.ndarray, np.ndarray]:
        """The mean of the border's weights for each root, and the root of their covariance / σ²."""
        R = self.factors(roots, noises)
        inverses = np.array([linalg.lapack.dtrtri(one[:-1, :-1])[0] for one in R])
        inverses = self.system.scaled(roots, noises, inverses, colour=True)
        return np.einsum("nij,nj->ni", inverses, R[:, :-1, -1]), inverses

    def log_evidence(self, R: np.ndarray, noises: Each | None, reml: bool) -> tuple[Each, Each]:
        """Also returns the noises, which are at their best unless they are given."""
        fixed, pivots = self.system.fixed, np.linalg.diagonal(R)
        n, last = (self.system.dof, -1) if reml else (fixed.rows, -1 - fixed.flat)
        rss = pivots[:, -1] ** 2
        noises = rss / n if noises is None else noises
        log_det = self.levels.log_det + 2 * np.log(pivots[:, :last]).sum(1)
        return -(n * np.log(2 * np.pi * noises) + log_det + rss / noises) / 2, noises


class Fit:
    """The posterior of all the weights u, given one root and its best noise.

    The weights of the eliminated terms come first, and then those of the border.
    """

    def __init__(self, system: System, root: Root) -> None:
        self.system, self.root, self.reduced = system, root, Reduced(system, root)
        noise = system.fixed.noise
        if noise is None and system.fixed.proper:
            lowest = lambda x: -np.fmax(self._given(np.exp(x))[0], -1e300)
            # Beside so small a noise the priors are all but flat, which gives a start.
            start = np.log(self._given(np.finfo(float).tiny ** 0.1, profiled=True)[1])
            noise = float(np.exp(optimize.minimize_scalar(lowest, (start, start + 0.1)).x))
        self.value, self.noise, R = self._given(noise or 1.0, profiled=noise is None)
        if not np.isfinite(self.value):
            raise np.linalg.LinAlgError
        self.R, self.whitened_mean, self.rss = R[:-1, :-1], R[:-1, -1], R[-1, -1] ** 2

    def _given(self, noise: float, profiled: bool = False) -> tuple[float, float, np.ndarray]:
        noises = np.array([noise])
        R = self.reduced.factors(self.root[None], noises)
        value, noises = self.reduced.log_evidence(
            R, None if profiled else noises, self.system.fixed.reml
        )
        return float(value[0]), float(noises[0]), R[0]

    @cached_property
    def inverse(self) -> Float[np.ndarray, "M M"]:
        """The root of the covariance of the border's u."""
        return linalg.lapack.dtrtri(self.R)[0]

    @cached_property
    def border_root(self) -> Float[np.ndarray, "M M"]:
        """The same of its weights, Λ u."""
        return self.system.scaled(self.root[None], np.array([self.noise]), self.inverse, True)[0]

    @cached_property
    def _coupling(self) -> Float[np.ndarray, "U M"]:
        return times(self.reduced.coupling[:, :-1], self.border_root)

    @cached_property
    def _regressions(self) -> Float[np.ndarray, "U M+1"]:
        return self.reduced.levels.colour(
            np.hstack([self._coupling, self.reduced.coupling[:, -1:]])
        )

    @cached_property
    def through(self) -> Float[np.ndarray, "U+M M"]:
        """How all the weights move with the border's whitened ones."""
        return np.vstack([-self._regressions[:, :-1], self.inverse])

    @cached_property
    def mean(self) -> Float[np.ndarray, " U+M"]:
        mean = times(self.through, self.whitened_mean[:, None])[:, 0]
        mean[: len(self._regressions)] += self._regressions[:, -1]
        return mean

    @property
    def penalty(self) -> float:
        """What the priors add to the sum of squares."""
        return float((self.mean[: len(self.mean) - self.system.fixed.flat] ** 2).sum())

    def whiten(self, x: Float[np.ndarray, "U+M P"]) -> Float[np.ndarray, "U+M P"]:
        return np.vstack(
            [self.reduced.levels.whiten(x[: len(self._coupling)]), times(self.through.T, x)]
        )

    def explained(self, u: Float[np.ndarray, " U+M"]) -> Float[np.ndarray, " U+M"]:
        """(I - C) u, which is the mean of the terms' weights if y is what u makes without noise."""
        u, n = u.copy(), len(self._coupling)
        u[len(u) - self.system.fixed.flat :] = 0
        t = self.whiten(u[:, None])
        mean = u - times(self.through, t[n:])[:, 0]
        mean[:n] -= self.reduced.levels.colour(t[:n])[:, 0]
        return mean

    @cached_property
    def places(self) -> list[slice]:
        """Of each term's weights."""
        order = self.system.plan.order + self.system.bordering
        places = dict(zip(order, spans([self.system.terms[t].size for t in order])))
        return [places[t] for t in range(len(order))]

    def by_level(self, x: Float[np.ndarray, "U+M *P"]) -> list[Float[np.ndarray, "G Q *P"]]:
        each = zip(self.system.terms, self.places)
        return [x[place].reshape(term.levels, term.effects, *x.shape[1:]) for term, place in each]
