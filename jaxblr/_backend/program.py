"""What the primitive carries: an operation on one batch member, or a derivative of one.

A program maps a flat list of values to another. Each value is stored in one array, or in the two
arrays of a `Pair`. Tangents and cotangents are stored as their values are, so that a derivative
keeps its 48 bits on the way from one float32 operation to the next.
"""

import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool

from .._base.pair import Pair
from .._base.pytree import PyTree
from .operation import Operation

T = TypeVar("T")
Static = tuple[tuple[str, Hashable], ...]  # keyword arguments that are known while tracing


class Type(NamedTuple):
    """How one value is stored."""

    shape: tuple[int, ...]
    dtype: np.dtype
    parts: int
    skip: int = 0  # if not 0, its array is flat and has so many entries before it: see `host`

    @property
    def is_float(self) -> bool:
        return jnp.issubdtype(self.dtype, jnp.floating)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def read(self, parts: Sequence[Array]) -> Array:
        if self.skip:
            return parts[0][self.skip :].reshape(self.shape)
        return parts[0] if self.parts == 1 else parts[0].astype(jnp.float64) + parts[1]

    def write(self, value: Array) -> list[Array]:
        value = jnp.broadcast_to(value, self.shape)
        if self.parts == 1:
            return [value.astype(self.dtype)]
        # XLA may cancel a conversion to float32 and back, but it keeps reduce_precision.
        high = lax.reduce_precision(value, exponent_bits=8, mantissa_bits=23)
        return [high.astype(self.dtype), (value - high).astype(self.dtype)]


class Layout(NamedTuple):
    """The structure of a pytree of stored values."""

    types: tuple[Type, ...]
    values: Any  # the tree's definition, with a leaf for each value
    arrays: Any  # and with a leaf for each array

    def names(self) -> list[str]:
        """That of the field which holds each value."""
        return [path[-1].name for path, _ in jax.tree.leaves_with_path(self.placeholders())]

    def placeholders(self) -> PyTree:
        """The tree as an operation sees it, with shapes and dtypes for its values."""
        dtype = lambda t: t.dtype if t.parts == 1 else jnp.float64
        return self.values.unflatten(jax.ShapeDtypeStruct(t.shape, dtype(t)) for t in self.types)


def layout(tree: PyTree) -> Layout:
    leaves, values = jax.tree.flatten(tree, lambda node: isinstance(node, Pair))
    parts = map(jax.tree.leaves, leaves)
    avals = [(p[0] if hasattr(p[0], "dtype") else jax.typeof(p[0]), len(p)) for p in parts]
    types = (Type(a.shape, jax.dtypes.canonicalize_dtype(a.dtype), n) for a, n in avals)
    return Layout(tuple(types), values, jax.tree.structure(tree))


Results = tuple[list[Array], Bool[Array, ""] | bool]  # the values, and whether they are trusted


@dataclass(frozen=True)
class Source:
    """An operation itself. With `saving`, what its derivatives need follows its result."""

    operation: Operation
    static: Static
    arguments: Layout
    result: Layout
    saved: Layout
    saving: bool = False

    @property
    def source(self) -> "Source":
        return self

    @property
    def inputs(self) -> tuple[Type, ...]:
        return self.arguments.types

    @property
    def outputs(self) -> tuple[Type, ...]:
        return self.result.types + (self.saved.types if self.saving else ())

    @property
    def two_routes(self) -> bool:
        return self.operation.attempt is not None

    def ask(self, function: Any, *first: PyTree) -> Any:
        """Call one of the operation's functions that need only shapes."""
        return function(*first, *self.arguments.placeholders(), **dict(self.static))

    def apply(self, fast: bool, values: Sequence[Array]) -> Results:
        function: Any = self.operation.attempt if fast else self.operation.compute
        returned = function(*self.arguments.values.unflatten(values), **dict(self.static))
        result, trusted = returned if fast else (returned, True)
        return jax.tree.leaves(result)[: len(self.outputs)], trusted

    def resume(self, fast: bool, saved: Sequence[Array], values: Sequence[Array]) -> Results:
        function: Any = self.operation.resume_attempt if fast else self.operation.resume
        trees = self.saved.values.unflatten(saved), *self.arguments.values.unflatten(values)
        returned = function(*trees, **dict(self.static))
        result, trusted = returned if fast else (returned, True)
        return jax.tree.leaves(result)[: len(self.outputs)], trusted


