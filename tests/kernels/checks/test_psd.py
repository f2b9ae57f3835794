"""The check of positive semidefiniteness, eager and traced."""

from fractions import Fraction

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy.linalg import block_diag

from expfam_jax.kernels import RBF, Linear, Polynomial, check_psd, gram

traced = jax.jit(check_psd)
both_ways = pytest.mark.parametrize("check", [check_psd, traced], ids=["eager", "traced"])
INDEFINITE = np.array([[1.0, 2.0], [2.0, 1.0]])


def assert_refuted(report, matrix):
    """The witness must hold in exact arithmetic."""
    assert not report.ok and not report
    assert report.min_eigenvalue < 0
    exact = np.vectorize(Fraction, otypes=[object])
    v = exact(np.asarray(report.witness, float))
    assert v @ exact(np.asarray(matrix, float)) @ v < 0
    assert abs(v @ v - 1) < 1e-5


@pytest.mark.parametrize("kind", ["linear", "polynomial", "rbf"])
@given(
    x=arrays(np.float32, (12, 3), elements=st.floats(-100, 100, width=32)),
    scale=st.floats(0.01, 100),
)
def test_gram_matrices_are_psd(kind, dtype, x, scale):
    k = {"linear": Linear(), "polynomial": Polynomial(3, scale=scale), "rbf": RBF(scale)}[kind]
    matrix = gram(k, x.astype(dtype))
    assert check_psd(matrix).ok
    assert traced(matrix).ok


@both_ways
@given(seed=st.integers(0, 2**32 - 1), decades=st.integers(0, 3))
def test_a_negative_direction_is_found_at_any_scaling(check, dtype, seed, decades):
    rng = np.random.default_rng(seed)
    basis = np.linalg.qr(rng.standard_normal((12, 12)))[0]
    basis *= 10 ** rng.uniform(-decades, decades, (12, 1))
    spectrum = np.r_[-1000 * np.finfo(dtype).eps, rng.uniform(0, 1, 11)]
    matrix = ((basis * spectrum) @ basis.T).astype(dtype)
    assert_refuted(check(matrix), matrix)


@pytest.mark.quick
@both_ways
@pytest.mark.parametrize(
    "matrix",
    [
        block_diag(INDEFINITE, np.zeros((2, 2))),
        block_diag(1e-30 * INDEFINITE, 1e-30 * np.eye(2)),
        block_diag(1e30 * INDEFINITE, np.eye(2)),
        block_diag(1e20 * np.eye(2), INDEFINITE),
        block_diag([[0, 1], [1, 1]], np.eye(2)),
        block_diag([[0, 1e-33], [1e-33, 0]], np.zeros((2, 2))),
        np.diag([1e12, 1, 1, -1e-12]),
        np.tanh(4 * np.outer(range(4), range(4))),
    ],
)
def test_indefinite_matrices_are_refuted(check, matrix, dtype):
    report = check(matrix.astype(dtype))
    assert_refuted(report, matrix.astype(dtype))
    assert report.witness.dtype == report.min_eigenvalue.dtype == dtype
    np.testing.assert_allclose(report.min_eigenvalue, np.linalg.eigvalsh(matrix)[0], rtol=1e-3)


@both_ways
def test_singular_matrices_pass(check, dtype):
    for matrix in (np.zeros((4, 4)), np.diag([1e30, 1, 1e-30, 0]), np.ones((513, 513))):
        report = check(matrix.astype(dtype))
        assert report.ok and report
        np.testing.assert_array_equal(report.witness, 0)


@both_ways
def test_an_entry_that_underflowed_is_rounding(check, dtype):
    x = np.sqrt(np.finfo(dtype).tiny) * np.array([0.9, 3, 0, 0], dtype)
    assert check(gram(Linear(), x)).ok


