"""Which kernel a shape gets, and how far its answer can be trusted."""

import math
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Float

from . import dense, unrolled
from .program import Launch
from .rows import Rows
from .schedule import budget

# Below this batch size the unrolled kernel saves microseconds and costs a second of compilation.
MIN_UNROLLED_BATCH = 64
MAX_UNROLLED_OUTPUTS = 3
# An update by more rows than this is faster by matrix products, though they cost D³.
MAX_REFLECTED_ROWS = 16


def algebra_for(launch: Launch, n: int, d: int, k: int) -> Any:
    """The module that fits N rows of D features and K outputs fastest in this batch."""
    small = d <= unrolled.MAX_FEATURES and k <= MAX_UNROLLED_OUTPUTS and n <= unrolled.MAX_ROWS
    return unrolled if small and launch.size >= MIN_UNROLLED_BATCH else dense


def chunk_for(launch: Launch, n: int, d: int, k: int, factors: int, shared: bool) -> int:
    """How many members to fit at once, given the number of triangular factors that each has."""
    room = budget(launch.cpu)
    if algebra_for(launch, n, d, k) is dense:
        rows = min(n, dense.block_length(n, d + k, launch.cpu, shared))
        return room // (rows * (k if shared else d + k) + d * (factors * d + k))
    # Only the sums and the factor are held in memory. With very few rows that exceeds the input.
    held = factors * (d + k + 1) ** 2
    most = 4 * room // held
    if launch.cpu and launch.size <= 4 * most:
        most = launch.size  # a loop would write the results from one core only
    return most if shared else min(most, max(4096, launch.size * n * (d + k) // (3 * held)))


def shares_gram(launch: Launch) -> bool:
    """Whether several members have the same X'WX. The data are the kernel's first argument."""
    differ = launch.batched[0]
    same = isinstance(differ, Rows) and not (differ.X or differ.weights or differ.mask)
    return same and launch.size > 1


def rounding(n: int) -> float:
    """The typical relative error of a float64 sum of N products."""
    return 2.0**-53 * (4 + math.sqrt(min(n, 8192)))


def fast_tolerance(dtype: Any, d: int) -> float:
    """The largest estimated relative error at which the Cholesky route's answer is kept."""
    # The estimate is a sum over the weights, so with many it overstates the error of each.
    return 1e-9 * max(1, d / 32) if dtype == jnp.float64 else 1e-5


def max_condition(error: Any, d: int, tolerance: float, dtype: Any) -> Any:
    """The largest squared condition number at which the Cholesky route's answer is kept."""
    # In float64, a weight far smaller than its SD should have its digits too.
    return jnp.minimum(tolerance / error, 1e4 * d if dtype == jnp.float64 else math.inf)


def largest(dtype: Any) -> float:
    """Numbers between this and its inverse keep all their bits in storage and when squared."""
    return 1e140 if dtype == jnp.float64 else 1e30


def solve(
    R: Float[Array, "D D"], B: Float[Array, "D M"], transposed: bool = False
) -> Float[Array, "D M"]:
    """Solve R x = B, or R'x = B, for upper triangular R."""
    if len(R) > unrolled.MAX_FEATURES:
        return dense.solve(R, B, transposed)
    return unrolled.pack(_rows_of_solution(R, B, transposed))


def squared_norms(R: Float[Array, "D D"], B: Float[Array, "D M"]) -> Float[Array, " M"]:
    """Those of the columns of x, where R'x = B."""
    if len(R) > unrolled.MAX_FEATURES:
        return (dense.solve(R, B, transposed=True) ** 2).sum(0)
    rows = _rows_of_solution(R, B, transposed=True)
    return rows @ rows


def _rows_of_solution(R: Array, B: Array, transposed: bool) -> Any:
    reciprocals = unrolled.unpack(1 / R.diagonal())  # as a vector, they take one kernel and not D
    rows = unrolled.unpack(B, 1)[:, None]
    return unrolled.solve(unrolled.unpack(R), rows, transposed, reciprocals)[:, 0]
