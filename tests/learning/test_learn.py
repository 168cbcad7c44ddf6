"""`learn`: against scikit-learn and a general optimiser, and under changes of units."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import minimize
from sklearn.linear_model import BayesianRidge

import jaxblr as blr
from benchmarks import reference
from jaxblr._backend import library

from ..problems import HARD, hard, ordinary

X, Y = ordinary(20, 3, (2,))
y = Y[:, 0]
SPARSE = X @ [2, 0, -1] + 0.5 * np.cos(np.arange(20) ** 2)


@pytest.mark.parametrize("n, d", [(20, 3), (4, 7), (90, 40)])
def test_it_agrees_with_bayesian_ridge(x64, n, d):
    X, y = ordinary(n, d, seed=1)
    y = y + np.cos(np.arange(n) ** 2) * (n < d)
    flat = dict.fromkeys(["alpha_1", "alpha_2", "lambda_1", "lambda_2"], 0)
    peer = BayesianRidge(fit_intercept=False, tol=1e-13, max_iter=10**4, **flat).fit(X, y)
    learned = blr.learn(X, y, integrate=False)
    np.testing.assert_allclose(learned.posterior.mean, peer.coef_, atol=1e-6)
    np.testing.assert_allclose(learned.prior.scale, peer.lambda_**-0.5, rtol=1e-6)
    np.testing.assert_allclose(learned.sigma_y, peer.alpha_**-0.5, rtol=1e-6, atol=1e-6)


ROOT = np.array([[1, 0, 0], [0.8, 0.6, 0], [0, 0, np.inf]])
CASES = {
    "held noise": (y, 1.0, {"sigma_y": 0.2, "noise_dof": 3.0}),
    "fixed scale": (Y, [0.1, 1, 2], {"scale_mode": "fixed", "noise_dof": 4.0}),
    "correlations": (30 * y, ROOT, {"weights": np.arange(20.0) % 4}),
    "ard": (y, [np.inf, 1, 0], {"scale_mode": "ard", "noise_dof": 5.0}),
}


@pytest.mark.parametrize("name", CASES)
def test_no_other_optimiser_climbs_higher(x64, name):
    Y, scale, options = CASES[name]
    scale, mean, mode = np.array(scale), np.array([0.3, 0, -0.2]), options.get("scale_mode")
    cov = [[1, 0.8, 0], [0.8, 1, 0], [0, 0, np.inf]]
    prior = (
        blr.Prior.from_cov(mean, cov)
        if scale is ROOT or scale.ndim == 2
        else blr.Prior(mean, scale)
    )
    learned = blr.learn(X, Y, prior, **options)

    def loss(logs):
        factor = {"fixed": 1, "ard": np.exp(logs[:3])}.get(mode, np.exp(logs[0]))
        noise = (
            np.exp(logs[3:]) * 0 + options["sigma_y"] if "sigma_y" in options else np.exp(logs[3:])
        )
        rest = {key: options.get(key) for key in ("noise_dof", "weights")}
        fits = [
            reference.fit(X, column, mean, scale * factor, sigma, **rest)
            for column, sigma in zip(Y.reshape(20, -1).T, noise)
        ]
        return -sum(fit.log_evidence for fit in fits)

    best = min(minimize(loss, np.full(5, start)).fun for start in (-2, 0, 2))
    assert learned.converged
    np.testing.assert_allclose(learned.log_evidence, -best, atol=1e-6)
    np.testing.assert_array_equal(np.isinf(learned.prior.scale), np.isinf(prior.scale))


@pytest.mark.parametrize("optimizer", [optax.adam(0.05), optax.lbfgs()], ids=["adam", "lbfgs"])
def test_optax_reaches_the_same_maximum(x64, optimizer):
    newton = blr.learn(X, SPARSE, scale_mode="ard")
    learned = blr.learn(X, SPARSE, scale_mode="ard", optimizer=optimizer)
    assert learned.steps > newton.steps and learned.prior.scale[1] == newton.prior.scale[1] == 0
    np.testing.assert_allclose(learned.prior.scale, newton.prior.scale, rtol=1e-5)


@given(st.lists(st.floats(-8, 8), min_size=4, max_size=4), st.sampled_from(["shared", "ard"]))
def test_units_do_not_matter(powers, mode):
    unit, *columns = 10 ** np.array(powers)
    columns = np.array(columns if mode == "ard" else columns[:1] * 3)
    base = blr.learn(X, SPARSE, scale_mode=mode)
    other = blr.learn(X * columns, SPARSE * unit, scale_mode=mode)
    np.testing.assert_allclose(other.sigma_y / unit, base.sigma_y, rtol=1e-5)
    np.testing.assert_allclose(other.prior.scale * columns / unit, base.prior.scale, rtol=1e-5)
    np.testing.assert_allclose(
        other.posterior.mean * columns / unit, base.posterior.mean, atol=1e-5
    )


def test_hard_cases_in_float32_reach_the_float64_maximum():
    rows, columns = 1000, 11
    problems = [hard(name)[:2] for name in HARD]
    Xs = np.stack([np.pad(X, [(0, rows - len(X)), (0, columns - X.shape[1])]) for X, _ in problems])
    ys = np.stack([np.pad(y, (0, rows - len(y))) for _, y in problems])
    learned = jax.vmap(lambda X, y: blr.learn(X, y, mask=X.any(1)))(Xs, ys)
    blr.check(learned)
    assert learned.sigma_y.dtype == np.float32
    for i, (X, y) in enumerate(problems):
        at = np.array([learned.prior.scale[i], learned.sigma_y[i]], float)
        loss = lambda logs, X=X, y=y, at=at: (
            -reference.fit(X, y, 0, *(at * np.exp(logs))).log_evidence
        )
        assert loss(np.zeros(2)) - minimize(loss, np.zeros(2), method="Nelder-Mead").fun < 1e-4


@pytest.mark.parametrize("mode", ["shared", "ard"])
def test_boundaries_and_bad_members(x64, mode):
    A = np.column_stack([np.ones(20), X[:, 1:]])
    noise = y - A @ np.linalg.lstsq(A, y)[0]
    everything, bad = np.ones(20, bool), np.where(np.arange(20) == 3, np.nan, y)
    cases = [(noise, everything), (A @ [1, 2, 3], everything), (0 * y + 7, everything)]
    cases += [(0 * y, everything), (y, np.arange(20) < 1), (y, ~everything), (bad, everything)]
    prior = blr.Prior(0.0, [np.inf, 2.0, 2.0])
    one = lambda y, mask: blr.learn(A, y, prior, mask=mask, scale_mode=mode, integrate=False)
    learned = jax.vmap(one)(*map(np.stack, zip(*cases)))
    pure, exact, constant, zero, one_row = (learned[i] for i in range(5))

    assert learned.status.tolist() == [0] * 5 + [blr.Status.IMPROPER, blr.Status.INVALID_INPUT]
    assert learned.converged.tolist() == [True] * 5 + [False] * 2
    assert np.isnan(learned.sigma_y[5:]).all() and np.isfinite(learned.log_evidence[:5]).all()
    for result in pure, constant, zero:
        assert result.prior.scale.tolist() == [np.inf, 0, 0]
    np.testing.assert_allclose(pure.sigma_y, noise.std(ddof=1))
    np.testing.assert_allclose(exact.posterior.mean, [1, 2, 3])
    np.testing.assert_allclose(exact.sigma_y, 1e-8 * np.linalg.norm(cases[1][0]))
    np.testing.assert_allclose(constant.posterior.mean, [7, 0, 0])
    assert one_row.prior.scale.tolist() == [np.inf, 2, 2] and one_row.sigma_y == 1


def member(seed, n, d, outputs):
    """Data with flat and pinned weights, and by turns a duplicate column, few rows or a NaN."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n, d)) * 10 ** rng.uniform(-1, 1, d)
    w = rng.normal(size=(*outputs, d)) * (rng.uniform(size=d) < 0.7)
    y = X @ w.T + 10 ** rng.uniform(-2, 1, outputs) * rng.normal(size=(n, *outputs))
    weights = rng.uniform(0.2, 3, n) * (rng.uniform(size=n) < [0.9, 0.9, 0.4][seed % 3])
    scale = rng.choice([0, 0.5, 3], d, p=[0.1, 0.5, 0.4])
    scale[0] = np.inf if seed % 2 else scale[0]
    X[:, 2] = X[:, 1] + X[:, 3] if seed % 4 == 1 else X[:, 2]
    X[:, -1] = np.nan if seed == 4 else X[:, -1]
    root = rng.normal(size=(d, d + 2)) * np.where(np.isinf(scale), 0, scale)[:, None]
    cov = np.where(np.diag(np.isinf(scale)), np.inf, root @ root.T)
    return X, y, weights, rng.normal(size=d) * (seed % 3), scale, cov


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.native
@pytest.mark.parametrize(
    "n, d, outputs, full, options",
    [
        (36, 45, (), False, {}),
        slow(30, 5, (2,), False, {"scale_mode": "ard", "noise_dof": 3.0}),
        slow(30, 9, (3,), True, {"noise_dof": 3.0}),
        slow(6, 9, (2,), True, {"scale_mode": "fixed"}),
        slow(200, 35, (), False, {"scale_mode": "ard", "sigma_y": 2.0}),
    ],
)
def test_both_paths_reach_the_same_maxima(x64, n, d, outputs, full, options):
    def one(X, y, weights, mean, scale, cov):
        prior = blr.Prior.from_cov(mean, cov) if full else blr.Prior(mean, scale)
        return blr.learn(X, y, prior, weights=weights, **options)

    batch = [np.stack(a) for a in zip(*(member(seed, n, d, outputs) for seed in range(12)))]
    with library.forced("jax"):
        defined = jax.jit(jax.vmap(one))(*batch)
    assert defined.converged.sum() == 11
    # Where the maximum lies at no noise, rounding y alone moves the evidence by eps |y| / sigma.
    sizes = np.linalg.norm(batch[1], axis=1) / np.asarray(defined.sigma_y)
    rounding = np.finfo(float).eps * sizes.reshape(12, -1).sum(1)
    for instructions in library.instruction_sets():
        with library.forced(instructions):
            native = jax.jit(jax.vmap(one))(*batch)
        np.testing.assert_array_equal(native.status, defined.status)
        np.testing.assert_array_equal(native.converged, defined.converged)
        gap = np.asarray(abs(native.log_evidence - defined.log_evidence))
        assert (gap <= 1e-7 + rounding)[np.asarray(defined.converged)].all()
        assert np.isnan(np.asarray(native.log_evidence)[~np.asarray(defined.converged)]).all()
        np.testing.assert_allclose(native.sigma_y, defined.sigma_y, rtol=1e-5)
        np.testing.assert_allclose(native.prior.scale, defined.prior.scale, rtol=1e-5)


