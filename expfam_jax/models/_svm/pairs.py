"""The two-class problems of a support vector classifier, which share what they can of K."""

import itertools
import threading
from typing import Any

import numpy as np

from expfam_jax.kernels import Kernel
from expfam_jax.kernels._matrices.padded import diagonal as diagonal_of
from expfam_jax.models._shared import gram_rows
from expfam_jax.models._svm.smo import WHOLE, WORKING_SET


class Pairs:
    """For points sorted by class. Several threads may ask for problems at once."""

    def __init__(
        self, kernel: Kernel, x: np.ndarray, counts: np.ndarray, cache_size: float
    ) -> None:
        self._kernel, self._x, self._cache_size = kernel, x, cache_size
        self.shared = gram_rows.whole_gram(kernel, x) if gram_rows.fits(x, cache_size) else None
        self._diagonal = diagonal_of(kernel, x) if self.shared is None else self.shared.diagonal()
        self._largest = gram_rows.room_for(int(np.sort(counts)[-2:].sum()))
        spans = [slice(end - n, end) for end, n in zip(np.cumsum(counts), counts, strict=True)]
        self.spans = list(itertools.combinations(spans, 2))
        self._own = threading.local()

    def problem(self, a: slice, b: slice) -> tuple[np.ndarray, np.ndarray, Any, np.ndarray]:
        """The pair's rows, labels, Gram matrix and its diagonal. An empty class has no matrix."""
        rows = np.r_[a, b]
        gram = None if a.start == a.stop or b.start == b.stop else self._gram(a, b, rows)
        return rows, np.where(rows < a.stop, 1.0, -1.0), gram, self._diagonal[rows]

    def _gram(self, a: slice, b: slice, rows: np.ndarray) -> gram_rows.Stored | gram_rows.Streamed:
        shared, size = self.shared, self._largest
        if shared is None:
            # Pairs share one compiled size, or a half or a quarter of it if they are much smaller.
            while size // 2 >= max(len(rows), WORKING_SET):
                size //= 2
            if gram_rows.fits(points := self._x[rows], self._cache_size):
                return gram_rows.Stored(gram_rows.whole_gram(self._kernel, points, size))
            return gram_rows.Streamed(self._kernel, points, size, WORKING_SET)
        if size <= WHOLE and len(rows) > WORKING_SET // 2:
            # A thread's pairs take turns in one square. What its padding holds is never chosen.
            if not hasattr(self._own, "square"):
                self._own.square = gram_rows.aligned_square(size, shared.dtype)
            square, places = (
                self._own.square,
                (slice(a.stop - a.start), slice(a.stop - a.start, len(rows))),
            )
            for (i, down), (j, across) in itertools.product(
                zip((a, b), places, strict=True), repeat=2
            ):
                square[down, across] = shared[i, j]
            return gram_rows.Stored(square[: len(rows), : len(rows)], square)
        if a.stop == b.start:
            return gram_rows.Stored(shared[a.start : b.stop, a.start : b.stop])
        return gram_rows.Stored(np.block([[shared[i, j] for j in (a, b)] for i in (a, b)]))
