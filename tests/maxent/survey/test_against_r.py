"""Estimates and standard errors against those of R's survey, which `reference/figures.R` stored."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from examples import schools
from expfam_jax import maxent
from tests import shared

HERE = Path(__file__).with_name("reference")
R = json.loads((HERE / "figures.json").read_text())
PEOPLE = pd.read_csv(HERE / "people.csv")
SEXES = {"sex": {"f": 3100, "m": 2900}}
TARGETS = SEXES | {"region": {"N": 2100, "S": 2100, "W": 1800}, "age": 47}
STRATA = {"cluster": "district", "strata": "stratum"}
DESIGN = STRATA | {"fpc": "districts"}
STAGES = {"cluster": ["district", "household"], "strata": "stratum"}
COLUMNS = PEOPLE[["weight"]].to_numpy() * (
    1 + 0.5 * np.sign(np.sin(np.outer(PEOPLE["household"], range(1, 13))))
)


def calibrate(targets=TARGETS, prior="weight", **options):
    return maxent.calibrate(PEOPLE, targets, prior=prior, **options)


def agrees(result, name):
    table = result.table()
    assert_allclose(table["estimate"], R[name]["estimate"], rtol=1e-6, err_msg=name)
    assert_allclose(table["standard_error"], R[name]["error"], rtol=1e-6, err_msg=name)


def jackknife(c):
    return c.replicates("jackknife", **DESIGN), {}


CASES = {
    "raked": lambda: (calibrate(), DESIGN),
    "plain": lambda: (calibrate({}), DESIGN),
    "linear": lambda: (calibrate(distance="linear"), DESIGN),
    "truncated": lambda: (calibrate(distance="linear", ratio_bounds=(0.7, 1.6)), DESIGN),
    "logit": lambda: (calibrate(distance="logit", ratio_bounds=(0.5, 2)), DESIGN),
    "two stages": lambda: (calibrate(), STAGES | {"fpc": ["districts", "households"]}),
    "household": lambda: (calibrate(household="household"), STAGES),
    "jackknife": lambda: jackknife(calibrate()),
    "plain jackknife": lambda: jackknife(calibrate({})),
    "logit jackknife": lambda: jackknife(calibrate(distance="logit", ratio_bounds=(0.2, 3))),
    "no prior": lambda: (calibrate({}, None), DESIGN),
    "no prior, raked": lambda: (calibrate(prior=None), DESIGN),
    "no prior, two stages": lambda: (
        calibrate({}, None),
        STAGES | {"fpc": ["districts", "households"]},
    ),
    "no prior, jackknife": lambda: jackknife(calibrate(prior=None)),
    "fay": lambda: (calibrate().replicates("brr", columns=COLUMNS, fay=0.5), {}),
    "successive": lambda: (calibrate({}).replicates("successive-difference", columns=COLUMNS), {}),
}


@pytest.mark.parametrize("case", CASES)
def test_estimates(case):
    c, design = CASES[case]()
    by = c.mean("pay", by="sex", **design)
    found = {
        "means": c.mean(["pay", "hours"], **design),
        "total": c.total("pay", **design),
        "proportions": c.proportions("party", **design),
        "counts": c.counts("party", **design),
        "ratio": c.ratio("pay", "hours", **design),
        "quantiles": c.quantile("pay", [0.25, 0.5], **design),
        "omitted": c.mean("savings", missing="omit", **design),
        "where": c.mean("pay", where=PEOPLE["age"] > 40, **design),
        "by": by,
        "difference": by["f"] - by["m"],
        "log ratio": np.log(by["f"] / by["m"]),
    }
    for name, result in found.items():
        agrees(result, f"{case} {name}")


@pytest.mark.parametrize(
    "case",
    [pytest.param(c, marks=[pytest.mark.slow] * (c not in ("raked", "fay"))) for c in CASES],
)
def test_regressions(case):
    c, design = CASES[case]()
    agrees(c.glm("bernoulli", "voted", ["age", "region"], **design), f"{case} logistic")
    agrees(c.glm("poisson", "visits", ["age", "sex"], **design), f"{case} poisson")
    omitted = c.glm("normal", "savings", ["hours", "party"], missing="omit", **design)
    agrees(omitted, f"{case} normal")


def test_strata_at_each_stage():
    design = {"strata": ["stratum", "block"], "fpc": ["districts", PEOPLE["households"] / 2 + 3]}
    agrees(calibrate({}).total("pay", **STAGES | design), "staged strata")


@pytest.mark.parametrize("choice", ["certainty", "adjust", "average"])
def test_a_stratum_with_one_unit(choice):
    alone = (PEOPLE["stratum"] == "a") & (PEOPLE["district"] == 1)
    design = {"cluster": "district", "strata": PEOPLE["stratum"].mask(alone, "alone")}
    agrees(calibrate({}).total("pay", lonely=choice, **design), f"lonely {choice}")
    with pytest.raises(ValueError, match=r"Stratum 'alone' has only one cluster.*lonely="):
        calibrate({}).total("pay", **design)


@pytest.mark.parametrize("choice", ["certainty", "adjust", "average"])
def test_domains_beside_a_stratum_with_one_unit(choice):
    alone = (PEOPLE["stratum"] == "a") & (PEOPLE["district"] == 1)
    zone = np.select([PEOPLE["stratum"] == "a", PEOPLE["age"] > 40], ["near", "old"], "young")
    design = {"cluster": "district", "strata": PEOPLE["stratum"].mask(alone, "alone")}
    design |= {"lonely": choice}
    stages = design | {"cluster": STAGES["cluster"], "fpc": ["districts", "households"]}
    c = calibrate({})
    found = {
        "totals": c.total("pay", by=zone, **design),
        "means": c.mean("pay", by=zone, **design),
        "counts": c.counts("party", where=zone == "near", **design),
        "normal": c.glm("normal", "pay", ["hours"], where=zone == "near", **design),
        "raked": calibrate().total("pay", by=zone, **design),
        "stages": c.total("pay", by=zone, **stages),
    }
    for name, result in found.items():
        agrees(result, f"lonely {choice} {name}")


def test_waves():
    targets = {"autumn": {"sex": {"f": 1600, "m": 1400}}, "spring": {"sex": {"f": 1300, "m": 1500}}}
    c = calibrate(targets, by="wave")
    agrees(c.mean("pay", by="wave", **DESIGN), "waves")
    agrees(c.total("pay", **DESIGN), "waves total")


def test_households_and_persons():
    homes = {"tenure": {"own": 1300, "rent": 1100}}
    c = calibrate(SEXES, household="household", household_targets=homes)
    agrees(c.mean("pay", **STAGES), "households and persons")


def test_the_schools_example():
    table = schools.main(shared.path("data/apiclus1.csv"), shared.path("data/apipop.csv"))
    figures = [value for name, value in R.items() if name.startswith("schools")]
    for ours, theirs in (("estimate", "estimate"), ("standard_error", "error")):
        assert_allclose(table[ours], np.concatenate([f[theirs] for f in figures]), rtol=1e-6)
