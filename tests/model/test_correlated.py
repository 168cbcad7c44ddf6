"""Correlated outputs, against dense matrix-t densities, 60-digit arithmetic and identities."""

import pickle
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, special, stats

import jaxblr as blr

from .. import exact
from ..problems import ordinary

N, D, K = 14, 4, 3
SIGMA, DOF = 0.7, 3.0
SCALE = np.array([np.inf, 1.5, 0.0, 0.6])  # a flat weight and a pinned one
MEAN = np.arange(D * K).reshape(D, K) / 10


def data(seed=0, signal=1.0):
    rng = np.random.default_rng(seed)
    X = np.column_stack([np.ones(N), rng.normal(size=(N, D - 1))])
    W = MEAN + signal * np.where(SCALE > 0, 1, 0)[:, None] * rng.normal(size=(D, K))
    return X, X @ W + rng.normal(size=(N, K)) @ np.array([[1, 0.8, -2], [0, 0.4, 1], [0, 0, 0.5]])


def fit(X, Y, dof=DOF, **options):
    return blr.fit(X, Y, blr.Prior(MEAN, SCALE), SIGMA, noise_dof=dof, correlated=True, **options)


def dense(X, Y, ratio):
    """The textbook formulas, for a prior SD of `ratio` times the noise's."""
    kept = ratio > 0
    A, Z, flat = X[:, kept], Y - X @ MEAN, ratio[kept] == np.inf
    precision = np.diag(ratio[kept] ** -2.0)
    V, mean = np.zeros((D, D)), MEAN.copy()
    V[np.ix_(kept, kept)] = inner = np.linalg.inv(A.T @ A + precision)
    mean[kept] += inner @ A.T @ Z
    log_det = 2 * np.log(ratio[kept][~flat]).sum() - np.linalg.slogdet(inner)[1]
    E = Z.T @ Z - Z.T @ A @ inner @ A.T @ Z
    return SimpleNamespace(mean=mean, V=V, E=E, log_det=log_det, n=len(X) - flat.sum())


def matrix_t(fitted, sigma=SIGMA, dof=DOF):
    """The log evidence, from the inverse-Wishart's normalising constants."""

    def constant(dof, S):
        return special.multigammaln(dof / 2, K) - dof / 2 * np.linalg.slogdet(S / 2)[1]

    S, n = dof * np.diag(np.broadcast_to(sigma, K) ** 2), fitted.n
    before = constant(dof + K - 1, S) if dof else 0
    after = constant(dof + K - 1 + n, S + fitted.E)
    return after - before - K * (n * np.log(2 * np.pi) + fitted.log_det) / 2


def assert_same(a, b, rtol=1e-9):
    assert type(a) is type(b)
    assert a.status == b.status == blr.Status.OK
    for name in "mean", "scale", "noise_cov", "log_evidence":
        assert_allclose(getattr(a, name), getattr(b, name), rtol=rtol, atol=rtol, err_msg=name)


@pytest.mark.parametrize("dof", [0.0, 0.5, DOF, 300.0])
def test_the_fit_is_the_dense_one(x64, dof):
    X, Y = data()
    post, truth = fit(X, Y, dof), dense(X, Y, SCALE / SIGMA)
    assert_allclose(post.log_evidence, matrix_t(truth, dof=dof), rtol=1e-10)
    assert_allclose(post.noise_cov, (dof * SIGMA**2 * np.eye(K) + truth.E) / (dof + truth.n))
    plain = blr.fit(X, Y, blr.Prior(MEAN, SCALE), SIGMA, noise_dof=dof)
    for name in "mean", "scale", "sigma_y", "dof", "log_evidence_per_output":
        assert_allclose(getattr(post, name), getattr(plain, name), rtol=1e-12)


