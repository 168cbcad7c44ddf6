"""Bad input gets an error or a status, and ordinary input of any type is accepted."""

import copy
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import jaxblr as blr
from benchmarks import reference
from jaxblr import Status

from ..problems import assert_matches, by_summaries, ordinary

X, y = ordinary(6, 2, dtype=np.float32)
PRIOR, FLAT, KEY = blr.Prior(), blr.Prior(0, np.inf), jax.random.key(0)


def fit(**changes):
    return blr.fit(**{"X": X, "y": y, "prior": PRIOR, "sigma_y": 0.5} | changes)


def put(a, index, value):
    a = a.copy()
    a[index] = value
    return a


MISTAKES = {
    r"X must have shape \(rows, features\), got \(6,\).*x\[:, None\]": lambda: fit(X=y),
    r"X must .* got \(1, 6, 2\).*vmap": lambda: fit(X=X[None]),
    "X must be a rectangular": lambda: fit(X=[[1, 2], [3]]),
    "X has 0 features": lambda: fit(X=X[:, :0]),
    "X has 16,385 features": lambda: fit(X=np.broadcast_to(0.0, (10**7, 16_385))),
    r"y must have shape \(6,\) .* got \(5,\)": lambda: fit(y=y[1:]),
    r"weights must .* \(6,\), got shape \(6, 1\)": lambda: fit(weights=y[:, None]),
    r"mask must .* got shape \(\)": lambda: fit(mask=True),
    r"sigma_y must be a scalar.* got shape \(6,\)": lambda: fit(sigma_y=y),
    r"sigma_y must .* \(2,\), got shape \(3,\)": lambda: fit(y=X, sigma_y=[1, 1, 1]),
    "mask is neither 0 nor 1 at index 2": lambda: fit(mask=np.arange(6)),
    "noise_dof must be a scalar": lambda: fit(noise_dof=[1, 2]),
    "prior must .* 2 features .* got 3": lambda: fit(prior=blr.Prior(np.zeros(3))),
    "prior is a batch": lambda: fit(prior=jax.vmap(blr.Prior)(np.zeros(2))),
    "Prior.from_cov": lambda: fit(prior=blr.Prior(0, np.eye(2))),
    r"got \(2,\) and \(3,\)": lambda: blr.Prior([0, 0], [1, 1, 1]),
    "cov must have shape": lambda: blr.Prior.from_cov(0, [1, 1]),
    "positive semi-definite": lambda: blr.Prior.from_cov(0, [[1, 2], [2, 1]]),
    "symmetric": lambda: blr.Prior.from_cov(0, [[1, 0], [1, 2]]),
    "cov must be": lambda: blr.Prior.from_cov(0, [[0, 0.1], [0.1, 1]]),
    "X is NaN or infinite at index 4": lambda: fit(X=put(X, (4, 1), np.inf)),
    "y is NaN or infinite at index 1, 3.*mask": lambda: fit(y=put(y, [1, 3], np.nan)),
    "y is NaN": lambda: blr.log_evidence(X, y * np.nan, PRIOR, 0.5),
    "X is NaN": lambda: blr.summarize(X * np.nan, y),
    "weights is negative .* index 0": lambda: fit(weights=put(abs(y), 0, -1)),
    "prior.scale is negative": lambda: fit(prior=blr.Prior(0, -1)),
    "prior.mean is NaN": lambda: fit(prior=blr.Prior(np.nan, 1)),
    "sigma_y is not a positive": lambda: fit(sigma_y=0.0),
    "sigma_y is not": lambda: fit(sigma_y=-1.0),
    "noise_dof is negative": lambda: fit(noise_dof=-1.0),
    r"X_new must have the 2 features .* \(6, 1\)": lambda: blr.predict(fit(), X[:, :1]),
    "X_new is NaN or infinite at index 2": lambda: blr.predict(fit(), put(X, 2, np.nan)),
    "weights is negative": lambda: blr.predict(fit(), X, weights=-abs(y)),
    "at most 32,768": lambda: blr.predict_cov(fit(), np.broadcast_to(0.0, (32_769, 2))),
    r"y_new must have the shape \(6,\)": lambda: blr.predict(fit(), X).log_prob(y[:, None]),
    "level must lie": lambda: fit().interval(95),
    "y must have shape .* match the fit": lambda: blr.loo(fit(), X, X),
    "same features": lambda: blr.merge(blr.summarize(X, y), blr.summarize(X[:, :1], y)),
    "at least one": blr.merge,
}
WRONG_TYPES = {
    "X must hold real numbers, got dtype complex": lambda: fit(X=X + 1j),
    "y must hold real numbers": lambda: fit(y=list("abcdef")),
    "sigma_y must hold real numbers": lambda: fit(sigma_y=None),
    "noise_dof must be a number": lambda: fit(noise_dof=False),
    "mask must be boolean": lambda: fit(mask=y),
    "prior must be a jaxblr.Prior, got float": lambda: fit(prior=1.0),
    "post must be a jaxblr.Posterior, got Prior": lambda: blr.sample(KEY, PRIOR),
    "summary must be a jaxblr.Summary, got list": lambda: blr.merge([blr.summarize(X, y)]),
    "shape must be a Python integer": lambda: blr.sample(KEY, fit(), 2.5),
    "not a batch": lambda: fit()[0],
    "being traced": lambda: jax.jit(blr.check)(fit()),
}


