"""Users' families, which get their tails by quadrature, and the two families whose A is one."""

import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
import pytest
from jax.scipy.special import gammaln
from numpy.testing import assert_allclose
from scipy import special, stats

from expfam_jax import ConvergenceError
from expfam_jax import families as f

KEY = jax.random.key(0)
P = np.array([1e-300, 1e-20, 0.01, 0.5])
pytestmark = pytest.mark.usefixtures("x64")


def own_gamma(shift=0.0):
    return f.Family(
        log_partition=lambda eta: gammaln(eta[0]) - eta[0] * jnp.log(-eta[1]) + shift,
        statistic=lambda x: jnp.stack([jnp.log(x), x]),
        log_base=lambda x: -jnp.log(x),
        init=[1.0, -1.0],
    )


def test_a_density_of_ones_own_has_tails_quantiles_and_moments():
    a, rate = np.array([1.5, 7.0, 400.0]), np.array([1.0, 1e-6, 3e4])
    d = own_gamma().from_natural(np.stack([a, -rate], axis=1))
    lower, upper = (
        inverse(a, P[:, None]) / rate for inverse in (special.gammaincinv, special.gammainccinv)
    )
    assert_allclose(d.cdf(lower), P[:, None] + 0 * a, rtol=1e-10)
    assert_allclose(d.quantile(P[:, None], upper=True), upper, rtol=1e-11)
    assert_allclose([d.std(), d.mode()], [a**0.5 / rate, (a - 1) / rate], rtol=1e-11)


@pytest.mark.slow
def test_a_pole_a_far_tail_and_derivatives():
    family, x = own_gamma(), np.array([1e-200, 0.3, 5.0, 5000.0])
    ours = lambda a: family.from_natural(jnp.stack([a, -1.0])).log_survival(x)  # noqa: E731
    theirs = lambda a: f.Gamma(a, 1.0).log_survival(x)  # noqa: E731
    assert_allclose(ours(0.01), theirs(0.01), rtol=1e-9)
    assert_allclose(jax.jacrev(ours)(0.5), jax.jacrev(theirs)(0.5), rtol=1e-6)
    d = family.from_natural([0.5, -1.0])
    assert_allclose(jax.grad(d.cdf)(0.3), stats.gamma.pdf(0.3, 0.5), rtol=1e-10)
    assert d.mode() == 0


def test_counts_of_ones_own_are_told_from_a_density():
    family = f.Family(
        log_partition=lambda eta: jnp.exp(eta[0]),
        statistic=lambda x: x,
        log_base=lambda x: -gammaln(x + 1),
        init=[3.0],
    )
    rate = np.array([0.01, 20.0, 1e5])
    d, k = (
        family.from_natural(np.log(rate)[:, None]),
        np.floor(rate + rate**0.5 * np.c_[[0, 1, 20]]),
    )
    assert_allclose(d.survival(k + 0.5), stats.poisson.sf(k, rate), rtol=1e-8)
    assert d.quantile(0.3).tolist() == stats.poisson.ppf(0.3, rate).tolist()
    assert_allclose(d.std(), rate**0.5, rtol=1e-9)


@pytest.mark.slow
def test_two_peaks_and_a_kink_on_an_interval():
    family = f.on_interval(
        lambda x: jnp.stack([abs(x - 1), x**2]), (-np.inf, 1, np.inf), init=[0, -1]
    )
    d, density = family.from_natural([9.0, -2.0]), lambda x: mp.exp(9 * abs(x - 1) - 2 * x**2)
    with mp.workdps(30):
        total = mp.quad(density, [-mp.inf, -2, 1, 2, mp.inf])
        exact = [float(mp.quad(density, [x, 1.2, 2, mp.inf]) / total) for x in (1, 1.1)]
    assert_allclose(d.survival(np.array([1, 1.1])), exact, rtol=1e-11)
    assert_allclose(d.mode(), -2.25, rtol=1e-12)


def test_listed_points_have_steps():
    d = f.on_points(lambda x: x, [0.5, -1.0, 2.0]).from_natural([0.0])
    assert_allclose(d.cdf([-2, -1, 0.7, 2]), [0, 1 / 3, 2 / 3, 1], rtol=1e-14)
    assert d.quantile([0.2, 0.5, 0.9]).tolist() == [-1, 0.5, 2]


def test_a_wrong_partition_is_refused():
    with pytest.raises(ConvergenceError, match="mass that it found is not one"):
        own_gamma(0.01).from_natural([2.0, -1.0]).cdf(1.0)


def test_the_generalised_inverse_gaussian_is_bessels():
    p, a, b = np.array(
        [[0.0, 1e-9, 1e-9], [-1.5, 1e-6, 2], [3, 2, 5], [-40, 1, 1], [2, 1e7, 1e7]]
    ).T

    def partition(p, a, b):
        return mp.log(2 * mp.besselk(p, mp.sqrt(mp.mpf(a) * b))) + p / 2 * mp.log(mp.mpf(b) / a)

    def exact(p, a, b):
        with mp.workdps(50):
            own, *shifted = (partition(mp.mpf(p) + n, a, b) for n in range(3))
            first, second = (mp.exp(each - own) for each in shifted)
            at_mean = (p - 1) * mp.log(first) - (a * first + b / first) / 2 - own
            return tuple(map(float, (own, first, second - first**2, at_mean)))

    d, (own, mean, variance, at_mean) = (
        f.GeneralizedInverseGaussian(p, a, b),
        np.vectorize(exact)(p, a, b),
    )
    assert_allclose(d.family.log_partition(d.natural), own, rtol=1e-12)
    assert_allclose(
        [d.mean(), d.variance(), d.log_prob(mean)], [mean, variance, at_mean], rtol=1e-11
    )
    assert_allclose(
        d[2].entropy(), stats.geninvgauss(3, 10**0.5, scale=2.5**0.5).entropy(), rtol=1e-8
    )


def test_conway_maxwell_poisson_is_its_sum():
    rate, decay = np.array(
        [[1e-3, 2], [5, 3], [0.9, 0.01], [1.2, 0.03], [300, 0.6], [0.999, 1e-5]]
    ).T
    k = np.arange(60_000.0)[:, None]
    logs = k * np.log(rate) - decay * special.gammaln(k + 1)
    d, p = f.ConwayMaxwellPoisson(rate, decay), special.softmax(logs, axis=0)
    mean = (p * k).sum(0)
    assert_allclose(d.family.log_partition(d.natural), special.logsumexp(logs, axis=0), rtol=1e-12)
    assert_allclose([d.mean(), d.variance()], [mean, (p * (k - mean) ** 2).sum(0)], rtol=1e-10)
    assert_allclose(d.entropy(), stats.entropy(p), rtol=1e-10)
    assert_allclose(d.survival(mean), (p * (k > mean)).sum(0), rtol=1e-10)


@pytest.mark.parametrize("name", ["GeneralizedInverseGaussian", "ConwayMaxwellPoisson"])
def test_their_draws_pass_the_check_and_fit_back(name):
    d = getattr(f, name)(*{"G": (1.5, 2.0, 3.0), "C": (3.0, 0.6)}[name[0]])
    assert f.check_moments(d, KEY).ok
    x = d.sample(KEY, 2000)
    fit = type(d).fit(x)
    assert_allclose(
        d.family.mean_parameters(fit.natural), d.family.statistic(x).mean(0), rtol=1e-10
    )