@dataclass(frozen=True)
class Tangent:
    """From a program's inputs, what it saved and the moving inputs' tangents, to its tangents."""

    parent: "Program"
    moving: tuple[bool, ...]

    @property
    def source(self) -> Source:
        return self.parent.source

    @property
    def saved(self) -> tuple[Type, ...]:
        return self.parent.saved.types if isinstance(self.parent, Source) else ()

    @property
    def resumes(self) -> bool:
        return isinstance(self.parent, Source) and self.parent.operation.resume is not None

    @property
    def inputs(self) -> tuple[Type, ...]:
        return (*self.parent.inputs, *self.saved, *select(self.parent.inputs, self.moving))

    @property
    def outputs(self) -> tuple[Type, ...]:
        return tuple(t for t in self.parent.outputs if t.is_float)

    @property
    def two_routes(self) -> bool:
        if self.resumes:
            return self.source.operation.resume_attempt is not None
        return self.parent.two_routes

    def apply(self, fast: bool, values: Sequence[Array]) -> Results:
        function, point = self.differentiated(fast, values)
        return jax.jvp(function, point, list(values[-len(point) :]), has_aux=True)[1:]

    def differentiated(
        self, fast: bool, values: Sequence[Array]
    ) -> tuple[Callable[..., Results], list[Array]]:
        """The parent as a function of its moving inputs, and their values."""
        n, m = len(self.moving), len(self.moving) + len(self.saved)
        primals, saved = values[:n], values[n:m]
        fixed = select(primals, [not moves for moves in self.moving])

        def function(*moving: Array) -> Results:
            inputs = weave(self.moving, moving, fixed)
            outs, trusted = (
                self.source.resume(fast, saved, inputs)
                if self.resumes
                else self.parent.apply(fast, inputs)
            )
            floats = zip(outs, self.parent.outputs, strict=True)
            return [jnp.broadcast_to(a, t.shape) for a, t in floats if t.is_float], jnp.bool(
                trusted
            )

        return function, select(primals, self.moving)


@dataclass(frozen=True)
class Transposed:
    """From a linear program's other inputs and its live outputs' cotangents, to its cotangents."""

    parent: "Program"
    linear: tuple[bool, ...]
    live: tuple[bool, ...]

    @property
    def source(self) -> Source:
        return self.parent.source

    @property
    def inputs(self) -> tuple[Type, ...]:
        known = select(self.parent.inputs, [not linear for linear in self.linear])
        return (*known, *select(self.parent.outputs, self.live))

    @property
    def outputs(self) -> tuple[Type, ...]:
        return tuple(select(self.parent.inputs, self.linear))

    @property
    def two_routes(self) -> bool:
        return self.parent.two_routes

    @property
    def is_pullback(self) -> bool:
        """Whether the parent is a tangent, and the linear inputs are exactly its tangents."""
        count = sum(self.parent.moving) if isinstance(self.parent, Tangent) else 0
        return count == sum(self.linear) and all(self.linear[-count:])

    def apply(self, fast: bool, values: Sequence[Array]) -> Results:
        known, cotangents = values[: -sum(self.live)], values[-sum(self.live) :]
        if isinstance(self.parent, Tangent) and self.is_pullback:
            whole, point = self.parent.differentiated(fast, known)
        else:  # a linear function has the same derivative everywhere
            whole = lambda *linear: self.parent.apply(fast, weave(self.linear, linear, known))
            point = [t.read([jnp.zeros(t.shape, t.dtype)] * t.parts) for t in self.outputs]

        def function(*linear: Array) -> Results:
            outs, trusted = whole(*linear)
            return select(outs, self.live), jnp.bool(trusted)

        outs, pullback, trusted = jax.vjp(function, *point, has_aux=True)
        results = pullback([c.astype(out.dtype) for c, out in zip(cotangents, outs)])
        # A failed member that the loss leaves out must not put 0 * NaN in a shared gradient.
        unused = jnp.stack([(c == 0).all() for c in cotangents]).all()
        return [jnp.where(unused & jnp.isnan(c), 0, c) for c in results], trusted


Program = Source | Tangent | Transposed


def evaluate(program: Program, fast: bool, *arrays: Array) -> Results:
    """Apply a program to one member, from and to stored arrays."""
    values = [t.read(parts) for t, parts in zip(program.inputs, group(arrays, program.inputs))]
    outs, trusted = program.apply(fast, values)
    return [a for t, out in zip(program.outputs, outs, strict=True) for a in t.write(out)], trusted


def group(arrays: Iterable[T], types: Sequence[Type]) -> list[list[T]]:
    """The arrays of each value."""
    rest = iter(arrays)
    return [[next(rest) for _ in range(t.parts)] for t in types]


def select(items: Sequence[T], chosen: Sequence[bool]) -> list[T]:
    return [item for item, keep in zip(items, chosen, strict=True) if keep]


def weave(first: Sequence[bool], a: Iterable[T], b: Iterable[T]) -> list[T]:
    """Take the next item of `a` where `first` is true, and of `b` elsewhere."""
    left, right = iter(a), iter(b)
    return [next(left if f else right) for f in first]
