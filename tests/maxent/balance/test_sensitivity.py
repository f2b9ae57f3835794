"""Hidden confounders, against regressions that are given the confounder."""

import pickle

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy import special

from expfam_jax import maxent
from tests.maxent.balance.studies import DATA

TERMS = np.c_[np.ones(len(DATA)), DATA["x"], DATA["g"] == "a"]
T, Y = DATA["t"].to_numpy(float), DATA["y"].to_numpy()


def balance(data=DATA, covariates=("x", "g"), **options):
    return maxent.balance(data, treatment="t", covariates=covariates, **options)


def pooled(b):
    return b.weights * DATA["t"].map(b.effective_sample_size).to_numpy()


def partial_r2(y, known, added, weights):
    return (
        1 - sm.WLS(y, np.c_[known, added], weights).fit().ssr / sm.WLS(y, known, weights).fit().ssr
    )


def confounder(r2_treatment, r2_outcome, weights):
    """A column with just these partial R²."""
    noise, root = np.random.default_rng(1).normal(size=len(T)), np.sqrt(weights)[:, None]
    axes, upper = np.linalg.qr(np.c_[TERMS, T, Y, noise] * root)
    d, y, rest = (axes * np.sign(np.diag(upper)) / root).T[-3:]
    beside = np.sqrt(r2_outcome) * y + np.sqrt(1 - r2_outcome) * rest
    return np.sqrt(r2_treatment) * d + np.sqrt(1 - r2_treatment) * beside


@pytest.mark.parametrize("estimand", ["att", "ate", "ato"])
def test_a_confounder_of_the_stated_strength_does_what_is_stated(estimand):
    b = balance(estimand=estimand, prior="w")
    s, weights = b.sensitivity("y", benchmarks=[], level=0.9), pooled(b)
    to_the_end = s.effect.estimate - s.effect.interval(0.9)[0]
    for strengths, left in (
        ([s.robustness_value] * 2, 0),
        ([s.interval_robustness_value] * 2, to_the_end),
        ([0.1, 0.3], s.adjusted(r2_treatment=0.1, r2_outcome=0.3)),
    ):
        z = confounder(*strengths, weights)
        found = partial_r2(T, TERMS, z, weights), partial_r2(Y, np.c_[TERMS, T], z, weights)
        assert_allclose(found, strengths)
        fit = sm.WLS(Y, np.c_[T, TERMS, z], weights).fit()
        assert fit.params[0] == pytest.approx(left, abs=1e-8)


@pytest.mark.parametrize("estimand", ["att", "ato"])
def test_benchmarks_are_partial_r2_without_the_covariate(estimand):
    b = balance(estimand=estimand, prior="w")
    table, others = b.sensitivity("y").benchmarks, TERMS[:, :2]
    semi = pooled(balance(covariates=["x"], estimand=estimand, prior="w"))
    r2 = partial_r2(Y, np.c_[others, T], TERMS[:, 2], pooled(b))
    assert table["covariate"] == ["x", "g"]
    assert table["r2_treatment"][1] == pytest.approx(partial_r2(T, others, TERMS[:, 2], semi))
    assert table["r2_outcome"][1] == pytest.approx(r2 / (1 - r2))
    alone = balance(covariates=["x"], estimand=estimand).sensitivity("y").benchmarks
    assert alone["r2_treatment"][0] == pytest.approx(np.corrcoef(T, DATA["x"])[0, 1] ** 2)


@pytest.mark.slow
def test_a_covariate_foretells_the_bias_of_its_hidden_twin():
    rng = np.random.default_rng(0)
    x, hidden, noise = rng.normal(size=(3, 40_000))
    t = 1 * (rng.random(len(x)) < special.expit((x + hidden) / 2))
    data = {"x": x, "t": t, "y": t + x + hidden + 2 * noise}
    s = balance(data, ["x"], estimand="ate").sensitivity("y")
    assert s.effect.estimate > 1.4
    assert s.benchmarks["adjusted"][0] == pytest.approx(1, abs=0.07)


@pytest.mark.parametrize("treated", [0, 1])
def test_the_e_value_of_vanderweele_and_ding(treated):
    """Their example has a risk ratio of 3.9, and an E-value of 7.26."""
    ill = np.r_[np.arange(200) < 20, np.arange(200) < 78]
    data = {"t": np.arange(400) // 200, "x": np.arange(400) % 2, "ill": ill}
    s = balance(data, ["x"], treated=treated).sensitivity("ill")
    assert s.e_value == pytest.approx(7.26, abs=0.005)
    # Their bounding factor, at the interval's E-value, is the interval's nearer end.
    e, ends = s.interval_e_value, np.array(s.risk_ratio.interval())
    assert e**2 / (2 * e - 1) == pytest.approx(np.exp(abs(np.log(ends)).min()))
    assert "7.26 times" in " ".join(repr(s).split())
    towards_zero = s.adjusted(r2_treatment=s.robustness_value, r2_outcome=s.robustness_value)
    assert towards_zero == pytest.approx(0, abs=1e-12)


def test_an_effect_that_is_in_doubt_needs_no_confounder():
    s = balance().sensitivity(DATA["z"] > 0)
    assert s.interval_robustness_value == 0 and s.interval_e_value == 1
    assert "holds zero even" in " ".join(repr(s).split())
    assert balance().sensitivity(DATA["ill"] * DATA["t"]).e_value is None


def test_rows_of_other_arms_or_without_an_outcome_do_not_count():
    third = DATA.assign(t=2, y=100 * DATA["z"], seen=np.nan)
    wider = balance(pd.concat([DATA, third], ignore_index=True), treated=1)
    s = wider.sensitivity("seen", control=0, missing="omit")
    same = balance().sensitivity("seen", missing="omit")
    assert s.robustness_value == pytest.approx(same.robustness_value)
    assert_allclose(s.benchmarks["adjusted"], same.benchmarks["adjusted"])
    assert s.effect.estimate == pytest.approx(balance().effect("seen", missing="omit").estimate)
    assert repr(pickle.loads(pickle.dumps(s))) == repr(s)


def test_bad_input_is_refused():
    b = balance(by="g")
    assert b.sensitivity("y").benchmarks["covariate"] == ["x"]
    for name in ("z", "g"):
        with pytest.raises(ValueError, match=f"`benchmarks` names '{name}'"):
            b.sensitivity("y", benchmarks=[name])
    for fixed in ("x", np.full(len(DATA), 0.3)):
        with pytest.raises(ValueError, match="determine `outcome` exactly"):
            b.sensitivity(fixed)
    with pytest.raises(ValueError, match="`level`"):
        b.sensitivity("y", level=95)
    with pytest.raises(TypeError, match="one column"):
        b.sensitivity(["y", "z"])
    with pytest.raises(ValueError, match="`r2_treatment`"):
        b.sensitivity("y").adjusted(r2_treatment=5, r2_outcome=0.1)
    assert not balance(kernel=True).sensitivity("y").benchmarks["covariate"]
