"""Overlap weights, against statsmodels' logit and a stacked sandwich."""

import pickle

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from matplotlib.figure import Figure
from numpy.testing import assert_allclose
from scipy import special

from expfam_jax import ConvergenceError, InfeasibleError, Status, maxent, plot
from tests import shared
from tests.maxent.balance.studies import DATA, assert_honest, error_by_refits, study


def overlap(data=DATA, covariates=("x", "g"), **options):
    return maxent.balance(data, treatment="t", covariates=covariates, estimand="ato", **options)


def by_statsmodels(x, t, y, prior):
    """The weights, the two means, and each row's influence on those."""
    x = sm.add_constant((x - x.mean(axis=0)) / x.std(axis=0))
    e = sm.GLM(t, x, sm.families.Binomial(), var_weights=prior).fit(tol=1e-13).predict()
    arms = np.c_[(1 - t) * e, t * (1 - e)] * prior[:, None]
    means, k = y @ arms / arms.sum(axis=0), x.shape[1]
    scores = np.c_[x * (prior * (t - e))[:, None], arms * (y[:, None] - means)]
    slopes, curved = np.zeros((k + 2, k + 2)), x.T * prior * e * (1 - e)
    slopes[:k, :k], slopes[k:, k:] = curved @ x, np.diag(arms.sum(axis=0))
    slopes[k:, :k] = (curved @ (np.c_[t - 1, t] * (y[:, None] - means))).T
    return (arms / arms.sum(axis=0)).sum(axis=1), means, np.linalg.solve(slopes, scores.T)[k:].T


@pytest.mark.parametrize("weighted", [False, True])
def test_weights_and_errors_are_those_of_the_stacked_equations(weighted):
    prior = DATA["w"].to_numpy() * (DATA.index % 17 > 0) if weighted else np.ones(len(DATA))
    b = overlap(prior=prior if weighted else None, moments=2)
    x = np.c_[DATA["x"], DATA["x"] ** 2, DATA["g"] == "a"]
    weights, means, terms = by_statsmodels(x, DATA["t"].to_numpy(), DATA["y"].to_numpy(), prior)
    assert_allclose(b.weights, weights, rtol=1e-8)
    assert_allclose(b.means("y").estimate, means, rtol=1e-8)
    assert_allclose(b.means("y").covariance, len(DATA) * np.cov(terms.T), rtol=1e-7)
    layer = DATA["unit"] // 3
    sums = np.bincount(DATA["unit"], terms @ [-1, 1]).reshape(2, 3)
    error = b.effect("y", cluster="unit", strata=layer).standard_error
    assert error == pytest.approx(np.sqrt(3 * sums.var(axis=1, ddof=1).sum()), rel=1e-7)


@pytest.mark.slow
def test_lalonde():
    nsw, cps = (pd.read_csv(shared.path(f"data/lalonde_{name}.csv")) for name in ("nsw", "cps1"))
    men = pd.concat([nsw[nsw["treat"] == 1], cps]).rename(columns={"treat": "t"})
    names = list(men.columns[1:-1])
    given = men[names].to_numpy(), men["t"].to_numpy(), men["re78"].to_numpy(), np.ones(len(men))
    _, means, terms = by_statsmodels(*given)
    e = overlap(men, names).effect("re78")
    assert e.estimate == pytest.approx(means[1] - means[0], rel=1e-8)
    assert e.standard_error == pytest.approx(np.sqrt(len(men)) * np.std(terms @ [-1, 1], ddof=1))


def test_errors_by_subgroup_with_adjustment_and_on_a_ratio_scale():
    def effect(prior):
        b = overlap(covariates=["x"], by="g", prior=prior)
        return b.effect("ill", by="g", adjust=["z"], scale="risk_ratio", cluster="unit")

    wanted = error_by_refits(lambda prior: effect(prior).estimate)
    assert_allclose(effect(DATA["w"]).standard_error, wanted, rtol=1e-5)
    within = overlap(covariates=["x"], by="g").effect("y", by="g")["a"]
    alone = overlap(DATA[DATA["g"] == "a"], ["x"]).effect("y")
    assert within.estimate == pytest.approx(alone.estimate)


