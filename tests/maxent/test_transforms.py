"""`solve` under jit, vmap and grad."""

import re

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from expfam_jax import Status, maxent
from tests.maxent.reference import tilted

OUTCOME = np.random.default_rng(1).normal(size=40)


@pytest.mark.quick
def test_each_lane_has_its_own_status_and_one_trace_serves_all_calls(dtype):
    chex.clear_trace_counter()

    @jax.jit
    @jax.vmap
    @chex.assert_max_traces(n=1)
    def run(x, targets, prior):
        def mean(targets):
            s = maxent.solve(x, targets, prior=prior)
            return s.weights @ OUTCOME.astype(dtype), s

        return jax.grad(mean, has_aux=True)(targets)

    for seed in (0, 1):
        x, targets, prior, weights, _ = tilted(seed)
        lanes = [np.stack([a] * 5).astype(dtype) for a in (x, targets, prior)]
        lanes[0][1, 3, 0], lanes[2][2, 0], lanes[1][3, 0] = np.nan, -1, 9
        lanes[1][4] = 0.99 * x.max(axis=0)  # each in range, but not all together
        slope, s = run(*lanes)
        invalid, infeasible = Status.INVALID_INPUT, Status.INFEASIBLE
        assert s.status.tolist() == [Status.OK, invalid, invalid, infeasible, infeasible]
        assert np.isnan(s.weights[1:]).all() and np.isnan(slope[1:]).all()
        np.testing.assert_allclose(
            s.weights[0], weights, rtol=3e-5 if dtype == np.float32 else 1e-8
        )
        # The slope in the targets is the outcome's weighted regression on the features.
        design = np.sqrt(weights)[:, None] * np.c_[np.ones(40), x]
        regression = np.linalg.lstsq(design, np.sqrt(weights) * OUTCOME)[0][1:]
        np.testing.assert_allclose(slope[0], regression, atol=1e-5 if dtype == np.float32 else 1e-8)


def plain(x, targets, prior):
    return x, targets, {"prior": prior}


def collinear(x, targets, prior):
    mixing = np.array([[1, 0, 0, 1, 1], [0, 1, 0, 0, -2], [0, 0, 1, 0, 0]])
    return x @ mixing, targets @ mixing, {"prior": prior}


def mixed(x, targets, prior):
    x = (x @ np.eye(3, 4)) + np.outer(OUTCOME**2, [0, 0, 0, 1])
    specs = [
        targets[0],
        maxent.Interval(targets[1] + 0.1),
        maxent.Soft(targets[2], 0.3 + targets[0] / 10),
        maxent.Interval(0.0, 5.0),
    ]
    return x, specs, {"prior": prior, "ratio_bounds": (0.6, 1.5)}


@pytest.mark.parametrize("pose", [plain, collinear, mixed])
def test_two_derivatives_match_differences_of_the_host_solver(pose, x64):
    """Along a random line in the features, the targets and the prior together."""
    point = tilted(strength=0.1)[:3]
    direction = [0.1 * np.random.default_rng(2).normal(size=a.shape) for a in point]

    def summary(door, t, **more):
        x, targets, options = pose(*(a + t * d for a, d in zip(point, direction, strict=True)))
        s = door(x, targets, **options, **more)
        fields = [s.weights @ OUTCOME, s.entropy, s.kl, s.log_partition, s.multipliers @ x[0]]
        return jnp.stack(fields) if door is maxent.solve else np.array(fields)

    reverse = jax.jacrev(lambda t: summary(maxent.solve, t, tolerance=1e-12))
    slope, bend = jax.jit(lambda t: jax.jvp(reverse, (t,), (1.0,)))(0.0)
    h = 1e-3
    left, middle, right = (summary(maxent.calibrate, t, tolerance=1e-13) for t in (-h, 0, h))
    np.testing.assert_allclose(slope, (right - left) / (2 * h), atol=1e-6)
    np.testing.assert_allclose(bend, (right - 2 * middle + left) / h**2, atol=1e-4)
    assert np.abs(bend).max() > 1e-2


def test_the_slope_in_a_zero_prior_is_the_one_sided_slope(x64):
    x, targets, prior, _, _ = tilted()
    prior[0] = 0
    slope = jax.grad(lambda q: maxent.solve(x, targets, prior=q).weights @ OUTCOME)(prior)
    at_zero, nudged = (
        maxent.calibrate(x, targets, prior=prior + h * np.eye(40)[0], tolerance=1e-13).weights
        @ OUTCOME
        for h in (0, 1e-6)
    )
    np.testing.assert_allclose(slope[0], (nudged - at_zero) / 1e-6, rtol=1e-4)


def test_float32_needs_no_float64_and_no_host_and_sets_every_precision(x64):
    x, targets, prior = (a.astype(np.float32) for a in tilted()[:3])
    run = jax.jit(lambda x, t, q: maxent.solve(x, t, prior=q).weights)
    text = jax.export.export(run, platforms=["cuda"])(x, targets, prior).mlir_module()
    # optax's line search holds its step sizes in the default dtype, but no row may follow.
    assert not re.findall(r"tensor<[\dx]*40[\dx]*xf64>", text)
    assert re.findall(r"tensor<[\dx]*40[\dx]*xf32>", text)
    assert "callback" not in text
    products = [line for line in text.splitlines() if "dot_general" in line and "loc(#" in line]
    assert products and [line for line in products if "HIGHEST" not in line] == []


def test_calibrate_refuses_traced_data():
    with pytest.raises(TypeError, match=r"maxent\.solve"):
        jax.jit(lambda x: maxent.calibrate(x, 2.0).weights)(jnp.arange(4.0))


@pytest.mark.slow
def test_many_lanes_run_in_groups_and_agree_with_the_host(x64):
    """Enough lanes for uneven groups, and enough rows for sums in runs."""
    x, targets, _, _, _ = tilted(n=600)
    counts = np.random.default_rng(0).poisson(1.0, (203, 600))
    weights = jax.vmap(lambda q: maxent.solve(x, targets, prior=q).weights)(counts)
    np.testing.assert_allclose(np.asarray(weights) @ x, np.tile(targets, (203, 1)), atol=1e-8)
    for lane in (0, 101, 202):
        expected = maxent.calibrate(x, targets, prior=counts[lane]).weights
        np.testing.assert_allclose(weights[lane], expected, rtol=1e-7)


def test_strict_promotion_changes_nothing():
    x, targets, prior, weights, _ = tilted()
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        found = maxent.solve(x, targets, prior=prior), maxent.calibrate(x, targets, prior=prior)
        slope = jax.grad(lambda t: maxent.solve(x, t, prior=prior).kl)(np.float32(targets))
    for result in found:
        np.testing.assert_allclose(result.weights, weights, rtol=1e-4)
    np.testing.assert_allclose(slope, found[1].multipliers, rtol=1e-3)
