"""Densities against closed forms and independent quadrature."""

import json
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import integrate, optimize, special, stats

from expfam_jax import ConvergenceError, InfeasibleError, Status, maxent
from tests import shared

LINE, HALF, UNIT = (-np.inf, np.inf), (0, np.inf), (0, 1)
LEVELS = np.array([1e-3, 0.1, 0.5, 0.8, 0.999])


def quadratic(x):
    return [x, x * x]


def powers_of(law, degree, support):
    return degree, [law.moment(j + 1) for j in range(degree)], support, law


def gamma(shape):
    return [lambda x: x, np.log], [shape, special.digamma(shape)], HALF, stats.gamma(shape)


def beta(a, b):
    targets = special.digamma([a, b]) - special.digamma(a + b)
    return [np.log, lambda x: np.log1p(-x)], targets, UNIT, stats.beta(a, b)


KNOWN = {
    "normal": powers_of(stats.norm(1, 2), 2, LINE),
    "far normal": (2, [1e4, 1e8 + 1], LINE, stats.norm(1e4)),
    "far normal, raw": (quadratic, [1e4, 1e8 + 1], LINE, stats.norm(1e4)),
    "narrow normal": (quadratic, [0, 1e-12], LINE, stats.norm(0, 1e-6)),
    "narrow peak": (lambda x: (x - 0.3) ** 2, [1e-12], UNIT, stats.norm(0.3, 1e-6)),
    "normal to degree 4": powers_of(stats.norm(3, 2), 4, LINE),
    "exponential": powers_of(stats.expon(0, 3), 1, HALF),
    "huge exponential": powers_of(stats.expon(0, 1e30), 1, HALF),
    "unit coefficient of variation": powers_of(stats.expon(0, 3), 2, HALF),
    "gamma": gamma(3),
    "singular gamma": gamma(0.2),
    "beta": beta(2, 0.8),
    "laplace": (lambda x: jnp.abs(x - 0.3), [2], LINE, stats.laplace(0.3, 2)),
    "cauchy": (lambda x: np.log1p(x * x), [np.log(4)], LINE, stats.cauchy()),
    "gumbel": (lambda x: [x, np.exp(-x)], [np.euler_gamma, 1], LINE, stats.gumbel_r()),
    "collinear": (lambda x: [x, 2 * x + 1, x * x], [0, 1, 1], LINE, stats.norm()),
    "intervals": (2, [maxent.Interval(1, 2), maxent.Interval(upper=5)], LINE, stats.norm(1, 2)),
}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.quick] * (name == "laplace")) for name in KNOWN]
)
def test_recovers_a_known_law(name):
    features, targets, support, law = KNOWN[name]
    d = maxent.density(features, targets, support=support)
    x, atol = law.ppf(LEVELS), 1e-9 + d.quadrature_error
    assert d.quadrature_error < (1e-7 if "raw" in name else 1e-9)
    np.testing.assert_allclose(d.log_prob(x), law.logpdf(x), rtol=0, atol=10 * atol)
    np.testing.assert_allclose(d.cdf(x), LEVELS, rtol=0, atol=atol)
    np.testing.assert_allclose(law.cdf(d.quantile(LEVELS)), LEVELS, rtol=0, atol=atol)
    assert d.entropy() == pytest.approx(law.entropy(), abs=atol)
    assert stats.kstest(d.sample(jax.random.key(1), 20_000), law.cdf).pvalue > 1e-4


def test_multipliers_belong_to_the_raw_features():
    d = maxent.density(2, [3, 13], support=LINE)
    np.testing.assert_allclose(d.multipliers, [3 / 4, -1 / 8], rtol=1e-9)
    assert d.log_partition == pytest.approx(9 / 8 + np.log(8 * np.pi) / 2, rel=1e-9)


