"""Both paths, on both sides of each size at which they choose other code."""

import math
import re

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxblr as blr
from benchmarks import reference
from jaxblr._backend import library, schedule
from jaxblr._linalg import gram, householder

from ..problems import assert_matches, by_one_summary, ordinary

pytestmark = pytest.mark.usefixtures("x64")

B, D = 64, 8
WIDE = householder.MIN_LAPACK_FEATURES
TALL = householder.MIN_LAPACK_ROWS + 4 * WIDE


def awkward_batch(b, n, d, k):
    """Every third member needs the careful route."""
    X, Y = ordinary(n, d, (k,), (b,))
    Y[::3] += X[::3, :, :1] * 1e5
    return X, Y, np.random.default_rng(0).choice([0, 0.5, 2.0], (b, n), p=[0.1, 0.4, 0.5])


def check_members(posts, X, Y, weights, members):
    mean, scale, evidence = map(
        np.asarray, (posts.mean, posts.scale, posts.log_evidence_per_output)
    )
    blr.check(posts)
    for i in members:
        for k in range(Y.shape[-1]):
            truth = reference.fit(X[i], Y[i, :, k], 0.1, 1e5, 0.5, weights=weights[i])
            assert_allclose(mean[i, :, k], truth.mean, rtol=1e-9, atol=1e-8)
            assert_allclose(scale[i, :, k], truth.scale, rtol=1e-9)
            assert_allclose(evidence[i, k], truth.log_evidence, rtol=1e-8)


def on_both(shape):
    return pytest.param(shape, marks=pytest.mark.accuracy)


def fit_all(route, X, Y, weights):
    fit = lambda X, Y, w: route(X, Y, blr.Prior(0.1, 1e5), 0.5, weights=w)
    return jax.jit(jax.vmap(fit))(X, Y, weights)


@pytest.mark.parametrize(
    "shape",
    [
        *((b, 20, 2, 1) for b in (1, 4, 5, 9)),  # around the lanes of a vector
        *((9, 45, d, 1) for d in (1, 4, 5, 7, 12, 13, 16, 17)),
        *(on_both((B, 30, d, 1)) for d in (D, D + 1)),  # unrolled solves and fused sums
        (B, 20, 2, 9),
        (B, 1025, 2, 1),  # too long to be redone in lanes
        on_both((2, 4097, 2, 1)),
        (1, 90_001, 3, 2),  # in stretches
        on_both((13, 60, 32, 1)),  # LAPACK in pieces
        (9, 32, 17, 1),
        (5, 200, 64, 1),
        (5, 200, 65, 2),
        (2, 300, 130, 1),
        (2, 600, 448, 1),
        (2, 600, 449, 1),  # in panels, with packed products
        (2, 1300, 577, 2),
        *((19, n, d, 1) for n, d in [(1, 2), (7, 1), (33, 3), (131, 4)]),  # of a fixed size
        *((1, 70_003, d, 1) for d in (1, 4)),  # its rows fill the lanes
        (2, TALL - 1, WIDE, 1),
        on_both((2, TALL, WIDE, 1)),  # the careful route starts with LAPACK
        (1, 5 * TALL, WIDE, 2),
    ],
    ids=str,
)
def test_sizes_where_the_kernel_changes(shape):
    X, Y, weights = awkward_batch(*shape)
    check_members(fit_all(blr.fit, X, Y, weights), X, Y, weights, range(len(X)))


