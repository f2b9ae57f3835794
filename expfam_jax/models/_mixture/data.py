"""Reading rows: their family, which of their entries are missing, and their trials."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np

from expfam_jax._core.arrays import as_float, as_numbers, is_traced, readable, require
from expfam_jax._core.casts import require_resolved
from expfam_jax._core.choices import as_choice
from expfam_jax._core.counts import Shape
from expfam_jax.families import Binomial, Distribution, Family, Multinomial
from expfam_jax.families._base.batching import broadcasts_to
from expfam_jax.families._catalogue.odds import COUNT
from expfam_jax.models._mixture.parts import NORMALS, each_part

TRIALS = Binomial, Multinomial


def with_one_trial(name: str, family: Any, x: Any, known: Any) -> tuple[Family, Any, bool]:
    """The family, its `total_count`, and whether that goes by row: then the family's is 1."""
    given = isinstance(family, Family)
    member = family._member if given else family
    if not any(member is kind for kind in TRIALS):
        return _as_family(name, family, x, known), None, False
    total_count = (family._known if given else known).get("total_count")
    points = as_numbers("x", x).shape[: -1 if member is Multinomial else None]
    if total_count is None:
        by_row = member is Multinomial
    else:
        shape = as_numbers("total_count", total_count).shape
        by_row = not broadcasts_to(shape, points[1:])
    if by_row and given:
        family = family._replace(_known=member._family_for(x, total_count=1)._known)
    elif by_row:
        known = known | {"total_count": 1}
    return _as_family(name, family, x, known), total_count, by_row


def _as_family(name: str, family: Any, x: Any, known: dict[str, Any]) -> Family:
    if isinstance(family, type) and issubclass(family, Distribution):
        return family._family_for(x, **known)
    if not isinstance(family, Family):
        raise TypeError(
            "`family` must be a class of the catalogue, such as families.Normal, or a Family, "
            f"such as a member's `family`, but it is {type(family).__name__}."
        )
    if known:
        raise TypeError(
            f"`{name}` has no option `{next(iter(known))}`, and a Family holds its own known "
            "parameters."
        )
    return family


def as_missing(missing: Any) -> str:
    return as_choice("missing", missing, ("raise", "omit"))


def as_seen(x: Any, missing: str) -> tuple[Any, Any]:
    """`x` with zeros for NaN, and a mask of the rest; or `x` and None, if it has no NaN."""
    array = as_numbers("x", x)
    x = array if hasattr(type(x), "__array__") else x  # Python's numbers have no dtype of their own
    if not jnp.issubdtype(array.dtype, jnp.floating) or not array.size:
        return x, None
    if is_traced(array):
        if missing != "omit":
            return x, None
        return jnp.where(array == array, array, 0), array == array
    host = readable(array)
    if not (np.isnan(host.min()) if isinstance(host, np.ndarray) else jnp.isnan(host).any()):
        return x, None
    host = np.asarray(host)
    seen = host == host
    if missing != "omit":
        cure = 'Pass missing="omit" if NaN marks what was not observed, or else drop or fill it.'
        require("x", seen, "not be NaN", host, cure)
    return np.where(seen, host, np.zeros((), host.dtype)), seen


def require_whole(family: Family, seen: Any, row: Shape) -> Any:
    """Refuse a vector that is partly missing, unless it is normal. Returns that check's outcome."""
    whole: Any = np.True_
    for part, marks in each_part(family, seen):
        if _is_indivisible(part, row):
            event = tuple(range(-part._event_ndim(marks.shape), 0))
            good = marks.all(event) | ~marks.any(event)
            must = f"have each point of {part._member.__name__.lstrip('_')} whole or all NaN"
            require("x", good, must, cure="Set the rest of such a point to NaN, or drop its row.")
            whole &= good.all()
    return whole


def filled(family: Family, x: Any, seen: Any, weights: Any) -> tuple[Any, Any]:
    """With a typical value of its column in each gap, and whether every column has one.

    Only the starts look at these. Being observed values, they lie in the support.
    """
    xp: Any = jnp if is_traced(x, weights) else np
    require("x", abs(x) != np.inf, "be finite or NaN", x)
    used = seen & (xp.asarray(weights) > 0).reshape(-1, *[1] * (x.ndim - 1))
    if xp is np and not used.any(axis=0).all():
        empty = np.argwhere(~used.any(axis=0))[0].tolist()
        where = f"Column {', '.join(map(str, empty))} of `x`" if empty else "`x`"
        raise ValueError(
            f"{where} is NaN in every row that has weight. Drop it, or give it values."
        )
    free = np.ones(math.prod(x.shape[1:]), bool)
    for part, places in each_part(family, np.arange(free.size).reshape(x.shape[1:])):
        free[places] = not _is_indivisible(part, x.shape[1:])  # whose entries come from one row
    mean = (x * (used / xp.maximum(used.sum(axis=0), 1))).sum(axis=0)
    nearest = xp.where(used, abs(x - mean) * free.reshape(x.shape[1:]), np.inf).argmin(axis=0)
    typical = xp.take_along_axis(x, nearest[None], axis=0)
    return xp.where(seen, x, typical), used.any(axis=0).all()


def as_trials(member: type, total_count: Any, x: Any, seen: Any, dtype: np.dtype) -> Any:
    """The trials of each point of `x`: by default a multinomial's sum, and 0 if it is missing."""
    x = as_numbers("x", x)
    x = x if is_traced(x) else np.asarray(x)
    shape = x.shape[:-1] if member is Multinomial else x.shape
    if total_count is None:
        total_count = x.sum(axis=-1, dtype=dtype if is_traced(x) else float)
        # A row that is no set of counts is then outside the support, and `x` is blamed.
        xp: Any = jnp if is_traced(x) else np
        total_count = xp.where(COUNT.holds(total_count), total_count, 0)
    present = None if seen is None else seen.any(axis=-1) if member is Multinomial else seen
    return checked_trials(total_count, shape, dtype, present)


def checked_trials(total_count: Any, shape: Shape, dtype: np.dtype, present: Any = None) -> Any:
    trials = as_numbers("total_count", total_count)
    if not broadcasts_to(trials.shape, shape):
        raise ValueError(
            f"`total_count` must broadcast to {shape}, with an entry for each point, but has shape "
            f"{trials.shape}. For one number in each row of several columns, add `[:, None]`."
        )
    xp: Any = jnp if is_traced(trials, present) else np
    trials = xp.broadcast_to(xp.asarray(trials), shape)
    trials = trials if present is None else xp.where(present, trials, 0)
    require("total_count", COUNT.holds(trials * 1.0), COUNT.must, trials)
    require_resolved("total_count", trials, dtype, "one trial", 1)
    return as_float("total_count", trials, dtype, advice=None)


def _is_indivisible(part: Family, row: Shape) -> bool:
    return part._member not in NORMALS and part._event_ndim(part._event_shape or row) > 0
