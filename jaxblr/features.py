"""Common ways to build the columns of X.

Each is computed in float64 and rounded once. A row with NaN gives a row with NaN, and once masked
out it leaves gradients alone. A masked array gives a masked array.

The columns of `with_intercept` and `polynomial` can hold huge offsets. So where JAX would round
float64 data, an eager call of those two returns NumPy's float64, which `fit` reads whole.
"""

from collections.abc import Callable
from functools import partial, wraps
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Shaped

from ._backend import in_float64
from ._base import digits, inputs
from ._base.columns import named, of_frame
from ._base.guards import deliberate
from ._base.inputs import Input

__all__ = [
    "bspline",
    "difference_penalty",
    "fourier",
    "polynomial",
    "rbf",
    "sum_to_zero",
    "with_intercept",
]

Function = TypeVar("Function", bound=Callable[..., Any])


def _builder(keeps_offsets: bool = False) -> Callable[[Function], Function]:
    """Let a function of rows keep their digits and their mask."""

    def decorate(function: Any) -> Any:
        @wraps(function)
        def build(*args: Input, **options: Input) -> Any:
            rows = args[0] if args else options.get("x", options.get("X"))
            if keeps_offsets and digits.would_be_rounded() and digits.is_wide(rows):
                with jax.enable_x64(True):
                    columns = np.array(function(*args, **options))
            else:
                with digits.kept_for(*args, *options.values()):
                    columns = function(*args, **options)
            if (gaps := inputs.masked_rows(rows)) is None or isinstance(columns, jax.core.Tracer):
                return columns
            return np.ma.array(columns, mask=np.broadcast_to(gaps[:, None], columns.shape))

        return deliberate(build)

    return decorate


@_builder(keeps_offsets=True)
def polynomial(x: Input, degree: int) -> Float[Array, "N degree+1"]:
    """The columns `1, x, ..., x**degree`, for `x` of shape `(N,)` or `(N, 1)`."""
    return _build(_powers, _column(x), size=inputs.integer("degree", degree, 0))


@deliberate
def with_intercept(X: Input) -> Any:
    """A column of ones, then the columns of `X`, which is `(N, D)` or `(N,)`.

    A data frame gives a NumPy array that keeps its names, for `fit` and `predict` to match.
    """
    result, names = _with_intercept(X), of_frame(X)
    if not names or isinstance(result, jax.core.Tracer):
        return result
    return named(result, ["intercept", *names])


@_builder(keeps_offsets=True)
def _with_intercept(X: Input) -> Float[Array, "N D+1"]:
    X = _matrix("X", X)
    X = jnp.asarray(X, inputs.result_dtype(X))
    return jnp.pad(X, ((0, 0), (1, 0)), constant_values=1)


@_builder()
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


@_builder()
def fourier(x: Input, period: Input, order: int) -> Float[Array, "N 2*order"]:
    """The columns `sin(t), cos(t), ..., sin(order t), cos(order t)` of `t = 2 pi x / period`.

    `x` is `(N,)` or `(N, 1)`. There is no constant column: see `with_intercept`.
    """
    period = _positive("period", period, "a scalar", ())
    return _build(_waves, _column(x), period, size=inputs.integer("order", order, 1))


@_builder()
def bspline(x: Input, knots: Input, degree: int = 3) -> Float[Array, "N C+degree-1"]:
    """The `len(knots) + degree - 1` B-splines on the range from the first knot to the last.

    `x` is `(N,)` or `(N, 1)`, and `knots` must increase. The knots that the splines need beyond
    the range repeat the spacing at its ends, as P-splines expect. Outside the range, each column
    goes on as a straight line. The columns sum to 1 everywhere.
    """
    knots = inputs.array("knots", knots)
    if knots.ndim != 1 or len(knots) < 2:
        raise ValueError(
            f"knots must hold at least two points in a vector, got shape {knots.shape}."
        )
    problem = "not increasing{where}. List each knot once: the ends are extended for you"
    if message := inputs.first_bad("knots", ~(knots[1:] > knots[:-1]), problem, first=1):
        raise ValueError(message)
    return _build(_splines, _column(x), knots, size=inputs.integer("degree", degree, 0))


