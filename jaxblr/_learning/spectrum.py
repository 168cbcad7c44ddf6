"""One output's data in independent rows, without the prior mean and the flat weights.

`cpp/learning/spectrum.h` is the same in C++.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float

from .._base.rows import Rows
from .._linalg.tiny import total
from .._model import accuracy, rotation
from .._model.accuracy import RANK_TOLERANCE
from .._model.prior import Prior
from .._model.summary import Data, Observations, sizes

# Where the evidence keeps rising as the noise shrinks, its SD stops at this fraction of |y|.
NOISE_FLOOR = 1e-8
_LEAST_COLUMN = 1e-60  # of the largest. The squares of smaller ones would underflow
GAP = 1e-3  # rows this far below all the others are what rounding left of nothing
_SPARE_SHARE = 0.1  # so few spare rows, next to the rank, prove no exact fit


def constants(data: Data, dtype: DTypeLike) -> dict[str, float]:
    """What a kernel needs to read the data and `reduce` them."""
    return {**thresholds(sizes(data).d, dtype), "summarized": not isinstance(data, Rows)}


def thresholds(d: int, dtype: DTypeLike) -> dict[str, float]:
    return {
        **accuracy.limits(dtype, d)._asdict(),
        **rotation.CONSTANTS,
        "noise_floor": NOISE_FLOOR,
        "least_column": _LEAST_COLUMN,
        "gap": GAP,
        "spare_share": _SPARE_SHARE,
    }


class Reduced(NamedTuple):
    """The data in orthogonal rows, and in units that bring A and y near 1."""

    A: Float[Array, "R D"]
    z: Float[Array, " R"]  # 0 where the row of A is
    rss: Float[Array, ""]  # the squares that no weights can explain
    n: Float[Array, ""]  # rows less flat weights
    dof: Float[Array, ""] | None
    floor: Float[Array, ""]  # of the noise
    x_unit: Float[Array, " #D"]
    y_unit: Float[Array, ""]
    resolved: Bool[Array, ""]
    spectrum: Float[Array, " R"]  # the eigenvalues of A A'
    rank: Float[Array, ""]

    @property
    def spare(self) -> Float[Array, ""]:
        """The number of dimensions that hold only noise. Forgetting can make it negative."""
        return self.n - self.rank

    @property
    def least_squares(self) -> Float[Array, ""]:
        """The variance of the least-squares weights, which collinear columns make huge."""
        squares = jnp.where(self.spectrum > 0, self.z**2 / self.spectrum, 0)
        return total(squares) / jnp.maximum(self.rank, 1)


def reduce(
    source: Observations, prior: Prior, dof: Array | None, each_column: bool
) -> tuple[Reduced, Float[Array, "D D+1"]]:
    """Also returns the rows that determine the flat weights, in the original units."""
    X, Y = source.rows.weighted()
    d = X.shape[1]
    basis, flat, y = prior._basis, prior._basis.flat(d), Y[:, 0]
    A, z, rss = basis.adjoint(X.T).T, y - X @ jnp.broadcast_to(prior.mean, d), source.rss[0]
    size, norms = jnp.maximum(total(y * y), total(z * z)) + rss, total(A * A, 0) ** 0.5

    rows, flat_rows = without(flat, jnp.column_stack([A, z]))
    left = total(rows[:, :d] ** 2, 0) ** 0.5
    # If the flat weights take every row, they leave only rounding, which collinear ones magnify.
    n = source.n - flat.sum()
    left = jnp.where(~flat & (left > jnp.where(n > 0, RANK_TOLERANCE, GAP**2) * norms), left, 0)
    x_unit = or_one(jnp.where(left > 0, left, left.max()) if each_column else left.max()[None])
    y_unit = or_one(size) ** 0.5
    useful = left > _LEAST_COLUMN * x_unit
    rows = jnp.column_stack([jnp.where(useful, rows[:, :d] / x_unit, 0), rows[:, d] / y_unit])
    rows, resolved = rotation.orthogonalise(rows, jnp.where(useful, norms / x_unit, 0))

    A, z, spectrum = rows[:, :d], rows[:, d], total(rows[:, :d] ** 2)
    rss = rss / y_unit**2 + total(jnp.where(spectrum > 0, 0, z * z))
    return of_rows(A, spectrum, z, rss, n, dof, x_unit, y_unit, resolved), flat_rows


def of_rows(
    A: Float[Array, "R D"],
    spectrum: Float[Array, " R"],
    z: Float[Array, " R"],
    rss: Float[Array, ""],
    n: Float[Array, ""],
    dof: Float[Array, ""] | None,
    x_unit: Float[Array, " #D"],
    y_unit: Float[Array, ""],
    resolved: Bool[Array, ""],
) -> Reduced:
    """From rows that are orthogonal already, and in those units."""
    live, rank = spectrum > 0, total((spectrum > 0).astype(float))
    exact = rss <= RANK_TOLERANCE**2
    floor = jnp.where(exact | (n <= rank), NOISE_FLOOR**2, 1e-20 * rss / n)
    z, rss = jnp.where(live, z, 0), jnp.where(exact, 0, rss)
    return Reduced(A, z, rss, n, dof, floor, x_unit, y_unit, resolved, spectrum, rank)


def rounding(dtype: DTypeLike) -> float:
    """The relative error of data in this dtype, even if they were centred on a larger mean."""
    return max(RANK_TOLERANCE, 32 * float(jnp.finfo(dtype).eps))


def repeats(reduced: Reduced, tolerance: float, hidden_columns: int = 0) -> Float[Array, ""]:
    """How many of the rows only repeat what the others say, as duplicates and centring make them.

    Both X and y vanish in such a direction, which would pass for proof that there is no noise. That
    is proof only if the columns could not have fitted other targets as well. So it counts as a
    repeat unless there are far more such directions than columns to spare. A single one,
    which centring always makes, is proof only for a single column.
    """
    e, gap = reduced.spectrum, GAP**2
    faint = (e > 0) & (e <= gap * total(e) / reduced.rank)
    clear = (e > 0) & ~faint
    apart = jnp.where(faint, e, 0).max() <= gap * jnp.where(clear, e, jnp.inf).min()
    faint &= apart & (faint.sum() <= clear.sum())
    rank = reduced.rank - faint.sum()
    spare, squares = reduced.n - rank, reduced.z**2

    left = reduced.rss + total(jnp.where(faint, squares, 0))
    # The rounding of y, and of X times the weights. A weak direction lies mostly along the short
    # columns, whose rounding is as small. Its z may be mere noise, so rss must be far less.
    lengths = total(reduced.A**2, 0)
    typical = (lengths > 0).sum() / or_one(total(jnp.where(lengths > 0, 1 / or_one(lengths), 0)))
    shares = jnp.minimum(tolerance**2 * typical / or_one(e), gap)
    rounded = tolerance**2 + total(jnp.where(faint, 0, shares * squares))
    # A residual beyond all the columns is noise, however collinear those are.
    vanishes = reduced.rss <= rounded
    vanishes &= ~faint.any() | (left <= gap * spare * total(squares) / rank)
    columns = (reduced.A != 0).any(0).sum() + hidden_columns
    most = jnp.maximum(rank * (columns - rank + _SPARE_SHARE), rank > 1)
    return jnp.where(vanishes & (spare > 0) & (spare <= most), spare, 0)


def or_one(a: Float[Array, "..."]) -> Float[Array, "..."]:
    return jnp.where(a == 0, 1.0, a)


def without(
    flat: Bool[Array, " D"], rows: Float[Array, "R D+1"]
) -> tuple[Float[Array, "R D+1"], Float[Array, "D D+1"]]:
    """Project the flat columns out of all columns, which integrates their weights out.

    Also returns what that took away: a row for each flat column, and zeros for the others.
    """

    def project(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        pending, rows, taken = state
        j = pending.argmax()
        dots = total(rows[:, j, None] * rows, 0)
        rows -= rows[:, j, None] * dots / or_one(dots[j])
        return pending.at[j].set(False), rows, taken.at[j].set(dots / or_one(dots[j]) ** 0.5)

    start = flat, rows, jnp.zeros((len(flat), rows.shape[1]))
    return lax.while_loop(lambda state: state[0].any(), project, start)[1:]
