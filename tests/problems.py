"""Problems that several test files use, and the ways to fit one."""

import jax
import numpy as np

import jaxblr as blr

BATCH = 35  # fills several vectors of the native path, and part of another


def ordinary(n, d, outputs=(), batch=(), dtype=float, seed=0):
    rng = np.random.default_rng(seed)
    X, w = rng.normal(size=(*batch, n, d)), rng.normal(size=(d, *outputs))
    return X.astype(dtype), (X @ w + 0.5 * rng.normal(size=(*batch, n, *outputs))).astype(dtype)


def hard(name, n=None):
    """X, y, the prior scale and sigma_y, in float32, where the textbook formulas fail."""
    rng = np.random.default_rng(1)
    powers = lambda x, degree: x[:, None] ** np.arange(degree + 1)
    match name:
        case "years":
            X, scale, sigma = powers(rng.uniform(2015, 2025, n or 200), 1), 1e4, 0.1
            f = X @ [-603, 0.3]
        case "intercept":
            X, scale, sigma = powers(rng.uniform(-1, 1, n or 1000), 1), 100, 0.05
            f = X @ [100, 0.3]
        case "degree 6":
            X, scale, sigma = powers(rng.uniform(0, 10, n or 100), 6), 1, 1
            f = np.cos(X[:, 1])
        case "degree 10":
            X, scale, sigma = powers(rng.uniform(-5, 5, n or 100), 10), 1, 1
            f = np.cos(X[:, 1])
        case "dummies":
            dummies = np.eye(4)[rng.integers(4, size=n or 500)]
            X, scale, sigma = np.insert(dummies, 0, 1, axis=1), 10, 0.01
            f = X @ [5, 1, -2, 3, 0.5]
        case "few rows":
            X, scale, sigma = rng.normal(size=(3, 6)), 10, 0.001
            f = X @ rng.normal(size=6)
            X, f = (np.resize(a, (n or 3, *a.shape[1:])) for a in (X, f))
    y = f + sigma * rng.normal(size=len(f))
    return tuple(np.asarray(a, np.float32) for a in (X, y, scale, sigma))


HARD = "years", "intercept", "degree 6", "degree 10", "dummies", "few rows"


def in_a_batch(X, y, prior, sigma_y, **options):
    """As one of a batch, which the native path vectorises across its members."""
    copies = (jax.numpy.broadcast_to(a, (BATCH, *a.shape)) for a in (X, y))
    return jax.vmap(lambda X, y: blr.fit(X, y, prior, sigma_y, **options))(*copies)[-1]


def by_summaries(X, y, prior, sigma_y, noise_dof=None, **per_row):
    """In two interleaved halves."""

    def half(start):
        options = {name: a[start::2] for name, a in per_row.items()}
        return blr.summarize(X[start::2], y[start::2], **options)

    return blr.condition(blr.merge(half(0), half(1)), prior, sigma_y, noise_dof=noise_dof)


def by_one_summary(X, y, prior, sigma_y, noise_dof=None, **per_row):
    return blr.condition(blr.summarize(X, y, **per_row), prior, sigma_y, noise_dof=noise_dof)


def assert_matches(post, truth, tolerance=1e-9):
    """Compare with the NumPy reference."""
    assert post.status == blr.Status.OK
    np.testing.assert_allclose(post.mean, truth.mean, rtol=tolerance, atol=tolerance)
    np.testing.assert_allclose(post.scale, truth.scale, rtol=tolerance)
    np.testing.assert_allclose(post.log_evidence, truth.log_evidence, tolerance, tolerance)
