"""`summarize_groups` and `learn_pooled`: against one dense Gaussian and statsmodels."""

import warnings

import jax
import numpy as np
import pytest
from scipy import linalg, optimize
from statsmodels.regression.mixed_linear_model import MixedLM

import jaxblr as blr
from benchmarks import reference
from jaxblr._backend import library
from jaxblr._learning import independent, pooled
from jaxblr._learning.groups import groups_of
from jaxblr._learning.learn import options
from jaxblr._learning.learn_pooled import design
from jaxblr._learning.terms import search

from .. import exact
from ..compilations import compiled
from ..problems import HARD, hard

ROWS, GROUPS = 1200, 201  # one shape for all, so that they share compiled code


def simulated(seed, groups=200, longest=6, root=((1, 0), (0.3, 0.5)), offset=0, dof=None):
    """Rows of intercept and slope in random order, and each group's weights and noise SD."""
    rng = np.random.default_rng(seed)
    ids = rng.permutation(np.repeat(np.arange(groups), rng.integers(1, longest + 1, groups)))
    w = [2, -1] + rng.normal(size=(groups, 2)) @ np.transpose(root)
    noise = 0.7 * (np.ones(groups) if dof is None else np.sqrt(dof / rng.chisquare(dof, groups)))
    X = np.column_stack([np.ones(len(ids)), rng.normal(size=len(ids))])
    y = (X * w[ids]).sum(1) + noise[ids] * rng.normal(size=len(ids))
    return X + np.array([0, offset]), y, ids, w, noise


def summaries(X, y, ids):
    pad = lambda a: np.pad(a, [(0, ROWS - len(a))] + [(0, 0)] * (a.ndim - 1))
    return blr.summarize_groups(pad(X), pad(y), pad(ids), GROUPS, mask=pad(np.ones(len(y), bool)))


def test_each_group_meets_the_tolerances_in_float32():
    problems = [hard(name) for name in HARD]
    X = np.vstack([np.pad(p[0], [(0, 0), (0, 11 - p[0].shape[1])]) for p in problems])
    y, ids = np.hstack([p[1] for p in problems]), np.repeat(range(6), [len(p[1]) for p in problems])
    order = np.random.default_rng(0).permutation(len(y))
    found = blr.summarize_groups(X[order], y[order], ids[order], 7)
    assert found.count.tolist() == [*np.bincount(ids), 0]
    for i, (_, _, scale, sigma) in enumerate(problems):
        post = blr.condition(found[i], blr.Prior(0.0, scale), sigma)
        exact.assert_within_tolerances(post, exact.fit(X[ids == i], y[ids == i], 0, scale, sigma))


@pytest.mark.parametrize("n", [7, 40_001], ids=["rank-deficient", "many blocks"])
def test_groups_and_their_gradients_equal_separate_fits(x64, n):
    rng = np.random.default_rng(0)
    ids, prior = np.arange(n) % 3, blr.Prior(0.1, 2.0)
    data = (
        rng.normal(size=(n, 3)),
        rng.normal(size=(n, 2)),
        rng.uniform(size=n) * (np.arange(n) != 4),
    )
    data[0][4] = np.nan

    def together(X, y, weights):
        found = blr.summarize_groups(X, y, ids, 3, weights=weights)
        return blr.condition(found[1], prior, 0.5).log_evidence

    def alone(X, y, weights):
        return blr.log_evidence(X, y, prior, 0.5, weights=weights, mask=ids == 1)

    found, expected = (jax.jit(jax.value_and_grad(f, (0, 1, 2)))(*data) for f in (together, alone))
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, 1e-8, 1e-9), found, expected)


