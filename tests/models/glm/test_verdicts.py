"""Errors that the data cannot show, maxima on an edge, and tables whose columns agree."""

import jax
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from scipy import optimize, stats

from expfam_jax import ConvergenceError, Status, maxent, models
from expfam_jax._glm import host

RNG = np.random.default_rng(0)
GROUP = np.repeat(list("abcdef"), 10)
TABLE = pd.DataFrame({"g": GROUP, "u": RNG.normal(size=60), "y": RNG.poisson(4, 60)})
CODES = np.arange(60) // 10


def errors(fit):
    return np.append(fit.intercept_error, fit.standard_errors)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("normal", {}),
        ("normal", {"alpha": 1e-3}),
        ("poisson", {"intercept": False}),
        (
            "poisson",
            {"link": "sqrt", "weights": np.exp(TABLE["u"].to_numpy()), "weight_kind": "sampling"},
        ),
    ],
)
@pytest.mark.parametrize("cluster", [GROUP, CODES // 2], ids=["itself", "coarser"])
def test_a_factor_within_clusters_has_no_errors(family, options, cluster):
    with pytest.warns(models.DesignWarning, match="'g=b'.*unknown.*single cluster"):
        fit = models.glm(family, TABLE[["g", "y"]], "y", cluster=cluster, **options)
    assert np.isnan(fit.standard_errors).all() and np.isnan(fit.table()["p_value"]).all()


@pytest.mark.parametrize("scale", [1, 1e9])
def test_the_other_errors_stand_beside_fixed_effects(scale):
    table = TABLE.assign(u=TABLE["u"] * scale)
    with pytest.warns(models.DesignWarning, match="'g=f' of `x` and the intercept are unknown"):
        fit = models.glm("normal", table, "y", cluster=GROUP)
    theirs = smf.ols("y ~ g + u", TABLE).fit(cov_type="cluster", cov_kwds={"groups": CODES})
    assert_allclose(errors(fit), [np.nan] * 6 + [theirs.bse["u"] / scale])


def test_one_treated_cluster_or_row_has_no_error():
    for treated, options in (
        (CODES == 2, {"cluster": GROUP}),
        (TABLE.index == 2, {"errors": "robust"}),
    ):
        x = np.column_stack([TABLE["u"], treated])
        with pytest.warns(models.DesignWarning, match="of column 1 of `x` are unknown"):
            fit = models.glm("normal", x, TABLE["y"], **options)
        assert np.isnan(errors(fit)).tolist() == [False, False, True]
        assert np.isfinite(fit.interval(x[:2])).all()
        with pytest.raises(ValueError, match=r"finite standard error, but x\[2"):
            fit.interval(x)
    traced = jax.jit(lambda x: models.glm("normal", x, TABLE["y"].to_numpy(), errors="robust"))
    assert_allclose(errors(traced(x)), errors(fit), rtol=1e-4)


@pytest.mark.parametrize("clusters", [2, 3, 6])
def test_few_clusters_alone_are_no_fault(clusters):
    x, groups = np.random.default_rng(1).normal(size=(60, 8)), CODES % clusters
    theirs = sm.OLS(TABLE["y"], sm.add_constant(x)).fit(
        cov_type="cluster", cov_kwds={"groups": groups}
    )
    assert_allclose(errors(models.glm("normal", x, TABLE["y"], cluster=groups)), theirs.bse)


@pytest.mark.parametrize("empty", "af")
@pytest.mark.parametrize("family", ["poisson", "bernoulli"])
def test_a_group_of_zeros_under_the_identity_link(family, empty):
    y = (TABLE["y"] if family == "poisson" else TABLE["y"] > 3) * (empty != GROUP) * 1
    with pytest.warns(models.DesignWarning, match="at the edge.*10 of them"):
        fit = models.glm(family, {"g": GROUP}, y, link="identity")
    mean = y.groupby(GROUP).mean().to_numpy()
    variance = (mean if family == "poisson" else mean * (1 - mean)) / 10
    assert fit.ok
    assert_allclose(fit.predict({"g": list("abcdef")}), mean, atol=1e-7)
    wanted = [variance[0] ** 0.5 or np.nan, *np.sqrt(variance[0] + variance[1:])]
    assert_allclose(errors(fit), wanted, rtol=1e-6)


def test_a_risk_of_one_beside_a_risk_of_zero():
    y = np.where(GROUP == "b", 1, np.where(GROUP == "c", 0, TABLE["y"] > 3))
    with pytest.warns(models.DesignWarning) as caught:
        fit = models.glm("bernoulli", {"g": GROUP}, y, link="log")
    assert "mainly by column 'g=c' of" in str(caught[0].message) and "edge" in str(
        caught[1].message
    )
    risk = np.bincount(CODES, y)[[0, 3]] / 10
    assert_allclose(
        fit.standard_errors[1:3], [np.inf, np.sqrt(np.sum(1 / risk - 1) / 10)], rtol=1e-6
    )


def test_a_line_that_touches_zero():
    u = np.linspace(0, 1, 60)
    y = np.random.default_rng(0).poisson(np.maximum(10 * u - 2, 0))
    with pytest.warns(models.DesignWarning, match="1 of them, first in row 0"):
        fit = models.glm("poisson", u, y, link="identity")
    theirs = optimize.minimize(
        lambda b: -stats.poisson.logpmf(y, b[0] + b[1] * u).sum(),
        [1, 1],
        bounds=[(1e-12, 9)] * 2,
        tol=1e-14,
    )
    assert_allclose([fit.intercept, *fit.coefficients], theirs.x, atol=1e-5)


def test_intervals_keep_their_digits_far_from_zero():
    near, far = (TABLE.assign(u=TABLE["u"].round(2) * 100 + shift) for shift in (0, 1.7e9))
    for make in (
        lambda t: models.glm("poisson", t, "y", errors="robust"),
        lambda t: maxent.calibrate(t, {}).glm("normal", "y", ["u", "g"]),
    ):
        assert_allclose(make(far).interval(far), make(near).interval(near), rtol=1e-6)


def test_a_fit_that_float32_cannot_hold_is_eager_or_refused():
    x, y = TABLE["u"].to_numpy(), TABLE["y"].to_numpy()
    near, far = (models.glm("normal", x, y + shift) for shift in (0, 1e9))
    wanted = near.distribution(x).log_prob(y)
    assert_allclose(far.distribution(x).log_prob(y + 1e9), wanted, rtol=1e-5)
    far = models.glm("poisson", x + 1e9, y)
    for way in (jax.jit(far.predict), jax.device_put(far).predict, jax.jit(far.distribution)):
        with pytest.raises(ValueError, match="x64"):
            way(x + 1e9)


@pytest.mark.parametrize("targets", [{}, {"v": 0.1}])
def test_a_surveys_factor_within_clusters_has_no_errors(targets):
    table = TABLE.assign(v=np.cos(TABLE["u"] * 9), w=np.exp(TABLE["u"] / 2), treated=CODES == 2)
    c = maxent.calibrate(table, targets, prior="w")
    for predictors, lost in (["g", "u"], [0, 1, 2, 3, 4, 5]), (["u", "treated"], [2]):
        with pytest.warns(models.DesignWarning, match="unknown.*single cluster"):
            fit = c.glm("normal", "y", predictors, cluster="g")
        assert np.flatnonzero(np.isnan(fit.table()["p_value"])).tolist() == lost
    assert np.isfinite(errors(c.glm("normal", "y", ["g", "u"]))).all()


def surveyed(**design):
    c = maxent.calibrate(TABLE.assign(w=np.exp(TABLE["u"] / 2)), {}, prior="w")
    return c.glm("normal", "y", ["u"], **design)


@pytest.mark.parametrize(
    "make",
    [
        lambda: models.glm("poisson", TABLE[5:17], "y", errors="robust"),
        lambda: models.glm("normal", TABLE[["u", "y"]], "y", cluster=GROUP, intercept=False),
        surveyed,
        lambda: surveyed(cluster="g", intercept=False),
    ],
)
def test_the_columns_of_a_table_agree(make):
    table = make().table(0.9)
    t, error = stats.t(table["degrees_of_freedom"]), table["standard_error"]
    assert_allclose(table["statistic"], table["estimate"] / error)
    assert_allclose(table["p_value"], 2 * t.sf(abs(table["statistic"])))
    assert_allclose(table["upper"], table["estimate"] + t.ppf(0.95) * error)


@pytest.mark.parametrize("way", ["plain", "absorbed", "lasso", "clusters", "count", "jax"])
def test_without_throw_a_fit_that_stops_short_is_nan(way, monkeypatch):
    family, x, y = "poisson", TABLE[["g", "u"]], TABLE["y"].to_numpy()
    options = {"lasso": {"alpha": 1e-3, "l1_ratio": 1}, "clusters": {"cluster": np.arange(60) % 20}}
    options = options.get(way, {})
    if way == "absorbed":
        monkeypatch.setattr(host, "MANY_COLUMNS", 3)
    if way == "count":
        family, y = "negative_binomial", y**2
    if way == "jax":
        x, y = jax.numpy.asarray(TABLE[["u"]].to_numpy()), y * (TABLE["u"].to_numpy() > 0)
    with pytest.raises(ConvergenceError, match="MAX_STEPS"):
        models.glm(family, x, y, max_steps=1, **options)
    fit = models.glm(family, x, y, max_steps=1, throw=False, **options)
    assert (fit.ok, fit.status, fit.steps) == (False, Status.MAX_STEPS, 1)
    assert np.isnan([fit.intercept, *fit.coefficients, *errors(fit), fit.deviance, fit.aic]).all()
    assert way != "count" or np.isnan(fit.total_count)
    assert "MAX_STEPS" in repr(fit)
    quiet, usual = (models.glm(family, x, y, throw=throw, **options) for throw in (False, True))
    assert quiet.ok
    assert_allclose(quiet.coefficients, usual.coefficients, rtol=0)


@pytest.mark.parametrize("options", [{}, {"alpha": 0.1, "l1_ratio": 1}])
def test_without_throw_no_start_is_a_status_and_bad_input_an_error(options):
    x, y, options = np.array([-1.0, 1, 2]), np.array([1.0, 2, 3]), options | {"intercept": False}
    with pytest.raises(ConvergenceError, match="No coefficients were found"):
        models.glm("gamma", x, y, **options)
    fit = models.glm("gamma", x, y, throw=False, **options)
    assert fit.status == Status.STALLED
    assert np.isnan(fit.coefficients).tolist() == [True]
    with pytest.raises(ValueError, match="`x` must be finite"):
        models.glm("gamma", x * [1, np.nan, 1], y, throw=False, **options)
    with pytest.raises(ValueError, match="support"):
        models.glm("gamma", x, -y, throw=False, **options)


def test_a_path_has_a_status_for_each_penalty():
    path = models.glm_path("poisson", TABLE, "y", alphas=[100, 1e-3], max_steps=1, throw=False)
    assert path.status.tolist() == [Status.OK, Status.MAX_STEPS]
    assert path.ok.tolist() == np.isfinite(path.deviances).tolist() == [True, False]
    assert path.steps[1] == 1
