"""The Flax layer against the NumPy reference."""

import pickle
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxblr as blr
from benchmarks import reference
from jaxblr._base.pytree import Batchable, pytree

from .problems import ordinary

# Flax uses JAX's internals, so its latest release may not import beside JAX's.
nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)

import optax  # noqa: E402
import orbax.checkpoint as ocp  # noqa: E402
from flax import serialization  # noqa: E402
from flax.training.train_state import TrainState  # noqa: E402

from jaxblr.flax import BayesianLastLayer  # noqa: E402

X, Y = ordinary(24, 3, (2,), dtype=np.float32)
SCALE, SIGMA = 2.0, np.array([0.5, 0.25])


def layer():
    return BayesianLastLayer(3, 2, prior_scale=SCALE, sigma_y=SIGMA)


def fitted():
    head = layer()
    head.fit((X[i : i + 8], Y[i : i + 8]) for i in range(0, len(X), 8))
    return head


def truths(X, scale=SCALE, sigma=SIGMA, **options):
    design = np.insert(X, 0, 1, axis=1)
    return [reference.fit(design, y, 0, scale, s, **options) for y, s in zip(Y.T, sigma)]


def test_a_pass_over_minibatches_gives_the_posterior_of_all_rows():
    head, design = fitted(), np.insert(X, 0, 1, axis=1)
    pred = head(X)
    for k, truth in enumerate(truths(X)):
        assert_allclose(head.posterior.log_evidence_per_output[k], truth.log_evidence, rtol=1e-6)
        assert_allclose(pred.mean[:, k], design @ truth.mean, atol=1e-5)
        variance = (design @ truth.scale_matrix * design).sum(1) + SIGMA[k] ** 2
        assert_allclose(pred.std[:, k], variance**0.5, rtol=1e-6)

    head.reset()
    assert_allclose(head(X).latent_std[:, 0], SCALE * np.linalg.norm(design, axis=1), rtol=1e-6)
    step = nnx.jit(BayesianLastLayer.update)
    for i in range(0, len(X), 8):
        step(head, X[i : i + 8], Y[i : i + 8])
    assert_allclose(head(X).mean, pred.mean, atol=1e-6)


def test_leading_axes_weights_and_masks():
    weights, mask = np.linspace(0.5, 2, 24, dtype=np.float32), np.arange(24) % 5 > 0
    flat = X, np.where(mask[:, None], Y, np.nan), weights, mask
    parts = features, targets, w, m = [a.reshape(3, 2, 4, *a.shape[1:]) for a in flat]
    head, other, fits = layer(), layer(), truths(X, weights=weights, mask=mask)
    head.fit(zip(*parts))
    for batch in zip(features, np.ma.masked_invalid(targets), w):
        other.update(*batch[:2], weights=batch[2])
    for post in head.posterior, other.posterior:
        assert_allclose(post.mean.T, [fit.mean for fit in fits], atol=1e-6)
    evidence = sum(fit.log_evidence for fit in fits)
    assert_allclose(head.loss(features, targets, weights=w, mask=m), -evidence / mask.sum(), 1e-6)

    answers = lambda pred, y: [pred.mean, pred.std, *pred.interval(), pred.log_prob(y), pred.cdf(y)]
    expected = np.reshape(answers(head(X, weights=weights), Y), (6, *targets.shape))
    assert_allclose(answers(head(features, weights=w), Y.reshape(targets.shape)), expected, 1e-6)
    assert_allclose(head(X[0]).mean, expected[0, 0, 0, 0], rtol=1e-6)


def test_the_loss_trains_the_network_the_noise_and_the_scale():
    # By default a GPU rounds the network's own products to 10 bits.
    body = nnx.Linear(3, 3, use_bias=False, precision="highest", rngs=nnx.Rngs(0))
    mask = np.arange(len(X)) % 4 > 0
    loss = lambda body, head: head.loss(jnp.tanh(body(X)), Y, mask=mask)
    value, (by_body, by_head) = nnx.jit(nnx.value_and_grad(loss, argnums=(0, 1)))(body, layer())
    assert set(by_head) == {"log_prior_scale", "log_sigma_y"}

    def truth(kernel=0, scale=0, sigma=0):
        features = np.tanh(X @ (np.float64(body.kernel[...]) + kernel))
        fits = truths(features, SCALE * np.exp(scale), SIGMA * np.exp(sigma), mask=mask)
        return -sum(fit.log_evidence for fit in fits) / mask.sum()

    assert_allclose(value, truth(), rtol=1e-5)
    gradients = by_body["kernel"], by_head["log_prior_scale"], by_head["log_sigma_y"]
    for name, gradient in zip(("kernel", "scale", "sigma"), gradients):
        step = 1e-6 * np.random.default_rng(0).normal(size=gradient.shape)
        change = (truth(**{name: step}) - truth(**{name: -step})) / 2
        assert_allclose((np.asarray(gradient[...]) * step).sum(), change, rtol=1e-4)


def test_it_survives_split_merge_and_checkpoints(tmp_path):
    head = fitted()
    graph, state = nnx.split(head)
    blank_graph, blank = nnx.split(nnx.eval_shape(layer))
    assert blank_graph == graph

    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "state", state)
        checkpointer.wait_until_finished()
        from_orbax = nnx.merge(blank_graph, checkpointer.restore(tmp_path / "state", blank))
    from_bytes, data = layer(), serialization.to_bytes(nnx.to_pure_dict(state))
    nnx.update(from_bytes, serialization.from_bytes(nnx.to_pure_dict(nnx.state(layer())), data))

    for copy in nnx.merge(graph, state), from_orbax, from_bytes:
        assert_array_equal(copy(X).mean, head(X).mean)
        assert_array_equal(copy(X).std, head(X).std)
        blr.check(copy.posterior)


