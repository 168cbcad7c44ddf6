"""Whatever form a posterior takes, each output answers as it does alone in a triangle."""

import pickle
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxblr as blr

from .. import exact
from ..problems import ordinary

MANY, FEW, WIDE = (70, 46, 64), (20, 3, 3), (9, 1024, 2)  # rows, features, outputs
# The shape, the form, and what each output has of its own.
CASES = {
    "few gaps": (FEW, None, "mask"),
    "spectral": (MANY, "Spectral", "mean sigma multiple"),
    "gaps": (MANY, "Deferred", "mask"),
    "gaps and scales": (MANY, "Deferred", "mask mean sigma multiple"),
    "unrelated scales": (MANY, "Deferred", "scale"),
    "wide": (WIDE, "LowRank", ""),
    "wide with gaps": (WIDE, "LowRank", "mask mean sigma multiple"),
}
SLOW = "gaps", "unrelated scales", "wide with gaps"
EACH_CASE = [pytest.param(name, marks=[pytest.mark.slow] * (name in SLOW)) for name in CASES]


class Problem:
    """It has a flat weight, a pinned one, weights, and a row that does not exist."""

    def __init__(self, shape, own):
        (n, d, k), rng, own = shape, np.random.default_rng(0), own.split()
        self.X, self.Y = ordinary(n, d, (k,))
        self.new = rng.normal(size=(2, d))
        self.weights = np.r_[0, rng.uniform(0.5, 2, n - 1)]
        self.mask = None
        if "mask" in own:
            self.mask = rng.random((n, k)) > np.linspace(0, 0.2, k)
            self.Y[~self.mask] = np.nan
        self.mean = rng.normal(size=(d, k) if "mean" in own else d)
        self.sigma = rng.uniform(0.3, 1, k) if "sigma" in own else 0.5
        self.scale = np.r_[np.inf, 0, rng.uniform(1, 2, d - 2)]
        if {"multiple", "scale"} & set(own):
            self.scale = self.scale[:, None] * rng.uniform(1, 3, (d, k) if "scale" in own else k)

    def prior(self, k=None):
        mean, scale = (a if k is None or a.ndim == 1 else a[:, k] for a in (self.mean, self.scale))
        return blr.Prior(mean, scale)

    def rows(self, part=slice(None), k=slice(None)):
        mask = None if self.mask is None else self.mask[part, k]
        return {
            "X": self.X[part],
            "y": self.Y[part, k],
            "weights": self.weights[part],
            "mask": mask,
        }

    def fit(self, part=slice(None)):
        return blr.fit(**self.rows(part), prior=self.prior(), sigma_y=self.sigma, noise_dof=3.0)

    def alone(self, k):
        """By way of `init`, which is always dense."""
        sigma = np.broadcast_to(self.sigma, self.Y.shape[1])[k]
        start = blr.init(self.X.shape[1], self.prior(k), sigma, noise_dof=3.0)
        return blr.update(start, **self.rows(k=k))


def moments(post):
    return {"mean": post.mean, "std": post.std, "evidence": post.log_evidence_per_output}


def answers(post, new, rows):
    pred, left_out = blr.predict(post, new), blr.loo(post, **rows)
    return moments(post) | {
        "interval": post.interval()[1],
        "sigma": post.sigma_y,
        "predicted": pred.interval()[0],
        "cdf": pred.cdf(pred.mean + 1),
        "left out": left_out.log_prob(rows["y"]),
        "cov": jnp.moveaxis(blr.predict_cov(post, new), 0, -1),
    }


def assert_same(found, expected, k, rtol=1e-7):
    for name, value in expected.items():
        assert_allclose(np.asarray(found[name])[..., k], value, rtol, 1e-9, False, name)


@pytest.mark.parametrize("name", EACH_CASE)
def test_each_output_answers_as_it_does_alone(x64, name):
    shape, form, own = CASES[name]
    problem = Problem(shape, own)
    post = problem.fit()
    assert post.status == blr.Status.OK and type(post._form).__name__ == (form or "NoneType")
    found = answers(post, problem.new, problem.rows())
    updated = moments(blr.update(problem.fit(slice(-3)), **problem.rows(slice(-3, None))))
    for k in 0, -1:
        alone = problem.alone(k)
        assert_same(found, answers(alone, problem.new, problem.rows(k=k)), k)
        assert_same(updated, moments(alone), k)
    assert_array_equal(pickle.loads(pickle.dumps(post)).std, post.std)


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_draws_densities_and_forgetting(x64, name):
    shape, _, own = CASES[name]
    problem = Problem(shape, own)
    post, alone = problem.fit(), [problem.alone(k) for k in range(shape[2])]
    draws = blr.sample(jax.random.key(0), post, 2000)
    assert_allclose((draws[..., -1] @ problem.new.T).std(0), _latent_std(alone[-1], problem), 0.1)
    assert_allclose(post.log_prob(draws[0]), sum(map(blr.Posterior.log_prob, alone, draws[0].T)))
    assert_allclose(post.entropy, sum(one.entropy for one in alone))
    assert_allclose(post.cov[-1], alone[-1].cov, 1e-6, 1e-9)
    step = blr.Prior(0.0, np.r_[0.1, 0, np.full(shape[1] - 2, 0.1)])
    later = lambda post: moments(blr.drift(blr.discount(post, 0.9), step))
    assert_same(later(post), later(alone[-1]), -1)


