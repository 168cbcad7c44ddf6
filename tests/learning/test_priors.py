"""Priors from a root or a precision, a mean for each output, blocks and splines."""

import pickle
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import interpolate, linalg, optimize, stats
from statsmodels.formula.api import mixedlm

import jaxblr as blr
from benchmarks.learning import smooths

from ..problems import ordinary


def dense(X, y, mean, cov, sigma):
    """The posterior's mean and covariance and the evidence, from the Gaussian of y."""
    V = X @ cov @ X.T + sigma**2 * jnp.eye(len(X))
    gain = jnp.linalg.solve(V, X @ cov).T
    evidence = jax.scipy.stats.multivariate_normal.logpdf(y, X @ mean, V)
    return mean + gain @ (y - X @ mean), cov - gain @ X @ cov, evidence


@pytest.mark.parametrize("columns, rank", [(2, 2), (4, 2), (7, 4), (7, 1), (3, 0)])
def test_a_root_of_any_rank_and_its_gradient(x64, columns, rank):
    (X, y), rng = ordinary(9, 4), np.random.default_rng(1)
    root, mean = rng.normal(size=(4, rank)) @ rng.normal(size=(rank, columns)), np.arange(4.0)

    def ours(root):
        post = blr.fit(X, y, blr.Prior.from_root(mean, root), 0.5)
        return post.log_evidence + post.mean[0], post

    def theirs(root):
        found = dense(X, y, mean, root @ root.T, 0.5)
        return found[2] + found[0][0], found

    (slope, post), (expected, found) = (
        jax.jit(jax.grad(f, has_aux=True))(root) for f in (ours, theirs)
    )
    for a, b in zip((slope, post.mean, post.cov, post.log_evidence), (expected, *found)):
        assert_allclose(a, b, atol=1e-9)
    assert_allclose(blr.Prior.from_root(mean, root).cov, root @ root.T, atol=1e-12)


def penalised(X, y, mean, S, sigma):
    """The same from a singular precision, whose null space has the density 1."""
    values = np.linalg.eigvalsh(S)
    values, P = values[values > 1e-5 * values[-1]], S + X.T @ X / sigma**2
    shift = np.linalg.solve(P, X.T @ (y - X @ mean) / sigma**2)
    rss = np.sum((y - X @ (mean + shift)) ** 2) / sigma**2 + shift @ S @ shift
    free = len(X) - len(S) + len(values)
    twice = np.log(values).sum() - np.linalg.slogdet(P)[1] - rss - free * np.log(2 * np.pi)
    return mean + shift, np.linalg.inv(P), twice / 2 - len(X) * np.log(sigma)


@pytest.mark.accuracy
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_the_null_space_of_a_precision_is_flat(dtype, tmp_path):
    (X, y), rng = ordinary(20, 8, dtype=dtype), np.random.default_rng(2)
    root, penalty = rng.normal(size=(8, 5)), np.float64(blr.features.difference_penalty(6))
    for S in root @ root.T, linalg.block_diag(0, 0.37 * penalty, 2), np.eye(8) + 0.1:
        expected = penalised(np.float64(X), np.float64(y), np.ones(8), S, 0.5)
        with jax.enable_x64(dtype == "float64"):
            prior = blr.Prior.from_precision(1.0, S.astype(dtype))
            blr.save(tmp_path / "prior.npz", prior)
            for same in prior, blr.load(tmp_path / "prior.npz"), pickle.loads(pickle.dumps(prior)):
                post = blr.fit(X, y, same, 0.5)
                for a, b in zip((post.mean, post.cov, post.log_evidence), expected):
                    assert_allclose(a, b, atol=1e-4 if dtype == "float32" else 1e-10)
                moved = abs(linalg.null_space(S, 1e-9)).sum(1) > 1e-9
                assert (np.isinf(same.scale) == moved).all()
            assert blr.fit(X, y, prior, 0.5, noise_dof=0).dof == 12 + np.linalg.matrix_rank(S)


def test_a_large_integer_penalty_keeps_its_rank_in_float32():
    prior = blr.Prior.from_precision(0.0, blr.features.difference_penalty(300))
    assert blr.fit(np.eye(300), np.sin(np.arange(300)), prior, 1.0, noise_dof=0).dof == 298


