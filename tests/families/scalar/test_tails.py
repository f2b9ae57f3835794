"""Tails and quantiles against SciPy in the bulk, and against mpmath down to 1e-300."""

import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

from expfam_jax import families as f

pytestmark = pytest.mark.usefixtures("x64")
P = np.array([1e-6, 0.01, 0.3, 0.5, 0.8, 0.999])
SCIPY = {
    "Normal": ((1.0, 2.0), stats.norm(1, 2)),
    "LogNormal": ((1.0, 0.5), stats.lognorm(0.5, scale=np.e)),
    "Laplace": ((1.0, 2.0), stats.laplace(1, 2)),
    "Exponential": ((2.0,), stats.expon(scale=0.5)),
    "Gamma": ((2.5, 2.0), stats.gamma(2.5, scale=0.5)),
    "InverseGamma": ((2.5, 2.0), stats.invgamma(2.5, scale=2)),
    "ChiSquare": ((5.0,), stats.chi2(5)),
    "Chi": ((5.0,), stats.chi(5)),
    "Beta": ((2.0, 3.5), stats.beta(2, 3.5)),
    "InverseGaussian": ((2.0, 3.0), stats.invgauss(2 / 3, scale=3)),
    "GeneralizedInverseGaussian": ((1.5, 2.0, 8.0), stats.geninvgauss(1.5, 4, scale=2)),
    "Pareto": ((2.0, 3.0), stats.pareto(3, scale=2)),
    "Weibull": ((2.0, 1.5), stats.weibull_min(1.5, scale=2)),
    "Rayleigh": ((2.0,), stats.rayleigh(scale=2)),
    "ContinuousBernoulli": ((-2.0,), stats.truncexpon(2, scale=0.5)),
    "VonMises": ((0.0, 2.0), stats.vonmises_line(2)),
    "Bernoulli": ((0.4,), stats.bernoulli(special.expit(0.4))),
    "Binomial": ((30, 0.4), stats.binom(30, special.expit(0.4))),
    "Poisson": ((7.5,), stats.poisson(7.5)),
    "ConwayMaxwellPoisson": ((7.5, 1.0), stats.poisson(7.5)),
    "Geometric": ((-1.0,), stats.geom(special.expit(-1), -1)),
    "NegativeBinomial": ((3.5, 0.4), stats.nbinom(3.5, special.expit(-0.4))),
    "Logarithmic": ((2.0,), stats.logser(special.expit(2))),
    "Categorical": (
        (np.log([0.2, 0.45, 0.35]),),
        stats.rv_discrete(values=([0, 1, 2], [0.2, 0.45, 0.35])),
    ),
}
SLOW = {
    "GeneralizedInverseGaussian",
    "VonMises",
    "ConwayMaxwellPoisson",
    "InverseGamma",
    "ChiSquare",
    "Chi",
    "NegativeBinomial",
    "Logarithmic",
}


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.slow] * (n in SLOW)) for n in SCIPY]
)
def test_every_scalar_family_agrees_with_scipy(name):
    arguments, peer = SCIPY[name]
    d, x = getattr(f, name)(*arguments), peer.ppf(P)
    assert_allclose(d.quantile([0, *P, 1]), [peer.support()[0], *x, peer.support()[1]], 1e-8, 1e-14)
    points = np.array([-np.inf, -50, *x, x[2] + 0.5, np.inf])
    assert_allclose(d.cdf(points), [0, *peer.cdf(points[1:-1]), 1], rtol=1e-8, atol=1e-15)
    if name != "VonMises":
        assert_allclose(d.std(), peer.std(), rtol=1e-9)
    if hasattr(peer, "pmf"):
        assert_allclose(peer.pmf(int(d.mode())), peer.pmf(np.arange(50)).max())
        k = np.unique(x)
        assert d.quantile(d.cdf(k)).tolist() == k.tolist()
    else:
        grid = np.linspace(x[0], x[-1], 200)
        assert peer.pdf(d.mode()) >= peer.pdf(grid).max()


