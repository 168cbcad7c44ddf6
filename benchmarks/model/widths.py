"""Time one fit, and the evidence's gradient, from 100 to 2,048 features, and look for cliffs.

python -m benchmarks.model.widths [--rounds N]

A step is the change of the time for each multiply-add, from the width before.
"""

import itertools
from functools import partial

import jax
import numpy as np

import jaxblr as blr

from .. import baselines
from ..timing import compiled, main, race
from . import fit
from .fit import SCALE, SIGMA, Case, data

ROWS = 4096
WIDTHS = 100, 128, 129, 192, 256, 257, 384, 448, 449, 512, 513, 768, 1024, 1025, 1536, 2048
MOST_STEP = 1.3


def values(d, dtype):
    args = fit.arguments(*data(Case((1, ROWS, d)), dtype)[:2])
    ours, others = compiled(fit.ours, *args).call, fit.rivals(args, with_torch=False)
    np.testing.assert_allclose(ours().log_evidence, others["NumPy"]()[2], 0.2)
    return {"ours": ours, **others}


def gradients(d, dtype):
    args = [a[0] for a in data(Case((1, ROWS, d)), dtype)[:2]]
    ours = lambda X, y: blr.log_evidence(X, y, blr.Prior(0.0, SCALE), SIGMA)
    textbook = partial(baselines.textbook_evidence, scale=SCALE, sigma=SIGMA)
    calls = [compiled(jax.value_and_grad(f, (0, 1)), *args).call for f in (ours, textbook)]
    found, expected = (call()[1][0] for call in calls)
    assert np.linalg.norm(found - expected) <= 0.02 * np.linalg.norm(expected)
    return dict(zip(("ours", "textbook"), calls))


def rows(rounds):
    before = {}
    for d in WIDTHS:
        found = {"features": f"{d:,}"}
        for job, dtype in itertools.product((values, gradients), fit.DTYPES):
            ms = race(job(d, dtype), rounds)
            ours, name = ms.pop("ours"), f"{job.__name__}, {dtype}"
            pace = ours / (d * d * (ROWS + d / 3))
            step, before[name] = pace / before.get(name, pace), pace
            cliff = "" if step <= MOST_STEP else " CLIFF"
            found[name] = f"{ours:.3g} ms, × {min(ms.values()) / ours:.2f}, step {step:.2f}{cliff}"
        yield found


if __name__ == "__main__":
    main(rows)
