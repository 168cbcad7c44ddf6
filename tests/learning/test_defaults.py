"""Learning with no options, on the data that are hardest for it."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import stats

import jaxblr as blr
from jaxblr._backend import library
from jaxblr.sklearn import BayesianLinearRegressor

from ..problems import ordinary

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
FLAT = blr.Prior(scale=np.inf)


def least_squares(X, y):
    return blr.fit(X, y, FLAT, 1.0, noise_dof=0)


def width(result):
    lower, upper = result.interval()
    return np.asarray(upper - lower)


def test_every_way_to_learn_integrates():
    X, y = ordinary(8, 3)
    expected = blr.learn(X, y, integrate=True).posterior.std
    assert (expected > 1.1 * blr.learn(X, y, integrate=False).posterior.std).all()
    estimator = BayesianLinearRegressor(fit_intercept=False, standardize=False).fit(X, y)
    assert_allclose(estimator.coef_std_, expected, 1e-4)
    assert_allclose(blr.learn(X, y).posterior.std, expected)
    assert_allclose(blr.learn_from_summary(blr.summarize(X, y)).posterior.std, expected, 1e-4)
    assert_allclose(blr.learn_batch(X[None], y[None]).posterior.std[0], expected, 1e-4)


@pytest.mark.accuracy
def test_a_large_column_does_not_crush_a_small_one():
    i = np.arange(50)
    X = np.column_stack([1e6 * np.sin(i), np.cos(2 * i)])
    y = 3 * np.sin(i) + 1.3 * np.cos(2 * i) + np.cos(7 * i + 1)
    post = blr.learn(X, y).posterior
    assert_allclose([post.mean[1], post.std[1]], [1.28, 0.14], atol=0.01)


@pytest.mark.parametrize("mode", ["shared", "ard"])
@pytest.mark.parametrize("spare, most", [(1, 2.2), (2, 2), (3, 1.2), (10, 1.05)])
def test_a_strong_signal_has_the_intervals_of_least_squares(mode, spare, most):
    i = np.arange(3 + spare)
    X = np.column_stack([np.sin(i), np.cos(2 * i), np.sin(3 * i + 1)])
    y = X @ [10, -20, 5] + 0.01 * np.cos(7 * i + 1)
    ratio = width(blr.learn(X, y, scale_mode=mode).posterior) / width(least_squares(X, y))
    assert (ratio > 0.8).all() and (ratio < most).all()


@pytest.mark.parametrize("path", [None, "jax"])
@pytest.mark.parametrize("d", [2, 8])
def test_orthonormal_columns_give_the_noise_of_their_closed_form(x64, path, d):
    """All singular values tie, so rounding decides the angles of Jacobi's rotations."""
    X, y = ordinary(30, d, batch=(300,))
    X = np.linalg.qr(X)[0]
    with library.forced(path):
        learned = jax.jit(jax.vmap(lambda X, y: blr.learn(X, y, integrate=False)))(X, y)
    # The evidence then has its maximum in closed form.
    explained = (np.einsum("bnd,bn->bd", X, y) ** 2).sum(1)
    noise = ((y**2).sum(1) - explained) / (30 - d)
    expected = np.where(explained / d > noise, noise, (y**2).mean(1))
    assert_allclose(learned.sigma_y**2, expected, 1e-4)


@pytest.mark.parametrize("seed", range(4))
def test_ard_does_not_choose_between_rival_columns(x64, seed):
    x, apart, noise = np.random.default_rng(seed).normal(size=(3, 15))
    X = np.column_stack([x, x + 1e-4 * apart])
    post = blr.learn(X, 1000 * X.sum(1) + noise, scale_mode="ard").posterior
    assert (post.std > 980 / 2).all() and (post.std < 980 * 2).all()
    assert (abs(post.mean - 1000) < 1.5 * post.std).all()
    assert blr.predict(post, X).latent_std.max() < 1.5


def test_a_learned_and_a_fitted_posterior_have_one_type():
    X, y = ordinary(12, 3, dtype="float32")
    learn = lambda: blr.learn(X, y).posterior
    for fit in [
        lambda: blr.fit(X, y, blr.Prior(), 1.0),
        lambda: blr.fit(X, y, blr.Prior(), 1.0, noise_dof=3.0),
    ]:
        choose = jax.jit(lambda which, fit=fit: jax.lax.cond(which, learn, fit))
        assert_allclose(choose(True).interval(), learn().interval(), 1e-5)
        assert_allclose(choose(False).interval(), fit().interval(), 1e-5)


