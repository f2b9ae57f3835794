"""Groups, households, missing values, distances and replicates, where R has no figure for them."""

import pickle
import warnings
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose

from expfam_jax import InfeasibleError, maxent
from expfam_jax._inference import estimate
from expfam_jax.maxent._survey import groups, recalibration

PEOPLE = pd.read_csv(Path(__file__).with_name("reference") / "people.csv")
TARGETS = {"sex": {"f": 0.5, "m": 0.5}, "region": {"N": 0.35, "S": 0.35, "W": 0.3}, "age": 47}
DESIGN = {"cluster": "district", "strata": "stratum"}
KEY = jax.random.key(0)


def calibrate(targets=TARGETS, data=PEOPLE, **options):
    return maxent.calibrate(data, targets, prior="weight", **options)


def test_covariance_arithmetic_and_frames(monkeypatch):
    c = calibrate()
    both = c.mean(["pay", "hours"], **DESIGN)
    difference = c.mean(PEOPLE["pay"] - PEOPLE["hours"], **DESIGN).standard_error
    assert [1, -1] @ both.covariance @ [1, -1] == pytest.approx(difference**2)
    ratio = c.ratio("pay", "hours", **DESIGN).standard_error
    for same in (
        c.mean("pay", **DESIGN) / c.mean("hours", **DESIGN),
        both.apply(lambda m: jnp.exp(jnp.log(m[0]) - jnp.log(m[1]))),
        1 - (-both["pay"]) * both["hours"] ** -1,
    ):
        assert same.standard_error == pytest.approx(ratio)
    shares = c.proportions("party", by=("sex", "wave"))
    assert_allclose(shares.covariance.sum(axis=1), 0, atol=1e-12)
    assert list(shares.to_frame())[:4] == ["sex", "wave", "party", "estimate"]
    assert (100 * shares).to_frame("polars")["estimate"].sum() == pytest.approx(400)
    monkeypatch.setattr(estimate, "_KEPT", 10)
    large = c.proportions("party", by=("sex", "wave"))
    for each in (large, pickle.loads(pickle.dumps(large))):
        assert_allclose(each.covariance, shares.covariance)
    with pytest.raises(ValueError, match="different results or designs"):
        c.mean("pay") - c.mean("pay", **DESIGN)
    with pytest.raises(ValueError, match="not finite"):
        np.log(-c.mean("pay"))


@pytest.mark.parametrize("frame", [lambda d: d, pl.from_pandas, pa.Table.from_pandas])
def test_a_margin_with_missing_values_holds_among_those_who_answered(frame):
    data = PEOPLE.assign(region=PEOPLE["region"].mask(PEOPLE.index % 7 == 0))
    targets = TARGETS | {"savings": 11}
    with pytest.raises(ValueError, match='missing="omit"'):
        calibrate(targets, frame(data))
    c = calibrate(targets, frame(data), missing="omit")
    assert c.weights.min() > 0
    assert_allclose(c.proportions("region", missing="omit").estimate, [0.35, 0.35, 0.3])
    assert c.mean("savings", missing="omit").standard_error < 1e-8
    assert c.mean("savings", where=data["savings"].notna()).estimate == pytest.approx(11)
    assert_allclose(c.weigh(frame(data)), c.weights)
    with pytest.raises(ValueError, match="'savings' of `data` is missing"):
        c.mean("savings")


def test_households_in_shares():
    homes = {"tenure": {"own": 0.6, "rent": 0.4}}
    c = calibrate(household="household", household_targets=homes)
    each = PEOPLE.assign(w=c.weights).groupby("household")
    assert (each["w"].nunique() == 1).all()
    heads = each.first()
    assert np.average(heads["tenure"] == "own", weights=heads["w"]) == pytest.approx(0.6)
    assert c.weights @ PEOPLE["age"] == pytest.approx(47)
    assert c.mean("pay").standard_error == c.mean("pay", cluster="household").standard_error
    assert_allclose(c.weigh(PEOPLE), c.weights)
    with pytest.raises(ValueError, match=r"'sex' is in `household_targets`, but differs"):
        calibrate(household="household", household_targets={"sex": {"f": 0.5, "m": 0.5}})


def test_linear_weights_are_those_of_least_squares():
    x = np.c_[np.ones(len(PEOPLE)), PEOPLE["age"]]
    q = PEOPLE["weight"].to_numpy() / PEOPLE["weight"].sum()
    with pytest.warns(maxent.WeightWarning, match="negative"):
        c = calibrate({"age": 85}, distance="linear")
    assert_allclose(c.weights, q * (x @ np.linalg.solve((x.T * q) @ x, [1, 85])))
    assert_allclose(c.weigh(PEOPLE), c.weights)
    assert (calibrate({"age": 65}, distance="linear", ratio_bounds=(0, 9)).weights == 0).any()
    for distance in ("linear", "logit"):
        with pytest.raises(InfeasibleError, match="age"):
            calibrate({"age": 70}, distance=distance, ratio_bounds=(0.5, 2))


