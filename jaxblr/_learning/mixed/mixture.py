"""The posterior of the weights, as a mixture over a few nodes, and its answers for rows."""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from scipy import sparse, special

from .integral import Nodes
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


class Mixture:
    """All nodes share the root of the eliminated terms. Unless `integrated`, the noise is known."""

    def __init__(self, system: System, nodes: Nodes, integrated: bool) -> None:
        self.system, self.weights = system, nodes.weights
        self.dof = system.dof if integrated and system.closed else np.inf
        reduced = Reduced(system, nodes.roots[0])
        self.levels, self.term_roots = reduced.levels, system.units @ nodes.roots
        self.regressions = self.levels.colour(reduced.coupling)
        self.means, self.roots = reduced.posteriors(nodes.roots, nodes.noises)
        self.noises = nodes.noises
        if np.isfinite(self.dof):
            self.noises = reduced.log_evidence(reduced.factors(*nodes[:2]), None, True)[1]

    def last_weights(self, count: int) -> tuple[np.ndarray, np.ndarray]:
        """The mean and the covariance of so many."""
        last = slice(self.means.shape[1] - count, None)
        mean, roots = self.weights @ self.means[:, last], self.roots[:, last]
        inflation, apart = 1 / (1 - 2 / self.dof) if self.dof > 2 else 1, self.means[:, last] - mean
        within = np.tensordot(inflation * self.weights * self.noises, roots @ roots.mT, 1)
        return mean, within + (apart.T * self.weights) @ apart

    def _split(self, rows: Combinations) -> tuple[sparse.csr_array, np.ndarray, dict]:
        """Their parts in the eliminated terms' u, in the border, and in each term's new levels."""
        system = self.system
        known = [Z[:, : term.size] for Z, term in zip(rows.Z, system.terms)]
        new = {t: Z[:, term.size :] for t, (Z, term) in enumerate(zip(rows.Z, system.terms))}
        parts = [sparse.csr_array((len(rows.X), 0)), *(known[t] for t in system.plan.order)]
        Z = sparse.hstack(parts, "csr") @ self.levels.root
        X = np.hstack([*(known[t].toarray() for t in system.bordering if t in new), rows.X])
        return Z, X, {t: part for t, part in new.items() if part.nnz}

    def marginals(self, rows: Combinations, noise: Values) -> tuple[Marginal, Marginal]:
        """Of each combination alone, and with so many noises' variance added."""
        answers = np.zeros((2, 4, len(noise)))
        length = max(256, _BLOCK // max(self.means.shape))
        order = np.arange(len(noise))
        if len(self.levels.R):  # then rows of one level are far cheaper together
            lead = rows.Z[self.system.plan.order[0]]
            order = np.argsort(np.append(lead.indices, 0)[lead.indptr[:-1]], kind="stable")
        for start in range(0, len(noise), length):
            part = order[start : start + length]
            means, variances = self._at_nodes(Combinations([Z[part] for Z in rows.Z], rows.X[part]))
            for answer, extra in zip(answers, (0, noise[part])):
                answer[:, part] = self._summary(means, self.noises[:, None] * (variances + extra))
        return Marginal(*answers[0]), Marginal(*answers[1])

    def _at_nodes(self, rows: Combinations) -> tuple[np.ndarray, np.ndarray]:
        """The means and the variances over the noise's, `(N, P)`."""
        Z, X, new = self._split(rows)
        regressed = Z @ self.regressions
        X, shared = X - regressed[:, :-1], self.levels.variances(Z)
        whitened = (X @ root for root in self.roots)
        variances = shared + np.array([np.einsum("pm,pm->p", t, t) for t in whitened])
        for t, part in new.items():
            effects, q = self.system.effects[t], self.system.terms[t].effects
            root, each = self.term_roots[:, effects, effects], [part[:, i::q] for i in range(q)]
            squares = np.array([[a.multiply(b).sum(1) for a in each] for b in each])
            variances += np.tensordot(root @ root.mT, squares)
        return self.means @ X.T + regressed[:, -1], variances

    def _summary(self, means: np.ndarray, variances: np.ndarray) -> Marginal:
        """The Student-t has the mixture's absolute moments of order 1/2 and 1.

        Those exist for all but the heaviest tails. If the mixture is a Student-t, it is found.
        """
        mean = self.weights @ means
        squares = variances + (means - mean) ** 2
        std = np.sqrt(
            self.weights @ squares / (1 - 2 / self.dof) if self.dof > 2 else np.inf * (1 + 0 * mean)
        )
        sds = np.sqrt(squares)
        first, half = self.weights @ sds, self.weights @ np.sqrt(sds)
        usable = (first > 0) & np.isfinite(first) & (self.dof > 1)
        first_, half_ = np.where(usable, first, 1), np.where(usable, half, 1)
        own = _log_moments(max(self.dof, 1.001))
        excess = np.log(first_ / half_**2) + own[0] - 2 * own[1]
        dof = np.minimum(_dof(excess), self.dof)
        scale = first_ * np.exp(own[0] - _log_moments(dof)[0])
        return Marginal(
            mean,
            np.where(first == 0, 0, std),
            np.where(usable, scale, first),
            np.where(usable, dof, self.dof),
        )

    def draws(
        self, rows: Combinations, noise: Values, count: int, rng: np.random.Generator
    ) -> np.ndarray:
        """Joint draws, `(count, P)`, to which so many noises' variance is added."""
        Z, X, new = self._split(rows)
        node = rng.choice(len(self.weights), count, p=self.weights)
        sigma = np.sqrt(self.noises[node])
        if np.isfinite(self.dof):
            sigma *= np.sqrt(self.dof / rng.chisquare(self.dof, count))
        border = rng.normal(size=(self.means.shape[1], count)) * sigma
        for k in np.unique(node):
            border[:, node == k] = self.means[k, :, None] + self.roots[k] @ border[:, node == k]
        u = self.levels.colour(rng.normal(size=(len(self.regressions), count)) * sigma)
        values = X @ border + Z @ (u + self.regressions[:, -1:] - self.regressions[:, :-1] @ border)
        for t, part in new.items():
            effects, q = self.system.effects[t], self.system.terms[t].effects
            t = rng.normal(size=(part.shape[1] // q, q, count)) * sigma
            values += part @ np.einsum(
                "sij,gjs->gis", self.term_roots[node, effects, effects], t
            ).reshape(-1, count)
        return values.T + np.sqrt(noise) * sigma[:, None] * rng.normal(size=(count, len(noise)))


def _log_moments(dof: np.ndarray | float) -> tuple[np.ndarray, np.ndarray]:
    """log E s and log E s^(1/2), where s² is dof over a chi-squared."""
    half = np.minimum(dof, 1e15) / 2
    moment = lambda power: np.log(half**power / special.poch(half - power, power))
    return moment(0.5), moment(0.25)


@cache
def _excesses() -> tuple[np.ndarray, np.ndarray]:
    dof = 1 + np.geomspace(1e4, 1e-6, 4000)
    first, half = _log_moments(dof)
    return first - 2 * half, dof


def _dof(excess: np.ndarray) -> np.ndarray:
    """The degrees of freedom at which log E s - 2 log E s^(1/2) has this value, about 1/8 dof."""
    excesses, dofs = _excesses()
    with np.errstate(divide="ignore"):
        return np.interp(excess, excesses, dofs * excesses) / np.where(excess > 1e-13, excess, 0)
