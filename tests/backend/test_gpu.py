"""The code that only a GPU runs. These tests need neither a card nor the kernels."""

import re
from unittest.mock import Mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxblr as blr
from jaxblr._backend import library, schedule
from jaxblr._base.rows import Rows
from jaxblr._linalg import gram
from jaxblr._model import accuracy, rotation

from ..problems import ordinary
from .test_paths import (
    FAULTS,
    assert_same,
    fitted,
    known_noise,
    member,
    program,
    summarized,
    updated,
)


@pytest.mark.parametrize(
    "n, d", [(2, 3), (3, 3), (31, 7), (128, 3), (129, 3), (30, 11), (1001, 11)]
)
@pytest.mark.parametrize("cpu", [False, True])
def test_the_gram_matrix_of_each_device(x64, monkeypatch, n, d, cpu):
    monkeypatch.setattr(gram, "_GPU_BLOCK", 2**12)
    monkeypatch.setattr(gram, "_PIECE_ROWS", 100)
    (X, Y), weights = ordinary(n, d, (2,)), np.resize([0, 2, 0.5], n)
    X[0] = np.nan
    with schedule.for_cpu(cpu):
        found = jax.jit(lambda rows: gram.gram(rows))(Rows(X, Y, weights))
    X, Y, weights = X[1:], Y[1:], weights[1:]
    for a, b in zip(found, (X.T * weights @ X, X.T * weights @ Y, weights @ Y**2), strict=True):
        assert_allclose(a, b, 1e-12)


@pytest.mark.parametrize(
    "axes", [(0, 0, 0), (0, None, None), (None, 0, None), (None, 0, 0)], ids=str
)
def test_a_gpu_widens_a_share_of_a_batch_at_a_time(x64, monkeypatch, axes):
    monkeypatch.setattr(gram, "_BLOCK", 2**8)
    X, Y = ordinary(51, 11, (2,), batch=(7,), dtype="float32")
    rows = [a if axis == 0 else a[0] for a, axis in zip((X, Y, abs(Y[..., 0])), axes)]
    shared = axes == (None, 0, None)
    results = []
    for cpu in True, False:
        batch = jax.vmap(lambda *a: gram.gram(Rows(*a)), axes, (None if shared else 0, 0, 0))
        with schedule.for_cpu(cpu):
            results.append(jax.jit(batch)(*rows))
    for a, b in zip(*results):
        assert_allclose(a, b, 1e-12, 1e-12)


def test_a_platform_without_float64_is_refused():
    work = jax.jit(lambda X, y: blr.fit(X, y, blr.Prior(), 1.0).mean)
    with pytest.raises(NotImplementedError, match=r"float64.*'tpu'"):
        jax.export.export(work, platforms=["tpu"])(*ordinary(12, 3, dtype="float32"))


def test_a_gpu_gets_no_loop_of_svds(x64):
    work = jax.jit(jax.vmap(lambda X, y: blr.learn(X, y).posterior.mean))
    text = work.trace(*ordinary(50, 40, batch=(3,))).lower(lowering_platforms=("cuda",)).as_text()
    assert "gesvd" not in text and "svd" not in "".join(re.findall(r"custom_call @\w+", text))
    A = ordinary(35, 41)[0]
    A[-1] = A[0]
    norms = np.linalg.norm(A[:, :40], axis=0)
    sizes = [
        np.sort(np.linalg.norm(f(A, norms)[0], axis=1))
        for f in (rotation._by_jacobi, rotation._by_svd)
    ]
    assert_allclose(*sizes, atol=1e-8)


