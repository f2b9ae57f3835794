"""Ridge regression and Gaussian processes on centres, against dense NumPy and scikit-learn."""

import pickle
import tracemalloc

import jax
import numpy as np
import pandas as pd
import pytest
from scipy import optimize, stats
from sklearn.gaussian_process.kernels import Matern
from sklearn.kernel_approximation import Nystroem
from sklearn.linear_model import Ridge
from sklearn.metrics.pairwise import rbf_kernel

from expfam_jax import ConvergenceError, Status, estimators, kernels, models
from expfam_jax.models._gaussian_process import fit as process_fit
from expfam_jax.models._gaussian_process import inducing as process_inducing

RNG, KEY = np.random.default_rng(0), jax.random.key(0)
X, NEW, WEIGHTS = RNG.normal(size=(600, 3)), RNG.normal(size=(7, 3)), RNG.uniform(0.5, 2, 600)
Y = 3 + np.sin(2 * X[:, 0]) + X[:, 1] * X[:, 2] + 0.2 * RNG.normal(size=600)
Z, K = X[:40], kernels.RBF(1.0)


def by_features(centres, x, y, alpha, intercept=False, weights=None):
    features = Nystroem(gamma=0.5, n_components=len(centres)).fit(centres)
    fit = Ridge(alpha, fit_intercept=intercept).fit(features.transform(x), y, weights)
    return fit.predict(features.transform(NEW))


@pytest.mark.parametrize("solver", ["cholesky", "cg"])
@pytest.mark.parametrize("intercept", [False, True])
def test_ridge_is_ridge_on_the_features(x64, solver, intercept):
    y, alpha = np.column_stack([Y, 1e3 * X[:, 0]]), np.array([0.01, 2.0])
    options = {"alpha": alpha, "weights": WEIGHTS, "intercept": intercept, "tol": 1e-9}
    fit = models.kernel_ridge(K, X, y, inducing=Z, solver=solver, **options)
    wanted = by_features(Z, X, y, alpha, intercept, WEIGHTS)
    assert fit.ok and fit.solver == solver
    np.testing.assert_allclose(fit.predict(NEW), wanted, rtol=1e-6)


@pytest.mark.slow
def test_a_sample_preconditions_a_mapped_file(x64, tmp_path):
    rng = np.random.default_rng(1)
    np.save(tmp_path / "x.npy", rng.normal(size=(60_000, 3)).astype(np.float32))
    x = np.load(tmp_path / "x.npy", mmap_mode="r")
    y = np.sin(3 * x[:, 0]) + rng.normal(0, 0.1, len(x))
    k, options = kernels.RBF(0.5), {"inducing": 1100, "key": KEY, "alpha": 0.1}
    fit, direct = (models.kernel_ridge(k, x, y, solver=s, **options) for s in ("auto", "cholesky"))
    assert fit.ok and fit.solver == "cg" and fit.x.shape == (1100, 3)
    gap = np.sqrt(np.mean(np.square(fit.predict(x) - direct.predict(x))))
    assert gap < 2e-4 * y.std() and gap / 3 < fit.error < 3 * gap


def test_ridge_does_not_copy_its_points(x64):
    x = np.random.default_rng(0).normal(size=(400_000, 40))
    x[0, 0], y = 0, x[:, 0].copy()
    models.kernel_ridge(kernels.RBF(9.0), x[:20_000], y[:20_000], inducing=x[:8])
    tracemalloc.start()
    assert models.kernel_ridge(kernels.RBF(9.0), x, y, inducing=x[:8]).ok
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < x.nbytes / 2


def test_chosen_centres_are_rows_and_enough_of_them_are_exact(dtype):
    x, y = X[:, :1].astype(dtype), np.sin(X[:, 0])
    fit = models.kernel_ridge(K, x, y, alpha=0.1, inducing=100, key=KEY)
    assert len(fit.x) < 40 and np.isin(fit.x, x).all()
    gram = rbf_kernel(X[:, :1], gamma=0.5)
    wanted = gram @ np.linalg.solve(gram + 0.1 * np.eye(len(x)), y)
    assert fit.predict(x).dtype == dtype
    np.testing.assert_allclose(fit.predict(x), wanted, atol=1e-4)


def test_the_estimator_takes_inducing_points():
    fit = estimators.KernelRidge(0.1, kernel="rbf", gamma=0.5, inducing=Z).fit(X, Y)
    np.testing.assert_allclose(fit.predict(NEW), by_features(Z, X, Y, 0.1), rtol=1e-6)


def test_the_error_of_conjugate_gradients_is_a_bound(x64):
    fit = models.kernel_ridge(K, X, Y, alpha=0.1, solver="cg", tol=1e-2, rank=20)
    exact = models.kernel_ridge(K, X, Y, alpha=0.1)
    assert 0 == exact.error < abs(fit.predict(X) - exact.predict(X)).max() < fit.error
    assert fit.error <= 1e-2 * Y.std()


