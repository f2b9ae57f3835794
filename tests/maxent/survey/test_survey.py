"""A design that is stated once: what keeps it, its replicates, and its published table."""

import html
import pickle

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose
from scipy import stats

from expfam_jax import InfeasibleError, maxent, models
from tests.maxent.survey.test_against_r import COLUMNS, DESIGN, PEOPLE, STAGES, STRATA, TARGETS

SURVEY = maxent.survey(PEOPLE, weights="weight", **DESIGN)
PAIRS = {"cluster": np.arange(len(PEOPLE)) % 12, "strata": np.arange(len(PEOPLE)) % 6}


def same(one, other):
    assert_allclose(one.estimate, other.estimate, rtol=1e-9)
    assert_allclose(one.standard_error, other.standard_error, rtol=1e-8)
    assert_allclose(one.interval(), other.interval(), rtol=1e-8)


def test_a_calibration_keeps_the_design_and_so_does_a_pickle():
    wanted = maxent.calibrate(PEOPLE, TARGETS, prior="weight").mean("pay", by="sex", **DESIGN)
    for s in (SURVEY, pickle.loads(pickle.dumps(SURVEY))):
        c = s.calibrate(TARGETS)
        same(c.mean("pay", by="sex"), wanted)
        same(pickle.loads(pickle.dumps(c)).mean("pay", by="sex"), wanted)
    assert_allclose(c.weigh(PEOPLE), c.weights)


@pytest.mark.parametrize(
    "call",
    [
        lambda: SURVEY.mean("pay", cluster="household"),
        lambda: SURVEY.calibrate(TARGETS, prior="weight"),
        lambda: SURVEY.calibrate(TARGETS).total("pay", fpc=100),
        lambda: SURVEY.calibrate(TARGETS).replicates("jackknife", strata="sex"),
        lambda: SURVEY.glm("normal", "pay ~ age", strata="sex"),
        lambda: maxent.survey(PEOPLE, weights="weight", replicates=COLUMNS, cluster="district"),
    ],
)
def test_a_second_design_is_refused(call):
    with pytest.raises(TypeError, match="has no meaning"):
        call()


def test_what_a_design_cannot_do_is_refused():
    with pytest.raises(ValueError, match="every stage"):
        maxent.survey(PEOPLE, **STAGES, fpc=["districts"])
    with pytest.raises(ValueError, match="size of the population"):
        maxent.survey(PEOPLE).total("pay")
    with pytest.raises(ValueError, match="`household` of row"):
        maxent.survey(PEOPLE, weights="weight").calibrate(TARGETS, household="household")
    with pytest.raises(ValueError, match="stratum 'a' has 5"):
        SURVEY.replicates("brr")


def test_edited_weights_give_no_other_answer():
    table = {name: PEOPLE[name].to_numpy().copy() for name in ("pay", "weight")}
    s = maxent.survey(table, weights=table["weight"])
    before = s.mean("pay")
    table["weight"][3] *= 5
    same(s.mean("pay"), before)


@pytest.mark.parametrize(
    "design",
    [
        {},
        {"strata": "stratum"},
        DESIGN,
        STAGES | {"fpc": ["districts", "households"]},
        STAGES | {"strata": ["stratum", "block"], "fpc": ["districts", 0.4]},
    ],
)
def test_a_domain_is_a_ratio_over_the_whole_sample(design, monkeypatch):
    s, bands = maxent.survey(PEOPLE, weights="weight", **design), PEOPLE["age"] // 8
    whole = [s.ratio(PEOPLE["pay"] * (bands == b), bands == b) for b in sorted(set(bands))]
    for kept in (2**23, 0):
        monkeypatch.setattr("expfam_jax._inference.estimate._KEPT", kept)
        found = s.mean("pay", by=bands)
        assert_allclose(found.standard_error, [e.standard_error for e in whole])
        sums = [(whole[0] + e).standard_error ** 2 for e in whole]
        variances = np.diagonal(found.covariance)
        assert_allclose(variances[0] + variances + 2 * found.covariance[0], sums)


