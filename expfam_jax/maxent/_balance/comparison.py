"""How far apart two weighted groups are in a column, by the conventions of R's cobalt."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from expfam_jax._core.report import Report
from expfam_jax._tables.tables import Table
from expfam_jax.maxent._balance.study import Study

Group = tuple[np.ndarray, np.ndarray]
"""Some rows, and their weights, which sum to one."""

_MOST_LEVELS = 10_000


def comparison(
    study: Study, table: Table, factors: dict[Any, bool], treated: Any, control: Any
) -> Report:
    """`Balance.compare` for some columns, of which `factors` says whether each is a factor."""
    before, after = {}, {}
    for name, (rows, weighting, _) in study.arms.items():
        after[name] = rows, study.weights[rows]
        before[name] = (rows, weighting.shares) if weighting else after[name]
    fixed = [name for name, arm in study.arms.items() if arm.weighting is None]
    pairs = [
        (a, b) if treated == a or control == b else (b, a)
        for a, b in itertools.combinations(study.arms, 2)
        if not fixed or fixed[0] in (a, b)
    ]
    groups = [(each[a], each[b]) for each in (before, after) for a, b in pairs]
    units, lines, n = [before[name] for name in fixed or study.arms], [], len(pairs)
    for name, is_factor in factors.items():
        for term, gaps, distances in _compare(table, name, is_factor, groups, units):
            lines += [(term, *p, *gaps[i::n], *distances[i::n]) for i, p in enumerate(pairs)]
    names, out = ["term", "arm", "versus", "difference_before", "difference_after"], Report()
    for j, heading in enumerate([*names, "ks_before", "ks_after"]):
        if j not in (1, 2) or len(study.arms) > 2:
            out[heading] = (list if j < 3 else np.array)([line[j] for line in lines])
    return out


def _compare(
    table: Table, name: Any, is_factor: bool, pairs: list[tuple[Group, Group]], units: list[Group]
) -> Iterator[tuple[str, list[float], list[float]]]:
    """For each term of a column: its label, and each pair's difference and KS distance.

    A difference in means is divided by the root of the mean variance in the groups `units`. One in
    the shares of a level, or of the larger of just two values, is left as it is.
    """
    if is_factor:
        codes, levels = table.levels(name)
        if len(levels) > _MOST_LEVELS:
            raise ValueError(
                f"Column {name!r} has {len(levels):,} levels, as names do. Leave it out."
            )
        gaps = np.array([_gaps(codes, len(levels), *pair) for pair in pairs]).T
        for level, gap in list(zip(levels, gaps, strict=True))[len(levels) == 2 :]:
            yield f"{name}={level}", gap.tolist(), abs(gap).tolist()
        return
    values = table.numbers(name).astype(np.float64)
    distinct, codes = np.unique(values, return_inverse=True)
    each = [_gaps(codes, len(distinct), *pair) for pair in pairs]
    differences = np.array([gap[-1] for gap in each])
    if len(distinct) > 2:
        spread = np.sqrt(np.mean([_variance(values[rows], weights) for rows, weights in units]))
        # As in cobalt, a column that is constant there is measured by its spread over all rows.
        spread = spread if spread > 1e-12 * values.std() else values.std(ddof=1)
        differences = np.array([gap @ (distinct - distinct[0]) for gap in each]) / spread
    yield str(name), differences.tolist(), [float(abs(np.cumsum(gap)).max()) for gap in each]


def _gaps(codes: np.ndarray, count: int, a: Group, b: Group) -> np.ndarray:
    return np.bincount(codes[a[0]], a[1], count) - np.bincount(codes[b[0]], b[1], count)


def _variance(values: np.ndarray, weights: np.ndarray) -> float:
    return float(weights @ (values - weights @ values) ** 2 / max(1 - weights @ weights, 1e-300))
