"""What a new process finds: kernels that are missing or broken, and programs that were stored."""

import shutil
from importlib.machinery import EXTENSION_SUFFIXES
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

from benchmarks import reference

from ..problems import ordinary
from .test_native import python

NATIVE = pytest.param("native", marks=pytest.mark.native)
TOLD = "RuntimeWarning: jaxblr's native kernels cannot be used"
FITS = """
import sys, warnings, jax, numpy as np, unbuilt as blr
warnings.simplefilter("always")
fit = lambda X: blr.fit(X, 2 * X[:, 0], blr.Prior(), 1.0).mean
jax.export.export(jax.jit(fit))(np.ones((1, 1), "float32"))
jax.jit(fit).trace(np.ones((1, 1), "float32")).lower(lowering_platforms=("cuda",))
print(blr.backend(), "so far", file=sys.stderr)
with jax.default_device(jax.devices("cpu")[0]):
    print(fit(np.ones((1, 1))), fit(np.eye(1, 2)))
"""


@pytest.fixture
def unbuilt(tmp_path):
    """A copy of the package without kernels, under another name."""
    package = Path(find_spec("jaxblr").origin).parent
    shutil.copytree(package, tmp_path / "unbuilt", ignore=shutil.ignore_patterns("*.so", "*.pyd"))
    return tmp_path / "unbuilt"


@pytest.mark.slow
@pytest.mark.parametrize("broken", [False, True])
def test_only_the_first_fit_on_a_cpu_says_that_kernels_are_missing(unbuilt, broken):
    if broken:
        (unbuilt / "_backend" / f"kernels{EXTENSION_SUFFIXES[-1]}").write_text("no library")
    before, after = python(FITS, cwd=unbuilt.parent).split("jax so far")
    assert "[1.] [1. 0.]" in before and TOLD not in before and after.count(TOLD) == 1
    assert ("were not built" in after) != broken
    assert "pip install" in after and "JAXBLR_BACKEND=jax" in after


@pytest.mark.slow
def test_a_path_that_was_chosen_is_silent_or_an_error(unbuilt):
    # The variable is read at the first call, which may be long after the import.
    script = "import os, unbuilt as blr; os.environ['JAXBLR_BACKEND'] = '{}'; "
    script += "print(blr.fit([[1.0]], [2.0], blr.Prior(), 1.0).mean)"
    assert python(script.format("jax"), cwd=unbuilt.parent) == "[1.]\n"
    printed = python(script.format("native"), cwd=unbuilt.parent)
    assert "RuntimeError: jaxblr's native kernels cannot be used: they were not built" in printed


STORE = """
import pickle, jax, numpy as np, jaxblr as blr
from jax.experimental.serialize_executable import serialize
jax.config.update("jax_enable_x64", True)
jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_compilation_cache_dir", "cache")
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
jax.monitoring.register_event_listener(lambda event, **_: print(event))

def work(X, y):
    fit = lambda y: blr.fit(X, y, blr.Prior(), 0.5)
    slope = jax.grad(lambda y: fit(y).log_evidence)(y)
    return fit(y).mean, slope, blr.learn(X, y, integrate=False).sigma_y

data = np.load("data.npz").values()
program = jax.jit(work).lower(*data).compile()
np.savez("compiled.npz", *program(*data))
print("kernels" if 'custom_call_target="jaxblr' in program.as_text() else "plain")
"""
SERIALISE = 'open("program", "wb").write(pickle.dumps(serialize(program)))'
LOAD = """
import pickle, jax, numpy as np, jaxblr
from jax.experimental.serialize_executable import deserialize_and_load
jax.config.update("jax_enable_x64", True)
jax.config.update("jax_platforms", "cpu")
program = deserialize_and_load(*pickle.load(open("program", "rb")))
np.savez("loaded.npz", *program(*np.load("data.npz").values()))
"""


@pytest.mark.slow
@pytest.mark.parametrize("features", [3, 600])
@pytest.mark.parametrize("path", [NATIVE, "jax"])
def test_a_stored_executable_runs_in_a_new_process(path, features, tmp_path):
    X, y = ordinary(features + 50, features)
    np.savez(tmp_path / "data.npz", X, y)
    run = lambda script, path=path: python(script, cwd=tmp_path, JAXBLR_BACKEND=path)
    read = lambda name: list(np.load(tmp_path / name).values())

    printed = run(STORE + SERIALISE)
    assert ("kernels\n" if path == "native" else "plain\n") in printed, printed
    first = read("compiled.npz")
    assert_allclose(first[0], reference.fit(X, y, 0, 1, 0.5).mean, atol=1e-9)
    assert_allclose(first[1], -np.linalg.solve(X @ X.T + np.eye(len(X)) / 4, y), atol=1e-8)
    assert first[2] > 0

    assert "Traceback" not in (printed := run(LOAD)), printed
    (tmp_path / "compiled.npz").unlink()
    printed = run(STORE)
    assert "cache_hits" in printed and "cache_misses" not in printed
    np.testing.assert_equal([read("loaded.npz"), read("compiled.npz")], [first, first])
    if path == "native" and features == 3:
        assert "No FFI handler registered for jaxblr" in run(LOAD, "jax")
