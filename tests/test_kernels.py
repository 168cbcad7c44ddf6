"""Every kernel, on both sides of each size at which the choice changes."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxblr as blr
from benchmarks import reference
from jaxblr._kernels import choice, dense, householder, schedule, unrolled

from .problems import assert_matches, by_one_summary, ordinary

pytestmark = pytest.mark.usefixtures("x64")

B, D = choice.MIN_UNROLLED_BATCH, unrolled.MAX_FEATURES
N, K = unrolled.MAX_ROWS, choice.MAX_UNROLLED_OUTPUTS
WIDE = householder.MIN_LAPACK_FEATURES
TALL = householder.MIN_LAPACK_ROWS + 4 * WIDE
FUSED = dense.MAX_FUSED_COLUMNS
BLOCK = dense.block_length(10**6, FUSED + 1, cpu=True, shared=False)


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


def fit_all(route, X, Y, weights):
    fit = lambda X, Y, w: route(X, Y, blr.Prior(0.1, 1e5), 0.5, weights=w)
    return jax.jit(jax.vmap(fit))(X, Y, weights)


@pytest.mark.parametrize(
    "shape",
    [
        (B - 1, 20, 2, 1),
        (B, 20, 1, 1),
        (B, 20, 5, 1),  # the most sums in one loop
        (B, 20, 6, 1),
        (B, 30, D, 1),
        (B, 30, D + 1, 1),
        (B, 20, 2, K),
        (B, 20, 2, K + 1),
        (B, N, 2, 1),
        (B, N + 1, 2, 1),
        (2, N + 1, FUSED - 1, 1),  # the widest whose long columns are summed in a fused loop
        (1, 3 * N + 2, 2, 2),  # in stretches, with rows left over
        (2, BLOCK, FUSED, 1),
        (2, BLOCK + 1, FUSED, 1),
        (2, 3 * dense.MAX_TRANSPOSED_ROWS, 3, 1),
        (2, 3 * dense.MAX_TRANSPOSED_ROWS + 1, 3, 1),
        (13, 60, 32, 1),  # LAPACK in pieces
        (2, 300, 130, 1),
        (2, TALL - 1, WIDE, 1),
        (2, TALL, WIDE, 1),  # the careful route starts with LAPACK
        (1, 5 * TALL, WIDE, 2),
    ],
    ids=str,
)
def test_sizes_where_the_kernel_changes(shape):
    X, Y, weights = awkward_batch(*shape)
    check_members(fit_all(blr.fit, X, Y, weights), X, Y, weights, range(len(X)))


@pytest.mark.parametrize("route", [blr.fit, by_one_summary])
@pytest.mark.parametrize("shape", [(1001, 23, 3, 1), (101, 1103, 9, 1)], ids=str)
def test_chunks_blocks_and_groups_that_do_not_divide(monkeypatch, route, shape):
    for module in choice, dense, householder, schedule:
        monkeypatch.setattr(module, "budget", lambda cpu: 2**10)
    X, Y, weights = awkward_batch(*shape)
    check_members(fit_all(route, X, Y, weights), X, Y, weights, range(len(X)))


@pytest.mark.parametrize("d", [3, D + 1])
def test_one_design_shared_by_the_batch(d):
    X, Y = ordinary(20, d, (B,))
    Y[:, 5] += X[:, 0] * 1e5
    posts = jax.jit(jax.vmap(lambda y: blr.fit(X, y, blr.Prior(0.1, 1e5), 0.5), 1))(Y)
    for i in 0, 5, B - 1:
        assert_matches(posts[i], reference.fit(X, Y[:, i], 0.1, 1e5, 0.5), 1e-8)


def test_a_tall_rank_deficient_summary():
    X, y = ordinary(TALL, WIDE)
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


@pytest.mark.parametrize("shape", [(100_000, 32, 4), (2000, 256, 32), (1, 1_000_000, 32)], ids=str)
def test_temporaries_are_smaller_than_the_input(shape):
    X, y = (jax.ShapeDtypeStruct(s, np.float32) for s in (shape, shape[:2]))
    mask = jax.ShapeDtypeStruct(shape[:2], bool)
    fit = jax.vmap(lambda X, y, mask: blr.fit(X, y, blr.Prior(), 1.0, mask=mask))
    memory = jax.jit(fit).lower(X, y, mask).compile().memory_analysis()
    assert memory.temp_size_in_bytes < memory.argument_size_in_bytes


def test_the_work_on_x_is_shared_by_outputs_with_their_own_noise():
    X, Y = (jax.ShapeDtypeStruct(s, float) for s in ((1000, 12), (1000, 7)))
    text = jax.jit(blr.fit).lower(X, Y, blr.Prior(), np.ones(7)).as_text()
    assert "(tensor<1000x12xf64>, tensor<1000x12xf64>) -> tensor<12x12xf64>" in text
