"""Without x64, an eager call still reads every digit of NumPy's float64."""

import pickle

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxblr as blr

pytestmark = [pytest.mark.accuracy, pytest.mark.filterwarnings("error::RuntimeWarning")]

i = np.arange(100)
TIMES, FLAT = 1.75e9 + i, blr.Prior(scale=np.inf)
X, y = np.column_stack([i**0, TIMES]), 3 + 0.5 * i + 0.1 * np.cos(7 * i)
SLOPE, START = np.polyfit(i, y, 1)

WAYS = {
    "fit": lambda: blr.fit(X, y, FLAT, 0.1),
    "lists": lambda: blr.fit(X.tolist(), y.tolist(), FLAT, 0.1),
    "with_intercept": lambda: blr.fit(blr.features.with_intercept(TIMES), y, FLAT, 0.1),
    "polynomial": lambda: blr.fit(blr.features.polynomial(TIMES, 1), y, FLAT, 0.1),
    "summarize": lambda: blr.condition(blr.summarize(X, y), FLAT, 0.1),
    "stream": lambda: blr.condition(blr.summarize_stream([(X, y)]), FLAT, 0.1),
    "groups": lambda: blr.condition(blr.summarize_groups(X, y, 0 * i, 1)[0], FLAT, 0.1),
    "update": lambda: blr.update(blr.fit(X[:50], y[:50], FLAT, 0.1), X[50:], y[50:]),
    "learn": lambda: blr.learn(X, y, blr.Prior(scale=[np.inf, 1])).posterior,
    "fit_batch": lambda: blr.fit_batch(X[None], y[None], FLAT, 0.1)[0],
    "rolling": lambda: blr.rolling(X, y, FLAT, 0.1).posterior[-1],
}


@pytest.mark.parametrize("way", WAYS)
def test_timestamps_give_their_slope_and_predictions(way):
    post = WAYS[way]()
    assert post.status == blr.Status.OK and post.mean.dtype == np.float32
    assert_allclose(post.mean[1], SLOPE, 1e-5)
    assert_allclose(blr.predict(post, X).mean, START + SLOPE * i, atol=1e-3)
    assert not jax.enable_x64.value


def test_bounded_features_read_the_digits():
    knots = np.linspace(0, 99, 6)
    for build in [
        lambda t, start: blr.features.rbf(t, start + knots, 20.0),
        lambda t, start: blr.features.bspline(t, start + knots),
        lambda t, _: blr.features.fourier(t, 25.0, 2),
    ]:
        assert_allclose(build(TIMES, 1.75e9), build(1.0 * i, 0), atol=1e-5)


def test_a_mean_that_float32_cannot_hold_is_flagged():
    with pytest.warns(RuntimeWarning, match="ILL_CONDITIONED: float32 is too coarse"):
        post = blr.fit(X[:, :1], 1.75e9 + 40 + np.cos(7 * i), FLAT, 1.0)
    assert post.status == blr.Status.ILL_CONDITIONED


def test_an_unpickled_float64_result_keeps_its_digits():
    with jax.enable_x64(True):
        post = blr.fit(X, y + 1e9, FLAT, 0.1)
        stored, expected = pickle.dumps(post), np.asarray(blr.predict(post, X).mean)
    assert_allclose(blr.predict(pickle.loads(stored), X).mean, expected, 1e-15)
    assert_allclose(blr.update(pickle.loads(stored), X, y + 1e9).mean[1], SLOPE, 1e-6)
