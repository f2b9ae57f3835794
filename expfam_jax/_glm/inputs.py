"""Checking and converting what `glm` and its predictions are given."""

from typing import Any

import jax
import numpy as np

from expfam_jax import families
from expfam_jax._core.arrays import as_numbers, is_traced, require, require_finite
from expfam_jax._core.devices import is_on_host
from expfam_jax._glm.links import link_of
from expfam_jax._glm.predictors import Predictors
from expfam_jax._glm.response import Response
from expfam_jax._tables.tables import near_match
from expfam_jax.families import Distribution, Family
from expfam_jax.families._custom.table import TableMember

_NAMES = {name.lower(): name for name in families.__all__} | {"gaussian": "Normal"}
_WITHOUT_CLASS = "tweedie", "quasipoisson", "quasibinomial"


def plain_name(family: Any) -> str | None:
    return "".join(filter(str.isalpha, family)).lower() if isinstance(family, str) else None


def family_class(family: Any) -> type[Distribution] | None:
    """The class of the catalogue that a name, a class or a family stands for."""
    kind = family._member if isinstance(family, Family) else family
    name = _NAMES.get(plain_name(family) or getattr(kind, "__name__", "").lower())
    found: Any = getattr(families, name) if name else None
    listed = hasattr(found, "_constraints") and issubclass(found, Distribution)
    return found if listed and (isinstance(family, str) or found is kind) else None


def require_known_names(family: Any, known: dict[str, Any]) -> None:
    kind = family_class(family)
    for name in known:
        if kind is not None and name not in (*kind._known, "num_classes"):
            raise TypeError(f"`{name}` is no option, and no known parameter of {kind.__name__}.")


def with_trials(weights: Any, family: Family) -> Any:
    """The weights, with none for a row that has no trials, and so is no observation."""
    if family._member not in (families.Binomial, families.Multinomial):
        return weights
    trials = family._known["total_count"]
    if is_traced(trials):
        tried = trials != 0
    elif (tried := np.asarray(trials) != 0).all():
        return weights
    kept = tried * 1.0 if weights is None else weights * tried
    if not is_traced(kept) and not kept.any():
        raise ValueError("`total_count` is 0 in every row with weight, so there is nothing to fit.")
    return kept if kept.ndim else None


def is_tabulated_in_float32(family: Any) -> bool:
    """The points or nodes of such a family would not match float64 data."""
    tabulated = isinstance(family, Family) and issubclass(family._member, TableMember)
    return tabulated and all(array.dtype == np.float32 for array in family._arrays())


def require_every_class(family: Family, y: Any) -> None:
    """A class without rows would pass for separation, which no penalty cures."""
    if family._member is not families.Categorical or is_traced(y) or not is_on_host(y):
        return
    classes = np.arange(family._size + 1)
    if (absent := np.setdiff1d(classes, y)).size and np.isin(y, classes).all():
        raise ValueError(
            f"`y` must hold the classes 0 to {classes[-1]}, but class {absent[0]} never occurs. "
            "Code the classes from 0 without gaps, or use estimators.GLM, which takes any labels."
        )


def read_family(family: Any, y: Any, known: dict[str, Any]) -> Family:
    if isinstance(family, str):
        if family_class(family) is None:
            names = [*filter(family_class, _NAMES), *_WITHOUT_CLASS]
            raise ValueError(f"There is no family {family!r}. {near_match(family, names)}")
        family = family_class(family)
    if isinstance(family, type) and issubclass(family, Distribution):
        if family is families.Binomial:
            known = {"total_count": 1} | known
        if family._event_ndim and y.ndim <= family._event_ndim:
            raise ValueError(
                f"`y` must have {family._event_ndim + 1} axes for {family.__name__}, with one "
                f"point in each row, but has shape {y.shape}."
            )
        return family._family_for(y, **known)
    if not isinstance(family, Family):
        raise TypeError(
            "`family` must be a name such as 'poisson', a class such as families.Poisson, or a "
            f"Family such as `member.family`, but it is {family!r}."
        )
    if known:
        raise TypeError(
            f"`{next(iter(known))}` is no option, and a Family holds its own parameters."
        )
    return family


