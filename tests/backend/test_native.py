"""How the native kernels sit in JAX: the choice of path, export, sharding, threads and limits."""

import itertools
import os
import re
import subprocess
import sys
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from numpy.testing import assert_allclose

import jaxblr as blr
from benchmarks import reference
from jaxblr._backend import Kernel, Operation, library, run
from jaxblr._model import accuracy, reduction

from ..problems import assert_matches, ordinary

pytestmark = pytest.mark.native

X, y = ordinary(12, 3, batch=(16,), dtype=np.float32)


def fit(X, y, sigma=0.5):
    return blr.fit(X, y, blr.Prior(), sigma)


def python(script, *arguments, cwd=None, **environment):
    """Run a script in a fresh process, and return all that it printed."""
    environment = {k: v for k, v in os.environ.items() if k != "JAXBLR_BACKEND"} | environment
    command = [sys.executable, "-c", script, *arguments]
    done = subprocess.run(
        command, capture_output=True, text=True, timeout=300, cwd=cwd, env=environment
    )
    assert done.returncode >= 0, f"killed by signal {-done.returncode}: {done.stderr}"
    return done.stdout + done.stderr


def kernels(function, *args):
    return re.findall(r'kernel = "(\w+)"', jax.jit(function).lower(*args).as_text())


def test_every_transformation_gets_the_kernels():
    step = lambda post, rows: (blr.update(post, *rows), None)
    assert kernels(jax.vmap(fit), X, y) == ["condition"]
    assert kernels(lambda: jax.lax.scan(step, fit(X[0], y[0]), (X, y))) == ["condition"] * 2
    evidence = lambda X, y: fit(X, y).log_evidence
    assert "condition_pullback" in kernels(jax.vmap(jax.grad(evidence)), X, y)
    with library.forced("jax"):
        assert not kernels(jax.vmap(fit), X, y) and blr.backend() == "jax"


def test_constants_are_found_by_name():
    def halved(constants):
        kernel = lambda *_, **__: Kernel("discount", constants)
        operation = Operation(reduction._discount, reduction._DISCOUNT.declare, kernel)
        return run(operation, blr.summarize(X[0], y[0]), jnp.float32(0.5), dtype=jnp.float32)

    limits = accuracy.limits(jnp.float32, 1)._asdict()
    reordered = {"unused": (1, 2, 3), **dict(reversed(limits.items()))}
    assert halved(reordered).status == blr.Status.OK
    assert halved(reordered | {"largest": 0.1}).status == blr.Status.ILL_CONDITIONED
    del limits["largest"]
    with pytest.raises(jax.errors.JaxRuntimeError, match="from another version"):
        jax.block_until_ready(halved(limits))


def test_an_exported_program_needs_no_kernels():
    exported = jax.export.export(jax.jit(lambda X, y: fit(X, y).mean))(X[0], y[0])
    assert "@jaxblr" not in exported.mlir_module()
    assert_allclose(exported.call(X[0], y[0]), fit(X[0], y[0]).mean, rtol=1e-6)


def of_a_fit(X, y, shared):
    post, other = fit(X, y), fit(shared, y)
    slope = jax.grad(lambda X: fit(X, y).log_evidence)(X)
    return post.mean, other.std, slope, blr.predict(post, shared).std


def of_learning(X, y, shared):
    return blr.learn(X, y).sigma_y, blr.learn(shared, y).log_evidence


def slope_of_learning(X, y, shared):
    return jax.value_and_grad(lambda y: blr.learn(X, y).sigma_y)(y)


