import gc
import os
from pathlib import Path

import jax
import numpy as np
import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=20,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("seeded")

# The suite's time is compilation. Skipping LLVM's optimiser cuts that to a third, and a warm cache
# makes a second run several times quicker again.
if not os.environ.get("EXPFAM_TEST_OPTIMISED"):
    flags = ["--xla_backend_optimization_level=0", "--xla_cpu_parallel_codegen_split_count=1"]
    if jax.__version_info__ < (0, 11):
        flags.append("--xla_cpu_use_fusion_emitters=false")
    os.environ["XLA_FLAGS"] = " ".join([*flags, os.environ.get("XLA_FLAGS", "")])
# A tenth of it went on searching JAX's caches for cycles, and on recording source lines.
gc.set_threshold(100_000, 50, 1000)
jax.config.update("jax_traceback_in_locations_limit", 0)
if not os.environ.get("CI"):
    jax.config.update("jax_compilation_cache_dir", str(Path(__file__).parents[1] / ".jax_cache"))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.05)


@pytest.fixture(scope="module", autouse=bool(os.environ.get("EXPFAM_TEST_OPTIMISED")))
def release_programs():
    """Each optimised program holds many memory maps, and XLA crashes at Linux's limit of 65,530."""
    yield
    jax.clear_caches()
    gc.collect()


@pytest.fixture(params=["float32", "float64"])
def dtype(request):
    """Run the test in each precision, with x64 on for float64 only."""
    with jax.enable_x64(request.param == "float64"):
        yield np.dtype(request.param)


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield
