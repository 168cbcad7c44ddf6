"""Common ways to build the columns of X.

Each is computed in float64 and rounded once. A row with NaN gives a row with NaN, and once masked
out it leaves gradients alone.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Shaped

from . import _inputs
from ._inputs import Input
from ._kernels.wide import in_float64

__all__ = ["fourier", "polynomial", "rbf", "with_intercept"]


def polynomial(x: Input, degree: int) -> Float[Array, "N degree+1"]:
    """The columns `1, x, ..., x**degree`, for `x` of shape `(N,)` or `(N, 1)`."""
    return _build(_powers, _column(x), size=_inputs.integer("degree", degree, 0))


def with_intercept(X: Input) -> Float[Array, "N D+1"]:
    """A column of ones, then the columns of `X`, which is `(N, D)` or `(N,)`."""
    X = _matrix("X", X)
    X = jnp.asarray(X, _inputs.result_dtype(X))
    return jnp.pad(X, ((0, 0), (1, 0)), constant_values=1)


def rbf(X: Input, centers: Input, lengthscale: Input) -> Float[Array, "N C"]:
    """The columns `exp(-|(x - c) / lengthscale|² / 2)`, one for each centre `c`.

    `X` is `(N, P)` and `centers` is `(C, P)`; either may be a vector if P is 1. `lengthscale` is a
    scalar or `(P,)`.
    """
    X, centers = _matrix("X", X), _matrix("centers", centers)
    p = X.shape[1]
    if centers.shape[1] != p:
        raise ValueError(f"centers must have the {p} columns of X, got shape {centers.shape}.")
    lengthscale = _positive("lengthscale", lengthscale, f"a scalar or of shape ({p},)", (), (p,))
    return _build(_bumps, X, centers, lengthscale)


def fourier(x: Input, period: Input, order: int) -> Float[Array, "N 2*order"]:
    """The columns `sin(t), cos(t), ..., sin(order t), cos(order t)` of `t = 2 pi x / period`.

    `x` is `(N,)` or `(N, 1)`. There is no constant column: see `with_intercept`.
    """
    period = _positive("period", period, "a scalar", ())
    return _build(_waves, _column(x), period, size=_inputs.integer("order", order, 1))


def _matrix(name: str, X: Input) -> Shaped[Array, "N P"]:
    X = _inputs.array(name, X)
    if X.ndim not in (1, 2):
        raise ValueError(f"{name} must have shape (rows,) or (rows, columns), got {X.shape}.")
    return X if X.ndim == 2 else X[:, None]


def _column(x: Input) -> Shaped[Array, "N 1"]:
    x = _matrix("x", x)
    if x.shape[1] != 1:
        raise ValueError(f"x must have shape (rows,) or (rows, 1), got {x.shape}.")
    return x


def _positive(name: str, given: Input, expected: str, *shapes: tuple[int, ...]) -> Array:
    value = _inputs.shaped(name, given, expected, *shapes)
    if message := _inputs.first_bad(name, ~(value > 0), "not positive{where}"):
        raise ValueError(message)
    return value


@partial(jax.jit, static_argnames=("columns", "size"))
def _build(columns: Any, X: Shaped[Array, "N P"], *parameters: Array, **size: int) -> Array:
    dtype = _inputs.result_dtype(X, parameters)
    return in_float64(_around_nan, dtype, X, *parameters, columns=columns, **size)


def _around_nan(X: Array, *parameters: Array, columns: Any, **size: int) -> Array:
    finite = jnp.isfinite(X).all(1, keepdims=True)
    return jnp.where(
        finite, columns(jnp.where(finite, X, 0.0).astype(float), *parameters, **size), jnp.nan
    )


def _powers(x: Float[Array, "N 1"], size: int) -> Array:
    return jnp.concatenate([x**power for power in range(size + 1)], axis=1)


def _bumps(X: Float[Array, "N P"], centers: Float[Array, "C P"], lengthscale: Array) -> Array:
    return jnp.exp(-(((X[:, None] - centers) / lengthscale) ** 2).sum(-1) / 2)


def _waves(x: Float[Array, "N 1"], period: Array, size: int) -> Array:
    angles = 2 * jnp.pi * x / period * jnp.arange(1, size + 1)
    return jnp.stack([jnp.sin(angles), jnp.cos(angles)], axis=-1).reshape(len(x), 2 * size)
