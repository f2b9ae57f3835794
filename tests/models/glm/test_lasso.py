"""The lasso and the elastic net, against scikit-learn and against their optimality conditions."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse
from sklearn.linear_model import ElasticNet, lasso_path

from expfam_jax import estimators, maxent, models


def data(rows, columns):
    rng = np.random.default_rng(0)
    x = (rng.normal(size=(rows, columns)) + rng.normal(size=(rows, 1))) * rng.uniform(
        0.5, 3, columns
    )
    return x, x[:, :4] @ [0.5, -0.4, 0.3, 0.1], rng


@pytest.mark.parametrize(
    ("shape", "ratio", "shift"), [((200, 50), 1.0, 0), ((200, 50), 0.5, 1e7), ((60, 1500), 1.0, 0)]
)
def test_least_squares_are_scikit_learns(shape, ratio, shift):
    x, mean, rng = data(*shape)
    y, weights = mean + rng.normal(size=len(x)), rng.integers(3, size=len(x))
    peer = ElasticNet(0.1, l1_ratio=ratio, tol=1e-13, max_iter=10**5).fit(x, y, weights)
    fit = estimators.GLM("normal", alpha=0.1, l1_ratio=ratio).fit(x + shift, y, weights)
    assert_allclose(fit.coef_, peer.coef_, atol=1e-7)
    assert (fit.coef_ == 0).tolist() == (peer.coef_ == 0).tolist()
    assert_allclose(fit.predict(x + shift), peer.predict(x), atol=1e-6)


def test_the_default_path_is_scikit_learns():
    x, mean, rng = data(200, 50)
    y = mean + rng.normal(size=200)
    path = models.glm_path("normal", x, y, tolerance=1e-9)
    alphas, expected, _ = lasso_path(x - x.mean(0), y - y.mean(), tol=1e-13, max_iter=10**5)
    assert_allclose(path.alphas, alphas, rtol=1e-8)
    assert_allclose(path.coefficients, expected.T, atol=1e-7)
    assert not path[0].coefficients.any()
    assert_allclose(path.deviances[-1], np.sum((y - path[-1].predict(x)) ** 2), rtol=1e-10)


@pytest.mark.parametrize("form", [np.array, sparse.csr_array])
def test_a_logistic_path_meets_its_conditions(form):
    x, mean, rng = data(300, 40)
    x[:, 5], x[:, 6], y = x[:, 0], 1, rng.logistic(mean) > 0
    path = models.glm_path("bernoulli", form(x), y, alphas=[0.001, 0.1, 0.01], tolerance=1e-9)
    for alpha, fit in zip(path.alphas, path, strict=True):
        pull, used = x.T @ (y - fit.predict(x)) / 300, fit.coefficients != 0
        assert_allclose(pull[used], alpha * np.sign(fit.coefficients[used]), atol=1e-8)
        assert abs(pull).max() < alpha + 1e-8


def test_within_is_the_lasso_of_species_distributions(x64):
    """Maximum entropy with a box about the means is a Poisson regression with an L1 penalty."""
    x, mean, rng = data(500, 10)
    seen = rng.poisson(np.exp(mean - 2))
    solution = maxent.solve(x, maxent.Within(seen @ x / seen.sum(), 0.2))
    fit = models.glm("poisson", x, seen, alpha=0.2 * seen.mean(), l1_ratio=1)
    assert 0 < np.count_nonzero(fit.coefficients) < 10
    assert_allclose(solution.weights, fit.predict(x) / seen.sum(), rtol=1e-6)
