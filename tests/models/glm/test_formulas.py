"""Formulas, against R's fits in reference/formulas.json and against columns made by hand."""

import json
import pickle
import subprocess
import sys
import tracemalloc
import warnings
from pathlib import Path

import formulaic
import jax
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose

from expfam_jax import models
from expfam_jax._glm.problem import Problem
from expfam_jax._tables.formula import columns_used
from expfam_jax._tables.tables import Table

R = json.loads((Path(__file__).parent / "reference" / "formulas.json").read_text())
TABLE, NEW = pd.DataFrame(R["table"]), pd.DataFrame(R["new"]).drop(columns="claims")
SPLINE = "claims ~ bs(age, df=5) + C(region) * power"


def fitted(formula, table=TABLE, **options):
    return models.glm("poisson", table, formula, **options)


def columns(formula, table=TABLE, **options):
    return Problem("poisson", table, formula, {}, **options).predictors


@pytest.mark.parametrize("terms", R["fits"])
def test_a_fit_and_its_predictions_are_those_of_r(terms):
    fit, theirs = fitted(f"claims ~ {terms}", tolerance=1e-12), R["fits"][terms]
    table = fit.table()
    assert_allclose(table["estimate"], theirs["coefficients"], rtol=1e-9, atol=1e-10)
    assert_allclose(table["standard_error"], theirs["errors"], rtol=1e-8)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "A spline is extrapolated")
        assert_allclose(pickle.loads(pickle.dumps(fit)).predict(NEW), theirs["predicted"], 1e-8)


@pytest.mark.quick
@pytest.mark.parametrize(
    "terms",
    [
        "cr(age, df=4)",
        "cs(age, df=4, constraints='center') - 1",
        "cr(age, knots=[30, 50]):region",
        "bs(age, df=4) * region",
        "region:C(zone)",
        "power + power:region:C(zone) + age:power",
        "(age + region)**2 + C(zone) %in% region",
    ],
)
def test_columns_have_full_rank_and_the_span_of_formulaics(terms):
    problem = Problem("poisson", TABLE, f"claims ~ {terms}", {})
    ours = problem.predictors.array(problem.intercept)
    ours = np.c_[np.ones((len(ours), int(problem.intercept))), ours]
    theirs = np.asarray(formulaic.model_matrix(terms, TABLE.astype({"region": "category"})), float)
    ranks = [np.linalg.matrix_rank(m, 1e-8) for m in (ours, theirs, np.c_[ours, theirs])]
    assert ranks == [ours.shape[1]] * 3


@pytest.mark.quick
def test_coefficients_and_terms_have_names():
    x = columns("claims ~ ns(age,df = 2) + C(region, Treatment('west')) * power")
    assert x.labels(True) == (
        *("ns(age, df=2)[1]", "ns(age, df=2)[2]", "region=East", "region=North", "power"),
        *("region=East*power", "region=North*power"),
    )
    assert x.variables == {"age": None, "region": ("West", "East", "North"), "power": None}
    for name in "age", "ns( age, df=2 )":
        assert x.group(name, True) == [0, 1]
    for name in "power:region", "C(region) * power", 'power:C(region,Treatment("west"))':
        assert x.group(name, True) == [5, 6]
    with pytest.raises(ValueError, match=r"no term 'powr'.*Did you mean 'power'"):
        x.group("powr", True)
    with pytest.raises(ValueError, match="could be any of"):
        columns("claims ~ log(age) + sqrt(age)").group("age", True)
    plain = columns("claims", predictors=["region", "age"], interactions=[("age", "region")])
    assert plain.group("C(region)", True) == [0, 1]
    assert plain.group("region:age", True) == [3, 4]


@pytest.mark.parametrize("kind", [pl.DataFrame, pa.table, dict])
def test_any_table_gives_the_same_columns(kind):
    ours = columns(SPLINE, kind(R["table"]))
    assert_allclose(ours.array(True), columns(SPLINE).array(True))


def test_a_pickle_predicts_in_a_process_without_formulaic():
    fit = fitted(SPLINE)
    assert hash(jax.tree.structure(fit)) == hash(jax.tree.structure(fitted(SPLINE)))
    rows = {name: values[:3] for name, values in R["table"].items()}
    script = (
        "import pickle, sys; sys.modules['formulaic'] = None;"
        "fit, rows = pickle.load(sys.stdin.buffer); print(fit.predict(rows).tolist())"
    )
    done = subprocess.run(
        [sys.executable, "-c", script], input=pickle.dumps((fit, rows)), capture_output=True,
        check=True, cwd=Path(__file__).parents[3],
    )  # fmt: skip
    assert_allclose(json.loads(done.stdout), fit.predict(TABLE)[:3], 1e-12)


