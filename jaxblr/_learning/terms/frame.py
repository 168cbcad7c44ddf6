"""The units of a `Model`, which take out the columns' scales and their collinearity."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from ..._linalg import lapack, triangular
from ..._model.accuracy import POOLING
from ..spectrum import NOISE_FLOOR


class Frame(NamedTuple):
    """The model fits (y - X centre) / unit, with the columns X inverse and their weights v."""

    centre: Float[Array, " D"]  # the least-squares fit to all the rows
    inverse: Float[Array, "D D"]  # of R, for which R'R = X'X
    unit: Float[Array, ""]  # the root mean square of that fit's residuals
    condition: Float[Array, ""]  # 1 over the least fraction of any column that the others leave
    determined: Bool[Array, ""]
    exact: Bool[Array, ""]  # whether X leaves nothing of y but rounding error

    @property
    def outside(self) -> Float[Array, "D D"]:
        """How β moves with v."""
        return self.unit * self.inverse

    def weights(self, v: Float[Array | np.ndarray, "... D"]) -> Float[Array, "... D"]:
        return self.centre + v @ self.outside.T

    def columns(self, rows: Float[Array, "... D+1"]) -> Float[Array, "... D+1"]:
        """[X y] in these units."""
        X, y = rows[..., :-1], rows[..., -1]
        return jnp.concatenate(
            [X @ self.inverse, ((y - X @ self.centre) / self.unit)[..., None]], -1
        )

    def log_jacobian(self, n: Float[Array, ""], reml: bool) -> Float[Array, ""]:
        """What the evidence gains in the original units."""
        flat = jnp.log(self.unit * abs(self.inverse.diagonal())).sum() if reml else 0
        return flat - n * jnp.log(self.unit)


def frame(rows: Float[Array, "N D+1"], n: Float[Array, ""]) -> tuple[Frame, Float[Array, "D D"]]:
    """For n rows [X y] with the Gram matrix of these. Also returns R."""
    d, tolerance = rows.shape[1] - 1, POOLING.rank_tolerance
    top = lapack.triangularize(jnp.pad(rows, ((0, d + 1), (0, 0))))
    top = jnp.where(top.diagonal()[:, None] < 0, -top, top)  # as in the C++
    norms, inverse = jnp.linalg.norm(top, axis=0), triangular.solve(top[:d, :d], jnp.eye(d))
    condition = (norms[:d] * jnp.linalg.norm(inverse, axis=1)).max()
    unit = jnp.maximum(top[d, d] / jnp.sqrt(n), tolerance * norms[d])
    unit = jnp.where(norms[d] == 0, NOISE_FLOOR, unit)
    centre = triangular.solve(top[:d, :d], top[:d, d:])[:, 0]
    determined = (condition * tolerance < 1) & (n > d)
    exact = top[d, d] <= tolerance * norms[d]
    return Frame(centre, inverse, unit, condition, determined, exact), top[:d, :d]


def whitened(
    Z: Float[Array | np.ndarray, "N Q"], levels: Array | int, diagonal: bool
) -> Float[Array, "Q Q"]:
    """The upper triangular C of Z = W C, where each cell of W'W is I at the average level."""
    R = jnp.diag(jnp.linalg.norm(Z, axis=0)) if diagonal else lapack.triangularize(Z)
    return jnp.where(R.diagonal()[:, None] < 0, -R, R) / jnp.sqrt(levels)
