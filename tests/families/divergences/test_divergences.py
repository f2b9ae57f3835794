"""Rényi, Bhattacharyya, Hellinger and Jeffreys, against quadrature, sums and mpmath."""

import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
import pytest
from scipy import integrate, stats

from expfam_jax import PrecisionWarning, families
from tests.families import user
from tests.families.catalogue.test_accuracy import cast, problem
from tests.families.registry import each, row, to_mp

ORDERS = np.array([2.0**-10, 0.5, 1 - 2.0**-20, 1, 1.5, 4])


def integral(fn, low):
    return integrate.quad(fn, low, np.inf, epsabs=0, epsrel=1e-12)[0]


def rayleigh(scale):
    return user.rayleigh().from_natural([-0.5 / scale**2])


@pytest.mark.parametrize(
    ("make", "reference", "low"),
    [
        pytest.param(
            lambda s: families.Normal(s, s),
            lambda s: stats.norm(s, s),
            -np.inf,
            id="Normal",
            marks=pytest.mark.quick,
        ),
        pytest.param(rayleigh, lambda s: stats.rayleigh(scale=s), 0, id="user"),
    ],
)
def test_each_divergence_is_its_integral(make, reference, low, x64):
    p, q, a, b = make(1.0), make(1.7), reference(1.0).logpdf, reference(1.7).logpdf
    for order in 0.2, 3.0:
        overlap = integral(lambda x, w=order: np.exp(w * a(x) + (1 - w) * b(x)), low)
        assert families.renyi(p, q, order) == pytest.approx(np.log(overlap) / (order - 1), 1e-10)
    overlap = integral(lambda x: np.exp((a(x) + b(x)) / 2), low)
    square = integral(lambda x: (np.exp(a(x) / 2) - np.exp(b(x) / 2)) ** 2 / 2, low)
    both = integral(lambda x: (np.exp(a(x)) - np.exp(b(x))) * (a(x) - b(x)), low)
    assert families.bhattacharyya(p, q) == pytest.approx(-np.log(overlap), 1e-10)
    assert families.hellinger(p, q) == pytest.approx(square**0.5, 1e-10)
    assert families.jeffreys(p, q) == pytest.approx(both, 1e-10)
    assert families.renyi(p, q, 1.0) == pytest.approx(float(families.kl(p, q)), 1e-14)
    assert families.renyi(q, p, 3.0) == np.inf
    assert families.hellinger(p, p) == 0


def exact(entry, p, q, order):
    if order == 1:
        return entry.exact_kl(p, q)
    ours, theirs, known = entry.natural(**p), entry.natural(**q), entry.known_of(p)
    mixed = [order * a + (1 - order) * b for a, b in zip(ours, theirs, strict=True)]
    a, b, c = (entry.log_partition(eta, **known) for eta in (ours, theirs, mixed))
    return (order * a + (1 - order) * b - c) / (1 - order)


def diverges(entry, p, q, order):
    """Whether A stops being real and convex on the way out from p."""
    ours, theirs, known = entry.natural(**p), entry.natural(**q), entry.known_of(p)
    step = [(order - 1) * (a - b) for a, b in zip(ours, theirs, strict=True)]
    times = [-1 / (order - 1), 0, *(mp.mpf(2) ** -n for n in range(40, -1, -1))]
    try:
        values = [entry.along(ours, step, known, t) for t in times]
    except (ValueError, ZeroDivisionError):
        return True
    if any(isinstance(value, mp.mpc) for value in values):
        return True
    return bool(np.any(np.diff(np.diff(values) / np.diff(times)) < 0))


@pytest.mark.slow
@each()
def test_the_catalogue_keeps_its_digits_in_float32(entry):
    ours, theirs = problem(entry)
    run = jax.jit(lambda p, q: families.renyi(entry.build(**p), entry.build(**q), ORDERS[:, None]))
    got = run(cast(ours, np.float32), cast(theirs, np.float32))
    assert got.dtype == np.float32
    with mp.workdps(120):
        for (j, i), value in np.ndenumerate(np.asarray(got, float)):
            case = entry, to_mp(row(ours, i)), to_mp(row(theirs, i)), mp.mpf(ORDERS[j])
            if value == np.inf:
                assert (ORDERS[j] > 1 and diverges(*case)) or exact(*case) > 3e38, case[1:]
            else:
                tolerance = 1e-4 if ORDERS[j] == 0.5 else 5e-4
                assert value == pytest.approx(float(exact(*case)), tolerance, 1e-34), case[1:]


