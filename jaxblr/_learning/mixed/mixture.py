"""The posterior of the weights, as a mixture over a few nodes, and its answers for rows."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int
from scipy import sparse

from ..._model import student
from . import student_fit
from .integral import Nodes
from .sums import level_order, spans
from .system import Reduced, System

_BLOCK = 2**19  # the numbers of the nodes' answers that exist at a time

Values = Float[np.ndarray, " P"]


class Combinations(NamedTuple):
    """Linear combinations of the weights."""

    Z: Sequence[sparse.csr_array]  # for each grouped term: its levels, and then any new ones
    X: Float[np.ndarray, "P B"]  # the dense columns


class Marginal(NamedTuple):
    """A mixture's mean and SD, and the Student-t that stands for it."""

    mean: Values
    std: Values
    scale: Values
    dof: Values


class _Split(NamedTuple):
    """Combinations, by where their weights are."""

    eliminated: sparse.csr_array
    border: Float[np.ndarray, "P M"]
    new: dict[int, sparse.csr_array]  # for the terms in which they have new levels


class _Part:
    """Nodes that share the root of the eliminated terms. Variances are over the noise's."""

    def __init__(self, reduced: Reduced, nodes: Nodes) -> None:
        self.levels, self.regressions = reduced.levels, reduced.levels.colour(reduced.coupling)
        self.means, self.roots = reduced.posteriors(nodes.roots, nodes.noises)
        roots = reduced.system.units @ nodes.roots
        self.term_roots = [roots[:, effects, effects] for effects in reduced.system.effects]

    def moments(self, rows: _Split, held: int = 0) -> Float[np.ndarray, "2 N P"]:
        """The means, and the variances if so many of the last weights are held."""
        Z = rows.eliminated @ self.levels.root
        regressed = Z @ self.regressions
        X = rows.border - regressed[:, :-1]
        whitened = (X @ root[:, : len(root) - held] for root in self.roots)
        variances = np.array([np.einsum("pm,pm->p", t, t) for t in whitened])
        for t, new in rows.new.items():
            root = self.term_roots[t]
            each = [new[:, i :: root.shape[1]] for i in range(root.shape[1])]
            squares = np.array([[a.multiply(b).sum(1) for a in each] for b in each])
            variances += np.tensordot(root @ root.mT, squares)
        return np.stack([self.means @ X.T + regressed[:, -1], variances + self.levels.variances(Z)])

    def draws(
        self,
        rows: _Split,
        node: Int[np.ndarray, " S"],
        sigma: Float[np.ndarray, " S"],
        rng: np.random.Generator,
    ) -> Float[np.ndarray, "P S"]:
        normals = lambda *shape: rng.normal(size=(*shape, len(node))) * sigma
        border = normals(self.means.shape[1])
        for k in np.unique(node):
            border[:, node == k] = self.means[k, :, None] + self.roots[k] @ border[:, node == k]
        u = self.levels.colour(normals(len(self.regressions)))
        u += self.regressions[:, -1:] - self.regressions[:, :-1] @ border
        values = rows.border @ border + rows.eliminated @ self.levels.root @ u
        for t, new in rows.new.items():
            root = self.term_roots[t][node]
            levels = normals(new.shape[1] // root.shape[1], root.shape[1])
            values += new @ np.einsum("sij,gjs->gis", root, levels).reshape(-1, len(node))
        return values


class Mixture:
    """Unless it is `integrated`, the noise is known. `reduced` may be that of all the nodes."""

    def __init__(
        self, system: System, nodes: Nodes, integrated: bool, reduced: Reduced | None = None
    ) -> None:
        self.system, self.weights, self.noises = system, nodes.weights, nodes.noises.copy()
        self.dof = system.dof if integrated and system.closed else np.inf
        held, n = nodes.roots[:, system.is_eliminated], len(nodes.roots)
        self._spans, self._parts = spans([n] if (held == held[0]).all() else [1] * n), []
        for span in self._spans:
            some = Nodes._make(a[span] for a in nodes)
            own = reduced or Reduced(system, some.roots[0])
            self._parts.append(_Part(own, some))
            if np.isfinite(self.dof):
                R = own.factors(some.roots, some.noises)
                self.noises[span] = own.log_evidence(R, None, True)[1]

    def last_weights(self, count: int) -> tuple[np.ndarray, np.ndarray]:
        """The mean and the covariance of so many."""
        last = slice(len(self.system.gram) - 1 - count, None)
        means = np.vstack([part.means[:, last] for part in self._parts])
        roots = np.vstack([part.roots[:, last] for part in self._parts])
        mean, inflation = self.weights @ means, 1 / (1 - 2 / self.dof) if self.dof > 2 else 1
        within = np.tensordot(inflation * self.weights * self.noises, roots @ roots.mT, 1)
        return mean, within + ((means - mean).T * self.weights) @ (means - mean)

    def _split(self, rows: Combinations) -> _Split:
        system = self.system
        known = [Z[:, : term.size] for Z, term in zip(rows.Z, system.terms)]
        new = [Z[:, term.size :] for Z, term in zip(rows.Z, system.terms)]
        many = [sparse.csr_array((len(rows.X), 0)), *(known[t] for t in system.plan.order)]
        few = [known[t].toarray() for t in system.bordering if t < len(known)]
        used = {t: Z for t, Z in enumerate(new) if Z.nnz}
        return _Split(sparse.hstack(many, "csr"), np.hstack([*few, rows.X]), used)

    def moments(self, rows: Combinations) -> Float[np.ndarray, "2 P"]:
        """Of the first node, as the likelihood has them: only REML lets the flat weights vary."""
        fixed = self.system.fixed
        return self._parts[0].moments(self._split(rows), 0 if fixed.reml else fixed.flat)[:, 0]

    def marginals(self, rows: Combinations, noise: Values) -> Float[np.ndarray, "2 4 P"]:
        """The `Marginal` of each combination alone, and with so many noises' variance added."""
        answers, order = np.zeros((2, 4, len(noise))), np.arange(len(noise))
        length = max(256, _BLOCK // max(len(self.weights), len(self.system.gram)))
        if self.system.plan.core.shape[0]:  # then rows of one level are far cheaper together
            order = level_order(rows.Z[self.system.plan.order[0]])
        for start in range(0, len(noise), length):
            some = order[start : start + length]
            split = self._split(Combinations([Z[some] for Z in rows.Z], rows.X[some]))
            means, variances = np.hstack([part.moments(split) for part in self._parts])
            for answer, extra in zip(answers, (0, noise[some])):
                answer[:, some] = self._summary(means, self.noises[:, None] * (variances + extra))
        return answers

    def _summary(self, means: np.ndarray, variances: np.ndarray) -> Marginal:
        mean = self.weights @ means
        squares = variances + (means - mean) ** 2
        scale, dof = student_fit.fitted(self.weights, np.sqrt(variances), self.dof, means - mean)
        std: Any = student.inflate(np.sqrt(self.weights @ squares), self.dof, 0.5)  # type: ignore[arg-type]
        return Marginal(mean, std, scale, dof)

    def draws(
        self,
        rows: Combinations,
        noise: Callable[[int, np.random.Generator], Float[np.ndarray, "count P"]],
        count: int,
        rng: np.random.Generator,
    ) -> Float[np.ndarray, "count P"]:
        """Joint draws, to which draws of the noise are added. Those are in units of its SD."""
        split, node = self._split(rows), rng.choice(len(self.weights), count, p=self.weights)
        sigma = np.sqrt(self.noises[node])
        if np.isfinite(self.dof):
            sigma *= np.sqrt(self.dof / rng.chisquare(self.dof, count))
        values = sigma[:, None] * noise(count, rng)
        for span, part in zip(self._spans, self._parts):
            if (own := (span.start <= node) & (node < span.stop)).any():
                values[own] += part.draws(split, node[own] - span.start, sigma[own], rng).T
        return values
