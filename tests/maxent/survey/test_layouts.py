"""Margins in the layouts, spellings and units that people bring them in."""

import datetime as dt
import io

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from examples import survey
from expfam_jax import maxent
from tests.maxent.reference import proportional_fitting

RNG = np.random.default_rng(0)


def people(n, women):
    sex = np.where(RNG.random(n) < women, "f", "m")
    return {"sex": sex, "band": RNG.integers(1, 4, n), "was": RNG.integers(1, 4, n)}


DATA, CENSUS = people(200, 0.6), people(1000, 0.45)
PD, PL, PA = pd.DataFrame(CENSUS), pl.DataFrame(CENSUS), pa.table(CENSUS)
LONG = pd.DataFrame(
    [(v, str(k), n) for v in ("sex", "band") for k, n in PD[v].value_counts().items()],
    columns=["variable", "level", "value"],
)


def raked(*names):
    codes = [np.unique(DATA[name], return_inverse=True)[1] for name in names]
    shares = [np.unique(CENSUS[name], return_counts=True)[1] / 1000 for name in names]
    return proportional_fitting(codes, shares, np.ones(200), sweeps=100)


def post_stratified(a, b):
    def share(rows, i):
        return np.mean((rows[a] == DATA[a][i]) & (rows[b] == DATA[b][i]))

    return [share(CENSUS, i) / share(DATA, i) / 200 for i in range(200)]


def csv(text):
    return pd.read_csv(io.StringIO(text))


COUNTS = {
    "pandas": lambda v: PD[v].value_counts(),
    "pandas shares": lambda v: PD[v].value_counts(normalize=True),
    "pandas of a frame": lambda v: PD.value_counts([v]),
    "pandas reset": lambda v: PD[v].value_counts().reset_index(),
    "pandas indexed": lambda v: PD[v].value_counts().to_frame(),
    "pandas size": lambda v: PD.groupby(v, as_index=False).size(),
    "polars": lambda v: PL[v].value_counts(),
    "polars shares": lambda v: PL[v].value_counts(normalize=True),
    "polars len": lambda v: PL.group_by(v).len(),
    "arrow groups": lambda v: PA.group_by(v).aggregate([([], "count_all")]),
}
UNNAMED = {
    "polars struct": lambda v: PL.select(pl.col(v).value_counts()),
    "arrow": lambda v: PA[v].value_counts(),
    "R": lambda v: PD[v].value_counts().reset_index().set_axis(["Var1", "Freq"], axis=1),
    "count first": lambda v: PL[v].value_counts().rename({v: "x"})["count", "x"],
    "filtered": lambda v: LONG[LONG["variable"] == v],
    "one row": lambda v: pl.DataFrame({str(k): [n] for k, n in PD[v].value_counts().items()}),
    "with a total": lambda v: PD[v].value_counts().to_dict() | {"Total": 1000},
    "within": lambda v: maxent.Within(PL[v].value_counts(), 0),
}


@pytest.mark.parametrize("form", COUNTS | UNNAMED)
def test_counts_of_each_library(form):
    margins = {v: (COUNTS | UNNAMED)[form](v) for v in ("sex", "band")}
    for targets in [margins, list(margins.values())][: 1 + (form in COUNTS)]:
        c = maxent.calibrate(DATA, targets)
        np.testing.assert_allclose(c.weights, raked("sex", "band"), rtol=1e-8)
        assert c.population == (None if "shares" in form else 1000)


