"""Fits of one output under a given prior, their gradients, and filters."""

import jax
import jax.numpy as jnp
import numpy as np
from flint import arb

import jaxblr as blr

from .. import awkward, oracle
from .family import Family, plainly

WINDOW = 16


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
