"""Frequency, precision and sampling weights, against repeated rows, statsmodels and R."""

import inspect
import json
import pickle
from functools import partial
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy import stats

from expfam_jax import maxent, models

HERE = Path(__file__).with_name("reference")
R = json.loads((HERE / "figures.json").read_text())
CLAIMS = pd.read_csv(HERE / "claims.csv")
X, W, TOWN = CLAIMS[["x", "band"]], CLAIMS["w"].to_numpy(), CLAIMS["town"].to_numpy()
MATRIX = sm.add_constant(pd.get_dummies(X, drop_first=True)).to_numpy(float)
Y = {"normal": "size", "gamma": "size", "poisson": "count", "bernoulli": "event"}
ERRORS = {"model": {}, "robust": {"errors": "robust"}, "clustered": {"cluster": TOWN}}
pytestmark = pytest.mark.filterwarnings("ignore:cov_type not fully supported")


def fit(family, kind, weights=W, **options):
    return models.glm(family, X, CLAIMS[Y[family]], weights=weights, weight_kind=kind, **options)


def errors(fit):
    return np.append(fit.intercept_error, fit.standard_errors)


def figures(fit):
    numbers = [column for name, column in fit.table().items() if name != "term"]
    return np.hstack([*numbers, fit.count, fit.degrees_of_freedom, *fit.interval(X[:3])])


@pytest.mark.parametrize("family", Y)
def test_precision_weights_are_those_of_r(family):
    ours, theirs, y = fit(family, "precision"), R[family], CLAIMS[Y[family]]
    for name, column in ("estimate", "estimate"), ("error", "standard_error"), ("p", "p_value"):
        assert_allclose(ours.table()[column], theirs[name], rtol=1e-6, err_msg=name)
    assert_allclose([ours.dispersion, ours.deviance], [theirs["dispersion"], theirs["deviance"]])
    assert (ours.count, ours.degrees_of_freedom) == (36, pytest.approx(theirs["freedom"]))
    if family != "gamma":  # for which R's AIC counts the weights as frequencies
        assert_allclose(ours.aic, theirs["aic"])
    for kind, name in ("pearson", "pearson"), ("deviance", "residuals"):
        assert_allclose(ours.residuals(X, y, kind, weights=W)[:4], theirs[name], rtol=1e-6)
    for name in ("robust", "clustered"):
        assert_allclose(errors(fit(family, "precision", **ERRORS[name])), theirs[name], rtol=1e-6)


@pytest.mark.parametrize("family", Y)
def test_sampling_weights_are_those_of_svyglm_but_for_a_factor(family):
    ours, theirs = fit(family, "sampling"), R[family]
    assert_allclose(errors(ours) * np.sqrt(36 / 35), theirs["survey"], rtol=1e-6)
    assert_allclose(ours.deviance, theirs["survey_deviance"])
    assert_allclose(ours.table()["degrees_of_freedom"], theirs["survey_freedom"])
    assert np.isnan(ours.aic) and "36 observations, with sampling weights" in str(ours)
    clustered = errors(fit(family, "sampling", cluster=TOWN))
    assert_allclose(clustered * np.sqrt(32 / 35), theirs["survey_clustered"], rtol=1e-6)


@pytest.mark.parametrize("kind", ["precision", "sampling"])
@pytest.mark.parametrize("name", ["robust", "clustered"])
def test_a_sandwich_under_a_link_is_that_of_statsmodels(kind, name):
    model = sm.GLM(
        CLAIMS["size"], MATRIX, sm.families.Gamma(sm.families.links.Log()), var_weights=W
    )
    options = {"cov_type": "cluster", "cov_kwds": {"groups": TOWN}}
    theirs = model.fit(
        tol=1e-14, use_t=True, **(options if name != "robust" else {"cov_type": "HC0"})
    )
    table = fit("gamma", kind, link="log", **ERRORS[name]).table()
    assert_allclose(table["standard_error"], theirs.bse, rtol=1e-6)
    assert_allclose([table["lower"], table["upper"]], theirs.conf_int().T, rtol=1e-5)
    assert_allclose(table["p_value"], theirs.pvalues, rtol=1e-4)


@pytest.mark.parametrize("name", ERRORS)
@pytest.mark.parametrize("family", ["gamma", "poisson"])
def test_frequency_weights_are_repeated_rows(family, name):
    rows = np.repeat(np.arange(36), W % 4)
    options = {n: v[rows] if n == "cluster" else v for n, v in ERRORS[name].items()}
    long = models.glm(family, X.iloc[rows], CLAIMS[Y[family]].to_numpy()[rows], **options)
    ours = fit(family, "frequency", W % 4, **ERRORS[name])
    assert_allclose(figures(ours), figures(long), rtol=1e-6)
    for figure in ("aic", "deviance", "dispersion"):
        assert_allclose(getattr(ours, figure), getattr(long, figure))


@pytest.mark.parametrize("name", ERRORS)
@pytest.mark.parametrize("kind", ["precision", "sampling"])
def test_neither_the_sum_nor_wholeness_matters_and_zero_is_no_row(kind, name):
    weights, options = W % 4, ERRORS[name]
    kept = weights > 0
    short = models.glm(
        "gamma", X[kept], CLAIMS["size"][kept], weights=weights[kept], weight_kind=kind,
        **{n: v[kept] if n == "cluster" else v for n, v in options.items()},
    )  # fmt: skip
    for scale in (1, np.pi, 1 / weights.sum(), 1e-30, 10**12):
        ours = fit("gamma", kind, weights * scale, **options)
        assert_allclose(figures(ours), figures(short), rtol=1e-6)
        assert_allclose(ours.aic, short.aic)


