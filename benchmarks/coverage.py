"""How often 95% intervals cover the truth when the prior and the noise are learned.

python -m benchmarks.coverage [number of simulations]
"""

import sys
from functools import partial

import jax
import numpy as np

import jaxblr as blr

from .timing import table


def covers(intervals, truth):
    lower, upper = map(np.asarray, intervals)
    return np.mean((lower <= truth) & (truth <= upper))


def observed(rng, w, rows):
    """Rows and targets for each vector of weights, with a noise SD of 1."""
    X = rng.normal(size=(*w.shape[:-1], rows, w.shape[-1]))
    return X, (X * w[..., None, :]).sum(-1) + rng.normal(size=X.shape[:-1])


def one_data_set(d, n, sd, mode, integrate, count):
    """The coverage of the weights and of new observations."""
    rng = np.random.default_rng(0)
    w = sd * rng.normal(size=(count, d))
    (X, y), (new, targets) = observed(rng, w, n), observed(rng, w, 4)
    learned = jax.jit(jax.vmap(partial(blr.learn, scale_mode=mode, integrate=integrate)))(X, y)
    pred = jax.vmap(blr.predict)(learned.posterior, new)
    return covers(learned.posterior.interval(), w), covers(pred.interval(), targets)


def groups(g, n, integrate, count):
    """The same for groups with an intercept and a slope, and the coverage of their population."""
    rng = np.random.default_rng(0)
    w = [2, -1] + [1, 0.5] * rng.normal(size=(count, g, 2))
    X, y = observed(rng, w, n + 2)
    y, X[..., 0] = y + (1 - X[..., 0]) * w[..., :1], 1

    def pooled(X, y):
        return blr.learn_pooled(jax.vmap(blr.summarize)(X, y), integrate=integrate)

    learned = jax.jit(jax.vmap(pooled))(X[:, :, :n], y[:, :, :n])
    pred = jax.vmap(jax.vmap(blr.predict))(learned.posterior, X[:, :, n:])
    half = 1.96 * np.sqrt(np.diagonal(learned.mean_cov, 0, 1, 2))
    population = covers((learned.prior.mean - half, learned.prior.mean + half), [2, -1])
    return covers(learned.posterior.interval(), w), covers(pred.interval(), y[..., n:]), population


# Each case, with the least coverage of its weights that `integrate=True` must reach.
CASES = {
    **{
        f"12 features, {n} rows": (partial(one_data_set, 12, n, 1, "shared"), 0.89)
        for n in (6, 12, 20, 40)
    },
    "one weak slope, 47 rows": (partial(one_data_set, 1, 47, 0.15, "shared"), 0.89),
    "ARD, 12 features, 40 rows": (partial(one_data_set, 12, 40, 1, "ard"), 0.88),
    "ARD, 12 weak features, 40 rows": (partial(one_data_set, 12, 40, 0.3, "ard"), 0.88),
    **{
        f"{g} groups of {n} rows": (partial(groups, g, n), 0.9)
        for g, n in [(3, 4), (5, 3), (10, 2), (30, 2)]
    },
}


def main(count=2000):
    rows = []
    for name, (case, _) in CASES.items():
        found = zip(*(case(integrate, int(count)) for integrate in (False, True)))
        cells = [f"{plain:.0%} → {integrated:.0%}" for plain, integrated in found]
        columns = "weights", "new observations", "population"
        rows.append({"plain → integrated": name} | dict(zip(columns, [*cells, ""])))
    print(table(rows))


if __name__ == "__main__":
    main(*sys.argv[1:])
