"""The model in 60-digit arithmetic, and the documented tolerances against it."""

from types import SimpleNamespace

import mpmath as mp
import numpy as np

mp.mp.dps = 60


def mpf(a):
    a = np.asarray(a)
    if a.dtype == object:
        return a
    return np.array([mp.mpf(float(entry)) for entry in a.flat], object).reshape(a.shape)


def fit(X, y, mean, scale, sigma, noise_dof=None, weights=None, mask=None):
    """By the normal equations. `scale` holds prior SDs, or is the prior covariance."""
    n, d = np.shape(X)
    weights = np.ones(n) if weights is None else np.asarray(weights)
    live = (weights != 0) & (True if mask is None else np.asarray(mask))
    X, y, weights = mpf(X)[live], mpf(y)[live], mpf(weights)[live]
    mean, scale, sigma = np.broadcast_to(mpf(mean), d), mpf(scale), mpf(sigma).item()
    if scale.ndim < 2:
        scale = np.diag(np.broadcast_to(scale, d) ** 2)
    flat = scale.diagonal() == mp.inf
    C = mp.matrix(np.where(np.diag(flat), 1, scale).tolist())

    precision, residual = weights / sigma**2, y - X @ mean
    G, b = mp.matrix(((X.T * precision) @ X).tolist()), X.T @ (precision * residual)
    A = mp.diag((1 - flat).tolist()) + C * G  # needs no inverse of a singular prior
    cov = np.array((A**-1 * C).tolist(), object)
    rss, free = (precision * residual) @ residual - b @ cov @ b, int(live.sum() - flat.sum())
    evidence = (sum(map(mp.log, precision)) - mp.log(mp.det(A)) - free * mp.log(2 * mp.pi)) / 2
    if noise_dof is None:
        ratio, evidence = 1, evidence - rss / 2
    else:
        nu = mpf(noise_dof).item()
        ratio = (nu + rss) / (nu + free)
        evidence += mp.loggamma((nu + free) / 2) - (nu + free) / 2 * mp.log((nu + rss) / 2)
        evidence += nu / 2 * mp.log(nu / 2) - mp.loggamma(nu / 2) if nu else 0
    return SimpleNamespace(mean=mean + cov @ b, scale_matrix=cov * ratio, log_evidence=evidence)


def derivative(function, order=1):
    """A central difference at 0, with a step that only 60 digits allow."""
    h = mp.mpf(10) ** (-18 if order == 1 else -12)
    if order == 1:
        return float((function(h) - function(-h)) / (2 * h))
    return float((function(h) - 2 * function(0 * h) + function(-h)) / h**2)


def assert_within_tolerances(post, truth):
    mean, evidence = truth.mean.astype(float), float(truth.log_evidence)
    sd = np.sqrt(np.maximum(truth.scale_matrix.diagonal().astype(float), 0))
    ulp = np.spacing(abs(mean).astype(post.mean.dtype))
    error = abs(np.asarray(post.mean, float) - mean)
    assert (error <= np.maximum(0.05 * sd, 4 * ulp)).all(), (error, sd)
    np.testing.assert_allclose(post.scale, sd, rtol=0.01)
    np.testing.assert_allclose(post.log_evidence, evidence, rtol=1e-5, atol=0.05)