MESHES = list(itertools.product([AxisType.Auto, AxisType.Explicit], [(4,), (2, 2)]))
slow = partial(pytest.param, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("kind", "shape", "work", "path"),
    [
        *((*mesh, work, None) for mesh in MESHES for work in (of_a_fit, of_learning)),
        slow(*MESHES[1], of_a_fit, "jax"),
        slow(*MESHES[2], of_a_fit, "jax"),
        slow(*MESHES[0], slope_of_learning, "jax"),
        slow(*MESHES[3], slope_of_learning, None),
    ],
)
def test_a_sharded_batch_stays_where_it_is(kind, shape, work, path):
    mesh = jax.make_mesh(shape, ("a", "b")[: len(shape)], (kind,) * len(shape))
    mapped = jax.vmap(work, (0, 0, None))
    expected = jax.jit(mapped)(X, y, X[0])
    data = X, y
    if len(shape) == 2:
        mapped, data = jax.vmap(mapped, (0, 0, None)), (X.reshape(4, 4, 12, 3), y.reshape(4, 4, 12))
    with jax.set_mesh(mesh), library.forced(path):
        data = jax.device_put(data, NamedSharding(mesh, jax.P(*mesh.axis_names)))
        program = jax.jit(mapped).lower(*data, X[0]).compile()
        found = program(*data, X[0])
    assert not re.search("all-gather|all-reduce|all-to-all|collective-permute", program.as_text())
    assert path is None or 'custom_call_target="jaxblr' not in program.as_text()
    for a, b in zip(found, expected):
        assert not a.sharding.is_fully_replicated
        assert_allclose(np.reshape(np.asarray(a), b.shape), b, rtol=1e-5, atol=1e-6)


def test_a_sharded_batch_that_was_reshaped_is_still_right():
    mesh = jax.make_mesh((4,), ("a",), (AxisType.Auto,))
    mapped = jax.vmap(jax.vmap(lambda X, y: blr.loo(fit(X, y), X, y).mean))
    work = jax.jit(lambda X, y: mapped(X.reshape(2, 8, 12, 3), y.reshape(2, 8, 12)))
    found = work(*jax.device_put((X, y), NamedSharding(mesh, jax.P("a"))))
    assert_allclose(found, work(X, y), atol=1e-5)


@pytest.mark.parametrize("shape", [(100_000, 32, 4), (2000, 256, 32), (1, 1_000_000, 32)], ids=str)
@pytest.mark.parametrize("shared", [False, True])
def test_nothing_is_copied(shape, shared):
    X, y = (jax.ShapeDtypeStruct(s, np.float32) for s in (shape[shared:], shape[:2]))
    masked = lambda X, y, mask: blr.fit(X, y, blr.Prior(), 1.0, mask=mask)
    mapped = jax.jit(jax.vmap(masked, (None if shared else 0, 0, 0)))
    memory = mapped.lower(X, y, jax.ShapeDtypeStruct(shape[:2], bool)).compile().memory_analysis()
    assert memory.temp_size_in_bytes < memory.argument_size_in_bytes / 100


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "int8", "uint16", "int32", "bool"])
def test_every_dtype_is_read_by_value(dtype):
    rows = jnp.asarray(abs(X) * 9 - 3 * (dtype != "uint16")).astype(dtype)
    rows = rows.at[:, 0, 0].set(jnp.asarray(3e-6).astype(dtype))  # subnormal in float16
    posts = jax.jit(jax.vmap(fit))(rows, rows[..., 0])
    truth = reference.fit(np.asarray(rows[9], float), np.asarray(rows[9, :, 0], float), 0, 1, 0.5)
    for post in posts[9], fit(rows[9], rows[9, :, 0]):
        assert_matches(post, truth, 1e-5)


def test_an_update_leaves_its_argument_alone():
    post = fit(X[0], y[0])
    before = jax.tree.map(np.array, post)
    both = jax.jit(lambda post: (blr.update(post, X[1], y[1]), blr.update(post, X[2], y[2])))(post)
    jax.tree.map(np.testing.assert_array_equal, post, before)
    assert_matches(
        both[1], reference.fit(X[[0, 2]].reshape(-1, 3), y[[0, 2]].ravel(), 0, 1, 0.5), 1e-5
    )


def test_any_number_of_threads_gives_the_same_bits():
    script = """
import hashlib, os, jax, numpy as np, jaxblr as blr
jax.config.update("jax_enable_x64", True)
rng, digest = np.random.default_rng(0), hashlib.sha256()
for shape in (3001, 20, 3), (70, 300, 33), (2, 90_000, 12):
    X, y = rng.normal(size=shape), rng.normal(size=shape[:2])
    X[::2, :, 0] = X[::2, :, 1] + 1e-5 * X[::2, :, 0]
    def work(X, y):
        fit = lambda X: blr.fit(X, y, blr.Prior(0.1, 1e4), 0.5)
        groups = blr.summarize_groups(X, y, np.arange(len(y)) % 9 // 4, 3)
        return fit(X), blr.predict(fit(X), X), groups, jax.grad(lambda X: fit(X).log_evidence)(X)
    for a in jax.tree.leaves(jax.jit(jax.vmap(work))(X, y)):
        digest.update(np.asarray(a).tobytes())
names = [open(f"/proc/self/task/{t}/comm").read() for t in os.listdir("/proc/self/task")]
print(digest.hexdigest(), sum("XLAEigen" in name for name in names))
"""
    (one, few), (other, many) = (python(script, NPROC=n).split() for n in ("1", "5"))
    assert one == other and int(few) < int(many)


