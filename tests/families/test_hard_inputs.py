"""Inputs at the edge of float32, and formulas that are finite outside their domain."""

import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.special import gammaln
from scipy.special import digamma

from expfam_jax import PrecisionWarning, families


def test_the_inverse_map_does_not_step_across_a_pole(x64):
    beta = families.Family(
        log_partition=lambda eta: gammaln(eta).sum() - gammaln(eta.sum()),
        statistic=lambda x: jnp.array([jnp.log(x), jnp.log1p(-x)]),
        init=[1.0, 1.0],
    )
    eta = np.array([(a, b) for a in (0.1, 0.5, 1, 5) for b in (0.5, 2, 20, 500)])
    mu = digamma(eta) - digamma(eta.sum(axis=1, keepdims=True))
    np.testing.assert_allclose(beta.natural_parameters(mu), eta, rtol=1e-8)


def test_the_inverse_map_reaches_a_concentrated_member_in_float32():
    poisson = families.Family(
        log_partition=lambda eta: jnp.exp(eta[0]), statistic=jnp.atleast_1d, init=[0.0]
    )
    mu = np.array([[1e10], [1e14]], np.float32)
    np.testing.assert_allclose(poisson.natural_parameters(mu), np.log(mu), rtol=1e-6)


def test_weights_may_be_tiny_and_a_row_without_weight_huge():
    fitted = families.Normal.fit([1.0, 2.0, 1e20], weights=np.array([1e-60, 1e-60, 0]))
    np.testing.assert_allclose([fitted.loc, fitted.scale], [1.5, 0.5], rtol=1e-6)


def test_a_cast_that_shows_at_a_normals_scale_warns():
    with pytest.warns(PrecisionWarning, match="`x`.*times the scale"):
        families.Normal(1.7e9, 10.0).log_prob(np.array([1.7e9 + 50]))
    with pytest.warns(PrecisionWarning, match="`loc`"):
        families.Normal(1.7e9 + 50, 10.0)
