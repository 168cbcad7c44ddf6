"""`learn` finds the highest maximum, over many random problems."""

import jax
import numpy as np
import pytest
from scipy.special import gammaln
from sklearn.linear_model import ARDRegression

import jaxblr as blr
from benchmarks import reference

pytestmark = pytest.mark.slow

ROWS, FEATURES = 1000, 30


def problem(seed):
    rng = np.random.default_rng(seed)
    n, d = round(np.exp(rng.uniform(np.log(3), np.log(ROWS)))), rng.integers(1, FEATURES + 1)
    X = rng.normal(size=(n, d))
    if seed % 3 == 0:  # collinear
        X = X[:, :1] + 10 ** rng.uniform(-4, 0) * X
    if seed % 4 == 0:
        X *= 10 ** rng.uniform(-2, 2, d)
    w = rng.normal(size=d) * (rng.uniform(size=d) < rng.uniform(0.2, 1.5))
    signal, noise = [(0, 1), (1, 1e-5), (1, 0.1), (1, 1), (1, 5)][seed % 5]
    return X, signal * X @ w + noise * rng.normal(size=n)


def learn_all(problems, **options):
    """Padded to one shape, with masked rows and pinned weights."""
    X = np.zeros((len(problems), ROWS, FEATURES))
    y = np.full((len(problems), ROWS, *problems[0][1].shape[1:]), np.nan)
    for i, (features, targets) in enumerate(problems):
        X[i, : len(targets), : features.shape[1]], y[i, : len(targets)] = features, targets

    def one(X, y):
        prior = blr.Prior(0.0, X.any(0))
        return blr.learn(X, y, prior, mask=(y == y).reshape(ROWS, -1)[:, 0], **options)

    return jax.jit(jax.vmap(one))(X, y)


def best_on_a_grid(X, y):
    """Over the ratio of the variances, at each of which the best noise is known."""
    U, s, _ = np.linalg.svd(X, full_matrices=False)
    n, z = len(y), U.T @ y
    c = 1 + np.append(0, np.geomspace(1e-8, 1e24, 8000))[:, None] * (s / s[0]) ** 2
    total = (z * z / c).sum(1) + np.sum((y - U @ z) ** 2) * (n > len(s))
    return np.max(-np.log(c).sum(1) / 2 - n / 2 * (np.log(2 * np.pi * total / n) + 1))


def test_one_scale_is_as_good_as_a_dense_grid(x64):
    problems = [problem(seed) for seed in range(1000)]
    learned = learn_all(problems)
    blr.check(learned)
    gap = learned.log_evidence - np.array([best_on_a_grid(*p) for p in problems])
    assert (abs(gap) < 1e-3).mean() >= 0.999


def best_on_a_plane(X, Y, dof, step=0.25):
    """Over the log variance of the weights, and for each of those over each output's log noise."""
    U, s, _ = np.linalg.svd(X, full_matrices=False)
    n, logs, total = len(Y), np.arange(-40, 25, step), 0
    c = 1 + np.exp(step * np.arange(1 - len(logs), len(logs)))[:, None] * s**2
    ratio = np.subtract.outer(np.arange(len(logs)), np.arange(len(logs))) + len(logs) - 1
    constant = gammaln((dof + n) / 2) - gammaln(dof / 2) - n / 2 * np.log(np.pi * dof)
    for y in Y.T:
        z = U.T @ y
        squares = ((z * z / c).sum(1) + np.sum((y - U @ z) ** 2))[ratio] * np.exp(-logs)
        loss = np.log(c).sum(1)[ratio] + n * logs + (dof + n) * np.log1p(squares / dof)
        total += constant - loss.min(1) / 2
    return total.max()


@pytest.mark.parametrize("dof", [0.5, 3.0])
def test_two_outputs_with_unknown_noise_are_as_good_as_a_grid(x64, dof):
    def two_outputs(seed):
        (X, y), rng = problem(seed), np.random.default_rng([seed, 1])
        other = X @ rng.normal(size=X.shape[1]) + 10 ** rng.uniform(-2, 1) * rng.normal(size=len(y))
        return X, np.column_stack([y, other * 10 ** rng.uniform(-3, 3)])

    problems = [(X, Y) for X, Y in map(two_outputs, range(400)) if len(X) > X.shape[1]]
    learned = learn_all(problems, noise_dof=dof)
    gap = learned.log_evidence - np.array([best_on_a_plane(*p, dof) for p in problems])
    assert (gap > -1e-3).all()


def test_ard_is_as_good_as_scikit_learn(x64, count=100):
    def theirs(X, y):
        model = ARDRegression(fit_intercept=False).fit(X, y)
        scale = np.where(model.lambda_ < model.threshold_lambda, model.lambda_**-0.5, 0)
        return reference.fit(X, y, 0, scale, model.alpha_**-0.5).log_evidence

    problems = [problem(seed) for seed in range(count)]
    learned = learn_all(problems, scale_mode="ard")
    blr.check(learned)
    gap = learned.log_evidence - np.array([theirs(*p) for p in problems])
    assert (gap > -1e-6).mean() >= 0.99
