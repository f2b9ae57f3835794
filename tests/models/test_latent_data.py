"""Missing entries, trials by row, chances of zero and forecasts, by enumeration and SciPy."""

import itertools

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, stats

from expfam_jax import families, models
from expfam_jax.families import Binomial, Categorical, MultivariateNormal, Normal

KEY, N = jax.random.key(0), 272
FIRST = np.arange(N) < 180
MOVES = np.array([[0.7, 0.3], [0.4, 0.6]])
GAPPED = np.array([np.nan, 0.3, 2.2, np.nan, np.nan, 3.1, -0.4, 0.9, 2.6, np.nan])
PATHS = np.array(list(itertools.product((0, 1), repeat=len(GAPPED))))
pytestmark = pytest.mark.usefixtures("x64")


def joint(emitted, initial, moves):
    """The density of each path with the observations, in which NaN stands for none."""
    emitted = np.nan_to_num(emitted, nan=1)[np.arange(PATHS.shape[1]), PATHS]
    return initial[PATHS[:, 0]] * moves[PATHS[:, :-1], PATHS[:, 1:]].prod(1) * emitted.prod(1)


def marginals(density):
    return np.einsum("p,pts->ts", density, np.eye(2)[PATHS]) / density.sum()


@pytest.fixture
def one_step():
    options = {"init": Normal([0.0, 2.0], 1.0), "transitions": MOVES, "throw": False}
    return models.hmm(Normal, GAPPED, 2, missing="omit", max_steps=1, **options)


def test_a_step_of_em_over_missing_steps_is_that_of_all_paths(one_step):
    density = joint(stats.norm.pdf(GAPPED[:, None], [0, 2]), np.full(2, 0.5), MOVES)
    chances, seen, hot = marginals(density), ~np.isnan(GAPPED), np.eye(2)[PATHS]
    pairs = np.einsum("p,pta,ptb->ab", density, hot[:, :-1], hot[:, 1:])
    assert_allclose(one_step.history[0], np.log(density.sum()))
    assert_allclose(one_step.initial, chances[0])
    assert_allclose(one_step.transitions, pairs / pairs.sum(axis=1, keepdims=True))
    assert_allclose(one_step.components.loc, GAPPED[seen] @ chances[seen] / chances[seen].sum(0))
    assert_allclose(one_step.bic, 7 * np.log(6) - 2 * one_step.log_likelihood)


def test_filters_and_forecasts_are_those_of_all_paths(one_step):
    fit = jax.device_get(one_step)
    states = stats.norm(fit.components.loc, fit.components.scale)

    def given(steps):
        known = np.where(np.arange(10) < steps, GAPPED, np.nan)
        return joint(states.pdf(known[:, None]), fit.initial, fit.transitions)

    assert_allclose(fit.log_prob(GAPPED), np.log(given(10).sum()))
    assert_allclose(fit.responsibilities(GAPPED), marginals(given(10)))
    assert fit.predict(GAPPED).tolist() == PATHS[given(10).argmax()].tolist()
    assert_allclose(fit.filter(GAPPED), [marginals(given(t + 1))[t] for t in range(10)])
    ahead, weights = fit.forecast(GAPPED[:6], [1, 3, 4]), marginals(given(6))[[6, 8, 9]]
    assert_allclose(ahead.weights, weights)
    assert_allclose(ahead.log_prob(1.0), np.log(weights @ states.pdf(1.0)))
    assert_allclose(ahead.cdf(1.0), weights @ states.cdf(1.0))
    assert_allclose(ahead.mean(), weights @ states.mean())
    assert_allclose(ahead.variance(), weights @ states.moment(2) - (weights @ states.mean()) ** 2)
    assert_allclose(ahead.sample(KEY, 20_000).mean(axis=0), ahead.mean(), atol=0.04)
    assert_allclose(fit.forecast(GAPPED, [1, 3, 4], lengths=[6, 4]).weights[0], weights)
    with pytest.raises(ValueError, match='missing="omit"'):
        fit.predict(GAPPED, missing="raise")
    with pytest.raises(ValueError, match="`steps` must be a whole number"):
        fit.forecast(GAPPED, 0)


def with_gaps(x):
    return np.where(np.random.default_rng(1).random(x.shape) < 0.25, np.nan, x)


@pytest.mark.parametrize(
    "family",
    [families.MultivariateNormalDiag, pytest.param(MultivariateNormal, marks=pytest.mark.long)],
)
def test_partly_observed_normals_reach_a_stationary_point_of_their_marginals(family):
    rng = np.random.default_rng(0)
    x = with_gaps(rng.normal(size=(N, 2)) @ [[1, 0.6], [0, 1]] + 3.0 * FIRST[:, None])
    fit = models.mixture(family, x, 2, key=KEY, restarts=1, missing="omit", tolerance=1e-14)
    seen, full = ~np.isnan(x), family is MultivariateNormal

    def log_likelihood(p):
        density = np.zeros(N)
        for share, (*loc, a, b, c) in zip((p[0], 1 - p[0]), p[1:].reshape(2, 5), strict=True):
            alone = np.nan_to_num(stats.norm.pdf(x, loc, np.sqrt([a, b])), nan=1).prod(axis=1)
            both = stats.multivariate_normal.pdf(x, loc, [[a, c * full], [c * full, b]])
            density += share * np.where(seen.all(axis=1), both, alone)
        return np.log(density).sum()

    covariances = np.asarray(fit.components.covariance()).reshape(2, 4)[:, [0, 3, 1]]
    found = np.append(fit.weights[0], np.column_stack([fit.components.loc, covariances]))
    assert fit.ok
    assert_allclose([fit.log_likelihood, fit.log_prob(x).sum()], log_likelihood(found))
    assert_allclose(optimize.approx_fprime(found, log_likelihood), 0, atol=1e-3)


