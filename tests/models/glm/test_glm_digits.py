"""The normal GLM on hard designs, against least squares in a hundred digits."""

import mpmath
import numpy as np
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose

from expfam_jax import models


def exact(x, y):
    with mpmath.workdps(100):
        x, y = mpmath.matrix(np.c_[np.ones(len(x)), x].tolist()), mpmath.matrix(y.tolist())
        inverse = (x.T * x) ** -1
        beta = inverse * (x.T * y)
        variance = mpmath.norm(y - x * beta) ** 2 / (x.rows - x.cols)
        errors = [mpmath.sqrt(variance * inverse[j, j]) for j in range(x.cols)]
        return np.array([list(beta), errors], float)


def designs():
    i, powers = np.arange(50.0), np.arange(21.0)[:, None] ** np.arange(1, 6)
    yield "tiny residuals", 1e6 * i, 3 + 2e6 * i + 1e-4 * np.sin(i**2), 1e-10
    yield "wampler1", powers, 1 + powers.sum(axis=1), 1e-12
    yield "wampler2", powers, 1 + powers @ 0.1 ** np.arange(1, 6), 1e-6
    # As in Wampler5, the residuals are huge and orthogonal to the columns: sixth differences.
    noise = np.convolve(np.round(1e6 * np.sin(i[:15] ** 2)), [1, -6, 15, -20, 15, -6, 1])
    yield "huge residuals", powers, 1 + powers.sum(axis=1) + noise, 1e-9
    t = np.linspace(-8.8, -3.1, 82)
    yield "like filip", t[:, None] ** np.arange(1, 11), np.tanh(t + 6) + np.sin(t**4) / 300, 1e-7
    longley = sm.datasets.longley.load()
    yield "longley", longley.exog.to_numpy(), longley.endog.to_numpy(), 1e-13


@pytest.mark.parametrize(("x", "y", "rtol"), [pytest.param(*d[1:], id=d[0]) for d in designs()])
def test_digits(x, y, rtol):
    fit, (beta, errors) = models.glm("normal", x, y), exact(x, y)
    assert_allclose(np.append(fit.intercept, fit.coefficients), beta, rtol=min(rtol, 1e-9))
    assert_allclose(np.append(fit.intercept_error, fit.standard_errors), errors, rtol, 1e-20)


def test_digits_over_many_blocks_with_weights_an_offset_and_a_factor():
    i = np.arange(9000)
    x, odd, weights = 1e4 * i, i % 2, i % 3
    y = 3 + 2 * x + odd + 1e-4 * np.sin(i**2)
    table = {"x": x, "parity": np.array(["even", "odd"])[odd]}
    fit = models.glm("normal", table, y, weights=weights, weight_kind="frequency", offset=x / 2)
    small = np.repeat(y - 2 * x - 3 - odd, weights)  # exact, and with nothing left to cancel
    theirs = sm.OLS(small, np.repeat(np.c_[i * 0 + 1, x, odd], weights, axis=0)).fit(method="qr")
    ours = np.append(fit.intercept, fit.coefficients)
    assert_allclose(ours, theirs.params + np.array([3, 1.5, 1]), rtol=1e-13)
    assert_allclose(fit.standard_errors, theirs.bse[1:], rtol=1e-9)


def test_a_ridge_is_refined_too():
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(30, 3)), rng.normal(size=30)
    fit = models.glm("normal", x, y, alpha=0.3, intercept=False)
    beta = np.linalg.solve(x.T @ x + 9 * np.eye(3), x.T @ y)
    assert_allclose(fit.coefficients, beta, rtol=1e-13)
    assert_allclose(fit.deviance, np.sum((y - x @ beta) ** 2), rtol=1e-13)
