"""Rewrite a function of tiny matrices as arithmetic on their entries.

XLA ends a kernel at almost every transpose, sum or factorisation, so a batch of tiny fits passes
through memory dozens of times. Arithmetic on single entries fuses into one kernel, in which each
thread keeps a member in its registers. Doing that here leaves the formulas written with matrices.

A tiny array is held as `Entries`. Whatever has no rule below is left to JAX, on whole arrays.
"""

import operator
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_batching import custom_vmap
from jax.extend import core

_MAX_AXIS = 9

T = TypeVar("T")
Scalar = jax.Array | np.generic  # traced, or a constant
Entries = np.ndarray  # of dtype object, with a `Scalar` in each entry

# These are computed at once on constants, which removes the masks of triangles and diagonals.
_FOLDED = {name: getattr(operator, name) for name in ("add", "eq", "ne", "lt", "le", "gt", "ge")}
_ELEMENTWISE = {*_FOLDED, "sub", "mul", "div", "neg", "abs", "min", "max", "integer_pow", "square"}
_ELEMENTWISE |= {"sqrt", "log", "log1p", "lgamma", "and", "or", "not", "select_n", "is_finite"}
_ELEMENTWISE |= {"convert_element_type", "reduce_precision", "stop_gradient", "add_any"}
_REDUCTIONS = {"sum": lax.add, "max": lax.max, "and": lax.bitwise_and, "or": lax.bitwise_or}
_CALLS = {"jit": "jaxpr", "custom_jvp_call": "call_jaxpr", "custom_vmap_call": "call"}


def unrolled(function: Callable[..., T], *args: jax.Array) -> T:
    """`function(*args)`, entry by entry. Its custom derivative rules are lost."""
    traced, shapes = jax.make_jaxpr(function, return_shape=True)(*args)
    results = (jnp.asarray(_whole(a)) for a in _evaluate(traced, args))
    return jax.tree.unflatten(jax.tree.structure(shapes), results)


def _evaluate(traced: Any, args: Sequence[Any]) -> list[Any]:
    jaxpr = traced.jaxpr
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*traced.consts, *args], strict=True))
    literal = lambda v: np.asarray(v.val, v.aval.dtype)
    read = lambda v: literal(v) if isinstance(v, core.Literal) else values[v]
    for step in jaxpr.eqns:
        values.update(zip(step.outvars, _step(step, [*map(read, step.invars)]), strict=True))
    return [*map(read, jaxpr.outvars)]


def _step(step: Any, args: list[Any]) -> Sequence[Any]:
    name, params = step.primitive.name, step.params
    if name in _CALLS:
        return _evaluate(params[_CALLS[name]], args)
    if name == "custom_linear_solve":
        counts = params["const_lengths"]
        closed_over = args[counts.matvec + counts.vecmat :][: counts.solve]
        return _evaluate(params["jaxprs"].solve, closed_over + args[sum(counts) :])
    if name == "cond" and None in (params.get("branches_platforms") or ()):
        return _evaluate(params["branches"][params["branches_platforms"].index(None)], args[1:])

    tiny = lambda shape: all(0 < length <= _MAX_AXIS for length in shape)
    shape = step.outvars[0].aval.shape
    if all(_is_entries(a) or tiny(np.shape(a)) for a in args) and (
        tiny(shape) or name in ("stack", "concatenate")
    ):
        result = _by_entries(step, shape, [*map(_entries, args)])
        if result is not None:
            return [_array(result)]
    result = step.primitive.bind(*map(_whole, args), **params)
    return result if step.primitive.multiple_results else [result]


def _by_entries(step: core.JaxprEqn, shape: tuple[int, ...], args: list[Entries]) -> Any:
    name, params = step.primitive.name, step.params
    a, b, *_ = args + [np.empty(0)] * 2
    match name:
        case _ if name in _ELEMENTWISE:
            return _each(partial(_scalar, step), *args)
        case "reduce_sum" | "reduce_max" | "reduce_and" | "reduce_or":
            return _reduce(_REDUCTIONS[name.removeprefix("reduce_")], a, params["axes"])
        case "dot_general" if not any(params["dimension_numbers"][1]):
            (left, right), _ = params["dimension_numbers"]
            return _product(a, b, left, right)
        case "cholesky" if len(shape) == 2:
            return _cholesky(a)
        case "iota":
            return _entries(np.indices(shape, params["dtype"])[params["dimension"]])
        case "broadcast_in_dim":
            new = [i for i in range(len(shape)) if i not in params["broadcast_dimensions"]]
            return np.broadcast_to(np.expand_dims(a, new), shape)
        case "squeeze":
            return a.reshape(shape)
        case "reshape" if params["dimensions"] is None:
            return a.reshape(shape)
        case "transpose":
            return a.transpose(params["permutation"])
        case "rev":
            return np.flip(a, params["dimensions"])
        case "stack":
            return np.stack(args, params["axis"])
        case "concatenate":
            return np.concatenate(args, params["dimension"])
        case "slice" if params["strides"] is None:
            return a[tuple(map(slice, params["start_indices"], params["limit_indices"]))]
        case "gather" if _constant(*b.flat) and b.shape == (*shape, a.ndim):
            order = params["dimension_numbers"].start_index_map
            return a.transpose(order)[tuple(np.moveaxis(_whole(b), -1, 0))]
    return None


