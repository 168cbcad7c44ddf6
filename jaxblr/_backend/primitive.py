"""The one JAX primitive through which every operation runs.

An `enable_x64` scope in traced code is lost under `grad` and `vmap(jit)`, but holds inside the
lowering of a primitive. So the primitive carries a whole operation, and its derivative and
transpose are the same primitive carrying the operation's derivative and transpose. Its operands
all have `depth` leading batch axes, of length 1 where an operand is shared by the batch.
"""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, lru_cache, partial
from itertools import chain
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.extend.mlir import ir
from jax.interpreters import ad, batching, mlir
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec
from jax.typing import DTypeLike
from jaxtyping import Array

from .._base import digits
from .._base.pytree import PyTree
from . import host, native, partition, schedule
from .operation import Kernel, Operation
from .program import Layout, Program, Source, Static, Tangent, Transposed, group, layout, select

Change = Array | ad.Zero  # a tangent or a cotangent

_primitive = Primitive("jaxblr")
_primitive.multiple_results = True
_WITHOUT_FLOAT64 = {"tpu", "metal", "mps"}


def run(operation: Operation, *args: PyTree, **static: object) -> PyTree:
    """Apply an operation to pytrees of arrays. The keyword arguments must be hashable."""
    arguments, arrays = host.with_views(layout(args), jax.tree.leaves(args))
    program = _source(operation, tuple(static.items()), arguments)
    return program.result.arrays.unflatten(_bind(arrays, program, 0))


@lru_cache(1024)
def _source(operation: Operation, static: Static, arguments: Layout) -> Source:
    with _scope():
        declared = operation.declare(*arguments.placeholders(), **dict(static))
        result, saved = declared if operation.resume else (declared, ())
        return Source(operation, static, arguments, layout(result), layout(saved))


def in_float64(
    function: Callable[..., PyTree], dtype: DTypeLike, *args: PyTree, **static: object
) -> PyTree:
    """Call `function` with its float arguments widened, and round its float results to `dtype`."""
    return run(_widened(function), *args, dtype=np.dtype(dtype), **static)


@cache
def _widened(function: Callable[..., PyTree]) -> Operation:
    def compute(*args: PyTree, dtype: DTypeLike, **static: object) -> PyTree:
        return function(*cast(args, jnp.float64), **static)

    def declare(*args: PyTree, dtype: DTypeLike, **static: object) -> PyTree:
        return jax.eval_shape(lambda *a: cast(compute(*a, dtype=dtype, **static), dtype), *args)

    return Operation(compute, declare)


@partial(host.jit, static_argnames=("function", "depth", "static"))
def _per_member(
    function: Operation | Callable[..., PyTree],
    depth: int,
    static: Static,
    batch: PyTree,
    *same: PyTree,
) -> PyTree:
    def mapped(member: PyTree) -> PyTree:
        operation = function if isinstance(function, Operation) else _widened(function)
        return run(operation, member, *same, **dict(static))

    for _ in range(depth):
        mapped = jax.vmap(mapped)
    return mapped(batch)


def per_member(
    function: Operation | Callable[..., PyTree],
    depth: int,
    batch: PyTree,
    *same: PyTree,
    **static: object,
) -> PyTree:
    """Map an operation, or a function for `in_float64`, over the leading axes of `batch`."""
    return _per_member(function, depth, tuple(static.items()), batch, *same)


def cast(tree: PyTree, dtype: DTypeLike) -> PyTree:
    """Convert the float leaves of a pytree."""
    is_float = lambda a: jnp.issubdtype(a.dtype, jnp.floating)
    return jax.tree.map(lambda a: a.astype(dtype) if is_float(a) else a, tree)


@contextmanager
def _scope() -> Iterator[None]:
    """Trace operations the same way whatever the caller has switched on."""
    with (
        jax.enable_x64(True),
        digits.narrow(False),
        jax.disable_jit(False),
        jax.numpy_dtype_promotion("standard"),
        jax.numpy_rank_promotion("allow"),
        jax.sharding.use_abstract_mesh(AbstractMesh((), ())),
    ):
        yield


def _bind(args: Sequence[Array], program: Program, depth: int) -> list[Array]:
    # Under shard_map, an operand that is the same on all devices must be marked as varying like
    # the others, so that its cotangents are summed over the devices.
    varying = [jax.typeof(a).manual_axis_type.varying for a in args]
    missing = [tuple(frozenset().union(*varying) - axes) for axes in varying]
    args = [jax.lax.pcast(a, m, to="varying") if m else a for a, m in zip(args, missing)]
    return _primitive.bind(*args, program=program, depth=depth)


def _abstract(
    *avals: jax.core.ShapedArray, program: Program, depth: int
) -> list[jax.core.ShapedArray]:
    batch = np.broadcast_shapes(*(a.shape[:depth] for a in avals))
    mesh = next((a.sharding.mesh for a in avals if not a.sharding.mesh.empty), None)
    spec = [next(filter(None, (a.sharding.spec[i] for a in avals)), None) for i in range(depth)]
    return [
        jax.core.ShapedArray(
            batch + out.shape,
            out.dtype,
            sharding=mesh and NamedSharding(mesh, PartitionSpec(*spec, *[None] * len(out.shape))),
            manual_axis_type=avals[0].manual_axis_type,
        )
        for out in program.outputs
        for _ in range(out.parts)
    ]


_compiled = jax.jit(_primitive.bind, static_argnames=("program", "depth"))


