"""The integrated posterior and `noise="independent"`: against quadrature, NUTS and simulations."""

import pickle
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import jaxblr as blr
from benchmarks import reference
from benchmarks.learning import coverage, hierarchies
from benchmarks.learning import integrate as benchmark
from jaxblr._backend import library
from jaxblr.sklearn import BayesianLinearRegressor

from ..problems import ordinary

learn, plug_in = blr.learn, partial(blr.learn, integrate=False)


def by_quadrature(X, y, scale, weights, sigma, fixed):
    """The mixture over a fine grid of prior scales and noises, from the NumPy reference."""
    flat, root = np.isinf(scale), np.sqrt(weights)[:, None]
    A, F = root * X * np.where(flat, 0, scale), root * X[:, flat]
    signal = np.sum((A - F @ np.linalg.lstsq(F, A)[0]) ** 2) / (len(X) - flat.sum())
    nodes, noises = [], np.exp(np.linspace(-3, 3, 25)) if sigma is None else [sigma]
    for noise in noises:
        for ratio in [None] if fixed else np.exp(np.linspace(-8, 10, 46)):
            factor = 1 if fixed else ratio * noise / np.sqrt(signal)
            post = reference.fit(X, y, 0.3, factor * scale, noise, weights=weights)
            prior = 0 if fixed else np.log(ratio / np.hypot(1, ratio))
            nodes.append((post.log_evidence + prior, post.mean, post.scale_matrix))
    heights, means, covs = map(np.array, zip(*nodes))
    p = np.exp(heights - heights.max())
    if sigma is None and not fixed:  # no ratio adds more noise than the noisiest 2.5% typically do
        table = p.reshape(len(noises), -1)
        each, variances = table.sum(0) / p.sum(), noises**2 @ table / table.sum(0)
        tail = np.diff(np.minimum(each.cumsum(), 0.025), prepend=0)
        p = (table * np.minimum(1, stats.gmean(variances, weights=tail) / variances)).ravel()
    return np.average(means, 0, p), np.average(covs, 0, p) + np.cov(means.T, aweights=p, bias=True)


@pytest.mark.accuracy
@pytest.mark.parametrize("sigma, mode", [(None, "shared"), (0.8, "shared"), (None, "fixed")])
def test_one_scale_is_the_mixture(x64, sigma, mode):
    (X, y), weights = ordinary(11, 5), np.linspace(0.5, 2, 11)
    X[:, 1], scale = 1, np.array([0.5, np.inf, 0, 2, 1])
    arguments = X, y, blr.Prior(0.3, scale), sigma
    learned, plain = (f(*arguments, scale_mode=mode, weights=weights) for f in (learn, plug_in))
    post, (mean, cov) = (
        learned.posterior,
        by_quadrature(X, y, scale, weights, sigma, mode == "fixed"),
    )
    assert_allclose(post.mean, mean, atol=1e-3)
    assert_allclose(post.cov, cov, atol=3e-3 * cov.max())
    assert post.std[2] == 0 and post.dof == (10 if sigma is None else np.inf)
    assert learned.log_evidence == post.log_evidence == plain.log_evidence
    assert learned.sigma_y == plain.sigma_y and (learned.prior.scale == plain.prior.scale).all()


def test_flat_weights_alone_give_least_squares(x64):
    (X, y), prior = ordinary(9, 3), blr.Prior(0.0, np.inf)
    expected = blr.fit(X, y, prior, 1.0, noise_dof=0).interval()
    for mode in "shared", "ard":
        assert_allclose(learn(X, y, prior, scale_mode=mode).posterior.interval(), expected)


@pytest.mark.parametrize("mode", ["shared", "ard"])
@pytest.mark.parametrize("outputs", [(), (3,)])
def test_units_and_offsets_do_not_matter_in_float32(mode, outputs):
    X, y = ordinary(14, 4, outputs, dtype="float32")
    X[:, 0], X[:, 1], prior = 1, np.arange(14), blr.Prior(0.0, [np.inf, 1, 1, 1])
    moved = (X + np.float32([0, 2000, 0, 0])) * np.float32(2**-20)
    a = learn(X, y, prior, scale_mode=mode).posterior
    b = learn(moved, y * 2**30, prior, scale_mode=mode).posterior
    assert a.status == b.status == blr.Status.OK
    assert_allclose(
        blr.predict(b, moved).interval(), 2**30 * np.array(blr.predict(a, X).interval()), 1e-3
    )


