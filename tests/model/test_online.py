"""`init`, `update` and `discount` against one-shot references."""

import re

import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from numpy.testing import assert_allclose

import jaxblr as blr
from benchmarks import reference
from jaxblr._backend import library
from jaxblr._model.conditioning import MAX_REFLECTED_UPDATE

from .. import exact
from ..problems import HARD, assert_matches, hard, ordinary
from .test_properties import D, N, problems

MANY = MAX_REFLECTED_UPDATE + 4


@jax.jit
def row_by_row(post, X, y, steps=None):
    """One update for each step, cycling through the rows."""
    row = lambda a, i: a[i % len(X)][None]
    step = lambda i, post: blr.update(post, row(X, i), row(y, i))
    return jax.lax.fori_loop(0, len(X) if steps is None else steps, step, post)


@given(problems, arrays(int, N, elements=st.integers(0, 2)), st.booleans())
def test_any_split_into_updates_equals_the_reference(p, part, known):
    p = p | {"noise_dof": None} if known else p
    with jax.enable_x64(True):
        post = blr.init(D, blr.Prior(p["mean"], p["scale"]), p["sigma_y"], noise_dof=p["noise_dof"])
        for i in range(3):
            X = np.where((part == i)[:, None], p["X"], np.nan)
            post = blr.update(post, X, p["y"], weights=p["weights"], mask=part == i)
        assert_matches(post, reference.fit(**p), 1e-7)


def test_a_fit_continues_with_own_noises_and_a_correlated_flat_and_pinned_prior(x64):
    X, y = ordinary(2 * MANY + 1, 4, (2,))
    X[: 2 * MANY, 0] = 0  # only the last row determines the flat weight
    root = np.array([[np.inf, 0, 0, 0], [0, 2, 0, 0], [0, 1, 0.5, 0], [0, 0, 0, 0]])
    cov = np.array([[np.inf, 0, 0, 0], [0, 4, 2, 0], [0, 2, 1.25, 0], [0, 0, 0, 0]])
    mean, sigma = np.arange(4.0), np.array([0.3, 2])

    with pytest.warns(RuntimeWarning, match="IMPROPER"):
        first = blr.fit(X[:MANY], y[:MANY], blr.Prior.from_cov(mean, cov), sigma, noise_dof=0)
    waiting = blr.update(first, X[MANY:-1], y[MANY:-1])
    assert waiting.status == blr.Status.IMPROPER and np.isnan(waiting.log_evidence)
    post = row_by_row(waiting, X[-1:], y[-1:])
    again = blr.update(post, X[:MANY], y[:MANY])  # proper, so by Cholesky
    for result, rows in (post, np.r_[: len(X)]), (again, np.r_[: len(X), :MANY]):
        assert result.status == blr.Status.OK
        assert jax.tree.map(jax.typeof, result).__dict__ == jax.tree.map(jax.typeof, first).__dict__
        for k in range(2):
            truth = reference.fit(X[rows], y[rows, k], mean, root, sigma[k], noise_dof=0)
            assert_allclose(result.mean[:, k], truth.mean, rtol=1e-9)
            assert_allclose(result.scale[:, k], truth.scale, rtol=1e-9)
            assert_allclose(result.log_evidence_per_output[k], truth.log_evidence, rtol=1e-9)


def padded(X, scale):
    """With unobserved columns added, so that the cases share two compiled shapes."""
    d = 7 if X.shape[1] <= 7 else X.shape[1]
    return np.pad(X, ((0, 0), (0, d - X.shape[1]))), blr.Prior(0, np.full(d, scale, np.float32))


