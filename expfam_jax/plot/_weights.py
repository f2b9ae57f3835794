"""Plots of calibrated and balanced weights."""

import numpy as np
from matplotlib.axes import Axes

from expfam_jax.maxent import Balance, Calibration, Solution
from expfam_jax.plot._axes import GUIDE, new_axes, one_line_each, require_kind


def love(result: Calibration | Balance, *, threshold: float = 0.1, ax: Axes | None = None) -> Axes:
    """Each term's distance from its target before and after weighting, in standard deviations.

    Terms run from the worst balanced down. Dashed lines mark ±`threshold`.
    """
    require_kind("result", result, (Calibration, Balance))
    table = result.balance_table()
    arms = list(dict.fromkeys(table.get("arm", [None])))
    scale = np.where(table["scale"] > 0, table["scale"], 1)

    def misses(moments: np.ndarray) -> np.ndarray:
        bounded = "lower" in table
        aim = np.clip(moments, table["lower"], table["upper"]) if bounded else table["target"]
        return ((moments - aim) / scale).reshape(len(arms), len(scale) // len(arms))

    before, after = misses(table["before"]), misses(table["after"])
    order = np.argsort(-np.abs(before).max(axis=0), kind="stable")
    terms = table["term"]
    if "group" in table:
        terms = [f"{group}: {term}" for group, term in zip(table["group"], terms, strict=True)]
    ax = one_line_each(ax, [terms[j] for j in order])
    for i, arm in enumerate(arms):
        suffix, heights = f", arm {arm}" if len(arms) > 1 else "", np.arange(len(order))
        ax.plot(before[i, order], heights, f"oC{i % 10}", fillstyle="none", label="before" + suffix)
        ax.plot(after[i, order], heights, f"oC{i % 10}", label="after" + suffix)
    for side in (-threshold, threshold):
        ax.axvline(side, linestyle="--", **GUIDE)
    ax.set_xlabel("distance from the target, in standard deviations")
    ax.legend()
    return ax


def weights(
    result: Calibration | Balance | Solution, *, bins: int = 40, ax: Axes | None = None
) -> Axes:
    """A histogram of the weights as multiples of their mean, on a log scale, by arm.

    The legend gives the effective sample size, and counts the zeros, which the scale cannot show.
    """
    require_kind("result", result, (Calibration, Balance, Solution))
    values = np.asarray(result.weights, np.float64)
    if values.ndim != 1 or not np.isfinite(values).all():
        raise ValueError(
            "`result` must be one solution that succeeded, and not a batch or a failure."
        )
    if values.min() < 0:
        raise ValueError("`result` has negative weights, which a log scale cannot show.")
    groups = {"": values}
    if isinstance(result, Balance):
        groups = {f"arm {name}: ": values[arm.rows] for name, arm in result._arms.items()}
    logs = {name: np.log(w[w > 0] * len(w)) for name, w in groups.items()}
    ends = min(v.min() for v in logs.values()) - 0.05, max(v.max() for v in logs.values()) + 0.05
    ax = ax or new_axes()
    for name, w in groups.items():
        counts, edges = np.histogram(logs[name], bins, ends)
        zeros = len(w) - counts.sum()
        label = f"{name}effective size {1 / np.sum(w**2):,.0f} of {len(w):,}"
        label += f", {zeros:,} zeros" if zeros else ""
        ax.stairs(counts, np.exp(edges), fill=True, alpha=0.6, label=label)
    ax.set(xscale="log", xlabel="weight, as a multiple of the mean", ylabel="rows")
    ax.legend()
    return ax
