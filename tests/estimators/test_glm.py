import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy import sparse
from sklearn import config_context
from sklearn.datasets import load_iris
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import r2_score
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

from expfam_jax import estimators, models
from tests.families import user


@pytest.mark.filterwarnings("ignore::expfam_jax.models.DesignWarning")
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"family": "gamma", "alpha": 0.1},
        {"family": "categorical", "alpha": 0.1},
        {"family": "bernoulli", "alpha": 0.1},
    ],
)
def test_check_estimator(options):
    check_estimator(estimators.GLM(**options), on_skip=None)


def test_coefficients_and_errors_match_statsmodels():
    data = sm.datasets.spector.load()
    ours = estimators.GLM(family="bernoulli").fit(data.exog, data.endog)
    theirs = sm.Logit(data.endog, sm.add_constant(data.exog)).fit(disp=0)
    assert_allclose([ours.intercept_, *ours.coef_], theirs.params)
    assert_allclose(ours.standard_errors_, theirs.bse[1:])
    assert_allclose(ours.predict_proba(data.exog)[:, 1], theirs.predict())
    assert "TUCE" in repr(ours.result_)


def test_the_classifier_matches_logistic_regression():
    x, y = load_iris(return_X_y=True, as_frame=True)
    y = np.array(["setosa", "versicolor", "virginica"])[y]
    ours = estimators.GLM("categorical", alpha=1 / 150).fit(x, y)
    theirs = LogisticRegression(solver="newton-cholesky", tol=1e-12).fit(x, y)
    assert_allclose(ours.coef_, theirs.coef_[1:] - theirs.coef_[0], rtol=1e-6)
    assert np.array_equal(ours.predict(x), theirs.predict(x))
    with pytest.warns(models.DesignWarning, match="separation.*petal"):
        estimators.GLM("categorical").fit(x, y)


@pytest.mark.parametrize("family", ["categorical", "bernoulli"])
def test_two_classes_are_logistic_regression(family):
    x, y = load_iris(return_X_y=True)
    x, y = x[50:], np.array(["", "yes", "no"])[y[50:]]
    ours = estimators.GLM(family, alpha=1 / 200).fit(x, y)
    theirs = LogisticRegression(solver="newton-cholesky", tol=1e-12, C=2).fit(x, y)
    assert_allclose(np.atleast_2d(ours.coef_), theirs.coef_, rtol=1e-6)
    assert_allclose(ours.predict_proba(x), theirs.predict_proba(x), atol=1e-7)
    assert ours.score(x, y) == theirs.score(x, y)
    areas = [
        cross_val_score(e, x, y, cv=2, scoring="roc_auc")
        for e in (ours, theirs.set_params(C=4))  # a fold has half the rows
    ]
    assert_allclose(*areas)


def test_score_takes_an_offset():
    rng = np.random.default_rng(0)
    x, offset = rng.normal(size=(50, 1)), rng.normal(size=50)
    y = rng.poisson(np.exp(x[:, 0] + offset))
    theirs = sm.Poisson(y, sm.add_constant(x), offset=offset).fit(disp=0)
    ours = estimators.GLM("poisson").fit(x, y, offset=offset)
    assert_allclose(ours.score(x, y, offset=offset), r2_score(y, theirs.predict()))


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_bad_entry_is_found_in_a_row_without_weight(value):
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(70_001, 16)), rng.integers(2, size=70_001)
    x[-1, 3] = value
    with pytest.raises(ValueError, match=r"NaN or infinity.*row 70.?000, column 3"):
        estimators.GLM("bernoulli").fit(x, y, sample_weight=np.arange(70_001) < 70_000)


def test_a_family_of_ones_own():
    rng = np.random.default_rng(0)
    x = rng.uniform(size=(200, 2))
    y = rng.rayleigh(1 / np.sqrt(1 + x[:, 0]))
    ours = estimators.GLM(user.rayleigh()).fit(x, y)
    # The square of a Rayleigh variable is exponential.
    assert_allclose(ours.coef_, -estimators.GLM("gamma").fit(x, y**2).coef_)


RNG = np.random.default_rng(0)
X = pd.DataFrame(RNG.normal(size=(60, 2)) * (RNG.random((60, 2)) < 0.5), columns=["a", "b"])
YEARS = pd.Series(RNG.integers(5, 9, 60))
Y = pd.Series(RNG.binomial(YEARS, 0.4))


@pytest.mark.parametrize(
    "name", ["y", "sample_weight", "offset", "exposure", "cluster", "total_count"]
)
def test_a_shuffled_index_is_refused(name):
    ours = estimators.GLM("binomial" if name == "total_count" else "poisson")
    given = {"y": Y} | {name: YEARS}
    ours.fit(X, **given)
    calls = [(ours.fit, given)] + [(ours.score, given)] * (name != "cluster")
    calls += [(ours.predict, {name: YEARS})] * (name in ("offset", "exposure", "total_count"))
    for call, arguments in calls[::-1]:
        with pytest.raises(ValueError, match=f"`{name}` has the index of `X` in another order"):
            call(X, **arguments | {name: YEARS[::-1]})


def test_weights_need_a_kind_for_errors():
    theirs = sm.WLS(Y, sm.add_constant(X), YEARS).fit()
    ours = estimators.GLM(weight_kind="precision").fit(X, Y, YEARS)
    assert_allclose(ours.standard_errors_, theirs.bse[1:])
    ours = estimators.GLM().fit(X, Y, YEARS)
    assert_allclose(ours.coef_, theirs.params[1:])
    assert ours._repr_html_()
    with pytest.raises(ValueError, match="weight_kind"):
        ours.standard_errors_  # noqa: B018
    unweighted = estimators.GLM(weight_kind="sampling").fit(X, Y)
    assert_allclose(unweighted.standard_errors_, sm.OLS(Y, sm.add_constant(X)).fit().HC0_se[1:])


def test_an_exposure_is_routed():
    with config_context(enable_metadata_routing=True):
        ours = estimators.GLM("poisson").set_fit_request(exposure=True)
        ours.set_score_request(exposure=True).set_predict_request(exposure=True)
        pipeline = make_pipeline(StandardScaler(), ours)
        scores = cross_val_score(pipeline, X, Y, cv=2, params={"exposure": YEARS})
        found = pipeline.fit(X, Y, exposure=YEARS).predict(X, exposure=YEARS)
    x = sm.add_constant(X)
    assert_allclose(found, sm.Poisson(Y, x, exposure=YEARS).fit(disp=0).predict())
    half = sm.Poisson(Y[30:], x[30:], exposure=YEARS[30:]).fit(disp=0)
    assert_allclose(scores[0], r2_score(Y[:30], half.predict(x[:30], exposure=YEARS[:30])))


@pytest.mark.parametrize("options", [{}, {"alpha": 0.01, "l1_ratio": 0.5}])
@pytest.mark.parametrize("form", [sparse.csr_array, sparse.csc_matrix, pa.RecordBatch.from_pandas])
def test_sparse_rows_and_record_batches(form, options):
    ours, dense = (estimators.GLM("poisson", **options).fit(x, Y) for x in (form(X), X))
    assert_allclose(ours.standard_errors_, dense.standard_errors_)
    assert_allclose(ours.predict(form(X)), dense.predict(X))