@pytest.mark.accuracy
@pytest.mark.parametrize("name", HARD)
def test_no_drift_over_100_000_updates(name):
    X, y, scale, sigma = hard(name, 200)
    (X, prior), repeats = padded(X, scale), 500
    post = row_by_row(blr.init(X.shape[1], prior, sigma), X, y, repeats * len(X))
    expected = exact.fit(X, y, 0, scale, sigma, weights=np.full(len(X), repeats))
    # A row of weight r is r copies of it, but for the copies' normalising constants.
    constant = mp.log(2 * mp.pi * float(sigma) ** 2) * (repeats - 1) + mp.log(repeats)
    expected.log_evidence -= len(X) * constant / 2
    assert post.status == blr.Status.OK and post.mean.dtype == np.float32
    exact.assert_within_tolerances(post, expected)


def from_rows(rows, scale, steps):
    """In the compiled shape of the drift test."""
    X, _ = padded(np.resize(np.float32(rows), (200, len(rows[0]))), 1)
    prior = blr.Prior(0, np.float32(np.where(np.arange(7) < len(rows[0]), scale, 1)))
    return row_by_row(blr.init(7, prior, np.float32(1)), X, np.ones(200, np.float32), steps)


def test_nearly_parallel_rows():
    post = from_rows([[100, 100], [100, 101]], 100, 100)
    cov = [[0.04040168, -0.04019968], [-0.04019968, 0.03999968]]
    assert_allclose(post.cov[:2, :2], cov, rtol=3e-7)


def test_a_flat_start_is_improper_until_the_rows_determine_it():
    rows = [[0, 1], [0, 2], [1, 1]]
    for steps in range(3):
        post = from_rows(rows, np.inf, steps)
        assert post.status == blr.Status.IMPROPER and np.isnan(post.mean).all()
    assert_allclose(from_rows(rows, np.inf, 3).mean[:2], [0.4, 0.6], rtol=1e-6)


def test_rounding_never_determines_a_dependent_column():
    dummies = np.insert(np.eye(4)[np.random.default_rng(0).integers(4, size=200)], 0, 1, axis=1)
    assert from_rows(dummies, np.inf, 100_000).status == blr.Status.IMPROPER


def test_ill_conditioning_is_flagged_and_more_rows_cure_it():
    rows = [[1, 1], [1, 1], [1, -1]]
    assert from_rows(rows, 1e12, 2).status == blr.Status.ILL_CONDITIONED
    cured = from_rows(rows, 1e12, 3)
    assert cured.status == blr.Status.OK
    assert_allclose(cured.cov[:2, :2], np.linalg.inv([[3, 1], [1, 3]]), rtol=1e-6)


def test_invalid_input_sticks():
    post = from_rows([[1, 2], [np.nan, 0], [1, 0], [0, 1]], 1, 4)
    assert post.status == blr.Status.INVALID_INPUT
    assert np.isnan(post.mean).all() and np.isnan(post.log_evidence)


def test_arms_under_vmap_and_scan():
    X, y = ordinary(12, 2, dtype=np.float32)
    pulled = np.arange(12) % 3 == np.arange(4)[:, None]  # the last arm never is
    start = jax.vmap(lambda _: blr.init(2, blr.Prior(0, 2), 0.5))(jnp.arange(4))

    def step(arms, row):
        x, y, pulled = row
        update = lambda arm, mask: blr.update(arm, x[None], y[None], mask=mask[None])
        return jax.vmap(update)(arms, pulled), None

    arms, _ = jax.lax.scan(step, start, (X, y, pulled.T))
    for i, mask in enumerate(pulled):
        assert_matches(arms[i], reference.fit(X, y, 0, 2, 0.5, mask=mask), 1e-6)


def slope(function, h=1e-4):
    return (8 * (function(h) - function(-h)) - function(2 * h) + function(-2 * h)) / (12 * h)