def test_a_proper_prior_gives_scipys_matrix_t(x64):
    (X, Y), scale, weights = data(), np.array([2, 1.5, 0, 0.6]), np.linspace(0.5, 2, N)
    sigma = np.array([0.7, 2.0, 30.0])
    prior = blr.Prior(MEAN, scale[:, None] * sigma)
    rows = np.diag(1 / weights) + X * scale**2 @ X.T
    truth = stats.matrix_t(X @ MEAN, rows, DOF * np.diag(sigma**2), DOF).logpdf(Y)
    found = blr.log_evidence(X, Y, prior, sigma, noise_dof=DOF, weights=weights, correlated=True)
    assert_allclose(found, truth, rtol=1e-10)


@pytest.mark.parametrize("dof", [1e12, np.inf])
def test_a_certain_guess_makes_the_outputs_independent(x64, dof):
    post = fit(*data(), dof)
    assert_allclose(post.log_evidence, post.log_evidence_per_output.sum(), atol=1e-6)
    assert_allclose(post.noise_cov, SIGMA**2 * np.eye(K), atol=1e-9)


@pytest.mark.parametrize("dof", [0.0, DOF])
def test_a_scan_in_float32_chains_the_joint_predictives(dof):
    X, Y = (a.astype(np.float32) for a in data())
    start = blr.init(D, blr.Prior(MEAN, SCALE), SIGMA, noise_dof=dof, n_outputs=K, correlated=True)
    post, (densities, statuses) = chain(start, X, Y)
    truth = lambda n: dense(X[:n].astype(float), Y[:n].astype(float), SCALE / SIGMA)
    first = 1 + K if dof == 0 else 1  # the rows that make the posterior proper
    assert statuses.tolist() == [blr.Status.IMPROPER] * first + [blr.Status.OK] * (N - first)
    assert_allclose(post.log_evidence, matrix_t(truth(N), dof=dof), rtol=1e-6)
    later = matrix_t(truth(N), dof=dof) - matrix_t(truth(first), dof=dof)
    assert_allclose(densities[first:].sum(), later, rtol=1e-4)


@jax.jit
def chain(post, X, Y):
    def step(post, row):
        density = blr.predict(post, row[0]).log_prob(row[1])[0]
        return blr.update(post, *row), (density, post.status)

    return jax.lax.scan(step, post, (X[:, None], Y[:, None]))


def test_predictions_are_multivariate_t(x64):
    (X, Y), (X_new, Y_new), weights = data(), data(1), np.linspace(0, 2, N)
    post, truth = fit(X, Y), dense(X, Y, SCALE / SIGMA)
    pred, dof = blr.predict(post, X_new, weights=weights), DOF + truth.n
    densities = pred.log_prob(np.stack([Y, Y_new]))
    assert densities.shape == (2, N)
    assert densities[1, 0] == 0
    for i in range(1, N):
        S = (1 / weights[i] + X_new[i] @ truth.V @ X_new[i]) * np.asarray(post.noise_cov)
        student = stats.multivariate_t(X_new[i] @ truth.mean, S, dof)
        assert_allclose(densities[1, i], student.logpdf(Y_new[i]))
        assert_allclose(pred.cov[i], S * dof / (dof - 2))


def test_loo_is_the_fit_without_each_row(x64):
    X, Y = data()
    pred = blr.loo(fit(X, Y), X, Y)
    whole = matrix_t(dense(X, Y, SCALE / SIGMA))
    for i in range(N):
        rest = dense(np.delete(X, i, 0), np.delete(Y, i, 0), SCALE / SIGMA)
        assert_allclose(pred.log_prob(Y)[i], whole - matrix_t(rest))
        S = (1 + X[i] @ rest.V @ X[i]) * (DOF * SIGMA**2 * np.eye(K) + rest.E)
        assert_allclose(pred.cov[i], S / (DOF + rest.n - 2))