@pytest.mark.parametrize("mode", ["shared", "fixed", "ard"])
def test_plenty_of_data_cost_no_width(x64, mode):
    X, Y = ordinary(2000, 40, (2,))
    a, b = (f(X, Y, blr.Prior(), scale_mode=mode).posterior for f in (learn, plug_in))
    clear = abs(np.asarray(b.mean)) > 12 * np.asarray(a.std)  # ARD's plain SDs shrink near 0
    assert_allclose(np.asarray(a.std / b.std)[clear], 1, 0.02)


def widths(shares):
    """The widths of intervals with this coverage, over those that would cover as they claim."""
    return np.divide(*stats.norm.ppf((1 + np.array([shares, coverage.LEVELS])) / 2))


BY_CHAINS = "ARD, 12 features, 20 rows", "16 features"


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[pytest.mark.slow] * any(part in name for part in BY_CHAINS))
        for name in coverage.CASES
    ],
)
def test_intervals_cover(name):
    weights, new, *population = map(widths, coverage.CASES[name](1000))
    # The weights are not drawn from the hyperprior, which shows where it outweighs the data.
    scant = name.startswith("ARD") or name in ("12 features, 6 rows", "12 features, 12 rows")
    assert (weights > (0.794 if scant else 0.92)).all() and (weights < 1.12).all(), weights
    assert (new > 0.92).all() and (new < 1.15).all(), new
    for width in population:  # a few groups say so little of it that it errs on the wide side
        most = 1.5 if name.startswith("2 ") else 1.32
        assert (width > 0.9).all() and (width < most).all(), width


@pytest.mark.slow
@pytest.mark.parametrize("name", benchmark.SMALL)
def test_the_moments_are_those_of_nuts(x64, name):
    ours, model, args = benchmark.SMALL[name]
    if len(args[0]) < args[0].shape[1]:
        model = hierarchies.wide_data_set
    draws = hierarchies.sampler(model, *args, draws=20_000)(jax.random.key(0))
    mean, sd = benchmark.errors(ours(*args), np.asarray(draws))
    assert mean < 0.1 and sd < 0.15


def groups(count=7, rows=4, spare=1):
    X, y, ids, _ = hierarchies.small_groups(count, rows)
    return X, y, partial(blr.summarize_groups, group=ids, n_groups=count + spare)


def each_kind():
    X, y = ordinary(9, 3)
    yield from (learn(X, y, scale_mode=mode).posterior for mode in ("shared", "ard"))
    X, y, summarize = groups()
    yield blr.learn_pooled(summarize(X, y), integrate=True).posterior[0]
    yield blr.learn_pooled(summarize(X, y), noise="independent").posterior[0]


def test_the_result_updates_samples_and_saves(x64, tmp_path):
    for post in each_kind():
        x, y = np.ones((1, len(post.mean))), np.ones(1)
        pred, later = blr.predict(post, x), blr.update(post, x, y)
        step = stats.t.logpdf(y, post.dof, pred.mean, pred.scale)[0]
        assert_allclose(later.log_evidence, post.log_evidence + step)
        gain = (post.cov @ x.T / pred.std**2)[:, 0]
        assert_allclose(later.mean, post.mean + gain * (y - pred.mean))
        draws = blr.sample(jax.random.key(0), post, 20_000)
        assert_allclose(np.quantile(draws, [0.1, 0.9], 0), post.interval(0.8), atol=0.05)

        blr.save(tmp_path / "post.npz", post)
        for back in blr.load(tmp_path / "post.npz"), pickle.loads(pickle.dumps(post)):
            assert_allclose(back.cov, post.cov)
            with pytest.raises(ValueError, match="post is a mixture"):
                blr.loo(back, 100 * x, y)


def readings(post):
    return post.mean, post.scale, post.sigma_y, 1 / post.dof, post.log_evidence, post.status


@pytest.mark.native
@pytest.mark.slow
@pytest.mark.parametrize(
    "mode, shape, sigma, dof",
    [
        ("shared", (12, 5, ()), None, None),
        ("shared", (20, 36, (2,)), None, None),
        ("shared", (12, 5, (2,)), np.array([0.5, 2]), 3.0),
        ("fixed", (4, 5, (2,)), None, None),
        ("ard", (12, 5, (2,)), None, None),
        ("ard", (4, 5, ()), 0.5, None),
    ],
)
def test_the_paths_agree_on_one_data_set(x64, mode, shape, sigma, dof):
    (X, y), scale = ordinary(*shape, batch=(6,)), np.ones((6, shape[1]))
    X[1, :, 1], X[2, :, 0], X[3, 0, 0], X[4, :, 2] = X[1, :, 0], 1, np.nan, 0
    scale[2, :2], X[2, :, 2], y[5] = (np.inf, 0), X[2, :, 2] + 2000, 1e-3 * y[5]

    def run(X, y, scale):
        prior = blr.Prior(0.1, scale)
        return readings(learn(X, y, prior, sigma, scale_mode=mode, noise_dof=dof).posterior)

    with library.forced("jax"):
        expected = jax.jit(jax.vmap(run))(X, y, scale)
    for instructions in library.instruction_sets():
        with library.forced(instructions):
            for a, b in zip(jax.jit(jax.vmap(run))(X, y, scale), expected):
                assert_allclose(a, b, 1e-3, 1e-6)


