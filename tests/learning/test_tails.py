"""Student-t noise in `learn`, against quadrature, SciPy and identities."""

import pickle
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special, stats

import jaxblr as blr
from jaxblr._learning.noise import mixing, tails

pytestmark = pytest.mark.usefixtures("x64")

robust = partial(blr.learn, tails="student")
PRIOR, FLAT = blr.Prior(0.0, [np.inf, 1, 1]), blr.Prior(0.0, np.inf)


def problem(n=60, d=3, dof=3.0, batch=(), seed=0):
    rng = np.random.default_rng(seed)
    X, w = rng.normal(size=(*batch, n, d)), rng.normal(size=(*batch, d, 1))
    X[..., 0] = 1
    return X, (X @ w)[..., 0] + rng.standard_t(dof, (*batch, n))


X, y = problem()
i = np.arange(len(y))


def described(learned):
    post = learned.posterior
    return np.hstack([post.mean, post.std, learned.sigma_y, learned.tail_dof, learned.log_evidence])


@pytest.mark.parametrize("dof", [2.5, "student"])
def test_the_posterior_is_that_of_quadrature(dof):
    """Over a slope, the log scale and the log dof."""
    x = X[:, 1:2]
    target = y - X @ np.linalg.lstsq(X, y)[0] + x[:, 0]
    learned = blr.learn(x, target, FLAT, scale_mode="fixed", tails=dof)
    w, scale = np.linspace(0, 2, 161), np.geomspace(0.3, 3, 30)[:, None]
    dofs = np.geomspace(1, 150, 25) if dof == "student" else [dof]
    logs = [
        stats.t.logpdf((target[:, None] - x * w)[:, None], nu, scale=scale).sum(0)
        + (2 * np.log(nu) - 0.1 * nu)
        for nu in dofs
    ]
    mass = special.softmax(logs).sum((0, 1))
    lower, upper = np.interp([0.025, 0.975], mass.cumsum() - mass / 2, w)
    post = learned.posterior
    assert abs(post.mean[0] - mass @ w) < 0.1 * post.std[0]
    assert_allclose(np.diff(post.interval(), axis=0), upper - lower, rtol=0.1)
    assert 58 < post.dof < 59.001 and learned.tail_dof < 10


@pytest.mark.parametrize("outlier", [0, 1e6])
def test_the_evidence_is_that_of_the_student_t(outlier):
    target, w = y + outlier * (i == 0), np.linspace(-8, 8, 4001)
    learned = blr.learn(X[:, :1], target, blr.Prior(0.5, 2.0), 1.2, scale_mode="fixed", tails=3)
    logs = stats.t.logpdf(target[:, None], 3, w, 1.2).sum(0) + stats.norm.logpdf(w, 0.5, 2)
    assert_allclose(learned.log_evidence, special.logsumexp(logs, b=w[1] - w[0]), atol=0.15)
    assert learned.posterior.log_evidence == learned.log_evidence
    assert (learned.sigma_y, learned.tail_dof, learned.posterior.dof) == (1.2, 3, np.inf)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"tails": 30},
        {"sigma_y": 1.0, "integrate": False},
        {"scale_mode": "ard"},
        {"scale_mode": "fixed", "prior": blr.Prior.from_cov(0.3, np.eye(3) + 0.5)},
        {"blocks": [0, 0, 1]},
    ],
    ids=lambda options: "-".join(options),
)
@pytest.mark.parametrize("size", [1e6, 1e30])
def test_a_gross_error_moves_nothing(options, size):
    options = {"prior": PRIOR} | options
    clean = robust(X, y, mask=i > 0, **options)
    spoiled = robust(X, y + size * (i == 0), **options)
    blr.check(spoiled)
    assert (abs(spoiled.posterior.mean - clean.posterior.mean) <= 0.02 * clean.posterior.std).all()
    assert_allclose(described(spoiled)[3:-1], described(clean)[3:-1], rtol=0.02)
    assert spoiled.row_weights[0] < 1e-9 and clean.row_weights[0] == 0


def test_a_gross_error_cannot_hide_behind_its_leverage():
    X, y = problem(12, 4, 1e3, (300,))
    fit = jax.vmap(lambda X, y, mask: robust(X, y, mask=mask).posterior, (0, 0, None))
    clean, spoiled = fit(X, y, i[:12] > 0), fit(X, y + 1e6 * (i[:12] == 0), i[:12] >= 0)
    assert np.quantile(abs(spoiled.mean - clean.mean) / clean.std, 0.99) < 0.1
    assert abs(spoiled.mean).max() < 10


