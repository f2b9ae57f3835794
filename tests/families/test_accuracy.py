"""Random draws from the regimes where the forms from A cancel, against mpmath."""

import jax
import mpmath as mp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

from expfam_jax import families

N = 100


@pytest.fixture(autouse=True)
def digits():
    with mp.workdps(100):
        yield


def log_uniform(rng, low, high):
    return np.exp(rng.uniform(np.log(low), np.log(high), N))


def nudge(rng, *shape):
    """Changes of either sign, from a few roundings up to order one."""
    return (rng.normal(size=(N, *shape)).T * log_uniform(rng, 1e-6, 1)).T


def normal(rng):
    scale = log_uniform(rng, 1e-4, 1e6)
    loc = scale * log_uniform(rng, 1e-2, 1e4)
    other = loc + scale * nudge(rng), scale * np.exp(nudge(rng))

    def exact(m, s, n, t, x):
        log_prob = -(((x - m) / s) ** 2) / 2 - mp.log(s * mp.sqrt(2 * mp.pi))
        kl = mp.log(t / s) + (s**2 + (m - n) ** 2) / (2 * t**2) - 0.5
        return log_prob, mp.log(2 * mp.pi * mp.e * s**2) / 2, kl

    return families.Normal, (loc, scale), other, rng.normal(loc, scale), exact


def softmax_exact(a, b, x):
    log_p, log_q = ([v - mp.log(sum(map(mp.exp, c))) for v in c] for c in (a, b))
    kl = sum(mp.exp(p) * (p - q) for p, q in zip(log_p, log_q, strict=True))
    return log_p[int(x)], -sum(mp.exp(p) * p for p in log_p), kl


def bernoulli(rng):
    logits = log_uniform(rng, 1e-2, 60) * rng.choice([-1, 1], N)
    return (
        families.Bernoulli,
        (logits,),
        (logits + 10 * nudge(rng),),
        rng.integers(2, size=N),
        lambda a, b, x: softmax_exact([0, a], [0, b], x),
    )


def categorical(rng):
    logits = rng.uniform(-1, 1, (N, 5)) * log_uniform(rng, 1e-2, 30)[:, None]
    offsets = rng.choice([0, 1e4], (2, N, 1))
    other = logits + 20 * nudge(rng, 5) + offsets[1]
    return (
        families.Categorical,
        (logits + offsets[0],),
        (other,),
        rng.integers(5, size=N),
        softmax_exact,
    )


def poisson(rng):
    rate = log_uniform(rng, 1e-6, 1e7)

    def exact(a, b, x):
        def log_mass(n):
            return n * mp.log(a) - a - mp.loggamma(n + 1)

        # The mass is so smooth that every (σ/3)-th term stands for its neighbours.
        sigma, stride = mp.sqrt(a), max(1, int(mp.sqrt(a) / 3))
        with mp.workdps(30):
            counts = range(max(0, int(a - 9 * sigma)), int(a + 9 * sigma + 16), stride)
            entropy = -stride * sum(mp.exp(v) * v for v in map(log_mass, counts))
        return log_mass(x), entropy, a * mp.log(a / b) - a + b

    return families.Poisson, (rate,), (rate * np.exp(nudge(rng)),), rng.poisson(rate), exact


def exponential(rng):
    rate = log_uniform(rng, 1e-12, 1e12)

    def exact(a, b, x):
        return mp.log(a) - a * x, 1 - mp.log(a), mp.log(a / b) + b / a - 1

    other = rate * np.exp(3 * nudge(rng))
    return families.Exponential, (rate,), (other,), rng.exponential(1 / rate), exact


def gamma(rng):
    a, b = log_uniform(rng, 1e-4, 1e7), log_uniform(rng, 1e-6, 1e6)
    shared = np.exp(nudge(rng))  # moves along the ridge of equal means

    def exact(a, b, c, d, x):
        log_prob = a * mp.log(b) + (a - 1) * mp.log(x) - b * x - mp.loggamma(a)
        psi = mp.digamma(a)
        kl = (a - c) * psi - mp.loggamma(a) + mp.loggamma(c) + c * mp.log(b / d) + a * (d - b) / b
        return log_prob, a - mp.log(b) + mp.loggamma(a) + (1 - a) * psi, kl

    other = a * shared, b * shared * np.exp(nudge(rng) * rng.integers(2, size=N))
    return families.Gamma, (a, b), other, np.maximum(rng.gamma(a) / b, 1e-30), exact


