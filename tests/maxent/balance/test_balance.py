"""Entropy balancing."""

import json

import numpy as np
import pandas as pd
import pytest
from scipy.special import softmax

from examples import lalonde
from expfam_jax import InfeasibleError, maxent
from tests import shared


def study(seed=0, n=600, arms=2):
    """The effect of each further arm is 1 + 2x."""
    rng = np.random.default_rng(seed)
    x, z, g = rng.normal(size=n), rng.normal(size=n), rng.choice(list("abc"), n)
    odds = softmax(np.outer(0.5 * x + 0.4 * (g == "a"), np.arange(arms)), axis=1)
    arm = (rng.random(n)[:, None] > odds.cumsum(axis=1)).sum(axis=1)
    y = x + z + (g == "b") + arm * (1 + 2 * x) + rng.normal(size=n)
    return pd.DataFrame({"x": x, "z": z, "g": g, "arm": arm, "y": y, "q": rng.uniform(1, 2, n)})


@pytest.mark.quick
@pytest.mark.parametrize(
    ("estimand", "reference"), [("att", [1]), ("atc", [0]), ("ate", [0, 1, 2])]
)
def test_every_arm_gets_the_moments_and_no_more(estimand, reference):
    table = study(arms=3, n=1500)
    b = maxent.balance(
        table, treatment="arm", covariates=["x", "g", "z"], estimand=estimand, control=0,
        treated=1, moments=2, interactions=True, prior="q",
    )  # fmt: skip
    dummies, (x, z) = pd.get_dummies(table["g"]).to_numpy(float), table[["x", "z"]].to_numpy().T
    weights = table["q"] * table["arm"].isin(reference)
    dx, dz = x - np.average(x, weights=weights), z - np.average(z, weights=weights)
    terms = np.c_[
        x, dummies, z, dx**2, dz**2, dummies * dx[:, None], dx * dz, dummies * dz[:, None]
    ]
    target = np.average(terms, axis=0, weights=weights)
    for arm in b.arms:
        rows = table["arm"] == arm
        assert b.weights[rows].sum() == pytest.approx(1)
        np.testing.assert_allclose(b.weights[rows] @ terms[rows], target, atol=1e-8)
        # Log-linear in the terms, which with the moments makes the entropy greatest.
        log_ratio = np.log(b.weights[rows] / table["q"][rows])
        np.testing.assert_allclose(
            terms[rows] @ np.linalg.lstsq(terms[rows], log_ratio)[0], log_ratio
        )
    report = pd.DataFrame(b.balance_table())
    np.testing.assert_allclose(report["target"][: len(target)], target, atol=1e-12)
    np.testing.assert_allclose(report["scale"][: len(target)], terms.std(axis=0))
    np.testing.assert_allclose(b.weigh(table[10:30]), b.weights[10:30])
    assert (
        b.contrasts("y")[2, 1].standard_error == b.effect("y", treated=2, control=1).standard_error
    )
    assert b.effect("y").estimate == pytest.approx(
        b.means("y")[1].estimate - b.means("y")[0].estimate
    )
    assert f"{b.effective_sample_size[2]:.1f}".removesuffix(".0") in repr(b)


@pytest.mark.parametrize("estimand", ["att", "ate"])
def test_the_standard_error_is_the_infinitesimal_jackknife(estimand):
    """Nudging a row's prior moves the targets too, so this checks that they count as estimated."""
    table = study(n=60)
    options = {
        "treatment": "arm",
        "covariates": ["x", "g"],
        "estimand": estimand,
        "tolerance": 1e-13,
    }

    def effect(prior):
        return maxent.balance(table, prior=prior, **options).effect("y")

    base = effect(np.ones(60))
    terms = [(effect(1 + 1e-6 * row).estimate - base.estimate) / 1e-6 for row in np.eye(60)]
    assert base.standard_error == pytest.approx(np.sqrt(60 / 59) * np.linalg.norm(terms), rel=1e-5)


@pytest.mark.slow
def test_intervals_cover_the_average_effect():
    effects = [
        maxent.balance(
            study(seed), treatment="arm", covariates=["x", "z", "g"], estimand="ate"
        ).effect("y")
        for seed in range(400)
    ]
    covered = [low < 1 < high for low, high in (e.interval() for e in effects)]
    assert np.mean(covered) == pytest.approx(0.95, abs=0.033)  # three standard errors


