"""Inputs on which the textbook forms lose all their digits."""

import jax
import mpmath as mp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special

from expfam_jax import families
from expfam_jax._special.functions.differences import product_difference

pytestmark = pytest.mark.accuracy


@pytest.fixture(autouse=True)
def digits():
    with mp.workdps(100):
        yield


@pytest.mark.quick
def test_bernoulli_curvature_and_kl_slope_survive_a_large_logit(dtype):
    rtol = 200 * np.finfo(dtype).eps
    fisher = families.Bernoulli(0.0).family.fisher([[40.0], [-40.0]])
    assert_allclose(fisher, 4.248354255291589e-18, rtol=rtol)
    slope = jax.grad(lambda t: families.kl(families.Bernoulli(t), families.Bernoulli(0.0)))(30.0)
    assert_allclose(slope, 2.807286890651527e-12, rtol=rtol)


def test_categorical_fisher_survives_a_dominant_logit(dtype):
    eta = [[40.0, 1.0, -2.0], [-40.0, -41.0, -38.0], [0.0, 0.0, 0.0]]
    want = []
    for row in eta:
        p = [mp.exp(v) / (1 + sum(map(mp.exp, row))) for v in row]
        want.append([[a * ((i == j) - b) for j, b in enumerate(p)] for i, a in enumerate(p)])
    got = families.Categorical([0, 0, 0, 0]).family.fisher(eta)
    assert_allclose(got, np.array(want, float), rtol=100 * np.finfo(dtype).eps)


def test_categorical_with_a_class_ruled_out():
    def results(a, b):
        p, q = families.Categorical(a), families.Categorical(b)
        return jax.numpy.stack([p.entropy(), families.kl(p, q), p.log_prob(0)])

    a = np.array([0, 0, -np.inf], np.float32)
    run = jax.jit(lambda a, b: (results(a, b), jax.jacrev(results, (0, 1))(a, b)))
    values, (slope_a, slope_b) = run(a, np.zeros(3, np.float32))
    assert_allclose(values, [np.log(2), np.log(1.5), -np.log(2)], rtol=1e-6)
    assert_allclose(slope_a, [[0, 0, 0], [0, 0, 0], [0.5, -0.5, 0]], atol=1e-6)
    assert_allclose(slope_b[1], [-1 / 6, -1 / 6, 1 / 3], rtol=1e-6)
    assert run(a, a)[0][1] == 0
    assert run(np.zeros(3, np.float32), a)[0][1] == np.inf
    assert run(a, a[::-1].copy())[0][1] == np.inf


def test_poisson_mass_at_a_huge_rate(x64):
    assert_allclose(families.Poisson(5e15).log_prob(5e15), -18.993045686877066, rtol=1e-14)


def test_gamma_density_where_rate_times_x_is_out_of_range():
    a, b, x = np.float32([[0.5, 3, 3], [1e-20, 1e-20, 1e20], [1e-30, 1e-30, 1e30]])
    want = a * np.log(b, dtype=float) + (a - 1) * np.log(x, dtype=float) - special.gammaln(a)
    assert_allclose(families.Gamma(a, b).log_prob(x), [*want[:2], -np.inf], rtol=1e-6)


def test_product_difference_of_factors_of_unlike_sizes():
    a, b, c = np.float32([6.358484e-5, 9.6800776e10, 6154442.5]).tolist()
    got = jax.jit(product_difference)(*np.float32([a, b, c, 1]))
    assert_allclose(got, a * b - c, rtol=1e-6)


@pytest.mark.parametrize("size", [1e-25, 1e20, 1e30])
def test_a_float32_divergence_does_not_overflow_on_the_way(size):
    a, c = np.float32([1, 1.5]) * np.float32(size), np.float32([2, 3]) * np.float32(size)

    def exact(a, c):
        partition = sum(map(mp.loggamma, c)) - mp.loggamma(sum(c))
        partition -= sum(map(mp.loggamma, a)) - mp.loggamma(sum(a))
        means = [mp.digamma(v) - mp.digamma(sum(a)) for v in a]
        return float(partition - sum((v - u) * m for u, v, m in zip(a, c, means, strict=True)))

    with mp.workdps(80):
        want = exact(*([mp.mpf(float(v)) for v in each] for each in (a, c)))
    beta = families.kl(families.Beta(*a), families.Beta(*c))
    assert_allclose([beta, families.kl(*map(families.Dirichlet, (a, c)))], want, rtol=1e-5)


def test_a_float32_inverse_wishart_of_great_concentration_has_a_divergence():
    """Its limit is that of three normal variables, each with half the variance."""
    p, q = (
        families.InverseWishart(n, n * np.eye(2, dtype=n.dtype)) for n in np.float32([1e25, 2e25])
    )
    assert_allclose(families.kl(p, q), 1.5 * (1 - np.log(2)), rtol=1e-5)
