"""Many outputs that share one factor: each has the fit, and the status, that it would have alone."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxblr as blr

from ..problems import ordinary

OK, INVALID = blr.Status.OK, blr.Status.INVALID_INPUT
BAD = 1  # the output that the tests spoil


def others(a):
    return jnp.delete(a, BAD, -1)


def by_fit(X, Y, prior, sigma):
    return blr.fit(X, Y, prior, sigma, noise_dof=3.0)


def by_updates(X, Y, prior, sigma):
    post = blr.discount(by_fit(X[:20], Y[:20], prior, sigma), 0.9)
    return blr.update(post, X[20:], Y[20:])


def by_summaries(X, Y, prior, sigma):
    groups = blr.merge(blr.summarize_groups(X[:20], Y[:20], np.arange(20) % 2, 2), axis=0)
    merged = blr.merge(blr.discount(groups, 0.9), blr.summarize(X[20:], Y[20:]))
    return blr.condition(merged, prior, sigma, noise_dof=3.0)


@pytest.mark.parametrize("route", [by_fit, by_updates, by_summaries])
def test_a_bad_output_spoils_no_other(x64, route):
    (X, Y), mean = ordinary(24, 3, (3,)), np.arange(9.0).reshape(3, 3) / 9

    @jax.jit
    def answers(Y, mean):
        post = route(X, Y, blr.Prior.from_cov(mean, 4 * np.eye(3)), 0.5)
        pred, draws = blr.predict(post, X[:2]), blr.sample(jax.random.key(0), post, 2)
        values = post.mean, post.std, post.sigma_y, post.log_evidence_per_output
        return post, (*values, pred.mean, pred.std, draws)

    clean, expected = answers(Y, mean)
    assert_array_equal(clean.status_per_output, [OK] * 3, strict=False)
    for which, row, value in (0, 2, np.nan), (0, 22, np.inf), (1, 0, np.nan):
        spoilt = [Y.copy(), mean.copy()]
        spoilt[which][row, BAD] = value
        post, found = answers(*spoilt)
        assert post.status == INVALID and post.dof == clean.dof
        assert post.status_per_output.tolist() == [OK, INVALID, OK]
        for a, b in zip(found, expected):
            assert np.isnan(a[..., BAD]).all()
            assert_allclose(others(a), others(b), rtol=1e-9)


@pytest.mark.parametrize(
    ("route", "sigma"), [(by_fit, np.array([0.5, 1, 2])), (by_updates, 0.5), (by_summaries, 0.5)]
)
def test_a_bad_output_spoils_no_gradient(x64, route, sigma):
    X, Y = ordinary(24, 3, (3,))

    def loss(X, Y, scale, sigma):
        post = route(X, Y, blr.Prior(0.1, scale), sigma)
        pred = blr.predict(post, X[:2])
        each = post.log_evidence_per_output + (post.std * pred.std[0] * pred.mean[1]).sum(0)
        return others(each).sum()

    slopes = jax.jit(jax.grad(loss, (0, 1, 2, 3)))
    expected = slopes(X, Y, 2.0, sigma)
    Y[2, BAD] = np.nan
    for a, b in zip(slopes(X, Y, 2.0, sigma), expected):
        assert_allclose(a, b, rtol=1e-8, atol=1e-11, equal_nan=False)


def test_a_bad_noise_spoils_only_its_output_and_is_stored(tmp_path):
    X, Y = ordinary(24, 3, (3,))
    fit = jax.jit(lambda sigma: blr.fit(X, Y, blr.Prior(), sigma))
    post, clean = fit(np.array([1, -1, 2.0])), fit(np.array([1, 1, 2.0]))
    blr.save(tmp_path / "file", post)
    for twin in post, blr.load(tmp_path / "file"), pickle.loads(pickle.dumps(post)):
        assert twin.status_per_output.tolist() == [OK, INVALID, OK]
        assert np.isnan(twin.std[:, BAD]).all()
        assert_allclose(others(twin.std), others(clean.std), rtol=1e-6)
    with pytest.raises(ValueError, match="sigma_y is not a positive"):
        blr.fit(X, Y, blr.Prior(), np.array([1, -1, 2.0]))


def test_a_sum_of_summaries_has_no_output_left():
    X, Y = ordinary(24, 3, (3,))
    Y[2, BAD] = np.nan

    @jax.jit
    def added(Y):
        summary = jax.tree.map(jnp.add, blr.summarize(X, Y), blr.summarize(X, X))
        return blr.condition(summary, blr.Prior(), 1.0).status_per_output

    assert added(Y).tolist() == [INVALID] * 3


def test_only_the_output_that_float32_rounds_is_flagged():
    X, Y = ordinary(24, 3, (3,))
    Y[:, BAD] += X[:, 0] * (1e8 + 0.5)
    with pytest.warns(RuntimeWarning, match="too coarse"):
        post = blr.fit(X, Y, blr.Prior(0.0, np.inf), 0.5)
    assert post.status_per_output.tolist() == [OK, blr.Status.ILL_CONDITIONED, OK]
    assert post.status == blr.Status.ILL_CONDITIONED
