"""Hidden Markov models against hmmlearn."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hmmlearn import hmm as peers
from numpy.testing import assert_allclose
from scipy import stats
from statsmodels.datasets import macrodata

from expfam_jax import families, models

KEY = jax.random.key(0)
MOVES = np.array([[0.9, 0.07, 0.03], [0.1, 0.8, 0.1], [0.15, 0.05, 0.8]])
pytestmark = pytest.mark.usefixtures("x64")


def states(count, moves=MOVES):
    rng, path = np.random.default_rng(0), [0]
    for _ in range(count - 1):
        path.append(rng.choice(len(moves), p=moves[path[-1]]))
    return np.array(path), rng


@pytest.mark.filterwarnings("ignore:.*did not converge")
@pytest.mark.parametrize("forbidden", [False, True])
def test_steps_and_answers_are_hmmlearns(forbidden):
    (path, rng), lengths = states(600), [250, 1, 349]
    x, loc = rng.normal(2.0 * path, 0.5 + path / 4), np.array([-0.5, 1.5, 5.0])
    moves = np.array([[0.6, 0.4, 0], [0.2, 0.6, 0.2], [0, 0.4, 0.6]]) if forbidden else MOVES
    peer = peers.GaussianHMM(3, n_iter=5, tol=0, init_params="", covars_prior=0)
    peer.startprob_, peer.transmat_ = np.full(3, 1 / 3), moves
    peer.means_, peer.covars_ = loc[:, None], np.ones((3, 1))
    peer.fit(x[:, None], lengths)
    options = {"init": families.Normal(loc, 1.0), "transitions": moves, "max_steps": 5}
    fit = models.hmm(families.Normal, x, 3, lengths=lengths, **options)
    assert_allclose(fit.transitions, peer.transmat_, rtol=1e-9)
    assert_allclose(fit.initial, peer.startprob_, atol=1e-12)
    assert_allclose(fit.components.loc, peer.means_[:, 0], rtol=1e-9)
    assert_allclose(fit.components.variance(), peer.covars_.ravel(), rtol=1e-9)
    assert_allclose(fit.log_likelihood, peer.score(x[:, None], lengths), rtol=1e-12)
    assert_allclose(fit.log_prob(x, lengths=lengths)[0], peer.score(x[:250, None]), rtol=1e-11)
    chances = peer.predict_proba(x[:, None], lengths)
    assert_allclose(fit.responsibilities(x, lengths=lengths), chances, atol=1e-9)
    assert_allclose(fit.posterior(x[:250]).marginals(), chances[:250], atol=1e-9)
    assert fit.predict(x, lengths=lengths).tolist() == peer.predict(x[:, None], lengths).tolist()
    if not forbidden:
        assert_allclose(fit.bic, peer.bic(x[:, None], lengths), rtol=1e-12)


@pytest.mark.filterwarnings("ignore:.*did not converge")
def test_a_long_chain_is_joined_exactly_from_its_pieces():
    """Close states that seldom change forget nothing within a piece, and far ones forget soon."""
    rng, lengths = np.random.default_rng(0), [3000, 1, 281, 5718]
    for gap, change in ((3.0, 0.1), (0.1, 1e-4)):
        moves, loc = (1 - change) * np.eye(3) + change * MOVES[::-1], gap * np.arange(3)
        x = rng.normal(loc[np.cumsum(rng.random(9000) < max(change, 1e-3)) % 3])
        peer = peers.GaussianHMM(3, n_iter=2, tol=0, init_params="", covars_prior=0)
        peer.startprob_, peer.transmat_ = np.full(3, 1 / 3), moves
        peer.means_, peer.covars_ = loc[:, None], np.ones((3, 1))
        peer.fit(x[:, None], lengths)
        options = {"init": families.Normal(loc, 1.0), "transitions": moves, "max_steps": 2}
        fit = models.hmm(families.Normal, x, 3, lengths=lengths, **options)
        assert_allclose(fit.transitions, peer.transmat_, rtol=1e-8)
        assert_allclose(fit.initial, peer.startprob_, atol=1e-10)
        assert_allclose(fit.components.loc, peer.means_[:, 0], atol=1e-10)
        assert_allclose(fit.log_likelihood, peer.score(x[:, None], lengths), rtol=1e-12)


def test_a_seeded_fit_finds_the_truth_and_draws_from_it(dtype):
    path, rng = states(5000)
    fit = models.hmm(families.Poisson, rng.poisson(16.0**path).astype(dtype), 3, key=KEY)
    order = np.argsort(fit.components.rate)
    assert fit.ok
    assert fit.transitions.dtype == dtype
    assert_allclose(fit.components.rate[order], [1, 16, 256], rtol=0.06)
    counts = np.eye(3)[path[:-1]].T @ np.eye(3)[path[1:]]
    assert_allclose(fit.transitions[order][:, order], counts / counts.sum(1)[:, None], atol=0.015)
    x, drawn = map(np.asarray, fit.sample(KEY, 20_000))
    assert_allclose(x[drawn == 0].mean(), fit.components.rate[0], rtol=0.05)
    assert_allclose(np.mean(drawn[1:][drawn[:-1] == 0] == 0), fit.transitions[0, 0], atol=0.015)


def poisson_log_likelihood(logs, x):
    """By the forward recursion, from state 0. `logs` holds log rates, and logits beside zeros."""
    emitted = jax.scipy.stats.poisson.logpmf(x[:, None], jnp.exp(logs[:3]))

    def step(before, emission):
        joint = before * jnp.exp(emission)
        return joint / joint.sum() @ as_moves(logs), jnp.log(joint.sum())

    return jax.lax.scan(step, jnp.eye(3)[0], emitted)[1].sum()


def as_moves(logs):
    return jax.nn.softmax(jnp.column_stack([jnp.zeros(3), logs[3:].reshape(3, 2)]))


def test_overlapping_states_are_found_within_their_sampling_error(dtype):
    (path, rng), rates = states(5000), np.array([1.0, 4.0, 10.0])
    x = rng.poisson(rates[path])
    fit = models.hmm(families.Poisson, x.astype(dtype), 3, key=KEY)
    order = np.argsort(fit.components.rate)
    moves = np.asarray(fit.transitions, float)[order][:, order]
    found, truth = (
        np.log(np.append(r, m[:, 1:] / m[:, :1]))
        for r, m in ((np.asarray(fit.components.rate)[order], moves), (rates, MOVES))
    )
    with jax.enable_x64(True):
        information = -np.asarray(jax.jit(jax.hessian(poisson_log_likelihood))(truth, x))
        score = np.asarray(jax.jit(jax.grad(poisson_log_likelihood))(found, x))
    covariance = np.linalg.inv(information)
    assert fit.ok
    assert np.mean(fit.predict(x) != order[path]) > 0.05  # so the states do overlap
    assert (found - truth) @ information @ (found - truth) < stats.chi2.isf(1e-3, 9)
    assert score @ covariance @ score < 0.3**2  # standard errors from the maximum


def test_regimes_that_differ_only_in_their_spread_are_found():
    """US growth: McConnell and Perez-Quiros (2000) date the fall in its variance to 1984."""
    growth = np.diff(np.log(macrodata.load_pandas().data["realgdp"]))
    path = models.hmm(families.Normal, growth, 2, key=KEY).predict(growth)
    assert 1959.25 + (np.flatnonzero(np.diff(path))[0] + 1) / 4 == pytest.approx(1984.5, abs=0.5)


def test_a_users_family_is_fitted_as_the_catalogues():
    own = families.Family(
        log_partition=lambda eta: -jnp.log(-eta[0]),
        statistic=lambda x: x,
        init=[-1.0],
        support=lambda x: x >= 0,
    )
    path, rng = states(800, np.array([[0.95, 0.05], [0.1, 0.9]]))
    x, rates = rng.exponential(8.0**path), np.array([2.0, 0.2])
    ours = models.hmm(own, x, 2, init=own.from_natural(-rates[:, None]))
    theirs = models.hmm(families.Exponential, x, 2, init=families.Exponential(rates))
    assert_allclose(ours.log_likelihood, theirs.log_likelihood, rtol=1e-10)
    assert_allclose(ours.transitions, theirs.transitions, rtol=1e-6)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lengths": [5, 4]}, "must sum to the 10 rows"),
        ({"lengths": [10, 0]}, "at least 1"),
        ({"lengths": [1] * 10}, "Fit a mixture"),
        ({"transitions": [[0.5, 0.4], [0.5, 0.5]]}, "sum to 1 in each row"),
        ({"initial": [1.0]}, r"shape \(2,\)"),
    ],
)
def test_bad_input_is_named(options, message):
    with pytest.raises(ValueError, match=message):
        models.hmm(families.Normal, np.arange(10.0), 2, key=KEY, **options)


@pytest.mark.parametrize("fit", [models.hmm, models.mixture])
@pytest.mark.parametrize("start", [{"key": KEY}, {"init": families.Normal([-1.0, 1.0], 1.0)}])
def test_progress_needs_no_callback_and_changes_nothing(fit, start, capsys, monkeypatch):
    """A callback needs a CPU device, which JAX_PLATFORMS can rule out."""
    path, rng = states(300)
    x = rng.normal(3.0 * (path > 0))
    quiet = fit(families.Normal, x, 2, **start)
    monkeypatch.delattr(jax.debug, "callback")
    loud = fit(families.Normal, x, 2, progress=True, **start)
    assert "mean log-likelihood" in capsys.readouterr().err
    assert_allclose(loud.history, quiet.history, rtol=1e-9)
    assert_allclose(loud.components.loc, quiet.components.loc, rtol=1e-4)
