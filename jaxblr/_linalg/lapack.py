"""JAX's factorisations and triangular solve, made safe for batches on the oldest jaxlib."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_batching import custom_vmap
from jaxtyping import Array

from .._backend.schedule import for_cpu, in_chunks

# jaxlib 0.10 spreads a batched LAPACK call of this many operations over XLA's threads and blocks
# one of them until the rest finish. A few such calls at once block them all, for ever.
_THREADED_WORK = 200_000 if jax.__version_info__ < (0, 11, 2) else 2**62


def without_deadlock(function: Callable[..., Array]) -> Callable[..., Array]:
    """Make `function(A, *B)` run its batches on a CPU in pieces too small to be threaded."""

    @custom_vmap
    def wrapped(*args: Array) -> Array:
        *batch, rows, columns = args[-1].shape
        piece = max(1, (_THREADED_WORK - 1) // max(1, rows * rows * columns))
        if math.prod(batch) <= piece or not for_cpu.value:
            return function(*args)
        flat = [a.reshape(-1, *a.shape[-2:]) for a in args]
        results = in_chunks(lambda take: function(*map(take, flat)), len(flat[0]), piece)
        return results.reshape(*batch, *results.shape[1:])

    @wrapped.def_vmap
    def rule(size: int, batched: list[bool], *args: Array) -> tuple[Array, bool]:
        if not batched[0]:  # one matrix: the batch becomes more right-hand sides
            A, B = args[0], jnp.moveaxis(args[1], 0, -1)
            solved = wrapped(A, B.reshape(*B.shape[:-2], B.shape[-2] * size))
            return jnp.moveaxis(solved.reshape(B.shape), -1, 0), True
        return wrapped(*(a if b else lax.broadcast(a, [size]) for a, b in zip(args, batched))), True

    return wrapped


# R from the QR factorisation. It has no derivative.
triangularize = without_deadlock(lambda A: jnp.linalg.qr(A, mode="r"))
# The solutions of R x = B and of R'x = B. LAPACK reads by columns, so transposes spare it copies.
solves = [
    without_deadlock(
        lambda R, B, t=t: lax.linalg.triangular_solve(R.mT, B.mT, lower=True, transpose_a=t).mT
    )
    for t in (False, True)
]