def dense(lengthscale, amplitude, noise, mean=None, z=Z):
    """Titsias' bound, posterior mean and covariance, from the n × n matrices."""

    def k(a, b):
        return amplitude * Matern(lengthscale, nu=2.5)(a, b)

    def q(a, b):
        return k(a, z) @ np.linalg.solve(k(z, z), k(z, b))

    variances = np.broadcast_to(noise, len(X)) ** 2
    covariance = q(X, X) + np.diag(variances)
    inverse = np.linalg.inv(covariance)
    mean = inverse.sum(0) @ Y / inverse.sum() if mean is None else mean
    bound = stats.multivariate_normal(np.full(len(X), mean), covariance).logpdf(Y)
    bound -= np.sum((amplitude - np.diag(q(X, X))) / variances) / 2
    cross = q(NEW, X)
    return bound, mean + cross @ inverse @ (Y - mean), k(NEW, NEW) - cross @ inverse @ cross.T


def fixed(lengthscale=1.5, noise=0.3, **options):
    k, options = 2.0 * kernels.Matern52(lengthscale), {"inducing": Z} | options
    return models.gaussian_process(k, X, Y, noise=noise, optimize=False, **options)


@pytest.mark.parametrize(("noise", "mean"), [(0.3, None), (0.3 * WEIGHTS, 2.5)])
def test_a_process_attains_titsias_bound(noise, mean):
    g, (bound, centre, covariance) = fixed(noise=noise, mean=mean), dense(1.5, 2, noise, mean)
    assert g.solver == "inducing" and g.x.shape == X.shape and g.inducing.shape == Z.shape
    for fit in (g, pickle.loads(pickle.dumps(g))):
        np.testing.assert_allclose(fit.log_marginal_likelihood, bound, rtol=1e-8)
        np.testing.assert_allclose(fit.predict(NEW), centre, rtol=1e-7)
        np.testing.assert_allclose(fit.covariance(NEW), covariance, atol=1e-8)
        np.testing.assert_allclose(fit.variance(NEW), np.diag(covariance), atol=1e-8)


@pytest.mark.parametrize("centres", [5, 40, 400])
def test_its_errors_are_bounds(centres):
    g = fixed(inducing=centres, key=KEY, mean=3.0)
    exact = fixed(inducing=None, mean=3.0)
    short = exact.log_marginal_likelihood - g.log_marginal_likelihood
    assert 0 < short <= g.likelihood_error < 20 * short
    gap = np.sqrt(np.mean((g.predict(X) - exact.predict(X)) ** 2))
    assert exact.error == 0 < gap <= g.error < 10 * gap


def test_the_search_ends_at_the_top_of_the_bound():
    g = models.gaussian_process(kernels.Matern52(), X, Y, inducing=Z)
    found = np.log([g.kernel.right.lengthscale, g.kernel.left.value, g.noise])
    best = optimize.minimize(lambda u: -dense(*np.exp(u))[0], found, options={"maxiter": 2})
    assert g.ok and abs(best.fun + g.log_marginal_likelihood) < 0.05


@pytest.mark.slow
def test_second_derivatives_of_the_bound(x64):
    curvature = jax.jit(jax.hessian(lambda a: fixed(a).log_marginal_likelihood))(1.5)
    low, middle, high = (dense(1.5 + step, 2, 0.3)[0] for step in (-1e-3, 0, 1e-3))
    np.testing.assert_allclose(curvature, (low - 2 * middle + high) / 1e-6, rtol=1e-4)


def test_many_points_get_centres_and_a_warning_if_they_are_too_few(monkeypatch):
    monkeypatch.setattr(process_fit, "_DIRECT_POINTS", 100)
    monkeypatch.setattr(process_fit, "_EXACT_POINTS", 100)
    monkeypatch.setattr(process_inducing, "MOST_CENTRES", 40)
    options = {"noise": 0.3, "optimize": False}
    g = models.gaussian_process(K, X[:, 0], Y, **options)
    exact = models.gaussian_process(K, X[:, 0], Y, solver="cholesky", **options)
    assert g.solver == "inducing" and len(g.inducing) < 25
    np.testing.assert_allclose(g.predict(NEW[:, 0]), exact.predict(NEW[:, 0]), atol=1e-3)
    with pytest.warns(UserWarning, match="larger `inducing`"):
        assert models.gaussian_process(K, X, Y, **options).error > 0.3


@pytest.mark.parametrize("model", [models.kernel_ridge, models.gaussian_process])
@pytest.mark.parametrize(
    ("inducing", "message"),
    [
        (0, "`inducing` must be a whole number of at least 1"),
        (True, "`inducing` must be a number of centres"),
        (2.5, "`inducing` must be a whole number"),
        (Z[:, :2], "`inducing` must have the columns"),
        (Z * [1, np.nan, 1], r"inducing\[0, 1\]"),
        (pd.DataFrame(Z, columns=list("abd")), "inducing"),
    ],
)
def test_bad_centres_are_named(model, inducing, message):
    with pytest.raises(ValueError, match=message):
        model(K, pd.DataFrame(X, columns=list("abc")), Y, inducing=inducing)


def test_what_cannot_be_fitted_is_refused():
    with pytest.raises(ValueError, match="`noise` must be positive"):
        fixed(noise=0.0)
    with pytest.raises(ValueError, match="`rank` has no effect"):
        models.kernel_ridge(K, X, Y, inducing=Z, rank=5)
    indefinite = kernels.Sigmoid(scale=2.0, offset=-1.0)
    with pytest.raises(ConvergenceError, match="indefinite"):
        models.kernel_ridge(indefinite, X, Y, inducing=Z)
    assert models.kernel_ridge(indefinite, X, Y, inducing=Z, throw=False).status == Status.STALLED
