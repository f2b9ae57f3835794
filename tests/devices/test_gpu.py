"""Each hot path follows the default device, and lowers for a GPU."""

import os
import re
import subprocess
import sys
import types
from pathlib import Path

import jax
import numpy as np
import pytest

from expfam_jax import families, kernels, maxent, models
from expfam_jax._core import compiling, devices
from expfam_jax._rows import staged, streamed

KEY = np.zeros(2, np.uint32)

# Each takes x of shape (rows, 50) and y of shape (rows,).
PATHS = {
    "solve": lambda x, y: maxent.solve(x, x[0], prior=y),
    "glm": lambda x, y: models.glm("poisson", x, y),
    "fit": lambda x, y: (families.MultivariateNormal.fit(x[:, :4]), families.Gamma.fit(y)),
    "log_prob": lambda x, y: families.Dirichlet(x[0]).log_prob(x),
    "sample": lambda x, y: families.Gamma(y, 1.0).sample(KEY),
    "gram": lambda x, y: kernels.gram(kernels.RBF(), x[:20_000]),
    "matvec": lambda x, y: kernels.matvec(kernels.Matern32(), x, y),
    "matvec in three dimensions": lambda x, y: kernels.matvec(kernels.RBF(), x[:, :3], y),
    "ridge": lambda x, y: models.kernel_ridge(kernels.RBF(), x[:9000], y[:9000]),
}


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    """Take the branches of a GPU."""
    monkeypatch.setattr(devices, "default_device", lambda: types.SimpleNamespace(platform="gpu"))
    jax.clear_caches()
    yield
    jax.clear_caches()


def test_hot_paths_lower_for_cuda(as_on_a_gpu):
    shapes = [jax.ShapeDtypeStruct(shape, np.float32) for shape in ((10**6, 50), (10**6,))]
    for name, path in PATHS.items():
        leaves = jax.jit(lambda x, y, path=path: jax.tree.leaves(path(x, y)))
        text = jax.export.export(leaves, platforms=["cuda"])(*shapes).mlir_module()
        assert not re.search("[<x]f64>|callback", text), name
        products = re.findall("stablehlo.dot_general.*", text)
        assert [line for line in products if "[HIGHEST, HIGHEST]" not in line] == [], name


def test_fits_to_host_rows_follow_the_default_device():
    script, flags = Path(__file__).with_name("second_device.py"), {"JAX_NUM_CPU_DEVICES": "2"}
    flags["PYTHONPATH"] = str(Path(__file__).parents[2])
    subprocess.run([sys.executable, script], env=os.environ | flags, check=True)


def test_fits_to_host_rows_take_an_accelerator_s_layout_and_lower_for_cuda(monkeypatch):
    rng, texts, obtain = np.random.default_rng(0), [], compiling._obtain
    x, y = rng.normal(size=(20_000, 6)), rng.random(20_000) < 0.4
    table = {"a": rng.integers(0, 300, 20_000), "b": rng.integers(0, 300, 20_000), "x": x[:, 0]}
    margins = {name: dict.fromkeys(range(300), 1 / 300) for name in "ab"}
    jobs = [
        lambda: maxent.calibrate(x, np.full(6, 0.1)).weights,
        lambda: maxent.calibrate(table, margins).weights,
        lambda: maxent.calibrate(table, margins | {"x": 0.1}).weights,
        lambda: models.glm("bernoulli", x, y).standard_errors,
    ]
    expected = [job() for job in jobs]

    def lowered(request, leaves):
        flat = jax.jit(lambda *leaves: jax.tree.leaves(request(leaves)))
        texts.append(jax.export.export(flat, platforms=["cuda"])(*leaves).mlir_module())
        return obtain(request, leaves)

    monkeypatch.setattr(compiling, "_obtain", lowered)
    monkeypatch.setenv("EXPFAM_JAX_CACHE", "off")
    for module in (streamed, staged):
        monkeypatch.setattr(module, "is_accelerated", lambda: True)
    jax.clear_caches()
    for job, wanted in zip(jobs, expected, strict=True):
        np.testing.assert_allclose(job(), wanted, rtol=1e-7)
    jax.clear_caches()
    assert len(texts) > len(jobs) and not any("callback" in text for text in texts)
