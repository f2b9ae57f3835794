import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from expfam_jax import InfeasibleError
from expfam_jax import families as F
from expfam_jax.families import (
    Bernoulli,
    Categorical,
    Exponential,
    Family,
    Gamma,
    Normal,
    Poisson,
    check_moments,
    kl,
)

KEY = jax.random.key(0)
NAN, INF = float("nan"), float("inf")


def family(**changes):
    return Family(**{"log_partition": jnp.exp, "statistic": jnp.abs, "init": [0.0]} | changes)


REFUSALS = [
    (lambda: Normal(0, [1, -1]), ValueError, r"`scale` must be positive.*scale\[1\] is -1"),
    (lambda: Normal(NAN, 1), ValueError, "`loc` must be finite"),
    (lambda: Normal([0, 1], [1, 2, 3]), ValueError, r"`loc` has \(2,\) and `scale` has \(3,\)"),
    (lambda: Normal([], 1), ValueError, "`loc` is empty"),
    (lambda: Normal("0", 1), TypeError, "`loc` must hold real numbers"),
    (lambda: Poisson(0), ValueError, "`rate` must be positive"),
    (lambda: jax.jit(lambda: Gamma(1.0, -1.0))(), ValueError, "`rate` must be positive"),
    (lambda: Categorical(0.0), ValueError, "`logits` must be an array"),
    (lambda: Categorical([0.0]), ValueError, "two classes"),
    (lambda: Categorical([[0, 1], [-INF, -INF]]), ValueError, r"logits\[1, 0\]"),
    (lambda: Normal(0, 1).log_prob([0, NAN]), ValueError, r"x\[1\] is nan"),
    (lambda: Normal([0, 1], 1).log_prob([0, 1, 2]), ValueError, r"`x` has \(3,\)"),
    (lambda: Normal(0, 1).sample(0), TypeError, "`key` must be one random key"),
    (
        lambda: Normal(0, 1).sample(KEY, (-1,)),
        ValueError,
        "`shape` must be a whole number of at least 0",
    ),
    (lambda: Normal(0, 1).family.fisher([0, 1]), ValueError, "`eta` must lie in the family's"),
    (lambda: Normal(0, 1).family.fisher([0]), ValueError, r"shape \(\.\.\., 2\)"),
    (lambda: Normal(0, 1).family.from_natural([[0, -1], [0, 0]]), ValueError, r"eta\[1\]"),
    (lambda: Normal(0, 1).family.natural_parameters([[0, 1], [2, 1]]), InfeasibleError, r"mu\[1\]"),
    (lambda: Poisson(1).family.statistic([1, -1]), ValueError, r"support, but x\[1\] is -1"),
    (lambda: Normal.fit([]), ValueError, "at least one point"),
    (lambda: Normal.fit(1.0), ValueError, "first axis"),
    (lambda: Normal.fit([1, INF, 2]), ValueError, r"x\[1\] is inf"),
    (lambda: Normal.fit([1, 2, 3], [1, 1]), ValueError, "one entry per row"),
    (lambda: Normal.fit([1, 2, 3], [1, -1, 1]), ValueError, r"weights\[1\] is -1"),
    (lambda: Normal.fit([1, 2, 3], [0, 0, 0]), ValueError, "zero in every row"),
    (lambda: Normal.fit([0.1, 0.1, 3], [1, 2, 0]), InfeasibleError, "no maximum"),
    (lambda: Normal.fit([[1, 0.3], [2, 0.3]]), InfeasibleError, r"`x\[:, 1\]` has no maximum"),
    (lambda: Gamma.fit([1, 0, 2]), ValueError, r"support, but x\[1\] is 0"),
    (lambda: Gamma.fit([0.1, 0.1, 0.1]), InfeasibleError, "no maximum"),
    (lambda: Poisson.fit([0, 1.5, 0]), ValueError, r"x\[1\] is 1.5"),
    (lambda: Poisson.fit([0, 0, 0]), InfeasibleError, "no maximum"),
    (lambda: Exponential.fit([0, 0, 0]), InfeasibleError, "no maximum"),
    (lambda: Bernoulli.fit([True, True, True]), InfeasibleError, "no maximum"),
    (lambda: Categorical.fit([0, 4, 2], num_classes=3), ValueError, r"x\[1\] is 4"),
    (lambda: jax.jit(Categorical.fit)(jnp.arange(3)), TypeError, "num_classes"),
    (lambda: kl(Poisson(1), Exponential(1)), TypeError, "one family"),
    (lambda: kl(Categorical([0, 0]), Categorical([0, 0, 0])), TypeError, "one family"),
    (lambda: kl(Poisson(1), 1.0), TypeError, "`q` must be a member"),
    (
        lambda: check_moments(Poisson(1), KEY, 1),
        ValueError,
        "`num_samples` must be a whole number of at least 2",
    ),
    (lambda: check_moments(Poisson(1), KEY, false_alarm_rate=1), ValueError, "false_alarm_rate"),
    (lambda: family(log_partition=jnp.log), ValueError, "`init` must lie in the domain"),
    (lambda: family(init=[0, 0]), ValueError, "`log_partition` must return a scalar"),
    (lambda: family(log_base=0.0), TypeError, "`log_base` must be a function"),
    (lambda: family(event_shape=(2,)), ValueError, "`statistic` must return 1 entries"),
]


