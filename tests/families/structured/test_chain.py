"""Chains against a list of all their paths."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

from expfam_jax import families

KEY = jax.random.key(0)
pytestmark = pytest.mark.usefixtures("x64")


def potentials(kind, seed=0, steps=4, states=3):
    rng = np.random.default_rng(seed)
    unary = rng.normal(size=(steps, states))
    pairwise = rng.normal(size=(steps - 1,) * (kind == "by step") + (states, states))
    if kind == "forbidden":
        pairwise[np.tril_indices(states, -1)] = unary[1, 0] = -np.inf
    return unary, pairwise


def listed(unary, pairwise):
    """All paths, their log chances, and A."""
    steps, states = unary.shape
    paths = np.array(list(itertools.product(range(states), repeat=steps)))
    pairwise, t = np.broadcast_to(pairwise, (steps - 1, states, states)), np.arange(steps)
    scores = unary[t, paths].sum(1) + pairwise[t[:-1], paths[:, :-1], paths[:, 1:]].sum(1)
    return paths, scores - special.logsumexp(scores), special.logsumexp(scores)


@pytest.mark.parametrize("kind", ["shared", "by step", "forbidden"])
def test_everything_is_as_the_listed_paths_have_it(kind):
    given = potentials(kind)
    chain, (paths, logs, a) = families.Chain(*given), listed(*given)
    p, marks = np.exp(logs), np.eye(3)[paths]
    marginals = np.einsum("n,nts->ts", p, marks)
    assert_allclose(chain.log_partition(), a, rtol=1e-13)
    assert_allclose(chain.log_prob(paths), logs, rtol=1e-13)
    assert_allclose(chain.marginals(), marginals, atol=1e-14)
    pairs = np.einsum("n,nta,ntb->tab", p, marks[:, :-1], marks[:, 1:])
    assert_allclose(chain.pair_marginals(), pairs, atol=1e-14)
    assert_allclose(chain.entropy(), stats.entropy(p), rtol=1e-13)
    assert_allclose(chain.mean(), p @ paths, rtol=1e-13)
    assert chain.mode().tolist() == paths[logs.argmax()].tolist()
    other = potentials("shared", 1)
    expected = stats.entropy(p, np.exp(listed(*other)[1]))
    assert_allclose(families.kl(chain, families.Chain(*other)), expected, rtol=1e-12)

    slopes = jax.grad(lambda *a: families.Chain(*a).log_partition(), (0, 1))(*given)
    assert_allclose(slopes[0], marginals, atol=1e-14)
    assert_allclose(slopes[1], pairs if kind == "by step" else pairs.sum(0), atol=1e-14)

    counts = np.bincount(chain.sample(KEY, 20_000) @ 3 ** np.arange(4)[::-1], minlength=81)
    assert not counts[p == 0].any()
    assert stats.chisquare(counts[p > 0], 20_000 * p[p > 0]).pvalue > 1e-3


def test_forbidden_transitions_leave_gradients_finite_and_a_divergence_infinite():
    given, free = potentials("forbidden"), families.Chain(*potentials("shared"))
    path = families.Chain(*given).mode()

    def loss(*given):
        chain = families.Chain(*given)
        return chain.entropy() + chain.log_prob(path) + families.kl(chain, free)

    assert all(np.isfinite(g).all() for g in jax.grad(loss, (0, 1))(*given))
    assert families.kl(free, families.Chain(*given)) == np.inf


def test_a_batch_of_unequal_lengths_is_its_members_cut_short():
    (_, pairwise), lengths = potentials("shared"), [4, 1, 3]
    unary = np.stack([potentials("shared", seed)[0] for seed in range(3)])
    unary[1, 1:] = np.nan
    batch = families.Chain(unary, pairwise, lengths=lengths)
    for i, n in enumerate(lengths):
        paths, logs, a = listed(unary[i, :n], pairwise)
        assert_allclose(batch.log_partition()[i], a, rtol=1e-13)
        assert_allclose(batch.entropy()[i], stats.entropy(np.exp(logs)), rtol=1e-13)
        assert batch.mode()[i].tolist() == [*paths[logs.argmax()], *[-1] * (4 - n)]
        assert_allclose(batch.log_prob(batch.mode())[i], logs.max(), rtol=1e-13)
        assert_allclose(batch.marginals()[i].sum(1), np.arange(4) < n, atol=1e-14)


def test_a_million_steps_in_float32_do_not_drift():
    """A Markov chain that starts in its stationary law has known marginals and entropy."""
    steps, moves = 10**6, np.array([[0.9, 0.1], [0.3, 0.7]])
    stationary, unary = np.array([0.75, 0.25]), np.full((steps, 2), 3.0)
    unary[0] += np.log(stationary)
    with jax.enable_x64(False):
        chain = families.Chain(jnp.float32(unary), jnp.log(jnp.float32(moves)))
        a, marginals, entropy = chain.log_partition(), chain.marginals(), chain.entropy()
    assert marginals.dtype == np.float32
    assert_allclose(a, 3 * steps, rtol=1e-6)
    assert abs(np.asarray(marginals) - stationary).max() < 1e-6
    assert_allclose(entropy, steps * stationary @ stats.entropy(moves, axis=1), rtol=3e-6)


def test_the_hessian_is_the_covariance_of_the_statistic():
    given = potentials("shared", steps=3, states=2)
    (paths, logs, _), chain = listed(*given), families.Chain(*given)
    marks = np.eye(2)[paths]
    pairs = np.einsum("nta,ntb->nab", marks[:, :-1], marks[:, 1:])
    phi = np.hstack([marks.reshape(8, -1), pairs.reshape(8, -1)])
    expected = np.cov(phi.T, aweights=np.exp(logs), bias=True)
    assert_allclose(jax.hessian(chain.family.log_partition)(chain.natural), expected, atol=1e-14)


def test_a_fit_has_the_moments_of_the_paths():
    paths = np.asarray(families.Chain(*potentials("shared")).sample(KEY, 2000))
    fit, marks = families.Chain.fit(paths), np.eye(3)[paths]
    assert_allclose(fit.marginals(), marks.mean(0), atol=1e-9)
    pairs = np.einsum("nta,ntb->ab", marks[:, :-1], marks[:, 1:]) / len(paths)
    assert_allclose(fit.pair_marginals().sum(0), pairs, atol=1e-9)


def test_the_monte_carlo_check_passes():
    assert families.check_moments(families.Chain(*potentials("shared")), KEY).ok


@pytest.mark.parametrize(
    ("unary", "pairwise", "options", "message"),
    [
        (np.zeros(3), np.zeros((3, 3)), {}, "`unary` must have shape"),
        (np.zeros((4, 3)), np.zeros((4, 3, 3)), {}, "`pairwise` must have shape"),
        (np.full((4, 3), np.nan), np.zeros((3, 3)), {}, "finite or −inf"),
        (np.zeros((4, 3)), np.full((3, 3), -np.inf), {}, "some path is possible"),
        (np.zeros((3, 4, 2)), np.zeros((3, 2, 2)), {}, "members or with the steps"),
        (np.zeros((4, 3)), np.zeros((3, 3)), {"lengths": 5}, "at most the 4 steps"),
    ],
)
def test_bad_input_is_named(unary, pairwise, options, message):
    with pytest.raises(ValueError, match=message):
        families.Chain(unary, pairwise, **options)
