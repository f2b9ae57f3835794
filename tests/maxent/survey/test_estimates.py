"""Standard errors of calibrated estimates: against R's survey, and by simulation."""

import json

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from expfam_jax import maxent
from tests import shared


@pytest.mark.parametrize(
    "name",
    [
        "api_clus1_rake",
        "api_clus1_api99",
        "api_strat_rake",
        "api_strat_api99",
        "api_clus1_api99_bounded",
    ],
)
def test_matches_r_survey(name):
    case = json.loads(shared.path("data/expected.json").read_text())[name]
    sample, schools = (pd.read_csv(shared.path(f"data/{f}")) for f in (case["data"], "apipop.csv"))
    columns = list(dict.fromkeys(column.split("=")[0] for column in case["columns"]))
    limits = (0.6, 1.6) if "bounds" in case else None
    c = maxent.calibrate(sample, schools[columns], prior="pw", population=6194, ratio_bounds=limits)
    design = {"cluster": "dnum"} if "clus" in name else {"strata": "stype"}
    mean, total = c.mean("api00", fpc="fpc", **design), c.total("enroll", fpc="fpc", **design)
    ours = {
        "api00": mean.estimate,
        "api00_se": mean.standard_error,
        "enroll_total": total.estimate,
        "enroll_total_se": total.standard_error,
        "ess": c.effective_sample_size,
        "max_weight": c.max_weight,
    }
    assert ours == pytest.approx(case["r_survey_4.1.1"], rel=1e-7)


@pytest.mark.quick
def test_post_stratification_has_the_textbook_variance():
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"g": np.repeat(["a", "b"], [30, 70]), "y": rng.normal(size=100)})
    shares = pd.Series({"a": 0.6, "b": 0.4})
    c = maxent.calibrate(table, {"g": shares}, population=1000)
    groups = table.groupby("g")["y"]
    variance = (shares**2 * groups.var(ddof=0) / groups.size()).sum() * 100 / 99
    for fpc, left in [(None, 1), (1000, 0.9), (0.25, 0.75)]:
        e = c.mean("y", fpc=fpc)
        assert (e.estimate, e.standard_error) == pytest.approx(
            (shares @ groups.mean(), np.sqrt(left * variance))
        )
    e = c.total("y", by="g")
    assert e.groups == ("a", "b") and "standard error" in repr(e)
    assert e["a"].estimate == pytest.approx(600 * groups.mean()["a"])
    assert e["a"].standard_error == pytest.approx(600 * c.mean("y", by="g")["a"].standard_error)
    low, high = e["b"].interval(0.9)
    assert (low, high) == tuple(ends[1] for ends in e.interval(0.9))
    assert 1.6448536 < (high - low) / 2 / e["b"].standard_error < stats.t.ppf(0.95, 50)
    assert c.mean(table["g"] == "a").standard_error < 1e-12


@pytest.mark.slow
def test_intervals_cover_in_a_stratified_cluster_sample():
    rng = np.random.default_rng(0)
    cluster = np.repeat(np.arange(400), 5)
    stratum, x, group = cluster // 200, rng.normal(size=2000), rng.integers(0, 2, 2000)
    y = 2 * x + 3 * stratum + group + rng.normal(size=400)[cluster] + rng.normal(size=2000)
    people = {"cluster": cluster, "stratum": stratum, "x": x, "group": group, "y": y}
    truth = np.array([y.mean(), y[group == 1].mean(), y[group == 0].sum()])
    drawn, z = np.array([50, 100]), []
    for _ in range(400):
        chosen = np.r_[
            rng.choice(200, 50, replace=False), 200 + rng.choice(200, 100, replace=False)
        ]
        sample = {name: values[np.isin(cluster, chosen)] for name, values in people.items()}
        prior = 200 / drawn[sample["stratum"]]
        c = maxent.calibrate(sample, {"x": x.mean()}, prior=prior)
        design = {"cluster": "cluster", "strata": "stratum", "fpc": 200}
        estimates = [
            c.mean("y", **design),
            c.mean("y", by="group", **design)[1],
            c.total("y", by="group", **design)[0],
        ]
        z.append(
            [(e.estimate - t) / e.standard_error for e, t in zip(estimates, truth, strict=True)]
        )
    # Three standard errors of the simulation.
    np.testing.assert_allclose(np.mean(np.abs(z) < 1.96, axis=0), 0.95, atol=0.033)
    np.testing.assert_allclose(np.std(z, axis=0), 1, atol=0.11)


def test_a_soft_targets_error_reaches_the_estimate():
    x = np.random.default_rng(0).normal(size=20_000)
    c = maxent.calibrate(x, maxent.Soft(0.1, 0.05))
    assert c.mean(3 * x).standard_error == pytest.approx(3 * 0.05, rel=0.01)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"strata": "lonely"}, "Stratum 'b' has only one row"),
        ({"fpc": "y"}, "`fpc` varies"),
        ({"fpc": 3}, "less than the number drawn"),
        ({"cluster": "shool"}, "no column 'shool'"),
        ({"by": [0, 1]}, r"`by` must have one entry per row"),
    ],
)
def test_bad_designs_are_named(options, message):
    c = maxent.calibrate({"y": [1, 2, 3, 4], "lonely": list("aaab")}, {"y": 2.6})
    with pytest.raises(ValueError, match=message):
        c.mean("y", **options)
    with pytest.raises(ValueError, match="size of the population"):
        c.total("y")


