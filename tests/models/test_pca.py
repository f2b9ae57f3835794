import jax
import jax.numpy as jnp
import numpy as np
import pytest
from sklearn.decomposition import KernelPCA

from expfam_jax import kernels, models

RNG = np.random.default_rng(0)
X, NEW = RNG.standard_normal((200, 3)), RNG.standard_normal((30, 3))
K = kernels.RBF(1.0)


@pytest.mark.parametrize("solver", ["dense", "lanczos"])
def test_components_and_signs_match_scikit_learn(dtype, solver):
    fit = models.kernel_pca(K, X.astype(dtype), components=4, solver=solver)
    peer = KernelPCA(4, kernel="rbf", gamma=0.5).fit(X)
    atol = 1e-4 if dtype == np.float32 else 1e-8
    assert fit.ok and fit.solver == solver and fit.scores.dtype == dtype
    np.testing.assert_allclose(fit.eigenvalues, peer.eigenvalues_, rtol=atol)
    np.testing.assert_allclose(fit.scores, peer.transform(X), atol=atol)
    np.testing.assert_allclose(fit.transform(NEW.astype(dtype)), peer.transform(NEW), atol=atol)


def test_mirrored_points_give_the_first_row_the_positive_sign():
    x = np.linspace(-1, 1, 200, dtype=np.float32)
    for solver in "dense", "lanczos":
        fit = models.kernel_pca(kernels.Linear(), x, components=2, solver=solver)
        np.testing.assert_allclose(fit.scores, np.column_stack([-x, 0 * x]), atol=1e-5)


@pytest.mark.parametrize(
    ("x", "solver"), [([0, 1, 2, 3], "dense"), (np.linspace(0, 3, 100), "lanczos")]
)
def test_an_indefinite_kernel_is_reported_without_nan(x, solver):
    with pytest.warns(RuntimeWarning, match="indefinite"):
        fit = models.kernel_pca(lambda a, b: jnp.tanh(4 * a * b), x, components=4, solver=solver)
    assert fit.indefinite and not fit.ok and fit.min_eigenvalue < 0
    assert np.isfinite(fit.transform(x)).all()


def test_a_traced_fit_agrees(x64):
    scores = jax.jit(lambda x: models.kernel_pca(K, x, components=2).transform(x))(X)
    np.testing.assert_allclose(scores, models.kernel_pca(K, X, components=2).scores, atol=1e-10)


def test_failures_are_told(x64):
    with pytest.warns(RuntimeWarning, match="did not converge"):
        assert not models.kernel_pca(K, X, components=4, solver="lanczos", max_steps=1).ok
    with pytest.warns(RuntimeWarning, match="do not vary"):
        assert models.kernel_pca(K, np.ones((5, 3))).transform(NEW).shape == (30, 0)
    with pytest.raises(ValueError, match="`components`"):
        models.kernel_pca(K, X, components=201)
    with pytest.raises(MemoryError, match="lanczos"):
        models.kernel_pca(K, np.zeros(2_000_000))
