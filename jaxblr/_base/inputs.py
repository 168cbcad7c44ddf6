"""Turn what the user passed into arrays of the right shapes, or say what is wrong with it."""

import collections
import decimal
import numbers
import operator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Shaped

from . import digits
from .pytree import PyTree
from .rows import Rows, Sizes

MAX_FEATURES = 16_384
_PLAIN = {np.dtype(name) for name in ("float32", "float64", "bool")}
# Types that can hide neither a mask nor a unit.
_BARE = {float, int, bool, np.ndarray, np.float32, np.float64, np.int32, np.int64, np.bool_}
_TIME_REMEDY = "Divide by a unit first, as in (t - t[0]) / np.timedelta64(1, 'D')."

# An array, or anything NumPy makes one from: a number, a list, a pandas column.
Input = Any


def array(name: str, value: Input) -> Any:
    """A JAX or NumPy array of real numbers. Host data stays put until its shape is approved.

    Missing values of any library become NaN. Times and quantities with a unit are refused.
    """
    if type(value) is np.ndarray and value.dtype in _PLAIN:
        return value
    if isinstance(value, bool | int | float) and not isinstance(value, np.generic):
        return jnp.asarray(float(value))  # weakly typed, as in JAX
    if not isinstance(value, jax.Array):
        value = _converted(name, value)
    if isinstance(value, np.ndarray) and not value.dtype.isnative:  # JAX would misread its bytes
        value = value.astype(value.dtype.newbyteorder("="))
    if value.dtype == object:
        value = _objects(name, value)
    if isinstance(value, np.ndarray) and value.dtype.kind in "mM":
        raise TypeError(f"{name} must hold real numbers, got dtype {value.dtype}. {_TIME_REMEDY}")
    if not any(jnp.issubdtype(value.dtype, kind) for kind in (jnp.floating, jnp.integer, bool)):
        raise TypeError(f"{name} must hold real numbers, got dtype {value.dtype}.")
    if isinstance(value, np.ndarray) and value.dtype.kind in "iu" and value.itemsize == 8:
        limits = np.iinfo(jax.dtypes.canonicalize_dtype(value.dtype))
        if value.min(initial=0) < limits.min or value.max(initial=0) > limits.max:
            return value.astype(float)  # JAX would wrap these around to fit 32 bits
    return value


def _converted(name: str, value: Input) -> Any:
    """`np.asarray`, which by itself would drop masks and units."""
    if isinstance(value, list | tuple | collections.deque):
        value = list(value)
        kinds = set(map(type, jax.tree.leaves(value, lambda v: not isinstance(v, list | tuple))))
        if not all(kind in _BARE or issubclass(kind, jax.Array) for kind in kinds):
            value = [v if v is None or type(v) in _BARE else _converted(name, v) for v in value]
            value = [v[()] if isinstance(v, np.ndarray) else v for v in value]
        traced = any(issubclass(kind, jax.core.Tracer) for kind in kinds)
    else:
        _refuse_wrapped(name, value)
        traced = isinstance(value, jax.core.Tracer)
    if is_masked(value):
        _refuse_wrapped(name, getattr(value, "unmasked", value.data))
        data, gaps = np.asarray(value), np.asarray(value.mask)
        data = array(name, np.where(gaps, np.nan, data) if data.dtype == object else data)
        return np.where(gaps, np.float32("nan"), data) if gaps.any() else data
    try:
        return (jnp if traced else np).asarray(value)
    except ValueError as error:
        raise ValueError(f"{name} must be a rectangular array of numbers: {error}") from None


def is_masked(value: Input) -> bool:
    """Whether it is a masked array of NumPy or of Astropy."""
    return isinstance(value, np.ma.MaskedArray) or hasattr(type(value), "unmasked")


def masked_rows(value: Input, row_axes: int = 1) -> np.ndarray | None:
    """Which rows have a masked entry, if any has. The rows lie along the first `row_axes` axes."""
    if not is_masked(value) or not np.any(value.mask):
        return None
    gaps = np.broadcast_to(value.mask, value.shape)
    return np.asarray(gaps.any(tuple(range(row_axes, gaps.ndim))))


def without_rows(mask: Any, *gaps: np.ndarray | None) -> Any:
    """The mask, less the rows that `masked_rows` found."""
    for rows in gaps:
        if rows is not None:
            mask = ~rows if mask is None else mask & ~rows
    return mask


