"""Pickles and checkpoints: those that the released code wrote, and those written today."""

import copy
import functools
import gc
import io
import pickle
import subprocess
import sys
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxblr as blr
from jaxblr._storage import keys

from .. import stored
from ..stored import FOLDER, X, Y, y

EXPECTED = dict(np.load(FOLDER / "expected.npz"))
RESULTS, MODELS = (
    sorted(path.stem.replace("_", " ") for path in (FOLDER / folder).iterdir())
    for folder in ("float32", "models")
)
PLAIN_MODELS = [name for name in MODELS if name != "layer"]
ROUNDED = functools.partial(pytest.warns, RuntimeWarning, match="float64.*jax_enable_x64")


def flax():
    # Flax uses JAX's internals, so its latest release may not import beside JAX's.
    return pytest.importorskip("flax.nnx", exc_type=ImportError)


def read(folder, name):
    return (FOLDER / folder / f"{name.replace(' ', '_')}.pickle").read_bytes()


def opened(folder, name):
    return pickle.loads(read(folder, name))


def again(value):
    return pickle.loads(pickle.dumps(value))


def check(folder, name, value):
    """The stored state is exact, so only the last rounding and a new search may differ."""
    found = stored.numbers(name, value)
    assert f"{folder}/{name}/{len(found)}" not in EXPECTED
    for j, a in enumerate(found):
        expected = EXPECTED[f"{folder}/{name}/{j}"]
        rtol = 2e-6 if expected.dtype == np.float32 else 1e-9
        if "estimator" in name and j == len(found) - 1:
            rtol = 1e-5
        # A group's forecast is a sum of two terms near 1e7, each rounded by up to 1e-9.
        atol = 4e-9 if name.endswith("groups") and j == 0 else 0
        assert_allclose(a, expected, rtol, atol, strict=True, err_msg=f"{name}, number {j}")


def same(a, b):
    def leaves(a, b):
        assert isinstance(a, jax.Array) == isinstance(b, jax.Array)
        assert jax.typeof(a).weak_type == jax.typeof(b).weak_type
        assert_array_equal(a, b, strict=True)

    jax.tree.map(leaves, a, b)


def named_in(data):
    """The names from this package or from JAX that a pickle needs."""
    names = set()

    class Listing(pickle.Unpickler):
        def find_class(self, module, name):
            names.add(f"{module}.{name}")
            return super().find_class(module, name)

    Listing(io.BytesIO(data)).load()
    return {name for name in names if name.startswith("jax")}


@pytest.mark.parametrize("name", RESULTS)
@pytest.mark.parametrize("folder", ["float32", "float64"])
def test_a_released_result_gives_its_numbers(folder, name):
    with jax.enable_x64(folder == "float64"):
        value = opened(folder, name)
        check(folder, name, value)
        assert named_in(pickle.dumps(value)) == {"jaxblr._unpickle"}
        for twin in again(value), copy.copy(value), copy.deepcopy(value):
            assert type(twin) is type(value)
            if name != "status":
                same(twin, value)


@pytest.mark.parametrize("name", RESULTS)
def test_float64_keeps_its_values_without_x64(name):
    with jax.enable_x64(True):
        wide = opened("float64", name)
        data = pickle.dumps(wide)
    for value in opened("float64", name), pickle.loads(data), again(pickle.loads(data)):
        assert not jax.config.jax_enable_x64
        for a, b in zip(jax.tree.leaves(value), jax.tree.leaves(wide), strict=True):
            assert isinstance(a, np.ndarray | blr.Status)
            assert_array_equal(a, np.asarray(b), strict=True)
    if name in ("full prior", "predictive", "learned", "pooled"):
        check("float64", name, value)
    with jax.enable_x64(True):
        check("float64", name, value)


def test_a_float64_result_stays_float64_or_warns():
    post, summary, prior, priors, pred = (
        opened("float64", name)
        for name in ("known noise", "summary", "scalar prior", "priors", "predictive")
    )
    for j, name in enumerate(["mean", "cov"]):
        expected = EXPECTED[f"float64/known noise/{j}"]
        assert_allclose(getattr(post, name), expected, rtol=1e-9, strict=True)
    assert_allclose(jax.jit(lambda: post.std)(), post.std, rtol=1e-6)
    assert post.interval()[0].dtype == pred.log_prob(Y[:3]).dtype == np.float64
    for use in [
        lambda: blr.predict(post, X[:3]).mean,
        lambda: blr.update(post, X[:2], y[:2]).mean,
        lambda: blr.merge(summary, summary).count,
    ]:
        assert use().dtype == np.float64 and np.isfinite(use()).all()
    for given in again(prior), priors[1]:
        assert blr.fit(X, y, given, 0.7).mean.dtype == np.float32
    for use in [
        lambda: jax.jit(lambda X: blr.predict(post, X).mean)(X[:3]),
        lambda: jax.jit(pred.log_prob)(Y[:3]),
    ]:
        with ROUNDED():
            found = use()
        assert found.dtype == np.float32 and np.isfinite(found).all()


