"""Gaussian processes against scikit-learn, and the matrix-free solver against the factor."""

import pickle

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, stats
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process import kernels as theirs

from expfam_jax import ConvergenceError, kernels, models


def data(rows):
    rng = np.random.default_rng(0)
    x = rng.uniform(-3, 3, (rows, 2))
    return x, np.sin(2 * x[:, 0]) + x[:, 1] ** 2 / 4 + 0.1 * rng.normal(size=rows), x[:7] + 0.3


def branin(rows, seed=0):
    x = np.random.default_rng(seed).uniform([-5, 0], [10, 15], (rows, 2))
    a, b = x.T
    valley = b - 5.1 / (4 * np.pi**2) * a**2 + 5 / np.pi * a - 6
    return x, valley**2 + 10 * (1 - 1 / (8 * np.pi)) * np.cos(a) + 10


def test_the_posterior_is_scikit_learns_in_float64():
    x, y, new = data(60)
    g = models.gaussian_process(
        2 * kernels.Matern52(1.3), x, y, noise=0.1, mean=0.0, optimize=False
    )
    g = pickle.loads(pickle.dumps(g))
    peer = GaussianProcessRegressor(2 * theirs.Matern(1.3, nu=2.5), alpha=0.01, optimizer=None).fit(
        x, y
    )
    mean, covariance = peer.predict(new, return_cov=True)
    assert_allclose([g.predict(new), g.variance(new)], [mean, covariance.diagonal()], rtol=1e-10)
    assert_allclose(g.covariance(new), covariance, atol=1e-12)
    assert_allclose(g.log_marginal_likelihood, peer.log_marginal_likelihood_value_, rtol=1e-12)


def test_the_likelihood_has_two_derivatives(x64):
    x, y, _ = data(520)

    def ours(logs):
        amplitude, length, variance = jax.numpy.exp(logs)
        options = {"noise": variance**0.5, "mean": 0.0, "optimize": False}
        return models.gaussian_process(
            amplitude * kernels.RBF(length), x, y, **options
        ).log_marginal_likelihood

    peer = GaussianProcessRegressor(
        1.0 * theirs.RBF() + theirs.WhiteKernel(), alpha=0, optimizer=None
    ).fit(x, y)
    slopes, at = (
        lambda logs: peer.log_marginal_likelihood(logs, True)[1],
        np.array([0.5, 0.1, -3.0]),
    )
    along = np.array([1.0, -1.0, 0.5])
    grad, bend = jax.jit(lambda at: jax.jvp(jax.grad(ours), (at,), (along,)))(at)
    assert_allclose(grad, slopes(at), rtol=1e-8)
    assert_allclose(bend, (slopes(at + 1e-5 * along) - slopes(at - 1e-5 * along)) / 2e-5, rtol=1e-5)


def test_the_defaults_reach_the_maximum_in_any_units():
    x, y, new = data(80)
    squares = ((x[:, None] - x) ** 2).sum(axis=2)

    def loss(v):
        covariance = np.exp(v[0] - squares / np.exp(v[1])) + np.exp(v[2]) * np.eye(80)
        return -stats.multivariate_normal.logpdf(y, np.full(80, v[3]), covariance)

    best, g = optimize.minimize(loss, [0, 0, -3, 0]), models.gaussian_process(kernels.RBF(), x, y)
    assert g.ok
    assert_allclose(g.log_marginal_likelihood, -best.fun, rtol=1e-8)
    assert_allclose([g.noise, g.mean], [np.exp(best.x[2] / 2), best.x[3]], rtol=1e-3)
    other = models.gaussian_process(kernels.RBF(), 1e4 * x, 1e6 + 500 * y)
    assert_allclose((other.predict(1e4 * new) - 1e6) / 500, g.predict(new), atol=1e-4)


@pytest.mark.parametrize(
    "k",
    [
        kernels.RBF(np.ones(2)),
        1.0 * kernels.Matern52().on_columns(0) + 1.0 * kernels.Polynomial().on_columns(1),
    ],
)
def test_each_column_has_its_own_units(k):
    x, y, new = data(80)
    want = models.gaussian_process(k, x, y)
    assert want.noise < 0.12
    for units in [1e4, 1], [1e-9, 1], [1e9, 1e-9]:
        g = models.gaussian_process(k, x * units, y)
        assert g.ok
        assert_allclose(g.predict(new * units), want.predict(new), atol=1e-4)


def test_the_search_ends_no_lower_than_the_users_start():
    rng = np.random.default_rng(0)
    x = rng.uniform(0, 1, (80, 6))
    y = np.sin(60 * x[:, 0]) + 0.05 * rng.normal(size=80)
    g = models.gaussian_process(kernels.RBF([0.03, *[50.0] * 5]), x, y)
    assert g.noise < 0.1


@pytest.mark.parametrize("seed", range(3))
def test_a_function_without_noise_is_fitted(seed):
    x, y = branin(60, seed)
    for values in y, x[:, 0], x[:, 0] ** 2 + x[:, 1]:
        g = models.gaussian_process(kernels.Matern52(np.ones(2)), x, values)
        assert g.ok
        assert_allclose(g.predict(x), values, atol=2e-3 * values.std())


@pytest.mark.parametrize("options", [{}, {"noise": 0.1}, {"mean": 0.1}, {"optimize": False}])
def test_a_constant_is_fitted_and_keeps_the_prior(options):
    x, _, new = data(60)
    g = models.gaussian_process(2 * kernels.Matern52(), x, np.full(60, 0.1), **options)
    assert g.ok
    assert_allclose(g.predict(new), 0.1, rtol=1e-12)
    assert_allclose(g.variance(new + 100), 2)


def test_without_the_matrix_the_answers_are_the_same():
    x, y, new = data(600)
    options = {"noise": 0.1, "optimize": False}
    exact, free = (
        models.gaussian_process(kernels.Matern32(), x, y, solver=s, **options)
        for s in ("cholesky", "cg")
    )
    assert_allclose(free.predict(new), exact.predict(new), atol=1e-5)
    assert_allclose(free.variance(new), exact.variance(new), rtol=1e-5)
    assert (
        abs(free.log_marginal_likelihood - exact.log_marginal_likelihood)
        < 3 * free.likelihood_error
        < 10
    )


@pytest.mark.slow
def test_without_the_matrix_the_hyperparameters_are_nearly_the_same():
    x, y, _ = data(2600)
    exact, free = (
        models.gaussian_process(kernels.Matern52(), x, y, solver=s) for s in ("cholesky", "cg")
    )
    again = models.gaussian_process(free.kernel, x, y, noise=free.noise, optimize=False)
    assert free.ok
    assert 0 <= exact.log_marginal_likelihood - again.log_marginal_likelihood < 0.5


def test_bad_input_is_named():
    x, y, _ = data(60)
    with pytest.raises(ConvergenceError, match="singular"):
        models.gaussian_process(kernels.RBF(), x[[0] * 60], y, noise=0, optimize=False)
    with pytest.raises(ValueError, match=r"`y` must have shape \(60,\)"):
        models.gaussian_process(kernels.RBF(), x, y[1:])
    with pytest.raises(TypeError, match="optimize=False"):
        jax.jit(lambda y: models.gaussian_process(kernels.RBF(), x, y))(y)
