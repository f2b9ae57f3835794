"""Marginal effects and predicted means, against statsmodels, R, and formulas derived by hand."""

import copy
import gc
import json
import pickle
import weakref
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy import sparse
from scipy.special import expit

from expfam_jax import maxent, models

HERE = Path(__file__).parent
R = json.loads((HERE / "reference" / "effects.json").read_text(encoding="utf-8"))
PEOPLE = pd.read_csv(HERE.parents[1] / "maxent" / "survey" / "reference" / "people.csv")
RNG, N = np.random.default_rng(0), 300
X = RNG.normal(size=(N, 3))
ETA, W = X @ [0.6, -0.4, 0.2], RNG.integers(1, 4, N)
EVENTS, COUNTS = 1.0 * (RNG.random(N) < expit(ETA)), RNG.poisson(np.exp(ETA / 2) * W)
SIZES = RNG.gamma(9, (4 + ETA / 2) / 9)
TABLE = pd.DataFrame(
    {"u": X[:, 0], "v": np.exp(X[:, 1]), "band": RNG.choice(list("abc"), N), "flag": X[:, 2] > 0}
)


def assert_figures(found, estimate, error, rtol=1e-7):
    assert_allclose(found.estimate, estimate, rtol=rtol)
    assert_allclose(found.standard_error, error, rtol=rtol)


def assert_same(found, wanted, rtol=1e-7):
    assert_figures(found, wanted.estimate, wanted.standard_error, rtol)


def by_differences(fit, average, step=1e-5):
    """The delta method for `average(fit)`, by difference quotients in the coefficients."""
    b = np.append(fit.intercept, fit.coefficients)

    def at(b):
        return np.atleast_1d(average(fit._replace(intercept=b[0], coefficients=b[1:])))

    slopes = np.array([at(b + h) - at(b - h) for h in step * np.eye(len(b))]).T / (2 * step)
    return at(b), np.sqrt(np.diag(slopes @ fit.covariance @ slopes.T))


def slope(fit, table, name, step=1e-4, **given):
    ends = [fit.predict(table.assign(**{name: table[name] + h}), **given) for h in (step, -step)]
    return (ends[0] - ends[1]) / (2 * step)


@pytest.mark.parametrize(
    ("model", "family", "y", "options", "theirs"),
    [
        (sm.Logit, "bernoulli", EVENTS, {}, {}),
        (sm.Logit, "bernoulli", EVENTS, {"errors": "robust"}, {"cov_type": "HC0"}),
        (sm.Poisson, "poisson", COUNTS, {}, {}),
        pytest.param(
            sm.Probit, "bernoulli", EVENTS, {"link": "probit", "cluster": np.arange(N) % 30},
            {"cov_type": "cluster", "cov_kwds": {"groups": np.arange(N) % 30}},
            marks=pytest.mark.long,
        ),
    ],
)  # fmt: skip
def test_slopes_and_a_boolean_match_statsmodels(model, family, y, options, theirs):
    table = TABLE[["u", "v", "flag"]]
    fitted = model(y, sm.add_constant(table.to_numpy(float))).fit(disp=0, tol=1e-12, **theirs)
    wanted = fitted.get_margeff(dummy=True)
    found = models.glm(family, table, y, **options).marginal_effects()
    assert found.groups == ("u", "v", "flag")
    assert_figures(found, wanted.margeff, wanted.margeff_se, 1e-6)


def test_each_class_has_its_effect():
    y = np.digitize(ETA + np.random.default_rng(1).logistic(size=N), [-1, 1])
    wanted = sm.MNLogit(y, sm.add_constant(X)).fit(disp=0, tol=1e-12).get_margeff()
    fit = models.glm("categorical", X, y)
    found = fit.marginal_effects()
    assert found.groups[:4] == (("x0", 0), ("x0", 1), ("x0", 2), ("x1", 0))
    assert_figures(found, wanted.margeff.ravel(), wanted.margeff_se.ravel(), 1e-6)
    shares = np.bincount(y) / N
    assert_allclose(fit.predicted_means().estimate, shares)


def surveyed():
    return maxent.survey(PEOPLE, weights="weight", cluster="district", strata="stratum")


