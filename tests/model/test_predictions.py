"""Predictions, leave-one-out, draws and the Student-t distribution."""

import itertools
import pickle

import jax
import mpmath as mp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import jaxblr as blr
from benchmarks import reference

from .. import exact
from ..problems import hard, ordinary

pytestmark = pytest.mark.usefixtures("x64")

X, Y = ordinary(9, 3, (2,))
y, NEW = Y[:, 0], ordinary(4, 3, seed=1)[0]
SCALE, WEIGHTS = np.array([np.inf, 0.0, 2.0]), np.linspace(0.5, 3, 9)
PRIOR = blr.Prior(0.25, SCALE)


@pytest.mark.parametrize("noise_dof", [None, 2.5])
def test_predictions(noise_dof):
    post = blr.fit(X, y, PRIOR, 0.7, noise_dof=noise_dof)
    truth = reference.fit(X, y, 0.25, SCALE, 0.7, noise_dof=noise_dof)
    latent, noise = NEW @ truth.scale_matrix @ NEW.T, truth.sigma_y**2
    inflation = stats.t.var(truth.dof)
    assert_allclose(blr.predict_cov(post, NEW, latent=True), inflation * latent)
    assert_allclose(blr.predict_cov(post, NEW), inflation * (latent + noise * np.eye(4)))

    pred = blr.predict(post, NEW, weights=WEIGHTS[:4])
    marginal = stats.t(
        truth.dof, NEW @ truth.mean, np.sqrt(latent.diagonal() + noise / WEIGHTS[:4])
    )
    assert_allclose([pred.mean, pred.std], [marginal.mean(), marginal.std()])
    assert_allclose(pred.latent_std**2, inflation * latent.diagonal())
    assert_allclose(pred.interval(0.8), marginal.interval(0.8))
    assert_allclose(pred.log_prob(Y[:4].T), marginal.logpdf(Y[:4].T))
    assert_allclose(pred.cdf(Y[:4].T), marginal.cdf(Y[:4].T))
    assert_allclose(pred.cdf(pred.interval(0.8, latent=True)[1], latent=True), 0.9)


@pytest.mark.parametrize("targets", [y, Y], ids=["one output", "two"])
def test_a_single_row(targets):
    post = blr.fit(X, targets, PRIOR, 0.7, noise_dof=2.5)
    answers = lambda pred, y: [pred.mean, pred.std, *pred.interval(), pred.log_prob(y), pred.cdf(y)]
    expected = np.array(answers(blr.predict(post, NEW, weights=WEIGHTS[:4]), targets[:4]))
    pred = pickle.loads(pickle.dumps(blr.predict(post, NEW[0], weights=WEIGHTS[0])))
    assert pred.mean.shape == targets.shape[1:] and f"shape {pred.mean.shape}" in repr(pred)
    assert_allclose(answers(pred, targets[0]), expected[:, 0])
    batch = jax.vmap(lambda x, weight: blr.predict(post, x, weights=weight))(NEW, WEIGHTS[:4])
    assert_allclose(batch.std, expected[1])


def test_the_gradient_in_a_single_row():
    post = blr.fit(X, y, PRIOR, 0.7)
    gradient = jax.grad(lambda x: blr.predict(post, x).std)(NEW[0])
    assert_allclose(gradient, post.cov @ NEW[0] / blr.predict(post, NEW[0]).std, atol=1e-14)


def test_what_counts_as_a_single_row():
    table = pd.DataFrame(X, columns=list("abc"), index=list("pqrstuvwx"))
    post, line = blr.fit(table, y, PRIOR, 0.7), blr.fit(X[:, :1], y, blr.Prior(), 0.7)
    row = table.assign(name="text")[["c", "name", "a", "b"]].loc["p"]
    assert_allclose(blr.predict(post, row).mean, X[0] @ post.mean)
    assert blr.predict(line, X[0, :1]).mean.shape == ()
    for fitted, x in (line, X[:, 0]), (line, 1.0), (post, X[:, 0]), (post, table["a"]):
        with pytest.raises(ValueError, match=r"For one feature use x\[:, None\]"):
            blr.predict(fitted, x)
    with pytest.raises(ValueError, match=r"not so \['c'\]"):
        blr.predict(post, row.drop("c"))
    with pytest.raises(ValueError, match="weights must be a scalar"):
        blr.predict(post, X[0], weights=WEIGHTS[:3])


