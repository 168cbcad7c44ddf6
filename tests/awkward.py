"""Seeded awkward problems, and how each method fares on them against high-precision arithmetic.

python -m tests.awkward [number of problems]
"""

import itertools
import math
import sys
import warnings
from collections import Counter, defaultdict
from functools import partial
from types import SimpleNamespace

import jax
import numpy as np
from scipy import linalg

import jaxblr as blr
from benchmarks.timing import table

from . import oracle

KINDS = list(itertools.product([2, 5, 10], ["float32", "float64"], ["known", "unknown"]))


def problem(seed, d, dtype, noise, rows=None):
    """X, y, weights, and the prior mean, prior scale, sigma_y and noise_dof."""
    rng = np.random.default_rng([seed, d, dtype == "float32", noise == "known"])
    sometimes = lambda share: rng.uniform() < share
    powers = lambda limit, size=None: 10 ** rng.uniform(-limit, limit, size)
    rows = rows or max(40, 3 * d // 2)  # fewer are masked
    X = rng.normal(size=(rows, d))
    if sometimes(0.5):
        spectrum = np.logspace(0, -rng.uniform(0, 12), rank := min(rows, d))
        rotation = np.linalg.qr(rng.normal(size=(rank, rank)))[0]
        X = X * spectrum @ rotation if rank == d else rotation * spectrum @ X
    if sometimes(0.3):
        X[:, 0], X[:, 1 % d] = 1, X[:, 1 % d] + 10 ** rng.uniform(0, 9)
    if sometimes(0.15):
        X[:, -1] = X[:, rng.integers(max(d - 1, 1))]
    if sometimes(0.15):
        X[:, rng.integers(d)] = 0
    units = powers(12, d) if sometimes(0.4) else np.ones(d)
    size = powers(6) if sometimes(0.4) else 1.0
    weights = powers(rng.uniform(0, 8), rows) if sometimes(0.3) else np.ones(rows)
    weights[rng.integers(rows + 1 if sometimes(0.6) else min(d, rows) + 2) :] = 0

    w, sigma = size * rng.normal(size=d) / units, size * 10 ** rng.uniform(-4, 1)
    y = X * units @ w + sigma * rng.normal(size=rows) / np.sqrt(np.where(weights, weights, 1))
    scale = size * powers(3) / (units if sometimes(0.8) else np.ones(d))
    mean = w * (1 + rng.normal(size=d)) * sometimes(0.3)
    if sometimes(0.4):
        scale[rng.uniform(size=d) < rng.uniform()] = np.inf
    if sometimes(0.2):
        j = rng.integers(d)
        scale[j], mean[j] = 0, w[j]
    dof = None if noise == "known" else rng.choice([0, 0.5, 3, 1e6])
    return jax.tree.map(
        lambda a: np.asarray(a, dtype), (X * units, y, weights, mean, scale, sigma, dof)
    )


def by_fit(X, y, weights, mean, scale, sigma, dof):
    return blr.fit(X, y, blr.Prior(mean, scale), sigma, noise_dof=dof, weights=weights)


def by_summaries(X, y, weights, mean, scale, sigma, dof):
    halves = (blr.summarize(X[i::2], y[i::2], weights=weights[i::2]) for i in range(2))
    return blr.condition(blr.merge(*halves), blr.Prior(mean, scale), sigma, noise_dof=dof)


def by_updates(X, y, weights, mean, scale, sigma, dof):
    start = blr.init(X.shape[1], blr.Prior(mean, scale), sigma, noise_dof=dof)
    step = lambda post, row: (blr.update(post, *row[:2], weights=row[2]), None)
    return jax.lax.scan(step, start, (X[:, None], y[:, None], weights[:, None]))[0]


def in_the_dtype(qr, X, y, weights, mean, scale, sigma, dof):
    """Householder QR, or the textbook's Gram matrix and Cholesky factor."""
    flat, live = np.isinf(scale), weights > 0
    unit, root = np.where(flat, 1, scale), np.sqrt(weights[live]) / sigma
    A = np.vstack([root[:, None] * X[live] * unit, np.diag(~flat)])
    b = np.append(root * (y[live] - X[live] @ mean), 0 * mean)
    if qr:
        Q, R = linalg.qr(A, mode="economic")
        z = Q.T @ b
        rss = np.sum((b - Q @ z) ** 2)
    else:
        R = linalg.cholesky(A.T @ A)
        z = linalg.solve_triangular(R, A.T @ b, trans="T")
        rss = b @ b - z @ z
    S = unit[:, None] * linalg.solve_triangular(R, np.eye(len(R), dtype=R.dtype))
    free, rss, ratio = int(live.sum() - flat.sum()), float(rss), 1
    evidence = (
        np.log(root).sum() - np.log(abs(R.diagonal())).sum() - free * math.log(2 * math.pi) / 2
    )
    if dof is None:
        evidence -= rss / 2
    else:
        nu = float(dof)
        ratio = (nu + rss) / (nu + free)
        tail = math.lgamma((nu + free) / 2) - (nu + free) / 2 * math.log((nu + rss) / 2)
        evidence += tail + (nu and nu / 2 * math.log(nu / 2) - math.lgamma(nu / 2))
    sd = np.linalg.norm(S.astype(float), axis=1) * np.sqrt(ratio)
    return SimpleNamespace(mean=mean + S @ z, scale=sd, log_evidence=evidence)


def truth(X, y, weights, mean, scale, sigma, dof):
    return oracle.fit(X, y, weights, mean, oracle.diagonal(scale), sigma, dof)


def verdict(found, expected):
    if not np.isfinite(found.log_evidence + found.mean.sum() + found.scale.sum()):
        return "flagged"
    return "right" if oracle.agrees(found, expected) else "wrong"


def baseline(qr, arguments, expected):
    """An exception or a NaN counts as a flag."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return verdict(in_the_dtype(qr, *arguments), expected)
    except (ValueError, ZeroDivisionError):
        return "flagged"


def survey(kind, count, routes):
    """The verdicts of each method on `count` problems of one kind."""
    problems = [problem(seed, *kind) for seed in range(count)]
    truths = [truth(*arguments) for arguments in problems]
    verdicts = {
        name: list(map(partial(baseline, name == "Householder QR"), problems, truths))
        for name in ("Householder QR", "textbook")
    }
    for route in routes:
        with jax.enable_x64(kind[1] == "float64"):
            posts = jax.jit(jax.vmap(route))(*jax.tree.map(lambda *a: np.stack(a), *problems))
            parts = jax.device_get((posts.status, posts.mean, posts.scale, posts.log_evidence))
        found = [
            SimpleNamespace(status=s, mean=m, scale=d, log_evidence=e) for s, m, d, e in zip(*parts)
        ]
        verdicts[route.__name__] = [
            "flagged" if post.status else verdict(post, expected).replace("flagged", "wrong")
            for post, expected in zip(found, truths)
        ]
    return {name: np.array(found) for name, found in verdicts.items()}, truths


def main(total=10_000):
    counts = defaultdict(Counter)
    for kind in KINDS:
        verdicts, truths = survey(kind, math.ceil(int(total) / len(KINDS)), [by_fit])
        solved = verdicts["Householder QR"] == "right"
        for name, found in verdicts.items():
            counts[kind[1], name].update(
                found.tolist(), solved=solved.sum(), improper=truths.count(None)
            )
            counts[kind[1], name].update(needless=(solved & (found == "flagged")).sum())
            if name.startswith("by_") and (found == "wrong").any():
                print("wrong:", name, kind, np.flatnonzero(found == "wrong"), file=sys.stderr)
    rows = [
        {"dtype": dtype, "method": name.removeprefix("by_")}
        | {key: f"{n[key]:,}" for key in ("right", "flagged", "improper", "wrong")}
        | {"flagged, though QR solves it": f"{n['needless'] / n['solved']:.2%}"}
        for (dtype, name), n in counts.items()
    ]
    print(table(rows))


if __name__ == "__main__":
    main(*sys.argv[1:])
