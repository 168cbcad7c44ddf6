"""The posterior and the evidence are those of the model."""

import jax
import numpy as np
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy import stats

import jaxblr as blr
from benchmarks import reference

from .. import exact
from ..problems import assert_matches, ordinary

pytestmark = pytest.mark.usefixtures("x64")

X, Y = ordinary(9, 3, (2,))
y = Y[:, 0]
WEIGHTS = np.linspace(0.5, 3, 9)
MEAN = np.array([0.5, -1.0, 2.0])
ROOT = np.array([[1.0, 0, 0], [0.8, 0.5, 0], [-2, 0.3, 0.7]])
ROOTS = {
    "diagonal": np.diag([2, 0.5, 1.0]),
    "pinned": np.diag([2, 0, 1.0]),
    "full": ROOT,
    "rank 2": ROOT * [1, 1, 0],
    "rank 1": ROOT * [0, 1, 0],
    "rank 0": ROOT * 0,
}


def test_known_values():
    post = blr.fit([[1], [2]], [1, 3], blr.Prior(), 1)
    assert_allclose([post.mean[0], post.cov[0, 0]], [7 / 6, 1 / 6], rtol=1e-14)
    assert_allclose(post.log_evidence, -3.6504234677, rtol=1e-10)
    assert (post.dof, post.sigma_y) == (np.inf, 1)

    post = blr.fit([[1]], [2], blr.Prior(0, 3), 2)
    assert_allclose(blr.predict(post, [[1]]).std, 2.6017745424, rtol=1e-10)

    post = blr.fit([[1, 99], [1, 100], [1, 101]], [1, 2, 4], blr.Prior(0, np.inf), 1)
    assert_allclose(blr.predict(post, [[1, 100]]).std ** 2, 4 / 3, rtol=1e-10)


@pytest.mark.parametrize("noise_dof", [None, 3.5])
@pytest.mark.parametrize("kind", ROOTS)
def test_conditions_a_dense_joint_distribution(kind, noise_dof):
    C = ROOTS[kind] @ ROOTS[kind].T
    diagonal = kind in ("diagonal", "pinned")
    prior = blr.Prior(MEAN, ROOTS[kind].diagonal()) if diagonal else blr.Prior.from_cov(MEAN, C)
    assert_allclose(prior.cov, C, atol=1e-14)
    assert_allclose(prior.scale**2, C.diagonal(), atol=1e-14)
    post = blr.fit(X, y, prior, 0.7, weights=WEIGHTS, noise_dof=noise_dof)

    S, r = X @ C @ X.T + np.diag(0.49 / WEIGHTS), y - X @ MEAN
    gain = np.linalg.solve(S, X @ C).T
    cov, marginal = C - gain @ X @ C, stats.multivariate_normal(cov=S)
    if noise_dof:
        cov *= (noise_dof + r @ np.linalg.solve(S, r)) / (noise_dof + 9 - 2)
        marginal = stats.multivariate_t(shape=S, df=noise_dof)
    assert_allclose(post.mean, MEAN + gain @ r, atol=1e-11)
    assert_allclose(post.cov, cov, atol=1e-11)
    assert_allclose(post.std**2, cov.diagonal(), atol=1e-11)
    assert_allclose(post.log_evidence, marginal.logpdf(r), rtol=1e-12)
    truth = reference.fit(X, y, MEAN, ROOTS[kind], 0.7, weights=WEIGHTS, noise_dof=noise_dof)
    assert_allclose(truth.log_evidence, marginal.logpdf(r), rtol=1e-12)
    truth = exact.fit(X, y, MEAN, C, 0.7, noise_dof, WEIGHTS)
    assert_allclose(float(truth.log_evidence), marginal.logpdf(r), rtol=1e-12)


@pytest.mark.parametrize("sigma_y", [1e-3, 50.0])
def test_a_flat_prior_and_no_noise_prior_give_least_squares(sigma_y):
    post = blr.fit(X, y, blr.Prior(MEAN, np.inf), sigma_y, weights=WEIGHTS, noise_dof=0)
    wls = sm.WLS(y, X, WEIGHTS).fit()
    assert_allclose([post.mean, post.scale], [wls.params, wls.bse], rtol=1e-10)
    assert_allclose([post.sigma_y**2, post.dof], [wls.scale, wls.df_resid], rtol=1e-10)
    assert_allclose(np.transpose(post.interval(0.9)), wls.conf_int(0.1), rtol=1e-9)
    ours = blr.predict(post, X, weights=WEIGHTS)
    theirs = wls.get_prediction(X, weights=WEIGHTS)
    assert_allclose(np.transpose(ours.interval()), theirs.conf_int(obs=True), rtol=1e-9)
    assert_allclose(np.transpose(ours.interval(latent=True)), theirs.conf_int(), rtol=1e-9)


