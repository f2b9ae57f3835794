import jax
import jax.numpy as jnp
import numpy as np
from numpy.testing import assert_allclose
from scipy import special, stats

from expfam_jax._special import samplers

N = 40_000


def test_poisson_in_float32_from_tiny_to_huge_rates():
    rates = np.array([0.01, 9.99, 10, 33.3, 1e4, 1e6, 1e8], np.float32)
    draws = jax.jit(samplers.poisson)(jax.random.key(0), np.tile(rates, (N, 1)))
    jitter = np.random.default_rng(0).random(N)
    for x, rate in zip(np.asarray(draws, float).T, rates.tolist(), strict=True):
        uniform = stats.poisson.cdf(x, rate) - jitter * stats.poisson.pmf(x, rate)
        assert stats.kstest(uniform, "uniform").pvalue > 1e-3
        assert abs(x.var() / rate - 1) < 4 * np.sqrt((2 + 1 / rate) / N)


def test_gamma_logs_and_their_slopes_in_float32_from_tiny_to_huge_shapes():
    shapes = np.array([1e-3, 0.7, 1, 30, 2e3, 1e6, 1e8], np.float32)

    @jax.jit
    def run(a):
        return jax.jvp(
            lambda a: samplers.gamma_factors(jax.random.key(0), a), (a,), (jnp.ones_like(a),)
        )

    (draw, boost), (draw_slope, boost_slope) = np.array(run(np.tile(shapes, (N, 1))), float)
    for log_x, a in zip((np.log(draw) + boost).T, shapes.tolist(), strict=True):
        assert stats.kstest(log_x, stats.loggamma(a).cdf).pvalue > 1e-3
    slope = draw_slope / draw + boost_slope
    error = abs(slope.mean(axis=0) - special.polygamma(1, shapes.astype(float)))
    assert np.all(error < 4 * slope.std(axis=0) / np.sqrt(N) + 1e-6 * slope.mean(axis=0))


def test_uniform_is_not_on_the_grid_of_float32_near_zero():
    u = np.asarray(samplers.uniform(jax.random.key(0), (N,), np.float32), float)
    assert stats.kstest(u, "uniform").pvalue > 1e-3
    assert_allclose(np.mean(u[u < 1e-2] * 2**23 % 1), 0.5, atol=0.06)
