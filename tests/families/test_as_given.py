"""With x64 off, results are those of the numbers as given, and not of their float32 casts."""

import pickle

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest
from jax.scipy.special import gammaln, logsumexp
from scipy import special, stats

from expfam_jax import families as F
from expfam_jax import models

N = 10**8


def binomial(k, n, logit):
    with mpmath.workdps(40):
        return float(
            mpmath.log(mpmath.binomial(n, k)) + k * logit - n * mpmath.log1p(mpmath.e**logit)
        )


@pytest.mark.parametrize(
    ("member", "x", "expected"),
    [
        (lambda: F.Binomial(N, logits=18.0), N - 3, binomial(N - 3, N, 18)),
        (lambda: F.Binomial(N + 1, logits=np.float32(18)), N - 2, binomial(N - 2, N + 1, 18)),
        (lambda: F.Bernoulli(probs=1 - 1e-9), 0, np.log(1e-9)),
        (lambda: F.Bernoulli(probs=[1 - 1e-9, 0]), np.float32(0), [np.log(1e-9), 0]),
        (lambda: F.Categorical(probs=[1, 1e-60]), np.float32(1), np.log(1e-60)),
        (lambda: F.Gamma(0.5, 1.0), 1e-50, stats.gamma(0.5).logpdf(1e-50)),
        (lambda: F.Gamma(np.float32(0.5), 1.0), 1e-50, stats.gamma(0.5).logpdf(1e-50)),
        (lambda: F.Beta(0.5, 0.5), 1 - 1e-12, stats.beta(0.5, 0.5).logpdf(1 - 1e-12)),
        (lambda: F.Normal([3.0, 1e9 + 1], 1.0)[1], 1e9 + 2, stats.norm.logpdf(1)),
        (lambda: F.Normal.fit(1e9 + np.array([0, 2])), 1e9 + 2, stats.norm.logpdf(1)),
        (lambda: F.Product(F.Normal(1e9 + 1, 1.0)), [1e9 + 2], stats.norm.logpdf(1)),
        (lambda: F.Product(F.Normal(np.float32(1e9), 1.0)), [1e9 + 2], stats.norm.logpdf(2)),
    ],
)
def test_log_prob(member, x, expected):
    for d in (member(), pickle.loads(pickle.dumps(member()))):
        assert d.log_prob(x).dtype == np.float32
        np.testing.assert_allclose(d.log_prob(x), expected, rtol=1e-6)
    assert not jax.config.jax_enable_x64


def test_what_follows_from_a_member():
    assert F.kl(F.Normal(1e9 + 1, 1.0), F.Normal(1e9 + 2, 1.0)) == pytest.approx(0.5)
    a, b = 1e9 + np.array([0.0, 64.0]), 1e9 + np.array([1.0, 2.0])
    merged = F.Normal.summarize(a).merge(F.Normal.summarize(b))
    assert merged.fit().scale == pytest.approx(np.std([0, 64, 1, 2]))
    model = F.Conjugate(F.Normal, F.Normal(1e9 + 1, 1.0), scale=1.0).update(b + 1)
    assert model.log_predictive(1e9 + 2) == pytest.approx(stats.norm(0, (4 / 3) ** 0.5).logpdf(0))


def test_later_edits_do_not_reach_a_member():
    loc = np.array([0.1, 0.2])
    d = F.Normal(loc, 1.0)
    loc += 1
    np.testing.assert_allclose(d.mean(), [0.1, 0.2], rtol=1e-6)
    np.testing.assert_allclose(jax.tree.map(lambda a: 2 * a, d).mean(), [0.2, 0.4], rtol=1e-6)


def test_a_transform_refuses_what_it_would_round():
    far = F.Normal(1e9 + 1, 1.0)
    for fn in (
        lambda v: F.Binomial(N, logits=v).log_prob(N - 3),
        lambda v: F.Gamma(v, 1.0).log_prob(1e-50),
        far.log_prob,
    ):
        with pytest.raises(ValueError, match=r"Casting .* jax_enable_x64"):
            jax.jit(fn)(18.0)
    sure = jax.jit(lambda d: d.log_prob(0))(F.Bernoulli(probs=1 - 1e-9))
    assert sure == pytest.approx(np.log(1e-9))


@pytest.mark.slow
def test_a_mixture_far_from_zero():
    x = np.random.default_rng(0).normal(size=400) + np.repeat([0, 12], 200)
    fit = models.mixture(F.Normal, 1e9 + x, 2, key=jax.random.key(0))
    at = np.array([0.0, 3, 12])
    parts = [stats.norm(half.mean(), half.std()).pdf(at) for half in x.reshape(2, -1)]
    np.testing.assert_allclose(fit.log_prob(1e9 + at), np.log(np.mean(parts, 0)), rtol=1e-5)


