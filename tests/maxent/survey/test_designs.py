"""What a design or a set of replicate weights implies, and what it leaves unsaid."""

import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import scipy.linalg
from numpy.testing import assert_allclose

from expfam_jax import maxent

PEOPLE = pd.read_csv(Path(__file__).with_name("reference") / "people.csv")
DESIGN = {"cluster": "district", "strata": "stratum"}
TARGETS = {"sex": {"f": 0.5, "m": 0.5}, "age": 47}
DRAWN = PEOPLE.groupby("stratum")["district"].transform("nunique")
IMPLIED = PEOPLE["districts"] / DRAWN


def assert_same(a, b):
    assert_allclose([a.estimate, a.standard_error], [b.estimate, b.standard_error], rtol=1e-7)


@pytest.mark.parametrize(
    ("targets", "options"),
    [
        (TARGETS, {}),
        (TARGETS, {"population": 1e4, "distance": "linear"}),
        (TARGETS, {"household": "household"}),
        ({"savings": 11}, {"missing": "omit"}),
        (dict.fromkeys(["autumn", "spring"], TARGETS), {"by": "wave"}),
    ],
)
@pytest.mark.parametrize("fpc", ["districts", 1 / IMPLIED], ids=["sizes", "fractions"])
def test_without_a_prior_the_fpc_gives_it(targets, options, fpc):
    c = maxent.calibrate(PEOPLE, targets, **options)
    before, design = c.mean("pay").estimate, DESIGN | {"fpc": fpc}
    wanted = maxent.calibrate(PEOPLE, targets, prior=IMPLIED, **options)
    assert_same(c.total("pay", **design), wanted.total("pay", **design))
    mean = pickle.loads(pickle.dumps(c)).mean("pay", **design)
    assert_same(mean, wanted.mean("pay", **design))
    assert_same(mean / c.mean("hours", **design), wanted.ratio("pay", "hours", **design))
    assert c.mean("pay").estimate == before


def test_what_the_fpc_cannot_give():
    design = DESIGN | {"fpc": "districts"}
    with pytest.raises(ValueError, match="as `prior`"):
        maxent.calibrate(PEOPLE, TARGETS, ratio_bounds=(0.2, 5)).mean("pay", **design)
    with pytest.raises(ValueError, match="size of the population"):
        maxent.calibrate(PEOPLE, {}).total("pay", **design | {"cluster": ["district", "household"]})
    b = maxent.balance(PEOPLE, treatment="voted", covariates=["age"])
    d = maxent.balance_dose(PEOPLE, treatment="hours", covariates=["age"])
    for estimate in (b.effect, d.curve):
        with pytest.raises(ValueError, match="no `prior`"):
            estimate("pay", **design)
    by_arm = b.effect("pay", strata="voted", fpc=1000 + 5000 * PEOPLE["voted"])
    assert by_arm.estimate == b.effect("pay").estimate


def test_a_lonely_stratum_borrows_only_within_its_domain():
    table = {"s": list("aaabbbc"), "y": [1, 4, 7, 2, 3, 10, 5], "w": [10] * 7}
    c, design = maxent.calibrate(table, {}, prior="w"), {"strata": "s", "lonely": "average"}
    with pytest.warns(UserWarning, match="only on strata with a single row, such as 'c'"):
        errors = c.total("y", by="s", **design).standard_error
    assert_allclose(errors, np.sqrt([2700, 5700, np.nan]))
    assert c.total("y", **design).standard_error ** 2 == pytest.approx(1.5 * 8400)
    with pytest.warns(UserWarning, match="only on strata"):
        assert np.isnan(c.replicates("jackknife", **design).total("y", by="s")["c"].standard_error)


def study(strata, units, size, seed=0):
    rng, unit = np.random.default_rng(seed), np.arange(strata * units * size) // size
    x = rng.normal(size=len(unit)) + 0.7 * rng.normal(size=strata * units)[unit]
    table = {"unit": unit, "stratum": unit // units, "x": x, "g": rng.integers(0, 2, len(unit))}
    return table | {"y": x + rng.normal(size=len(unit)), "w": rng.uniform(1, 4, len(unit))}


def read_back(table, targets, design, **options):
    c = maxent.calibrate(table, targets, prior="w")
    own = c.replicates("jackknife", **design)
    public = maxent.calibrate(table, {}, prior=c.population_weights.round(4))
    options = {name: getattr(own, name + "s") for name in options}
    again = public.replicates("jackknife", columns=own.population_weights.round(4), **options)
    return [r.mean("y").standard_error for r in (own, again)]


@pytest.mark.parametrize("targets", [{}, {"x": 0.1, "g": {0: 0.45, 1: 0.55}}])
@pytest.mark.parametrize(("strata", "units"), [(1, 8), (1, 60), (15, 2), (2, 2), (2, 40), (4, 5)])
def test_a_jackknife_read_back_has_its_errors_or_asks_for_its_scale(strata, units, targets):
    table, design = study(strata, units, 10), {"cluster": "unit", "strata": "stratum"}
    assert_allclose(*read_back(table, targets, design, scale=True), rtol=1e-3)
    if strata == 1:
        assert_allclose(*read_back(table, targets, design), rtol=1e-3)
    else:
        with pytest.raises(ValueError, match=r"stratified jackknife.*`scale`"):
            read_back(table, targets, design)


def test_columns_that_do_not_suit_the_default_scale():
    table = study(8, 2, 3)
    c, w = maxent.calibrate(table, {}, prior="w"), table["w"][:, None]
    sign = np.where(table["unit"] % 2, 1, -1)[:, None]
    paired = w * (1 + sign * np.eye(8)[table["stratum"]])
    with pytest.raises(ValueError, match="paired jackknife"):
        c.replicates("jackknife", columns=paired)
    exact = c.total("y", cluster="unit", strata="stratum").standard_error
    r = c.replicates("jackknife", columns=paired, scale=1, centre="estimate")
    assert r.total("y").standard_error == pytest.approx(exact)
    halves = sign * scipy.linalg.hadamard(16)[1:9][table["stratum"]]
    for fay in (None, 0.3):
        r = c.replicates("brr", columns=w * (1 + (1 - (fay or 0)) * halves), fay=fay)
        assert r.total("y").standard_error == pytest.approx(exact)
    with pytest.raises(ValueError, match="Pass the file's `fay`"):
        c.replicates("brr", columns=w * (1 + 0.7 * halves))
    with pytest.raises(ValueError, match="'w' more than once"):
        c.replicates("brr", columns=["w", "w", "y"])
