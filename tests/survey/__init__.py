"""Every kind of result on seeded awkward problems: is it right, or at least flagged?"""

import itertools
import multiprocessing
import pickle
import sys
import tempfile
from collections import Counter, defaultdict
from pathlib import Path
from types import SimpleNamespace

import jax
import numpy as np

import jaxblr as blr
from benchmarks.timing import table

from .. import awkward
from . import fits, integrals, maxima, outputs, tables, wide
from .family import Family, plainly, readings

# Each family with its share of the problems. Its place decides its seeds.
FAMILIES = {
    "fit": (Family(plainly(awkward.by_fit), fits.judge_fit), 0.26),
    "summaries": (Family(plainly(awkward.by_summaries), fits.judge_fit), 0.12),
    "updates": (Family(plainly(awkward.by_updates), fits.judge_fit), 0.12),
    "from_cov": (fits.with_matrix("from_cov"), 0.08),
    "from_root": (fits.with_matrix("from_root"), 0.08),
    "from_precision": (fits.with_matrix("from_precision"), 0.08),
    "gradients": (Family(fits.by_gradient, fits.judge_gradient), 0.04),
    "learn": (Family(maxima.by_learning, maxima.judge_learning, maxima.for_learning), 0.04),
    "learn_pooled": (Family(maxima.by_pooling, maxima.judge_pooling, maxima.for_pooling), 0.02),
    "rolling window": (Family(plainly(fits.by_window), fits.judge_window), 0.08),
    "rolling drift": (
        Family(plainly(fits.by_rolling_drift), fits.judge_drift, fits.for_drift),
        0.02,
    ),
    "drift": (Family(plainly(fits.by_drift), fits.judge_drift, fits.for_drift), 0.02),
    "outputs": (outputs.PLAIN, 0.005),
    "outputs with gaps": (outputs.GAPS, 0.005),
    "outputs with own priors": (outputs.OWN, 0.005),
    "outputs, spectral": (outputs.SPECTRAL, 0.001),
    "outputs, deferred": (outputs.DEFERRED, 0.001),
    "outputs, correlated": (outputs.CORRELATED, 0.005),
    "wide": (wide.FIT, 0.001),
    "integrated scale": (integrals.ONE_SCALE, 0.01),
    "integrated outputs": (integrals.SPECTRAL, 0.0005),
    "integrated ARD": (integrals.ARD, 0.001),
    "integrated blocks": (integrals.BLOCKS, 0.001),
    "integrated groups": (integrals.POOLED, 0.001),
    "table": (tables.PLAIN, 0.002),
    "table by group": (tables.ALONE, 0.0005),
    "table with bars": (tables.BARS, 0.0004),
    "table, crossed": (tables.CROSSED, 0.0003),
    "table, nested": (tables.NESTED, 0.0003),
    "integrated blocks, three": (integrals.THREE_BLOCKS, 0.0005),
    "integrated blocks, four": (integrals.FOUR_BLOCKS, 0.0005),
}


def survives_storage(result):
    with tempfile.TemporaryDirectory() as folder:
        blr.save(Path(folder, "result"), result)
        copies = blr.load(Path(folder, "result")), pickle.loads(pickle.dumps(result))
    read = lambda result: readings(getattr(result, "posterior", result))
    np.testing.assert_equal(
        [jax.device_get(read(copy)) for copy in copies], [jax.device_get(read(result))] * 2
    )


def prepared(name, kind, seed):
    family = FAMILIES[name][0]
    return family.prepare(np.random.default_rng(seed), *family.problem(seed, *kind))


def answers(name, kind, seeds):
    """For each seed, the values and the arguments. Every batch also goes through storage."""
    family = FAMILIES[name][0]
    if not family.batch:
        for seed in seeds:
            arguments = prepared(name, kind, seed)
            yield SimpleNamespace(**family.compute(*arguments)[1]), arguments
        return
    compute = jax.jit(jax.vmap(family.compute))
    batches = -(-len(seeds) // family.batch)
    length = -(-len(seeds) // batches)
    for start in range(0, len(seeds), length):
        problems = [prepared(name, kind, seed) for seed in seeds[start : start + length]]
        full = problems + problems[:1] * (length - len(problems))  # one shape compiles once
        with jax.enable_x64(kind[1] == "float64"):
            result, values = compute(*jax.tree.map(lambda *a: np.stack(a), *full))
            survives_storage(result)
        flagged = np.asarray(result.status).reshape(length, -1).any(1)
        flagged |= ~np.asarray(getattr(result, "converged", True))
        values = {"flagged": flagged} | jax.device_get(values)
        for i, arguments in enumerate(problems):
            yield SimpleNamespace(**{key: a[i] for key, a in values.items()}), arguments


def verdicts(name, kind, seeds):
    """For each seed, "right", "flagged" or "wrong"."""
    judge = FAMILIES[name][0].judge
    return np.array(
        [
            "flagged" if found.flagged else "right" if judge(found, *arguments) else "wrong"
            for found, arguments in answers(name, kind, seeds)
        ]
    )


def run(job):
    name, kind, seeds = job
    found = verdicts(name, kind, seeds)
    if (found == "wrong").any():
        print("wrong:", name, kind, np.array(seeds)[found == "wrong"][:10], file=sys.stderr)
    jax.clear_caches()
    return name, Counter(found.tolist())


def kinds_of(name):
    """The JAX path compiles for seconds at each kind, so it takes few of them."""
    i, family = list(FAMILIES).index(name), FAMILIES[name][0]
    dtypes = ["float32", "float64"] if family.batch else ["float64"]
    kinds = list(itertools.product(family.features, dtypes, ["known", "unknown"]))
    if blr.backend() != "jax":
        return kinds
    if len(family.features) < 8:
        return [kinds[i % len(kinds)]]
    return [kinds[4 + (i + 1) % 4], kinds[12 + i % 8], kinds[20 + (i + 2) % 12]]


def jobs(total, only):
    for i, (name, (family, share)) in enumerate(FAMILIES.items()):
        kinds = kinds_of(name) if name.startswith(only) else []
        whole, first = sum(family.features[kind[0]] for kind in kinds), 10**6 * i
        for kind in kinds:
            count = int(np.ceil(total * share * family.features[kind[0]] / whole))
            yield name, kind, range(first, first := first + count)


def main(total=20_000, only=""):
    counts = defaultdict(Counter)
    with multiprocessing.get_context("spawn").Pool(2) as pool:
        for name, found in pool.imap(run, jobs(int(total), only)):
            counts[name] += found
    counts["all"] = sum(counts.values(), Counter())
    columns = lambda n: {key: f"{n[key]:,}" for key in ("right", "flagged", "wrong")}
    print(table([{f"{blr.backend()} path": name, **columns(n)} for name, n in counts.items()]))
    sys.exit(counts["all"]["wrong"] > 0)