def test_draws_are_matrix_t(x64):
    X, Y = data()
    post, truth, key, count = fit(X, Y), dense(X, Y, SCALE / SIGMA), jax.random.key(0), 40_000
    W = np.asarray(blr.sample(key, post, count))
    noise = np.asarray(blr.sample_predictive(key, post, X[:2], count)) - X[:2] @ W
    S, dof = np.asarray(post.noise_cov), DOF + truth.n
    # Each row has a multivariate t, but two rows' cross-products tell a matrix-t from other laws.
    for rows, V in [((W - truth.mean)[:, :2], truth.V[:2, :2]), (noise, np.eye(2))]:
        T = np.linalg.solve(np.linalg.cholesky(V), rows) @ np.linalg.inv(np.linalg.cholesky(S)).T
        assert stats.kstest((T[:, 0] ** 2).sum(1) / K, stats.f(K, dof).cdf).pvalue > 1e-3
        assert stats.kstest((T[:, :, -1] ** 2).sum(1) / 2, stats.f(2, dof).cdf).pvalue > 1e-3
        wilks = np.linalg.det(np.eye(2) + T @ T.mT / dof) ** 0.5
        assert stats.kstest((wilks - 1) * dof / K, stats.f(2 * K, 2 * dof).cdf).pvalue > 1e-3


def test_the_density_of_the_weights_is_matrix_t(x64):
    X, Y = ordinary(12, 3, (2,))
    Y[:, 1] += Y[:, 0]
    fit = lambda **options: blr.fit(X, Y, blr.Prior(0.0, 2.0), 1.0, noise_dof=3.0, **options)
    post, apart = fit(correlated=True), fit()
    draws, dof = blr.sample(jax.random.key(0), post, 20_000), float(post.dof)
    rows = np.linalg.inv(X.T @ X + np.eye(3) / 4)
    truth = stats.matrix_t(post.mean, rows, dof * np.asarray(post.noise_cov), dof)
    densities = post.log_prob(draws)
    assert_allclose(densities[:5], truth.logpdf(draws[:5]), 1e-9)
    for found, terms in [
        (post.entropy, -densities),
        (blr.kl(post, apart), densities - apart.log_prob(draws)),
    ]:
        assert abs(found - terms.mean()) < 4 * terms.std() / len(terms) ** 0.5
    with pytest.raises(NotImplementedError, match="correlated"):
        blr.kl(apart, post)


def test_a_single_row_has_a_joint_predictive(x64):
    X, Y = ordinary(12, 3, (2,))
    post = blr.fit(X, Y, blr.Prior(), 1.0, noise_dof=3.0, correlated=True)
    one, rows = blr.predict(post, X[0]), blr.predict(post, X[:1])
    assert_allclose(one.cov, rows.cov[0], strict=True)
    assert_allclose(one.log_prob(Y[0]), rows.log_prob(Y[:1])[0], strict=True)


def test_summaries_merge_fade_and_count(x64):
    (X, Y), half = data(), np.arange(N) < 5
    summarize = lambda mask: blr.summarize(X, Y, mask=mask, correlated=True)
    condition = lambda s: blr.condition(s, blr.Prior(MEAN, SCALE), SIGMA, noise_dof=DOF)
    parts, post = (summarize(half), summarize(~half)), fit(X, Y)
    batch = jax.tree.map(lambda *a: jnp.stack(a), *parts)
    across = jax.vmap(lambda s: blr.merge(s, axis_name="part"), axis_name="part")(batch)
    for merged in blr.merge(*parts), blr.merge(batch, axis=0), across[1]:
        assert_same(condition(merged), post)
    counts = np.where(half, 3, 1)
    repeated = dense(X.repeat(counts, 0), Y.repeat(counts, 0), SCALE / SIGMA)
    counted = fit(X, Y, counts=counts)
    assert_allclose(counted.log_evidence, matrix_t(repeated))
    assert_same(condition(blr.merge(blr.discount(parts[0], 3.0), parts[1])), counted)
    with pytest.raises(ValueError, match="Only some"):
        blr.merge(parts[0], blr.summarize(X, Y))