@pytest.mark.parametrize("full", [False, True])
def test_a_flat_weight_is_the_limit_of_a_wide_one_with_unit_density(full):
    def posterior(scale):
        cov = np.array([[scale**2, 0, 0], [0, 1, 0.3 * full], [0, 0.3 * full, 4]])
        prior = blr.Prior.from_cov(MEAN, cov) if full else blr.Prior(MEAN, [scale, 1, 2])
        assert_allclose(prior.cov, cov)
        return blr.fit(X, y, prior, 0.7, weights=WEIGHTS)

    flat, wide = posterior(np.inf), posterior(1e8)
    assert_allclose(flat.mean, wide.mean, rtol=1e-10)
    assert_allclose(flat.log_evidence, wide.log_evidence + np.log(1e8 * np.sqrt(2 * np.pi)))


@pytest.mark.parametrize("noise_dof", [1e14, np.inf])
def test_a_confident_noise_prior_is_known_noise(noise_dof):
    post = blr.fit(X, y, blr.Prior(MEAN, 2), 0.7, weights=WEIGHTS, noise_dof=noise_dof)
    truth = reference.fit(X, y, MEAN, 2, 0.7, weights=WEIGHTS)
    assert_matches(post, truth)
    assert_allclose(post.interval(), stats.norm.interval(0.95, truth.mean, truth.scale))
    assert np.isfinite(blr.sample(jax.random.key(0), post, 3)).all()


def test_moments_are_infinite_with_two_degrees_of_freedom():
    prior = blr.Prior(MEAN, [1, 0, 1])
    post = blr.fit(X, y, prior, 0.7, weights=np.eye(9)[0], noise_dof=1.0)
    assert post.dof == 2 and np.isfinite(post.scale).all()
    assert post.std.tolist() == [np.inf, 0, np.inf]
    assert np.isinf(blr.predict(post, X).std).all() and not np.isnan(post.cov).any()


@pytest.mark.parametrize("sigma_y", [0.7, np.array([0.2, 3.0])])
def test_outputs_are_independent_regressions(sigma_y):
    post = blr.fit(X, Y, blr.Prior(MEAN, 2), sigma_y, noise_dof=4.0)
    pred, held_out = blr.predict(post, X[:5]), blr.loo(post, X, Y)
    assert post.mean.shape == post.std.shape == (3, 2) and post.cov.shape == (2, 3, 3)
    for k, sigma in enumerate(np.broadcast_to(sigma_y, 2)):
        one = blr.fit(X, Y[:, k], blr.Prior(MEAN, 2), sigma, noise_dof=4.0)
        for name in "mean", "std", "sigma_y", "log_evidence_per_output":
            assert_allclose(getattr(post, name)[..., k], getattr(one, name))
        assert_allclose(post.cov[k], one.cov)
        assert_allclose(pred.log_prob(Y[:5])[:, k], blr.predict(one, X[:5]).log_prob(Y[:5, k]))
        assert_allclose(held_out.std[:, k], blr.loo(one, X, Y[:, k]).std)
        assert_allclose(blr.predict_cov(post, X[:5])[k], blr.predict_cov(one, X[:5]))
    assert_allclose(post.log_evidence, post.log_evidence_per_output.sum())


def test_axes_of_length_one_are_kept():
    post = blr.fit(X[:, :1], Y[:, :1], blr.Prior(), [0.5])
    assert (post.mean.shape, post.cov.shape, post.sigma_y.shape) == ((1, 1), (1, 1, 1), (1,))
    assert blr.predict(post, X[:1, :1]).std.shape == (1, 1)
    assert post.log_evidence.shape == ()


def test_no_rows_give_the_prior():
    post = blr.fit(X[:0], y[:0], blr.Prior.from_cov(MEAN, ROOT @ ROOT.T), 0.7)
    assert_allclose(post.mean, MEAN)
    assert_allclose(post.cov, ROOT @ ROOT.T)
    assert post.log_evidence == 0 and blr.predict(post, X[:0]).mean.shape == (0,)


def test_rows_that_do_not_exist_may_hold_anything():
    dirty, targets, weights, mask = X.copy(), y.copy(), WEIGHTS.copy(), np.arange(9) > 1
    dirty[:3], targets[:3], weights[:3] = np.nan, np.inf, [np.nan, -1, 0]
    post = blr.fit(dirty, targets, blr.Prior(), 0.7, weights=weights, mask=mask, noise_dof=2.0)
    assert_matches(post, reference.fit(X[3:], y[3:], 0, 1, 0.7, weights=WEIGHTS[3:], noise_dof=2))
    assert post.dof == 8 and blr.summarize(dirty, targets, weights=weights, mask=mask).count == 6
