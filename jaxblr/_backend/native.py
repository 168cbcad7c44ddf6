"""The native path: lower a program to one call of the C++ library.

The call's operands are the stored arrays. Its attribute `layout` says how they make up the
operation's arguments and results: for each field in order, its number of arrays (0 for None, 2 for
a pair), with `END` after each argument. `IGNORED` stands for an operand that is not read. `VIEW`
comes before a field that lies inside a flat array, with the bytes to skip, its rank and its shape.
"""

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.mlir import ir, lower_with_sharding_in_types
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import mlir

from . import library
from .operation import Constants, Kernel
from .program import Layout, Program, Source, Tangent, Transposed, Type, select, weave

END, IGNORED, VIEW = -1, -2, -3
_WRITABLE = {"float32", "float64", "int32", "bool"}
_INTEGERS = {f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)}
_READABLE = _WRITABLE | _INTEGERS | {"float16", "bfloat16"}


def kernel_for(ctx: mlir.LoweringRuleContext, program: Program) -> Kernel | None:
    """The kernel that runs this program, or None if the JAX path must."""
    source = program.source
    # An exported program must run where this library is not installed.
    if source.operation.kernel is None or ctx.module_context.lowering_parameters.for_export:
        return None
    library.warn_if_missing()
    reads, writes = ({t.dtype.name for t in ts} for ts in (program.inputs, program.outputs))
    if library.backend() == "jax" or reads - _READABLE or writes - _WRITABLE:
        return None
    kernel = source.ask(source.operation.kernel)
    if kernel is None or program is source:
        return kernel
    first_reverse = (
        isinstance(program, Transposed)
        and isinstance(program.parent, Tangent)
        and program.is_pullback
        and program.parent.parent is source
    )
    if kernel.pullback and first_reverse and not source.saving:
        return kernel._replace(name=f"{kernel.name}_pullback")
    return None


def _entries(t: Type) -> int | tuple[int, ...]:
    if not t.skip:
        return t.parts
    return VIEW, t.skip * t.dtype.itemsize, len(t.shape), *t.shape, t.parts


def _fields(
    layout: Layout, present: Iterable[bool] | None = None, split: bool = False
) -> list[int]:
    """The entries of `layout` for one pytree, or with `split` for each tree in a tuple."""
    flags = [True] * len(layout.types) if present is None else present
    tree = layout.values.unflatten(
        _entries(t) if flag else 0 for t, flag in zip(layout.types, flags)
    )
    trees = (
        jax.tree.leaves(part, lambda node: node is None) for part in (tree if split else [tree])
    )
    return [parts or 0 for fields in trees for parts in (*fields, END)]


def _layout(program: Program, written: Sequence[bool]) -> list[int]:
    """A kernel gets its arguments and writes its result and what it saves.

    A pullback gets the arguments, what was saved and the result's cotangent, and writes the
    arguments' cotangents.
    """
    source = program.source
    arguments, saved = _fields(source.arguments, split=True), source.saved
    if not isinstance(program, Transposed):
        result = _fields(source.result, written)
        return arguments + result + _fields(saved, [source.saving] * len(saved.types))
    assert isinstance(program.parent, Tangent)
    floats = [t.is_float for t in source.result.types]
    live = _fields(source.result, weave(floats, program.live, [False] * len(floats)))
    return (
        arguments + _fields(saved) + live + _fields(source.arguments, program.parent.moving, True)
    )


def _hash(name: str) -> int:
    """FNV-1a, like `Name` in `cpp/runtime/call.h`, so that a call compares no strings."""
    value = 2166136261
    for byte in name.encode():
        value = (value ^ byte) * 16777619 % 2**32
    return value


def _packed(constants: Constants) -> dict[str, np.ndarray]:
    """A hash table, with a name's hash and its number in each slot that is taken.

    A sequence's number says where it follows the table, as its length and then its entries.
    """
    size = 2 << len(constants).bit_length()
    names, numbers = np.zeros(size, np.uint32), [0.0] * size
    for name, value in constants.items():
        key = _hash(name)
        assert key not in names, f"Two of {list(constants)} have the same hash."
        slot = next(i % size for i in itertools.count(key) if not names[i % size])
        names[slot] = key
        if np.ndim(value):
            numbers[slot] = len(numbers)
            numbers += [np.size(value), *np.ravel(value)]
        else:
            numbers[slot] = np.asarray(value).item()
    return {"names": names, "constants": np.array(numbers, float)}


