"""Splines, polynomials and scalings: what each learns from the fitted rows, and its values.

A function of `LEARNERS` gives the name of one of `BASES`, and that one's arguments after x.
"""

from typing import Any

import numpy as np

from expfam_jax._core.counts import as_count

Numbers = tuple[float, ...]
MOST_COLUMNS = 1000


def _bs(
    x: np.ndarray,
    df: Any = None,
    knots: Any = None,
    degree: Any = 3,
    include_intercept: bool = False,
    lower_bound: Any = None,
    upper_bound: Any = None,
) -> tuple[Any, ...]:
    degree, whole = _count("degree", degree), bool(include_intercept)
    return "b_spline", _knots(x, df, knots, degree + whole, lower_bound, upper_bound), degree, whole


def _ns(
    x: np.ndarray,
    df: Any = None,
    knots: Any = None,
    include_intercept: bool = False,
    lower_bound: Any = None,
    upper_bound: Any = None,
) -> tuple[Any, ...]:
    whole = bool(include_intercept)
    return "natural_spline", _knots(x, df, knots, 1 + whole, lower_bound, upper_bound), whole


def _cr(
    x: np.ndarray,
    df: Any = None,
    knots: Any = None,
    lower_bound: Any = None,
    upper_bound: Any = None,
    constraints: Any = None,
) -> tuple[Any, ...]:
    if constraints not in (None, "center"):
        raise ValueError(f'`constraints` can only be "center", but it is {constraints!r}.')
    if df is None and knots is None:
        raise ValueError("It needs `df` or `knots`.")
    found = _knots(np.unique(x), df, knots, 1 if constraints else 2, lower_bound, upper_bound)
    means = tuple(_cardinal_spline(x, found, (), True).mean(axis=0).tolist()) if constraints else ()
    return "cardinal_spline", found, means, not constraints


def _poly(x: np.ndarray, degree: Any = 1, raw: bool = False) -> tuple[Any, ...]:
    """The three-term recurrence of the polynomials that are orthonormal over the rows."""
    if (degree := _count("degree", degree)) >= len(np.unique(x)):
        raise ValueError(f"`degree` must be less than the {len(np.unique(x))} distinct values.")
    if raw:
        return "powers", degree
    origin, steps = float(x.mean()), list[tuple[float, float]]()
    x, now = x - origin, np.full(len(x), len(x) ** -0.5)
    last, norm = np.zeros(len(x)), 0.0
    for _ in range(degree):
        centre = float(x @ now**2)
        new = (x - centre) * now - norm * last
        norm = float(np.linalg.norm(new))
        last, now = now, new / norm
        steps.append((centre, norm))
    return "polynomials", origin, len(x) ** -0.5, tuple(steps)


def _scale(x: np.ndarray, center: Any = True, scale: Any = True, ddof: Any = 1) -> tuple[Any, ...]:
    origin = float(x.mean() if center is True else center)
    if scale is True:
        if x.min() == x.max():
            raise ValueError("It is the same in every row, and so has no scale.")
        scale = np.sqrt(np.sum((x - origin) ** 2) / (len(x) - ddof))
    return "scaled", origin, 1.0 if scale is False else float(scale)


def _count(name: str, value: Any) -> int:
    if (count := as_count(name, value)) > MOST_COLUMNS:
        raise ValueError(f"`{name}` can be at most {MOST_COLUMNS}, but it is {count}.")
    return count


