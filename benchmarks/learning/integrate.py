"""Time the integrated posterior against `integrate=False` and NUTS, and compare it with NUTS's.

python -m benchmarks.learning.integrate
"""

from functools import partial

import jax
import numpy as np
import pandas as pd

import jaxblr as blr

from ..batch.scale import long_table
from ..model.fit import Case, data
from ..timing import begin, race, table
from . import hierarchies


def pooled(X, y, ids, weights, sigma=None):
    """The means and SDs of each group, a new group and the population's mean."""
    columns = {"g": ids, "y": y, "w": weights} | {f"x{j}": x for j, x in enumerate(X.T)}
    rows, x = pd.DataFrame(columns), list(columns)[3:]
    options = {"intercept": False, "weights": "w", "sigma_y": sigma}
    fit = blr.fit_groups(rows, y="y", x=x, by="g", **options)
    new = pd.DataFrame(np.eye(len(x)), columns=x).assign(g=ids.max() + 1, w=1.0)
    unseen = fit.predict(new).drop(columns="std").rename(columns={"latent_std": "std"})
    parts = pd.concat([fit.coefficients(), unseen, fit.population()])
    return [parts[name].to_numpy().reshape(-1, len(x)) for name in ("mean", "std")]


def alone(X, y, sigma=None, ard=False):
    mode = "ard" if ard else "shared"
    post = blr.learn(X, y, sigma_y=sigma, scale_mode=mode).posterior
    return post.mean, post.std


# For each case: our function, the same model for NUTS, and the arguments of both.
SMALL = {
    "6 rows × 12": (alone, hierarchies.one_data_set, hierarchies.small_data_set(6, 12)),
    "15 rows × 4": (alone, hierarchies.one_data_set, hierarchies.small_data_set(15, 4)),
    "ARD, 20 rows × 5": (
        alone,
        hierarchies.one_data_set,
        (*hierarchies.small_data_set(20, 5), None, True),
    ),
    "8 groups of 4 rows": (pooled, hierarchies.groups, hierarchies.small_groups(8, 4)),
    "eight schools": (pooled, hierarchies.groups, (*hierarchies.EIGHT_SCHOOLS, 1.0)),
}


def errors(moments, draws):
    """The largest error of a mean in SDs, and the largest relative error of an SD."""
    (mean, std), sd = moments, draws.std(0)
    return np.max(abs(mean - draws.mean(0)) / sd), np.max(abs(std / sd - 1))


def against_nuts(name):
    ours, model, args = SMALL[name]
    sample, keys = hierarchies.sampler(model, *args), jax.random.split(jax.random.key(0), 5)
    mean, sd = errors(ours(*args), np.concatenate(list(map(sample, keys))))
    calls = lambda: jax.block_until_ready(ours(*args)), lambda: sample(keys[0]).block_until_ready()
    a, b = race(dict(enumerate(calls)), 3).values()
    row = {"case": name, "error of a mean": f"{mean:.2f} SD", "error of an SD": f"{sd:.0%}"}
    return row | {"ms": f"{a:.2f}", "× one chain of 4,000 draws": f"{b / a:,.0f}"}


def jobs():
    """Each job, with the most times that integrating may multiply its cost."""
    for mode, most in ("shared", 3), ("ard", 10):
        for shape in (1, 200, 7), (1, 2000, 100), (20_000, 32, 4), (2000, 40, 12):
            X, y = map(np.array, data(Case(shape), "float64")[:2])
            learn = partial(blr.learn_batch, X, y) if len(X) > 1 else partial(blr.learn, X[0], y[0])
            yield f"learn, {mode}, {Case(shape)}", partial(learn, scale_mode=mode), most
    for n, d in (12, 16), (40, 50):
        X, y = (np.array(a[0]) for a in data(Case((1, n, d)), "float64")[:2])
        yield f"learn, ard, {n} × {d}", partial(blr.learn, X, y, scale_mode="ard"), 10
    for n, count in (2000, 2), (2000, 3), (2000, 6), (70, 6):
        X, y = (np.array(a[0]) for a in data(Case((1, n, 60)), "float64")[:2])
        learn = partial(blr.learn, X, y, blocks=np.arange(60) % count)
        yield f"learn, {count} blocks, {n:,} × 60", learn, 10
    for groups in 10, 200, 20_000:
        rows = long_table(groups, 10)
        X = np.column_stack([rows.x**0, rows.x])
        pool = partial(blr.learn_pooled, blr.summarize_groups(X, rows.y, rows.g, groups))
        fit = partial(blr.fit_groups, rows, y="y", x="x", by="g")
        for name, job in ("learn_pooled", pool), ("fit_groups", fit):
            yield f"{name}, {groups:,} groups", job, 10


def cost(name, job, most):
    calls = (partial(lambda o: jax.block_until_ready(job(integrate=o)), o) for o in (False, True))
    plain, ms = race(dict(enumerate(calls)), 5, settle=0.05).values()
    verdict = f"{most} {'met' if ms <= most * plain else 'MISSED'}"
    return {"job": name, "ms": f"{ms:.3g}", "÷ plain": f"{ms / plain:.1f}", "at most": verdict}


if __name__ == "__main__":
    begin()
    print(table([cost(*job) for job in jobs()]), end="\n\n", flush=True)
    print(table(list(map(against_nuts, SMALL))))