@pytest.mark.quick
def test_shapes_and_ends(dtype):
    d = maxent.density(lambda x: jnp.stack([x], axis=-1), [2.0], support=HALF)
    assert jax.config.jax_enable_x64 == (dtype == np.float64)
    assert d.support == (0, np.inf)
    assert d.log_prob(0) == pytest.approx(-np.log(2), abs=1e-9)
    assert d.log_prob([[-1, np.inf]]).tolist() == [[-np.inf, -np.inf]]
    assert d.cdf([-np.inf, -1, 0, 1e300, np.inf]).tolist() == [0, 0, 0, 1, 1]
    assert d.quantile([0, 1]).tolist() == [0, np.inf]
    assert d.cdf([]).shape == d.quantile([]).shape == d.log_prob([]).shape == (0,)
    key = jax.random.key(0)
    assert d.sample(key).shape == ()
    assert d.sample(key, (2, 3)).shape == (2, 3)
    assert d.sample(key) == d.sample(key) != d.sample(jax.random.key(1))
    assert "entropy 1.69315" in " ".join(repr(d).split())


def test_jumps_of_a_narrow_bin():
    d = maxent.density(lambda x: ((x > 0.3) & (x < 0.301)) | (x > 0.8), [0.5], support=UNIT)
    heights = np.exp(d.log_prob([0.1, 0.3005, 0.9]))
    np.testing.assert_allclose(heights, [0.5 / 0.799, 0.5 / 0.201, 0.5 / 0.201], rtol=1e-9)


def test_two_narrow_peaks_share_the_mass():
    d = maxent.density(lambda x: (x * x - 1e4) ** 2, [1], support=LINE)
    assert d.cdf(0) == pytest.approx(0.5, abs=1e-9)


def test_finds_the_distant_bump_that_slight_skew_calls_for():
    d = maxent.density(4, [0, 1, 0.1, 4], support=LINE)

    def integrand(x):
        powers = x ** np.arange(5)
        return powers * np.exp(powers[1:] @ d.multipliers - d.log_partition)

    found, _ = integrate.quad_vec(integrand, -12, 100, points=np.arange(100), epsrel=1e-11)
    np.testing.assert_allclose(found, [1, 0, 1, 0.1, 4], rtol=0, atol=1e-8)


def test_soft_target_trades_entropy_against_the_miss():
    d = maxent.density(1, [maxent.Soft(1, 0.5)], support=HALF)
    mean = optimize.brentq(lambda m: 1 / m - (m - 1) / 0.25, 1, 2)
    assert d.entropy() == pytest.approx(1 + np.log(mean), abs=1e-9)


def test_weighted_sample():
    d = maxent.density(2, maxent.Sample([0, 4], weights=[3, 1]), support=LINE)
    assert d.cdf(2.5) == pytest.approx(stats.norm(1, 3**0.5).cdf(2.5), abs=1e-9)


@pytest.mark.parametrize("support", [(40, 100), LINE])
def test_old_faithful_at_degree_eight(support):
    waiting = np.loadtxt(shared.path("data/faithful.csv"), delimiter=",", skiprows=1)[:, 1]
    d = maxent.density(8, maxent.Sample(waiting), support=support)

    def powers(x):
        return np.power.outer((x - 70) / 14, np.arange(9))

    found, _ = integrate.quad_vec(
        lambda x: powers(x) * np.exp(d.log_prob(x)), 0, 140, points=[40, 100], epsrel=1e-11
    )
    np.testing.assert_allclose(found, powers(waiting).mean(axis=0), rtol=1e-8)
    if support != LINE:  # the reference is on a grid of 600 midpoints
        expected = json.loads(shared.path("data/expected.json").read_text())
        assert d.cdf(67) == pytest.approx(expected["faithful_waiting_8"]["estimate"], abs=1e-5)


