"""ARD where its scales interact: against quadrature, an independent sampler, and across paths."""

from types import SimpleNamespace

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxblr as blr
from jaxblr._backend import library
from jaxblr._learning.chains.moments import MAX_FEATURES

from ..problems import ordinary
from ..survey import integrals, quadrature
from . import annealing

KINDS = "rivals", "collinear", "wide", "one spare row", "few rows", "plain"


def posterior(X, y, scale=1.0, sigma=None):
    return blr.learn(X, y, blr.Prior(0.0, scale), sigma, scale_mode="ard").posterior


def values(post):
    assert post.status == blr.Status.OK
    return SimpleNamespace(**jax.device_get(integrals.read(post)))


@pytest.mark.parametrize("sigma", [None, 1.0])
@pytest.mark.parametrize("kind", KINDS)
def test_three_weights_are_those_of_quadrature(x64, kind, sigma):
    X, y = annealing.problem(kind, 3, seed=1)
    found = values(posterior(X, y, sigma=sigma))
    arguments = X, y, np.ones(len(y)), np.zeros(3), np.ones(3), sigma
    assert integrals.judge(integrals.relevance, found, *arguments)


@pytest.mark.slow
@pytest.mark.parametrize(
    "kind, d", [*((kind, 5) for kind in KINDS), ("rivals", 8), ("wide", 8), ("collinear", 12)]
)
def test_more_weights_are_those_of_another_sampler(x64, kind, d):
    X, y = annealing.problem(kind, d)
    assert quadrature.agrees(values(posterior(X, y)), annealing.posterior(X, y))


@pytest.mark.parametrize("spare", [1, 2, 3])
def test_a_strong_signal_with_few_spare_rows_is_that_of_quadrature(x64, spare):
    i = np.arange(3 + spare)
    X = np.column_stack([np.sin(i), np.cos(2 * i), np.sin(3 * i + 1)])
    y = X @ [10, -20, 5] + 0.01 * np.cos(7 * i + 1)
    arguments = X, y, np.ones(len(y)), np.zeros(3), np.ones(3), None
    assert integrals.judge(integrals.relevance, values(posterior(X, y)), *arguments)


def test_twin_columns_share_a_strong_signal(x64):
    x, noise = np.random.default_rng(0).normal(size=(2, 30))
    X = np.column_stack([x, x])
    post = posterior(X, 1e6 * x + noise)
    assert post.status == blr.Status.OK and (post.std > 4e5).all()
    assert (abs(post.mean - 5e5) < 0.1 * post.std).all()
    assert_allclose(blr.predict(post, np.ones((1, 2))).latent_std, 1 / np.linalg.norm(x), 0.3)


@pytest.mark.parametrize("kind", ["rivals", "wide", "plain"])
def test_the_order_of_the_columns_does_not_matter(x64, kind):
    X, y = annealing.problem(kind, 5)
    first, other = posterior(X, y), posterior(X[:, ::-1], y)
    assert_allclose([other.mean[::-1], other.std[::-1]], [first.mean, first.std], 1e-6)


def test_many_strong_weights_are_not_taken_for_noise(x64):
    """Were each charged for its size, five spare rows could not repay them."""
    rng = np.random.default_rng(0)
    X, w = rng.normal(size=(35, 30)), 1000 * rng.normal(size=30)
    y = X @ w + rng.normal(size=35)
    post, flat = posterior(X, y), blr.fit(X, y, blr.Prior(0.0, np.inf), 1.0, noise_dof=0.0)
    assert (abs(post.mean - flat.mean) < 0.1 * flat.std).all()
    assert_allclose(post.std, flat.std, 0.1)


@pytest.mark.parametrize("path", [None, pytest.param("jax", marks=pytest.mark.slow)])
def test_an_exact_fit_is_flagged_only_if_it_may_be_chance(x64, path):
    X = np.random.default_rng(0).normal(size=(3, 24, 26))
    X[2, :, 2:] = X[2, :, 1:2] * (np.arange(24) < 1)  # two twins, and rows to spare
    mask = np.arange(24) < np.array([[4], [24], [24]])
    learn = lambda X, mask: blr.learn(X, 3 * X[:, 0], scale_mode="ard", mask=mask).posterior
    with library.forced(path):
        post = jax.jit(jax.vmap(learn))(X, mask)
    assert post.status[0] == blr.Status.ILL_CONDITIONED and post.status[2] == blr.Status.OK
    assert_allclose(post.mean[1:, 0], 3)


def test_too_many_interacting_scales_are_flagged(x64):
    with pytest.warns(RuntimeWarning, match="ILL_CONDITIONED"):
        post = posterior(*ordinary(20, MAX_FEATURES + 1))
    assert np.isfinite(post.mean).all()
    assert posterior(*ordinary(1000, MAX_FEATURES + 1)).status == blr.Status.OK


@pytest.mark.native
@pytest.mark.slow
def test_the_paths_draw_the_same_chains(x64):
    problems = [annealing.problem(kind, 5) for kind in ("rivals", "collinear", "plain") * 2]
    (X, y), scale = map(np.stack, zip(*problems)), np.ones((6, 5))
    scale[3, 0], scale[4, 1], X[4, :, 2], y[5, 0] = np.inf, 0, 0, np.nan

    def run(X, y, scale):
        post = posterior(X, y, scale)
        return post.mean, post.scale, post.sigma_y, post.status

    with library.forced("jax"):
        expected = jax.jit(jax.vmap(run))(X, y, scale)
    for a, b in zip(jax.jit(jax.vmap(run))(X, y, scale), expected):
        assert_allclose(a, b, 1e-6)


@pytest.mark.slow
def test_the_chains_have_the_gradient_of_the_integral(x64):
    X, y = annealing.problem("few rows", 2)
    (dX, dy), h = ordinary(*X.shape, seed=1), 1e-4

    def exact(X, y):
        rows = quadrature.reduced(X, y, np.ones(len(y)), np.zeros(2), 0)
        terms, width, density = integrals.relevance(X, np.arange(2), len(y), None)
        units = np.sqrt(len(y)) * width / np.linalg.norm(X, axis=0)
        truth = quadrature.mixture(rows, units, terms, density, None, np.eye(2))
        return truth.weights @ truth.means

    slopes = jax.jit(jax.jacrev(lambda X, y: posterior(X, y).mean, (0, 1)))(X, y)
    expected = (exact(X + h * dX, y + h * dy) - exact(X - h * dX, y - h * dy)) / (2 * h)
    errors = (slopes[0] * dX).sum((1, 2)) + slopes[1] @ dy - expected
    norms = np.sqrt((slopes[0] ** 2).sum((1, 2)) + (slopes[1] ** 2).sum(1))
    assert (abs(errors) < 0.15 * norms).all(), errors / norms
