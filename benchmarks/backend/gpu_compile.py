"""Compile fits for an H100 without a card, and count their work. Nothing is run, or timed.

make gpu-compile

Traffic is the bytes of every kernel's operands and results, over those of the input. It ignores
caches. It follows the way that well-conditioned data take, so it leaves out the Householder route,
and every other loop whose length depends on the data, such as a search for the evidence's maximum.
"""

import math
import os
import re

os.environ.update(JAX_PLATFORMS="cpu", JAX_SKIP_CUDA_CONSTRAINTS_CHECK="1")

import jax
import numpy as np
from jax.experimental.topologies import get_topology_desc

from ..timing import table
from .jobs import fits, jobs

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
FITS = (100_000, 32, 4), (2_000, 256, 32), (500, 512, 64), (1, 1_000_000, 64)
MOST_TRAFFIC = 1.5  # in times the textbook's
INSTRUCTION = re.compile(
    r"(?P<root>ROOT )?%(?P<name>\S+) = (?P<type>.+?) (?P<op>[a-z-]+)\((?P<args>.*?)\)(?P<rest>.*)"
)
NAME = re.compile(r"%([\w.-]+)")
SCRATCH = re.compile(r"s8\[\d+\]")  # the workspace that cuBLAS is given, whatever it needs
COLLECTIVE = re.compile(r" (?:all-\w+|all-to-all|collective-permute)(?:-start)?\(")


def compile_for(cards, function, shapes):
    topology = get_topology_desc("h100", "cuda", target_config=TARGET, topology=f"1x1x{cards}")
    mesh = jax.sharding.Mesh(np.array(topology.devices), "cards")
    sharding = jax.NamedSharding(mesh, jax.P("cards"))
    args = (jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=sharding) for a in shapes)
    return jax.jit(function).lower(*args).compile({"xla_gpu_autotune_level": 0})


def size(text):
    """The bytes of the arrays in a type such as `(f32[8,4]{1,0}, pred[8]{0})`."""
    arrays = re.findall(r"[a-z](\d*)\[(.*?)\]", text)
    return sum(
        int(bits or 8) // 8 * math.prod(map(int, re.findall(r"\d+", dims))) for bits, dims in arrays
    )


def parsed(hlo):
    """The instructions of each computation, by their names."""
    computations = {}
    for line in hlo.splitlines():
        if line.endswith("{") and not line.startswith(" ") and NAME.search(line):
            body = computations["ENTRY" if line.startswith("ENTRY") else NAME.search(line)[1]] = {}
        elif found := INSTRUCTION.search(line):
            body[found["name"]] = found
    return computations


def fusion_traffic(body):
    """The bytes that a fused kernel moves. It may read slices, and write them in place."""
    operands = lambda step: NAME.findall(step["args"])

    def read(name):
        total = 0
        for user in (step for step in body.values() if name in operands(step)):
            if user["op"] == "bitcast":
                total += read(user["name"])
            elif user["op"] in ("slice", "dynamic-slice"):
                total += size(user["type"])
            elif user["op"] != "dynamic-update-slice" or name != operands(user)[0]:
                total += size(body[name]["type"])
        return min(total, size(body[name]["type"]))

    def written(step):
        if step["op"] in ("tuple", "bitcast"):
            return sum(written(body[name]) for name in operands(step))
        in_place = step["op"] == "dynamic-update-slice"
        return size((body[operands(step)[1]] if in_place else step)["type"])

    root = next(step for step in body.values() if step["root"])
    return written(root) + sum(read(n) for n, step in body.items() if step["op"] == "parameter")


def launches(computations, name="ENTRY"):
    """Each kernel that is launched, as its instruction and the bytes that it reads and writes."""
    body = computations[name]
    for step in body.values():
        rest = step["rest"].partition("metadata")[0]
        called = [name for name in NAME.findall(rest) if name in computations]
        if step["op"] == "fusion":
            yield step, fusion_traffic(computations[called[0]])
        elif step["op"] in ("custom-call", "copy", "sort"):
            names = step["name"], *NAME.findall(step["args"])
            yield step, sum(size(SCRATCH.sub("", body[name]["type"])) for name in names)
        elif step["op"] == "while":
            count = re.search(r"known_trip_count\D*(\d+)", step["rest"])
            inner = NAME.search(rest.partition("body=")[2])[1]
            yield from list(launches(computations, inner)) * (int(count[1]) if count else 0)
        elif step["op"] in ("conditional", "call"):
            branches = [list(launches(computations, name)) for name in called]
            yield from min(branches, key=lambda kernels: sum(moved for _, moved in kernels))


def counts(cards, function, shapes):
    program = compile_for(cards, function, shapes)
    hlo, memory = program.as_text(), program.memory_analysis()
    kernels, given = list(launches(parsed(hlo))), memory.argument_size_in_bytes
    return {
        "kernels": len(kernels),
        "traffic": round(sum(moved for _, moved in kernels) / given, 1),
        "temporaries": round(memory.temp_size_in_bytes / given, 2),
        "collectives": len(COLLECTIVE.findall(hlo)),
    }


def main():
    rows = []
    on_one_card = [*(fits(*shape) for shape in FITS), *jobs()]
    for job, cards in [*((job, 1) for job in on_one_card), (fits(16_000, 256, 32), 4)]:
        shapes = jax.eval_shape(job.data)
        ours, theirs = (counts(cards, function, shapes) for function in (job.ours, job.textbook))
        ratio = ours["traffic"] / theirs["traffic"]
        row = {"job": job.name, "cards": str(cards)}
        row |= {key: f"{ours[key]} ({theirs[key]})" for key in ours}
        verdict = f"{ratio:.2f} {'met' if ratio <= MOST_TRAFFIC else 'MISSED'}"
        rows.append(row | {f"traffic ÷ the textbook's, at most {MOST_TRAFFIC}": verdict})
    print(f"Counts for float32, with the textbook's in brackets.\n\n{table(rows)}")


if __name__ == "__main__":
    main()
