"""Standard errors of calibrated estimates: against R's survey, and by simulation."""

import json

import numpy as np
import pandas as pd
import pytest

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
    assert (high - low) / 2 == pytest.approx(1.6448536 * e["b"].standard_error)
    assert c.mean(table["g"] == "a").standard_error < 1e-12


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
