"""Describing weights: how uneven they are, and how the moments moved."""

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from expfam_jax._core.errors import warn
from expfam_jax._rows import passes
from expfam_jax.maxent._weighting import Weighting

_SHOWN_ROWS = 60


class WeightWarning(UserWarning):
    """A few rows carry nearly all the weight."""


class BalanceTable(dict[str, Any]):
    """A dict of columns that prints as a table, and that any data frame can be built from."""

    def __repr__(self) -> str:
        return format_table(self)


def format_table(columns: Mapping[str, Any]) -> str:
    padded = []
    for name, values in columns.items():
        numeric = isinstance(values, np.ndarray) and values.dtype.kind in "iuf"
        cells = [name, *(f"{v:.6g}" if numeric else str(v) for v in values[:_SHOWN_ROWS])]
        width = max(map(len, cells))
        padded.append([cell.rjust(width) if numeric else cell.ljust(width) for cell in cells])
    lines = ["  ".join(cells).rstrip() for cells in zip(*padded, strict=True)]
    hidden = len(next(iter(columns.values()))) - _SHOWN_ROWS
    return "\n".join(lines + [f"... and {hidden} more rows"] * (hidden > 0))


def moment_columns(
    weighting: Weighting, labels: Sequence[str], scale: np.ndarray
) -> dict[str, Any]:
    """The columns of a balance table. An interval's target is its middle, or its only end."""
    lower, upper, _ = weighting.problem.bounds
    ends: Any = (
        np.where(np.isfinite(lower), lower, upper),
        np.where(np.isfinite(upper), upper, lower),
    )
    with np.errstate(invalid="ignore"):
        target = ends[0] + (ends[1] - ends[0]) / 2
    columns = {
        "term": list(labels),
        "before": passes.total(weighting.problem.features, weighting.problem.shares),
        "after": weighting.fit.moments.copy(),
        "target": target,
        "scale": scale,
    }
    if np.any(lower < upper):
        columns |= {"lower": lower.copy(), "upper": upper.copy()}
    return columns


def effective_size(weights: np.ndarray) -> float:
    return float(1 / np.einsum("i,i", weights, weights))


def warn_if_concentrated(weights: np.ndarray, rows: int, where: str = "") -> None:
    """Warn if ten rows, or one in two hundred, carry nine tenths of the weight."""
    few = max(min(10, rows // 10), rows // 200)
    size = effective_size(weights)
    if few == 0 or size > few / 0.9**2:
        return
    carried = np.cumsum(np.sort(weights)[::-1][:few])
    if carried[-1] > 0.9:
        count = int(np.argmax(carried > 0.9)) + 1
        warn(
            f"{count} of {rows:,} rows{where} carry {carried[count - 1]:.0%} of the weight, for an "
            f"effective sample size of {size:.1f}; row {np.argmax(weights)} has the most. "
            "Estimates will be unstable. Loosen some targets, or set `ratio_bounds`.",
            WeightWarning,
        )


@contextmanager
def reporting(progress: Any) -> Iterator[Callable[[float], None] | None]:
    """Yield what the solver calls after each step: a line on stderr, or the user's function."""
    if not progress:
        yield None
        return
    steps = 0

    def on_step(error: float) -> None:
        nonlocal steps
        steps += 1
        if callable(progress):
            progress(steps, float(error))
        else:
            print(f"\rstep {steps}: error {error:.1e}", end="", file=sys.stderr, flush=True)

    try:
        yield on_step
    finally:
        if steps and not callable(progress):
            print(file=sys.stderr)