def test_mistakes_are_named():
    for error, mistakes in (ValueError, MISTAKES), (TypeError, WRONG_TYPES):
        for message, mistake in mistakes.items():
            with pytest.raises(error, match=message):
                mistake()


@pytest.mark.accuracy
@pytest.mark.parametrize("route", [blr.fit, by_summaries])
def test_bad_members_get_their_status_and_spoil_nothing(route):
    X, y = ordinary(6, 2, batch=(64,), dtype=np.float32)
    weights, scale = np.ones((64, 6), np.float32), np.full((64, 2), np.inf, np.float32)
    X[1, 0, 0], y[2, 3], weights[3, 1], scale[4, 0] = np.nan, np.inf, -1, -1
    X[5, :, 1], weights[6, 2:], weights[7] = 2 * X[5, :, 0], 0, 0
    X[8, :, 1], y[8, 0] = X[8, :, 0], np.nan
    X[9, :, 1], scale[9] = X[9, :, 0], 1e14
    expected = [0, 3, 3, 3, 3, 2, 2, 2, 3, 1] + 54 * [0]

    def loss(shrink, good):
        def one(X, y, weights, scale):
            return route(X, y, blr.Prior(shrink, scale), shrink, noise_dof=0, weights=weights)

        posts = jax.vmap(one)(X, y, weights, scale)
        return jnp.where(good, posts.log_evidence + posts.mean[:, 0], 0).sum(), posts

    gradient = jax.jit(jax.grad(loss, has_aux=True))
    slope, posts = gradient(0.5, np.equal(expected, 0))
    assert posts.status.tolist() == expected
    # With a flat prior and no noise prior, neither of the two settings matters.
    assert abs(slope) < 1e-3 and np.isnan(gradient(0.5, np.ones(64, bool))[0])

    pred = jax.vmap(blr.predict, (0, None))(posts, X[0])
    draws = jax.vmap(blr.sample, (None, 0))(KEY, posts)
    assert pred.status.tolist() == expected
    for values in posts.mean, posts.std, posts.cov, posts.log_evidence, pred.mean, pred.std, draws:
        failed = np.isnan(values).reshape(64, -1)
        assert (failed == (np.array(expected) >= Status.IMPROPER)[:, None]).all()
    assert all(np.isfinite(a).all() for a in jax.tree.leaves(posts[5:8]._state))
    assert_matches(posts[10], reference.fit(X[10], y[10], 0, np.inf, 0.5, noise_dof=0), 1e-5)
    message = r"(?s)INVALID_INPUT in 5 of 64 .*1, 2, 3, 4, 8.*IMPROPER in 3.*5, 6, 7.*ILL_COND"
    with pytest.raises(ValueError, match=message):
        blr.check(posts)
    blr.check(posts[10:])


