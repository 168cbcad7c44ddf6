"""Time `learn` on many outputs, and on wide data, against scikit-learn's `RidgeCV`.

python -m benchmarks.learning.shared

Both sides take NumPy arrays, and give the weights of each output under a penalty of its own.
`RidgeCV` tries three penalties by default, so both that and a finer grid are timed.
"""

from functools import partial

import numpy as np
from sklearn.linear_model import RidgeCV

import jaxblr as blr

from ..timing import first_call, main, race, row

TARGETS = {(200, 10, 50_000): 20, (500, 100, 2_000): 5, (50, 7_000, 1): 1}
NEIGHBOURS = (50, 3, 100_000), (300, 30, 10_000), (500, 100, 20_000), (500, 70_000, 1)
GRIDS = {"RidgeCV, 9 penalties": np.logspace(-4, 4, 9), "RidgeCV, 3 penalties": (0.1, 1, 10)}


def data(n: int, d: int, k: int, dtype: str):
    rng = np.random.default_rng(0)
    X, scales = rng.normal(size=(n, d)), rng.uniform(0.5, 2, k)
    Y = X @ (scales * rng.normal(size=(d, k))) + rng.normal(size=(n, k))
    return X.astype(dtype), (Y if k > 1 else Y[:, 0]).astype(dtype)


def ours(X, Y):
    return blr.learn(X, Y).posterior.mean


def theirs(X, Y, alphas):
    return RidgeCV(alphas, fit_intercept=False, alpha_per_target=True).fit(X, Y).coef_.T


def timed(shape: tuple[int, int, int], dtype: str, rounds: int):
    X, Y = data(*shape, dtype)
    mine = first_call(partial(ours, X, Y))
    rivals = {name: partial(theirs, X, Y, alphas) for name, alphas in GRIDS.items()}
    mean, std = mine.call(), blr.learn(X, Y).posterior.std
    for rival in rivals.values():
        assert np.median(abs(rival() - mean) / std) < 0.5
    ms = race({"ours": mine.call, **rivals}, rounds)
    work = f"{' × '.join(f'{n:,}' for n in shape)}, {dtype}"
    target = TARGETS.get(shape, 0) if dtype == "float64" else 0
    for name in rivals:
        yield row(work, ms["ours"], name, ms[name], target) | {"compile s": f"{mine.seconds:.2f}"}


def rows(rounds: int):
    for shape in *TARGETS, *NEIGHBOURS:
        yield from timed(shape, "float64", rounds)
    for shape in TARGETS:
        yield from timed(shape, "float32", rounds)


if __name__ == "__main__":
    main(rows)