@pytest.mark.parametrize("fay", [None, 0.5])
@pytest.mark.parametrize("fpc", [None, 5])
def test_balanced_half_samples_give_a_totals_exact_variance(fay, fpc):
    s = maxent.survey(PEOPLE, weights="weight", fpc=fpc, **PAIRS)
    r = s.replicates("brr", fay=fay)
    assert r.weights.shape == (len(PEOPLE), 8)
    assert_allclose(r.total(["pay", "hours"]).covariance, s.total(["pay", "hours"]).covariance)
    if fpc is None:
        columns = {"replicates": r.population_weights, "method": "brr", "fay": fay}
        read = maxent.survey(PEOPLE, weights="weight", **columns)
        assert_allclose(read.mean("pay").standard_error, r.mean("pay").standard_error)
        assert read.degrees_of_freedom == s.degrees_of_freedom == 6


@pytest.mark.parametrize("bounds", [{"upper": 32}, {"lower": 21}, {"lower": 22, "upper": 31}])
def test_trimming_keeps_the_total_and_moves_the_rest_alike(bounds):
    weights = PEOPLE["weight"].to_numpy() * (PEOPLE["age"] > 20)
    found = maxent.survey(PEOPLE, weights=weights).trim(**bounds).weights
    lower, upper = bounds.get("lower", 0), bounds.get("upper", np.inf)
    assert_allclose(found.sum(), weights.sum())
    assert not found[weights == 0].any()
    assert lower <= found[weights > 0].min() <= found.max() <= upper
    assert np.ptp((found - weights)[(lower < found) & (found < upper)]) < 1e-12


def test_trimmed_replicates_stay_around_the_trimmed_weights():
    s = SURVEY.calibrate(TARGETS).trim(upper=35)
    r = s.replicates("jackknife")
    assert_allclose(r.mean("pay").estimate, s.mean("pay").estimate)
    assert_allclose(r.mean("pay").standard_error, s.mean("pay").standard_error, rtol=0.2)
    with pytest.raises(ValueError, match="either side of the mean weight"):
        SURVEY.trim(upper=3)


def test_a_replicate_that_cannot_meet_its_bounds():
    c = SURVEY.calibrate(TARGETS, ratio_bounds=(0.7, 1.6))
    with pytest.raises(InfeasibleError, match='infeasible="unbounded" or "drop"'):
        c.replicates("jackknife")
    loose, fewer = (c.replicates("jackknife", infeasible=how) for how in ("unbounded", "drop"))
    assert loose.infeasible == fewer.infeasible
    assert fewer.weights.shape[1] == 18 - len(fewer.infeasible) < 18
    assert_allclose(fewer.scales.sum(), loose.scales.sum())
    assert_allclose(PEOPLE["age"] @ loose.weights, 47)
    free = SURVEY.calibrate(TARGETS).replicates("jackknife").weights
    unbounded = np.isclose(loose.weights, free, 1e-7).all(axis=0)
    assert unbounded.sum() >= len(loose.infeasible)
    assert "could not meet" in repr(loose)


@pytest.mark.parametrize("source", [SURVEY, SURVEY.replicates("jackknife")])
def test_sparse_domains_give_one_warning(source):
    groups = np.where(PEOPLE["stratum"] == "a", PEOPLE["district"], 0)
    with pytest.warns(UserWarning, match="5 of the 6 estimates") as caught:
        found = source.mean("pay", by=groups)
    assert len(caught) == 1
    assert np.isnan(found.standard_error).tolist() == [False] + [True] * 5


def test_rows_that_a_files_replicates_move_together_have_no_error():
    s = maxent.survey(PEOPLE, weights="weight", replicates=COLUMNS, method="brr", fay=0.5)
    with pytest.warns(UserWarning, match="single unit"):
        assert np.isnan(s.mean("pay", where=PEOPLE["household"] == 1).standard_error)


@pytest.mark.parametrize("method", [None, "wald"])
def test_a_p_value_is_the_level_at_which_the_interval_reaches_zero(method):
    pay = SURVEY.mean("pay", by="sex")
    difference = pay["f"] - pay["m"]
    table = difference.table(method=method)
    assert min(map(abs, difference.interval(1 - table["p_value"][0], method=method))) < 1e-9
    assert difference.p_value == difference.table()["p_value"][0]
    assert (difference.degrees_of_freedom, difference.n, difference.design_effect) == (
        15,
        None,
        None,
    )
    assert_allclose((100 * pay).design_effect, pay.design_effect)


