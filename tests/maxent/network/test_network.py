"""Networks against dense matrices, linear programmes and a list of all graphs."""

import itertools
import pickle

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, special, stats

from expfam_jax import ConvergenceError, InfeasibleError, maxent

KEY = jax.random.key(0)
KINDS = ["undirected", "directed", "bipartite"]
EDGES = ["binary", "integer", "real"]


def allowed(kind, n):
    return np.ones((n, n + 1), bool) if kind == "bipartite" else ~np.eye(n, dtype=bool)


def fitted(kind, matrix, **options):
    other = {"directed": "in_degrees", "bipartite": "other_side"}
    ends = {other[kind]: matrix.sum(0)} if kind in other else {}
    return maxent.network(matrix.sum(1), **ends, **options)


def dense(method):
    n, m = method.__self__.shape
    return method(np.arange(n)[:, None], np.arange(m))


def means(kind, edges, n, seed=0, spread=1.0):
    """Of a graph of the model's own form, which is therefore the answer for its degrees."""
    rng, mask = np.random.default_rng(seed), allowed(kind, n)
    a, b = (spread * rng.normal(size=size) for size in mask.shape)
    b = a if kind == "undirected" else b
    if edges == "binary":
        return special.expit(a[:, None] + b) * mask
    rate = np.exp(a)[:, None] + np.exp(b)
    return mask / (rate if edges == "real" else np.expm1(rate / np.exp(spread)))


def random_graph(kind, n, density, rng):
    mask = allowed(kind, n)
    graph = (rng.random(mask.shape) < density) & mask
    return np.triu(graph) + np.triu(graph).T * 1 if kind == "undirected" else graph * 1


@pytest.mark.parametrize("edges", EDGES)
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("n", "spread"), [(5, 3.0), (270, 1.5)])
def test_a_graph_of_the_models_form_is_recovered(kind, edges, n, spread):
    expected = means(kind, edges, n, spread=spread)
    assert_allclose(dense(fitted(kind, expected, edges=edges).mean), expected, 1e-7, 1e-10)


@pytest.mark.parametrize("edges", ["binary", "real"])
@pytest.mark.parametrize("kind", KINDS)
def test_the_sure_edges_are_those_that_a_linear_programme_cannot_move(kind, edges):
    rng, mask = np.random.default_rng(0), allowed(kind, 4 + (kind == "undirected") * 2)
    i, j = mask.nonzero()
    sums = np.vstack([np.eye(len(mask))[i].T, np.eye(mask.shape[1])[j].T])
    for density in np.linspace(0.1, 0.9, 9):
        graph = random_graph(kind, len(mask), density, rng)
        p = dense(fitted(kind, graph, edges=edges).mean)[mask]
        assert_allclose(sums @ p, sums @ graph[mask], atol=1e-9)
        limits = {"A_eq": sums, "b_eq": sums @ graph[mask]}
        limits["bounds"] = (0, 1 if edges == "binary" else None)
        for chance, unit in zip(p, np.eye(len(p)), strict=True):
            assert (chance == 0) == (optimize.linprog(-unit, **limits).fun > -1e-7)
            if edges == "binary":
                assert (chance == 1) == (optimize.linprog(unit, **limits).fun > 1 - 1e-7)


def test_isolated_and_fully_linked_nodes_are_exact():
    p = dense(maxent.network([0, 4, 2, 2, 2, 2]).probability)
    assert p[:2].tolist() == [[0] * 6, [0, 0, 1, 1, 1, 1]]
    assert_allclose(p[2:, 2:], (1 - np.eye(4)) / 3, rtol=1e-10)
    assert maxent.network([0]).entropy() == maxent.network([2, 2, 2]).entropy() == 0


@pytest.mark.parametrize("edges", ["integer", "real"])
def test_two_nodes_put_all_their_strength_in_one_edge(edges):
    assert_allclose(maxent.network([1, 1, 0], edges=edges).mean(0, [1, 2]), [1, 0], rtol=1e-9)


def test_numbered_nodes_are_labels_too():
    model, star = maxent.network({0: 2, 1: 1, 2: 1.5, 3: 1.5}), np.zeros((4, 4))
    star[0, 1:] = star[1:, 0] = 1
    assert model.log_prob(pd.DataFrame(star).iloc[::-1, ::-1]) == pytest.approx(
        model.log_prob(star)
    )
    assert model.kl(maxent.network({3: 1.5, 0: 2, 1: 1, 2: 1.5})) < 1e-18


