import pickle
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from jax.scipy.special import gammaln
from numpy.testing import assert_allclose
from scipy import optimize, special, stats
from sklearn.linear_model import LogisticRegression, PoissonRegressor

from expfam_jax import ConvergenceError, PrecisionWarning, Status, families, models
from tests.families import user

ROWS = 300


def simulated(rows=ROWS, columns=3, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(rows, columns))
    return rng, x, x @ rng.normal(size=columns) / (2 * columns**0.5)


def own_poisson():
    return families.Family(
        log_partition=lambda eta: jnp.exp(eta[0]),
        statistic=lambda y: y,
        init=[0.0],
        log_base=lambda y: -gammaln(y + 1),
    )


def whole(fit):
    return np.append(fit.intercept, fit.coefficients), np.append(
        fit.intercept_error, fit.standard_errors
    )


def reference(family, x, y, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the inverse link "does not respect the domain"
        model = sm.GLM(y, sm.add_constant(np.asarray(x)), family=family(), **options)
        return model.fit(tol=1e-13, tol_criterion="params", maxiter=40)


def assert_matches(fit, theirs, rtol=1e-7):
    estimate, error = whole(fit)
    assert_allclose(estimate, theirs.params, rtol=rtol, atol=rtol * theirs.bse.min())
    assert_allclose(error, theirs.bse, rtol=rtol)
    assert_allclose(fit.deviance, theirs.deviance, rtol=rtol)
    assert_allclose(fit.dispersion, theirs.scale, rtol=rtol)
    assert_allclose(fit.degrees_of_freedom, theirs.df_resid, rtol=rtol)


@pytest.mark.parametrize(
    ("data", "name", "theirs"),
    [
        pytest.param("spector", "bernoulli", sm.families.Binomial, marks=pytest.mark.quick),
        ("cpunish", "poisson", sm.families.Poisson),
        ("randhie", "poisson", sm.families.Poisson),
        ("scotland", "gamma", sm.families.Gamma),
        ("scotland", "inverse_gaussian", sm.families.InverseGaussian),
        ("longley", "normal", sm.families.Gaussian),
    ],
)
def test_real_data_match_statsmodels(data, name, theirs):
    data = getattr(sm.datasets, data).load()
    fit, theirs = models.glm(name, data.exog, data.endog), reference(theirs, data.exog, data.endog)
    assert_matches(fit, theirs)
    assert_allclose(fit.covariance, theirs.cov_params(), rtol=1e-6)
    assert_allclose(fit.predict(data.exog.iloc[:, ::-1]), theirs.mu, rtol=1e-7)
    scale = theirs.deviance / len(data.endog) if fit.dispersion != 1 else 1.0
    expected = theirs.family.loglike(data.endog.to_numpy(), theirs.mu, scale=scale)
    assert_allclose(fit.log_likelihood, expected, rtol=1e-9)


def test_binomial_counts_per_row_match_statsmodels():
    data = sm.datasets.star98.load()
    counts = data.endog.to_numpy()
    fit = models.glm("binomial", data.exog, counts[:, 0], total_count=counts.sum(axis=1))
    theirs = reference(sm.families.Binomial, data.exog, counts)
    assert_matches(fit, theirs)
    assert_allclose(fit.aic, theirs.aic)
    assert_allclose(fit.table()["p_value"], theirs.pvalues, rtol=1e-5)
    assert_allclose(fit.table(0.9)["lower"], theirs.conf_int(0.1)[:, 0], rtol=1e-6)
    assert_allclose(fit.predict(data.exog, total_count=1), theirs.mu)
    with pytest.raises(ValueError, match="`total_count` varied by row"):
        fit.predict(data.exog)


def test_longley_has_the_certified_digits():
    """NIST's values for the intercept and the year."""
    data = sm.datasets.longley.load()
    fit = models.glm("normal", data.exog, data.endog)
    assert_allclose(whole(fit)[0][[0, -1]], [-3482258.63459582, 1829.15146461355], rtol=1e-10)
    assert_allclose(whole(fit)[1][[0, -1]], [890420.383607373, 455.478499142212], rtol=1e-10)
    assert_allclose(
        fit.table()["p_value"], sm.OLS(data.endog, sm.add_constant(data.exog)).fit().pvalues
    )


def test_categorical_is_the_maximum_entropy_classifier():
    data = sm.datasets.anes96.load()
    x, y = data.exog.to_numpy(), data.endog.to_numpy()
    fit = models.glm("categorical", x, y)
    # statsmodels measures against its first class, and we against the last.
    theirs = sm.MNLogit((y + 1) % 7, sm.add_constant(x)).fit(disp=0, tol=1e-12)
    assert_allclose(whole(fit)[0], theirs.params.ravel(), rtol=1e-7)
    assert_allclose(whole(fit)[1], theirs.bse.ravel(), rtol=1e-7)
    assert_allclose([fit.log_likelihood, fit.deviance], [theirs.llf, -2 * theirs.llf])
    assert_allclose(x.T @ fit.predict(x), x.T @ np.eye(7)[y.astype(int)], rtol=1e-9)

    ridge = models.glm("categorical", x, y, alpha=0.05)
    peer = LogisticRegression(C=1 / (0.05 * len(y)), solver="newton-cholesky", tol=1e-12).fit(x, y)
    assert_allclose(ridge.predict(x), peer.predict_proba(x), rtol=1e-7)


@pytest.mark.parametrize("family", ["poisson", own_poisson()], ids=["catalogue", "own"])
def test_offsets_weights_and_ridge(family):
    rng, x, eta = simulated()
    offset, weights = rng.normal(size=ROWS), rng.integers(0, 4, ROWS)
    y = rng.poisson(np.exp(eta + offset))
    fit = models.glm(family, x, y, offset=offset, weights=weights, weight_kind="frequency")
    theirs = reference(sm.families.Poisson, x, y, offset=offset, freq_weights=weights)
    assert_matches(fit, theirs)
    assert_allclose(fit.log_likelihood, theirs.llf)
    assert_allclose(fit.predict(x, offset=offset), theirs.mu)
    mass = fit.distribution(x, offset=offset).log_prob(y)
    assert_allclose(mass, stats.poisson.logpmf(y, theirs.mu), rtol=1e-4, atol=1e-4)

    ridge = models.glm(family, x, y, weights=weights, alpha=0.3)
    peer = PoissonRegressor(alpha=0.3, solver="newton-cholesky", tol=1e-13).fit(x, y, weights)
    assert_allclose(
        [ridge.intercept, *ridge.coefficients], np.append(peer.intercept_, peer.coef_), rtol=1e-8
    )


@pytest.mark.slow
def test_a_family_with_two_natural_parameters():
    """Both the mean and the variance of this Normal move with the column."""
    rng = np.random.default_rng(1)
    x = rng.uniform(size=ROWS)
    y = rng.normal(x, 1 / np.sqrt(1 + 3 * x))

    def loss(w):
        first, second = w[0] + w[2] * x, w[1] + w[3] * x
        return -stats.norm.logpdf(y, -first / (2 * second), np.sqrt(abs(0.5 / second))).sum()

    theirs = optimize.minimize(loss, [0, -0.5, 1, -1], method="BFGS", jac="3-point", tol=1e-8)
    fit = models.glm(user.normal(), x, y)
    assert_allclose(whole(fit)[0], theirs.x, atol=1e-5)
    assert_allclose(fit.log_likelihood, -theirs.fun)
    assert "deviance undefined" in repr(fit)


def test_a_loss_that_falls_for_ever_has_no_deviance(dtype):
    """The likeliest exponential for a waiting time of zero has an infinite rate."""
    y = np.array([0.0, 1.0, 2.0, 0.5], dtype)
    fit = jax.jit(lambda y: models.glm("exponential", np.zeros((4, 0), dtype), y))
    assert np.isnan(fit(y).deviance)
    assert_allclose(fit(y + 1).deviance, -2 * np.log((y + 1) / (y + 1).mean()).sum(), rtol=1e-5)


@pytest.mark.slow
def test_a_bounded_domain_with_offsets_and_a_numerical_deviance():
    rng, x, _ = simulated()
    offset = rng.uniform(0, 3, ROWS)
    y = rng.exponential(1 / (0.1 + offset + 0.02 * x[:, 0] ** 2))
    fit, gamma = (
        models.glm(name, x**2, y, offset=sign * offset)
        for name, sign in (("exponential", -1), ("gamma", 1))
    )
    assert_allclose(fit.coefficients, -gamma.coefficients, rtol=1e-7)
    assert_allclose(fit.deviance, gamma.deviance)
    with pytest.raises(ValueError, match=r"domain, but x\[1\]"):
        gamma.predict(np.zeros((2, 3)), offset=[1.0, -9.0])


@pytest.mark.parametrize(("size", "shift"), [(1e-30, 0), (1e30, 0), (1, 1e7)])
def test_scales_and_offsets_cost_no_digits(size, shift):
    rng, x, eta = simulated()
    x, y = np.round(x, 0), np.round(64 * (eta + rng.normal(size=ROWS)))
    plain = models.glm("normal", x, y)
    moved = models.glm("normal", (x + shift) / size, (y + 1e3 * shift) * size)
    assert_allclose(moved.coefficients / size**2, plain.coefficients, rtol=1e-7)
    assert_allclose(moved.standard_errors / size**2, plain.standard_errors, rtol=1e-7)


def test_huge_counts_beside_small_ones():
    group = np.arange(ROWS) % 2
    y = np.random.default_rng(0).poisson(np.where(group, 1e9, 2.0))
    fit, (low, high) = models.glm("poisson", group, y), (y[::2].mean(), y[1::2].mean())
    assert_allclose(whole(fit)[0], np.log([low, high / low]), rtol=1e-6)


def test_without_an_intercept_or_without_columns():
    rng, x, eta = simulated()
    y = rng.poisson(np.exp(eta + 1))
    theirs = sm.GLM(y, x + 1, family=sm.families.Poisson()).fit(tol=1e-13)
    fit = models.glm("poisson", x + 1, y, intercept=False)
    assert_allclose([fit.coefficients, fit.standard_errors], [theirs.params, theirs.bse], rtol=1e-6)
    own = models.glm("poisson", sm.add_constant(x), y, intercept=False)
    assert_allclose([own.coefficients, own.standard_errors], whole(models.glm("poisson", x, y)))
    assert_allclose(models.glm("poisson", x[:, :0], y).deviance, theirs.null_deviance)


@pytest.mark.parametrize("rare", [False, True])
@pytest.mark.slow
def test_many_rows_take_the_sampled_path_to_the_same_answer(rare):
    rng, x, eta = simulated(70_001, 16)
    if rare:  # a sample sees nothing of this column, or only one outcome
        x[:, 0] = np.arange(len(x)) % 9000 == 0
    y = rng.uniform(size=len(x)) < special.expit(eta)
    assert_matches(models.glm("bernoulli", x, y), reference(sm.families.Binomial, x, 1.0 * y))


def test_collinear_columns_are_named():
    rng, x, eta = simulated()
    y = rng.poisson(np.exp(eta))
    table = {"a": x[:, 0], "b": x[:, 1], "c": x[:, 2], "d": 2 * x[:, 0] - x[:, 2], "y": y}
    with pytest.warns(models.DesignWarning, match=r"columns 'a', 'c', 'd' of `x`\. "):
        fit = models.glm("poisson", table, "y")
    plain = models.glm("poisson", x, y)
    assert_allclose(fit.predict(table), plain.predict(x))
    assert_allclose(fit.standard_errors, [np.nan, plain.standard_errors[1], np.nan, np.nan])
    assert_allclose(fit.degrees_of_freedom, ROWS - 4)
    assert np.isfinite(models.glm("poisson", table, "y", alpha=0.1).standard_errors).all()
    with pytest.warns(models.DesignWarning, match="columns 0, 1, 2 of `x` and the intercept"):
        models.glm("poisson", np.eye(3)[np.arange(ROWS) % 3], y)


@pytest.mark.parametrize("seed", range(4))
def test_separation_is_named(seed):
    rng, x, eta = simulated(seed=seed)
    table = pd.DataFrame(x, columns=["a", "b", "c"])
    with pytest.warns(models.DesignWarning, match="separation.* by column 'b' of"):
        fit = models.glm("bernoulli", table, x[:, 1] > 0.3)
    assert fit.status == Status.INFEASIBLE
    assert np.array_equal(fit.predict(table).round(6), x[:, 1] > 0.3)

    rare = np.arange(ROWS) < 1 + 4 * seed
    for name, y in ("poisson", rng.poisson(np.exp(eta))), ("bernoulli", rng.random(ROWS) < 0.5):
        y = np.where(rare, name == "bernoulli", y)
        with pytest.warns(models.DesignWarning, match="separation.* by column 'rare' of"):
            fit = models.glm(name, table.assign(rare=rare), y)
        rest = models.glm(name, x[~rare], y[~rare])
        assert_allclose(fit.coefficients[:3], rest.coefficients, rtol=1e-6)
        assert_allclose(fit.standard_errors, [*rest.standard_errors, np.inf], rtol=1e-6)
        assert models.glm(name, table.assign(rare=rare), y, alpha=1e-6).ok


@pytest.mark.parametrize("form", [np.asarray, jnp.asarray, pd.DataFrame])
def test_float32_shares_are_collinear_with_the_intercept(form):
    rng = np.random.default_rng(0)
    shares, y = rng.dirichlet([2, 2, 2], 200), rng.poisson(2, 200)
    with pytest.warns(models.DesignWarning, match="Collinear.*and the intercept"):
        fit = models.glm("poisson", x := form(shares.astype("f")), y)
    assert_allclose(fit.predict(x), reference(sm.families.Poisson, shares[:, 1:], y).mu, rtol=1e-5)


def test_float32_predictions_that_cancel_are_flagged():
    years = np.arange(1990.0, 2020)
    x, y = years[:, None] ** [1, 2, 3], ((years - 2005) / 10) ** 3
    fit = models.glm("normal", x, y)
    assert_allclose(fit.predict(x), y, atol=1e-6)
    with pytest.warns(PrecisionWarning, match="cancel"):
        fit.predict(jnp.asarray(x))


@pytest.mark.parametrize("name", ["claims", 2])
def test_a_response_among_the_predictors_is_left_out(name):
    table = pd.DataFrame({0: [1, 2, 4, 3, 7], name: [1, 0, 3, 9, 2]})
    theirs = reference(sm.families.Poisson, table[0], table[name].to_numpy())
    assert_matches(models.glm("poisson", table, name), theirs)
    with pytest.warns(models.DesignWarning, match=f"{name!r}, which is a predictor too"):
        assert_matches(models.glm("poisson", table, table[name]), theirs)
    with pytest.raises(ValueError, match="a number or column 0"):
        models.glm("poisson", table, name, offset=0)


def test_rows_without_trials_are_no_observations():
    rng, x, eta = simulated(40, 1)
    trials = np.arange(40) % 2 * 9
    y = rng.binomial(trials, special.expit(eta))
    theirs = reference(sm.families.Binomial, x[1::2], np.c_[y, trials - y][1::2])
    assert_matches(models.glm("binomial", x, y, total_count=trials), theirs)
    with pytest.raises(ValueError, match="0 in every row"):
        models.glm("binomial", x, 0 * y, total_count=0)


def test_a_negative_binomial_takes_exposures_in_its_count():
    rng, group = np.random.default_rng(0), np.arange(ROWS) % 2
    years = rng.uniform(1, 9, ROWS)
    y = rng.negative_binomial(2 * years, 1 / (1 + np.exp(0.5 * group)))
    with pytest.raises(ValueError, match=r"no `offset`.*link=.log."):
        models.glm("negative_binomial", group, y, total_count=2, offset=np.log(years))
    fit = models.glm("negative_binomial", group, y, total_count=2 * years)
    rates = np.bincount(group, y) / np.bincount(group, years)
    assert_allclose(fit.predict([0, 1], total_count=2), rates)


def test_progress(capsys):
    rng, x, eta = simulated()
    y, seen = rng.poisson(np.exp(eta)), []
    fit = models.glm("poisson", x, y, progress=lambda step, error: seen.append(step))
    assert seen == list(range(1, fit.steps + 1)) and not capsys.readouterr().err
    models.glm("poisson", x, y, progress=True)
    assert f"step {fit.steps}: error" in capsys.readouterr().err


@pytest.mark.slow
def test_families_tabulated_in_float32():
    rng, x, eta = simulated()
    y = rng.random(ROWS) < special.expit(eta)
    fit = models.glm(families.on_points(lambda y: y, [0.1, 0.3]), x, np.where(y, 0.3, 0.1))
    expected = reference(sm.families.Binomial, x, 1.0 * y).params[1:]
    assert_allclose(fit.coefficients * 0.2, expected, atol=1e-4)
    y = rng.random(ROWS)
    fit = models.glm(families.on_interval(lambda y: y, (0, 1)), x, y)
    assert_allclose(
        fit.coefficients, models.glm("continuous_bernoulli", x, y).coefficients, 0, 1e-4
    )


def test_one_overlapping_pair_is_no_separation():
    x = np.linspace(-1, 1, ROWS)
    y = x > 0
    y[ROWS // 2 - 1 : ROWS // 2 + 1] = True, False
    assert_allclose(
        whole(models.glm("bernoulli", x, y))[0][1],
        LogisticRegression(C=np.inf, solver="newton-cholesky", tol=1e-14).fit(x[:, None], y).coef_,
        rtol=1e-6,
    )
    with pytest.warns(models.DesignWarning, match="the intercept alone"):
        models.glm("poisson", x, np.zeros(ROWS))


@pytest.mark.parametrize(
    ("change", "error", "text"),
    [
        ({"y": [1, 2, -1, 0]}, ValueError, r"support, but y\[2\] is -1"),
        ({"y": [1, 2, 0.5, 0]}, ValueError, r"support, but y\[2\] is 0.5"),
        ({"y": [1, 2, np.nan, 0]}, ValueError, r"y\[2\] is nan"),
        ({"y": [1, 2, 3]}, ValueError, "one entry per row of `x`"),
        ({"y": np.ones((4, 1))}, ValueError, r"`y` must have shape \(4,\)"),
        ({"x": [0, np.inf, 1, 2]}, ValueError, "row 1, column 0"),
        ({"x": {"a": list("abcd")}}, ValueError, "Column 'a'.*another level in every row"),
        ({"weights": [1, -1, 1, 1]}, ValueError, r"weights\[1\] is -1"),
        ({"offset": [1, 2]}, ValueError, "`offset` must have shape"),
        ({"alpha": -1}, ValueError, "`alpha` must be finite and not negative"),
        ({"family": "poison"}, ValueError, "Did you mean 'poisson'"),
        ({"family": families.Poisson(1.0)}, TypeError, "`family` must be"),
        ({"max_steps": 1}, ConvergenceError, "MAX_STEPS"),
        ({"link": "probit"}, ValueError, "`link` cannot be 'probit'"),
        ({"wieghts": "w"}, TypeError, "`wieghts` is no option"),
        ({"family": "categorical", "y": [1, 2, 2, 1]}, ValueError, "class 0 never occurs"),
        ({"family": "categorical", "y": list("abba")}, TypeError, "takes any labels"),
    ],
)
def test_bad_input_is_named(change, error, text):
    with pytest.raises(error, match=text):
        models.glm(**{"family": "poisson", "x": [0, 1, 2, 4], "y": [1, 0, 3, 9]} | change)


def test_a_fit_pickles_and_leaves_jax_alone():
    rng, x, _ = simulated()
    fit = models.glm("gamma", x, rng.gamma(9, size=ROWS))
    assert fit.coefficients.dtype == np.float64 and not jax.config.jax_enable_x64
    assert np.array_equal(pickle.loads(pickle.dumps(fit)).predict(x), fit.predict(x))
    assert_allclose(fit.distribution(x).variance(), fit.dispersion * fit.predict(x) ** 2, rtol=1e-5)


def test_traced_fits_agree_and_fail_loudly(dtype):
    rng, x, eta = simulated(700)
    x, y, offset = (x + 5).astype(dtype), rng.poisson(np.exp(eta)).astype(dtype), 0.1 * eta
    offset, rare = offset.astype(dtype), np.arange(700) < 9
    traced = jax.jit(lambda x, y: models.glm("poisson", x, y, offset=offset))
    fit, eager = traced(x, y), models.glm("poisson", x, y, offset=offset)
    assert fit.coefficients.dtype == dtype
    rtol = 2e-4 if dtype == np.float32 else 1e-8
    assert_allclose(whole(fit), whole(eager), rtol=rtol)
    assert_allclose([fit.deviance, fit.aic], [eager.deviance, eager.aic], rtol=rtol)

    assert traced(x, -y).status == Status.INVALID_INPUT
    separated = traced(np.column_stack([x[:, :2], rare]).astype(dtype), y * ~rare)
    assert separated.status == Status.INFEASIBLE and np.isnan(separated.coefficients).all()
    twice = traced(x[:, [0, 1, 1]], y)
    assert twice.ok and np.isnan(twice.standard_errors).tolist() == [False, True, True]


@pytest.mark.slow
def test_derivatives_of_a_traced_fit(x64):
    rng, x, eta = simulated(40)
    y = eta + rng.normal(size=40)

    def figure(alpha, y):
        fit = models.glm("normal", x, y, alpha=alpha, intercept=False)
        return fit.coefficients.sum() + fit.standard_errors.sum()

    step = rng.normal(size=40)
    slopes = jax.jit(jax.vmap(jax.grad(figure, (0, 1)), (0, None)))(jnp.array([0.1, 1.0]), y)
    for alpha, by_alpha, by_y in zip([0.1, 1.0], *slopes, strict=True):
        change = figure(alpha + 1e-6, y + 1e-6 * step) - figure(alpha - 1e-6, y - 1e-6 * step)
        assert_allclose(by_alpha + by_y @ step, change / 2e-6, rtol=1e-6)
