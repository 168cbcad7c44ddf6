"""The fixed weights as w = centre + axes v, where each v is standard normal or flat."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float
from scipy import linalg

from .. import dependence, table_solution
from ..dependence import Dependence, triangle
from ..design import Design
from ..table_priors import TablePrior


class Coordinates(NamedTuple):
    """The columns X axes are orthogonal. Those with a proper prior come first."""

    centre: Float[np.ndarray, " D"]  # for y less its origin
    axes: Float[np.ndarray, "D E"]
    flat: Bool[np.ndarray, " D"]  # which weights are flat and determined
    null: Float[np.ndarray, "D D"]  # as in `Dependence`
    cause: str

    @property
    def proper(self) -> int:
        return self.axes.shape[1] - int(self.flat.sum())

    @property
    def log_jacobian(self) -> float:
        return float(np.log(abs(self.axes[self.flat, self.proper :].diagonal())).sum())

    def change(self) -> Float[np.ndarray, "D+1 E+1"]:
        """Of [X y] to these coordinates."""
        change = linalg.block_diag(self.axes, 1)
        change[:-1, -1] = -self.centre
        return change


def coordinates(
    design: Design, top: Float[np.ndarray, "D+1 D+1"], prior: TablePrior, origin: float
) -> Coordinates:
    """`top` is the triangle of [X y]."""
    d = len(design.terms)
    # A smooth leaves its line to any term that has it already, as in x + s(x).
    used = dependence.independent(top[:, :-1]) | (design.term_of >= 0)
    own = TablePrior(prior.mean[used], prior.scale[used])
    names = [name for name, marked in zip(design.terms, used) if marked]
    found, cause = table_solution.determined(top[:, :-1][:, used], own, names)
    columns = Dependence(used.copy(), np.zeros((d, d)))
    columns.kept[used], columns.null[np.ix_(used, used)] = found

    flat, proper = prior.flat & columns.kept, ~prior.flat & (prior.scale > 0) & used
    centre, f = np.where(prior.flat | ~used, 0, prior.mean - origin * np.eye(1, d)[0]), flat.sum()
    X, y = top[:, :-1], top[:, -1] - top[:, :-1] @ centre
    R = triangle(np.column_stack([X[:, flat], X[:, proper] * prior.scale[proper], y]))
    inverse = np.linalg.inv(R[:f, :f])
    regressions, turn = inverse @ R[:f, f:], np.linalg.svd(R[f:, f:-1])[2].T

    axes, r = np.zeros((d, len(R) - 1)), len(turn)
    axes[proper, :r], axes[flat, :r] = prior.scale[proper, None] * turn, -regressions[:, :-1] @ turn
    axes[flat, r:], centre[flat] = inverse, regressions[:, -1]
    return Coordinates(centre, axes, flat, columns.null, cause)
