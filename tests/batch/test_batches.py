"""Chunked, ragged, streamed and sharded results equal the one-shot ones."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import jaxblr as blr
from benchmarks import reference

from .. import exact
from ..compilations import compiled
from ..problems import assert_matches, hard, ordinary

X, y = ordinary(9, 2, batch=(11,))
PRIOR = blr.Prior(0.0, 2.0)


@pytest.fixture(params=[AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
def mesh(request):
    return jax.make_mesh((2, 2), ("a", "b"), (request.param,) * 2, devices=jax.devices("cpu"))


def test_a_memmap_in_chunks_with_a_bad_member(x64, tmp_path, capsys):
    np.save(tmp_path / "X.npy", X)
    targets, sigma = np.where(np.arange(11)[:, None] == 4, np.nan, y), np.linspace(1, 2, 11)
    options = {"in_axes": (0, 1, None, 0), "chunk_size": 4, "progress": True, "noise_dof": 3}
    with pytest.warns(
        RuntimeWarning, match=r"INVALID_INPUT in 1 of 11 members \(first at 4"
    ) as seen:
        post = blr.fit_batch(np.load(tmp_path / "X.npy", "r"), targets.T, PRIOR, sigma, **options)
    assert len(seen) == 1 and "100%" in capsys.readouterr().err
    for i in 0, 5, 10:
        assert_matches(post[i], reference.fit(X[i], y[i], 0, 2, sigma[i], noise_dof=3))


def test_ragged_lists_need_few_compilations(x64, on_cpu):
    rng = np.random.default_rng(0)
    sets = [ordinary(n, 2, seed=n) for n in [0, 1, 400_000, *rng.integers(2, 3000, 200)]]

    with compiled() as compilations:
        post = blr.fit_batch(*zip(*sets), PRIOR, 0.5)
    assert 0 < len(compilations) <= 6, compilations
    for i in 0, 1, 2, 3, 202:
        assert_matches(post[i], reference.fit(*sets[i], 0, 2, 0.5))


def test_a_stream_of_any_lengths_in_float32():
    X, y, scale, sigma = hard("years", 3000)
    cuts = [0, 0, 1, 700, 701, 2500]
    summary = blr.summarize_stream(zip(np.split(X, cuts), np.split(y, cuts)), chunk_size=64)
    post = blr.condition(summary, blr.Prior(0.0, scale), sigma)
    exact.assert_within_tolerances(post, exact.fit(X, y, 0, scale, sigma))
    y[2600] = np.nan
    with pytest.raises(ValueError, match="y is NaN or infinite at index 2600"):
        blr.summarize_stream([(X, y)], chunk_size=64)


def test_a_generator_may_reuse_its_buffer(x64, mesh):
    def chunks():
        buffer = np.empty((9, 2))
        for i in range(11):
            buffer[:] = X[i]
            yield buffer, y[i]

    post = blr.condition(blr.summarize_stream(chunks(), chunk_size=30, mesh=mesh), PRIOR, 0.5)
    assert_matches(post, reference.fit(X.reshape(-1, 2), y.ravel(), 0, 2, 0.5))


def test_batches_that_do_not_divide_by_the_devices(x64, mesh):
    post = blr.fit_batch(X, y, PRIOR, 0.5, mesh=mesh)
    pred = blr.predict_batch(post, X[0], mesh=mesh, chunk_size=3)
    for i in range(11):
        truth = reference.fit(X[i], y[i], 0, 2, 0.5)
        assert_matches(post[i], truth)
        np.testing.assert_allclose(pred.mean[i], X[0] @ truth.mean)


def test_learning_on_a_mesh_with_one_X(x64):
    mesh = jax.make_mesh((4,), ("batch",), devices=jax.devices("cpu"))
    learned = blr.learn_batch(X[0], y, in_axes=(None, 0, None, None), mesh=mesh, chunk_size=8)
    np.testing.assert_allclose(learned.sigma_y, [blr.learn(X[0], row).sigma_y for row in y])


def test_only_summaries_cross_between_devices(x64, mesh):
    X, y = ordinary(4000, 2)
    sharded = jax.device_put((X, y), NamedSharding(mesh, PartitionSpec(("a", "b"))))
    assert_matches(blr.fit(*sharded, PRIOR, 0.5), reference.fit(X, y, 0, 2, 0.5))
    uneven = blr.summarize(X[1:], y[1:], mesh=mesh)
    assert_matches(blr.condition(uneven, PRIOR, 0.5), reference.fit(X[1:], y[1:], 0, 2, 0.5))
    text = jax.jit(lambda X, y: blr.summarize(X, y, mesh=mesh)).lower(*sharded).compile().as_text()
    sent = re.findall(r"= (.*) (?:all-\w+|collective-permute)(?:-start)?\(", text)
    assert sent and not any(re.search(r"\[[^]]*\d{3}", shapes) for shapes in sent)


@pytest.mark.slow
def test_two_processes():
    isolated = ["unshare", "--net", "--map-root-user"]
    if not shutil.which("unshare") or subprocess.run([*isolated, "true"], check=False).returncode:
        pytest.skip("A network namespace cannot be made here, and JAX must see only loopback.")
    command = [*isolated, sys.executable, "-m", "tests.two_processes"]
    subprocess.run(command, cwd=Path(__file__).parent.parent.parent, check=True, timeout=300)


@pytest.mark.parametrize(
    "call, words",
    [
        (lambda: blr.fit_batch(X[0], y, PRIOR, 1), r"in_axes=\(None"),
        (lambda: blr.fit_batch(X, y[:5], PRIOR, 1), "one batch size"),
        (lambda: blr.fit_batch(X, y, PRIOR, 1, in_axes=0), "in_axes must give"),
        (lambda: blr.fit_batch([X[0], X[1]], [y[0], y[1, :3]], PRIOR, 1), "In data set 1: y must"),
        (lambda: blr.summarize_stream([]), "empty"),
        (lambda: blr.summarize_stream([(X[0], y[0]), (X[1, :, :1], y[1])]), "chunk 1"),
    ],
)
def test_bad_input(call, words):
    with pytest.raises(ValueError, match=words):
        call()


def test_other_sizes_compile_nothing(x64, on_cpu):
    def use(b, n):
        post = blr.fit_batch(X[:b, :n], y[:b, :n], PRIOR, 0.5)
        blr.fit_batch(list(X[:b, :n]), list(y[:b, :n]), PRIOR, 0.5)
        blr.summarize_stream(zip(X[:b, :n], y[:b, :n]))
        return post, blr.predict_batch(post, X[0, :n], weights=np.ones((b, n)))

    use(11, 9)
    with compiled() as names:
        post, pred = use(7, 5)
    assert not names and pred.scale.shape == (7, 5)
    assert_matches(post[6], reference.fit(X[6, :5], y[6, :5], 0, 2, 0.5))
    np.testing.assert_allclose(pred.std[6], blr.predict(post[6], X[0, :5]).std)
