"""Describing weights: how uneven they are, and how the moments moved."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from expfam_jax._core.errors import warn
from expfam_jax._core.report import Report
from expfam_jax._rows import passes
from expfam_jax.maxent._weighting import Weighting


class WeightWarning(UserWarning):
    """A few rows carry nearly all the weight."""


def moment_columns(
    weighting: Weighting, labels: Sequence[str], scale: np.ndarray, relaxed: bool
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
    if relaxed:
        columns |= {"lower": lower.copy(), "upper": upper.copy()}
    return columns


def stacked(tables: list[dict[str, Any]]) -> Report:
    """Tables with the same columns, one below the other."""
    out = Report()
    for name, first in tables[0].items():
        values = [value for table in tables for value in table[name]]
        out[name] = values if isinstance(first, list) else np.array(values)
    return out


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
