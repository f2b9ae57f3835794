"""Drawing functions from a Gaussian process and adding points to it."""

import logging
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import Matern

from expfam_jax import Status, kernels, models

RNG, KEY = np.random.default_rng(0), jax.random.key(0)
X, NEW = RNG.uniform(-2, 2, (14, 2)), RNG.uniform(-2.5, 2.5, (4, 2))
Y, NOISE = np.sin(X[:, 0]) + X[:, 1], RNG.uniform(0.1, 0.4, 14)


def fixed(rows=14, k=None, **options):
    options = {"noise": 0.2, "mean": 0.0, "optimize": False} | options
    return models.gaussian_process(k or kernels.Matern52(), X[:rows], Y[:rows], **options)


def assert_posterior(g, noise=0.2):
    peer = GaussianProcessRegressor(Matern(nu=2.5), alpha=noise**2, optimizer=None).fit(X, Y)
    mean, deviation = peer.predict(NEW, return_std=True)
    np.testing.assert_allclose(g.predict(NEW), mean, atol=2e-5)
    np.testing.assert_allclose(g.variance(NEW), deviation**2, atol=2e-5)


@pytest.mark.parametrize(
    "options", [{}, {"capacity": 16}, {"capacity": 9}, {"solver": "cg"}, {"inducing": X}], ids=str
)
def test_an_update_is_a_fit_to_all_the_points(options):
    g = pickle.loads(pickle.dumps(fixed(8, **options).update(X[8:9], Y[8:9])))
    g = g.update(X[9:], Y[9:])
    np.testing.assert_array_equal(g.x, X)
    assert g.coefficients.shape == Y.shape
    assert_posterior(g)


def test_new_points_may_have_noise_of_their_own():
    g = fixed(8, capacity=16).update(X[8:], Y[8:], noise=NOISE[8:])
    assert_posterior(g, np.r_[np.full(8, 0.2), NOISE[8:]])
    with pytest.raises(ValueError, match="need a `noise`"):
        g.update(X[:1], Y[:1])


def test_a_fit_with_room_is_the_carry_of_a_scan(dtype):
    def add(g, row):
        return g.update(row[0][None], row[1][None]), None

    g = jax.lax.scan(add, fixed(8, capacity=14), (X[8:], Y[8:]))[0]
    assert g.ok
    assert_posterior(g)
    full = jax.jit(add)(g, (X[0], Y[0]))[0]
    assert full.status == Status.INVALID_INPUT
    assert np.isnan(full.log_marginal_likelihood)


def test_a_loop_of_thompson_sampling_compiles_once(caplog):
    grid, traces = np.linspace(0, 1, 200), []

    def objective(x):
        return -((6 * x - 2) ** 2) * np.sin(12 * x - 4)

    @jax.jit
    def propose(g, key):
        traces.append(1)
        return jnp.argmax(g.sample(key, grid))

    k, x = 40.0 * kernels.Matern52(0.2), grid[::99]
    g = models.gaussian_process(k, x, objective(x), noise=0.01, optimize=False, capacity=30)
    for step, key in enumerate(jax.random.split(KEY, 25)):
        with caplog.at_level(logging.INFO if step else logging.ERROR, "expfam_jax"):
            x = grid[None, int(propose(g, key))]
            g = g.update(x, objective(x))
    assert len(traces) == 1 and not caplog.records
    assert abs(grid[g.predict(grid).argmax()] - 0.7572) < 0.01  # Forrester's optimum


MIXED = (
    kernels.Periodic(1.5, period=2.0).on_columns(0) * kernels.RationalQuadratic(2.0)
    + 0.1 * kernels.Polynomial(2, scale=0.5)
    + kernels.Laplacian(3.0) ** 2
)


@pytest.mark.parametrize(
    "options",
    [{"capacity": 16, "noise": NOISE}, {"inducing": X[:5]}, {"k": MIXED}],
    ids=["room", "centres", "mixed"],
)
def test_draws_have_the_posteriors_mean_and_covariance(options):
    g, keys = fixed(**options), jax.random.split(KEY, 4000)
    draws = np.asarray(jax.jit(jax.vmap(lambda key: g.sample(key, NEW, features=32)))(keys))
    white = np.linalg.solve(np.linalg.cholesky(g.covariance(NEW)), (draws - g.predict(NEW)).T)
    assert abs(white.mean(axis=1)).max() < 4 / 4000**0.5
    assert abs(np.cov(white) - np.eye(4)).max() < 4 * (3 / 4000) ** 0.5


def test_a_key_picks_one_function():
    whole = fixed().sample(KEY, np.vstack([X, NEW]))
    for g in (fixed(), fixed(capacity=40), fixed(solver="cg")):
        np.testing.assert_allclose(g.sample(KEY, NEW), whole[14:], atol=1e-4)
    with pytest.raises(TypeError, match="covariance"):
        fixed(k=lambda a, b: jnp.exp(-jnp.sum((a - b) ** 2))).sample(KEY, NEW)
