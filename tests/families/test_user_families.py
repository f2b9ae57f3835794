"""Families that users write: from A alone, on vectors, and over the rows of a table."""

import pickle

import chex
import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
import pytest
from jax.tree_util import Partial
from numpy.testing import assert_allclose
from scipy import special, stats

from expfam_jax import ConvergenceError, InfeasibleError, families
from tests.families import user

KEY = jax.random.key(0)


def table_family(features, log_prior):
    return families.Family(
        log_partition=Partial(table_log_partition, features, log_prior),
        statistic=Partial(row, features),
        init=jnp.zeros(features.shape[1]),
        log_base=Partial(row, log_prior),
        support=Partial(is_row, log_prior),
        sampler=Partial(draw_row, features, log_prior),
        expected_log_base=Partial(expected_log_prior, features, log_prior),
    )


def table_log_partition(features, log_prior, eta):
    return jax.nn.logsumexp(features @ eta + log_prior)


def row(table, i):
    return table[i]


def is_row(table, i):
    return (i >= 0) & (i < len(table))


def draw_row(features, log_prior, key, eta):
    return jax.random.categorical(key, features @ eta + log_prior)


def expected_log_prior(features, log_prior, eta):
    return jax.nn.softmax(features @ eta + log_prior) @ log_prior


def table(seed):
    """Its last two columns are redundant: a combination of the others, and a constant."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(12, 2))
    features = np.column_stack([x, x @ [1, 0.3], np.full(12, 0.7)])
    return features, np.log(rng.dirichlet(np.ones(12))), rng.normal(size=4) / 2


@pytest.mark.long
def test_a_family_built_under_jit_keeps_its_arrays_out_of_the_code(x64):
    chex.clear_trace_counter()

    @jax.jit
    @chex.assert_max_traces(n=1)
    def run(features, log_prior, eta):
        f = table_family(features, log_prior)
        d = f.from_natural(eta)
        return (
            d,
            d.log_prob(jnp.arange(-1, 13)),
            d.entropy(),
            families.kl(d, f.from_natural(0 * eta)),
        )

    for seed in (0, 1):
        features, log_prior, eta = table(seed)
        p = special.softmax(features @ eta + log_prior)
        d, log_prob, entropy, kl = run(features, log_prior, eta)
        assert_allclose(log_prob, [-np.inf, *np.log(p), -np.inf], rtol=1e-12)
        assert_allclose([entropy, kl], [stats.entropy(p), stats.entropy(p, np.exp(log_prior))])

    assert_allclose(d.log_prob([2.0, 2.5]), [np.log(p[2]), -np.inf])
    assert families.check_moments(d, KEY, 20_000).ok
    fitted = d.family.fit(np.arange(12), p)
    assert_allclose(fitted.log_prob(np.arange(12)), np.log(p), rtol=1e-10)
    with pytest.raises((InfeasibleError, ConvergenceError), match="no maximum"):
        d.family.fit(np.arange(12), 1.0 * (features[:, 0] == features[:, 0].max()))
    with pytest.raises(ValueError, match="same arrays"):
        families.kl(d, run(*table(0))[0])


def test_arrays_that_gained_an_axis_are_refused(x64):
    stacked = map(np.stack, zip(table(0), table(1), strict=True))
    d = jax.vmap(lambda f, q, eta: table_family(f, q).from_natural(eta))(*stacked)
    with pytest.raises(ValueError, match="gained or lost axes"):
        d.entropy()


@pytest.mark.quick
def test_generic_kl_keeps_its_digits_from_near_to_far(dtype):
    eta = np.array([0.75, -0.625], dtype)
    other = (eta + np.geomspace(1e-6, 0.6, 25)[:, None] * [-3, 1]).astype(dtype)
    f = user.normal()
    got = families.kl(f.from_natural(eta), f.from_natural(other))

    def exact(q):
        a, b = mp.mpf(float(eta[0])), mp.mpf(float(eta[1]))
        c, d = map(mp.mpf, q)
        return (d / b - 1 - mp.log(d / b)) / 2 - d * (a / b - c / d) ** 2 / 4

    with mp.workdps(50):
        want = [float(exact(q)) for q in other.tolist()]
    assert_allclose(got, want, rtol=1e-11 if dtype == np.float64 else 2e-5)


def test_generic_kl_does_not_step_over_a_peak_of_curvature():
    f = families.Family(log_partition=jax.nn.softplus, statistic=lambda x: x, init=0.0)
    assert_allclose(families.kl(f.from_natural([-5e3]), f.from_natural([5e3])), 5e3)


def test_the_solver_refuses_means_on_and_beyond_the_boundary():
    """Without a variance the gradient vanishes on the way to infinity, and then underflows."""
    f = user.normal()
    assert_allclose(f.natural_parameters([0.0, 1e-8]), [0, -5e7], rtol=1e-5)
    assert_allclose(f.natural_parameters([3.0, 10.0]), [3, -0.5], rtol=1e-5)
    for mu in ([0.0, 0.0], [1.0, 1.0], [0.1, 0.01], [2.0, 1.0], [1e3, 1e6 + 1]):
        with pytest.raises((InfeasibleError, ConvergenceError), match="boundary"):
            f.natural_parameters(mu)


def test_entropy_is_exact_for_a_constant_h_and_otherwise_only_estimated():
    assert_allclose(
        user.normal().from_natural([1.0, -0.125]).entropy(),
        stats.norm(0, 2).entropy(),
        rtol=1e-6,
    )
    d = user.rayleigh().from_natural([-0.125])
    with pytest.raises(NotImplementedError, match="expected_log_base"):
        d.entropy()
    estimate, error = d.estimate_entropy(KEY, num_samples=50_000)
    reference = stats.rayleigh(scale=2)
    spread = np.sqrt(reference.expect(lambda x: (reference.logpdf(x) + reference.entropy()) ** 2))
    assert_allclose(error, spread / np.sqrt(50_000), rtol=0.05)
    assert abs(estimate - reference.entropy()) < 4 * error


def test_what_does_not_follow_from_a_is_refused():
    d = user.normal().from_natural([0.0, -0.5])
    pair = families.Family(log_partition=lambda e: e @ e / 2, statistic=lambda x: x, init=[0, 0])
    with pytest.raises(NotImplementedError, match="mean_parameters"):
        pair.from_natural([0.0, 1.0]).mean()
    with pytest.raises(NotImplementedError, match="sampler="):
        d.sample(KEY)


def test_integer_points_do_not_overflow_in_the_statistic():
    assert_allclose(user.normal().statistic(np.int32(100_000)), [1e5, 1e10])


def test_the_shape_of_a_vector_point_is_inferred_or_asked_for():
    f = families.Family(
        log_partition=lambda eta: jax.lax.lgamma(eta).sum() - jax.lax.lgamma(eta.sum()),
        statistic=jnp.log,
        init=[1, 1, 1],
        log_base=lambda x: -jnp.log(x).sum(),
    )
    x = np.array([[0.125, 0.375, 0.5], [0.5, 0.25, 0.25]])
    want = stats.dirichlet([1, 2, 3]).logpdf(x.T)
    assert_allclose(f.from_natural([1, 2, 3]).log_prob(x), want, atol=1e-5)

    def radial(**options):
        return families.Family(
            log_partition=lambda eta: 1.5 * jnp.log(-np.pi / eta),
            statistic=lambda x: jnp.sum(x**2),
            init=[-1],
            **options,
        )

    with pytest.raises(ValueError, match="event_shape"):
        radial().statistic(x)
    assert_allclose(radial(event_shape=(3,)).statistic(x)[:, 0], np.sum(x**2, axis=1))


def test_the_statistic_can_be_drawn_directly():
    f = families.Family(
        log_partition=lambda eta: -jnp.log(eta[0]),
        statistic=jnp.log,
        init=[1.0],
        statistic_sampler=lambda key, eta: -jax.random.exponential(key) / eta,
    )
    report = families.check_moments(f.from_natural([1e-4]), KEY)
    assert report.ok
    assert report.conclusive


SETTINGS = {"unit": 1.0, "table": np.ones(2)}


def scaled_log_partition(eta):
    return -jnp.log(-eta[0] * SETTINGS["unit"])


def scaled_statistic(x):
    return x * jnp.sum(SETTINGS["table"])


def scaled_family():
    return families.Family(log_partition=scaled_log_partition, statistic=scaled_statistic, init=-1)


@pytest.mark.parametrize("loaded", [False, True], ids=["built", "unpickled"])
def test_a_new_family_sees_what_its_functions_read_now(loaded, monkeypatch):
    monkeypatch.setitem(SETTINGS, "table", np.ones(2))
    stored = pickle.dumps(scaled_family())
    for value in (1.0, 3.0, 1.0):
        monkeypatch.setitem(SETTINGS, "unit", value)
        SETTINGS["table"][:] = value
        f = pickle.loads(stored) if loaded else scaled_family()
        assert_allclose(f.log_partition([-2.0]), -np.log(2 * value), rtol=1e-6)
        assert_allclose(f.statistic(1.0), [2 * value])


def test_a_family_that_traces_alike_is_not_compiled_again():
    chex.clear_trace_counter()
    entropy = jax.jit(chex.assert_max_traces(lambda d: d.entropy(), n=1))
    for seed in (0, 1):
        features, log_prior, eta = table(seed)
        entropy(table_family(features, log_prior).from_natural(eta))
    assert jax.tree.structure(scaled_family()) == jax.tree.structure(scaled_family())


def test_a_function_may_name_the_family_that_it_defines():
    f = families.Family(
        log_partition=lambda eta: -jnp.log(-eta[0]),
        statistic=lambda x: x,
        init=[-1.0],
        log_base=lambda x: -x,
        expected_log_base=lambda eta: -f.mean_parameters(eta)[0],
    )
    assert_allclose(f.from_natural([-2.0]).entropy(), 1.5 - np.log(2), rtol=1e-6)


@pytest.mark.parametrize(
    "statistic", [lambda x: x == jnp.arange(2), lambda x: jnp.eye(3)[x, :2]], ids=["equal", "index"]
)
def test_a_class_that_does_not_exist_is_refused(statistic):
    f = families.Family(
        log_partition=lambda eta: jax.nn.logsumexp(jnp.append(eta, 0)),
        statistic=statistic,
        init=[0.0, 0.0],
    )
    d = f.from_natural([0.0, 0.0])
    assert_allclose(d.log_prob([0, 1, 2]), -np.log(3), rtol=1e-6)
    for x in (7, -1, 0.5):
        with pytest.raises(ValueError, match=r"from 0 to 2.*support="):
            d.log_prob(x)
    assert jax.jit(d.log_prob)(7) == -np.inf


def test_an_exception_in_the_statistic_is_shown():
    def spins(statistic):
        return families.Family(log_partition=jnp.sum, statistic=statistic, init=np.zeros(3))

    with pytest.raises(jax.errors.TracerArrayConversionError):
        spins(lambda x: np.outer(x, x)[np.triu_indices(3, 1)]).fit(np.ones((5, 3)))
    with pytest.raises(TypeError, match="incompatible shapes"):
        spins(lambda x: x[:2] * x[:3]).fit(np.ones((5, 3)))
    with pytest.raises(ValueError, match="must return 3 entries"):
        spins(lambda x: x[:2]).fit(np.ones((5, 3)))