def test_a_design_effect_does_not_depend_on_the_weights_scale():
    effects = [
        maxent.survey(PEOPLE, weights=PEOPLE["weight"] * scale, **STRATA).mean("pay").design_effect
        for scale in (1, 1.01 / PEOPLE["weight"].mean())
    ]
    assert_allclose(*effects)
    assert_allclose(maxent.survey(PEOPLE).ratio("pay", "hours").design_effect, 1)


def test_a_notebook_shows_text_as_text():
    levels = ["<b>old</b> & grey", "$10 to $20"]
    table = PEOPLE.assign(**{"<i>": np.where(PEOPLE["age"] > 50, *levels)})
    s = maxent.survey(table, weights="weight")
    fit = s.glm("bernoulli", "voted", ["<i>"])
    for result in (s.mean("pay", by="<i>"), fit, fit.ratios()):
        shown = result._repr_html_()
        assert html.escape(levels[0]) in shown
        assert not any(text in shown for text in ("<b>", "<i>", "$10"))


def test_a_dot_leaves_out_the_design():
    table = PEOPLE[["pay", "age", "weight", "district", "stratum"]]
    s = maxent.survey(table, weights="weight", **STRATA)
    for source in (s, s.calibrate({"age": 47}), s.replicates("jackknife")):
        assert source.glm("normal", "pay ~ .").terms == ("age",)


def test_a_table_with_empty_cells_or_no_error():
    levels = np.where(PEOPLE["sex"] == "f", PEOPLE["party"], "red")
    assert SURVEY.test(levels, "sex").p_value < 1e-4
    cells = pd.crosstab(PEOPLE["sex"], PEOPLE["region"], normalize=True).stack().to_dict()
    with pytest.raises(ValueError, match="no sampling error"):
        SURVEY.calibrate({("sex", "region"): cells}).test("sex", "region")
    with pytest.raises(ValueError, match="'sex' has one level"):
        SURVEY.test("sex", "party", where=PEOPLE["sex"] == "f")


def test_one_coefficients_test_is_its_row_of_the_table():
    fit = SURVEY.glm("bernoulli", "voted ~ age + region")
    for method in (None, "wald"):
        assert_allclose(
            fit.test("age", method=method).p_value, fit.table(method=method)["p_value"][1]
        )


@pytest.mark.parametrize(
    ("family", "formula", "options", "message"),
    [
        ("poisson", "visits ~ hours", {}, "not nested"),
        ("poisson", "visits ~ age + region", {}, "not nested"),
        ("poisson", "visits ~ age", {"exposure": "hours"}, "not nested"),
        ("poisson", "voted ~ age", {}, "different rows or responses"),
        ("normal", "visits ~ age", {}, "same family"),
        ("poisson", "visits ~ age", {"alpha": 10.0}, "no penalty"),
        ("poisson", "visits ~ age", {"errors": "robust"}, "same kind"),
    ],
)
def test_fits_that_cannot_be_compared(family, formula, options, message):
    fit = models.glm("poisson", PEOPLE, "visits ~ age + region")
    with pytest.raises(ValueError, match=message):
        fit.compare(models.glm(family, PEOPLE, formula, **options))


def test_a_robust_comparison_of_normal_fits_is_walds_test_of_one_term():
    fits = [SURVEY.glm("normal", f) for f in ("pay ~ age + hours", "pay ~ age")]
    assert_allclose(fits[0].compare(fits[1]).p_value, fits[0].test("hours", method="wald").p_value)
    options = {"weights": "weight", "weight_kind": "sampling", "cluster": "household"}
    fits = [models.glm("normal", PEOPLE, f, **options) for f in ("pay ~ age + hours", "pay ~ age")]
    assert_allclose(fits[0].compare(fits[1]).p_value, fits[0].test("hours", method="wald").p_value)


