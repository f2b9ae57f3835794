"""Gauss quadrature over cells that can be halved, checked against a Lobatto rule."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.polynomial import legendre

from expfam_jax._core.names import stored_as
from expfam_jax._special.quadrature import gauss

_ORDER = {1: 16, 2: 10, 3: 8}
# Lobatto's end nodes sit this far inside a cell, since a feature may be infinite on its edge.
_INSET = 1e-13


@stored_as("DensityCells")
class Cells(NamedTuple):
    """Boxes that do not overlap; both corners have shape (cells, dimensions)."""

    low: np.ndarray
    high: np.ndarray

    @classmethod
    def between(cls, edges: np.ndarray) -> "Cells":
        edges = np.unique(edges)[:, None]
        return cls(edges[:-1], edges[1:])

    def cut(self, points: np.ndarray) -> "Cells":
        """Split adjoining cells on a line at those of `points` that they hold."""
        if not len(self.low):
            return self
        inside = points[(points > self.low[0, 0]) & (points < self.high[-1, 0])]
        return Cells.between(np.concatenate([self.low[:, 0], self.high[-1], inside]))

    def pick(self, index: np.ndarray) -> "Cells":
        return Cells(self.low[index], self.high[index])

    def join(self, other: "Cells") -> "Cells":
        """Both sets of cells, sorted along the first axis."""
        both = Cells(np.vstack([self.low, other.low]), np.vstack([self.high, other.high]))
        return both.pick(np.argsort(both.low[:, 0], kind="stable"))

    def rule(self, lobatto_axis: int | None = None) -> tuple[np.ndarray, np.ndarray]:
        """Nodes of shape (cells, nodes, dimensions), and their weights."""
        unit, weights = _unit_rule(self.low.shape[1], lobatto_axis)
        low, high = self.low[:, None], self.high[:, None]
        nodes = np.clip(low + (high - low) * unit, np.nextafter(low, high), np.nextafter(high, low))
        return nodes, (high - low).prod(axis=-1) * weights

    @property
    def divisible(self) -> np.ndarray:
        """Along which axes float64 can still resolve the halves."""
        size = np.maximum(np.maximum(np.abs(self.low), np.abs(self.high)), 1e-280)
        return self.high - self.low > 16 * np.spacing(size)

    def halve(self, marks: np.ndarray) -> "Cells":
        """Halve each cell along the axes that `marks`, of shape (cells, dimensions), selects."""
        low, high, marks = self.low, self.high.copy(), marks & self.divisible
        for axis in range(low.shape[1]):
            chosen = marks[:, axis]
            new_low, new_high = low[chosen], high[chosen]
            high[chosen, axis] = new_low[:, axis] = (new_low[:, axis] + new_high[:, axis]) / 2
            low, high = np.vstack([low, new_low]), np.vstack([high, new_high])
            marks = np.vstack([marks, marks[chosen]])
        return Cells(low, high).pick(np.argsort(low[:, 0], kind="stable"))

    def around(self, points: np.ndarray) -> np.ndarray:
        """Marks for the cells that hold one of `points`, or nearly do."""
        margin = (self.high - self.low) / 8
        points = points[:, None]
        near = (points >= self.low - margin) & (points <= self.high + margin)
        return np.broadcast_to(near.all(axis=-1).any(axis=0)[:, None], self.low.shape)


def nodes_per_cell(dimensions: int) -> int:
    return _ORDER[dimensions] ** dimensions


def errors(cells: Cells, integrand: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
    """For each cell and axis, the largest error among the integrand's columns.

    The two rules have the same degree and errors of opposite sign. Lobatto's also reads the
    cell's edges, so a jump cannot hide between an edge and the first node.
    """

    def integrate(axis: int | None) -> np.ndarray:
        nodes, weights = cells.rule(axis)
        values = integrand(nodes.reshape(-1, nodes.shape[-1])).reshape(*weights.shape, -1)
        return np.einsum("cn,cnk->ck", weights, values)

    inner = integrate(None)
    found = [np.abs(integrate(axis) - inner).max(axis=1) for axis in range(cells.low.shape[1])]
    return np.nan_to_num(np.stack(found, axis=1), nan=1e200, posinf=1e200)


def refine(
    cells: Cells,
    error: np.ndarray,
    integrand: Callable[[np.ndarray], np.ndarray],
    goal: float,
    passes: int,
) -> Cells:
    """Halve the worst cells, up to `passes` times, until their errors add up to under `goal`."""
    most = 2 * len(error) + 64  # the integrand will change, so do not chase it far
    for _ in range(passes):
        error = error * cells.divisible
        if error.sum() <= goal or len(error) > most:
            break
        marks = error >= np.maximum(goal / error.size, error.max(axis=1, keepdims=True) / 4)
        marks &= error >= 1e-4 * error.max()
        chosen = marks.any(axis=1)
        halves = cells.pick(chosen).halve(marks[chosen])
        rest = cells.pick(~chosen)
        order = np.argsort(np.concatenate([rest.low[:, 0], halves.low[:, 0]]), kind="stable")
        cells, error = rest.join(halves), np.vstack([error[~chosen], errors(halves, integrand)])
        error = error[order]
    return cells


@functools.cache
def _unit_rule(dimensions: int, lobatto_axis: int | None) -> tuple[np.ndarray, np.ndarray]:
    order = _ORDER[dimensions]
    rules = [gauss(order)] * dimensions
    if lobatto_axis is not None:
        polynomial = legendre.Legendre.basis(order)
        x = np.concatenate([[-1], polynomial.deriv().roots().real, [1]])
        weights = 1 / (order * (order + 1) * polynomial(x) ** 2)
        rules[lobatto_axis] = np.stack([(1 + np.clip(x, _INSET - 1, 1 - _INSET)) / 2, weights])
    nodes = np.stack(np.meshgrid(*(x for x, _ in rules), indexing="ij"), axis=-1)
    weights = functools.reduce(np.multiply.outer, (w for _, w in rules))
    return nodes.reshape(-1, dimensions), weights.ravel()
