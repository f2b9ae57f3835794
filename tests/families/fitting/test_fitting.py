"""Summaries, standard errors and known parameters, beyond what the registry checks."""

import functools
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

from expfam_jax import InfeasibleError, Status, families
from tests.families import user


def merged(cls, chunks, **known):
    return functools.reduce(families.Summary.merge, (cls.summarize(c, **known) for c in chunks))


@pytest.mark.quick
def test_chunks_keep_a_small_spread_in_float32():
    noise = np.sort(np.random.default_rng(0).normal(size=(20_000, 1)), axis=0)
    x = (np.array([1e4, 1e-25, 1e25]) * (1 + 1e-4 * noise)).astype(np.float32)
    exact, chunks = x.astype(float), np.split(x, 200)
    summary = pickle.loads(pickle.dumps(merged(families.Normal, chunks)))
    assert summary.count == len(x)
    for d in (summary.fit(), families.Normal.fit(x)):
        assert_allclose(d.loc, exact.mean(axis=0), rtol=2e-7)
        assert_allclose(d.scale, exact.std(axis=0), rtol=2e-6)
    errors = summary.fit_with_errors().standard_errors
    assert_allclose(errors["loc"], stats.sem(exact, ddof=0), rtol=2e-6)

    ratio = exact / exact.mean(axis=0)
    gap = np.mean(ratio - 1 - np.log(ratio), axis=0)  # at a shape this large, 1/(2a) to 1e-8
    assert_allclose(merged(families.Gamma, chunks).fit().concentration, 0.5 / gap, rtol=1e-5)


def test_a_light_chunk_of_huge_values_does_not_swamp_a_heavy_one():
    huge, small = (families.Poisson.summarize([x], [w]) for x, w in ((1e10, 1e-12), (1.0, 1.0)))
    assert_allclose([huge.merge(small).fit().rate, small.merge(huge).fit().rate], 1.01, rtol=1e-6)


def test_equal_values_have_no_maximum_until_a_chunk_differs():
    same, other = [families.Normal.summarize([value] * 3) for value in (0.1, 0.7)]
    with pytest.raises(InfeasibleError, match="no maximum"):
        same.merge(same).fit()
    result = same.merge(same).fit_with_errors()
    assert result.status == Status.INFEASIBLE
    assert np.isnan([result.member.loc, result.standard_errors["scale"]]).all()
    assert "INFEASIBLE" in repr(result)
    assert_allclose(same.merge(other).fit().scale, 0.3, rtol=1e-6)
    with pytest.raises(ValueError, match="positive in at least one"):
        families.Normal.summarize([0.1, 0.2, 0.3], [0, 0, 0]).fit()


def test_gamma_errors_match_the_spread_of_repeated_fits(x64):
    x = np.random.default_rng(0).gamma(0.3, 2.0, (1000, 2000))
    result = families.Gamma.fit_with_errors(x)
    for name, error in result.standard_errors.items():
        assert_allclose(np.mean(error), np.std(getattr(result.member, name)), rtol=0.06)
    a, _, scale = stats.gamma.fit(x[:, 0], floc=0)
    assert_allclose([result.member[0].concentration, result.member[0].rate], [a, 1 / scale], 1e-9)


def test_gamma_inverse_over_the_whole_range_of_shapes(x64):
    a = np.geomspace(1e-12, 1e4, 50)
    mu = np.stack([special.digamma(a), a], axis=-1)
    eta = families.Gamma(1, 1).family.natural_parameters(mu)
    assert_allclose(eta, np.stack([a, -np.ones(50)], axis=-1), rtol=1e-9)


def test_summaries_of_different_things_do_not_merge():
    x = np.array([1.0, 2.0, 3.0])
    with pytest.raises(TypeError, match="Cannot merge"):
        families.Normal.summarize(x).merge(user.normal().summarize(x))
    with pytest.raises(ValueError, match=r"rows of shape \(\)"):
        families.Normal.summarize(x).merge(families.Normal.summarize(x[:, None]))
    five, six = (families.Binomial.summarize(x, total_count=n) for n in (5, 6))
    with pytest.raises(ValueError, match="same known parameters"):
        five.merge(six)
    assert np.isnan(jax.jit(lambda a, b: a.merge(b).fit())(five, six).logits)


def test_known_parameters_are_required_and_are_not_per_row():
    x = np.array([1.0, 2.0, 3.0])
    with pytest.raises(TypeError, match="`total_count=`"):
        families.Binomial.fit(x)
    with pytest.raises(ValueError, match="one value for all rows"):
        families.Binomial.fit(x, total_count=[4, 5, 6])
    with pytest.raises(ValueError, match="same `total_count`"):
        families.kl(families.Binomial(5, 0.0), families.Binomial(6, 0.0))
    assert families.Binomial(5, x).family.log_partition([0.0]).shape == ()
    got = families.Binomial(x, 0.0).family.log_partition([0.0])
    assert_allclose(got, x * np.log(2), rtol=1e-6)


def test_traced_errors_are_finite_or_not_ok():
    x = np.random.default_rng(0).poisson(1000, 500).astype(np.float32)
    result = jax.jit(families.ConwayMaxwellPoisson.fit_with_errors)(x)
    # For large counts, 1 / decay is the variance over the mean.
    decay = x.mean() / x.var()
    assert result.ok
    assert_allclose(result.member.decay, decay, rtol=1e-2)
    assert_allclose(result.standard_errors["decay"], decay * (2 / 500) ** 0.5, rtol=1e-2)
    twice = families.Family(
        log_partition=lambda eta: jnp.exp(eta.sum()),
        statistic=lambda x: jnp.stack([x, x]),
        init=[0.0, 0.0],
    )
    result = jax.jit(twice.fit_with_errors)(x[:9] / 1000)
    assert result.status == Status.STALLED
    assert np.isfinite(result.member.natural).all()
