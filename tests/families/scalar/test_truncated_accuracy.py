"""Truncated members of each family against mpmath: central, narrow, and far out in both tails."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from expfam_jax import families as f

INF, log, lg = np.inf, mp.log, mp.loggamma


class Case(NamedTuple):
    density: Any
    """Its logarithm, up to a constant, given x and the arguments."""
    support: tuple
    rows: list
    """The arguments, then the bounds."""


def gig(x, p, a, b):
    return (p - 1) * log(x) - (a * x + b / x) / 2


def sigmoid(x):
    return 1 / (1 + mp.exp(-x))


REAL, POSITIVE, UNIT = (-INF, INF), (0, INF), (0, 1)
CONTINUOUS = {
    "Normal": Case(
        lambda x, m, s: -(((x - m) / s) ** 2) / 2,
        REAL,
        [
            (0, 1, 0.3, 2),
            (0, 1, -INF, 0.5),
            (0, 1, 5, INF),
            (0, 1, 0.3, 0.3001),
            (2e4, 1, 0, 10),
            (300, 1, 0, 10),
            (-1e7, 1, 0, INF),
            (1.7e9, 1e4, 1.7e9, INF),
        ],
    ),
    "LogNormal": Case(
        lambda x, m, s: -(((log(x) - m) / s) ** 2) / 2 - log(x),
        POSITIVE,
        [(0, 1, 0.5, 3), (0, 1, 0.5, INF), (30, 0.1, -INF, 2), (-30, 0.1, 2, 9)],
    ),
    "Laplace": Case(
        lambda x, m, s: -abs(x - m) / s,
        REAL,
        [(0.5, 1, -1, 2), (1e6, 1, -INF, 3), (-1e6, 2, 1, 4), (0, 1, -1e-4, 2e-4)],
    ),
    "Exponential": Case(
        lambda x, r: -r * x, POSITIVE, [(2, 0.3, 2), (1e6, 1, INF), (1e-9, 1, 2), (1, -1, 3)]
    ),
    "Gamma": Case(
        lambda x, a, r: (a - 1) * log(x) - r * x,
        POSITIVE,
        [
            (2.5, 1, 0.5, 4),
            (0.1, 1, -INF, 2),
            (3, 1, 3e4, INF),
            (1e5, 1, 1, 10),
            (5, 1e-20, -INF, 1),
            (1e8, 1e4, 1e4, INF),
        ],
    ),
    "ChiSquare": Case(
        lambda x, k: (k / 2 - 1) * log(x) - x / 2, POSITIVE, [(3, 1, 5), (3, 1e4, INF), (1e5, 2, 9)]
    ),
    "Chi": Case(
        lambda x, k: (k - 1) * log(x) - x * x / 2, POSITIVE, [(3, 1, 5), (3, 300, INF), (1e5, 2, 9)]
    ),
    "InverseGamma": Case(
        lambda x, a, s: -(a + 1) * log(x) - s / x,
        POSITIVE,
        [(5, 2, 0.3, INF), (0.5, 1, 1, 1e4), (3, 1e5, -INF, 2), (1e4, 1, 5, INF)],
    ),
    "InverseGaussian": Case(
        lambda x, m, s: gig(x, -0.5, s / m**2, s),
        POSITIVE,
        [(1, 2, 0.3, 2), (1, 2, 3e4, INF), (1e3, 1e5, -INF, 2)],
    ),
    "GeneralizedInverseGaussian": Case(
        gig, POSITIVE, [(1.5, 2, 3, 0.5, 4), (1.5, 2, 3, 3e4, INF), (1, 1, 1e5, -INF, 2)]
    ),
    "Weibull": Case(
        lambda x, s, k: (k - 1) * log(x) - (x / s) ** k,
        POSITIVE,
        [(2, 1.5, 0.5, 4), (1, 2, 300, INF), (1e9, 30, -INF, 2), (1, 50, 0.9, 100)],
    ),
    "Rayleigh": Case(
        lambda x, s: log(x) - (x / s) ** 2 / 2, POSITIVE, [(1, 0.5, 2), (1, 300, INF), (1e9, 1, 2)]
    ),
    "Pareto": Case(
        lambda x, s, a: -(a + 1) * log(x),
        POSITIVE,
        [(1, 4, 2, INF), (1, 0.5, 2, 1e4), (1e-9, 1e3, 2, 9)],
    ),
    "Beta": Case(
        lambda x, a, b: (a - 1) * log(x) + (b - 1) * log(1 - x),
        UNIT,
        [(2, 3, 0.2, 0.7), (2, 0.5, 0.3, INF), (1e5, 3, -INF, 0.25), (2, 1e5, 0.5, 0.75)],
    ),
    "ContinuousBernoulli": Case(
        lambda x, s: s * x, UNIT, [(1, 0.2, 0.7), (0, 0.2, 0.7), (1e4, -INF, 0.25), (-1e4, 0.5, 2)]
    ),
    "VonMises": Case(
        lambda x, m, k: k * mp.cos(x - m),
        (-np.pi, np.pi),
        [(0.5, 2, -1, 2), (0, 1e4, 1, 2), (3, 1e3, -2.5, -1)],
    ),
}
COUNTS = {
    "Poisson": Case(
        lambda k, r: k * log(r) - lg(k + 1),
        POSITIVE,
        [(2, 1, 4), (1e-3, 1, INF), (1e9, 0, 10), (2, 1e4, INF), (1e6, 0, 9.5e5)],
    ),
    "Binomial": Case(
        lambda k, n, s: k * s - lg(k + 1) - lg(n - k + 1),
        POSITIVE,
        [(10, 0.3, 2, 7), (1e6, 0, 0, 10), (1e6, -3, 9e5, 1e6)],
    ),
    "Geometric": Case(lambda k, s: k * log(sigmoid(-s)), POSITIVE, [(-1, 1, 6), (0, 1e6, INF)]),
    "NegativeBinomial": Case(
        lambda k, r, s: k * log(sigmoid(s)) + lg(k + r) - lg(k + 1),
        POSITIVE,
        [(3, 0.3, 1, INF), (3, 0, 1e5, INF), (1e6, 1, 0, 10)],
    ),
    "Logarithmic": Case(
        lambda k, s: k * log(sigmoid(s)) - log(k), (1, INF), [(1, 2, 9), (0, 1e5, INF)]
    ),
    "ConwayMaxwellPoisson": Case(
        lambda k, r, v: k * log(r) - v * lg(k + 1),
        POSITIVE,
        [(3, 0.7, 1, 6), (3, 0.7, 1e4, INF), (1e5, 1, 0, 10)],
    ),
}
OPTIMISED = "Normal", "Poisson"


def cases(names):
    return [pytest.param(n, marks=[pytest.mark.slow] * (n in OPTIMISED)) for n in names]


def member(name, row):
    *arguments, lower, upper = row
    return f.truncate(getattr(f, name)(*arguments), lower, upper)


class Exact:
    """One row's distribution, as a sum over points that crowd towards its peak and its ends."""

    def __init__(self, name, row):
        case, (*arguments, lower, upper) = (CONTINUOUS | COUNTS)[name], map(mp.mpf, row)
        self.counts, self.unscaled = name in COUNTS, lambda x: case.density(x, *arguments)
        self.low, self.high = max(lower, case.support[0]), min(upper, case.support[1])
        self.kinks = [mp.mpf(a) for a in arguments[:1] if self.low < a < self.high]
        self.x, weights = self.rule(self.low, self.high)
        logs = [self.unscaled(x) + log(w) for x, w in zip(self.x, weights, strict=True)]
        top = max(logs)
        self.total = top + log(mp.fsum(mp.exp(v - top) for v in logs))
        self.p = [mp.exp(v - self.total) for v in logs]

    def rule(self, low, high):
        low, high = mp.mpf(low), mp.mpf(high)
        if self.counts:
            rising = high < INF and self.unscaled(high) > self.unscaled(low)
            x = [high - k if rising else low + k for k in range(int(min(high - low + 1, 1200)))]
            return x, [1] * len(x)
        cuts = [low, *(k for k in self.kinks if low < k < high), high]
        x, weights = [], []
        for a, b in zip(cuts[:-1], cuts[1:], strict=True):  # noqa: RUF007
            for end, sign in ((a, 1), (b, -1)):
                if mp.isfinite(end):
                    half = min((b - a) / 2, mp.mpf(2) ** 40)
                    x += [end + sign * half * t for t, _ in crowding(end == 0)]
                    weights += [half * w for _, w in crowding(end == 0)]
        return x, weights

    def expect(self, fn):
        return mp.fsum(p * fn(x) for x, p in zip(self.x, self.p, strict=True) if p > 1e-60)

    def log_prob(self, x):
        return self.unscaled(mp.mpf(x)) - self.total

    def mass(self, low, high):
        pairs = zip(*self.rule(low, high), strict=True)
        return mp.fsum(w * mp.exp(self.log_prob(x)) for x, w in pairs)

    def moments(self):
        mean = self.expect(lambda x: x)
        return mean, self.expect(lambda x: (x - mean) ** 2), -self.expect(self.log_prob)


