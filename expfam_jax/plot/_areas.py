"""The plot of how an allocation meets its targets."""

import numpy as np
from matplotlib.axes import Axes

from expfam_jax.maxent import Allocation, SyntheticPopulation
from expfam_jax.plot._axes import one_line_each, require_kind


def misses(result: Allocation | SyntheticPopulation, *, ax: Axes | None = None) -> Axes:
    """Each area's miss of each target, in the target's own units, with a line for each term.

    Terms run from the worst down. A label says in how many areas its term is missed.
    """
    require_kind("result", result, (Allocation, SyntheticPopulation))
    table, lines = result.balance_table(), dict[str, list[int]]()
    for i, (level, term) in enumerate(zip(table["geography"], table["term"], strict=True)):
        lines.setdefault(term if level is None else f"{level}: {term}", []).append(i)
    missed = abs(table["miss"]) > 1e-6 * np.maximum(abs(table["target"]), 1)
    found = np.where(missed, table["miss"], 0)
    order = sorted(lines, key=lambda name: -abs(found[lines[name]]).max())
    ax = one_line_each(
        ax, [f"{n} ({missed[lines[n]].sum():,} of {len(lines[n]):,})" for n in order]
    )
    for height, name in enumerate(order):
        distinct = np.unique(found[lines[name]])
        ax.plot(distinct, np.full(len(distinct), height), "oC0", alpha=0.6)
    ax.set_xlabel("fitted less target")
    return ax