def _scalar(step: core.JaxprEqn, *entries: Any) -> Any:
    name = step.primitive.name
    if name == "select_n" and _constant(entries[0]):
        return entries[1 + int(entries[0])]
    if name == "convert_element_type" and _constant(*entries):
        return entries[0].astype(step.params["new_dtype"])
    if name in _FOLDED and _constant(*entries):
        return _FOLDED[name](*entries)
    return step.primitive.bind(*entries, **step.params)


def _reduce(combine: Callable[..., Scalar], a: Entries, axes: Sequence[int]) -> Entries:
    a = np.moveaxis(a, axes, range(len(axes)))
    terms = a.reshape(-1, *a.shape[len(axes) :])
    return reduce(partial(_each, combine), (terms[i, ...] for i in range(len(terms))))


def _product(a: Entries, b: Entries, left: Sequence[int], right: Sequence[int]) -> Entries:
    summed = range(len(left))
    a, b = np.moveaxis(a, left, summed), np.moveaxis(b, right, summed)
    wide_a = np.expand_dims(a, tuple(range(a.ndim, a.ndim + b.ndim - len(left))))
    wide_b = np.expand_dims(b, tuple(range(len(left), a.ndim)))
    return _reduce(lax.add, _each(jnp.multiply, wide_a, wide_b), summed)


def _cholesky(A: Entries) -> Entries:
    """The lower factor. A pivot that is not positive gives NaN, as it does in JAX."""
    L = _entries(np.zeros(A.shape, A[0, 0].dtype))
    for j in range(len(A)):
        rest = [A[i, j] - sum(L[i, k] * L[j, k] for k in range(j)) for i in range(j, len(A))]
        reciprocal = 1 / lax.sqrt(rest[0])
        for i, entry in enumerate(rest, j):
            L[i, j] = entry * reciprocal
    return L


def _each(function: Callable[..., Scalar], *args: Entries) -> Entries:
    spread = np.broadcast_arrays(*args)
    return _filled(spread[0].shape, lambda i: function(*(a[i] for a in spread)))


def _filled(shape: tuple[int, ...], entry: Callable[[tuple[int, ...]], Scalar]) -> Entries:
    return np.fromiter(map(entry, np.ndindex(shape)), object).reshape(shape)


def _array(result: Any) -> Entries:
    """NumPy's indexing gives a bare entry where it has no axes left."""
    return result if _is_entries(result) else _filled((), lambda _: result)


def _is_entries(a: object) -> bool:
    return isinstance(a, np.ndarray) and a.dtype == object


def _constant(*entries: object) -> bool:
    return all(isinstance(entry, np.generic) for entry in entries)


def _entries(a: Any) -> Entries:
    if _is_entries(a):
        return a
    a = a if isinstance(a, jax.core.Tracer) else np.asarray(a)
    return _filled(a.shape, lambda i: a[i])


def _whole(a: Any) -> Any:
    if not _is_entries(a):
        return a
    stack = np.stack if _constant(*a.flat) else _stack
    return stack(list(a.flat)).reshape(a.shape)


@custom_vmap
def _stack(entries: list[jax.Array]) -> jax.Array:
    return jnp.stack(entries)


@_stack.def_vmap
def _stack_batch(size: int, _: object, entries: list[jax.Array]) -> tuple[jax.Array, bool]:
    """Join whole batches and transpose, so that neighbouring threads take the same branch.

    XLA would undo the transpose of a stack, but leaves that of a reshaped vector.
    """
    rows = jnp.concatenate([jnp.broadcast_to(entry, size) for entry in entries])
    return rows.reshape(-1, size).T, True
