"""Every kernel at awkward sizes, with every instruction set. CI runs this under the sanitizers."""

from functools import cache, partial

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import jaxblr as blr
from benchmarks import reference
from jaxblr._backend import library

from ..problems import ordinary


def everything(X, Y, weights, cov):
    """Each result is computed in two ways, or is checked against the reference."""
    prior, half, rows = blr.Prior.from_cov(0.1, cov), len(X) // 2, {"weights": weights}
    sigma, ids = np.full(Y.shape[1], 0.5), np.arange(len(X)) % 3

    def evidence(X, cov):
        post = blr.fit(
            X[:half], Y[:half], blr.Prior.from_cov(0.1, cov), sigma, weights=weights[:half]
        )
        post = blr.update(post, X[half:], Y[half:], weights=weights[half:])
        return post.log_evidence + blr.predict(post, X[:3]).std.sum(), post

    def directly(X, cov):
        post = blr.fit(X, Y, blr.Prior.from_cov(0.1, cov), 0.5, **rows, mask=ids < 3)
        return post.log_evidence + blr.predict(post, X[:3]).std.sum(), post

    (slopes, updated), (expected, post) = (
        jax.grad(f, (0, 1), True)(X, cov) for f in (evidence, directly)
    )
    groups = blr.summarize_groups(X, Y, ids, 4, **rows)
    merged = blr.merge(*groups, blr.discount(blr.summarize(X, Y, **rows), 0.0))
    pairs = [(slopes, expected), (updated.cov, post.cov)]
    pairs += [(blr.condition(merged, prior, 0.5).interval(), post.interval())]
    draws = [blr.sample(jax.random.key(0), p, 3) for p in (updated, post)]
    return post, [*pairs, tuple(draws)]


SHAPES = [
    (1, 1, 1, 1),
    (9, 7, 3, 2),
    (11, 70, 9, 1),
    (5, 37, 21, 1),
    (1, 3001, 67, 1),
    (1, 1100, 515, 1),
]


@pytest.mark.parametrize("instructions", library.instruction_sets())
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_fits_summaries_and_gradients(x64, shape, instructions):
    b, n, d, k = shape
    (X, Y), weights = ordinary(n, d, (k,), (b,)), np.resize([1.0, 0, 2, 0.5], (b, n))
    Y[::2] += 1e4 * X[::2, :, :1]  # these members are redone by reflections
    root = 100 * (np.eye(d) + np.tri(d, k=-1) / d)
    with library.forced(instructions):
        post, pairs = jax.jit(jax.vmap(everything, (0, 0, 0, None)))(X, Y, weights, root @ root.T)
        mean = post.mean
    for found, expected in pairs:
        for a, b in zip(*map(jax.tree.leaves, (found, expected))):
            assert_allclose(a, b, atol=1e-6 * abs(np.asarray(b)).max())
    truth = reference.fit(X[-1], Y[-1, :, -1], 0.1, root, 0.5, weights=weights[-1])
    assert_allclose(np.asarray(mean)[-1, :, -1], truth.mean, atol=1e-7)


@pytest.mark.parametrize("instructions", library.instruction_sets())
@pytest.mark.parametrize("shape", [(9, 23, 3), (1, 40, 19)], ids=str)
def test_filters(x64, shape, instructions):
    b, n, d = shape
    X, Y = ordinary(n, d, (2,), (b,))
    prior, step = blr.Prior.from_cov(0.1, np.eye(d) + 0.5), blr.Prior(0.0, 0.1)

    def both_ways(X, Y):
        windows = blr.rolling(X, Y, prior, 0.5, window=7).posterior
        drifting = blr.rolling(X[:2], Y[:2], prior, 0.5, drift=step).posterior
        moved = blr.drift(blr.discount(blr.fit(X[:1], Y[:1], prior, 0.5), 1.0), step)
        expected = blr.fit(X[-7:], Y[-7:], prior, 0.5), blr.update(moved, X[1:2], Y[1:2])
        return [windows.std[-1], drifting.std[-1]], [post.std for post in expected]

    with library.forced(instructions):
        assert_allclose(*jax.jit(jax.vmap(both_ways))(X, Y), 1e-9)


@pytest.mark.native
@pytest.mark.parametrize("instructions", library.instruction_sets())
@pytest.mark.parametrize("shape", [(53, 3, 14_601), (75, 43, 73), (11, 1029, 2)], ids=str)
def test_shared_designs(x64, shape, instructions):
    """Many outputs or wide rows, against the last output alone in a triangle."""
    n, d, k = shape
    (X, Y), weights = ordinary(n, d, (k,)), np.resize([1.0, 0, 2, 0.5], n)
    mask, sigma = np.random.default_rng(0).random((n, k)) > 0.1, np.linspace(1, 0.5, k)
    Y[:, 1::7] += 1e6 * X[:, :1]  # these outputs take a second pass
    prior, found = blr.Prior(0.0, np.r_[np.inf, np.ones(d - 1)]), []
    with library.forced(instructions):
        for noise, gaps in (0.5, None), (sigma, None), (sigma, mask):
            post = blr.fit(X, Y, prior, noise, weights=weights, mask=gaps)
            kept = None if gaps is None else gaps[:, -1]
            alone = blr.update(blr.init(d, prior, 0.5), X, Y[:, -1], weights=weights, mask=kept)
            found += [(post.mean, alone.mean), (post.std, alone.std)]
        learned = blr.learn(X, Y).posterior
        found += [(learned.std, blr.learn(X, Y[:, -1]).posterior.std)]
    for together, alone in found:
        assert_allclose(together[:, -1], alone, 1e-4, equal_nan=False)


