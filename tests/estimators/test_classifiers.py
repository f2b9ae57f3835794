import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import sklearn.svm
from sklearn.datasets import make_blobs, make_circles
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

from expfam_jax import estimators, kernels

CLASSIFIERS = [estimators.SVC, estimators.KernelPerceptron]
RINGS = make_circles(90, noise=0.05, factor=0.4, random_state=0)


def bell(a, b):
    return jnp.exp(-jnp.sum((a - b) ** 2))


@pytest.mark.parametrize("classes", [2, 4])
@pytest.mark.parametrize(
    "options",
    [
        {"class_weight": {"b": 2.0}, "break_ties": True},
        {"kernel": "poly", "degree": 2, "coef0": 1.0, "decision_function_shape": "ovo"},
        {"kernel": "linear", "C": 0.3},
    ],
)
def test_svc_has_scikit_learns_attributes(classes, options):
    x, y = make_blobs(121, centers=classes, center_box=(-2, 2), random_state=3)
    y, weights = np.array(list("dbca"))[y], np.linspace(0.5, 2, len(x))
    ours, peer = (
        cls(tol=1e-9, **options).fit(x, y, weights) for cls in (estimators.SVC, sklearn.svm.SVC)
    )
    for name in ("classes_", "support_", "n_support_", "support_vectors_", "class_weight_"):
        np.testing.assert_array_equal(getattr(ours, name), getattr(peer, name))
    # LIBSVM keeps kernel entries in float32.
    for name in ["dual_coef_", "intercept_"] + ["coef_"] * hasattr(peer, "coef_"):
        np.testing.assert_allclose(getattr(ours, name), getattr(peer, name), atol=1e-3)
    np.testing.assert_allclose(ours.decision_function(x), peer.decision_function(x), atol=1e-4)
    np.testing.assert_array_equal(ours.predict(x), peer.predict(x))


@pytest.mark.parametrize("cls", CLASSIFIERS)
@pytest.mark.parametrize(("kernel", "precision"), [("rbf", np.float32), (bell, np.float64)])
def test_a_pickle_keeps_scores_and_precision(cls, kernel, precision):
    x, y = RINGS[0].astype(precision), RINGS[1]
    fitted = cls(kernel=kernel).fit(x, y)
    scores = pickle.loads(pickle.dumps(fitted)).decision_function(x)
    assert type(scores) is np.ndarray and scores.dtype == precision
    np.testing.assert_array_equal(scores, fitted.decision_function(x))
    np.testing.assert_array_equal(fitted.support_vectors_, x[fitted.support_])
    assert not jax.config.jax_enable_x64


@pytest.mark.parametrize("cls", CLASSIFIERS)
def test_a_search_reaches_the_lengthscale(cls):
    pipeline = make_pipeline(StandardScaler(), cls(kernel=kernels.RBF()))
    name = f"{cls.__name__.lower()}__kernel__lengthscale"
    search = GridSearchCV(pipeline, {name: [1e-3, 1.0]}, cv=2).fit(*RINGS)
    assert search.best_params_ == {name: 1.0} and search.best_score_ > 0.95


@pytest.mark.parametrize("cls", CLASSIFIERS)
def test_stopping_short_warns(cls):
    with pytest.warns(ConvergenceWarning, match="max_iter"):
        cls(kernel="linear", max_iter=2).fit(*RINGS)


@pytest.mark.long
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("estimator", [estimators.SVC(), estimators.KernelPerceptron()], ids=repr)
def test_check_estimator(estimator):
    # scikit-learn's SVC fails these too: gamma="scale" ignores the weights, and tol is loose.
    names = [f"check_sample_weight_equivalence_on_{kind}_data" for kind in ("dense", "sparse")]
    expected = dict.fromkeys(names, "as sklearn.svm.SVC")
    check_estimator(estimator, expected_failed_checks=expected, on_skip=None)


@pytest.mark.long
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_with_a_fixed_gamma_and_a_tight_tolerance_no_check_fails():
    check_estimator(estimators.SVC(gamma=0.1, tol=1e-10), on_skip=None)