def test_within_holds_for_every_level_and_saves_effective_size():
    table, options = study(), {"treatment": "arm", "covariates": ["x", "g"]}
    exact, loose = maxent.balance(table, **options), maxent.balance(table, within=0.05, **options)
    report = loose.balance_table()
    assert np.max(np.abs(report["after"] - report["target"]) / report["scale"]) == pytest.approx(
        0.05
    )
    assert loose.effective_sample_size[0] > exact.effective_sample_size[0]


def test_a_level_that_no_treated_row_has_is_excluded():
    table = study()
    table.loc[table["arm"].eq(1) & table["g"].eq("c"), "g"] = "a"
    b = maxent.balance(table, treatment="arm", covariates=["x", "g"])
    assert b.excluded.tolist() == np.flatnonzero(table["g"] == "c").tolist()
    assert not b.weights[b.excluded].any() and np.isfinite(b.effect("y").standard_error)


def test_an_arm_too_small_is_named_with_its_columns():
    table = study().assign(arm=lambda t: t["arm"].map({0: "placebo", 1: "low"}))
    table.loc[:2, ["arm", "x", "z"]] = [
        ["high", -1.0, 2.0],
        ["high", 2.0, -1.0],
        ["high", 2.0, 2.0],
    ]
    with pytest.raises(InfeasibleError, match="3 rows of arm 'high'") as caught:
        maxent.balance(table, treatment="arm", covariates=["x", "z"], estimand="ate")
    assert caught.value.constraints == ["x", "z"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"estimand": "atx"}, "`estimand` must be"),
        ({"treated": "1"}, "Did you mean 1"),
        ({"covariates": ["x", "arm"]}, "must not include the treatment"),
        ({"covariates": ["xx"]}, "no column 'xx'"),
        ({"treatment": "g", "treated": "a", "estimand": "atc"}, "needs `control`"),
        ({"treatment": np.ones(600)}, "two levels"),
        ({"moments": 0}, "`moments`"),
        ({"interactions": ["x"]}, "`interactions`"),
        ({"categorical": ["z"]}, "`categorical`"),
        ({"within": -1}, "`within`"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        maxent.balance(study(), **{"treatment": "arm", "covariates": ["x"]} | options)


@pytest.mark.parametrize("controls", ["nsw", "psid1", "cps1"])
@pytest.mark.parametrize("count", [8, 10, 52])
@pytest.mark.slow
def test_lalonde(controls, count):
    case = json.loads(shared.path("data/expected.json").read_text())[f"lalonde_{controls}_{count}"]
    nsw, other = (
        pd.read_csv(shared.path(f"data/lalonde_{name}.csv")) for name in ("nsw", controls)
    )
    men = pd.concat([nsw[nsw["treat"] == 1], other[other["treat"] == 0]])
    terms = dict(list(lalonde.terms(men).items())[:count])
    assert list(terms) == case["columns"]
    options = {"treatment": men["treat"], "covariates": list(terms)}
    if case["kind"] == "infeasible":
        with pytest.raises(InfeasibleError) as caught:
            maxent.balance(terms, **options)
        rows = np.column_stack(list(terms.values()))[185:]
        assert np.all((rows - case["targets"]) @ caught.value.certificate < 0)
        return
    b = maxent.balance(terms, **options)
    assert b.effect(men["re78"]).estimate == pytest.approx(case["estimate"], rel=1e-7)
    assert b.effective_sample_size[0] == pytest.approx(case["effective_sample_size"], rel=1e-7)


@pytest.mark.parametrize("within", [0, 0.05])
@pytest.mark.parametrize(("shift", "moments"), [(2015, 4), (20240301, 2)])
def test_shifting_a_covariate_changes_no_weight(shift, moments, within):
    table = study()
    table["x"] = table["x"].round()
    options = {"treatment": "arm", "covariates": ["x", "g"], "interactions": True}
    plain, shifted = (
        maxent.balance(table.assign(x=table["x"] + s), moments=moments, within=within, **options)
        for s in (0, shift)
    )
    np.testing.assert_allclose(shifted.weights, plain.weights, rtol=1e-5)


def test_a_product_without_its_lower_terms_is_balanced_raw():
    table = study().assign(z=lambda t: t["z"] + 3)
    b = maxent.balance(table, treatment="arm", covariates=["g"], interactions=[("x", "z")])
    assert b.effect(table["x"] * table["z"]).estimate == pytest.approx(0, abs=1e-8)


def test_an_arm_in_one_cluster_has_no_standard_error():
    b = maxent.balance(study(), treatment="arm", covariates=["x"])
    with pytest.warns(UserWarning, match="single cluster"):
        assert np.isnan(b.effect("y", cluster="arm").standard_error)


def test_only_zero_and_one_have_a_default_treated_level():
    table, options = study(), {"treatment": "arm", "covariates": ["x"]}
    coded = table.assign(arm=table["arm"] + 1)
    for data in (coded, study(arms=3)):
        with pytest.raises(ValueError, match="Pass `treated`"):
            maxent.balance(data, **options)
    with pytest.raises(ValueError, match="`treated` must name an arm"):
        maxent.balance(coded, estimand="ate", **options).effect("y")
    expected = maxent.balance(table, **options).effect("y").estimate
    for b in (
        maxent.balance(coded, treated=2, **options),
        maxent.balance(coded, control=1, **options),
        maxent.balance(table.assign(arm=table["arm"] == 1), **options),
    ):
        assert b.effect("y").estimate == pytest.approx(expected)


@pytest.mark.parametrize(("estimand", "target"), [("att", 1), ("atc", 0)])
def test_within_is_in_the_target_groups_deviations_and_the_rest_is_regressed_out(estimand, target):
    table = study()
    table.loc[table["arm"] == 1, "x"] /= 2
    b = maxent.balance(table, treatment="arm", covariates=["x", "z"], estimand=estimand, within=0.1)
    fixed = table["arm"].to_numpy() == target
    x, y, w = table[["x", "z"]].to_numpy(), table["y"].to_numpy(), b.weights[~fixed]
    x = x - x[fixed].mean(axis=0)
    assert np.max(np.abs(w @ x[~fixed]) / x[fixed].std(axis=0)) == pytest.approx(0.1)
    design = np.sqrt(w)[:, None] * np.c_[np.ones(len(w)), x[~fixed]]
    intercept = np.linalg.lstsq(design, np.sqrt(w) * y[~fixed])[0][0]
    assert b.means("y")[1 - target].estimate == pytest.approx(intercept)


def test_within_excludes_a_level_that_the_target_group_lacks():
    table = study()
    table.loc[table["arm"].eq(1), "g"] = "a"
    b = maxent.balance(table, treatment="arm", covariates=["x", "g"], within=0.1)
    assert b.excluded.tolist() == np.flatnonzero(table["g"] != "a").tolist()
    assert np.isfinite(b.effect("y").interval()).all()


@pytest.mark.parametrize("column", ["x", "weights"])
def test_data_edited_in_place_are_refused(column):
    table = {name: np.array(values) for name, values in study().items()}
    b = maxent.balance(table, treatment="arm", covariates=["x", "g"], moments=2)
    (table | {"weights": b.weights})[column] *= 10
    for use in (lambda: b.effect("y"), lambda: b.means("y"), b.balance_table):
        with pytest.raises(ValueError, match="changed in place"):
            use()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"moments": 1000}, "at most 20"),
        ({"covariates": ["id"]}, "'id' has 20,000 levels"),
        ({"covariates": ["x"], "categorical": ["x"], "within": 0.1}, "'x' has 20,000 levels"),
        ({"treatment": "z", "estimand": "ate"}, "`treatment` has 20,000 levels"),
        ({"covariates": list(range(1000)), "interactions": True}, "500,500 terms"),
    ],
)
def test_sizes_that_cannot_work_are_refused(options, message):
    table = study(n=20_000).assign(id=np.arange(20_000).astype(str))
    with pytest.raises(ValueError, match=message):
        maxent.balance(table, **{"treatment": "arm", "covariates": ["x"]} | options)