@pytest.mark.native
@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"cov": "diagonal"}], ids=str)
def test_the_paths_agree_on_groups(x64, options):
    X, y, summarize = groups(9, 6)

    def run():
        learned = blr.learn_pooled(summarize(X, y), integrate=True, **options)
        return *readings(learned.posterior), learned.mean_cov

    with library.forced("jax"):
        expected = run()
    for a, b in zip(run(), expected):
        assert_allclose(a, b, 1e-3, 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["shared", "two outputs", "fixed", "ard", "groups", "independent"])
def test_gradients_match_finite_differences(x64, kind):
    X, y, summarize = groups()
    X = X if kind in ("groups", "independent") else np.column_stack([X, np.eye(len(X))[:, :3]])

    def score(X, y):
        if kind in ("groups", "independent"):
            options = {"integrate": True} if kind == "groups" else {"noise": kind}
            post = blr.learn_pooled(summarize(X, y), **options).posterior[0]
        else:  # the last three columns tie as singular values
            y = jnp.stack([y, y[::-1]], 1) if kind == "two outputs" else y
            mode = kind if kind in ("fixed", "ard") else "shared"
            post = learn(X, y, blr.Prior(0.1, [np.inf, 1, 1, 1, 1]), scale_mode=mode).posterior
        pred = blr.predict(post, jnp.ones((1, X.shape[1])))
        return pred.mean.sum() + pred.std.sum() + post.log_evidence

    (dX, dy), h = ordinary(*X.shape, seed=1), 1e-4
    slopes = jax.jit(jax.grad(score, (0, 1)))(X, y)
    expected = (score(X + h * dX, y + h * dy) - score(X - h * dX, y - h * dy)) / (2 * h)
    # Along a standard normal direction, the error is about the norm of the gradient's error.
    norm = np.sqrt(sum(np.vdot(a, a) for a in slopes))
    assert abs(np.vdot(slopes[0], dX) + slopes[1] @ dy - expected) < 0.01 * norm


def test_an_sd_of_zero_warns_and_names_the_option():
    X, y = np.float32([[1], [1], [-1], [-1]]), np.float32([1, -1, 1, -1.1])
    batch = lambda X, y: blr.learn_batch(X[None], y[None], integrate=False)
    for call in plug_in, batch, BayesianLinearRegressor(integrate=False).fit:
        with pytest.warns(UserWarning, match="SD of exactly 0.*integrate=True"):
            call(X, y)
    assert BayesianLinearRegressor().fit(X, y).coef_std_ > 0.3


@pytest.mark.filterwarnings("error")
def test_pinned_weights_and_ard_do_not_warn():
    X, y = ordinary(20, 2)
    assert plug_in(X, y, blr.Prior(0.0, [1, 0])).posterior.std[1] == 0
    assert not plug_in(X, y - X @ np.linalg.lstsq(X, y)[0], scale_mode="ard").posterior.std.any()


def noise_that_goes_with_level(seed, count=200, rows=50):
    rng, ids = np.random.default_rng(seed), np.arange(count * rows) // rows
    level = rng.normal(5, 1, count)
    draw = lambda: level[ids] + (0.2 * np.exp(-0.35 * (level - 5)))[ids] * rng.normal(size=len(ids))
    return pd.DataFrame({"g": ids, "y": draw()}), level, draw()


@pytest.mark.parametrize("integrate", [False, True])
def test_independent_noises_leave_the_population_unbiased(integrate, tmp_path):
    covered = []
    for seed in range(5):
        table, level, new = noise_that_goes_with_level(seed)
        fit = blr.fit_groups(table, y="y", x=[], by="g", noise="independent", integrate=integrate)
        population, own, pred = fit.population().iloc[0], fit.coefficients(), fit.predict(table)
        assert fit.converged and abs(population["mean"] - level.mean()) < 0.5 * population["std"]
        pairs = ((own.lower, own.upper), level), ((pred.lower, pred.upper), new)
        covered.append([coverage.covers(*pair) for pair in pairs])
    assert_allclose(np.mean(covered, 0), 0.95, atol=0.02)
    blr.save(tmp_path / "fit.npz", fit)
    assert blr.load(tmp_path / "fit.npz").predict(table).equals(pred)