@functools.cache
def crowding(at_zero):
    """Gauss's rule on (0, 1], in pieces that halve, and then in long ones of the logarithm."""
    nodes, weights = np.polynomial.legendre.leggauss(12)
    unit = [(mp.mpf(1 + t) / 2, mp.mpf(w) / 2) for t, w in zip(nodes, weights, strict=True)]
    pieces = [((1 + t) / 2**n, w / 2**n) for n in range(1, 68) for t, w in unit]
    steps = [
        (mp.exp(-6 * (n + t)) / 2**67, w) for n in range(50 if at_zero else 3) for t, w in unit
    ]
    return pieces + [(x, 6 * w * x) for x, w in steps]


exact_of = functools.cache(Exact)


def another(name, row):
    """With one argument changed that is not a known one."""
    change = np.ones(len(row), row.dtype)
    change[0 if name == "Weibull" else -3] = 1.25
    return (row.T * change).T


def sweep(only=CONTINUOUS | COUNTS):
    """Each takes long to compile, so the families take turns at the two precisions."""
    turns = [
        pytest.param(*case.values, ("float32", "float64")[i % 2], marks=case.marks)
        for i, case in enumerate(cases(CONTINUOUS | COUNTS))
        if case.values[0] in only
    ]
    both = [*turns, ("Normal", "float64")]
    return pytest.mark.parametrize(("name", "dtype"), both, indirect=["dtype"])


