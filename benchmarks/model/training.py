"""Time derivatives and loops against the textbook formulas under the same transformations.

python -m benchmarks.model.training [--rounds N]
"""

import math
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import cho_solve, solve_triangular

import jaxblr as blr

from .. import baselines
from ..timing import compiled, contest, main
from .fit import SCALE, SIGMA, Case, data


def against(work, ours, theirs, args, target, rounds, tolerance=2e-3, name="textbook"):
    """A row for two functions of the same arguments, which must agree."""
    a, b = compiled(ours, *args), compiled(theirs, *args)
    for found, expected in zip(*map(jax.tree.leaves, (a.call(), b.call())), strict=True):
        assert np.linalg.norm(found - expected) <= tolerance * np.linalg.norm(expected), work
    row = contest(work, a, name, b.call, target, rounds)
    return row | {"compile s": f"{a.seconds:.2f} ({b.seconds:.2f})"}


def in_pieces(function, size, d):
    """`vmap`, but in pieces on jax 0.10, where a large batch of LAPACK calls can deadlock."""
    piece = max(1, 199_999 // d**3)
    if jax.__version_info__ >= (0, 11, 2) or size <= piece:
        return jax.vmap(function)
    return lambda *args: jax.lax.map(lambda a: function(*a), args, batch_size=piece)


def meta_learning(tasks, d, target, rounds):
    X, y, _ = data(Case((tasks, 30, d)), "float32")
    root = SCALE * jnp.eye(d) + 0.1 * jax.random.normal(jax.random.key(1), (d, d))
    args = [jnp.asarray(a, "float32") for a in (X, root, jnp.full(d, 0.1), SIGMA, y)]

    def ours(X, root, mean, sigma, y):
        prior = blr.Prior.from_cov(mean, root @ root.T)

        def task(X, y):
            post = blr.fit(X[:20], y[:20], prior, sigma)
            return blr.predict(post, X[20:]).log_prob(y[20:]).sum()

        return jax.vmap(task)(X, y).mean()

    def textbook(X, root, mean, sigma, y):
        precision = jnp.linalg.inv(root @ root.T)

        def task(X, y):
            L = jnp.linalg.cholesky(precision + X[:20].T @ X[:20] / sigma**2)
            w = cho_solve((L, True), precision @ mean + y[:20] @ X[:20] / sigma**2)
            variance = (solve_triangular(L, X[20:].T, lower=True) ** 2).sum(0) + sigma**2
            return jax.scipy.stats.norm.logpdf(y[20:], X[20:] @ w, jnp.sqrt(variance)).sum()

        return in_pieces(task, tasks, d)(X, y).mean()

    step = partial(jax.value_and_grad, argnums=(0, 1, 2, 3))
    work = f"meta-learning step, {tasks:,} tasks, D = {d}"
    return against(work, step(ours), step(textbook), args, target, rounds)


def evidence_gradient(shape, target, rounds, dtype="float32"):
    args = data(Case(shape), dtype)[:2]
    ours = lambda X, y: blr.log_evidence(X, y, blr.Prior(0.0, SCALE), SIGMA)
    textbook = lambda X, y: baselines.textbook_evidence(X, y, SCALE, SIGMA)
    ours, textbook = (jax.value_and_grad(f, (0, 1)) for f in (ours, textbook))
    work = f"evidence and its gradient in X and y, {Case(shape)}"
    theirs = in_pieces(textbook, shape[0], shape[2])
    return against(work, jax.vmap(ours), theirs, args, target, rounds, tolerance=2e-2)


def arms(count, d, target, rounds, steps=200):
    """Thompson sampling with forgetting. Both sides pull the same arms, so that they can agree."""
    X, y, _ = data(Case((1, steps, d)), "float32")
    turns = jax.random.split(jax.random.key(0), steps), X[0], y[0], jnp.arange(steps) % count
    empty = jax.vmap(blr.summarize)(jnp.zeros((count, 0, d), "f4"), jnp.zeros((count, 0), "f4"))
    condition = jax.vmap(lambda s: blr.condition(s, blr.Prior(0.0, SCALE), SIGMA))

    def ours(summaries, turn):
        key, x, reward, arm = turn
        draws = jax.vmap(blr.sample)(jax.random.split(key, count), condition(summaries))
        summaries = jax.vmap(blr.discount, (0, None))(summaries, 0.99)
        merged = blr.merge(summaries[arm], blr.summarize(x[None], reward[None]))
        return jax.tree.map(lambda a, b: a.at[arm].set(b), summaries, merged), draws @ x

    def textbook(sums, turn):
        key, x, reward, arm = turn

        def draw(key, G, b):
            L = jnp.linalg.cholesky(G / SIGMA**2 + jnp.eye(d, dtype="f4") / SCALE**2)
            z = solve_triangular(L, b / SIGMA**2, lower=True) + jax.random.normal(key, (d,), "f4")
            return solve_triangular(L.T, z)

        draws, (G, b) = jax.vmap(draw)(jax.random.split(key, count), *sums), sums
        sums = (0.99 * G).at[arm].add(jnp.outer(x, x)), (0.99 * b).at[arm].add(reward * x)
        return sums, draws @ x

    zeros = jnp.zeros((count, d, d), "f4"), jnp.zeros((count, d), "f4")
    scanned = lambda step, start: lambda turns: jax.lax.scan(step, start, turns)[1]
    work = f"{steps} steps of a scan over {count:,} arms, D = {d}"
    return against(work, scanned(ours, empty), scanned(textbook, zeros), [turns], target, rounds)


def few_rows(n, d, targets, rounds):
    X, y = (a[0] for a in data(Case((1, n + 50, d)), "float64")[:2])
    args = X[:n], y[:n], jnp.float64(SCALE), jnp.float64(SIGMA), X[n:]

    def factor(X, scale, sigma):
        return jnp.linalg.cholesky(scale**2 * (X @ X.T) + sigma**2 * jnp.eye(n))

    def evidence(X, y, scale, sigma, _):
        L = factor(X, scale, sigma)
        z = solve_triangular(L, y, lower=True)
        return -(z @ z + n * math.log(2 * math.pi)) / 2 - jnp.log(L.diagonal()).sum()

    def prediction(X, y, scale, sigma, new):
        L = factor(X, scale, sigma)
        V = solve_triangular(L, scale**2 * (X @ new.T), lower=True)
        variance = scale**2 * (new * new).sum(1) - (V * V).sum(0) + sigma**2
        return solve_triangular(L, y, lower=True) @ V, jnp.sqrt(variance)

    def our_evidence(X, y, scale, sigma, _):
        return blr.log_evidence(X, y, blr.Prior(0.0, scale), sigma)

    def our_prediction(X, y, scale, sigma, new):
        pred = blr.predict(blr.fit(X, y, blr.Prior(0.0, scale), sigma), new)
        return pred.mean, pred.std

    both = partial(jax.value_and_grad, argnums=(0, 1, 2, 3))
    jobs = {
        "evidence and its gradient": (both(our_evidence), both(evidence)),
        "fit and predict 50 rows": (our_prediction, prediction),
    }
    for (job, pair), target in zip(jobs.items(), targets):
        work = f"{job}, {n} × {d:,}, float64"
        yield against(work, *pair, args, target, rounds, 1e-8, "N × N form")


def rows(rounds):
    for tasks, d, target in (128, 8, 2), (128, 32, 1.5), (63, 8, 0), (5, 8, 0), (1000, 17, 0):
        yield meta_learning(tasks, d, target, rounds)
    for shape, target in [((20_000, 32, 4), 4), ((500, 256, 32), 1.5), ((1, 4096, 128), 1)]:
        yield evidence_gradient(shape, target, rounds)
    for shape in (63, 32, 4), (5000, 50, 9), (1000, 100, 17), (1, 4000, 65):
        yield evidence_gradient(shape, 0, rounds)
    for count, d, target in [(100, 8, 2), (7, 8, 1), (100, 17, 0)]:
        yield arms(count, d, target, rounds)
    yield from few_rows(100, 2000, (0.7, 0.8), rounds)
    yield from few_rows(30, 300, (0, 0), rounds)


if __name__ == "__main__":
    main(rows)
