"""Summarising host data that are large or mapped from a file, a block of rows at a time."""

from typing import Any

import numpy as np

from expfam_jax._core.arrays import as_float, as_numbers, is_staging, is_traced, require_weights
from expfam_jax._core.progress import Progress
from expfam_jax.families._base import Definition
from expfam_jax.families._fitting import summary
from expfam_jax.families._fitting.summary import Summary

_BLOCK_ENTRIES = 2**20
# Up to here, one compiled pass over a copy is the quicker way.
_WHOLE_ENTRIES = 2**23


def applies(family: Definition, x: Any, weights: Any, progress: bool) -> bool:
    if callable(progress):
        raise TypeError("`progress` must be True or False here, but it is a function.")
    large = isinstance(x, np.ndarray) and x.ndim > 0 and x.size > _WHOLE_ENTRIES
    wanted = large or (progress and not is_traced(x) and np.ndim(x) > 0 and np.size(x) > 0)
    return wanted and not is_traced(family, weights) and not is_staging()


def summarize(
    family: Definition,
    x: Any,
    weights: Any,
    progress: bool,
    *,
    relative: bool = False,
    evidence: bool = False,
) -> Summary:
    """If `relative`, only the weights' ratios are kept. `evidence` adds the mean of log h."""
    dtype, x, unit = family._dtype(x, weights), as_numbers("x", x), 1.0
    if weights is not None:
        weights = np.asarray(as_numbers("weights", weights))
        if relative or weights.shape != x.shape[:1] or weights.any():
            require_weights("weights", weights, len(x))
        unit = float(weights.max()) if relative else 1.0
    # Blocks of one size, the last stepping back over rows that then have no weight.
    size = min(len(x), 1 << max(1, _BLOCK_ENTRIES * len(x) // x.size).bit_length() >> 1)
    total, unchecked = None, None
    with Progress("summarize" if evidence else "fit", progress) as line:
        for start in range(0, len(x), size):
            rows = slice(first := min(start, len(x) - size), first + size)
            own = (np.arange(size) >= start - first) * (1.0 if weights is None else weights[rows])
            block = family._as_rows(x[rows], dtype, first)
            scaled = as_float("weights", own / unit, dtype, advice=None, first_row=first)
            part, supported = summary.summarize(family, block, scaled, dtype, evidence)
            total = part if total is None else summary.combine(total, part)
            # The last block's verdict is read only now, so the host and the device work at once.
            if unchecked:
                summary.require_supported(*unchecked)
            unchecked = block, supported, first
            line.update(f"{rows.stop:,} of {len(x):,} rows")
    assert total is not None and unchecked is not None
    summary.require_supported(*unchecked)
    return total._replace(family=family)
