"""Time `fit` against the float64 textbook formulas over a grid of shapes, and draw the ratios.

python -m benchmarks.sweep FOLDER    # adds this JAX's ratios to FOLDER, and draws all there
"""

import json
import sys
from pathlib import Path

import jax
import matplotlib.pyplot as plt
import numpy as np
from matplotlib.colors import LogNorm

import jaxblr as blr

from . import baselines, fit
from .timing import begin, compiled, race

FEATURES = 1, 4, 8, 16, 64, 256, 1024
ROWS = 4, 32, 256, 8192, 1_000_000


def ratios(n, d):
    """For each dtype. The batch holds about 4 million numbers, in its data and its factors."""
    if n * d > 2**26:
        return [np.nan] * len(fit.DTYPES)
    size = min(max(1, 2**22 // (d * (n + d))), 200_000)
    rng = np.random.default_rng(0)
    X = rng.standard_normal((size, n, d), "float32")
    y = X @ rng.normal(0, fit.SCALE, (size, d, 1)).astype("float32")
    y = (y[..., 0] + rng.normal(0, fit.SIGMA, (size, n))).astype("float32")
    args = {t: fit.arguments(*jax.device_put((X.astype(t), y.astype(t)))) for t in fit.DTYPES}
    calls = {dtype: compiled(fit.ours, *args[dtype]).call for dtype in fit.DTYPES}
    theirs = compiled(baselines.textbook, *args["float64"]).call
    for call in calls.values():
        blr.check(post := call())
        np.testing.assert_allclose(post.log_evidence, theirs()[2], 1e-5, 1e-3)
    ms = race(calls | {"textbook": theirs}, 3, settle=0.03)
    print(size, n, d, {name: round(t, 1) for name, t in ms.items()}, file=sys.stderr, flush=True)
    return [ms["textbook"] / ms[dtype] for dtype in fit.DTYPES]


def draw(folder):
    runs = sorted(folder.glob("*.json"))
    size = 11, 3.1 * len(runs)
    figure, axes = plt.subplots(len(runs), 2, figsize=size, squeeze=False, layout="constrained")
    for path, pair in zip(runs, axes):
        grids = np.moveaxis(json.loads(path.read_text()), -1, 0)
        for ax, dtype, grid in zip(pair, fit.DTYPES, grids):
            ax.imshow(grid, cmap="RdBu", norm=LogNorm(1 / 40, 40), aspect="auto")
            for (i, j), ratio in np.ndenumerate(grid):
                if ratio > 0:
                    ax.text(j, i, f"{ratio:.1f}", ha="center", color="w" if ratio > 8 else "k")
            ax.set_xticks(range(len(FEATURES)), [f"{d:,}" for d in FEATURES])
            ax.set_yticks(range(len(ROWS)), [f"{n:,}" for n in ROWS])
            ax.set(title=f"jax {path.stem}, {dtype}", xlabel="features", ylabel="rows")
    figure.suptitle("Times faster than the textbook formulas in float64")
    figure.savefig(folder / "sweep.png")


if __name__ == "__main__":
    begin()
    (folder := Path(sys.argv[1])).mkdir(parents=True, exist_ok=True)
    found = [[ratios(n, d) for d in FEATURES] for n in ROWS]
    (folder / f"{jax.__version__}.json").write_text(json.dumps(found))
    draw(folder)
