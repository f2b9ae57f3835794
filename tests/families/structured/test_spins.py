"""Ising and Potts members against a list of all their states, and against Onsager's lattice."""

import itertools

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

from expfam_jax import ConvergenceError, InfeasibleError, families

KEY = jax.random.key(0)
pytestmark = pytest.mark.usefixtures("x64")


def ising(spins, seed=0, strength=0.4):
    rng = np.random.default_rng(seed)
    upper = np.triu(rng.normal(size=(spins, spins)), 1) * strength
    return families.Ising(rng.normal(size=spins) * 0.3, upper + upper.T)


def potts(spins, seed=0, values=3):
    rng = np.random.default_rng(seed)
    upper = rng.normal(size=(spins, spins, values, values)) * 0.4
    upper *= np.triu(np.ones((spins, spins)), 1)[..., None, None]
    return families.Potts(rng.normal(size=(spins, values)) / 2, upper + upper.transpose(1, 0, 3, 2))


def listed(member):
    """All states, their log chances, and A."""
    h, j = np.asarray(member.fields), np.asarray(member.couplings)
    if h.ndim == 1:
        states = np.array(list(itertools.product([-1, 1], repeat=len(h))))
        scores = states @ h + np.sum(states @ j * states, axis=1) / 2
    else:
        states = np.array(list(itertools.product(range(h.shape[1]), repeat=len(h))))
        marks = np.eye(h.shape[1])[states]
        scores = (
            np.einsum("nia,ia->n", marks, h) + np.einsum("nia,ijab,njb->n", marks, j, marks) / 2
        )
    return states, scores - special.logsumexp(scores), special.logsumexp(scores)


def lattice(side, coupling):
    ring = np.roll(np.eye(side), 1, 0) + np.roll(np.eye(side), -1, 0)
    links = np.kron(ring, np.eye(side)) + np.kron(np.eye(side), ring)
    return families.Ising(np.zeros(side**2), coupling * links)


def kaufman(side, k):
    """Kaufman's (1949) form of Onsager's solution, for a finite torus."""
    cosines = np.cos(np.pi * np.arange(2 * side) / side)
    gamma = np.arccosh(np.cosh(2 * k) / np.tanh(2 * k) - cosines)
    gamma[0] = 2 * k + np.log(np.tanh(k))
    halves = side * gamma[0::2] / 2, side * gamma[1::2] / 2
    total = sum(np.prod(2 * f(half)) for f in (np.cosh, np.sinh) for half in halves)
    return np.log(total / 2) + side**2 / 2 * np.log(2 * np.sinh(2 * k))


@pytest.mark.parametrize(("make", "spins"), [(ising, 1), (ising, 5), (potts, 3)])
def test_everything_is_as_the_listed_states_have_it(make, spins):
    member, other = make(spins), make(spins, 1)
    states, logs, a = listed(member)
    p, values = np.exp(logs), np.unique(states)
    assert_allclose(member.log_partition(), a, rtol=1e-13)
    assert_allclose(member.log_prob(states), logs, rtol=1e-13)
    assert_allclose(member.mean(), p @ states, atol=1e-14)
    assert_allclose(member.marginals(), np.tensordot(p, states[..., None] == values, 1), atol=1e-14)
    assert_allclose(member.entropy(), stats.entropy(p), rtol=1e-13)
    assert_allclose(families.kl(member, other), p @ (logs - listed(other)[1]), rtol=1e-12)
    assert member.mode().tolist() == states[logs.argmax()].tolist()
    assert member.log_prob(np.full(spins, 7)) == -np.inf
    draws = np.asarray(member.sample(KEY, 20_000))
    counts = (draws[:, None] == states).all(axis=2).sum(axis=0)
    assert stats.chisquare(counts, 20_000 * p).pvalue > 1e-3


@pytest.mark.parametrize(("make", "spins"), [(ising, 7), (potts, 4)])
def test_a_fit_to_the_exact_chances_gives_the_member_back(make, spins):
    member = make(spins)
    states, logs, _ = listed(member)
    assert_allclose(type(member).fit(states, np.exp(logs)).natural, member.natural, atol=1e-9)


