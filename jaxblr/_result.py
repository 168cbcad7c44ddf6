"""What all of the library's pytrees share: they keep working once `vmap` has added axes."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any, Self, TypeVar, dataclass_transform

import jax
import numpy as np
from jaxtyping import Array, Float

from ._kernels.wide import in_float64

T = TypeVar("T")

# Shapes follow y: there is an axis K if y has one.
PerOutput = Float[Array, "*batch"] | Float[Array, "*batch K"]
PerWeight = Float[Array, "*batch D"] | Float[Array, "*batch D K"]
PerRow = Float[Array, "*batch M"] | Float[Array, "*batch M K"]


def static() -> Any:
    """A field that is part of the tree's structure."""
    return dataclasses.field(metadata={"static": True})


@dataclass_transform(frozen_default=True, field_specifiers=(static,))
def pytree(cls: type[T]) -> type[T]:
    frozen = dataclasses.dataclass(frozen=True, eq=False, repr=False)(cls)
    return jax.tree_util.register_dataclass(frozen)


class Batchable:
    """A pytree whose leaves all begin with the same batch axes."""

    @property
    def _batch_shape(self) -> tuple[int, ...]:
        raise NotImplementedError

    def __getitem__(self, index: Any) -> Self:
        """Pick members of a batch."""
        shape = self._batch_shape
        if not shape:
            raise TypeError(f"This {type(self).__name__} is not a batch, so it has no members.")
        index = index if isinstance(index, tuple) else (index,)
        index = tuple(np.asarray(i) if isinstance(i, list) else i for i in index)
        if not any(isinstance(i, jax.core.Tracer) for i in index):
            np.broadcast_to(False, shape)[index]  # raises where JAX would clamp the index
        return jax.tree.map(lambda a: a[index + (slice(None),) * (a.ndim - len(shape))], self)


@partial(jax.jit, static_argnames=("function", "dtype", "depth"))
def per_member(function: Callable[..., Any], dtype: Any, depth: int, batch: Any, *same: Any) -> Any:
    """Compute `function(member, *same)` in float64 over the `depth` leading axes of `batch`."""

    def mapped(member: Any) -> Any:
        return in_float64(function, dtype, member, *same)

    for _ in range(depth):
        mapped = jax.vmap(mapped)
    return mapped(batch)


def require_one(name: str, value: Any, kind: type, function: str) -> None:
    """Raise unless `value` is a single, unbatched instance of `kind`."""
    if not isinstance(value, kind):
        part = kind.__name__.lower()
        hint = f" Pass its .{part}." if hasattr(value, part) else ""
        raise TypeError(
            f"{name} must be a jaxblr.{kind.__name__}, got {type(value).__name__}.{hint}"
        )
    assert isinstance(value, Batchable)
    if value._batch_shape:
        raise ValueError(
            f"{name} is a batch of shape {value._batch_shape}, but {function} takes one. "
            f"Use jax.vmap(blr.{function}), or pick a member with {name}[i]."
        )
