"""Matrix products that keep the threads of BLAS out of each other's way.

NumPy and SciPy each have a BLAS, whose threads go on spinning after a call. On few cores they then
slow all other threads severalfold.
"""

import numpy as np
from jaxtyping import Float
from scipy.linalg import blas

_UNTHREADED = 2**18  # the most multiplications for which BLAS starts no threads
_LEAST_RUN = 64


def times(A: Float[np.ndarray, "M K"], B: Float[np.ndarray, "K N"]) -> Float[np.ndarray, "M N"]:
    """By SciPy's, for work between its factorisations."""
    if not (A.size and B.size):
        return np.zeros((len(A), B.shape[1]))
    # BLAS reads by columns, so it computes B'A', and whatever lies by rows needs no copy.
    flips = [M.flags.f_contiguous for M in (B, A)]
    b, a = (M if flip else M.T for M, flip in zip((B, A), flips))
    return blas.dgemm(1, b, a, trans_a=flips[0], trans_b=flips[1]).T


def tall_times(
    A: Float[np.ndarray, "N K"], B: Float[np.ndarray, "K M"]
) -> Float[np.ndarray, "N M"]:
    runs, rest = _runs(A, B.size)
    product = np.empty((len(A), B.shape[1]))
    even = len(A) - len(rest)
    np.matmul(runs, B, out=product[:even].reshape(*runs.shape[:2], B.shape[1]))
    if len(rest):
        np.matmul(rest, B, out=product[even:])
    return product


def tall_gram(A: Float[np.ndarray, "N K"]) -> Float[np.ndarray, "K K"]:
    runs, rest = _runs(A, A.shape[1] ** 2)
    # With a copy it is a general product, which at these sizes is faster than a symmetric one.
    return (runs.mT @ runs.copy()).sum(0) + rest.T @ rest


def _runs(A: Float[np.ndarray, "N K"], work: int) -> tuple[np.ndarray, np.ndarray]:
    """Runs of rows that are too short for threads, and the rest. `work` is that of one row."""
    length = min(_UNTHREADED // work, 4 * _LEAST_RUN) // _LEAST_RUN * _LEAST_RUN
    count = len(A) // length if length else 0
    return A[: count * length].reshape(count, length, A.shape[1]), A[count * length :]