def _refuse_wrapped(name: str, value: Input) -> None:
    """Raise if NumPy would misread `value`: if it is sparse, has a unit or holds times."""
    if hasattr(type(value), "todense"):
        raise TypeError(
            f"{name} is a sparse {type(value).__name__}, but must be dense. "
            f"Pass {name}.{'toarray' if hasattr(value, 'toarray') else 'todense'}()."
        )
    types = value.dtypes if hasattr(type(value), "columns") and hasattr(value, "dtypes") else ()
    for owner in *types, getattr(value, "dtype", None), value:
        # Polars turns a date beside a number into its count of ticks.
        if _is_time(owner):
            raise TypeError(f"{name} must hold real numbers, got dtype {owner}. {_TIME_REMEDY}")
        unit = next((getattr(owner, a) for a in ("unit", "units") if _has(owner, a)), None)
        if unit is not None and str(unit) not in ("", "dimensionless"):
            raise TypeError(
                f"{name} has the unit {unit}, which the results cannot carry. Choose a unit and "
                "pass the plain numbers in it, such as q.to_value(unit) or q.m_as(unit)."
            )


def _is_time(dtype: Any) -> bool:
    if _has(dtype, "is_temporal"):
        return dtype.is_temporal()
    return _has(dtype, "kind") and dtype.kind in ("m", "M")


def _has(value: object, attribute: str) -> bool:
    """Unlike `hasattr`, this does not take a column or a label of that name for an attribute."""
    return hasattr(type(value), attribute) or attribute in getattr(value, "__dict__", ())


def from_objects(values: np.ndarray) -> np.ndarray | None:
    """An array of objects in float64, with NaN for its gaps, or None if any is not a number."""
    kinds = set(map(type, values.flat))
    gaps = {kind for kind in kinds if _is_gap(kind)}
    if not all(map(_is_real, kinds - gaps)):
        return None
    if gaps:
        filled = (np.nan if type(v) in gaps else v for v in values.flat)
        return np.fromiter(filled, float, values.size).reshape(values.shape)
    return values.astype(float)


def _is_gap(kind: type) -> bool:
    return kind.__name__ in ("NoneType", "NAType", "NaTType", "MaskedConstant")


def _is_real(kind: type) -> bool:
    real = issubclass(kind, numbers.Real | decimal.Decimal | np.bool_)
    return real and not issubclass(kind, np.timedelta64)  # NumPy counts it among the integers


def _objects(name: str, values: np.ndarray) -> np.ndarray:
    if not values.ndim and values[()] is None:
        raise TypeError(f"{name} must hold real numbers, got None.")
    if (floats := from_objects(values)) is None:
        raise TypeError(f"{name} must hold real numbers, got dtype object, with {misfit(values)}")
    return floats


def misfit(values: np.ndarray) -> str:
    """Describe the first object that is no number, with the remedy."""
    kinds = map(type, values.flat)
    i = next(i for i, kind in enumerate(kinds) if not (_is_real(kind) or _is_gap(kind)))
    odd, row = values.flat[i], i * len(np.atleast_1d(values)) // values.size
    remedy = "Convert text to numbers or to 0/1 columns, and dates to days."
    if isinstance(odd, list | tuple | np.ndarray):
        remedy = "Give all rows one length, and join them with np.stack."
    return f"the {type(odd).__name__} {odd!r:.60} in row {row}. {remedy}"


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


def switch(name: str, value: object) -> None:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} must be True or False, got {value!r}.")


def one_of(name: str, value: object, *choices: str) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, got {value!r}.")


def result_dtype(*trees: PyTree) -> np.dtype:
    """The float dtype that JAX gives these arrays, and at least float32."""
    if digits.narrow.value:
        return np.dtype(np.float32)
    with jax.numpy_dtype_promotion("standard"):
        return jnp.promote_types(jnp.result_type(*jax.tree.leaves(trees), float), jnp.float32)


def limit_features(name: str, d: int) -> None:
    if not 1 <= d <= MAX_FEATURES:
        raise ValueError(
            f"{name} has {d:,} features, but must have from 1 to {MAX_FEATURES:,}. "
            "Check that rows are observations and columns are features. Only `fit`, `learn` and "
            "`log_evidence` take more, from arrays with four for each row and a Prior(mean, scale)."
        )


def design(
    name: str, X: Input, n_features: int | None = None, wide: bool = False
) -> Shaped[Array, "N D"]:
    """With `wide`, X may have any number of features if it has few rows."""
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
    if not (n_features or (wide and Sizes(len(X), X.shape[1], 1).wide)):
        limit_features(name, X.shape[1])
    return X


def per_row(name: str, value: Input | None, n: int) -> Any:
    expected = f"one value per row, of shape ({n},)"
    return None if value is None else without_gaps(name, shaped(name, value, expected, (n,)))


def without_gaps(name: str, value: Any) -> Any:
    """Refuse gaps in a mask or in group ids, where no later check could mask them out."""
    if name in ("mask", "group") and isinstance(value, np.ndarray) and value.dtype.kind == "f":
        remedy = "False drops a row" if name == "mask" else "any id will do for a masked row"
        if message := first_bad(name, np.isnan(value), "missing{where}"):
            raise TypeError(f"{message} Fill in the gaps: {remedy}.")
    return value


