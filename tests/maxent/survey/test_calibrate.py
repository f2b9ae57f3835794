"""`calibrate` on arrays: right or loud, whatever the columns look like."""

import tracemalloc

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse, stats
from scipy.special import logsumexp, softmax

from expfam_jax import ConvergenceError, InfeasibleError, maxent
from tests import shared
from tests.maxent.reference import FACES, JAYNES, tilted

SEEDS = st.integers(0, 2**32 - 1)
concentrated = pytest.mark.filterwarnings("ignore::expfam_jax.maxent.WeightWarning")


@pytest.mark.quick
def test_float64_out_with_x64_off_and_nothing_changed():
    x, targets, prior, weights, multipliers = tilted()
    for array in (x, targets, prior):
        array.flags.writeable = False
    c, q = maxent.calibrate(x, targets, prior=prior), prior / prior.sum()
    assert type(c.weights) is np.ndarray and not jax.config.jax_enable_x64
    np.testing.assert_allclose(c.weights, weights, rtol=1e-8)
    np.testing.assert_allclose(c.multipliers, multipliers, atol=1e-8)
    expected = logsumexp(x @ multipliers, b=q), stats.entropy(weights), stats.entropy(weights, q)
    np.testing.assert_allclose([c.log_partition, c.entropy, c.kl], expected, atol=1e-8)


@pytest.mark.parametrize("kind", [list, np.int8, np.float32, jax.numpy.asarray])
def test_any_kind_of_number(kind):
    np.testing.assert_allclose(maxent.calibrate(kind(FACES), 4.5).weights, JAYNES, atol=6e-6)


def test_no_constraints():
    np.testing.assert_allclose(maxent.calibrate(np.empty((4, 0)), []).weights, 0.25)
    c = maxent.calibrate({"q": [1, 3]}, {}, prior="q")
    np.testing.assert_allclose(c.weights, [0.25, 0.75])


def test_constant_data_may_be_calibrated_while_jit_traces():
    top = jax.jit(lambda x: x * maxent.calibrate(FACES, 4.5).weights[-1])(1.0)
    np.testing.assert_allclose(top, JAYNES[-1], atol=6e-6)


@concentrated
@pytest.mark.parametrize("seed", [0, pytest.param(11, marks=pytest.mark.quick)])
@pytest.mark.slow
def test_the_reference_problems(seed):
    cases = shared.module("maxent_problems")
    for p in cases.problems(seed):
        allowed = np.ones(len(p.features), bool) if p.prior is None else p.prior > 0
        if p.kind == "infeasible":
            with pytest.raises(InfeasibleError) as caught:
                maxent.calibrate(p.features, p.targets, prior=p.prior)
            assert np.all((p.features[allowed] - p.targets) @ caught.value.certificate < 0), p.name
            continue
        c = maxent.calibrate(p.features, p.targets, prior=p.prior)
        assert cases.judge(p, c.weights) == "right", p.name
        if p.kind == "boundary":
            assert c.excluded.tolist() == np.flatnonzero(allowed & (p.weights == 0)).tolist(), (
                p.name
            )
            assert c.boundary and not c.weights[c.excluded].any(), p.name


@given(SEEDS, st.integers(-200, 200), st.floats(0, 1e6))
def test_shifting_scaling_mixing_and_duplicating_change_nothing(seed, exponent, shift):
    x, targets, prior, weights, _ = tilted(seed)
    rng = np.random.default_rng(seed + 1)
    mixing = rng.normal(size=(3, 5))[:, [0, 1, 2, 3, 4, 0]]
    unit = 10.0 ** (exponent * rng.uniform(-1, 1, 6))
    c = maxent.calibrate(
        (x @ mixing + shift) * unit, (targets @ mixing + shift) * unit, prior=prior
    )
    assert np.abs(c.weights - weights).sum() < 1e-7


def test_raw_powers_are_whitened_before_the_solve_stops():
    grid = np.linspace(40, 100, 500)
    weights = softmax(np.polynomial.legendre.legval((grid - 70) / 30, [0, *[0.3] * 8]))
    x = grid[:, None] ** np.arange(1, 9)
    assert np.abs(maxent.calibrate(x, weights @ x).weights - weights).sum() < 1e-6


def test_more_columns_than_rows():
    rng = np.random.default_rng(0)
    x, weights = rng.normal(size=(20, 600)), rng.dirichlet(np.full(20, 5))
    np.testing.assert_allclose(maxent.calibrate(x, weights @ x).weights, weights, rtol=1e-7)


