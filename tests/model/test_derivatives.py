"""Derivatives in every input, against differences in 60-digit arithmetic."""

from functools import cache

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxblr as blr
from benchmarks import reference

from .. import exact
from ..problems import by_one_summary, by_summaries, hard, in_a_batch, ordinary

pytestmark = [pytest.mark.usefixtures("x64"), pytest.mark.accuracy]

PROBE = np.array([0.3, -1.0, 0.6])


def problem(name):
    n = {"fewer rows than features": 2, "no rows": 0}.get(name, 6)
    (X, y), mask = ordinary(n, 3), np.ones(n, bool)
    scale, weights = np.array([1.5, 0.7, 2.0]), np.linspace(0.5, 2, n)
    match name:
        case "duplicate column":
            X[:, 2] = X[:, 0]
        case "duplicate column, wide prior":
            X[:, 2], scale = X[:, 0], scale * 1e4
        case "zero column":
            X[:, 1] = 0
        case "identity":
            X, mask, weights, scale = np.eye(6, 3), np.arange(6) < 3, np.ones(6), np.ones(3)
        case "zero y":
            y[:] = 0
        case "NaN in masked rows":
            X[1], y[[1, 4]], mask[1], weights[4] = np.nan, np.nan, False, 0
        case "flat and pinned":
            scale[:2] = np.inf, 0
        case "large offset":
            X[:, 0], X[:, 1], scale = 1, X[:, 1] + 1e4, scale * 1e5
    mean = np.zeros(3) if name == "zero y" else np.array([0.2, 0.0, -0.4])
    return [X, y, mean, scale, np.array(0.8), np.array(3.0), weights], mask


def score(route, args, mask):
    """A number that depends on the evidence, the mean and the covariance."""
    X, y, mean, scale, sigma, dof, weights = args
    post = route(X, y, blr.Prior(mean, scale), sigma, noise_dof=dof, weights=weights, mask=mask)
    pred = blr.predict(post, PROBE[None])
    return post.log_evidence + pred.mean[0] + jnp.log(pred.latent_scale[0] ** 2)


def exact_score(args, mask):
    post, x = exact.fit(*args, mask), exact.mpf(PROBE)
    return post.log_evidence + x @ post.mean + exact.mp.log(x @ post.scale_matrix @ x)


def directions(args, seed=0):
    rng = np.random.default_rng(seed)
    steps = [rng.normal(size=a.shape) for a in args]
    steps[-1] *= args[-1]  # a row of weight 0 stays out
    return steps


def along(args, steps, mask):
    return lambda h: exact_score(
        [exact.mpf(a) + exact.mpf(s) * h for a, s in zip(args, steps)], mask
    )


@cache
def gradient(route):
    return jax.jit(jax.grad(lambda args, mask: score(route, args, mask)))


SAME_SHAPE = [
    "ordinary",
    "duplicate column",
    "duplicate column, wide prior",
    "zero column",
    "identity",
    "zero y",
    "NaN in masked rows",
    "flat and pinned",
    "large offset",
]


@pytest.mark.parametrize(
    ("route", "names"),
    [(route, SAME_SHAPE) for route in (blr.fit, in_a_batch, by_summaries)]
    + [(route, ["fewer rows than features", "no rows"]) for route in (blr.fit, by_one_summary)],
)
def test_gradients(route, names):
    for name in names:
        args, mask = problem(name)
        # The predicted mean is part of the score, and its natural unit is its SD.
        unit = max(1, float(PROBE @ exact.fit(*args, mask).scale_matrix @ PROBE) ** 0.5)
        for i, (slope, step) in enumerate(zip(gradient(route)(args, mask), directions(args))):
            only = [step if j == i else np.zeros(a.shape) for j, a in enumerate(args)]
            expected = exact.derivative(along(args, only, mask))
            assert_allclose(
                np.vdot(slope, step), expected, 1e-6, 1e-9 * unit, err_msg=f"{name} {i}"
            )


def test_rows_that_do_not_exist_have_no_gradient():
    dX, dy, *_, dweights = gradient(blr.fit)(*problem("NaN in masked rows"))
    assert not any(np.asarray(a)[[1, 4]].any() for a in (dX, dy, dweights))


@pytest.mark.parametrize("route", [blr.fit, by_one_summary])
@pytest.mark.slow
def test_second_derivatives(route):
    @jax.jit
    def curvature(args, steps, mask):
        slopes = jax.jvp(jax.grad(lambda args: score(route, args, mask)), [args], [steps])[1]
        return sum(map(jnp.vdot, slopes, steps))

    for name in SAME_SHAPE:
        args, mask = problem(name)
        steps = directions(args)
        if name == "duplicate column, wide prior":
            steps[0] *= 1e-4
        found = curvature(args, steps, mask)
        if route is by_one_summary and "column" in name and np.isnan(found):
            continue  # the documented exception: NaN, but never a wrong number
        assert_allclose(found, exact.derivative(along(args, steps, mask), 2), 1e-5, err_msg=name)