def test_a_surveys_figures_match_r():
    fit = surveyed().glm("bernoulli", "voted ~ age + region + sex")
    means = fit.predicted_means(at={"region": sorted(set(PEOPLE.region))})
    assert_figures(fit.marginal_effects(), **R["survey effects"])
    assert_figures(means, **R["survey means"])
    assert_figures(means[means.groups[1]] / means[means.groups[0]], **R["survey ratio"])
    assert_figures(fit.predicted_means(at={"age": 30}, by="sex"), **R["survey by"])
    assert_figures(fit.marginal_effects(PEOPLE, weights="weight"), **R["survey effects"])
    with pytest.raises(ValueError, match="pass the `weights` of `x`"):
        fit.marginal_effects(PEOPLE)


@pytest.mark.parametrize("method", [None, "wald"])
def test_an_effect_that_is_a_surveys_coefficient_has_its_interval(method):
    fit = surveyed().glm("normal", "savings", ["age", "region"], missing="omit")
    found, wanted = fit.marginal_effects().table(method=method), fit.table(method=method)
    for name in ("estimate", "standard_error", "lower", "upper", "p_value"):
        assert_allclose(found[name], wanted[name][1:], rtol=1e-7)


def test_means_and_their_intervals_match_emmeans():
    fit = models.glm("bernoulli", PEOPLE, "voted ~ bs(age, df=5) + sex * log(hours)")
    found = fit.predicted_means(at={"age": [30, 60], "sex": ["f", " M"], "hours": 35})
    assert found.groups == ((30, "f"), (30, "m"), (60, "f"), (60, "m"))
    wanted = R["spline"]
    assert_figures(found, wanted["estimate"], wanted["error"], 1e-6)
    assert_allclose(found.interval(), [wanted["lower"], wanted["upper"]], rtol=1e-6)


@pytest.mark.parametrize("intercept", [True, False])
def test_effects_pass_through_interactions_and_exposures(intercept):
    crossed = [("u", "band"), ("u", "u"), ("u", "flag")]
    options = {"interactions": crossed, "intercept": intercept, "exposure": W}
    fit = models.glm("poisson", TABLE, COUNTS, **options)

    def effects(fit):
        def mean(**values):
            return fit.predict(TABLE.assign(**values), exposure=W).mean()

        slopes = [slope(fit, TABLE, name, exposure=W).mean() for name in "uv"]
        bands = [mean(band=level) - mean(band="a") for level in "bc"]
        return [*slopes, *bands, mean(flag=True) - mean(flag=False)]

    found = fit.marginal_effects()
    assert found.groups == ("u", "v", "band=b", "band=c", "flag")
    assert_figures(found, *by_differences(fit, effects), 1e-5)


def test_effects_pass_through_a_formulas_terms_and_offset():
    formula = "y ~ ns(u, df=3) * flag + poly(u, 2):log(v) + C(band, ref='b') + offset(log(v * w))"
    table = TABLE.assign(y=COUNTS, w=W)
    fit = models.glm("poisson", table, formula)

    def effects(fit):
        high, low = (fit.predict(table.assign(band=level)).mean() for level in "ab")
        return [slope(fit, table, "u").mean(), slope(fit, table, "v", 2e-5).mean(), high - low]

    found = fit.marginal_effects()
    assert found.groups == ("u", "flag", "band=a", "band=c", "v")
    figures = [(found[n].estimate, found[n].standard_error) for n in ("u", "v", "band=a")]
    assert_allclose(np.transpose(figures), by_differences(fit, effects), rtol=1e-5)
    rate = fit.predicted_means(at={"w": 1}).estimate
    assert_allclose(rate, fit.predict(table.assign(w=1)).mean())