@pytest.mark.parametrize("dof", [1e6, 3, 1.5])
def test_new_rows_are_covered_and_normal_noise_costs_little(dof):
    X, y = problem(200, 4, dof, (400,))
    pred, plain = (
        blr.predict_batch(blr.learn_batch(X[:, :100], y[:, :100], tails=t).posterior, X[:, 100:])
        for t in ("student", "normal")
    )
    new = y[:, 100:]
    for level, slack in (0.5, 0.025), (0.8, 0.02), (0.95, 0.015), (0.99, 0.01):
        lower, upper = pred.interval(level)
        assert_allclose(((lower < new) & (new < upper)).mean(), level, atol=slack)
    assert (pred.log_prob(new) - plain.log_prob(new)).mean() > (-0.01 if dof > 3 else 0.1)


def test_the_predictive_is_the_sum_of_the_function_and_the_noise():
    post = blr.learn(X, y, PRIOR, tails=5).posterior
    new = np.array([[0, 0, 0], [1, 0, 0], [1, 6, 0], [1, 500, 0.0]])  # from all noise to none
    pred, rng = blr.predict(post, new), np.random.default_rng(0)
    noise = post.sigma_y * rng.standard_t(5, (100_000, 4))
    spread = np.sqrt(post.dof / rng.chisquare(post.dof, (100_000, 1)))
    reference = pred.mean + spread * (pred.latent_scale * rng.normal(size=noise.shape) + noise)
    for draws in reference, blr.sample_predictive(jax.random.key(0), post, new, 100_000):
        assert_allclose(draws.std(0), pred.std, rtol=0.02)
        for level in 0.5, 0.95, 0.99:
            lower, upper = pred.interval(level)
            inside = ((lower < draws) & (draws < upper)).mean(0)
            assert_allclose(inside, level, atol=0.02 * (1 - level) ** 0.5)
            assert_allclose(pred.cdf(upper), (1 + level) / 2, atol=1e-9)
    slopes = jax.grad(lambda at: pred.cdf(at).sum())(upper)
    assert_allclose(pred.log_prob(upper), np.log(slopes), 1e-7)
    assert_allclose(np.diag(blr.predict_cov(post, new)), pred.std**2)
    assert_allclose(np.diag(blr.predict_cov(post, new, latent=True)), pred.latent_std**2)
    latent = stats.t(post.dof, pred.mean[1:], pred.latent_scale[1:])
    assert_allclose(np.array(pred.interval(0.9, latent=True))[:, 1:], latent.interval(0.9))
    assert_allclose(pred.cdf(upper, latent=True)[1:], latent.cdf(upper[1:]))


def test_a_noise_without_a_variance_and_rows_without_a_weight():
    post = blr.learn(X, y, PRIOR, tails=1.5).posterior
    pred, cov = blr.predict(post, X[:3], weights=[1, 4, 0]), blr.predict_cov(post, X[:3])
    assert np.isinf(pred.std).all() and np.isfinite(pred.latent_std).all()
    assert_array_equal(np.isinf(cov), np.eye(3))
    assert_array_equal(np.isinf(pred.interval()[1]), [False, False, True])
    assert pred.log_prob(y[:3])[2] == 0 and pred.cdf(y[:3])[2] == 0.5
    assert_allclose(blr.predict(post, X[0]).interval()[1], pred.interval()[1][0])


def test_weights_masks_and_counts_mean_what_they_do_in_a_fit():
    counts, weights = i % 3, 1.0 + i % 4
    counted = robust(X, y, PRIOR, counts=counts, weights=weights)
    root = np.sqrt(weights).repeat(counts)
    repeated = robust(X.repeat(counts, 0) * root[:, None], y.repeat(counts) * root, PRIOR)
    jacobian = np.log(root).sum() * (np.arange(9) == 8)
    assert_allclose(described(counted), described(repeated) + jacobian, 1e-7)
    assert_allclose(np.repeat(counted.row_weights, counts), repeated.row_weights, 1e-7)
    masked = robust(X, np.where(i % 5, y, np.nan), PRIOR, mask=i % 5 > 0)
    assert_allclose(described(masked), described(robust(X[i % 5 > 0], y[i % 5 > 0], PRIOR)), 1e-7)


def test_small_counts_make_no_gross_errors():
    X, y = problem(400, 1, 2.0)
    assert robust(X, y, counts=np.full(400, 0.02)).row_weights.min() > 1e-3


