"""Each hot path lowers for a GPU."""

import re
import types

import jax
import numpy as np
import pytest

from expfam_jax import families, kernels, maxent, models
from expfam_jax._core import devices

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