def test_a_summary_of_no_rows_keeps_the_prior(x64):
    empty = blr.summarize(X, y, mask=np.zeros(20, bool))
    with pytest.warns(RuntimeWarning, match="IMPROPER"):
        blr.learn_from_summary(empty)
    learned = blr.learn_from_summary(empty, integrate=False)
    assert learned.prior.scale == learned.sigma_y == 1 and learned.log_evidence == 0
    again = blr.learn_from_summary(blr.summarize(X, y, mask=np.ones(20, bool)))
    np.testing.assert_allclose(again.posterior.mean, blr.learn(X, y).posterior.mean)


def test_stopping_early_is_reported():
    with pytest.warns(RuntimeWarning, match="NOT_CONVERGED"):
        learned = blr.learn(X, y, max_steps=0)
    assert not learned.converged and learned.steps == 0
    with pytest.raises(ValueError, match=r"NOT_CONVERGED.*max_steps"):
        blr.check(learned)


@pytest.mark.slow
def test_a_validation_loss_reaches_the_data(x64):
    """With dependent columns, two outputs, and with a weight that ARD has dropped."""
    A = np.column_stack([X, X[:, 0] + X[:, 2]])

    @jax.jit
    def loss(X, y):
        outputs = jnp.stack([y, 2 * y + Y[:, 1] / 9], 1)
        learned = blr.learn(X[:14], outputs[:14], scale_mode="ard", integrate=False)
        return jnp.sum((A[14:] @ learned.posterior.mean[:, 0] - SPARSE[14:]) ** 2)

    gradients, rng = jax.grad(loss, (0, 1))(A, SPARSE), np.random.default_rng(0)
    dX, dy = 1e-6 * rng.normal(size=A.shape), 1e-6 * rng.normal(size=20)
    change = (loss(A + dX, SPARSE + dy) - loss(A - dX, SPARSE - dy)) / 2
    np.testing.assert_allclose(jnp.vdot(gradients[0], dX) + gradients[1] @ dy, change, rtol=1e-5)


@pytest.mark.parametrize(
    "options, error, words",
    [
        ({"scale_mode": "auto"}, ValueError, "'shared', 'ard', 'fixed'"),
        ({"scale_mode": "fixed"}, ValueError, "pass one"),
        ({"optimizer": optax.adam}, TypeError, "optax transformation"),
        ({"tol": 0}, ValueError, "positive"),
        ({"max_steps": 1.5}, TypeError, "max_steps"),
        ({"prior": blr.Prior(0.0, -1.0)}, ValueError, "prior.scale is negative"),
        ({"y": y * np.inf}, ValueError, "y is NaN or infinite"),
    ],
)
def test_bad_input(options, error, words):
    with pytest.raises(error, match=words):
        blr.learn(**{"X": X, "y": y, **options})