@pytest.mark.parametrize(
    "route, dtype, shape, full",
    [
        (known_noise, "float32", (12, 2, 1), False),
        pytest.param(fitted, "float64", (25, 3, 2), True, marks=pytest.mark.slow),
        pytest.param(summarized, "float32", (30, 4, 2), False, marks=pytest.mark.slow),
        pytest.param(updated, "float64", (24, 3, 1), False, marks=pytest.mark.slow),
    ],
)
def test_the_unrolled_arithmetic_of_a_gpu(route, dtype, shape, full, monkeypatch):
    members = [member(i, fault, *shape, full) for i, fault in enumerate(FAULTS * 3)]
    batch = [np.stack(a).astype(bool if i == 3 else dtype) for i, a in enumerate(zip(*members))]
    run, unrolled = schedule.run, Mock(wraps=schedule.unrolled)
    # Doubtful members get zeros, so that redoing them cannot hide a fault of the first route.
    blank = lambda _, results, doubtful, most: [jnp.where(doubtful, 0, r.T).T for r in results]
    monkeypatch.setattr(schedule, "_redo", blank)
    monkeypatch.setattr(schedule, "unrolled", unrolled)
    monkeypatch.setattr(schedule, "run", lambda *a, **k: run(*a, **k | {"cpu": False}))
    results = []
    for least in 1024, 2:
        monkeypatch.setattr(schedule, "_LEAST_UNROLLED", least)
        with jax.enable_x64(dtype == "float64"), library.forced("jax"):
            post = jax.jit(jax.vmap(lambda *arguments: route(*arguments)))(*batch)
            results.append(jax.device_get((post.status, post.log_evidence, post.mean)))
        assert unrolled.called == (least == 2)
    assert np.count_nonzero(np.nan_to_num(results[0][1])) >= 5
    for a, b in zip(*results):
        np.testing.assert_allclose(a, b, *[1e-5 if dtype == "float32" else 1e-8] * 2)


@pytest.mark.parametrize(
    "route, shape, full, cpu",
    [
        (known_noise, (12, 2, 1), False, False),
        pytest.param(fitted, (25, 9, 2), True, True, marks=pytest.mark.slow),
        pytest.param(updated, (24, 3, 1), False, True, marks=pytest.mark.slow),
    ],
)
def test_the_squared_rule_of_a_derivative(x64, route, shape, full, cpu, monkeypatch):
    """Wherever it is trusted it equals the careful rule, also entry by entry as on a GPU."""
    members = [member(i, fault, *shape, full) for i, fault in enumerate(FAULTS * 3)]
    batch = [np.stack(a) for a in zip(*members)]
    batch[5][len(FAULTS) :] /= 1e6 if full else 1e3  # the rule is not trusted under a vague prior

    def loss(*arguments):
        post = route(*arguments)
        return post.log_evidence + jnp.sin(post.mean).sum() + post.scale.sum()

    def gradients(bound):
        monkeypatch.setattr(accuracy, "MOST_SQUARED", bound)
        with library.forced("jax"):
            found = jax.jit(jax.vmap(jax.grad(lambda *a: loss(*a), (0, 1, 2, 4, 5, 6))))(*batch)
        return [np.reshape(a, (len(members), -1)) for a in found]

    run = schedule.run
    monkeypatch.setattr(schedule, "run", lambda *a, **k: run(*a, **k | {"cpu": cpu}))
    monkeypatch.setattr(schedule, "_LEAST_UNROLLED", 2)
    default, careful = gradients(accuracy.MOST_SQUARED), gradients(0)
    for a, b in zip(default, careful):
        np.testing.assert_array_equal(np.isnan(a), np.isnan(b))
        assert not (abs(a - b) > 1e-7 * (1e-3 + abs(np.nan_to_num(b)).max(1)[:, None])).any()
    # Their last bits differ where the squared rule was taken.
    assert 4 <= (abs(default[0] - careful[0]) > 0).any(1).sum() < len(members)


@pytest.mark.skipif(jax.default_backend() == "cpu", reason="there is no GPU")
@pytest.mark.parametrize("route, shape", [(known_noise, (12, 2, 1)), (updated, (24, 9, 2))])
def test_a_gpu_agrees_with_the_cpu(route, shape):
    """The batch is large enough to be computed entry by entry."""
    members = [member(i, fault, *shape, False) for i, fault in enumerate(FAULTS * 110)]
    batch = [np.stack(a).astype(bool if i == 3 else "f4") for i, a in enumerate(zip(*members))]
    with jax.default_device(jax.devices("cpu")[0]):
        expected = jax.device_get(program(route)(*batch))
    assert_same(program(route)(*batch), expected, 1e-4)
