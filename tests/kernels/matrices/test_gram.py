"""Gram matrices: their values, transforms, memory and refusals."""

import re
import subprocess
import sys
from pathlib import Path

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from sklearn.metrics import pairwise

from expfam_jax.kernels import RBF, Linear, Polynomial, gram

TOLERANCE = {"float32": 1e-5, "float64": 1e-12}


def points(n, d, seed=0):
    """Exact in float32, so that one reference serves both precisions."""
    return np.random.default_rng(seed).standard_normal((n, d)).astype(np.float32).astype(float)


def exact_rbf(x, lengthscale):
    x = x.astype(np.longdouble)
    return np.exp(-np.square((x[:, None] - x) / lengthscale).sum(axis=-1) / 2)


def assert_close(got, want, dtype):
    assert (got.shape, got.dtype) == (want.shape, dtype)
    assert np.abs(np.asarray(got) - want).max() <= TOLERANCE[dtype.name] * np.abs(want).max()


@pytest.mark.parametrize(
    ("k", "peer"),
    [
        (Linear(), {"metric": "linear"}),
        (Polynomial(3, scale=0.1, offset=2), {"metric": "poly", "gamma": 0.1, "coef0": 2}),
        pytest.param(RBF(2), {"metric": "rbf", "gamma": 1 / 8}, marks=pytest.mark.quick),
    ],
)
def test_agrees_with_scikit_learn_across_overlapping_tiles(k, peer, dtype):
    x, y = points(517, 10), points(301, 10, seed=1)
    square = np.asarray(gram(k, x.astype(dtype)))
    assert_close(square, pairwise.pairwise_kernels(x, **peer), dtype)
    np.testing.assert_array_equal(square, square.T)
    cross = gram(k, x.astype(dtype), y.astype(dtype))
    assert_close(cross, pairwise.pairwise_kernels(x, y, **peer), dtype)


@pytest.mark.parametrize(
    ("shift", "unit"), [(1e6, 1), (np.resize([1e4, -1e4], (301, 1)), 1), (0, 1e-24), (0, 1e24)]
)
def test_rbf_keeps_its_digits_on_shifted_clustered_and_extreme_points(shift, unit, dtype):
    x = (shift + unit * points(301, 3)).astype(np.float32)
    scales = np.float32(unit * np.array([0.7, 1.3, 3.1]))
    got = np.asarray(gram(RBF(scales), x.astype(dtype)))
    assert_close(got, exact_rbf(x, scales), dtype)
    np.testing.assert_array_equal(got, got.T)
    np.testing.assert_array_equal(got.diagonal(), 1)


def test_an_asymmetric_function_stays_asymmetric(dtype):
    x = np.arange(301, dtype=dtype)
    np.testing.assert_array_equal(gram(lambda a, b: a - 2 * b, x), x[:, None] - 2 * x)


def test_a_function_may_close_over_a_tracer_and_call_our_kernels():
    x = points(4, 2)
    slope = jax.grad(lambda c: gram(lambda a, b: c * RBF(2.0)(a, b), x).sum())
    for c in (1.0, 2.0):
        np.testing.assert_allclose(slope(c), float(exact_rbf(x, 2).sum()), rtol=1e-6)


@pytest.mark.parametrize("k", [Linear(), Polynomial(), lambda a, b: a @ b])
def test_every_product_asks_for_full_precision(k):
    text = jax.jit(lambda x: gram(k, x)).lower(points(4, 2)).as_text()
    products = [line for line in text.splitlines() if "dot_general" in line]
    assert products
    assert all("HIGHEST" in line for line in products)


def test_gradients_across_overlapping_tiles(dtype):
    x, weights, scale = points(301, 2), points(301, 301, seed=1), 1.5
    x[1] = x[0]
    total = jax.jit(jax.grad(lambda k, x, w: (w * gram(k, x)).sum(), (0, 1)))
    in_kernel, in_x = total(RBF(scale), x.astype(dtype), weights.astype(dtype))
    gaps, terms = x[:, None] - x, weights * exact_rbf(x, scale)
    assert_close(in_x, -((terms + terms.T)[..., None] * gaps).sum(axis=1) / scale**2, dtype)
    assert_close(in_kernel.lengthscale, (terms[..., None] * gaps**2).sum() / scale**3, dtype)


def test_the_gradient_does_not_copy_the_matrix_for_every_tile():
    slope = jax.jit(jax.grad(lambda x: jnp.sin(gram(RBF(), x)).sum()))
    text = slope.lower(np.ones((600, 1), np.float32)).compile().as_text()
    assert "f32[600,600]" in text
    assert not re.search(r"f32\[600,600\]\S* copy\(", text)


def test_polynomial_gradients_where_the_base_is_zero(dtype):
    x = np.eye(2, dtype=dtype)
    slope = jax.jit(jax.grad(lambda k: gram(k, x).sum()))(Polynomial(2, scale=3, offset=0))
    assert (slope.scale, slope.offset) == (12, 12)