def test_a_new_row_of_weight_zero_says_nothing():
    rows = np.vstack([NEW[:2], np.full(3, np.nan)])
    post = blr.fit(X, y, PRIOR, 0.7)
    pred = blr.predict(post, rows, weights=[1, 0, 0])
    assert_allclose(pred.mean[:2], NEW[:2] @ post.mean)
    assert np.isinf(pred.std[1:]).all() and not pred.log_prob([0, 1, np.nan])[1:].any()


@pytest.mark.parametrize("noise_dof", [None, 0.0])
def test_loo_equals_refitting(noise_dof):
    options = {"weights": WEIGHTS, "mask": np.arange(9) > 0}
    targets = np.where(options["mask"], y, np.nan)
    post = blr.fit(X, targets, PRIOR, 0.7, noise_dof=noise_dof, **options)
    pred = blr.loo(post, X, targets, **options)
    assert pred.log_prob(targets)[0] == 0 and pred.std[0] == np.inf
    for i in range(1, 9):
        rest = options | {"mask": options["mask"] & (np.arange(9) != i)}
        truth = reference.fit(X, y, 0.25, SCALE, 0.7, noise_dof=noise_dof, **rest)
        assert_allclose(pred.mean[i], X[i] @ truth.mean)
        assert_allclose(pred.latent_scale[i] ** 2, X[i] @ truth.scale_matrix @ X[i])
        assert_allclose(pred.log_prob(targets)[i], post.log_evidence - truth.log_evidence)


@pytest.mark.parametrize("name", ["years", "few rows"])
def test_loo_in_float32(name):
    X, y, scale, sigma = hard(name)
    pred = blr.loo(blr.fit(X, y, blr.Prior(0, scale), sigma), X, y)
    truth, x = exact.fit(X[1:], y[1:], 0, scale, sigma), exact.mpf(X[0])
    sd = float(x @ truth.scale_matrix @ x) ** 0.5
    assert pred.mean.dtype == np.float32 and abs(pred.mean[0] - float(x @ truth.mean)) < 0.05 * sd
    assert_allclose(pred.latent_std[0], sd, rtol=0.01)


def test_loo_flags_what_it_cannot_know():
    lonely = X * [0, 1, 1] + np.eye(9, 1) * [1, 0, 0]  # only row 0 informs weight 0
    loo = lambda scale, X=lonely: blr.loo(
        blr.fit(lonely, y, blr.Prior(0, [scale, 1, 1]), 0.7), X, y
    )
    with pytest.warns(RuntimeWarning, match="IMPROPER"):
        assert np.isnan(loo(np.inf).mean).tolist() == [True] + 8 * [False]
    with pytest.warns(RuntimeWarning, match="ILL_CONDITIONED"):
        loo(1e8)
    with pytest.raises(ValueError, match="cannot have been in the fit"):
        loo(1.0, 10 * lonely)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_loo_of_a_dominant_row_is_accurate_or_flagged(dtype):
    fit = lambda X, y, prior, dof: blr.fit(X, y, prior, 2.0**-7, noise_dof=dof)
    loo, accurate = jax.jit(lambda X, y, *rest: blr.loo(fit(X, y, *rest), X, y)), 0
    for far, slope, outlier, dof, centre in itertools.product(
        10.0 ** np.arange(8), [1, 1000], [0, 1e3, 1e8, 1e15], [0.0, 1e20], [0.0, 1e9]
    ):
        X = np.stack([np.ones(6), [far, 1, 2, 3, 4, 5]], 1).astype(dtype)
        y = (X @ [1, slope] + [outlier, 0.01, -0.02, 0.015, 0, -0.01]).astype(dtype)
        pred = loo(X, y, blr.Prior(centre, np.inf), dof)
        if pred.status == blr.Status.OK:
            truth, x = exact.fit(X[1:], y[1:], 0, np.inf, 2.0**-7, dof), exact.mpf(X[0])
            mean, sd = float(x @ truth.mean), float(x @ truth.scale_matrix @ x) ** 0.5
            assert abs(float(pred.mean[0]) - mean) <= max(0.05 * sd, 4 * np.spacing(dtype(mean)))
            assert_allclose(pred.latent_scale[0], sd, rtol=0.01)
            accurate += 1
    assert accurate >= 25


