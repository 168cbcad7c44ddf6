"""Time the first call of each job in a fresh process, and the price of a new shape after it.

python -m benchmarks.backend.first_call [--rounds N]

Imports are done before the clock starts, and there is no compilation cache.
"""

import argparse
import json
import os
import resource
import statistics
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax.scipy.linalg import solve_triangular
from sklearn.linear_model import BayesianRidge

import jaxblr as blr
from jaxblr.sklearn import BayesianLinearRegressor

from .. import baselines
from ..timing import race, table

D = 7


def data(*shape):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(*shape, D))
    return X, X @ rng.normal(size=D) + 0.5 * rng.normal(size=shape)


@jax.jit
def _textbook(X, y):
    mean, L, _ = baselines.one_textbook(X, y, 1.0, 0.5)
    return X @ mean, jnp.sqrt((solve_triangular(L, X.T, lower=True) ** 2).sum(0) + 0.25)


def fit(X, y):
    return blr.fit(X, y, blr.Prior(), 0.5)


def predicted(post, X):
    pred = blr.predict(post, X)
    return pred.mean, pred.std


def estimator(X, y):
    return BayesianLinearRegressor().fit(X, y).predict(X, return_std=True)


def groups(X, y, **options):
    rows = pd.DataFrame({"g": np.arange(len(y)) // 10, "x": X[:, 0], "y": y})
    return blr.fit_groups(rows, y="y", x="x", by="g", **options).predict(rows).to_numpy()


def formula(X, y, **options):
    rows = pd.DataFrame({"g": np.arange(len(y)) // 10, "x": X[:, 0], "y": y})
    return blr.fit_table(rows, "y ~ x", **options).predict(rows).to_numpy()


def ard(X, y):
    return blr.learn(X, y, scale_mode="ard")


# Each job with the batch axes of its data, and the most times the textbook's that it may take.
JOBS = {
    "textbook fit and predict": (_textbook, (), 0),
    "eager fit and predict": (lambda X, y: predicted(fit(X, y), X), (), 2),
    "learn": (blr.learn, (), 1),
    "the estimator's fit and predict": (estimator, (), 4),
    "ARD": (ard, (), 10),
    "fit_groups and its predict": (groups, (), 10),
    "jit(vmap(fit))": (jax.jit(jax.vmap(fit)), (100,), 2),
    "fit_batch": (lambda X, y: blr.fit_batch(X, y, blr.Prior(), 0.5), (100,), 2),
    "jit(vmap(learn))": (jax.jit(jax.vmap(blr.learn)), (100,), 1),
    "learn_batch": (blr.learn_batch, (100,), 1),
    "batched ARD": (jax.jit(jax.vmap(ard)), (100,), 10),
    "fit_table and its predict": (formula, (), 4),
    "fit_table with groups, and its predict": (partial(formula, by="g"), (), 20),
    "fit_groups with independent noises": (partial(groups, noise="independent"), (), 1),
    "learn with blocks": (partial(blr.learn, blocks=[0, 0, 0, 1, 1, 2, 2]), (), 1),
}
READS = {
    "std": lambda post: post.std,
    "cov": lambda post: post.cov,
    "interval()": lambda post: post.interval(),
    "printing": repr,
}
LOOPS = {
    "fit and predict": JOBS["eager fit and predict"][0],
    "learn and predict": lambda X, y: predicted(blr.learn(X, y).posterior, X),
    "fit_groups and its predict": groups,
}


def seconds(function, *args):
    start = time.perf_counter()
    jax.block_until_ready(function(*args))
    return time.perf_counter() - start


def maps():
    return len(Path("/proc/self/maps").read_text().splitlines())


def measure(kind, name):
    """One measurement, in this process."""
    if kind == "job":
        job, batch, _ = JOBS[name]
        return seconds(job, *data(*batch, 200))
    if kind == "reads":
        post = blr.fit(*data(200), blr.Prior(), 0.5, noise_dof=3)
        return {name: seconds(read, post) for name, read in READS.items()}
    if kind == "warm":
        X, y = data(200)
        theirs = lambda: BayesianRidge().fit(X, y).predict(X, return_std=True)
        return race({"ours": lambda: estimator(X, y), "theirs": theirs}, 21, settle=0.02)
    (X, y), count = data(5200), int(kind)
    LOOPS[name](X[:200], y[:200])
    megabytes = lambda: resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    before, memory = maps(), megabytes()
    total = sum(seconds(LOOPS[name], X[:n], y[:n]) for n in range(201, 201 + count))
    return total / count, (maps() - before) / count, megabytes() - memory


def fresh(kind, name="", **environment):
    command = [sys.executable, "-m", "benchmarks.backend.first_call", "--measure", kind, name]
    return json.loads(subprocess.check_output(command, env=os.environ | environment))


def main(rounds):
    times = [{name: fresh("job", name) for name in JOBS} for _ in range(rounds)]
    times = {name: statistics.median(one[name] for one in times) for name in JOBS}
    times |= {f"then {name}": t for name, t in fresh("reads").items()}
    unit, limits = times["textbook fit and predict"], {name: job[2] for name, job in JOBS.items()}
    verdict = lambda t, most: f"{most} {'met' if t <= most * unit else 'MISSED'}" if most else ""
    rows = [
        {"first call": name, "s": f"{t:.2f}", "× textbook": f"{t / unit:.2f}"}
        | {"at most": verdict(t, limits.get(name))}
        for name, t in times.items()
    ]
    print(table(rows), end="\n\n")

    runs = [(path, name, 500) for path in ("native", "jax") for name in LOOPS]
    rows = [
        {"new lengths": f"{count:,}, {name}", "path": path, "ms each": f"{1e3 * each:.1f}"}
        | {"× textbook": f"{each / unit:.3f}", "maps each": f"{kept:.2f}", "MB more": f"{mb:.0f}"}
        for path, name, count in [*runs, ("native", "learn and predict", 5000)]
        for each, kept, mb in [fresh(str(count), name, JAXBLR_BACKEND=path)]
    ]
    print(table(rows))
    print(
        "\nWarm estimator: {ours:.2f} ms. BayesianRidge: {theirs:.2f} ms.".format(**fresh("warm"))
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--measure", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    print(json.dumps(measure(*options.measure))) if options.measure else main(options.rounds)