@pytest.mark.accuracy
@pytest.mark.parametrize("size", [1, MANY])
def test_derivatives_are_right_and_nan_only_in_rows_that_left_the_state_singular(x64, size):
    X, y = ordinary(3 * size + (size == 1), 2)
    X[:size, 0] = 0  # so the flat weight's pivot is 0 above one that is not
    point = {"X": X, "y": y, "weights": np.linspace(0.5, 2, len(y)), "sigma": 0.7, "scale": 2.0}
    total = lambda post: post.log_evidence + post.mean.sum() + post.scale.sum()

    def ours(p):
        start = blr.init(
            2, blr.Prior(1.0, jnp.stack([jnp.inf, p["scale"]])), p["sigma"], noise_dof=0
        )
        step = lambda post, rows: (blr.update(post, *rows[:2], weights=rows[2]), None)
        blocks = [p[name].reshape(-1, size, *p[name].shape[1:]) for name in ("X", "y", "weights")]
        return total(jax.lax.scan(step, start, blocks)[0])

    def truth(p):
        scale = [np.inf, p["scale"]]
        return total(
            reference.fit(p["X"], p["y"], 1, scale, p["sigma"], noise_dof=0, weights=p["weights"])
        )

    gradient = jax.tree.map(np.array, jax.jit(jax.grad(ours))(point))
    assert np.isnan(gradient["X"][:size]).all()
    gradient["X"][:size] = 0
    for name, value in point.items():
        direction = np.random.default_rng(0).normal(size=np.shape(value))
        if name == "X":
            direction[:size] = 0
        expected = slope(lambda h, n=name, d=direction: truth(point | {n: point[n] + h * d}))
        assert_allclose((gradient[name] * direction).sum(), expected, rtol=1e-6)


def test_a_one_row_update_compiles_to_nothing_cubic():
    def lowered(d):
        post = jax.eval_shape(lambda: blr.init(d, blr.Prior(), 1.0))
        with library.forced("jax"):
            return jax.jit(blr.update).lower(post, jnp.ones((1, d)), jnp.ones(1)).as_text()

    def routines(text):
        # From jax 0.12 on, the evidence's scalar lgamma is a custom call too.
        return set(re.findall(r"custom_call @(\w+)", text)) - {"cpu_lgamma_ffi"}

    assert not routines(lowered(3))
    large = lowered(100)
    assert routines(large) <= {"lapack_dtrsm_ffi"}
    products = [line for line in large.splitlines() if re.search("dot_general|trsm", line)]
    assert products and not any("100x100" in line.rsplit("->", 1)[1] for line in products)


def features(name):
    rng = np.random.default_rng(0)
    x = rng.uniform(-1, 1, (30, 1))
    X = np.maximum(x * rng.normal(size=10) + rng.normal(size=10) + 0.5, 0)
    match name:
        case "dead units":
            X[:, :3] = 0
        case "duplicates":
            X[:, :3] = X[:, 3:6]
        case "tanh":
            X = np.tanh(0.15 * x * rng.normal(size=10) + rng.normal(size=10))
            assert np.linalg.cond(X.astype(np.float32).astype(float)) > 1e8
    return X, np.float32(np.sin(3 * x[:, 0]) + 0.01 * rng.normal(size=30))


@jax.jit
@jax.grad
def feature_gradient(X, y):
    return blr.log_evidence(X, y, blr.Prior(0, 128.0), 2.0**-7)


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("dead units", "float32"),
        ("duplicates", "float32"),
        ("tanh", "float32"),
        ("tanh", "bfloat16"),
    ],
)
def test_gradient_in_hard_features(name, dtype):
    X, y = features(name)
    X = jnp.asarray(X, dtype)
    # Of the dense Gaussian with covariance C = s² X X' + σ² I, it is s² (C⁻¹ y y' C⁻¹ - C⁻¹) X.
    Z, scale, sigma = exact.mpf(np.asarray(X, float)), 128, mp.mpf(2) ** -7
    inverse = np.array(
        (mp.matrix((scale**2 * Z @ Z.T).tolist()) + sigma**2 * mp.eye(30)) ** -1
    ).reshape(30, 30)
    alpha = inverse @ exact.mpf(y)
    expected = (scale**2 * (np.outer(alpha, alpha) - inverse) @ Z).astype(float)
    gradient = feature_gradient(X, y)
    assert gradient.dtype == dtype
    error = abs(np.asarray(gradient, float) - expected).max() / abs(expected).max()
    assert error < max(1e-5, float(jnp.finfo(dtype).eps))


