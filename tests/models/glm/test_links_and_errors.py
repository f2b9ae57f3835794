"""Links, families without a likelihood, sandwich errors and intervals, against statsmodels."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from scipy import stats

from expfam_jax import families, models

F, L = sm.families, sm.families.links
pytestmark = pytest.mark.filterwarnings("ignore::statsmodels.tools.sm_exceptions.DomainWarning")
RNG = np.random.default_rng(0)
X = RNG.normal(size=(600, 3))
GROUPS, YEARS = RNG.integers(30, size=600), RNG.uniform(1, 3, 600)
MEAN = np.exp(1 + X @ [0.2, -0.1, 0] + 0.3 * RNG.normal(size=30)[GROUPS])
COUNTS, AMOUNTS = RNG.negative_binomial(3, 3 / (3 + MEAN)), RNG.gamma(4, MEAN / 4)
EVENTS = (COUNTS > 3) * 1
CASES = {
    "gamma": ("gamma", {"link": "log"}, AMOUNTS, F.Gamma(L.Log())),
    "probit": ("bernoulli", {"link": "probit"}, EVENTS, F.Binomial(L.Probit())),
    "tweedie": ("tweedie", {"power": 1.4}, AMOUNTS * EVENTS, F.Tweedie(var_power=1.4)),
    "cloglog": ("binomial", {"link": "cloglog"}, EVENTS, F.Binomial(L.CLogLog())),
    "relative risk": ("bernoulli", {"link": "log"}, EVENTS, F.Binomial(L.Log())),
    "normal": ("normal", {"link": "log"}, AMOUNTS, F.Gaussian(L.Log())),
    "sqrt": ("poisson", {"link": "sqrt"}, COUNTS, F.Poisson(L.Sqrt())),
    "inverse gaussian": ("inverse_gaussian", {"link": "log"}, AMOUNTS, F.InverseGaussian(L.Log())),
    "known count": (
        "negative_binomial",
        {"link": "log", "total_count": 2.0},
        COUNTS,
        F.NegativeBinomial(alpha=0.5),
    ),
    "rates": ("quasipoisson", {}, AMOUNTS, F.Poisson()),
    "shares": ("quasibinomial", {}, AMOUNTS / (3 + AMOUNTS), F.Binomial()),
}


def errors(fit):
    return np.append(fit.intercept_error, fit.standard_errors)


def peer(y, family, **options):
    return sm.GLM(y, sm.add_constant(X), family).fit(
        tol=1e-14, maxiter=300, tol_criterion="params", **options
    )


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.slow] * (i > 2)) for i, n in enumerate(CASES)]
)
def test_the_fit_is_statsmodels(name):
    family, options, y, theirs = CASES[name]
    fit = pickle.loads(pickle.dumps(models.glm(family, X, y, **options)))
    other = peer(y, theirs, scale="X2" if "quasi" in family else None)
    assert_allclose([fit.intercept, *fit.coefficients], other.params, atol=1e-8)
    assert_allclose([*errors(fit), fit.deviance], [*other.bse, other.deviance], rtol=1e-7)
    assert_allclose(fit.predict(X), other.mu, rtol=1e-7)
    for kind in ("deviance", "pearson", "response"):
        assert_allclose(fit.residuals(X, y, kind), getattr(other, f"resid_{kind}"), atol=1e-6)
    robust = models.glm(family, X, y, errors="robust", **options)
    assert_allclose(errors(robust), peer(y, theirs, cov_type="HC0").bse, rtol=1e-6)
    clustered = peer(y, theirs, cov_type="cluster", cov_kwds={"groups": GROUPS})
    assert_allclose(
        errors(models.glm(family, X, y, cluster=GROUPS, **options)), clustered.bse, rtol=1e-6
    )


def test_a_negative_binomial_fits_its_count_and_takes_an_exposure():
    fit = models.glm("negative_binomial", X, COUNTS, exposure=YEARS)
    model = sm.NegativeBinomial(COUNTS, sm.add_constant(X), exposure=YEARS)
    other = model.fit(model.fit(disp=0).params, method="newton", tol=1e-13, disp=0)
    assert_allclose(
        [fit.intercept, *fit.coefficients, 1 / fit.total_count], other.params, atol=1e-7
    )
    assert_allclose([fit.log_likelihood, fit.aic], [other.llf, other.aic], rtol=1e-11)
    assert_allclose(fit.predict(X, exposure=YEARS), other.predict(), rtol=1e-6)
    with pytest.raises(ValueError, match="pass `exposure`"):
        fit.predict(X)
    with pytest.warns(models.DesignWarning, match="no more than Poisson"):
        even = models.glm("negative_binomial", X, 3 + EVENTS)
    assert_allclose(even.coefficients, peer(3 + EVENTS, F.Poisson()).params[1:], atol=1e-8)


def test_the_summary_shows_the_overdispersion_of_rands_visits():
    data = sm.datasets.randhie.load_pandas()
    fit = models.glm("poisson", data.exog, data.endog)
    other = sm.GLM(data.endog, sm.add_constant(data.exog), F.Poisson()).fit()
    assert_allclose(fit.overdispersion, other.pearson_chi2 / other.df_resid, rtol=1e-8)
    assert 'about 2.5 times as large. Pass errors="robust"' in str(fit)
    assert "times as large" not in str(models.glm("poisson", X, RNG.poisson(3, 600)))


def test_interactions_are_those_of_a_formula():
    table = pd.DataFrame(
        {
            "a": np.array(list("pqr"))[GROUPS % 3],
            "u": X[:, 0],
            "b": np.where(X[:, 1] > 0, "y", "n"),
            "v": X[:, 2],
        }
    )
    fit = models.glm("poisson", table, COUNTS, interactions=[("a", "b"), ("u", "a"), ("u", "v")])
    other = smf.glm("y ~ a * b + u * a + u * v", table.assign(y=COUNTS), family=F.Poisson()).fit(
        tol=1e-13
    )
    named = {
        frozenset(n.replace("[T.", "=").replace("]", "").split(":")): v
        for n, v in other.params.items()
    }
    assert fit.terms[-5:] == ("a=q*b=y", "a=r*b=y", "u*a=q", "u*a=r", "u*v")
    assert_allclose(
        fit.coefficients, [named[frozenset(t.split("*"))] for t in fit.terms], atol=1e-8
    )
    assert_allclose(fit.predict(table[:2]), other.predict(table[:2]), rtol=1e-8)


def test_an_interaction_needs_the_terms_below_it():
    table = {"u": X[:, 0], "a": np.where(GROUPS % 2, "p", "q"), "b": np.where(GROUPS % 3, "y", "n")}
    with pytest.raises(ValueError, match=r"needs \('u', 'b'\) too"):
        models.glm("poisson", table, COUNTS, interactions=[("u", "a", "b")])


def test_intervals_for_means_and_for_observations():
    frame = peer(COUNTS, F.Poisson()).get_prediction(sm.add_constant(X)[:5]).conf_int()
    fit = models.glm("poisson", X, COUNTS)
    assert_allclose(fit.interval(X[:5]), frame.T, rtol=1e-7)
    line = sm.OLS(AMOUNTS, sm.add_constant(X)).fit().get_prediction(sm.add_constant(X)[:5])
    found = models.glm("normal", X, AMOUNTS).interval(X[:5], 0.9, observation=True)
    assert_allclose(found, line.conf_int(obs=True, alpha=0.1).T, rtol=1e-9)

    far, k = np.array([[15.0, 0, 0]]), np.arange(400)
    low, high = np.log(fit.interval(far))[:, 0]
    rates = np.exp(
        stats.norm.ppf((np.arange(4000) + 0.5) / 4000, (low + high) / 2, (high - low) / 3.92)
    )
    mixed = stats.poisson.cdf(k[:, None], rates).mean(axis=1)
    assert_allclose(
        np.ravel(fit.interval(far, observation=True)), mixed.searchsorted([0.025, 0.975]), atol=1
    )


def test_a_shared_entry_makes_a_users_normal_least_squares():
    normal = families.Family(
        log_partition=lambda eta: -(eta[1] ** 2) / (4 * eta[0]) - jnp.log(-eta[0]) / 2,
        statistic=lambda y: jnp.stack([y**2, y]),
        init=[-0.5, 0.0],
    )
    fit, line = (
        models.glm(normal, X, AMOUNTS, shared=[0]),
        sm.OLS(AMOUNTS, sm.add_constant(X)).fit(),
    )
    variance = -0.5 / fit.intercept[0]
    assert_allclose([variance, fit.degrees_of_freedom], [line.ssr / 600, 595], rtol=1e-8)
    assert_allclose(fit.coefficients * variance, np.c_[np.zeros(3), line.params[1:]], atol=1e-8)
    assert not fit.standard_errors[:, 0].any()


@pytest.mark.slow
def test_a_link_and_robust_errors_work_under_jit(x64):
    fit = jax.jit(lambda x, y: models.glm("gamma", x, y, link="log", errors="robust"))(X, AMOUNTS)
    assert_allclose(errors(fit), peer(AMOUNTS, F.Gamma(L.Log()), cov_type="HC0").bse, rtol=1e-6)


@pytest.mark.parametrize(
    ("family", "options", "message"),
    [
        ("poisson", {"link": "logg"}, "Did you mean 'log'"),
        ("normal", {"exposure": YEARS}, 'needs link="log"'),
        ("poisson", {"exposure": YEARS - 2}, "be positive"),
        ("tweedie", {"power": 0.5}, "needs one `power`"),
        ("poisson", {"cluster": np.zeros(600)}, "two clusters"),
        ("poisson", {"errors": "HC1"}, 'must be "robust"'),
        ("poisson", {"shared": [0]}, "not all"),
        ("poisson", {"l1_ratio": 2}, "from 0 to 1"),
    ],
)
def test_bad_options_are_named(family, options, message):
    with pytest.raises(ValueError, match=message):
        models.glm(family, X, COUNTS, **options)


def test_a_family_on_points_gives_the_intervals_of_the_binomial_that_it_is(x64):
    rng, points = np.random.default_rng(0), np.arange(9.0)
    x = rng.normal(size=(200, 1))
    y = rng.binomial(8, 1 / (1 + np.exp(-x[:, 0])))
    own = families.on_points(
        lambda k: k, points, log_base=lambda k: -jax.lax.lgamma(k + 1) - jax.lax.lgamma(9 - k)
    )
    fits = models.glm(own, x, y), models.glm("binomial", x, y, total_count=8)
    np.testing.assert_array_equal(*(fit.interval(x[:30], observation=True) for fit in fits))
    np.testing.assert_allclose(*(fit.deviance for fit in fits), rtol=1e-9)


def test_a_gamma_with_a_log_link_converges_on_heavy_tails():
    """Fisher's scoring takes hundreds of steps on some of these."""
    for seed in range(20):
        rng = np.random.default_rng(seed)
        x = rng.standard_cauchy((60, 3))
        y = rng.gamma(0.3, np.exp(np.clip(x @ rng.normal(size=3), -6, 6)))
        fit = models.glm("gamma", x, y, link="log", max_steps=40)
        ones = np.column_stack([np.ones(60), x])
        scores = (y / fit.predict(x) - 1) @ ones / np.linalg.norm(ones, axis=0)
        np.testing.assert_allclose(scores, 0, atol=1e-6)