def test_a_group_of_one_row_has_no_standard_error():
    table = {"y": [1, 2, 3, 4, 6], "g": list("aaaab"), "h": [0] * 5}
    with pytest.warns(UserWarning, match=r"Group \('b', 0\).*single row"):
        e = maxent.calibrate(table, {"y": 3}).mean("y", by=["g", "h"])
    assert np.isnan(e.standard_error).tolist() == [False, True]


def test_an_estimated_population_and_stages_match_r_survey():
    c = maxent.calibrate(pd.read_csv(shared.path("data/apiclus1.csv")), {}, prior="pw")
    assert c.total("enroll", cluster="dnum", fpc="fpc").standard_error == pytest.approx(932_235)
    for stages in (["dnum", "snum"], ("dnum", "snum")):
        assert c.mean("api00", cluster=stages).standard_error == pytest.approx(23.779, abs=5e-4)


def test_a_totals_error_is_the_infinitesimal_jackknife_of_the_prior():
    rng = np.random.default_rng(0)
    table, prior = {"g": np.arange(20) % 2, "y": rng.normal(5, 1, 20)}, np.full(20, 3.0)
    prior[::2] = 7

    def total(prior):
        return maxent.calibrate(table, {"g": {0: 0.4, 1: 0.6}}, prior=prior).total("y")

    base = total(prior)
    terms = [(total(prior * (1 + 1e-4 * r)).estimate - base.estimate) / 1e-4 for r in np.eye(20)]
    assert base.standard_error == pytest.approx(np.sqrt(20) * np.std(terms, ddof=1), rel=1e-3)


def test_two_stages_have_the_textbook_variance():
    y = np.random.default_rng(0).normal(size=(4, 5))
    table = {"a": np.repeat(np.arange(4), 5), "b": np.tile(np.arange(5), 4), "y": y.ravel()}
    c = maxent.calibrate(table, {})
    between, within = y.mean(axis=1).var(ddof=1) / 4, y.var(axis=1, ddof=1).mean() / 20
    for fpc, left in [([10, 20], 0.75), (10, 1), ([0.4, 1], 0)]:
        for stages in (["a", "b"], [table["a"], table["b"]]):
            error = c.mean("y", cluster=stages, fpc=fpc).standard_error
            assert error**2 == pytest.approx(0.6 * between + 0.4 * left * within)
    with pytest.raises(ValueError, match="`fpc` lists 2 stages"):
        c.mean("y", cluster="a", fpc=[10, 20])


def test_equal_clusters_get_students_interval():
    y = np.random.default_rng(0).normal(size=(4, 30))
    e = maxent.calibrate({"y": y.ravel()}, {}).mean("y", cluster=np.arange(120) // 30)
    expected = stats.ttest_1samp(y.mean(axis=1), 0).confidence_interval()
    assert e.interval() == pytest.approx(tuple(expected))


@pytest.mark.parametrize("hits", [0, 2, 199, 200])
def test_a_share_gets_the_exact_binomial_interval(hits):
    c = maxent.calibrate({"y": np.arange(200) < hits}, {}, population=1000)
    expected = np.array(stats.binomtest(hits, 200).proportion_ci())
    lower, upper = c.mean("y").interval()
    # The design's variance divides by n − 1.
    assert (lower, upper) == pytest.approx(expected, abs=2e-4) and 0 <= lower < upper <= 1
    assert c.total("y").interval() == pytest.approx((1000 * lower, 1000 * upper))


def test_the_interval_allows_for_a_target_that_is_missed_on_purpose():
    x = np.random.default_rng(0).normal(size=2000)
    lower, upper = maxent.calibrate(x, maxent.Within(0.5, 0.1)).mean(3 * x).interval()
    assert (lower, upper) == pytest.approx((1.2, 1.5))


@pytest.mark.parametrize("edit", ["scale", "one row", "weights"])
@pytest.mark.parametrize("form", ["array", "table"])
def test_data_edited_in_place_are_refused(edit, form):
    x, y = np.random.default_rng(0).normal(size=(2, 5000))
    c = maxent.calibrate(*((x, 0.0) if form == "array" else ({"x": x}, {"x": 0.0})))
    c.mean(y)
    if edit == "scale":
        x *= 10
    elif edit == "one row":
        x[1] += 0.01
    else:
        c.weights *= 5000
    for use in (lambda: c.mean(y), c.balance_table):
        with pytest.raises(ValueError, match="changed in place"):
            use()


@pytest.mark.parametrize("tolerance", [1e-2, 1e-9])
@pytest.mark.parametrize("limits", [None, (0.8, 1.3)])
@pytest.mark.parametrize("numbers", [{}, {"x": 1e6 + 0.05}])
@pytest.mark.long
def test_data_left_alone_are_not_refused(tolerance, limits, numbers):
    rng = np.random.default_rng(0)
    g, h, x = *rng.integers(0, 2, (2, 12_000)), rng.normal(1e6, 1, 12_000)
    targets = {"g": {0: 0.45, 1: 0.55}, "h": {0: 0.52, 1: 0.48}} | numbers
    table = {"g": g, "h": h | (g & (x > 1e6 + 1)), "x": x}
    c = maxent.calibrate(table, targets, ratio_bounds=limits, tolerance=tolerance)
    assert np.isfinite(c.mean("x").interval()).all()