def require_one_point_per_row(family: Family, y: Any, rows: int) -> None:
    if y.shape[:1] != (rows,):
        raise ValueError(
            f"`y` must have one entry per row of `x`, {rows}, but has shape {y.shape}."
        )
    event = family._event_shape
    if y.shape[1:] != event and (event is not None or family._event_ndim(y.shape[1:]) < y.ndim - 1):
        raise ValueError(
            f"`y` must have shape {(rows, *(event or ()))}, one response per row, but has shape "
            f"{y.shape}. Flatten it, or fit several responses one by one. For a binomial, pass the "
            "successes, with `total_count`."
        )


def split_known(known: dict[str, Any], rows: int) -> tuple[dict[str, Any], dict[str, Any]]:
    """The known parameters that all rows share, and those with one value per row."""
    for name, value in known.items():
        if value.shape not in ((), (rows,)):
            raise ValueError(
                f"`{name}` must be one number or one per row, {rows}, but has shape {value.shape}."
            )
    shared = {name: value for name, value in known.items() if not value.ndim}
    return shared, {name: value for name, value in known.items() if value.ndim}


def read_offset(offset: Any, exposure: Any, x: Predictors, response: Response) -> Any:
    """With a formula's offset and the logarithm of the exposure added."""
    kind, link = response.family._member, link_of(response)
    unscaled = link is None and kind in (families.NegativeBinomial, families.Geometric)
    if (offset is not None or x.offset is not None) and unscaled:
        raise ValueError(
            f"{kind.__name__} takes no `offset` with its canonical link, log(μ / (μ + "
            'total_count)), where a log exposure would not scale the mean. Pass link="log".'
        )
    total = None if offset is None else _per_row("offset", offset, x, response.core._size)
    if x.offset is not None:
        own = _per_row("offset", x.offset, x, response.core._size)
        total = own if total is None else total + own
    if exposure is None:
        return total
    if link not in ("log", "cloglog"):
        raise ValueError(
            '`exposure` scales a mean or a hazard, so it needs link="log" or "cloglog".'
        )
    exposure = _per_row("exposure", exposure, x, 1)
    each = exposure[:, 0]
    require("exposure", each > 0, "be positive", each, "Drop rows that have none.")
    logs = (jax.numpy if isinstance(exposure, jax.Array) else np).log(exposure * 1.0)
    return logs if total is None else total + logs


def read_precisions(weights: Any, x: Predictors, *, zero: bool) -> Any:
    """Of rows to predict at. One number stands for all of them, unless it names a column."""
    if isinstance(weights, int | np.integer) and not (x.table and weights in x.table.names):
        weights = float(weights)
    values = _per_row("weights", weights, x, 1)[:, 0]
    good, must = (values >= 0, "not be negative") if zero else (values > 0, "be positive")
    require("weights", good, must, values)
    return values


def _per_row(name: str, value: Any, x: Predictors, size: int) -> Any:
    array, rows = x.vector(name, value), x.values.shape[0]
    if array.shape != (rows, size) and not (size == 1 and array.shape in ((), (rows,))):
        shape = (rows,) if size == 1 else (rows, size)
        raise ValueError(f"`{name}` must have shape {shape}, but has shape {array.shape}.")
    require_finite(name, array)
    xp = jax.numpy if isinstance(array, jax.Array) else np
    return xp.broadcast_to(array.reshape(-1, size), (rows, size))


def read_alpha(alpha: Any) -> Any:
    value = as_numbers("alpha", alpha)
    if value.ndim:
        raise ValueError(f"`alpha` must be one number, but has shape {value.shape}.")
    require("alpha", (value >= 0) & (value < np.inf), "be finite and not negative", value)
    return value


def read_ratio(l1_ratio: Any) -> float:
    value = as_numbers("l1_ratio", l1_ratio)
    if is_traced(value) or value.ndim or not 0 <= value <= 1:
        raise ValueError(f"`l1_ratio` must be one number from 0 to 1, but it is {l1_ratio!r}.")
    return float(value)