def test_correlated_normal_in_a_box():
    d = maxent.density(2, [1, 0, 2, 0.5, 1], support=[(-9, 10), (-9, 9)])
    law = stats.multivariate_normal([1, 0], [[1, 0.5], [0.5, 1]])
    x = law.rvs(12, random_state=0).reshape(3, 4, 2)
    np.testing.assert_allclose(d.log_prob(x), law.logpdf(x), atol=1e-8)
    assert d.entropy() == pytest.approx(law.entropy(), abs=1e-9)
    assert d.support == ((-9, 10), (-9, 9))
    assert d.log_prob([0, 9.5]) == -np.inf
    draws = d.sample(jax.random.key(0), 50_000)
    assert stats.kstest(draws @ [1, -1], stats.norm(1, 1).cdf).pvalue > 1e-4
    with pytest.raises(ValueError, match="one dimension"):
        d.cdf(0)
    with pytest.raises(ValueError, match=r"shape \(\.\.\., 2\)"):
        d.log_prob([1, 2, 3])


def test_two_narrow_peaks_in_a_box():
    def wells(x):
        return np.minimum(((x - [0.2, 0.31]) ** 2).sum(-1), ((x - [0.83, 0.7]) ** 2).sum(-1))

    d = maxent.density(wells, [2e-8], support=[UNIT] * 2)
    assert d.entropy() == pytest.approx(2 * stats.norm(0, 1e-4).entropy() + np.log(2), abs=1e-8)


def test_three_dimensions():
    laws = [stats.truncexpon(rate, scale=1 / rate) for rate in (1, 5, 30)]
    d = maxent.density(lambda x: x, [law.mean() for law in laws], support=[UNIT] * 3)
    np.testing.assert_allclose(d.multipliers, [-1, -5, -30], rtol=1e-8)
    assert d.entropy() == pytest.approx(sum(law.entropy() for law in laws), abs=1e-9)


@pytest.mark.parametrize(
    ("features", "targets", "support"),
    [
        (2, [1, 0.5], LINE),
        (2, [1, 1], LINE),
        (2, [0, 0], LINE),
        (2, [0.3, 0.09], UNIT),
        (2, [0.5, 0.5], UNIT),
        (2, [0.5, 0.6], UNIT),
        (3, [1, 0.5, 1], LINE),
        (4, [0, 1, 0, 0.9], LINE),
        (1, [-1], HALF),
    ],
)
def test_impossible_moments_come_with_a_certificate(features, targets, support):
    with pytest.raises(InfeasibleError) as caught:
        maxent.density(features, targets, support=support)
    x = np.linspace(*np.clip(support, -50, 50), 10_001)
    heights = (x[:, None] ** np.arange(1, features + 1) - targets) @ caught.value.certificate
    assert heights.max() < 1e-10
    assert heights.min() < -1e-3


@pytest.mark.parametrize(
    ("features", "targets", "support"),
    [
        (2, [1, 2.5], HALF),
        (2, [1, 2.00001], HALF),
        (1, [0], LINE),
        (3, [0, 1, 0.5], LINE),
        (4, [0, 1, 0, 4], LINE),
        (np.tanh, [0.2], LINE),
        (1, [maxent.Interval(lower=1)], HALF),
    ],
)
def test_no_maximum_has_its_own_error(features, targets, support):
    with pytest.raises(ValueError, match=r"No maximum-entropy density exists.*finite") as caught:
        maxent.density(features, targets, support=support)
    assert not isinstance(caught.value, InfeasibleError)


def test_an_unreachable_tolerance_raises():
    features, targets, support, law = beta(0.5, 0.5)
    with pytest.raises(ConvergenceError, match=r"near x = 0\.9999.*Loosen `tolerance`"):
        maxent.density(features, targets, support=support)
    d = maxent.density(features, targets, support=support, tolerance=1e-6)
    assert d.cdf(0.2) == pytest.approx(law.cdf(0.2), abs=1e-6)
    with pytest.raises(ConvergenceError, match="Centre x"):
        maxent.density(quadratic, [1e5, 1e10 + 1], support=LINE)


