"""The evidence's gradients keep their tolerances, against closed forms in 200-digit arithmetic."""

from functools import cache, partial

import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxblr as blr

from .. import exact
from ..conftest import xla_flags
from ..problems import by_one_summary, hard, ordinary

pytestmark = [pytest.mark.accuracy, pytest.mark.usefixtures("optimised")]


def truth(X, y, weights, mean, scale, sigma, dof):
    """In X, y, the weights, the prior mean, log scale and log noise."""
    with mp.workdps(200):
        known, post = (exact.fit(X, y, mean, scale, sigma, nu, weights) for nu in (None, dof))
        X, y, W, m, s, sigma = map(exact.mpf, (X, y, weights, mean, scale, sigma))
        cov, w, noise, live = known.scale_matrix, known.mean, sigma.item() ** 2, weights > 0
        rho = cov.trace() / post.scale_matrix.trace() if cov.trace() else 1
        e, regular = y - X @ w, (scale > 0) & np.isfinite(scale)
        misfit = (rho * e * e + (X @ cov * X).sum(1)) / noise
        gradients = (
            W[:, None] * (rho * np.outer(e, w) - X @ cov) / noise,
            -rho * W * e / noise,
            (live / np.where(live, W, 1) - misfit) / 2,
            rho * (W * e) @ X / noise,
            regular * ((rho * (w - m) ** 2 + cov.diagonal()) / np.where(regular, s, 1) ** 2 - 1),
            np.array(W @ misfit - int(live.sum())),
        )
        return [a.astype(float) for a in gradients]


@cache
def gradient(route):
    def evidence(X, y, weights, mean, log_scale, log_sigma, scale, sigma, dof):
        flat = jnp.isinf(scale)
        prior = blr.Prior(
            mean, jnp.where(flat, jnp.inf, jnp.where(flat, 1, scale) * jnp.exp(log_scale))
        )
        post = route(X, y, prior, sigma * jnp.exp(log_sigma), noise_dof=dof, weights=weights)
        return post.log_evidence, post.status

    def one(X, y, weights, mean, scale, sigma, dof):
        logs = jnp.zeros_like(scale), jnp.zeros_like(sigma)
        return jax.grad(evidence, range(6), True)(X, y, weights, mean, *logs, scale, sigma, dof)

    return jax.jit(jax.vmap(one))


def misses(found, problem):
    """The names of the gradients that are not within their tolerances.

    A gradient that is 0, or far below its natural size, is held to a millionth of that size.
    """
    expected = truth(*problem)
    X, _, weights, _, _, sigma, _ = jax.tree.map(np.float64, problem)
    norm, live = lambda a: np.linalg.norm(np.ravel(a)), weights > 0
    root = np.sqrt(weights[live]) / sigma
    with np.errstate(divide="ignore"):
        sizes = 1 / norm(X[live]), norm(root), norm(1 / weights[live]), norm(root @ abs(X[live]))
    good = [norm(a - b) <= 0.01 * norm(b) + 1e-6 * c for a, b, c in zip(found, expected, sizes)]
    good += [np.allclose(a, b, 0.01, 0.05) for a, b in zip(found[4:], expected[4:])]
    return [
        name for name, ok in zip(("X", "y", "weights", "mean", "scale", "noise"), good) if not ok
    ]


def deficient(X):
    X = X / np.maximum(np.linalg.norm(X.astype(float), axis=0), 1e-300)
    return len(X) < X.shape[1] or np.linalg.cond(X) > 1e12


def hangs_on_rounding(X, y, weights, mean, scale, sigma, dof):
    """The documented limit: dependent columns under a prior a million times wider than the noise.

    There, changing the last bit of X changes the exact gradient in X by more than 1%.
    """
    A = np.sqrt(weights[:, None], dtype=float) * X * np.where(np.isinf(scale), 0, scale) / sigma
    sizes = np.linalg.svd(A[:, A.any(0)], compute_uv=False)
    return sizes[0] > 1e6 and sizes[-1] < 1e-14 * sizes[0]