def test_a_negative_binomial_fits_its_count():
    y = np.random.default_rng(0).negative_binomial(2, 0.3, len(PEOPLE))
    fit = SURVEY.glm("negative_binomial", y, ["age"])
    known = SURVEY.glm("negative_binomial", y, ["age"], total_count=fit.total_count, link="log")
    assert_allclose(fit.standard_errors, known.standard_errors, rtol=1e-6)
    assert 1 < fit.total_count < 4


def test_a_factor_of_many_levels_is_compared_without_its_covariance():
    rng, level = np.random.default_rng(0), np.arange(6300) // 3
    table = {"g": level.astype(str).astype(object) + "a", "y": rng.normal(size=6300)}
    found = models.glm("normal", table, "y ~ g").compare(models.glm("normal", table, "y ~ 1"))
    wanted = stats.f_oneway(*table["y"].reshape(-1, 3))
    assert_allclose([found.statistic, found.p_value], [wanted.statistic, wanted.pvalue], rtol=1e-6)


def test_a_rescaled_estimate_has_its_rescaled_interval():
    share = SURVEY.mean(PEOPLE["age"] > 77, by="region")
    for e in (share, SURVEY.quantile("pay", 0.5, by="sex")):
        lower, upper = e.interval()
        for found in (100 * e, e / 0.01, pickle.loads(pickle.dumps(e * 100))):
            assert_allclose(found.interval(), (100 * lower, 100 * upper), atol=1e-12)
        assert_allclose((5 - 2 * e).interval(), (5 - 2 * upper, 5 - 2 * lower))
        assert_allclose((-e).interval(method="wald"), -np.array(e.interval(method="wald"))[::-1])


@pytest.mark.parametrize(
    "source", [SURVEY, SURVEY.calibrate(TARGETS), SURVEY.replicates("jackknife")]
)
def test_a_group_in_which_nobody_answered_is_unknown(source):
    pay = PEOPLE["pay"].where(PEOPLE["region"] != "N")
    for method in (source.mean, source.total):
        with pytest.warns(UserWarning, match="'N' has no weight"):
            found = 2 * method(pay, by="region", missing="omit")
        assert np.isnan([found.estimate[0], found.standard_error[0], *found["N"].interval()]).all()
        assert found.n[0] == 0
        same(found["W"] - found["S"], 2 * ((whole := method("pay", by="region"))["W"] - whole["S"]))


def test_arrow_tables_and_banded_groups():
    table = pd.concat([PEOPLE] * 2, ignore_index=True)
    s = maxent.survey(pa.Table.from_pandas(table), weights="weight", **DESIGN)
    same(s.mean("pay"), SURVEY.mean("pay"))
    bands = pd.cut(table["age"], [0, 40, 100])
    assert "(0, 40]" in s.mean("pay", by=bands).to_frame("polars").write_csv()


@pytest.mark.parametrize("source", [SURVEY, SURVEY.replicates("jackknife")])
def test_collinear_terms_leave_the_others_their_errors(source):
    wanted = source.glm("normal", "pay ~ age + hours").table()
    with pytest.warns(models.DesignWarning, match="Collinear") as caught:
        found = source.glm("normal", "pay ~ age + I(2 * age) + hours").table()
    assert len(caught) == 1
    assert np.isnan(found["standard_error"]).tolist() == [False, True, True, False]
    for name in ("estimate", "standard_error", "p_value"):
        assert_allclose(found[name][-1], wanted[name][-1], rtol=1e-6)


def test_a_separating_level_leaves_the_others_their_errors():
    west = PEOPLE["region"] == "W"
    with pytest.warns(models.DesignWarning, match="separation"):
        found = SURVEY.glm("bernoulli", PEOPLE["voted"] * ~west, ["age", "region"])
    wanted = SURVEY.glm("bernoulli", "voted", ["age", "region"], where=~west)
    assert_allclose(found.standard_errors, [*wanted.standard_errors, np.inf], rtol=1e-5)
    with pytest.raises(ValueError, match="`at` names 'pay'"):
        wanted.predicted_means(at={"pay": 1})


def test_a_calibration_can_be_calibrated():
    first = SURVEY.calibrate({"age": 45})
    wanted = maxent.survey(PEOPLE, weights=first.population_weights, **DESIGN).calibrate(TARGETS)
    same(first.calibrate(TARGETS).mean("pay"), wanted.mean("pay"))
