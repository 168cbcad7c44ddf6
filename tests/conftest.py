import os

import jax
import pytest
from hypothesis import HealthCheck, settings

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
