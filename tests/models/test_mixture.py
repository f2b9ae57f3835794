import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import optimize, special, stats
from sklearn.mixture import GaussianMixture

from expfam_jax import ConvergenceError, InfeasibleError, Status, families, models
from expfam_jax.families import Bernoulli, MultivariateNormal, Normal, Poisson
from expfam_jax.models._mixture.passes import scorer
from tests import shared
from tests.families import user

N = 272  # as in Old Faithful; one size, so that few fits compile
FIRST = np.arange(N) < 180


def fit(family, x, components=2, **options):
    return models.mixture(family, x, components, key=jax.random.key(0), **options)


def two(first, second):
    return np.concatenate([first[FIRST], second[~FIRST]])


def normals(*parameters, dtype=np.float32):
    noise = np.random.default_rng(0).normal(size=N)
    return two(*(loc + scale * noise for loc, scale in parameters)).astype(dtype)


def responsibilities(result, x, log_density, rtol):
    """By SciPy's densities, after checking the fit's likelihood against them."""
    joint = log_density + np.log(np.asarray(result.weights, float))
    total = special.logsumexp(joint, axis=1)
    assert result.ok and np.all(np.diff(result.history) >= 0)
    assert result.history[result.steps] == result.history[-1] == result.log_likelihood
    np.testing.assert_allclose(result.log_likelihood, total.sum(), rtol=rtol)
    np.testing.assert_allclose(result.log_prob(x), total, rtol=rtol, atol=rtol)
    return np.exp(joint - total[:, None])


def test_matches_scikit_learn_on_old_faithful(x64):
    x = np.loadtxt(shared.path("data/faithful.csv"), delimiter=",", skiprows=1)
    ours = fit(MultivariateNormal, x, tolerance=1e-14)
    peer = GaussianMixture(2, reg_covar=0, tol=1e-14, random_state=0).fit(x)
    order = np.argsort(-peer.weights_)
    assert ours.ok
    np.testing.assert_allclose(ours.weights, peer.weights_[order], rtol=1e-6)
    np.testing.assert_allclose(ours.components.loc, peer.means_[order], rtol=1e-6)
    np.testing.assert_allclose(ours.components.covariance(), peer.covariances_[order], rtol=1e-6)
    np.testing.assert_allclose(ours.bic, peer.bic(x), rtol=1e-12)
    np.testing.assert_allclose(ours.log_prob(x), peer.score_samples(x), rtol=1e-6)
    np.testing.assert_allclose(ours.responsibilities(x), peer.predict_proba(x)[:, order], atol=1e-6)
    np.testing.assert_array_equal(order[ours.predict(x)], peer.predict(x))


@pytest.mark.parametrize("columns", [1, 12, 13, 33, 130])
def test_a_normals_scores_are_scipys_at_any_width(columns, x64):
    rng = np.random.default_rng(0)
    x, loc = rng.normal(size=(64, columns)), rng.normal(size=(2, columns))
    roots = rng.normal(size=(2, columns, 2 * columns))
    member = MultivariateNormal(loc, roots @ roots.mT)
    scores = jax.jit(lambda member, x: scorer(member.family, member)(x))(member, x)
    expected = [
        stats.multivariate_normal(m, r @ r.T).logpdf(x) for m, r in zip(loc, roots, strict=True)
    ]
    np.testing.assert_allclose(scores, expected, rtol=1e-11)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_steps_over_many_blocks_are_scikit_learns_in_float32_far_from_the_origin():
    rng = np.random.default_rng(0)
    means = 1e4 + np.array([[0.0] * 5, [1.0] * 5, [3e3] * 5])
    x = (means[np.sort(rng.integers(3, size=30_001))] + rng.normal(size=(30_001, 5))).astype("f4")
    eyes = np.tile(np.eye(5), (3, 1, 1))
    init = MultivariateNormal(np.float32(means + 0.5), np.float32(eyes))
    with pytest.warns(RuntimeWarning, match="did not converge in 3 steps"):
        ours = models.mixture(MultivariateNormal, x, 3, init=init, max_steps=3)
    start = {"weights_init": np.ones(3) / 3, "means_init": means + 0.5, "precisions_init": eyes}
    peer = GaussianMixture(3, reg_covar=0, tol=0, max_iter=3, init_params="random", **start)
    peer.fit(x.astype(float))
    assert ours.status == Status.MAX_STEPS and ours.weights.dtype == np.float32
    np.testing.assert_allclose(ours.components.loc, peer.means_, atol=2e-3, rtol=0)  # two roundings
    np.testing.assert_allclose(ours.components.covariance(), peer.covariances_, atol=1e-3)
    np.testing.assert_allclose(ours.history[2] / len(x), peer.lower_bound_, rtol=1e-5)


