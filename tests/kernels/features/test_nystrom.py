import jax
import jax.numpy as jnp
import numpy as np
import pytest
from sklearn.metrics.pairwise import rbf_kernel

from expfam_jax import kernels

X = np.random.default_rng(0).standard_normal((300, 3))


def test_features_are_the_projection_on_the_landmarks(x64):
    phi = kernels.nystrom(kernels.RBF(1.0), X, jax.random.key(0), rank=100)
    gram, chosen = rbf_kernel(X, gamma=0.5), np.asarray(phi.indices)
    features = np.asarray(phi.transform(X))
    projected = gram[:, chosen] @ np.linalg.solve(gram[np.ix_(chosen, chosen)], gram[chosen])
    assert len(set(chosen)) == 100
    np.testing.assert_allclose(features @ features.T, projected, atol=1e-9)
    np.testing.assert_allclose(phi.error, 1 - np.trace(projected) / 300, rtol=1e-6)
    assert phi.error < 6 * np.linalg.eigvalsh(gram)[:-100].sum() / 300
    np.testing.assert_allclose(phi(X[7]), features[7], atol=1e-10)


def test_it_stops_at_the_rank_of_the_kernel():
    x = X.astype(np.float32)
    features = np.asarray(
        kernels.nystrom(kernels.Linear(), x, jax.random.key(0), rank=20).transform(x)
    )
    assert features.shape == (300, 3)
    np.testing.assert_allclose(features @ features.T, x @ x.T, atol=1e-4)


@pytest.mark.slow
def test_the_gradient_at_full_rank_is_that_of_the_gram_matrix(x64):
    x = X[:12]

    def total(scale):
        phi = kernels.nystrom(kernels.RBF(scale), x, jax.random.key(0), rank=12)
        return jnp.sum(phi.transform(x).sum(axis=0) ** 2)

    gram = rbf_kernel(x, gamma=0.5)
    np.testing.assert_allclose(jax.grad(total)(1.0), np.sum(-2 * np.log(gram) * gram), rtol=1e-8)


def test_bad_input():
    with pytest.raises(ValueError, match="`rank`"):
        kernels.nystrom(kernels.RBF(), X, jax.random.key(0), rank=0)
    with pytest.raises(ValueError, match="indefinite"):
        kernels.nystrom(lambda a, b: jnp.tanh(4 * a * b), [0.2, 1, 2, 3], jax.random.key(0), rank=4)


@pytest.mark.parametrize("lengthscale", [[1, 2, 8, 50], [3, 3, 3, 1e3]])
def test_many_rows_in_float32_are_factored_down_to_rounding(lengthscale):
    x = np.random.default_rng(0).standard_normal((20_000, 4)).astype(np.float32)
    some = x[np.argsort(-abs(x[:, :2]).max(axis=1))[:300]]
    gram = rbf_kernel(some.astype(float) / lengthscale, gamma=0.5)
    for seed in range(3):
        phi = kernels.nystrom(kernels.RBF(lengthscale), x, jax.random.key(seed), rank=300)
        features = np.asarray(phi.transform(some), float)
        np.testing.assert_allclose(features @ features.T, gram, atol=2e-4)