@pytest.mark.parametrize("family", ["normal", "gamma", "inverse_gaussian"])
def test_a_precise_row_has_a_narrow_distribution(family):
    y = CLAIMS["size"].to_numpy()
    ours = models.glm(family, X, y, weights=W, weight_kind="precision", link="log")
    mean, peer = ours.predict(X), {"normal": "Gaussian", "gamma": "Gamma"}.get(family)
    peer = getattr(sm.families, peer or "InverseGaussian")(sm.families.links.Log())
    assert_allclose(ours.log_likelihood, peer.loglike(y, mean, W, scale=ours.deviance / 36))
    variance = ours.distribution(X, weights=W).variance()
    assert_allclose(variance, ours.dispersion * peer.variance(mean) / W, rtol=1e-5)
    for call in (
        ours.distribution,
        partial(ours.residuals, y=y),
        partial(ours.interval, observation=True),
    ):
        with pytest.raises(ValueError, match="precision weights, so pass `weights`"):
            call(X)


def test_new_observations_have_their_own_precision():
    line = sm.WLS(CLAIMS["size"], MATRIX, W).fit().get_prediction(MATRIX[:5], weights=W[:5])
    found = fit("normal", "precision").interval(CLAIMS[:5], observation=True, weights="w")
    assert_allclose(found, line.conf_int(obs=True).T)
    ours = fit("gamma", "precision", link="log")
    low, high = ours.interval(X[:2], observation=True, weights=[0.1, 1e9])
    shape, stretch = 0.1 / ours.dispersion, stats.t.ppf(0.975, 32) / stats.norm.ppf(0.975)
    alone = stats.gamma(shape / stretch**2, scale=ours.predict(X[:1]) * stretch**2 / shape)
    assert_allclose(high[0], alone.ppf(0.975), rtol=0.02)
    assert_allclose([low[1], high[1]], np.ravel(ours.interval(X[1:2])), rtol=0.02)


@pytest.mark.parametrize("scale", [1, 1 / W.sum()])
def test_weights_of_no_kind_give_a_fit_but_no_errors(scale):
    ours, stated = (
        pickle.loads(pickle.dumps(fit("gamma", None, W * scale))),
        fit("gamma", "precision"),
    )
    assert_allclose(ours.predict(X), stated.predict(X))
    assert "band=b" in str(ours) and "weight_kind" in str(ours) and "observations" not in str(ours)
    assert "coefficients" in dict(inspect.getmembers(ours))
    names = "standard_errors", "intercept_error", "covariance", "count", "degrees_of_freedom"
    for ask in (
        *(partial(getattr, jax.tree.map(np.array, ours), name) for name in names),
        ours.table,
        ours.to_frame,
        partial(ours.interval, X),
        partial(fit, "gamma", None, errors="robust"),
        partial(fit, "gamma", None, cluster=TOWN),
    ):
        with pytest.raises(ValueError, match=r"weight_kind.*frequency.*precision.*sampling"):
            ask()


def test_a_calibrations_weights_are_sampling_weights():
    c = maxent.calibrate(CLAIMS, {}, prior="w")
    ours, theirs = fit("normal", "sampling", c.weights), c.glm("normal", "size", ["x", "band"])
    assert (ours.count, ours.degrees_of_freedom) == (36, pytest.approx(32))
    assert_allclose(errors(ours) * np.sqrt(36 / 35), errors(theirs))


@pytest.mark.parametrize(
    ("kind", "options"), [("precision", {}), ("sampling", {}), ("frequency", {"errors": "robust"})]
)
def test_traced_weights_keep_their_kind(kind, options, x64):
    def both(weights):
        y = CLAIMS["size"].to_numpy()
        found = models.glm("normal", MATRIX[:, 1:], y, weights=weights, weight_kind=kind, **options)
        return found.standard_errors, found.aic, found.count

    for ours, theirs in zip(jax.jit(both)(W % 4 * 0.7), both(W % 4 * 0.7), strict=True):
        assert_allclose(ours, theirs)


@pytest.mark.parametrize("family", ["normal", "poisson"])
def test_shares_are_no_frequencies(family):
    with pytest.warns(models.DesignWarning, match="1 observations.*another `weight_kind`"):
        fit(family, "frequency", W / W.sum())


def test_a_path_takes_a_kind():
    path = models.glm_path(
        "normal", X, CLAIMS["size"], alphas=[1e-9], weights=W, weight_kind="precision"
    )
    assert_allclose(
        [path[0].dispersion, path[0].aic], [R["normal"][n] for n in ("dispersion", "aic")]
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kind": "analytic"}, '"frequency", "precision" or "sampling"'),
        ({"kind": "precision", "weights": None}, "no `weights`"),
        ({"kind": "sampling", "errors": "model"}, "need robust errors"),
    ],
)
def test_a_bad_kind_is_named(options, message):
    with pytest.raises(ValueError, match=message):
        fit("normal", **options)
