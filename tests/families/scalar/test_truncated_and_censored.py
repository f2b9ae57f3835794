"""Truncation and censoring against SciPy."""

import pickle

import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, stats

from expfam_jax import InfeasibleError
from expfam_jax import families as f
from tests.families.scalar.test_quadrature import own_gamma

KEY = jax.random.key(0)
pytestmark = pytest.mark.usefixtures("x64")


def test_a_truncated_normal_is_scipys_also_far_out():
    low, high = np.array([-1, 0, 40, -np.inf]), np.array([2, np.inf, 41, -3])
    d, peer = f.truncate(f.Normal(0.0, 1.0), low, high), stats.truncnorm(low, high)
    d, p = pickle.loads(pickle.dumps(d)), np.c_[[1e-3, 0.5, 0.99]]
    x = peer.ppf(p)
    assert_allclose(d.quantile(p), x, rtol=1e-11)
    assert_allclose([d.cdf(x), d.log_prob(x)], [peer.cdf(x), peer.logpdf(x)], rtol=1e-9)
    assert_allclose(d.mean(), peer.mean(), rtol=1e-11)
    assert d.log_prob(-2.0).tolist() == [-np.inf] * 4
    assert stats.kstest(peer.cdf(d.sample(KEY, 2000)).ravel(), "uniform").pvalue > 1e-3


def test_next_to_a_bound_the_digits_stay():
    half = f.truncate(f.Normal(0.0, 1.0), 0.0)
    assert_allclose(half.cdf(1e-200), 1e-200 * (2 / np.pi) ** 0.5, rtol=1e-12)
    assert_allclose(half.quantile(1e-200), 1e-200 * (np.pi / 2) ** 0.5, rtol=1e-12)
    assert_allclose([half.entropy(), half.mode()], [stats.halfnorm.entropy(), 0], rtol=1e-12)


@pytest.mark.slow
def test_a_truncated_family_fits_and_has_divergences():
    d, other = (f.truncate(f.Normal(loc, 2.0), 0.0, 5.0) for loc in (1.0, 2.0))
    x = np.asarray(d.sample(KEY, 3000))
    fit = other.family.fit(x).base
    peer = stats.truncnorm(-fit.loc / fit.scale, (5 - fit.loc) / fit.scale, fit.loc, fit.scale)
    assert_allclose(peer.stats(), [x.mean(), x.var()], rtol=1e-9)
    p, q = stats.truncnorm(-0.5, 2, 1, 2), stats.truncnorm(-1, 1.5, 2, 2)
    assert_allclose(f.kl(d, other), p.expect(lambda x: p.logpdf(x) - q.logpdf(x)), rtol=1e-9)
    assert f.check_moments(d, KEY).ok


@pytest.mark.slow
def test_counts_keep_both_bounds():
    d, k = f.truncate(f.Poisson(2.0), 1, 4), np.arange(6)
    p = stats.poisson.pmf(k, 2) * ((k >= 1) & (k <= 4))
    p /= p.sum()
    assert_allclose([np.exp(d.log_prob(k)), d.cdf(k)], [p, p.cumsum()], rtol=1e-12)
    assert_allclose(d.mean(), p @ k, rtol=1e-12)
    assert d.quantile([0, 0.5, 1]).tolist() == [1, 2, 4]


@pytest.mark.slow
def test_zero_truncated_counts_fit():
    x = np.array([1, 1, 1, 2, 2, 3, 5])
    rate = f.truncate(f.Poisson(1.0), 1).family.fit(x).base.rate
    assert_allclose(rate / -np.expm1(-rate), x.mean(), rtol=1e-10)


def test_an_interval_without_mass_is_refused():
    with pytest.raises(ValueError, match="at most `upper`"):
        f.truncate(f.Normal(0.0, 1.0), 2, 1)
    with pytest.raises(ValueError, match="leave some mass"):
        f.truncate(f.Exponential(1.0), None, -1)


def best(log_likelihood, start):
    options = {"xatol": 1e-10, "fatol": 1e-13}
    return optimize.minimize(
        lambda v: -log_likelihood(*v), start, method="Nelder-Mead", options=options
    ).x


