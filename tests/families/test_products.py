"""Products, quotients and powers: the densities must agree at points that played no part."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

from expfam_jax import families as f
from tests.families.scalar.test_quadrature import own_gamma

pytestmark = pytest.mark.usefixtures("x64")
MATRIX = np.array([[2.0, 0.5], [0.5, 1.0]])
MEMBERS = {
    "Normal": lambda t: f.Normal(1e6 + t, 1 / t),
    "Gamma": lambda t: f.Gamma(2 * t, t),
    "InverseGamma": lambda t: f.InverseGamma(2 * t, t),
    "LogNormal": lambda t: f.LogNormal(t, 1 / t),
    "Beta": lambda t: f.Beta(t, 2 * t),
    "Pareto": lambda t: f.Pareto(2.0, 2 * t),
    "ChiSquare": lambda t: f.ChiSquare(2 * t),
    "Poisson": lambda t: f.Poisson(t),
    "InverseGaussian": lambda t: f.InverseGaussian(1.0, t),
    "Bernoulli": lambda t: f.Bernoulli(t),
    "Categorical": lambda t: f.Categorical(probs=np.array([1, t, 0]) / (1 + t)),
    "Dirichlet": lambda t: f.Dirichlet([t, 2 * t, 3.0]),
    "MultivariateNormal": lambda t: f.MultivariateNormal([t, 0.0], MATRIX / t),
    "Wishart": lambda t: f.Wishart(3 * t, MATRIX / t),
    "InverseWishart": lambda t: f.InverseWishart(3 * t, MATRIX * t),
    "NormalGamma": lambda t: f.NormalGamma(1.0, t, 2 * t, t),
    "NormalWishart": lambda t: f.NormalWishart([1.0, 0.0], t, 3 * t, MATRIX / t),
    "Product": lambda t: f.Product(f.Gamma(2 * t, t), f.Normal(t, 1 / t)),
}
QUICK = "Normal", "Gamma", "Categorical", "Product"


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.long] * (n not in QUICK)) for n in MEMBERS]
)
def test_the_result_times_its_normaliser_is_the_product(name):
    p, q = MEMBERS[name](4.0), MEMBERS[name](1.5)
    x = p.sample(jax.random.key(1), 5)
    member, constant = f.multiply(p, q)
    assert_allclose(member.log_prob(x) + constant, p.log_prob(x) + q.log_prob(x), atol=1e-8)
    member, constant = f.power(p, 0.7)
    assert_allclose(member.log_prob(x) + constant, 0.7 * p.log_prob(x), atol=1e-8)


def test_the_base_measure_counts():
    member, constant = f.multiply(f.Gamma(2.0, 1.0), f.Gamma(3.0, 1.0))
    assert_allclose(
        [member.concentration, member.rate, np.exp(constant)], [4, 2, 3 / 16], rtol=1e-14
    )
    back, other = f.divide(member, f.Gamma(3.0, 1.0))
    assert_allclose([back.concentration, back.rate, other], [2, 1, -constant], rtol=1e-14)
    family = own_gamma()
    own, same = f.multiply(family.from_natural([2.0, -1.0]), family.from_natural([3.0, -1.0]))
    assert_allclose([*own.natural, same], [4, -2, constant], rtol=1e-13)


def test_the_normaliser_has_derivatives():
    slope = jax.grad(lambda loc: f.multiply(f.Normal(loc, 1.0), f.Normal(3.0, 2.0))[1])(1.0)
    assert_allclose(slope, 2 / 5, rtol=1e-12)


def test_what_is_no_member_is_refused():
    wide, narrow = f.Normal(0.0, 2.0), f.Normal(0.0, 1.0)
    with pytest.raises(ValueError, match="`p / q` must be a multiple of a member"):
        f.divide(wide, narrow)
    assert np.isnan(jax.jit(f.divide)(wide, narrow)[1])
    with pytest.raises(TypeError, match="log h is not linear"):
        f.power(f.Binomial(5, 0.0), 2)


FORMS = {
    "scale_tril": lambda: f.MultivariateNormal([1.0, 0.0], scale_tril=np.tril(MATRIX)),
    "Bernoulli": lambda: f.Bernoulli(probs=[0.6, 1.0, 0.0]),
    "Product": lambda: f.Product(f.Categorical(probs=[0.3, 0.7, 0.0]), f.Geometric(probs=0.2)),
    "precision_matrix": lambda: f.MultivariateNormal([1.0, 0.0], precision_matrix=MATRIX),
    "Wishart": lambda: f.Wishart(5.0, scale_tril=np.tril(MATRIX)),
    "InverseWishart": lambda: f.InverseWishart(5.0, rate_matrix=MATRIX),
    "ContinuousBernoulli": lambda: f.ContinuousBernoulli(probs=0.6),
    "truncated": lambda: f.truncate(f.Geometric(probs=0.2), 1),
}


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.long] * (i > 2)) for i, n in enumerate(FORMS)]
)
def test_a_product_is_the_carry_of_a_scan(name):
    p = FORMS[name]()
    x = p.sample(jax.random.key(1), 3)
    member, constants = jax.lax.scan(lambda carry, _: f.multiply(carry, p), p, length=3)
    assert_allclose(member.log_prob(x) + constants.sum(0), 4 * p.log_prob(x), atol=1e-10)
    for result, _ in (f.divide(member, p), f.power(p, 0.8)):
        assert jax.tree.structure(result) == jax.tree.structure(p)


def test_a_chance_that_probs_would_round_is_kept_in_logits():
    member, _ = f.power(f.Bernoulli(probs=0.9), 30)
    assert_allclose(member.log_prob(0), -30 * np.log(9), rtol=1e-12)
