"""Checking and converting what `glm` and its predictions are given."""

from typing import Any, NamedTuple

import jax
import numpy as np

from expfam_jax import families
from expfam_jax._core.arrays import as_numbers, is_traced, require, require_finite
from expfam_jax._core.devices import is_on_host
from expfam_jax.families import Distribution, Family
from expfam_jax.families._custom.table import TableMember
from expfam_jax.maxent._features import Columns, Dense, Features
from expfam_jax.maxent._tables import Table, is_table, near_match

_CLASSES = {
    name.lower(): kind
    for name, kind in vars(families).items()
    if isinstance(kind, type) and issubclass(kind, Distribution) and hasattr(kind, "_constraints")
} | {"gaussian": families.Normal}


class Predictors(NamedTuple):
    values: Any
    """An array of shape (rows, columns), or the columns of a table."""
    table: Table | None
    names: tuple[Any, ...] | None

    @property
    def features(self) -> Features:
        return self.values if isinstance(self.values, Columns) else Dense(np.asarray(self.values))

    @property
    def array(self) -> Any:
        return self.values.take(slice(None)).values if self.table else self.values

    def vector(self, name: str, value: Any) -> Any:
        """Numbers, or those in the column of the table that `value` names."""
        if self.table is not None and (isinstance(value, str) or np.ndim(value) == 1):
            return value if is_traced(value) else self.table.numbers(value, name)
        if isinstance(value, str):
            raise TypeError(f"`{name}` is {value!r}, but `x` is no table that could hold it.")
        return as_numbers(name, value)

    def response(self, y: Any) -> Any:
        try:
            return self.vector("y", y)
        except TypeError as error:
            if isinstance(y, str) and self.table is None:
                raise
            raise TypeError(
                "`y` must hold numbers. Code classes as 0, 1, 2 and so on, or use "
                "estimators.GLM('categorical'), which takes any labels."
            ) from error


def read_predictors(x: Any, others: list[Any], names: tuple[Any, ...] | None = None) -> Predictors:
    """All columns of a table but those that `others` name, or else the given `names`."""
    if is_table(x):
        table, taken = Table(x, "x"), [name for name in others if isinstance(name, str)]
        if names is None:
            names = tuple(name for name in table.names if name not in taken)
        for name in names:
            if not table.is_numeric(name):
                raise TypeError(
                    f"Column {name!r} of `x` must hold numbers. Leave it out, or turn its levels "
                    "into indicators, as pandas.get_dummies(..., drop_first=True) does."
                )
        return Predictors(Columns([table.numbers(n) for n in names], table.rows), table, names)
    array = as_numbers("x", x)
    if array.ndim not in (1, 2) or not len(array):
        raise ValueError(
            f"`x` must have shape (rows, columns) with at least one row, but has {array.shape}."
        )
    return Predictors(array[:, None] if array.ndim == 1 else array, None, None)


def family_class(family: Any) -> type[Distribution] | None:
    """The class of the catalogue that a name, a class or a family stands for."""
    if isinstance(family, str):
        return _CLASSES.get("".join(filter(str.isalpha, family)).lower())
    kind = family._member if isinstance(family, Family) else family
    return kind if any(kind is known for known in _CLASSES.values()) else None


def require_known_names(family: Any, known: dict[str, Any]) -> None:
    kind = family_class(family)
    if "link" in known:
        raise TypeError("`link` is no option: `glm` fits only the family's canonical link.")
    for name in known:
        if kind is not None and name not in (*kind._known, "num_classes"):
            raise TypeError(f"`{name}` is no option, and no known parameter of {kind.__name__}.")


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
            raise ValueError(f"There is no family {family!r}. {near_match(family, _CLASSES)}")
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


def read_offset(offset: Any, x: Predictors, size: int) -> Any:
    if offset is None:
        return None
    array, rows = x.vector("offset", offset), x.values.shape[0]
    if array.shape != (rows, size) and not (size == 1 and array.shape in ((), (rows,))):
        shape = (rows,) if size == 1 else (rows, size)
        raise ValueError(f"`offset` must have shape {shape}, but has shape {array.shape}.")
    require_finite("offset", array)
    xp = jax.numpy if isinstance(array, jax.Array) else np
    return xp.broadcast_to(array.reshape(-1, size), (rows, size))


def read_alpha(alpha: Any) -> Any:
    value = as_numbers("alpha", alpha)
    if value.ndim:
        raise ValueError(f"`alpha` must be one number, but has shape {value.shape}.")
    require("alpha", (value >= 0) & (value < np.inf), "be finite and not negative", value)
    return value
