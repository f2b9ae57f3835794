"""More constraints than a matrix over them could hold."""

import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse
from scipy.sparse.linalg import lsqr
from scipy.special import softmax

from expfam_jax import InfeasibleError, maxent

N, LEVELS = 30_000, {"a": 3000, "b": 40}
RNG = np.random.default_rng(0)
TABLE = {name: RNG.permutation(N) % levels for name, levels in LEVELS.items()}
TABLE |= {"x": RNG.normal(size=N), "t": 1.7e9 + RNG.integers(0, 1000, N)}
TABLE["near"] = TABLE["x"] + 1e-4 * RNG.normal(size=N)
SCORES = sum(RNG.normal(0, 0.4, k)[TABLE[name]] for name, k in LEVELS.items())
SCORES += 0.3 * TABLE["x"] + 2e3 * (TABLE["near"] - TABLE["x"]) + (TABLE["t"] - 1.7e9) / 2000
MATRIX = sparse.hstack(
    [sparse.csr_array((np.ones(N), (np.arange(N), TABLE[name]))) for name in LEVELS]
    + [
        np.column_stack(
            [TABLE["x"], (TABLE["t"] - 1.7e9) / 300, 1e4 * (TABLE["near"] - TABLE["x"])]
        )
    ]
).tocsr()


def targets_under(weights):
    means = {name: weights @ TABLE[name] for name in ("x", "near")}
    means["t"] = 1.7e9 + weights @ (TABLE["t"] - 1.7e9)
    return means | {n: dict(enumerate(np.bincount(TABLE[n], weights).tolist())) for n in LEVELS}


def test_levels_beside_numbers_need_no_matrix():
    weights = softmax(SCORES)
    targets = targets_under(weights)
    maxent.calibrate(TABLE, targets)
    tracemalloc.start()
    c = maxent.calibrate(TABLE, targets)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert_allclose(c.weights, weights, rtol=1e-6)
    assert peak < 8 * 3000**2 / 4

    y = TABLE["x"] + np.random.default_rng(1).normal(size=N)
    terms = weights * (y - MATRIX @ lsqr(MATRIX, y, atol=1e-14, btol=1e-14)[0])
    assert c.mean(y).standard_error == pytest.approx(np.sqrt(N * terms.var(ddof=1)), rel=1e-6)


@pytest.mark.slow
def test_sparse_columns_with_bounds_on_the_ratios():
    ratios = np.clip(N * softmax(SCORES), 0.3, 2.5)
    mean = ratios.mean()
    bounds = 0.3 / mean, 2.5 / mean
    c = maxent.calibrate(MATRIX, ratios / ratios.sum() @ MATRIX, ratio_bounds=bounds)
    assert_allclose(N * c.weights, ratios / mean, rtol=1e-5)


@pytest.mark.slow
def test_a_boundary_is_exact():
    """Levels 0 of `a` and of `b` can both be met only if the first lies within the second."""
    table = {"a": TABLE["a"], "b": np.where(TABLE["b"] == 0, 1, TABLE["b"])}
    first = np.flatnonzero(table["a"] == 0)
    table["b"][first[:4]] = 0
    weights = softmax(np.where(np.isin(np.arange(N), first[4:]), -np.inf, TABLE["b"] * 0.0))
    margins = {n: dict(enumerate(np.bincount(table[n], weights).tolist())) for n in table}
    c = maxent.calibrate(table, margins)
    assert c.excluded.tolist() == first[4:].tolist()
    assert_allclose(c.weights, weights, rtol=1e-7)


def test_a_small_table_s_boundary_is_exact_too():
    table = {"a": [0, 0, 1], "b": [0, 1, 1]}
    c = maxent.calibrate(table, {name: {0: 0.4, 1: 0.6} for name in table})
    assert c.excluded.tolist() == [1] and c.weights[1] == 0


def test_a_conflict_is_named():
    with pytest.raises(InfeasibleError, match="target for x") as caught:
        maxent.calibrate(TABLE, targets_under(softmax(SCORES)) | {"x": 9.0})
    assert caught.value.constraints == ["x"]
