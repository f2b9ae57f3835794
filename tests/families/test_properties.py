"""What holds for every family in the registry, against SciPy and quadrature."""

import pickle

import jax
import numpy as np
import pytest
from hypothesis import given
from numpy.testing import assert_allclose
from scipy import stats

from expfam_jax import families
from expfam_jax.families._distribution import NaturalMember
from tests.families.registry import BATCH, each, units

NODES = 400
LEGENDRE = np.polynomial.legendre.leggauss(NODES)
DRAWS = 20_000

pytestmark = pytest.mark.usefixtures("x64")


def quadrature(entry, arguments):
    """Points and weights, of shape (NODES, BATCH), for integrals over each member's support."""
    if entry.discrete:
        return np.tile(np.arange(NODES, dtype=float)[:, None], BATCH), np.ones((NODES, BATCH))
    t, w = LEGENDRE
    columns = []
    for reference in entry.references(arguments):
        low, high = reference.ppf(1e-16), reference.isf(1e-18)
        if low < 0:
            columns.append((low + (high - low) * (t + 1) / 2, w * (high - low) / 2))
        else:
            x = low * (high / low) ** ((t + 1) / 2)
            columns.append((x, w * x * np.log(high / low) / 2))
    return tuple(np.stack(part, axis=1) for part in zip(*columns, strict=True))


@each(quick=True)
@given(u=units)
def test_density_is_normalised_and_has_the_moments_of_a(entry, u):
    arguments = entry.arguments(u)
    d = entry.build(*arguments)
    x, w = quadrature(entry, arguments)
    mass = w * np.exp(d.log_prob(x))
    assert_allclose(mass.sum(axis=0), 1, rtol=1e-11)

    phi = np.asarray(d.family.statistic(np.where(mass > 0, x, 1)))
    mean = np.einsum("nb,nbi->bi", mass, phi)
    covariance = np.einsum("nb,nbi,nbj->bij", mass, phi - mean, phi - mean)
    fisher = d.family.fisher(d.natural)
    assert_allclose(d.family.mean_parameters(d.natural), mean, rtol=1e-9, atol=1e-11)
    assert_allclose(fisher, covariance, rtol=1e-9, atol=1e-11)
    assert np.linalg.eigvalsh(fisher).min() > 0


@each(quick=True)
@given(u=units, v=units)
def test_kl_is_its_integral_and_never_negative(entry, u, v):
    p, q = entry.build(*entry.arguments(u)), entry.build(*entry.arguments(v))
    x, w = quadrature(entry, entry.arguments(u))
    log_p, log_q = (np.maximum(np.asarray(d.log_prob(x)), -1e100) for d in (p, q))
    divergence = np.asarray(families.kl(p, q))
    integral = np.sum(w * np.exp(log_p) * (log_p - log_q), axis=0)
    assert_allclose(divergence, integral, rtol=1e-9, atol=1e-12)
    assert divergence.min() >= 0
    assert not np.any(families.kl(p, p))


@each(quick=True)
@given(u=units)
def test_mean_and_natural_maps_invert_each_other(entry, u):
    d = entry.build(*entry.arguments(u))
    f, eta = d.family, d.natural
    assert_allclose(f.natural_parameters(f.mean_parameters(eta)), eta, rtol=1e-10, atol=1e-11)
    assert type(f.from_natural(eta)) is type(d)
    assert_allclose(f.from_natural(eta).natural, eta, rtol=1e-13, atol=1e-15)


@each()
@given(u=units)
def test_agrees_with_scipy(entry, u):
    arguments = entry.arguments(u)
    d, references = entry.build(*arguments), entry.references(arguments)
    x, _ = quadrature(entry, arguments)
    log_prob = [
        (r.logpmf if entry.discrete else r.logpdf)(x[:, i]) for i, r in enumerate(references)
    ]
    assert_allclose(np.asarray(d.log_prob(x)).T, log_prob, rtol=1e-11, atol=1e-12)
    if entry.catalogued:
        assert_allclose(d.mean(), [r.mean() for r in references], rtol=1e-12)
        assert_allclose(d.variance(), [r.var() for r in references], rtol=1e-11)
        assert_allclose(d.entropy(), [r.entropy() for r in references], rtol=1e-10, atol=1e-12)


@each(lambda entry: entry.catalogued)
def test_closed_forms_agree_with_those_from_a(entry):
    p, q = entry.member(float, 1), entry.member(float, 2)
    functions = {name: fn for name, fn in p.family._functions.items() if name != "inverse"}
    generic = p.family._replace(_member=NaturalMember, _functions=functions)
    x, w = quadrature(entry, entry.draw_arguments(1))
    mass = w * np.exp(p.log_prob(x))
    x = np.where(mass > 0, x, 1)
    bare_p, bare_q = (NaturalMember._from_natural(generic, d.natural) for d in (p, q))

    assert_allclose(bare_p.log_prob(x), p.log_prob(x), rtol=1e-11, atol=1e-12)
    assert_allclose(families.kl(bare_p, bare_q), families.kl(p, q), rtol=1e-11)
    if "log_base" not in functions:
        assert_allclose(bare_p.entropy(), p.entropy(), rtol=1e-11)
    if entry.name == "Gamma":  # each solver takes seconds to compile
        mu = p.family.mean_parameters(p.natural)
        assert_allclose(generic.natural_parameters(mu), p.natural, rtol=1e-10)


@each()
def test_fit_matches_the_weighted_mean_of_the_statistic(entry):
    f, rng = entry.member(float).family, np.random.default_rng(0)
    references = entry.references(entry.draw_arguments())
    x = np.stack([r.rvs(size=NODES, random_state=rng) for r in references], axis=1).astype(float)
    weights = rng.exponential(size=NODES) * (rng.random(NODES) < 0.8)
    fitted = f.fit(x, 1e300 * weights)
    want = np.average(f.statistic(x), axis=0, weights=weights)
    assert_allclose(f.mean_parameters(fitted.natural), want, rtol=1e-11)


@each()
def test_draws_follow_the_distribution(entry):
    draws = np.asarray(entry.member(float).sample(jax.random.key(0), (DRAWS,)))
    assert draws.shape == (DRAWS, BATCH)
    jitter = np.random.default_rng(0).random(DRAWS)
    for x, r in zip(draws.T, entry.references(entry.draw_arguments()), strict=True):
        uniform = r.cdf(x) - (jitter * r.pmf(x) if entry.discrete else 0)
        assert stats.kstest(uniform, "uniform").pvalue > 1e-3


@each(lambda entry: entry.catalogued)
def test_members_keep_their_arguments_through_pickle(entry):
    d = pickle.loads(pickle.dumps(entry.member(float)))
    for leaf, argument in zip(jax.tree.leaves(d), entry.draw_arguments(), strict=True):
        assert np.array_equal(leaf, argument)
    assert repr(d).startswith(entry.name + "(")