def test_a_missing_target_leaves_the_other_gradients_alone():
    def score(sigma_y, targets):
        pred = blr.predict(blr.fit(X, y, PRIOR, sigma_y), NEW[:2])
        return jax.numpy.nansum(pred.log_prob(targets))

    difference = (score(0.7 + 1e-6, [1, np.nan]) - score(0.7 - 1e-6, [1, np.nan])) / 2e-6
    assert_allclose(jax.grad(score)(0.7, [1, np.nan]), difference, rtol=1e-6)


@pytest.mark.timeout(120, method="thread")
def test_draws_with_very_many_degrees_of_freedom():
    @jax.jit
    def draws(dof):
        post = lambda dof: blr.fit(X[:0], y[:0], blr.Prior(), 1.0, noise_dof=dof)
        draw = lambda dof: blr.sample(jax.random.key(0), post(dof), 5000)[:, 0]
        return jax.jvp(draw, [dof], [1.0])

    normal, slope = draws(np.inf)
    assert not slope.any() and np.isfinite(draws(1e20)[1]).all()
    chi2 = 1e6 * (normal / draws(1e6)[0]) ** 2
    assert stats.kstest(chi2, stats.chi2(1e6).cdf).pvalue > 1e-3


@pytest.mark.parametrize(("noise_dof", "sigma_y"), [(None, 0.7), (1.0, np.array([0.4, 2.0]))])
def test_draws(noise_dof, sigma_y):
    post = blr.fit(X, Y, PRIOR, sigma_y, noise_dof=noise_dof)
    key, shape = jax.random.key(0), (200, 200)
    w, new = blr.sample(key, post, shape), blr.sample_predictive(key, post, NEW, shape)
    assert w.shape == (*shape, 3, 2) and new.shape == (*shape, 4, 2)
    assert blr.sample(key, post).shape == (3, 2) and (w[..., 1, :] == 0.25).all()
    assert_allclose(blr.sample_predictive(key, post, NEW, shape, latent=True), NEW @ w, atol=1e-12)
    for k in range(2):
        truth = reference.fit(
            X, Y[:, k], 0.25, SCALE, np.broadcast_to(sigma_y, 2)[k], noise_dof=noise_dof
        )
        joint = NEW @ truth.scale_matrix @ NEW.T + truth.sigma_y**2 * np.eye(4)
        r = np.reshape(new[..., k], (-1, 4)) - NEW @ truth.mean
        distances = np.einsum("si,ij,sj->s", r, np.linalg.inv(joint), r)
        law = stats.chi2(4) if noise_dof is None else stats.f(4, truth.dof, scale=4)
        assert stats.kstest(distances, law.cdf).pvalue > 1e-3
        law = stats.t(truth.dof, truth.mean[0], truth.scale[0])
        assert stats.kstest(np.ravel(w[..., 0, k]), law.cdf).pvalue > 1e-3
    assert abs(np.corrcoef(np.ravel(w[..., 0, 0]), np.ravel(w[..., 0, 1]))[0, 1]) < 0.02


def test_many_joint_draws_need_no_square_matrix():
    post, rows = blr.fit(X, y, PRIOR, 0.7), np.ones((200_000, 3))
    assert blr.sample_predictive(jax.random.key(0), post, rows).shape == (200_000,)


def standard_t(dof):
    """With no rows and a pinned weight, the predictive is the standard Student-t."""
    return blr.predict(blr.fit(X[:0], y[:0], blr.Prior(0, 0), 1, noise_dof=dof), NEW[:1])


@pytest.mark.parametrize("dof", [0.05, 0.3, 1.0, 2.0, 7.3, 100.0, 1999.0, 2001.0, 1e6])
def test_student_t_quantiles_and_density(dof):
    pred = standard_t(dof)
    for level in 0.01, 0.5, 0.95, 0.999, 1 - 1e-7:
        t = mp.mpf(float(pred.interval(level)[1][0]))
        assert_allclose(
            float(mp.betainc(dof / 2, 0.5, 0, dof / (dof + t * t), True)), 1 - level, 1e-8
        )
    density = mp.loggamma((dof + 1) / 2) - mp.loggamma(dof / 2) - mp.log(dof * mp.pi) / 2
    assert_allclose(pred.log_prob([3.0]), float(density - (dof + 1) / 2 * mp.log1p(9 / dof)), 1e-10)


