"""Where replicates come from: a design that is resampled, or columns that came with the data."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np

from expfam_jax._core.arrays import require
from expfam_jax._core.choices import as_choice
from expfam_jax._core.counts import as_count
from expfam_jax._core.labels import by_name
from expfam_jax._inference.design import Design
from expfam_jax._tables.tables import Table, is_name, is_table
from expfam_jax.families._base.parameters import require_key
from expfam_jax.maxent._survey.sheets import as_dict
from expfam_jax.maxent._targets import as_float64

_MOST_REPLICATES = 10_000
_SEEN = 2**21
"""The most weights from which the structure of given replicates is judged."""


class Scheme(NamedTuple):
    method: str
    scales: np.ndarray
    """The factor on each replicate's squared deviation."""
    weights: Callable[[int], np.ndarray]
    """A replicate's weight in each row: a multiple of the prior if there is a `design`."""
    describe: Callable[[int], str]
    design: Design | None
    check: Callable[[], None] | None = None
    """Raises unless the default `scales` suit the weights."""


def refuse_unused(when: str, **options: Any) -> None:
    if "mse" in options:
        raise TypeError('There is no option `mse`. For R\'s mse=TRUE, pass centre="estimate".')
    if given := [name for name, value in options.items() if value is not None]:
        raise TypeError(f"`{given[0]}` has no meaning {when}. Leave it out.")


def from_design(method: str, design: Design, key: Any, count: Any, fay: Any) -> Scheme:
    method = as_choice("method", method, ("jackknife", "bootstrap", "brr"))
    if method != "brr":
        refuse_unused('unless the method is "brr"', fay=fay)
    if len(design.stages) > 1 and (design.left < 1).any():
        raise ValueError(
            "Replicates resample only the first stage, so with its `fpc` they would miss the "
            "variance of the later ones. Leave `fpc` out, which errs on the safe side."
        )
    if design.alone.any() and design.lonely == "adjust":
        raise ValueError('Replicates cannot do lonely="adjust". Choose "average" or "certainty".')
    widening = (
        len(design.drawn) / np.count_nonzero(~design.alone) if design.lonely == "average" else 1
    )
    varies = ((design.drawn > 1) & (design.left > 0))[design.strata]
    if not varies.any():
        raise ValueError("`fpc` says that every unit was drawn, so there is nothing to resample.")
    if method == "bootstrap":
        require_key(key)
        count = _require_few(
            as_count("count", 500 if count is None else count, 2), "Lower `count`."
        )
        draw = _Bootstrap(design, np.asarray(jax.random.key_data(key)).tolist())
        return Scheme(
            method, np.full(count, widening / (count - 1)), draw, "replicate {}".format, design
        )
    refuse_unused(f'for the method "{method}"', key=key, count=count)
    if method == "brr":
        return _balanced(design, varies, _as_fay(fay), widening)
    dropped = np.flatnonzero(varies)
    _require_few(len(dropped), 'Name the `cluster`, or use "bootstrap".')
    scales = (widening * design.left * (1 - 1 / design.drawn))[design.strata[dropped]]
    weights = partial(_without, design, design.strata[design.units], dropped)
    return Scheme(method, scales, weights, partial(_describe_dropped, design, dropped), design)


def _as_fay(fay: Any) -> float:
    require("fay", fay is None or 0 <= fay < 1, "be at least 0 and below 1", fay)
    return float(fay or 0)


def _balanced(design: Design, varies: np.ndarray, fay: float, widening: float) -> Scheme:
    """Half-samples from Sylvester's Hadamard matrix, with a column for each stratum."""
    strata, first = np.unique(design.strata[varies], return_index=True)
    if (odd := strata[design.drawn[strata] != 2]).size:
        name = design.names[odd[0]]
        where = "the sample" if name is None else f"stratum {name!r}"
        raise ValueError(
            f"Balanced repeated replication needs two sampling units in each stratum, but "
            f"{where} has {design.drawn[odd[0]]:,}. "
            'Use "jackknife" or "bootstrap", or merge its units into two.'
        )
    count = _require_few(1 << len(strata).bit_length(), 'Use "bootstrap".')
    moves = -(1 - fay) * np.sqrt(design.left[design.strata]) * varies
    moves[np.flatnonzero(varies)[first]] *= -1
    weights = partial(_half, design.units, np.searchsorted(strata, design.strata) + 1, moves)
    scales = np.full(count, widening / (count * (1 - fay) ** 2))
    return Scheme("brr", scales, weights, "replicate {}".format, design)


def _half(units: np.ndarray, columns: np.ndarray, moves: np.ndarray, i: int) -> np.ndarray:
    return (1 + np.where(np.bitwise_count(columns & i) & 1, -moves, moves))[units]


def _require_few(count: int, cure: str) -> int:
    if count > _MOST_REPLICATES:
        raise ValueError(
            f"{count:,} replicates are more than the limit, {_MOST_REPLICATES:,}. {cure}"
        )
    return count


def _without(design: Design, strata: np.ndarray, dropped: np.ndarray, i: int) -> np.ndarray:
    stratum = design.strata[dropped[i]]
    factors = np.where(strata == stratum, design.drawn[stratum] / (design.drawn[stratum] - 1), 1)
    return factors * (design.units != dropped[i])


def _describe_dropped(design: Design, dropped: np.ndarray, i: int) -> str:
    return f"replicate {i}, which leaves out {design.describe(dropped[i])}"