@pytest.mark.parametrize("form", [sparse.csr_matrix, sparse.csc_array, sparse.coo_array])
def test_sparse_features(form):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(3000, 20)) * (rng.random((3000, 20)) < 0.05)
    x[:, 0] = np.abs(x[:, 0])
    weights = softmax(np.where(x[:, 0] > 0, -np.inf, x @ rng.normal(0, 0.3, 20)))
    c = maxent.calibrate(form(x), weights @ x)
    np.testing.assert_allclose(c.weights, weights, rtol=1e-7)
    np.testing.assert_allclose(c.balance_table()["scale"], x.std(axis=0))
    x[7, 3] = np.nan
    with pytest.raises(ValueError, match="column 3 is nan in row 7"):
        maxent.calibrate(form(x), np.zeros(20))


@concentrated
@pytest.mark.parametrize(
    "kind", ["plain", "columns", "rare", "heavy", "dummies", "offset", "sorted"]
)
@pytest.mark.slow
def test_large_problems_where_a_sample_of_rows_misleads(kind):
    rng = np.random.default_rng(0)
    n, k = 650_000, 16
    x, multipliers = rng.normal(size=(n, k)), rng.normal(0, 0.25, k)
    if kind == "rare":
        x[:, :3], multipliers[:3] = np.arange(n)[:, None] == [5, 77, 9000], [6, -3, 0]
    elif kind == "heavy":
        multipliers *= 5
    elif kind == "dummies":
        x[:, :5] = np.eye(5)[rng.integers(0, 5, n)]
    elif kind == "sorted":
        x = x[np.argsort(x @ multipliers)]
    weights = softmax(x @ multipliers)
    targets = weights @ x
    if kind == "offset":
        x[:, 0], targets[0] = x[:, 0] + 1e7, targets[0] + 1e7
    data = dict(enumerate(x.T)) if kind == "columns" else x
    assert np.abs(maxent.calibrate(data, targets).weights - weights).sum() < 1e-8


@concentrated
@pytest.mark.parametrize("value", [400, np.nan])
@pytest.mark.slow
def test_one_wild_row_that_the_sample_misses(value):
    x = np.random.default_rng(0).normal(size=(650_000, 16))
    x[777] = value
    if np.isnan(value):
        with pytest.raises(ValueError, match="row 777"):
            maxent.calibrate(x, np.full(16, 0.1))
    else:
        np.testing.assert_allclose(
            maxent.calibrate(x, np.full(16, 0.1)).weights @ x, 0.1, atol=1e-9
        )


@pytest.mark.parametrize("layout", [np.asarray, np.asfortranarray, np.float32])
@pytest.mark.long
def test_the_data_are_never_copied_whole(layout):
    x = layout(np.random.default_rng(0).normal(size=(400_000, 50)))
    maxent.calibrate(x, np.full(50, 0.05))  # so that imports and tracing are not counted
    tracemalloc.start()
    c = maxent.calibrate(x, np.full(50, 0.05))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    np.testing.assert_allclose(c.weights @ x, 0.05, atol=1e-8)
    assert peak < x.size * 8 / 4


def test_a_new_shape_compiles_nothing():
    def run(n, k):
        x = np.random.default_rng(0).lognormal(size=(n, k))
        maxent.calibrate(x, 1.3 * x.mean(axis=0))

    def listener(name, *_, **__):
        compiled.append(name)

    compiled = []
    jax.monitoring.register_event_duration_secs_listener(listener)
    try:
        run(2000, 8), run(50_000, 7)
        assert compiled, "no other test has so many rows in seven columns"
        compiled.clear()
        run(2100, 8), run(300, 3), run(7000, 9), run(61_234, 7)
        assert compiled == []
    finally:
        jax.monitoring.unregister_event_duration_listener(listener)


def test_running_out_of_steps_is_not_infeasibility():
    with pytest.raises(ConvergenceError, match=r"max_steps.*column 0"):
        maxent.calibrate(FACES, 5.99, max_steps=2)


def test_progress_and_interruption(capsys):
    heard = []
    c = maxent.calibrate(FACES, 4.5, progress=lambda step, error: heard.append((step, error)))
    assert [step for step, _ in heard] == list(range(1, c.steps + 1)) and heard[-1][1] < 1e-9
    maxent.calibrate(FACES, 4.5, progress=True)
    assert f"step {c.steps}" in capsys.readouterr().err

    def interrupt(step, error):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        maxent.calibrate(FACES, 4.5, progress=interrupt)
    assert not jax.config.jax_enable_x64