@pytest.mark.parametrize(("call", "error", "message"), REFUSALS, ids=[r[2] for r in REFUSALS])
def test_refusal_says_what_and_where(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.quick
def test_what_would_raise_is_nan_under_a_transform():
    def results(t):
        """Each is valid at t = 1 and not at t = -1."""
        d, f = Normal(0.0, t), Normal(0.0, 1.0).family
        x = jnp.array([1.0, 2.0, 3.0])
        return jnp.stack(
            [
                d.log_prob(1.0),
                d.mean() + d.variance(),
                d.sample(KEY),
                kl(Normal(0.0, 2.0), d),
                f.fisher(jnp.stack([0, -t]))[0, 0],
                f.natural_parameters(jnp.stack([0, t]))[1],
                Normal.fit(x, x + 2 * t).loc,
                Normal.fit(1 + x * (t + 1)).loc,
                Poisson.fit(x + 2 * t).rate,
            ]
        )

    run = jax.jit(jax.vmap(lambda t: jax.jvp(results, (t,), (jnp.ones_like(t),))))
    for good, bad in run(jnp.array([1.0, -1.0])):
        assert np.isfinite(good).all()
        assert np.isnan(bad).all()


def test_samplers_end_on_invalid_members():
    draws = jax.jit(
        lambda t: [Poisson(t).sample(KEY), Categorical(t[:, None] * jnp.ones(2)).sample(KEY)]
    )
    counts, labels = draws(jnp.array([NAN, INF]))
    assert np.isnan(counts).all()
    assert labels.tolist() == [-1, -1]


@pytest.mark.quick
def test_python_numbers_follow_the_precision_of_the_data(x64):
    x = np.array([0.5, 1.0], np.float32)
    for d in (Normal(0.0, 1.0), Normal([0, 1], True), Normal(np.float32(0), 1.0)):
        assert d.log_prob(x).dtype == np.float32
        assert kl(d, Normal(x, x)).dtype == np.float32
    assert jax.jit(lambda d: d.log_prob(x))(Normal([0.0, 1.0], 1.0)).dtype == np.float32
    assert Normal(np.float64(0), 1.0).log_prob(x).dtype == np.float64
    assert Normal(0.1, 1.0).mean() == np.float64(0.1)


def test_a_member_does_not_share_the_callers_array():
    loc = np.zeros(64, np.float32)
    d = Normal(loc, 1.0)
    loc += 1
    assert not d.loc.any()


def test_a_class_that_never_occurs_is_ruled_out():
    assert_allclose(np.exp(Categorical.fit([0, 2, 2]).logits), [1 / 3, 0, 2 / 3], rtol=1e-6)


@pytest.mark.parametrize(
    "make",
    [
        lambda bad, good: F.Normal(good, bad),
        lambda bad, good: F.Laplace(good, bad),
        lambda bad, good: F.Gamma(bad, good),
        lambda bad, good: F.Pareto(bad, good),
        lambda bad, good: F.MultivariateNormalIsotropic(good[None], bad),
    ],
)
def test_every_slope_of_an_invalid_member_is_nan(make):
    def results(bad, good):
        d, other = make(bad, good), make(good, good)
        x, key = other.mean(), jax.random.key(0)
        found = [d.mean(), d.variance(), d.mode(), d.entropy(), d.log_prob(x), d.sample(key)]
        found += [F.kl(d, other), F.kl(other, d), F.hellinger(d, other)]
        found += [] if d.event_shape else [d.cdf(x), d.quantile(0.5)]
        return [value.sum() for value in found]

    slopes = jax.jit(jax.jacrev(results, (0, 1)))(-1.0, 3.0)
    assert np.isnan(slopes).all(), np.array(slopes).T


def test_durations_are_not_numbers():
    with pytest.raises(TypeError, match=r"`x` .* timedelta64"):
        F.Exponential.fit(np.array([1, "NaT"], "m8[D]"))
    with pytest.raises(TypeError, match="dates"):
        F.Exponential.fit(np.array([1, np.timedelta64("NaT", "D")], object))