@both_ways
def test_shifted_points_pass_where_the_product_form_fails(check):
    x = np.linspace(500, 501, 513, dtype=np.float32)
    assert check(gram(RBF(1), x)).ok
    product_form = np.exp(-((x * x)[:, None] + x * x - 2 * np.outer(x, x)) / 2)
    report = check(product_form)
    assert not report.ok
    assert report.witness @ product_form.astype(float) @ report.witness < -0.1


def test_the_tolerance_follows_the_dtype_and_the_size_without_x64():
    matrix = np.array([[1, 1 + 2**-22], [1 + 2**-22, 1]])
    with jax.enable_x64(False):
        assert check_psd(matrix.astype(np.float32)).ok
        assert_refuted(check_psd(matrix), matrix)
        assert_refuted(
            check_psd([[1, 1 + 1e-12], [1 + 1e-12, 1]]), [[1, 1 + 1e-12], [1 + 1e-12, 1]]
        )
    assert check_psd(np.ones((300, 300)) - 1e-13 * np.eye(300)).ok
    assert not check_psd(np.ones((3, 3)) - 1e-13 * np.eye(3)).ok


def test_integers_booleans_and_half_precision():
    assert check_psd([[2, 1], [1, 2]]).min_eigenvalue == pytest.approx(1)
    assert check_psd(np.eye(2, dtype=bool)).ok
    v = np.linspace(1, 2, 9)
    assert check_psd(np.outer(v, v).astype(jnp.bfloat16)).ok
    assert not check_psd(np.array([[1, 1.1], [1.1, 1]]).astype(jnp.bfloat16)).ok


@both_ways
def test_atol_allows_for_cancellation(check):
    matrix = np.diag(np.float32([1, 1, 1, -1e-7]))
    assert not check(matrix, atol=1e-8).ok
    assert check(matrix, atol=1e-6).ok


@pytest.mark.quick
def test_under_vmap_bad_matrices_give_nan(dtype):
    @jax.jit
    @chex.assert_max_traces(n=1)
    def batch(stack):
        return jax.vmap(check_psd)(stack)

    chex.clear_trace_counter()
    bad = [[[1, 0.5], [0, 1]], [[1, 0], [0, np.inf]], [[1, np.inf], [0, 1]], [[np.nan, 0], [0, 1]]]
    for gain in (1, 2):
        report = batch(gain * np.array([np.eye(2), INDEFINITE, *bad], dtype))
        np.testing.assert_array_equal(report.ok, [True] + [False] * 5)
        np.testing.assert_allclose(report.min_eigenvalue, [gain, -gain] + [np.nan] * 4, rtol=1e-6)
        assert np.isnan(np.asarray(report.witness)[2:]).all()


def test_the_least_eigenvalue_has_a_gradient_beside_tied_ones(dtype):
    slope = jax.jit(jax.grad(lambda m: check_psd(m).min_eigenvalue))
    got = slope(block_diag(INDEFINITE, np.eye(2)).astype(dtype))
    want = block_diag([[0.5, -0.5], [-0.5, 0.5]], np.zeros((2, 2)))
    np.testing.assert_allclose(got, want, atol=8 * np.finfo(dtype).eps)


@pytest.mark.quick
@pytest.mark.parametrize(
    ("matrix", "atol", "message"),
    [
        ([[1, 0.5], [0, 1]], 0, "transpose.*row 0, column 1.*symmetric part"),
        (block_diag(1e20, [[1, 0.5], [0, 1]]), 0, "transpose.*row 1, column 2"),
        ([[1, 0], [np.nan, 1]], 0, "finite.*row 1, column 0"),
        (np.ones((2, 3)), 0, "square"),
        (np.ones((2, 2, 2)), 0, "vmap"),
        (np.ones((0, 0)), 0, "not empty"),
        ([[1]], -1, "`atol` must be finite and not negative"),
        ([[1]], [1], "`atol` must be a number"),
    ],
)
def test_bad_input_is_refused(matrix, atol, message):
    with pytest.raises(ValueError, match=message):
        check_psd(matrix, atol=atol)
