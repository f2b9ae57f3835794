import pickle

import jax.numpy as jnp
import numpy as np
import pytest
from sklearn import decomposition, kernel_ridge
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import check_estimator

from expfam_jax import estimators, kernels

RNG = np.random.default_rng(0)
X, NEW = RNG.random((60, 3)), RNG.random((10, 3))
Y = np.sin(4 * X[:, 0])


def decaying(a, b):
    return jnp.exp(-jnp.abs(a - b).sum())


@pytest.mark.parametrize(
    "name", ["linear", "poly", "rbf", "sigmoid", "laplacian", "cosine", "chi2"]
)
def test_named_kernels_match_scikit_learn_in_float64(name):
    options = {"kernel": name, "gamma": 0.3 if name == "chi2" else None, "coef0": 0.5}
    ours = estimators.KernelRidge(**options).fit(X, Y).predict(NEW)
    theirs = kernel_ridge.KernelRidge(**options).fit(X, Y).predict(NEW)
    np.testing.assert_allclose(ours, theirs, atol=1e-11)


def test_pca_and_its_inverse_match_scikit_learn():
    options = {"kernel": "rbf", "fit_inverse_transform": True, "alpha": 0.1}
    ours, theirs = (m.KernelPCA(3, **options).fit(X) for m in (estimators, decomposition))
    scores = theirs.transform(NEW)
    np.testing.assert_allclose(ours.transform(NEW), scores, atol=1e-11)
    np.testing.assert_allclose(ours.inverse_transform(scores), theirs.inverse_transform(scores))


def test_a_search_reaches_into_the_kernel():
    kernel = kernels.RBF(7.0)
    pipeline = make_pipeline(estimators.KernelRidge(1e-3, kernel=kernel))
    grid = {"kernelridge__kernel__lengthscale": [1e-3, 0.5, 100.0]}
    search = GridSearchCV(pipeline, grid, cv=2).fit(X, Y)
    assert search.best_estimator_[0].kernel_.lengthscale == 0.5
    assert kernel.lengthscale == 7


def test_nested_parameters_can_be_read_and_set():
    model = estimators.KernelRidge(kernel=kernels.RBF(2.0) + 3.0 * kernels.Polynomial(2))
    for name, value in model.get_params().items():
        if name.endswith(("__lengthscale", "__degree")):
            assert model.set_params(**{name: value + 1}).get_params()[name] == value + 1
    assert "RBF(lengthscale=3" in repr(model.kernel) and "degree=3" in repr(model.kernel)
    with pytest.raises(ValueError, match="Invalid parameter 'kernel__width'"):
        model.set_params(kernel__width=1)


@pytest.mark.parametrize("kernel", ["rbf", decaying])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_pickle_keeps_the_dtype(kernel, dtype):
    model = estimators.KernelRidge(kernel=kernel).fit(X.astype(dtype), Y)
    predictions = pickle.loads(pickle.dumps(model)).predict(NEW.astype(dtype))
    assert predictions.dtype == dtype
    np.testing.assert_array_equal(predictions, model.predict(NEW.astype(dtype)))


@pytest.mark.long
@pytest.mark.parametrize("cls", [estimators.KernelRidge, estimators.KernelPCA])
def test_scikit_learns_checks(cls):
    check_estimator(cls(), on_skip=None)
