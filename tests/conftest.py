import gc
import os
import tempfile
from pathlib import Path

import jax
import numpy as np
import pytest
from hypothesis import HealthCheck, settings

from expfam_jax._core import store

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
    flags = [
        "--xla_backend_optimization_level=0",
        "--xla_cpu_parallel_codegen_split_count=1",
        "--xla_backend_extra_options=xla_cpu_disable_tiled_emitter=true",
    ]
    if jax.__version_info__ < (0, 11):
        flags.append("--xla_cpu_use_fusion_emitters=false")
    os.environ["XLA_FLAGS"] = " ".join([*flags, os.environ.get("XLA_FLAGS", "")])
# A tenth of it went on searching JAX's caches for cycles, and on recording source lines.
gc.set_threshold(100_000, 50, 1000)
jax.config.update("jax_traceback_in_locations_limit", 0)
# Workers and child processes share programs, as do runs that name one `EXPFAM_TEST_PROGRAMS`.
if "PYTEST_XDIST_WORKER" not in os.environ:
    _programs = tempfile.TemporaryDirectory()
    os.environ["EXPFAM_JAX_CACHE"] = os.environ.get("EXPFAM_TEST_PROGRAMS", _programs.name)
    # Idle threads of BLAS spin, on the cores that other workers need.
    os.environ |= {"OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"}
jax.config.update("jax_compilation_cache_dir", str(Path(__file__).parents[1] / ".jax_cache"))
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
# The suite's programs would crowd each other out of a user's 256 MiB, and be compiled again.
store._MOST_BYTES = 2**33

# These compile for long, so `make test` leaves them to `make test-long`.
LONG = """
    core/test_store devices/test_default_device devices/test_gpu devices/test_sharding
    estimators/test_glm families/conjugacy/test_messages families/scalar/test_censored_errors
    families/scalar/test_quadrature families/scalar/test_tails
    families/scalar/test_truncated_accuracy families/scalar/test_truncated_and_censored
    families/structured/test_chain families/structured/test_spins families/test_as_given
    families/test_bad_input maxent/areas/test_allocate maxent/dual/test_many
    maxent/survey/test_stated_against_r maxent/table/test_fit_table maxent/test_log_prior
    maxent/test_transforms models/glm/test_effects models/glm/test_formulas models/glm/test_lasso
    models/glm/test_links_and_errors models/glm/test_many_levels models/glm/test_verdicts
    models/glm/test_weight_kinds models/test_crf models/test_gaussian_process_loops
    models/test_gaussian_process_transforms models/test_hmm models/test_inducing
    models/test_latent_data models/test_spins models/test_stored_precision optimize/test_natural
    rows/test_rows rows/test_stages stored/test_load test_outcomes test_padding
"""


def pytest_collection_modifyitems(items):
    files = {Path(__file__).parent / f"{name}.py" for name in LONG.split()}
    for item in items:
        if item.path in files:
            item.add_marker(pytest.mark.long)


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