def test_a_bad_row_spoils_only_its_group(x64):
    X, y, ids, *_ = simulated(0)
    with pytest.warns(RuntimeWarning, match="INVALID_INPUT in 1 of 201"):
        spoilt = summaries(X, np.where(ids == 5, np.nan, y), ids)
    with pytest.warns(RuntimeWarning, match="INVALID_INPUT in 1 of 201"):
        learned = blr.learn_pooled(spoilt)
    clean = blr.learn_pooled(summaries(*(a[ids != 5] for a in (X, y, ids))))
    np.testing.assert_allclose(learned.prior.cov, clean.prior.cov)
    assert np.isnan(learned.posterior.mean[5]).all()
    with pytest.raises(ValueError, match=r"not in range\(201\) at index"):
        summaries(X, y, ids - 1)
    with pytest.raises(ValueError, match="True or False for each of 2"):
        blr.learn_pooled(spoilt, varying=[0, 1])
    with pytest.warns(RuntimeWarning, match="IMPROPER in 201 of 201"):
        blr.learn_pooled(summaries(X[:, [0, 0]], y, ids))


@pytest.mark.parametrize("options", [{}, {"varying": [True, False], "cov": "diagonal"}])
def test_it_equals_one_regression_on_all_the_weights(x64, options):
    X, y, ids, *_ = simulated(1, groups=12)
    learned = blr.learn_pooled(summaries(X, y, ids), integrate=False, **options)
    # The population mean, which is flat, and each of 13 groups' deviation. The last has no rows.
    values, vectors = np.linalg.eigh(learned.prior.cov)
    to_weights = np.hstack(
        [np.tile(np.eye(2), (13, 1)), np.kron(np.eye(13), vectors * abs(values) ** 0.5)]
    )
    A = (np.eye(13)[ids][:, :, None] * X[:, None]).reshape(len(y), -1) @ to_weights
    truth = exact.fit(A, y, 0, [np.inf] * 2 + [1] * 26, float(learned.sigma_y))
    cov = (to_weights @ truth.scale_matrix.astype(float) @ to_weights.T).reshape(13, 2, 13, 2)
    post = learned.posterior[:13]
    np.testing.assert_allclose(learned.log_evidence, float(truth.log_evidence), rtol=1e-10)
    np.testing.assert_allclose(post.mean.ravel(), to_weights @ truth.mean.astype(float), rtol=1e-8)
    np.testing.assert_allclose(post.cov, np.einsum("gigj->gij", cov), rtol=1e-8)
    np.testing.assert_allclose(post.cov[12], learned.prior.cov + learned.mean_cov, rtol=1e-8)


ROOTS = [
    ((1, 0), (0.3, 0.5)),
    ((0, 0), (0, 0)),
    ((1, 0), (1, 0)),
    ((2, 0), (-1, 0)),
    ((300, 0), (0, 0.1)),
]


def dense_criterion(X, y, ids, cov, sigma, reml):
    """The log evidence of given variances and the population's mean, from the covariance of y."""
    V = sigma**2 * np.eye(len(y)) + np.where(ids[:, None] == ids, X @ cov @ X.T, 0)
    L = linalg.cholesky(V, lower=True)
    A, b = (linalg.solve_triangular(L, a, lower=True) for a in (X, y))
    mean, (rss,) = np.linalg.lstsq(A, b)[:2]
    deviance = np.log(2 * np.pi * L.diagonal() ** 2).sum() + rss
    if reml:
        deviance += np.linalg.slogdet(A.T @ A / (2 * np.pi))[1]
    return -deviance / 2, mean


def dense_maximum(X, y, ids, cov, sigma, reml):
    """The highest evidence that SciPy finds, from a little inside the given variances."""

    def loss(theta):
        root = np.array([[theta[0], 0], theta[1:3]])
        return -dense_criterion(X, y, ids, root @ root.T, theta[3], reml)[0]

    root = np.linalg.cholesky(cov + 0.01 * np.eye(2))
    return -optimize.minimize(loss, [root[0, 0], *root[1], sigma], tol=1e-3).fun


@pytest.mark.parametrize("reml", [True, False])
@pytest.mark.parametrize("seed", range(15))
def test_it_is_at_least_as_good_as_statsmodels(x64, reml, seed):
    """statsmodels stops short on most of these, so the dense criterion judges every one too."""
    X, y, ids, *_ = simulated(seed, 5 + 7 * seed % 30, 3 + seed % 9, ROOTS[seed % 5])
    learned = blr.learn_pooled(summaries(X, y, ids), reml=reml)
    estimates = X, y, ids, np.asarray(learned.prior.cov), float(learned.sigma_y), reml
    evidence, mean = dense_criterion(*estimates)
    np.testing.assert_allclose(learned.log_evidence, evidence, rtol=0, atol=1e-5)
    np.testing.assert_allclose(learned.prior.mean, mean, atol=1e-6)
    with warnings.catch_warnings(action="ignore"):
        peer = MixedLM(y, X, ids, X).fit(reml=reml)
    assert learned.converged
    assert learned.log_evidence > max(peer.llf, dense_maximum(*estimates)) - 1e-4
    if peer.converged and learned.log_evidence < peer.llf + 1e-6:
        np.testing.assert_allclose(learned.prior.mean, peer.fe_params, atol=1e-2)
        np.testing.assert_allclose(learned.sigma_y**2, peer.scale, rtol=1e-2)
        np.testing.assert_allclose(learned.prior.cov, peer.cov_re, rtol=1e-2, atol=1e-2)
    else:
        assert seed not in (3, 6, 13), "statsmodels reaches the maximum of these"


@pytest.mark.parametrize("root", ROOTS)
def test_calendar_years_change_nothing(x64, root):
    near, far = (
        blr.learn_pooled(summaries(*simulated(2, root=root, offset=o)[:3])) for o in (0, 2020)
    )
    blr.check(far)
    np.testing.assert_allclose(far.log_evidence, near.log_evidence, atol=1e-6)
    np.testing.assert_allclose(far.posterior.std[:, 1], near.posterior.std[:, 1], rtol=1e-3)


def test_a_diagonal_covariance_on_calendar_years_finds_the_far_maximum(x64):
    rng, ids = np.random.default_rng(2), np.arange(60) // 6
    X = np.column_stack([np.ones(60), rng.integers(2000, 2025, 60)])
    y = 10 * rng.normal(size=10)[ids] * (X[:, 1] - 2012) + rng.normal(size=60)
    learned = blr.learn_pooled(summaries(X, y, ids), cov="diagonal")
    A = np.hstack([X, (np.eye(10)[ids][:, :, None] * X[:, None]).reshape(60, -1)])
    by_hand = reference.fit(A, y, 0, [np.inf] * 2 + [20120, 10] * 10, 1)
    assert learned.converged and learned.log_evidence > by_hand.log_evidence


@pytest.mark.parametrize("noise, dof", [("shared", None), ("independent", 4.0)])
@pytest.mark.slow
def test_intervals_cover_seen_and_unseen_groups(x64, noise, dof):
    covered = []
    for seed in range(20):
        X, y, ids, *seen = simulated(seed, dof=dof)
        learned = blr.learn_pooled(summaries(X, y, ids), noise=noise)
        rng = np.random.default_rng(seed + 100)
        new = np.stack([np.ones(200), rng.normal(size=200)], axis=1)
        for members, (w, sd) in [
            (range(200), seen),
            ([200] * 200, simulated(seed + 200, dof=dof)[3:]),
        ]:
            pred = jax.vmap(blr.predict)(learned.posterior[np.array(members)], new[:, None])
            lower, upper = (end[:, 0] for end in pred.interval())
            y_new = (new * w).sum(1) + sd * rng.normal(size=200)
            covered.append(np.mean((lower < y_new) & (y_new < upper)))
    coverage = np.reshape(covered, (-1, 2)).mean(0)
    assert ((coverage > 0.93) & (coverage < 0.97)).all(), coverage


@pytest.mark.slow
def test_the_gradient_reaches_the_data(x64):
    X, y, ids, *_ = simulated(4, groups=15)

    @jax.jit
    def loss(X, y):
        learned = blr.learn_pooled(blr.summarize_groups(X, y, ids, 15), integrate=False)
        return learned.posterior.std.sum() + learned.posterior.mean[3, 1]

    dX, dy = 1e-6 * np.cos(X), 1e-6 * np.sin(y)
    change = (loss(X + dX, y + dy) - loss(X - dX, y - dy)) / 2
    np.testing.assert_allclose(jax.jvp(loss, (X, y), (dX, dy))[1], change, rtol=1e-4)


def path(name):
    """A scope in which calls take the JAX path, or the default one."""
    return library.forced("jax" if name == "jax" else None)


def unbalanced(seed):
    """Ten large groups that hardly differ, and 500 groups of one row that differ much."""
    rng, ids = np.random.default_rng(seed), np.repeat(np.arange(510), [500] * 10 + [1] * 500)
    effects = np.hstack([0.02 * rng.normal(size=10), 0.6 * rng.normal(size=500)])
    return effects[ids] + rng.normal(size=5500), ids


def best_on_a_grid(y, ids):
    """The likelihood of a random intercept, maximised over a fine grid of variance ratios."""
    n, ratio = np.bincount(ids), np.geomspace(1e-6, 10, 2000)[:, None]
    means, weights = np.bincount(ids, y) / n, n / (1 + n * ratio)
    centre = (weights @ means / weights.sum(1))[:, None]
    rss = ((y - means[ids]) ** 2).sum() + (weights * (means - centre) ** 2).sum(1)
    twice = len(y) * (np.log(2 * np.pi * rss / len(y)) + 1) + np.log1p(n * ratio).sum(1)
    return -twice.min() / 2


@pytest.mark.parametrize("name", ["default", "jax"])
def test_large_and_small_groups_that_disagree_get_the_higher_maximum(x64, name):
    assert best_on_a_grid(*unbalanced(3)) > -7926.745
    for seed in range(12):
        y, ids = unbalanced(seed)
        found = blr.summarize_groups(np.ones((len(y), 1)), y, ids, 510)
        with path(name):
            learned = blr.learn_pooled(found, reml=False)
        assert learned.converged and learned.log_evidence > best_on_a_grid(y, ids) - 1e-6, seed


@pytest.mark.filterwarnings("ignore:ILL_CONDITIONED")
@pytest.mark.parametrize("name", ["default", "jax"])
def test_a_diagonal_covariance_converges_at_an_sd_ratio_of_1e5(x64, name):
    for seed in range(20):
        found = summaries(*simulated(seed, 12, root=((0.5, 0), (0, 7e4)))[:3])
        with path(name):
            learned = blr.learn_pooled(found, cov="diagonal")
        assert learned.converged and learned.prior.scale[0] < 3 and learned.sigma_y < 1.5, seed


def awkward(seed, fault, d):
    """Summaries of 37 weighted groups, of which some are empty."""
    rng = np.random.default_rng(seed)
    ids, X = (
        rng.integers(2, 35, 300),
        np.column_stack([np.ones(300), rng.normal(size=(300, d - 1))]),
    )
    noise = np.exp(0.5 * rng.normal(size=37))[ids] * rng.normal(size=300)
    match fault:
        case "year":
            X[:, -1] += 2000
        case "duplicate":
            X[:, -1] = X[:, 0]
        case "shifted copy":
            X[:, -1] = X[:, -2].round(1) + 2000 * (d > 2)
            X[:, -2] = X[:, -1] - 2000 * (d > 2)
        case "nan":
            noise[0] = np.nan
        case "exact":
            noise *= 1e-7
        case "one group":
            ids[:] = 3
    w = rng.normal(size=(37, d)) * (np.arange(d) < d - 1)
    with warnings.catch_warnings(action="ignore"):
        y, weights = (X * w[ids]).sum(1) + noise, rng.uniform(0.5, 2, 300) * (fault != "empty")
        return blr.summarize_groups(X, y, ids, 37, weights=weights)


def readings(learned):
    post, prior = learned.posterior, learned.prior
    population = prior.mean, prior.cov, learned.mean_cov, learned.sigma_y, learned.log_evidence
    more = jax.vmap(lambda post: blr.update(post, np.ones((1, prior.mean.size)), np.ones(1)))(post)
    groups = post.mean, post.cov, post.sigma_y, 1 / post.dof, post.log_evidence
    # A derivative comes from JAX and its point from the kernel, so even the roots must agree.
    groups += (
        np.where(post.status[:, None, None] < blr.Status.IMPROPER, post._basis.root.high, 0),
    )
    return *population, *groups, more.mean, more.log_evidence


