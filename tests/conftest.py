import gc
import os
import tempfile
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
# A run's workers and child processes share programs, but leave the user's own folder alone.
if "PYTEST_XDIST_WORKER" not in os.environ:
    _programs = tempfile.TemporaryDirectory()
    os.environ["EXPFAM_JAX_CACHE"] = _programs.name


@pytest.fixture
def patch_traced(monkeypatch):
    """`monkeypatch.setattr` for what a compiled function reads, which is no part of its key."""
    monkeypatch.setenv("EXPFAM_JAX_CACHE", "off")
    jax.clear_caches()
    yield monkeypatch.setattr
    jax.clear_caches()


@pytest.fixture(params=["float32", "float64"])
def dtype(request):
    """Run the test in each precision, with x64 on for float64 only."""
    with jax.enable_x64(request.param == "float64"):
        yield np.dtype(request.param)


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield
