"""Naming the margins, and their entries, that no table can meet."""

from collections.abc import Callable
from typing import Any

import numpy as np

from expfam_jax._core.errors import InfeasibleError
from expfam_jax._tables.tables import some
from expfam_jax.maxent._table.inputs import Given
from expfam_jax.maxent._table.margins import allowed_gap, axes_outside, shared_sums, split, summed


def require_agreement(given: Given, tolerance: float, eps: float) -> None:
    allowed = allowed_gap(given.margins, tolerance, eps)
    for i, j, a, b, gaps in shared_sums(given.margins):
        if not gaps.max() <= allowed:
            worst, axes = gaps.argmax(), sorted({*given.axes[i]} & {*given.axes[j]})
            (entry,) = _entries(given, axes, gaps.shape, [worst])
            where = f"at {entry!r} of ax{'es' if axes[1:] else 'is'} {some(axes)}"
            raise _error(
                given,
                [i, j],
                f"Their sums {where if axes else 'in all'} are {a.flat[worst]:.12g} and "
                f"{b.flat[worst]:.12g}. Rescale one of them, or if the gap is rounding, set "
                f"`tolerance` above {2.1 * len(given.margins) * gaps.max():.1e}.",
            )


def explain(
    given: Given, proof: np.ndarray, disprove: Callable[[list[int]], np.ndarray | None]
) -> InfeasibleError:
    """`disprove` fits only the margins at some places, and gives its proof if they conflict."""
    margins, places = given.margins, list(range(len(given.margins)))
    for m in places:
        for others in [[], *([o] for o in places if o != m), places]:
            empty = (margins[m] > 0) & (summed(_open(given, others), margins[m].shape) == 0)
            if empty.any():
                zeros = [o for o in others if o != m and not margins[o].all()]
                return _error(
                    given,
                    [m, *zeros],
                    f"{_named(given, m, empty)} must be positive, but every cell there is zero in "
                    f"the seed{' or under a zero of another margin' * bool(zeros)}. Make one of "
                    "those cells positive, or the entry zero.",
                )
    for m in places.copy():
        fewer = [o for o in places if o != m]
        if len(fewer) > 1 and (found := disprove(fewer)) is not None:
            places, proof = fewer, found
    if len(places) == 2:
        return _error(given, places, _shortage(given, places, proof))
    return _error(
        given,
        places,
        "Their shared sums agree, but together they would need a cell that is negative, or one "
        "that is zero in the seed. Leave one of them out, or merge sparse levels.",
    )


def _shortage(given: Given, places: list[int], proof: np.ndarray) -> str:
    """With two margins, the entries with the highest multipliers ask more than they can reach."""
    first, second = pair = tuple(given.margins[m] for m in places)
    height = split(proof, pair)[0]
    reached = np.where(_open(given, places), height, -np.inf)
    reached = reached.max(axes_outside(second.shape), keepdims=True)
    heights = np.concatenate([height.ravel(), reached.ravel()])
    levels, level = np.unique(-heights, return_inverse=True)
    excess = np.bincount(level, np.concatenate([first.ravel(), -second.ravel()])).cumsum()
    least = -levels[excess.argmax()]
    asking, giving = (height >= least) & (first > 0), reached >= least
    return (
        f"{_named(given, places[0], asking)} comes to {first[asking].sum():.12g}, but the seed's "
        f"zeros confine those cells to {_named(given, places[1], giving)}, which comes to only "
        f"{second[giving].sum():.12g}. Change these entries, or make more of the seed positive."
    )


def _open(given: Given, places: list[int]) -> np.ndarray:
    """The cells that may be positive."""
    cells = given.seed > 0
    for m in places:
        cells = cells & (given.margins[m] > 0)
    return cells


def _named(given: Given, m: int, marked: np.ndarray) -> str:
    entries = _entries(given, given.axes[m], marked.shape, np.flatnonzero(marked))
    return f"`margins[{given.keys[m]!r}]`" + f" at {some(entries)}" * bool(given.axes[m])


def _entries(given: Given, axes: Any, shape: tuple[int, ...], places: Any) -> list[Any]:
    """By label or position, on these axes in their order."""
    names = [given.labels[axis] or range(shape[axis]) for axis in axes]
    indices = (np.unravel_index(place, shape) for place in places)
    found = [tuple(own[index[a]] for a, own in zip(axes, names, strict=True)) for index in indices]
    return [entry[0] if len(entry) == 1 else entry for entry in found]


def _error(given: Given, places: list[int], reason: str) -> InfeasibleError:
    keys = [given.keys[m] for m in places]
    names = " and ".join(f"`margins[{key!r}]`" for key in keys)
    return InfeasibleError(f"No scaling of the seed meets {names}. {reason}", constraints=keys)
