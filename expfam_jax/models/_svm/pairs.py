"""The two-class problems of a support vector classifier, which share what they can of K."""

import itertools
from collections.abc import Iterator

import numpy as np

from expfam_jax.kernels import Kernel
from expfam_jax.kernels._matrices.padded import diagonal as diagonal_of
from expfam_jax.models._shared import gram_rows
from expfam_jax.models._svm.smo import WHOLE, WORKING_SET


def pair_problems(
    kernel: Kernel, x: np.ndarray, counts: np.ndarray, cache_size: float
) -> Iterator[
    tuple[np.ndarray, np.ndarray, gram_rows.Stored | gram_rows.Streamed | None, np.ndarray]
]:
    """Each pair's rows, labels, Gram matrix and its diagonal, for points sorted by class."""
    shared = gram_rows.whole_gram(kernel, x) if gram_rows.fits(x, cache_size) else None
    diagonal = diagonal_of(kernel, x) if shared is None else shared.diagonal()
    largest = gram_rows.room_for(int(np.sort(counts)[-2:].sum()))
    spans = [slice(end - n, end) for end, n in zip(np.cumsum(counts), counts, strict=True)]
    # Pairs take turns in one square. What an earlier one leaves in its padding is never chosen.
    scratch = (
        gram_rows.aligned_square(largest, x.dtype)
        if shared is not None and largest <= WHOLE
        else None
    )
    for a, b in itertools.combinations(spans, 2):
        rows = np.r_[a, b]
        y = np.where(rows < a.stop, 1.0, -1.0)
        # Pairs share one compiled size, or a half or a quarter of it if they are much smaller.
        size = largest
        while size // 2 >= max(len(rows), WORKING_SET):
            size //= 2
        gram: gram_rows.Stored | gram_rows.Streamed | None
        if a.start == a.stop or b.start == b.stop:
            gram = None
        elif shared is not None and scratch is not None and len(rows) > WORKING_SET // 2:
            places = slice(a.stop - a.start), slice(a.stop - a.start, len(rows))
            sides = zip((a, b), places, strict=True)
            for (i, down), (j, across) in itertools.product(sides, repeat=2):
                scratch[down, across] = shared[i, j]
            gram = gram_rows.Stored(scratch[: len(rows), : len(rows)], scratch)
        elif shared is not None and a.stop == b.start:
            gram = gram_rows.Stored(shared[a.start : b.stop, a.start : b.stop])
        elif shared is not None:
            gram = gram_rows.Stored(np.block([[shared[i, j] for j in (a, b)] for i in (a, b)]))
        elif gram_rows.fits(points := x[rows], cache_size):
            gram = gram_rows.Stored(gram_rows.whole_gram(kernel, points, size))
        else:
            gram = gram_rows.Streamed(kernel, points, size, WORKING_SET)
        yield rows, y, gram, diagonal[rows]