@pytest.mark.parametrize(
    "targets",
    [
        LONG,
        pl.DataFrame(LONG.to_dict("list")),
        pa.table(LONG.to_dict("list")),
        pa.record_batch(LONG.to_dict("list")),
        LONG.to_dict("list"),
        LONG.astype(str).to_dict("records"),
        LONG.set_index(["variable", "level"])["value"],
        LONG[["value", "level", "variable"]].set_axis(list("abc"), axis=1),
        LONG.set_axis(["name", "value", "n"], axis=1),
        LONG.assign(variable=["Sex ", None, "BAND", "", None], note="census", empty=None),
        LONG.assign(level=" " + LONG["level"].str.upper()).reindex([0, 9, 2, 1, 3, 4]),
    ],
)
def test_a_long_table(targets):
    c = maxent.calibrate(DATA, targets)
    np.testing.assert_allclose(c.population_weights, 1000 * raked("sex", "band"), rtol=1e-8)


def test_a_long_table_with_a_mean_and_percent_signs():
    c = maxent.calibrate(DATA, csv("variable,level,value\nsex,f,40%\nsex,m,60 %\nband,,2.1"))
    np.testing.assert_allclose(c.weights @ np.c_[DATA["sex"] == "f", DATA["band"]], [0.4, 2.1])


@pytest.mark.parametrize(("a", "b"), [("sex", "band"), ("band", "was")])
@pytest.mark.parametrize(
    "form",
    [
        lambda a, b: pd.crosstab(PD[a], PD[b]),
        lambda a, b: pd.crosstab(PD[a], PD[b], margins=True),
        lambda a, b: pd.crosstab(PD[a], PD[b], normalize=True),
        lambda a, b: csv(pd.crosstab(PD[a], PD[b]).to_csv()),
        lambda a, b: PD.value_counts([a, b]),
        lambda a, b: PD.value_counts([a, b]).reset_index(),
        lambda a, b: PL.group_by(a, b).len(),
        lambda a, b: PL.group_by(a, b).len().pivot(b, index=a),
    ],
)
def test_a_cross_tabulation_either_way_round(form, a, b):
    expected = post_stratified(a, b)
    for margin in (form(a, b), form(b, a)):
        c = maxent.calibrate(DATA, {(a, b): margin})
        np.testing.assert_allclose(c.weights, expected, rtol=1e-8)


def test_a_cross_tabulation_that_names_its_columns_or_whose_levels_do():
    table, expected = pd.crosstab(PD["band"], PD["sex"]), post_stratified("sex", "band")
    bare = table.rename_axis(index=None, columns=None)
    for targets in (table, {("sex", "band"): bare}, {("sex", "band"): bare.to_dict()}):
        np.testing.assert_allclose(maxent.calibrate(DATA, targets).weights, expected, rtol=1e-8)


@pytest.mark.parametrize(
    ("column", "levels"),
    [
        (["F", "f ", "M"], ["f", " m"]),
        ([1, 1, 2], ["01", "2.0"]),
        (["1", " 1", "2"], [1, 2.0]),
        ([True, True, False], ["TRUE", "false"]),
        (["a", "a", "A"], ["a", "A"]),
        ([dt.date(2020, 1, d) for d in (1, 1, 2)], ["2020-01-01", pd.Timestamp("2020-01-02")]),
    ],
)
def test_levels_match_across_type_case_and_padding(column, levels):
    c = maxent.calibrate({"x": column}, {"x": dict(zip(levels, [0.2, 0.8], strict=True))})
    np.testing.assert_allclose(c.weights, [0.1, 0.1, 0.8], rtol=1e-8)
    np.testing.assert_allclose(c.weigh({"x": column[1:]}), [0.1, 0.8], rtol=1e-8)


@pytest.mark.parametrize("third", [33.3, 33, 0.333, 0.33, np.float32(1 / 3), 400])
@pytest.mark.parametrize("whole", [1, 100])
def test_mixed_units_and_rounded_totals(third, whole):
    sex = {"f": 0.4 * whole, "m": 0.6 * whole}
    c = maxent.calibrate(DATA, {"band": dict.fromkeys([1, 2, 3], third), "sex": sex})
    codes, shares = [DATA["band"] - 1, (DATA["sex"] == "m") * 1], [np.ones(3) / 3, np.r_[0.4, 0.6]]
    expected = proportional_fitting(codes, shares, np.ones(200), sweeps=100)
    np.testing.assert_allclose(c.weights, expected, rtol=1e-8)
    assert c.population == (1200 if third == 400 else None)


