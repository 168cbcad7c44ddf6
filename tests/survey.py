"""Every kind of result on seeded awkward problems: is it right, or at least flagged?

python -m tests.survey [number of problems] [the start of a family's name]

A family turns one of `awkward.problem`'s into arguments, computes with them, and judges the result.
"""

import itertools
import multiprocessing
import pickle
import sys
import tempfile
from collections import Counter, defaultdict
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flint import arb

import jaxblr as blr
from benchmarks.timing import table

from . import awkward, oracle

WINDOW = 16


class Family(NamedTuple):
    compute: Callable  # gives a result that has a status, and what else there is to judge
    judge: Callable  # given those as NumPy values, and then the arguments
    prepare: Callable = lambda rng, *problem: problem


def readings(post):
    return {"mean": post.mean, "scale": post.scale, "log_evidence": post.log_evidence}


def plainly(route):
    def compute(*arguments):
        post = route(*arguments)
        return post, readings(post)

    return compute


def judge_fit(found, *problem):
    return oracle.agrees(found, awkward.truth(*problem))


def truth_with_matrix(name, X, y, weights, mean, root, sigma, dof):
    B = oracle.matrix(root[:, root.any(0)].T)
    prior = oracle.of_penalty(B) if name == "from_precision" else oracle.of_cov(B.transpose() * B)
    return oracle.fit(X, y, weights, mean, prior, sigma, dof)


def with_matrix(name):
    """The family of priors from one constructor. Whole numbers keep a singular matrix exact."""

    def prepare(rng, X, y, weights, mean, scale, sigma, dof):
        d, usable = len(mean), (scale > 0) & (scale < np.inf)
        units = 2 ** np.round(
            np.log2(np.where(usable, scale, sigma / (abs(X).max(0) + (X == 0).all(0))))
        )
        units = units.clip(2.0**-55, 2.0**55)[:, None]  # their squares must fit in float32
        root = np.tril(rng.integers(-1, 2, (d, d)), -1) * (
            rng.uniform(size=(d, d)) < 3 / d
        ) + 2 * np.eye(d)
        root = rng.permutation(root) * (np.arange(d) < rng.choice([d, rng.integers(d) + 1]))
        if name == "from_root":
            root = root * rng.uniform(0.5, 1, (d, d))
        root = root / units if name == "from_precision" else root * units
        return X, y, weights, mean, root.astype(X.dtype), sigma, dof

    def compute(X, y, weights, mean, root, sigma, dof):
        prior = getattr(blr.Prior, name)(
            mean, root if name == "from_root" else (root[:, None] * root).sum(2)
        )
        return blr.fit(X, y, prior, sigma, noise_dof=dof, weights=weights)

    def judge(found, *problem):
        return oracle.agrees(found, truth_with_matrix(name, *problem))

    return Family(plainly(compute), judge, prepare)


def by_gradient(X, y, weights, mean, scale, sigma, dof):
    def evidence(logs, y):
        flat = jnp.isinf(scale)
        scaled = jnp.where(flat, jnp.inf, jnp.where(flat, 1, scale) * jnp.exp(logs[0]))
        post = awkward.by_fit(X, y, weights, mean, scaled, sigma * jnp.exp(logs[1]), dof)
        return post.log_evidence, post

    (logs, dy), post = jax.grad(evidence, (0, 1), has_aux=True)(jnp.zeros(2, y.dtype), y)
    return post, {"logs": logs, "dy": dy}


def judge_gradient(found, X, y, weights, mean, scale, sigma, dof):
    """In the log scale and the log noise, and in y along the gradient that was found."""
    live, h, unit = weights > 0, arb(2) ** -130, arb(float(sigma))
    norm = np.linalg.norm(found.dy.astype(float))
    direction = oracle.matrix(found.dy[live] / (norm or 1)) if live.any() else None

    def evidence(a=0, b=0, c=0):
        moved = oracle.matrix(y[live]) + direction * (c * unit) if live.any() else y
        fit = oracle.fit(
            X, moved, weights, mean, oracle.diagonal(scale, 1 + a), unit * (1 + b), dof
        )
        return fit and fit.log_evidence

    if (here := evidence()) is None:
        return False
    *logs, along = (float((evidence(**{name: h}) - here) / h) for name in "abc")
    # A gradient of 0 has no 1%, so allow that of a residual of 1e-6 noise SDs.
    close = abs(along - norm * sigma) <= 0.01 * abs(along) + 1e-6 * weights.max() ** 0.5
    return close and np.allclose(found.logs, logs, 0.01, 0.05)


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


def by_window(X, y, weights, mean, scale, sigma, dof):
    options = {"window": WINDOW, "noise_dof": dof, "weights": weights[::-1]}
    return blr.rolling(X[::-1], y[::-1], blr.Prior(mean, scale), sigma, **options).posterior[-1]


def judge_window(found, X, y, weights, *rest):
    return judge_fit(found, X[:WINDOW], y[:WINDOW], weights[:WINDOW], *rest)


def for_drift(rng, X, y, weights, mean, scale, sigma, dof):
    scale = np.where(np.isinf(scale), sigma, scale)
    step = scale * 10 ** rng.uniform(-5, 0, len(scale)) * rng.integers(2, size=len(scale))
    return X[:WINDOW], y[:WINDOW], weights[:WINDOW], mean, scale, sigma, step.astype(X.dtype)


