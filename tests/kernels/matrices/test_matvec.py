import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.metrics.pairwise import rbf_kernel

from expfam_jax.kernels import RBF, gram, matvec

RNG = np.random.default_rng(0)


@pytest.mark.parametrize("d", [3, pytest.param(20, marks=pytest.mark.quick)])
def test_agrees_with_the_dense_product_over_uneven_blocks(d, dtype):
    x, y, v = (
        RNG.standard_normal(shape).astype(dtype) for shape in ((2101, d), (777, d), (2101, 2))
    )
    k, tolerance = RBF((d / 2) ** 0.5), 1e-5 if dtype == np.float32 else 1e-12
    exact = rbf_kernel(np.vstack([x, y]).astype(float), x.astype(float)) @ v
    for got, want in ((matvec(k, x, v), exact[:2101]), (matvec(k, y, v[:, 0], x), exact[2101:, 0])):
        assert got.dtype == dtype
        assert_allclose(got, want, atol=tolerance * abs(want).max())


def test_an_asymmetric_function_of_numbers_is_not_mirrored():
    x, v = np.arange(4.0), np.array([1, 0, 2, -1])
    assert_allclose(matvec(lambda a, b: a - 2 * b, x, v), (x[:, None] - 2 * x) @ v)


def test_vmap_of_grad_is_that_of_the_dense_product():
    x, v = (RNG.standard_normal(shape).astype(np.float32) for shape in ((1100, 2), (2, 1100)))

    def slopes(product):
        loss = jax.grad(lambda k, x, v: jnp.sum(product(k, x, v) ** 2), (0, 1, 2))
        return jax.tree.leaves(jax.jit(jax.vmap(loss, (None, None, 0)))(RBF(0.5), x, v))

    for got, want in zip(slopes(matvec), slopes(lambda k, x, v: gram(k, x) @ v), strict=True):
        assert_allclose(got, want, atol=1e-4 * abs(want).max())


def test_bad_input_is_refused_or_nan():
    x = np.float32([0, 1, np.inf])
    with pytest.raises(ValueError, match=r"`v` must have one row for each point of `y`.*\(2,\)"):
        matvec(RBF(), x[:1], [1.0], x[:2])
    with pytest.raises(ValueError, match=r"v\[1\] is nan"):
        matvec(RBF(), x[:2], [1, np.nan])
    assert np.isnan(jax.jit(matvec)(RBF(), x, np.ones(3))).all()
    assert np.isnan(jax.jit(matvec)(RBF(), x, np.ones(2), x[:2])).tolist() == [False, False, True]


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak memory from /proc")
def test_memory_is_linear_under_vmap_and_grad():
    script = """
import jax, numpy as np
from benchmarks.race import peak_memory
from expfam_jax.kernels import RBF, matvec
x = np.random.default_rng(0).standard_normal((8192, 30)).astype(np.float32)
def loss(k, x, v):
    return matvec(k, x, v).sum() + matvec(k, x[::2], v, x).sum()
run = jax.jit(jax.vmap(jax.grad(loss, (0, 1, 2)), (None, None, 1)))
run = run.lower(RBF(5.0), x, x[:, :2]).compile()
before = peak_memory()
jax.block_until_ready(run(RBF(5.0), x, x[:, :2]))
print(peak_memory() - before)
"""
    grown = int(
        subprocess.check_output([sys.executable, "-c", script], cwd=Path(__file__).parents[3])
    )
    assert grown < 120e6  # one dense matrix takes 268e6