def test_wrapped_targets_go_by_name():
    means = pd.Series({"was": 2.2, "band": 1.8})
    data = {name: DATA[name] for name in ("band", "was")}
    for targets in (maxent.Within(means, 0), maxent.Interval(means, means[::-1])):
        weights = maxent.calibrate(data, targets).weights
        np.testing.assert_allclose(weights @ np.c_[data["band"], data["was"]], [1.8, 2.2])


WITHIN = pd.crosstab(PD["band"], PD["sex"], normalize="index")
SQUARE = pd.crosstab(PD["band"], PD["was"]).rename_axis(index=None, columns=None)


@pytest.mark.parametrize(
    ("targets", "message"),
    [
        ({("sex", "band"): WITHIN}, "1 within each level of 'band'"),
        ({("band", "sex"): (100 * WITHIN).round(1)}, "100 within each level of 'band'"),
        ({("band", "was"): SQUARE}, "same levels. Name its index"),
        ({"sex": {"F": 0.2, "f ": 0.3, "m": 0.5}}, "'f', which could be any of 'F', 'f '"),
        ({"sex": {"F": 0.2, "f": 0.3, "m": 0.5}}, "no row has: 'F'. It also has 'f'"),
        ({"sex": {"f": 0.5, "m": 0.4}}, "adds up to 0.9.*rounding cannot"),
        ({"sex": {"f": 0.9, "m": 0.8}}, "adds up to 1.7"),
        ({"sex": {"f": 50, "m": 40}}, "adds up to 90"),
        ({"sex": {"f": 500, "m": 400, "Total": 1000}}, "not the sum of the other levels, 900"),
        ({"sex": {"f": 500, "m": 400}, "band": PD["band"].value_counts()}, "same total"),
        ({"sex": {"f": "1,200", "m": "900"}}, "'1,200'.*decimal comma"),
        ({"sex": pl.Series("sex", ["f", "m", None]).value_counts()}, "missing level"),
        ({"sex": csv("sex,count,percent\nf,4,40\nm,6,60")}, "just one column"),
        (csv("variable;level;value\nsex;f;1"), "separator"),
        (csv("variable,level,value\nsex,f,1\nsex,m,"), r"\['m'\]`.*missing"),
        (csv("variable,level,value\nsex,f,1\nbnad,1,1"), "Did you mean 'band'"),
        (pd.concat([LONG, LONG[:1]]), "more than once"),
        (PD.assign(pay=1.0), "'pay', which `data` lacks"),
        (csv("sex,w\nf,400\nm,600"), "could be rows.*or a margin"),
    ],
)
def test_what_is_ambiguous_or_off_is_named(targets, message):
    with pytest.raises(ValueError, match=message):
        maxent.calibrate(DATA | {"w": np.ones(200)}, targets, prior="w")


def test_equal_groups_are_counts_once_the_population_says_so():
    cells = {(s, b): n for s, n in (("f", 40), ("m", 60)) for b in (1, 2, 3)}
    c = maxent.calibrate(DATA, {("sex", "band"): cells}, population=300)
    np.testing.assert_allclose(c.population_weights @ (DATA["sex"] == "f"), 120)


def test_the_example_rakes_its_files():
    sample = pd.read_csv(survey.DATA / "sample.csv")
    codes = [sample[name].factorize(sort=True)[0] for name in ("region", "sex", "age_band")]
    shares = [np.r_[12, 21, 15] / 48, np.r_[0.52, 0.48], np.ones(3) / 3]
    expected = proportional_fitting(codes, shares, sample["weight"].to_numpy(), sweeps=100)
    np.testing.assert_allclose(survey.main().population_weights, 48_000 * expected, rtol=1e-8)
