import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from expfam_jax._special.functions.differences import (
    exact_difference,
    log_ratio,
    product_difference,
)
from expfam_jax._special.functions.elementary import log1p_unit
from expfam_jax._special.functions.exponents import log_positive
from expfam_jax._special.functions.gamma import lgamma, stirling_remainder

pytestmark = pytest.mark.accuracy


def derivatives(fn, x, count):
    """Of orders 0 to count - 1, by autodiff."""
    fns = [fn]
    for _ in range(count - 1):
        fns.append(jax.grad(fns[-1]))
    return jax.jit(jax.vmap(lambda x: jnp.stack([f(x) for f in fns])))(x)


@pytest.mark.quick
def test_lgamma_and_its_remainder_to_the_third_derivative(dtype):
    x = np.append(np.geomspace(1e-6, 1e8, 60), [1, 2, 3.999, 4, 9.999, 10]).astype(dtype)
    with mp.workdps(60):
        whole, stirling = [], []
        for v in map(mp.mpf, x.tolist()):
            whole.append([mp.loggamma(v), *(mp.psi(n, v) for n in range(3))])
            value = (v - 0.5) * mp.log(v) - v + mp.log(2 * mp.pi) / 2
            stirling.append([value, mp.log(v) - 0.5 / v, 1 / v + 0.5 / v**2, -(v**-2) - v**-3])
        rest = (np.array(whole) - np.array(stirling)).astype(float)
    whole, eps = np.array(whole, float), np.finfo(dtype).eps

    error = abs(derivatives(lgamma, x, 4) - whole) / np.maximum(abs(whole), [1, 1, 0, 0])
    assert error.max() <= 50 * eps
    # The remainder is always added to Stirling's term in log x, which sets its scale.
    scale = np.maximum(abs(rest), x[:, None].astype(float) ** -np.arange(4))
    assert np.max(abs(derivatives(stirling_remainder, x, 4) - rest) / scale) <= 50 * eps


def test_product_difference_keeps_what_rounding_the_products_would_lose():
    a, b, c = np.random.default_rng(0).uniform(1, 1e3, (3, 1000)).astype(np.float32)
    d = a * b / c
    want = a.astype(float) * b - c.astype(float) * d
    error = abs(jax.jit(product_difference)(a, b, c, d) - want)
    assert np.max(error / (a * b)) <= 2.0**-32


def test_log_ratio_beyond_the_range_of_the_ratio():
    value, slope = jax.jit(jax.value_and_grad(log_ratio))(np.float32(1e30), np.float32(1e-30))
    assert_allclose([value, slope], [60 * np.log(10), 1e-30], rtol=1e-6)


def test_exact_difference_is_not_simplified_away_around_a_constant():
    x = np.random.default_rng(0).random(50, np.float32)
    rounded, lost = np.array(jax.jit(lambda x: exact_difference(x, jnp.float32(1e4)))(x), float)
    assert np.array_equal(rounded + lost, x.astype(float) - 1e4)


@pytest.mark.quick
def test_the_logarithms_of_a_known_range_are_right_to_three_roundings(dtype):
    limits, rng = np.finfo(dtype), np.random.default_rng(0)
    close = np.geomspace(limits.eps, 0.5, 50)
    spread = np.exp(rng.uniform(np.log(limits.tiny), np.log(limits.max), 300))
    x = np.r_[limits.tiny, limits.max, 1, 1 + close, 1 - close, spread].astype(dtype)
    u = np.r_[-0.5, 0, 1, 1e-30, close, -close, rng.uniform(-0.5, 1, 300)].astype(dtype)
    for ours, exact, at, slope in (
        (log_positive, mp.log, x, 1 / x),
        (log1p_unit, mp.log1p, u, 1 / (1 + u)),
    ):
        value, derivative = derivatives(ours, at, 2).T
        assert_allclose(value, [float(exact(v)) for v in at.tolist()], rtol=3 * limits.eps)
        assert_allclose(derivative, slope, rtol=3 * limits.eps, atol=limits.tiny)