@pytest.mark.parametrize("name", PLAIN_MODELS)
@pytest.mark.parametrize("x64", [False, True])
def test_a_released_model_gives_its_numbers(name, x64):
    if name.startswith("polars"):
        pytest.importorskip("polars")
    with jax.enable_x64(x64):
        value = opened("models", name)
        data = pickle.dumps(value)
        twins = value, pickle.loads(data), copy.deepcopy(value)
    assert not any("jaxblr._" in n for n in named_in(data) - {"jaxblr._unpickle"})
    with warnings.catch_warnings(action="error", category=RuntimeWarning):
        for twin in twins:
            check("models", name, twin)


def test_a_released_layer_and_its_checkpoint_give_their_numbers():
    nnx = flax()
    from flax import serialization

    data = (FOLDER / "layer.msgpack").read_bytes()
    blank, restored = nnx.to_pure_dict(nnx.state(stored.layer())), stored.layer()
    state = serialization.from_bytes(blank, data)
    layout = lambda tree: jax.tree.map(lambda a: (a.shape, a.dtype), tree)
    assert layout(state) == layout(blank)
    nnx.update(restored, state)
    head = opened("models", "layer")
    assert not any("jaxblr._" in name for name in named_in(pickle.dumps(head)))
    for twin in again(head), copy.deepcopy(head), head, restored:
        check("models", "layer", twin)

    # The leaves mean what they meant: the same rows give the same checkpoint.
    head = stored.layer()
    nnx.jit(type(head).update)(head, X[:, 1:], Y, weights=stored.WEIGHTS)
    for i in 0, 2, 6, 7, 8, 9:
        assert_allclose(head.posterior_state[i][...], state["posterior_state"][i], rtol=1e-5)
    totals = [0, 1, 4, 5]  # the magnitudes between them are estimates
    found = np.asarray(head.posterior_state[4][...])
    assert_allclose(found[totals], state["posterior_state"][4][totals], rtol=1e-5)


def test_a_pickle_opens_before_jaxblr_is_imported():
    code = "import pickle, sys; print(pickle.load(sys.stdin.buffer))"
    run = subprocess.run(
        [sys.executable, "-c", code], input=read("float64", "scalar prior"), capture_output=True
    )
    assert run.stdout.strip() == b"Prior(mean=0.1, scale=3.3)", run.stderr


def test_a_failed_load_leaves_x64_off():
    data = read("float64", "pooled")
    for length in range(100, len(data), 400):
        # Without its frame's header, the pickle is read up to the cut.
        with pytest.raises((pickle.UnpicklingError, EOFError)):
            pickle.loads(data[:2] + data[11:length])
        gc.collect(1)  # what the load left is young
        assert not jax.config.jax_enable_x64


@pytest.mark.parametrize("name", [name for name in RESULTS if name != "status"])
def test_leaves_need_not_be_arrays(name):
    value = opened("float32", name)
    shapes = jax.eval_shape(lambda: value)
    for tree in shapes, *(jax.tree.map(lambda _, a=axis: a, value) for axis in (0, None)):
        assert jax.tree.flatten(again(tree)) == jax.tree.flatten(tree)
    assert jax.tree.flatten(jax.eval_shape(copy.deepcopy, value)) == jax.tree.flatten(shapes)


def test_weak_types_survive():
    for prior in blr.Prior(0.1, 3.3), blr.Prior([1, 2], 0.5), blr.Prior(jnp.float32(1), 2.0):
        same(again(prior), prior)


def test_a_prior_keeps_the_digits_that_jax_rounded():
    prior = again(blr.Prior(5400000.2, 0.01))
    with jax.enable_x64(True):
        assert prior._unrounded().mean == 5400000.2


def test_keys_that_have_no_record_are_pickled_by_their_library(monkeypatch):
    def refuse(column):
        raise TypeError("These keys cannot be saved.")

    fit = opened("models", "pandas groups")
    monkeypatch.setattr(keys, "to_record", refuse)
    pd.testing.assert_frame_equal(again(fit).coefficients(), fit.coefficients())


def test_a_later_pickle_asks_for_an_upgrade():
    with pytest.raises(ValueError, match=r"version 4.*Upgrade"):
        blr._unpickle({"version": 4})
