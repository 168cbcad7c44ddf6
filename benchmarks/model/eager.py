"""Time calls outside `jit`, from NumPy's arrays, against the same formulas in NumPy.

python -m benchmarks.model.eager [--rounds N]
"""

import numpy as np
from numpy.testing import assert_allclose

import jaxblr as blr

from ..timing import contest, first_call, main
from .fit import SCALE, SIGMA, Case, data

REPEATS = 200  # one small call is too short to time


def lean(X, y):
    """The mean and the covariance, with no checks and no evidence."""
    cov = np.linalg.inv(X.T @ X / SIGMA**2 + np.eye(X.shape[1]) / SCALE**2)
    return cov @ (y @ X) / SIGMA**2, cov


def small(n, d, target, rounds):
    X, y = (np.array(a[0]) for a in data(Case((1, n, d)), "float64")[:2])
    prior = blr.Prior(0.0, SCALE)

    def ours():
        pred = blr.predict(blr.fit(X, y, prior, SIGMA), X)
        return np.asarray(pred.mean), np.asarray(pred.std)

    def theirs():
        mean, cov = lean(X, y)
        return X @ mean, np.sqrt(np.vecdot(X @ cov, X) + SIGMA**2)

    def repeated(call):
        return lambda: [call() for _ in range(REPEATS)][-1]

    assert_allclose(ours(), theirs())
    work = f"{REPEATS} × fit, predict and std, {n:,} × {d}"
    return contest(work, first_call(repeated(ours)), "NumPy", repeated(theirs), target, rounds)


def large(n, d, dtype, target, rounds):
    X, y = (np.array(a[0]) for a in data(Case((1, n, d)), dtype)[:2])
    prior = blr.Prior(0.0, SCALE)
    ours = first_call(lambda: blr.fit(X, y, prior, SIGMA).mean)
    assert_allclose(ours.call(), lean(X, y)[0], atol=1e-3 if dtype == "float32" else 1e-9)
    work = f"fit, {n:,} × {d}, {dtype}"
    return contest(work, ours, "NumPy", lambda: lean(X, y), target, rounds)


def rows(rounds):
    for n, d, target in (100, 7, 0.25), (1000, 7, 0), (1000, 70, 0):
        yield small(n, d, target, rounds)
    for n, d, target in (1_000_000, 32, 2), (10_000_000, 4, 0), (100_000, 100, 0):
        for dtype in "float64", "float32":
            yield large(n, d, dtype, target * (dtype == "float64"), rounds)


if __name__ == "__main__":
    main(rows)
