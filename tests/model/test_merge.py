"""Summaries combine by `merge`, over a batch or a mapped axis, and by no arithmetic."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType
from numpy.testing import assert_allclose

import jaxblr as blr
from benchmarks import reference

from .. import exact
from ..problems import assert_matches, hard, ordinary

X, y = ordinary(10, 3, batch=(4,))
PRIOR = blr.Prior(0.0, 2.0)
TRUTH = reference.fit(X.reshape(-1, 3), y.ravel(), 0, 2, 0.5)


def fitted(summary):
    return blr.condition(summary, PRIOR, 0.5)


@pytest.mark.accuracy
def test_a_batch_merges_to_the_summary_of_all_its_rows():
    X, y, scale, sigma = hard("years", 3000)
    batch = jax.vmap(blr.summarize)(X.reshape(1000, 3, 2), y.reshape(1000, 3))
    post = blr.condition(blr.merge(batch, axis=0), blr.Prior(0.0, scale), sigma)
    exact.assert_within_tolerances(post, exact.fit(X, y, 0, scale, sigma))


def test_the_other_axes_stay_and_a_bad_member_spoils_only_its_own(x64):
    targets = np.stack([y, np.where(y == y[0, 0], np.nan, y)], axis=1)
    batch = jax.vmap(jax.vmap(blr.summarize, (None, 0)))(X, targets)
    with pytest.warns(RuntimeWarning, match="INVALID_INPUT in 1 of 2"):
        merged = blr.merge(batch, axis=-2)
    assert_matches(fitted(merged[0]), TRUTH)
    for axis in 2, "rows":
        with pytest.raises(ValueError, match="axis must be an axis of the batch"):
            blr.merge(batch, axis=axis)
    with pytest.raises(ValueError, match="Pass axis=0"):
        blr.merge(batch)


def over_vmap(function):
    return jax.jit(jax.vmap(function, out_axes=None, axis_name="data"))


def over_devices(function):
    mesh = jax.make_mesh((4,), ("data",), (AxisType.Auto,), devices=jax.devices("cpu"))
    own = lambda X, y: function(X[0], y[0])
    return jax.jit(jax.shard_map(own, mesh=mesh, in_specs=jax.P("data"), out_specs=jax.P()))


@pytest.mark.parametrize("mapped", [over_vmap, over_devices])
def test_a_mapped_axis_merges_with_its_gradient(x64, on_cpu, mapped):
    merged = mapped(lambda X, y: fitted(blr.merge(blr.summarize(X, y), axis_name="data")))
    assert_matches(merged(X, y), TRUTH)
    direct = lambda X, y: blr.log_evidence(X.reshape(-1, 3), y.ravel(), PRIOR, 0.5)
    slopes = jax.grad(lambda X, y: merged(X, y).log_evidence, (0, 1))(X, y)
    for found, expected in zip(slopes, jax.grad(direct, (0, 1))(X, y)):
        assert_allclose(found, expected, atol=1e-10)


@pytest.mark.parametrize("mapped", [over_vmap, over_devices])
@pytest.mark.parametrize("collective", [jax.lax.psum, jax.lax.pmean])
def test_a_collective_sum_or_mean_is_invalid(on_cpu, mapped, collective):
    post = mapped(lambda X, y: fitted(collective(blr.summarize(X, y), "data")))(X, y)
    assert post.status == blr.Status.INVALID_INPUT and np.isnan(post.mean).all()


@pytest.mark.parametrize("combine", [jnp.add, lambda a, b: (a + b) / 2], ids=["sum", "mean"])
def test_arithmetic_on_summaries_is_invalid_wherever_they_go(combine, tmp_path):
    batch = jax.vmap(blr.summarize)(X, y)
    wrong = jax.tree.map(combine, batch[0], batch[1])
    blr.save(tmp_path / "file", wrong)
    for twin in wrong, blr.load(tmp_path / "file"), pickle.loads(pickle.dumps(wrong)):
        assert twin.status == blr.Status.INVALID_INPUT
    uses = blr.check, fitted, blr.merge, blr.learn_from_summary, lambda s: blr.discount(s, 0.5)
    for use in uses:
        with pytest.raises(ValueError, match=r"a sum or an average.*merge"):
            use(wrong)
    wrong = jax.tree.map(combine, batch, batch[::-1])
    assert (jax.jit(blr.learn_pooled)(wrong).status == blr.Status.INVALID_INPUT).all()
    with pytest.raises(ValueError, match="a sum or an average"):
        blr.merge(wrong, axis=0)


def test_zeros_are_the_summary_of_no_rows(x64):
    whole = blr.summarize(X.reshape(-1, 3), y.ravel())
    assert_matches(fitted(blr.merge(jax.tree.map(jnp.zeros_like, whole), whole)), TRUTH)