@pytest.mark.parametrize("own", [False, True])
@pytest.mark.slow
def test_a_censored_gamma_maximises_scipys_likelihood(own):
    x = np.random.default_rng(0).gamma(2.5, 3, 300)
    left, right, x = x < 2, x > 9, x.clip(2, 9)

    def log_likelihood(a, rate):
        d = stats.gamma(a, scale=1 / rate)
        return np.where(left, d.logcdf(x), np.where(right, d.logsf(x), d.logpdf(x))).sum()

    fit = (own_gamma() if own else f.Gamma).fit(x, left_censored=left, right_censored=right)
    assert_allclose(abs(fit.natural), best(log_likelihood, [2, 0.3]), rtol=1e-6)


def test_censored_columns_far_from_zero_keep_their_digits():
    z = np.random.default_rng(0).normal(size=200)
    right, z = z > 0, np.round(np.minimum(z, 0) * 1024) / 1024
    fit = f.Normal.fit(np.column_stack([z, 1e9 + z]), right_censored=right)
    exact = best(
        lambda m, s: np.where(right, stats.norm.logsf(z, m, s), stats.norm.logpdf(z, m, s)).sum(),
        [0, 1],
    )
    assert_allclose([fit.loc - np.array([0, 1e9]), fit.scale], np.c_[exact, exact], atol=3e-7)


def test_a_censored_rate_is_events_over_time_and_has_derivatives():
    x, right = np.array([1.0, 2.0, 4.0, 4.0]), np.array([False, False, True, True])
    rate = lambda x: f.Exponential.fit(x, right_censored=right).rate  # noqa: E731
    value, slopes = jax.value_and_grad(rate)(x)
    assert_allclose([value, *slopes], [2 / 11] + [-2 / 121] * 4, rtol=1e-10)
    with pytest.raises(InfeasibleError, match="uncensored"):
        f.Exponential.fit(x, right_censored=x > 0)
    with pytest.raises(ValueError, match="False where `right_censored`"):
        f.Exponential.fit(x, right_censored=right, left_censored=right)


def test_censored_counts_fit_where_exact_ones_would_not():
    right, zeros = np.array([0, 0, 1, 1, 1]), np.zeros(5)
    assert_allclose(f.Poisson.fit(zeros, right_censored=right).rate, -np.log(0.4), rtol=1e-10)
    assert_allclose(f.Geometric.fit(zeros, right_censored=right).probs, 0.4, rtol=1e-10)
    many = f.Binomial.fit(zeros, right_censored=right, total_count=10**6)
    assert_allclose(many.probs, -np.expm1(np.log(0.4) / 1e6), rtol=1e-9)
    for masks in ({"left_censored": right}, {"right_censored": 0 * right}):
        with pytest.raises(InfeasibleError, match="no maximum"):
            f.Poisson.fit(zeros, **masks)
    with pytest.raises(InfeasibleError, match="no maximum"):
        f.Normal.fit(zeros, right_censored=right)


def test_an_offset_of_data_and_bound_only_moves_the_fit():
    z = np.round(100 * abs(np.random.default_rng(0).normal(0.3, 1, 400)))

    def log_likelihood(loc, scale):
        return stats.truncnorm.logpdf(z, -loc / scale, np.inf, loc, scale).sum()

    exact = best(log_likelihood, [0.0, 100.0])
    with jax.enable_x64(False):
        found = [
            f.truncate(f.Normal(shift, 50.0), shift).family.fit_with_errors(z + shift)
            for shift in (0.0, 2e4, 1.7e9)
        ]
        for result, shift in zip(found, (0.0, 2e4, 1.7e9), strict=True):
            assert_allclose(result.member.base.scale, exact[1], rtol=2e-5)
            assert_allclose(result.member.base.loc, exact[0] + shift, rtol=1e-7, atol=3e-3)
            assert_allclose(*(list(r.standard_errors.values()) for r in (result, found[0])), 1e-4)
        rate = f.truncate(f.Exponential(1.0), 1.7e9).family.fit(z + 1.7e9).base.rate
        assert_allclose(rate, 1 / z.mean(), rtol=1e-6)