def test_without_formulaic_the_error_says_how_to_install_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "formulaic.errors", None)
    with pytest.raises(ImportError, match="pip install formulaic"):
        fitted(SPLINE)


def test_new_rows_are_checked():
    x = columns("claims ~ bs(age, df=4) + log(years) + I(region == 'West') + C(zone)")
    with pytest.warns(UserWarning, match=r"extrapolated.*row 0, where column 'age' is 15"):
        x.at(NEW, {})
    for change, message in [
        ({"region": "west"}, "'region'.*did not see: 'west'.*row 0"),
        ({"zone": 4}, "'zone'.*did not see: 4"),
        ({"years": [1, 1, 0, 1, 1, 1]}, "row 2, where column 'years' is 0"),
        ({"age": np.nan}, "'age' of `x` is missing"),
    ]:
        with pytest.raises(ValueError, match=message):
            x.at(NEW.assign(**change), {}, quiet=True)
    with pytest.raises(TypeError, match="must be a table"):
        x.at(np.ones((2, 8)), {})
    gappy = TABLE[(TABLE.region != "West") | (TABLE.zone != 20)]
    with pytest.raises(ValueError, match=r"did not see: \('West', 20\)"):
        columns("claims ~ region * C(zone)", gappy).at(TABLE, {})


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("claims ~ . - agee", "no column 'agee'. Did you mean 'age'"),
        ("claims ~ I(age * TABLE)", "no column 'TABLE'.*sees only columns"),
        ("claims ~ print(age)", "no function `print`"),
        ("claims ~ I(age[0])", r"cannot hold age\[0\]"),
        ("claims ~ sqrt(age, years)", "takes one argument"),
        ("claims ~ log(miles)", r"log\(miles\).*row \d+, where column 'miles' is 0"),
        ("claims ~ I(log(power) > 0)", "undefined in row"),
        ("claims ~ log(region)", "'region' of `x` must hold numbers"),
        ("claims ~ I(age > 40 & power < 1)", "in parentheses"),
        ("claims ~ I(region == 'Wst')", "Did you mean 'West'"),
        ("claims ~ C(region, Treatment(1))", "No row has the level 1"),
        ("claims ~ C(region, levels=['East', 'West'])", "lacks 'North'"),
        ("claims ~ C(region, contr.sum)", "Only treatment contrasts"),
        ("claims ~ C(region, Sum)", "Only treatment contrasts"),
        ("claims ~ region + C(region)", "twice"),
        ("claims ~ I(age > 0)", "True in every row"),
        ("claims ~ bs(age, df=2)", "at least 3"),
        ("claims ~ bs(age, df=1000000)", "at most 1000"),
        ("claims ~ bs(age, knots=[5])", "between the bounds"),
        ("claims ~ bs(age, dof=4)", "dof"),
        ("claims ~ poly(zone, 3)", "3 distinct values"),
        ("claims ~ I(2 * bs(age))", "must stand alone"),
        ("claims ~ power:offset(years)", "offset cannot be in an interaction"),
        ("claims ~ 2:age", "constant"),
        ("claims ~ claims + age", "both sides"),
        ("claims ~ age + (1 | region)", "no random effects"),
        ("claims ~ age +", "cannot be read"),
        ("claims ~ log(age", "cannot be read"),
        ("~ age", "response ~ terms"),
        ("region ~ age", r"I\(region == 'West'\)"),
        ("cbind(claims, zone) ~ age", "total_count"),
    ],
)
def test_a_faulty_formula_is_refused(formula, message):
    with pytest.raises((ValueError, TypeError), match=message):
        columns(formula)


def test_conflicting_options_are_refused():
    for y, options, message in [
        (SPLINE, {"predictors": ["age"]}, "leave out `predictors`"),
        (SPLINE, {"interactions": [("age", "power")]}, "leave out `interactions`"),
        ("claims ~ 1 + age", {"intercept": False}, "asks for an intercept"),
        ("claims", {"predictors": ["age", "claims"]}, "has the response"),
        ("claims", {"predictors": ["agee"]}, "Did you mean 'age'"),
    ]:
        with pytest.raises(ValueError, match=message):
            fitted(y, **options)
    for y, options in (SPLINE, {}), (np.ones(3), {"predictors": [0]}):
        with pytest.raises(TypeError, match="must be a table"):
            fitted(y, np.ones((3, 2)), **options)
    assert len(fitted("claims ~ region", intercept=False).terms) == 3


