"""Missing outcomes, and several at once."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special

from expfam_jax import InfeasibleError, maxent
from tests.maxent.balance.studies import DATA, assert_honest, error_by_refits, study


def balance(data=DATA, covariates=("x", "g"), **options):
    return maxent.balance(data, treatment="t", covariates=covariates, **options)


@pytest.mark.parametrize("estimand", ["att", "ate", "ato"])
def test_an_outcome_that_the_terms_determine_loses_nothing(estimand):
    full = 3 * DATA["x"] * (1 + DATA["t"]) + (DATA["g"] == "a")
    b = balance(estimand=estimand, prior="w")
    weights = b.weights.copy()
    some = b.means(full.where(DATA["seen"].notna()), missing="omit")
    assert_allclose(some.estimate, b.means(full).estimate, atol=1e-8)
    assert_allclose(some.standard_error, b.means(full).standard_error, rtol=1e-6)
    assert np.array_equal(b.weights, weights)


def test_the_rows_that_answered_are_calibrated_to_all_the_treated():
    treated, means = DATA[DATA["t"] == 1], []
    targets = {"x": treated["x"].mean(), "g": treated["g"].value_counts(normalize=True).to_dict()}
    for _, arm in DATA.dropna().groupby("t"):
        means.append(maxent.calibrate(arm, targets).weights @ arm["seen"])
    assert_allclose(balance().means("seen", missing="omit").estimate, means, rtol=1e-8)


@pytest.mark.parametrize(
    "options",
    [{}, {"estimand": "ate"}, {"estimand": "ato"}, {"estimand": "ato", "by": "g"}],
    ids=str,
)
def test_errors_allow_for_weighting_again(options):
    def effect(prior):
        b = balance(prior=prior, **options)
        return b.effect("seen", missing="omit", cluster="unit", by=options.get("by"))

    wanted = error_by_refits(lambda prior: effect(prior).estimate)
    assert_allclose(effect(DATA["w"]).standard_error, wanted, rtol=1e-5)


@pytest.mark.parametrize("options", [{"within": 0.1}, {"kernel": True}], ids=str)
def test_loose_targets_are_met_again(options):
    b, full = balance(**options), 3 * DATA["x"] + DATA["t"]
    e = b.effect(full.where(DATA["seen"].notna()), missing="omit")
    assert e.estimate == pytest.approx(1)


def test_a_dose_response_is_weighted_again():
    def fit(prior):
        return maxent.balance_dose(DATA, treatment="dose", covariates=["x"], degree=1, prior=prior)

    def curve(prior):
        return fit(prior).curve("seen", 0.5, missing="omit", cluster="unit")

    wanted = error_by_refits(lambda prior: curve(prior).estimate)
    assert curve(DATA["w"]).standard_error == pytest.approx(wanted, rel=1e-5)
    full = (DATA["x"] + 2 * DATA["dose"]).where(DATA["x"] + DATA["z"] < 1)
    line = fit(None).curve(full, [0, 1], missing="omit").estimate
    assert_allclose(line, DATA["x"].mean() + np.array([0, 2]), atol=1e-8)


def test_the_table_counts_the_rows_that_answered():
    b, answered = balance(by="g"), DATA.dropna()
    means = b.means("seen", by="g", missing="omit")
    assert means.n.tolist() == answered.groupby(["g", "t"]).size().tolist()
    e = b.effect("seen", missing="omit", cluster="unit")
    assert (e.table()["n"][0], e.degrees_of_freedom) == (len(answered), 5)
    ratio = b.effect(DATA["ill"].where(DATA["seen"].notna()), missing="omit", scale="risk_ratio")
    assert ratio.interval(1 - ratio.p_value)[0] == pytest.approx(1)


def test_what_cannot_be_mended_is_refused():
    b = balance()
    with pytest.raises(ValueError, match='Pass missing="omit"'):
        b.effect("seen")
    with pytest.raises(ValueError, match=r"'seen' of `data` is missing[^\"]*$"):
        b.effect("y", adjust=["seen"], missing="omit")
    with pytest.raises(ValueError, match="Arm 1 has no weight in the rows with an outcome"):
        b.effect(DATA["y"].where(DATA["t"] == 0), missing="omit")
    with pytest.raises(InfeasibleError, match=r"rows of arm 1 that have an outcome.*g="):
        b.effect(DATA["y"].where((DATA["t"] == 0) | (DATA["g"] == "a")), missing="omit")


def test_a_list_of_outcomes_is_each_alone():
    b = balance(by="g")
    both = b.effect(["y", "seen"], missing="omit")
    alone = b.effect("y"), b.effect("seen", missing="omit")
    assert_allclose(both.estimate, [e.estimate for e in alone])
    assert (both["y"] - both["seen"]).interval() == pytest.approx((alone[0] - alone[1]).interval())
    means = b.means(["y", "ill"], by="g")
    assert list(means.table())[:3] == ["outcome", "g", "arm"]
    assert means["ill", "b", 1].interval() == b.means("ill", by="g")["b", 1].interval()
    assert b.effect(DATA["y"].tolist()).estimate == alone[0].estimate
    with pytest.raises(ValueError, match="no column 'sen'"):
        b.effect(["y", "sen"])


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::expfam_jax.maxent.WeightWarning")
@pytest.mark.parametrize("estimand", ["att", "ato"])
def test_coverage_and_size(estimand):
    rng, x = np.random.default_rng(2), np.linspace(-8, 8, 2001)
    e = special.expit(x + np.array([[0], [-0.5]]))
    tilt = (e * (1 - e * (estimand == "ato"))).sum(axis=0) * np.exp(-(x**2) / 2)
    truth, found = 1 + tilt @ x / tilt.sum() / 2, []
    for _ in range(250):
        data = study(rng, 300)
        b = balance(data, estimand=estimand)
        found.append(b.effect(data["seen"] - truth * data["t"], missing="omit"))
    assert_honest(found)


@pytest.mark.slow
def test_coverage_and_size_of_a_dose_response():
    rng, found = np.random.default_rng(3), []
    for _ in range(250):
        data = study(rng, 300)
        d = maxent.balance_dose(data, treatment="dose", covariates=["x"], degree=1)
        outcome = (data["x"] + data["z"] + data["dose"] - 1).where(
            data["x"] < rng.normal(2, 2, 300)
        )
        found.append(d.curve(outcome, 1.0, missing="omit"))
    assert_honest(found)