class _Bootstrap:
    """Rao and Wu's: n − 1 of a stratum's n units are drawn, and their weights are rescaled."""

    def __init__(self, design: Design, seed: list[int]) -> None:
        drawn, self._seed = design.drawn, seed
        # The units in the order of their strata, and for each draw the range that it is from.
        place = np.argsort(np.argsort(design.strata, kind="stable"))[design.units]
        self._place = None if np.array_equal(place, np.arange(len(place))) else place
        self._first = np.repeat(np.cumsum(drawn) - drawn, drawn - 1)
        self._range = np.repeat(drawn, drawn - 1).astype(float)
        spread = np.sqrt(design.left) * (drawn > 1)
        self._gain = np.repeat(spread * drawn / np.maximum(drawn - 1, 1), drawn)
        self._base = np.repeat(1 - spread, drawn)

    def __call__(self, i: int) -> np.ndarray:
        draws = np.random.default_rng([*self._seed, i]).random(len(self._first))
        chosen = np.multiply(draws, self._range, out=draws).astype(np.intp)
        chosen += self._first
        factors = np.bincount(chosen, minlength=len(self._gain)) * self._gain
        factors += self._base
        return factors if self._place is None else factors[self._place]


def from_columns(
    method: str, table: Table, columns: Any, scale: Any, fay: Any, argument: str
) -> Scheme:
    method = as_choice("method", method, ("jackknife", "bootstrap", "brr", "successive-difference"))
    if is_table(columns):
        named = Table(columns, argument)
        columns = {name: named.column(name) for name in named.names}
    elif np.ndim(columns) == 2:
        columns = dict(enumerate(np.asarray(columns).T))
    elif np.ndim(columns) == 1 and all(map(is_name, columns)):
        columns = as_dict(argument, ((name, name) for name in columns))
    if not isinstance(columns, dict) or len(columns) < 2:
        raise ValueError(
            f"`{argument}` must list at least two replicate weights, by name or as a table."
        )
    names, count = list(columns), _require_few(len(columns), f"Pass fewer `{argument}`.")
    if method != "brr" or scale is not None:
        refuse_unused('unless the method is "brr", and there is no `scale`', fay=fay)
    checks = {"jackknife": _require_one_stratum, "brr": _require_halves}
    check = checks.get(method) if scale is None and fay is None else None
    if scale is None:
        scale = {
            "jackknife": (count - 1) / count,
            "bootstrap": 1 / (count - 1),
            "brr": 1 / (count * (1 - _as_fay(fay)) ** 2),
            "successive-difference": 4 / count,
        }[method]
    scales = as_float64("scale", by_name("scale", scale, tuple(names)))
    if scales.shape not in ((), (count,)):
        raise ValueError(f"`scale` must be one number or {count}, but has shape {scales.shape}.")
    require("scale", (scales > 0) & (scales < np.inf), "be positive", scales)

    def weights(i: int) -> np.ndarray:
        return table.numbers(columns[names[i]], f"{argument}[{names[i]!r}]").astype(np.float64)

    def describe(i: int) -> str:
        return f"replicate {names[i]!r}"

    check = check and partial(check, weights, count)
    return Scheme(method, scales * np.ones(count), weights, describe, None, check)


def _require_halves(weights: Callable[[int], np.ndarray], count: int) -> None:
    if not (_times_left_out(weights, count)[0] % count).any():
        raise ValueError(
            "The replicates leave no row out, so they are no plain half-samples. Pass the file's "
            "`fay` coefficient, such as 0.5, or its `scale`."
        )


def _require_one_stratum(weights: Callable[[int], np.ndarray], count: int) -> None:
    """The default factor is that of a jackknife without strata, which leaves each unit out once.

    Within each stratum the replicates' deviations cancel, so each takes one from their rank.
    """
    times, units = _times_left_out(weights, count)
    rows = np.flatnonzero(times < count)
    plain = np.all(times[rows] == 1) and len(np.unique(units[rows])) == count
    if plain and count > 2:
        rows = np.random.default_rng(0).permutation(rows)
        rows = np.union1d(
            rows[: _SEEN // count], rows[np.unique(units[rows], return_index=True)[1]]
        )
        ratios = np.array([weights(i)[rows] for i in range(count)])
        moves = (ratios / ratios.mean(axis=0) - 1) / np.sqrt(np.bincount(units[rows]))[units[rows]]
        # One of these is zero for each stratum, but for the curvature of a calibration.
        squares = np.linalg.eigvalsh(moves @ moves.T)
        plain = squares[1] > max(0.15, 2 / count) * np.median(squares[1:])
    if not plain:
        raise ValueError(
            "The replicates may be a stratified jackknife's, and do not show its factors. Pass "
            "`scale`: for each column (n − 1)/n, where n is the number of units in its stratum. It "
            "is 1 for a paired jackknife with one column for each stratum, and "
            f"{count - 1}/{count} without strata. Replicates made here hold theirs in `scales`."
        )


def _times_left_out(weights: Callable[[int], np.ndarray], count: int) -> np.ndarray:
    """For each row, the number of replicates that give it no weight, and the last of them."""
    found = np.zeros((2, len(weights(0))), np.intp)
    for i in range(count):
        out = weights(i) == 0
        found[0] += out
        found[1, out] = i
    return found
