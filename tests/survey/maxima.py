"""The maxima that are learned, against a fine scan of the evidence."""

import numpy as np

import jaxblr as blr


def for_learning(rng, *_):
    """Few rows with uneven columns, which is where the evidence has several maxima."""
    n, d = _[0].shape
    X = rng.normal(size=(n, d)) * 10 ** rng.uniform(-2, 2, d)
    y = X @ (rng.normal(size=d) * 10 ** rng.uniform(-3, 1, d)) + rng.normal(size=n)
    weights = 1.0 * (np.arange(n) < rng.integers(min(d + 2, n), n + 1))
    return tuple(a.astype(_[0].dtype) for a in (X, y * 10 ** rng.uniform(-5, 5), weights))


def by_learning(X, y, weights):
    learned = blr.learn(X, y, weights=weights)
    return learned, {"log_evidence": learned.log_evidence}


def profile(squares, z, rss, n):
    """The highest evidence on a fine scan of the ratio of the prior's variance to the noise's."""
    growth = 1 + np.append(0, np.logspace(-12, 12, 2400))[:, None] * squares
    return (
        -(n * np.log(2 * np.pi * np.e * (rss + (z**2 / growth).sum(1)) / n) + np.log(growth).sum(1))
        / 2
    )


def judge_learning(found, X, y, weights):
    X, y = X[weights > 0].astype(float), y[weights > 0].astype(float)
    U, s, _ = np.linalg.svd(X, full_matrices=False)
    best = profile(s**2, y @ U, np.sum((y - U @ (y @ U)) ** 2), len(y)).max()
    return abs(found.log_evidence - best) < 0.01


def for_pooling(rng, X, *_):
    """Twelve groups of very different sizes and spreads, with a slope on raw years."""
    g = np.append(np.arange(12), rng.choice(12, 68, p=rng.dirichlet(np.full(12, 0.3))))
    year, levels = (
        rng.integers(1990, 2021, 80),
        rng.normal(size=12) * 10 ** rng.uniform(-2, 1.5, 12) ** rng.integers(2),
    )
    y = (levels[g] * rng.uniform() + year / 10 + rng.normal(size=80)) * 10 ** rng.uniform(-5, 5)
    return np.c_[np.ones(80), year].astype(X.dtype), y.astype(X.dtype), g


def by_pooling(X, y, g):
    pooled = blr.learn_pooled(blr.summarize_groups(X, y, g, 12), varying=[True, False])
    return pooled, {"log_evidence": pooled.log_evidence}


def judge_pooling(found, X, y, g):
    """REML is the evidence of what the flat columns leave."""
    Q, R = np.linalg.qr(X.astype(float), mode="complete")
    U, s, _ = np.linalg.svd(Q[:, 2:].T @ np.eye(12)[g], full_matrices=False)
    e = y @ Q[:, 2:]
    best = profile(s**2 * (s > 1e-9), e @ U, np.sum((e - U @ (e @ U)) ** 2), 78).max()
    return abs(found.log_evidence - best + np.log(abs(R[0, 0] * R[1, 1]))) < 0.01
