"""Upper triangular factors: the Cholesky factor, solves, packed storage and conditioning."""

from functools import partial
from types import ModuleType

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from .._backend.schedule import for_cpu
from . import lapack

# Up to this size a call of LAPACK for each member of a batch costs more than the arithmetic.
MAX_UNROLLED = 8
_MAX_UNROLLED_ON_CPU = 3  # where each step is a kernel that is slow to compile
PROBES = 4

_cholesky = lapack.without_deadlock(lambda A: jnp.linalg.cholesky(A.mT, symmetrize_input=False).mT)


@jax.custom_jvp
def cholesky(A: Float[Array, "D D"]) -> Float[Array, "D D"]:
    """`jnp.linalg.cholesky`, as the upper triangular R with R'R = A."""
    return _cholesky(A)


@cholesky.defjvp
def _cholesky_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    R = cholesky(*primals)
    return R, upper_half(solve(R, solve(R, tangents[0], transposed=True).T, transposed=True)) @ R


def upper_half(S: Float[Array, "D D"]) -> Float[Array, "D D"]:
    """The upper triangular U with U + U' = S. If R'R changes by R'S R, then R changes by U R."""
    return (jnp.triu(S) + jnp.triu(S, 1)) / 2


@partial(jax.jit, static_argnames=("transposed", "once", "cotangent_once"))
def solve(
    R: Float[Array, "D D"],
    B: Float[Array, "D M"],
    transposed: bool = False,
    once: bool = False,
    cotangent_once: bool = False,
) -> Float[Array, "D M"]:
    """Solve R x = B, or R'x = B, for upper triangular R, whose tangent need not be triangular.

    XLA may repeat a small solve for each use of x, and round it differently each time. Code that
    measures the rounding error of x in order to remove it must ask for x to be computed `once`.
    The same goes for the cotangent of B, where the terms that it enters cancel.
    """

    def by(transposed: bool, once: bool, _: object, B: Array) -> Array:
        if once or len(R) > (_MAX_UNROLLED_ON_CPU if for_cpu.value else MAX_UNROLLED):
            return lapack.solves[transposed](R, B)
        return _substitute(R.T if transposed else R, B, forward=transposed)

    product = lambda x: (R.T if transposed else R) @ x
    backward = partial(by, not transposed, once or cotangent_once)
    return lax.custom_linear_solve(product, B, partial(by, transposed, once), backward)


def _substitute(A: Float[Array, "D D"], B: Float[Array, "D M"], forward: bool) -> Array:
    """Eliminate one unknown at a time, in elementwise operations that XLA can fuse."""
    index, reciprocal = jnp.arange(len(A))[:, None], 1 / A.diagonal()
    for j in range(len(A))[:: 1 if forward else -1]:
        x = B[j] * reciprocal[j]
        B = jnp.where(index == j, x, jnp.where((index > j) == forward, B - A[:, j, None] * x, B))
    return B


def determined(R: Float[Array, "D D"]) -> Bool[Array, " D"]:
    """Which unknowns the rows behind R determine. The others have a row of zeros in R."""
    return R.diagonal() != 0


def invertible(R: Float[Array, "D D"]) -> Float[Array, "D D"]:
    """R with 1 for each zero pivot. Solving with it sets the undetermined unknowns to 0."""
    return R + jnp.diag(~determined(R))


def variances(R: Float[Array, "D D"]) -> Float[Array, " D"]:
    """An estimate of the diagonal of the inverse of R'R, in O(D²). It is exact for a small R."""
    draws = solve(lax.stop_gradient(R), jnp.asarray(_probes(len(R))))
    return (draws * draws).sum(1)


def _probes(d: int) -> Float[np.ndarray, "D P"]:
    """A matrix whose rows have norms near 1 and random signs. The C++ builds the same one."""
    if d <= PROBES:
        return np.eye(d)
    bits = (np.arange(d * PROBES, dtype=np.uint32) + 1) * np.uint32(0x9E3779B9)
    bits = (bits ^ bits >> 15) * np.uint32(0x85EBCA6B)
    uniform = (bits >> 8).reshape(d, PROBES) / 2**23 - 1
    return (uniform + np.copysign(0.5, uniform)) / PROBES**0.5


def packed_shape(d: int) -> tuple[int, int]:
    return (d + 1) // 2, d + 1


def pack(R: Float[Array, "*batch D D"], xp: ModuleType = jnp) -> Float[Array, "*batch half D+1"]:
    """Store a triangle in a rectangle of half the size: its lower rows fill its upper rows' zeros.

    Row i holds row D - 1 - i of R in reverse, and then row i of R from its diagonal on.
    """
    half, width = packed_shape(R.shape[-1])
    upper, lower = R[..., :half, :], R[..., ::-1, ::-1][..., :half, :]
    upper, lower = (
        xp.concatenate(a, axis=-1) for a in [(upper[..., :1], upper), (lower, lower[..., :1])]
    )
    return xp.where(xp.tri(half, width, dtype=bool), lower, upper)


def unpack(
    packed: Float[Array, "*batch half D+1"], xp: ModuleType = jnp
) -> Float[Array, "*batch D D"]:
    """Undo `pack`."""
    upper, lower = packed[..., : (packed.shape[-1] - 1) // 2, 1:], packed[..., ::-1, -2::-1]
    return xp.triu(xp.concatenate([upper, lower], axis=-2))