@pytest.mark.parametrize(
    "parameters",
    [
        [(1e4, 1), (1e4 + 30, 2)],
        [(0, 1), (1e4, 1)],
        [(0, 1e-20), (1e-18, 2e-20)],
        [(0, 1e20), (1e22, 1e20)],
    ],
)
@pytest.mark.slow
def test_float32_keeps_its_digits_at_any_offset_and_scale(parameters):
    x = normals(*parameters)
    result = fit(Normal, x)
    groups = x[FIRST].astype(float), x[~FIRST].astype(float)
    assert result.ok and result.weights.dtype == np.float32
    np.testing.assert_allclose(result.components.scale, [g.std() for g in groups], rtol=1e-5)
    np.testing.assert_allclose(result.components.loc, [g.mean() for g in groups], rtol=1e-5)
    np.testing.assert_array_equal(result.predict(x), ~FIRST)


def test_weights_count_as_repeats_and_a_row_without_weight_is_ignored():
    x, counts = normals((0, 1), (4, 1)), np.tile([2, 0], N // 2)
    repeated = fit(Normal, np.repeat(x, counts))
    weighted = fit(Normal, np.where(counts > 0, x, np.float32(1e30)), weights=counts)
    np.testing.assert_allclose(weighted.components.loc, repeated.components.loc, atol=5e-3)
    np.testing.assert_allclose(weighted.bic, repeated.bic, rtol=1e-5)


def test_a_collapse_is_held_and_reported_and_the_likelihood_still_rises():
    x = np.where(FIRST, normals((0, 1), (0, 1)), np.float32(1.5))
    with pytest.warns(RuntimeWarning, match=r"Components \[1\] of the mixture collapsed"):
        result = fit(Normal, x, prior=None)
    assert result.status == Status.INFEASIBLE and result.collapsed.tolist() == [False, True]
    assert result.components.loc[1] == pytest.approx(1.5) and result.components.scale[1] > 0
    assert result.steps > 3 and result.history[-1] > result.history[0]
    np.testing.assert_allclose(result.components.scale[0], x[FIRST].std(), rtol=1e-2)
    np.testing.assert_allclose(result.log_prob(x).sum(), result.log_likelihood, rtol=1e-4)


@pytest.mark.quick
def test_a_poisson_component_of_zeros_is_no_collapse():
    x = two(np.random.default_rng(0).poisson(3.0, N), np.zeros(N)).astype(np.float32)
    result = fit(Poisson, x)
    positive = x[x > 0].mean()  # the zero-inflated Poisson's maximum solves one equation
    rate = optimize.brentq(lambda r: r / -np.expm1(-r) - positive, 0.1, 10)
    responsibilities(result, x, stats.poisson.logpmf(x[:, None], result.components.rate), 1e-5)
    np.testing.assert_allclose(result.components.rate, [rate, 0], atol=1e-2)
    far = fit(Poisson, np.where(FIRST, x + 1000, 0))
    assert far.ok and far.components.rate[1] < 1e-9


@pytest.mark.slow
def test_a_users_family_reaches_the_maximum(x64):
    x = np.random.default_rng(0).rayleigh(np.where(FIRST, 1.0, 5.0))
    result = fit(user.rayleigh(), x)

    def loss(p):
        parts = stats.rayleigh.pdf(x[:, None], scale=p[1:])
        return -np.log(parts @ [p[0], 1 - p[0]]).sum()

    best = optimize.minimize(loss, [0.6, 1, 5], bounds=[(0.1, 0.9), (0.1, 9), (0.1, 9)], tol=1e-13)
    assert result.ok and result.log_likelihood == pytest.approx(-best.fun, abs=1e-6)
    scales = (-2 * np.asarray(result.components.natural)[:, 0]) ** -0.5
    np.testing.assert_allclose([result.weights[0], *scales], best.x, rtol=1e-4)
    draws = result.sample(jax.random.key(1), 20_000)

    def cdf(t):
        return stats.rayleigh.cdf(t[:, None], scale=scales) @ np.asarray(result.weights)

    assert stats.kstest(np.asarray(draws), cdf).pvalue > 1e-3


@pytest.mark.slow
def test_bernoulli_columns_may_be_certain_within_a_component():
    chances = np.array([[0.9, 0.8, 0.1, 0.0, 1.0, 0.5], [0.2, 0.1, 0.9, 0.7, 0.0, 0.5]])
    x = np.random.default_rng(0).random((N, 6)) < chances[1 - FIRST]
    result = fit(Bernoulli, x)
    logits = np.asarray(result.components.logits, float)
    log_density = special.log_expit(np.where(x[:, None], logits, -logits)).sum(axis=-1)
    responsibilities(result, x, log_density, 1e-5)
    exact = [x[FIRST].mean(axis=0), x[~FIRST].mean(axis=0)]
    np.testing.assert_allclose(result.components.probs, exact, atol=1e-2)
    assert result.bic == pytest.approx(13 * np.log(N) - 2 * float(result.log_likelihood))
    assert result.sample(jax.random.key(0), (4, 3)).shape == (4, 3, 6)


@pytest.mark.slow
def test_a_product_of_gamma_and_von_mises_fisher_is_a_fixed_point(x64):
    rng = np.random.default_rng(0)
    sizes = two(rng.gamma(3, 1, N), rng.gamma(20, 0.3, N))
    ways = two(*(stats.vonmises_fisher(m, 4).rvs(N, random_state=rng) for m in np.eye(3)[:2]))
    x = np.column_stack([sizes, ways])
    sphere = families.VonMisesFisher([1.0, 0, 0], 1.0).family
    result = fit(families.Product, x, parts=[families.Gamma, sphere], tolerance=1e-14)
    gamma, fisher = jax.device_get(result.components.members)
    a, b, direction, kappa = gamma.concentration, gamma.rate, fisher.direction, fisher.concentration
    log_density = stats.gamma.logpdf(sizes[:, None], a, scale=1 / b) + np.transpose(
        [stats.vonmises_fisher.logpdf(ways, *p) for p in zip(direction, kappa, strict=True)]
    )
    r = responsibilities(result, x, log_density, 1e-10)
    r /= r.sum(axis=0)
    np.testing.assert_allclose(a / b, sizes @ r, rtol=1e-6)
    np.testing.assert_allclose(special.digamma(a) - np.log(b), np.log(sizes) @ r, rtol=1e-6)
    length = 1 / np.tanh(kappa) - 1 / kappa
    np.testing.assert_allclose(length[:, None] * direction, r.T @ ways, atol=1e-6)


@pytest.mark.long
def test_under_jit_and_vmap_failure_is_a_status_and_nan():
    x = np.random.default_rng(0).poisson(np.where(FIRST, 2, 12)).astype(np.float32)
    data = np.stack([x, np.where(FIRST, x, -1), np.zeros_like(x)])
    results = jax.jit(jax.vmap(lambda x: fit(Poisson, x, prior=None)))(data)
    assert results.status.tolist() == [Status.OK, Status.INVALID_INPUT, Status.INFEASIBLE]
    assert np.isnan(results.components.rate[1:]).all() and np.isnan(results.bic[1:]).all()
    np.testing.assert_allclose(results.components.rate[0], fit(Poisson, x).components.rate, 1e-3)
    with pytest.raises(ValueError, match="batch of fits"):
        results.log_prob(x)


def test_init_goes_on_from_a_fit_and_an_empty_component_is_reported():
    x = normals((0, 1), (3, 1))
    rough, exact = fit(Normal, x, tolerance=1e-2), fit(Normal, x)
    resumed = models.mixture(Normal, x, 2, init=pickle.loads(pickle.dumps(rough)))
    assert resumed.history[0] == pytest.approx(float(rough.log_likelihood), rel=1e-6)
    assert resumed.log_likelihood == pytest.approx(float(exact.log_likelihood), abs=2e-3)
    with pytest.warns(RuntimeWarning, match=r"Components \[0\]"):
        empty = models.mixture(Normal, x, 2, init=Normal([1e3, 0], 1.0))
    assert empty.weights.tolist() == [0, 1]
    assert empty.components.scale[1] == pytest.approx(x.std())
    with jax.enable_x64(True), pytest.raises(ConvergenceError, match="not finite at the start"):
        models.mixture(Normal, x, 2, init=Normal([1e200, 1e200], 1.0))


@pytest.mark.slow
def test_the_density_has_a_gradient_but_the_fit_has_none():
    x = normals((0, 1), (3, 1))
    result = fit(Normal, x)
    loc, scale = result.components.loc, result.components.scale
    slope = jnp.sum(result.responsibilities(1.0) * (loc - 1) / scale**2)
    assert jax.grad(result.log_prob)(1.0) == pytest.approx(float(slope), rel=1e-4)
    with pytest.raises(NotImplementedError, match="cannot be differentiated"):
        jax.make_jaxpr(jax.grad(lambda x: fit(Normal, x).log_likelihood))(x)


def test_bad_input():
    x = np.arange(N, dtype=np.float32)
    for error, message, arguments, options in [
        (TypeError, "`family` must be", (Poisson(1.0), x), {}),
        (TypeError, "no option `restart`", (Poisson(1.0).family, x), {"restart": 2}),
        (ValueError, r"x\[1\] is -1", (Poisson, -x), {}),
        (ValueError, r"x\[0\] is nan.*missing=\"omit\"", (Poisson, x * np.nan), {}),
        (InfeasibleError, "no maximum", (Poisson, 0 * x), {"prior": None}),
        (TypeError, "`prior` must be", (Poisson, x), {"prior": Poisson(1.0)}),
        (ValueError, "`prior` must be finite", (Poisson, x), {"prior": -1}),
        (ValueError, "only 272 rows", (Poisson, x, 300), {}),
        (ValueError, "`components` must .* at least 1", (Poisson, x, 0), {}),
        (ValueError, "`tolerance`", (Poisson, x), {"tolerance": -1}),
        (ValueError, "zero in every row", (Poisson, x), {"weights": 0 * x}),
        (ValueError, "no `restarts`", (Poisson, x), {"init": Poisson([1, 2]), "restarts": 2}),
        (ValueError, r"batch shape \(2,\)", (Poisson, x), {"init": Poisson(1.0)}),
        (TypeError, "`init` must be from", (Poisson, x), {"init": Normal([0, 1], 1)}),
    ]:
        with pytest.raises(error, match=message):
            fit(*arguments, **options)
    with pytest.raises(TypeError, match="`key`"):
        models.mixture(Poisson, x, 2)
    result = fit(Poisson, x)
    assert result.log_prob(-x)[1] == -np.inf
    with pytest.raises(ValueError, match="possible under some component"):
        result.predict(-x)
