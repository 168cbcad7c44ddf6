"""How everything is timed."""

import statistics
import time
from collections.abc import Callable
from typing import NamedTuple

import jax


class Compiled(NamedTuple):
    call: Callable[[], object]
    seconds: float  # to trace and compile
    temporary: int  # bytes
    peak: int  # bytes of arguments, results and temporaries


def compiled(function, *args) -> Compiled:
    jax.clear_caches()
    start = time.perf_counter()
    executable = jax.jit(function).lower(*args).compile()
    seconds = time.perf_counter() - start
    memory = executable.memory_analysis()
    temporary = memory.temp_size_in_bytes
    peak = memory.argument_size_in_bytes + memory.output_size_in_bytes + temporary
    return Compiled(lambda: jax.block_until_ready(executable(*args)), seconds, temporary, peak)


def race(calls: dict[str, Callable[[], object]], rounds: int) -> dict[str, float]:
    """The median milliseconds of each call. They take turns, so a busy machine slows all alike."""
    times = {name: [] for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            # The last contestant's threads spin for a while, and its data fills the cache.
            start = time.perf_counter()
            while time.perf_counter() - start < _SETTLE:
                call()
            start = time.perf_counter()
            call()
            times[name].append(time.perf_counter() - start)
    return {name: 1e3 * statistics.median(values) for name, values in times.items()}


_SETTLE = 0.15 if jax.default_backend() == "cpu" else 0.02  # seconds of warm-up before each timing


def table(rows: list[dict[str, str]]) -> str:
    """A Markdown table that also reads well as text."""
    lines = [list(rows[0]), *(list(row.values()) for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines)]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)