def test_forgetting_and_drifting_keep_the_noise(x64):
    post = fit(*data())
    for moved in blr.discount(post, 0.5), blr.drift(post, blr.Prior(0, np.minimum(SCALE, 1))):
        assert_allclose(moved.noise_cov, post.noise_cov)
        assert moved.log_evidence == post.log_evidence
        assert (moved.scale[0] > post.scale[0]).all()


@pytest.mark.parametrize(("gap", "offset"), [(1e-9, 0), (1, 1e10), (1e-4, 1e6), (1e-13, 0)])
def test_nearly_collinear_outputs_and_huge_offsets(x64, gap, offset):
    X, Y = data()
    Y = np.column_stack([Y[:, 0], Y[:, 1], Y[:, 0] - Y[:, 1] + gap * Y[:, 2]]) + offset
    post = jax.jit(flat_fit)(X, Y)
    if gap < 1e-12:
        assert post.status != blr.Status.OK
        return
    X, Y = (mp.matrix(a.tolist()) for a in (X, Y))
    E = Y - X * ((X.T * X) ** -1 * (X.T * Y))
    n = N - D
    truth = special.multigammaln((n + K - 1) / 2, K) - (n + K - 1) / 2 * mp.log(mp.det(E.T * E / 2))
    truth -= K * (n * mp.log(2 * mp.pi) + mp.log(mp.det(X.T * X))) / 2
    assert post.status == blr.Status.OK
    assert_allclose(post.log_evidence, float(truth), atol=1e-3)
    error = Y - X * mp.matrix(exact.mpf(post.mean).tolist()) - E
    whitened = error * (E.T * E / n) ** -1 * error.T
    assert sum(whitened[i, i] for i in range(N)) < 0.01**2


def flat_fit(X, Y):
    return blr.fit(X, Y, blr.Prior(0, np.inf), 1.0, noise_dof=0, correlated=True)


def test_a_bad_output_spoils_only_what_is_joint(x64):
    X, Y = data()
    post = jax.jit(flat_fit)(X, np.where([False, True, False], np.nan, Y))
    assert post.status_per_output.tolist() == [0, blr.Status.INVALID_INPUT, 0]
    assert_allclose(post.mean[:, ::2], np.linalg.lstsq(X, Y[:, ::2])[0])
    assert np.isnan(post.log_evidence)
    assert np.isnan(post.noise_cov).all()


def slope(function, point, seed=0):
    """A random direction, and the central difference along it."""
    rng = np.random.default_rng(seed)
    step = [rng.normal(size=np.shape(a)) * (np.asarray(a) != 0) for a in point]
    ends = [function(*(a + h * s for a, s in zip(point, step))) for h in (1e-5, -1e-5)]
    return step, (ends[0] - ends[1]) / 2e-5


def test_gradients_pass_through_improper_steps(x64):
    def evidence(X, Y, scale):
        prior = blr.Prior(MEAN, jnp.where(np.inf == SCALE, np.inf, scale))
        post = blr.fit(X[:2], Y[:2], prior, SIGMA, noise_dof=0, correlated=True)
        return blr.update(post, X[2:], Y[2:]).log_evidence

    def truth(X, Y, scale):
        return matrix_t(dense(X, Y, np.where(np.inf == SCALE, np.inf, scale) / SIGMA), dof=0)

    point = *data(), np.minimum(SCALE, 2)
    step, expected = slope(truth, point)
    gradients = jax.jit(jax.grad(evidence, (0, 1, 2)))(*point)
    assert_allclose(sum((g * s).sum() for g, s in zip(gradients, step)), expected, rtol=1e-6)


