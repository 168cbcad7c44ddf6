"""Map a function over a batch that lives on the host, one chunk at a time."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple, TypeVar

import jax
import numpy as np
from jax.sharding import Mesh
from tqdm.auto import tqdm

from .._backend import devices, host
from .._backend.padding import bucket
from .._backend.program import Static
from .._base import inputs
from .._base.pytree import PyTree

T = TypeVar("T")


class Plan(NamedTuple):
    """The options that all host functions take."""

    chunk_size: int | None
    progress: bool | None
    mesh: Mesh | None

    def length(self, item_bytes: int, least: int = 1) -> int:
        """How many items to send at once: a multiple of the number of devices."""
        devices.require_mesh(self.mesh)
        # On a CPU a chunk that stays in cache is copied several times faster.
        room = 2**22 if jax.default_backend() == "cpu" else 2**27
        if self.chunk_size is None:
            return self.devices * max(least, room // max(item_bytes, 1))
        return self.rounded(inputs.integer("chunk_size", self.chunk_size, 1))

    @property
    def devices(self) -> int:
        return 1 if self.mesh is None else self.mesh.size

    def rounded(self, n: int) -> int:
        return math.ceil(n / self.devices) * self.devices

    def bar(self, total: int | None, unit: str) -> tqdm:
        """By default it shows on a terminal, once the work has proved long."""
        hidden, delay = (None, 3) if self.progress is None else (not self.progress, 0)
        return tqdm(total=total, unit=f" {unit}", unit_scale=True, disable=hidden, delay=delay)


def nbytes(tree: PyTree) -> int:
    return sum(math.prod(a.shape) * a.dtype.itemsize for a in jax.tree.leaves(tree))


def over_batch(
    function: Callable[..., T], each: dict, same: dict, plan: Plan, **static: object
) -> T:
    """`function(**member, **same, **static)` for every member of the arrays in `each`."""
    each = jax.tree.map(_sliceable, each)
    size = len(jax.tree.leaves(each)[0])
    call = partial(_mapped, function, tuple(static.items()))
    if not size:
        return call(None, each, same)[0]
    # Predictions at shared rows are far larger than what is sent for them.
    made = 24 * len(same.get("X_new", ()))
    # A small batch is padded, so that batches of similar sizes share a program.
    length = min(plan.length(nbytes(each) // size + made), plan.rounded(bucket(size)))
    same, results = devices.scatter(same, plan.mesh, split=False), None

    def launch(start: int) -> tuple[int, T]:
        # Every chunk has one shape, so the last overlaps its neighbour or repeats a member.
        start = max(0, min(start, size - length))
        members = (
            slice(start, start + length) if length <= size else np.arange(length).clip(0, size - 1)
        )
        chunk = devices.scatter(jax.tree.map(lambda a: a[members], each), plan.mesh)
        return start, call(plan.mesh, chunk, same)[0]

    with plan.bar(size, "data sets") as bar:
        running = launch(0)
        for done in range(0, size, length):
            start, chunk = running
            if done + length < size:  # the next chunk runs while this one is stored
                running = launch(done + length)
            chunk = devices.gather(host.awaited(chunk, running[1]))
            results = results or allocate(chunk, size)
            for whole, part in zip(jax.tree.leaves(results), jax.tree.leaves(chunk)):
                whole[start : start + length] = part[:size]
            bar.update(min(length, size - done))
    return jax.device_put(results)


def _sliceable(a: jax.Array | np.ndarray) -> np.ndarray:
    return np.asarray(a) if isinstance(a, jax.Array) else a


def allocate(like: T, size: int) -> T:
    """Room for a batch, aligned so that a CPU device can adopt it without a copy."""

    def empty(a: np.ndarray) -> np.ndarray:
        length = size * math.prod(a.shape[1:]) * a.itemsize
        raw = np.empty(length + 64, np.uint8)
        return raw[-raw.ctypes.data % 64 :][:length].view(a.dtype).reshape(size, *a.shape[1:])

    return jax.tree.map(empty, like)


@partial(jax.jit, static_argnums=(0, 1, 2))
def _mapped(
    function: Callable[..., T], static: Static, mesh: Mesh | None, each: dict, same: dict
) -> tuple[T, jax.Array | None]:
    mapped = jax.vmap(lambda each, same: function(**each, **same, **dict(static)), (0, None))
    if mesh is not None:
        specs = devices.spec(mesh), devices.spec(mesh, split=False)
        mapped = jax.shard_map(mapped, mesh=mesh, in_specs=specs, out_specs=specs[0])
    # A chunk of small members is brief, and is faster on the caller's thread, whose cache holds it.
    return mapped(each, same), host.ballast((each, same), len(jax.tree.leaves(each)[0]))
