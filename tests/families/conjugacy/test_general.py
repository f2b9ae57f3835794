"""The general conjugate prior, against closed forms, quadrature and the exact pairs."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import integrate, special, stats

from expfam_jax import InfeasibleError, PrecisionWarning
from expfam_jax import families as F
from tests.families import user

X = np.array([0.4, 1.1, 2.3, 0.9, 1.6, 0.7])
COUNTS = np.array([3.0, 0, 7, 1, 2, 5])


def stirling_error(a):
    return special.gammaln(a) - ((a - 0.5) * np.log(a) - a + 0.5 * np.log(2 * np.pi))


@pytest.mark.slow
def test_a_users_family_against_quadrature(x64):
    """In −η the prior is a gamma, so Laplace's error is that of Stirling's formula for count!."""
    count = np.array([1.0, 10.0, 100.0])
    prior = F.ConjugatePrior(user.rayleigh(), mean=2.0, count=count)

    def log_integral(count, total):
        def density(t):
            return np.exp(count * (np.log(t) + 1 - t))

        area = integrate.quad(density, 0, 60, points=[1])[0]
        return np.log(area * count / total) + count * (np.log(2 * count / total) - 1)

    squares = np.sum(X**2)
    exact = [log_integral(c + 6, 2 * c + squares) - log_integral(c, 2 * c) for c in count]
    error = prior.laplace_log_evidence(X) - (np.array(exact) + np.log(X).sum())
    assert_allclose(error, stirling_error(count) - stirling_error(count + 6), rtol=1e-6)

    posterior = prior.update(X)
    assert_allclose(posterior.mode().natural[:, 0], -(count + 6) / (2 * count + squares))
    halves = [user.rayleigh().summarize(half) for half in np.split(X, 2)]
    for other in (prior.update(X[:3]).update(X[3:]), prior.update(halves[0].merge(halves[1]))):
        assert_allclose(other.mean, posterior.mean, rtol=1e-14)
        assert_allclose(other.count, count + 6)
    merged = prior.laplace_log_evidence(halves[0].merge(halves[1]))
    assert_allclose(merged, prior.laplace_log_evidence(X), rtol=1e-13)


def test_poisson_is_the_exact_pair_less_stirlings_error_at_any_count():
    count, w = np.float32([0.5, 10, 1e4, 1e8]), np.float32([1, 2.5, 0, 0.25, 1, 3])
    prior = F.ConjugatePrior(F.Poisson, mean=2.0, count=count)
    exact = F.Conjugate(F.Poisson, F.Gamma(2 * count, count))
    a = np.minimum(2 * count.astype(float), 1e5)  # beyond that, the difference is below 1e-9
    want = exact.log_marginal_likelihood(COUNTS, w) + stirling_error(a)
    assert_allclose(
        prior.laplace_log_evidence(COUNTS, w), want - stirling_error(a + w @ COUNTS), 2e-6
    )
    assert_allclose(prior.update(COUNTS, w).mode().rate, exact.posterior(COUNTS, w).mean(), 1e-6)
    with pytest.warns(PrecisionWarning, match="may move the evidence"):
        F.ConjugatePrior(F.Poisson, mean=1e6, count=count).laplace_log_evidence(1e6 + COUNTS, w)


@pytest.mark.slow
def test_two_parameters_with_no_closed_form_against_quadrature(x64):
    """For the gamma family the rate integrates out, which leaves the shape."""
    family = F.Gamma(3, 2).family
    mean = np.array([special.digamma(3) - np.log(2), 1.5])

    def log_integral(n, total):
        a = np.linspace(1e-6, 150, 300_001)
        rates = special.gammaln(n * a + 1) - (n * a + 1) * np.log(total[1])
        return special.logsumexp(a * total[0] - n * special.gammaln(a) + rates)

    errors = []
    for n in (1.0, 10.0, 100.0):
        after = log_integral(n + 6, n * mean + [np.log(X).sum(), X.sum()])
        exact = after - log_integral(n, n * mean) - np.log(X).sum()
        errors.append(F.ConjugatePrior(family, mean=mean, count=n).laplace_log_evidence(X) - exact)
    counts = np.array([1, 10, 100])
    assert np.all((np.array(errors) > 0) & (np.array(errors) < 1 / counts - 1 / (counts + 6)))
    assert_allclose(errors, [0.50, 0.032, 5.1e-4], rtol=0.02)  # the figures in the manual


@pytest.mark.long
def test_gradients_and_traced_failure(x64):
    def evidence(mean, count, x):
        return F.ConjugatePrior(user.rayleigh(), mean=mean, count=count).laplace_log_evidence(x)

    def closed(mean, count, x):
        def log_z(n, total):
            return (
                (n + 1) * jnp.log(n / total) + n * (np.log(2) - 1) + 0.5 * jnp.log(n) - jnp.log(n)
            )

        return (
            log_z(count + 6, count * mean + x @ x) - log_z(count, count * mean) + jnp.log(x).sum()
        )

    run = jax.jit(jax.value_and_grad(evidence, (0, 1, 2)))
    got, want = run(2.0, 3.0, X), jax.value_and_grad(closed, (0, 1, 2))(2.0, 3.0, X)
    assert_allclose(np.hstack(jax.tree.leaves(got)), np.hstack(jax.tree.leaves(want)), rtol=1e-9)
    for bad in ((-2.0, 3.0, X), (2.0, -1.0, X), (2.0, 3.0, -X)):
        value, slopes = run(*bad)
        assert np.isnan([value, slopes[0], slopes[1]]).all()


@pytest.mark.slow
def test_summaries_hold_the_statistic_even_where_no_fit_exists():
    x = np.array([[1.0, -2.0]])
    plane = F.MultivariateNormal(np.zeros(2), np.eye(2)).family
    prior = F.ConjugatePrior(plane, mean=[0, 0, 1, 0, 1], count=3)
    mode = prior.update(F.MultivariateNormal.summarize(x)).mode()
    assert_allclose(mode.loc, x[0] / 4, rtol=1e-6)
    assert_allclose(mode.covariance_matrix, 0.75 * np.eye(2) + 3 / 16 * x.T @ x, rtol=1e-6)

    prior = F.ConjugatePrior(F.Binomial([9, 12], 0.0).family, mean=3.0, count=1000)
    rows = np.stack([COUNTS, COUNTS], 1)
    n = np.array([9, 12])
    exact = special.betaln(3000 + 18, (n - 3) * 1000 + 6 * n - 18) - special.betaln(
        3000, (n - 3) * 1000
    )
    exact += stats.binom.logpmf(rows, n, 0.5).sum(axis=0) + 6 * n * np.log(2)
    assert_allclose(prior.laplace_log_evidence(rows), exact, rtol=2e-6)
    with pytest.raises(ValueError, match="same known parameters"):
        prior.update(F.Binomial.summarize(rows, total_count=[9, 9]))


def test_bad_input_is_named():
    prior = F.ConjugatePrior(F.Poisson, mean=2.0, count=1.0)
    for error, message, call in [
        (InfeasibleError, "`mean`", lambda: F.ConjugatePrior(F.Poisson, mean=0.0, count=1.0)),
        (ValueError, "`count` must be pos", lambda: F.ConjugatePrior(F.Poisson, mean=2, count=0)),
        (ValueError, r"\(\.\.\., 2\)", lambda: F.ConjugatePrior(F.Gamma, mean=2, count=1)),
        (TypeError, r"\)\.family", lambda: F.ConjugatePrior(F.Binomial, mean=2, count=1)),
        (
            TypeError,
            "`family` must be a class of the catalogue or a Family",
            lambda: F.ConjugatePrior(F.Poisson(1), mean=2, count=1),
        ),
        (ValueError, "support", lambda: prior.update(X)),
        (TypeError, "by another", lambda: prior.update(F.Exponential.summarize(X))),
    ]:
        with pytest.raises(error, match=message):
            call()
