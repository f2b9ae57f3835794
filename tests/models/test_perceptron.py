import jax
import numpy as np
import pytest
import sklearn.linear_model
from sklearn.datasets import make_blobs

from expfam_jax import kernels, models

XOR = np.array([[-1.0, -1], [-1, 1], [1, -1], [1, 1]]), np.array([-1, 1, 1, -1])


@pytest.mark.parametrize("cache_size", [200, 0.1])
@pytest.mark.parametrize(("classes", "fit_intercept"), [(2, False), (3, True)])
def test_a_linear_kernel_makes_scikit_learns_updates(classes, fit_intercept, cache_size, x64):
    centres = [[5, 0], [-3, 4], [-3, -5]][:classes]
    x, y = make_blobs(600, centers=centres, random_state=0)
    options = {"fit_intercept": fit_intercept}
    model = models.perceptron(kernels.Linear(), x, y, cache_size=cache_size, **options)
    peer = sklearn.linear_model.Perceptron(shuffle=False, tol=None, **options).fit(x, y)
    assert model.ok
    np.testing.assert_allclose(model.decision_function(x), peer.decision_function(x), atol=1e-9)
    np.testing.assert_array_equal(model.predict(x), y)


def test_xor_needs_a_kernel(dtype):
    x, y = XOR[0].astype(dtype), XOR[1]
    with pytest.warns(RuntimeWarning, match="may not be separable"):
        line = models.perceptron(kernels.Linear(), x, y, max_epochs=20)
    assert not line.ok and line.epochs == 20 and line.decision_function(x).dtype == dtype
    model = models.perceptron(kernels.Polynomial(2), x, y)
    np.testing.assert_array_equal(jax.jit(models.PerceptronFit.predict)(model, x), y)


@pytest.mark.filterwarnings("ignore:The perceptron did not converge")
def test_more_epochs_never_leave_more_errors(x64):
    x, y = make_blobs(100, centers=[[0, 0], [1, 1]], random_state=0)
    fits = [models.perceptron(kernels.Linear(), x, y, max_epochs=n) for n in range(1, 12)]
    errors = [int(np.sum(model.predict(x) != y)) for model in fits]
    assert errors == sorted(errors, reverse=True) == [model.errors[0] for model in fits]