def _eager(*args: Array, **params: Any) -> list[Array]:
    # The debugging modes answer a NaN by calling this again without jit, which would never end.
    with jax.disable_jit(False), jax.debug_nans(False), jax.debug_infs(False):
        return _compiled(*args, **params)


def _lower(ctx: Any, *args: ir.Value, program: Program, depth: int, cpu: bool) -> Any:
    platforms = ctx.platforms or ctx.module_context.platforms
    if lacking := _WITHOUT_FLOAT64.intersection(map(str.lower, platforms)):
        raise NotImplementedError(
            f"jaxblr computes in float64, which the platform {lacking.pop()!r} does not have. Run "
            "it on a CPU or an NVIDIA or AMD GPU, for example under "
            "jax.default_device(jax.devices('cpu')[0])."
        )
    kernel: Kernel | None = native.kernel_for(ctx, program) if cpu else None
    if kernel is not None:
        return native.lower(ctx, args, program, depth, kernel)

    if split := partition.split_of(ctx, depth):
        bound = partial(_primitive.bind, program=program, depth=depth)
        return partition.lower(ctx, args, bound, split)

    def plain(avals: Sequence[jax.core.ShapedArray]) -> list[jax.core.ShapedArray]:
        return [jax.core.ShapedArray(a.shape, a.dtype) for a in avals]

    ctx = ctx.replace(avals_in=plain(ctx.avals_in), avals_out=plain(ctx.avals_out))
    function = partial(schedule.run, program=program, depth=depth, cpu=cpu)
    with _scope():
        if not ctx.dim_var_values:
            return mlir.lower_fun(function)(ctx, *args)
        # In an export for several platforms or shapes, every function takes their numbers, in
        # integers whose width depends on x64. A module of its own keeps the two widths apart.
        shapes = (jax.ShapeDtypeStruct(a.shape, a.dtype) for a in ctx.avals_in)
        exported = jax.export.export(jax.jit(function), platforms=platforms)(*shapes)
    return mlir.lower_fun(exported.call)(ctx, *args)


def _batch(
    args: Sequence[Array], axes: Sequence[int | None], *, program: Program, depth: int
) -> tuple[list[Array], list[int]]:
    first = lambda a, i: jax.lax.expand_dims(a, [0]) if i is None else jnp.moveaxis(a, i, 0)
    args = list(map(first, args, axes))
    results = _bind(args, program, depth + 1)
    return results, [0] * len(results)


def _present(groups: Sequence[Sequence[Change]]) -> tuple[bool, ...]:
    """Which values have a tangent or a cotangent that is not known to be 0."""
    return tuple(any(type(part) is not ad.Zero for part in parts) for parts in groups)


def _arrays(groups: Sequence[Sequence[Change]], chosen: Sequence[bool]) -> list[Array]:
    return [ad.instantiate_zeros(part) for part in chain(*select(groups, chosen))]


def _jvp(
    primals: Sequence[Array], tangents: Sequence[Change], *, program: Program, depth: int
) -> tuple[list[Array], list[Change]]:
    saving = dataclasses.replace(program, saving=True) if isinstance(program, Source) else program
    results = group(_bind(primals, saving, depth), saving.outputs)
    changes = group(tangents, program.inputs)
    moving = tuple(t.is_float and p for t, p in zip(program.inputs, _present(changes)))
    tangent = Tangent(program, moving)
    saved = chain(*results[len(results) - len(tangent.saved) :])
    moved = iter(_bind([*primals, *saved, *_arrays(changes, moving)], tangent, depth))
    outs = [(a, t.is_float) for t, parts in zip(program.outputs, results) for a in parts]
    zero = lambda a: ad.Zero(jax.typeof(a).to_tangent_aval())
    return [a for a, _ in outs], [next(moved) if is_float else zero(a) for a, is_float in outs]


def _transpose(
    cotangents: Sequence[Change], *args: Any, program: Program, depth: int
) -> list[Array | None]:
    inputs, pulled = group(args, program.inputs), group(cotangents, program.outputs)
    linear = tuple(any(map(ad.is_undefined_primal, parts)) for parts in inputs)
    live = _present(pulled)
    if not any(live):
        return [None] * len(args)
    known = _arrays(inputs, [not unknown for unknown in linear]) + _arrays(pulled, live)
    results = iter(_bind(known, Transposed(program, linear, live), depth))

    def gather(result: Array, arg: Any) -> Array | None:
        """Sum over the batch axes along which the argument is shared."""
        if not ad.is_undefined_primal(arg):
            return None
        shared = tuple(i for i in range(depth) if arg.aval.shape[i] != result.shape[i])
        if shared:
            result = result.sum(shared, keepdims=True)
        if jax.typeof(result).sharding.spec != arg.aval.sharding.spec:
            return jax.sharding.reshard(result, arg.aval.sharding)
        return result

    return [gather(next(results), a) if u else None for p, u in zip(inputs, linear) for a in p]


_primitive.def_impl(_eager)
_primitive.def_abstract_eval(_abstract)
mlir.register_lowering(_primitive, partial(_lower, cpu=False))
for _name in "cpu", "cuda", "rocm":  # with a rule for each, an export lowers for one at a time
    mlir.register_lowering(_primitive, partial(_lower, cpu=_name == "cpu"), platform=_name)
batching.primitive_batchers[_primitive] = _batch
ad.primitive_jvps[_primitive] = _jvp
ad.primitive_transposes[_primitive] = _transpose
