"""The feature matrix F as an operator: one small class for each way of storing it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from expfam_jax._core.blocks import scratch
from expfam_jax._core.namespace import Array, dot, namespace
from expfam_jax._core.sums import weighted_sum

Index = slice | np.ndarray


def sum_rows(weights: Array, values: Array) -> Array:
    """Σᵢ weights[i]·values[i]."""
    if namespace(weights) is not np:
        return weighted_sum(weights, values)
    # For a short result `@` keeps the interpreter's lock, but `dot` copies what is not contiguous.
    return np.dot(weights, values) if values.flags.forc else weights @ values


class Features(Protocol):
    """All rows of F, wherever they lie."""

    @property
    def shape(self) -> tuple[int, int]: ...

    @property
    def width(self) -> int:
        """How many numbers a row takes to store."""

    def take(self, rows: Index) -> "Block": ...


class Block(Features, Protocol):
    """Some rows of F, in memory."""

    def matvec(self, coefficients: Array) -> Array:
        """Fλ."""

    def rmatvec(self, weights: Array) -> Array:
        """Fᵀw."""

    def gram(self, weights: Array) -> Array:
        """Fᵀdiag(w)F, for w ≥ 0."""

    def project(self, centre: Array, basis: Array) -> Array:
        """(F − centre)·basis, subtracting first wherever that saves digits."""

    def extent(self) -> tuple[Array, Array]:
        """The least and the greatest value of each column."""

    def squares(self, centre: Array) -> Array:
        """Each column's sum of squares about `centre`."""


@dataclass(frozen=True, eq=False)
class Dense:
    """A matrix in any layout and dtype. Only one block at a time is converted."""

    values: Array

    @property
    def shape(self) -> tuple[int, int]:
        return self.values.shape

    @property
    def width(self) -> int:
        return self.values.shape[1]

    def take(self, rows: Index) -> "Dense":
        return Dense(np.asarray(self.values[rows], np.float64))

    def matvec(self, coefficients: Array) -> Array:
        return dot(self.values, coefficients)

    def rmatvec(self, weights: Array) -> Array:
        return sum_rows(weights, self.values)

    def gram(self, weights: Array) -> Array:
        if namespace(weights) is np and np.all(weights == weights[0]):
            return weights[0] * (self.values.T @ self.values)
        roots = namespace(weights).sqrt(weights)[:, None]
        if namespace(weights) is np:
            root = np.multiply(self.values, roots, out=scratch(self.values))
        else:
            root = self.values * roots
        return dot(root.T, root)  # NumPy sees the symmetry, and does half the work

    def project(self, centre: Array, basis: Array) -> Array:
        return dot(self.values - centre, basis)

    def extent(self) -> tuple[Array, Array]:
        return self.values.min(axis=0), self.values.max(axis=0)

    def squares(self, centre: Array) -> Array:
        return ((self.values - centre) ** 2).sum(axis=0)


@dataclass(frozen=True, eq=False)
class Columns:
    """The columns of a table, left where they are."""

    columns: Sequence[np.ndarray]
    rows: int

    @property
    def shape(self) -> tuple[int, int]:
        return self.rows, len(self.columns)

    @property
    def width(self) -> int:
        return len(self.columns)

    def take(self, rows: Index) -> Dense:
        count = len(range(self.rows)[rows] if isinstance(rows, slice) else rows)
        block = np.empty((len(self.columns), count))
        for j, column in enumerate(self.columns):
            block[j] = column[rows]
        return Dense(block.T)


@dataclass(frozen=True, eq=False)
class Subset:
    """The rows of `features` that `index` lists."""

    features: Features
    index: np.ndarray

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.index), self.features.shape[1]

    @property
    def width(self) -> int:
        return self.features.width

    def take(self, rows: Index) -> Block:
        return self.features.take(self.index[rows])


@dataclass(frozen=True, eq=False)
class Projected:
    """(F − centre)·basis, formed one block at a time."""

    features: Features
    centre: np.ndarray
    basis: np.ndarray

    @property
    def shape(self) -> tuple[int, int]:
        return self.features.shape[0], self.basis.shape[1]

    @property
    def width(self) -> int:
        return max(self.features.width, self.basis.shape[1])

    def take(self, rows: Index) -> Dense:
        return Dense(self.features.take(rows).project(self.centre, self.basis))
