"""What the registry cannot express about the families on the half-line, and the Laplace."""

import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

from expfam_jax import families
from expfam_jax._core.errors import InfeasibleError
from tests.families.registry import log_uniform, nudge, to_mp

KEY = jax.random.key(0)


def weibull_kl(s, k, t, j):
    mean_log = mp.log(s) - mp.euler / k
    powers = (s / t) ** j * mp.gamma(j / k + 1) - 1
    return mp.log(k / j) - k * mp.log(s) + j * mp.log(t) + (k - j) * mean_log + powers


def pareto_kl(s, a, t, b):
    return b / a - 1 - mp.log(b / a) + b * mp.log(s / t) if s >= t else mp.inf


def laplace_kl(m, s, n, t):
    return mp.log(t / s) - 1 + (abs(m - n) + s * mp.exp(-abs(m - n) / s)) / t


def exactly(fn, *columns):
    with mp.workdps(60):
        return np.array([fn(*row) for row in to_mp(np.transpose(columns))], float)


def tolerance(dtype):
    return 1e-12 if dtype == np.float64 else 3e-5


@pytest.mark.parametrize(
    ("cls", "exact"),
    [(families.Weibull, weibull_kl), (families.Pareto, pareto_kl), (families.Laplace, laplace_kl)],
)
def test_kl_across_known_parameters(cls, exact, dtype):
    rng = np.random.default_rng(0)
    ours = log_uniform(rng, 0.1, 10, (2, 60))
    theirs = ours * np.exp([nudge(rng, ours[0]), nudge(rng, ours[0])])
    theirs[:, 0] = ours[:, 0]
    ours, theirs = ours.astype(dtype), theirs.astype(dtype)
    got = families.kl(cls(*ours), cls(*theirs))
    assert got[0] == 0
    assert_allclose(got[1:], exactly(exact, *ours, *theirs)[1:], rtol=tolerance(dtype))


def test_variances_that_cancel_in_the_textbook_forms(dtype):
    k = np.geomspace(0.1, 1e7, 30).astype(dtype)
    logits = np.linspace(-40, 40, 30).astype(dtype)

    def exact(k, logit):
        total, odds = mp.log1p(mp.exp(logit)), mp.exp(logit)
        return (
            k - 2 * mp.exp(2 * (mp.loggamma(k / 2 + 0.5) - mp.loggamma(k / 2))),
            mp.gamma(1 + 2 / k) - mp.gamma(1 + 1 / k) ** 2,
            odds / total * (1 + odds - odds / total),
        )

    members = families.Chi(k), families.Weibull(1, k), families.Logarithmic(logits)
    got = jax.jit(lambda members: [d.variance() for d in members])(members)
    assert_allclose(np.transpose(got), exactly(exact, k, logits), rtol=tolerance(dtype))


def test_moments_that_do_not_exist_are_infinite_and_leave_gradients_finite():
    def moments(a):
        members = families.InverseGamma(a, 1.0), families.Pareto(1.0, a)
        return jnp.array([[d.mean(), d.variance()] for d in members])

    a, inf = np.array([0.5, 1, 2, 3], np.float32), np.inf
    values, slopes = jax.jit(lambda a: (moments(a), jax.jacrev(moments)(a)))(a)
    want = [[inf, inf, 1, 0.5], [inf, inf, inf, 0.25], [inf, inf, 2, 1.5], [inf, inf, inf, 0.75]]
    assert_allclose(values.reshape(4, 4), want, rtol=1e-6)
    assert np.all(np.isfinite(slopes))


def test_inverse_gaussian_draws_at_extreme_ratios():
    loc, shape = np.array([[1e4, 1, 1e-3, 1e20], [1, 1e6, 1e-11, 1e-20]], np.float32)
    x = np.asarray(families.InverseGaussian(loc, shape).sample(KEY, 20_000), float)
    root = np.sqrt(shape / x)
    mirrored = 2 * shape.astype(float) / loc + special.log_ndtr(-root * (x / loc + 1))
    uniforms = special.ndtr(root * (x / loc - 1)) + np.exp(mirrored)
    assert stats.kstest(uniforms, "uniform").pvalue.min() > 1e-3


def test_inverse_gaussian_draws_move_as_quantiles(dtype):
    """The derivative through the chosen root would be biased."""
    loc, shape = log_uniform(np.random.default_rng(0), 1e-2, 1e2, (2, 40)).astype(dtype)

    def total(loc, shape):
        x = families.InverseGaussian(loc, shape).sample(KEY)
        return x.sum(), x

    def cdf(x, m, s):
        root = mp.sqrt(s / x)
        return mp.ncdf(root * (x / m - 1)) + mp.exp(2 * s / m) * mp.ncdf(-root * (x / m + 1))

    def exact(*point):
        by_x, *others = (mp.diff(cdf, point, order) for order in np.eye(3, dtype=int).tolist())
        return [-slope / by_x for slope in others]

    slopes, x = jax.jit(jax.grad(total, (0, 1), has_aux=True))(loc, shape)
    assert_allclose(np.transpose(slopes), exactly(exact, x, loc, shape), rtol=30 * tolerance(dtype))