def test_names_and_levels_are_never_evaluated():
    names = ["1/0", "log(age)", "a`b", "x ~ y", "v0", ".", "1", "C", "I", "log", "np", "class", 7]
    numbers = np.random.default_rng(0).uniform(1, 2, (len(names), len(TABLE)))
    table = dict(zip(names, numbers, strict=True))
    levels = np.resize(["1/0", "a) + (b", "`~'"], len(TABLE))
    table |= {"age": TABLE.age, "my group": levels, "claims": TABLE.claims}
    ours, plain = columns("claims ~ .", table), columns("claims", table)
    assert ours.labels(True) == tuple(map(str, plain.labels(True)))
    assert_allclose(ours.array(True), plain.array(True))
    x = columns(
        "claims ~ log(log) + np.log(np) + I(I * C) + `log(age)` + log(age) + sqrt(class) + `.`"
        " + I(`1/0` + Q('x ~ y') + `7`) + C(`my group`, Treatment('a) + (b'))",
        table,
    )
    wanted = [np.log(table["log"]), np.log(table["np"]), table["I"] * table["C"], table["log(age)"]]
    wanted += [np.log(TABLE.age), np.sqrt(table["class"]), table["."]]
    wanted += [table["1/0"] + table["x ~ y"] + table[7], levels == "1/0", levels == "`~'"]
    assert_allclose(x.array(True), np.transpose(wanted))
    assert columns("x ~ y", table | {"x ~ y": TABLE.claims}, predictors="age").formula is None


def test_a_response_is_transformed_for_residuals_too():
    fit = models.glm("normal", TABLE, "log(years) ~ power")
    slope, intercept = np.polyfit(TABLE.power, np.log(TABLE.years), 1)
    wanted = np.log(TABLE.years) - intercept - slope * TABLE.power
    for y in "years", "log(years)", np.log(TABLE.years.to_numpy()):
        assert_allclose(fit.residuals(TABLE, y, "response"), wanted, atol=1e-12)
    with pytest.raises(ValueError, match="Pass y='years'"):
        fit.residuals(TABLE, TABLE.years)
    share = models.glm("bernoulli", TABLE, 'I(region == "West") ~ 1').predict(NEW)
    assert_allclose(share, np.mean(TABLE.region == "West"))


def test_options_name_columns_which_a_dot_leaves_out():
    options = {"exposure": "years", "weights": "miles", "weight_kind": "sampling"}
    ours = fitted("claims ~ . - urban - zone", **options)
    chosen = fitted("claims", predictors=["age", "power", "region"], **options)
    assert ours.terms == chosen.terms
    assert_allclose(ours.standard_errors, chosen.standard_errors)
    used = columns_used("log(claims) ~ ns(age, 2) + . - zone", Table(TABLE, "x"), ["miles"])
    assert used == ["claims", "age", "power", "years", "region", "urban"]


def test_a_path_takes_a_formula_or_predictors():
    by_hand = models.glm_path("poisson", TABLE[["power", "region", "claims"]], "claims", alphas=3)
    for y, chosen in ("claims ~ power + region", None), ("claims", ["power", "region"]):
        path = models.glm_path("poisson", TABLE, y, predictors=chosen, alphas=3)
        assert_allclose(path.coefficients, by_hand.coefficients)


def test_integers_do_not_overflow_and_plain_columns_are_not_copied():
    table = {"n": np.arange(100, 120, dtype=np.int8), "x": np.arange(20.0), "y": np.ones(20)}
    x = columns("y ~ x + I(n * n) + I(x - mean(x))", table)
    assert np.shares_memory(x.values.columns[0], table["x"])
    assert_allclose(x.array(True)[:, 1], np.arange(100, 120) ** 2)
    assert_allclose(x.at({"n": [1], "x": [0.0]}, {}).array(True), [[0, 1, -9.5]])


def test_a_factor_of_many_levels_is_absorbed():
    rng, firm = np.random.default_rng(0), np.arange(30_000) % 10_000
    x, y = rng.normal(size=(2, len(firm)))
    table = {"firm": firm, "x": x, "y": y}
    formula = "y ~ C(firm, Treatment(5)) + x"
    models.glm("normal", table, formula)
    tracemalloc.start()
    fit = models.glm("normal", table, formula)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 50e6 and fit.covariance is None
    means = [np.bincount(firm, column) / 3 for column in (x, y)]
    slope = np.polyfit(x - means[0][firm], y - means[1][firm], 1)[0]
    effects = means[1] - slope * means[0]
    assert_allclose(fit.coefficients, [*np.delete(effects - effects[5], 5), slope], atol=1e-6)