def test_discount_raises_the_likelihood_to_a_power(x64):
    (X, y), weights = ordinary(N, D), np.linspace(0.5, 2, N)

    def ours(factor, X):
        summary = blr.discount(blr.summarize(X, y, weights=weights), factor)
        post = blr.condition(summary, blr.Prior(1, 2), 0.5)
        return post.log_evidence, (post, summary.count)

    def truth(factor, X):
        # Weights multiplied by the factor do the same, but for the normalising constants.
        post = reference.fit(X, y, 1, 2, 0.5, weights=factor * weights)
        constant = (factor - 1) * np.log(weights / (2 * np.pi * 0.25)).sum() - N * np.log(factor)
        return post._replace(log_evidence=post.log_evidence + constant / 2)

    (by_factor, by_X), (post, count) = jax.jit(jax.grad(ours, (0, 1), has_aux=True))(0.3, X)
    assert_matches(post, truth(0.3, X))
    assert_allclose(count, 0.3 * N)
    assert_allclose(by_factor, slope(lambda h: truth(0.3 + h, X).log_evidence), rtol=1e-6)
    along = slope(lambda h: truth(0.3, X + h * X[::-1]).log_evidence)
    assert_allclose((by_X * X[::-1]).sum(), along, rtol=1e-6)


def test_a_weight_that_is_no_longer_observed_returns_to_its_prior():
    @jax.jit
    def tracked(first, later):
        step = lambda _, summary: blr.merge(blr.discount(summary, 0.75), later)
        return blr.condition(jax.lax.fori_loop(0, 2000, step, first), blr.Prior(1, 2), 0.5)

    first, later = blr.summarize([[1.0, 1, 0]], [9.0]), blr.summarize([[0.0, 1, 0]], [0.0])
    post = tracked(first, later)
    assert post.status == blr.Status.OK
    precision = 1 / 4 + 4 / 0.25  # the weights of the later rows sum to 4
    assert_allclose(post.mean, [1, 0.25 / precision, 1], rtol=1e-6)
    assert_allclose(post.std, [2, precision**-0.5, 2], rtol=1e-6)
    with pytest.raises(ValueError, match="factor is negative"):
        blr.discount(first, -0.5)
    with pytest.raises(ValueError, match="factor must be a scalar"):
        blr.discount(first, [0.5, 0.5])


def test_bad_input(x64):
    prior, (X, y) = blr.Prior(np.zeros(D), np.ones(D)), ordinary(N, D)
    post, options = blr.init(D, prior, 1.0), {"weights": np.ones(N), "mask": np.ones(N, bool)}
    for call, error, message in [
        (lambda: blr.init(D, prior, -1.0), ValueError, "sigma_y is not a positive"),
        (lambda: blr.init(D, prior, [1, 2]), ValueError, "n_outputs"),
        (lambda: blr.init(D + 1, prior, 1), ValueError, "prior must"),
        (lambda: blr.init(2.0, prior, 1), TypeError, "n_features"),
        (lambda: blr.init(D, prior, 1, dtype="bfloat16"), TypeError, "float32 or float64"),
        (lambda: blr.update(post, X[0], y[0]), ValueError, r"for one row, x\[None, :\]"),
        (lambda: blr.update(post, X[:, :2], y), ValueError, "3 features"),
        (lambda: blr.update(post, X, y[:, None]), ValueError, "outputs of post"),
        (lambda: blr.update(post, X, y * np.nan, **options), ValueError, "y is NaN"),
        (lambda: blr.update(prior, X, y), TypeError, "Posterior"),
    ]:
        with pytest.raises(error, match=message):
            call()
    narrow = jax.eval_shape(lambda: blr.update(blr.init(D, prior, 1.0, dtype="float32"), X, y).mean)
    assert narrow.dtype == np.float32
    with jax.enable_x64(False), pytest.raises(ValueError, match="jax_enable_x64"):
        blr.init(D, prior, 1.0, dtype="float64")
