"""What pooling finds, in the form that a table's answers take it."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Array, Float, Int
from scipy import sparse

from .._linalg.factors import Blocked
from .learned import Pooled
from .terms.model import Model, Structure, fit

_BLOCK = 2**20  # about the most numbers of a factor that exist at a time

Index = Int[np.ndarray, " P"]
_Rows = Float[np.ndarray, "P D"]


class Joint(NamedTuple):
    """The posterior of all the weights together: a mixture of fits, one for each root."""

    ZZ: Float[Array, "G Q Q"]  # these three are those of the `Model`
    ZX: Float[Array, "G Q D+1"]
    gram: Float[Array, "D+1 D+1"]
    spread: Float[Array, "D Q"]  # a group's weights are spread b + outside v, plus a constant
    outside: Float[Array, "D D"]
    roots: Float[Array, "N Q Q"]
    weights: Float[Array, " N"]
    noises: Float[Array, " N"]  # the variance for each root, in the model's units

    def variances(self, total: Index, level: Index, X: _Rows) -> Float[np.ndarray, " T"]:
        """Of the totals of rows, from NumPy's arrays. Each row has its total's number and a level.

        No two rows of a total may be in the same group, but new groups may share an empty level.
        """
        (g, q, _), d, count = self.ZX.shape, len(self.outside), total.max() + 1
        # A fit needs nothing of what a search does.
        flat = {"effect": np.zeros(d, int), "flat": np.ones(d, bool), "n": d + 1}
        model = Model._make(map((self._asdict() | flat).get, Model._fields))
        # A total is this sparse row times all the levels' weights b, plus this dense one times v.
        Z, places = X @ self.spread, (level % g)[:, None] * q + np.arange(q)
        of_b = sparse.csr_array((Z.ravel(), (total.repeat(q), places.ravel())), (count, g * q))
        of_v = np.column_stack([np.bincount(total, column) for column in X.T]) @ self.outside

        used, origin = np.flatnonzero(self.weights > 0), None
        shift, squares, within = np.zeros(count), np.zeros(count), np.zeros((g, q, q))
        for nodes in np.array_split(
            used, min(len(used), 1 + len(used) * (g * q + count) * d // _BLOCK)
        ):
            fitted, weights = fit(Structure((q,), q), model, self.roots[nodes]), self.weights[nodes]
            (levels, through, rest), noises = fitted.factor, weights * self.noises[nodes]
            means = of_b @ fitted.level_means.reshape(len(nodes), -1).T + of_v @ fitted.mean.T
            origin = means[:, :1] if origin is None else origin  # squares about it do not cancel
            shift += (means - origin) @ weights
            squares += (means - origin) ** 2 @ weights
            shared = of_b @ np.hstack(through.reshape(len(nodes), -1, d))
            shared = shared.reshape(count, -1, d).transpose(1, 2, 0) + rest.whiten(of_v.T)
            squares += noises @ (shared**2).sum(1)
            root = levels.colour(np.eye(q))
            within += np.einsum("n,ngik,ngjk->gij", noises, root, root, optimize=True)
        return (
            squares - shift**2 + np.bincount(total, np.einsum("pi,pij,pj->p", Z, within[level], Z))
        )


class Population(NamedTuple):
    """Group g's weights are `mean`, plus `deviations[g]` in the varying columns.

    Their error is a Student-t whose scale has the root `factor`. Its marginals for each group are
    the mixture's, and `joint` ties the groups together. `learn_pooled` needs only `learned`, and
    gets None for the other fields. A table with a shared noise gets no `learned.posterior`.
    """

    learned: Pooled
    status: Int[Array, ""]
    mean: Float[Array, " D"]
    deviations: Float[Array, "G Q"]
    factor: Blocked
    noise: Float[Array, ""]  # its scale
    dof: Float[Array, ""]
    joint: Joint

    def dependence(self, total: Index, level: Index, X: _Rows) -> Float[np.ndarray, " T"]:
        """The variance of each total, over what it would be if its rows were independent."""
        Z, inflation = X[:, self.joint.spread.any(1)], 1 / (1 - 2 / self.dof) if self.dof > 2 else 1
        apart = inflation * np.bincount(total, self.factor.variances(level, Z, X))
        together = self.joint.variances(total, level, X)
        return np.divide(together, apart, out=np.ones(len(apart)), where=apart > 0)