@pytest.mark.native
@pytest.mark.parametrize(
    "d, sigma, model",
    [
        (3, None, ("full", None, "shared", True)),
        (6, 0.9, ("diagonal", [True, False, True, True, False, True], "shared", False)),
        pytest.param(2, None, ("full", None, "independent", True), marks=pytest.mark.slow),
        pytest.param(2, None, ("full", None, "shared", False), marks=pytest.mark.slow),
        pytest.param(2, 0.9, ("full", [False, False], "shared", False), marks=pytest.mark.slow),
    ],
)
def test_both_paths_agree(x64, d, sigma, model):
    request = pooled.Request(design(d, *model), options(None, None, 1e-8), (), False)
    operation = independent if "independent" in model else pooled
    run = lambda found: (
        operation.run(groups_of(found), sigma and np.float64(sigma), request).learned
    )
    faults = "none", "year", "duplicate", "nan", "exact", "one group", "empty", "shifted copy"
    for seed, fault in enumerate(faults):
        found = awkward(seed, fault, d)
        with path("jax"):
            expected = run(found)
        for instructions in library.instruction_sets():
            with library.forced(instructions):
                learned = run(found)
            np.testing.assert_array_equal(learned.status, expected.status, fault)
            if expected.status.min() != blr.Status.ILL_CONDITIONED:
                assert learned.converged == expected.converged, fault
                for a, b in zip(readings(learned), readings(expected)):
                    size = np.max(np.abs(b), initial=0, where=np.isfinite(b))
                    np.testing.assert_allclose(a, b, 1e-5, 1e-6 * size + 1e-12, err_msg=fault)


def test_a_batch_of_populations_in_float32_equals_each_alone():
    found = [awkward(seed, fault, 2) for seed, fault in enumerate(["none", "nan", "duplicate"])]
    batch = jax.vmap(blr.learn_pooled)(jax.tree.map(lambda *a: np.stack(a), *found))
    for i, one in enumerate(found):
        with warnings.catch_warnings(action="ignore"):
            alone = blr.learn_pooled(one)
        np.testing.assert_array_equal(batch.status[i], alone.status)
        np.testing.assert_allclose(batch.posterior.mean[i], alone.posterior.mean, 1e-5, 1e-6)


def test_similar_numbers_of_groups_share_a_program(x64):
    X, y, ids, *_ = simulated(0)
    found = summaries(X, y, ids)
    blr.learn_pooled(found)
    fewer = found[:150]
    with compiled() as names:
        assert blr.learn_pooled(fewer).status.shape == (150,)
    assert "jit(run)" not in names


def many_varying(d, groups=40, rows=25):
    rng = np.random.default_rng(0)
    X, ids = rng.normal(size=(groups * rows, d)), np.arange(groups).repeat(rows)
    y = (X * rng.normal(size=(groups, d))[ids]).sum(1) + rng.normal(size=len(X))
    return blr.summarize_groups(X, y, ids, groups)


@pytest.mark.parametrize("path", ["jax", pytest.param(None, marks=pytest.mark.native)])
@pytest.mark.slow
def test_secants_reach_the_maximum_of_newtons_method(x64, path, monkeypatch):
    found = many_varying(14)  # the root has 105 entries
    with library.forced(path):
        by_secants = blr.learn_pooled(found, integrate=False)
    monkeypatch.setattr(search, "SCHEDULE", search.SCHEDULE._replace(many_entries=200))
    with library.forced("jax"):
        by_newton = blr.learn_pooled(found, integrate=False, max_steps=150)
    assert by_secants.converged and by_newton.converged and by_newton.steps < by_secants.steps
    np.testing.assert_allclose(by_secants.log_evidence, by_newton.log_evidence, 0, 1e-6)
    np.testing.assert_allclose(by_secants.posterior.mean, by_newton.posterior.mean, 0, 1e-4)


def test_too_many_correlated_weights_are_refused():
    with pytest.raises(ValueError, match=r'at most 64.*cov="diagonal"'):
        blr.learn_pooled(many_varying(65, groups=4))
