"""Beta, Dirichlet and NegativeBinomial where the shared tests do not reach."""

import jax
import mpmath as mp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

from expfam_jax import InfeasibleError, families
from expfam_jax.families import Beta, Dirichlet, NegativeBinomial
from tests.families.entries.simplex import hard_concentrations


def test_beta_fisher_at_equal_concentrations(x64):
    off = 1 - np.pi**2 / 6
    assert_allclose(Beta(1.0, 1.0).family.fisher(np.ones(2)), [[1, off], [off, 1]], rtol=1e-13)


def test_mean_to_natural_converges_everywhere(dtype):
    a = hard_concentrations(np.random.default_rng(0), 300, 3)
    a[0] = 0.001, 0.002, 0.003
    a = a[a.sum(axis=1) - a.max(axis=1) < 0.002 / np.finfo(dtype).eps]  # else μ rounds too far
    with mp.workdps(40):
        mu = [[float(mp.digamma(v) - mp.digamma(mp.fsum(row))) for v in row] for row in a]
    got = Dirichlet(np.ones(3, dtype)).family.natural_parameters(np.array(mu, dtype))
    # One rounding of μ moves the scale by as many roundings as the smaller entries sum to.
    rest = (a.sum(axis=1) - a.max(axis=1))[:, None]
    assert np.all(abs(got / a - 1) <= np.finfo(dtype).eps * (2000 + 20 * rest))


def test_float32_fits_at_extreme_concentrations():
    """The mean logs of these data round too far to give the scale."""
    rng, a, b = np.random.default_rng(0), [1e7, 2.0, 3e3, 0.05], [2e7, 1e7, 0.5, 0.7]
    x = np.clip(rng.beta(a, b, (500, 4)), 1e-37, 1 - 1e-7).astype(np.float32)
    x[:, 3] = np.where(np.arange(500) % 50, 0.9, 1e-30)  # the larger mean has the smaller mean log
    fitted = Beta.fit(x)
    with mp.workdps(40):
        for column, *got in zip(
            x.T.tolist(), fitted.alpha.tolist(), fitted.beta.tolist(), strict=True
        ):
            left = mp.fsum(map(mp.log, column)) / 500
            right = mp.fsum(mp.log1p(-v) for v in column) / 500

            def score(a, b, left=left, right=right):
                return mp.psi(0, a) - mp.psi(0, a + b) - left, mp.psi(0, b) - mp.psi(
                    0, a + b
                ) - right

            assert_allclose(got, [float(v) for v in mp.findroot(score, got)], rtol=3e-5)
    with pytest.raises(InfeasibleError, match="no maximum"):
        Beta.fit(np.full_like(x, 0.3))


def test_draws_at_extreme_concentrations():
    a, b = np.float32([[1e-3, 1e7, 0.3], [2e-3, 3e7, 1e6]])
    x = np.asarray(Beta(a, b).sample(jax.random.key(0), 20_000), float)
    assert np.all((x > 0) & (x < 1))
    for point in (1e-30, 1e-6, 0.25, 0.2501, 0.999):
        assert_allclose(
            np.mean(x < point, axis=0), stats.beta.cdf(point, *np.float64([a, b])), atol=0.013
        )
    a = np.float32([1e-3, 2e-3, 3e-3])
    logs = jax.jit(lambda d: d._sample_statistic(jax.random.key(0), (20_000,)))(Dirichlet(a))
    assert_allclose(np.mean(logs, axis=0), special.digamma(a) - special.digamma(a.sum()), rtol=0.05)


def test_dirichlet_reads_x_as_shares(x64):
    a, x = np.array([1e7, 2e7, 0.5]), np.array([1 / 3, 2 / 3 - 1e-8, 1e-8])
    value, slope = jax.jit(jax.value_and_grad(Dirichlet(a).log_prob))(x * 1.00005)
    assert_allclose(value, stats.dirichlet.logpdf(x, a), atol=1e-6)
    assert_allclose(slope, (a - 1) / x, rtol=1e-4)


def test_negative_binomial_of_probs(x64):
    r, p, x = np.array([0.5, 3, 40]), np.array([0.9, 0, 0.25]), np.array([[0.0], [7]])

    @jax.jit
    def run(d):
        return d.log_prob(x), d.variance(), d.entropy(), families.kl(d, NegativeBinomial(r, 0.0))

    log_prob, variance, entropy, kl = run(NegativeBinomial(r, probs=p))
    reference, counts = stats.nbinom(r, 1 - p), np.arange(500)[:, None]
    mass, even = reference.pmf(counts), stats.nbinom.pmf(counts, r, 0.5)
    assert_allclose(log_prob, reference.logpmf(x), rtol=1e-12)
    assert_allclose(variance, reference.var(), rtol=1e-12)
    assert_allclose(entropy, special.entr(mass).sum(axis=0), rtol=1e-12)
    assert_allclose(kl, special.rel_entr(mass, even).sum(axis=0), rtol=1e-12)


def test_negative_binomial_where_the_odds_leave_float32():
    d = NegativeBinomial(np.float32(1), np.float32([-200, 15, 200]))  # a geometric distribution
    log_prob, entropy = jax.jit(lambda d: (d.log_prob(3.0), d.entropy()))(d)
    assert_allclose(log_prob, [-600, -15, -200], rtol=2e-6)
    assert_allclose(entropy, [0, 16, 201], rtol=1e-5)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Beta(1.0, [1.0, 0.0]), "`beta` must be positive"),
        (lambda: Dirichlet([2.0]), "`concentration` must have at least 2 entries"),
        (lambda: Dirichlet.fit(np.ones((4, 1))), "`x` must have at least 2 entries"),
        (lambda: NegativeBinomial(0.0, 1.0), "`total_count` must be positive"),
        (lambda: NegativeBinomial(2.0, probs=1.0), r"`probs` must lie in \[0, 1\)"),
    ],
)
def test_bad_arguments(make, message):
    with pytest.raises(ValueError, match=message):
        make()