@pytest.mark.parametrize(
    ("term", "x", "derivative"),
    [
        ("log(x)", np.exp(8 * X[:, 0]) * 1e-30, lambda x: 1 / x),
        ("log(x - 5)", 5 + np.exp(5 * X[:, 0]), lambda x: 1 / (x - 5)),
        ("exp(x)", np.append(X[1:, 0], 1e-200), np.exp),
        ("I((x - 1e9) ** 2)", 1e9 + X[:, 0], lambda x: 2 * (x - 1e9)),
        ("abs(x)", X[:, 0].round(), np.sign),
        ("cbrt(x)", X[:, 0], lambda x: abs(x) ** (-2 / 3) / 3),
        ("sqrt(pmax(x, 0))", X[:, 0], lambda x: (x > 0) / 2 / abs(x) ** 0.5),
        ("scale(x)", 1e12 * X[:, 0], lambda x: 1 / x.std(ddof=1)),
    ],
)
def test_a_transformation_has_its_exact_slope(term, x, derivative):
    fit = models.glm("normal", {"x": x, "y": SIZES}, f"y ~ {term}")
    mean = np.mean(derivative(x))
    assert_figures(fit.marginal_effects(), fit.coefficients * mean, fit.standard_errors * abs(mean))


@pytest.mark.parametrize(("a", "b"), [(1e-9, 0), (1, 1e9)])
def test_a_splines_slope_is_that_of_the_cubic_which_it_spans(a, b):
    x = a * X[:, 0] + b
    u = (x - b) / a
    cubic = sm.OLS(SIZES, np.vander(u, 4)).fit().t_test([3 * np.mean(u**2), 2 * u.mean(), 1, 0])
    found = models.glm("normal", {"x": x, "y": SIZES}, "y ~ bs(x)").marginal_effects()
    assert_figures(found, cubic.effect / a, cubic.sd[0] / a)


def test_a_slope_that_does_not_exist_is_not_passed_over():
    table = {"x": W - 1, "u": X[:, 0], "y": SIZES}
    fit = models.glm("normal", table, "y ~ sqrt(x) + u + I(u > 0)")
    with pytest.raises(ValueError, match=r"sqrt\(x\) has no finite slope in row"):
        fit.marginal_effects(variables="x")
    with pytest.warns(UserWarning, match=r"jumps of 'I\(u > 0\)'"):
        assert_allclose(fit.marginal_effects(variables="u").estimate, fit.coefficients[1])


@pytest.mark.parametrize(
    ("family", "y", "options"),
    [
        ("gamma", SIZES, {}),
        pytest.param("tweedie", COUNTS * SIZES, {"power": 1.5}, marks=pytest.mark.slow),
        ("binomial", EVENTS * (W - 1), {"total_count": W}),
        ("poisson", COUNTS, {"alpha": 0.1, "tolerance": 1e-3, "offset": X[:, 2]}),
    ],
)
def test_other_families_follow_their_predictions(family, y, options):
    table, given = TABLE[["u"]], {n: options[n] for n in ("total_count", "offset") if n in options}
    fit = models.glm(family, table, y, **options)
    wanted = by_differences(fit, lambda fit: slope(fit, table, "u", **given).mean())
    assert_figures(fit.marginal_effects(), *wanted, 1e-5)


def test_groups_and_chosen_values_are_those_of_the_rows_that_they_stand_for():
    fit = models.glm("poisson", TABLE, COUNTS, exposure=W, interactions=[("u", "band")])
    found = fit.marginal_effects(at={"v": [1, 2], "band": ["c", "a"]}, by="flag", exposure=1)
    assert list(found.table())[:4] == ["variable", "v", "band", "flag"]
    rows = pl.DataFrame(TABLE[TABLE.flag].assign(v=2, band="a").to_dict("list"))
    for name, wanted in fit.marginal_effects(rows, exposure=1).items():
        assert_same(found[name, 2, "a", True], wanted)


def test_each_kind_of_weight_counts_as_it_should():
    def fitted(kind):
        return models.glm("bernoulli", X, EVENTS, weights=W, weight_kind=kind)

    repeated = models.glm("bernoulli", X.repeat(W, axis=0), EVENTS.repeat(W))
    assert_same(fitted("frequency").marginal_effects(), repeated.marginal_effects())
    for kind, weights in (("sampling", W), ("precision", None)):
        wanted = np.average(fitted(kind).predict(X), weights=weights)
        assert_allclose(fitted(kind).predicted_means().estimate, wanted)


def test_any_kind_of_array_serves():
    wanted = models.glm("bernoulli", X, EVENTS).marginal_effects(at={"x1": [0, 1]})
    for x, rtol in ((sparse.csr_array(X), 1e-7), (jnp.asarray(X), 1e-4)):
        assert_same(
            models.glm("bernoulli", x, EVENTS).marginal_effects(at={"x1": [0, 1]}), wanted, rtol
        )