def normal_renyi(loc, scale, other_loc, other_scale, order):
    variance = order * other_scale**2 + (1 - order) * scale**2
    log = mp.log(variance / (scale ** (2 - 2 * order) * other_scale ** (2 * order)))
    return order * (loc - other_loc) ** 2 / (2 * variance) + log / (2 - 2 * order)


def test_far_close_and_extreme_normals_with_their_gradients(dtype):
    eps = float(np.finfo(dtype).eps)
    cases = np.array(
        [
            [1e4, 1, 1e4 + 0.5, 1.25, 0.5],
            [1e4, 1, 1e4 * (1 + eps), 1 + 3 * eps, 0.3],
            [0, 1, 0, 1 + eps, 2],
            [1, 3, 2, 5, 1 - 1e-3],
            [1, 3, 2, 5, 1],
            [1, 3, 2, 5, 1 + 1e-3],
            [0, 1e6, 3e6, 1e-6, 0.5],
        ],
        dtype,
    )

    def value(v):
        return families.renyi(families.Normal(v[0], v[1]), families.Normal(v[2], v[3]), v[4])

    values, gradients = jax.jit(jax.vmap(jax.value_and_grad(value)))(cases)
    assert values.dtype == gradients.dtype == dtype
    with mp.workdps(150):
        for i, case in enumerate(map(to_mp, cases)):
            case[4] += mp.mpf(10) ** -40
            assert float(values[i]) == pytest.approx(float(normal_renyi(*case)), 20 * eps, 0)
            slopes = [mp.diff(normal_renyi, list(case), n) for n in np.eye(5, dtype=int).tolist()]
            units = np.array([case[1], case[1], case[3], case[3], 1], float)
            want, got = np.array(slopes, float) * units, np.asarray(gradients[i]) * units
            np.testing.assert_allclose(got, want, rtol=0, atol=2e4 * eps * abs(want).max())


def test_a_scale_whose_natural_parameter_overflows():
    tiny = families.bhattacharyya(families.Normal(0.0, 1e-25), families.Normal(1e-25, 2e-25))
    assert tiny == pytest.approx(float(normal_renyi(0, 1, 1, 2, 0.5)) / 2, 1e-6)


def test_a_mixed_rate_beyond_the_dtype():
    # (λ^α − αλ + α − 1) / (α − 1) against a rate of 1
    values = families.renyi(families.Poisson([1e-10, 1e6]), families.Poisson(1.0), 10)
    np.testing.assert_allclose(values, [1, np.inf], 1e-6)


def by_sum(p, q, order):
    with np.errstate(all="ignore"):
        if order == 1:
            return np.where(p > 0, p * np.log(p / q), 0).sum(-1)
        return np.log(np.where(p > 0, p**order * q ** (1 - order), 0).sum(-1)) / (order - 1)


EDGES = np.array([0, 0.25, 0.5, 1])
CLASSES = np.array([[0.25, 0.25, 0.5], [0.5, 0.5, 0], [0, 0.25, 0.75], [0, 0, 1]])


@pytest.mark.parametrize(
    ("make", "masses"),
    [
        (lambda: families.Categorical(probs=CLASSES), CLASSES),
        (
            lambda: families.Binomial(3, probs=EDGES),
            stats.binom.pmf(np.arange(4), 3, EDGES[:, None]),
        ),
    ],
    ids=["Categorical", "Binomial"],
)
def test_outcomes_that_cannot_occur(make, masses, x64):
    d, orders = make(), [0.5, 1, 2]
    got = families.renyi(d[:, None], d, np.reshape(orders, (3, 1, 1)))
    want = [by_sum(masses[:, None], masses, order) for order in orders]
    np.testing.assert_allclose(got, want, rtol=1e-12, atol=1e-14)


