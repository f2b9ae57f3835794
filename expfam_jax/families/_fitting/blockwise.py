"""Summarising host data that are large or mapped from a file, a block of rows at a time."""

from operator import itemgetter
from typing import Any

import jax
import numpy as np
from jax import Array

from expfam_jax._core.arrays import as_float, as_numbers, is_staging, is_traced, require_weights
from expfam_jax._core.compiling import compiled
from expfam_jax._core.devices import in_threads, is_accelerated
from expfam_jax._core.padding import with_weights
from expfam_jax._core.progress import Progress, ProgressOption
from expfam_jax._core.xla import opaque
from expfam_jax.families._base import Definition
from expfam_jax.families._fitting import summary
from expfam_jax.families._fitting.summary import Summary

_BLOCK_ENTRIES, _RUN_ENTRIES = 2**20, 2**17
# Up to here, one compiled pass over a copy is the quicker way.
_WHOLE_ENTRIES = 2**23


def applies(family: Definition, x: Any, weights: Any, progress: ProgressOption) -> bool:
    large = isinstance(x, np.ndarray) and x.ndim > 0 and x.size > _WHOLE_ENTRIES
    wanted = large or (progress and not is_traced(x) and np.ndim(x) > 0 and np.size(x) > 0)
    return bool(wanted) and not is_traced(family, weights) and not is_staging()


def summarize(
    family: Definition,
    x: Any,
    weights: Any,
    progress: ProgressOption,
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
    # A run stays in cache, but must outweigh its summary, which may be a matrix.
    width = x.size // len(x)
    run = 1 << max(_RUN_ENTRIES // width, 8 * width).bit_length() >> 1
    runs = 1 if size % run or is_accelerated() else size // run

    def one(start: int) -> Summary:
        rows = slice(first := min(start, len(x) - size), first + size)
        own = (np.arange(size) >= start - first) * (1.0 if weights is None else weights[rows])
        block = family._as_rows(x[rows], dtype, first)
        scaled = as_float("weights", own / unit, dtype, advice=None, first_row=first)
        given = (block, scaled) if runs > 1 else with_weights(block, scaled)
        part, supported = _in_runs(family, *given, dtype, evidence, runs)
        summary.require_rows(block, supported, first)
        return part

    total, starts = None, range(0, len(x), size)
    with Progress("summarize" if evidence else "fit", progress) as line:
        for start, part in zip(starts, in_threads(one, starts), strict=True):
            total = part if total is None else summary.combine(total, part)
            line.count(min(start + size, len(x)), len(x), "rows")
    assert total is not None
    return total._replace(family=family)


@compiled(static_argnums=(3, 4, 5))
def _in_runs(
    family: Definition, x: Array, weights: Array, dtype: np.dtype, evidence: bool, runs: int
) -> tuple[Summary, Array]:
    cut = jax.tree.map(lambda a: a.reshape(runs, -1, *a.shape[1:]), (x, weights))
    parts, supported = jax.lax.map(
        lambda run: summary.summarize(family, *opaque(run), dtype, evidence), cut
    )
    first, rest = (jax.tree.map(itemgetter(index), parts) for index in (0, slice(1, None)))
    total = jax.lax.scan(lambda total, part: (summary.combine(total, part), None), first, rest)[0]
    return total, supported.reshape(len(x), *supported.shape[2:])