def lower(ctx: Any, args: Sequence[ir.Value], program: Program, depth: int, kernel: Kernel) -> Any:
    sets, devices = library.instruction_sets(), _device_count(ctx.module_context.axis_context)
    whole = devices == 1 or depth == 0
    carried = whole and _carries(ctx, program, kernel)
    written = [True] * len(program.source.result.types)
    if carried:
        written = [name not in kernel.unchanged for name in program.source.result.names()]
    attributes = {
        "kernel": kernel.name,
        "instructions": np.int32(sets.index(library.forced.value or sets[-1])),
        "depth": np.int32(depth),
        "layout": np.array(_layout(program, written), np.int64),
        **_packed(kernel.constants),
    }
    if not whole:
        return _partitioned(ctx, args, depth, devices, attributes)
    if not carried:
        return jax.ffi.ffi_lowering(library.TARGET)(ctx, *args, **attributes)

    # XLA takes what does not change out of a loop's state, and need not copy what is overwritten.
    new = [flag for flag, t in zip(written, program.outputs) for _ in range(t.parts)]
    aliases = {i: sum(new[:i]) for i, flag in enumerate(new) if flag and kernel.in_place}
    call = jax.ffi.ffi_lowering(library.TARGET, operand_output_aliases=aliases)
    results = iter(call(ctx.replace(avals_out=select(ctx.avals_out, new)), *args, **attributes))
    return [next(results) if flag else args[i] for i, flag in enumerate(new)]


def _carries(ctx: Any, program: Program, kernel: Kernel) -> bool:
    """Whether the result is a new value of the first argument, as in a loop."""
    if not kernel.unchanged or not isinstance(program, Source):
        return False
    pairs = list(zip(ctx.avals_in, ctx.avals_out))[: program.result.arrays.num_leaves]
    return not program.saving and all(a.shape == b.shape and a.dtype == b.dtype for a, b in pairs)


def _device_count(context: Any) -> int:
    """The number of devices over which XLA may split this call."""
    if isinstance(context, mlir.ShardingContext):
        return context.num_devices
    if not hasattr(context, "mesh"):
        return 1
    return math.prod(n for name, n in context.mesh.shape.items() if name not in context.manual_axes)


def _partitioned(
    ctx: Any, args: Sequence[ir.Value], depth: int, devices: int, attributes: Any
) -> Any:
    """A call that each device makes on its own part of a sharded batch."""
    batch, sizes = ctx.avals_out[0].shape[:depth], list(ctx.avals_out[0].shape[:depth])

    def widened(arg: ir.Value, aval: jax.core.ShapedArray) -> tuple[ir.Value, jax.core.ShapedArray]:
        # XLA would split a shared operand's axis of length 1 too, and leave padding on most
        # devices. With one copy for each device, every part of it holds the value.
        lead = [n if n == whole > 1 else devices for n, whole in zip(aval.shape, batch)]
        lead = [1 if whole == 1 else n for n, whole in zip(lead, batch)]
        # XLA takes an operand that has only batch axes as replicated, so a scalar gets one more.
        wide = jax.core.ShapedArray((*lead, *(aval.shape[depth:] or [1])), aval.dtype)
        kind = ir.RankedTensorType.get(wide.shape, arg.type.element_type)
        return stablehlo.broadcast_in_dim(kind, arg, mlir.dense_int_array(range(aval.ndim))), wide

    def name(factor: int) -> str:
        return chr(ord("i") + factor) if factor < 18 else f"z_{factor - 17}"

    def factors(aval: jax.core.ShapedArray) -> str:
        """Only the batch axes have factors in common, so only their sharding spreads."""
        names = []
        for axis, n in enumerate(aval.shape):
            common = axis < depth and n == batch[axis]
            sizes.extend([] if common else [n])
            names.append(name(axis if common else len(sizes) - 1))
        return f"[{', '.join(names)}]"

    # Where the operands' shardings differ, XLA takes the first one's. So a mapped one goes first.
    pairs = list(zip(args, ctx.avals_in))
    first = max(pairs, key=lambda pair: math.prod(pair[1].shape[:depth]))
    args, avals = zip(*(widened(*pair) for pair in (first, *pairs)))
    attributes = attributes | {"layout": np.insert(attributes["layout"], 0, IGNORED)}
    ins, outs = (", ".join(map(factors, group)) for group in (avals, ctx.avals_out))
    lengths = ", ".join(f"{name(i)}={n}" for i, n in enumerate(sizes))
    # With either of these alone, XLA still gathers the batch on every device.
    extra = {
        "sdy.sharding_rule": ir.Attribute.parse(
            f"#sdy.op_sharding_rule<({ins})->({outs}) {{{lengths}}}, custom>"
        ),
        "mhlo.frontend_attributes": mlir.ir_attribute({"num_batch_dims": str(depth)}),
    }
    call = jax.ffi.ffi_lowering(library.PARTITIONED_TARGET, extra_attributes=extra)
    results = call(ctx.replace(avals_in=avals), *args, **attributes)
    return [lower_with_sharding_in_types(ctx, r, aval) for r, aval in zip(results, ctx.avals_out)]