def exact_gamma(a, x):
    """The logarithms of both tails, each by its own series or fraction."""
    with mp.workdps(400):
        a, x = mp.mpf(a), mp.mpf(x)
        front = a * mp.log(x) - x - mp.loggamma(a + 1)
        lower = front + mp.log(mp.hyp1f1(1, a + 1, x, maxterms=10**7))
        return float(lower), float(mp.log(-mp.expm1(lower)))


def exact_beta(a, b, x):
    with mp.workdps(45):
        a, b, x = mp.mpf(a), mp.mpf(b), mp.mpf(x)
        flipped = x * (a + b + 2) > a + 1
        a, b, x = (b, a, 1 - x) if flipped else (a, b, x)
        front = a * mp.log(x) + b * mp.log(1 - x) - mp.log(a * mp.beta(a, b))
        term, total, n = mp.mpf(1), mp.mpf(1), 0
        while term > total * 1e-30:
            term *= (a + b + n) * x / (a + 1 + n)
            total, n = total + term, n + 1
        near = front + mp.log(total)
        return (float(near), float(mp.log1p(-mp.exp(near))))[:: -1 if flipped else 1]


def both_tails(d, chances):
    return np.concatenate([d.quantile(chances), d.quantile(chances, upper=True)])


CHANCES = np.array([1e-300, 1e-40, 1e-8, 1e-3, 2e-3, 0.03, 0.1, 0.2, 0.35, 0.5])[:, None]


@pytest.mark.accuracy
def test_gamma_keeps_its_digits_in_both_tails():
    a = np.array([1e-12, 1e-3, 0.2, 0.26, 0.9, 1, 3, 30, 99, 101, 1e3, 1e5])
    d = f.Gamma(a, 1.0)
    x = both_tails(d, CHANCES)
    exact = np.vectorize(exact_gamma)(a, x)
    assert_allclose(d.cdf(x), np.exp(exact[0]), rtol=1e-12)
    assert_allclose(d.survival(x), np.exp(exact[1]), rtol=1e-12)
    reached, wanted = (
        np.vstack([exact[0][:10], exact[1][10:]]),
        np.log(np.vstack([CHANCES] * 2) + 0 * a),
    )
    assert_allclose(reached[x > 1e-307], wanted[x > 1e-307], rtol=1e-12)


@pytest.mark.accuracy
def test_beta_keeps_its_digits_in_both_tails():
    sizes = [1e-9, 0.2, 0.3, 2, 40, 190, 500]
    a, b = (each.ravel() for each in np.meshgrid(sizes, sizes))
    d = f.Beta(a, b)
    x = both_tails(d, CHANCES)
    exact = np.vectorize(exact_beta)(a, b, x)
    assert_allclose(d.log_cdf(x), exact[0], rtol=2e-12, atol=1e-300)
    assert_allclose(d.log_survival(x), exact[1], rtol=2e-12, atol=1e-300)
    reached, wanted = (
        np.vstack([exact[0][:10], exact[1][10:]]),
        np.log(np.vstack([CHANCES] * 2) + 0 * a),
    )
    resolved = (x > 1e-307) & (x < 0.999)
    assert_allclose(reached[resolved], wanted[resolved], rtol=1e-10)


@pytest.mark.accuracy
@pytest.mark.parametrize("shape", [1e-8, 0.01, 3.0, 1e6])
def test_the_normal_and_the_inverse_gaussian_keep_theirs(shape):
    def exact(x):
        with mp.workdps(400):
            root = mp.sqrt(shape / mp.mpf(x))
            lower = mp.ncdf(root * (mp.mpf(x) - 1)) + mp.exp(2 * shape) * mp.ncdf(
                -root * (mp.mpf(x) + 1)
            )
            return float(lower), float(1 - lower)

    d = f.InverseGaussian(1.0, shape)
    x = both_tails(d, CHANCES[:, 0])
    lower, upper = np.vectorize(exact)(x)
    assert_allclose([d.cdf(x), d.survival(x)], [lower, upper], rtol=2e-12)
    assert_allclose(np.append(lower[:10], upper[10:]), np.tile(CHANCES[:, 0], 2), rtol=1e-10)
    z = np.append(f.Normal(0.0, 1.0).quantile(CHANCES[:, 0]), -1e5)
    assert_allclose(z[:-1], special.ndtri(CHANCES[:, 0]), rtol=1e-14)
    assert_allclose(f.Normal(0.0, 1.0).log_survival(-z), special.log_ndtr(z), rtol=1e-14)


