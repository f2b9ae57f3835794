import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import sklearn.svm
from sklearn.metrics.pairwise import rbf_kernel

from expfam_jax import kernels, models
from expfam_jax._core.errors import Status
from expfam_jax.models._shared import gram_rows

K = kernels.RBF(1.0)


def blobs(n, classes=2):
    rng = np.random.default_rng(0)
    y = rng.integers(classes, size=n)
    return rng.standard_normal((n, 2)) + 1.5 * np.column_stack([np.cos(2 * y), np.sin(2 * y)]), y


def reference(x, y, weights=None, **options):
    peer = sklearn.svm.SVC(gamma=0.5, tol=1e-9, decision_function_shape="ovo", **options)
    return peer.fit(x, y, weights)


@pytest.mark.parametrize("classes", [2, 4])
def test_weighted_scores_are_scikit_learns(classes, dtype):
    x, y = blobs(150, classes)
    weights = np.random.default_rng(1).uniform(0.2, 3, len(x))
    options = {"C": 2.0, "class_weight": {1: 3.0}}
    model = models.svm(K, x.astype(dtype), y, sample_weight=weights, tol=1e-4, **options)
    peer, scores = reference(x, y, weights, **options), model.decision_function(x.astype(dtype))
    assert model.ok and scores.dtype == dtype
    np.testing.assert_allclose(scores, peer.decision_function(x), atol=1e-3)
    np.testing.assert_array_equal(model.predict(x.astype(dtype)), peer.predict(x))


@pytest.mark.parametrize(("classes", "cache_size"), [(2, 200), (2, 1), (3, 8)])
def test_working_sets_reach_the_optimum_within_the_cache(classes, cache_size, x64, monkeypatch):
    sizes, gram = [], gram_rows.whole_gram
    monkeypatch.setattr(
        gram_rows, "whole_gram", lambda k, x, *size: sizes.append(len(x)) or gram(k, x, *size)
    )
    x, y = blobs(1200, classes)
    model = models.svm(K, x, y, tol=1e-5, cache_size=cache_size)
    assert (max(sizes) < len(x)) == (cache_size < 200)
    expected = reference(x, y).decision_function(x[:99])
    np.testing.assert_allclose(model.decision_function(x[:99]), expected, atol=1e-3)


@pytest.mark.parametrize("rows", [256, 600, gram_rows.TILED + 1])
def test_a_gram_matrix_is_the_same_from_tiles_or_whole(rows, x64):
    x = blobs(rows)[0]
    expected = rbf_kernel(x, gamma=0.5)
    np.testing.assert_allclose(gram_rows.whole_gram(K, x), expected, atol=1e-13)


def test_the_gap_is_the_primal_less_the_dual_even_when_cut_short(x64):
    x, y = blobs(150)
    with pytest.warns(RuntimeWarning, match="in 20 steps.*max_steps"):
        model = models.svm(K, x, y, C=3.0, max_steps=20)
    assert model.status == Status.MAX_STEPS and not model.ok
    beta = np.asarray(model.coefficients[:, 0])
    norm = beta @ rbf_kernel(model.support_vectors, gamma=0.5) @ beta
    hinge = np.maximum(0, 1 - (2 * y - 1) * model.decision_function(x))
    gap = norm / 2 + 3 * hinge.sum() - (np.abs(beta).sum() - norm / 2)
    np.testing.assert_allclose(model.duality_gap, [gap], rtol=1e-10)
    assert abs(beta.sum()) < 1e-12
    assert 0 <= models.svm(K, x, y, C=3.0, tol=1e-10).duality_gap[0] < 1e-7


def test_zero_weights_leave_out_rows_and_classes(x64):
    x, y = blobs(150, 3)
    kept = (y != 0) & (np.arange(150) % 5 > 0)
    model = models.svm(K, x, y, sample_weight=kept)
    np.testing.assert_array_equal(model.predict(x), reference(x[kept], y[kept]).predict(x))
    np.testing.assert_array_equal(model.support_vectors, x[model.support])


@pytest.mark.parametrize("wide", [False, True])
def test_a_huge_offset_is_separated_or_reported(dtype, wide):
    x = np.array([[1, 99999], [2, 99999]], dtype)
    with jax.enable_x64(wide), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model = models.svm(kernels.Polynomial(2), x, [0, 1])
    assert bool(model.ok) == (dtype == np.float64 or not wide) == (not caught)
    assert not model.ok or model.predict(x).tolist() == [0, 1]


def test_conflicting_duplicates_and_an_indefinite_kernel_stop(x64):
    model = models.svm(K, np.zeros((4, 2)), [0, 1, 0, 1])
    np.testing.assert_array_equal(model.coefficients[:, 0], [-1, -1, 1, 1])
    assert models.svm(lambda a, b: jnp.tanh(4 * a @ b), *blobs(150)).ok


def test_a_tolerance_below_rounding_is_reported(x64):
    x, y = blobs(150)
    with pytest.warns(RuntimeWarning, match="rounding in float32"):
        model = models.svm(K, x.astype(np.float32), y, tol=1e-12)
    assert model.status == Status.STALLED and model.duality_gap[0] < 1e-3


def test_the_model_can_be_traced_but_not_the_fit(capsys):
    x, y = blobs(150, 3)
    model = models.svm(K, x, y, progress=True)
    assert "pair 3 of 3" in capsys.readouterr().err
    np.testing.assert_array_equal(jax.jit(models.SVMFit.predict)(model, x), model.predict(x))
    closed = jax.jit(lambda: model.decision_function(x))()
    np.testing.assert_array_equal(closed, model.decision_function(x))
    assert np.isfinite(jax.grad(lambda p: model.decision_function(p).sum())(x)).all()
    with pytest.raises(TypeError, match="cannot be traced"):
        jax.jit(lambda p: models.svm(K, p, y))(x)
    with pytest.raises(ValueError, match="columns of the training points"):
        model.predict(x[0])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"y": [0, 0, 0]}, "one class"),
        ({"y": [0, 1]}, "one label for each"),
        ({"y": [0, 1, 0.5]}, r"y\[2\] is 0.5"),
        ({"C": 0}, "`C` must be a positive"),
        ({"C": 1e40}, "`C` must suit float32"),
        ({"tol": np.nan}, "`tol`"),
        ({"max_steps": 1.5}, "`max_steps`"),
        ({"sample_weight": [1, -1, 1]}, r"sample_weight\[1\]"),
        ({"sample_weight": [1, 0, 1]}, "At most one class"),
        ({"class_weight": {7: 1}}, r"names \[7\]"),
        ({"class_weight": {0: -1}}, "not negative"),
        ({"k": lambda a, b: a[0] - b[0]}, "symmetric"),
        ({"k": lambda a, b: jnp.log(a @ b)}, "infinite or NaN"),
    ],
)
def test_bad_input_is_named(change, message):
    with pytest.raises(ValueError, match=message):
        models.svm(**{"k": K, "x": np.eye(3, 2), "y": [0, 1, 0]} | change)