@pytest.mark.parametrize("route", [blr.fit, by_one_summary])
def test_unix_times_in_float64(x64, route):
    i = np.arange(100.0)
    X, y = np.column_stack([i**0, 1.75e9 + i]), 3 + i / 100 + 0.001 * np.cos(7 * i)
    problem = X, y, np.ones(100), np.zeros(2), np.full(2, 1e8), np.array(0.001), None
    found, status = jax.tree.map(
        lambda a: a[0], gradient(route)(*jax.tree.map(lambda a: a[None], problem))
    )
    assert status == blr.Status.OK and not misses(found, problem)
    assert_allclose(found[4].sum(), -1.969373, rtol=1e-5)


@pytest.mark.parametrize("route", [blr.fit, by_one_summary])
def test_few_rows_with_hardly_any_noise(x64, route):
    (X, y), sigmas = ordinary(3, 5), np.geomspace(1e-5, 1e-10, 41)
    problems = [(X, y, np.ones(3), np.zeros(5), np.ones(5), sigma, None) for sigma in sigmas]
    found, status = jax.device_get(
        gradient(route)(*jax.tree.map(lambda *a: np.stack(a), *problems))
    )
    assert not status.any()
    for i, problem in enumerate(problems):
        for a, b in zip(found[:2], truth(*problem)):
            assert np.linalg.norm(a[i] - b) < 1e-3 * np.linalg.norm(b), sigmas[i]


def by_one_group(X, y, *args, weights, **options):
    groups = blr.summarize_groups(X, y, np.ones(len(y), int), 2, weights=weights)
    return blr.condition(groups[1], *args, **options)


def by_an_update(X, y, *args, weights, **options):
    first = blr.fit(X[:1], y[:1], *args, weights=weights[:1], **options)
    return blr.update(first, X[1:], y[1:], weights=weights[1:])


@pytest.mark.parametrize("route", [blr.fit, by_one_summary, by_one_group, by_an_update])
def test_many_problems_with_few_rows_and_hardly_any_noise(x64, route, count=41):
    """Whether rounding does harm here is a matter of luck, so one problem proves little."""
    rng = np.random.default_rng(0)
    X, y, mean = (rng.normal(size=(count, *shape)) for shape in [(3, 5), (3,), (5,)])
    weights, scale = (rng.uniform(0.5, 2, (count, n)) for n in (3, 5))
    arguments = X, y, weights, mean, scale, np.geomspace(1e-5, 2e-11, count)
    found, status = jax.device_get(gradient(route)(*arguments, None))
    assert not status.any()
    for i, problem in enumerate(zip(*arguments)):
        for a, b in zip(found[:2], truth(*problem, None)):
            assert np.linalg.norm(a[i] - b) < 0.01 * np.linalg.norm(b), i


@pytest.mark.parametrize(
    "route, quick",
    [(blr.fit, False), (by_one_summary, False), (by_an_update, False), (by_one_summary, True)],
)
def test_a_predictive_sd_in_the_covariance_of_the_prior(x64, monkeypatch, route, quick):
    """Columns with an offset, under a correlated prior: large terms of fit and predict cancel.

    Quick code fuses products and sums in only some copies of an expression, as any compiler may.
    """
    if quick:
        monkeypatch.setenv("XLA_FLAGS", xla_flags(quick))
    i = np.arange(25.0)
    y, weights = np.cos(3 * i) + np.sin(i), np.ones(25)
    cases = [(0.0, 1.0), (2e3, 2e3), (2e6, 2e3), (1.7e9, 1.0), (1.7e9, 100.0)]
    designs = np.array([np.column_stack([i**0, offset + np.sin(i)]) for offset, _ in cases])
    covs = np.array([[[5, scale / 2], [scale / 2, scale**2]] for _, scale in cases])
    corner = np.diag([1, 0])

    def sd(change, X, cov):
        post = route(X, y, blr.Prior.from_cov(0.0, cov + change * corner), 0.5, weights=weights)
        return blr.predict(post, X[:1]).latent_scale[0], post.status

    def exact_sd(X, cov, change):
        x = exact.mpf(X[0])
        return mp.sqrt(x @ exact.fit(X, y, 0, cov + change * corner, 0.5).scale_matrix @ x)

    gradient = jax.jit(jax.vmap(jax.grad(sd, has_aux=True), (None, 0, 0)))
    found, status = gradient(0.0, designs, covs)
    with mp.workdps(200):
        expected = [exact.derivative(partial(exact_sd, *case)) for case in zip(designs, covs)]
    assert not status.any()
    # An SD of 0.1 over a variance of 5 is the usual size, and this is a millionth of that.
    assert_allclose(found, expected, rtol=0.01, atol=2e-8)


