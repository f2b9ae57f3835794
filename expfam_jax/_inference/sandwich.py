"""The simplest designs, independent rows or clusters, and the sums of scores over their units.

As under a survey's `Design`, a covariance is the sum of the outer products of deviations.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from expfam_jax._core.arrays import Array, Scalar, dot
from expfam_jax._rows.sources import Columns, Dense, Joined, Source, as_array, as_csr

_ENTRIES = 2**21


class Robust(NamedTuple):
    clusters: np.ndarray | None = None
    """A code for each row, which runs from zero over the clusters that have weight."""

    @property
    def groups(self) -> int:
        return 0 if self.clusters is None else int(self.clusters.max()) + 1

    def units(self, rows: int) -> np.ndarray:
        return np.arange(rows) if self.clusters is None else self.clusters


class Meat(NamedTuple):
    """The middle of a sandwich."""

    squares: Array
    """The mean square of the units' scores."""
    unseen: Array
    """The part of the Hessian whose variance they do not show."""
    clusters: int | None

    def correction(self, count: Scalar, freedom: Scalar) -> Scalar:
        """For few clusters, as in statsmodels and Stata."""
        groups = self.clusters
        return 1.0 if groups is None else groups / (groups - 1) * (count - 1) / freedom

    def between(self, bread: Array) -> Array:
        return dot(bread, dot(self.squares, bread))


def group_sums(
    source: Source, codes: np.ndarray, scores: np.ndarray, basis: Array, groups: int = 0
) -> Iterator[np.ndarray]:
    """Σ [1, x]·basis ⊗ scores over each group's rows, for some groups at a time."""
    each = [_raw_sums(source, codes, groups or codes.max() + 1, column) for column in scores.T]
    for parts in zip(*each, strict=True):
        sums = np.stack([part @ basis[: part.shape[1]] for part in parts], axis=-1)
        yield sums.reshape(len(sums), -1)


def _raw_sums(source: Source, codes: np.ndarray, groups: int, values: np.ndarray) -> Iterator[Any]:
    from scipy import sparse  # late, since it is slow to import

    picker = sparse.csc_array((values, codes, np.arange(len(codes) + 1)), (groups, len(codes)))
    parts, order = [source], np.arange(source.shape[1])
    if isinstance(source, Joined):
        parts = [source.dense, source.coded]
        order = np.argsort(np.argsort(~source.is_dense, kind="stable"))
    sums = [_times(picker, part) for part in parts]
    totals, step = np.bincount(codes, values, groups), max(_ENTRIES // (len(order) + 1), 1)
    for start in range(0, groups, step):
        some = (each[start : start + step] for each in sums)
        dense = np.hstack([each.toarray() if sparse.issparse(each) else each for each in some])
        yield np.column_stack([totals[start : start + step], dense[:, order]])


def _times(picker: Any, source: Source) -> Any:
    if isinstance(source, Dense):
        return picker @ source.values
    if not isinstance(source, Columns):
        return picker.tocsr() @ as_csr(source)
    sums = [picker @ np.asarray(column[:], float) for column in source.columns]
    return as_array(Columns(sums, picker.shape[0]))
