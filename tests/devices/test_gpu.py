"""Each hot path lowers for a GPU, and on a Hopper the fused kernels are right."""

import re
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import softmax

from expfam_jax import families, kernels, maxent, models
from expfam_jax._core import devices
from expfam_jax.maxent import _fused

KEY = np.zeros(2, np.uint32)
on_hopper = pytest.mark.skipif(
    not devices.is_hopper(), reason="needs an H100 or H200, and JAX 0.11"
)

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
    """Take the branches of a GPU that has no fused kernels, whose compiler is in its plugin."""
    monkeypatch.setattr(devices, "_default_device", lambda: types.SimpleNamespace(platform="gpu"))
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


@on_hopper
@pytest.mark.parametrize("columns", [27, 50, 51])
def test_the_fused_dual_matches_numpy(dtype, columns):
    rng = np.random.default_rng(0)
    x, theta = rng.normal(size=(columns, 128 * 3001)).astype(dtype), rng.normal(size=columns) / 9
    base = np.where(rng.random(x.shape[1]) < 0.3, -np.inf, -300.0)
    tally = jax.jit(_fused.tally)(x, base.astype(dtype), theta.astype(dtype))
    error = 1e3 * np.finfo(dtype).eps
    assert_allclose(tally.moment / tally.mass, x @ softmax(base + theta @ x), atol=error)
    expected = np.logaddexp.reduce(base + 300 + theta @ x) - 300
    assert_allclose(tally.peak + np.log(tally.mass), expected, rtol=error)


@on_hopper
def test_a_solve_through_the_fused_dual(dtype):
    x = np.random.default_rng(0).normal(size=(400_001, 50)).astype(dtype)
    targets = np.full((2, 50), [[0.1], [-0.05]], dtype)
    assert _fused.applies(jnp.asarray(x))
    weights = jax.vmap(lambda x, t: maxent.solve(x, t).weights, (None, 0))(x, targets)
    assert_allclose(np.asarray(weights, float) @ x, targets, atol=1e-5 if dtype == "f" else 1e-9)
