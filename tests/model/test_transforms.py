"""The core under JAX's transformations and settings. All run in float32 with x64 off."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec
from numpy.testing import assert_allclose

import jaxblr as blr
from benchmarks import reference

from .. import exact
from ..problems import assert_matches, hard, ordinary

# In float32 arithmetic this evidence is far off, so it shows whether float64 survives.
X, y, SCALE, SIGMA = hard("years", 20)
BATCH = np.stack([X, X[::-1]]), np.stack([y, y[::-1]])
PRIOR = blr.Prior(0, SCALE)


def evidence(sigma, X, y):
    return blr.log_evidence(X, y, PRIOR, sigma)


def expected(order):
    function = lambda h: exact.fit(X, y, 0, SCALE, float(SIGMA) + h).log_evidence
    return exact.derivative(function, order) if order else float(function(0))


def each(f):
    return lambda sigma, X, y: jax.vmap(f, (None, 0, 0))(sigma, *BATCH).mean()


def scanned(f):
    step = lambda sigma, Xy: (sigma, f(sigma, *Xy))
    return lambda sigma, X, y: jax.lax.scan(step, sigma, BATCH)[1].mean()


def forward(f):
    return lambda sigma, X, y: jax.jvp(lambda s: f(s, X, y), [sigma], [jnp.ones(())])[1]


def sharded(f):
    mesh = jax.make_mesh((2,), ("b",), (AxisType.Auto,), devices=jax.devices("cpu"))
    spec, local = PartitionSpec("b"), jax.vmap(f, (None, 0, 0))
    mapped = jax.shard_map(local, mesh=mesh, in_specs=(PartitionSpec(), spec, spec), out_specs=spec)
    return lambda sigma, X, y: mapped(sigma, *BATCH).mean()


def own_sigma(f):
    """Inside shard_map, a gradient in a replicated value would be summed over the devices."""
    return lambda sigma, X, y: f(jax.lax.pcast(sigma, "b", to="varying"), X, y)


jit, grad = jax.jit, jax.grad
COMPOSITIONS = [
    [each, jit],
    [jit, each],
    [grad],
    [grad, each, jit],
    [jit, each, grad],
    [jit, scanned, grad],
    [jit, grad, scanned, jax.checkpoint],
    [forward, jit],
    [jit, each, jax.hessian],
    [jit, forward, forward],
    [sharded],
    [jit, grad, sharded],
    [jit, sharded, own_sigma, grad],
]


@pytest.mark.parametrize("steps", COMPOSITIONS, ids=lambda s: " ".join(f.__name__ for f in s))
def test_compositions(steps):
    function = evidence
    for step in reversed(steps):
        function = step(function)
    order = steps.count(grad) + steps.count(forward) + 2 * steps.count(jax.hessian)
    with jax.default_device(jax.devices("cpu")[0] if sharded in steps else None):
        assert_allclose(function(SIGMA, X, y), expected(order), rtol=1e-4)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize(
    "spec", [PartitionSpec("b"), PartitionSpec(None, "b")], ids=["sets", "rows"]
)
def test_sharded_arrays(kind, spec):
    mesh = jax.make_mesh((2,), ("b",), (kind,), devices=jax.devices("cpu"))

    def loss(sigma, X, y):
        posts = jax.vmap(lambda X, y: blr.fit(X, y, blr.Prior(0, SCALE), sigma))(X, y)
        return posts.log_evidence.mean(), (posts, jax.vmap(blr.predict)(posts, X))

    with jax.set_mesh(mesh):
        data = jax.device_put(BATCH, NamedSharding(mesh, spec))
        (slope, _), (posts, pred) = jit(grad(loss, (0, 1), has_aux=True))(SIGMA, *data)
        std = posts.std
    truth = reference.fit(X, y, 0, SCALE, SIGMA)
    assert_allclose(slope, expected(1), rtol=1e-4)
    assert_allclose(std, [truth.scale] * 2, rtol=1e-5)
    assert_allclose(pred.mean, BATCH[0] @ truth.mean, rtol=1e-5)


def use_everything(X, y, sigma):
    prior, mask = blr.Prior.from_cov(0.0, jnp.ones((2, 2))), jnp.arange(len(X)) > 0
    summary = blr.summarize(X, y, mask=mask)
    post = blr.condition(blr.merge(summary, summary), prior, sigma, noise_dof=3.0)
    key, held_out = jax.random.key(0), blr.loo(post, X, y, mask=mask)
    results = post.mean, post.std, post.cov, post.interval(), post.log_evidence, prior.cov
    results += blr.predict(post, X).log_prob(y), held_out.log_prob(y), blr.predict_cov(post, X)
    results += blr.sample(key, post, (2,)), blr.sample_predictive(key, post, X, (2,))
    return jnp.stack([a.sum() for a in jax.tree.leaves(results)])


@pytest.mark.slow
def test_debugging_and_strict_settings_change_nothing():
    args = *map(jnp.asarray, ordinary(5, 2, dtype=np.float32)), jnp.float32(0.5)
    with (
        jax.disable_jit(),
        jax.debug_nans(),
        jax.numpy_rank_promotion("raise"),
        jax.numpy_dtype_promotion("strict"),
    ):
        found, slope = use_everything(*args), grad(evidence)(SIGMA, X, y)
    assert_allclose(found, jit(use_everything)(*args), rtol=1e-4)
    assert_allclose(slope, expected(1), rtol=1e-4)


def test_nested_vmaps_over_different_arguments():
    (X, y), scales = ordinary(8, 2, batch=(3,), dtype=np.float32), np.float32([0.1, 5])
    fit = jax.vmap(lambda X, y, prior: blr.fit(X, y, prior, 0.5), (0, 0, None))
    posts = jax.vmap(fit, (None, None, 0))(X, y, jax.vmap(blr.Prior)(0 * scales, scales))
    assert posts.cov.shape == (2, 3, 2, 2) and posts.interval()[0].shape == (2, 3, 2)
    for i, j in np.ndindex(2, 3):
        assert_matches(posts[i, j], reference.fit(X[j], y[j], 0, scales[i], 0.5), 1e-5)
    assert_allclose(posts[..., 1].mean, posts.mean[:, 1])
    assert len(list(posts)) == 2
    with pytest.raises(IndexError):
        posts[2]
    with pytest.raises(ValueError, match=r"batch of shape \(2, 3\).*vmap"):
        blr.predict(posts, X[0])


def test_an_empty_batch():
    posts = jax.vmap(blr.fit, (0, 0, None, None))(BATCH[0][:0], BATCH[1][:0], PRIOR, 1.0)
    assert posts.std.shape == (0, 2)


def test_new_values_cause_no_new_compilation(caplog):
    def work(scale):
        return blr.predict(blr.fit(X * scale, y, blr.Prior(0, scale), scale), X).interval(scale / 4)

    work(1.0)
    with jax.log_compiles():
        work(2.0)
    assert not caplog.records


def test_no_global_setting_changes():
    script = """
import jax
before = dict(jax.config.values)
import jaxblr as blr
assert blr.fit([[1.0]], [1.0], blr.Prior(), 1.0).mean.dtype == "float32"
assert before == {name: jax.config.values[name] for name in before}
assert jax.numpy.zeros(1).dtype == "float32"
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_no_float32_product_is_left_at_default_precision_on_a_gpu():
    X, y = ordinary(5, 2, batch=(64,), dtype=np.float32)

    def loss(X, y, sigma):
        wide = jnp.tile(X, 6)
        return use_everything(X, y, sigma).sum() + blr.log_evidence(wide, y, PRIOR, sigma)

    both = jit(jax.vmap(jax.value_and_grad(loss, (0, 1, 2))))
    text = both.trace(X, y, y[:, 0]).lower(lowering_platforms=("cuda",)).as_text()
    products = [line for line in text.splitlines() if "dot_general" in line]
    assert products
    assert not [line for line in products if "f32" in line and "HIGHEST" not in line]