@pytest.mark.quick
def test_jit_and_vmap_confine_nan_to_the_bad_values(dtype):
    @jax.jit
    @chex.assert_max_traces(n=1)
    def batch(scales, x):
        return jax.vmap(lambda s, x: gram(RBF(s), x))(scales, x)

    chex.clear_trace_counter()
    x = points(3 * 301, 2).reshape(3, 301, 2).astype(dtype)
    x[2, 5, 1] = np.inf
    for scale in (1.0, 2.0):
        good, negative, infinite = np.asarray(batch(np.array([scale, -1, 1], dtype), x))
        assert_close(good, exact_rbf(x[0], scale), dtype)
        assert np.isnan(negative).all()
        bad = np.arange(301) == 5
        np.testing.assert_array_equal(np.isnan(infinite), bad[:, None] | bad)


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak memory from /proc")
@pytest.mark.slow
def test_memory_is_the_output_and_a_tile_under_grad_too():
    script = """
import re, jax, jax.numpy as jnp, numpy as np
from expfam_jax.kernels import gram
peak = lambda: int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) / 1024
x = jnp.asarray(np.random.default_rng(0).random((1000, 256), np.float32))
run = jax.jit(jax.value_and_grad(lambda x: gram(lambda a, b: jnp.sum((a - b) ** 2) ** 2, x).sum()))
run = run.lower(x).compile()
before = peak()
jax.block_until_ready(run(x))
print(peak() - before)
"""
    root = Path(__file__).parents[3]
    megabytes = float(subprocess.check_output([sys.executable, "-c", script], cwd=root))
    assert megabytes < 200  # the differences of all pairs would take 1,000


def test_lists_integers_and_booleans_are_numbers(dtype):
    for x in ([[1, 0], [1, 1]], np.array([[1, 0], [1, 1]], np.uint8), np.tri(2, dtype=bool)):
        assert_close(gram(RBF(), x), exact_rbf(np.tri(2), 1), dtype)
    assert_close(gram(lambda a, b: a == b, [3, 4]), np.eye(2), dtype)


def test_float32_stays_float32_with_x64_on(x64):
    x = np.ones((2, 2), np.float32)
    for k in (RBF(jnp.ones(2)), Polynomial(), lambda a, b: a @ np.eye(2) @ b):
        assert gram(k, x, [[1.0, 2.0]]).dtype == np.float32


def test_a_cast_that_loses_a_columns_spread_is_avoided():
    x = np.array([[0, 1.7e9], [1, 1.7e9 + 10]])
    with jax.enable_x64(False):
        np.testing.assert_allclose(gram(RBF(10.0), x)[0, 1], np.exp(-0.505), rtol=1e-6)


@pytest.mark.quick
@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((RBF(), [[1, 2], [np.nan, 3]]), ValueError, r"`x` must be finite.*row 1, column 0.*Drop"),
        ((RBF(), [[1, 2]], [[1, np.inf]]), ValueError, r"`y` must be finite.*row 0, column 1"),
        ((RBF(), np.ones((0, 2))), ValueError, "`x` is empty"),
        ((RBF(), [[1]], [[]]), ValueError, "`y` is empty"),
        ((RBF(), 1.0), ValueError, "one row per point"),
        ((RBF(), np.ones((2, 2, 2))), ValueError, "one row per point"),
        ((RBF(), [[1, 2], [3]]), ValueError, "rectangular"),
        ((RBF(), np.eye(2), [[1]]), ValueError, "same columns"),
        ((RBF(), np.eye(2), [1, 2]), ValueError, "same columns"),
        ((RBF([1]), np.eye(2)), ValueError, "one per feature"),
        ((RBF(), [["a"]]), TypeError, "real numbers"),
        ((RBF, [[1]]), TypeError, r"`RBF\(\)`"),
        (("rbf", [[1]]), TypeError, "function of two points"),
        ((lambda a, b: a * b, np.eye(2)), ValueError, r"scalar, but returned shape \(2,\)"),
        ((lambda a, b: None, [1]), TypeError, "returned NoneType"),
        ((lambda a, b: 1j * a * b, [1]), TypeError, "complex"),
        ((lambda a, b: np.exp(a * b), [1]), TypeError, "jax.numpy"),
        ((lambda a, b: min(a, b), [1]), TypeError, "jnp.where"),
    ],
)
def test_bad_input_is_refused(arguments, error, message):
    with pytest.raises(error, match=message):
        gram(*arguments)


def test_a_cast_that_shows_at_the_lengthscale_is_avoided_or_refused():
    seconds = 1.7e9 + np.array([0, 50, 100, 86_400 * 30.0])
    for k in (RBF(50.0), lambda a, b: jnp.exp(-(((a - b) / 50) ** 2) / 2)):
        matrix = gram(k, seconds)
        assert matrix.dtype == np.float32
        np.testing.assert_allclose(matrix[0], np.exp([0, -0.5, -2, -np.inf]), rtol=1e-6)
    with pytest.raises(ValueError, match="times the lengthscale"):
        jax.jit(lambda: gram(RBF(60.0), seconds))()


def test_a_cast_of_a_single_pair_is_avoided_too():
    np.testing.assert_allclose(RBF(3)(1_700_000_000, 1_700_000_003), np.exp(-0.5), rtol=1e-6)