def many_groups():
    rng = np.random.default_rng(0)
    g = rng.permutation(np.repeat(np.arange(40), rng.integers(130, 190, 40)))
    data = {
        "g": g,
        "a": rng.choice(["x", "y", "z"], len(g)),
        "t": 1e3 * g + rng.normal(size=len(g)),
    }
    data |= {"weight": rng.uniform(1, 3, len(g))}
    shares = rng.dirichlet([30] * 3, 40)
    targets = {
        i: {"a": dict(zip("xyz", shares[i], strict=True)), "t": 1e3 * i + 0.1} for i in range(40)
    }
    return pd.DataFrame(data), targets


def test_many_groups_are_each_as_if_alone(monkeypatch):
    data, targets = many_groups()
    targets[7]["a"] = {"x": 0.5, "y": 0.5, "z": 0}
    alone, solve = [], groups.solve_part
    monkeypatch.setattr(groups, "solve_part", lambda *a: alone.append(a) or solve(*a))
    c = calibrate(targets, data, by="g")
    assert len(alone) == 1
    assert_allclose(c.weigh(data), c.weights, rtol=1e-7)
    assert_allclose(c.excluded, np.flatnonzero((data["g"] == 7) & (data["a"] == "z")))
    for i in (0, 7, 39):
        own = calibrate(targets[i], data[data["g"] == i])
        assert_allclose(c.population_weights[data["g"] == i], own.population_weights, rtol=1e-7)
    by = c.mean("weight", by="g")[39]
    assert by.standard_error == pytest.approx(own.mean("weight").standard_error, rel=0.01)
    with pytest.raises(InfeasibleError, match=r"In group 5.*target for t"):
        calibrate(targets | {5: targets[5] | {"t": 0.0}}, data, by="g")


def test_groups_with_their_own_kinds_of_target():
    long = pd.DataFrame(
        [["Spring", "sex", "f", 40], [None, "sex", "m", 60], ["autumn", "age", None, 50]],
        columns=["wave", "variable", "level", "value"],
    )
    c = calibrate(long, by="wave", population={"spring": 1000, "autumn": 3000})
    assert c.counts("sex", by="wave")["spring", "f"].estimate == pytest.approx(400)
    assert c.total("age", by="wave")["autumn"].estimate == pytest.approx(150_000)
    assert c.balance_table()["group"] == ["autumn", "spring", "spring"]
    r = pickle.loads(pickle.dumps(c)).replicates("jackknife", **DESIGN)
    assert r.counts("sex", by="wave")["spring", "f"].standard_error < 1e-5
    with pytest.raises(ValueError, match="no entry for the group 'autumn'"):
        calibrate({"spring": TARGETS}, by="wave")


