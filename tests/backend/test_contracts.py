"""What JAX promises of any function: sharding, export, its guards, its cache and few programs."""

import os
import re
import subprocess
import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from numpy.testing import assert_allclose, assert_array_equal

import jaxblr as blr
from jaxblr._backend import library, padding

from ..compilations import compiled
from .public_calls import CALLS, QUICK, arguments, readings

pytestmark = pytest.mark.filterwarnings("ignore:IMPROPER")
slow = partial(pytest.param, marks=pytest.mark.slow)
COLLECTIVE = re.compile("all-gather|all-reduce|all-to-all|collective-permute")

rng = np.random.default_rng(0)
X, y = rng.normal(size=(16, 12, 3)).astype("f4"), rng.normal(size=(16, 12)).astype("f4")
MEANS = np.linalg.solve(X.mT @ X + np.eye(3), X.mT @ y[..., None])[..., 0]


def cases(without=(), quick=QUICK):
    return [name if name in quick else slow(name) for name in CALLS if name not in without]


def mean(X, y):
    return blr.fit(X, y, blr.Prior(), 1.0).mean


def mesh_of(*shape, kind=AxisType.Auto):
    names = ("a", "b")[: len(shape)]
    return jax.make_mesh(shape, names, (kind,) * len(shape), devices=jax.devices("cpu"))