def test_x64_off_keeps_the_digits_beside_an_offset():
    with jax.enable_x64(False):
        d = f.truncate(f.Normal(1.7e9, 100.0), lower=1.7e9)
        assert_allclose(d.cdf(1.7e9 + 30), stats.halfnorm.cdf(0.3), rtol=1e-6)
        assert_allclose(d.std(), 100 * stats.halfnorm.std(), rtol=1e-6)
        far = f.truncate(f.Normal(2e4, 1.0), 0.0, 10.0)
        assert_allclose(far.log_prob(9.9999), np.log(19990) - 1.999, rtol=1e-6)


def test_a_family_of_ones_own_has_mpmaths_slopes_in_its_bounds():
    def exact(low, high):
        def integral(fn, end=high):
            return mp.quad(lambda x: x * mp.exp(-x) * fn(x), [low, end])

        mass, first, second = (integral(lambda x, n=n: x**n) for n in range(3))
        entropy = mp.log(mass) + integral(lambda x: x - mp.log(x)) / mass
        mean, cdf = first / mass, integral(lambda _: 1, 2) / mass
        return np.array([mean, second / mass - mean**2, entropy, max(low, 1), cdf])

    def moments(bounds):
        d = f.truncate(base, *bounds)
        return jnp.stack([d.mean(), d.variance(), d.entropy(), d.mode(), d.cdf(2.0)])

    base, slopes = own_gamma().from_natural([2.0, -1.0]), jax.jit(jax.jacfwd(moments))
    for bounds in np.array([[1.5, 4.0], [0.5, np.inf]]):
        with mp.workdps(30):
            steps = np.eye(2) * mp.mpf(1e-9)
            wanted = [(exact(*bounds + h) - exact(*bounds - h)) / 2e-9 for h in steps]
        assert_allclose(slopes(bounds).T, np.array(wanted, float), rtol=1e-8, atol=1e-12)


def test_counts_of_ones_own_keep_both_bounds():
    poisson = f.Family(
        log_partition=lambda eta: jnp.exp(eta[0]),
        statistic=lambda k: k[None],
        log_base=lambda k: -jax.lax.lgamma(k + 1),
        support=lambda k: (k >= 0) & (k == jnp.round(k)),
        init=[0.0],
    )
    d, k = f.truncate(poisson.from_natural([np.log(2)]), 1, 4), np.arange(6)
    p = np.array([0, 3, 3, 2, 1, 0]) / 9
    assert_allclose(np.exp(d.log_prob(k)), p, rtol=1e-12)
    assert_allclose(d.variance(), p @ k**2 - (p @ k) ** 2, rtol=1e-12)


def test_other_families_fit_far_from_their_guess():
    z = abs(np.random.default_rng(0).normal(0.3, 1, 400))
    normal = f.truncate(f.Normal(0.0, 1.0), 0.0).family.fit(z).base
    fit = f.truncate(f.LogNormal(0.0, 1.0), np.exp(20)).family.fit(np.exp(20 + z / 1e4)).base
    assert_allclose([1e4 * (fit.loc - 20), 1e4 * fit.scale], [normal.loc, normal.scale], rtol=1e-7)
    counts = np.floor(3 * z)
    fit = f.truncate(f.Geometric(0.0), 1e9).family.fit(1e9 + counts).base
    assert_allclose(fit.mean(), counts.mean(), rtol=1e-10)
    x = 1e6 * (1 + z)
    fit = f.truncate(f.Gamma(1.0, 1.0), 1e6).family.fit(x).base
    peer = stats.gamma(float(fit.concentration), scale=1e-6 / fit.rate)
    means = [peer.expect(fn, lb=1, conditional=True) for fn in (np.log, lambda x: x)]
    assert_allclose(means, [np.log(1 + z).mean(), (1 + z).mean()], rtol=1e-8)