def test_many_calls_at_once_do_not_deadlock():
    """Each call runs on a thread of XLA's pool, and would wait for ever for another one."""
    script = """
import jax, jax.numpy as jnp, numpy as np, jaxblr as blr
jax.config.update("jax_num_cpu_devices", 4)
X = np.random.default_rng(0).normal(size=(4000, 32, 4)).astype("float32")
fit = jax.vmap(lambda X: blr.fit(X, X[:, 0], blr.Prior(), 1.0).log_evidence)
twelve = jax.jit(lambda X: [fit(jnp.sin(X * (i + 1))) for i in range(12)])
copies = [jax.device_put(X, device) for device in jax.devices()]
for _ in range(5):
    jax.block_until_ready([twelve(X) for X in copies])
print("finished")
"""
    assert "finished" in python(script)


@pytest.mark.slow
def test_too_little_memory_is_an_error():
    script = """
import os, resource, numpy as np, jaxblr as blr
blr.fit(np.ones((2, 700)), np.ones(2), blr.Prior(), 1.0)
used = int(open("/proc/self/statm").read().split()[0]) * os.sysconf("SC_PAGE_SIZE")
resource.setrlimit(resource.RLIMIT_AS, (used + 2**31 - 2**28,) * 2)
try:
    blr.init(16_384, blr.Prior(), 1.0)
except Exception as error:
    print(error)
print("then", blr.fit([[1.0]], [2.0], blr.Prior(), 1.0).mean)
"""
    printed = python(script)
    assert "jaxblr ran out of memory" in printed and "then [1.]" in printed


@pytest.mark.slow
def test_more_than_two_to_the_31_entries(optimised):
    @jax.jit
    def last(value):
        X = jnp.ones((2**20 + 9, 2**9, 4), "int8").at[-1].set(value)
        return jax.vmap(lambda X: fit(X, np.ones(2**9, "float32")).mean)(X)[-1]

    truth = reference.fit(np.full((2**9, 4), 3), np.ones(2**9), 0, 1, 0.5)
    assert_allclose(last(jnp.int8(3)), truth.mean, rtol=1e-5)


ASK = "import jaxblr as blr; print(blr.backend(), 'is used')"


def test_the_environment_chooses_the_path():
    assert "jax is used" in python(ASK, JAXBLR_BACKEND="jax")
    assert 'must be "native" or "jax"' in python(ASK, JAXBLR_BACKEND="c++")


def test_kernels_for_a_newer_jaxlib_are_not_used():
    older = f"import jax, jaxlib; jaxlib.__version__ = '0.9.0'; {ASK}"
    printed = python(f"{older}; blr.fit([[1.0]], [2.0], blr.Prior(), 1.0)")
    assert "jax is used" in printed and "RuntimeWarning" in printed and "0.9.0" in printed


@pytest.mark.parametrize("path", [None, pytest.param("jax", marks=pytest.mark.slow)])
def test_new_lengths_share_compiled_programs(path, caplog):
    X, y = ordinary(250, 3)

    def work(n):
        post = blr.update(blr.learn(X[:n], y[:n]).posterior, X[:n], y[:n])
        pred = blr.predict(blr.fit(X[:n], y[:n], blr.Prior(), 1.0, noise_dof=3), X[:n])
        groups = blr.summarize_groups(X[:n], y[:n], np.arange(n) // 2, n)
        held_out = blr.loo(post, X[:n], y[:n]).std
        return pred.std, *pred.interval(), pred.log_prob(y[:n]), groups.count, held_out

    with library.forced(path):
        work(130)
        with jax.log_compiles():
            assert all(len(a) == n for n in (131, 200, 250) for a in work(n))
    assert not [record.message[:70] for record in caplog.records]