def test_units_and_offsets_do_not_matter():
    moved = robust(X + np.array([0, 1e8, 0]), 1e-20 * (y + 1e8), PRIOR)
    plain = robust(X, y, PRIOR)
    assert_allclose(1e20 * moved.posterior.mean[1:], plain.posterior.mean[1:], atol=1e-4)
    assert_allclose(moved.row_weights, plain.row_weights, 1e-3)


@pytest.mark.parametrize("wide_input", [False, True])
def test_float32(wide_input):
    target = y + 1e6 * (i == 0)
    expected = described(robust(X, target, PRIOR))
    with jax.enable_x64(False):
        data = (X, target) if wide_input else (jnp.asarray(X), jnp.asarray(target))
        learned = robust(*data, blr.Prior(0.0, [np.inf, 1, 1]))
        pred = blr.predict(learned.posterior, X[:2])
        floats = jax.tree.leaves((learned, pred, pred.interval(), pred.std))
        assert {a.dtype.itemsize for a in floats} == {1, 4}
        assert_allclose(described(learned), expected, 1e-4)


def test_each_output_is_learned_alone():
    Y = np.column_stack([y, problem(dof=50, seed=1)[1], np.where(i == 3, np.nan, y)])
    mask = np.column_stack([i > 4, i >= 0, i >= 0])
    both = jax.jit(robust)(X, Y, PRIOR, mask=mask)
    assert both.posterior.status_per_output.tolist() == [0, 0, blr.Status.INVALID_INPUT]
    pred = blr.predict(jax.jit(robust)(X, Y[:, :2], PRIOR, mask=mask[:, :2]).posterior, X[:5])
    for k in range(2):
        alone = robust(X, Y[:, k], PRIOR, mask=mask[:, k])
        own = blr.predict(alone.posterior, X[:5])
        assert_allclose(both.posterior.std[:, k], alone.posterior.std)
        assert_allclose(both.row_weights[:, k], alone.row_weights)
        assert_allclose(pred.interval()[1][:, k], own.interval()[1])
        assert_allclose(pred.log_prob(Y[:5, :2])[:, k], own.log_prob(Y[:5, k]))


def test_a_bad_data_set_spoils_only_itself():
    X, y = problem(40, batch=(9,))
    good = blr.learn_batch(X, y, PRIOR, tails="student")
    y[1, 5], y[2, :30], X[3, :, 0] = np.nan, 0, 0
    with pytest.warns(RuntimeWarning, match="Ties in y"):
        batch = blr.learn_batch(X, y, PRIOR, tails="student")
    assert batch.status.tolist() == [0, 3, 1, 2, 0, 0, 0, 0, 0]
    assert_array_equal(batch.converged, batch.status == 0)
    assert batch.row_weights.shape == (9, 40) and np.isnan(batch.tail_dof[1:4:2]).all()
    assert_array_equal(batch.posterior.mean[4:], good.posterior.mean[4:])
    assert_allclose(described(batch[0]), described(robust(X[0], y[0], PRIOR)), 1e-7)


def test_a_list_of_data_sets_keeps_its_rows():
    batch = blr.learn_batch([X[:20], X], [y[:20], y], PRIOR, tails=4, weights=[None, 1.0 + i])
    assert batch.row_weights.shape == (2, 60) and not batch.row_weights[0, 20:].any()
    assert_allclose(described(batch[0]), described(blr.learn(X[:20], y[:20], PRIOR, tails=4)))
    assert_allclose(described(batch[1]), described(blr.learn(X, y, PRIOR, tails=4, weights=1 + i)))


@pytest.mark.parametrize("tied", [33, 45, 55])
def test_ties_are_reported(tied):
    with pytest.warns(RuntimeWarning, match='Ties in y.*tails="normal"'):
        learned = robust(X, np.where(i < tied, 0, y), PRIOR)
    with pytest.raises(ValueError, match="Ties in y"):
        blr.check(learned)


def test_repeated_rows_of_wide_data_are_reported():
    with pytest.warns(RuntimeWarning, match="repeated rows"):
        robust(*problem(20, 40), counts=np.full(20, 2))


def test_an_exact_fit_and_too_few_rows():
    exact = robust(X, X @ [1, 2, 3] + 100 * (i == 0), PRIOR)
    assert_allclose(exact.posterior.mean, [1, 2, 3])
    assert exact.converged and exact.sigma_y < 1e-6
    with pytest.warns(RuntimeWarning, match="IMPROPER"):
        assert np.isnan(robust(X, y, FLAT, mask=i < 3).sigma_y)


