"""The documented tolerances, where the textbook formulas miss them."""

import json
import os
from functools import cache, partial
from pathlib import Path

import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxblr as blr

from .. import exact
from ..problems import HARD, by_one_summary, by_summaries, hard, in_a_batch

pytestmark = pytest.mark.accuracy

ROUTES = [blr.fit, in_a_batch, by_one_summary]


@cache
def truth(name):
    X, y, scale, sigma = hard(name)
    fit = lambda a, b: exact.fit(X, y, 0, float(scale) * mp.exp(a), float(sigma) * mp.exp(b))
    slopes = [exact.derivative(lambda h, e=e: fit(h * e, h - h * e).log_evidence) for e in (1, 0)]
    return fit(0, 0), slopes


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("name", HARD)
def test_hard_cases_in_float32(name, route):
    X, y, scale, sigma = hard(name)

    @jax.jit
    @partial(jax.grad, has_aux=True)
    def gradient(logs, X, y):
        post = route(X, y, blr.Prior(0, scale * jnp.exp(logs[0])), sigma * jnp.exp(logs[1]))
        return post.log_evidence, post

    slopes, post = gradient(jnp.zeros(2), X, y)
    assert post.status == blr.Status.OK and post.mean.dtype == np.float32
    exact.assert_within_tolerances(post, truth(name)[0])
    assert_allclose(slopes, truth(name)[1], atol=0.05, rtol=0.01)

    rows, (fitted, _) = exact.mpf(X[:3]), truth(name)
    sd = np.sqrt((rows @ fitted.scale_matrix @ rows.T).diagonal().astype(float))
    pred = blr.predict(post, X[:3])
    assert_allclose(pred.latent_std, sd, rtol=0.01)
    assert (abs(pred.mean - (rows @ fitted.mean).astype(float)) < 0.05 * sd).all()


@pytest.mark.parametrize("name", HARD)
def test_no_drift_over_100_000_merges(optimised, name):
    X, y, scale, sigma = hard(name, 200)
    repeats = 500

    @jax.jit
    def merged(X, y):
        rows = jax.vmap(blr.summarize)(X[:, None], y[:, None])
        step = lambda i, total: blr.merge(total, rows[i % len(X)])
        return jax.lax.fori_loop(1, repeats * len(X), step, rows[0])

    summary = merged(X, y)
    post = blr.condition(summary, blr.Prior(0, scale), sigma)
    expected = exact.fit(X, y, 0, scale, sigma, weights=np.full(len(X), repeats))
    # A row of weight r is r copies of it, but for the copies' normalising constants.
    constant = mp.log(2 * mp.pi * float(sigma) ** 2) * (repeats - 1) + mp.log(repeats)
    expected.log_evidence -= len(X) * constant / 2
    assert summary.count == 100_000 and post.status == blr.Status.OK
    exact.assert_within_tolerances(post, expected)


def test_counts_do_not_stall_in_float32():
    one = total = blr.summarize([[1.0]], [1.0])
    for _ in range(25):
        total = blr.merge(total, total)
    for _ in range(8):
        total = blr.merge(total, one)
    assert int(total.count) == 2**25 + 8


def test_integer_timestamps_keep_every_digit_in_float32():
    seconds = 1_700_000_000 + 7 * np.arange(40, dtype=np.int32)
    X, y = np.stack([seconds * 0 + 1, seconds], 1), np.linspace(0, 1, 40, dtype=np.float32)
    post = blr.fit(X, y, blr.Prior(0, np.inf), 0.125)
    exact.assert_within_tolerances(post, exact.fit(X, y, 0, np.inf, 0.125))
    assert_allclose(blr.predict(post, X).mean, y, atol=1e-6)


@pytest.mark.parametrize("route", [blr.fit, in_a_batch, by_summaries])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_awkward_problems_are_accurate_or_flagged(optimised, route, dtype):
    rng, accurate = np.random.default_rng(0), 0
    fit = jax.jit(
        lambda X, y, m, s, sigma, dof, w: route(
            X, y, blr.Prior(m, s), sigma, noise_dof=dof, weights=w
        )
    )
    for _ in range(150):
        X = (
            rng.normal(size=(12, 4))
            * np.logspace(0, -rng.uniform(0, 12), 4)
            @ rng.normal(size=(4, 4))
        )
        X[:, 3] = [X[:, 3], X[:, 0], 0, 1][rng.integers(4)]
        X = (X + rng.choice([0, 1e4])) * 10 ** (rng.uniform(-8, 8, 4) * rng.integers(2))
        sigma = 10 ** rng.uniform(-6, 2)
        y = X @ (rng.normal(size=4) / (1e-9 + abs(X).max(0))) + sigma * rng.normal(size=12)
        scale = rng.choice([0, np.inf, *10 ** rng.uniform(-6, 8, 4)], 4)
        weights = 10 ** (rng.uniform(-6, 6, 12) * rng.integers(2)) * (
            np.arange(12) < rng.integers(20)
        )
        mean, dof = rng.normal(size=4) * rng.integers(2), rng.choice([0, 3, 1e9])
        args = [np.asarray(a, dtype) for a in (X, y, mean, scale, sigma, dof, weights)]
        with jax.enable_x64(dtype == np.float64):
            post = fit(*args)
            if post.status == blr.Status.OK:
                with mp.workdps(150):
                    exact.assert_within_tolerances(post, exact.fit(*args))
                accurate += 1
    assert accurate >= 100


DIGITS = dict.fromkeys(["Norris", "Pontius", "NoInt1", "NoInt2", "Longley"], 8)
DIGITS |= {"Wampler1": 8, "Wampler2": 8, "Wampler3": 8, "Wampler4": 7, "Wampler5": 5, "Filip": 6}


@pytest.mark.skipif("JAXBLR_NIST" not in os.environ, reason="JAXBLR_NIST names no folder of data")
@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("name", DIGITS)
def test_nist_certified_regressions(x64, name, route):
    case = json.loads((Path(os.environ["JAXBLR_NIST"]) / f"{name}.json").read_text())
    x, y, coef, sd = (np.array(case[key], float) for key in ("x", "y", "coef", "coef_sd"))
    X = blr.features.polynomial(x, case["degree"]) if case["degree"] else np.insert(x, 0, 1, axis=1)
    fit = jax.jit(lambda X, y: route(X, y, blr.Prior(0, np.inf), 1.0, noise_dof=0.0))
    post = fit(X[:, 0 if case["intercept"] else 1 :], y)
    assert_allclose(post.mean, coef, rtol=10.0 ** -DIGITS[name])
    # An exact fit has no residual to measure the noise by, and says so.
    assert post.status == (blr.Status.OK if sd.any() else blr.Status.ILL_CONDITIONED)
    if sd.any():
        assert_allclose(post.scale, sd, rtol=1e-6)
        assert_allclose(post.sigma_y, float(case["residual_sd"]), rtol=1e-6)
