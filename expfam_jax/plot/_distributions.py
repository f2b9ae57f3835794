"""Plots of densities, and of the Monte Carlo check of a family."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes

from expfam_jax._core.arrays import as_numbers, require_finite
from expfam_jax._core.labels import by_name
from expfam_jax.families import MomentReport
from expfam_jax.maxent import Density
from expfam_jax.plot._axes import GUIDE, new_axes, one_line_each, require_kind


def density(
    result: Density, data: Any = None, *, bins: Any = "auto", ax: Axes | None = None
) -> Axes:
    """A density over its data: a curve on a histogram, or in two dimensions contours on points."""
    require_kind("result", result, (Density,))
    support = np.asarray(result.support, np.float64)
    if support.size > 4:
        raise ValueError("`result` has three dimensions, but only one or two can be drawn.")
    if data is not None:
        data = np.asarray(as_numbers("data", by_name("data", data, result._columns)))
        if data.ndim != support.ndim or data.shape[1:] != support.shape[1:] or not data.size:
            wanted = "(points,)" if support.ndim == 1 else "(points, 2)"
            raise ValueError(f"`data` must have shape {wanted}, but has shape {data.shape}.")
        require_finite("data", data)
    ax = ax or new_axes()
    if support.ndim == 2:
        # Cell centres, since a feature may be infinite on the box's edge.
        grid = np.meshgrid(
            *(low + (high - low) * np.arange(0.5, 150) / 150 for low, high in support)
        )
        ax.contour(*grid, np.exp(result.log_prob(np.stack(grid, axis=-1))))
        if data is not None:
            ax.plot(*data.T, ".", color="0.5", markersize=3, zorder=0)
        return ax
    # Heavy tails and poles must not squeeze the bulk out of sight.
    first, low, high, last = result.quantile([1e-4, 0.05, 0.95, 1 - 1e-4])
    if data is not None:
        first, last = min(first, data.min()), max(last, data.max())
    first, last = max(first, low - (high - low)), min(last, high + (high - low))
    tallest = np.exp(result.log_prob(result.quantile(np.linspace(0.1, 0.9, 81)))).max()
    if data is not None:
        shown = data[(data >= first) & (data <= last)]
        counts, edges = np.histogram(shown, bins) if shown.size else (np.zeros(1), [first, last])
        heights, hidden = counts / np.diff(edges) / len(data), len(data) - len(shown)
        label = f"data ({hidden:,} beyond the axis)" if hidden else "data"
        ax.stairs(heights, edges, fill=True, color="0.8", label=label)
        tallest = max(tallest, heights.max())
    x = np.linspace(first, last, 600)
    curve = np.exp(result.log_prob(x))
    ax.plot(x, curve, label="maximum entropy")
    ax.set_ylim(0, 1.05 * np.clip(curve.max(), tallest, 1.5 * tallest))
    ax.set_ylabel("density")
    ax.legend()
    return ax


def moment_check(report: MomentReport, *, ax: Axes | None = None) -> Axes:
    """The z of each entry of `check_moments`, with dashed lines at the limit.

    A batch of members puts several points on each line.
    """
    require_kind("report", report, (MomentReport,))
    ax = one_line_each(ax, report._names())
    z, judged, failed = map(np.asarray, (report.z, report.judged, report.failed))
    heights = np.broadcast_to(np.arange(z.shape[-1]), z.shape)
    # An entry with no spread at all can be infinitely far off; show it at the edge.
    edge = 1.1 * max(report.threshold, np.abs(z[np.isfinite(z)]).max(initial=0))
    z = np.nan_to_num(z, nan=edge, posinf=edge, neginf=-edge)
    kinds = [
        (judged & ~failed, "oC0", "agrees"),
        (~judged & ~failed, "xC7", "too few draws to judge"),
        (failed, "sC3", "disagrees"),
    ]
    for chosen, style, label in kinds:
        if chosen.any():
            ax.plot(z[chosen], heights[chosen], style, label=label)
    for side in (-report.threshold, report.threshold):
        ax.axvline(side, linestyle="--", **GUIDE)
    ax.set_xlabel("difference between Monte Carlo and autodiff, in standard errors")
    ax.legend()
    return ax
