"""The kinds of target that users write, and their translation to the solver's bounds."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from expfam_jax._core.arrays import (
    Array,
    Kind,
    as_numbers,
    is_traced,
    require,
    require_finite,
    require_weights,
)
from expfam_jax._core.pytree import Pytree, static
from expfam_jax._core.sums import weighted_sum
from expfam_jax._tables.tables import require_one_order
from expfam_jax.maxent._dual.penalty import Bounds

Convert = Callable[[str, Any], Kind]


class Interval(Pytree):
    """The mean must lie between `lower` and `upper`. Leave one out for a one-sided bound."""

    lower: Any = None
    upper: Any = None


class Within(Pytree):
    """The mean must be within `tolerance` of `target`; for a margin, each level must."""

    target: Any
    tolerance: Any


class Soft(Pytree):
    """A target that was measured with error: missing it by z standard errors costs z²/2.

    That cost is added to the divergence from the prior. A standard error of zero is an equality.
    """

    target: Any
    standard_error: Any


class Total(Pytree):
    """A column's total over the population, where a bare number would be its mean.

    `value` is a number, an `Interval`, a `Within` or a `Soft`. Around a margin, it says that the
    margin holds counts. For `calibrate` only.
    """

    value: Any


class Sample(Pytree):
    """Targets taken from other rows: their means, and for a table its levels' shares too.

    Args:
        rows: An array with the features' columns, or a table.
        weights: One per row, or the name of a column of `rows`.
        columns: For a table, which columns to match; a tuple of names crosses them. By default,
            all but the weights.
    """

    rows: Any
    weights: Any
    columns: tuple[Any, ...] | None = static()

    def __init__(
        self, rows: Any, *, weights: Any = None, columns: Sequence[Any] | None = None
    ) -> None:
        chosen = (columns,) if isinstance(columns, str) else columns
        self._set(rows=rows, weights=weights, columns=None if chosen is None else tuple(chosen))


RELAXED = (Interval, Within, Soft)


def as_float64(name: str, value: Any) -> np.ndarray:
    if is_traced(value):
        raise TypeError(f"`{name}` is traced, but this function runs eagerly. Use maxent.solve.")
    return np.asarray(as_numbers(name, value), np.float64)


def is_plain(targets: Any) -> bool:
    """Whether the targets are all equalities, going by their types alone."""
    entries = targets if isinstance(targets, list | tuple) else [targets]
    return not any(isinstance(entry, RELAXED) for entry in entries)


def array_bounds(
    targets: Any, k: int, convert: Convert[Kind], population: float | None = None
) -> Bounds[Kind]:
    """Bounds on k columns, from one target over all of them or from a list with one for each."""
    if isinstance(targets, Sample):
        targets = _sample_mean(targets, k, convert)
    if isinstance(targets, list | tuple) and any(isinstance(t, Pytree) for t in targets):
        _require_count(len(targets), k)
        each = [
            bounds_of(f"targets[{j}]", t, (), convert, population) for j, t in enumerate(targets)
        ]
        return Bounds(
            *(part[0].__array_namespace__().stack(part) for part in zip(*each, strict=True))
        )
    return bounds_of("targets", targets, (k,), convert, population)


def bounds_of(
    name: str, target: Any, shape: tuple[int, ...], convert: Convert[Kind], population: float | None
) -> Bounds[Kind]:
    """Check one target and bring it to `shape`. Tolerances and limits may be shared scalars."""

    def read(field: str, value: Any, *, shared: bool, finite: bool = True) -> Kind:
        array = convert(name + field, value)
        if array.shape != shape and not (array.ndim == 0 and (shared or shape == (1,))):
            if array.ndim == 1 and shape:
                _require_count(len(array), shape[0])
            wanted = f"have shape {shape}, one mean per column" if shape else "be one number"
            hint = " For the means of some rows, pass maxent.Sample(rows)." * (array.ndim == 2)
            raise ValueError(f"`{name + field}` must {wanted}, but has shape {array.shape}.{hint}")
        if finite:
            require_finite(name + field, array)
        return array.__array_namespace__().broadcast_to(array, shape)

    def width(field: str, value: Any) -> Kind:
        array = read(field, value, shared=True)
        require(name + field, array >= 0, "not be negative", array)
        return array

    if isinstance(target, Total):
        if population is None:
            raise ValueError(
                f"`{name}` is a Total, which needs the size of the population. Pass `population` "
                "to maxent.calibrate, or give the mean."
            )
        totals = bounds_of(name, target.value, shape, convert, None)
        return Bounds(*(part / population for part in totals))
    if isinstance(target, RELAXED):
        require_one_order(**{f"{name}.{field}": part for field, part in vars(target).items()})
    if isinstance(target, Interval):
        lower = read(".lower", _or(target.lower, -np.inf), shared=True, finite=False)
        upper = read(".upper", _or(target.upper, np.inf), shared=True, finite=False)
        ordered = (lower <= upper) & (lower < np.inf) & (upper > -np.inf)
        require(name, ordered, "be an interval with lower ≤ upper and no NaN")
        return Bounds(lower, upper, _zeros(lower))
    if isinstance(target, Within):
        value = read(".target", target.target, shared=False)
        tolerance = width(".tolerance", target.tolerance)
        return Bounds(value - tolerance, value + tolerance, _zeros(value))
    if isinstance(target, Soft):
        value = read(".target", target.target, shared=True)
        return Bounds(value, value, width(".standard_error", target.standard_error))
    value = read("", target, shared=False)
    return Bounds(value, value, _zeros(value))


def as_matrix(name: str, array: Kind) -> Kind:
    """Rows by columns; a vector is one column."""
    if array.ndim not in (1, 2) or array.shape[0] == 0:
        raise ValueError(
            f"`{name}` must have shape (rows, columns) or (rows,), with at least one row, but has "
            f"shape {array.shape}."
        )
    return array if array.ndim == 2 else array[:, None]


def ratio_limits(ratio_bounds: Any, convert: Convert[Kind]) -> tuple[Kind, Kind]:
    """Check the pair (lower, upper), either of which may be None."""
    if not hasattr(ratio_bounds, "__len__") or len(ratio_bounds) != 2:
        raise ValueError(f"`ratio_bounds` must be a pair (lower, upper), not {ratio_bounds!r}.")
    lower = convert("ratio_bounds", _or(ratio_bounds[0], 0.0))
    upper = convert("ratio_bounds", _or(ratio_bounds[1], np.inf))
    if lower.ndim or upper.ndim:
        raise ValueError("`ratio_bounds` must be two numbers, which hold for every row.")
    require("ratio_bounds", (lower >= 0) & (lower <= upper), "have 0 ≤ lower ≤ upper")
    return lower, upper


def _sample_mean(sample: Sample, k: int, convert: Convert[Kind]) -> Kind:
    if sample.columns is not None:
        raise ValueError("`columns` picks from a table. For an array, pass just those columns.")
    require_one_order(**{"targets.rows": sample.rows, "targets.weights": sample.weights})
    rows = as_matrix("targets.rows", convert("targets.rows", sample.rows))
    if rows.shape[1] != k:
        raise ValueError(
            f"`targets.rows` must have the features' {k} columns, but has {rows.shape[1]}."
        )
    require_finite("targets.rows", rows)
    given = np.ones(len(rows)) if sample.weights is None else sample.weights
    weights = convert("targets.weights", given)
    require_weights("targets.weights", weights, len(rows))
    weights = weights.__array_namespace__().where(weights >= 0, weights, np.nan) / weights.max()
    origin = rows[weights.argmax()]  # summing differences keeps a constant column's mean exact
    total: Callable[..., Array] = np.dot if isinstance(rows, np.ndarray) else weighted_sum
    return origin + total(weights, rows - origin) / weights.sum()


def _zeros(like: Kind) -> Kind:
    return like.__array_namespace__().zeros_like(like)


def _require_count(given: int, k: int) -> None:
    if given != k:
        raise ValueError(f"`targets` must have one entry per column, {k} in all, but has {given}.")


def _or(value: Any, default: float) -> Any:
    return default if value is None else value
