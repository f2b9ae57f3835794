"""Products, and families from φ and a support alone."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

from expfam_jax import InfeasibleError, families
from tests.families import user

KEY = jax.random.key(0)


def product(loc=(0.0, 1.0)):
    return families.Product(
        families.Normal(np.array(loc), 2.0),
        families.Laplace(np.array([0.0, 3.0]), 0.5),
        families.MultivariateNormalDiag([1.0, -1.0], [0.5, 3.0]),
    )


def test_a_product_is_its_members_side_by_side(x64):
    d = pickle.loads(pickle.dumps(product()))
    x = np.asarray(d.sample(KEY, 4000))
    assert (x.shape, d[1].batch_shape) == ((4000, 2, 4), ())
    parts = [
        stats.norm([0, 1], 2),
        stats.laplace([0, 3], 0.5),
        stats.norm(1, 0.5),
        stats.norm(-1, 3),
    ]

    @jax.jit
    def run(d, q, x):
        f, eta = d.family, d.natural
        from_a = (f.statistic(x) * eta).sum(-1) - f.log_partition(eta) + f.log_base(x)
        back = f.from_natural(f.natural_parameters(f.mean_parameters(eta)))
        return d.log_prob(x), from_a, d.entropy(), families.kl(d, q), back.mean()

    log_prob, from_a, entropy, kl, mean = run(d, product((2.0, 1.0)), x)
    want = sum(part.logpdf(x[..., j]) for j, part in enumerate(parts))
    assert_allclose([log_prob, from_a], [want, want], rtol=1e-12)
    assert_allclose(entropy, sum(part.entropy() for part in parts), rtol=1e-12)
    assert_allclose(kl, [0.5, 0], rtol=1e-12)
    assert_allclose(mean, [[0, 0, 1, -1], [1, 3, 1, -1]], atol=1e-12)
    assert abs(np.corrcoef(x.reshape(4000, -1).T) - np.eye(8)).max() < 0.06
    assert [part.shape for part in d.split(x)] == [(4000, 2), (4000, 2), (4000, 2, 2)]


def test_a_product_fits_each_column_by_its_own_rule():
    rng = np.random.default_rng(0)
    x = np.stack([rng.normal(1e4, 1, 400), rng.poisson(3, 400)], axis=1).astype(np.float32)
    parts = [families.Normal, families.Poisson(1.0).family]
    halves = [families.Product.summarize(half, parts=parts) for half in np.split(x, 2)]
    result = halves[0].merge(halves[1]).fit_with_errors()
    normal, poisson = result.member.members
    assert_allclose([normal.scale, poisson.rate], [x[:, 0].std(dtype=float), x[:, 1].mean()], 1e-5)
    assert_allclose(result.standard_errors["1.rate"], np.sqrt(poisson.rate / 400), rtol=1e-5)
    x[:, 0] = 0.1
    with pytest.raises(InfeasibleError, match="no maximum"):
        families.Product.summarize(x[:200], parts=parts).fit()
    for unsized in (families.Binomial, families.Categorical):
        with pytest.raises(TypeError, match=r"parts\[1\].*\.family"):
            families.Product.fit(x, parts=[families.Normal, unsized])
    with pytest.raises(ValueError, match="event_shape"):
        families.Product(user.normal().from_natural([0.0, -1.0]))


def test_points_with_binomial_coefficients_give_the_binomial(x64):
    f = families.on_points(
        lambda x: x,
        np.arange(13)[::-1],
        log_base=lambda x: -jax.scipy.special.gammaln(x + 1) - jax.scipy.special.gammaln(13 - x),
    )
    d, r = f.from_natural([[-1.0], [2.0]]), stats.binom(12, special.expit([-1, 2]))
    x = np.array([0, 5, 12, 13, 0.5])[:, None]
    assert_allclose(d.log_prob(x), r.logpmf(x), rtol=1e-12)
    assert_allclose([d.mean(), d.variance(), d.entropy()], [r.mean(), r.var(), r.entropy()], 1e-12)
    draws = np.asarray(d.sample(KEY, 20_000))
    uniforms = r.cdf(draws) - np.random.default_rng(0).random(draws.shape) * r.pmf(draws)
    assert stats.kstest(uniforms, "uniform").pvalue.min() > 1e-3


@pytest.mark.parametrize(
    ("points", "message"),
    [([1, 2, 1], r"distinct.*points\[2\]"), ([2, 0, 1], r"finite.*points\[1\]")],
)
def test_bad_points_are_named(points, message):
    with pytest.raises(ValueError, match=message):
        families.on_points(jnp.log, points)


@pytest.mark.slow
def test_a_half_line_gives_the_gamma(dtype):
    f = families.on_interval(lambda x: jnp.stack([jnp.log(x), x]), (0, np.inf))
    a, b = np.array([0.5, 3, 200]), np.array([1, 0.01, 50])
    d, r = f.from_natural(np.stack([a - 1, -b], 1).astype(dtype)), stats.gamma(a, scale=1 / b)
    rtol = 1e-10 if dtype == np.float64 else 2e-4
    assert_allclose(f.log_partition(d.natural), special.gammaln(a) - a * np.log(b), rtol)
    assert_allclose([d.mean(), d.variance()], [r.mean(), r.var()], rtol)
    draws = np.asarray(d.sample(KEY, 20_000), float)
    assert stats.kstest(r.cdf(draws), "uniform").pvalue.min() > 1e-3
    assert np.all(d.log_prob(np.array([[0], [-1]], dtype)) == -np.inf)
    if dtype == np.float64:
        shape, _, scale = stats.gamma.fit(draws[:, 1], floc=0)
        assert_allclose(f.fit(draws[:, 1]).natural, [shape - 1, -1 / scale], 1e-8)
        assert_allclose(d.entropy(), r.entropy(), 1e-10)


@pytest.mark.quick
@pytest.mark.long
def test_an_interval_refuses_what_it_cannot_integrate(x64):
    kinked = families.on_interval(lambda x: abs(x - 0.3), (-1, 1))
    with pytest.raises(ValueError, match="add edges"):
        kinked.from_natural([-3.0])
    split = families.on_interval(lambda x: abs(x - 0.3), (-1, 0.3, 1))
    want = np.log((2 - np.exp(-3 * 1.3) - np.exp(-3 * 0.7)) / 3)
    assert_allclose(split.log_partition([-3.0]), want, rtol=1e-12)

    line = families.on_interval(lambda x: jnp.stack([x, x * x]), (-np.inf, np.inf))
    etas = jnp.array([[1.0, -0.5], [0.0, 1e-9], [1e9, -0.5e6]])  # fine, divergent, a needle
    got = jax.jit(line.log_partition)(etas)
    assert_allclose(got, [0.5 + 0.5 * np.log(2 * np.pi), np.nan, np.nan], rtol=1e-12)

    pareto = families.on_interval(jnp.log, (1, np.inf), init=[-3.0]).from_natural([-2.5])
    assert_allclose([pareto.mean(), pareto.variance()], [3, np.nan], rtol=1e-10)
    # η₁ is the mean of a normal of unit variance, so each draw moves with it.
    slopes = jax.jacfwd(lambda eta: line.from_natural(eta).sample(KEY, 3))(etas[0])
    assert_allclose(slopes[:, 0], 1, rtol=1e-9)


@pytest.mark.slow
def test_calendar_years_in_float32_are_right_or_refused():
    def square(x):
        return jnp.stack([x, x * x])

    x, years = np.array([2005, 2008, 2010, 2011, 2015]), np.arange(2000, 2021)
    assert not families.on_points(square, years).fit_with_errors(x).ok
    centred = families.on_points(lambda x: square(x - 2010), years)
    assert_allclose(centred.fit(x).variance(), x.var(), rtol=1e-4)
    with pytest.raises(ValueError, match=r"independent entries.*offset"):
        families.on_points(square, years + 10**6)
    far = families.on_points(lambda x: x, years + 10**6).from_natural([0.3])
    assert_allclose(np.exp(far.log_prob(years + 10**6)), special.softmax(0.3 * years), rtol=1e-5)