@pytest.mark.accuracy
def test_float32_has_five_digits():
    a = np.float32([0.01, 0.3, 2, 50, 99, 300, 1e5])
    x, share = (
        np.float32(stats.gamma.ppf(P[1:, None], a)),
        np.float32(stats.beta.ppf(P[1:, None], a, a[::-1])),
    )
    with jax.enable_x64(False):
        upper, lower = f.Gamma(a, np.float32(1)).survival(x), f.Beta(a, a[::-1]).cdf(share)
        quantiles = f.Gamma(a[1:], np.float32(1)).quantile(np.float32(P[1:, None]))
    assert upper.dtype == lower.dtype == quantiles.dtype == np.float32
    a, normal = a.astype(float), (x > 1e-37) & (share > 1e-37)
    assert_allclose(upper[normal], special.gammaincc(a, x.astype(float))[normal], rtol=2e-5)
    assert_allclose(
        lower[normal], special.betainc(a, a[::-1], share.astype(float))[normal], rtol=2e-5
    )
    assert_allclose(quantiles, x[:, 1:], rtol=2e-5)


@pytest.mark.parametrize(("a", "x"), [(2.0, 6.0), (0.1, 0.5), (300.0, 290.0)])
def test_derivatives_in_the_shape_are_exact(a, x):
    """At a whole number the fraction ends early, but its derivative does not."""
    ours = lambda a: f.Gamma(a, 1.0).log_survival(x)  # noqa: E731
    with mp.workdps(40):
        exact = [
            float(mp.diff(lambda a: mp.log(mp.gammainc(a, x, regularized=True)), a, n))
            for n in (1, 2)
        ]
    assert_allclose(jax.jit(jax.value_and_grad(jax.grad(ours)))(a), exact, rtol=1e-10)


def test_quantiles_have_derivatives():
    slopes = jax.grad(lambda v: f.Beta(v[0], v[1]).quantile(v[2]))(jnp.array([2.0, 3.0, 0.9]))
    ends = np.array([2.0, 3.0, 0.9]) + 1e-6 * np.stack([np.eye(3), -np.eye(3)])
    upper, lower = special.betaincinv(*np.moveaxis(ends, -1, 0))
    assert_allclose(slopes, (upper - lower) / 2e-6, rtol=1e-7)


def test_sure_outcomes_have_exact_tails():
    d = f.Binomial(np.array([5, 5, 0]), probs=np.array([0.0, 1.0, 0.5]))
    assert d.cdf(np.array([[0], [4], [5]])).tolist() == [[1, 0, 1], [1, 0, 1], [1, 1, 1]]
    assert d.quantile(0.5).tolist() == [0, 5, 0]
    assert f.Categorical(probs=[0, 0.5, 0, 0.5]).quantile([0, 0.5, 0.6]).tolist() == [1, 1, 3]


def test_bad_input_is_named():
    with pytest.raises(ValueError, match=r"`p` must lie in \[0, 1\], but it is 95"):
        f.Normal(0, 1).quantile(95)
    with pytest.raises(ValueError, match="not be NaN"):
        f.Normal(0, 1).cdf(np.nan)
    with pytest.raises(TypeError, match="one number"):
        f.Dirichlet([1, 2]).cdf(0.5)
    assert np.isnan(jax.jit(f.Normal(0, 1).quantile)(1.5))