def rows_and_tolerance(name, dtype):
    rows = np.array((CONTINUOUS | COUNTS)[name].rows, np.float32).astype(dtype)
    return rows, 3e-5 if dtype == np.float32 else 1e-10


@sweep()
def test_moments_are_mpmaths(name, dtype):
    rows, rtol = rows_and_tolerance(name, dtype)
    d = member(name, rows.T)
    with mp.workdps(50):
        wanted = np.array([exact_of(name, tuple(row)).moments() for row in rows.tolist()], float).T
    assert_allclose([d.mean(), d.variance()], wanted[:2], rtol=rtol)
    assert_allclose(d.entropy(), wanted[2], rtol=rtol, atol=rtol / 30)


@sweep({"Normal", "Laplace", "Gamma", "Weibull", "Beta", "VonMises", "Poisson", "Binomial"})
def test_divergences_and_tails_are_mpmaths(name, dtype):
    """For each kind of chart. The test above has checked every family's own."""
    rows, rtol = rows_and_tolerance(name, dtype)
    d, p = member(name, rows.T), np.array([[0.01], [0.4], [0.97]], dtype)
    other = another(name, rows.T).T.astype(np.float32).astype(dtype)
    x = np.asarray(d.quantile(p))
    found = jax.device_get((f.kl(d, member(name, other.T)), d.log_prob(x), d.cdf(x)))
    eps = np.finfo(dtype).eps
    for i, row in enumerate(rows.tolist()):
        with mp.workdps(50):
            exact, q = exact_of(name, tuple(row)), exact_of(name, tuple(other[i].tolist()))
            kl = float(exact.expect(lambda x, p=exact, q=q: p.log_prob(x) - q.log_prob(x)))
            points = x[:, i].tolist()
            logs = np.array([exact.log_prob(at) for at in points], float)
            cdf = np.array(
                [
                    exact.mass(exact.low, at) if at > exact.low or exact.counts else 0
                    for at in points
                ],
                float,
            )
        close = {"rtol": rtol, "err_msg": str(row)}
        assert_allclose(found[0][i], kl, atol=rtol / 30, **close)
        assert_allclose(found[1][:, i], logs, atol=rtol, **close)
        assert_allclose(found[2][:, i], cdf, **close)
        # A quantile is right to within a count, or a few roundings of x.
        slack = np.exp(logs) * (1 if exact.counts else 4 * eps * abs(x[:, i])) + rtol * p[:, 0]
        assert (abs(cdf - p[:, 0]) <= slack).all(), row


