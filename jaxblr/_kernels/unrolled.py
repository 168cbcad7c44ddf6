"""Linear algebra for a few features, written out entry by entry.

A matrix is a NumPy array of traced scalars, so formulas written with `@`, `*` and `sum` serve both
this module and `dense`. Under `vmap` each entry is a vector over the batch, which XLA handles far
better than a batch of tiny matrices.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from .rows import Rows, sums
from .schedule import pieces

MAX_FEATURES = 8  # compile time grows as the cube
MAX_ROWS = 4096  # sums are sequential, so their rounding error can grow with the rows
_MAX_SUMS = 24  # more accumulators than this in one loop spill from a CPU's registers

xp = np


def unpack(a: Float[Array, "..."], ndim: int | None = None) -> np.ndarray:
    """Split the first `ndim` axes, by default all, into entries."""
    entries = np.empty(a.shape[:ndim], object)
    for index in np.ndindex(entries.shape):
        entries[index] = a[index]
    return entries


def pack(entries: np.ndarray) -> Float[Array, "..."]:
    # XLA fuses selections with what comes before and after them, but not a long concatenation.
    # One axis at a time keeps each short enough to unroll.
    parts = jnp.broadcast_arrays(*(jnp.asarray(entry, float) for entry in entries.flat))
    parts = [lax.broadcast(part, entries.shape) for part in parts]
    for axis, n in reversed(list(enumerate(entries.shape))):
        which = lax.broadcasted_iota(jnp.int32, parts[0].shape, axis)
        parts = [lax.select_n(which, *parts[i : i + n]) for i in range(0, len(parts), n)]
    return parts[0]


def gram(rows: Rows, cpu: bool, shared: bool) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """X'WX, X'WY and the diagonal of Y'WY. `shared` says that the batch has one X'WX."""
    d, columns, pairs = rows.X.shape[1], rows.columns(), rows.pairs()
    if shared:
        loops = [[p for p in pairs if p[1] < d], [p for p in pairs if p[1] >= d]]
    else:
        _, length = pieces(len(pairs), _MAX_SUMS if cpu else len(pairs))
        loops = [pairs[start : start + length] for start in range(0, len(pairs), length)]
    G = np.empty((len(columns),) * 2, object)
    for loop in loops:
        for (i, j), total in zip(loop, sums([columns[i] * columns[j] for i, j in loop])):
            G[i, j] = G[j, i] = total
    return G[:d, :d], G[:d, d:], G.diagonal()[d:]


def cholesky(A: np.ndarray) -> np.ndarray:
    """The upper triangular R with R'R = A."""
    R = np.full(A.shape, 0.0, object)
    for i in range(len(A)):
        row = A[i, i:] - R[:i, i] @ R[:i, i:] if i else A[0]
        R[i, i] = lax.sqrt(row[0])
        R[i, i + 1 :] = row[1:] / R[i, i : i + 1]
    return R


def solve(
    R: np.ndarray, B: np.ndarray, transposed: bool = False, reciprocals: np.ndarray | None = None
) -> np.ndarray:
    """Solve R x = B, or R'x = B, for upper triangular R, perhaps given 1 / its diagonal."""
    # XLA writes every quotient to memory, so all solves share one reciprocal per row.
    reciprocals = 1 / R.diagonal() if reciprocals is None else reciprocals
    if not transposed:
        return solve(R[::-1, ::-1].T, B[::-1], True, reciprocals[::-1])[::-1]
    x = np.empty(B.shape, object)
    for i in range(len(R)):
        x[i] = (B[i] - R[:i, i] @ x[:i] if i else B[0]) * reciprocals[i : i + 1]
    return x


def log_det(R: np.ndarray) -> Any:
    # One logarithm, since it costs more than all the products. Overflow shows as inf.
    return jnp.log(R.diagonal().prod())


def variances(R: np.ndarray) -> np.ndarray:
    """An upper bound on the diagonal of the inverse of R'R, for the price of one solve."""
    comparison = -abs(R)
    np.fill_diagonal(comparison, R.diagonal())
    bound = solve(comparison, np.full((len(R), 1), 1.0, object))[:, 0]
    return bound * bound
