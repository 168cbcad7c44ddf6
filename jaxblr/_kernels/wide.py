"""Run a function in float64 whatever JAX's settings are, under any transformation.

An `enable_x64` scope in traced code is lost under `grad` and `vmap(jit)`, but holds inside the
lowering of a primitive. So one primitive carries a whole function, and its derivative and
transpose are the same primitive carrying the function's derivative and transpose. Its operands
all have `depth` leading batch axes, of length 1 where an operand is shared by the batch.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec
from jaxtyping import Array

from . import schedule
from .program import Kernel, Program, Source, Tangent, Transposed

_wide_p = Primitive("jaxblr")
_wide_p.multiple_results = True


def run(kernel: Kernel, *args: Any, **static: Any) -> Any:
    """Apply a kernel to pytrees of arrays. The keyword arguments must be hashable."""
    leaves, tree = jax.tree.flatten(args)
    program = Source(kernel, tree, tuple(static.items()))
    outs, out_tree = _result_types(program, _members(leaves, 0))
    return out_tree.unflatten(_bind(leaves, program, 0, outs))


def in_float64(function: Callable[..., Any], dtype: Any, *args: Any, **static: Any) -> Any:
    """Call `function` with its float arguments widened, and round its float results to `dtype`."""
    return run(Kernel(_Widened(function, np.dtype(dtype))), *args, **static)


@dataclass(frozen=True)
class _Widened:
    function: Callable[..., Any]
    dtype: np.dtype

    def __call__(self, _launch: Any, *args: Any, **static: Any) -> Any:
        return cast(self.function(*cast(args, jnp.float64), **static), self.dtype)


def cast(tree: Any, dtype: Any) -> Any:
    """Convert the float leaves of a pytree."""
    return jax.tree.map(lambda a: a.astype(dtype) if _is_float(a) else a, tree)


def _is_float(a: Any) -> bool:
    return jnp.issubdtype(a.dtype, jnp.floating)


@contextmanager
def _scope() -> Iterator[None]:
    """Trace kernels the same way whatever the caller has switched on."""
    with (
        jax.enable_x64(True),
        jax.disable_jit(False),
        jax.numpy_dtype_promotion("standard"),
        jax.numpy_rank_promotion("allow"),
        jax.sharding.use_abstract_mesh(AbstractMesh((), ())),
    ):
        yield


def _members(args: Sequence[Any], depth: int) -> tuple[jax.ShapeDtypeStruct, ...]:
    avals = (a.aval if ad.is_undefined_primal(a) else jax.typeof(a) for a in args)
    return tuple(jax.ShapeDtypeStruct(a.shape[depth:], a.dtype) for a in avals)


@cache
def _result_types(program: Source, members: tuple[jax.ShapeDtypeStruct, ...]) -> tuple[Any, Any]:
    with _scope():
        outs, tree = jax.tree.flatten(jax.eval_shape(program.result, members))
    return tuple(jax.ShapeDtypeStruct(out.shape, out.dtype) for out in outs), tree


def _bind(args: Sequence[Array], program: Program, depth: int, outs: Iterable[Any]) -> list[Array]:
    # Under shard_map, an operand that is the same on all devices must be marked as varying like
    # the others, so that its cotangents are summed over the devices.
    varying = [jax.typeof(a).manual_axis_type.varying for a in args]
    missing = [tuple(frozenset().union(*varying) - axes) for axes in varying]
    args = [jax.lax.pcast(a, m, to="varying") if m else a for a, m in zip(args, missing)]
    return _wide_p.bind(*args, program=program, depth=depth, outs=tuple(outs))


def _abstract(*avals: Any, program: Program, depth: int, outs: Sequence[Any]) -> list[Any]:
    batch = np.broadcast_shapes(*(a.shape[:depth] for a in avals))
    mesh = next((a.sharding.mesh for a in avals if not a.sharding.mesh.empty), None)
    spec = [next(filter(None, (a.sharding.spec[i] for a in avals)), None) for i in range(depth)]
    return [
        jax.core.ShapedArray(
            batch + out.shape,
            out.dtype,
            sharding=mesh and NamedSharding(mesh, PartitionSpec(*spec, *[None] * out.ndim)),
            manual_axis_type=avals[0].manual_axis_type,
        )
        for out in outs
    ]


_compiled = jax.jit(_wide_p.bind, static_argnames=("program", "depth", "outs"))


def _eager(*args: Array, **params: Any) -> list[Array]:
    with jax.disable_jit(False):
        return _compiled(*args, **params)


def _lower(ctx: Any, *args: Any, cpu: bool, **params: Any) -> Any:
    def plain(avals: Sequence[Any]) -> list[Any]:
        return [jax.core.ShapedArray(a.shape, a.dtype) for a in avals]

    with _scope():
        ctx = ctx.replace(avals_in=plain(ctx.avals_in), avals_out=plain(ctx.avals_out))
        return mlir.lower_fun(partial(schedule.run, cpu=cpu, **params))(ctx, *args)


def _batch(args: Sequence[Array], axes: Sequence[int | None], *, depth: int, **params: Any) -> Any:
    args = [a[None] if i is None else jnp.moveaxis(a, i, 0) for a, i in zip(args, axes)]
    results = _bind(args, depth=depth + 1, **params)
    return results, [0] * len(results)


def _jvp(
    primals: Sequence[Array], tangents: Sequence[Any], *, program: Program, depth: int, outs: Any
) -> Any:
    results = _bind(primals, program, depth, outs)
    moving = tuple(type(t) is not ad.Zero and _is_float(p) for p, t in zip(primals, tangents))
    args = [*primals, *(t for t, m in zip(tangents, moving) if m)]
    floats = tuple(map(_is_float, outs))
    changes = iter(_bind(args, Tangent(program, moving, floats), depth, filter(_is_float, outs)))
    return results, [
        next(changes) if _is_float(r) else ad.Zero(jax.typeof(r).to_tangent_aval()) for r in results
    ]


def _transpose(
    cotangents: Sequence[Any], *args: Any, program: Program, depth: int, outs: Any
) -> list[Array | None]:
    linear = tuple(map(ad.is_undefined_primal, args))
    live = tuple(type(c) is not ad.Zero for c in cotangents)
    if not any(live):
        return [None] * len(args)
    unknowns = _members([a for a, is_linear in zip(args, linear) if is_linear], depth)
    known = [a for a, is_linear in zip(args, linear) if not is_linear]
    known += [c for c, is_live in zip(cotangents, live) if is_live]
    results = iter(_bind(known, Transposed(program, linear, unknowns, live), depth, unknowns))

    def gather(result: Array, aval: Any) -> Array:
        shared = tuple(i for i in range(depth) if aval.shape[i] != result.shape[i])
        result = jnp.broadcast_to(result.sum(shared, keepdims=True), aval.shape)
        if jax.typeof(result).sharding.spec != aval.sharding.spec:
            return jax.sharding.reshard(result, aval.sharding)
        return result

    return [gather(next(results), a.aval) if u else None for a, u in zip(args, linear)]


_wide_p.def_impl(_eager)
_wide_p.def_abstract_eval(_abstract)
mlir.register_lowering(_wide_p, partial(_lower, cpu=False))
mlir.register_lowering(_wide_p, partial(_lower, cpu=True), platform="cpu")
batching.primitive_batchers[_wide_p] = _batch
ad.primitive_jvps[_wide_p] = _jvp
ad.primitive_transposes[_wide_p] = _transpose
