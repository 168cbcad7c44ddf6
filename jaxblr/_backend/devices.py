"""Work spread over the devices of a mesh, in one process or in several."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, Shaped

from .._base.pytree import PyTree
from .._base.rows import Rows

S = TypeVar("S")
T = TypeVar("T")


def require_mesh(mesh: object) -> None:
    if mesh is not None and not isinstance(mesh, Mesh):
        raise TypeError(
            f"mesh must be a jax.sharding.Mesh, got {type(mesh).__name__}. "
            'jax.make_mesh((jax.device_count(),), ("batch",)) makes one.'
        )


def spec(mesh: Mesh, split: bool = True) -> PartitionSpec:
    """The first axis over all devices, or a copy on each."""
    return PartitionSpec(mesh.axis_names) if split else PartitionSpec()


def of_rows(X: Shaped[Array, "N D"], mesh: Mesh | None) -> NamedSharding | None:
    """How the rows are split. Under `jit`, only an explicit mesh lets that be seen."""
    if mesh is not None:
        return NamedSharding(mesh, spec(mesh))
    sharding = getattr(jax.typeof(X) if isinstance(X, jax.core.Tracer) else X, "sharding", None)
    if isinstance(sharding, NamedSharding) and len(sharding.spec) and sharding.spec[0]:
        return NamedSharding(sharding.mesh, PartitionSpec(sharding.spec[0]))
    return None


@partial(jax.jit, static_argnums=(0, 2, 3))
def by_device(
    function: Callable[[Rows, S], T], rows: Rows, sharding: NamedSharding, static: S
) -> tuple[T, ...]:
    """`function(rows, static)` for each device's share of the rows, known to all devices."""
    mesh, axes = sharding.mesh, sharding.spec[0]
    count = math.prod(mesh.shape[axis] for axis in jax.tree.leaves(axes))
    if extra := -len(rows.X) % count:
        rows = rows._replace(mask=rows.live())
        rows = jax.tree.map(lambda a: jnp.pad(a, [(0, extra)] + [(0, 0)] * (a.ndim - 1)), rows)

    def share(rows: Rows) -> PyTree:
        # A sum with zeros is an all-gather whose result is known to be the same everywhere.
        mine = jnp.arange(count) == lax.axis_index(axes)
        place = lambda a: jnp.where(mine.reshape(-1, *[1] * a.ndim), a[None], 0)
        return lax.psum(jax.tree.map(place, function(rows, static)), axes)

    explicit = mesh.abstract_mesh.explicit_axes
    rows = jax.reshard(rows, sharding) if explicit else rows
    parts = jax.shard_map(share, mesh=mesh, in_specs=sharding.spec, out_specs=PartitionSpec())(rows)
    return tuple(parts[i] for i in range(count))


def scatter(tree: T, mesh: Mesh | None, split: bool = True) -> T:
    """Send host arrays to the devices. Each process reads only its own devices' parts."""
    if mesh is None:
        return tree
    sharding = NamedSharding(mesh, spec(mesh, split))

    def send(a: Any) -> Any:
        if jax.typeof(a).weak_type:  # a Python number, which must not widen the result
            return a.item() if a.ndim == 0 else a
        return jax.make_array_from_callback(a.shape, sharding, np.asarray(a).__getitem__)

    return jax.tree.map(send, tree)


def gather(tree: T) -> T:
    """Bring arrays to the host, in every process."""

    def fetch(a: jax.Array) -> np.ndarray:
        if isinstance(a, np.ndarray) or a.is_fully_addressable or a.is_fully_replicated:
            return jax.device_get(a)
        return multihost_utils.process_allgather(a, tiled=True)

    return jax.tree.map(fetch, tree)
