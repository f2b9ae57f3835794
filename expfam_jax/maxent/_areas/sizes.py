"""How many households each smallest area has."""

import numpy as np

from expfam_jax.maxent._areas.controls import Controls
from expfam_jax.maxent._areas.geography import Geography, describe


def sizes_of(
    geography: Geography, controls: list[Controls], given: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray]:
    """And whether each is a target. If not, it is a guess that only scales the prior.

    The guess is from the area's soft margins or intervals, or else an equal share of what a larger
    area's margins leave.
    """
    sizes = _size(controls[0], exact=True) if given is None else given
    known = ~np.isnan(sizes)
    for own, level in zip(controls, geography.levels, strict=True):
        codes, unknown = geography.within(level), np.isnan(sizes)
        rest = _size(own, exact=False) - np.bincount(codes, np.nan_to_num(sizes))
        shares = rest.clip(0) / np.maximum(np.bincount(codes, unknown), 1)
        sizes = np.where(unknown, shares[codes], sizes)
    if np.isnan(sizes).any():
        names = geography.levels[geography.smallest].names
        area = describe(geography.smallest, names[np.isnan(sizes).argmax()])
        raise ValueError(
            f"Nothing says how many households {area} has. Give it a margin of a household's "
            "column, with a value for each level, or name a column of `areas` as `size`."
        )
    if not sizes.any():
        raise ValueError("Every area has a size of zero, so there is nothing to allocate.")
    return sizes, known


def _size(controls: Controls, *, exact: bool) -> np.ndarray:
    """The lower median of the margins' totals, which leaves the least sum of misses."""
    lower, upper, error = controls.bounds
    with np.errstate(invalid="ignore"):
        middle = (
            np.where((lower < upper) | (error > 0), np.nan, lower) if exact else (lower + upper) / 2
        )
        sums = [middle[:, margin].sum(axis=1) for margin in controls.margins]
    totals = np.column_stack([*sums, np.full(len(lower), np.nan)])
    ordered = np.sort(np.where(np.isfinite(totals), totals, np.nan), axis=1)
    return ordered[np.arange(len(lower)), (np.isfinite(ordered).sum(axis=1) - 1) // 2]
