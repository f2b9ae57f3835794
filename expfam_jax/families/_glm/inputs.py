"""Checking and converting what `glm` and its predictions are given."""

import datetime
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from expfam_jax import families
from expfam_jax._core.arrays import as_numbers, is_traced, require, require_finite
from expfam_jax._core.devices import is_on_host
from expfam_jax._core.labels import require_same_rows
from expfam_jax._rows.sources import Dense, Source, as_array, as_sparse
from expfam_jax._rows.tables import Levels, Table, is_name, is_table, near_match, some
from expfam_jax._rows.terms import Term, features_of
from expfam_jax.families import Distribution, Family
from expfam_jax.families._custom.table import TableMember

_CLASSES = {
    name.lower(): kind
    for name, kind in vars(families).items()
    if isinstance(kind, type) and issubclass(kind, Distribution) and hasattr(kind, "_constraints")
} | {"gaussian": families.Normal}
_NUMBER = re.compile(r"\s*[-+]?[\d.,]+(e[-+]?\d+)?\s*", re.IGNORECASE)
_MOST_NUMBERED_LEVELS = 20


Factors = tuple[tuple[Any, tuple[Any, ...]], ...]
"""The name and the levels of each column that is a factor."""


class Predictors(NamedTuple):
    values: Any
    """An array of shape (rows, columns), or a `Source` with a column for every level."""
    table: Table | None = None
    names: tuple[Any, ...] | None = None
    factors: Factors = ()

    @property
    def source(self) -> Source:
        return self.values if hasattr(self.values, "chunk") else Dense(np.asarray(self.values))

    def array(self, intercept: bool) -> Any:
        """The columns that have a coefficient, as a dense matrix."""
        if not hasattr(self.values, "chunk"):
            return self.values
        return as_array(self.values)[:, self.fitted(intercept)]

    def fitted(self, intercept: bool) -> np.ndarray:
        """Which columns of the source have a coefficient."""
        if not self.factors:
            return np.ones(self.values.shape[1], bool)
        return np.array([fitted for _, fitted in _columns(self.names, self.factors, intercept)])

    def vector(self, name: str, value: Any) -> Any:
        """Numbers, or those in the column of the table that `value` names."""
        if self.table is not None and (_names_column(name, value) or np.ndim(value) == 1):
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


def _names_column(argument: str, value: Any) -> bool:
    """An integer is a number wherever one number may stand for all rows."""
    return isinstance(value, str) or (argument in ("y", "weights") and is_name(value))


def _require_unambiguous(others: dict[str, Any], columns: list[Any]) -> None:
    for name, value in others.items():
        whole = isinstance(value, int | np.integer) and name not in ("y", "weights", "num_classes")
        if whole and value in columns:
            raise ValueError(
                f"`{name}` is {value}, which may be a number or column {value} of `x`. Write "
                f"{value}.0 for the number, or give that column a name of text."
            )


def labels_of(names: Any, factors: Factors, intercept: bool) -> tuple[Any, ...]:
    """One for each coefficient: a column's name, or "name=level"."""
    return tuple(label for label, fitted in _columns(names, factors, intercept) if fitted)


def _columns(names: Any, factors: Factors, intercept: bool) -> Iterator[tuple[Any, bool]]:
    """A first level is the reference, unless it is the first factor's and there is no intercept."""
    levels = dict(factors)
    for name in names:
        if name not in levels:
            yield name, True
        for i, level in enumerate(levels.get(name, ())):
            yield f"{name}={level}", i > 0 or (not intercept and name == factors[0][0])


def read_predictors(
    x: Any, others: dict[str, Any], names: tuple[Any, ...] | None = None, factors: Factors = ()
) -> Predictors:
    """All columns of a table but those that `others` name; or a fit's `names` and `factors`."""
    require_same_rows(x=x, **others, renumbered=True)
    if is_table(x):
        table = Table(x, "x")
        taken = [value for name, value in others.items() if _names_column(name, value)]
        _require_unambiguous(others, [name for name in table.names if name not in (names or ())])
        if names is None:
            names = tuple(name for name in table.names if name not in taken)
            known = {name: _levels(table, name) for name in names if not table.is_numeric(name)}
            factors = tuple((name, tuple(found.names)) for name, found in known.items())
        else:
            known = {name: _known_levels(table, name, levels) for name, levels in factors}
        levels = dict(factors)
        terms = [Term(n, (), n, levels[n]) if n in levels else Term(n, (n,)) for n in names or ()]
        return Predictors(features_of(table, terms, known), table, names, factors)
    if factors:
        raise TypeError(f"`x` must be a table, since the fit has the factor {factors[0][0]!r}.")
    if (sparse := as_sparse("x", x)) is not None:
        return Predictors(sparse)
    array = as_numbers("x", x)
    if array.ndim not in (1, 2) or not len(array):
        raise ValueError(
            f"`x` must have shape (rows, columns) with at least one row, but has {array.shape}."
        )
    return Predictors(array[:, None] if array.ndim == 1 else array)


def _levels(table: Table, name: Any) -> Levels:
    """Refuse text that is more likely a mistake than a factor."""
    found = table.levels(name)
    if all(isinstance(level, datetime.date | datetime.timedelta) for level in found.names):
        table.numbers(name)
    numeric = sum(bool(_NUMBER.fullmatch(str(level))) for level in found.names)
    if numeric > _MOST_NUMBERED_LEVELS and not table.is_categorical(name):
        raise TypeError(
            f"Column {name!r} of `x` holds numbers as text, such as {some(found.names, 3)}. "
            "Convert it to numbers, or to a categorical type if they are the levels of a factor."
        )
    if len(found.names) == table.rows > 2:
        raise ValueError(
            f"Column {name!r} of `x` has another level in every row, as names do. Leave it out."
        )
    return found


def _known_levels(table: Table, name: Any, levels: tuple[Any, ...]) -> Levels:
    found, known = table.levels(name), set(levels)
    if new := [level for level in found.names if level not in known]:
        raise ValueError(
            f"Column {name!r} of `x` has levels that the fit did not see: {some(new)}. "
            f"{near_match(new[0], levels)}"
        )
    return found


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


def require_offset_allowed(family: Any) -> None:
    """Elsewhere these families have a log link, and an offset is the logarithm of an exposure."""
    if (kind := family_class(family)) in (families.NegativeBinomial, families.Geometric):
        raise ValueError(
            f"{kind.__name__} takes no `offset`: its η is log(μ / (μ + total_count)), not log μ, "
            "so a log exposure would not scale the mean. Fit 'negative_binomial' with "
            "`total_count` proportional to each row's exposure, or 'poisson' with this offset."
        )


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
