"""Features that are mostly zeros: the levels of factors, and sparse matrices."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, cast

import numpy as np

from expfam_jax.maxent._features import Dense, Features, Index

# Factors share one code while the table of their joint cells stays in cache.
_JOINT_CELLS = 2**16 - 1


class Factor(NamedTuple):
    """One column per level, which holds `values` (or one) in that level's rows and else zero."""

    codes: np.ndarray
    levels: int
    values: Any = None


class _Joint(NamedTuple):
    """Neighbouring factors under one code, so that a pass reads each row once for them all."""

    codes: np.ndarray
    shape: tuple[int, ...]
    values: Any


@dataclass(frozen=True, eq=False)
class Coded:
    """The indicator columns of some factors, never formed."""

    factors: Sequence[Factor]
    joints: Sequence[_Joint]

    @classmethod
    def of(cls, factors: Sequence[Factor]) -> "Coded":
        most = min(_JOINT_CELLS, len(factors[0].codes) // 16)
        joints: list[_Joint] = []
        for codes, levels, values in factors:
            plain = joints and joints[-1].values is None and values is None
            if plain and math.prod(joints[-1].shape) * levels <= most:
                last = joints.pop()
                cells = np.multiply(last.codes, levels, dtype=np.uint16, casting="unsafe")
                np.add(cells, codes, out=cells, dtype=np.uint16, casting="unsafe")
                joints.append(_Joint(cells, (*last.shape, levels), None))
            else:
                joints.append(_Joint(codes, (levels,), values))
        return cls(factors, joints)

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.factors[0].codes), sum(f.levels for f in self.factors)

    @property
    def width(self) -> int:
        return len(self.joints)

    def take(self, rows: Index) -> "Coded":
        def cut(part: Any) -> Any:
            values = None if part.values is None else np.asarray(part.values[rows], np.float64)
            return part._replace(codes=part.codes[rows], values=values)

        return Coded([cut(f) for f in self.factors], [cut(j) for j in self.joints])

    def matvec(self, coefficients: np.ndarray) -> np.ndarray:
        pieces, total = iter(self.by_factor(coefficients)), None
        for codes, shape, values in self.joints:
            cells = next(pieces)
            for _ in shape[1:]:
                cells = np.add.outer(cells, next(pieces))
            part = cells.ravel().take(codes, mode="wrap")  # codes are in range; this skips a check
            if values is not None:
                part *= values
            total = part if total is None else np.add(total, part, out=total)
        return np.asarray(total)

    def rmatvec(self, weights: np.ndarray) -> np.ndarray:
        sums = []
        for codes, shape, values in self.joints:
            cells = np.bincount(codes, _times(weights, values), math.prod(shape)).reshape(shape)
            sums += [margin(cells, axis) for axis in range(cells.ndim)]
        return np.concatenate(sums)

    def gram(self, weights: np.ndarray) -> np.ndarray:
        out, spans = np.zeros((self.shape[1],) * 2), self._spans()
        for i, (a, rows) in enumerate(zip(self.factors, spans, strict=True)):
            scaled, codes = _times(weights, a.values), a.codes.astype(np.intp)
            out[rows, rows] = np.diag(np.bincount(codes, _times(scaled, a.values), a.levels))
            for b, columns in zip(self.factors[:i], spans, strict=False):
                cells = codes * b.levels
                cells += b.codes
                table = np.bincount(cells, _times(scaled, b.values), a.levels * b.levels)
                out[rows, columns] = table.reshape(a.levels, b.levels)
                out[columns, rows] = out[rows, columns].T
        return out

    def project(self, centre: np.ndarray, basis: np.ndarray) -> np.ndarray:
        if basis.ndim == 1:
            return self.matvec(basis) - centre @ basis
        total = -(centre @ basis)
        for (codes, _, values), piece in zip(self.factors, self.by_factor(basis), strict=True):
            total = total + (piece[codes] if values is None else piece[codes] * values[:, None])
        return total

    def extent(self) -> tuple[np.ndarray, np.ndarray]:
        lows, highs = [], []
        for codes, levels, values in self.factors:
            counts = np.bincount(codes, minlength=levels)
            low, high = 1.0 * (counts == len(codes)), 1.0 * (counts > 0)
            if values is not None:
                low, high = np.where(low, np.inf, 0.0), np.where(low, -np.inf, 0.0)
                np.minimum.at(low, codes, values)
                np.maximum.at(high, codes, values)
            lows.append(low)
            highs.append(high)
        return np.concatenate(lows), np.concatenate(highs)

    def squares(self, centre: np.ndarray) -> np.ndarray:
        sums = []
        for (codes, levels, values), mean in zip(self.factors, self.by_factor(centre), strict=True):
            own = np.bincount(codes, ((1 if values is None else values) - mean[codes]) ** 2, levels)
            sums.append(own + (len(codes) - np.bincount(codes, minlength=levels)) * mean**2)
        return np.concatenate(sums)

    def _spans(self) -> list[slice]:
        ends = np.cumsum([f.levels for f in self.factors]).tolist()
        return [slice(end - f.levels, end) for f, end in zip(self.factors, ends, strict=True)]

    def by_factor(self, array: np.ndarray) -> list[np.ndarray]:
        return [array[span] for span in self._spans()]


