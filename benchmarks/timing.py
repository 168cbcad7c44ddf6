"""How everything is timed."""

import argparse
import os
import statistics
import sys
import time
from collections.abc import Callable, Iterable
from typing import NamedTuple

import jax
import numpy as np

from jaxblr._backend import library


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


def first_call(function: Callable[[], object]) -> Compiled:
    """For host functions, which compile inside. XLA cannot count their memory."""
    jax.clear_caches()
    call = lambda: jax.block_until_ready(function())
    start = time.perf_counter()
    call()
    return Compiled(call, time.perf_counter() - start, 0, 0)


_SETTLE = 0.15 if jax.default_backend() == "cpu" else 0.02  # seconds of warm-up before each timing


def race(calls: dict[str, Callable[[], object]], rounds: int, settle=_SETTLE) -> dict[str, float]:
    """The median milliseconds of each call. They take turns, so a busy machine slows all alike."""
    times = {name: [] for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            # The last contestant's threads spin for a while, and its data fills the cache.
            start = time.perf_counter()
            while time.perf_counter() - start < settle:
                call()
            start = time.perf_counter()
            call()
            times[name].append(time.perf_counter() - start)
    return {name: 1e3 * statistics.median(values) for name, values in times.items()}


def contest(
    work: str, ours: Compiled, name: str, theirs, target, rounds, times=1
) -> dict[str, str]:
    """A row of a table. The baseline's work is `times` that of one call of `theirs`."""
    ms = race({"ours": ours.call, "theirs": theirs}, rounds)
    return row(work, ms["ours"], name, times * ms["theirs"], target) | {
        "compile s": f"{ours.seconds:.2f}",
        "peak MB": f"{ours.peak / 1e6:.0f}" if ours.peak else "",
    }


def row(work: str, ms: float, name: str = "", theirs: float = 0, target=0) -> dict[str, str]:
    return {
        "work": work,
        "ms": f"{ms:,.0f}" if ms >= 100 else f"{ms:.3g}",
        "baseline": name,
        "× baseline": f"{theirs / ms:.3g}" if name else "",
        "target": f"{target:g} {'met' if theirs / ms >= target else 'MISSED'}" if target else "",
        "compile s": "",
        "peak MB": "",
    }


def command_line(rounds: int) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser()
    parser.add_argument("--rounds", type=int, default=rounds)
    parser.add_argument("--instructions", choices=library.instruction_sets(), help="of our kernels")
    return parser


def begin(instructions: str | None = None) -> None:
    if instructions:
        library.forced(instructions).__enter__()  # for the rest of the process
    jax.config.update("jax_enable_x64", True)
    jax.numpy.linalg.cholesky(np.eye(2)).block_until_ready()  # starting up is no compile time
    device = jax.devices()[0].device_kind
    print(f"jax {jax.__version__}, NumPy {np.__version__}, {device}, {os.cpu_count()} cores\n")


def main(rows: Callable[[int], Iterable[dict[str, str]]]) -> None:
    options, done = command_line(rounds=7).parse_args(), []
    begin(options.instructions)
    for found in rows(options.rounds):
        print(*found.values(), file=sys.stderr, flush=True)
        done.append(found)
    print(table(done))


def table(rows: list[dict[str, str]]) -> str:
    """A Markdown table that also reads well as text."""
    lines = [list(rows[0]), *(list(row.values()) for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines)]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)
