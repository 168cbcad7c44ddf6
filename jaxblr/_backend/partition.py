"""The JAX path over a sharded batch: each device computes its own members, under `shard_map`.

Left to itself, XLA would gather the batch for the loops over chunks and over doubtful members.
`custom_partitioning` would be told how XLA splits the batch, but it puts a pointer in the program,
which defeats the persistent cache. So the split is read off the shardings that the program states.
Any split gives the right result: one that is not the data's only costs an exchange.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend.mlir import ir, lower_with_sharding_in_types
from jax.extend.mlir.dialects import sdy
from jax.interpreters import mlir
from jax.sharding import AbstractMesh, AxisType, PartitionSpec

Names = tuple[str, ...]  # the axes of the mesh that divide one axis of an array


class Split(NamedTuple):
    """How the axes of an array, or of a batch, are divided among the devices."""

    mesh: dict[str, int]
    shape: tuple[int, ...]
    names: tuple[Names, ...]

    @property
    def parts(self) -> int:
        return math.prod(self.mesh[name] for names in self.names for name in names)

    def axes(self, shape: tuple[int, ...]) -> list[tuple[int, Names]]:
        """The length and the names of each axis of an array, without those that members share."""
        names = itertools.chain(self.names, itertools.repeat(()))
        return [(n, own) for n, own in zip(shape, names) if n != 1]


def split_of(ctx: Any, depth: int) -> Split | None:
    """How to share the batch among the devices, or None to leave the call whole."""
    context = ctx.module_context.axis_context
    if not isinstance(context, mlir.ShardingContext) or context.num_devices == 1:
        return None
    if not depth or not ctx.avals_out:
        return None
    batch, typed = ctx.avals_out[0].shape[:depth], ctx.avals_out[0].sharding
    if typed.mesh.are_all_axes_explicit:
        names = tuple(tuple(jax.tree.leaves(names)) for names in tuple(typed.spec)[:depth])
        return Split(dict(typed.mesh.shape), batch, names) if any(names) else None
    if jax.config.values["jax_use_shardy_partitioner"]:
        stated = [array for array in _stated(ctx.module_context.module) if array.parts > 1]
        meshes = list({str(array.mesh): array.mesh for array in stated}.values())
    else:  # the older partitioner's shardings name no axes, so all the devices get a share
        stated, meshes = [], [{"devices": context.num_devices}]
    splits = (split for mesh in meshes for split in _even_splits(mesh, batch) if split.parts > 1)
    operands = [aval.shape for aval in ctx.avals_in]
    return max(splits, key=lambda split: _merit(split, operands, stated), default=None)


def lower(
    ctx: Any, args: Sequence[ir.Value], function: Callable[..., list[jax.Array]], split: Split
) -> Any:
    """`function`, which maps over the batch's axes, on each device's members."""
    automatic = (AxisType.Auto,) * len(split.mesh)
    mesh = AbstractMesh(tuple(split.mesh.values()), tuple(split.mesh), automatic)
    ins, outs = (
        [jax.core.ShapedArray(a.shape, a.dtype) for a in avals]
        for avals in (ctx.avals_in, ctx.avals_out)
    )

    def spec(aval: jax.core.ShapedArray) -> PartitionSpec:
        """Each device gets a copy of what the members share."""
        return PartitionSpec(*(names if n > 1 else () for names, n in zip(split.names, aval.shape)))

    specs: Any = {"in_specs": tuple(map(spec, ins)), "out_specs": list(map(spec, outs))}
    local = jax.shard_map(function, mesh=mesh, check_vma=False, **specs)
    with jax.sharding.use_abstract_mesh(AbstractMesh((), ())):
        results = mlir.lower_fun(local)(ctx.replace(avals_in=ins, avals_out=outs), *args)
    return [lower_with_sharding_in_types(ctx, r, a) for r, a in zip(results, ctx.avals_out)]


def _even_splits(mesh: dict[str, int], batch: tuple[int, ...]) -> Iterator[Split]:
    """Each way to give the mesh's axes to the batch's, such that every device has equal shares.

    Those that divide the first axis most come first.
    """
    for order in itertools.permutations(name for name, n in mesh.items() if n > 1):
        ends = itertools.combinations_with_replacement(range(len(order), -1, -1), len(batch))
        for falling in ends:
            names = tuple(order[a:b] for a, b in itertools.pairwise((0, *falling[::-1])))
            if not any(n % math.prod(mesh[name] for name in own) for n, own in zip(batch, names)):
                yield Split(mesh, batch, names)


def _merit(split: Split, operands: list[tuple[int, ...]], stated: list[Split]) -> tuple[int, ...]:
    """How well a split agrees with the stated arrays, with the surest sign first."""
    arrays = [array.axes(array.shape) for array in stated if array.mesh == split.mesh]
    batch = split.axes(split.shape)
    divided = {axis for axis in batch if axis[1]}
    return (
        max((math.prod(shape) for shape in operands if split.axes(shape) in arrays), default=0),
        any(axes[: len(batch)] == batch for axes in arrays),
        any(divided <= set(axes) for axes in arrays),
        split.parts,
    )


def _stated(module: ir.Module) -> list[Split]:
    """The program's arguments and results, and its constraints and `shard_map`s so far."""
    found: list[tuple[Any, Any]] = []

    def constraint(op: Any) -> ir.WalkResult:
        found.append((op.result.type, op.attributes["sharding"]))
        return ir.WalkResult.ADVANCE

    def mapped(op: Any) -> ir.WalkResult:
        shardings = sdy.TensorShardingPerValueAttr(op.attributes["out_shardings"]).shardings
        found.extend(zip(op.results.types[:1], shardings))
        return ir.WalkResult.ADVANCE

    module.operation.walk(constraint, op_class=sdy.ShardingConstraintOp)
    module.operation.walk(mapped, op_class=sdy.ManualComputationOp)
    main: Any = ir.SymbolTable(module.operation)["main"]
    for types, name in (main.type.inputs, "arg_attrs"), (main.type.results, "res_attrs"):
        each = zip(types, main.attributes.get(name, ()))
        found += [(kind, held["sdy.sharding"]) for kind, held in each if "sdy.sharding" in held]
    return [_read(module, *pair) for pair in found if isinstance(pair[0], ir.RankedTensorType)]


def _read(module: ir.Module, kind: ir.RankedTensorType, attribute: ir.Attribute) -> Split:
    sharding = sdy.TensorShardingAttr(attribute)
    mesh = sharding.mesh_or_ref
    if isinstance(mesh, ir.FlatSymbolRefAttr):  # as in an exported function that the program calls
        mesh = ir.SymbolTable(module.operation)[mesh.value].attributes["mesh"]
    sizes = {axis.name: axis.size for axis in map(sdy.MeshAxisAttr, sdy.MeshAttr(mesh).axes)}
    axes = (sdy.DimensionShardingAttr(axis).axes for axis in sharding.dimension_shardings)
    names = tuple(tuple(sdy.AxisRefAttr(name).name for name in axis) for axis in axes)
    return Split(sizes, tuple(kind.shape), names)
