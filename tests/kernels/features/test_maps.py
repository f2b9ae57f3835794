"""Centring and feature maps, against explicit features."""

import jax
import numpy as np
import pytest
from sklearn.metrics.pairwise import polynomial_kernel, rbf_kernel
from sklearn.preprocessing import KernelCenterer

from expfam_jax import kernels
from expfam_jax.kernels import RBF, Linear, Polynomial, gram

X, NEW = np.split(np.random.default_rng(0).normal(size=(9, 2)), [6])


def skewed(a, b):
    return a @ b + a[0] ** 2 * b[1]


@pytest.mark.parametrize("k", [RBF(), skewed])
def test_centring_on_the_feature_mean(k, x64):
    matrix, cross = np.asarray(gram(k, X)), np.asarray(gram(k, NEW, X))
    centerer = KernelCenterer().fit(matrix)
    for y, raw in ((None, matrix), (NEW, cross)):
        got = kernels.gram_centred_on_feature_mean(k, X, y)
        np.testing.assert_allclose(got, centerer.transform(raw), atol=1e-14)


def test_centring_on_a_point(x64):
    phi = kernels.polynomial_features(Polynomial())
    moved = phi.transform(X) - phi(X.mean(axis=0))
    k = kernels.kernel_centred_on_point(Polynomial(), X)
    np.testing.assert_allclose(gram(k, X), moved @ moved.T, atol=1e-13)
    assert not np.allclose(gram(k, X), kernels.gram_centred_on_feature_mean(Polynomial(), X))
    with pytest.raises(ValueError, match="2 features"):
        k(1, 2)
    with pytest.raises(ValueError, match="either"):
        kernels.kernel_centred_on_point(k)


def test_the_centrings_agree_for_a_linear_kernel_far_from_zero():
    x, want = 1e5 + np.float32([-1, 0, 1]), np.outer([-1, 0, 1], [-1, 0, 1])
    np.testing.assert_allclose(kernels.gram_centred_on_feature_mean(Linear(), x), want, atol=1e-6)
    np.testing.assert_array_equal(gram(kernels.kernel_centred_on_point(Linear(), x), x), want)


@pytest.mark.parametrize(("degree", "offset", "size"), [(1, 2, 3), (2, 0, 6), (4, 1.5, 15)])
def test_polynomial_map(degree, offset, size, x64):
    phi = kernels.polynomial_features(Polynomial(degree, scale=0.5, offset=offset))
    rows, want = phi.transform(X), polynomial_kernel(X, degree=degree, gamma=0.5, coef0=offset)
    assert rows.shape == (6, size)
    np.testing.assert_allclose(rows @ rows.T, want, atol=1e-13)
    np.testing.assert_allclose(gram(kernels.from_features(phi), X), want, atol=1e-13)


def test_sample_map(dtype):
    x = X[[0, 1, 2, 3, 4, 4]].astype(dtype)
    phi = kernels.sample_features(RBF(), x)
    rows, atol = phi.transform(x), 100 * np.finfo(dtype).eps
    assert (rows.shape, rows.dtype) == ((6, 5), dtype)
    np.testing.assert_allclose(rows @ rows.T, rbf_kernel(x, gamma=0.5), atol=atol)
    got = phi.transform(NEW.astype(dtype)) @ rows.T
    np.testing.assert_allclose(got, rbf_kernel(NEW, x, gamma=0.5), atol=atol)


@pytest.mark.parametrize(
    "k",
    [
        0.5 * RBF([1, 2]),
        kernels.Matern12(2),
        kernels.Laplacian([1, 3]),
        pytest.param(kernels.Matern32(2), marks=pytest.mark.slow),
        pytest.param(kernels.Matern52(2), marks=pytest.mark.slow),
        pytest.param(kernels.RationalQuadratic(2, alpha=0.3), marks=pytest.mark.slow),
    ],
)
def test_fourier_map(k):
    x, size = (1e6 + X).astype(np.float32), 2**17
    rows = kernels.random_fourier_features(k, x, jax.random.key(0), size=size).transform(x)
    rows = np.asarray(rows, float)
    np.testing.assert_allclose(rows @ rows.T, gram(k, x), atol=3 / size**0.5)


def test_maps_refuse_what_they_cannot_do():
    key = jax.random.key(0)
    with pytest.raises(ValueError, match="indefinite"):
        kernels.sample_features(kernels.Sigmoid(scale=4, offset=0), [0, 1, 2, 3])
    with pytest.raises(TypeError, match="has a Linear"):
        kernels.random_fourier_features(Linear(), X, key)
    with pytest.raises(ValueError, match="even"):
        kernels.random_fourier_features(RBF(), X, key, size=3)
    with pytest.raises(ValueError, match="as when the map was built"):
        kernels.sample_features(RBF(), X).transform(X[0])
    with pytest.raises(MemoryError, match="monomials"):
        kernels.polynomial_features(Polynomial(9))(np.ones(784))
