import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, stats
from sklearn.gaussian_process.kernels import RBF as PeerRBF

from expfam_jax import Status, families, kernels, models
from expfam_jax.kernels import RBF, Linear
from expfam_jax.models._permutation import statistics

KEY = jax.random.key(0)
X = np.random.default_rng(0).normal([0, 3], [1, 2], (20, 2))
TABLE = pd.DataFrame(X, columns=["a", "b"])
Y = (TABLE.a > 0).astype(int)
METHODS = {
    "ridge": lambda x: models.kernel_ridge(RBF(), x, Y).predict,
    "svm": lambda x: models.svm(RBF(), x, Y).decision_function,
    "perceptron": lambda x: models.perceptron(RBF(), x, Y).decision_function,
    "pca": lambda x: models.kernel_pca(RBF(), x, components=2).transform,
    "sample": lambda x: kernels.sample_features(RBF(), x).transform,
}


@pytest.mark.parametrize("name", METHODS)
def test_columns_are_matched_by_name_and_an_offset_costs_nothing(name):
    method = METHODS[name](TABLE)
    assert_allclose(method(TABLE[["b", "a"]]), method(X), atol=1e-6)
    with pytest.raises(ValueError, match="must have the columns"):
        method(TABLE.rename(columns={"a": "c"}))
    far = METHODS[name](TABLE + 1.7e9)(TABLE[["b", "a"]][:1] + 1.7e9)
    assert far.dtype == np.float32
    assert_allclose(far, method(X[:1]), atol=2e-3)


def test_labels_that_disagree_are_refused():
    for call in (
        lambda: models.kernel_ridge(RBF(), TABLE, Y[::-1]),
        lambda: models.kernel_ridge(RBF(), X, Y, weights=Y[::-1]),
        lambda: models.svm(RBF(), TABLE, Y, sample_weight=Y[::-1]),
        lambda: models.perceptron(RBF(), TABLE, Y[::-1]),
        lambda: models.hsic(RBF(), TABLE, Y[::-1]),
        lambda: models.mixture(families.Normal, TABLE, 2, key=KEY, weights=Y[::-1]),
        lambda: kernels.matvec(RBF(), TABLE, Y[::-1]),
        lambda: kernels.gram(2 * RBF(TABLE.std()), TABLE[["b", "a"]]),
    ):
        with pytest.raises(ValueError, match=r"another order|labelled"):
            call()


def test_strict_promotion():
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        assert_allclose(kernels.gram(RBF([1, 2]), X[:7]), PeerRBF([1, 2])(X[:7]), atol=1e-6)


def test_linear_pca_is_that_of_the_centred_data():
    x = np.random.default_rng(0).normal(1000, [3, 2, 1], (200, 3))
    u, s, _ = np.linalg.svd(x - x.mean(axis=0), full_matrices=False)
    fit = models.kernel_pca(Linear(), x)
    assert_allclose(fit.eigenvalues, s**2, rtol=1e-4)
    assert_allclose(abs(fit.transform(x)), abs(u * s), atol=1e-3)


def test_balanced_classes_count_weights_as_rows():
    counts, options = 1 + 3 * Y.to_numpy(), {"class_weight": "balanced", "tol": 1e-5}
    weighted = models.svm(RBF(), X, Y, sample_weight=counts, **options)
    repeated = models.svm(RBF(), X.repeat(counts, 0), Y.repeat(counts), **options)
    assert_allclose(weighted.decision_function(X), repeated.decision_function(X), atol=1e-3)


def test_permutations_in_parts_are_those_made_at_once(patch_traced):
    x, y = X[:19].T.astype(np.float32)
    options = {"key": KEY, "permutations": 70}
    whole = [test(RBF(), x, y, **options) for test in (models.mmd, models.hsic)]
    patch_traced(statistics, "_ENTRIES", 400)
    jax.clear_caches()
    parts = [test(RBF(), x, y, **options) for test in (models.mmd, models.hsic)]
    for got, want in zip(jax.tree.leaves(parts), jax.tree.leaves(whole), strict=True):
        assert_allclose(got, want, atol=1e-6)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The mixture did not converge")
def test_a_flat_likelihood_is_climbed_to_the_top(capsys):
    x = np.random.default_rng(0).normal(np.repeat([0, 1.5], [3750, 1250]))
    fit = models.mixture(families.Normal, pd.DataFrame({"a": x}), 2, key=KEY, progress=True)
    assert "mixture: step" in capsys.readouterr().err
    with pytest.raises(ValueError, match="must have the columns"):
        fit.predict(pd.DataFrame({"b": x}))

    def loss(p):
        one, two = (stats.norm.logpdf(x, *p[i : i + 2]) for i in (1, 3))
        return -np.logaddexp(np.log(p[0]) + one, np.log1p(-p[0]) + two).sum()

    bounds = [(0.01, 0.99), *[(-3, 3), (0.3, 3)] * 2]
    best = -optimize.minimize(loss, [0.75, 0, 1, 1.5, 1], bounds=bounds, tol=1e-13).fun
    assert fit.status == Status.MAX_STEPS or fit.log_likelihood > best - 0.02


def test_what_float32_spoils_is_repeated_in_float64():
    x, y = X.astype(np.float32), Y.to_numpy()
    calls = (
        lambda x: models.mmd(RBF(1e3), x[:10], x[10:] + 3).statistic,
        lambda x: models.kernel_pca(RBF(1e5), x, components=1).transform(x),
        lambda x: models.svm(Linear(), x + 300, y, C=100).decision_function(x + 300),
        lambda x: kernels.gram(kernels.Fisher(families.Gamma(1e4, 1e4)), 1 + x[:, 0] / 100),
    )
    for call in calls:
        with jax.enable_x64(True):
            want = np.asarray(call(x.astype(float)))
        assert_allclose(call(x), want, atol=2e-3 * abs(want).max())
    assert np.isnan(jax.jit(lambda x: models.mmd(RBF(1e3), x, x + 3, key=KEY))(x).p_value)


@pytest.mark.parametrize("fit", [models.svm, models.perceptron])
def test_a_traced_nan_has_no_class(fit):
    new = np.array([X[0], [np.nan, 0.0]])
    assert jax.jit(fit(RBF(), X, Y).predict)(new).tolist() == [Y[0], -(2**31)]


@pytest.mark.parametrize("kernel", [kernels.Matern12, kernels.Matern32, kernels.Matern52])
def test_a_matern_checks_its_lengthscale_and_keeps_its_labels(kernel):
    with pytest.raises(ValueError, match="positive"):
        kernel(-1.0)
    with pytest.raises(ValueError, match="labelled"):
        kernels.gram(kernel(TABLE.std()), TABLE[["b", "a"]])