def _knots(x: np.ndarray, df: Any, knots: Any, least: int, low: Any, high: Any) -> Numbers:
    """With both boundary knots. `least` is the number of columns with no others."""
    low, high = float(x.min() if low is None else low), float(x.max() if high is None else high)
    if not low < high or not (within := x[(x >= low) & (x <= high)]).size:
        raise ValueError(f"It needs a range of values, but its bounds are {low:g} and {high:g}.")
    if knots is not None:
        inner = np.sort(np.array(knots, float).ravel())
        if df is not None and df != least + len(inner):
            raise ValueError(f"These `knots` give df={least + len(inner)}. Leave out `df`.")
        if not np.all((low < inner) & (inner < high)):
            raise ValueError(f"`knots` must lie between the bounds, {low:g} and {high:g}.")
        return low, *inner.tolist(), high
    if (count := 0 if df is None else _count("df", df) - least) < 0:
        raise ValueError(f"`df` must be at least {least}, but it is {df}.")
    inner = np.quantile(within, np.arange(1, count + 1) / (count + 1))
    for end, rest in ((low, np.min), (high, np.max)):
        if (tied := inner == end).any():  # a knot on a bound would make the columns collinear
            if tied.all():
                raise ValueError(f"So many rows are {end:g} that all knots are. Pass `knots`.")
            inner[tied] += (rest(inner[~tied]) - end) / 8
    return low, *inner.tolist(), high


def _all_b_splines(knots: Numbers, degree: int) -> Any:
    from scipy.interpolate import BSpline  # late, since it is slow to import

    return BSpline(np.pad(knots, degree, "edge"), np.eye(len(knots) + degree - 1), degree)


def _b_spline(x: np.ndarray, knots: Numbers, degree: int, whole: bool) -> np.ndarray:
    """Beyond the bounds, the outer polynomials go on."""
    return _all_b_splines(knots, degree)(x)[:, int(not whole) :]


def _natural_spline(x: np.ndarray, knots: Numbers, whole: bool) -> np.ndarray:
    """R's basis of the cubic splines that do not bend at their bounds."""
    spline, first = _all_b_splines(knots, 3), int(not whole)
    bends = spline([knots[0], knots[-1]], 2)[:, first:]
    straight = np.linalg.qr(bends.T, "complete")[0][:, 2:]
    return _with_straight_ends(type(spline)(spline.t, spline.c[:, first:] @ straight, 3), x, knots)


def _cardinal_spline(x: np.ndarray, knots: Numbers, means: Numbers, whole: bool) -> np.ndarray:
    """The natural splines that are 1 at one knot and 0 at the others."""
    from scipy.interpolate import CubicSpline

    values = _with_straight_ends(CubicSpline(knots, np.eye(len(knots)), 0, "natural"), x, knots)
    return values if whole else (values - means)[:, 1:]


def _with_straight_ends(spline: Any, x: np.ndarray, knots: Numbers) -> np.ndarray:
    nearest = np.clip(x, knots[0], knots[-1])
    values, out = spline(nearest), x != nearest
    values[out] += (x - nearest)[out, None] * spline(nearest[out], 1)
    return values


def _polynomials(x: np.ndarray, origin: float, first: float, steps: Any) -> np.ndarray:
    columns: list[Any] = [0.0, first]
    x, before = x - origin, 0.0
    for centre, norm in steps:
        columns.append(((x - centre) * columns[-1] - before * columns[-2]) / norm)
        before = norm
    return np.array(columns[2:]).T


LEARNERS: dict[str, Any] = {
    "bs": _bs,
    "ns": _ns,
    "cr": _cr,
    "cs": _cr,
    "poly": _poly,
    "scale": _scale,
    "center": lambda x: _scale(x, scale=False),
    "standardize": lambda x, center=True, rescale=True, ddof=0: _scale(x, center, rescale, ddof),
}
BASES: dict[str, Any] = {
    "b_spline": _b_spline,
    "natural_spline": _natural_spline,
    "cardinal_spline": _cardinal_spline,
    "polynomials": _polynomials,
    "powers": lambda x, degree: x[:, None] ** np.arange(1, degree + 1),
    "scaled": lambda x, origin, scale: (x - origin) / scale,
}


def spans_constant(basis: str, arguments: tuple[Any, ...]) -> bool:
    return basis.endswith("_spline") and arguments[-1]
