"""Time the functions for host batches and tables, and measure their memory on 4 GB of data.

python -m benchmarks.batch.scale [--rounds N]
"""

import itertools
import multiprocessing
import shutil
import subprocess
import tempfile
import time
import warnings
from pathlib import Path

import jax
import numpy as np
import pandas as pd

import jaxblr as blr

from .. import baselines
from ..model.fit import SCALE, SIGMA, Case, data
from ..timing import compiled, contest, first_call, main, row

LME4 = """
suppressMessages(library(lme4))
table <- read.csv(commandArgs(TRUE)[1])
table$g <- factor(table$g)
seconds <- system.time(fit <- suppressWarnings(lmer(y ~ x + (x | g), table)))[["elapsed"]]
cat(seconds, sprintf("%.6f", logLik(fit)))
"""


def host_batch(rounds):
    X, y = map(np.array, data(Case((200_000, 32, 4)), "float64")[:2])
    prior = blr.Prior(0.0, SCALE)
    ours = first_call(lambda: blr.fit_batch(X, y, prior, SIGMA))
    theirs = lambda: baselines.batched_numpy(X, y, SCALE, SIGMA)
    np.testing.assert_allclose(ours.call().log_evidence, theirs()[2])
    return contest("fit_batch, 200,000 × 32 × 4, float64", ours, "NumPy", theirs, 5, rounds)


def long_table(groups, rows=20):
    rng = np.random.default_rng(0)
    g, x = rng.permutation(np.arange(groups * rows) // rows), rng.normal(size=groups * rows)
    w = [2, -1] + rng.normal(size=(groups, 2)) @ [[1, 0.3], [0, 0.5]]
    return pd.DataFrame({"g": g, "x": x, "y": w[g, 0] + w[g, 1] * x + rng.normal(size=len(g))})


def pooled(table):
    groups = blr.fit_groups(table, y="y", x="x", by="g")
    blr.check(groups)
    return groups.log_evidence


def against_statsmodels(rounds):
    from statsmodels.formula.api import mixedlm

    table = long_table(1000)
    ours = first_call(lambda: pooled(table))

    def theirs():
        with warnings.catch_warnings(action="ignore"):
            return mixedlm("y ~ x", table, "~ x", groups="g").fit().llf

    assert -1e-4 < ours.call() - theirs() < 1e-2
    return contest("fit_groups, 1,000 groups × 20", ours, "MixedLM", theirs, 200, min(rounds, 3))


def in_a_new_process(function, *args):
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(function, args)


def _cold(groups):
    table = long_table(groups)
    start = time.perf_counter()
    return pooled(table), time.perf_counter() - start


def against_lme4():
    """One round: lme4 takes over a minute, and we compile afresh in a new process."""
    with tempfile.TemporaryDirectory() as folder:
        long_table(100_000).to_csv(path := Path(folder, "table.csv"), index=False)
        evidence, ours = in_a_new_process(_cold, 100_000)
        printed = subprocess.check_output(["Rscript", "-", path], input=LME4, text=True)
    theirs, peer = map(float, printed.split())
    assert -1e-4 < evidence - peer < 0.1, (evidence, peer)
    return row("fit_groups, 100,000 groups × 20, first call", 1e3 * ours, "lme4", 1e3 * theirs, 5)


def has_lme4():
    probe = ["Rscript", "-e", "library(lme4)"]
    return shutil.which("Rscript") and not subprocess.run(probe, capture_output=True).returncode


def grouped_sums(rounds, n=5_000_000, groups=100_000):
    rng = np.random.default_rng(0)
    columns, ids = rng.normal(size=(5, n)), rng.integers(groups, size=n)
    on_device = jax.device_put((columns[:4].T, columns[4], ids))
    ours = compiled(lambda *args: blr.summarize_groups(*args, groups), *on_device)
    pairs = list(itertools.combinations_with_replacement(columns, 2))
    theirs = lambda: [np.bincount(ids, a * b, groups) for a, b in pairs]
    evidence = blr.condition(ours.call()[7], blr.Prior(0.0, 0.0), 1.0).log_evidence
    np.testing.assert_allclose(
        -2 * evidence, theirs()[-1][7] + np.sum(ids == 7) * np.log(2 * np.pi)
    )
    work = f"summarize_groups, {n:,} rows × 4, {groups:,} groups"
    return contest(work, ours, "bincount", theirs, 1.5, rounds)


def _from_disk(name, folder):
    """Seconds, and the peak bytes beyond the result that are not the file's pages (Linux only)."""
    import threading

    jax.config.update("jax_enable_x64", True)
    X, y = (np.load(Path(folder, f"{part}.npy"), "r") for part in "Xy")
    peak, finished = [0], threading.Event()

    def watch():
        while not finished.wait(0.005):
            status = Path("/proc/self/status").read_text()
            peak.append(1024 * int(status.split("RssAnon:")[1].split()[0]))

    threading.Thread(target=watch).start()
    start = time.perf_counter()
    if name == "fit_batch":
        result = blr.fit_batch(X, y, blr.Prior(0.0, SCALE), SIGMA)
    else:
        result = blr.summarize_stream([(X.reshape(-1, 4), y.ravel())])
    blr.check(result)
    seconds = time.perf_counter() - start
    finished.set()
    return seconds, max(peak) - sum(a.nbytes for a in jax.tree.leaves(result))


def on_disk():
    part = list(map(np.array, data(Case((125_000, 32, 4)), "float64")[:2]))
    with tempfile.TemporaryDirectory() as folder:
        for name, a in zip("Xy", part):
            shape = (25 * len(a), *a.shape[1:])
            file = np.lib.format.open_memmap(Path(folder, f"{name}.npy"), "w+", a.dtype, shape)
            file.reshape(25, *a.shape)[:] = a
        for name in "fit_batch", "summarize_stream":
            seconds, extra = in_a_new_process(_from_disk, name, folder)
            yield row(f"{name}, 4 GB on disk, first call", 1e3 * seconds) | {
                "target": f"1,000 MB {'met' if extra < 1e9 else 'MISSED'}",
                "peak MB": f"{extra / 1e6:.0f}",
            }


def rows(rounds):
    yield host_batch(rounds)
    yield grouped_sums(rounds)
    yield against_statsmodels(rounds)
    if has_lme4():
        yield against_lme4()
    yield from on_disk()


if __name__ == "__main__":
    main(rows)