def in_new_process(script, *args, **variables):
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "4", "JAX_PLATFORMS": "cpu"} | variables
    command = [sys.executable, "-c", script, *map(str, args)]
    root = Path(__file__).parents[2]
    done = subprocess.run(command, env=environment, cwd=root, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


SHARDED = """
import jax, numpy as np, jaxblr as blr
from tests.backend.test_contracts import COLLECTIVE, MEANS, X, mean, mesh_of, y

events = []
jax.monitoring.register_event_listener(lambda event, **_: events.append(event))
data = jax.device_put((X, y), jax.NamedSharding(mesh_of(4), jax.P("a")))
program = jax.jit(jax.vmap(mean)).lower(*data).compile()
np.testing.assert_allclose(program(*data), MEANS, atol=1e-6)
assert not COLLECTIVE.search(program.as_text())
print([sum(event.endswith(end) for event in events) for end in ("cache_hits", "cache_misses")])
"""


@pytest.mark.parametrize("path", [pytest.param("native", marks=pytest.mark.native), "jax"])
def test_the_older_partitioner_splits_a_batch_too(path):
    in_new_process(SHARDED, JAXBLR_BACKEND=path, JAX_USE_SHARDY_PARTITIONER="0")


@pytest.mark.parametrize(
    "path", [pytest.param("native", marks=[pytest.mark.native, pytest.mark.slow]), "jax"]
)
def test_a_second_process_finds_a_sharded_program_in_the_cache(path, tmp_path):
    cache = {"JAX_COMPILATION_CACHE_DIR": str(tmp_path), "JAXBLR_BACKEND": path}
    run = partial(in_new_process, SHARDED, JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS="0", **cache)
    assert (run(), run()) == ("[0, 1]\n", "[1, 0]\n")


@pytest.mark.parametrize("kind", [AxisType.Auto, slow(AxisType.Explicit)])
@pytest.mark.parametrize(
    "batch, spec",
    [
        ((16,), jax.P("b")),
        slow((16,), jax.P("a")),
        slow((16,), jax.P(("b", "a"))),
        slow((16,), jax.P()),
        ((4, 4), jax.P("b", "a")),
        slow((4, 4), jax.P(None, "a")),
        slow((4, 4), jax.P(("a", "b"))),
        slow((2, 8), jax.P(None, ("a", "b"))),
    ],
    ids=str,
)
def test_the_jax_path_splits_a_batch_as_its_data_are(batch, spec, kind):
    mesh, mapped = mesh_of(2, 2, kind=kind), mean
    for _ in batch:
        mapped = jax.vmap(mapped)
    sharding = NamedSharding(mesh, spec)
    data = jax.device_put((X.reshape(*batch, 12, 3), y.reshape(*batch, 12)), sharding)
    with jax.set_mesh(mesh), library.forced("jax"):
        program = jax.jit(mapped).lower(*data).compile()
        found = program(*data)
    assert not COLLECTIVE.search(program.as_text())
    assert found.sharding.is_equivalent_to(sharding, found.ndim)
    assert_allclose(np.asarray(found).reshape(16, 3), MEANS, atol=1e-6)


CHANGES = "constrained", "declared", "reshaped", "second axis", "square", "uneven", "rows"


@pytest.mark.slow
@pytest.mark.parametrize("change", CHANGES)
def test_the_jax_path_splits_a_batch_that_is_not_an_argument(change):
    mesh, each = mesh_of(2, 2), jax.vmap(mean)
    place = lambda *spec: NamedSharding(mesh, jax.P(*spec))
    constrain = lambda *data: jax.lax.with_sharding_constraint(data, place("b"))
    fold = lambda a: a.reshape(4, 4, *a.shape[1:])
    scaled = lambda X, y: jax.vmap(lambda factor: each(X, factor * y) / factor)(np.arange(1.0, 17))
    function, data, sharding = {
        "declared": (each, (X, y), place("b")),
        "square": (scaled, (X, y), place("a")),
        "constrained": (lambda *data: each(*constrain(*data)), (X, y), place()),
        "reshaped": (lambda X, y: jax.vmap(each)(fold(X), fold(y)), (X, y), place(("a", "b"))),
        "second axis": (jax.vmap(mean, 1), (X.swapaxes(0, 1), y.T), place(None, "b")),
        "uneven": (lambda X, y: each(X[:15], y[:15]), (X, y), place("a")),
        "rows": (each, (X, y), place(None, "a")),
    }[change]
    data = data if change == "declared" else jax.device_put(data, sharding)
    with library.forced("jax"):
        program = jax.jit(function, in_shardings=sharding).lower(*data).compile()
    found = np.asarray(program(*data)).reshape(-1, 3)[-16:]
    assert_allclose(found, MEANS[: len(found)], atol=1e-6)
    assert change in ("uneven", "rows") or not COLLECTIVE.search(program.as_text())


@pytest.mark.parametrize("platforms", [("cpu", "cuda"), slow(("cpu", "cuda", "rocm"))], ids=str)
@pytest.mark.parametrize("sharded", [False, slow(True)])
def test_one_export_serves_several_platforms(platforms, sharded, on_cpu):
    data = jax.device_put((X, y), NamedSharding(mesh_of(4), jax.P("a")) if sharded else None)
    exported = jax.export.export(jax.jit(jax.vmap(mean)), platforms=platforms)(*data)
    assert_allclose(exported.call(*data), MEANS, atol=1e-6)
    if sharded:
        with library.forced("jax"):
            both = jax.jit(lambda *data: exported.call(*data) + jax.vmap(mean)(*data))
            assert_allclose(both(*data), 2 * MEANS, atol=2e-6)


@pytest.mark.slow
def test_an_export_may_have_symbolic_shapes_beside_a_fit(on_cpu):
    rows = jax.ShapeDtypeStruct(jax.export.symbolic_shape("m, 3"), "f4")
    predict = jax.jit(lambda X, y, new: new @ mean(X, y))
    exported = jax.export.export(predict)(X[0], y[0], rows)
    assert_allclose(exported.call(X[0], y[0], X[1]), X[1] @ MEANS[0], atol=1e-6)


ON_THE_HOST = "fit_batch", "learn_batch", "predict_batch", "summarize_stream"
DESERIALISE = """
import sys, jax, numpy as np, jaxblr as blr
from tests.backend.public_calls import CALLS, arguments

a = arguments()
make, keep = (jax.export.deserialize(open(path, "rb").read()) for path in sys.argv[2:])
found, expected = keep.call(make.call(vars(a))), CALLS[sys.argv[1]](a)
assert jax.tree.structure(found) == jax.tree.structure(expected)
print(repr(found))
for name in "mean", "std", "count", "log_evidence", "sigma_y":
    if not isinstance(expected, jax.Array) and hasattr(expected, name):
        np.testing.assert_allclose(getattr(found, name), getattr(expected, name), 1e-3, 1e-4)
"""


@pytest.mark.parametrize("name", ["student", *map(slow, ["learn", "rolling", "correlated loo"])])
def test_an_export_that_gives_or_takes_a_result_runs_in_a_new_process(name, tmp_path):
    pytest.importorskip("flatbuffers")
    export = lambda f, *args: jax.export.export(jax.jit(f), platforms=["cpu", "cuda"])(*args)
    call, arrays = lambda arrays: CALLS[name](SimpleNamespace(**arrays)), vars(arguments())
    exports = export(call, arrays), export(lambda result: result, jax.eval_shape(call, arrays))
    for path, exported in zip("ab", exports):
        (tmp_path / path).write_bytes(exported.serialize())
    assert in_new_process(DESERIALISE, name, tmp_path / "a", tmp_path / "b").strip()


@pytest.mark.parametrize("name", cases())
def test_every_result_can_be_serialised(name):
    pytest.importorskip("flatbuffers")
    result = CALLS[name](arguments())
    exported = jax.export.export(jax.jit(lambda result: result))(result)
    twin = jax.export.deserialize(exported.serialize()).call(result)
    assert jax.tree.structure(twin) == jax.tree.structure(result)
    jax.tree.map(assert_array_equal, twin, result)


@pytest.mark.slow
def test_an_export_for_several_platforms_has_a_gradient(on_cpu):
    pytest.importorskip("flatbuffers")
    total = lambda X, y: mean(X, y).sum()
    exported = jax.export.export(jax.jit(total), platforms=["cpu", "cuda"])(X[0], y[0])
    call = jax.export.deserialize(exported.serialize(vjp_order=1)).call
    expected = X[0] @ np.linalg.solve(X[0].T @ X[0] + np.eye(3), np.ones(3))
    assert_allclose(jax.grad(call, 1)(X[0], y[0]), expected, atol=1e-6)


def cheap(name, calls):
    """In the quick tests, without the readings that have no kernel."""
    dear = ("entropy", "log_prob", "cdf") if name in QUICK else ()
    return {key: call for key, call in calls.items() if not key.endswith(dear)}


@pytest.mark.parametrize("name", cases())
def test_no_guard_objects_to_valid_input(name):
    a = arguments()
    with jax.transfer_guard("disallow"), jax.debug_nans(), jax.debug_infs():
        result = CALLS[name](a)
        for read in cheap(name, readings(result)).values():
            read()
    jax.tree.map(assert_array_equal, result, CALLS[name](a))


def test_the_guards_still_object_to_what_the_caller_does():
    a, prior = arguments(), blr.Prior(0, np.inf)
    refused = partial(pytest.raises, jax.errors.JaxRuntimeError, match="Disallowed host-to-device")
    with jax.transfer_guard("disallow"):
        with refused():
            blr.fit(X[0], y[0], prior, 1.0)
        with refused():
            blr.summarize_stream((a.X, a.y + y[0, 0]) for _ in range(2))
    with jax.transfer_guard("disallow_explicit"), refused():
        blr.fit(a.X, a.y, prior, 1.0)
    with jax.debug_nans():
        with pytest.raises(ValueError, match="y is NaN or infinite at index 1"):
            blr.fit(a.X, a.holed, prior, 1.0)
        with pytest.raises(FloatingPointError, match=r"Posterior\.mean"):
            _ = blr.init(3, prior, 1.0).mean
        with pytest.raises(FloatingPointError):
            jax.vmap(mean, (None, 0))(a.X, np.full((2, 21), np.nan, "f4"))


# The length is part of the result's own shape in a way that padding cannot hide, or it is traced.
UNPADDED = "vmap", "grad", "learn grad", "predict grad", "wide", "learn wide", "sample_predictive"


@pytest.mark.parametrize("name", cases(UNPADDED))
def test_other_lengths_of_committed_arrays_compile_nothing(name):
    device = jax.devices("cpu")[1]

    def use(a):
        result = CALLS[name](a)
        if name == "predict_batch" or isinstance(result, blr.RollingFit):  # a batch of each length
            return result
        return result, [read() for read in cheap(name, readings(result)).values()]

    first, *others = (arguments(n, device) for n in (21, 17, 22, 31))
    use(first)
    with compiled() as programs:
        results = [use(a) for a in others]
    assert programs == []
    if name not in ON_THE_HOST and not name.startswith("from_"):
        arrays = [a for a in jax.tree.leaves(results) if isinstance(a, jax.Array)]
        assert all(a.committed and a.devices() == {device} for a in arrays)
    jax.tree.map(assert_array_equal, CALLS[name](first), CALLS[name](arguments(21)))


@pytest.mark.slow
def test_padding_leaves_joint_predictions_as_they_are():
    a = arguments()
    read = lambda pred: (pred.cov, pred.log_prob(pred.mean + 1))
    for name in "correlated predict", "correlated loo", "one row":
        pred = CALLS[name](a)
        jax.tree.map(partial(assert_allclose, rtol=1e-6), read(pred), jax.jit(read)(pred))


def test_an_accelerator_compiles_its_padding_only_for_a_length_that_repays_it(monkeypatch):
    monkeypatch.setattr(padding, "_HOST", "none")
    device, column = jax.devices("cpu")[1], np.arange(40, dtype="f4")

    def there_and_back(n):
        longer = padding.resized(jax.device_put(column[:n], device), 64, fill=1)
        assert_array_equal(longer, np.r_[column[:n], np.ones(64 - n)])
        back = padding.resized(longer, n)
        assert_array_equal(back, column[:n])
        assert longer.devices() == back.devices() == {device} and back.committed

    with compiled() as programs:
        for n in range(30, 40):
            there_and_back(n)
        assert programs == []
        for _ in range(200):
            there_and_back(33)
        assert len(programs) == 2