def test_eager_calls_warn_at_the_callers_line():
    with pytest.warns(RuntimeWarning, match="IMPROPER.*Add rows") as caught:
        post = fit(X=X * np.float32([1, 0]), prior=FLAT)
    assert post.status == Status.IMPROPER and caught[0].filename == __file__
    with pytest.warns(RuntimeWarning, match="ILL_CONDITIONED.*float64"):
        assert np.isfinite(fit(X=X[:, [0, 0]], prior=blr.Prior(0, 1e14)).mean).all()


def test_a_dependent_column_hidden_by_a_large_offset_is_improper():
    years = np.arange(2015, 2026.0)
    with pytest.warns(RuntimeWarning, match="IMPROPER"):
        fit(X=np.stack([years**0, years, years - 2020], 1), y=np.sin(years), prior=FLAT)


def test_values_beyond_float32_are_flagged():
    with pytest.warns(RuntimeWarning, match="ILL_CONDITIONED"):
        fit(X=X * 1e30, prior=blr.Prior(0, 1e20))
    with pytest.warns(RuntimeWarning, match="ILL_CONDITIONED"):
        blr.summarize(X * 1e36, y)


def test_integers_booleans_and_lists_are_ordinary_input():
    flags, counts = X > 0, np.arange(6)
    truth = reference.fit(flags, counts, [1, 0], [2, 3], 2, weights=counts + 1, mask=counts != 2)
    options = {"weights": (counts + 1).tolist(), "mask": [1, 1, 0, 1, 1, 1]}
    assert_matches(blr.fit(flags, counts, blr.Prior([1, 0], [2, 3]), 2, **options), truth, 1e-5)
    table = pd.DataFrame({"flag": flags[:, 0], "x": X[:, 1]})
    assert_matches(fit(X=table, y=pd.Series(y)), reference.fit(table, y, 0, 1, 0.5), 1e-5)
    milliseconds = [[1_700_000_000_000], [1_800_000_000_000]]
    assert_allclose(blr.fit(milliseconds, [17, 18], FLAT, 1).mean, 1e-11, rtol=1e-6)


@pytest.mark.parametrize(
    ("given", "x64", "expected"),
    [
        ("bfloat16", False, "float32"),
        ("float64", False, "float32"),
        ("float32", True, "float32"),
        ("int32", True, "float64"),
    ],
)
def test_results_have_the_dtype_of_the_data(given, x64, expected):
    with jax.enable_x64(x64):
        rows = X.astype(jnp.dtype(given))
        post = blr.fit(rows, rows[:, 0], blr.Prior([0, 0], 1.0), 0.5, noise_dof=3)
        pred = blr.predict(post, rows)
        results = post.mean, post.log_evidence, pred.std, *pred.interval(), blr.sample(KEY, post)
        assert {a.dtype.name for a in results} == {expected}


def test_results_are_immutable_and_can_be_copied():
    for value in PRIOR, fit(), blr.predict(fit(), X), blr.summarize(X, y):
        with pytest.raises(AttributeError):
            value.mean = 0
        assert repr(pickle.loads(pickle.dumps(value))) == repr(copy.deepcopy(value)) == repr(value)


def test_big_endian_arrays_are_read_by_value():
    X, y = np.array([[1], [2]], "f4"), np.array([1, 3], "f4")
    for order in "=", ">":
        post = blr.fit(X.astype(order + "f4"), y.astype(order + "f4"), blr.Prior(), 1.0)
        np.testing.assert_allclose(post.mean, 7 / 6, rtol=1e-6)