def test_a_float64_layer_warns_in_float32():
    with jax.enable_x64(True):
        head = BayesianLastLayer(3, 2, prior_scale=SCALE, sigma_y=SIGMA, dtype=np.float64)
        head.update(X[:8], Y[:8])
        assert [leaf.dtype for leaf in head.posterior_state] == [np.float64] * 6 + [np.int32]
        data = pickle.dumps(head)
    head = pickle.loads(data)
    with pytest.warns(RuntimeWarning, match="jax_enable_x64"):
        head.update(X[8:], Y[8:])
        assert_allclose(head(X).mean, fitted()(X).mean, atol=1e-5)


def test_bfloat16_features_give_float32_results():
    features = X.astype(jnp.bfloat16)
    results = jax.eval_shape(lambda: (layer().loss(features, Y), layer()(features).std))
    assert [result.dtype for result in results] == [np.float32] * 2


def test_bad_input():
    for call, error, message in [
        (lambda: BayesianLastLayer(3, sigma_y=0), ValueError, "sigma_y is not positive"),
        (lambda: BayesianLastLayer(3, sigma_y=SIGMA), ValueError, "sigma_y must be a scalar"),
        (lambda: layer()(X[:, :2]), ValueError, "in_features"),
        (lambda: layer().loss(X, Y[:, 0]), ValueError, "out_features=2"),
        (lambda: layer().loss(X.reshape(4, 6, 3), Y.reshape(6, 4, 2)), ValueError, r"\(4, 6, 2\)"),
        (lambda: layer().update(X, Y, mask=Y > 0), ValueError, r"mask must have shape \(24,\)"),
        (lambda: layer().fit((X, Y)), TypeError, "must be a pair"),
        (lambda: layer().fit(iter([])), ValueError, "empty"),
    ]:
        with pytest.raises(error, match=message):
            call()


@pytree
class Later(Batchable):
    """A result that has no schema, and is defined after Flax was imported."""

    posterior: blr.Posterior
    _extra: tuple


def results(X, Y):
    prior, y = blr.Prior.from_cov(0.0, np.eye(3, dtype=np.float32) + 1), Y[:, 0]
    post, groups = blr.fit(X, Y, prior, 0.5), blr.summarize_groups(X, y, np.arange(24) % 4, 4)
    return {
        "priors": [prior, blr.Prior(0.0, 2.0)],
        "posterior": post,
        "summaries": groups,
        "predictive": blr.predict(post, X),
        "learned": blr.learn(X, y),
        "pooled": blr.learn_pooled(groups),
        "rolling": blr.rolling(X, y, prior, 0.5),
        "later": Later(post, (post._state, None)),
    }


def test_results_go_through_flax_serialization():
    wrapped = lambda params: TrainState.create(apply_fn=None, params=params, tx=optax.identity())
    saved = results(X, Y)
    data = serialization.to_bytes(wrapped(saved))
    for target in jax.tree.map(np.zeros_like, saved), jax.eval_shape(lambda: saved):
        restored = serialization.from_bytes(wrapped(target), data).params
        jax.tree.map(lambda a, b: assert_array_equal(a, b, strict=True), restored, saved)
    assert restored["priors"][1].mean.weak_type
    assert_array_equal(blr.predict(restored["posterior"], X).std, saved["predictive"].std)

    state = serialization.to_state_dict(saved)
    assert state["posterior"]["version"] == 3
    assert {"mean", "mean_low", "packed_R", "sigma_y"} < set(state["learned"]["posterior"])


def test_serialization_keeps_names_and_refuses_another_target():
    table, prior = pd.DataFrame(X, columns=list("abc")), blr.Prior(0.0, 1.0)
    post = blr.fit(table, Y, prior, 0.5)
    data, target = serialization.to_bytes(post), blr.init(3, prior, 0.5, n_outputs=2)
    found = blr.predict(serialization.from_bytes(target, data), table[list("cab")])
    assert_array_equal(found.mean, blr.predict(post, X).mean)

    with jax.enable_x64(True):
        wide = jax.eval_shape(lambda: blr.init(3, prior, 0.5, n_outputs=2, dtype=np.float64))
    for other, message in [
        (jax.eval_shape(lambda: blr.init(4, prior, 0.5)), r"mean has the shape \(3, 2\), and"),
        (wide, "mean is float32, and the target's float64"),
        (prior, "does not match the target Prior"),
    ]:
        with pytest.raises(ValueError, match=message):
            serialization.from_bytes(other, data)
    state = serialization.to_state_dict(post)
    with pytest.raises(ValueError, match="needs a later jaxblr"):
        serialization.from_state_dict(target, state | {"version": 99})
    with pytest.raises(ValueError, match="no jaxblr result"):
        serialization.from_state_dict(target, {"kernel": X})


@pytest.mark.slow
@pytest.mark.parametrize("first", ["jaxblr", "flax"])
def test_serialization_in_either_order_of_imports(first):
    program = f"""
import sys, {first}, jaxblr
assert ("flax" in sys.modules) == {first == "flax"}
prior = jaxblr.Prior(1.0, 2.0)
from flax.serialization import from_bytes, to_bytes
assert from_bytes(jaxblr.Prior(), to_bytes(prior)).scale == 2
"""
    subprocess.run([sys.executable, "-c", program], check=True)