def test_errors_of_nearly_collinear_statistics():
    j = np.arange(200)
    phi = np.c_[j, -special.gammaln(j + 1)]
    family = F.Family(
        log_partition=lambda eta: logsumexp(eta[0] * j - eta[1] * gammaln(j + 1.0)),
        statistic=lambda x: jnp.stack([x, -gammaln(x + 1)]),
        init=[1.0, 1.0],
    )
    # In float32 some of these have infinite errors, and others finite but wrong ones.
    for seed in range(6):
        x = np.random.default_rng(seed).choice(200, 3000, p=special.softmax(phi @ [12, 3]))
        fit = family.fit_with_errors(x)
        weights = special.softmax(phi @ np.float64(fit.member.natural))
        covariance = np.linalg.inv(3000 * np.cov(phi.T, aweights=weights, bias=True))
        np.testing.assert_allclose(
            fit.standard_errors["natural"], np.diag(covariance) ** 0.5, rtol=1e-5
        )
    failed = family.fit_with_errors(np.zeros(3000, int))
    assert np.isnan(failed.standard_errors["natural"]).all()


@pytest.mark.parametrize(
    "member",
    [
        lambda: F.Binomial(5, probs=0.3),
        lambda: F.Categorical(probs=[0.2, 0.3, 0.5]),
        lambda: F.MultivariateNormal(jnp.ones(2), scale_tril=jnp.array([[1.0, 0], [1, 2]])),
        lambda: F.MultivariateNormal(jnp.ones(2), precision_matrix=2 * jnp.eye(2)),
    ],
)
def test_a_carry_passes_through_from_natural(member):
    def step(d, _):
        return d.family.from_natural(2 * d.natural), None

    end = jax.lax.scan(step, member(), length=2)[0]
    np.testing.assert_allclose(end.natural, 4 * member().natural, rtol=1e-5, atol=1e-5)


def test_a_fit_that_float32_cannot_hold_is_refused():
    with pytest.raises(ValueError, match="`rate` must fit in float32"):
        F.Exponential.fit([1e300, 2e300])


@pytest.mark.parametrize("width", [3.0, 0.3, 0.1])
def test_errors_that_float32_cannot_resolve_are_widened_or_infinite(width):
    t = np.linspace(1, 1 + width, 200)
    phi = np.float32(np.c_[t, t * t])
    family = F.Family(
        log_partition=lambda eta: logsumexp(phi @ eta),
        statistic=lambda i: jnp.asarray(phi)[i.astype(int)],
        init=[0.0, 0.0],
        support=lambda i: (i >= 0) & (i < 200),
        event_shape=(),
    )
    x = np.float32(np.random.default_rng(0).integers(200, size=3000))

    def exact(member):
        weights = special.softmax(np.float64(phi) @ np.float64(member.natural))
        return np.diag(np.linalg.inv(3000 * np.cov(phi.T, aweights=weights, bias=True))) ** 0.5

    traced = jax.jit(family.fit_with_errors)(x)
    errors = traced.standard_errors["natural"]
    assert np.isinf(errors).all() == (width < 1)
    assert width < 1 or np.allclose(errors, exact(traced.member), rtol=3e-3)
    both = F.Product.fit_with_errors(np.c_[x, x], parts=[family, F.Poisson])
    (errors,) = (value for name, value in both.standard_errors.items() if "natural" in name)
    np.testing.assert_allclose(errors, exact(both.member.members[0]), rtol=1e-5)


@pytest.mark.slow
def test_a_catalogue_family_has_errors_where_float32_cannot_invert():
    x = np.float32(np.random.default_rng(0).poisson(1000, 2000))
    fit = F.ConwayMaxwellPoisson.fit_with_errors(x)
    # Nearly normal, with variance mean / ν, whose relative error is √(2/n).
    ratio = fit.standard_errors["decay"] / fit.member.decay
    np.testing.assert_allclose(ratio, (2 / 2000) ** 0.5, rtol=0.01)


@pytest.mark.parametrize(
    "make",
    [
        F.Normal,
        F.Laplace,
        lambda loc, s: F.MultivariateNormalDiag([loc], s[None]),
        lambda loc, s: F.MultivariateNormalIsotropic([loc], s),
        lambda loc, s: F.MultivariateNormal([loc], s[None, None] ** 2),
    ],
)
def test_a_traced_scale_does_not_hide_a_cast(make):
    x = 1e9 + np.array([[-1.0], [0], [2]])
    for loc, points in (1e9, x), (1e9 + 1, np.float32([[1e9]])):
        total = jax.jit(lambda s, loc=loc, points=points: make(loc, s).log_prob(points).sum())
        assert np.isnan(total(1.0))
        np.testing.assert_allclose(
            total(1e6), make(loc, np.array(1e6)).log_prob(points).sum(), 1e-6
        )


def test_a_point_that_is_nan_spoils_the_gradient():
    for family in F.Exponential, F.Poisson, F.Bernoulli, lambda loc: F.Normal(loc, 1.0):
        slope = jax.jit(jax.grad(lambda a, x, family=family: family(a).log_prob(x).sum()))
        assert np.isnan(slope(2.0, jnp.array([1, np.nan])))
        assert slope(2.0, jnp.array([1, np.inf])) == slope(2.0, jnp.array([1.0, -np.inf]))
