"""Reading a density's support, features and targets."""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction
from functools import partial
from typing import Any

import jax
import numpy as np

from expfam_jax._core.arrays import require, require_finite
from expfam_jax._core.names import stored_as
from expfam_jax._tables.tables import require_one_order
from expfam_jax.maxent._dual.penalty import Bounds
from expfam_jax.maxent._targets import Sample, array_bounds, as_float64

EPS = float(np.finfo(np.float64).eps)

Statistic = Callable[[np.ndarray], np.ndarray]
"""From points of shape (n, dimensions) to features of shape (n, k). No closure, so it pickles."""


@dataclass(frozen=True, eq=False)
class Request:
    """The problem in the features that the solver sees: `mixing` @ the user's + `offset`."""

    statistic: Statistic
    bounds: Bounds[np.ndarray]
    box: np.ndarray
    """The support, of shape (dimensions, 2)."""
    hints: np.ndarray
    """Points at which to look for the density's mass."""
    mixing: np.ndarray
    offset: np.ndarray
    rounding: np.ndarray
    """How far the rounding of the user's targets can move each of these."""

    @property
    def support(self) -> Any:
        """As the user gave it: a pair, or a tuple of pairs."""
        pairs = tuple(map(tuple, self.box.tolist()))
        return pairs[0] if len(pairs) == 1 else pairs


def read_request(features: Any, targets: Any, support: Any) -> Request:
    box = _read_support(support)
    points = _read_points(targets, box) if isinstance(targets, Sample) else np.empty((0, len(box)))
    statistic = _read_features(features, len(box))
    k = statistic(np.clip(np.full((1, len(box)), 0.5), *box.T)).shape[1]
    if not k:
        raise ValueError("`features` gave no feature. Pass at least one function of x.")

    def bounds_for(statistic: Statistic) -> Bounds[np.ndarray]:
        if not isinstance(targets, Sample):
            return array_bounds(targets, k, as_float64)
        rows = statistic(points)
        require_features(rows, points, "Drop that point from `targets`, or change the feature.")
        return array_bounds(Sample(rows, weights=targets.weights), k, as_float64)

    bounds = bounds_for(statistic)
    lower, upper, error = bounds
    rounding = 8 * EPS * np.abs(bounds.nearest(np.zeros(k)))
    exact = np.array_equal(lower, upper) and not error.any()
    dimensions = len(box)
    if _is_degree(features) and features > 1 and exact:
        # Raw powers cancel where the mean dwarfs the spread, and standardised ones do not.
        terms, centre = _terms(features, dimensions), lower[:dimensions].copy()
        squares = lower[[terms.index((i, i)) for i in range(dimensions)]]
        pairs = zip(squares, centre, strict=True)
        variance = np.array([float(Fraction(s) - Fraction(c) ** 2) for s, c in pairs])
        if len(points):
            variance = bounds_for(lambda x: np.tile((x - centre) ** 2, k)[:, :k]).lower[:dimensions]
        if np.all(variance > (0 if len(points) else 4 * EPS * squares)):
            spread = np.sqrt(variance)
            standardised = partial(_standardised, statistic, centre, spread)
            table = _binomials(centre, spread, terms)
            affine = table.astype(np.float64)
            if len(points):
                bounds, rounding = bounds_for(standardised), np.zeros(k)
            else:
                moments = (table @ np.array([1, *map(Fraction, lower)])).astype(np.float64)
                bounds, rounding = Bounds(moments, moments, error), np.abs(affine[:, 1:]) @ rounding
            hints = np.vstack([points, centre + spread * np.linspace(-4, 4, 17)[:, None]])
            return Request(standardised, bounds, box, hints, affine[:, 1:], affine[:, 0], rounding)
    return Request(statistic, bounds, box, points, np.eye(k), np.zeros(k), rounding)


@stored_as("standardised_features")
def _standardised(
    raw: Statistic, centre: np.ndarray, spread: np.ndarray, x: np.ndarray
) -> np.ndarray:
    return raw((x - centre) / spread)


def require_features(values: np.ndarray, points: np.ndarray, cure: str) -> None:
    if not np.isfinite(values).all():
        i, j = np.argwhere(~np.isfinite(values))[0]
        raise ValueError(
            f"`features` must be finite, but feature {j} is {values[i, j]} at "
            f"x = {points[i].squeeze()}. {cure}"
        )


