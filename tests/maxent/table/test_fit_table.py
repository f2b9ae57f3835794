"""Against proportional fitting, closed forms and linear programs. Shapes recur, for speed."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy.optimize import linprog

from expfam_jax import InfeasibleError, Status
from expfam_jax.maxent import fit_table

RNG = np.random.default_rng(0)
SEED, SOURCE = RNG.lognormal(size=(2, 3, 4, 2))
SEED[0, 1, 1] = SOURCE[2, 3] = 0
PAIRS = (0, 1), (0, 2), (1, 2)
SQUARE = np.arange(1.0, 10).reshape(3, 3)
traced = jax.jit(fit_table)


def outside(key, table):
    return tuple(axis for axis in range(table.ndim) if axis not in key)


def margins_of(table, keys=PAIRS):
    return {key: table.sum(outside(key, table)) for key in keys}


def plain(seed, margins, sweeps=300):
    for _ in range(sweeps):
        for key, margin in margins.items():
            sums = seed.sum(outside(key, seed))
            seed = seed * np.expand_dims(margin / np.where(sums, sums, 1), outside(key, seed))
    return seed


def is_feasible(seed, margins):
    cells = np.indices(seed.shape)[:, seed > 0]
    rows = [
        np.ravel_multi_index(cells[list(key)], margin.shape) == np.arange(margin.size)[:, None]
        for key, margin in margins.items()
    ]
    totals = np.concatenate([margin.ravel() for margin in margins.values()])
    return linprog(np.zeros(cells.shape[1]), A_eq=np.vstack(rows) * 1.0, b_eq=totals).status == 0


def test_it_is_proportional_fitting_in_float64_and_keeps_zeros():
    table = fit_table(SEED, margins_of(SOURCE)).table
    assert table.dtype == np.float64
    np.testing.assert_allclose(table, plain(SEED, margins_of(SOURCE)), rtol=1e-8)


def test_a_wide_table_is_summed_in_slices():
    seed, source = RNG.lognormal(size=(2, 11, 64, 64))
    margins = margins_of(source, [(1, 2), (0,)])
    np.testing.assert_allclose(fit_table(seed, margins).table, plain(seed, margins, 20), rtol=1e-8)


def test_a_margin_follows_the_order_of_its_key():
    a, b, c = margins_of(SOURCE).values()
    other = fit_table(SEED, {(-1, 1): c.T, (1, 0): a.T, (0, -1): b}).table
    np.testing.assert_allclose(other, fit_table(SEED, margins_of(SOURCE)).table, rtol=1e-13)
    np.testing.assert_allclose(fit_table(SQUARE, {(): 90}).table, 2 * SQUARE)


def test_labels_are_matched_or_refused():
    seed = pd.DataFrame(SQUARE, index=[*"abc"], columns=[*"xyz"])
    rows, columns = pd.Series({"c": 3, "a": 1, "b": 2}), pd.Series({"y": 4, "z": 1, "x": 1})
    wanted = fit_table(SQUARE, {0: [1, 2, 3], 1: [1, 4, 1]}).table
    np.testing.assert_array_equal(fit_table(seed, {0: rows, 1: columns}).table, wanted)
    for wrong in columns, rows.reset_index(drop=True), rows[:2], pd.concat([rows, rows[:1]]):
        with pytest.raises(ValueError, match="labels of the seed's axis 0"):
            fit_table(seed, {0: wrong})
    with pytest.raises(InfeasibleError, match="at 'b' must be positive"):
        fit_table(seed.mul([1, 0, 1], axis=0), {0: rows, 1: columns})


@pytest.mark.parametrize(
    ("seed", "margins", "message"),
    [
        (-SQUARE, {(): 1}, "`seed` must not be negative"),
        (SQUARE, {0: [1, np.nan, 1]}, r"`margins\[0\]` must be finite"),
        (SQUARE, {0: [1, 1]}, r"must have shape \(3,\)"),
        (SQUARE, {2: [1, 1, 1]}, "only 2 axes"),
        (SQUARE, {(0, -2): SQUARE}, "an axis twice"),
        (SQUARE, {"rows": [1, 1, 1]}, "must be an axis"),
        (SQUARE, [[1, 1, 1]], "must be a dict"),
        (SQUARE, {}, "is empty"),
    ],
)
def test_malformed_input_is_refused(seed, margins, message):
    with pytest.raises((ValueError, TypeError), match=message):
        fit_table(seed, margins, throw=False)


def test_margins_may_disagree_by_their_rounding_and_no_more():
    narrow = {key: margin.astype(np.float32) for key, margin in margins_of(SOURCE).items()}
    np.testing.assert_allclose(fit_table(SEED, narrow).table, plain(SEED, narrow), rtol=3e-5)
    wide = {key: margin.astype(float) for key, margin in narrow.items()}
    with pytest.raises(InfeasibleError, match=r"Their sums at \d of axis \d"):
        fit_table(SEED, wide)
    assert fit_table(SEED, wide, tolerance=1e-5).ok
    with pytest.raises(InfeasibleError, match="in all are 3 and 4") as caught:
        fit_table(SQUARE, {0: [1, 1, 1], 1: [1, 1, 2]})
    assert caught.value.constraints == [0, 1]


def test_the_boundary_is_reached_and_what_lies_just_beyond_is_named():
    seed, ones = np.triu(SQUARE), np.ones(3)
    np.testing.assert_allclose(fit_table(seed, {0: ones, 1: ones}).table, np.eye(3), atol=3e-9)
    more = np.array([0, 0, 1e-7])
    assert fit_table(seed, {0: ones - more, 1: ones - more[::-1]}).ok
    with pytest.raises(InfeasibleError, match=r"`margins\[0\]` at .*2 comes to .\.0000001"):
        fit_table(seed, {0: ones + more, 1: ones + more[::-1]})


def test_three_margins_can_conflict_with_no_zero_anywhere():
    """Each two of three coins cannot differ nine times in ten. The total is not to blame."""
    differ = np.array([[0.05, 0.45], [0.45, 0.05]])
    with pytest.raises(InfeasibleError, match="negative") as caught:
        fit_table(np.ones((2, 2, 2)), dict.fromkeys(PAIRS, differ) | {(): 1})
    assert caught.value.constraints == list(PAIRS)


def test_the_verdict_is_that_of_a_linear_program():
    rng, verdicts = np.random.default_rng(1), []
    for _ in range(40):
        seed = rng.lognormal(size=SEED.shape) * (rng.random(SEED.shape) < 0.9)
        margins = margins_of(rng.integers(0, 3, SEED.shape) * 1.0)
        fit = traced(seed, margins)
        verdicts.append(is_feasible(seed, margins))
        assert fit.status == (Status.OK if verdicts[-1] else Status.INFEASIBLE)
        for key, sums in margins_of(np.asarray(fit.table)).items():
            np.testing.assert_allclose(sums, margins[key] if fit.ok else np.nan, rtol=6e-6)
    assert 5 < sum(verdicts) < 35
    assert traced(-SEED, margins).status == Status.INVALID_INPUT
    assert not np.any(traced(SEED, margins_of(0 * SOURCE)).table)


def test_a_seed_may_span_the_range_of_its_dtype():
    margins = {0: [1, 2, 3], 1: [1, 4, 1]}
    far = SQUARE * np.outer([1e-150, 1, 1e150], [1e-150, 1e100, 1])
    np.testing.assert_allclose(
        fit_table(far, margins).table, fit_table(SQUARE, margins).table, 1e-8
    )


def test_two_derivatives_are_those_of_the_loop(x64):
    moves = RNG.normal(size=(2, *SEED.shape))

    def inputs(t):
        return SEED * (1 + t[0] * moves[0]), margins_of(SOURCE * (1 + t[1] * moves[1]))

    def by_loop(t):
        return (plain(*inputs(t)) ** 2).sum()

    ours = jax.jit(jax.hessian(lambda t: (fit_table(*inputs(t)).table ** 2).sum()))(jnp.zeros(2))
    h = 1e-4 * np.eye(2)
    wanted = [
        [(by_loop(a + b) - by_loop(a - b) - by_loop(b - a) + by_loop(-a - b)) / 4e-8 for a in h]
        for b in h
    ]
    np.testing.assert_allclose(ours, wanted, rtol=1e-5)


def test_a_change_in_one_margin_is_shared_with_the_other():
    rows, columns = np.array([1.0, 2, 5]), np.array([4.0, 3, 1])

    def sums(rows):
        table = fit_table(SQUARE, {0: rows, 1: columns}).table
        return table.sum(1), table.sum(0)

    slopes = jax.jit(jax.jacfwd(sums))
    of_rows, of_columns = slopes(rows)
    np.testing.assert_allclose(of_rows, np.eye(3) - rows[:, None] / 16, atol=2e-5)
    np.testing.assert_allclose(of_columns, np.tile(columns[:, None] / 16, 3), atol=2e-5)
    assert np.isnan(slopes(2 * rows)).all()


def test_a_cell_that_a_traced_call_would_round_to_zero_is_refused():
    with pytest.raises(ValueError, match="`seed` must not vanish in float32"):
        jax.jit(lambda total: fit_table(SQUARE * 1e-50, {(): total}))(1.0)
