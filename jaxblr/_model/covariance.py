"""The operation behind `Prior.from_cov`: the basis of a covariance that may be singular."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Shaped

from .. import _backend
from .._backend import Kernel, Operation, host
from .._base.pair import Precise, array_type, pair_type
from .._linalg import semidefinite
from . import accuracy
from .problem import Basis

Kept = Bool[Array, " D"]  # variables that are independent, and determine the others


@partial(host.jit, static_argnames="dtype")
def basis(cov: Shaped[Array, "D D"], dtype: DTypeLike) -> Basis:
    """The SDs, and T with T T' = cov. The SDs are NaN unless `cov` is a covariance."""
    return _backend.run(_OPERATION, cov, dtype=dtype)


def correlations(cov: Shaped[Array, "D D"]) -> tuple[Float[Array, "D D"], Float[Array, " D"]]:
    """The matrix scaled to a unit diagonal, and the scales. An infinite variance counts as 1."""
    cov = cov.astype(jnp.float64)
    cov = jnp.where(jnp.diag(cov.diagonal() == jnp.inf), 1.0, cov)
    unit = jnp.sqrt(jnp.where(cov.diagonal() == 0, 1.0, cov.diagonal()))
    return cov / unit / unit[:, None], unit


def _resume(kept: Kept, cov: Shaped[Array, "D D"], dtype: DTypeLike) -> tuple[Basis, Kept]:
    C, unit = correlations(cov)
    flat, pinned = cov.diagonal() == jnp.inf, cov.diagonal() == 0
    scale = jnp.where(flat, jnp.inf, jnp.where(pinned, 0.0, unit))
    return Basis(scale, (semidefinite.root((C + C.T) / 2, kept) * unit).T), kept


def _checked(
    cov: Array, kept: Kept, tolerance: Array | float, dtype: DTypeLike
) -> tuple[tuple[Basis, Kept], Bool[Array, ""]]:
    """The basis from these variables, and whether it gives `cov` back to within the tolerance."""
    (C, unit), (result, _) = correlations(cov), _resume(kept, cov, dtype)
    alone = ((result.scale == jnp.inf) | (result.scale == 0))[:, None] & ~jnp.eye(
        len(C), dtype=bool
    )
    limits = accuracy.covariance_limits(dtype, len(C))
    valid = (abs(C - C.T) <= limits.asymmetry).all() & ~(alone & (C != 0)).any()
    assert result.root is not None
    root = result.root / unit[:, None]
    valid &= (abs((C + C.T) / 2 - root @ root.T) <= limits.residual_factor * tolerance).all()
    return (result._replace(scale=jnp.where(valid, result.scale, jnp.nan)), kept), valid


def _definite(
    cov: Shaped[Array, "D D"], dtype: DTypeLike
) -> tuple[tuple[Basis, Kept], Bool[Array, ""]]:
    kept, least = cov.diagonal() != 0, accuracy.covariance_limits(dtype, len(cov)).least_pivot
    result, valid = _checked(cov, kept, least, dtype)
    root: Precise = result[0].root
    pivots = (root.diagonal() / correlations(cov)[1]) ** 2
    return result, valid & ((pivots > least**0.5) | ~kept).all()


def _singular(cov: Shaped[Array, "D D"], dtype: DTypeLike) -> tuple[Basis, Kept]:
    """Keep every direction, unless the rounding of the input has made the matrix indefinite."""
    C = correlations(cov)[0]

    def with_pivots_above(least: Float[Array, ""]) -> tuple[tuple[Basis, Kept], Bool[Array, ""]]:
        return _checked(cov, semidefinite.independent((C + C.T) / 2, least), least, dtype)

    limits = accuracy.covariance_limits(dtype, len(cov))
    tolerances = jnp.array([limits.least_pivot, limits.rounded_pivot])
    results, valid = jax.vmap(with_pivots_above)(tolerances)
    return jax.tree.map(lambda a: jnp.where(valid[0], a[0], a[1]), results)


def _declare(cov: Shaped[Array, "D D"], dtype: DTypeLike) -> tuple[Basis, Kept]:
    scale = array_type(cov.shape[:1], dtype)
    return Basis(scale, pair_type(cov.shape, dtype)), array_type(cov.shape[:1], bool)


def _kernel(cov: Shaped[Array, "D D"], dtype: DTypeLike) -> Kernel:
    limits = accuracy.covariance_limits(dtype, cov.shape[0])
    return Kernel("covariance", limits._asdict(), pullback=True)


_OPERATION = Operation(_singular, _declare, _kernel, attempt=_definite, resume=_resume)


def fault(
    given: Shaped[Array, "D D"], dtype: DTypeLike, name: str = "cov", entry: str = "variance"
) -> str:
    """Why a matrix is no covariance, or no precision, and by how much."""
    cov = np.array(given, float)
    variances, diagonal = cov.diagonal().copy(), np.eye(len(cov), dtype=bool)

    def worst(sizes: np.ndarray) -> tuple[str, str]:
        i, j = np.unravel_index(sizes.argmax(), sizes.shape)
        return f"{name}[{i}, {j}] is {cov[i, j]:.6g}", f"{name}[{j}, {i}] is {cov[j, i]:.6g}"

    if (bad := ~np.isfinite(cov) & ~(diagonal & (cov == np.inf))).any():
        return f"{name} must be finite, but {worst(bad)[0]}. Only a {entry} may be inf."
    if variances.min() < 0:
        return (
            f"{name} must be positive semi-definite, "
            f"but the {entry} {worst(-np.diag(variances))[0]}."
        )
    alone = (variances == 0) | (variances == np.inf)
    if (bad := (alone | alone[:, None]) & ~diagonal & (cov != 0)).any():
        return (
            f"{name} must be 0 beside a {entry} of 0 or inf, but {worst(bad)[0]}. "
            "A pinned or flat weight has no covariances."
        )
    unit = np.sqrt(np.where(alone, 1, variances))
    C = np.where(diagonal, 1, cov / unit / unit[:, None])
    if abs(C - C.T).max() > accuracy.covariance_limits(dtype, len(C)).asymmetry:
        one, other = worst(abs(C - C.T))
        return f"{name} must be symmetric, but {one} and {other}. Use ({name} + {name}.T) / 2."
    least = np.linalg.eigvalsh(C)[0]
    if name == "precision" and least > -accuracy.null_eigenvalues(dtype, len(C), len(C))[0]:
        return (
            f"The rank of precision cannot be told in {np.dtype(dtype)}: its smallest eigenvalues "
            "are as small as its rounding errors. Use fewer columns or a lower order, pass an "
            "integer penalty unscaled and let `learn` scale it, or switch on jax_enable_x64."
        )
    return (
        f"{name} must be positive semi-definite, but its correlation matrix has the eigenvalue "
        f"{least:.3g}. Build it as A @ A.T, or clip its eigenvalues at 0."
    )