@pytest.mark.parametrize("mode", ["shared", "ard"])
def test_more_features_than_rows_do_not_fit_the_noise(mode):
    X, y = problem(120, 40, 1e3, (40,))
    post = blr.learn_batch(X[:, :20], y[:, :20], scale_mode=mode, tails="student").posterior
    lower, upper = blr.predict_batch(post, X[:, 20:]).interval(0.8)
    assert 0.75 < ((lower < y[:, 20:]) & (y[:, 20:] < upper)).mean() < 0.9


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [{}, {"tails": 4, "scale_mode": "ard"}, {"scale_mode": "fixed", "integrate": False}],
    ids=lambda options: "-".join(options),
)
def test_gradients_are_those_of_finite_differences(options):
    @jax.jit
    def loss(X_fit, y_fit, weights, counts, mean, scale, sigma):
        prior, held = blr.Prior(mean, scale), sigma if "integrate" in options else None
        rows = {"weights": weights, "counts": counts, "mask": i != 7}
        learned = robust(X_fit, y_fit, prior, held, **rows, **options)
        pred = blr.predict(learned.posterior, X[:5])
        scores = pred.log_prob(y[:5]) + pred.interval()[1] + learned.row_weights[:5]
        return scores.sum() + learned.log_evidence + learned.tail_dof + learned.posterior.std.sum()

    target = np.where(i == 7, np.nan, y + 1e6 * (i == 10))
    point = X, target, 1.0 + i % 2, 1.0 + i % 3, np.full(3, 0.1), np.array([3.0, 1, 2]), 1.3
    slopes, rng = jax.grad(loss, range(7))(*point), np.random.default_rng(0)
    for k, slope in enumerate(slopes):
        step = 1e-5 * rng.normal(size=slope.shape)
        at = lambda sign, k=k, step=step: loss(*point[:k], point[k] + sign * step, *point[k + 1 :])
        assert_allclose((slope * step).sum(), (at(1) - at(-1)) / 2, 1e-4, 1e-10)


def test_what_takes_a_posterior_keeps_the_tails_or_refuses(tmp_path):
    learned = robust(X, y, PRIOR)
    post, pred = learned.posterior, blr.predict(learned.posterior, X[:3])
    for function in blr.update, blr.loo:
        with pytest.raises(ValueError, match=r"heavy tails.*learn"):
            function(post, X, y)
    for moved in blr.drift(post, blr.Prior(0.0, 0.0)), blr.discount(post, 1.0):
        assert_allclose(blr.predict(moved, X[:3]).interval(), pred.interval())
    weights = stats.multivariate_t(post.mean, post.cov * (1 - 2 / post.dof), post.dof)
    draws = blr.sample(jax.random.key(0), post, 20_000)
    assert_allclose(draws.std(0), post.std, 0.02)
    assert_allclose(post.log_prob(draws[:3]), weights.logpdf(draws[:3]))
    assert_allclose([post.entropy, blr.kl(post, post)], [weights.entropy(), 0], atol=1e-9)
    for result in learned, post, pred:
        blr.save(tmp_path / "result.npz", result)
        for copy in blr.load(tmp_path / "result.npz"), pickle.loads(pickle.dumps(result)):
            jax.tree.map(assert_allclose, copy, result)


def test_refusals():
    for options, message in [
        ({"tails": "heavy"}, "tails must be"),
        ({"tails": 0.5}, "tails must be"),
        ({"noise_dof": 3}, "Drop it"),
        ({"correlated": True}, "Drop correlated"),
        ({"weights": i - 1}, "weights is negative"),
    ]:
        with pytest.raises(ValueError, match=message):
            robust(X, y, **options)
    with pytest.raises(ValueError, match="Pass the rows"):
        blr.learn_from_summary(blr.summarize(X, y), tails=4)
    assert blr.learn(X, y, tails=np.inf).tail_dof is None


def test_the_steps_take_numpy():
    fit = tails.Round(y - y.mean(), np.full(60, 1 / 60), np.ones(60), np.ones(60))
    before = mixing.Noises(np.float64(1), np.float64(4))
    found = tails.reweighted(fit, before, True, True), tails.working(fit, before.dof)
    assert not any(isinstance(a, jax.Array) for a in jax.tree.leaves(found))