@pytest.mark.accuracy
@pytest.mark.parametrize("route", [blr.fit, by_one_summary])
@pytest.mark.parametrize("shape", [(1001, 23, 3, 1), (101, 1103, 9, 1)], ids=str)
def test_chunks_blocks_and_groups_that_do_not_divide(monkeypatch, route, shape):
    monkeypatch.setattr(schedule, "_room", lambda cpu: 2**15)
    monkeypatch.setattr(gram, "_BLOCK", 2**10)
    monkeypatch.setattr(gram, "_GPU_BLOCK", 2**10)
    X, Y, weights = awkward_batch(*shape)
    check_members(fit_all(route, X, Y, weights), X, Y, weights, range(len(X)))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    "b, n, d", [(19, 1, 1), (19, 7, 2), (19, 32, 3), (9, 131, 4), (1, 70_003, 2)]
)
def test_fits_of_a_fixed_size_without_weights(b, n, d, dtype):
    X, y = ordinary(n, d, batch=(b,), dtype=dtype)
    fit = jax.jit(jax.vmap(lambda X, y, mask: blr.fit(X, y, blr.Prior(0.1, 2), 0.5, mask=mask)))
    live = np.random.default_rng(0).random((b, n)) < 0.8
    plain, masked = fit(X, y, None), fit(np.where(live[..., None], X, np.nan), y, live)
    tolerance = 1e-9 if dtype == "float64" else 1e-4
    for i in {0, b // 2, b - 1}:
        assert_matches(plain[i], reference.fit(X[i], y[i], 0.1, 2, 0.5), tolerance)
        assert_matches(
            masked[i], reference.fit(X[i, live[i]], y[i, live[i]], 0.1, 2, 0.5), tolerance
        )


@pytest.mark.parametrize("d", [3, D + 1, 65])
def test_one_design_shared_by_the_batch(d):
    X, Y = ordinary(20, d, (B,))
    Y[:, 5] += X[:, 0] * 1e5
    posts = jax.jit(jax.vmap(lambda y: blr.fit(X, y, blr.Prior(0.1, 1e5), 0.5), 1))(Y)
    for i in 0, 5, B - 1:
        assert_matches(posts[i], reference.fit(X, Y[:, i], 0.1, 1e5, 0.5), 1e-8)


@pytest.mark.parametrize("shape", [on_both((TALL, WIDE)), (60_000, 9), (1100, 515)], ids=str)
def test_a_tall_rank_deficient_summary(shape):
    X, y = ordinary(*shape)
    X[:, 3] = X[:, 0] - X[:, 1]
    assert_matches(by_one_summary(X, y, blr.Prior(0, 10), 0.5), reference.fit(X, y, 0, 10, 0.5))
    with pytest.warns(RuntimeWarning, match="IMPROPER"):
        by_one_summary(X, y, blr.Prior(0, np.inf), 0.5)


def test_a_batch_of_full_priors_with_a_noise_for_each_output():
    (X, Y), roots = ordinary(20, 3, (2,), (B,)), ordinary(3, 3, batch=(B,), seed=1)[0]
    roots[1, :, 2] = 0
    fit = lambda X, Y, root: blr.fit(X, Y, blr.Prior.from_cov(0.1, root @ root.T), [0.5, 2.0])
    posts = jax.jit(jax.vmap(fit))(X, Y, roots)
    for i, k in np.ndindex(3, 2):
        truth = reference.fit(X[i], Y[i, :, k], 0.1, roots[i], [0.5, 2.0][k])
        assert_allclose(posts.cov[i, k], truth.scale_matrix, atol=1e-10)
        assert_allclose(posts.log_evidence_per_output[i, k], truth.log_evidence)


@pytest.mark.accuracy
@pytest.mark.parametrize("shape", [(100_000, 32, 4), (2000, 256, 32), (1, 1_000_000, 32)], ids=str)
def test_temporaries_are_smaller_than_the_input(shape):
    X, y = (jax.ShapeDtypeStruct(s, np.float32) for s in (shape, shape[:2]))
    mask = jax.ShapeDtypeStruct(shape[:2], bool)
    fit = jax.vmap(lambda X, y, mask: blr.fit(X, y, blr.Prior(), 1.0, mask=mask))
    memory = jax.jit(fit).lower(X, y, mask).compile().memory_analysis()
    assert memory.temp_size_in_bytes < memory.argument_size_in_bytes


def products_over_rows(sigma):
    """The sizes of the operands and the result of each product that a fit of 1,000 rows makes."""
    X, Y = (jax.ShapeDtypeStruct(s, float) for s in ((1000, 12), (1000, 7)))
    with library.forced("jax"):
        traced = jax.jit(blr.fit).trace(X, Y, blr.Prior(), sigma)
        text = traced.lower(lowering_platforms=("cpu",)).as_text()
    products = [line for line in text.splitlines() if "dot_general" in line and "1000x" in line]
    size = lambda shape: math.prod(map(int, shape.split("x")))
    return sorted([size(s) for s in re.findall(r"tensor<([\dx]+)xf64>", p)] for p in products)


def test_the_products_with_x_are_shared_by_outputs_with_their_own_noise():
    projection, gram, residuals = [12_000, 7000, 84], [12_000, 12_000, 144], [12_000, 84, 7000]
    assert products_over_rows(np.ones(7)) == sorted([projection, gram, residuals])
    both = [19_000, 12_000, 228]  # with one noise, the first two are one product
    assert products_over_rows(1.0) == sorted([both, residuals])


@pytest.mark.parametrize("n, d", [(3000, 5), (40, 33), (6, 130), (500, 448), (600, 522)])
def test_everything_from_a_wide_or_long_fit_with_a_full_prior(n, d):
    (X, y), root = ordinary(n, d), np.eye(d) + ordinary(d, d, seed=1)[0] / d

    def evidence(X, cov):
        first = blr.fit(X[::2], y[::2], blr.Prior.from_cov(0.1, cov), 0.5)
        post = blr.update(first, X[1::2], y[1::2])
        return post.log_evidence, (post, post.cov, blr.predict(post, X))

    cov, truth = root @ root.T, reference.fit(X, y, 0.1, root, 0.5)
    (by_X, by_cov), (post, found, pred) = jax.jit(jax.grad(evidence, (0, 1), True))(X, cov)
    assert_matches(post, truth)
    assert_allclose(found, truth.scale_matrix, atol=1e-12)
    assert_allclose(pred.latent_std**2, (X @ truth.scale_matrix * X).sum(1))
    e, G = (y - X @ truth.mean) / 0.25, X.T @ X / 0.25
    assert_allclose(by_X, np.outer(e, truth.mean) - X @ truth.scale_matrix / 0.25, atol=1e-8)
    assert_allclose(2 * by_cov, np.outer(e @ X, e @ X) - G + G @ truth.scale_matrix @ G, atol=1e-5)


def test_an_ill_conditioned_kernel_matrix_is_a_covariance():
    x = np.linspace(0, 1, 40)
    covs = np.stack(
        [np.exp(-((x - x[:, None]) ** 2) / 2 / width**2) for width in (0.03, 0.06, 0.1, 0.3, 3)]
    )
    for dtype, atol in ("float64", 1e-12), ("float32", 1e-4):
        priors = jax.vmap(blr.Prior.from_cov, (None, 0))(0, covs.astype(dtype))
        assert not np.isnan(priors.scale).any()
        assert_allclose(priors.cov, covs, atol=atol)
