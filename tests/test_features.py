import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from jaxblr import features

x = np.float32([-2, 0, 0.5, 3])


@pytest.mark.parametrize("x", [x, x[:, None], x.tolist()])
def test_vectors_columns_and_lists(x):
    flat = np.ravel(x)
    assert_array_equal(features.polynomial(x, 3), np.vander(flat, 4, increasing=True))
    assert_array_equal(features.with_intercept(x), np.vander(flat, 2, increasing=True))
    waves = [f(k * flat * 2 * np.pi / 5) for k in (1, 2) for f in (np.sin, np.cos)]
    assert_allclose(features.fourier(x, 5, 2), np.transpose(waves), atol=1e-6)
    assert_allclose(features.rbf(x, [0, 1], 2), np.exp(-((flat[:, None] - [0, 1]) ** 2) / 8), 1e-6)


def test_rbf_with_a_lengthscale_for_each_column():
    assert_allclose(features.rbf([[1, 2]], [[0, 0], [1, 2]], [1, 2]), [[np.exp(-1), 1]], rtol=1e-6)


def test_integers_neither_overflow_nor_lose_their_phase():
    assert_allclose(features.polynomial(np.int32([2020]), 4)[0, 4], 2020.0**4, rtol=1e-7)
    assert_allclose(features.fourier(np.int32([1_700_000_001]), 4, 1), [[1, 0]], atol=1e-6)


def test_gradients_at_zero_and_beside_nan():
    assert jax.grad(lambda x: features.polynomial(x, 3).sum())(jnp.zeros(1)) == 1
    bump = lambda scale: features.rbf([1, np.nan], [0], scale)
    assert np.isnan(bump(1.0)[1]).all()
    assert_allclose(jax.grad(lambda scale: bump(scale)[0, 0])(1.0), np.exp(-0.5), rtol=1e-6)


def test_mistakes_are_named():
    for message, mistake in {
        "x must have shape": lambda: features.polynomial(np.eye(2), 2),
        "degree must be at least 0": lambda: features.polynomial(x, -1),
        "period is not positive": lambda: features.fourier(x, 0, 1),
        "centers must have the 2 columns": lambda: features.rbf(np.eye(2), x, 1),
    }.items():
        with pytest.raises(ValueError, match=message):
            mistake()
