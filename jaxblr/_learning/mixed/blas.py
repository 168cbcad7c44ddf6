"""Products by SciPy's BLAS.

NumPy has a BLAS of its own, whose threads go on spinning after a call. On few cores they then slow
SciPy's factorisations severalfold.
"""

import numpy as np
from jaxtyping import Float
from scipy.linalg import blas


def times(A: Float[np.ndarray, "M K"], B: Float[np.ndarray, "K N"]) -> Float[np.ndarray, "M N"]:
    if not (A.size and B.size):
        return np.zeros((len(A), B.shape[1]))
    # BLAS reads by columns, so it computes B'A', and whatever lies by rows needs no copy.
    flips = [M.flags.f_contiguous for M in (B, A)]
    b, a = (M if flip else M.T for M, flip in zip((B, A), flips))
    return blas.dgemm(1, b, a, trans_a=flips[0], trans_b=flips[1]).T
