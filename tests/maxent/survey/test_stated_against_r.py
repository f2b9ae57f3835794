"""Surveys with a stated design, and joint tests, against what `reference/stated.R` stored."""

import functools
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from examples import health
from expfam_jax import maxent, models
from tests.maxent.survey.test_against_r import COLUMNS, DESIGN, PEOPLE, STRATA, TARGETS

R = json.loads((Path(__file__).with_name("reference") / "stated.json").read_text())
NAMES = {"estimate": "estimate", "error": "standard_error", "lower": "lower", "upper": "upper"}
NAMES |= {"p": "p_value", "effect": "design_effect", "freedom": "degrees_of_freedom"}
SPLINE = "voted ~ bs(age, df=4) + region"
each_kind = pytest.mark.parametrize("kind", ["finite", "replaced", "raked", "fay"])


@functools.cache
def survey(kind):
    if kind == "raked":
        return survey("finite").calibrate(TARGETS)
    fay = {"replicates": COLUMNS, "method": "brr", "fay": 0.5}
    design = {"finite": DESIGN, "replaced": STRATA, "fay": fay}[kind]
    return maxent.survey(PEOPLE, weights="weight", **design)


def agrees(result, name):
    table = result if isinstance(result, dict) else result.table(method="wald")
    for key, wanted in R[name].items():
        wanted = np.broadcast_to(wanted, len(table["estimate"]))
        assert_allclose(table[NAMES[key]], wanted, rtol=1e-6, err_msg=f"{name}: {key}")


def same_test(test, name):
    found = {"statistic": test.statistic, "freedom": test.degrees_of_freedom, "p": test.p_value}
    for key, wanted in R[name].items():
        assert_allclose(found[key], wanted, rtol=1e-6, err_msg=f"{name}: {key}")


@each_kind
def test_the_published_table(kind):
    s = survey(kind)
    agrees(s.mean("pay"), f"{kind} mean")
    agrees(s.total("pay"), f"{kind} total")
    agrees(s.proportions("party"), f"{kind} shares")
    if kind != "raked":
        old = s.mean("pay", where=PEOPLE["age"] > 70)
        agrees(old, f"{kind} domain")
        assert old.n == np.sum(PEOPLE["age"] > 70)


@each_kind
def test_independence(kind):
    s = survey(kind)
    same_test(s.test("party", "tenure"), f"{kind} independence")
    same_test(s.test("party", "sex", where=PEOPLE["age"] > 30), f"{kind} independence in a domain")


@each_kind
def test_a_spline_and_its_tests(kind):
    s = survey(kind)
    fit = s.glm("bernoulli", SPLINE)
    agrees(fit, f"{kind} spline")
    same_test(fit.test("region", method="wald"), f"{kind} term")
    same_test(fit.test(["region", "bs(age, df=4)"], method="wald"), f"{kind} terms")
    if kind != "fay":  # for which R linearises
        same_test(fit.compare(s.glm("bernoulli", "voted ~ age + region")), f"{kind} nested")


@each_kind
def test_links_exposures_and_interactions(kind):
    s, crossed = survey(kind), {"interactions": [("age", "sex")]}
    agrees(s.glm("bernoulli", "voted", ["age", "sex"], link="probit", **crossed), f"{kind} probit")
    agrees(s.glm("poisson", "visits ~ age", exposure="hours"), f"{kind} rate")
    agrees(s.glm("gamma", "pay", ["hours", "sex"], link="log"), f"{kind} gamma")


def test_woodruffs_interval():
    found = survey("finite").quantile("pay", 0.5).interval(method="wald")
    assert_allclose(found, R["median"]["lower"] + R["median"]["upper"])


def test_a_files_replicates_are_calibrated_too():
    agrees(survey("fay").calibrate(TARGETS).mean("pay"), "raked fay")


def test_weights_follow_from_fpc():
    agrees(maxent.survey(PEOPLE, **DESIGN).total("pay"), "from fpc")


@pytest.mark.parametrize("kind", ["finite", "raked"])
def test_trimming(kind):
    agrees(survey(kind).trim(upper=35).mean(["pay", "hours"]), f"{kind} trimmed")


def test_joint_tests_of_ordinary_fits():
    formula = "visits ~ ns(age, df=3) + region"
    fit = models.glm("poisson", PEOPLE, formula)
    same_test(models.glm("poisson", PEOPLE, "visits ~ age").compare(fit), "poisson nested")
    same_test(fit.test("region"), "poisson term")
    clustered = models.glm("poisson", PEOPLE, formula, cluster="household")
    found = clustered.test("region", method="wald").statistic
    assert_allclose(found, R["clustered term"]["statistic"], rtol=1e-6)
    fit, smaller = (
        models.glm("gamma", PEOPLE, f, link="log") for f in ("pay ~ hours * party", "pay ~ hours")
    )
    same_test(fit.compare(smaller), "gamma nested")
    same_test(fit.test("hours:party"), "gamma term")


def test_the_health_example(capsys):
    shares, independence, spline, ratios, term = health.main().values()
    table = pd.DataFrame(shares).set_index("race")
    assert_allclose(table.to_numpy().ravel(), R["health shares"]["table"], rtol=1e-6)
    same_test(independence, "health independence")
    agrees(spline, "health spline")
    for ours, theirs in {"odds_ratio": "estimate", "lower": "lower", "upper": "upper"}.items():
        assert_allclose(ratios[ours], np.exp(R["health spline"][theirs][1:]), rtol=1e-6)
    same_test(term, "health term")
    assert "62 clusters in 31 strata" in capsys.readouterr().out
