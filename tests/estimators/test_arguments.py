import inspect

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose
from scipy import sparse
from sklearn import clone, config_context, decomposition, kernel_ridge, svm
from sklearn.calibration import CalibratedClassifierCV
from sklearn.pipeline import make_pipeline

from expfam_jax import estimators
from expfam_jax.kernels import RBF

X = np.random.default_rng(0).uniform(1, 2, (30, 2))
Y = (X[:, 0] > X[:, 1]).astype(int)


@pytest.mark.parametrize("peer", [svm.SVC, kernel_ridge.KernelRidge, decomposition.KernelPCA])
def test_arguments_are_taken_or_refused(peer):
    ours = getattr(estimators, peer.__name__)
    assert set(inspect.signature(peer).parameters) <= set(inspect.signature(ours).parameters)
    with pytest.raises(ValueError, match="`gamma=50` applies only"):
        ours(kernel=RBF(1.0), gamma=50).fit(X, Y)


@pytest.mark.parametrize(
    ("options", "x"),
    [
        ({"kernel": "precomputed"}, X @ X.T),
        ({"kernel": "poly", "degree": 2.5, "coef0": -0.1}, X),
        ({"kernel": "additive_chi2", "alpha": 20}, X),
        ({"kernel": lambda a, b, c: c * (a @ b), "kernel_params": {"c": 3}}, X),
        ({}, sparse.csr_array(X)),
    ],
)
def test_ridge_takes_scikit_learns_kernels(options, x):
    classes = estimators.KernelRidge, kernel_ridge.KernelRidge
    assert_allclose(*(cls(**options).fit(x, Y).predict(x[5:9]) for cls in classes), atol=1e-9)


def test_a_precomputed_svc_with_probabilities():
    matrix, options = X @ X.T, {"kernel": "precomputed", "tol": 1e-8}
    ours = estimators.SVC(probability=True, **options).fit(matrix, Y)
    right = svm.SVC(**options).fit(matrix, Y).decision_function(matrix[5:9])
    assert_allclose(ours.decision_function(matrix[5:9]), right, atol=1e-4)
    assert np.mean(ours.predict_proba(matrix).argmax(axis=1) == Y) > 0.8


def test_a_linear_inverse_restores_the_mean():
    pca = estimators.KernelPCA(fit_inverse_transform=True, alpha=1e-6)
    assert_allclose(pca.inverse_transform(pca.fit_transform(X + 1000)), X + 1000, atol=1e-5)


def test_an_inverse_takes_components_by_name():
    pca = estimators.KernelPCA(2, fit_inverse_transform=True, alpha=1e-6)
    scores = pca.set_output(transform="pandas").fit_transform(X)
    assert_allclose(pca.inverse_transform(scores.iloc[:, ::-1]), X, atol=1e-5)


def test_numbered_columns_and_indexes_are_labels():
    table = pd.DataFrame(X)
    ridge = estimators.KernelRidge().fit(table, Y)
    assert_allclose(ridge.predict(table[[1, 0]]), ridge.predict(X))
    for call in (ridge.score, ridge.fit, estimators.SVC().fit):
        with pytest.raises(ValueError, match="another order"):
            call(table, pd.Series(Y)[::-1])


@pytest.mark.parametrize("counts", [(4, 4), (1, 1), (1, 9), (2, 1, 6)])
def test_probabilities_from_small_classes(counts):
    y = np.repeat(np.arange(len(counts)), counts)
    x = np.eye(3)[y] * 4 + X[: len(y), :1] / 9
    chances = estimators.SVC(probability=True, kernel="linear").fit(x, y).predict_proba(x)
    assert_allclose(chances.sum(axis=1), 1)
    assert np.array_equal(chances.argmax(axis=1), y)


def test_probabilities_with_routed_weights():
    weights = np.where(np.arange(30) < 6, 0, X[:, 0])
    plain = estimators.SVC(kernel="linear", tol=1e-9)
    wanted = CalibratedClassifierCV(plain, ensemble=False).fit(X[6:], Y[6:], weights[6:])
    with config_context(enable_metadata_routing=True):
        ours = clone(plain).set_params(probability=True).set_fit_request(sample_weight=True)
        pipeline = make_pipeline(ours).fit(X, Y, sample_weight=weights)
    assert_allclose(pipeline.predict_proba(X), wanted.predict_proba(X), atol=1e-5)


@pytest.mark.parametrize("name", estimators.__all__)
def test_a_record_batch_is_a_table(name):
    table = pd.DataFrame(X * [1, 9], columns=["a", "b"])
    found = []
    for x in (table, pa.RecordBatch.from_pandas(table)):
        ours = getattr(estimators, name)().fit(x, (X[:, 1] > 1.5) * 1)
        found.append((ours.transform if name == "KernelPCA" else ours.predict)(x))
        assert ours.feature_names_in_.tolist() == ["a", "b"]
    assert_allclose(*found, atol=1e-9)
    with pytest.raises(ValueError, match="order"):
        (ours.transform if name == "KernelPCA" else ours.predict)(x.select(["b", "a"]))