def test_many_rows_and_levels_match_their_closed_form():
    rng = np.random.default_rng(2)
    table = pd.DataFrame(
        {"t": 1e9 + rng.normal(size=9000), "g": pd.Categorical(np.arange(9000) % 70)}
    )
    fit = models.glm("poisson", table, rng.poisson(3 * np.exp((table.t - 1e9) / 4)))
    base, found = fit.predict(table.assign(g=0)).mean(), fit.marginal_effects()
    assert_allclose(found.estimate[1:], base * np.expm1(fit.coefficients[1:]), rtol=1e-6)
    total = fit.predicted_means()
    assert_allclose(total.standard_error, np.sqrt(total.estimate / 9000), rtol=1e-6)


def test_intervals_stay_within_what_a_mean_can_be():
    at = {"x0": [-9, 9]}
    for fit, whole in (
        (models.glm("bernoulli", X[:40], EVENTS[:40]), 1),
        (models.glm("binomial", X[:40], EVENTS[:40] * 3, total_count=np.full(40, 3)), 3),
        (models.glm("poisson", X[:40], COUNTS[:40]), np.inf),
    ):
        found = fit.predicted_means(at=at)
        lower, upper = found.interval()
        assert found.estimate[0] < 1.96 * found.standard_error[0]
        assert np.all((lower > 0) & (lower < found.estimate) & (found.estimate < upper))
        assert np.all(upper < whole)


def test_a_fits_estimates_combine_even_after_a_pickle():
    fit = models.glm("bernoulli", TABLE, EVENTS)
    loaded = pickle.loads(pickle.dumps(fit))
    high = pickle.loads(pickle.dumps(fit.predicted_means(at={"band": "c"})))
    difference = high - loaded.predicted_means(TABLE, at={"band": "a"})
    assert_same(difference, fit.marginal_effects()["band=c"])
    with pytest.raises(ValueError, match="different results"):
        high - models.glm("bernoulli", TABLE, EVENTS, errors="robust").predicted_means()
    for other in (loaded, copy.copy(fit), jax.tree.map(lambda a: a, fit)):
        with pytest.raises(ValueError, match="pass the rows to average over as `x`"):
            other.marginal_effects()


def test_a_fit_frees_its_rows_with_itself():
    x = X.copy()
    fit, held = models.glm("bernoulli", x, EVENTS), weakref.ref(x)
    gc.collect()
    fit.marginal_effects()
    del x, fit
    gc.collect(0)
    assert held() is None


@pytest.mark.parametrize("column", ["u", "band", "w", "years"])
def test_an_edit_of_one_row_is_noticed(column):
    table = {n: TABLE[n].to_numpy().copy() for n in ("u", "band")} | {"w": W * 1.0, "years": W / 9}
    fit = models.glm("poisson", table, COUNTS, weights="w", weight_kind="sampling", offset="years")
    fit.marginal_effects()
    table[column][1] = next(value for value in table[column] if value != table[column][1])
    with pytest.raises(ValueError, match="changed in place"):
        fit.marginal_effects()


def test_collinear_columns_spoil_only_their_own_effects():
    with pytest.warns(models.DesignWarning, match="Collinear"):
        fit = models.glm("bernoulli", TABLE.assign(twice=2 * TABLE.u + 1), EVENTS)
    plain, found = models.glm("bernoulli", TABLE, EVENTS), fit.marginal_effects()
    for name in ("u", "twice"):
        assert np.isnan([found[name].estimate, found[name].standard_error]).all()
    for name in ("v", "band=b", "flag"):
        assert_same(found[name], plain.marginal_effects()[name])
    assert_same(fit.predicted_means(at={"u": 1, "twice": 3}), plain.predicted_means(at={"u": 1}))
    assert np.isnan(fit.predicted_means(at={"u": 1}).estimate)


