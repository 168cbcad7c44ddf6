"""Time fits of many outputs on one X against one Cholesky factor and two products.

python -m benchmarks.model.outputs

Both sides give the mean, the SD and the evidence of each output.
"""

import math
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jaxblr as blr

from .. import reference
from ..timing import compiled, contest, first_call, main, race, row

SCALE, SIGMA = 2.0, 0.5


class Case(NamedTuple):
    shape: tuple[int, int, int]  # rows, features, outputs
    call: str = "jit"  # or "vmap", or eagerly on the arrays of "JAX" or of "NumPy"
    target: float = 0
    offsets: float = 0  # the share of the outputs that lie a million noise SDs from 0

    def __str__(self) -> str:
        call = self.call if self.call in ("jit", "vmap") else f"eager, {self.call} arrays"
        offsets = f", {self.offsets:.0%} with offsets" if self.offsets else ""
        return f"{' × '.join(f'{n:,}' for n in self.shape)}, {call}{offsets}"


CASES = [
    *(
        Case(shape, call, 1)
        for shape in [(200, 10, 50_000), (600, 100, 10_000)]
        for call in ("jit", "JAX", "NumPy")
    ),
    Case((100, 40, 2_000), "vmap"),
    Case((1_000, 100, 2_000), "vmap"),
    Case((50, 3, 200_000)),
    Case((300, 30, 20_000)),
    Case((20_000, 20, 500)),
    Case((2_000, 400, 4_000)),
    # The baselines lose the evidence of these outputs.
    Case((600, 100, 10_000), offsets=0.01),
    Case((600, 100, 10_000), offsets=1),
]


def data(case: Case, dtype: str):
    (n, d, k), rng = case.shape, np.random.default_rng(0)
    X = rng.normal(size=(n, d))
    X[:, 0] = 1
    Y = X @ rng.normal(0, SCALE, (d, k)) + rng.normal(0, SIGMA, (n, k))
    Y[:, rng.random(k) < case.offsets] += 1e6 * SIGMA
    return X.astype(dtype), Y.astype(dtype)


def scales(d: int, dtype) -> np.ndarray:
    """The intercept's prior leaves room for an offset."""
    return np.array([1e6, *[SCALE] * (d - 1)], dtype)


def ours(X, Y, prior, mask=None):
    post = blr.fit(X, Y, prior, SIGMA, mask=mask)
    return post.mean, post.std, post.log_evidence_per_output


def textbook(xp, X, Y, scale):
    """The SDs are those of one output, since all have the same."""
    n = len(X)
    L = xp.linalg.cholesky(X.T @ X / SIGMA**2 + xp.diag(scale**-2))
    inverse = xp.linalg.inv(L)
    cov = inverse.T @ inverse
    B = (X.T / SIGMA**2) @ Y
    mean = cov @ B
    rss = xp.einsum("nk,nk->k", Y, Y) / SIGMA**2 - xp.einsum("dk,dk->k", mean, B)
    constant = xp.log(L.diagonal() * scale).sum() + n / 2 * math.log(2 * math.pi * SIGMA**2)
    return mean, xp.sqrt(cov.diagonal()), -rss / 2 - constant


def check(found, X, Y, scale, tolerance: float, with_evidence: bool = True) -> None:
    """Hold the last output to the reference, in SDs for its means."""
    mean, std, evidence = (np.asarray(a) for a in found)
    exact = reference.fit(X, Y[:, -1], 0.0, scale, SIGMA)
    rounding = np.spacing(abs(mean[:, -1]))
    assert (abs(mean[:, -1] - exact.mean) <= tolerance * exact.scale + rounding).all()
    np.testing.assert_allclose(std.reshape(len(std), -1)[:, -1], exact.scale, tolerance)
    if with_evidence:
        np.testing.assert_allclose(evidence[-1], exact.log_evidence, 1e-5, tolerance)


def timed(case: Case, dtype: str, rounds: int) -> dict[str, str]:
    X, Y = data(case, dtype)
    scale = scales(X.shape[1], dtype)
    prior, mapped = blr.Prior(np.zeros_like(scale), scale), case.call == "vmap"
    stored = np.ascontiguousarray(Y.T) if mapped else Y
    as_columns = (lambda Y: Y.T) if mapped else (lambda Y: Y)
    on_device = jnp.asarray(X), jnp.asarray(stored)
    if case.call in ("JAX", "NumPy"):
        mine = first_call(partial(ours, *(on_device if case.call == "JAX" else (X, Y)), prior))
    else:
        mine = compiled(jax.vmap(ours, (None, 0, None)) if mapped else ours, *on_device, prior)
    jitted = lambda X, Y, scale: textbook(jnp, X, as_columns(Y), scale)
    rivals = {
        "NumPy": partial(textbook, np, X, as_columns(stored), scale),
        "JAX": compiled(jitted, *on_device, jnp.asarray(scale)).call,
    }
    check([a.T if mapped else a for a in mine.call()], X, Y, scale, 1e-3)
    for rival in rivals.values() if not case.offsets else ():
        check(rival(), X, Y, scale, 0.05, with_evidence=dtype == "float64")
    ms = race({"ours": mine.call, **rivals}, rounds)
    best = min(rivals, key=ms.__getitem__)
    return row(f"{case}, {dtype}", ms["ours"], best, ms[best], case.target) | {
        "compile s": f"{mine.seconds:.2f}",
        "peak MB": f"{mine.peak / 1e6:.0f}" if mine.peak else "",
    }


def with_gaps(shape: tuple[int, int, int], share: float, rounds: int) -> dict[str, str]:
    """Against our own fit of all the rows, since the five lines have no such case."""
    X, Y = data(Case(shape), "float64")
    scale, mask = scales(X.shape[1], float), np.random.default_rng(1).random(Y.shape) >= share
    arrays = *map(jnp.asarray, (X, Y)), blr.Prior(0.0, scale)
    mine, whole = compiled(ours, *arrays, jnp.asarray(mask)), compiled(ours, *arrays)
    check(mine.call(), X[mask[:, -1]], Y[mask[:, -1]], scale, 1e-3)
    return contest(f"{Case(shape)}, {share:.1%} missing", mine, "no gaps", whole.call, 0, rounds)


def rows(rounds: int):
    for dtype in "float64", "float32":
        for case in CASES:
            if dtype == "float64" or case.target:
                yield timed(case, dtype, rounds)
    for shape in (200, 10, 50_000), (600, 100, 10_000):
        for share in 0.001, 0.01, 0.1:
            yield with_gaps(shape, share, rounds)


if __name__ == "__main__":
    main(rows)
