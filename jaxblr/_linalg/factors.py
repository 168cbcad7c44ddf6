"""A covariance S S', held as the factors of its root S.

Every form has `whiten`, which is S'x, `colour`, which is S t, the `variances` of rows, and
`log_det`. The arrays are JAX's, or NumPy's where an answer must not wait for a compiler. Any
leading axes are a batch.
"""

import math
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int

from . import triangular

if TYPE_CHECKING:  # a result is of its arguments' kind, which a union would lose
    Array = Any
else:
    Array = jax.Array | np.ndarray


def cholesky(A: Float[Array, "*batch D D"]) -> Float[Array, "*batch D D"]:
    """The upper triangular R with R'R = A."""
    if isinstance(A, np.ndarray):
        return np.linalg.cholesky(A, upper=True)
    return jnp.vectorize(triangular.cholesky, signature="(d,d)->(d,d)")(A)


def solve(
    R: Float[Array, "*batch D D"],
    B: Float[Array, "*batch D M"],
    transposed: bool = False,
    cotangent_once: bool = False,
) -> Float[Array, "*batch D M"]:
    """The x of R x = B, or of R'x = B, for upper triangular R."""
    if isinstance(R, np.ndarray) and isinstance(B, np.ndarray):
        if transposed:  # reversing R' makes it upper triangular too
            return _back_substituted(R.mT[..., ::-1, ::-1], B[..., ::-1, :])[..., ::-1, :]
        return _back_substituted(R, B)
    one = partial(triangular.solve, transposed=transposed, cotangent_once=cotangent_once)
    if R.ndim == B.ndim == 2:
        return one(R, B)
    return jnp.vectorize(one, signature="(d,d),(d,m)->(d,m)")(R, B)


def _back_substituted(R: np.ndarray, B: np.ndarray) -> np.ndarray:
    """For a batch of tiny matrices, a call of LAPACK for each costs more than the arithmetic."""
    d, batch = R.shape[-1], np.broadcast_shapes(R.shape[:-2], B.shape[:-2])
    if d > triangular.MAX_UNROLLED or math.prod(batch) < 10 * d * d:
        return np.linalg.solve(R, B)
    last = lambda a: np.moveaxis(np.broadcast_to(a, (*batch, *a.shape[-2:])), (-2, -1), (0, 1))
    R, x = last(R), np.array(last(B), float, order="C")
    for i in reversed(range(d)):
        x[i] /= R[i, i]
        x[:i] -= R[:i, i, None] * x[i]
    return np.moveaxis(x, (0, 1), (-2, -1))


def namespace(*arrays: Array | float | None) -> Any:
    """NumPy, unless one of the arrays is JAX's."""
    return jnp if any(isinstance(a, jax.Array) for a in arrays) else np


def _squares(V: Float[Array, "*batch D M"]) -> Float[Array, "*batch M"]:
    """NumPy sums over a short axis many times faster in `einsum`."""
    return np.einsum("...dm,...dm->...m", V, V) if isinstance(V, np.ndarray) else (V * V).sum(-2)


class Dense(NamedTuple):
    """S = T R⁻¹, for a basis T and the upper triangular factor R of a precision."""

    T: Float[Array, "*batch D D"] | Float[Array, "*batch D 1"]  # a column stands for a diagonal
    R: Float[Array, "*batch D D"] | None = None  # None stands for I

    def whiten(self, x: Float[Array, "*batch D M"]) -> Float[Array, "*batch D M"]:
        diagonal = self.T.shape[-1] == 1
        x = self.T * x if diagonal else self.T.mT @ x
        # A prior's full root and R move together, and their cotangents cancel by as much as the
        # condition number. A batch of levels is in units that keep that small.
        cancels = not diagonal and self.T.ndim == 2
        return x if self.R is None else solve(self.R, x, transposed=True, cotangent_once=cancels)

    def colour(self, t: Float[Array, "*batch D M"]) -> Float[Array, "*batch D M"]:
        t = t if self.R is None else solve(self.R, t)
        return self.T * t if self.T.shape[-1] == 1 else self.T @ t

    def variances(self, X: Float[Array, "*batch M D"]) -> Float[Array, "*batch M"]:
        return _squares(self.whiten(X.mT))

    def log_det(self) -> Float[Array, "*batch"]:
        """Of the precision R'R, in the coordinates of the basis."""
        assert self.R is not None
        xp = namespace(self.R)
        return 2 * xp.log(xp.linalg.diagonal(self.R)).sum(-1)


class Blocked(NamedTuple):
    """Weights v that all rows share, and weights b for each level, independent given v.

    A draw is v = rest.colour(t), and b[g] = through[g] t + levels[g].colour(t[g]). A row of level g
    has the value z'b[g] + x'v. To go through v, and not t, would square X's condition number.
    """

    levels: Dense  # its last batch axis is G
    through: Float[Array, "*batch G Q D"]
    rest: Dense

    def whiten(
        self, level: Int[Array, " M"], Z: Float[Array, "M Q"], X: Float[Array, "M D"]
    ) -> tuple[Float[Array, "*batch M Q"], Float[Array, "*batch D M"]]:
        """How each row moves with its own level's t, and with the shared t."""
        # Rows outnumber levels, so the levels' roots are formed once and then multiplied.
        xp = namespace(self.through, Z, X)
        times = lambda A: xp.einsum("mq,...mqr->...mr", Z, xp.take(A, level, -3))
        shared = self.rest.whiten(X.mT) + times(self.through).mT
        return times(self.levels.colour(xp.eye(Z.shape[1]))), shared

    def colour(
        self, alone: Float[Array, "*batch G Q M"], shared: Float[Array, "*batch D M"]
    ) -> tuple[Float[Array, "*batch G Q M"], Float[Array, "*batch D M"]]:
        b = self.through @ shared[..., None, :, :] + self.levels.colour(alone)
        return b, self.rest.colour(shared)

    def variances(
        self, level: Int[Array, " M"], Z: Float[Array, "M Q"], X: Float[Array, "M D"]
    ) -> Float[Array, "*batch M"]:
        alone, shared = self.whiten(level, Z, X)
        return _squares(alone.mT) + _squares(shared)

    def log_det(self) -> Float[Array, "*batch"]:
        return self.levels.log_det().sum(-1) + self.rest.log_det()
