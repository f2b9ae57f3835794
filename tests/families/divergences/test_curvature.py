"""At p = q, the Hessian of the KL divergence is the Fisher information."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special

from expfam_jax import families
from tests.families.registry import each, row


def second_derivative(fn, at):
    return jax.jit(lambda t: jax.jvp(lambda t: jax.jvp(fn, (t,), (1.0,))[1], (t,), (1.0,))[1])(at)


def test_beta_at_and_away_from_equal_members():
    def divergence(a):
        return families.kl(families.Beta(a, 1.0), families.Beta(2.0, 1.0))

    a = np.float32([2, 0.5, 3])  # the divergence is log(a / 2) + 2 / a − 1
    assert_allclose(jax.jit(jax.vmap(jax.hessian(divergence)))(a), 4 / a**3 - 1 / a**2, rtol=2e-5)


@pytest.mark.slow
def test_dirichlet_in_both_members():
    a = np.float32([1, 3, 2])
    fisher = np.diag(special.polygamma(1, a)) - special.polygamma(1, a.sum())
    hessian = jax.hessian(lambda v: families.kl(*map(families.Dirichlet, (v[:3], v[3:]))))
    want = np.kron([[1, -1], [-1, 1]], fisher)
    assert_allclose(jax.jit(hessian)(np.tile(a, 2)), want, rtol=1e-5)


@pytest.mark.slow
@each()
def test_every_family_along_a_line_through_its_arguments(entry):
    both = entry.ordinary(np.random.default_rng(0), 2)
    start, end = row(both, 0), row(both, 1)

    def member(t):
        moved = {k: v + t * (end[k] - v) for k, v in start.items() if k not in entry.known}
        return entry.build(**start | moved)

    def fisher(t):
        eta, step = jax.jvp(lambda t: member(t).natural, (t,), (1.0,))
        return step @ jax.jvp(member(t).family.mean_parameters, (eta,), (step,))[1]

    got = second_derivative(lambda t: families.kl(member(t), member(-2 * t)), 0.0)
    assert_allclose(got, 9 * jax.jit(fisher)(0.0), rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("member", "fisher"),
    [
        (families.ContinuousBernoulli, 1 / 12),
        (families.Bernoulli, 1 / 4),
        (lambda t: families.Bernoulli(probs=0.5 + t), 4),
        (lambda t: families.Laplace(t, 2.0), 1 / 4),
        (lambda t: families.Categorical([t, 0.0, 0.0]), 2 / 9),
        (lambda t: families.Categorical(probs=[0.5 + t, 0.5 - t]), 4),
        (lambda t: families.Beta(1 + t, 1 - t), np.pi**2 / 3),
        (lambda t: families.VonMises(0.0, 1e-6 + t), 1 / 2),
    ],
)
def test_at_the_ties_between_branches(member, fisher):
    got = second_derivative(lambda t: families.kl(member(t), member(-2 * t)), 0.0)
    assert_allclose(got, 9 * fisher, rtol=1e-4)
