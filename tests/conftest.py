import gc
import os
from pathlib import Path

# The workers already fill the cores, and idle BLAS threads spin. NumPy reads this on import.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import jax
import pytest
from hypothesis import HealthCheck, settings

import jaxblr as blr

os.environ["MPLBACKEND"] = "agg"
jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_traceback_in_locations_limit", 1)
gc.set_threshold(100_000)  # tracing makes many objects, and few cycles


def xla_flags(quick):
    """With the first of these flags, XLA reads the variable again for each program."""
    flags = ["--xla_flags_reset=true", "--xla_cpu_parallel_codegen_split_count=1"]
    flags += [f"--xla_backend_optimization_level={0 if quick else 3}"]
    if jax.__version_info__ < (0, 11):  # this still has an older emitter, which is far quicker
        flags += [f"--xla_cpu_use_fusion_emitters={'false' if quick else 'true'}"]
    return " ".join(flags)


# Most programs here run once, so their machine code is generated quickly. XLA still rewrites and
# fuses them as usual. Setting XLA_FLAGS, even to nothing, turns this off.
os.environ.setdefault("XLA_FLAGS", xla_flags(quick=True))

settings.register_profile(
    "quick",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=60,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


@pytest.fixture
def optimised(monkeypatch):
    """Compile new programs as for a user: for tests of rounding or of XLA, and for long loops."""
    if os.environ["XLA_FLAGS"] == xla_flags(quick=True):
        monkeypatch.setenv("XLA_FLAGS", xla_flags(quick=False))


@pytest.fixture
def on_cpu():
    """For tests that count compilations: a GPU compiles the padding of frequent shapes too."""
    with jax.default_device(jax.devices("cpu")[0]):
        yield


def pytest_runtest_setup(item):
    in_use = blr.backend() == "native" and jax.default_backend() == "cpu"
    if item.get_closest_marker("native") and not in_use:
        pytest.skip("the kernels are not in use")


memory_limit = 3e9


def pytest_runtest_makereport(call):
    """Compiled programs fill the memory, and XLA crashes at Linux's limit of 65,530 maps."""
    global memory_limit
    process = Path("/proc/self")
    if call.duration < 0.2 or not process.exists():  # so short a test has compiled little
        return
    resident = int((process / "statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    if resident > memory_limit or (process / "maps").read_bytes().count(b"\n") > 40_000:
        jax.clear_caches()
        gc.collect()
        memory_limit = max(memory_limit, resident + 3e8)  # what is freed is reused, not returned
