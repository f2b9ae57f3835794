"""Support vector regression and the ridge's intercept, against scikit-learn."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn import linear_model, svm
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.utils.estimator_checks import check_estimator

from expfam_jax import estimators, kernels, models
from tests.models.test_gaussian_process import data


@pytest.mark.parametrize(("rows", "cache_size"), [(100, 200), (700, 200), (700, 0.1)])
def test_svr_is_libsvms(rows, cache_size):
    (x, y, new), weights = data(rows), np.arange(rows) % 3
    options = {"C": 3.0, "epsilon": 0.05, "tol": 1e-8, "gamma": 0.7}
    ours = estimators.SVR(cache_size=cache_size, **options).fit(x, y + 100, weights)
    kept = weights > 0
    peer = svm.SVR(**options).fit(x[kept], y[kept] + 100, weights[kept])
    assert_allclose(ours.predict(new), peer.predict(new), atol=1e-4)
    assert_allclose(ours.intercept_, peer.intercept_, atol=1e-3)


def test_svr_takes_a_matrix_and_has_a_function(x64):
    x, y, new = data(100)
    expected = models.svr(kernels.RBF(), x, y, tolerance=1e-8).predict(new)
    fit = estimators.SVR(kernel="precomputed", tol=1e-8).fit(rbf_kernel(x, gamma=0.5), y)
    assert_allclose(fit.predict(rbf_kernel(new, x, gamma=0.5)), expected, atol=1e-6)
    small = models.svr(kernels.RBF(), x, y * 1e-5, C=1e-5, epsilon=1e-6)
    assert_allclose(small.predict(new) * 1e5, expected, atol=5e-3)
    assert_allclose(estimators.SVR(epsilon=50).fit(x, y).predict(new), (y.min() + y.max()) / 2)


@pytest.mark.parametrize("solver", ["cholesky", "cg"])
@pytest.mark.parametrize("alpha", [2.0, np.array([0.5, 30.0])])
def test_a_linear_ridge_with_an_intercept_is_the_primal_one(solver, alpha):
    (x, y, new), weights = data(100), np.arange(100) % 3
    y = np.column_stack([y + 1000, x[:, 0] - y])
    ours = estimators.KernelRidge(alpha, fit_intercept=True, solver=solver, tol=1e-10).fit(
        x + 5, y, weights
    )
    peer = linear_model.Ridge(alpha).fit(x + 5, y, weights)
    assert_allclose(ours.predict(new), peer.predict(new), rtol=1e-8)
    assert_allclose(ours.intercept_, peer.intercept_, rtol=1e-8)


@pytest.mark.long
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "estimator",
    [
        estimators.SVR(tol=1e-10, gamma=0.2),
        estimators.KernelRidge(fit_intercept=True),
        estimators.GLM(alpha=0.01, l1_ratio=0.5),
        estimators.GLM("tweedie", power=1.5, alpha=0.01),
    ],
    ids=repr,
)
def test_scikit_learns_checks_pass(estimator):
    check_estimator(estimator)