@pytest.mark.parametrize("mode", ["shared", "ard"])
@pytest.mark.parametrize("n, d", [(60, 4), (30, 12)])
def test_loo_is_close_to_learning_without_each_row(x64, mode, n, d):
    X, y = ordinary(n, d)
    found = blr.loo(blr.learn(X, y, scale_mode=mode).posterior, X, y)

    def without(mask, x):
        return blr.predict(blr.learn(X, y, scale_mode=mode, mask=mask).posterior, x[None])

    again = jax.vmap(without)(~np.eye(n, dtype=bool), X)
    assert np.sqrt(np.mean(((found.mean - again.mean[:, 0]) / found.std) ** 2)) < 0.25
    assert_allclose(found.std.mean(), again.std.mean(), 0.1)


def test_loo_with_more_features_than_rows_is_calibrated(x64):
    X, y = ordinary(15, 40, batch=(200,))
    pred = jax.vmap(lambda X, y: blr.loo(blr.learn(X, y).posterior, X, y))(X, y)
    lower, upper = pred.interval()
    assert not pred.status.any() and 0.9 < np.mean((lower < y) & (y < upper)) < 0.99


def test_two_groups_can_be_pooled(x64):
    X, y = ordinary(40, 1)
    table = pd.DataFrame({"g": np.arange(40) % 2, "x": X[:, 0], "y": y + 10 * (np.arange(40) % 2)})
    groups = blr.fit_groups(table, y="y", x="x", by="g")
    alone = blr.fit_groups(table, y="y", x="x", by="g", prior=FLAT).coefficients()
    assert (abs(groups.coefficients()["mean"] - alone["mean"]) < alone["std"]).all()
    assert_allclose(groups.coefficients()["std"], alone["std"], 0.3)
    intercept = groups.population().iloc[0]
    assert intercept.lower < -5 and intercept.upper > 15

    X = blr.features.with_intercept(X)
    pooled = blr.learn_pooled(blr.summarize_groups(X, table.y, table.g, 2))
    own = blr.loo(pooled.posterior[0], X[::2], table.y[::2])
    expected = blr.loo(least_squares(X[::2], table.y[::2]), X[::2], table.y[::2])
    assert_allclose(own.mean, expected.mean, atol=0.2 * expected.std.min())


@settings(max_examples=15)
@given(st.lists(st.floats(-8, 8), min_size=3, max_size=3), st.sampled_from(["shared", "ard"]))
def test_no_unit_changes_a_prediction_of_the_estimator(powers, mode):
    (X, y), units = ordinary(14, 3), 10 ** np.array(powers)
    a = BayesianLinearRegressor(scale_mode=mode).fit(X, y).predict(X, return_std=True)
    b = BayesianLinearRegressor(scale_mode=mode).fit(X * units, y)
    assert_allclose(b.predict(X * units, return_std=True), a, atol=1e-5)


@pytest.mark.parametrize("integrate", [True, False])
@pytest.mark.parametrize("options", [{}, {"scale_mode": "ard"}, {"blocks": [0, 0, 1]}], ids=str)
def test_each_output_is_learned_alone(x64, tmp_path, options, integrate):
    X, Y = ordinary(25, 3, (3,))
    Y, options = Y * [1, 1e-3, 1e6], options | {"integrate": integrate}
    together = blr.learn(X, Y, **options)
    blr.save(tmp_path / "learned.npz", together)
    stored = blr.load(tmp_path / "learned.npz"), pickle.loads(pickle.dumps(together))
    for k, y in enumerate(Y.T):
        alone = blr.learn(X, y, **options)
        for learned in together, *stored:
            assert_allclose(learned.prior.scale[:, k], alone.prior.scale, 1e-4)
            assert_allclose(learned.posterior.cov[k], alone.posterior.cov, 1e-4)
            later = blr.update(learned.posterior, X[:2], Y[:2])
            expected = blr.predict(blr.update(alone.posterior, X[:2], y[:2]), X).interval()
            assert_allclose(np.array(blr.predict(later, X).interval())[..., k], expected, 1e-4)
    again = blr.fit(X, Y, together.prior, together.sigma_y)
    assert_allclose(again.log_evidence, together.log_evidence)