def test_hessian_in_the_hyperparameters_through_a_deficient_summary():
    (X, y, *_), _ = problem("duplicate column")
    summary = blr.summarize(X, y)
    evidence = lambda p: blr.condition(summary, blr.Prior(0, p[0]), p[1]).log_evidence
    hessian = jax.jit(jax.jacrev(jax.grad(evidence)))(np.array([2.0, 0.5]))
    for a, b in (1, 0), (0, 1), (1, 1):
        line = lambda h, a=a, b=b: exact.fit(X, y, 0, 2 + a * h, 0.5 + b * h).log_evidence
        assert_allclose(np.array([a, b]) @ hessian @ np.array([a, b]), exact.derivative(line, 2))


@pytest.mark.parametrize("rank", [3, 2, 1])
def test_gradient_in_a_full_prior(rank):
    X, y = ordinary(6, 3)
    root, step = ordinary(3, 3, batch=(2,), seed=1)[0] * (np.arange(3) < rank)
    root[0] *= rank > 1
    moved = lambda h: exact.mpf(root) + exact.mpf(step) * h
    expected = exact.derivative(
        lambda h: exact.fit(X, y, 0, moved(h) @ moved(h).T, 0.5).log_evidence
    )
    assert_allclose(np.vdot(_full_prior_gradient(root, X, y), step), expected)


@jax.jit
@jax.grad
def _full_prior_gradient(root, X, y):
    return blr.log_evidence(X, y, blr.Prior.from_cov(0, root @ root.T), 0.5)


@pytest.mark.parametrize("name", ["years", "dummies"])
def test_gradient_in_the_data_in_float32(name):
    X, y, scale, sigma = hard(name, 40)
    with jax.enable_x64(False):
        slope = jax.jit(jax.grad(blr.log_evidence))(X, y, blr.Prior(0, scale), sigma)
    step = np.random.default_rng(0).normal(size=X.shape)
    moved = lambda h: exact.fit(exact.mpf(X) + exact.mpf(step) * h, y, 0, scale, sigma).log_evidence
    assert_allclose(np.vdot(slope, step), exact.derivative(moved), rtol=1e-4)


@pytest.mark.parametrize("route", [blr.fit, in_a_batch])
def test_gradient_in_the_weights_in_float32_with_an_offset(route):
    rng, X = np.random.default_rng(0), np.ones((20, 1), np.float32)
    noise, weights = 0.01 * rng.normal(size=20), np.float32(rng.uniform(0.5, 2, 20))
    evidence = lambda w, y: route(X, y, blr.Prior(0, np.inf), 0.01, weights=w).log_evidence
    slope, w = jax.jit(jax.grad(evidence)), weights.astype(float)
    for offset in 100, 1e4:
        y = np.float32(offset + noise)
        misfit = (y - w @ y / w.sum()) / 0.01
        with jax.enable_x64(False):
            assert_allclose(slope(weights, y), (1 / w - misfit**2 - 1 / w.sum()) / 2, atol=1e-5)


@pytest.mark.slow
def test_gradients_of_everything_made_from_a_posterior():
    X, y = ordinary(12, 9)
    X[0], y[0], mask, key = np.nan, np.nan, np.arange(12) > 0, jax.random.key(0)

    def everything(p):
        post = blr.fit(
            X + p[0], y, blr.Prior(0, jnp.arange(9) * p[1]), p[2], noise_dof=p[3], mask=mask
        )
        held_out = blr.loo(post, X + p[0], y, mask=mask).log_prob(y)
        parts = held_out, post.interval()[1], post.std, post.cov, blr.predict_cov(post, X[1:3])
        known = blr.fit(X[1:] + p[0], y[1:], blr.Prior(), p[2])
        return sum(a.sum() for a in (*parts, blr.sample_predictive(key, known, X[1:3])))

    p, both = np.array([1.1, 0.4, 0.7, 2.5]), jax.jit(jax.value_and_grad(everything))
    differences = [(both(p + h)[0] - both(p - h)[0]) / 2e-6 for h in 1e-6 * np.eye(4)]
    assert_allclose(both(p)[1], differences, rtol=1e-6)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_the_evidence_of_few_rows_and_its_gradient(dtype):
    """Members 0 to 2 stay in the rows' space, and the others fall back to the features'."""
    (X, y), scale = ordinary(9, 70, batch=(6,), dtype=dtype), np.full((6, 70), 2.0, dtype)
    weights = np.tile(np.arange(9, dtype=dtype) % 3, (6, 1))
    scale[1, [3, 7]], scale[2, 5:9], scale[3, :5] = np.inf, 0, np.inf
    X[4, :, 0], X[5, 1, 0] = 1e7, np.nan

    def evidence(X, y, scale, weights):
        return blr.log_evidence(X, y, blr.Prior(0.25, scale), 0.5, noise_dof=3, weights=weights)

    def by_features(X, y, scale, weights):
        return blr.fit(X, y, blr.Prior(0.25, scale), 0.5, noise_dof=3, weights=weights).log_evidence

    with jax.enable_x64(dtype == "float64"):
        found, expected = (
            jax.device_get(jax.jit(jax.vmap(jax.value_and_grad(f, range(4))))(X, y, scale, weights))
            for f in (evidence, by_features)
        )
    for i in range(5):
        wanted = reference.fit(X[i], y[i], 0.25, scale[i], 0.5, noise_dof=3, weights=weights[i])
        assert_allclose(found[0][i], wanted.log_evidence, rtol=1e-6)
        for a, b in zip(found[1], expected[1]):
            assert_allclose(a[i], b[i], atol=1e-5 * abs(b[i]).max() + 1e-7)
    assert np.isnan(found[0][5])