@pytest.mark.parametrize(("size", "order"), [(20, 3), (40, 2), (40, 3), (60, 2), (200, 2)])
def test_a_rounded_penalty_keeps_its_rank_or_is_refused(size, order):
    try:
        prior = blr.Prior.from_precision(0.0, 0.1 * blr.features.difference_penalty(size, order))
    except ValueError as error:
        assert size * order >= 120 and "rank of precision cannot be told in float32" in str(error)
    else:
        y = np.sin(np.arange(size))
        assert blr.fit(np.eye(size), y, prior, 1.0, noise_dof=0).dof == size - order


def test_a_steep_penalty_keeps_its_rank_in_float64(x64):
    prior = blr.Prior.from_precision(0.0, blr.features.difference_penalty(200, 4))
    assert blr.fit(np.eye(200), np.sin(np.arange(200)), prior, 1.0, noise_dof=0).dof == 196


def test_ard_takes_a_diagonal_matrix_and_a_mean_for_each_output(x64):
    (X, Y), mean = ordinary(30, 3, (2,)), np.arange(6.0).reshape(3, 2)
    found = blr.learn(X, Y, blr.Prior.from_cov(mean, np.eye(3)), scale_mode="ard")
    expected = blr.learn(X, Y - X @ mean, scale_mode="ard")
    assert_allclose(found.posterior.mean, expected.posterior.mean + mean, 1e-6)


def test_the_gradient_in_the_strength_of_a_penalty(x64):
    (X, y), S = ordinary(20, 6), np.asarray(blr.features.difference_penalty(6))
    slope = jax.grad(lambda t: blr.log_evidence(X, y, blr.Prior.from_precision(0.0, t * S), 0.5))(
        2.0
    )
    ends = [penalised(X, y, np.zeros(6), t * S, 0.5)[2] for t in (2 - 1e-5, 2 + 1e-5)]
    assert_allclose(slope, np.diff(ends)[0] / 2e-5, 1e-6)


@pytest.mark.parametrize(
    "make, words",
    [
        (lambda: blr.Prior.from_precision(0.0, [[1, 2], [2, 1]]), "precision must be positive.*-1"),
        (lambda: blr.Prior.from_root(0.0, [[1], [np.inf]]), "root must be finite"),
        (lambda: blr.Prior.from_root(np.zeros(3), np.eye(2)), r"mean must be.*\(2, outputs\)"),
        (
            lambda: blr.fit(np.eye(2), np.ones(2), blr.Prior.from_cov(np.eye(2), np.eye(2)), 1),
            "each of 2",
        ),
        (
            lambda: blr.learn(*ordinary(9, 2), blr.Prior.from_cov(0, np.eye(2) + 1), blocks=[0, 1]),
            "between blocks",
        ),
        (lambda: blr.learn(*ordinary(9, 2), blocks=[0, 0.5]), "blocks must hold an integer"),
        (lambda: blr.features.bspline([0.5], [0, 0, 1]), "knots is not increasing at index 1"),
    ],
)
def test_bad_input(make, words):
    with pytest.raises(ValueError, match=words):
        make()


@pytest.mark.accuracy
@pytest.mark.parametrize("sigma", [0.5, np.array([0.5, 1, 2])], ids=str)
def test_a_mean_for_each_output(x64, sigma, tmp_path):
    (X, Y), cov = ordinary(12, 3, (3,)), np.eye(3) + 0.5
    mean, centred = np.arange(9.0).reshape(3, 3), blr.Prior.from_cov(0.0, cov)
    blr.save(tmp_path / "prior.npz", blr.Prior.from_cov(mean, cov))
    learn = lambda *args: blr.learn(*args).posterior
    plug_in = lambda *args: blr.learn(*args, integrate=False).posterior
    for route in blr.fit, learn, plug_in:
        a, b = (
            route(X, Y, blr.load(tmp_path / "prior.npz"), sigma),
            route(X, Y - X @ mean, centred, sigma),
        )
        assert_allclose(a.mean, b.mean + mean)
        assert_allclose(a.log_evidence, b.log_evidence)
    slope = jax.grad(lambda m: blr.log_evidence(X, Y, blr.Prior.from_cov(m, cov), sigma))(mean)
    assert_allclose(slope, np.linalg.solve(cov, blr.fit(X, Y - X @ mean, centred, sigma).mean))