def by_rolling_drift(X, y, weights, mean, scale, sigma, step):
    drift = blr.Prior(0.0, step)
    return blr.rolling(X, y, blr.Prior(mean, scale), sigma, drift=drift, weights=weights).posterior[
        -1
    ]


def by_drift(X, y, weights, mean, scale, sigma, step):
    def advance(post, row):
        return blr.update(blr.drift(post, blr.Prior(0.0, step)), *row[:2], weights=row[2]), None

    first = blr.fit(X[:1], y[:1], blr.Prior(mean, scale), sigma, weights=weights[:1])
    return jax.lax.scan(advance, first, (X[1:, None], y[1:, None], weights[1:, None]))[0]


def judge_drift(found, *problem):
    return oracle.agrees(found, oracle.filtered(*problem))


# Each family with its share of the problems.
FAMILIES = {
    "fit": (Family(plainly(awkward.by_fit), judge_fit), 0.30),
    "summaries": (Family(plainly(awkward.by_summaries), judge_fit), 0.12),
    "updates": (Family(plainly(awkward.by_updates), judge_fit), 0.12),
    "from_cov": (with_matrix("from_cov"), 0.08),
    "from_root": (with_matrix("from_root"), 0.08),
    "from_precision": (with_matrix("from_precision"), 0.08),
    "gradients": (Family(by_gradient, judge_gradient), 0.04),
    "learn": (Family(by_learning, judge_learning, for_learning), 0.04),
    "learn_pooled": (Family(by_pooling, judge_pooling, for_pooling), 0.02),
    "rolling window": (Family(plainly(by_window), judge_window), 0.08),
    "rolling drift": (Family(plainly(by_rolling_drift), judge_drift, for_drift), 0.02),
    "drift": (Family(plainly(by_drift), judge_drift, for_drift), 0.02),
}
# The share of each number of features. The oracle's cost grows with its cube.
FEATURES = {1: 0.1, 2: 0.3, 3: 0.25, 5: 0.25, 10: 0.09, 20: 0.009, 50: 0.0009, 200: 0.0001}


def survives_storage(result):
    with tempfile.TemporaryDirectory() as folder:
        blr.save(Path(folder, "result"), result)
        copies = blr.load(Path(folder, "result")), pickle.loads(pickle.dumps(result))
    read = lambda result: readings(getattr(result, "posterior", result))
    np.testing.assert_equal(
        [jax.device_get(read(copy)) for copy in copies], [jax.device_get(read(result))] * 2
    )


def prepared(name, kind, seed):
    return FAMILIES[name][0].prepare(np.random.default_rng(seed), *awkward.problem(seed, *kind))


def verdicts(name, kind, seeds):
    """For each seed, "right", "flagged" or "wrong". Every batch also goes through storage."""
    family, found = FAMILIES[name][0], []
    compute, length = jax.jit(jax.vmap(family.compute)), min(len(seeds), 2000)
    for start in range(0, len(seeds), length):
        problems = [prepared(name, kind, seed) for seed in seeds[start : start + length]]
        with jax.enable_x64(kind[1] == "float64"):
            result, values = compute(*jax.tree.map(lambda *a: np.stack(a), *problems))
            survives_storage(result)
        flagged = np.asarray(result.status).reshape(len(problems), -1).any(1)
        flagged |= ~np.asarray(getattr(result, "converged", True))
        values = jax.device_get(values)
        for i, arguments in enumerate(problems):
            one = SimpleNamespace(**{key: a[i] for key, a in values.items()})
            found += [
                "flagged" if flagged[i] else "right" if family.judge(one, *arguments) else "wrong"
            ]
    return np.array(found)


def run(job):
    name, kind, seeds = job
    found = verdicts(name, kind, seeds)
    if (found == "wrong").any():
        print("wrong:", name, kind, np.array(seeds)[found == "wrong"][:10], file=sys.stderr)
    jax.clear_caches()
    return name, Counter(found.tolist())


def main(total=20_000, only=""):
    """The JAX path compiles for seconds at each kind, so it takes three of them for each family."""
    jobs, counts = [], defaultdict(Counter)
    for i, (name, (_, share)) in enumerate(FAMILIES.items()):
        kinds = list(itertools.product(FEATURES, ["float32", "float64"], ["known", "unknown"]))
        if blr.backend() == "jax":
            kinds = [kinds[4 + (i + 1) % 4], kinds[12 + i % 8], kinds[20 + (i + 2) % 12]]
        whole, first = sum(FEATURES[kind[0]] for kind in kinds), 10**6 * i
        for kind in kinds if name.startswith(only) else ():
            count = int(np.ceil(int(total) * share * FEATURES[kind[0]] / whole))
            jobs.append((name, kind, range(first, first := first + count)))
    with multiprocessing.get_context("spawn").Pool(2) as pool:
        for name, found in pool.imap(run, jobs):
            counts[name] += found
    counts["all"] = sum(counts.values(), Counter())
    columns = lambda n: {key: f"{n[key]:,}" for key in ("right", "flagged", "wrong")}
    print(table([{f"{blr.backend()} path": name, **columns(n)} for name, n in counts.items()]))


if __name__ == "__main__":
    main(*sys.argv[1:])
