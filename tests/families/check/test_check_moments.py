import subprocess
import sys

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.tree_util import Partial
from numpy.testing import assert_allclose

from expfam_jax import families

KEY = jax.random.key(0)


def log_partition(error, eta):
    """The exponential distribution's, with a curvature error that leaves the slope at -1 right."""
    return -jnp.log(-eta[0]) + error * (eta[0] + 1) ** 2 / 2


def sampler(stretch, key, eta):
    return stretch * jax.random.exponential(key) / -eta[0]


def identity(x):
    return x


def exponential(*, error=0.0, stretch=1.0):
    family = families.Family(
        log_partition=Partial(log_partition, error),
        statistic=identity,
        init=[-1.0],
        sampler=Partial(sampler, stretch),
    )
    return family.from_natural([-1.0])


def test_a_right_family_passes(x64):
    report = families.check_moments(families.Normal([0.5, -2.0], [1.0, 3.0]), KEY)
    assert report.ok
    assert report.conclusive


@pytest.mark.quick
def test_catches_a_wrong_a_and_a_sampler_that_is_off():
    assert families.check_moments(exponential(), KEY).ok
    assert families.check_moments(exponential(error=0.1), KEY).failed.tolist() == [False, True]
    assert not families.check_moments(exponential(error=-2.0), KEY).ok
    for stretch in (0.98, 1.02, 0.0, np.nan):
        assert not families.check_moments(exponential(stretch=stretch), KEY).ok


def test_table_shows_both_estimates_and_the_verdict():
    report = families.check_moments(exponential(stretch=2.0), KEY, 12_345)
    assert_allclose(report.autodiff, [1, 1])
    assert np.all(abs(report.monte_carlo - np.array([2, 4])) < 4 * report.standard_error)
    assert_allclose(report.standard_error[0], 2 / np.sqrt(12_345), rtol=0.05)
    header, mean, _, verdict = str(report).splitlines()
    assert header.split() == ["entry", "autodiff", "Monte", "Carlo", "standard", "error", "z"]
    assert mean.split()[:3] == ["mean[0]", "1", f"{report.monte_carlo[0]:.6g}"]
    assert verdict.startswith("FAILED")
    assert "12,345 draws, false-alarm rate 0.001" in verdict


def test_says_when_the_draws_are_too_few():
    with pytest.warns(UserWarning, match="too few to judge"):
        report = families.check_moments(exponential(), KEY, 20)
    assert not report.ok
    assert not report.conclusive
    assert "too few draws to judge 2 of 2" in str(report)


@pytest.mark.filterwarnings("ignore:.*too few to judge")
@pytest.mark.parametrize("draws", [2, 30, 100, 300, 1000])
def test_a_sampler_with_twice_the_mean_is_never_ok(draws):
    for key in jax.random.split(KEY, 10):
        assert not families.check_moments(exponential(stretch=2.0), key, draws).ok


def test_a_gamma_whose_draws_underflow_is_judged_on_log_draws():
    report = families.check_moments(families.Gamma(1e-3, 1.0), KEY)
    assert report.ok
    assert report.judged.tolist() == [True, False, True, False, False]


@pytest.mark.parametrize(
    ("member", "draws"),
    [(exponential, 8000), (lambda: families.Bernoulli([0.0, -4.0, -7.0]), 4000)],
    ids=["skewed", "fair and rare coins"],
)
@pytest.mark.slow
def test_false_alarms_stay_within_the_stated_rate(member, draws):
    runs, rate = 1000, 0.02
    chex.clear_trace_counter()

    @chex.assert_max_traces(n=1)
    def run(d, key):
        report = families.check_moments(d, key, draws, false_alarm_rate=rate)
        return ~report.failed.any(), report.judged.any()

    many = jax.jit(lambda d, keys: jax.lax.map(Partial(run, d), keys))
    ok, judged = many(member(), jax.random.split(KEY, runs))
    assert judged.all()
    assert 0 < np.mean(~ok) <= rate


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
@pytest.mark.slow
def test_memory_does_not_grow_with_the_draws():
    script = """
import re, jax
from expfam_jax import families
for draws in (1e6, 1e8):
    report = families.check_moments(families.Bernoulli(1.0), jax.random.key(0), draws)
    assert report.ok and report.conclusive
    print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    small, large = map(int, done.stdout.split())
    assert large - small < 20_000  # KiB; the draws alone would take 390,000