def test_logarithmic_draws_at_both_ends():
    logits, n = np.array([-18.42, -7, 0, 5, 18.42], np.float32), 100_000
    x = np.asarray(families.Logarithmic(logits).sample(KEY, n))
    for column, logit in zip(x.T, logits.astype(float), strict=True):
        s, total = np.logaddexp(0, -logit), np.logaddexp(0, logit)
        k = np.arange(1, 1001)
        tails = dict(zip(k, 1 - np.cumsum(np.exp(-s * k) / k) / total, strict=True))
        tails |= {edge: special.exp1(s * (edge + 0.5)) / total for edge in (1e5, 1e7, 2e8)}
        for edge in (1, 2, 5, 30, 1000, 1e5, 1e7, 2e8):
            test = stats.binomtest(int(np.sum(column > edge)), n, max(tails[edge], 0))
            assert test.pvalue > 1e-4, (logit, edge)


def test_draws_beyond_the_range_stay_supported_with_finite_gradients():
    def total(a):
        members = families.Weibull(1.0, a), families.Pareto(1.0, a), families.LogNormal(0.0, 1 / a)
        x = jnp.stack([d.sample(KEY, 200) for d in members])
        return jnp.sum(jnp.where(x < 1e20, x, 0)), x

    slope, x = jax.jit(jax.grad(total, has_aux=True))(0.01)
    assert np.all((x > 0) & (x < np.inf))
    assert x.max() == np.finfo(np.float32).max
    assert np.isfinite(slope)


def test_weibull_fit_where_the_statistic_overflows():
    k = np.array([0.1, 50, 1e4], np.float32)
    x = (1e3 * np.random.default_rng(0).weibull(k, (200, 3))).astype(np.float32)
    want = np.exp(special.logsumexp(k * np.log(x.astype(float)), axis=0, b=1 / 200) / k)
    first, second = (families.Weibull.summarize(c, concentration=k) for c in (x[:100], x[100:]))
    assert_allclose(first.merge(second).fit().scale, want, rtol=3e-6)


def test_inverse_maps_over_the_whole_domain(dtype):
    df = np.geomspace(1e-20, 1e8, 60)
    mu = (special.digamma(df / 2) + np.log(2)).astype(dtype)
    eta = families.ChiSquare(1).family.natural_parameters(mu[:, None])
    assert_allclose(eta[:, 0], df / 2, rtol=tolerance(dtype))

    counts = np.round(np.geomspace(2, 1e30, 60)).astype(dtype)
    x = np.stack([np.ones_like(counts), counts])
    logits = np.asarray(families.Logarithmic.fit(x, [1, 2.0**-30]).logits)
    excess = exactly(lambda t: mp.exp(t) / mp.log1p(mp.exp(t)) - 1, logits)
    assert_allclose(excess, (counts.astype(float) - 1) / (1 + 2**30), rtol=tolerance(dtype))


@pytest.mark.parametrize(
    ("cls", "value", "known"),
    [
        (families.Pareto, 2.0, {"scale": 2.0}),
        (families.Laplace, 2.0, {"loc": 2.0}),
        (families.Logarithmic, 1.0, {}),
        (families.InverseGaussian, 0.3, {}),
    ],
)
def test_data_without_a_maximum(cls, value, known):
    with pytest.raises(InfeasibleError, match="no maximum"):
        cls.fit([value] * 3, **known)


@pytest.mark.parametrize("given", [{"probs": 0.0}, {"probs": 1.0}, {"logits": 81.0}])
def test_logarithmic_refuses_the_ends(given):
    with pytest.raises(ValueError, match=f"`{next(iter(given))}` must"):
        families.Logarithmic(**given)


@pytest.mark.parametrize(
    "point",
    [(1, 1, 1e-6), (1, 1, 1e-8), (1e-10, 1e-20, 1e20), (1e-10, 1e30, 1e-10), (1, 1e-8, 1e30),
     (1e20, 1, 1e20 + 1e15), (1e25, 1e-3, 1e-20), (1, 1, 1e20)],
)  # fmt: skip
def test_inverse_gaussian_far_from_its_mean(point):
    m, c, x = given = np.float32(point)
    (M, C, X), make = np.float64(given), families.InverseGaussian
    misfit = C * (X - M) ** 2 / (2 * M * M * X)
    value, slope = jax.jit(jax.value_and_grad(lambda m, c, x: make(m, c).log_prob(x)))(m, c, x)
    np.testing.assert_allclose(value, 0.5 * np.log(C / (2 * np.pi * X**3)) - misfit, rtol=1e-5)
    np.testing.assert_allclose(families.kl(make(x, c), make(m, c)), misfit, rtol=1e-5, atol=1e-30)
    if 1e-8 < M < 1e8:
        np.testing.assert_allclose(slope, C * (X - M) / M**3, rtol=1e-5)
