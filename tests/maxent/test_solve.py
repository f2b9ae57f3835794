"""`solve`, called eagerly. Most tests share one shape, and so one compilation per dtype."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from scipy.special import logsumexp, softmax

from expfam_jax import (
    ConvergenceError,
    InfeasibleError,
    PrecisionWarning,
    Status,
    families,
    maxent,
    optimize,
)
from tests.maxent.reference import FACES, JAYNES, tilted

SEEDS = st.integers(0, 2**32 - 1)


def close(dtype):
    return 3e-5 if dtype == np.float32 else 1e-8


@pytest.mark.quick
def test_jaynes_die_from_a_list_of_integers():
    die = maxent.solve([1, 2, 3, 4, 5, 6], 4.5)
    assert die.ok
    np.testing.assert_allclose(die.weights, JAYNES, atol=6e-6)
    np.testing.assert_allclose([die.multipliers[0], die.entropy], [0.37105, 1.61358], atol=6e-6)


@given(SEEDS)
def test_every_field_matches_the_known_solution(dtype, seed):
    x, targets, prior, weights, multipliers = tilted(seed)
    s = maxent.solve(x.astype(dtype), targets.astype(dtype), prior=prior.astype(dtype))
    q, tolerance = prior / prior.sum(), close(dtype)
    assert {leaf.dtype for leaf in (s.weights, s.multipliers, s.kl, s.log_partition)} == {dtype}
    np.testing.assert_allclose(s.weights, weights, rtol=tolerance)
    np.testing.assert_allclose(s.multipliers, multipliers, atol=tolerance)
    np.testing.assert_allclose(s.log_partition, logsumexp(x @ multipliers, b=q), atol=tolerance)
    np.testing.assert_allclose(s.entropy, stats.entropy(weights), atol=tolerance)
    np.testing.assert_allclose(s.kl, stats.entropy(weights, q), atol=tolerance)


@given(SEEDS, st.floats(0.05, 5))
def test_no_feasible_distribution_has_more_entropy(x64, seed, concentration):
    rng = np.random.default_rng(seed)
    x, other = rng.normal(size=(40, 3)), rng.dirichlet(np.full(40, concentration))
    s = maxent.solve(x, other @ x, prior=np.ones(40))
    np.testing.assert_allclose(s.weights @ x, other @ x, atol=1e-8)
    # Pythagoras: the entropy that any feasible distribution lacks is its divergence from ours.
    lacking = s.entropy - stats.entropy(other)
    assert lacking >= 0
    np.testing.assert_allclose(lacking, stats.entropy(other, s.weights), atol=1e-7)


def test_no_constraints_give_the_prior_or_the_uniform():
    np.testing.assert_allclose(maxent.solve(np.empty((4, 0)), []).weights, 0.25)
    np.testing.assert_allclose(
        maxent.solve(np.empty((2, 0)), [], prior=[1, 3]).weights, [0.25, 0.75]
    )


def test_targets_from_a_sample_are_its_weighted_means(x64):
    x, _, prior, weights, _ = tilted()
    s = maxent.solve(x, maxent.Sample(x, weights=7 * weights), prior=prior)
    np.testing.assert_allclose(s.weights, weights, rtol=1e-8)
    s = maxent.solve(x, maxent.Sample(x[:25]), prior=prior)
    np.testing.assert_allclose(s.weights @ x, x[:25].mean(axis=0), atol=1e-9)


def test_float32_stays_float32_with_x64_on(x64):
    s = maxent.solve(FACES.astype(np.float32), [4.5])
    assert {leaf.dtype for leaf in jax.tree.leaves(s)} == {np.dtype("float32"), np.dtype("int32")}
    np.testing.assert_allclose(s.weights, JAYNES, atol=6e-6)


HARD = {
    "units": lambda x: x * [1e-15, 1, 1e15],
    "duplicate": lambda x: x[:, [0, 1, 0]],
    "constant": lambda x: np.c_[x[:, :2], np.full(len(x), 0.1)],
    "dummies": lambda x: np.eye(3)[np.arange(len(x)) % 3],
    "outlier": lambda x: np.vstack([[1e9, 0, 0], x[1:]]),
    "shared outlier": lambda x: np.vstack([[1e4, 1e4, 0], x[1:]]),
}


@pytest.mark.parametrize("name", HARD)
def test_hard_columns(name, dtype):
    x = HARD[name](tilted()[0]).astype(dtype).astype(float)
    unit = np.abs(x[1:]).max(axis=0)
    weights = softmax(x @ ([-1, -0.5, 0.7] / unit))
    s = maxent.solve(x.astype(dtype), (weights @ x).astype(dtype), prior=np.ones(40, dtype))
    np.testing.assert_allclose(s.weights, weights, atol=close(dtype) / 10)


@pytest.mark.parametrize(("rows", "excluded"), [(40, 3), (600, 0), (600, 100)])
def test_redundant_columns_are_met_beside_rows_that_do_not_count(rows, excluded, dtype):
    x = np.eye(3, dtype=dtype)[np.arange(rows + excluded) % 3]
    prior = (np.arange(len(x)) < rows).astype(dtype)
    weights = prior * np.exp(x @ [-1, -0.5, 0.7])
    weights /= weights.sum()
    for solve in maxent.solve, jax.jit(maxent.solve):
        s = solve(x, (weights @ x).astype(dtype), prior=prior)
        np.testing.assert_allclose(s.weights, weights, atol=close(dtype) / 10)


def test_a_boundary_target_is_met(dtype):
    x = np.c_[np.eye(3)[np.arange(40) % 3][:, :2], tilted()[0][:, 0]]
    weights = softmax(np.where(np.arange(40) % 3 == 2, -np.inf, x[:, 2]))
    s = maxent.solve(x.astype(dtype), (weights @ x).astype(dtype), prior=np.ones(40, dtype))
    np.testing.assert_allclose(s.weights, weights, atol=close(dtype) / 10)


def test_rounded_float32_shares_are_not_blamed_for_a_lack_of_steps():
    dummies, shares = np.eye(3, dtype=np.float32)[np.arange(40) % 3], np.float32([0.1, 0.2, 0.7])
    assert shares.astype(float).sum() != 1
    with pytest.raises(ConvergenceError, match="max_steps"):
        maxent.solve(dummies, shares, prior=np.ones(40, np.float32), max_steps=1)


def test_a_rare_column_in_many_float32_rows():
    x = np.c_[np.arange(20_000) == 0, np.random.default_rng(0).normal(size=20_000)]
    weights = softmax(x @ [9, 0.3])
    s = maxent.solve(x.astype(np.float32), weights @ x)
    assert np.abs(s.weights - weights).sum() < 1e-5


def test_rows_that_the_prior_excludes_may_hold_anything(dtype):
    x, _, prior, weights, _ = tilted()
    prior[:5], weights[:5] = 0, 0
    targets = weights @ x / weights.sum()
    x[:5] = 1e30
    s = maxent.solve(*(a.astype(dtype) for a in (x, targets)), prior=prior.astype(dtype))
    np.testing.assert_allclose(s.weights, weights / weights.sum(), rtol=close(dtype))


@pytest.mark.parametrize(
    "optimizer",
    [optax.lbfgs(), optax.adam(0.05), optax.chain(optimize.newton(), optax.scale(0.5))],
    ids=["lbfgs", "adam", "chain"],
)
@pytest.mark.long
def test_any_optax_optimiser_can_take_the_defaults_place(optimizer, dtype):
    x, targets, prior, weights, _ = tilted()
    x, targets, prior = (a.astype(dtype) for a in (x * [1, 1e3, 1], targets * [1, 1e3, 1], prior))
    s = maxent.solve(x, targets, prior=prior, optimizer=optimizer)
    np.testing.assert_allclose(s.weights, weights, rtol=close(dtype))
    with pytest.raises(ConvergenceError, match="max_steps"):
        maxent.solve(x, targets, prior=prior, optimizer=optimizer, max_steps=2)


@pytest.mark.parametrize("targets", [[9.0, 0, 0], [1.0, 0, 1.01]], ids=["range", "duplicates"])
def test_failure_raises_or_gives_a_status_and_nan(targets, dtype):
    x, prior = tilted()[0][:, [0, 1, 0]].astype(dtype), np.ones(40, dtype)
    with pytest.raises(InfeasibleError) as caught:
        maxent.solve(x, targets, prior=prior)
    assert np.all((x - targets) @ caught.value.certificate < 0)
    s = maxent.solve(x, targets, prior=prior, throw=False)
    assert s.status == Status.INFEASIBLE and not s.ok
    assert all(
        np.isnan(f).all() for f in (s.weights, s.multipliers, s.entropy, s.kl, s.log_partition)
    )


@pytest.mark.parametrize("door", [maxent.solve, maxent.calibrate])
@pytest.mark.parametrize(
    ("features", "targets", "options", "message"),
    [
        ([[1, 2], [3, np.nan]], [2, 2], {}, r"row 1.*column 1|column 1.*row 1"),
        ([[1, 2], [np.inf, 2]], [2, 2], {"prior": [1, 0]}, r"row 1.*column 0|column 0.*row 1"),
        (FACES, np.nan, {}, "`targets` must be finite"),
        (FACES, [1, 2], {}, "one entry per column, 1 in all, but has 2"),
        (np.ones((3, 2)), np.ones((4, 2)), {}, "maxent.Sample"),
        (np.ones((3, 2)), 1.0, {}, r"shape \(2,\)"),
        (np.ones((3, 2)), maxent.Sample(np.ones((2, 3))), {}, "2 columns, but has 3"),
        (np.empty((0, 2)), [1, 2], {}, "at least one row"),
        (np.ones((2, 2, 2)), [1, 2], {}, r"shape \(2, 2, 2\)"),
        ([[1, 2], [3]], [1, 2], {}, "rectangular"),
        (FACES, 4, {"prior": [1, 1, -1, 1, 1, 1]}, r"prior\[2\] is -1"),
        (FACES, 4, {"prior": np.zeros(6)}, "`prior` is zero in every row"),
        (FACES, 4, {"prior": np.ones(5)}, "`prior` must have one entry per row"),
        (FACES, 4, {"tolerance": 0}, "`tolerance`"),
        (FACES, 4, {"max_steps": 0}, "`max_steps`"),
        (FACES, maxent.Interval(5, 4), {}, "lower ≤ upper"),
        (FACES, maxent.Soft(4, -1), {}, "standard_error` must not be negative"),
        (FACES, maxent.Total(40), {}, "`population`"),
        (FACES, 4, {"ratio_bounds": (2, 0.5)}, "`ratio_bounds` must have"),
    ],
)
def test_bad_input_says_where(door, features, targets, options, message):
    with pytest.raises(ValueError, match=message):
        door(features, targets, **options)


@pytest.mark.parametrize("kind", ["offset", "collinear"])
def test_a_lossy_cast_is_avoided_or_else_refused(kind):
    x = tilted()[0]
    x[:, 2] = 1e6 + x[:, 2] if kind == "offset" else x[:, 0] + 1e-6 * x[:, 2]
    targets = x[:30].mean(axis=0)
    weights = maxent.solve(x, targets).weights
    assert weights.dtype == np.float32
    np.testing.assert_allclose(weights, maxent.calibrate(x, targets).weights, rtol=1e-5)
    with pytest.raises(ValueError, match=r"maxent\.calibrate"):
        jax.jit(lambda t: maxent.solve(x, t))(targets)


@pytest.mark.parametrize("door", [maxent.solve, maxent.calibrate])
@pytest.mark.filterwarnings("ignore::expfam_jax.maxent.WeightWarning")
@pytest.mark.slow
def test_soft_targets_far_out_of_reach_have_an_answer(door):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(1000, 40))
    s = door(x, maxent.Soft(1, 1e-3))
    np.testing.assert_allclose(s.weights @ x, 1 - 1e-6 * s.multipliers, atol=1e-5)
    twice = door(x[:, [0, 0]], maxent.Soft([-1, 1], 1e-6))
    assert abs(twice.weights @ x[:, 0]) < 1e-4


def test_an_exact_column_with_a_large_offset_is_not_taken_for_a_constant():
    narrow = FACES.astype(np.float32) + 4e6
    np.testing.assert_allclose(maxent.solve(narrow, 4e6 + 4.5).weights, JAYNES, atol=6e-6)
    np.testing.assert_allclose(
        maxent.calibrate(FACES + 1e15, 1e15 + 4.5).weights, JAYNES, atol=6e-6
    )
    for door, column in [(maxent.solve, narrow), (maxent.calibrate, FACES + 1e15)]:
        with pytest.raises(InfeasibleError):
            door(column, column[-1] + 2)
    with pytest.warns(PrecisionWarning, match="counts as constant"):
        maxent.solve(np.float32(20240100 + 2 * FACES), 20240108)


def test_a_member_keeps_its_digits_under_an_offset():
    family = maxent.family(FACES.astype(np.float32) + 1e6)
    member = family.from_natural([0.371049])
    np.testing.assert_allclose(np.exp(member.log_prob(np.arange(6))), JAYNES, atol=6e-6)
    np.testing.assert_allclose(member.entropy(), 1.61358, atol=6e-6)


@pytest.mark.slow
def test_a_float64_prior_is_scaled_before_it_is_cast():
    s = maxent.solve(FACES, 4.5, prior=np.full(6, 1e-60))
    np.testing.assert_allclose(s.weights, JAYNES, atol=6e-6)
    rare = maxent.solve(FACES, 5.5, prior=np.r_[np.ones(5), 1e-60])
    np.testing.assert_allclose(rare.weights[4:], 0.5, atol=1e-6)


def test_labels_in_another_order_are_refused():
    table = pd.DataFrame({"a": FACES, "b": FACES**2})
    for targets in (table.mean()[::-1], maxent.Sample(table[["b", "a"]])):
        with pytest.raises(ValueError, match="one order"):
            maxent.solve(table, targets)
    with pytest.raises(ValueError, match=r"`prior` has the index.*another order"):
        maxent.calibrate(table, {"a": 4}, prior=table["b"][::-1])


@pytest.mark.quick
@pytest.mark.long
def test_the_solution_is_a_member_of_an_exponential_family(x64):
    x, targets, prior, _, _ = tilted()
    prior[0] = 0
    s, family = maxent.solve(x, targets, prior=prior), maxent.family(x, prior=prior)
    member = family.from_natural(s.multipliers)
    np.testing.assert_allclose(np.exp(member.log_prob(np.arange(40))), s.weights, rtol=1e-10)
    np.testing.assert_allclose(family.log_partition(member.natural), s.log_partition, atol=1e-12)
    np.testing.assert_allclose(family.mean_parameters(member.natural), targets, atol=1e-9)
    np.testing.assert_allclose(family.natural_parameters(targets), s.multipliers, atol=1e-8)
    np.testing.assert_allclose(member.entropy(), s.entropy, atol=1e-10)
    np.testing.assert_allclose(families.kl(member, family.from_natural(jnp.zeros(3))), s.kl)
    assert families.check_moments(member, jax.random.key(0)).ok


@pytest.mark.slow
def test_large_eager_solves_on_a_cpu_agree_with_compiled_ones(dtype):
    rng = np.random.default_rng(0)
    x, prior = rng.normal(size=(100_001, 20)).astype(dtype), rng.random(100_001).astype(dtype)
    targets, compiled = np.full(20, 0.1, dtype), jax.jit(maxent.solve)
    rtol = 1e-4 if dtype == np.float32 else 1e-7
    for _ in range(2):
        ours, theirs = maxent.solve(x, targets, prior=prior), compiled(x, targets, prior=prior)
        for name in ("weights", "log_partition", "entropy", "kl"):
            assert getattr(ours, name).dtype == dtype
            np.testing.assert_allclose(getattr(ours, name), getattr(theirs, name), rtol=rtol)
        # A column that only rounding tells from a mix of others must not be fitted.
        x[:, 0], targets[0] = x[:, 1] / 3 + x[:, 2], targets[1] / 3 + targets[2]


def test_a_family_of_features_that_float32_cannot_hold():
    family = pickle.loads(pickle.dumps(maxent.family(FACES + 1e9)))
    member = family.from_natural(family.natural_parameters([1e9 + 4.5]))
    np.testing.assert_allclose(np.exp(member.log_prob(np.arange(6))), JAYNES, atol=6e-6)
    with pytest.raises(ValueError, match="x64"):
        jax.jit(lambda member: member.entropy())(member)
