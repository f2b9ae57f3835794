"""Inputs at the edge of float32, and formulas that are finite outside their domain."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.special import gammaln
from scipy import special, stats

from expfam_jax import families


@pytest.mark.long
def test_the_inverse_map_does_not_step_across_a_pole(x64):
    beta = families.Family(
        log_partition=lambda eta: gammaln(eta).sum() - gammaln(eta.sum()),
        statistic=lambda x: jnp.array([jnp.log(x), jnp.log1p(-x)]),
        init=[1.0, 1.0],
    )
    eta = np.array([(a, b) for a in (0.1, 0.5, 1, 5) for b in (0.5, 2, 20, 500)])
    mu = special.digamma(eta) - special.digamma(eta.sum(axis=1, keepdims=True))
    np.testing.assert_allclose(beta.natural_parameters(mu), eta, rtol=1e-8)


def test_the_inverse_map_keeps_the_digits_of_a_tiny_mean_beside_large_ones(x64):
    classes = families.Family(
        log_partition=lambda eta: jnp.log(1 + jnp.exp(eta).sum()),
        statistic=lambda x: 1.0 * (x == jnp.arange(3)),
        init=np.zeros(3),
    )
    eta = np.c_[np.linspace(-60, 0, 40), np.random.default_rng(0).normal(size=(40, 2))]
    mu = special.softmax(np.c_[eta, np.zeros(40)], axis=1)[:, :3]
    np.testing.assert_allclose(classes.natural_parameters(mu), eta, rtol=0, atol=1e-11)


def test_the_inverse_map_reaches_a_concentrated_member_in_float32():
    poisson = families.Family(
        log_partition=lambda eta: jnp.exp(eta[0]), statistic=jnp.atleast_1d, init=[0.0]
    )
    mu = np.array([[1e10], [1e14]], np.float32)
    np.testing.assert_allclose(poisson.natural_parameters(mu), np.log(mu), rtol=1e-6)


def test_weights_may_be_tiny_and_a_row_without_weight_huge():
    fitted = families.Normal.fit([1.0, 2.0, 1e20], weights=np.array([1e-60, 1e-60, 0]))
    np.testing.assert_allclose([fitted.loc, fitted.scale], [1.5, 0.5], rtol=1e-6)


@pytest.mark.parametrize(
    ("member", "log", "slope"),
    [
        (
            lambda a: families.Dirichlet(a * np.float32([1, 2, 3])),
            lambda x: jnp.log(x[:, 0]),
            special.polygamma(1, 0.02) - 6 * special.polygamma(1, 0.12),
        ),
        (lambda a: families.Gamma(a, 1.0), jnp.log, special.polygamma(1, 0.02)),
        (lambda a: families.Beta(1.0, a), lambda x: jnp.log(1 - x), 1 / 0.02**2),
    ],
    ids=["Dirichlet", "Gamma", "Beta"],
)
def test_draws_held_in_the_support_keep_the_slope_of_their_logarithm(member, log, slope):
    def mean(a):
        return log(member(a).sample(jax.random.key(0), 20_000)).mean()

    np.testing.assert_allclose(jax.jit(jax.grad(mean))(0.02), slope, rtol=0.03)


@pytest.mark.parametrize("impl", ["rbg", "unsafe_rbg"])
def test_rejection_ends_for_mapped_rbg_keys(impl):
    keys = jax.random.split(jax.random.key(0, impl=impl), 3000)
    draws = jax.jit(jax.vmap(families.Gamma(2.0, 1.0).sample))(keys)
    assert stats.kstest(draws, stats.gamma(2).cdf).pvalue > 1e-3


def test_a_fisher_matrix_that_cannot_fit_is_refused(monkeypatch):
    monkeypatch.setattr("expfam_jax._core.memory.device_memory", lambda: 64e9)
    with pytest.raises(MemoryError, match=r"Fisher matrix of shape \(99999, 99999\)"):
        families.Categorical(np.zeros(100_000)).family.fisher(np.zeros(99_999))


def test_kl_from_a_narrower_normal_to_a_full_one():
    full = np.array([[2.0, 0.5], [0.5, 1.0]])
    q, inverse = families.MultivariateNormal([0.0, 0.0], full), np.linalg.inv(full)
    want = (4 * np.trace(inverse) + inverse[0, 0] - 2 + np.log(np.linalg.det(full) / 16)) / 2
    diagonal = families.MultivariateNormalDiag([1.0, 0.0], [2.0, 2.0])
    for p in (diagonal, families.MultivariateNormalIsotropic([1.0, 0.0], 2.0)):
        np.testing.assert_allclose(families.kl(p, q), want, rtol=1e-5)
