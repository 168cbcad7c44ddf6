"""Tables for mixed models, and their posterior as one dense Gaussian."""

from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import linalg


def trial(seed=0, n=120, a=6, b=5):
    """A line for each level of two crossed factors, and a factor c that is nested in the first."""
    rng = np.random.default_rng(seed)
    rows = pd.DataFrame({"x": rng.normal(2, 1, n), "z": rng.uniform(0, 6, n)})
    rows = rows.assign(a=np.arange(n) % a, b=rng.integers(b, size=n), c=rng.integers(2, size=n))
    y = 3 + rows.x + np.sin(rows.z) + 0.5 * rng.normal(size=n)
    for level, column in (rows.a, 1), (rows.a, rows.x), (rows.b, 1), (2 * rows.a + rows.c, 1):
        y += column * rng.normal(size=level.max() + 1)[level]
    return rows.assign(y=y, f=np.array(["p", "q", "r"])[rng.integers(3, size=n)], w=1 + rows.c)


class Gaussian(NamedTuple):
    log_evidence: float
    mean: np.ndarray  # of the new rows' mean response
    cov: np.ndarray


def kriging(X, y, K, noise, reml=True):
    """X and the covariance K have the fitted rows first, and then any new ones."""
    n = len(y)
    V, (X, new) = K[:n, :n] + np.diag(noise * np.ones(n)), np.split(X, [n])
    solved = linalg.solve(V, np.column_stack([X, y, K[:n, n:]]), assume_a="pos")
    VX, Vy, VK = np.split(solved, [X.shape[1], X.shape[1] + 1], 1)
    cov = np.linalg.inv(X.T @ VX)
    beta, apart = cov @ VX.T @ y, new - VK.T @ X
    twice = (y - X @ beta) @ Vy[:, 0] + np.linalg.slogdet(2 * np.pi * V)[1]
    evidence = (reml * np.linalg.slogdet(2 * np.pi * cov)[1] - twice) / 2
    rest = K[n:, n:] - K[n:, :n] @ VK + apart @ cov @ apart.T
    return Gaussian(evidence, apart @ beta + VK.T @ y, rest)


def same(rows, *columns):
    """Which pairs of rows are in one group."""
    return np.all([rows[c].to_numpy() == rows[c].to_numpy()[:, None] for c in columns], 0)


def covariance(model, rows):
    """Of the groups' effects on these rows, from the model's table of variances."""
    column = lambda name: np.ones(len(rows)) if name == "intercept" else rows[name].to_numpy()
    table, K = model.variances()[:-1].fillna({"estimate": 0}), 0
    sd = table[table.other.isna()].set_index(["group", "term"]).estimate
    for group, term, other, value in table[["group", "term", "other", "estimate"]].to_numpy():
        if pd.isna(other):
            part = value**2 * np.outer(column(term), column(term))
        else:
            part = (
                value * sd[group, term] * sd[group, other] * np.outer(column(term), column(other))
            )
            part = part + part.T
        K += part * same(rows, *group.split(":"))
    return K
