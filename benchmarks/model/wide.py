"""Time far more features than rows against the N × N form, and measure the memory of large shapes.

python -m benchmarks.model.wide
"""

import multiprocessing
import re
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import jaxblr as blr

from ..timing import compiled, main, race, row

SIGMA, NEW_ROWS = 0.5, 100
TARGETS = {(100, 2_000): 0.8, (100, 1_024): 0, (20, 2_000): 0, (100, 20_000): 0, (1_000, 20_000): 0}


def data(n: int, d: int, dtype: str, k: int | None = None):
    rng = np.random.default_rng(0)
    X = rng.standard_normal((n, d), dtype)
    return X, rng.standard_normal(n if k is None else (n, k), dtype)


def ours(X, y, new):
    pred = blr.predict(blr.fit(X, y, blr.Prior(), SIGMA), new)
    return pred.mean, pred.std


def textbook(xp, X, y, new):
    L = xp.linalg.cholesky(X @ X.T + SIGMA**2 * xp.eye(len(X), dtype=X.dtype))
    if xp is jnp:
        whiten = partial(jax.scipy.linalg.solve_triangular, L, lower=True)
    else:  # SciPy's solve would wake a second BLAS, whose threads compete with NumPy's
        whiten = partial(np.matmul, np.linalg.inv(L))
    V = whiten(X @ new.T)
    variance = xp.einsum("md,md->m", new, new) - (V * V).sum(0)
    return whiten(y) @ V, xp.sqrt(variance + SIGMA**2)


def timed(shape: tuple[int, int], dtype: str, rounds: int) -> dict[str, str]:
    X, y = data(shape[0] + NEW_ROWS, shape[1], dtype)
    arrays = X[NEW_ROWS:], y[NEW_ROWS:], X[:NEW_ROWS]
    on_device = [jnp.asarray(a) for a in arrays]
    mine = compiled(ours, *on_device)
    rivals = {
        "NumPy": partial(textbook, np, *arrays),
        "JAX": compiled(partial(textbook, jnp), *on_device).call,
    }
    for rival in rivals.values():
        np.testing.assert_allclose(mine.call(), rival(), 1e-4, 1e-4)
    ms = race({"ours": mine.call, **rivals}, rounds)
    best, work = min(rivals, key=ms.__getitem__), f"{shape[0]:,} × {shape[1]:,}, {dtype}"
    target = TARGETS[shape] if dtype == "float64" else 0
    return row(work, ms["ours"], best, ms[best], target) | {
        "compile s": f"{mine.seconds:.2f}",
        "peak MB": f"{mine.peak / 1e6:.0f}",
    }


def _of_wide_rows(X, y):
    post = blr.fit(X, y, blr.Prior(), SIGMA)
    yield blr.predict(post, X[:10]).std
    yield blr.sample(jax.random.key(0), post, 10)
    yield post.std
    yield blr.loo(post, X, y).mean


def _of_outputs(X, Y, sigma=SIGMA, **options):
    post = blr.fit(X, Y, blr.Prior(), sigma, **options)
    yield post.mean, post.std, post.log_evidence


def _learned(X, Y):
    post = blr.learn(X, Y).posterior
    yield post.mean, post.std


LARGE = {
    "200 × 500,000: fit, predict, sample, std and loo": ((200, 500_000, None), _of_wide_rows),
    "600 × 100 × 100,000": ((600, 100, 100_000), _of_outputs),
    "The same, a noise for each": (
        (600, 100, 100_000),
        lambda X, Y: _of_outputs(X, Y, np.linspace(0.5, 1, Y.shape[1])),
    ),
    "The same, 1% missing": ((600, 100, 100_000), lambda X, Y: _of_outputs(X, Y, mask=Y < 2.33)),
    "The same, learned": ((600, 100, 100_000), _learned),
}


def growth(name: str, on_device: bool) -> float:
    """How far the peak of the process grows beyond the data, as a multiple of those."""
    jax.config.update("jax_enable_x64", True)
    (n, d, k), steps = LARGE[name]
    X, y = data(n, d, "float64", k)
    X, y = jax.block_until_ready(jax.device_put((X, y)) if on_device else (X, y))
    jnp.zeros(1).block_until_ready()
    Path("/proc/self/clear_refs").write_text("5")  # forget the peak so far
    status = Path("/proc/self/status")
    peak = lambda: 1024 * int(re.search(r"VmHWM:\s*(\d+)", status.read_text())[1])
    before = peak()
    for result in steps(X, y):
        jax.block_until_ready(result)
    return (peak() - before) / (X.nbytes + y.nbytes)


def rows(rounds: int):
    for shape in TARGETS:
        yield timed(shape, "float64", rounds)
    yield timed((100, 2_000), "float32", rounds)
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for name in LARGE:
            host, device = (pool.apply(growth, (name, where)) for where in (False, True))
            print(f"{name}: memory grows by {host:.2f} times NumPy's data, or {device:.2f} JAX's")


if __name__ == "__main__":
    main(rows)
