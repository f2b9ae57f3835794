"""The directional families and the continuous Bernoulli, beyond what the registry holds."""

import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
import pytest
from scipy import special, stats

from expfam_jax import InfeasibleError
from expfam_jax._special.functions import bessel, sphere
from expfam_jax._special.samplers.sphere import polar_angle
from expfam_jax.families import ContinuousBernoulli, VonMises, VonMisesFisher, kl
from tests.families.entries.directional import polar_cdf


def assert_close(got, want, dtype):
    tolerance = 1e-12 if dtype == np.float64 else 3e-6
    np.testing.assert_allclose(got, np.array(want, float), rtol=tolerance)


def exact_log_and_ratio(d, kappa):
    low, high = (mp.hyp0f1(mp.mpf(n) / 2, kappa**2 / 4) for n in (d, d + 2))
    return mp.log(low), kappa / d * high / low


@pytest.mark.parametrize(("d", "dtype"), [(2, np.float64), (1000, np.float32)])
def test_bessel_functions_at_every_concentration(d, dtype, x64):
    kappas = np.array([1e-6, *np.geomspace(0.1, 1000, 17), 1e8, 1e15], dtype)
    want, spreads = [], []
    with mp.workdps(70):
        for kappa in map(mp.mpf, kappas.tolist()):
            log, ratio = exact_log_and_ratio(d, kappa)
            slope = 1 - ratio**2 - (d - 1) * ratio / kappa
            divergence = (
                exact_log_and_ratio(d, kappa + kappa / 1024)[0] - log - ratio * kappa / 1024
            )
            want.append([log - kappa * ratio, ratio, 1 - ratio, slope, divergence, kappa / ratio])
            spreads.append(1 - ratio**2)

    @jax.jit
    def compute(kappa, spread):
        return (
            bessel.entropy(d, kappa),
            bessel.ratio(d, kappa),
            bessel.ratio_complement(d, kappa),
            bessel.ratio_slope(d, kappa),
            bessel.divergence(d, kappa, kappa + kappa / 1024, kappa / 1024)[0],
            bessel.inverse_ratio(d, spread),
        )

    assert_close(np.transpose(compute(kappas, np.array(spreads, dtype))), want, dtype)


def test_derivatives_of_a_at_zero_and_far_from_it():
    family, dtype = VonMisesFisher([1.0, 0.0, 0.0], 1.0).family, np.float32
    eta = np.array([[0, 0, 0], [0, 100, 0], [0, 1e8, 0]], dtype)
    assert_close(family.mean_parameters(eta), np.outer([0, 0.99, 1 - 1e-8], [0, 1, 0]), dtype)
    diagonals = [[1 / 3] * 3, [0.0099, 1e-4, 0.0099], [1e-8 - 1e-16, 1e-16, 1e-8 - 1e-16]]
    assert_close(family.fisher(eta), [np.diag(row) for row in diagonals], dtype)


def test_the_uniform_member_has_a_gradient_in_eta():
    x = np.array([0.6, 0.0, -0.8], np.float32)
    family = VonMisesFisher(x, 0.0).family
    score = jax.jit(jax.value_and_grad(lambda eta: family.from_natural(eta).log_prob(x)))
    value, gradient = score(jnp.zeros(3))
    np.testing.assert_allclose([value, *gradient], [-np.log(4 * np.pi), *x], atol=1e-6)


def test_angles_either_side_of_a_whole_turn(dtype):
    x, y = np.array([[3.1415, 6.2832, 1e-5, 628.3], [-3.1415, 1e-5, -6.2831, -0.02]], dtype)
    with mp.workdps(40):
        steps = [mp.mpf(float(a)) - float(b) for a, b in zip(x, y, strict=True)]
        want = [step - 2 * mp.pi * mp.nint(step / (2 * mp.pi)) for step in steps]
    assert_close(jax.jit(sphere.angle_difference)(x, y), want, dtype)


def test_extreme_draws_and_their_slopes():
    d, kappas = 1000, np.array([0, 3, 1e3, 1e8], np.float32)

    @jax.jit
    def draw(kappa):
        angles = lambda k: polar_angle(jax.random.key(0), d, k)  # noqa: E731
        return jax.jvp(angles, (kappa,), (jnp.ones_like(kappa),))

    angles, slopes = np.asarray(draw(np.tile(kappas, (20_000, 1))), float)
    for kappa, angle, slope in zip(kappas.tolist(), angles.T, slopes.T, strict=True):
        quantiles = polar_cdf(angle, d, kappa)
        assert stats.kstest(quantiles, "uniform").pvalue > 1e-3
        # A draw that moves with its slope stays at its quantile.
        step = 0.002 * (kappa + 1)
        moved = polar_cdf(angle + step * slope, d, kappa + step)
        still = polar_cdf(angle, d, kappa + step)
        assert abs(moved - quantiles).max() < 0.02 * abs(still - quantiles).max()


def test_a_tight_cluster_is_fitted_in_float32():
    x = np.random.default_rng(0).normal(0.01, 1e-4, 200).astype(np.float32)
    fitted = VonMises.fit(x)
    np.testing.assert_allclose(fitted.concentration, 1 / np.var(x.astype(float)), rtol=3e-5)
    with pytest.raises(InfeasibleError, match="no maximum"):
        VonMises.fit(np.full(200, 2, np.float32))


def test_variance_of_each_entry(x64):
    ratio = 1 / np.tanh(2) - 1 / 2
    along, across = 1 / 4 - 1 / np.sinh(2) ** 2, ratio / 2
    direction = np.array([0.28, 0, -0.96])
    want = along * direction**2 + across * (1 - direction**2)
    assert_close(VonMisesFisher(direction, 2.0).variance(), want, np.float64)


def test_continuous_bernoulli_divergences(x64):
    value = kl(*(ContinuousBernoulli(probs=float(special.expit(v))) for v in (-0.1343, -0.0340)))
    assert_close(value, 4.1894558184234693e-4, np.float64)

    # For close probabilities it is half the Fisher information times the step squared.
    p, step = 0.25, 2.0**-50
    logit = special.logit(p)
    variance = 1 / logit**2 - 1 / (2 * np.sinh(logit / 2)) ** 2
    value = kl(ContinuousBernoulli(probs=p), ContinuousBernoulli(probs=p + step))
    assert_close(value, variance * (step / (p * (1 - p))) ** 2 / 2, np.float64)


def test_continuous_bernoulli_is_smooth_at_zero():
    @jax.jit
    @jax.jacfwd
    def slopes(logits):
        d = ContinuousBernoulli(logits)
        return d.log_prob(0.75), d.mean(), d.sample(jax.random.key(0), 20_000).mean()

    *exact, drawn = slopes(0.0)
    assert_close(exact, [0.25, 1 / 12], np.float32)
    assert abs(drawn - 1 / 12) < 1e-3


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: VonMises(0.0, [1.0, -1.0]), r"concentration\[1\]"),
        (
            lambda: VonMisesFisher([[1.0, 0.0], [1.0, 1.0]], 1.0),
            r"direction.*divide it by its norm",
        ),
        (lambda: VonMisesFisher([1.0], 1.0), "`direction` must have at least 2"),
        (lambda: VonMisesFisher.fit(np.ones((4, 1))), "`x` must have at least 2"),
        (lambda: ContinuousBernoulli(probs=1.0), "strictly between"),
        (lambda: ContinuousBernoulli.fit(np.ones(3)), "no maximum"),
    ],
)
def test_bad_input(build, message):
    with pytest.raises(ValueError, match=message):
        build()
