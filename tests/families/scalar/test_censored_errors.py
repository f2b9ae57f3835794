"""Weibull's shape, and the standard errors of censored fits."""

import jax
import numpy as np
import pytest
from scipy import optimize, stats

from expfam_jax import InfeasibleError, Status
from expfam_jax import families as F

RNG = np.random.default_rng(0)
X, COUNTS = 2 * RNG.weibull(1.7, 40), RNG.integers(0, 4, 40)
SIDES = RNG.choice([-1, 0, 0, 1], 40)
MASKS = {"left_censored": SIDES < 0, "right_censored": SIDES > 0}


def weibull(scale, concentration):
    return stats.weibull_min(concentration, scale=scale)


def observed_errors(frozen, at, x=X):
    """From SciPy's log-likelihood, by central differences. Its slope must vanish."""

    def total(point):
        d = frozen(*point)
        return COUNTS @ np.choose(SIDES + 1, [d.logcdf(x), d.logpdf(x), d.logsf(x)])

    steps = 2e-4 * np.diag(at)
    slope = np.array([total(at + a) - total(at - a) for a in steps])
    bend = [
        [
            total(at + a + b) - total(at + a - b) - total(at - a + b) + total(at - a - b)
            for a in steps
        ]
        for b in steps
    ]
    assert abs(np.linalg.solve(bend, slope)).max() < 1e-3
    return 2 * np.sqrt(np.diag(np.linalg.inv(-np.array(bend)))) * np.diag(steps)


def test_weibull_agrees_with_scipy_in_any_unit(dtype):
    x, sides = X.repeat(COUNTS), SIDES.repeat(COUNTS)
    data = stats.CensoredData(x[sides == 0], left=x[sides < 0], right=x[sides > 0])

    def tight(fn, start, args, disp):
        return optimize.fmin(fn, start, args, xtol=1e-9, ftol=1e-13, disp=disp)

    k, _, scale = stats.weibull_min.fit(data, floc=0, optimizer=tight)
    errors = observed_errors(weibull, np.array([scale, k]))
    for unit, power in [(1, 1), (1e30, 1), (1e-30, 1), (1, 10), (1e3, 0.05)]:
        fit = F.Weibull.fit_with_errors((unit * X**power).astype(dtype), COUNTS, **MASKS)
        assert fit.ok and fit.count == COUNTS.sum() and fit.member.scale.dtype == dtype
        got = fit.member.scale, fit.member.concentration
        np.testing.assert_allclose(got, [unit * scale**power, k / power], rtol=1e-5)
        got = fit.standard_errors["scale"], fit.standard_errors["concentration"]
        moves = np.array([unit * power * scale ** (power - 1), 1 / power])
        np.testing.assert_allclose(got, errors * moves, rtol=2e-5)


def test_weibull_without_censoring_solves_the_profile_equation_in_each_column(x64):
    x = np.c_[X, np.append(1 + X[1:] * 1e-3, 1e6)]
    fit = F.Weibull.fit(x)
    for column, k, scale in zip(x.T, fit.concentration, fit.scale, strict=True):
        powers = column ** float(k)
        assert np.isclose(1 / k, powers @ np.log(column) / powers.sum() - np.log(column).mean())
        assert np.isclose(scale, powers.mean() ** (1 / k))


@pytest.mark.parametrize(
    ("x", "sides", "exists"),
    [
        ([2, 2, 2], [0, 0, 0], False),
        ([1, 2, 3], [1, 1, 1], False),
        ([1, 2, 3], [1, 1, 0], False),
        ([1, 2, 3], [1, 0, 1], True),
        ([1, 2, 3], [1, 1, -1], False),
        ([1, 2, 3], [-1, 1, 1], False),
        ([1, 2, 5], [1, -1, 1], False),
        ([1, 2, 3], [1, -1, 1], True),
    ],
)
def test_weibull_knows_when_there_is_no_maximum(x64, x, sides, exists):
    masks = {"left_censored": np.less(sides, 0), "right_censored": np.greater(sides, 0)}
    fit = F.Weibull.fit_with_errors(x, **masks)
    assert fit.status == (Status.OK if exists else Status.INFEASIBLE)
    if not exists:
        with pytest.raises(InfeasibleError, match=r"no maximum.*concentration="):
            F.Weibull.fit(x, **masks)


def test_a_known_shape_has_the_textbook_fit_and_a_slope(x64):
    right = SIDES > 0

    def scale(k):
        fit = F.Weibull.fit_with_errors(1e100 * X, right_censored=right, concentration=k)
        assert set(fit.standard_errors) == {"scale"}
        return jax.numpy.stack([fit.member.scale, fit.standard_errors["scale"]]) / 1e100

    def textbook(k):
        value = (np.sum(X**k) / np.sum(~right)) ** (1 / k)
        return np.array([value, value / k / np.sum(~right) ** 0.5])

    value, slope = jax.jit(lambda k: jax.jvp(scale, (k,), (1.0,)))(4.0)
    np.testing.assert_allclose(value, textbook(4.0), rtol=1e-10)
    np.testing.assert_allclose(slope, textbook(4 + 1e-20j).imag * 1e20, rtol=1e-8)


@pytest.mark.parametrize(
    ("cls", "frozen"),
    [
        (F.Normal, stats.norm),
        pytest.param(F.Gamma, lambda a, b: stats.gamma(a, scale=1 / b), marks=pytest.mark.slow),
    ],
)
def test_errors_are_those_of_the_observed_information(x64, cls, frozen):
    fit = cls.fit_with_errors(X, COUNTS, **MASKS)
    names = list(cls._constraints)
    at = np.array([getattr(fit.member, name) for name in names])
    errors = [fit.standard_errors[name] for name in names]
    np.testing.assert_allclose(errors, observed_errors(frozen, at), rtol=1e-5)
