"""The JAX path: map a program over a batch in chunks, and redo the members that are in doubt."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from .program import Program, Results, Source, evaluate
from .scalars import unrolled

T = TypeVar("T")
Take = Callable[[Array], Array]  # picks some members of a batched argument

# Doubtful members are redone in pieces of this share of the batch, but not in tiny ones.
_REDO_PIECES, _LEAST_REDONE = 128, 32
# With fewer numbers in a piece, a GPU takes longer to launch its kernels than to run them.
_LEAST_GPU_NUMBERS = 2**21
# A smaller batch would not repay the time that unrolled arithmetic takes to compile.
_LEAST_UNROLLED = 1024
# A CPU factors a chunk on one thread, so several go side by side. Not those of many tiny members,
# whose calls of LAPACK would queue for its lock.
_LANES, _MOST_IN_LANES = 4, 256


# While a program is traced: whether it is for a CPU. Unlike `lax.platform_dependent`, asking this
# traces only the branch that is taken.
for_cpu = jax.make_user_context(True)


def pieces(total: int, most: int) -> tuple[int, int]:
    """The number and the length of the equal pieces, no longer than `most`, that cover `total`."""
    count = max(1, math.ceil(total / max(1, most)))
    return count, math.ceil(total / count)


def _room(cpu: bool) -> int:
    """How many float64 numbers to work on at once: a CPU's cache, or enough to fill a GPU."""
    return 2**19 if cpu else 2**26


def run(*args: Array, program: Program, depth: int, cpu: bool) -> list[Array]:
    """Map the program over the first `depth` axes of the arguments, which broadcast."""
    with for_cpu(cpu):
        return _run(args, program, depth)


def _run(args: Sequence[Array], program: Program, depth: int) -> list[Array]:
    cpu = for_cpu.value
    batch = np.broadcast_shapes(*(a.shape[:depth] for a in args))
    size, outs = math.prod(batch), [t for t in program.outputs for _ in range(t.parts)]
    if size == 0 or not outs:
        return [jnp.zeros(batch + out.shape, out.dtype) for out in outs]

    if any(math.prod(a.shape[:depth]) not in (1, size) for a in args):
        # Nested vmaps over different arguments: loop rather than copy the data along an axis.
        axis = min((i for i in range(depth) if batch[i] > 1), key=batch.__getitem__)

        def layer(i: Array) -> list[Array]:
            parts = [lax.dynamic_index_in_dim(a, i % a.shape[axis], axis, False) for a in args]
            return _run(parts, program, depth - 1)

        return [jnp.moveaxis(r, 0, axis) for r in lax.map(layer, jnp.arange(batch[axis]))]

    batched = [math.prod(a.shape[:depth]) > 1 for a in args]
    # XLA may transpose a whole batch to suit a loop's body, unless each member is a vector.
    shapes = [a.shape[depth:] for a in args]
    flat = [a.reshape((size, math.prod(s)) if b else s) for a, s, b in zip(args, shapes, batched)]

    # Unrolling is for GPUs. On a CPU, tiny fits are the work of the native kernels.
    tiny = not cpu and program.source.operation.tiny
    by_entries = size >= _LEAST_UNROLLED and tiny and program.source.ask(tiny)

    def route(fast: bool, take: Take) -> Results:
        function: Callable[..., Results] = partial(evaluate, program, fast)
        if fast and by_entries:
            function = partial(unrolled, function)
        if size > 1:
            function = jax.vmap(function, [0 if b else None for b in batched])
        members = lambda a, shape: a.reshape(len(a), *shape)
        return function(
            *(members(take(a), s) if b else a for a, s, b in zip(flat, shapes, batched))
        )

    limit = program.source.operation.chunk
    chunk = program.source.ask(limit, _room(cpu)) if limit else size
    at_once, lanes = chunk, 1
    if _shares_work(program, batched):
        at_once = size
    elif program.two_routes and not cpu:
        at_once = 4 * chunk  # a first route needs little memory, and a GPU gains from large chunks
    elif program.two_routes and _LANES <= chunk <= _MOST_IN_LANES and size > chunk:
        at_once, lanes = chunk // _LANES, _LANES
    results, trusted = in_chunks(partial(route, program.two_routes), size, at_once, lanes)
    if program.two_routes:
        doubtful = jnp.logical_not(trusted)
        numbers = sum(t.size for t in (*program.inputs, *program.outputs))
        least = max(_LEAST_REDONE, 0 if cpu else _LEAST_GPU_NUMBERS // numbers)
        most = min(max(size // _REDO_PIECES, least), chunk, _room(cpu) // (4 * numbers))
        results = _redo(lambda take: route(False, take)[0], results, doubtful, most)
    return [r.reshape(batch + out.shape) for r, out in zip(results, outs)]


def _shares_work(program: Program, batched: Sequence[bool]) -> bool:
    if not isinstance(program, Source) or program.operation.shares is None:
        return False
    return program.ask(program.operation.shares, program.arguments.arrays.unflatten(batched))


def in_chunks(route: Callable[[Take], T], size: int, most: int, lanes: int = 1) -> T:
    """The results of `route` for a batch, of which it gets at most `most` members at a time.

    Each step of the loop holds so many `lanes`: chunks that XLA's threads can run side by side.
    """
    count, length = pieces(size, most * lanes)
    length = math.ceil(length / lanes)
    if length == size:
        return route(lambda a: a)

    # The last chunk overlaps its neighbour, since dynamic slices stay in bounds.
    @jax.jit
    def chunk(start: Array) -> T:
        return route(lambda a: lax.dynamic_slice_in_dim(a, start, length))

    def step(i: Array, results: T) -> T:
        for lane in range(lanes):
            start = (i * lanes + lane) * length
            put = partial(lax.dynamic_update_slice_in_dim, start_index=start, axis=0)
            results = jax.tree.map(put, results, chunk(start))
        return results

    shapes = jax.eval_shape(chunk, 0)
    empty = jax.tree.map(lambda s: lax.empty((size, *s.shape[1:]), s.dtype), shapes)
    return lax.fori_loop(0, count, step, empty)


def _redo(
    route: Callable[[Take], list[Array]], results: list[Array], doubtful: Array, most: int
) -> list[Array]:
    """Replace the doubtful members' results, at a cost in proportion to their number."""
    if doubtful.ndim == 0:
        return lax.cond(doubtful, lambda: route(lambda a: a), lambda: results)
    size = len(doubtful)
    _, length = pieces(size, most)
    if length == size:
        # XLA would lift the work out of a loop over one piece, and so do it even if none is due.
        def mended() -> list[Array]:
            redone = route(lambda a: a)
            return [jnp.where(doubtful, new.T, r.T).T for r, new in zip(results, redone)]

        return lax.cond(doubtful.any(), mended, lambda: list(results))
    count = doubtful.sum(dtype=jnp.int32)
    indices = jnp.where(doubtful, jnp.arange(size, dtype=jnp.int32), size)

    def step(i: Array, state: tuple[Array, list[Array]]) -> tuple[Array, list[Array]]:
        # Sorting in here leaves a sound batch with one branch, and a GPU waits for each branch.
        order, results = state
        order = lax.cond(i == 0, lambda: order.sort(stable=False), lambda: order)
        members = lax.dynamic_slice_in_dim(order, i * length, length)
        redone = route(lambda a: a.at[members].get(mode="clip"))
        return order, [r.at[members].set(new, mode="drop") for r, new in zip(results, redone)]

    return lax.fori_loop(0, (count + length - 1) // length, step, (indices, results))[1]
