"""Turn what the user passed into arrays of the right shapes, or say what is wrong with it."""

import numbers
import operator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Shaped

from ._kernels.rows import Rows

MAX_FEATURES = 16_384
_PLAIN = {np.dtype(name) for name in ("float32", "float64", "bool")}

# An array, or anything NumPy makes one from: a number, a list, a pandas column.
Input = Any


def array(name: str, value: Input) -> Any:
    """A JAX or NumPy array of real numbers. Host data stays put until its shape is approved."""
    if type(value) is np.ndarray and value.dtype in _PLAIN:
        return value
    if isinstance(value, bool | int | float) and not isinstance(value, np.generic):
        return jnp.asarray(float(value))  # weakly typed, as in JAX
    if isinstance(value, np.ma.MaskedArray):
        value = np.ma.filled(value.astype(np.result_type(value, np.float32)), np.nan)
    if not isinstance(value, jax.Array):
        traced = any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(value))
        try:
            value = (jnp if traced else np).asarray(value)
        except ValueError as error:
            raise ValueError(f"{name} must be a rectangular array of numbers: {error}") from None
    if isinstance(value, np.ndarray) and not value.dtype.isnative:  # JAX would misread its bytes
        value = value.astype(value.dtype.newbyteorder("="))
    if value.dtype == object and all(isinstance(v, numbers.Real | np.bool_) for v in value.flat):
        value = value.astype(float)  # a table with both boolean and numeric columns
    if not any(jnp.issubdtype(value.dtype, kind) for kind in (jnp.floating, jnp.integer, bool)):
        raise TypeError(f"{name} must hold real numbers, got dtype {value.dtype}.")
    if isinstance(value, np.ndarray) and value.dtype.kind in "iu" and value.itemsize == 8:
        limits = np.iinfo(jax.dtypes.canonicalize_dtype(value.dtype))
        if value.min(initial=0) < limits.min or value.max(initial=0) > limits.max:
            return value.astype(float)  # JAX would wrap these around to fit 32 bits
    return value


def shaped(name: str, value: Input, expected: str, *shapes: tuple[int, ...]) -> Any:
    """An array that has one of the given shapes."""
    value = array(name, value)
    if value.shape not in shapes:
        raise ValueError(f"{name} must be {expected}, got shape {value.shape}.")
    return value


def integer(name: str, value: Any, least: int) -> int:
    try:
        value = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be a Python integer, got {value!r}.") from None
    if value < least:
        raise ValueError(f"{name} must be at least {least}, got {value}.")
    return value


def one_of(name: str, value: Any, *choices: str) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, got {value!r}.")


def result_dtype(*trees: Any) -> np.dtype:
    """The float dtype that JAX gives these arrays, and at least float32."""
    with jax.numpy_dtype_promotion("standard"):
        return jnp.promote_types(jnp.result_type(*jax.tree.leaves(trees), float), jnp.float32)


def limit_features(name: str, d: int) -> None:
    if not 1 <= d <= MAX_FEATURES:
        raise ValueError(
            f"{name} has {d:,} features, but must have from 1 to {MAX_FEATURES:,}. "
            "Check that rows are observations and columns are features."
        )


def design(name: str, X: Input, n_features: int | None = None) -> Shaped[Array, "N D"]:
    X = array(name, X)
    if X.ndim != 2:
        remedy = "For a batch of data sets, use jax.vmap."
        if X.ndim < 2:
            remedy = "For one feature use x[:, None]; for one row, x[None, :]."
        raise ValueError(f"{name} must have shape (rows, features), got {X.shape}. {remedy}")
    if n_features not in (None, X.shape[1]):
        raise ValueError(
            f"{name} must have the {n_features} features of the fit, got shape {X.shape}. "
            "Build its columns as you built those of X."
        )
    limit_features(name, X.shape[1])
    return X


def per_row(name: str, value: Input | None, n: int) -> Any:
    expected = f"one value per row, of shape ({n},)"
    return None if value is None else shaped(name, value, expected, (n,))


def rows(
    X: Input, y: Input, weights: Input | None, mask: Input | None, n_features: int | None = None
) -> tuple[Rows, tuple[int, ...]]:
    """The data with y as a matrix, and the shape of one row of y."""
    X, y = design("X", X, n_features), array("y", y)
    n = len(X)
    if y.ndim not in (1, 2) or len(y) != n or 0 in y.shape[1:]:
        raise ValueError(
            f"y must have shape ({n},) or ({n}, outputs) to match X of shape {X.shape}, "
            f"got {y.shape}."
        )
    mask = per_row("mask", mask, n)
    if mask is not None and mask.dtype != bool:
        if n and jnp.issubdtype(mask.dtype, jnp.floating):
            raise TypeError(
                f"mask must be boolean, got dtype {mask.dtype}. Pass mask != 0, or use `weights`."
            )
        if message := first_bad("mask", (mask != 0) & (mask != 1), "neither 0 nor 1{where}"):
            raise ValueError(f"{message} It must hold a boolean for each row, not row numbers.")
        mask = mask != 0
    return Rows(X, y, per_row("weights", weights, n), mask), y.shape[1:]


def first_bad(name: str, bad: Any, problem: str, first: int = 0) -> str | None:
    """Describe the first entries that are `bad`, if their values are known and any are."""
    if isinstance(bad, jax.core.Tracer) or not bad.any():
        return None
    where = f" at index {', '.join(map(str, first + np.flatnonzero(bad)[:5]))}" if bad.ndim else ""
    return f"{name} is {problem.format(where=where)}."


def bad_rows(data: Rows, x_name: str = "X", first: int = 0) -> str | None:
    """Describe the first invalid rows, numbering them from `first`."""
    data = jax.tree.map(jnp.asarray, data)
    weights = jnp.ones(len(data.X)) if data.weights is None else data.weights
    not_finite = "NaN or infinite{where}. Mend, drop or mask those rows"
    for name, good, problem in [
        (
            "weights",
            (weights >= 0) & jnp.isfinite(weights),
            "negative or not finite{where}. Use 0 to drop a row",
        ),
        (x_name, jnp.isfinite(data.X).all(1), not_finite),
        ("y", jnp.isfinite(data.Y).all(1), not_finite),
    ]:
        if message := first_bad(name, data.live() & ~good, problem, first):
            return message
    return None