def test_a_fit_of_eighteen_spins_matches_means_and_correlations():
    x = np.asarray(ising(18, strength=0.15).sample(KEY, 5000))
    fit = families.Ising.fit(x)
    assert_allclose(fit.mean(), x.mean(axis=0), atol=1e-12)
    assert_allclose(fit.correlations(), x.T @ x / len(x), atol=1e-12)


@pytest.mark.parametrize("coupling", [0.2, 0.44, 0.8])
def test_the_exact_sum_is_onsagers(coupling):
    assert_allclose(lattice(4, coupling).log_partition(), kaufman(4, coupling), rtol=1e-13)


def test_annealing_finds_onsagers_value_within_its_error():
    value, error = lattice(8, 0.44).estimate_log_partition(KEY)
    assert abs(value - kaufman(8, 0.44)) < 3 * error < 0.15
    with pytest.raises(ConvergenceError, match="Raise `steps`"):
        lattice(8, 0.44).estimate_log_partition(KEY, steps=2)


@pytest.mark.parametrize(
    ("spins", "strength", "field"),
    [(12, 10, 0.0), pytest.param(60, 4, 0.05, marks=pytest.mark.slow)],
)
def test_annealing_counts_every_phase(spins, strength, field):
    """With all pairs alike, A is a sum over the counts of the three values."""
    counts = np.array(
        [(i, j, spins - i - j) for i in range(spins + 1) for j in range(spins + 1 - i)]
    )
    logs = special.gammaln(spins + 1) - special.gammaln(counts + 1).sum(1) + field * counts[:, 0]
    exact = special.logsumexp(logs + strength / spins * special.comb(counts, 2).sum(1))
    member = families.Potts(
        np.tile([field, 0, 0], (spins, 1)), strength / spins * (1 - np.eye(spins))
    )
    value, error = member.estimate_log_partition(KEY, steps=3000)
    assert abs(value - exact) < 3 * error < 0.3


def test_a_fit_works_in_both_precisions_in_one_process():
    x = np.random.default_rng(0).choice([-1, 1], (200, 3))
    with jax.enable_x64(False):
        assert_allclose(
            families.Ising.fit(x).natural, jax.jit(families.Ising.fit)(x).natural, atol=1e-6
        )


def test_gibbs_draws_and_annealing_of_a_potts_model():
    member = potts(3)
    (states, logs, a), found = listed(member), member.gibbs(KEY, 12_800, thin=5)
    counts = (np.asarray(found.draws)[:, None] == states).all(axis=2).sum(axis=0)
    assert stats.chisquare(counts, 12_800 * np.exp(logs)).pvalue > 1e-3
    value, error = member.estimate_log_partition(KEY, steps=50)
    assert abs(value - a) < 3 * error < 0.1


def test_chains_that_have_not_mixed_are_named():
    couplings = np.zeros((3, 3))
    couplings[0, 2] = couplings[2, 0] = 9
    member = families.Ising(pd.Series(0.0, list("abc")), couplings)
    with pytest.raises(ConvergenceError, match=r"spins '[ac]', '[ac]', with"):
        member.gibbs(KEY, 100)
    assert not member.gibbs(KEY, 100, throw=False).ok


def test_moments_on_the_boundary_are_named():
    states = pd.DataFrame(itertools.product([-1, 1], repeat=4), columns=list("abcd"))
    with pytest.raises(InfeasibleError, match="'b' is never 1 while spin 'd' is 1"):
        families.Ising.fit(states[(states.b < 0) | (states.d < 0)])
    with pytest.raises(InfeasibleError, match="spins 'a', 'b', 'c' never occur"):
        families.Ising.fit(states[abs(states.a + states.b + states.c) < 3])


@pytest.mark.parametrize("make", [ising, potts])
def test_the_monte_carlo_check_passes(make):
    assert families.check_moments(make(3), KEY).ok


def test_bad_input_is_named():
    with pytest.raises(ValueError, match="symmetric"):
        families.Ising(np.zeros(2), [[0, 1], [0, 0]])
    with pytest.raises(ValueError, match=r"2 \* x - 1"):
        families.Ising.fit(np.eye(3))
    with pytest.raises(ValueError, match="estimate_log_partition"):
        ising(25).log_partition()
