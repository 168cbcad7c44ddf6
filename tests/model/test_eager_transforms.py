"""Every public function that can be traced works under `grad`, `jvp` and `vmap` without `jit`."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxblr as blr
from jaxblr import features

from ..problems import ordinary

X, y = ordinary(12, 2)
PRIOR, KEY, IDS, KNOTS = blr.Prior(0.1, 2.0), jax.random.key(0), np.arange(12) % 3, np.r_[-3.0:4]
MATRIX = np.array([[2.0, 1], [1, 3]])


def post(c):
    return blr.fit(X, c * y, PRIOR, 0.5 * c)


def conditioned(summary):
    return blr.condition(summary, PRIOR, 0.5).mean


def under(prior):
    return blr.fit(X, y, prior, 0.5).mean


# Each is a function of one number. The data stay NumPy's float64, as users have them.
CALLS = {
    "fit": lambda c: blr.fit(c * X, y, PRIOR, 0.5, weights=c + y**2, noise_dof=c).interval()[0],
    "log_evidence": lambda c: blr.log_evidence(X, y, PRIOR, c),
    "summarize": lambda c: conditioned(blr.summarize(c * X, y)),
    "summarize_groups": lambda c: conditioned(blr.summarize_groups(X, c * y, IDS, 3)[1]),
    "merge": lambda c: conditioned(blr.merge(blr.summarize(X, c * y), blr.summarize(X, y))),
    "merge, along an axis": lambda c: conditioned(
        blr.merge(blr.summarize_groups(X, c * y, IDS, 3), axis=0)
    ),
    "condition": lambda c: blr.condition(blr.summarize(X, y), PRIOR, c).std,
    "init": lambda c: blr.init(2, blr.Prior(0.0, c), 1.0).std,
    "update": lambda c: blr.update(post(1.0), X, c * y).mean,
    "discount": lambda c: blr.discount(post(1.0), c / 2).std,
    "drift": lambda c: blr.drift(post(1.0), blr.Prior(0.0, c)).std,
    "rolling": lambda c: blr.rolling(X, c * y, PRIOR, 0.5, window=4).log_evidence,
    "predict": lambda c: blr.predict(post(c), X).log_prob(y),
    "predict_cov": lambda c: blr.predict_cov(post(c), X[:2]),
    "loo": lambda c: blr.loo(post(c), X, c * y).mean,
    "kl": lambda c: blr.kl(post(c), PRIOR),
    "screen": lambda c: blr.screen(X, c * y, X**2, PRIOR, c, noise_dof=c).interval()[0],
    "sample": lambda c: blr.sample(KEY, post(c)),
    "sample_predictive": lambda c: blr.sample_predictive(KEY, post(c), X),
    "learn": lambda c: blr.learn(X, c * y).sigma_y,
    "learn, plug-in": lambda c: blr.learn(X, c * y, integrate=False).posterior.std,
    "learn_from_summary": lambda c: blr.learn_from_summary(blr.summarize(X, c * y)).posterior.std,
    "learn_pooled": lambda c: (
        blr.learn_pooled(blr.summarize_groups(X[:, :1], c * y, IDS, 3)).posterior.std
    ),
    "from_cov": lambda c: under(blr.Prior.from_cov(0.0, c * MATRIX)),
    "from_root": lambda c: under(blr.Prior.from_root(0.0, c * MATRIX)),
    "from_precision": lambda c: under(blr.Prior.from_precision(0.0, c * MATRIX)),
    "with_intercept": lambda c: features.with_intercept(c * X),
    "polynomial": lambda c: features.polynomial(c * y, 2),
    "rbf": lambda c: features.rbf(y, KNOTS, c),
    "fourier": lambda c: features.fourier(y, 5 * c, 2),
    "bspline": lambda c: features.bspline(c * y, KNOTS),
    "sum_to_zero": lambda c: features.sum_to_zero(c + X**2),
}
UNTRACED = {"backend", "check", "save", "load", "compare", "difference_penalty"}
ON_THE_HOST = {"fit_batch", "learn_batch", "predict_batch", "summarize_stream"}
OF_TABLES = {"fit_groups", "fit_table", "rolling_table"}


def test_no_function_is_left_out():
    public = {name for name in blr.__all__ if inspect.isfunction(getattr(blr, name))}
    assert public | set(features.__all__) <= set(CALLS) | UNTRACED | ON_THE_HOST | OF_TABLES


@pytest.mark.slow
@pytest.mark.parametrize("name", CALLS)
def test_eager_transformations_agree_with_plain_calls(name):
    def score(c):
        found = jnp.ravel(CALLS[name](c))
        return found @ jnp.cos(jnp.arange(len(found)))

    below, above = score(0.99), score(1.01)
    assert_allclose(jax.vmap(score)(jnp.array([0.99, 1.01])), [below, above], 1e-3, 1e-5)
    slopes = jax.grad(score)(1.0), jax.jvp(score, (1.0,), (1.0,))[1]
    assert_allclose(slopes, (above - below) / 0.02, 0.02, 1e-4)