def lower_tail(t, dof):
    if dof > 1e15:
        return mp.ncdf(t)
    t, dof = mp.mpf(t), mp.mpf(dof)
    if dof > 1e3 and t * t < dof:  # the other series converges too slowly
        with mp.workdps(400):
            return mp.betainc(0.5, dof / 2, t * t / (dof + t * t), 1, True) / 2
    return mp.betainc(dof / 2, 0.5, 0, dof / (dof + t * t), True) / 2


@pytest.mark.parametrize("dof", [1e-4, 0.05, 1.0, 7.3, 100.0, 2001.0, 1e9, 1e30, np.inf])
def test_student_t_cdf(dof):
    pred = standard_t(dof)
    for t in [0.0, -1e-9, -0.3, -2.0, -12.0, -35.0] + [-1e4, -1e30] * (dof < 10):
        tail = float(lower_tail(t, dof))
        assert_allclose([pred.cdf([t])[0], pred.cdf([-t])[0]], [tail, 1 - tail], rtol=1e-8)


def test_the_cdf_in_float32_and_at_the_edges():
    with jax.enable_x64(False):
        for dof in 1e6, np.inf:
            assert_allclose(standard_t(dof).cdf([-12.0]), stats.t.cdf(-12, dof), rtol=2e-7)
    pred = blr.predict(blr.fit(X, y, PRIOR, 0.7, noise_dof=2.5), NEW, weights=[1, 1, 1, 0])
    assert_allclose(pred.cdf([-np.inf, np.inf, np.nan, np.nan]), [0, 1, np.nan, 0.5])
    assert pred.cdf(np.ma.masked_all(4))[0] == 0.5
    assert [standard_t(3.0).cdf([t], latent=True)[0] for t in (-1e-9, 0.0)] == [0, 1]


def test_the_derivatives_of_the_cdf():
    cdf = lambda t, dof: standard_t(dof).cdf(t[None])[0]
    gradient = jax.jit(jax.grad(cdf, (0, 1)))
    for t, dof in (0.0, 3.0), (1.5, 0.3), (-30.0, 50.0), (-1.0, 1e4), (-2.0, np.inf), (np.inf, 3.0):
        by_dof = 0
        if np.isfinite(t + dof):
            by_dof = -np.sign(t) * exact.derivative(lambda h: lower_tail(t, dof + h))  # noqa: B023
        found = gradient(t, dof)
        assert_allclose(found[0], stats.t.pdf(t, dof), rtol=1e-6)
        # Towards the Gaussian it vanishes, so it is also judged as one of log tail in log dof.
        assert_allclose(found[1], by_dof, rtol=1e-6, atol=1e-8 * stats.t.sf(abs(t), dof) / dof)


def test_student_t_density_with_many_degrees_of_freedom_in_float32():
    with jax.enable_x64(False):
        assert_allclose(standard_t(1e6).log_prob([1.0]), stats.t.logpdf(1, 1e6), rtol=1e-6)


@pytest.mark.parametrize("dof", [None, 3.0])
def test_intervals_cover_draws_from_the_model(dof):
    rng, count, levels = np.random.default_rng(0), 20_000, [0.5, 0.9, 0.99]
    spread = np.sqrt(dof / rng.chisquare(dof, (count, 1))) if dof else 1
    X, w = rng.normal(size=(count, 5, 3)), 1 + 2 * spread * rng.normal(size=(count, 3))
    y = (X * w[:, None]).sum(-1) + 0.5 * spread * rng.normal(size=(count, 5))

    def covered(X, y, w):
        post = blr.fit(X[1:], y[1:], blr.Prior(1.0, 2.0), 0.5, noise_dof=dof)
        pred = blr.predict(post, X[:1])

        def at(level):
            ends = post.interval(level), pred.interval(level), pred.interval(level, latent=True)
            return [(a[0] < v) & (v < b[0]) for (a, b), v in zip(ends, (w[0], y[0], X[0] @ w))]

        return jax.vmap(at)(np.array(levels))

    shares = np.mean(jax.jit(jax.vmap(covered))(X, y, w), axis=1)
    error = np.sqrt(np.multiply(levels, np.subtract(1, levels)) / count)
    assert (abs(shares - levels) < 4 * error).all(), shares
