"""The kernels that are not functions of the Euclidean distance, and the median heuristic."""

import jax
import numpy as np
import pytest
from scipy.spatial.distance import pdist
from sklearn.metrics import pairwise

from expfam_jax import kernels
from expfam_jax.kernels import ChiSquared, Cosine, Laplacian, Periodic, Sigmoid, gram


def periodic(x):
    return np.exp(-2 * (np.sin(np.pi * (x[:, None] - x) / 0.75) ** 2).sum(-1) / 4)


@pytest.mark.parametrize(
    ("features", "dtype"), [(2, "float32"), (9, "float64")], indirect=["dtype"]
)
@pytest.mark.parametrize(
    ("k", "reference"),
    [
        (Laplacian(2), lambda x: pairwise.laplacian_kernel(x, gamma=0.5)),
        (Periodic(2, period=0.75), periodic),
        (Cosine(), pairwise.cosine_similarity),
        (ChiSquared(0.5), lambda x: pairwise.chi2_kernel(x, gamma=0.5)),
        (Sigmoid(scale=0.5, offset=-1), lambda x: pairwise.sigmoid_kernel(x, gamma=0.5, coef0=-1)),
    ],
)
def test_values(k, reference, features, dtype):
    x = np.random.default_rng(0).uniform(0, 2, (6, features)).astype(dtype)
    x[0], x[1, 0] = 0, 0
    want = reference(x.astype(float))
    np.testing.assert_allclose(gram(k, x), want, rtol=0, atol=8 * np.finfo(dtype).eps)


@pytest.mark.parametrize(
    ("k", "mixed"),
    [
        (Periodic([1, 2], period=3), np.diag((2 * np.pi / 3 / np.array([1, 2])) ** 2)),
        (ChiSquared(2), np.diag([2 / 3, 2 / 4])),
        (Cosine(), (np.eye(2) - np.outer([3, 4], [3, 4]) / 25) / 25),
    ],
)
def test_derivatives_at_coincident_points(k, mixed, x64):
    x = np.array([3.0, 4.0])
    first, second = jax.jit(lambda x: (jax.grad(k)(x, x), jax.jacrev(jax.grad(k), 1)(x, x)))(x)
    np.testing.assert_allclose(first, 0, atol=1e-15)
    np.testing.assert_allclose(second, mixed, atol=1e-14)


@pytest.mark.parametrize("k", [Laplacian(), ChiSquared(), Cosine()])
def test_kinks_have_zero_slope(k):
    np.testing.assert_array_equal(jax.jit(jax.grad(k))(np.zeros(2), np.zeros(2)), 0)


def test_extreme_points_cost_no_digits():
    far = np.float32(3e6 + 0.25)
    np.testing.assert_allclose(Periodic(period=3)(far, 0), np.exp(np.cos(np.pi / 6) - 1), rtol=3e-7)
    np.testing.assert_allclose(Cosine()([3e37, 4e37], [1e-30, 0]), 0.6, rtol=3e-7)


def test_slope_in_the_period(x64):
    slope = jax.grad(lambda k: k(7.5, 0.25))(Periodic(period=2)).period
    angle = np.pi * 7.25
    np.testing.assert_allclose(slope, np.exp(np.cos(angle) - 1) * np.sin(angle) * angle / 2)


def test_chi_squared_refuses_negative_features():
    with pytest.raises(ValueError, match="row 1, column 0"):
        gram(ChiSquared(), [[1, 2], [-1, 2]])
    with pytest.raises(ValueError, match="not be negative"):
        ChiSquared()(1, -1)
    assert np.isnan(jax.jit(ChiSquared())(1.0, -1.0))


def test_median_lengthscale():
    x, median = np.random.default_rng(0).normal(size=(30, 3)), kernels.median_lengthscale
    want = np.median(pdist(x))
    assert median(x * 1e200) == pytest.approx(want * 1e200, rel=1e-14)
    assert jax.jit(median)(x) == pytest.approx(want, rel=1e-6)
    assert median(x, max_points=20) == median(x, max_points=20) != want
    assert median([0] * 9 + [2]) == 2
    with pytest.raises(ValueError, match="two different points"):
        median([1, 1])
