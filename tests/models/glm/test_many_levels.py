"""A factor that is absorbed, against the same fit with the whole Hessian."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from expfam_jax import models
from expfam_jax._glm import host


def table(rows, levels):
    rng = np.random.default_rng(0)
    shop = np.arange(rows) % levels
    x = pd.DataFrame(
        {
            "u": rng.normal(size=rows),
            "shop": pd.Categorical(shop),
            "day": rng.choice(list("mtw"), rows),
        }
    )
    return x, np.exp(1 + 0.3 * x["u"] + rng.normal(size=levels)[shop] / 3).to_numpy(), rng


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("poisson", {}),
        ("poisson", {"alpha": 0.01, "intercept": False}),
        ("gamma", {"link": "log", "errors": "robust"}),
        ("gamma", {"link": "log", "cluster": np.arange(400) % 37}),
        ("gamma", {"link": "log", "weight_kind": "precision"}),
        ("gamma", {"link": "log", "weight_kind": "precision", "cluster": np.arange(400) % 37}),
        ("poisson", {"weight_kind": "sampling"}),
    ],
)
def test_it_is_the_ordinary_fit(family, options, monkeypatch):
    x, mean, rng = table(400, 20)
    y = rng.poisson(mean) if family == "poisson" else rng.gamma(3, mean)
    options = {"weights": rng.integers(3, size=400), "weight_kind": "frequency"} | options
    whole = models.glm(family, x, y, **options)
    monkeypatch.setattr(host, "MANY_COLUMNS", 10)
    fit = models.glm(family, x, y, **options)
    assert fit.covariance is None
    for name in ("coefficients", "standard_errors", "intercept_error", "deviance", "dispersion"):
        assert_allclose(
            getattr(fit, name), getattr(whole, name), rtol=1e-6, atol=1e-7, err_msg=name
        )


@pytest.mark.parametrize("clusters", [20, 4, 2, 0])
def test_levels_within_a_cluster_lose_the_same_errors(clusters, monkeypatch):
    x, mean, rng = table(400, 20)
    y, options = rng.poisson(mean) + 1, {"errors": "robust"}
    if clusters:
        options = {"cluster": np.arange(400) % clusters}
    else:
        x, y = x[:381][(x.index[:381] % 20 != 7) | (x.index[:381] == 7)], y[:363]
    fits = []
    for many in (2000, 10):
        monkeypatch.setattr(host, "MANY_COLUMNS", many)
        with pytest.warns(models.DesignWarning, match="shop=.*unknown"):
            fits.append(models.glm("poisson", x, y, **options))
    assert np.isnan(fits[0].standard_errors).sum() == (19 if clusters else 1)
    assert_allclose(*([fit.intercept_error, *fit.standard_errors] for fit in fits), rtol=1e-6)


def test_empty_and_collinear_levels_are_named(monkeypatch):
    monkeypatch.setattr(host, "MANY_COLUMNS", 10)
    x, mean, rng = table(400, 20)
    y = rng.poisson(mean)
    with pytest.warns(models.DesignWarning, match="mainly by column 'shop=7'"):
        fit = models.glm("poisson", x, y * (np.arange(400) % 20 != 7))
    assert np.isinf(fit.standard_errors).tolist() == [term == "shop=7" for term in fit.terms]
    with pytest.warns(models.DesignWarning, match="Collinear.*'shop=10'"):
        fit = models.glm("poisson", x.assign(size=np.arange(400) % 20 > 9), y)
    assert_allclose(fit.standard_errors[0], models.glm("poisson", x, y).standard_errors[0])


@pytest.mark.slow
def test_thirty_thousand_levels_meet_their_totals():
    x, mean, rng = table(600_000, 30_000)
    y = rng.poisson(mean)
    fit = models.glm("poisson", x, y)
    left = y - fit.predict(x)
    assert abs(np.bincount(x["shop"].cat.codes, left)).max() < 1e-5
    assert abs(fit.coefficients[0] - 0.3) < 3 * fit.standard_errors[0] < 0.01


def test_levels_of_far_smaller_counts_are_not_taken_for_empty(monkeypatch):
    x, means, rng = table(600, 40)
    y = (1.0 + rng.poisson(means)) * np.where(x["shop"].cat.codes % 2, 1, 1e10)
    whole = models.glm("poisson", x, y)
    monkeypatch.setattr(host, "MANY_COLUMNS", 10)
    absorbed = models.glm("poisson", x, y)
    assert absorbed.ok
    assert_allclose(absorbed.standard_errors, whole.standard_errors, rtol=1e-4)
