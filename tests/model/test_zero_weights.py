"""The derivative in a row's weight, where that weight is 0, is the one-sided one."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxblr as blr

from ..problems import by_one_summary, ordinary

pytestmark = [pytest.mark.usefixtures("x64"), pytest.mark.accuracy]

X, y = ordinary(8, 3)
WEIGHTS = np.array([1, 0, 2, 0.5, 0, 1, 3, 0])
PRIOR = blr.Prior(0.2, [1.0, 2.0, np.inf])


def textbook(X, weights):
    """It is smooth through a weight of 0."""
    ridge = jnp.array([1, 1 / 4, 0])
    cov = jnp.linalg.inv(X.T * weights @ X / 0.25 + jnp.diag(ridge))
    return cov @ (X.T * weights @ y / 0.25 + 0.2 * ridge), cov


def by_update(X, y, prior, sigma, weights):
    return blr.update(blr.init(3, prior, sigma), X, y, weights=weights)


def by_groups(X, y, prior, sigma, weights):
    groups = blr.summarize_groups(X, y, np.ones(8, int), 2, weights=weights)
    return blr.condition(groups[1], prior, sigma)


def test_the_smallest_case():
    cov = lambda w: blr.fit([[1], [2]], [0, 0], blr.Prior(), 1, weights=w).cov[0, 0]
    for derivative in jax.grad, jax.jacfwd:
        assert_allclose(derivative(cov)(np.array([1.0, 0])), [-0.25, -1])


@pytest.mark.parametrize("route", [blr.fit, by_update, by_one_summary, by_groups])
def test_gradients_are_those_of_the_textbook(route):
    def ours(X, weights):
        post = route(X, y, PRIOR, 0.5, weights=weights)
        return post.mean, blr.predict(post, np.eye(3)).latent_std

    def theirs(X, weights):
        mean, cov = textbook(X, weights)
        return mean, jnp.sqrt(cov.diagonal())

    found, expected = (jax.jit(jax.jacrev(f, (0, 1)))(X, WEIGHTS) for f in (ours, theirs))
    jax.tree.map(lambda a, b: assert_allclose(a, b, atol=1e-11), found, expected)


@pytest.mark.slow
@pytest.mark.parametrize("route", [blr.fit, by_one_summary])
def test_second_derivatives_too(route):
    ours = lambda X, weights: route(X, y, PRIOR, 0.5, weights=weights).mean[0]
    theirs = lambda X, weights: textbook(X, weights)[0][0]
    found, expected = (jax.jit(jax.hessian(f, (0, 1)))(X, WEIGHTS) for f in (ours, theirs))
    jax.tree.map(lambda a, b: assert_allclose(a, b, atol=1e-9), found, expected)


def test_rows_that_cannot_be_given_weight_have_none():
    rows = np.where(np.arange(8)[:, None] == 1, np.nan, X)
    mean = lambda w: blr.fit(rows, y, PRIOR, 0.5, weights=w, mask=np.arange(8) != 4).mean[0]
    expected = jax.grad(lambda w: textbook(X, w)[0][0])(WEIGHTS).at[jnp.array([1, 4])].set(0)
    assert_allclose(jax.grad(mean)(WEIGHTS), expected, atol=1e-11)


def test_a_summary_gives_nan_for_a_row_that_would_raise_its_rank():
    rows, weights = np.array([[1.0, 2, 3], [2, 4, 6], [0, 1, 0]]), np.array([1.0, 0, 0])

    def slopes(route):
        return jax.grad(lambda w: route(rows, y[:3], blr.Prior(), 1.0, weights=w).std[1])(weights)

    assert_allclose(slopes(by_one_summary), slopes(blr.fit) * np.array([1, 1, np.nan]))