@pytest.mark.parametrize("shared_hessian", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_each_bootstrap_replicate_is_calibrated_anew(shared_hessian, monkeypatch):
    data = pd.concat([PEOPLE] * 600, ignore_index=True) if shared_hessian else PEOPLE
    design = {"strata": "stratum"} if shared_hessian else DESIGN
    options = {"key": KEY, "count": 20, **design}
    priors = calibrate({}, data).replicates("bootstrap", **options).population_weights
    monkeypatch.setattr(recalibration, "weigh_rows", None)
    r = calibrate(data=data).replicates("bootstrap", **options)
    assert r.weights.shape == (len(data), 20)
    for i in (0, 19):
        own = maxent.calibrate(data, TARGETS, prior=priors[:, i]).population_weights
        assert_allclose(r.population_weights[:, i], own, rtol=1e-7)
    assert_allclose(pickle.loads(pickle.dumps(r)).mean("pay").covariance, r.mean("pay").covariance)


def test_the_bootstrap_is_unbiased_for_the_variance_of_a_total():
    c, design = calibrate({}), DESIGN | {"fpc": "districts"}
    r = c.replicates("bootstrap", key=KEY, count=5000, **design)
    exact = c.total("pay", **design).standard_error
    assert r.total("pay").standard_error == pytest.approx(exact, rel=0.03)


def test_what_a_design_cannot_support_is_named():
    rare = (PEOPLE["stratum"] == "b") & (PEOPLE["district"] == 2)
    data = PEOPLE.assign(kind=np.where(rare, "rare", "common"))
    c = calibrate({"kind": {"rare": 0.1, "common": 0.9}}, data)
    with pytest.raises(InfeasibleError, match=r"leaves out cluster 2 of stratum 'b'.*kind="):
        c.replicates("jackknife", **DESIGN)
    c = calibrate(data=data)
    r = c.replicates("jackknife", **DESIGN)
    for error, message, call in [
        (TypeError, "`cluster` has no meaning", lambda: r.mean("pay", cluster="district")),
        (TypeError, "centre=", lambda: c.replicates("brr", columns=["pay"], mse=True)),
        (
            ValueError,
            "with no target are: 'rare'",
            lambda: calibrate({"kind": {"common": 0.9, "x": 0.1}}, data),
        ),
        (TypeError, "Did you mean 'cluster'", lambda: c.mean("pay", clusters="district")),
        (TypeError, "`key` must be", lambda: c.replicates("bootstrap")),
        (
            ValueError,
            "from the main weight",
            lambda: c.replicates("brr", columns=np.ones((220, 4))),
        ),
        (ValueError, "between 0 and 1", lambda: c.quantile("pay", 50)),
        (ValueError, "needs finite `ratio_bounds`", lambda: calibrate(distance="logit")),
    ]:
        with pytest.raises(error, match=message):
            call()
    with pytest.warns(UserWarning, match="'rare' has no weight in replicate 6"):
        assert np.isnan(r.mean("pay", by="kind")["rare"].standard_error)
    with pytest.warns(UserWarning, match="too few rows beyond"):
        assert np.isnan(c.quantile("pay", 0.999).standard_error)


def test_estimates_follow_the_table_as_it_is_now():
    data = PEOPLE.copy()
    c = calibrate(data=data)
    before = c.mean("pay").estimate
    data["pay"], data["new"] = 100 * data["pay"], data["pay"]
    for each in (c, pickle.loads(pickle.dumps(c))):
        assert_allclose(each.mean(["pay", "new"]).estimate, [100 * before, before])
    data.sort_values("age", inplace=True, ignore_index=True)
    with pytest.raises(ValueError, match="changed in place"):
        c.mean("pay", where=data["age"] > 45)


@pytest.mark.parametrize("form", [np.array, list])
def test_a_dict_whose_columns_are_sorted_in_place_is_refused(form):
    data = {name: form(PEOPLE[name]) for name in ("sex", "pay", "weight")}
    c = calibrate({"sex": TARGETS["sex"]}, data)
    data["pay"][0] = 0
    assert c.mean("pay").estimate == pytest.approx(c.weights @ data["pay"])
    for column in data.values():
        column[:] = column[::-1]
    with pytest.raises(ValueError, match="changed in place"):
        c.mean("pay")


def test_a_sort_is_noticed_though_no_column_was_named():
    data = PEOPLE.assign(year=2020)
    c = maxent.calibrate(data, {}, prior=data["weight"])
    data["pay"] = 2 * data["pay"]
    assert c.mean("pay").estimate == pytest.approx(c.weights @ data["pay"])
    data[:] = data.sort_values("age").set_axis(data.index)
    with pytest.raises(ValueError, match="changed in place"):
        c.mean("pay")


def test_what_would_be_misread_is_refused():
    c, logs = calibrate(), np.log(PEOPLE[["age"]])
    with pytest.raises(TypeError, match="names of columns"):
        c.glm("normal", "pay", logs)
    with pytest.raises(TypeError, match="names of columns"):
        maxent.balance(PEOPLE, treatment="voted", covariates=logs)
    with pytest.raises(TypeError, match="without `kernel`"):
        maxent.balance(PEOPLE, treatment="voted", covariates=["age"], rank=5)
    by = c.mean("pay", by="region")
    with pytest.raises(IndexError, match="by position"):
        by.apply(lambda m: m[3] - m[1])
    assert np.mean(by).standard_error == pytest.approx(np.sqrt(by.covariance.mean()))
    multiples = 1 + 0.5 * np.sign(np.sin(np.outer(PEOPLE["household"], range(1, 13))))
    with pytest.raises(ValueError, match="multiply them"):
        c.replicates("brr", columns=multiples * PEOPLE["weight"].mean() / 2)


def test_a_level_may_be_spelt_like_a_column():
    data = PEOPLE.rename(columns={"weight": "w"})
    table = pd.crosstab(data["sex"], data["region"]) ** 2
    weights = maxent.calibrate(data, table).population_weights
    assert_allclose(pd.crosstab(data["sex"], data["region"], weights, aggfunc="sum"), table)


def test_a_regression_covers_with_few_heavy_clusters():
    rng, cluster, hits = np.random.default_rng(0), np.arange(150) // 5, []
    for _ in range(200):
        y = rng.normal(size=30)[cluster] + rng.normal(size=150)
        data = {"y": y, "g": cluster < 6, "w": np.exp(1.3 * rng.normal(size=30))[cluster]}
        with warnings.catch_warnings(action="ignore", category=maxent.WeightWarning):
            c = maxent.calibrate(data, {}, prior="w")
        hits.append(c.glm("normal", "y", ["g"], cluster=cluster).table()["p_value"][1] > 0.05)
    assert np.mean(hits) >= 0.92
    alone, mean = c.glm("normal", "y", [], cluster=cluster), c.mean("y", cluster=cluster)
    assert alone.table()["upper"][0] == pytest.approx(mean.interval()[1], rel=0.02)