@deliberate
def difference_penalty(size: int, order: int = 2) -> Float[Array, "size size"]:
    """The matrix S for which `w @ S @ w` is the sum of the squared differences of w of this order.

    It is a precision for `Prior.from_precision`, which leaves polynomials below that order flat.
    """
    order = inputs.integer("order", order, 0)
    differences = np.diff(np.eye(inputs.integer("size", size, order + 1)), order, axis=0)
    return jnp.asarray(differences.T @ differences)


@deliberate
def sum_to_zero(basis: Input) -> Float[Array, "C C-1"]:
    """Z with orthonormal columns, such that each column of `basis @ Z` sums to 0.

    That keeps a smooth apart from the intercept. Its penalty S becomes `Z.T @ S @ Z`, and new rows
    must be multiplied by this same Z. Rows with NaN do not count.
    """
    basis = inputs.design("basis", basis)
    return _sum_to_zero(basis)


@jax.jit
def _sum_to_zero(basis: Shaped[Array, "N C"]) -> Array:
    return in_float64(_complement, inputs.result_dtype(basis), basis)


def _complement(basis: Shaped[Array, "N C"]) -> Array:
    """All but the first column of the reflection that takes the column sums to the first axis."""
    sums = jnp.where(jnp.isfinite(basis).all(1, keepdims=True), basis, 0.0).sum(0)
    sums, eye = jnp.where(sums.any(), sums, 1), jnp.eye(len(sums))
    normal = sums + jnp.copysign(jnp.linalg.norm(sums), sums[0]) * eye[0]
    return (eye - 2 * jnp.outer(normal, normal) / (normal @ normal))[:, 1:]


def _splines(x: Float[Array, "N 1"], knots: Array, size: int) -> Array:
    """By Cox and de Boor's recursion, at x moved into the range."""
    knots, steps = knots.astype(float), jnp.arange(1, size + 1)
    before, after = (
        knots[0] - (knots[1] - knots[0]) * steps[::-1],
        knots[-1] + (knots[-1] - knots[-2]) * steps,
    )
    t = jnp.concatenate([before, knots, after])
    inside = jnp.where(x < knots[0], knots[0], jnp.where(x > knots[-1], knots[-1], x))
    interval = size + (inside >= knots[1:-1]).sum(1, keepdims=True)

    def recursion(x: Array) -> Array:
        B = 1.0 * (interval == jnp.arange(len(t) - 1))
        for degree in range(1, size + 1):
            rise = (x - t[:-degree]) / (t[degree:] - t[:-degree]) * B
            B = rise[:, :-1] + (B - rise)[:, 1:]
        return B

    return jnp.add(*jax.jvp(recursion, (inside,), (x - inside,)))


def _matrix(name: str, X: Input) -> Shaped[Array, "N P"]:
    X = inputs.array(name, X)
    if X.ndim not in (1, 2):
        raise ValueError(f"{name} must have shape (rows,) or (rows, columns), got {X.shape}.")
    return X if X.ndim == 2 else X[:, None]


def _column(x: Input) -> Shaped[Array, "N 1"]:
    x = _matrix("x", x)
    if x.shape[1] != 1:
        raise ValueError(f"x must have shape (rows,) or (rows, 1), got {x.shape}.")
    return x


def _positive(name: str, given: Input, expected: str, *shapes: tuple[int, ...]) -> Array:
    value = inputs.shaped(name, given, expected, *shapes)
    if message := inputs.first_bad(name, ~(value > 0), "not positive{where}"):
        raise ValueError(message)
    return value


@partial(jax.jit, static_argnames=("columns", "size"))
def _build(
    columns: Callable[..., Array], X: Shaped[Array, "N P"], *parameters: Array, **size: int
) -> Array:
    dtype = inputs.result_dtype(X, parameters)
    return in_float64(_around_nan, dtype, X, *parameters, columns=columns, **size)


def _around_nan(X: Array, *parameters: Array, columns: Callable[..., Array], **size: int) -> Array:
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