@pytest.mark.parametrize("jitter", [0, 1e-6])
def test_constant_groups_do_not_decide_the_others(jitter):
    rng, g = np.random.default_rng(0), np.arange(50).repeat(30)
    noise = rng.normal(size=1500)
    y = np.where(g < 5, jitter * noise, 100 + 10 * rng.normal(size=50)[g] + noise)
    fit = blr.fit_groups(pd.DataFrame({"g": g, "y": y}), y="y", x=[], by="g", noise="independent")
    assert_allclose(fit.coefficients()["mean"], y.reshape(50, 30).mean(1), atol=0.02)
    assert_allclose(fit.coefficients()["std"], 30**-0.5, 0.2)

    counts = rng.poisson(np.exp(rng.normal(-0.7, 1.2, 100)).repeat(8))
    table = pd.DataFrame({"g": np.arange(800) // 8, "y": counts})
    fit = blr.fit_groups(table, y="y", x=[], by="g", noise="independent")
    assert 0.7 < fit.predict(table)["mean"].mean() / counts.mean() < 1.1


def coverage_of_a_second_row(seed, rows, noise, between):
    """The chance that the intervals hold new values. A share of the variance is between groups."""
    rng, g = np.random.default_rng(seed), np.arange(rows) % 72
    x, e = rng.normal(size=(2, rows))
    mean, sd = x + np.sqrt(2 * between) * rng.normal(size=72)[g], np.sqrt(2 * (1 - between))
    table = pd.DataFrame({"g": g, "x": x, "y": mean + sd * e})
    pred = blr.fit_groups(table, y="y", x="x", by="g", noise=noise).predict(table)
    assert (pred.upper - pred.lower).max() < 2 * 3.92 * np.sqrt(2)  # twice that with no groups
    return np.mean(stats.norm.cdf(pred.upper, mean, sd) - stats.norm.cdf(pred.lower, mean, sd))


@pytest.mark.parametrize("noise", ["shared", "independent"])
@pytest.mark.parametrize("rows", [72, 73, 144])
@pytest.mark.filterwarnings("ignore:The groups have too few rows")
def test_groups_without_spare_rows_keep_their_noise(rows, noise):
    """One row a group cannot split the variance, so only the mean over the splits can be 95%."""
    case = partial(coverage_of_a_second_row, rows=rows, noise=noise)
    splits = [case(seed, between=(seed + 0.5) / 60) for seed in range(60)]
    only_noise = [case(seed, between=0) for seed in range(6)]
    assert_allclose(np.mean(splits), 0.95, atol=0.02)
    assert np.mean(only_noise) > (0.92 if rows == 144 else 0.8) and min(only_noise) > 0.6


def test_the_evidence_of_independent_noises_is_their_integral():
    table = noise_that_goes_with_level(0, 30, 8)[0]
    fit = blr.fit_groups(table, y="y", x=[], by="g", noise="independent", prior=blr.Prior(5.0, 1.0))
    noises = stats.invgamma(fit.noise_dof / 2, scale=fit.noise_dof * fit.sigma_y**2 / 2)
    Y, nodes = table.y.to_numpy().reshape(30, 8), noises.ppf((np.arange(1000) + 0.5) / 1000)
    densities = [stats.multivariate_normal(np.full(8, 5), 1 + v * np.eye(8)).pdf(Y) for v in nodes]
    assert_allclose(fit.log_evidence, np.log(np.mean(densities, 0)).sum(), atol=0.2)


def test_under_a_flat_prior_the_shared_noise_gives_least_squares():
    table = noise_that_goes_with_level(0, 2, 3)[0]
    fit = blr.fit_groups(table, y="y", x=[], by="g", prior=blr.Prior(0.0, np.inf), integrate=True)
    half = stats.t.ppf(0.975, 4) * np.sqrt(table.groupby("g").y.var().mean() / 3)
    assert_allclose(fit.coefficients().upper, table.groupby("g").y.mean() + half, 1e-6)


@pytest.mark.slow
def test_ard_has_no_gradient_in_the_scales_that_it_replaces(x64):
    X, y = ordinary(20, 3)
    mean = lambda s: blr.learn(X, y, blr.Prior(0.0, s), scale_mode="ard").posterior.mean[0]
    np.testing.assert_allclose(mean(np.array([3, 0.2, 1])), mean(np.ones(3)), 1e-9)
    assert not jax.grad(mean)(np.ones(3)).any()