def _binomials(centre: np.ndarray, spread: np.ndarray, terms: list[tuple[int, ...]]) -> np.ndarray:
    """In each term of (x − centre)/spread, the exact coefficients of 1 and of the terms of x."""

    def along(axis: int, j: int, i: int) -> Fraction:
        c, s = Fraction(centre[axis]), Fraction(spread[axis])
        return math.comb(j, i) * (-c) ** max(j - i, 0) / s**j

    def coefficient(term: tuple[int, ...], raw: tuple[int, ...]) -> Any:
        return math.prod(along(a, term.count(a), raw.count(a)) for a in range(len(centre)))

    return np.array([[coefficient(term, raw) for raw in [(), *terms]] for term in terms])


def _read_support(support: Any) -> np.ndarray:
    box = as_float64("support", support)
    if box.shape not in ((2,), (2, 2), (3, 2)):
        raise ValueError(
            "`support` must be a pair (low, high), or a list of two or three pairs for a box, but "
            f"has shape {box.shape}."
        )
    require("support", box[..., 0] < box[..., 1], "have low < high", box, "Check for NaN too.")
    if box.ndim == 2:
        require("support", np.isfinite(box), "be finite for a box", box, "Choose a wide limit.")
    return box.reshape(-1, 2).copy()


def _read_points(sample: Sample, box: np.ndarray) -> np.ndarray:
    if sample.columns is not None:
        raise ValueError("`columns` is for calibrate. Pass `Sample` just the points' columns.")
    require_one_order(**{"targets.rows": sample.rows, "targets.weights": sample.weights})
    points = as_float64("targets.rows", sample.rows)
    allowed = [(), (1,)] if len(box) == 1 else [(len(box),)]
    if not (points.ndim and len(points) and points.shape[1:] in allowed):
        shape = "(n,)" if len(box) == 1 else f"(n, {len(box)})"
        raise ValueError(
            f"`targets.rows` must be points of the support, with shape {shape} and n ≥ 1, but has "
            f"shape {points.shape}."
        )
    require_finite("targets.rows", points)
    inside = (points >= box[:, 0]) & (points <= box[:, 1])
    require("targets.rows", inside, "lie in `support`", points, "Widen it, or drop such points.")
    return points.reshape(-1, len(box))


def _is_degree(features: Any) -> bool:
    return isinstance(features, int | np.integer) and not isinstance(features, bool)


def _read_features(features: Any, dimensions: int) -> Statistic:
    if _is_degree(features):
        require("features", features > 0, "be a degree of at least 1", features)
        return partial(_products, _terms(features, dimensions))
    listed = isinstance(features, list | tuple)
    functions = {f"features[{j}]": f for j, f in enumerate(features)} if listed else {}
    functions = functions or {"features": features}
    for name, function in functions.items():
        if not callable(function):
            raise TypeError(
                f"`{name}` is {function!r}. Pass a function of x, a list of them, or a degree d "
                "for the powers 1 to d."
            )
    return partial(_evaluate, functions)


@stored_as("given_features")
def _evaluate(functions: dict[str, Any], points: np.ndarray) -> np.ndarray:
    # JAX compiles for each length, so use few; they are odd, to be unlike a feature count.
    n = next(4**j + 1 for j in itertools.count(5) if 4**j >= min(len(points), 4**7))
    blocks = []
    for start in range(0, len(points), n):
        block = points[start : start + n]
        x = block[np.minimum(np.arange(n), len(block) - 1)]
        x = x[:, 0] if points.shape[1] == 1 else x
        with jax.enable_x64(True), np.errstate(all="ignore"):
            parts = [_columns(name, f(x.copy()), x) for name, f in functions.items()]
        blocks.append(np.hstack(parts)[: len(block)])
    return np.vstack(blocks)


def _columns(name: str, result: Any, x: np.ndarray) -> np.ndarray:
    values = as_float64(f"{name}(x)", result)
    if values.ndim not in (1, 2) or len(x) not in values.shape:
        hint = " Write x[..., 0] for the first coordinate." * (x.ndim == 2)
        raise ValueError(
            f"`{name}` must give a value, or a row of values, for each point, but for x of shape "
            f"{x.shape} it gave shape {values.shape}.{hint}"
        )
    return values.reshape(len(x), -1) if len(values) == len(x) else values.T


def _terms(degree: int, dimensions: int) -> list[tuple[int, ...]]:
    """The monomials, each as the axes that it multiplies."""
    return [
        term
        for size in range(1, degree + 1)
        for term in itertools.combinations_with_replacement(range(dimensions), size)
    ]


@stored_as("monomial_features")
def _products(terms: list[tuple[int, ...]], points: np.ndarray) -> np.ndarray:
    found: dict[tuple[int, ...], Any] = {(): 1.0}
    with np.errstate(all="ignore"):
        for term in terms:
            found[term] = found[term[:-1]] * points[:, term[-1]]
    return np.stack([found[term] for term in terms], axis=1)