@pytest.mark.parametrize(
    ("features", "targets", "support", "message"),
    [
        (1, [0], (1, 0), "`support` must have low < high"),
        (1, [0], (0, np.nan), "`support` must have low < high"),
        (1, [0], [UNIT] * 4, "two or three pairs"),
        (1, [0, 0], [UNIT, HALF], r"support\[1, 1\]"),
        (0, [], UNIT, "degree of at least 1"),
        ([np.sin, 2], [0, 0], UNIT, r"`features\[1\]` is 2"),
        (2, [0.5], UNIT, "2 in all"),
        (2, [0.5, np.nan], UNIT, r"targets\[1\] is nan"),
        (np.log, [0], LINE, "feature 0 is nan at x = -"),
        (np.sum, [0], UNIT, "for each point"),
        (lambda x: x[0], [0], [UNIT] * 2, "first coordinate"),
        (2, maxent.Sample([0.5, 2]), UNIT, r"targets.rows\[1\] is 2"),
        (np.log, maxent.Sample([0, 2]), HALF, "-inf at x = 0"),
    ],
)
def test_bad_input_is_named(features, targets, support, message):
    with pytest.raises((TypeError, ValueError), match=message):
        maxent.density(features, targets, support=support, throw=False)


def test_methods_refuse_bad_input():
    d = maxent.density(1, [0.4], support=UNIT)
    with pytest.raises(ValueError, match=r"p\[1\] is 1.5"):
        d.quantile([0.5, 1.5])
    with pytest.raises(ValueError, match=r"x\[0\] is nan"):
        d.log_prob([np.nan])
    with pytest.raises(TypeError, match="eagerly"):
        jax.jit(d.log_prob)(0.5)


@pytest.mark.parametrize(("features", "targets"), [(2, [0, 1]), (np.square, [1])])
def test_a_density_can_be_pickled(features, targets):
    fitted = maxent.density(features, targets, support=(-np.inf, np.inf))
    x = np.array([-1.0, 0.5])
    expected = -(x**2 + np.log(2 * np.pi)) / 2
    np.testing.assert_allclose(pickle.loads(pickle.dumps(fitted)).log_prob(x), expected, rtol=1e-7)


def test_progress_is_called_with_each_step():
    steps = []
    d = maxent.density(1, [0.3], support=UNIT, progress=lambda step, error: steps.append(step))
    assert d.ok and d.status == Status.OK and steps == list(range(1, d.steps + 1)) and d.steps > 1


@pytest.mark.parametrize(
    ("features", "targets", "support", "status"),
    [
        (2, [1, 0.5], LINE, Status.INFEASIBLE),
        (1, [-1], HALF, Status.INFEASIBLE),
        (2, [1, 2.5], HALF, Status.INFEASIBLE),
        (quadratic, [1e5, 1e10 + 1], LINE, Status.STALLED),
    ],
)
def test_without_throw_a_failure_is_a_status(features, targets, support, status):
    d = pickle.loads(pickle.dumps(maxent.density(features, targets, support=support, throw=False)))
    assert not d.ok and d.status == status and status.name in repr(d) and d.support == support
    assert np.isnan([*d.multipliers, d.log_partition, d.quadrature_error]).sum() == len(targets) + 2
    key = jax.random.key(0)
    for method, *given in (
        (d.log_prob, 1),
        (d.cdf, 1),
        (d.quantile, 1),
        (d.sample, key),
        [d.entropy],
    ):
        with pytest.raises((InfeasibleError, ConvergenceError), match="throw=True"):
            method(*given)


@pytest.mark.parametrize("offset", [0, 1e7])
def test_a_box_far_from_zero(offset):
    targets = [offset, 0, offset**2 + 1, 0.5, 1]
    d = maxent.density(2, targets, support=[(offset - 9, offset + 9), (-9, 9)])
    normal = stats.multivariate_normal([offset, 0], [[1, 0.5], [0.5, 1]])
    assert d.log_prob([offset + 1, -1]) == pytest.approx(normal.logpdf([offset + 1, -1]), abs=1e-6)
    assert d.multipliers[2:] == pytest.approx([-2 / 3, 2 / 3, -2 / 3], abs=1e-6)


def test_a_feature_that_rounding_hides_is_not_dropped():
    points = maxent.Sample(1e9 + np.random.default_rng(0).normal(size=50))
    with pytest.raises(ConvergenceError, match="Centre x"):
        maxent.density([lambda x: x, np.square], points, support=(1e9 - 5, 1e9 + 5))
