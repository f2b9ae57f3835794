"""The nodes at one end of the edges: their degrees as given, their labels and their classes."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from expfam_jax._core.arrays import as_numbers, is_traced, require
from expfam_jax._core.labels import Labels, columns_of, labels_of
from expfam_jax._tables.tables import near_match


def read_degrees(name: str, given: Any, wanted: Labels = None) -> tuple[np.ndarray, Labels]:
    """The degrees, in the order of the `wanted` labels, and their own labels."""
    labels = tuple(given) if isinstance(given, Mapping) else labels_of(given)
    listed = list(given.values()) if isinstance(given, Mapping) else given
    if is_traced(listed):
        raise TypeError(f"`{name}` cannot be traced, since equal degrees must be found first.")
    if columns_of(given) is not None or np.ndim(listed) != 1 or not len(listed):
        raise ValueError(
            f"`{name}` must be an array, a Series or a dict with one number for each node. For a "
            "matrix of edges pass its row sums, and for a NetworkX graph `dict(graph.degree)`."
        )
    values = np.array(as_numbers(name, listed), float)
    good = (values >= 0) & (values < np.inf)
    where = f"That is the node {labels[good.argmin()]!r}." if labels else ""
    require(name, good, "be finite and at least 0", values, where)
    if labels is None:
        return values, None
    place = {label: i for i, label in enumerate(labels)}
    if len(place) < len(labels):
        twice = next(label for i, label in enumerate(labels) if place[label] != i)
        raise ValueError(f"`{name}` lists the node {twice!r} twice. Give each node once.")
    if wanted is not None and labels != wanted:
        if odd := set(labels) ^ set(wanted):
            raise ValueError(
                f"`{name}` and `degrees` must list the same nodes, but only one has "
                f"{min(odd, key=repr)!r}. Give a node with no such edges a degree of 0."
            )
        return values[[place[label] for label in wanted]], wanted
    return values, None if labels == tuple(range(len(labels))) else labels


def classes_of(*keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The class of each node, where nodes with equal keys share one, and one node of each class."""
    codes = np.zeros(len(keys[0]), int)
    for key in keys:
        codes = _numbered(codes * len(key) + _numbered(key)) if codes.any() else _numbered(key)
    member = np.empty(codes.max() + 1, int)
    member[codes] = np.arange(len(codes))
    return codes, member


def positions(name: str, nodes: Any, labels: Labels, count: int) -> np.ndarray:
    """Numbers are positions, unless the labels are numbers too."""
    given = np.asarray(nodes)
    numeric = given.dtype.kind in "iuf"
    if labels is not None and not (numeric and all(isinstance(each, str) for each in labels)):
        place = {label: i for i, label in enumerate(labels)}
        if isinstance(nodes, tuple) and nodes in place:
            return np.array(place[nodes])
        listed = np.asarray(nodes, object).ravel().tolist()
        if unknown := [node for node in listed if node not in place]:
            hint = near_match(unknown[0], labels)
            raise ValueError(f"`{name}` has {unknown[0]!r}, which is not a node. {hint}")
        return np.array([place[node] for node in listed], int).reshape(given.shape)
    if not numeric:
        raise TypeError(f"`{name}` must hold positions, since the degrees had no labels.")
    inside = (given >= 0) & (given < count) & (given == given.round())
    require(name, inside, f"hold whole numbers from 0 to {count - 1}", given)
    return given.astype(int)


def _numbered(key: np.ndarray) -> np.ndarray:
    if key.max() < len(key) and np.array_equal(whole := key.astype(int), key):  # no sort is needed
        return (np.cumsum(np.bincount(whole) > 0) - 1)[whole]
    return np.unique(key, return_inverse=True)[1]
