"""Two faults of jax 0.10.2 on a CPU, which the library has to steer around."""

import subprocess
import sys

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxblr as blr
from benchmarks import reference

from ..problems import ordinary

pytestmark = [pytest.mark.accuracy, pytest.mark.usefixtures("optimised")]


@pytest.mark.parametrize(
    ("dtype", "d", "m"),
    [("float32", 3, 2**15 + 1), ("float64", 3, 2**14 + 1), ("float64", 9, 2**13 + 1)],
)
def test_every_row_of_a_large_prediction(dtype, d, m):
    """A matrix product fused with a sum of squares gets the last of 2^k + 1 rows wrong."""
    (X, y), root = ordinary(m, d, dtype=dtype), np.tri(d, dtype=dtype)
    truth = reference.fit(X, y, 0, root, 0.5)
    variance = np.einsum("md,de,me->m", X, truth.scale_matrix, X)
    with jax.enable_x64(dtype == "float64"):
        post = blr.fit(X, y, blr.Prior.from_cov(0, root @ root.T), 0.5)
        by_row = jax.jit(jax.vmap(lambda x: blr.predict(post, x[None])))(X)
        for pred in blr.predict(post, X), by_row:
            assert_allclose(pred.latent_std.ravel() ** 2, variance, rtol=1e-5)
            assert_allclose(pred.mean.ravel(), X @ truth.mean, atol=1e-5)
        held_out = blr.loo(post, X, y).latent_std ** 2
        assert_allclose(held_out, variance / (1 - variance / 0.25), rtol=1e-5)


def test_batched_fits_and_their_gradients_do_not_deadlock():
    """Independent batched LAPACK calls in one program can each wait for a thread, for ever."""
    script = """
import jax, numpy as np, jaxblr as blr

rng = np.random.default_rng(0)
def loss(X, y, sigma):
    post = blr.fit(X, y, blr.Prior(), sigma)
    return post.log_evidence + post.std.sum()
gradient = jax.vmap(jax.grad(loss, (0, 1, 2)), (0, 0, None))
three = jax.jit(lambda sets: [gradient(X, y, 0.5) for X, y in sets])
sets = [(rng.normal(size=(2000, 12, d)), rng.normal(size=(2000, 12))) for d in (9, 9, 9)]
for _ in range(15):
    assert all(np.isfinite(a).all() for a in jax.tree.leaves(three(sets)))
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=240)
