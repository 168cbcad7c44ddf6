"""Time `rolling` against polars-ols and statsmodels, and its Kalman filter and smoother too.

python -m benchmarks.model.rolling [--rounds N]    # polars-ols is timed only if it is installed
"""

import importlib.util
import math

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
from statsmodels.regression.rolling import RollingOLS
from statsmodels.tsa.statespace.kalman_smoother import KalmanSmoother
from statsmodels.tsa.statespace.structural import UnobservedComponents

import jaxblr as blr

from ..timing import compiled, contest, first_call, main, race, row
from .fit import SCALE, SIGMA, Case, data
from .training import against

SAMPLE = 4  # statsmodels is timed on this many series


def ours(X, y, window):
    def one(X, y):
        return blr.rolling(X, y, blr.Prior(0.0, jnp.inf), 1.0, window=window, noise_dof=0)

    return compiled(jax.vmap(one), X, y)


def windows(rounds, shape=(200, 2500, 4), window=250):
    X, y = map(np.array, data(Case(shape), "float64")[:2])
    fit, work = ours(*jax.device_put((X, y)), window), f"{Case(shape)}, window {window}"
    mean = np.asarray(fit.call().posterior.mean)[:, window:]
    loop = lambda: [RollingOLS(y[i], X[i], window).fit().params for i in range(SAMPLE)]
    np.testing.assert_allclose(mean[:SAMPLE], np.array(loop())[:, window:], atol=1e-9)
    yield contest(work, fit, "RollingOLS", loop, 50, min(rounds, 3), len(X) / SAMPLE)
    if importlib.util.find_spec("polars_ols"):
        importlib.import_module("polars_ols")
        columns = {f"x{j}": X[..., j].ravel() for j in range(shape[2])}
        rows = pl.DataFrame({**columns, "y": y.ravel(), "g": np.arange(y.size) // shape[1]})
        ols = pl.col("y").least_squares.rolling_ols(
            *columns, window_size=window, mode="coefficients"
        )
        theirs = lambda: rows.select(ols.over("g"))
        found = theirs().to_series().struct.unnest().to_numpy().reshape(shape)
        np.testing.assert_allclose(mean, found[:, window:], atol=1e-7)
        yield contest(work, fit, "polars-ols", theirs, 3, rounds)
    for other in 10, 2000:
        ms = race({"": ours(*jax.device_put((X, y)), other).call}, rounds)[""]
        yield row(f"{Case(shape)}, window {other}", ms)


def kalman(d, targets, rounds, steps=10_000, q=0.05):
    args = [a[0] for a in data(Case((1, steps, d)), "float64")[:2]]
    prior, step = blr.Prior(0.0, SCALE), blr.Prior(0.0, q)

    def scanned(X, y):
        def advance(post, row):
            return blr.drift(blr.update(post, *row), step), None

        post = jax.lax.scan(advance, blr.init(d, prior, SIGMA), (X[:, None], y[:, None]))[0]
        return post.mean, post.log_evidence

    def whole(X, y):
        path = blr.rolling(X, y, prior, SIGMA, drift=step)
        return path.posterior[-1].mean, path.log_evidence

    def textbook(X, y):
        def advance(state, row):
            (mean, cov, evidence), (x, y) = state, row
            along = cov @ x
            variance, error = x @ along + SIGMA**2, y - x @ mean
            evidence -= (jnp.log(2 * math.pi * variance) + error**2 / variance) / 2
            cov += q**2 * jnp.eye(d) - jnp.outer(along, along) / variance
            return (mean + along * error / variance, cov, evidence), None

        return jax.lax.scan(advance, (jnp.zeros(d), SCALE**2 * jnp.eye(d), 0.0), (X, y))[0][::2]

    jobs = {"drift and update in a scan": scanned, "rolling": whole}
    for (name, function), target in zip(jobs.items(), targets):
        yield against(
            f"{name}, {steps:,} steps, D = {d}", function, textbook, args, target, rounds, 1e-8
        )


def smoother(d, rounds, steps=10_000, q=0.05):
    X, y = (np.array(a[0]) for a in data(Case((1, steps, d)), "float64")[:2])
    peer = KalmanSmoother(1, d, tolerance=0)
    peer.bind(y.copy())
    peer["design"], peer["obs_cov"], peer["state_cov"] = X.T[None], [[SIGMA**2]], q**2 * np.eye(d)
    peer["transition"] = peer["selection"] = np.eye(d)
    peer.initialize_known(np.zeros(d), SCALE**2 * np.eye(d))

    def smoothed(X, y):
        post = blr.rolling(X, y, blr.Prior(0.0, SCALE), SIGMA, drift=blr.Prior(0.0, q)).smoothed
        return post.mean, post.std

    fit = compiled(smoothed, X, y)
    np.testing.assert_allclose(fit.call()[0], peer.smooth().smoothed_state.T, atol=1e-7)
    work = f"rolling and smoothed, {steps:,} steps, D = {d}"
    return contest(work, fit, "KalmanSmoother", peer.smooth, 0, rounds)


def learned_drift(n, rounds):
    rng = np.random.default_rng(0)
    y = rng.normal(0, 0.3, n).cumsum() + rng.normal(size=n)
    table = pd.DataFrame({"t": np.arange(n), "y": y})
    fit = first_call(lambda: blr.rolling_table(table, "y ~ 1", order="t", drift="learned"))
    theirs = lambda: UnobservedComponents(y, "llevel", use_exact_diffuse=True).fit(disp=False)
    np.testing.assert_allclose(fit.call().variances().estimate ** 2, theirs().params[::-1], 1e-2)
    return contest(
        f"a learned local level, {n:,} rows", fit, "UnobservedComponents", theirs, 0, rounds
    )


def rows(rounds):
    yield from windows(rounds)
    for d, targets in (4, (0.7, 2)), (16, (0.5, 1)):
        yield from kalman(d, targets, rounds)
        yield smoother(d, rounds)
    for n in 100, 10_000:
        yield learned_drift(n, rounds)


if __name__ == "__main__":
    main(rows)