def margin(cells: np.ndarray, axis: int) -> np.ndarray:
    """Sum over all the other axes."""
    return np.einsum("ijk->j", cells.reshape(math.prod(cells.shape[:axis]), cells.shape[axis], -1))


def _times(weights: np.ndarray, values: np.ndarray | None) -> np.ndarray:
    return weights if values is None else weights * values


@dataclass(frozen=True, eq=False)
class Mixed:
    """Dense columns where `is_dense`, and the columns of factors elsewhere."""

    dense: Any
    coded: Coded
    is_dense: np.ndarray

    @property
    def shape(self) -> tuple[int, int]:
        return self.coded.shape[0], len(self.is_dense)

    @property
    def width(self) -> int:
        return self.dense.width + self.coded.width

    def take(self, rows: Index) -> "Mixed":
        return Mixed(self.dense.take(rows), self.coded.take(rows), self.is_dense)

    def matvec(self, coefficients: np.ndarray) -> np.ndarray:
        mask = self.is_dense
        return self.dense.matvec(coefficients[mask]) + self.coded.matvec(coefficients[~mask])

    def rmatvec(self, weights: np.ndarray) -> np.ndarray:
        return self._join(self.dense.rmatvec(weights), self.coded.rmatvec(weights))

    def gram(self, weights: np.ndarray) -> np.ndarray:
        cross = np.array([self.coded.rmatvec(weights * column) for column in self.dense.values.T])
        upper = self._join(self.dense.gram(weights), cross.T)
        return self._join(upper.T, self._join(cross, self.coded.gram(weights)).T)

    def project(self, centre: np.ndarray, basis: np.ndarray) -> np.ndarray:
        mask = self.is_dense
        dense = self.dense.project(centre[mask], basis[mask])
        return dense + self.coded.project(centre[~mask], basis[~mask])

    def extent(self) -> tuple[np.ndarray, np.ndarray]:
        low, high = map(self._join, self.dense.extent(), self.coded.extent())
        return low, high

    def squares(self, centre: np.ndarray) -> np.ndarray:
        mask = self.is_dense
        return self._join(self.dense.squares(centre[mask]), self.coded.squares(centre[~mask]))

    def _join(self, dense: np.ndarray, coded: np.ndarray) -> np.ndarray:
        out = np.empty((len(self.is_dense), *dense.shape[1:]))
        out[self.is_dense], out[~self.is_dense] = dense, coded
        return out


@dataclass(frozen=True, eq=False)
class Shifted:
    """Mixed features less an `offset` on their dense columns."""

    features: Features
    offset: np.ndarray

    @classmethod
    def of(cls, features: Features) -> "Shifted | None":
        """None unless a dense column beside some factors lies far from zero, as a timestamp does.

        Whitening each block would cope with that too, but would make the factors dense.
        """
        first = features.take(slice(0, 1000)) if features.width < features.shape[1] else None
        if not isinstance(first, Mixed):
            return None
        low, high = first.extent()
        far = first.is_dense & (low < high) & (np.abs(low) > 1e3 * (high - low))
        return cls(features, np.where(far, low, 0)) if far.any() else None

    @property
    def shape(self) -> tuple[int, int]:
        return self.features.shape

    @property
    def width(self) -> int:
        return self.features.width

    def take(self, rows: Index) -> Mixed:
        block = cast(Mixed, self.features.take(rows))
        return replace(block, dense=Dense(block.dense.values - self.offset[block.is_dense]))


@dataclass(frozen=True, eq=False)
class Sparse:
    """A SciPy array in CSR form."""

    values: Any

    @property
    def shape(self) -> tuple[int, int]:
        return self.values.shape

    @property
    def width(self) -> int:
        return max(1, self.values.nnz // self.values.shape[0])

    def take(self, rows: Index) -> "Sparse":
        return Sparse(self.values[rows].astype(np.float64, copy=False))

    def matvec(self, coefficients: np.ndarray) -> np.ndarray:
        return self.values @ coefficients

    def rmatvec(self, weights: np.ndarray) -> np.ndarray:
        return self.values.T @ weights

    def gram(self, weights: np.ndarray) -> np.ndarray:
        return (self.values.T @ self.values.multiply(weights[:, None]).tocsr()).toarray()

    def project(self, centre: np.ndarray, basis: np.ndarray) -> np.ndarray:
        return self.values @ basis - centre @ basis

    def extent(self) -> tuple[np.ndarray, np.ndarray]:
        return self.values.min(axis=0).toarray().ravel(), self.values.max(axis=0).toarray().ravel()

    def squares(self, centre: np.ndarray) -> np.ndarray:
        entries, (n, k) = self.values.tocoo(copy=True), self.shape
        entries.sum_duplicates()
        stored = np.bincount(entries.col, (entries.data - centre[entries.col]) ** 2, k)
        return stored + (n - np.bincount(entries.col, minlength=k)) * centre**2
