"""What variational message passing needs: responsibilities, expectations and half-known normals."""

import numpy as np
import pandas as pd
import pytest
from scipy import special, stats
from sklearn.mixture import BayesianGaussianMixture

from expfam_jax import families as F

RNG = np.random.default_rng(0)
X, R = RNG.normal(size=(9, 2)), RNG.dirichlet(np.ones(3), 9)
LOC, SPD = np.array([0.3, -1.2]), np.array([[2.1, 0.4], [0.4, 1.3]])
OTHER = np.array([[0.7, -0.3], [-0.3, 0.9]])
BETA, GAMMA = stats.beta(2.5, 4), stats.gamma(3.5, scale=1 / 2)
slow = pytest.mark.slow


@pytest.mark.parametrize(
    ("likelihood", "prior", "known", "frozen", "log_prob"),
    [
        (
            F.Binomial,
            (F.Beta, 2.5, 4),
            {"total_count": 5},
            BETA,
            lambda x, p: stats.binom.logpmf(x, 5, p),
        ),
        pytest.param(F.Bernoulli, (F.Beta, 2.5, 4), {}, BETA, stats.bernoulli.logpmf, marks=slow),
        pytest.param(
            F.Geometric,
            (F.Beta, 2.5, 4),
            {},
            BETA,
            lambda x, p: stats.geom.logpmf(x + 1, p),
            marks=slow,
        ),
        pytest.param(
            F.NegativeBinomial,
            (F.Beta, 2.5, 4),
            {"total_count": 2.5},
            BETA,
            lambda x, p: stats.nbinom.logpmf(x, 2.5, 1 - p),
            marks=slow,
        ),
        (F.Categorical, (F.Dirichlet, [4, 2.5]), {}, BETA, stats.bernoulli.logpmf),
        (F.Poisson, (F.Gamma, 3.5, 2), {}, GAMMA, stats.poisson.logpmf),
        (F.Exponential, (F.Gamma, 3.5, 2), {}, GAMMA, lambda x, r: np.log(r) - r * x),
        (
            F.Normal,
            (F.Normal, 1, 2),
            {"scale": 0.7},
            stats.norm(1, 2),
            lambda x, m: stats.norm.logpdf(x, m, 0.7),
        ),
        (
            F.Normal,
            (F.Gamma, 3.5, 2),
            {"loc": 0.7},
            GAMMA,
            lambda x, t: stats.norm.logpdf(x, 0.7, t**-0.5),
        ),
    ],
)
def test_the_expected_log_likelihood_agrees_with_quadrature(
    x64, likelihood, prior, known, frozen, log_prob
):
    x = np.array([0, 1, 3][: 2 + (likelihood not in (F.Bernoulli, F.Categorical))])
    theta = frozen.ppf(special.expit(nodes := np.arange(-32, 32, 0.25)))
    weights = special.expit(nodes) * special.expit(-nodes) / 4
    model = F.Conjugate(likelihood, prior[0](*prior[1:]), **known)
    wanted = log_prob(x[:, None], theta) @ weights
    np.testing.assert_allclose(model.expected_log_likelihood(x), wanted, rtol=1e-9)


def vector_pairs():
    """A prior, what is known, a value of θ, and the rows' mean and covariance at that θ."""
    by_row, inverse = SPD * np.arange(1, 10)[:, None, None], np.linalg.inv(OTHER)
    yield (
        F.MultivariateNormal(LOC, OTHER),
        {"precision_matrix": np.linalg.inv(SPD)},
        -LOC,
        -LOC,
        SPD,
    )
    yield F.Wishart(3.5, SPD), {"loc": LOC}, inverse, LOC, OTHER
    lower = np.linalg.cholesky(OTHER)
    yield (
        F.MultivariateNormal(LOC, scale_tril=lower),
        {"covariance_matrix": by_row},
        LOC,
        LOC,
        by_row,
    )
    yield F.InverseWishart(3.5, SPD), {"loc": X[::-1] / 2}, OTHER, X[::-1] / 2, OTHER


