"""Intervals, soft targets and ratio bounds, against SLSQP on the primal."""

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import nnls

from expfam_jax import maxent
from tests.maxent.reference import FACES, primal, tilted

SEEDS = st.integers(0, 2**32 - 1)


def mixed_problem(seed):
    """Feasible by construction, with one constraint of each kind."""
    x, t, prior, weights, _ = tilted(seed, k=5, strength=0.2)
    ratios = weights / prior * prior.sum()
    limits = (0.98 * ratios.min(), 1.02 * ratios.max())
    targets = [
        t[0],
        maxent.Interval(t[1] - 0.02, t[1] + 0.2),
        maxent.Interval(upper=t[2]),
        maxent.Within(t[3], 0.05),
        maxent.Soft(t[4] + 1, 0.7),
    ]
    lower = [t[0], t[1] - 0.02, -np.inf, t[3] - 0.05, t[4] + 1]
    upper = [t[0], t[1] + 0.2, t[2], t[3] + 0.05, t[4] + 1]
    return (
        x,
        targets,
        prior,
        limits,
        lambda **kw: primal(x, lower, upper, prior, [0, 0, 0, 0, 0.7], **kw),
    )


@pytest.mark.quick
@given(SEEDS)
@pytest.mark.slow
def test_all_kinds_mixed_on_the_host(seed):
    x, targets, prior, limits, reference = mixed_problem(seed)
    free = maxent.calibrate(x, targets, prior=prior)
    np.testing.assert_allclose(free.weights, reference(), atol=1e-6)
    bounded = maxent.calibrate(x, targets, prior=prior, ratio_bounds=limits)
    np.testing.assert_allclose(bounded.weights, reference(ratios=limits), atol=1e-6)
    np.testing.assert_allclose(bounded.weigh(x, prior=prior), bounded.weights, rtol=1e-8)


@given(SEEDS)
def test_all_kinds_mixed_on_the_device(dtype, seed):
    x, targets, prior, limits, _ = mixed_problem(seed)
    host = maxent.calibrate(x, targets, prior=prior, ratio_bounds=limits)
    targets = jax.tree.map(float, targets)
    s = maxent.solve(x.astype(dtype), targets, prior=prior.astype(dtype), ratio_bounds=limits)
    assert s.weights.dtype == dtype
    np.testing.assert_allclose(s.weights, host.weights, rtol=1e-4 if dtype == np.float32 else 1e-7)


def test_an_interval_binds_at_an_end_or_not_at_all():
    slack = maxent.calibrate(FACES, maxent.Interval(3, 4))
    np.testing.assert_allclose(slack.weights, 1 / 6, rtol=1e-9)
    assert slack.multipliers.tolist() == [0]
    tight = maxent.calibrate(FACES, maxent.Interval(4.5, 5))
    np.testing.assert_allclose(tight.weights, maxent.calibrate(FACES, 4.5).weights, rtol=1e-8)


@pytest.mark.parametrize("error", [1e-4, 1e-2, 1.0, 1e3])
def test_a_soft_target_may_lie_out_of_reach(error):
    c = maxent.calibrate(FACES, maxent.Soft(7.0, error))
    # The optimum trades the miss against the multiplier.
    np.testing.assert_allclose(7 - c.weights @ FACES, error**2 * c.multipliers[0], rtol=1e-7)


def test_a_very_soft_target_leaves_the_prior():
    x = np.random.default_rng(0).normal(size=200)
    for error in np.logspace(3, 6, 7):
        np.testing.assert_allclose(
            maxent.calibrate(x, maxent.Soft(0.4, error)).weights, 0.005, rtol=1e-5
        )


def test_counts_with_an_interval_are_counts_of_the_population():
    margin = {"a": maxent.Interval(200, 250), "b": 450, "c": maxent.Interval(0)}
    c = maxent.calibrate({"g": list("abc")}, {"g": margin}, population=1000)
    np.testing.assert_allclose(c.population_weights, [250, 450, 300])


def test_soft_duplicates_pool_by_precision():
    both = maxent.calibrate(np.c_[FACES, FACES], maxent.Soft([4.0, 5.0], [0.2, 0.1]))
    pooled = maxent.calibrate(FACES, maxent.Soft(4.8, 125**-0.5))
    np.testing.assert_allclose(both.weights, pooled.weights, rtol=1e-8)


def test_a_margins_tolerance_holds_for_all_three_levels():
    levels = np.repeat(["a", "b", "c"], [10, 10, 80])
    c = maxent.calibrate({"g": levels}, {"g": maxent.Within({"a": 30, "b": 30, "c": 40}, 2)})
    shares = [c.weights[levels == level].sum() for level in "abc"]
    np.testing.assert_allclose(shares, [0.29, 0.29, 0.42], atol=1e-9)


def test_ratio_bounds_compare_population_weights_with_the_prior():
    c = maxent.calibrate(FACES, 4.0, prior=np.full(6, 2), population=120, ratio_bounds=(6, 14))
    ratios = c.population_weights / 2
    np.testing.assert_allclose([ratios.min(), ratios.max(), ratios.sum()], [6, 14, 60])


@pytest.mark.parametrize("seed", range(12))
def test_narrow_intervals_on_collinear_columns_do_not_jam(seed):
    rng = np.random.default_rng(seed)
    x = np.c_[np.eye(4)[np.arange(40) % 4], rng.uniform(size=(40, 1)) ** np.arange(1, 5)]
    x = np.c_[x, 2 * x[:, 4] + 1]
    middle = x[x[:, 4] > np.median(x[:, 4])].mean(axis=0)
    half = x.std(axis=0) * rng.choice([1e-5, 0.02, 0.3], 9)
    c = maxent.calibrate(x, maxent.Within(middle, half), max_steps=150)
    # Karush, Kuhn and Tucker: inside the intervals, and at the end that each multiplier pulls to.
    position = (c.weights @ x - middle) / half
    assert np.abs(position).max() < 1 + 1e-3
    pulling = np.abs(c.multipliers) > 1e-6
    np.testing.assert_allclose(position[pulling], -np.sign(c.multipliers[pulling]), atol=1e-3)


def test_bounded_weights_sum_to_one_exactly():
    x, targets, prior, _, _ = tilted(strength=0.1)
    c = maxent.calibrate(x, targets, prior=prior, ratio_bounds=(0.5, 1.6), tolerance=1e-4)
    assert abs(c.weights.sum() - 1) < 1e-15


@pytest.mark.filterwarnings("ignore::expfam_jax.maxent.WeightWarning")
@pytest.mark.parametrize("error", [1e-3, 1e-6])
@pytest.mark.slow
def test_soft_targets_far_out_of_reach_give_the_nearest_moments(error):
    x = np.random.default_rng(0).normal(size=(200, 40))
    c = maxent.calibrate(x, maxent.Soft(np.ones(40), error))
    # The nearest point of the rows' convex hull; the heavy last row makes the weights sum to one.
    weights = nnls(np.vstack([x.T, np.full(200, 1e5)]), np.append(np.ones(40), 1e5))[0]
    np.testing.assert_allclose(c.weights @ x, weights @ x, atol=1e-4)


def test_soft_targets_that_contradict_each_other_meet_halfway():
    x = np.random.default_rng(0).normal(size=200)
    c = maxent.calibrate(np.column_stack([x, x]), maxent.Soft([-1, 1], 1e-6))
    np.testing.assert_allclose(c.weights, maxent.calibrate(x, 0.0).weights, rtol=2e-3)
    assert abs(c.weights @ x) < 1e-8