@pytest.mark.parametrize("level", ["a", "c"])
def test_a_separated_level_spoils_only_its_own_figures(level):
    others = (TABLE.band != level).to_numpy()
    with pytest.warns(models.DesignWarning, match="separation"):
        fit = models.glm("bernoulli", TABLE, EVENTS * others)
    plain, found = models.glm("bernoulli", TABLE[others], EVENTS[others]), fit.marginal_effects()
    assert np.isnan(found["band=c"].standard_error)
    assert_same(found["u"], plain.marginal_effects()["u"] * others.mean(), 1e-5)
    means = fit.predicted_means(at={"band": [level, "b"]})
    assert np.isnan(means[level].standard_error)
    assert_same(means["b"], plain.predicted_means(TABLE.assign(band="b")), 1e-5)


def test_a_variance_that_clusters_cannot_show_is_nan():
    towns = np.where(TABLE.band == "c", 0, 1 + np.arange(N) % 29)
    with pytest.warns(models.DesignWarning, match="single cluster"):
        fit = models.glm("normal", TABLE, SIZES, cluster=towns)
    assert np.isnan(fit.standard_errors).sum() == 1
    assert_figures(fit.marginal_effects(), fit.coefficients, fit.standard_errors)


@pytest.mark.parametrize(
    ("options", "given", "message"),
    [
        ({}, {"variables": ["bnad"]}, "no variable of the fit. Did you mean 'band'"),
        ({}, {"variables": []}, "no `variables`"),
        ({}, {"at": {"band": "d"}}, "the level 'd', which the fit did not see"),
        ({}, {"at": {"u": [1, 1.0]}}, "each once"),
        ({}, {"at": {"u": np.nan}}, "finite numbers"),
        ({}, {"by": "town"}, "no column 'town'"),
        ({}, {"weights": -W}, "not be negative"),
        ({"weights": W}, {}, "`weight_kind`"),
        ({"alpha": 0.01, "l1_ratio": 1}, {}, "L1 penalty"),
        ({"offset": X[:, 0] / 99}, {"x": TABLE}, "pass `offset`"),
    ],
)
def test_what_cannot_be_answered_is_refused(options, given, message):
    with pytest.raises(ValueError, match=message):
        models.glm("poisson", TABLE, COUNTS, **options).marginal_effects(**given)


def test_values_at_which_there_is_no_mean_are_refused():
    with pytest.raises(ValueError, match="outside the family's domain"):
        models.glm("gamma", TABLE, SIZES).predicted_means(at={"u": 1e3})


def coverage(draw, runs):
    """Of a slope, a difference and a predicted chance. `draw` gives a fit, and the rows' truth."""
    rng, hits = np.random.default_rng(0), []
    for _ in range(runs):
        fit, rows, chance, rate = draw(rng)
        shares = rows["weights"] / rows["weights"].sum()
        truth = shares @ np.transpose([rate, chance(1) - chance(0), chance(1)])
        found = fit.marginal_effects(**rows), fit.predicted_means(at={"t": True}, **rows)
        lower, upper = np.column_stack([each.interval() for each in found])
        hits.append((lower < truth) & (truth < upper))
    return np.mean(hits, axis=0)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["independent", "clustered", "survey"])
def test_effects_intervals_cover(kind):
    def draw(rng):
        towns, tied = np.arange(400) % 40, kind != "independent"
        table = {"u": rng.normal(size=400), "t": rng.random(400) < 0.4}
        w = rng.lognormal(0, 0.6, 400) if kind == "survey" else np.ones(400)
        # Half the rows share their town's draw, which keeps each row's own chance.
        shared = tied & (rng.random(400) < 0.5)
        draws = np.where(shared, rng.random(40)[towns], rng.random(400))

        def chance(t):
            return expit(-1 + 0.7 * table["u"] + 0.8 * t)

        p = chance(table["t"])
        data = table | {"y": 1.0 * (draws < p), "w": w, "town": towns}
        if kind == "survey":
            fit = maxent.survey(data, weights="w", cluster="town").glm("bernoulli", "y", ["u", "t"])
        else:
            fit = models.glm("bernoulli", table, data["y"], cluster=towns if tied else None)
        return fit, {"x": table, "weights": w}, chance, 0.7 * p * (1 - p)

    found = coverage(draw, 400)
    print(kind, found)  # the manual's figures, with `-s`
    assert np.all(abs(found - 0.95) < 0.035)