def test_what_has_no_meaning_is_refused(x64):
    (X, Y), prior = data(), blr.Prior(MEAN, SCALE)
    options = {"noise_dof": DOF, "correlated": True}
    for message, call in {
        "need noise_dof": lambda: blr.fit(X, Y, prior, SIGMA, correlated=True),
        "several outputs": lambda: blr.fit(X, Y[:, 0], blr.Prior(), SIGMA, **options),
        "n_outputs": lambda: blr.init(D, blr.Prior(), SIGMA, **options),
        "same rows": lambda: fit(X, Y, mask=Y > 0),
        "gaps of its own": lambda: blr.update(fit(X, Y), X, Y, mask=Y > 0),
        "at most 1,024": lambda: blr.summarize(X, np.ones((N, 1025)), correlated=True),
        "same for every output": lambda: blr.fit(X, Y, prior, np.arange(1.0, 4), **options),
        "neither": lambda: blr.learn(X, Y, scale_mode="ard", correlated=True),
        "nor blocks": lambda: blr.learn(X, Y, blocks=[0, 0, 1, 1], correlated=True),
        "always learned": lambda: blr.learn(X, Y, sigma_y=1.0, correlated=True),
    }.items():
        with pytest.raises(ValueError, match=message):
            call()
    with pytest.raises(AttributeError, match="correlated=True"):
        _ = blr.fit(X, Y, prior, SIGMA, noise_dof=DOF).noise_cov


def learn(X, Y, **options):
    return blr.learn(X, Y, blr.Prior(MEAN, SCALE), correlated=True, **options)


def profile(X, Y, x):
    """The Gaussian log evidence at the log ratio x and the best covariance."""
    fitted = dense(X, Y, SCALE * np.exp(x / 2))
    log_det = np.linalg.slogdet(2 * np.pi * np.e * fitted.E / fitted.n)[1]
    return -(fitted.n * log_det + K * fitted.log_det) / 2


def maximum(function):
    return optimize.minimize_scalar(lambda x: -function(x), (-1, 1), tol=1e-10).x


def test_learning_finds_the_maximum_and_integrates_around_it(x64):
    X, Y = data()
    learned, x = learn(X, Y), maximum(lambda x: profile(X, Y, x))
    top, post = dense(X, Y, SCALE * np.exp(x / 2)), learned.posterior
    assert learned.converged
    assert_allclose(learned.log_evidence, profile(X, Y, x))
    assert_allclose(learned.sigma_y**2, top.E.diagonal() / top.n, rtol=1e-5)
    assert_allclose(learned.prior.scale, np.outer(SCALE, np.exp(x / 2) * learned.sigma_y), 1e-5)

    grid = np.linspace(-25, 25, 501)
    fits = [dense(X, Y, SCALE * np.exp(x / 2)) for x in grid]
    signal = np.exp(grid) * (X[:, 1:].var(0) * N @ SCALE[1:] ** 2) / top.n
    heights = [profile(X, Y, x) for x in grid] + np.log(signal / (1 + signal)) / 2
    weights = special.softmax(heights)
    average = lambda function: np.tensordot(weights, [function(f) for f in fits], 1)
    mean, S = average(lambda f: f.mean), average(lambda f: f.E) / top.n
    within = average(lambda f: np.outer(f.V.diagonal(), f.E.diagonal())) / (top.n - 2)
    std = np.sqrt(within + average(lambda f: (f.mean - mean) ** 2))
    assert (abs(post.mean - mean) <= 0.01 * std + 1e-12).all()
    assert_allclose(post.noise_cov, S, rtol=0.01)
    assert_allclose(post.std, std, rtol=0.02, atol=1e-12)

    # What takes a fit takes the mixture too.
    X_new, Y_new = (a[:1] for a in data(1))
    gain = blr.update(post, X_new, Y_new).log_evidence - post.log_evidence
    assert_allclose(gain, blr.predict(post, X_new).log_prob(Y_new)[0])
    refit = blr.fit(X, Y, learned.prior, learned.sigma_y, noise_dof=0, correlated=True)
    assert_same(learn(X, Y, noise_dof=0, integrate=False).posterior, refit)
    # For `loo`, a fit stands for it that has its mean, and shrinks as much.
    scale = np.asarray(post._basis.scale).T
    pull = np.where(scale < np.inf, scale / post.sigma_y, 0) ** 2 * (X.T @ (Y - X @ post.mean))
    prior = blr.Prior(post.mean - pull, scale)
    stand_in = blr.fit(X, Y, prior, post.sigma_y, noise_dof=0, correlated=True)
    assert_allclose(*(blr.loo(p, X, Y).log_prob(Y) for p in (post, stand_in)))


