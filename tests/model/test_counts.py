"""Rows with counts, against the same rows repeated."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxblr as blr
from benchmarks import reference

from .. import exact
from ..problems import assert_matches, by_summaries, hard, ordinary

pytestmark = pytest.mark.usefixtures("x64")

X, y = ordinary(8, 3)
SCALE = np.array([np.inf, 0.0, 2.0])
PRIOR = blr.Prior(0.25, SCALE)
COUNTS, WEIGHTS = np.array([3.0, 1, 0, 2, 5, 1, 4, 2]), np.array([0.5, 3, 2, 0, 1, 0.25, 2, 1])
MASK = np.arange(8) != 4
EXISTS = MASK & (COUNTS * WEIGHTS > 0)


def repeated(counts=COUNTS, noise_dof=None):
    rows = np.repeat(np.arange(8), counts.astype(int))
    options = {"weights": WEIGHTS[rows], "mask": MASK[rows], "noise_dof": noise_dof}
    return reference.fit(X[rows], y[rows], 0.25, SCALE, 0.7, **options)


def spoilt():
    """The data, with NaN wherever it may be."""
    weights = np.where(MASK & (COUNTS > 0), WEIGHTS, np.nan)
    counts = np.where(MASK & (WEIGHTS > 0), COUNTS, np.nan)
    options = {"weights": weights, "mask": MASK, "counts": counts}
    return np.where(EXISTS[:, None], X, np.nan), np.where(EXISTS, y, np.nan), options


def by_updates(X, y, prior, sigma_y, noise_dof=None, **per_row):
    post = blr.init(3, prior, sigma_y, noise_dof=noise_dof, dtype=X.dtype)
    for half in slice(4), slice(4, 8):
        post = blr.update(post, X[half], y[half], **{k: a[half] for k, a in per_row.items()})
    return post


@pytest.mark.parametrize("noise_dof", [np.inf, 0.0, 2.5])
def test_a_count_is_the_row_that_often(noise_dof):
    (X, y, options), truth = spoilt(), repeated(noise_dof=None if noise_dof > 3 else noise_dof)
    for fit in blr.fit, by_summaries, by_updates:
        post = fit(X, y, PRIOR, 0.7, noise_dof=noise_dof, **options)
        assert_matches(post, truth)
        assert post.dof == truth.dof
    evidence = blr.log_evidence(X, y, PRIOR, 0.7, noise_dof=noise_dof, **options)
    assert_allclose(evidence, truth.log_evidence)


def test_fractional_counts_are_a_discount():
    options = {"weights": WEIGHTS, "mask": MASK}
    summary = blr.discount(blr.summarize(X, y, counts=COUNTS, **options), 0.3)
    post = blr.fit(X, y, PRIOR, 0.7, noise_dof=0.0, counts=0.3 * COUNTS, **options)
    assert_matches(post, blr.condition(summary, PRIOR, 0.7, noise_dof=0.0))
    with pytest.warns(RuntimeWarning, match="IMPROPER"):
        blr.fit(X, y, PRIOR, 0.7, noise_dof=0.0, counts=0.05 * COUNTS, **options)


@pytest.mark.parametrize("bad", [-1.0, np.nan, np.inf])
def test_bad_counts(bad):
    options = {"weights": WEIGHTS, "mask": MASK, "counts": np.where(np.arange(8) == 1, bad, COUNTS)}
    post = blr.fit(X, y, PRIOR, 0.7, noise_dof=2.5, **options | {"counts": COUNTS})
    for call in (
        lambda: blr.fit(X, y, PRIOR, 0.7, noise_dof=2.5, **options),
        lambda: blr.fit(X, y, PRIOR, 0.7, noise_dof=2.5, **options | {"weights": -WEIGHTS}),
        lambda: blr.summarize(X, y, **options),
        lambda: blr.update(post, X, y, **options),
        lambda: blr.loo(post, X, y, **options),
    ):
        with pytest.raises(ValueError, match=r"(counts|weights) is negative or not finite at"):
            call()


def test_a_bad_count_spoils_only_its_member():
    counts = np.array([COUNTS, -COUNTS], np.int8)
    fit = lambda counts: blr.fit(X, y, PRIOR, 0.7, weights=WEIGHTS, mask=MASK, counts=counts)
    posts = jax.vmap(fit)(counts)
    assert_matches(posts[0], repeated())
    assert posts.status[1] == blr.Status.INVALID_INPUT and np.isnan(posts.mean[1]).all()


@pytest.mark.parametrize("name", ["years", "degree 6"])
def test_large_counts_in_float32(name):
    X, y, scale, sigma = hard(name, 20)
    counts = 2**24 + 1 - np.arange(20)
    with jax.enable_x64(False):
        post = blr.fit(X, y, blr.Prior(0, scale), sigma, counts=counts)
        assert post.status == blr.Status.OK and post.mean.dtype == np.float32
        truth = exact.fit(X, y, 0, scale, sigma, weights=counts)
        truth.log_evidence -= np.log(counts).sum() / 2
        truth.log_evidence -= (counts - 1).sum() * np.log(2 * np.pi * float(sigma) ** 2) / 2
        exact.assert_within_tolerances(post, truth)


def test_gradients_include_counts_and_weights_of_zero():
    def score(X, y, weights, counts):
        post = blr.fit(X, y, PRIOR, 0.7, noise_dof=2.5, weights=weights, mask=MASK, counts=counts)
        return post.log_evidence + post.mean.sum()

    both, values = jax.jit(jax.value_and_grad(score, range(4))), (X, y, WEIGHTS, COUNTS)
    (value, gradients), rng = both(*values), np.random.default_rng(0)
    for i, gradient in enumerate(gradients):
        # The evidence jumps as a weight leaves 0 and its row begins to count.
        step = 1e-8 * rng.uniform(size=gradient.shape) * (WEIGHTS > 0 if i == 2 else 1)
        moved = both(*(a + step if i == j else a for j, a in enumerate(values)))[0]
        assert_allclose((gradient * step).sum(), moved - value, rtol=1e-4)
    X_, y_, options = spoilt()
    for a, b in zip(both(X_, y_, options["weights"], options["counts"])[1], gradients):
        assert_allclose(a[EXISTS], b[EXISTS])
        assert not np.any(a[~EXISTS])


@pytest.mark.parametrize("noise_dof", [np.inf, 0.0])
def test_loo_leaves_one_copy_out(noise_dof):
    X_, y_, options = spoilt()
    post = blr.fit(X_, y_, PRIOR, 0.7, noise_dof=noise_dof, **options)
    pred = blr.loo(post, X_, y_, **options)
    assert not np.any(pred.log_prob(y_)[~EXISTS])
    for i in np.flatnonzero(EXISTS):
        truth = repeated(COUNTS - np.eye(8)[i], None if noise_dof else noise_dof)
        assert_allclose(pred.mean[i], X[i] @ truth.mean)
        assert_allclose(pred.log_prob(y_)[i], post.log_evidence - truth.log_evidence)
    with pytest.raises(ValueError, match="counts is between 0 and 1 at index 1, 5"):
        blr.loo(post, X, y, **options | {"counts": COUNTS / 2})


def test_loo_of_a_mixture():
    rows = np.repeat(np.arange(8), COUNTS.astype(int))
    post = blr.learn(X[rows], y[rows]).posterior
    counted, each = blr.loo(post, X, y, counts=COUNTS), blr.loo(post, X[rows], y[rows])
    assert_allclose([counted.mean[rows], counted.std[rows]], [each.mean, each.std])
