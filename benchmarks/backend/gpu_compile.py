"""Compile fits for an H100 without a card, and count their work. Nothing is run, or timed.

make gpu-compile

Traffic is the bytes of every kernel's operands and results, over those of the input. It ignores
caches. It follows the way that well-conditioned data take, so it leaves out the Householder route.
A kernel that reads a slice is charged for the whole array, which overstates the traffic of loops.
"""

import math
import os
import re
from functools import partial

os.environ.update(JAX_PLATFORMS="cpu", JAX_SKIP_CUDA_CONSTRAINTS_CHECK="1")

import jax
import numpy as np
from jax.experimental.topologies import get_topology_desc

import jaxblr as blr

from .. import baselines
from ..timing import table

# The H100 SXM, in the terms of XLA's target description.
DEVICE = {
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "device_memory_size": 85_049_802_752,
    "memory_bandwidth": 3_352_320_000_000,
    "l2_cache_size": 50 * 2**20,
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    "registers_per_block_limit": 2**16,
    "registers_per_core_limit": 2**16,
    "shared_memory_per_block": 48 * 2**10,
    "shared_memory_per_block_optin": 227 * 2**10,
    "shared_memory_per_core": 228 * 2**10,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 2**16 - 1,
    "block_dim_limit_z": 2**16 - 1,
    "cuda_compute_capability": "{ major: 9 }",
}
TARGET = f"""
    platform_name: "CUDA"
    device_description_str: "NVIDIA H100 80GB HBM3"
    runtime_version {{ major: 12 minor: 9 }}
    dnn_version_info {{ major: 9 minor: 22 }}
    gpu_device_info {{ {" ".join(f"{key}: {value}" for key, value in DEVICE.items())} }}
"""
# Each shape with its number of cards, and the most traffic that is sought.
CASES = [
    ((100_000, 32, 4), 1, 2),
    ((2_000, 256, 32), 1, 8),
    ((1, 1_000_000, 32), 1, 7),
    ((16_000, 256, 32), 4, 8),
]
INSTRUCTION = re.compile(
    r"%(?P<name>\S+) = (?P<type>.+?) (?P<op>[a-z-]+)\((?P<args>.*?)\)(?P<rest>.*)"
)
NAME = re.compile(r"%([\w.-]+)")


def compile_for(cards, function, shape):
    devices = get_topology_desc(
        "h100", "cuda", target_config=TARGET, topology=f"1x1x{cards}"
    ).devices
    sharding = jax.NamedSharding(jax.sharding.Mesh(np.array(devices), "cards"), jax.P("cards"))
    X, y = (jax.ShapeDtypeStruct(s, np.float32, sharding=sharding) for s in (shape, shape[:2]))
    return jax.jit(jax.vmap(function)).lower(X, y).compile({"xla_gpu_autotune_level": 0})


def size(text):
    """The bytes of the arrays in a type such as `(f32[8,4]{1,0}, pred[8]{0})`."""
    arrays = re.findall(r"[a-z](\d*)\[(.*?)\]", text)
    return sum(
        int(bits or 8) // 8 * math.prod(map(int, re.findall(r"\d+", dims))) for bits, dims in arrays
    )


def launches(hlo):
    """Each kernel that is launched, as its instruction and the bytes that it reads and writes."""
    computations = {}
    for line in hlo.splitlines():
        if line.endswith("{") and not line.startswith(" ") and NAME.search(line):
            body = computations["ENTRY" if line.startswith("ENTRY") else NAME.search(line)[1]] = []
        elif found := INSTRUCTION.search(line):
            body.append(found)

    def walk(name):
        sizes = {step["name"]: size(step["type"]) for step in computations[name]}
        for step in computations[name]:
            rest = step["rest"].partition("metadata")[0]
            if step["op"] in ("fusion", "custom-call", "copy", "sort"):
                yield step, sum(sizes[a] for a in [step["name"], *NAME.findall(step["args"])])
            elif step["op"] == "while":  # only the loops over doubtful members have no known count
                count = re.search(r"known_trip_count\D*(\d+)", step["rest"])
                inner = NAME.search(rest.partition("body=")[2])[1]
                yield from list(walk(inner)) * (int(count[1]) if count else 0)
            elif step["op"] in ("conditional", "call"):
                branches = [list(walk(n)) for n in NAME.findall(rest) if n in computations]
                yield from min(branches, key=lambda kernels: sum(b for _, b in kernels))

    return list(walk("ENTRY"))


def counts(cards, function, shape):
    program = compile_for(cards, function, shape)
    hlo, memory = program.as_text(), program.memory_analysis()
    kernels, given = launches(hlo), memory.argument_size_in_bytes
    return {
        "kernels": str(len(kernels)),
        "traffic": f"{sum(moved for _, moved in kernels) / given:.1f}",
        "temporaries": f"{memory.temp_size_in_bytes / given:.2f}",
        "collectives": str(
            len(re.findall(r" (?:all-\w+|all-to-all|collective-permute)(?:-start)?\(", hlo))
        ),
    }


def ours(X, y):
    return blr.fit(X, y, blr.Prior(), 1.0)


def main():
    textbook, rows = partial(baselines.one_textbook, scale=1.0, sigma=1.0), []
    for shape, cards, most in CASES:
        mine, theirs = (counts(cards, function, shape) for function in (ours, textbook))
        row = {
            "data sets × rows × features": " × ".join(f"{n:,}" for n in shape),
            "cards": str(cards),
        }
        row |= {key: f"{mine[key]} ({theirs[key]})" for key in mine}
        rows.append(
            row | {"at most": f"{most} {'met' if float(mine['traffic']) <= most else 'MISSED'}"}
        )
    print(f"Counts for float32, with the textbook's in brackets.\n\n{table(rows)}")


if __name__ == "__main__":
    main()