@pytest.mark.slow
def test_sure_outcomes_against_logits_and_on_unbounded_counts(x64):
    orders, half = np.array([0.5, 1, 2]), np.array([0.5, 0.5])
    sure, even = families.Bernoulli(probs=1.0), families.Bernoulli(0.0)
    np.testing.assert_allclose(families.renyi(sure, even, orders), np.log(2), 1e-12)
    want = [by_sum(half, np.array([0.0, 1]), order) for order in orders]
    np.testing.assert_allclose(families.renyi(even, sure, orders), want, 1e-12)
    d = families.Geometric(probs=np.array([1, 0.5]))
    want = [[np.log(2), value] for value in want]
    np.testing.assert_allclose(families.renyi(d, d[::-1], orders[:, None]), want, 1e-12)


def test_a_product_adds_its_parts():
    p, q = (families.Product(families.Normal(1e4 + t, 1.0), families.Poisson(t)) for t in (1, 2))
    masses = stats.poisson.pmf(np.arange(40), [[1], [2]])
    assert families.renyi(p, q, 0.3) == pytest.approx(0.3 / 2 + by_sum(*masses, 0.3), 1e-5)


def test_an_infinite_entry_leaves_the_other_gradients_alone():
    def total(rate):
        values = families.renyi(families.Exponential(rate), families.Exponential([1.0, 9.0]), 2.0)
        return jnp.sum(jnp.where(values < jnp.inf, values, 0))

    # log(r² / (2r − 1)) at r = 2
    assert jax.grad(total)(2.0) == pytest.approx(1 / 3, 1e-5)


@pytest.mark.slow
def test_the_slope_in_the_order_where_a_kl_divergence_is_infinite(x64):
    p, q = CLASSES[:2]
    members = families.Categorical(probs=p), families.Categorical(probs=q)
    want = (by_sum(p, q, 0.4 + 1e-6) - by_sum(p, q, 0.4 - 1e-6)) / 2e-6
    assert jax.grad(families.renyi, 2)(*members, 0.4) == pytest.approx(want, 1e-7)


def test_hellinger_has_a_finite_gradient_between_equals():
    q = families.Exponential(2.0)
    assert jax.grad(lambda rate: families.hellinger(families.Exponential(rate), q))(2.0) == 0


def test_bad_arguments_are_refused():
    p, q = families.Laplace(0.0, 1.0), families.Laplace(1.0, 1.0)
    for divergence in families.bhattacharyya, families.hellinger, families.jeffreys:
        with pytest.raises(TypeError, match="one family"):
            divergence(p, families.Exponential(1.0))
        with pytest.raises(TypeError, match="`q` must be a member"):
            divergence(p, 1.0)
    for order in 0, -1, np.inf, np.nan:
        with pytest.raises(ValueError, match="`order` must be positive and finite"):
            families.renyi(p, p, order)
    with pytest.raises(ValueError, match=r"`order` has \(3,\)"):
        families.renyi(families.Laplace(0.0, [1.0, 2.0]), p, [1, 2, 3])
    with pytest.raises(ValueError, match="same `loc`"):
        families.hellinger(p, q)
    assert families.jeffreys(p, q) == pytest.approx(2 / np.e, 1e-6)
    traced = jax.jit(families.renyi)
    assert np.isnan(traced(p, q, 0.5))
    assert np.isnan(traced(p, p, -1.0))


def test_what_float32_cannot_hold_is_not_silent():
    with pytest.raises(ValueError, match="mixed η"):
        families.bhattacharyya(
            *(families.InverseGaussian(m, 1.0) for m in np.float32([1e-25, 2e-25]))
        )
    with pytest.warns(PrecisionWarning, match="distorts"):
        families.bhattacharyya(
            *(families.InverseGaussian(np.float32(1), c) for c in np.float32([1e14, 2e14]))
        )
    # A Python number is exact, so float64 is used. The members are normal, with variances 2 to 1.
    exact = families.bhattacharyya(
        *(families.InverseGaussian(1.0, c) for c in np.float32([1e14, 2e14]))
    )
    np.testing.assert_allclose(exact, np.log(9 / 8) / 4, rtol=1e-6)
