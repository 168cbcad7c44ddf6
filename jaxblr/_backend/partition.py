"""The JAX path over a sharded batch: each device computes its own members, and none are moved.

Left to itself, XLA would gather the batch for the loops over chunks and over doubtful members.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from jax.experimental.custom_partitioning import SdyShardingRule, custom_partitioning
from jax.extend.mlir import ir
from jax.interpreters import mlir
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from .native import lower_with_sharding_in_types


def suits(ctx: Any, depth: int) -> bool:
    """An exported program cannot call back into Python, which the partitioning needs."""
    context = ctx.module_context.axis_context
    if ctx.module_context.lowering_parameters.for_export or not ctx.avals_out:
        return False
    several = isinstance(context, mlir.ShardingContext) and context.num_devices > 1
    return several and math.prod(ctx.avals_out[0].shape[:depth]) > 1


def lower(
    ctx: Any, args: Sequence[ir.Value], function: Callable[..., list[jax.Array]], depth: int
) -> Any:
    """`function`, which maps over `depth` leading axes, as a call that XLA splits along those."""
    meshes = (a.sharding.mesh for a in ctx.avals_in)
    ins, outs = (
        [jax.core.ShapedArray(a.shape, a.dtype) for a in avals]
        for avals in (ctx.avals_in, ctx.avals_out)
    )
    fresh = itertools.count()
    batch = outs[0].shape[:depth]

    def mapped(aval: jax.core.ShapedArray) -> list[bool]:
        return [axis < depth and n == batch[axis] > 1 for axis, n in enumerate(aval.shape)]

    def factors(aval: jax.core.ShapedArray) -> Any:
        return tuple(f"b{i}" if m else f"o{next(fresh)}" for i, m in enumerate(mapped(aval)))

    def partition(mesh: Mesh, arguments: Any, results: Any) -> Any:
        """Follow the first array that is split along the batch. Shared operands are copied."""

        def sharding(spec: Sequence[tuple[str, ...]], aval: Any) -> NamedSharding:
            axes = (axes if m and axes else None for axes, m in zip(spec, mapped(aval)))
            return NamedSharding(mesh, PartitionSpec(*axes))

        specs = list(_even_splits(mesh, batch))
        matches = (
            spec
            for a in (*results, *arguments)
            for spec in specs
            if not a.sharding.is_fully_replicated
            and a.sharding.is_equivalent_to(sharding(spec, a), a.ndim)
        )
        spec = next(matches, ((),) * depth)
        return (
            mesh,
            function,
            [sharding(spec, a) for a in outs],
            tuple(sharding(spec, a) for a in ins),
        )

    call = custom_partitioning(lambda *args: function(*args))
    rule = SdyShardingRule(tuple(map(factors, ins)), tuple(map(factors, outs)))
    call.def_partition(partition, decode_shardings=False, sharding_rule=rule)
    # JAX names the mesh and its devices only if it saw such a call before lowering. Only the shape
    # of the mesh matters here, so any device can stand for all.
    context = ctx.module_context.axis_context
    count = context.num_devices
    mesh = next((m for m in meshes if m.size == count), AbstractMesh((count,), ("devices",)))
    context = mlir.ShardingContext(count, tuple(jax.devices()[:1]) * count, mesh)
    module = ctx.module_context.replace(axis_context=context)
    results = mlir.lower_fun(call)(
        ctx.replace(module_context=module, avals_in=ins, avals_out=outs), *args
    )
    return [lower_with_sharding_in_types(ctx, r, a) for r, a in zip(results, ctx.avals_out)]


def _even_splits(mesh: Mesh, batch: tuple[int, ...]) -> Iterator[tuple[tuple[str, ...], ...]]:
    """Each way to give the mesh's axes to the batch's, such that every device has equal shares."""
    for names in itertools.permutations(name for name, n in mesh.shape.items() if n > 1):
        for ends in itertools.combinations_with_replacement(range(len(names) + 1), len(batch)):
            spec = tuple(names[a:b] for a, b in itertools.pairwise((0, *ends)))
            if not any(n % math.prod(map(mesh.shape.get, axes)) for n, axes in zip(batch, spec)):
                yield spec
