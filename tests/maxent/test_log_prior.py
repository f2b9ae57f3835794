"""Priors given by their logarithms, which may span thousands."""

import warnings
from functools import partial

import jax
import numpy as np
import pandas as pd
import pytest
from scipy import special

from expfam_jax import InfeasibleError, Status, maxent

RNG = np.random.default_rng(0)
X, ENERGIES = RNG.normal(size=(40, 2)), RNG.normal(size=40)
ENERGIES[3] = np.inf
ALLOWED = np.isfinite(ENERGIES)


def posed(span, dtype=np.float64):
    """A problem made from its answer. The rows that have weight lie far down in the prior."""
    multipliers = span * np.array([1.0, -0.5])
    free = -ENERGIES * np.where(np.arange(40) < 8, 1, span * np.sign(ENERGIES))
    logs = (free - X @ multipliers + 7 * span).astype(dtype)
    scores = logs + X @ multipliers
    log_weights = scores - special.logsumexp(scores)
    weights, log_shares = np.exp(log_weights), logs - special.logsumexp(logs.astype(float))
    kl = weights[ALLOWED] @ (log_weights[ALLOWED] - log_shares[ALLOWED])
    return logs, weights @ X, log_weights, multipliers, kl


def check(result, log_weights, multipliers, kl, error):
    np.testing.assert_allclose(result.weights, np.exp(log_weights), atol=error)
    np.testing.assert_allclose(result.log_weights, log_weights, rtol=error, atol=10 * error)
    np.testing.assert_allclose(result.multipliers, multipliers, rtol=error)
    np.testing.assert_allclose(result.kl, kl, rtol=error)
    np.testing.assert_allclose(result.entropy, special.entr(np.exp(log_weights)).sum(), rtol=error)


@pytest.mark.parametrize("span", [1, 50, 3000, 1e6])
def test_targets_are_met_by_rows_whose_prior_underflows(span):
    logs, targets, *answer = posed(span)
    check(maxent.calibrate(X, targets, log_prior=logs), *answer, 1e-8)
    check(maxent.solve(X, targets, log_prior=logs), *answer, 1e-5)


def test_traced_with_the_slope_of_the_divergence(dtype):
    @jax.jit
    @partial(jax.grad, has_aux=True)
    def slope(logs, targets):
        solution = maxent.solve(X.astype(dtype), targets, log_prior=logs)
        return solution.kl, solution

    for span in (1, 1000):
        logs, targets, *answer = posed(span, dtype)
        error = max(1e-8, 30 * span * np.finfo(dtype).eps)
        got, solution = slope(logs, targets.astype(dtype))
        check(solution, *answer, error)
        np.testing.assert_allclose(got, special.softmax(logs) - np.exp(answer[0]), atol=error)
    assert slope(logs, np.array([1.9, 2.1], dtype))[1].status == Status.INFEASIBLE
    assert slope(logs * np.nan, targets.astype(dtype))[1].status == Status.INVALID_INPUT


def test_the_solution_is_a_member_of_the_family(x64):
    logs, _, log_weights, multipliers, _ = posed(3000)
    member = maxent.family(X, log_prior=logs).from_natural(multipliers)
    np.testing.assert_allclose(member.log_prob(np.arange(40)), log_weights, atol=1e-9)


def test_feasibility_is_that_of_the_rows_with_a_finite_value():
    faces, logs = np.arange(1, 7), np.array([0, -2e3, -4e3, -6e3, -9e3, -np.inf])
    edge = maxent.calibrate(faces, 5, log_prior=logs)
    assert edge.excluded.tolist() == [0, 1, 2, 3] and np.isclose(edge.kl, 9e3)
    with pytest.raises(InfeasibleError, match="from 1 to 5"):
        maxent.calibrate(faces, 5.5, log_prior=logs)


def test_tables_take_it_as_they_take_the_prior():
    logs = 25 * np.sin(np.arange(40) // 2) - 0.1 * ENERGIES
    table = pd.DataFrame({"x": X[:, 0], "home": np.arange(40) // 2, "part": np.arange(40) // 20})
    given = {"by": "part", "household": "home"}
    targets = {0: {"x": 0.1}, 1: {"x": maxent.Interval(0.1, 0.2)}}
    with warnings.catch_warnings(action="ignore", category=maxent.WeightWarning):
        plain = maxent.calibrate(table, targets, prior=np.exp(logs), **given)
        ours, far = (
            maxent.calibrate(table.assign(e=logs + shift), targets, log_prior="e", **given)
            for shift in (0, -1e4)
        )
    assert np.isclose(ours.population, plain.population) and far.population is None
    for result in (ours, far):
        np.testing.assert_allclose(result.log_weights, plain.log_weights, atol=1e-6)
        assert np.isclose(result.kl, plain.kl)
    np.testing.assert_allclose(far.weigh(table, log_prior=logs - 1e4), plain.weights, rtol=1e-6)


@pytest.mark.parametrize("fit", [maxent.solve, maxent.calibrate])
def test_bad_values_are_named(fit):
    for given, message in [
        ({"log_prior": [0, 0, 0], "prior": [1, 1, 1]}, "not both"),
        ({"log_prior": [0, np.nan, 0]}, r"log_prior\[1\] is nan"),
        ({"log_prior": [0, 0, np.inf]}, r"log_prior\[2\] is inf"),
        ({"log_prior": [-np.inf] * 3}, "every row"),
        ({"log_prior": [0, 0]}, "one entry per row"),
    ]:
        with pytest.raises(ValueError, match=message):
            fit([1, 2, 3], 2, **given)


def test_float32_stays_float32_with_x64_on(x64):
    x = X[:, 0].astype(np.float32)
    logs = -37.3 * (x - 0.7) ** 2 + 11.1
    found, wide = (maxent.solve(x.astype(t), 0.2, log_prior=logs.astype(t)) for t in "fd")
    assert found.kl.dtype == np.float32 and np.isclose(found.kl, wide.kl, rtol=1e-4)


def test_no_error_of_a_total_underflows_to_zero():
    def total(**prior):
        e = maxent.calibrate(X, [0.1, 0.1], **prior).total(X[:, 0] ** 2)
        return e.standard_error / e.estimate

    assert np.isclose(total(log_prior=np.full(40, -299.0)), total(prior=np.ones(40)))
    with pytest.raises(ValueError, match="population"):
        total(log_prior=np.full(40, -400.0))
    assert np.isclose(total(prior=np.full(40, 1e-170)), total(prior=np.ones(40)))
