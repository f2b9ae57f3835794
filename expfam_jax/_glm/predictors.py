"""A GLM's columns: numbers, factors and their interactions, each with its name."""

import datetime
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from expfam_jax._core.arrays import as_numbers, is_traced
from expfam_jax._core.labels import require_same_rows
from expfam_jax._rows.sources import Dense, Source, as_array, as_sparse
from expfam_jax._tables.tables import Levels, Table, is_name, is_table, near_match, some
from expfam_jax._tables.terms import Term, features_of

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
    interactions: tuple[Term, ...] = ()
    formula: Any = None

    def at(self, x: Any, others: dict[str, Any]) -> "Predictors":
        """The same columns, for other rows."""
        return read_predictors(x, others, self.names, self.factors, self.interactions)

    def labels(self, intercept: bool) -> tuple[Any, ...]:
        """One for each coefficient: a column's name, "name=level", or such joined by "*"."""
        columns = _columns(self.names, self.factors, intercept, self.interactions)
        return tuple(label for _, label, fitted in columns if fitted)

    def groups(self, intercept: bool) -> dict[Any, list[int]]:
        """For each term of the model, such as a factor, the positions of its coefficients."""
        columns, found = _columns(self.names, self.factors, intercept, self.interactions), {}
        for j, term in enumerate(term for term, _, fitted in columns if fitted):
            found.setdefault(term, []).append(j)
        return found

    @property
    def variables(self) -> dict[Any, tuple[Any, ...] | None]:
        """The table's columns that are read, each with its levels if it is a factor."""
        return {name: dict(self.factors).get(name) for name in self.names or ()}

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
        columns = _columns(self.names, self.factors, intercept, self.interactions)
        return np.array([fitted for _, _, fitted in columns])

    def largest_factor(self, least: int) -> tuple[Source, np.ndarray, slice] | None:
        """If it has more than so many levels: the other columns, its codes, and its own place."""
        name, levels = max(self.factors, key=lambda factor: len(factor[1]), default=(None, ()))
        if len(levels) <= least or self.table is None:
            return None
        terms = _terms(self.names, self.factors, self.interactions)
        at = [term.name for term in terms].index(name)
        start = sum(len(term.levels) or 1 for term in terms[:at])
        rest = features_of(self.table, terms[:at] + terms[at + 1 :])
        codes = self.table.levels(name).codes.astype(np.int32)
        return rest, codes, slice(start, start + len(levels))

    def vector(self, name: str, value: Any) -> Any:
        """Numbers, or those in the column of the table that `value` names."""
        if self.table is not None and (names_column(name, value) or np.ndim(value) == 1):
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


def names_column(argument: str, value: Any) -> bool:
    """An integer is a number wherever one number may stand for all rows."""
    return isinstance(value, str) or (argument in ("y", "weights", "cluster") and is_name(value))


def _require_unambiguous(others: dict[str, Any], columns: list[Any]) -> None:
    for name, value in others.items():
        whole = isinstance(value, int | np.integer) and not names_column(name, value)
        if whole and name != "num_classes" and value in columns:
            raise ValueError(
                f"`{name}` is {value}, which may be a number or column {value} of `x`. Write "
                f"{value}.0 for the number, or give that column a name of text."
            )


def _columns(
    names: Any, factors: Factors, intercept: bool, interactions: Any
) -> Iterator[tuple[Any, Any, bool]]:
    """Each column's term and label, and whether it has a coefficient.

    A first level is the reference, unless it is the first factor's and there is no intercept.
    """
    levels = dict(factors)
    for name in names:
        if name not in levels:
            yield name, name, True
        for i, level in enumerate(levels.get(name, ())):
            yield name, f"{name}={level}", i > 0 or (not intercept and name == factors[0][0])
    for term in interactions:
        crossed = [name for name in term.name if name in levels]
        for cell in term.levels or [()]:
            chosen = dict(zip(crossed, (cell,) if len(crossed) == 1 else cell, strict=True))
            label = "*".join(f"{n}={chosen[n]}" if n in chosen else str(n) for n in term.name)
            whole = "*".join(map(str, term.name))
            yield whole, label, all(level != levels[n][0] for n, level in chosen.items())


def _terms(names: Any, factors: Factors, interactions: tuple[Term, ...]) -> list[Term]:
    levels = dict(factors)
    alone = [Term(n, (), n, levels[n]) if n in levels else Term(n, (n,)) for n in names]
    return [*alone, *interactions]


def _interaction(table: Table, given: Any, names: tuple[Any, ...], factors: Factors) -> Term:
    if not isinstance(given, tuple | list) or len(given) < 2:
        raise TypeError(
            f'`interactions` must list groups, as in [("age", "region")], but has {given!r}.'
        )
    for name in given:
        if name not in names:
            raise ValueError(
                f"`interactions` names {name!r}, which is no predictor. {near_match(name, names)}"
            )
    crossed = tuple(name for name in given if name in dict(factors))
    if len(set(crossed)) < len(crossed):
        raise ValueError(f"`interactions` crosses a factor with itself, in {given!r}.")
    numeric = tuple(name for name in given if name not in crossed)
    if not crossed:
        return Term(tuple(given), numeric)
    factor = crossed if len(crossed) > 1 else crossed[0]
    return Term(tuple(given), numeric, factor, tuple(table.levels(factor).names))


def _require_lower_terms(interactions: tuple[Term, ...], factors: Factors) -> None:
    """A factor's reference level is left to the term without that factor, which must be there."""
    given = [Counter(term.name) for term in interactions]
    for term in interactions:
        for factor in (name for name in term.name if name in dict(factors)):
            rest = tuple(name for name in term.name if name != factor)
            if len(rest) > 1 and Counter(rest) not in given:
                raise ValueError(
                    f"`interactions` has {term.name!r}, so it needs {rest!r} too. Otherwise the "
                    f"fit would depend on which level of {factor!r} comes first."
                )


def read_predictors(
    x: Any,
    others: dict[str, Any],
    names: tuple[Any, ...] | None = None,
    factors: Factors = (),
    interactions: Any = (),
    taken: Any = (),
) -> Predictors:
    """A table's columns but those `taken` or in `others`; or a fit's `names` and `factors`."""
    require_same_rows(x=x, **others, renumbered=True)
    if is_table(x):
        table = Table(x, "x")
        taken = [*taken, *(value for name, value in others.items() if names_column(name, value))]
        _require_unambiguous(others, [name for name in table.names if name not in (names or ())])
        if names is None:
            names = tuple(name for name in table.names if name not in taken)
            known = {name: _levels(table, name) for name in names if not table.is_numeric(name)}
            factors = tuple((name, tuple(found.names)) for name, found in known.items())
            interactions = tuple(_interaction(table, each, names, factors) for each in interactions)
            _require_lower_terms(interactions, factors)
        else:
            crossed = [(term.factor, term.levels) for term in interactions if term.levels]
            known = {n: _known_levels(table, n, levels) for n, levels in (*factors, *crossed)}
        source = features_of(table, _terms(names, factors, interactions), known)
        return Predictors(source, table, names, factors, interactions)
    if len(interactions):
        raise TypeError("`x` must be a table, since `interactions` go by the columns' names.")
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
