"""Fits of spins against scikit-learn's regressions and against the exact likelihood."""

import itertools

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn.linear_model import LogisticRegression

from expfam_jax import ConvergenceError, InfeasibleError, families, models
from tests.families.structured.test_spins import ising, lattice, listed, potts

KEY = jax.random.key(0)
pytestmark = pytest.mark.usefixtures("x64")


@pytest.mark.parametrize("alpha", [0.0, 0.05])
def test_pseudolikelihood_is_a_logistic_regression_of_each_spin(alpha):
    x = np.asarray(ising(8).sample(KEY, 1500))
    weights, slopes = np.random.default_rng(0).exponential(size=1500), np.zeros((8, 8))
    for i, others in enumerate(~np.eye(8, dtype=bool)):
        strength = 4 / (alpha * weights.sum()) if alpha else 1e300
        peer = LogisticRegression(C=strength, solver="newton-cholesky", tol=1e-12)
        slopes[i, others] = peer.fit(x[:, others], x[:, i], weights).coef_[0] / 2
    fit = models.ising(x, method="pseudolikelihood", weights=weights, alpha=alpha)
    assert (fit.method, fit.ok) == ("pseudolikelihood", True)
    assert_allclose(fit.member.couplings, (slopes + slopes.T) / 2, atol=1e-7)


@pytest.mark.parametrize("method", [None, "pseudolikelihood"])
@pytest.mark.parametrize(("make", "fit"), [(ising, models.ising), (potts, models.potts)])
def test_the_exact_chances_give_the_member_back(make, fit, method):
    states, logs, _ = listed(make(4))
    found = fit(states, weights=np.exp(logs), method=method)
    assert found.method == (method or "exact")
    assert_allclose(found.member.log_prob(states), logs, atol=1e-7)


@pytest.mark.parametrize(("make", "fit"), [(ising, models.ising), (potts, models.potts)])
def test_a_penalised_exact_fit_is_stationary(make, fit):
    states, logs, _ = listed(make(3))
    member = fit(states, weights=np.exp(logs), alpha=0.1).member
    gap = np.exp(logs) - np.exp(listed(member)[1])
    if make is ising:
        slope = (states.T * gap) @ states
    else:
        marks = np.eye(3)[states]
        slope = 9 * np.einsum("n,nia,njb->ijab", gap, marks, marks)
    assert_allclose(slope, 0.1 * member.couplings, atol=1e-12)


@pytest.mark.parametrize(
    ("make", "fit", "spins"), [(ising, models.ising, 10), (potts, models.potts, 4)]
)
def test_matching_moments_comes_closer_to_the_exact_fit(make, fit, spins):
    rng = np.random.default_rng(0)  # a mixture, which no member fits
    parts = [np.asarray(make(spins, seed).sample(KEY, 1000)) for seed in range(2)]
    x = rng.permutation(np.vstack(parts))
    exact, rough = (fit(x, method=method).member for method in ("exact", "pseudolikelihood"))
    refined = fit(x, method="moments", key=KEY)
    assert (refined.method, refined.ok) == ("moments", True)
    assert families.kl(exact, refined.member) < exact.natural.size / 2**17 * 3
    if make is ising:
        assert families.kl(exact, refined.member) < families.kl(exact, rough)


@pytest.mark.slow
def test_a_lattice_too_large_to_list_is_recovered():
    truth = lattice(6, 0.3)
    x = np.asarray(truth.gibbs(KEY, 20_000, thin=10).draws)
    assert models.ising(x).method == "pseudolikelihood"
    assert_allclose(
        models.ising(x, method="moments", key=KEY).member.couplings, truth.couplings, atol=0.05
    )


def test_chains_that_have_not_mixed_are_never_converged():
    states, logs, _ = listed(families.Ising(np.zeros(10), 0.5 * (1 - np.eye(10))))
    options = {"weights": np.exp(logs), "method": "moments", "key": KEY, "draws": 1000}
    with pytest.raises(ConvergenceError, match="have not mixed: they disagree on the spins"):
        models.ising(states, **options)


@pytest.mark.parametrize("method", ["exact", "pseudolikelihood"])
def test_the_boundary_is_named_and_a_penalty_cures_it(method):
    states = pd.DataFrame(itertools.product([-1, 1], repeat=4), columns=list("abcd"))
    apart = states[(states.b < 0) | (states.d < 0)]
    with pytest.raises(InfeasibleError, match="'b' is never 1 while spin 'd' is 1"):
        models.ising(apart, method=method)
    with pytest.raises(InfeasibleError, match="spins 'a', 'b', 'c' never occur"):
        models.ising(states[abs(states.a + states.b + states.c) < 3], method=method)
    member = models.ising(apart, method=method, alpha=0.1).member
    assert member.couplings[1, 3] < -0.3
    assert_allclose(member.log_prob(apart.iloc[:, ::-1]), member.log_prob(apart.to_numpy()))


@pytest.mark.parametrize(
    ("change", "options", "error", "message"),
    [
        (lambda x: (x + 1) / 2, {}, ValueError, r"2 \* spins - 1"),
        (lambda x: x.assign(b=np.nan), {}, ValueError, "column 'b'"),
        (lambda x: x.assign(b=1), {"alpha": 1}, InfeasibleError, "'b' is never -1"),
        (lambda x: x, {"method": "pseudo-likelihood"}, ValueError, "Did you mean"),
        (lambda x: x, {"method": "moments"}, TypeError, "key"),
        (lambda x: x, {"draws": 10}, ValueError, "applies only"),
    ],
)
def test_bad_input_is_named(change, options, error, message):
    x = pd.DataFrame(itertools.product([-1, 1], repeat=3), columns=list("abc"))
    with pytest.raises(error, match=message):
        models.ising(change(x), **options)


def test_a_loose_tolerance_is_not_taken_for_a_boundary():
    x = np.asarray(ising(8).sample(KEY, 1500))
    loose, tight = (models.ising(x, method="pseudolikelihood", tolerance=t) for t in (0.1, 1e-8))
    assert_allclose(loose.member.couplings, tight.member.couplings, atol=0.1)
