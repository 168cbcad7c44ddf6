"""What the primitive carries: a kernel for one batch member, or a derivative of one."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool


class Launch(NamedTuple):
    """What a kernel may know of the batch that it runs in."""

    cpu: bool
    size: int
    batched: Any  # for each array argument, whether it differs between members


class Kernel(NamedTuple):
    """Functions of `(launch, *args, **static)` for one member.

    `careful` is right for any input. `fast`, if given, returns `(result, trusted)` and runs first;
    only the members that it does not trust go through `careful`. `chunk` says how many members to
    process at once.
    """

    careful: Callable[..., Any]
    fast: Callable[..., Any] | None = None
    chunk: Callable[..., int] | None = None
    redo: int = 2**30  # the most members that `careful` takes at once


Results = tuple[list[Array], Bool[Array, ""] | bool]


@dataclass(frozen=True)
class Source:
    """A kernel as a function of flat arguments."""

    kernel: Kernel
    tree: Any
    static: tuple[tuple[str, Any], ...]

    @property
    def source(self) -> "Source":
        return self

    def call(self, function: Any, launch: Launch, args: Sequence[Any]) -> Any:
        # A derivative's arguments begin with those of its source.
        n = self.tree.num_leaves
        launch = launch._replace(batched=self.tree.unflatten(launch.batched[:n]))
        return function(launch, *self.tree.unflatten(args[:n]), **dict(self.static))

    def result(self, args: Sequence[Array]) -> Any:
        return self.call(self.kernel.careful, Launch(True, 1, [False] * len(args)), args)

    def apply(self, fast: bool, launch: Launch, *args: Array) -> Results:
        if not fast:
            return jax.tree.leaves(self.call(self.kernel.careful, launch, args)), True
        result, trusted = self.call(self.kernel.fast, launch, args)
        return jax.tree.leaves(result), trusted


@dataclass(frozen=True)
class Tangent:
    """The tangents of the float results, from the arguments and the tangents of the moving ones."""

    parent: "Program"
    moving: tuple[bool, ...]
    floats: tuple[bool, ...]

    @property
    def source(self) -> Source:
        return self.parent.source

    def apply(self, fast: bool, launch: Launch, *args: Array) -> Results:
        primals, tangents = args[: len(self.moving)], args[len(self.moving) :]

        def function(*moving: Array) -> Results:
            fixed = _select(primals, [not m for m in self.moving])
            outs, trusted = self.parent.apply(fast, launch, *_weave(self.moving, moving, fixed))
            return _select(outs, self.floats), jnp.asarray(trusted)

        return jax.jvp(function, _select(primals, self.moving), list(tangents), has_aux=True)[1:]


@dataclass(frozen=True)
class Transposed:
    """The cotangents of the linear arguments, from the others and the live results' cotangents."""

    parent: "Program"
    linear: tuple[bool, ...]
    unknowns: tuple[jax.ShapeDtypeStruct, ...]
    live: tuple[bool, ...]

    @property
    def source(self) -> Source:
        return self.parent.source

    def apply(self, fast: bool, launch: Launch, *args: Array) -> Results:
        known, cotangents = args[: -sum(self.live)], list(args[-sum(self.live) :])

        def function(*linear: Array) -> Results:
            outs, trusted = self.parent.apply(fast, launch, *_weave(self.linear, linear, known))
            return _select(outs, self.live), jnp.asarray(trusted)

        zeros = [jnp.zeros(u.shape, u.dtype) for u in self.unknowns]
        _, pullback, trusted = jax.vjp(function, *zeros, has_aux=True)
        # A failed member that the loss leaves out must not put 0 * NaN in a shared gradient.
        unused = jnp.stack([(c == 0).all() for c in cotangents]).all()
        return [jnp.where(unused & jnp.isnan(c), 0, c) for c in pullback(cotangents)], trusted


Program = Source | Tangent | Transposed


def _select(items: Sequence[Array], chosen: Sequence[bool]) -> list[Array]:
    return [item for item, keep in zip(items, chosen, strict=True) if keep]


def _weave(first: Sequence[bool], a: Sequence[Array], b: Sequence[Array]) -> list[Array]:
    left, right = iter(a), iter(b)
    return [next(left if f else right) for f in first]
