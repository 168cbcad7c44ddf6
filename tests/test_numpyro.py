"""The collapsed likelihood against dense distributions."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import pytest
from numpy.testing import assert_allclose
from numpyro.infer.util import log_density
from scipy import stats

import jaxblr as blr
from benchmarks import reference
from jaxblr.numpyro import CollapsedLinear

from . import exact
from .problems import ordinary

X, y = ordinary(5, 2, batch=(3,))
MASK = np.arange(5) < np.array([[5], [3], [0]])
WEIGHTS = np.array([1, 2, 0.5, 4, 1])
MEAN, SCALE = np.array([1.0, -2]), np.array([2, 0.5])
RAGGED = np.where(MASK[..., None], X, np.nan), np.where(MASK, y, np.nan)


def dense(group, sigma, mean=MEAN):
    """The mean and covariance of the rows that exist."""
    rows = X[group, MASK[group]]
    return rows @ mean, rows * SCALE**2 @ rows.T + np.diag(sigma**2 / WEIGHTS[MASK[group]])


def likelihood(sigma, prior=None, **options):
    prior = blr.Prior(MEAN, SCALE) if prior is None else prior
    return CollapsedLinear(RAGGED[0], prior, sigma, weights=WEIGHTS, mask=MASK, **options)


def test_log_prob_broadcasts_and_equals_the_dense_student_t(x64):
    sigmas, means = np.array([[0.3], [2.0]]), MEAN + np.arange(3)[:, None]
    distribution = likelihood(sigmas, jax.vmap(blr.Prior, (0, None))(means, SCALE), noise_dof=4)
    assert (distribution.batch_shape, distribution.event_shape) == ((2, 3), (5,))
    found = jax.jit(CollapsedLinear.log_prob)(distribution, RAGGED[1])
    for i, group in np.ndindex(2, 2):
        truth = stats.multivariate_t(*dense(group, sigmas[i, 0], means[group]), df=4)
        assert_allclose(found[i, group], truth.logpdf(y[group, MASK[group]]), rtol=1e-10)
    assert_allclose(found[:, 2], 0, atol=1e-12)


def test_a_plate_of_ragged_groups_has_the_dense_gaussians_density_and_gradient(x64):
    def model():
        sigma = numpyro.sample("sigma", numpyro.distributions.Uniform(0, 1))
        with numpyro.plate("group", 3):
            numpyro.sample("y", likelihood(sigma), obs=RAGGED[1])

    def truth(sigma):
        return sum(
            stats.multivariate_normal(*dense(g, sigma)).logpdf(y[g, MASK[g]]) for g in (0, 1)
        )

    ours = jax.jit(jax.value_and_grad(lambda s: log_density(model, (), {}, {"sigma": s})[0]))
    assert_allclose(ours(0.4), [truth(0.4), (truth(0.4 + 1e-6) - truth(0.4 - 1e-6)) / 2e-6])


def test_log_prob_in_float32_with_little_noise():
    rng = np.random.default_rng(0)
    X, sigma = np.float32(rng.normal(size=(200, 5))), np.float32(1e-3)
    y = np.float32(X @ rng.normal(size=5) + sigma * rng.normal(size=200))
    found = CollapsedLinear(X, blr.Prior(0, 1), sigma).log_prob(y)
    assert found.dtype == np.float32
    assert_allclose(found, float(exact.fit(X, y, 0, 1, sigma).log_evidence), rtol=2e-7)


def assert_drawn_from(draws, mean, cov):
    white = np.linalg.solve(np.linalg.cholesky(cov), (np.asarray(draws) - mean).T)
    assert_allclose(white.mean(1), 0, atol=4 / len(draws) ** 0.5)
    assert_allclose(np.cov(white), np.eye(len(mean)), atol=6 / len(draws) ** 0.5)


def test_draws_of_data_and_of_weights():
    @jax.jit
    def draw(distribution, key):
        weights = distribution.sample_weights(key, RAGGED[1], (10_000,))
        return distribution.sample(key, (2, 5000)), weights

    data, weights = map(np.asarray, draw(likelihood(0.4), jax.random.PRNGKey(0)))
    assert data.shape == (2, 5000, 3, 5) and weights.shape == (10_000, 3, 2)
    data = data.reshape(-1, 3, 5)
    assert (data[:, ~MASK] == 0).all()
    (means, covs) = zip(dense(0, 0.4), dense(1, 0.4))
    independent = np.block([[covs[0], np.zeros((5, 3))], [np.zeros((3, 5)), covs[1]]])
    assert_drawn_from(data[:, MASK], np.concatenate(means), independent)
    for g in range(3):
        truth = reference.fit(X[g], y[g], MEAN, SCALE, 0.4, weights=WEIGHTS, mask=MASK[g])
        assert_drawn_from(weights[:, g], truth.mean, truth.scale_matrix)


def test_a_plate_expands_a_shared_design():
    def model():
        with numpyro.plate("group", 4):
            return numpyro.sample("y", CollapsedLinear(X[0], blr.Prior(), 1.0))

    assert jax.eval_shape(lambda: numpyro.handlers.seed(model, 0)()).shape == (4, 5)


def test_bad_input():
    prior = blr.Prior()
    for call, error, message in [
        (lambda: CollapsedLinear(X, 1.0, 1.0), TypeError, "jaxblr.Prior"),
        (lambda: CollapsedLinear(y[0], prior, 1.0), ValueError, "one feature"),
        (lambda: CollapsedLinear(X, prior, jnp.ones(5)), ValueError, r"\(5,\) in sigma_y"),
        (lambda: CollapsedLinear(X, prior, 1.0, mask=MASK.T), ValueError, "mask must have shape"),
        (lambda: CollapsedLinear(X, prior, 1.0, noise_dof=True), TypeError, "noise_dof"),
        (lambda: likelihood(1.0).log_prob(y.T), ValueError, "y must have shape"),
    ]:
        with pytest.raises(error, match=message):
            call()


def test_the_adapters_are_optional():
    program = """
import sys, jaxblr
assert not {"flax", "numpyro"} & set(sys.modules)
for name in "flax", "numpyro":
    sys.modules[name] = None
    try:
        __import__(f"jaxblr.{name}")
    except ImportError as error:
        print(error)
"""
    printed = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert "pip install flax" in printed and "pip install numpyro" in printed