@pytest.mark.parametrize("which", [0, 1, pytest.param(2, marks=slow), pytest.param(3, marks=slow)])
def test_a_half_known_normal_obeys_bayes_rule_in_each_column(x64, which):
    prior, known, theta, loc, covariance = list(vector_pairs())[which]
    model, weights = F.Conjugate(F.MultivariateNormal, prior, **known), R * [1, 3, 0]
    each = zip(
        X, np.broadcast_to(loc, X.shape), np.broadcast_to(covariance, (9, 2, 2)), strict=True
    )
    likelihood = [stats.multivariate_normal.logpdf(*row) for row in each] @ weights
    after, evidence = model.update(X, weights), model.log_marginal_likelihood(X, weights)
    joint = prior.log_prob(theta) + likelihood
    np.testing.assert_allclose(after.prior.log_prob(theta) + evidence, joint, rtol=1e-11)

    # At the exact posterior the lower bound is tight.
    spread = {name: v[:, None] if len(v) == 9 else v for name, v in known.items()}
    expected = after.expected_log_likelihood(X[:, None], **spread)
    bound = (weights * expected).sum(axis=0) - F.kl(after.prior, prior)
    np.testing.assert_allclose(bound, evidence, atol=1e-11)
    alone = model.log_marginal_likelihood(X, np.eye(9)[:, :3])
    np.testing.assert_allclose(model.log_predictive(X)[:3], alone, rtol=1e-11)
    if which < 2:
        summary = F.MultivariateNormal.summarize(X, weights[:, 1])
        np.testing.assert_allclose(model.log_marginal_likelihood(summary), evidence[1], rtol=1e-11)


def test_a_known_mean_gives_student_t_and_may_vary_by_column(dtype):
    x, locs = (1e3 + X[:, :1]).astype(dtype), np.array([999, 1000, 1002], dtype)
    model = F.Conjugate(F.Normal, F.InverseGamma(3.5, 2.0), loc=locs)
    wanted = stats.t.logpdf(x, 7, locs, (2 / 3.5) ** 0.5)
    np.testing.assert_allclose(model.log_predictive(x), wanted, rtol=1e-5)
    posterior = model.posterior(x, R.astype(dtype))
    np.testing.assert_allclose(posterior.concentration, 3.5 + R.sum(axis=0) / 2, rtol=1e-6)
    np.testing.assert_allclose(posterior.scale, 2 + (R * (x - locs) ** 2).sum(0) / 2, rtol=1e-6)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("kind", ["full", "diag"])
def test_a_variational_mixture_agrees_with_scikit_learn(x64, kind):
    x = np.vstack([X, 3 + X[::-1] ** 2])
    before, after = (
        BayesianGaussianMixture(
            n_components=3, covariance_type=kind, reg_covar=0, max_iter=steps, tol=0,
            weight_concentration_prior_type="dirichlet_distribution", random_state=0,
            init_params="random", weight_concentration_prior=0.4, mean_prior=LOC,
            mean_precision_prior=0.3, degrees_of_freedom_prior=3,
            covariance_prior=SPD if kind == "full" else np.diag(SPD),
        ).fit(x)
        for steps in (4, 5)
    )  # fmt: skip
    r = before.predict_proba(x)
    if kind == "full":
        prior = F.NormalWishart(LOC, 0.3, 3, np.linalg.inv(SPD))
        parts = F.Conjugate(F.MultivariateNormal, prior).update(x, r)
        scores = parts.expected_log_likelihood(x[:, None])
    else:
        prior = F.NormalGamma(LOC, 0.3, 1.5, np.diag(SPD) / 2)
        parts = F.Conjugate(F.Normal, prior).update(x, r[..., None])
        # For its second dimension, scikit-learn takes the digamma of a Wishart.
        shape = np.asarray(parts.prior.concentration[:, 0])
        scores = parts.expected_log_likelihood(x[:, None]).sum(axis=-1)
        scores += (special.digamma(shape - 0.5) - special.digamma(shape)) / 2
    np.testing.assert_allclose(parts.prior.loc, after.means_, rtol=1e-10)
    shares = F.Conjugate(F.Categorical, F.Dirichlet(0.4 + r.sum(axis=0)))
    scores += shares.expected_log_likelihood(np.arange(3))
    np.testing.assert_allclose(special.softmax(scores, axis=1), after.predict_proba(x), atol=1e-10)


def test_bad_columns_and_known_parameters_are_named():
    model = F.Conjugate(F.MultivariateNormal, F.MultivariateNormal(LOC, SPD))
    named = F.Conjugate(F.MultivariateNormal, F.Wishart(3.5, SPD), loc=pd.Series(LOC, ["a", "b"]))
    for error, message, call in [
        (TypeError, "needs `covariance_matrix=`.*NormalWishart", lambda: model.posterior(X)),
        (TypeError, "only one", lambda: model.posterior(X, covariance_matrix=SPD, scale_tril=SPD)),
        (ValueError, "to match `prior`", lambda: model.posterior(X, scale_tril=np.eye(3))),
        (ValueError, "a row for each row", lambda: named.posterior(X, R.T)),
        (ValueError, "row 0, column 2", lambda: named.posterior(X, R * [1, 1, -1])),
        (ValueError, "`weights` has", lambda: named.posterior(np.stack([X, X], axis=1), R)),
        (ValueError, "columns", lambda: named.posterior(pd.DataFrame(X, columns=["a", "c"]))),
    ]:
        with pytest.raises(error, match=message):
            call()