def rows(
    X: Input,
    y: Input,
    weights: Input | None,
    mask: Input | None,
    n_features: int | None = None,
    counts: Input | None = None,
    any_form: bool = False,
) -> tuple[Rows, tuple[int, ...]]:
    """The checked data, and the shape of one row of y. A masked entry drops its row.

    With `any_form` the data may be wide, and each output may have a mask. A masked entry of y then
    drops its row from that output alone.
    """
    gaps = [masked_rows(a) for a in (X, weights, counts)]
    gaps.append(masked_rows(y, 2 if any_form and is_masked(y) and y.shape[1:] > (1,) else 1))
    X, y = design("X", X, n_features, any_form), array("y", y)
    n = len(X)
    if y.ndim not in (1, 2) or len(y) != n or 0 in y.shape[1:]:
        raise ValueError(
            f"y must have shape ({n},) or ({n}, outputs) to match X of shape {X.shape}, "
            f"got {y.shape}."
        )
    mask = _mask(mask, y.shape, any_form)
    if mask is not None and mask.dtype != bool:
        if n and jnp.issubdtype(mask.dtype, jnp.floating):
            raise TypeError(
                f"mask must be boolean, got dtype {mask.dtype}. Pass mask != 0, or use `weights`."
            )
        if message := first_bad("mask", (mask != 0) & (mask != 1), "neither 0 nor 1{where}"):
            raise ValueError(f"{message} It must hold a boolean for each row, not row numbers.")
        mask = mask != 0
    weights, counts = per_row("weights", weights, n), per_row("counts", counts, n)
    if any(a is not None and a.ndim == 2 for a in (mask, *gaps)):
        mask, *gaps = (a if a is None else a.reshape(n, -1) for a in (mask, *gaps))
    return Rows(X, y, weights, without_rows(mask, *gaps), counts), y.shape[1:]


def _mask(mask: Input | None, shape: tuple[int, ...], per_output: bool) -> Any:
    if mask is None:
        return None
    mask = array("mask", mask)
    if mask.shape != shape or mask.ndim == 1:
        return per_row("mask", mask, shape[0])
    if not per_output:
        raise ValueError(
            f"mask must be one value per row here, of shape {shape[:1]}, got {mask.shape}. `fit`, "
            "`learn`, `update` and `loo` take a mask for each output. Or use jax.vmap over them."
        )
    return without_gaps("mask", mask)


def surely(a: ArrayLike, value: float) -> bool:
    """Whether every entry is known to have this value, which can spare an eager call some work."""
    return not isinstance(a, jax.core.Tracer) and bool((np.asarray(a) == value).all())


def first_bad(name: str, bad: Array | np.ndarray, problem: str, first: int = 0) -> str | None:
    """Describe the first entries that are `bad`, if their values are known and any are."""
    if isinstance(bad, jax.core.Tracer) or not bad.any():
        return None
    where = f" at index {', '.join(map(str, first + np.flatnonzero(bad)[:5]))}" if bad.ndim else ""
    return f"{name} is {problem.format(where=where)}."


def bad_rows(data: Rows, x_name: str = "X", first: int = 0) -> str | None:
    """Describe the first invalid rows, numbering them from `first`."""
    data = jax.tree.map(jnp.asarray, data)
    usable = lambda a: jnp.bool(True) if a is None else (a >= 0) & jnp.isfinite(a)
    negative = "negative or not finite{where}. Use 0 to drop a row"
    not_finite = "NaN or infinite{where}. Mend, drop or mask those rows"
    for name, good, problem in [
        ("weights", usable(data.weights), negative),
        ("counts", usable(data.counts), negative),
        (x_name, jnp.isfinite(data.X).all(1), not_finite),
        ("y", (jnp.isfinite(data.Y) | ~data.observed()).all(1), not_finite),
    ]:
        if message := first_bad(name, data.live() & ~good, problem, first):
            return message + (_bad_outputs(data) if name == "y" else "")
    return None


def _bad_outputs(data: Rows) -> str:
    """With several outputs, name the columns at fault. Masking their rows may leave no data."""
    bad = np.asarray(~jnp.isfinite(data.Y) & data.observed())[np.asarray(data.live())]
    if bad.shape[1] == 1:
        return ""
    if len(empty := np.flatnonzero(bad.all(0))) and len(bad) > 1:
        return f" Column {empty[0]} of y has no finite value in any row, so drop that column."
    columns = ", ".join(map(str, np.flatnonzero(bad.any(0))[:5]))
    return (
        f" The values are in column {columns} of y. To keep those rows for the other outputs, "
        "give `fit` or `learn` mask=np.isfinite(y)."
    )
