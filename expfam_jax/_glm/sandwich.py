"""The middle of a sandwich covariance: the outer products of the scores of rows or of clusters."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from expfam_jax._rows.sources import Columns, Dense, Joined, Source, as_array, as_csr

_ENTRIES = 2**21


class Errors(NamedTuple):
    """Robust errors. Without `clusters`, each observation stands alone."""

    clusters: np.ndarray | None = None
    """A code for each row, which runs from zero over the clusters that have weight."""

    def groups(self) -> int:
        return 0 if self.clusters is None else int(self.clusters.max()) + 1

    def correction(self, count: Any, freedom: Any) -> Any:
        """For few clusters, as in statsmodels and Stata."""
        groups = self.groups()
        return groups / (groups - 1) * (count - 1) / freedom if groups else 1.0


def group_sums(
    source: Source, codes: np.ndarray, groups: int, values: np.ndarray
) -> Iterator[np.ndarray]:
    """Σ values·[1, x] over each group's rows, for some groups at a time."""
    from scipy import sparse  # late, since it is slow to import

    picker = sparse.csc_array((values, codes, np.arange(len(codes) + 1)), (groups, len(codes)))
    parts, order = [source], np.arange(source.shape[1])
    if isinstance(source, Joined):
        parts, order = (
            [source.dense, source.coded],
            np.argsort(np.argsort(~source.is_dense, kind="stable")),
        )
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


def clustered(source: Source, errors: Errors, scores: np.ndarray, given: np.ndarray) -> np.ndarray:
    """For `scores` of shape (rows, k), over the columns [1, x]·given."""
    assert errors.clusters is not None
    each = [
        group_sums(source, errors.clusters, errors.clusters.max() + 1, column)
        for column in scores.T
    ]
    total = np.zeros((given.shape[1] * len(each),) * 2)
    for parts in zip(*each, strict=True):
        sums = np.stack([part @ given[: part.shape[1]] for part in parts], axis=-1).reshape(
            len(parts[0]), -1
        )
        total += sums.T @ sums
    return total