@pytest.mark.parametrize("degree", [0, 1, 3])
def test_splines_are_scipys_and_go_on_straight(x64, degree):
    knots, x, steps = np.array([0, 1, 1.5, 4]), np.linspace(0, 4, 17), np.arange(1, degree + 1)
    whole = np.r_[-steps[::-1], knots, 4 + 2.5 * steps]
    spline = interpolate.BSpline(whole, np.eye(3 + degree), degree)
    assert_allclose(blr.features.bspline(x, knots, degree), spline(x), atol=1e-14)
    straight = spline([0, 4]) + np.array([[-2], [3]]) * spline([0, 4], 1)
    assert_allclose(blr.features.bspline([-2, 7], knots, degree), straight, atol=1e-14)
    Z = blr.features.sum_to_zero(spline(x))
    assert_allclose((spline(x) @ Z).sum(0), 0, atol=1e-13)
    assert_allclose(Z.T @ Z, np.eye(2 + degree), atol=1e-14)


def crossed(seed=0, n=150):
    """An intercept, and the dummies of two crossed factors and of one without an effect."""
    rng = np.random.default_rng(seed)
    table = pd.DataFrame({name: rng.integers(size, size=n) for name, size in zip("abc", (9, 6, 4))})
    noise = rng.normal(size=n)
    noise -= pd.Series(noise).groupby(table.c).transform("mean")
    table["y"] = 3 + rng.normal(size=9)[table.a] + 0.5 * rng.normal(size=6)[table.b] + noise
    X = np.hstack([np.ones((n, 1)), *(pd.get_dummies(table[name]) for name in "abc")])
    return table, X, np.repeat([0, 1, 2], [10, 6, 4]), blr.Prior(0.0, [np.inf] + [1] * 19)


@pytest.mark.slow
def test_crossed_intercepts_are_statsmodels_variance_components(x64):
    table, X, blocks, prior = crossed()
    with warnings.catch_warnings(action="ignore"):
        parts = {name: f"0 + C({name})" for name in "abc"}
        peer = mixedlm("y ~ 1", table, groups=np.ones(len(X)), vc_formula=parts).fit(
            method="powell"
        )
        learned = blr.learn(X, table.y, prior, blocks=blocks)
    assert learned.converged and learned.block_scales[2] == 0
    assert -1e-8 < learned.log_evidence - peer.llf < 1e-2
    assert_allclose(learned.block_scales**2, peer.vcomp, atol=5e-3)

    (dX, dy), h = ordinary(*X.shape), 1e-5
    scale = jax.jit(lambda X, y: blr.learn(X, y, prior, blocks=blocks).block_scales.sum())
    y = table.y.to_numpy()
    expected = (scale(X + h * dX, y + h * dy) - scale(X - h * dX, y - h * dy)) / (2 * h)
    assert_allclose(jax.jvp(scale, (X, y), (dX, dy))[1], expected, 1e-4)


@pytest.mark.slow
def test_blocks_reach_the_maximum_and_integrate_around_it(x64, tmp_path):
    (X, y), blocks = ordinary(14, 6), np.array([0, 1, 0, 1, 1, 0])
    learned = blr.learn(X, y, blocks=blocks, integrate=True)

    def loss(logs):
        V = X * np.exp(logs[blocks]) @ X.T + np.exp(logs[2]) * np.eye(14)
        return -stats.multivariate_normal(cov=V).logpdf(y)

    assert_allclose(learned.log_evidence, -optimize.minimize(loss, np.zeros(3)).fun, atol=1e-7)

    grid = np.exp(np.mgrid[-7:9:48j, -7:9:48j].reshape(2, -1).T)
    scales = (grid * np.sqrt(14 / 2 / np.bincount(blocks, (X * X).sum(0))))[:, blocks]
    posts = jax.vmap(lambda s: blr.fit(X, y, blr.Prior(0.0, s), 1.0, noise_dof=0))(scales)
    p = np.exp(posts.log_evidence) * (grid / np.hypot(1, grid)).prod(1)
    mean = np.average(posts.mean, 0, p)
    sd = np.sqrt(np.average(posts.std**2 + (posts.mean - mean) ** 2, 0, p))
    blr.save(tmp_path / "learned.npz", learned)
    loaded = blr.load(tmp_path / "learned.npz")
    assert (loaded.block_scales == learned.block_scales).all()
    assert_allclose((loaded.posterior.mean - mean) / sd, 0, atol=0.03)
    assert_allclose(loaded.posterior.std, sd, 0.03)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_an_additive_model_is_mgcvs(dtype):
    with jax.enable_x64(dtype == "float64"):
        X, y, penalties, blocks = smooths.additive_model(400)
        prior = blr.Prior.from_precision(0.0, sum(penalties))
        learned = blr.learn(X, y, prior, blocks=blocks, integrate=False)
        found = smooths.figures(learned, X)
    assert_allclose(found, smooths.MGCV_ON_400_ROWS, 1e-3)