@pytest.mark.parametrize(
    "options",
    [
        {},
        pytest.param({"scale_mode": "fixed"}, marks=pytest.mark.slow),
        pytest.param({"sigma_y": SIGMA, "noise_dof": DOF}, marks=pytest.mark.slow),
    ],
)
def test_learning_one_output_is_as_without_correlation(options):
    (X, Y), prior = data(), blr.Prior(MEAN[:, 0], SCALE)
    joint = blr.learn(X, Y[:, :1], prior, correlated=True, **options)
    alone = blr.learn(X, Y[:, 0], prior, **options)
    assert_allclose(joint.prior.scale[:, 0], alone.prior.scale, rtol=1e-5)
    assert_allclose(joint.log_evidence, alone.log_evidence, rtol=1e-5)
    for name in "mean", "std", "sigma_y", "dof":
        found, expected = (np.ravel(getattr(a.posterior, name)) for a in (joint, alone))
        assert_allclose(found, expected, rtol=2e-3)


def test_learning_needs_as_many_free_rows_as_outputs(x64):
    X, Y = data()
    with pytest.warns(RuntimeWarning, match="as many rows as outputs"):
        learned = learn(X, Y, mask=np.arange(N) < K)
    assert learned.status == blr.Status.IMPROPER
    assert learn(X, Y, mask=np.arange(N) <= K).status == blr.Status.OK


@pytest.mark.slow
def test_learning_with_a_guess_maximises_the_matrix_t(x64):
    (X, Y), sigma = data(), np.array([0.7, 1.0, 2.0])
    evidence = lambda x: matrix_t(dense(X, Y, SCALE * np.exp(x / 2)), sigma)
    learned = learn(X, Y, sigma_y=sigma, noise_dof=DOF)
    assert_allclose(learned.log_evidence, evidence(maximum(evidence)))
    assert learned.posterior.dof == DOF + N - 1


@pytest.mark.slow
def test_learning_has_derivatives_in_a_batch(x64):
    def loss(X, Y):
        learned = learn(X, Y)
        post = learned.posterior
        parts = learned.log_evidence, learned.sigma_y, post.mean, post.std[:2], post.noise_cov
        return sum(jnp.sin(part).sum() for part in parts)

    points = [data(0), data(1, signal=0.0)]
    gradients = jax.jit(jax.vmap(jax.grad(loss, (0, 1))))(*map(np.stack, zip(*points)))
    for i, point in enumerate(points):
        step, expected = slope(loss, point)
        found = sum((g[i] * s).sum() for g, s in zip(gradients, step))
        assert_allclose(found, expected, rtol=1e-3)


def test_results_are_saved_and_pickled(x64, tmp_path):
    X, Y = data()
    post, summary = fit(X, Y), blr.summarize(X, Y, correlated=True)
    for result in post, summary, blr.predict(post, X), blr.loo(post, X, Y), learn(X, Y):
        blr.save(tmp_path / "result.npz", result)
        pickled = pickle.dumps(result)
        assert b"jaxblr._model" not in pickled
        for again in blr.load(tmp_path / "result.npz"), pickle.loads(pickled):
            assert jax.tree.structure(again) == jax.tree.structure(result)
            for a, b in zip(*map(jax.tree.leaves, (again, result))):
                np.testing.assert_array_equal(a, b)
