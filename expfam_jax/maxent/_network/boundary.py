"""Degrees on the boundary, which settle some edges for sure, and degrees that no graph can have.

Each inequality that holds with equality has a normal vector, with an entry for each end of an
edge. The sum of those normals is the `rank` of a `Side`.
"""

from collections.abc import Callable

import numpy as np

from expfam_jax._core.errors import InfeasibleError

_ROUNDING = 64 * np.finfo(float).eps

Ranks = tuple[np.ndarray, np.ndarray]
Refusal = Callable[[np.ndarray, float], InfeasibleError]
"""Given the classes of rows that ask too much, and the most that they can have together."""


def binary(
    sizes: Ranks, out: np.ndarray, into: np.ndarray, *, same_nodes: bool, refuse: Refusal
) -> Ranks:
    """By the inequalities of Gale and Ryser, or for one set of nodes Fulkerson, Chen and Anstee.

    Any k nodes can send at most min(in-degree, k) edges to a node, and k − 1 to one of themselves.
    """
    rows, columns = np.where(out > 0, 0.0, -1.0), np.where(into > 0, 0.0, -1.0)
    for k in _candidates(sizes, out, into, same_nodes):
        chosen = _greatest(out + np.clip(into - k + 1, 0, 1) if same_nodes else out, sizes[0], k)
        own = chosen if same_nodes else 0
        left = sizes[0] @ ((1 - chosen) * out)
        needed = sizes[1] @ (own * (into - k + 1).clip(0) + (1 - own) * (into - k).clip(0))
        rounding = _ROUNDING * (left + sizes[1] @ (into * (into > k - 1)))
        if left < needed - rounding:
            raise refuse(chosen > 0, sizes[0] @ ((chosen > 0) * out) + left - needed)
        if left <= needed + rounding:
            rows += chosen
            columns += own * _above(into, k - 1) + (1 - own) * _above(into, k) - 1
    return rows, columns


def weighted(
    sizes: Ranks, out: np.ndarray, into: np.ndarray, *, same_nodes: bool, refuse: Refusal
) -> Ranks:
    """A node can send at most what the others receive. Then every edge touches it."""
    rows, columns = np.where(out > 0, 0.0, -1.0), np.where(into > 0, 0.0, -1.0)
    if same_nodes:
        total = sizes[0] @ out
        for hub in np.flatnonzero(out + into >= total * (1 - _ROUNDING)):
            marked = np.arange(len(out)) == hub
            if out[hub] + into[hub] > total * (1 + _ROUNDING):
                raise refuse(marked, sizes[0][hub] * (total - into[hub]))
            rows += marked - sizes[0][hub]
            columns += marked
    return rows, columns


def _candidates(sizes: Ranks, out: np.ndarray, into: np.ndarray, same_nodes: bool) -> np.ndarray:
    """The k for which a quick bound does not show that the inequality is slack."""
    k = np.arange(1, int(min(sizes[0] @ (out > 0), into.max() + 1)) + 1)
    order = np.argsort(-out)
    sent = np.interp(k, _sums(sizes[0][order]), _sums((sizes[0] * out)[order]))
    order = np.argsort(-into)
    beyond = np.searchsorted(-into[order], -np.append(0, k))
    nodes, received = _sums(sizes[1][order])[beyond], _sums((sizes[1] * into)[order])[beyond]
    needed = received[1:] - k * nodes[1:] + same_nodes * np.minimum(k, nodes[:-1])
    return k[sizes[0] @ out * (1 - 1e-9) - sent <= needed]


def _sums(values: np.ndarray) -> np.ndarray:
    return np.append(0, values.cumsum())


def _greatest(keys: np.ndarray, sizes: np.ndarray, k: int) -> np.ndarray:
    """The share of each class that is among the k greatest nodes. Ties share alike."""
    order = np.argsort(-keys)
    place = _above(keys, keys[order[np.searchsorted(sizes[order].cumsum(), k)]])
    above, tied = place == 1, place == 0.5
    return above + tied * (k - sizes @ above) / (sizes @ tied)


def _above(values: np.ndarray, level: float) -> np.ndarray:
    """1 above the level, 0 below it, and a half on it."""
    return np.where(abs(values - level) <= _ROUNDING * level, 0.5, values > level)