@cache
def reweighted(path):
    """A vector of members and one alone, with every kind of prior, and rows that do not exist."""
    found = []
    for b, n, d in (11, 137, 3), (1, 1031, 11), (5, 7, 9):
        (X, y), i = ordinary(n, d, batch=(b,)), np.arange(n)
        y = np.where(i == 3, np.nan, y + 1e6 * (i == 0) + 9 * (i == 2))
        counts = np.resize([1, 1 + (n > d), 0.5, 1, 0], n)  # wide rows that repeat have no noise
        rows = {"weights": 1.0 + i % 2, "counts": counts, "mask": i != 3}
        flat, full = np.r_[np.inf, 0, np.ones(d - 2)], blr.Prior.from_cov(0.1, np.eye(d) + 0.5)
        options = [
            {"prior": blr.Prior(0.1, flat), "tails": "student", "scale_mode": "ard"},
            {"prior": full, "tails": 4, "sigma_y": 0.5, "scale_mode": "fixed"},
            {"tails": "student"},
        ]
        for option in options if d == 3 else options[-1:]:
            with library.forced(path):
                each = jax.vmap(partial(blr.learn, **rows, **option, integrate=False))(X, y)
            found += [each.row_weights, each.sigma_y, each.tail_dof, each.log_evidence, each.status]
    return jax.device_get(found)


@pytest.mark.native
@pytest.mark.parametrize("other", ["baseline", pytest.param("jax", marks=pytest.mark.slow)])
def test_heavy_tails(x64, other):
    for instructions in library.instruction_sets():
        for found, expected in zip(reweighted(instructions), reweighted(other), strict=True):
            assert_allclose(found, expected, 1e-5, equal_nan=False)


def searches():
    for (n, d), mode in ((20, 3), "shared"), ((5, 9), "ard"), ((90, 35), "shared"):
        X, y = ordinary(n, d, batch=(5,))
        yield blr.learn_batch(X, y, scale_mode=mode, sigma_y=0.5).log_evidence
        yield blr.learn_batch(X, y, scale_mode=mode, integrate=True).posterior.std
    X, y = ordinary(150, 2)
    groups = blr.summarize_groups(X, y + np.arange(150) % 11, np.arange(150) % 11, 11)
    for cov in "full", "diagonal":
        yield blr.learn_pooled(groups, cov=cov, integrate=False).posterior.std
        yield blr.learn_pooled(groups, cov=cov, integrate=True).posterior.std


@pytest.mark.native
@pytest.mark.parametrize("instructions", library.instruction_sets())
@pytest.mark.parametrize("d", [1, 3, 5])
def test_terms(x64, d, instructions):
    """Groups as a table, as summaries and as blocks are one model."""
    (X, y), ids = ordinary(150, d), np.arange(150) % 11
    X[:, 0], y = 1, y + ids
    names = [f"x{j}" for j in range(d)]
    table = pd.DataFrame(X, columns=names).assign(y=y, g=ids)
    fit = partial(blr.fit_groups, table, y="y", x=names, by="g", intercept=False)
    with library.forced(instructions):
        groups = blr.summarize_groups(X, y, ids, 11)
        for noise, q in ("shared", d), ("shared", 1), ("independent", d):
            pooled = blr.learn_pooled(groups, noise=noise, varying=np.arange(d) < q)
            weights = fit(noise=noise, varying=names[:q]).coefficients()
            assert_allclose(weights["std"], pooled.posterior.std.ravel(), 1e-5)
        prior, blocks = blr.Prior(0.0, [np.inf] * d + [1] * 11), np.repeat([0, 1], [d, 11])
        learned = blr.learn(np.c_[X, np.eye(11)[ids]], y, prior, blocks=blocks)
        assert_allclose(learned.log_evidence, fit(varying=names[0]).log_evidence, 1e-9)
        assert np.isfinite(learned.posterior.std).all()


@cache
def searched(path):
    with library.forced(path):
        return jax.device_get(list(searches()))


@pytest.mark.native
@pytest.mark.parametrize("other", ["baseline", pytest.param("jax", marks=pytest.mark.slow)])
def test_searches(x64, other):
    """The JAX path is the independent one. The quick case is for the sanitizers and newer JAX."""
    for instructions in library.instruction_sets():
        for found, expected in zip(searched(instructions), searched(other), strict=True):
            assert_allclose(found, expected, atol=1e-5, equal_nan=False)