def wide(seed):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(50, 200))
    return X, X @ rng.normal(0, 0.05, 200) + rng.normal(size=50)


@pytest.mark.accuracy
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_centred_rows_are_fitted_as_with_a_flat_intercept(x64, dtype):
    for X, y in map(wide, range(3)):
        prior = blr.Prior(scale=[np.inf] + [1.0] * 200)
        expected = blr.learn(blr.features.with_intercept(X), y, prior)
        found = blr.learn((X - X.mean(0)).astype(dtype), (y - y.mean()).astype(dtype))
        assert_allclose(found.sigma_y, expected.sigma_y, 0.03, 1e-4)
        assert_allclose(found.posterior.sigma_y, expected.posterior.sigma_y, 0.03)
        assert_allclose(found.posterior.std, expected.posterior.std[1:], 0.03)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("d", [2, 5, 10])
def test_centring_one_row_more_than_features_keeps_the_noise(x64, dtype, d):
    X, y = ordinary(d + 1, d, batch=(50,), dtype=dtype)
    X, y, prior = X + 3, y + 5, blr.Prior(scale=np.r_[np.inf, np.ones(d)].astype(dtype))
    expected = jax.vmap(lambda X, y: blr.learn(blr.features.with_intercept(X), y, prior))(X, y)
    found = jax.vmap(blr.learn)(X - X.mean(1, keepdims=True), y - y.mean(1, keepdims=True))
    assert_allclose(found.posterior.scale, expected.posterior.scale[:, 1:], 0.02)


@pytest.mark.accuracy
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_collinear_columns_do_not_pass_for_repeated_rows(x64, dtype):
    """A spare row measures the noise, however little of a column is new."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(50, 5, 4))
    X[..., 3] = X[..., 2] + 1e-6 * X[..., 3]
    y = X.sum(2) + 1e-3 * rng.normal(size=(50, 5))
    post = jax.vmap(blr.learn)(X.astype(dtype), y.astype(dtype)).posterior
    assert (post.dof == 5).mean() > 0.95  # a residual may be as small as rounding by chance


@pytest.mark.parametrize("count", [2, 3])
def test_a_few_groups_that_clearly_differ_give_the_t_interval(count):
    g, levels = np.arange(count).repeat(10), np.array([100, 250, 160])[:count]
    table = pd.DataFrame({"g": g, "y": levels[g] + np.cos(7 * np.arange(len(g)))})
    found = blr.fit_groups(table, y="y", x=[], by="g").population().iloc[0]
    expected = stats.ttest_1samp(table.groupby("g").y.mean(), 0).confidence_interval()
    assert_allclose([found.lower, found.upper], expected, 1e-3)


@pytest.mark.parametrize("copies", [1, 10, 50])
def test_duplicated_rows_do_not_make_the_noise_vanish(x64, copies):
    rows, ratios = np.r_[:50, :copies], []
    for X, y in map(wide, range(6)):
        once, twice = blr.learn(X, y).posterior, blr.learn(X[rows], y[rows]).posterior
        ratios.append([twice.sigma_y / once.sigma_y, twice.std.mean() / once.std.mean()])
    assert_allclose(np.mean(ratios, 0), 1, atol=0.15)


@pytest.mark.accuracy
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("lengthscale", [0.1, 0.3, 1.0])
def test_a_prior_whose_scales_span_many_orders(x64, dtype, lengthscale):
    x, frequencies = np.linspace(-1, 1, 200), np.arange(1, 65) * np.pi / 3
    X, rng = np.sin((x[:, None] + 1.5) * frequencies), np.random.default_rng(0)
    scale = np.exp(-((lengthscale * frequencies) ** 2) / 4)
    f = X @ rng.normal(0, scale)
    y = f + 0.1 * rng.normal(size=200)
    X, y, scale = (jnp.asarray(a, dtype) for a in (X, y, scale))
    learned = blr.learn(X, y, blr.Prior(0.0, scale))
    blr.check(learned)
    for factor in 0.9, 1.1:
        moved = blr.Prior(0.0, factor * learned.prior.scale)
        assert blr.log_evidence(X, y, moved, learned.sigma_y) < learned.log_evidence
    pred = blr.predict(learned.posterior, X)
    assert (abs(pred.mean - f) < 4 * pred.latent_std).all()
