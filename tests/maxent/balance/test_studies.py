"""Subgroups, ratios, adjustment, doses and kernels."""

import pickle

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from scipy import special, stats

from expfam_jax import maxent


def study(rng, n=400):
    x, z, sex = rng.normal(size=n), rng.normal(size=n), rng.choice(["f", "m"], n)
    arm = 1 * (rng.random(n) < special.expit(x * np.where(sex == "f", 0.8, -0.4) + z / 2))
    dose = 5 + x / 3 + (sex == "f") / 3 + rng.normal(size=n)
    data = pd.DataFrame({"x": x, "z": z, "sex": sex, "arm": arm, "dose": dose})
    data["y"] = 2 * x + arm * (sex == "f") + rng.normal(size=n)
    data["ill"] = 1 * (rng.random(n) < special.expit(x - 1 + arm))
    return data.assign(response=2 * x + (sex == "f") + (dose - 5) ** 2 + rng.normal(size=n))


DATA = study(np.random.default_rng(0))


def balance(data=DATA, covariates=("x",), **options):
    return maxent.balance(data, treatment="arm", covariates=covariates, **options)


def infinitesimal_jackknife(estimate, rows=12):
    """From refits with one block of rows upweighted; the design's clusters are those blocks."""
    blocks = np.arange(len(DATA)) % rows
    moves = [
        estimate(1 + 1e-4 * (blocks == i)) - estimate(1 - 1e-4 * (blocks == i)) for i in range(rows)
    ]
    return np.sqrt(np.var(np.array(moves) / 2e-4, axis=0, ddof=1) * rows), blocks


def test_a_subgroup_is_as_if_alone():
    b = balance(by="sex", moments={"x": 2})
    effects, alone = (
        b.effect("y", by="sex"),
        balance(DATA[DATA["sex"] == "f"], moments=2).effect("y"),
    )
    assert effects["f"].estimate == pytest.approx(alone.estimate)
    assert effects["f"].standard_error == pytest.approx(alone.standard_error, rel=0.005)
    assert abs(effects.covariance[0, 1]) < 1e-10
    assert_allclose(b.weigh(DATA), b.weights)
    with pytest.raises(ValueError, match=r"not balanced within.*by='sex'"):
        balance().effect("y", by="sex")


def test_ratios_follow_from_the_means():
    b = balance()
    m = b.means("ill")
    odds = m / (1 - m)
    for scale, same in (("risk_ratio", m[1] / m[0]), ("odds_ratio", odds[1] / odds[0])):
        e = b.effect("ill", scale=scale)
        assert_allclose([e.estimate, e.standard_error], [same.estimate, same.standard_error])
        assert np.prod(e.interval()) == pytest.approx(e.estimate**2)
    with pytest.raises(ValueError, match="between 0 and 1"):
        b.effect("dose", scale="odds_ratio")


def test_adjustment_is_weighted_regression():
    b, control = balance(), DATA["arm"] == 0
    fit = smf.wls("y ~ x + z + sex", DATA[control], weights=b.weights[control]).fit()
    expected = (DATA["y"] - fit.predict(DATA))[~control].mean()
    error, blocks = infinitesimal_jackknife(
        lambda prior: balance(prior=prior).effect("y", adjust=["z", "sex"]).estimate
    )
    e = b.effect("y", adjust=["z", "sex"], cluster=blocks)
    assert e.estimate == pytest.approx(expected)
    assert e.standard_error == pytest.approx(error, rel=0.1)


