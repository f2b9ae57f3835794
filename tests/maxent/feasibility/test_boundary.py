"""Targets on the edge of what is possible, and beyond it."""

import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import nnls
from scipy.special import softmax

from expfam_jax import InfeasibleError, maxent
from tests.maxent.reference import FACES, feasible

pytestmark = pytest.mark.filterwarnings("ignore::expfam_jax.maxent.WeightWarning")
SEEDS = st.integers(0, 2**32 - 1)


def refusal(*arguments, **options):
    with pytest.raises(InfeasibleError) as caught:
        maxent.calibrate(*arguments, **options)
    return caught.value


@pytest.mark.quick
def test_a_zero_share_gives_an_exact_zero():
    c = maxent.calibrate({"g": ["a", "b", "c"]}, {"g": {"a": 0, "b": 0.5, "c": 0.5}})
    assert c.weights.tolist() == [0, 0.5, 0.5]
    assert c.boundary and c.excluded.tolist() == [0] and "boundary" in repr(c)


@given(SEEDS, st.integers(1, 3))
def test_a_face_of_a_rotated_lattice(seed, pinned):
    rng = np.random.default_rng(seed)
    lattice = rng.integers(0, 3, (600, 5)).astype(float)
    face = np.all(lattice[:, :pinned] == 2, axis=1)
    weights = softmax(np.where(face, lattice @ rng.normal(0, 0.5, 5), -np.inf))
    x = lattice @ rng.normal(size=(5, 5)) + rng.normal(0, 10, 5)
    c = maxent.calibrate(x, weights @ x)
    assert c.excluded.tolist() == np.flatnonzero(~face).tolist()
    np.testing.assert_allclose(c.weights, weights, rtol=1e-6)


def test_near_the_edge_is_not_on_it():
    c = maxent.calibrate(FACES, 6 - 1e-10)
    assert not c.boundary
    np.testing.assert_allclose(c.weights[4], 1e-10, rtol=1e-4)


def test_a_one_sided_bound_at_the_edge():
    x = np.c_[np.repeat(FACES, 2), np.tile([0, 1], 6)]
    c = maxent.calibrate(x, [maxent.Interval(6), maxent.Interval(upper=0.25)])
    np.testing.assert_allclose(c.weights, [0] * 10 + [0.75, 0.25], rtol=1e-8)


@pytest.mark.quick
def test_a_target_out_of_range_names_the_column_and_the_range():
    error = refusal({"x": [15000, 500, 250]}, {"x": 150})
    assert "x (150)" in str(error) and "250 to 15000" in str(error)
    assert error.constraints == ["x"] and error.certificate.tolist() == [-1]
    np.testing.assert_allclose(error.nearest["x"], 250, rtol=1e-2)


@given(SEEDS, st.booleans())
@pytest.mark.slow
def test_the_conflict_is_proved_and_irreducible_and_the_nearest_is_nearest(seed, with_intervals):
    rng = np.random.default_rng(seed)
    x = rng.uniform(size=(25, 7)) * 10.0 ** rng.integers(-3, 4, 7)
    middle = x.mean(axis=0) + 1.2 * x.std(axis=0) * rng.choice([-1, 1], 7)
    half = with_intervals * 0.2 * x.std(axis=0) * rng.integers(0, 2, 7)
    lower, upper = middle - half, middle + half
    if feasible(x, lower, upper):
        assert maxent.calibrate(x, maxent.Interval(lower, upper)).weights.min() >= 0
        return
    error = refusal(x, maxent.Interval(lower, upper))
    v, columns = error.certificate, error.constraints
    assert (x @ v).max() < np.minimum(v * lower, v * upper).sum()
    assert np.flatnonzero(v).tolist() == columns
    for part in map(list, itertools.combinations(columns, len(columns) - 1)):
        assert not part or feasible(x[:, part], lower[part], upper[part])

    np.testing.assert_allclose(
        maxent.calibrate(x, error.nearest).weights @ x, error.nearest, rtol=1e-7
    )
    if not with_intervals:
        z = (x - middle) / x.std(axis=0)
        least = nnls(np.vstack([z.T, np.full(25, 1e5)]), np.r_[np.zeros(7), 1e5])[1]
        assert np.linalg.norm((error.nearest - middle) / x.std(axis=0)) <= 1.02 * least


def test_a_conflict_between_margins_is_named_by_column_and_level():
    table = {
        "job": ["pupil"] * 4 + ["work", "work", "retired", "retired"],
        "age": ["young"] * 4 + ["young", "old", "old", "old"],
        "sex": list("fmfmfmfm"),
    }
    targets = {
        "sex": {"f": 50, "m": 50},
        "job": {"pupil": 50, "work": 30, "retired": 20},
        "age": {"young": 30, "old": 70},
    }
    error = refusal(table, targets)
    assert error.constraints == ["job", "age"] and "job=pupil (0.5)" in str(error)
    dummies = np.array([np.array(table[c]) == level for c in targets for level in targets[c]]).T
    shares = [share / 100 for margin in targets.values() for share in margin.values()]
    assert np.all((dummies - shares) @ error.certificate < 0)
    met = maxent.calibrate(table, error.nearest).weights
    np.testing.assert_allclose(100 * met[:4].sum(), error.nearest["job"]["pupil"])


def test_infeasible_only_within_the_ratio_bounds():
    error = refusal(FACES, 4.5, ratio_bounds=(0.5, 1.5))
    assert "ratio_bounds" in str(error) and error.certificate.tolist() == [1]
    np.testing.assert_allclose(error.nearest, FACES @ [1, 1, 1, 3, 3, 3] / 12, rtol=2e-3)


@pytest.mark.parametrize("door", [maxent.solve, maxent.calibrate])
def test_ratio_bounds_that_exclude_one(door):
    with pytest.raises(InfeasibleError, match="ratio of each weight to its prior"):
        door(FACES, 3.5, ratio_bounds=(3, 38))


def test_soft_targets_are_never_part_of_a_conflict():
    x = np.c_[FACES, FACES**2, FACES**3]
    error = refusal(x, [3.5, 12.0, maxent.Soft(500.0, 1.0)])
    assert error.constraints == [0, 1]


@pytest.mark.slow
def test_nested_margins_that_disagree_over_many_rows():
    rng = np.random.default_rng(0)
    town = rng.integers(0, 12, 30_000)
    table = {"town": town, "county": town // 3, "sex": rng.integers(0, 2, 30_000)}
    towns, counties = dict.fromkeys(range(12), 100), {0: 310, 1: 290, 2: 300, 3: 300}
    error = refusal(table, {"sex": {0: 600, 1: 600}, "town": towns, "county": counties})
    assert error.constraints == ["town", "county"]
    dummies = np.c_[np.eye(12), np.eye(4)[np.arange(12) // 3]]
    shares = np.array([*towns.values(), *counties.values()]) / 1200
    assert np.all((dummies - shares) @ error.certificate[2:] < 0)


@given(SEEDS)
@pytest.mark.slow
def test_the_nearest_target_can_be_met_within_the_ratio_bounds(seed):
    x = np.random.default_rng(seed).lognormal(size=20)
    nearest = refusal(x, 0.0, ratio_bounds=(0.5, None)).nearest
    c = maxent.calibrate(x, nearest, ratio_bounds=(0.5, None))
    assert c.weights @ x == pytest.approx((x.mean() + x.min()) / 2, abs=0.02 * x.mean())
