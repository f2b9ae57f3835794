"""A draw of a network, in time and memory linear in its edges and in its pairs of classes."""

from collections.abc import Iterator

import numpy as np

from expfam_jax.maxent._network.pairs import Pairs, Side

_CELLS = 2**18


def chance(edges: str, pairs: Pairs[np.ndarray]) -> np.ndarray:
    """That an edge is there at all."""
    if edges == "real":
        return pairs.free * 1.0
    log_chance = pairs.eta if edges == "integer" else -np.logaddexp(0, -pairs.eta)
    return np.exp(log_chance) * pairs.free + pairs.sure


def weights(edges: str, eta: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Of edges that are known to be there."""
    if edges == "binary":
        return np.ones(len(eta), int)
    return rng.geometric(-np.expm1(eta)) if edges == "integer" else rng.exponential(-1 / eta)


def edge_lists(
    edges: str, sides: tuple[Side, Side], classes: tuple[np.ndarray, ...], rng: np.random.Generator
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """The ends of the edges, some classes of rows at a time. They may include loops.

    A Poisson number of hits, at the rate −log(1 − p) for each pair, hits a pair with chance p.
    Where most pairs are edges, they are listed instead.
    """
    (rows, columns), count = sides, len(classes[1])
    members = [np.argsort(each, kind="stable") for each in classes]
    sizes = [side.size.astype(int) for side in sides]
    starts = [size.cumsum() - size for size in sizes]
    step = max(_CELLS // len(sizes[1]), 1)
    for first in range(0, len(sizes[0]), step):
        part = slice(first, first + step)
        p = chance(edges, Pairs.of(rows.take((part, None)), columns)).ravel()
        room, listed = np.outer(sizes[0][part], sizes[1]).ravel(), p > 0.5
        hits = np.where(listed, room, rng.poisson(-room * np.log1p(-p * ~listed)))
        cell = np.arange(len(p)).repeat(hits)
        counted = np.arange(len(cell)) - (hits.cumsum() - hits)[cell]
        place = np.where(listed[cell], counted, rng.integers(room[cell]))
        kept = ~listed[cell] | (rng.random(len(cell)) < p[cell])
        a, b = np.divmod(cell[kept], len(sizes[1]))
        i, j = np.divmod(place[kept], sizes[1][b])
        found = np.sort(members[0][starts[0][first + a] + i] * count + members[1][starts[1][b] + j])
        yield np.divmod(found[np.diff(found, prepend=-1) > 0], count)