def test_the_result_works_as_any_balance_does():
    steps = []
    b = overlap(prior="w", progress=lambda step, error: steps.append(step))
    assert steps and b.steps > 0 and not b.boundary and "ATO" in repr(b)
    table = b.balance_table()
    assert_allclose(table["after"], table["target"], atol=1e-10)
    assert table["before"][0] == pytest.approx(np.average(DATA["x"], weights=DATA.w * (1 - DATA.t)))
    assert_allclose(b.compare()["difference_after"], 0, atol=1e-10)
    assert_allclose(b.weigh(DATA.iloc[::-1]), b.weights[::-1])
    assert len(plot.love(b, ax=Figure().subplots()).get_yticklabels()) == 3
    assert len(plot.weights(b, ax=Figure().subplots()).patches) == 2
    assert pickle.loads(pickle.dumps(b)).effect("y").interval() == b.effect("y").interval()


def test_poor_overlap_is_no_obstacle():
    data = DATA.assign(x=DATA["x"] + 12 * (DATA["t"] == 0) * (DATA.index % 3 > 0))
    with pytest.raises(InfeasibleError):
        maxent.balance(data, treatment="t", covariates=["x", "g"], estimand="ate")
    assert_allclose(overlap(data).compare()["difference_after"], 0, atol=1e-9)


@pytest.mark.slow
def test_a_factor_of_thousands_of_levels():
    """With no other term, the propensity is each level's share treated."""
    rng, cell = np.random.default_rng(0), np.arange(40_000) % 4000
    t = np.r_[np.zeros(4000), np.ones(4000), rng.random(32_000) < cell[8000:] / 4000]
    data = {"cell": cell, "t": t, "x": rng.normal(size=len(t)) + t}
    wanted = abs(t - np.bincount(cell, t)[cell] / 10)
    b = overlap(data, ["cell"], categorical=["cell"])
    assert_allclose(b.weights, 2 * wanted / wanted.sum(), rtol=1e-7)
    b = overlap(data, ["x", "cell"], categorical=["cell"])
    assert_allclose(b.compare()["difference_after"], 0, atol=1e-8)
    with pytest.raises(InfeasibleError, match="cell=7"):
        overlap(data | {"t": t * (cell != 7)}, ["x", "cell"], categorical=["cell"])


def test_separation_is_named():
    with pytest.raises(InfeasibleError, match=r"separated, mainly by 'z'.*every row") as caught:
        overlap(DATA.assign(z=DATA["z"] + 20 * DATA["t"]), ["z"])
    assert caught.value.constraints == ["z"]
    rare = DATA.assign(g=np.where((DATA["t"] == 0) & (DATA.index < 20), "c", DATA["g"]))
    with pytest.raises(InfeasibleError, match=r"'g=c'. A level"):
        overlap(rare)
    with pytest.raises(InfeasibleError, match=r"'g=A'. A level"):
        overlap(rare.replace({"g": {"c": "A"}}))
    with pytest.raises(InfeasibleError, match=r"by 'z'.*some rows"):
        overlap(rare.assign(z=1.0 * (rare["g"] == "c")), ["x", "z"])
    failed = overlap(rare, throw=False)
    assert failed.status == Status.INFEASIBLE and np.isnan(failed.weights).all()
    with pytest.raises(ConvergenceError, match="max_steps"):
        overlap(max_steps=1)


def test_what_makes_no_sense_is_refused():
    for option in ({"within": 0.1}, {"kernel": True}, {"ratio_bounds": (0, 3)}):
        with pytest.raises(ValueError, match=f"`{next(iter(option))}` cannot go with"):
            overlap(**option)
    with pytest.raises(ValueError, match="needs two arms"):
        overlap(DATA.assign(t=DATA.index % 3))
    with pytest.raises(ValueError, match=r"finite.*x\^2"):
        overlap(DATA.assign(x=np.where(DATA.index == 3, 1e200, DATA["x"])), moments=2)


@pytest.mark.slow
def test_coverage_and_size_under_poor_overlap():
    rng, x = np.random.default_rng(1), np.linspace(-8, 8, 2001)
    e = special.expit(2 * x + np.array([[0], [-0.5]]))
    tilt = (e * (1 - e)).sum(axis=0) * np.exp(-(x**2) / 2)
    truth = 1 + tilt @ x / tilt.sum() / 2
    found = []
    for _ in range(400):
        data = study(rng, 200, strength=2)
        found.append(overlap(data).effect(data["y"] - truth * data["t"]))
    assert_honest(found)
