"""The priors of mixtures and hidden Markov models, against closed forms."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

from expfam_jax import families, models
from expfam_jax.families import MultivariateNormal, Normal, Poisson

KEY, N = jax.random.key(0), 272
FIRST = np.arange(N) < 180
NOISE = np.random.default_rng(0).normal(size=(N, 3))
APART = NOISE + 30.0 * FIRST[:, None]


def assert_sound(fit):
    assert fit.ok and not fit.collapsed.any() and np.all(np.diff(fit.history) >= 0)


@pytest.mark.parametrize(
    "model", [models.mixture, pytest.param(models.hmm, marks=pytest.mark.long)]
)
def test_only_a_component_on_one_point_rests_on_the_prior(model):
    x = np.where(FIRST, NOISE[:, 0], 1e4).astype(np.float32)
    fit = model(Normal, x, 2, key=KEY)
    assert_sound(fit)
    assert fit.on_prior.tolist() == [False, True]
    assert_allclose(fit.components.scale, [x[FIRST].std(), 1e-3 * x.std()], rtol=1e-5)
    assert_allclose(fit.log_likelihood, fit.log_prob(x).sum(), rtol=1e-5)
    assert_allclose(fit.log_likelihood - fit.history[-1], np.sum(~FIRST) / 2, rtol=1e-4)


def test_collinear_columns_get_a_share_of_their_variances_in_any_units():
    x = np.column_stack([APART[:, 0], 1e6 * APART[:, 0] + 5, np.full(N, 0.1)])
    fit = models.mixture(MultivariateNormal, x, 2, key=KEY)
    assert_sound(fit)
    ridge = 1e-6 * np.diag([*x.var(axis=0)[:2], 1])
    wanted = [np.cov(x[rows].T, bias=True) + ridge for rows in (FIRST, ~FIRST)]
    assert fit.on_prior.all()
    assert_allclose(fit.components.covariance(), wanted, rtol=1e-6, atol=1e-13)
    units = np.sqrt(ridge.diagonal())
    wanted = sum(
        stats.multivariate_normal(z.mean(axis=0), np.cov(z.T, bias=True) + np.eye(3))
        .logpdf(z)
        .sum()
        + len(z) * np.log(len(z) / N / units.prod())
        for z in (x[FIRST] / units, x[~FIRST] / units)
    )
    assert_allclose([fit.log_likelihood, fit.log_prob(x).sum()], wanted, rtol=1e-5)


@pytest.mark.long
def test_constant_columns_do_not_favour_the_larger_component(x64):
    x = NOISE[:, 0] + 2.5 * FIRST
    wide = np.column_stack([x, np.full((N, 50), 7.0)])
    fit = models.mixture(families.MultivariateNormalDiag, wide, 2, key=KEY, tolerance=1e-13)
    plain = models.mixture(Normal, x, 2, key=KEY, tolerance=1e-13)
    assert_sound(fit)
    assert_allclose(fit.weights, plain.weights, rtol=1e-4)
    assert_allclose(fit.components.scale_diag[:, 0], plain.components.scale, rtol=1e-4)


@pytest.mark.long
def test_a_start_that_ends_on_an_outlier_loses_to_a_sound_one(x64):
    x = np.append(NOISE[1:, 0] + 2.0 * FIRST[1:], 6)
    options = {"prior": 1e-9, "throw": False}
    spike = models.mixture(Normal, x, 3, init=Normal([0.0, 2, 6], [1, 1, 0.1]), **options)
    fit = models.mixture(Normal, x, 3, key=KEY, restarts=12, **options)
    assert spike.on_prior[2] and spike.history[-1] > fit.history[-1]
    assert not fit.on_prior.any()


def test_imagined_rows_give_the_posterior_mode(x64):
    x = np.random.default_rng(0).poisson(np.where(FIRST, 1.0, 5.0))
    imagined = Poisson.summarize([2.0, 4.0], weights=[5.0, 5.0])  # Gamma(31, 10) on each rate
    fit = models.mixture(Poisson, x, 2, init=Poisson([1.0, 5.0]), prior=imagined, tolerance=1e-14)
    assert_sound(fit)
    rate, chances = np.asarray(fit.components.rate), np.asarray(fit.responsibilities(x))
    assert_allclose(rate, (x @ chances + 30) / (chances.sum(axis=0) + 10), rtol=1e-6)
    plain = np.log(stats.poisson.pmf(x[:, None], rate) @ np.asarray(fit.weights)).sum()
    density = stats.gamma(31, scale=0.1).logpdf
    assert_allclose(fit.log_likelihood, plain, rtol=1e-12)
    assert_allclose(fit.history[-1], plain + np.sum(density(rate) - density(3)), rtol=1e-10)


@pytest.mark.long
def test_components_may_have_fewer_rows_than_columns(x64):
    labels = np.repeat([0, 1, 2], [100, 25, 3])
    x = np.random.default_rng(0).normal(size=(128, 130)) + 5.0 * labels[:, None]
    init = MultivariateNormal(np.outer([0.0, 5, 10], np.ones(130)), np.eye(130))
    fit = models.mixture(MultivariateNormal, x, 3, init=init)
    assert_sound(fit)
    wanted = [np.cov(x[labels == k].T, bias=True) + 1e-6 * np.diag(x.var(axis=0)) for k in range(3)]
    assert fit.on_prior.all()
    assert_allclose(fit.components.covariance(), wanted, atol=1e-12)