def _latent_std(post, problem):
    return np.sqrt(np.diag(blr.predict_cov(post, problem.new, latent=True)))


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_gradients_and_batches(x64, name):
    shape, _, own = CASES[name]
    problem = Problem(shape, own)
    prior, rows = problem.prior(), problem.rows()

    def loss(post):
        pred = blr.predict(post, problem.new)
        parts = *moments(post).values(), pred.mean, pred.std
        return sum((a[..., -1] if post._outputs else a).sum() for a in parts)

    def together(X, y, weights, sigma):
        return loss(blr.fit(X, y, prior, sigma, noise_dof=3.0, weights=weights, mask=problem.mask))

    def alone(X, y, weights, sigma):
        start = blr.init(shape[1], problem.prior(-1), sigma.ravel()[-1], noise_dof=3.0)
        mask = problem.rows(k=-1)["mask"]
        return loss(blr.update(start, X, y[:, -1], weights=weights, mask=mask))

    point = rows["X"], rows["y"], rows["weights"] + 0.5, jnp.asarray(problem.sigma)
    found, expected = (jax.jit(jax.grad(f, range(4)))(*point) for f in (together, alone))
    for a, b in zip(found, expected):
        assert_allclose(a, b, 1e-5, 1e-6 * abs(b).max(), False)
    batch = [jnp.stack([a, 2 * a]) for a in point]
    assert_allclose(*(jax.jit(jax.vmap(f))(*batch) for f in (together, alone)), 1e-8)


@pytest.mark.parametrize("name", ["few gaps", "spectral", "gaps and scales"])
def test_a_bad_output_spoils_no_other(x64, name):
    shape, _, own = CASES[name]
    problem = Problem(shape, own)
    clean = moments(problem.fit())
    problem.Y[:, 1] = np.inf
    fit = partial(blr.fit, prior=problem.prior(), sigma_y=problem.sigma, noise_dof=3.0)
    post = jax.jit(fit)(**problem.rows())
    assert np.flatnonzero(post.status_per_output).tolist() == [1]
    for name, found in moments(post).items():
        assert np.isnan(found[..., 1]).all()
        assert_allclose(np.delete(found, 1, -1), np.delete(clean[name], 1, -1), 1e-9)


def awkward(name):
    """X, Y, the prior's scales and the mask, where the shortcuts lose digits."""
    (n, d, k), rng = (40, 6, 3700), np.random.default_rng(2)
    X, scale, mask = rng.normal(size=(n, d)), np.full(d, 10.0), rng.random((n, k)) > 0.05
    X[:, 0], w = 1, rng.normal(size=(d, k))
    match name:
        case "offset":
            scale[0], w[0] = np.inf, 1e9
        case "time stamps":
            X[:, 1], scale[0] = 1.7e9 + 60 * np.arange(n), np.inf
            w[1] /= 1000
        case "duplicates":
            X[:, 2], scale[:] = X[:, 1], 1e4
        case "only witness":  # the missing row is all that is known of a weight
            X[1:, 2], scale[:], mask[0] = 0, 1e6, False
        case "mostly missing":
            mask = rng.random((n, k)) > 0.85
    return X, X @ w + 0.1 * rng.normal(size=(n, k)), scale, mask


@pytest.mark.accuracy
@pytest.mark.parametrize("gaps", [False, True], ids=["own noises", "gaps"])
def test_awkward_designs_against_60_digits(x64, gaps):
    for name in "offset", "time stamps", "duplicates", "only witness", "mostly missing":
        X, Y, scale, mask = awkward(name)
        sigma, mask = np.linspace(0.1, 0.2, Y.shape[1]), mask if gaps else None
        post = blr.fit(X, Y, blr.Prior(0.0, scale), sigma, mask=mask)
        assert post.status == blr.Status.OK and post._form is not None
        mean, std, evidence = (np.asarray(a) for a in moments(post).values())
        for k in 0, 1, -1:
            truth = exact.fit(X, Y[:, k], 0, scale, sigma[k], mask=mask[:, k] if gaps else None)
            sd = np.sqrt(truth.scale_matrix.diagonal().astype(float))
            assert_allclose((mean[:, k] - truth.mean.astype(float)) / sd, 0, atol=1e-3)
            assert_allclose(std[:, k], sd, 1e-6)
            assert_allclose(evidence[k], float(truth.log_evidence), atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["time stamps", "duplicates"])
def test_spectral_gradients_on_awkward_designs(x64, name):
    X, Y, scale, _ = awkward(name)

    def loss(Y, X, mean, scale):
        post = blr.fit(X, Y, blr.Prior(mean, scale), np.full(Y.shape[1], 0.1))
        return post.log_evidence_per_output[0] + post.mean[3, 0] + post.std[3, 0]

    slopes = jax.jit(jax.grad(loss, (1, 2, 3)))
    for found, expected in zip(*(slopes(y, X, np.zeros(6), scale) for y in (Y, Y[:, :2]))):
        assert_allclose(found, expected, 1e-3, 1e-3 * abs(expected).max(), False)


