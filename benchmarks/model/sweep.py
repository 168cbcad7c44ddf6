"""Time `fit` against the fastest baseline in its dtype over a grid of shapes, and draw the ratios.

python -m benchmarks.model.sweep FOLDER    # adds this JAX's ratios to FOLDER, and draws all there
"""

import json
import sys
from pathlib import Path

import jax
import matplotlib.pyplot as plt
import numpy as np
from matplotlib.colors import LogNorm

import jaxblr as blr

from .. import baselines
from ..timing import begin, compiled, race
from . import fit

FEATURES = 1, 3, 8, 13, 17, 33, 65, 256, 1024
ROWS = 4, 33, 255, 8191, 1_000_000
SMALL = 1, 3, 7, 63  # batch sizes, of data sets with 100 rows


def ratios(size, n, d):
    """For each dtype. By default the batch holds about 4 million numbers, in data and factors."""
    size = size or min(max(1, 2**22 // (d * (n + d))), 200_000)
    if size * d * (n + d) > 2**25:
        return [np.nan] * len(fit.DTYPES)
    rng, found = np.random.default_rng(0), []
    X = rng.standard_normal((size, n, d), "float32")
    y = X @ rng.normal(0, fit.SCALE, (size, d, 1)).astype("float32")
    y = (y[..., 0] + rng.normal(0, fit.SIGMA, (size, n))).astype("float32")
    truth = baselines.batched_numpy(X[:2].astype(float), y[:2].astype(float), fit.SCALE, fit.SIGMA)
    for dtype in fit.DTYPES:
        args = fit.arguments(*jax.device_put((X.astype(dtype), y.astype(dtype))))
        calls = {"ours": compiled(fit.ours, *args).call, **fit.rivals(args, with_torch=False)}
        blr.check(post := calls["ours"]())
        np.testing.assert_allclose(np.asarray(post.log_evidence)[:2], truth[2], 1e-5, 1e-3)
        ms = race(calls, 3, settle=0.01)
        print(size, n, d, {k: round(t, 3) for k, t in ms.items()}, file=sys.stderr, flush=True)
        found.append(min(ms["textbook"], ms["NumPy"]) / ms["ours"])
    return found


def draw(folder):
    runs = sorted(folder.glob("*.json"))
    size = 12, 4.5 * len(runs)
    figure, axes = plt.subplots(len(runs), 2, figsize=size, squeeze=False, layout="constrained")
    for path, pair in zip(runs, axes):
        grids = np.moveaxis(json.loads(path.read_text()), -1, 0)
        for ax, dtype, grid in zip(pair, fit.DTYPES, grids):
            ax.imshow(grid, cmap="RdBu", norm=LogNorm(1 / 40, 40), aspect="auto")
            for (i, j), ratio in np.ndenumerate(grid):
                if ratio > 0:
                    ax.text(j, i, f"{ratio:.1f}", ha="center", color="w" if ratio > 8 else "k")
            ax.set_xticks(range(len(FEATURES)), [f"{d:,}" for d in FEATURES])
            labels = [f"many × {n:,}" for n in ROWS] + [f"{size} × 100" for size in SMALL]
            ax.set_yticks(range(len(labels)), labels)
            ax.set(title=f"jax {path.stem}, {dtype}", xlabel="features", ylabel="data sets × rows")
    figure.suptitle("Times faster than the faster of the textbook formulas and NumPy")
    figure.savefig(folder / "sweep.png")


if __name__ == "__main__":
    begin()
    (folder := Path(sys.argv[1])).mkdir(parents=True, exist_ok=True)
    shapes = [(None, n) for n in ROWS] + [(size, 100) for size in SMALL]
    found = [[ratios(*shape, d) for d in FEATURES] for shape in shapes]
    (folder / f"{jax.__version__}.json").write_text(json.dumps(found))
    draw(folder)
