"""A model that was made with x64 on, and is loaded with it off."""

import pickle

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

from expfam_jax import families, kernels, models

KEY, K = jax.random.key(0), kernels.RBF(1.0)
RNG = np.random.default_rng(0)
X, NEW = RNG.standard_normal((60, 2)), RNG.standard_normal((5, 2))
Y = np.sin(X[:, 0]) + 0.3 * RNG.standard_normal(60)
MODELS = {
    "ridge": (lambda x: models.kernel_ridge(K, x, Y), "predict"),
    "svr": (lambda x: models.svr(K, x, Y), "predict"),
    "svm": (lambda x: models.svm(K, x, Y > 0), "decision_function"),
    "perceptron": (lambda x: models.perceptron(K, x, x[:, 0] > x[0, 0]), "decision_function"),
    "pca": (lambda x: models.kernel_pca(K, x, components=2), "transform"),
    "linear pca": (lambda x: models.kernel_pca(kernels.Linear(), x), "transform"),
    "nystrom": (lambda x: kernels.nystrom(K, x, KEY, rank=10), "transform"),
    "sample": (lambda x: kernels.sample_features(K, x[:8]), "transform"),
    "fourier": (lambda x: kernels.random_fourier_features(K, x, KEY, size=8), "transform"),
    "density": (lambda x: models.kernel_family(K, x, key=KEY, rank=8, nodes=4096), "log_prob"),
    "centred": (lambda x: kernels.kernel_centred_on_point(K, x), None),
    "linear centred": (lambda x: kernels.kernel_centred_on_point(kernels.Linear(), x), None),
}


def loaded(make, method, x, new):
    """The model, its use, and what that gave with x64 on."""

    def use(model, points=new):
        return getattr(model, method)(points) if method else kernels.gram(model, points)

    with jax.enable_x64(True):
        model = make(x)
        want, stored = np.asarray(use(model)), pickle.dumps(model)
    return pickle.loads(stored), use, want


def assert_right_or_refused(model, use, want):
    assert_allclose(use(model), want, atol=1e-5 * abs(want).max())
    with pytest.raises(ValueError, match="jax_enable_x64"):
        jax.jit(use)(model)


@pytest.mark.parametrize("name", MODELS)
def test_near_the_origin_it_can_be_traced(name):
    model, use, want = loaded(*MODELS[name], X, NEW)
    assert_allclose(jax.jit(use)(model, NEW), want, atol=1e-4 * abs(want).max())


@pytest.mark.parametrize("name", MODELS)
def test_far_from_it_even_one_whole_point_is_right_or_refused(name):
    """Float32 holds the new point, so only the model can say that it needs float64."""
    assert_right_or_refused(*loaded(*MODELS[name], X + 1e7 + 0.3, np.full((1, 2), 1e7)))


@pytest.mark.parametrize(
    ("make", "method"),
    [
        (lambda x: models.kernel_ridge(kernels.RBF(3.0), x, Y, alpha=1e-9), "predict"),
        (lambda x: kernels.nystrom(kernels.RBF(3.0), x, KEY, rank=60), "transform"),
        (lambda x: kernels.sample_features(kernels.RBF(3.0), x), "transform"),
    ],
)
def test_terms_that_cancel_are_right_or_refused(make, method):
    assert_right_or_refused(*loaded(make, method, X, NEW))


def test_a_chance_too_small_for_float32_rules_nothing_out():
    def make(x):
        fit = models.hmm(families.Normal, x, 2, key=KEY)
        return fit._replace(initial=np.array([1.0, 1e-60]))

    x = X[:, 0] + 30 * (np.arange(60) > 40)
    assert_right_or_refused(*loaded(make, "log_prob", x, x[-3:]))