def test_trials_vary_by_row():
    rng = np.random.default_rng(0)
    trials = rng.integers(0, 40, N)
    x = rng.binomial(trials, np.where(FIRST, 0.2, 0.6))
    fit = models.mixture(Binomial, x, 2, key=KEY, total_count=trials, tolerance=1e-14)
    probs = np.asarray(fit.components.probs)
    each = stats.binom.pmf(x[:, None], trials[:, None], probs) * np.asarray(fit.weights)
    chances = each / each.sum(axis=1, keepdims=True)
    assert_allclose(fit.log_likelihood, np.log(each.sum(axis=1)).sum())
    assert_allclose(probs, x @ chances / (trials @ chances), rtol=1e-6)
    assert_allclose(fit.responsibilities(x, total_count=trials), chances)
    drawn = np.asarray(fit.sample(KEY, total_count=np.tile([0, 1000], 2000)))
    assert not drawn[::2].any() and drawn[1::2].mean() == pytest.approx(
        1e3 * probs @ fit.weights, abs=15
    )
    with pytest.raises(TypeError, match="pass their `total_count`"):
        fit.predict(x)
    with pytest.raises(ValueError, match=r"add `\[:, None\]`"):
        models.mixture(Binomial, np.column_stack([x, x]), 2, key=KEY, total_count=trials)


@pytest.mark.parametrize(
    "init",
    [Categorical(probs=[[0.5, 0.5, 0], [0, 0.25, 0.75]]), families.Bernoulli(probs=[0.0, 0.75])],
)
def test_an_emission_of_chance_zero_stays_so(init):
    def table(member):
        probs = np.asarray(member.probs)
        return probs if probs.ndim == 2 else np.column_stack([1 - probs, probs])

    classes = table(init).shape[1]
    x = np.array([0, 1, 2, 2, 1, 0, 0, 1, 2, 1]) % classes
    fit = models.hmm(type(init), x, 2, init=init, transitions=MOVES, max_steps=1, throw=False)
    counts = marginals(joint(table(init).T[x], np.full(2, 0.5), MOVES)).T @ np.eye(classes)[x]
    assert_allclose(table(fit.components), counts / counts.sum(axis=1, keepdims=True))
    free = 3 + 2 * (classes - 1) - np.sum(table(init) == 0)
    assert_allclose(fit.bic, free * np.log(10) - 2 * fit.log_prob(x))


def test_what_could_be_a_batch_of_sequences_is_not_read_as_columns():
    x = np.arange(20.0).reshape(2, 10)
    for given in (x, pd.DataFrame(x)):
        with pytest.raises(ValueError, match=r"lengths=\[10\] \* 2.*columns=True"):
            models.hmm(Normal, given, 2, key=KEY)
    # Each of these says that they are columns, and so gets as far as the next check.
    ways = [{"columns": True}, {"lengths": [2]}, {"init": Normal(np.zeros((3, 10)), 1.0)}]
    for given, options in [*((x, way) for way in ways), (pd.DataFrame(x).add_prefix("c"), {})]:
        with pytest.raises(ValueError, match="only 2 rows"):
            models.hmm(Normal, given, 3, key=KEY, **options)


@pytest.mark.parametrize(
    ("family", "x", "message"),
    [
        (Normal, [[1, np.nan], [2, np.nan]], "Column 1 of `x` is NaN in every row"),
        (Normal, [1, np.nan, np.inf], r"x\[2\] is inf"),
        (families.Dirichlet, [[0.5, 0.5], [0.2, np.nan]], r"whole or all NaN, but x\[1\]"),
    ],
)
def test_gaps_that_cannot_be_omitted_are_named(family, x, message):
    with pytest.raises(ValueError, match=message):
        models.mixture(family, x, 1, key=KEY, missing="omit")


def test_an_impossible_sequence_spoils_no_other():
    options = {
        "init": Categorical(probs=[[0.6, 0.4, 0], [0, 0.5, 0.5]]),
        "transitions": np.triu(MOVES) / [[1], [0.6]],
    }
    fit = models.hmm(Categorical, np.repeat([0, 1, 2], 20), 2, **options)
    emitted = np.asarray(fit.components.probs)
    wanted = np.log(fit.initial * emitted[:, 0] @ fit.transitions @ emitted[:, 2])
    found = fit.log_prob([0, 2, 0, 1, 0, 2, 2, 0], lengths=[4, 2, 2])
    assert_allclose(found, [-np.inf, wanted, -np.inf])


def test_a_constant_column_with_gaps_changes_nothing():
    x = np.random.default_rng(0).normal(2.0 * FIRST[:, None], size=(N, 2))
    table = pd.DataFrame(x).assign(c=pd.array(np.where(x[:, 0] > 1, None, 1), "Int64"))
    fit = models.mixture(MultivariateNormal, table, 2, key=KEY, missing="omit")
    plain = models.mixture(MultivariateNormal, x, 2, key=KEY)
    assert_allclose(fit.components.variance()[:, 2], 1e-6)
    assert_allclose(fit.components.loc[:, :2], plain.components.loc, atol=1e-3)
