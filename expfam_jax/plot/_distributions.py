"""Plots of densities, and of the Monte Carlo check of a family."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes

from expfam_jax._core.arrays import as_numbers, require_finite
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
        data = np.asarray(as_numbers("data", data))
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
    ends = np.asarray(result.quantile([1e-4, 1 - 1e-4]))
    if data is not None:
        ends = np.array([min(ends[0], data.min()), max(ends[1], data.max())])
        ax.hist(data, bins, density=True, color="0.8", label="data")
    x = np.linspace(ends[0], ends[1], 600)
    ax.plot(x, np.exp(result.log_prob(x)), label="maximum entropy")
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