def test_chances_entropy_and_kl_are_those_of_the_listed_graphs():
    p, q = maxent.network([3, 1.5, 1.5, 2]), maxent.network([1, 2, 1.2, 2])
    graphs = np.zeros((64, 4, 4))
    graphs[:, *np.triu_indices(4, 1)] = list(itertools.product([0, 1], repeat=6))
    graphs += graphs.mT
    ours, theirs = (np.exp([each.log_prob(g) for g in graphs]) for each in (p, q))
    assert_allclose([ours.sum(), *ours @ graphs.sum(1)], [1, 3, 1.5, 1.5, 2], rtol=1e-9)
    assert_allclose(p.entropy(), stats.entropy(ours), rtol=1e-12)
    assert_allclose(p.kl(q), stats.entropy(ours, theirs), rtol=1e-12)
    assert q.kl(p) == np.inf


@pytest.mark.parametrize("edges", EDGES)
@pytest.mark.parametrize("kind", KINDS)
def test_draws_follow_each_edges_law(kind, edges):
    rng = np.random.default_rng(1)
    graph = sum(random_graph(kind, 60, 0.1, rng) for _ in range(1 if edges == "binary" else 4))
    graph[0, 1:50] = graph[1:50, 0] = 1
    model = fitted(kind, graph, edges=edges)
    draws = np.array([model.sample(key).toarray() for key in jax.random.split(KEY, 200)])
    used = np.triu(allowed(kind, 60)) if kind == "undirected" else allowed(kind, 60)
    assert not draws[:, ~allowed(kind, 60)].any()
    m = dense(model.mean)[used]
    law = {"binary": stats.bernoulli(m), "integer": stats.geom(1 / (1 + m), -1)}
    law = law.get(edges, stats.expon(0, m))
    scores = (draws.mean(0)[used] - m) / law.std() * np.sqrt(200)
    assert abs(scores.mean()) < 0.1
    assert abs(scores.std() - 1) < 0.07
    log_prob = law.logpdf if edges == "real" else law.logpmf
    assert_allclose(model.log_prob(draws[0]), log_prob(draws[0][used]).sum(), rtol=1e-11)
    assert_allclose(model.entropy(), law.entropy().sum(), rtol=1e-11)


def test_a_million_nodes_need_no_square_matrix():
    degrees = np.minimum(np.random.default_rng(0).zipf(2.6, 10**6), 1000)
    model = maxent.network(degrees)
    for node in (0, degrees.argmax()):
        assert_allclose(model.probability(node, np.arange(10**6)).sum(), degrees[node], rtol=1e-9)
    assert abs(model.sample(KEY).sum() - degrees.sum()) < 4 * np.sqrt(2 * degrees.sum())


def test_nodes_go_by_their_labels():
    out, into = pd.Series([2, 1, 1.5, 0.5], list("abcd")), {"d": 2, "c": 1, "b": 0.7, "a": 1.3}
    model = pickle.loads(pickle.dumps(maxent.network(out, in_degrees=into)))
    plain = maxent.network(out.to_numpy(), in_degrees=[1.3, 0.7, 1, 2])
    assert_allclose(model.probability("a", ["d", "b"]), plain.probability(0, [3, 1]))
    assert model.kl(maxent.network(out[::-1], in_degrees=into)) < 1e-18
    graph = pd.DataFrame(model.sample(KEY).toarray(), out.index, out.index)
    assert_allclose(model.log_prob(graph.iloc[::-1]), plain.log_prob(graph.to_numpy()))
    assert maxent.network({7: 2, 0: 1, 1: 1}).probability(0, [1, 7]).tolist() == [0, 1]
    with pytest.raises(ValueError, match="'e', which is not a node"):
        model.probability("a", "e")


@pytest.mark.parametrize(
    ("degrees", "options", "error", "message"),
    [
        ({"a": 3, "b": 3, "c": 1, "d": 1}, {}, InfeasibleError, "'a', 'b' come to 6, .* most 4"),
        ([9, 1, 1], {"edges": "real"}, InfeasibleError, "of the node 0 come to 9, .* most 2"),
        ([1, 1], {"in_degrees": [1, 0]}, InfeasibleError, "one sum"),
        ([3], {"other_side": [2, 1]}, InfeasibleError, "at most 2"),
        ({"a": 1, "b": np.nan}, {}, ValueError, "node 'b'"),
        (np.eye(3), {}, ValueError, "row sums"),
        ([1, 1], {"edges": "reel"}, ValueError, "Did you mean 'real'"),
        (np.linspace(1, 2, 60_000), {}, ValueError, "60,000 distinct"),
        ([1, 2, 1.5, 1], {"max_steps": 1}, ConvergenceError, "still off"),
    ],
)
def test_bad_input_is_named(degrees, options, error, message):
    with pytest.raises(error, match=message):
        maxent.network(degrees, **options)