@pytest.mark.parametrize("estimand", ["att", "ate"])
def test_differences_and_distances(estimand):
    b = balance(estimand=estimand)
    table, treated = b.compare(["z", "sex", "ill"]), DATA["arm"] == 1
    a, c = DATA[treated], DATA[~treated]
    unit = a["z"].std() if estimand == "att" else np.sqrt((a["z"].var() + c["z"].var()) / 2)
    assert table["term"] == ["z", "sex=m", "ill"]
    gaps = [
        (a["z"].mean() - c["z"].mean()) / unit,
        (a["sex"] == "m").mean() - (c["sex"] == "m").mean(),
    ]
    assert_allclose(table["difference_before"], [*gaps, a["ill"].mean() - c["ill"].mean()])
    assert table["ks_before"][0] == pytest.approx(stats.ks_2samp(a["z"], c["z"]).statistic)
    signed, z = b.weights * np.where(treated, 1, -1), DATA["z"].to_numpy()
    assert table["difference_after"][0] == pytest.approx(signed @ z / unit)
    assert table["ks_after"][0] == pytest.approx(abs((z <= z[:, None]) @ signed).max())
    assert abs(b.compare()["difference_after"][0]) < 1e-8


def dosed(data=DATA, **options):
    return maxent.balance_dose(data, treatment="dose", covariates=["x", "sex"], **options)


def test_a_dose_response_curve():
    d, at = pickle.loads(pickle.dumps(dosed())), [4.0, 5.0, 6.5]
    table = d.balance_table()
    assert table["before"][0] == pytest.approx(DATA["x"].corr(DATA["dose"]))
    assert_allclose(table["after"], 0, atol=1e-8)
    fit = np.polyfit(DATA["dose"], DATA["response"], 2, w=np.sqrt(d.weights))
    error, blocks = infinitesimal_jackknife(lambda q: dosed(prior=q).curve("response", at).estimate)
    curve = d.curve("response", at, cluster=blocks)
    assert_allclose(curve.estimate, np.polyval(fit, at))
    assert_allclose(curve.standard_error, error, rtol=1e-4)
    with pytest.raises(ValueError, match="within the observed doses"):
        d.curve("response", 50)


def bent(rng, n=1000):
    """The effect is one. Means, and even squares, leave the confounding in place."""
    a, b = rng.normal(size=(2, n))
    arm = rng.random(n) < special.expit(np.sin(2 * a) + np.tanh(a * b) - 0.5)
    y = 2 * np.sin(2 * a) + 2 * np.tanh(a * b) + arm + rng.normal(size=n)
    return {"a": a, "b": b, "arm": arm, "y": y}


def test_a_kernel_balances_what_moments_miss():
    data = bent(np.random.default_rng(0), 3000)
    b = balance(data, ["a", "b"], kernel=True)
    assert abs(b.effect("y").estimate - 1) < 0.12
    assert abs(balance(data, ["a", "b"], moments=2).effect("y").estimate - 1) > 0.8
    assert_allclose(b.compare()["difference_after"], 0, atol=1e-8)
    assert_allclose(pickle.loads(pickle.dumps(b)).weigh(data), b.weights, rtol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("estimate", "truth"),
    [
        (lambda rng: balance(bent(rng), ["a", "b"], kernel=True, rank=64).effect("y"), 1),
        (lambda rng: dosed(study(rng)).curve("response", 6), 1.5),
        (lambda rng: balance(study(rng), by="sex").effect("y", by="sex")["f"], 1),
    ],
    ids=["kernel", "dose", "subgroup"],
)
@pytest.mark.filterwarnings("ignore::expfam_jax.maxent.WeightWarning")
def test_coverage(estimate, truth):
    rng = np.random.default_rng(1)
    found = [estimate(rng) for _ in range(300)]
    lower, upper = np.array([e.interval() for e in found]).T
    covered = np.mean((lower <= truth) & (truth <= upper))
    print(f"covers {covered:.3f}, bias {np.mean([e.estimate for e in found]) - truth:.3f}")
    assert 0.92 <= covered < 0.995


@pytest.mark.parametrize("scale", ["risk_ratio", "odds_ratio"])
def test_a_ratio_is_tested_against_one(scale):
    rng = np.random.default_rng(1)
    table = {"t": rng.integers(0, 2, 400), "x": rng.normal(size=400), "y": rng.random(400) < 0.4}
    effect = maxent.balance(table, treatment="t", covariates=["x"]).effect("y", scale=scale)
    assert min(abs(np.log(effect.interval(1 - effect.p_value)))) < 1e-9