@pytest.mark.parametrize("route", [blr.fit, by_one_summary])
def test_the_noise_when_the_prior_fits_badly(x64, route):
    X, y = ordinary(3, 5)
    problem = X, 1e6 * y, np.ones(3), np.zeros(5), np.ones(5), np.array(1e-5), None
    found, status = gradient(route)(*jax.tree.map(lambda a: a[None], problem))
    assert status == blr.Status.OK
    assert_allclose(found[5][0], truth(*problem)[5], rtol=1e-4)


def test_the_scale_across_float32_updates_that_fit_badly():
    X, y = ordinary(100, 2, dtype="float32")

    def evidence(scale):
        step = lambda post, row: (blr.update(post, *row), None)
        start = blr.init(2, blr.Prior(0.0, scale), 1e-5)
        return jax.lax.scan(step, start, (X[:, None], y[:, None]))[0].log_evidence

    expected = truth(X, y, np.ones(100), np.zeros(2), np.ones(2), np.float32(1e-5), None)[4]
    assert_allclose(jax.grad(evidence)(1.0), expected.sum(), 0.01)


def test_second_derivatives_are_continuous_at_a_scale_of_zero(x64):
    X, y = ordinary(6, 2)
    evidence = lambda t: blr.log_evidence(X, y, blr.Prior(0.0, jnp.append(1, t)), 1.0)
    found = jax.jit(jax.vmap(jax.hessian(evidence)))(np.array([0, 1e-12, 1e-8, 1e-5]))
    assert_allclose(found, found[0], 1e-6)


@pytest.mark.parametrize("offset", [100, 1e5])
def test_weights_across_a_float32_summary(offset):
    X, y, *_ = hard("intercept", 40)
    weights = np.random.default_rng(0).uniform(0.5, 2, 40)
    problem = X, y + offset, weights, np.zeros(2), np.array([np.inf, 1]), 0.05, None
    problem = jax.tree.map(lambda a: np.asarray(a, np.float32), problem)
    found, status = gradient(by_one_summary)(*jax.tree.map(lambda a: a[None], problem))
    assert status == blr.Status.OK
    assert_allclose(found[2][0], truth(*problem)[2], atol=1e-4)


@pytest.mark.parametrize("route", [blr.fit, by_one_summary])
@pytest.mark.parametrize("kind", [(5, "float32", "known"), (2, "float64", "unknown")], ids=str)
def test_awkward_gradients_are_right_or_flagged(route, kind, count=100):
    awkward = pytest.importorskip("tests.awkward")  # it needs python-flint
    problems = [awkward.problem(seed, *kind) for seed in range(count)]
    with jax.enable_x64(kind[1] == "float64"):
        found, status = jax.device_get(
            gradient(route)(*jax.tree.map(lambda *a: np.stack(a), *problems))
        )
    found = [np.array(a) for a in found]
    for i in np.flatnonzero(status == 0):
        X, _, weights, *_ = problems[i]
        # The documented limit: NaN for a weight of 0, through a summary of deficient rank.
        if route is by_one_summary and deficient(X[weights > 0]):
            undefined = (weights == 0) & np.isnan(found[2][i])
            found[2][i, undefined] = truth(*problems[i])[2][undefined]
    wrong = {i: misses([a[i] for a in found], problems[i]) for i in np.flatnonzero(status == 0)}
    assert len(wrong) > 0.7 * count
    for i, names in wrong.items():
        assert not names or (names == ["X"] and hangs_on_rounding(*problems[i])), (i, names)


@pytest.mark.parametrize("route", [blr.fit, by_one_summary, by_one_group])
def test_the_gradient_in_y_when_y_dwarfs_the_noise(route):
    """y is 1e10 noise SDs or more, and the residuals are far below one SD."""
    awkward = pytest.importorskip("tests.awkward")
    problems = [awkward.problem(s, 2, "float32", "known") for s in (6004124, 6004637, 6006381)]
    found, status = gradient(route)(*jax.tree.map(lambda *a: np.stack(a), *problems))
    assert not status.any()
    for i, problem in enumerate(problems):
        assert "y" not in misses([np.asarray(a[i]) for a in found], problem)
