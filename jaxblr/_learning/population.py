"""What pooling finds, in the form that a table's answers take it."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Array, Float, Int
from scipy import sparse

from .._linalg.factors import Blocked
from .learned import Pooled
from .terms.model import Model, Structure, fit

_BLOCK = 2**20  # about the most numbers of a factor that exist at a time


class Joint(NamedTuple):
    """The posterior of all the weights together: a mixture of fits, one for each root."""

    ZZ: Float[Array, "G Q Q"]  # these three are those of the `Model`
    ZX: Float[Array, "G Q D+1"]
    gram: Float[Array, "D+1 D+1"]
    spread: Float[Array, "D Q"]  # a row x has the model's columns x spread and x inverse
    inverse: Float[Array, "D D"]
    roots: Float[Array, "N Q Q"]
    weights: Float[Array, " N"]
    noises: Float[Array, " N"]  # the variance for each root, in the model's units

    def dependence(
        self,
        total: Int[np.ndarray, " P"],
        level: Int[np.ndarray, " P"],
        X: Float[np.ndarray, "P D"],
    ) -> Float[np.ndarray, " T"]:
        """The variance of each total of rows, over the sum of the variances of those rows.

        The fields must be NumPy's arrays. No two rows of a total may be in the same group,
        but new groups may share an empty level.
        """
        (g, q, _), d, used = self.ZX.shape, len(self.inverse), np.flatnonzero(self.weights > 0)
        # A fit needs nothing of the search's, and its own noise is not used.
        flat = {"effect": np.zeros(d, int), "flat": np.ones(d, bool), "n": d + 1}
        model = Model._make(map((self._asdict() | flat).get, Model._fields))
        Z, X, count = np.asarray(X @ self.spread), np.asarray(X @ self.inverse), total.max() + 1
        summing = sparse.csr_array((np.ones(len(X)), (total, np.arange(len(X)))))
        chunks = min(len(used), 1 + len(used) * (g * q + len(X)) * d // _BLOCK)

        # The first two moments of the totals and then of the rows, about those of one fit.
        origin, moments = None, np.zeros((2, count + len(X)))
        for nodes in np.array_split(used, chunks):
            fitted = fit(Structure((q,), q), model, self.roots[nodes])
            rows = np.asarray((fitted.level_means[:, level] * Z).sum(2) + fitted.mean @ X.T)
            origin = rows[0] if origin is None else origin
            means = np.hstack([(rows - origin) @ summing.T, rows - origin])
            alone, shared = fitted.factor.whiten(level, Z, X)
            alone, summed = (alone**2).sum(2), shared.reshape(-1, len(X)) @ summing.T
            together = alone @ summing.T + (summed.reshape(len(nodes), d, count) ** 2).sum(1)
            variances = np.hstack([together, alone + (shared**2).sum(1)]) * self.noises[nodes, None]
            moments += self.weights[nodes] @ np.array([means, variances + means**2])
        whole, each = np.split(moments[1] - moments[0] ** 2, [count])
        apart = summing @ each
        return np.divide(whole, apart, out=np.ones(count), where=apart > 0)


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