def everything(name, row, x):
    d = member(name, row)
    other = member(name, another(name, row))
    moments = d.mean(), d.variance(), d.entropy(), f.kl(d, other), d.mode()
    tails = d.log_prob(x), d.cdf(x), d.quantile(0.6), d.sample(jax.random.key(0))
    return jnp.stack([*moments, *tails])


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("name", [*cases(["Normal"]), "Gamma", "Laplace", "Poisson"])
def test_slopes_in_each_argument_and_bound_are_differences(name):
    """Of the values, which the tests above hold to mpmath. The steps suit each row's scales."""
    both = jax.jit(jax.jacrev(lambda row, x: (everything(name, row, x),) * 2, has_aux=True))
    case = (CONTINUOUS | COUNTS)[name]
    for row in np.array(case.rows, float):
        _, variance, *_, x, _ = both(row, row[-1 if np.isfinite(row[-1]) else -2])[1]
        slopes, value = map(np.asarray, both(row, x))
        assert np.isfinite(slopes).all(), row
        for i, given in enumerate(row):
            bound = i >= len(row) - 2
            if not np.isfinite(given) or (bound and name in COUNTS):
                assert not slopes[:, i].any()
                continue
            size = given / max(1, 0 if case.support == REAL else row[0]) ** 0.5
            if bound or (i == 0 and case.support == REAL):
                size = min(variance**0.5, INF if case.support == REAL else given)
            step = np.eye(len(row))[i] * 2.0 ** np.round(np.log2(1e-3 * size))
            if step[i] < 1e-12 * abs(given):
                continue
            moved = row + np.outer([1, -1, 2, -2], step)
            at = [np.asarray(both(each, x)[1]) for each in moved]
            wanted = (8 * (at[0] - at[1]) - (at[2] - at[3])) / 12
            miss = abs(slopes @ step - wanted) - 1e-5 * abs(wanted) - 1e-11 * abs(value) - 1e-13
            # The mode has a corner where the peak meets a bound, and that of counts jumps.
            on_bound = {v[4] in each[-2:] for v, each in zip(at, moved, strict=True)}
            miss[4] *= name not in COUNTS and len(on_bound) == 1
            assert (miss <= 0).all(), (row, i, slopes @ step, wanted)


def test_second_derivatives_in_the_bounds_are_mpmaths(dtype):
    def exact(a, b):
        mass, ends = mp.ncdf(-a) - mp.ncdf(-b), a * mp.npdf(a) - b * mp.npdf(b)
        mean = (mp.npdf(a) - mp.npdf(b)) / mass
        return mean, log(mp.sqrt(2 * mp.pi * mp.e) * mass) + ends / mass / 2, -log(mass)

    def ours(bounds, x):
        d = f.truncate(f.Normal(0.0, 1.0), *bounds)
        return jnp.stack([d.mean(), d.entropy(), d.log_prob(x)])

    both = jax.jit(lambda *given: (jax.jacrev(ours)(*given), jax.hessian(ours)(*given)))
    for bounds in np.array([[0.3, 2], [-1, 0.5], [0, 1], [300, 300.01]], dtype):
        slopes, curvatures = both(bounds, bounds[0])
        with mp.workdps(60):
            wanted = [
                [mp.diff(lambda *v, i=i: exact(*v)[i], bounds.tolist(), n) for i in range(3)]
                for n in ((1, 0), (0, 1), (2, 0), (1, 1), (0, 2))
            ]
        found = [*slopes.T, *curvatures.reshape(3, 4).T[np.array([0, 1, 3])]]
        assert_allclose(found, np.array(wanted, float), rtol=3e3 * np.finfo(dtype).eps + 1e-10)