def test_an_output_with_too_few_rows_is_improper_alone(x64):
    (X, Y), mask = ordinary(70, 46, (64,)), np.ones((70, 64), bool)
    mask[40:, 5] = False
    with pytest.warns(match="IMPROPER"):
        post = blr.fit(X, Y, blr.Prior(0.0, np.inf), 1.0, noise_dof=0, mask=mask)
    assert np.flatnonzero(post.status_per_output).tolist() == [5]
    assert_allclose(post.mean[:, 0], np.linalg.lstsq(X, Y[:, 0])[0], 1e-9)
    assert np.isnan(post.std[:, 5]).all() and post.dof[0] == 24


@pytest.mark.filterwarnings("ignore:The evidence is highest at a prior scale of 0")
@pytest.mark.parametrize("name", ["few gaps", "spectral", "wide"])
@pytest.mark.parametrize("integrate", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_each_output_is_learned_as_it_is_alone(x64, name, integrate):
    shape, _, own = CASES[name]
    problem = Problem(shape, own)
    # The likeliest noise of wide rows is often 0, at which no row can be left out.
    held = {"sigma_y": 0.5} if name == "wide" and not integrate else {}
    learned = blr.learn(**problem.rows(), prior=problem.prior(), integrate=integrate, **held)
    assert learned.status == blr.Status.OK and learned.converged
    found = answers(learned.posterior, problem.new, problem.rows())
    rows, prior = problem.rows(k=-1), problem.prior(-1)
    if name == "wide":  # a prior with a root keeps it dense
        prior = blr.Prior.from_cov(prior.mean, np.diag(problem.scale**2))
    alone = blr.learn(**rows, prior=prior, integrate=integrate, **held)
    assert_same(found, answers(alone.posterior, problem.new, rows), -1, 1e-4)
    assert_allclose(learned.sigma_y[-1], alone.sigma_y, 1e-4)


@pytest.mark.parametrize("outputs", [(), pytest.param((2,), marks=pytest.mark.slow)])
def test_wide_rows_are_learned_as_often_as_they_count(x64, outputs):
    (X, y), counts = ordinary(10, 1024, outputs), np.array([1, 130, 2, 1, 9, 4, 1, 1, 3, 2])
    rows = np.repeat(np.arange(10), counts)
    counted, repeated = blr.learn(X, y, counts=counts), blr.learn(X[rows], y[rows])
    assert_allclose(counted.posterior.dof, repeated.posterior.dof)
    assert_allclose(counted.posterior.std, repeated.posterior.std, 1e-4)
    assert_allclose(counted.posterior.sigma_y, repeated.posterior.sigma_y, 1e-4)


def test_masks_and_new_observations_follow_the_names_of_y():
    X, Y = ordinary(10, 2, (2,))
    table = pd.DataFrame(Y, columns=["u", "v"]).mask(np.eye(10, 2, dtype=bool))
    fit = lambda y, mask: blr.fit(X, y, blr.Prior(), 1.0, mask=mask)
    post, swapped = fit(table, table.notna()), table[["v", "u"]]
    assert_array_equal(fit(table, swapped.notna()).mean, post.mean)
    expected = blr.update(post, X, table, mask=table.notna()).mean
    for mask in table.notna(), swapped.notna(), swapped.notna().to_numpy():
        assert_array_equal(blr.update(post, X, swapped, mask=mask).mean, expected)
    joint = blr.fit(X[2:], table[2:], blr.Prior(), 1.0, noise_dof=3, correlated=True)
    for pred in blr.predict(post, X[2:]), blr.predict(joint, X[2:]):
        assert_array_equal(pred.log_prob(swapped[2:]), pred.log_prob(Y[2:]))
        assert_array_equal(pred.cdf(swapped[2:]), pred.cdf(Y[2:]))
    one = blr.predict(post, X[2])
    assert_array_equal(one.log_prob(swapped.iloc[2]), one.log_prob(Y[2]))


def test_matrices_that_are_too_large_are_refused():
    post = blr.fit(*ordinary(2, 40_000, dtype="f4"), blr.Prior(), 1.0)
    with pytest.raises(ValueError, match="as drift and discount need, has 40,000 features"):
        blr.discount(post, 1.0)
    with pytest.raises(ValueError, match=r"cov would have the shape \(40000, 40000\).*Use std"):
        _ = post.cov


@pytest.mark.slow
def test_learning_many_outputs_has_a_gradient(x64):
    X, Y = ordinary(60, 20, (400,))

    @jax.jit
    def loss(X):
        learned = blr.learn(X, Y, integrate=False)
        assert learned.posterior._form is not None
        return learned.sigma_y.sum() + learned.posterior.mean[0].sum()

    step = 1e-5 * ordinary(60, 20, seed=1)[0]
    assert_allclose((jax.grad(loss)(X) * step).sum(), (loss(X + step) - loss(X - step)) / 2, 1e-5)
