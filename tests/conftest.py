import os
from pathlib import Path

import jax
import pytest
from hypothesis import HealthCheck, settings

import jaxblr as blr

os.environ["MPLBACKEND"] = "agg"
# The workers already fill the cores, so compiling in parallel only adds overhead.
os.environ.setdefault("XLA_FLAGS", "--xla_cpu_parallel_codegen_split_count=1")
jax.config.update("jax_num_cpu_devices", 4)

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
def on_cpu():
    """For tests that count compilations: on a GPU, cutting off the padding compiles too."""
    with jax.default_device(jax.devices("cpu")[0]):
        yield


def pytest_runtest_setup(item):
    in_use = blr.backend() == "native" and jax.default_backend() == "cpu"
    if item.get_closest_marker("native") and not in_use:
        pytest.skip("the kernels are not in use")


def pytest_runtest_teardown():
    """Each compiled program maps memory, and XLA crashes at Linux's limit of 65,530 maps."""
    maps = Path("/proc/self/maps")
    if maps.exists() and maps.read_bytes().count(b"\n") > 40_000:
        jax.clear_caches()
