"""The operations behind `Prior.from_root` and `Prior.from_precision`: each gives a basis."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Shaped

from .. import _backend
from .._backend import Operation, host
from .._base.pair import array_type, pair_type
from .._base.status import nan_unless
from .._linalg import semidefinite, triangular
from . import accuracy, covariance
from .derivatives import differentiable_if
from .posterior import safe_sqrt
from .problem import Basis


@partial(host.jit, static_argnames="dtype")
def of_root(root: Shaped[Array, "D R"], dtype: DTypeLike) -> Basis:
    return _backend.run(_OF_ROOT, root, dtype=dtype)


@partial(host.jit, static_argnames="dtype")
def of_precision(precision: Shaped[Array, "D D"], dtype: DTypeLike) -> Basis:
    """The scales are NaN unless the matrix is positive semi-definite."""
    return _backend.run(_OF_PRECISION, precision, dtype=dtype)


def _of_root(root: Shaped[Array, "D R"], dtype: DTypeLike) -> Basis:
    root, (d, r) = root.astype(jnp.float64), root.shape
    scale = safe_sqrt((root * root).sum(1)) * nan_unless(jnp.isfinite(root).all())
    if r <= d:
        return Basis(scale, jnp.pad(root, ((0, 0), (0, d - r))))
    # With Q spanning the rows, root Q has the same covariance, and the same first derivative of it.
    Q = jnp.linalg.qr(lax.stop_gradient(root).T)[0]
    return Basis(scale, root @ Q + _first_order_only(root))


@jax.custom_jvp
def _first_order_only(x: Float[Array, "..."]) -> Float[Array, ""]:
    """Zero, with a derivative of 0 and a second derivative of NaN."""
    return jnp.zeros(())


@_first_order_only.defjvp
def _first_order_rule(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    zeros = differentiable_if(jnp.bool(False), primals[0] - lax.stop_gradient(primals[0]))
    return jnp.zeros(()), (zeros * tangents[0]).sum()


def _directions(C: Float[Array, "D D"], kept: Bool[Array, " D"]) -> Float[Array, "D D"]:
    """In the kept columns a root of an inverse of C, and in the others its null vectors."""
    eye = jnp.eye(len(C))
    root = triangular.solve(triangular.cholesky(jnp.where(kept & kept[:, None], C, eye)), eye)
    root = jnp.where(kept, root, 0)
    null = eye - root @ (root.T @ C)
    null -= lax.stop_gradient(jnp.where(abs(null) < accuracy.NULL_ENTRY, null, 0))
    return jnp.where(kept, root, null)


def _nullity(values: Float[Array, " D"], dtype: DTypeLike) -> tuple[Array, Bool[Array, ""]]:
    """How many eigenvalues are rounded zeros, and whether a gap sets those apart from the rest."""
    rounded, real, gap = accuracy.null_eigenvalues(dtype, len(values), values[-1])
    sizes = jnp.sort(abs(values))
    below, above = jnp.append(0, sizes), jnp.append(sizes, jnp.inf)
    possible = (below <= rounded) & (above >= jnp.maximum(gap * below, real))
    count = len(values) - possible[::-1].argmax()
    return count, possible.any() & (values[0] >= -below[count])


def _of_precision(precision: Shaped[Array, "D D"], dtype: DTypeLike) -> Basis:
    (C, unit), d = covariance.correlations(precision), len(precision)
    valid = (abs(C - C.T) <= accuracy.covariance_limits(dtype, d).asymmetry).all()
    C = (C + C.T) / 2

    # A matrix whose rank is unclear in its own dtype may still be exact, as integer penalties are.
    still = lax.stop_gradient(jnp.nan_to_num(C))
    values = jnp.linalg.eigvalsh(still)
    (rounded, clear), (exact, exactly) = (_nullity(values, t) for t in (dtype, jnp.float64))
    nullity = jnp.where(clear, rounded, exact)
    kept = semidefinite.independent(still, 0.0, d - nullity)
    exactly &= exact > (C.diagonal() == 0).sum()
    valid &= (clear | exactly) & jnp.isfinite(C).all() & (kept.sum() == d - nullity)

    T, eye = _directions(C, kept) / unit[:, None], jnp.eye(d)
    for _ in range(2):  # Cholesky's QR makes the null vectors orthonormal, and once more exactly so
        R = triangular.cholesky(jnp.where(kept | kept[:, None], eye, T.T @ T))
        T = triangular.solve(R, T.T, transposed=True).T
    pinned = precision.diagonal() == jnp.inf
    valid &= ~(pinned[:, None] & (eye != C)).any()
    T = jnp.where(pinned[:, None], 0, T)
    scale = jnp.where(kept, safe_sqrt(jnp.where(kept, T * T, 0).sum(1)), jnp.inf)
    return Basis(scale * nan_unless(valid), T)


def _declare(matrix: Array, dtype: DTypeLike) -> Basis:
    d = matrix.shape[0]
    return Basis(array_type((d,), dtype), pair_type((d, d), dtype))


_OF_ROOT, _OF_PRECISION = Operation(_of_root, _declare), Operation(_of_precision, _declare)
