"""How often intervals cover the truth when the prior and the noise are learned.

python -m benchmarks.learning.coverage [number of simulations]
"""

import sys
from functools import partial

import jax
import numpy as np
from scipy import stats

import jaxblr as blr

from ..timing import table

LEVELS = 0.5, 0.8, 0.95


def covers(intervals, truth):
    lower, upper = map(np.asarray, intervals)
    return np.mean((lower <= truth) & (truth <= upper))


def at_each_level(intervals, truth):
    return [covers(intervals(level), truth) for level in LEVELS]


def observed(rng, w, rows):
    """Rows and targets for each vector of weights, with a noise SD of 1."""
    X = rng.normal(size=(*w.shape[:-1], rows, w.shape[-1]))
    return X, (X * w[..., None, :]).sum(-1) + rng.normal(size=X.shape[:-1])


def one_data_set(d, n, sd, mode, count, real=None, **options):
    """The coverage of the weights and of new observations. Only the `real` first weights count."""
    rng = np.random.default_rng(0)
    w = sd * rng.normal(size=(count, d)) * (np.arange(d) < (real or d))
    (X, y), (new, targets) = observed(rng, w, n), observed(rng, w, 4)
    learned = jax.jit(jax.vmap(partial(blr.learn, scale_mode=mode, **options)))(X, y)
    pred = jax.vmap(blr.predict)(learned.posterior, new)
    weights = lambda level: [end[:, :real] for end in learned.posterior.interval(level)]
    return at_each_level(weights, w[:, :real]), at_each_level(pred.interval, targets)


def population(learned, level):
    """The intervals of the population's mean."""
    dof = np.asarray(1e9 if learned.mean_dof is None else learned.mean_dof, float)
    scale = np.sqrt(np.diagonal(learned.mean_cov, 0, 1, 2) * (1 - 2 / dof))
    return stats.t.interval(level, dof, learned.prior.mean, scale)


def groups(g, n, count, **options):
    """The same for groups with an intercept and a slope, and the coverage of their population."""
    rng = np.random.default_rng(0)
    w = [2, -1] + [1, 0.5] * rng.normal(size=(count, g, 2))
    X, y = observed(rng, w, n + 2)
    y, X[..., 0] = y + (1 - X[..., 0]) * w[..., :1], 1

    def pooled(X, y):
        return blr.learn_pooled(jax.vmap(blr.summarize)(X, y), **options)

    learned = jax.jit(jax.vmap(pooled))(X[:, :, :n], y[:, :, :n])
    pred = jax.vmap(jax.vmap(blr.predict))(learned.posterior, X[:, :, n:])
    return (
        at_each_level(learned.posterior.interval, w),
        at_each_level(pred.interval, y[..., n:]),
        at_each_level(partial(population, learned), [2, -1]),
    )


CASES = {
    **{
        f"12 features, {n} rows": partial(one_data_set, 12, n, 1, "shared") for n in (6, 12, 20, 40)
    },
    "one weak slope, 47 rows": partial(one_data_set, 1, 47, 0.15, "shared"),
    "ARD, 12 features, 40 rows": partial(one_data_set, 12, 40, 1, "ard"),
    "ARD, 12 weak features, 40 rows": partial(one_data_set, 12, 40, 0.3, "ard"),
    "ARD, 12 features, 20 rows": partial(one_data_set, 12, 20, 1, "ard"),
    "ARD, 16 features, 12 rows": partial(one_data_set, 16, 12, 1, "ard"),
    "ARD, the 3 real of 16 features, 12 rows": partial(one_data_set, 16, 12, 3, "ard", real=3),
    **{
        f"{g} groups of {n} rows": partial(groups, g, n)
        for g, n in [(2, 6), (3, 4), (5, 3), (10, 2), (30, 2)]
    },
}


def main(count=2000):
    rows = []
    for name, case in CASES.items():
        found = zip(case(int(count)), case(int(count), integrate=False))
        percent = lambda shares: ", ".join(f"{100 * share:.0f}" for share in shares)
        cells = [f"{percent(default)} ({percent(plain[-1:])})" for default, plain in found]
        columns = "weights", "new observations", "population"
        rows.append({"at 50, 80, 95% (plug-in, 95%)": name} | dict(zip(columns, [*cells, ""])))
    print(table(rows))


if __name__ == "__main__":
    main(*sys.argv[1:])
