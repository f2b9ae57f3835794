import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

from expfam_jax._special import samplers
from expfam_jax._special.samplers import bits
from expfam_jax._special.samplers.rejection import first_accepted

pytestmark = pytest.mark.accuracy

N = 200_000
KEY = jax.random.key(0)


def assert_counts_follow(x, law):
    """Pearson's test on about fifty cells, each holding whole float32 numbers."""
    cuts = law.ppf(np.r_[1e-4, 1e-3, np.linspace(0.02, 0.98, 49), 0.999, 0.9999])
    cuts = np.unique(cuts.astype(np.float32)).astype(float)
    cuts = cuts[law.sf(cuts) > 5 / len(x)]
    # A count beyond 2²⁴ rounds to the nearest float, and a tie goes to either side.
    top = cuts + np.spacing(cuts.astype(np.float32)).astype(float) / 2 * (x.dtype == np.float32)
    below = (law.cdf(np.floor(top)) + law.cdf(np.maximum(np.ceil(top) - 1, cuts))) / 2
    seen = np.bincount(np.searchsorted(cuts, x), minlength=len(cuts) + 1)
    assert stats.chisquare(seen, len(x) * np.diff(np.r_[0, below, 1])).pvalue > 1e-4, law.args
    error = np.sqrt((2 + law.stats("k")) / len(x))
    assert abs(x.var(dtype=float) / law.var() - 1) < 4 * error, law.args


def test_poisson_from_tiny_to_huge_rates(dtype):
    rates = np.array([1e-3, 1, 9.99, 10, 33.3, 1e4, 1e6, 1e8], np.float32).astype(dtype)
    draws = jax.jit(lambda rate: samplers.poisson(KEY, rate, (N, len(rates))))(rates)
    for x, rate in zip(np.asarray(draws).T, rates.tolist(), strict=True):
        assert_counts_follow(x, stats.poisson(rate))


def test_binomial_from_one_trial_to_huge_counts(dtype):
    cases = [(1, 0.3), (19, 0.5), (20, 0.5), (40, 0.75), (1e3, 0.0101), (1e8, 3e-8), (1e8, 0.25)]
    n, p = np.array([*cases, (1e6, 0.999), (1e8, 1e-3)], np.float32).astype(dtype).T
    draws = jax.jit(lambda n, p: samplers.binomial(KEY, n, p, 1 - p, (N, len(n))))(n, p)
    for x, count, chance in zip(np.asarray(draws).T, n.tolist(), p.tolist(), strict=True):
        assert_counts_follow(x, stats.binom(int(count), chance))


def test_gamma_logs_and_their_slopes_in_float32_from_tiny_to_huge_shapes():
    shapes = np.array([1e-3, 0.7, 1, 30, 2e3, 1e6, 1e8], np.float32)

    @jax.jit
    def run(a):
        return jax.jvp(lambda a: samplers.gamma_factors(KEY, a), (a,), (jnp.ones_like(a),))

    (draw, boost), (draw_slope, boost_slope) = np.array(run(np.tile(shapes, (20_000, 1))), float)
    for log_x, a in zip((np.log(draw) + boost).T, shapes.tolist(), strict=True):
        assert stats.kstest(log_x, stats.loggamma(a).cdf).pvalue > 1e-3
    slope = draw_slope / draw + boost_slope
    error = abs(slope.mean(axis=0) - special.polygamma(1, shapes.astype(float)))
    assert np.all(error < 4 * slope.std(axis=0) / np.sqrt(len(slope)) + 1e-6 * slope.mean(axis=0))


@pytest.mark.quick
def test_plain_draws_have_their_laws_and_streams_are_independent(dtype):
    @jax.jit
    def run(key):
        shape = (N,)
        return bits.normal(key, shape, dtype), *(
            draw(key, shape, dtype, stream)
            for draw, stream in ((bits.exponential, 2), (bits.uniform, 3))
        )

    z, e, u = np.array(run(KEY), float)
    uniforms = np.array([stats.norm.cdf(z), stats.expon.cdf(e), u])
    assert stats.kstest(uniforms, "uniform", axis=1).pvalue.min() > 1e-3
    assert abs(np.corrcoef([*uniforms, z * z]) - np.eye(4)).max() < 4 / np.sqrt(N)
    assert abs(np.mean(z**4) - 3) < 4 * np.sqrt(96 / N)
    assert_allclose(np.mean(u[u < 1e-2] * 2**23 % 1), 0.5, atol=0.03)  # off float32's usual grid


@pytest.mark.parametrize(
    "key", [jax.random.PRNGKey(1), jax.random.key(1, impl="rbg")], ids=["raw", "rbg"]
)
def test_rejection_gives_each_entry_its_own_parameters_and_fresh_draws(key):
    def propose(key, low):
        u = bits.uniform(key, low.shape, low.dtype)
        return u, u > low

    low = np.linspace(0, 0.95, 7 * 1001, dtype=np.float32).reshape(7, 1001)
    x = np.asarray(jax.jit(lambda key: first_accepted(key, propose, jnp.asarray(low)))(key), float)
    assert np.all(x > low)
    assert len(np.unique(x)) > 0.99 * x.size
    assert stats.kstest(((x - low) / (1 - low)).ravel(), "uniform").pvalue > 1e-3