@pytest.mark.parametrize("regime", [normal, bernoulli, categorical, poisson, exponential, gamma])
def test_hard_regimes(regime, dtype):
    cls, ours, theirs, x, exact = regime(np.random.default_rng(0))
    ours, theirs, (x,) = ([a.astype(dtype) for a in group] for group in (ours, theirs, [x]))
    run = jax.jit(lambda p, q, x: (p.log_prob(x), p.entropy(), families.kl(p, q)))
    got = np.array(run(cls(*ours), cls(*theirs), x)).T

    rows = zip(*(a.tolist() for a in (*ours, *theirs, x)), strict=True)
    want = np.array([exact(*jax.tree.map(mp.mpf, row)) for row in rows], float)
    error = abs(got - want) / np.maximum(abs(want), [1, 1, 1e-30])
    assert np.all(error.max(axis=0) <= (1e-12 if dtype == np.float64 else 3e-5)), error.max(axis=0)
    assert got[:, 2].min() >= 0


@pytest.mark.quick
def test_bernoulli_curvature_and_kl_slope_survive_a_large_logit(dtype):
    rtol = 200 * np.finfo(dtype).eps
    fisher = families.Bernoulli(0.0).family.fisher([[40.0], [-40.0]])
    assert_allclose(fisher, 4.248354255291589e-18, rtol=rtol)
    slope = jax.grad(lambda t: families.kl(families.Bernoulli(t), families.Bernoulli(0.0)))(30.0)
    assert_allclose(slope, 2.807286890651527e-12, rtol=rtol)


def test_categorical_fisher_survives_a_dominant_logit(dtype):
    eta = [[40.0, 1.0, -2.0], [-40.0, -41.0, -38.0], [0.0, 0.0, 0.0]]
    want = []
    for row in eta:
        p = [mp.exp(v) / (1 + sum(map(mp.exp, row))) for v in row]
        want.append([[a * ((i == j) - b) for j, b in enumerate(p)] for i, a in enumerate(p)])
    got = families.Categorical([0, 0, 0, 0]).family.fisher(eta)
    assert_allclose(got, np.array(want, float), rtol=100 * np.finfo(dtype).eps)


def test_categorical_with_a_class_ruled_out():
    def results(a, b):
        p, q = families.Categorical(a), families.Categorical(b)
        return jax.numpy.stack([p.entropy(), families.kl(p, q), p.log_prob(0)])

    a = np.array([0, 0, -np.inf], np.float32)
    run = jax.jit(lambda a, b: (results(a, b), jax.jacrev(results, (0, 1))(a, b)))
    values, (slope_a, slope_b) = run(a, np.zeros(3, np.float32))
    assert_allclose(values, [np.log(2), np.log(1.5), -np.log(2)], rtol=1e-6)
    assert_allclose(slope_a, [[0, 0, 0], [0, 0, 0], [0.5, -0.5, 0]], atol=1e-6)
    assert_allclose(slope_b[1], [-1 / 6, -1 / 6, 1 / 3], rtol=1e-6)
    assert run(a, a)[0][1] == 0
    assert run(np.zeros(3, np.float32), a)[0][1] == np.inf
    assert run(a, a[::-1].copy())[0][1] == np.inf


def test_poisson_mass_at_a_huge_rate(x64):
    assert_allclose(families.Poisson(5e15).log_prob(5e15), -18.993045686877066, rtol=1e-14)


def test_fits_keep_a_small_spread_in_float32():
    noise = np.random.default_rng(0).normal(size=(2000, 1))
    x = (np.array([1e4, 1e-25, 1e25]) * (1 + 1e-4 * noise)).astype(np.float32)
    exact = x.astype(float)
    d = families.Normal.fit(x)
    assert_allclose(d.loc, exact.mean(axis=0), rtol=2e-7)
    assert_allclose(d.scale, exact.std(axis=0), rtol=2e-6)

    ratio = exact[:, 0] / exact[:, 0].mean()
    gap = np.mean(ratio - 1 - np.log(ratio))  # at a shape this large, 1/(2a) to 1e-8
    assert_allclose(families.Gamma.fit(x[:, 0]).concentration, 0.5 / gap, rtol=1e-5)


def test_gamma_inverse_over_the_whole_range_of_shapes(x64):
    a = np.geomspace(1e-6, 1e4, 50)
    mu = np.stack([special.digamma(a), a], axis=-1)
    eta = families.Gamma(1, 1).family.natural_parameters(mu)
    assert_allclose(eta, np.stack([a, -np.ones(50)], axis=-1), rtol=1e-9)


def test_gamma_fit_agrees_with_scipy(x64):
    x = np.random.default_rng(0).gamma(0.3, 2.0, 500)
    a, _, scale = stats.gamma.fit(x, floc=0)
    d = families.Gamma.fit(x)
    assert_allclose([d.concentration, d.rate], [a, 1 / scale], rtol=1e-9)
