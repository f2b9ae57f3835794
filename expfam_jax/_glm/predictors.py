"""A GLM's columns: numbers, factors and their interactions, each with its name."""

from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from expfam_jax._core.arrays import as_numbers, is_traced
from expfam_jax._core.labels import require_same_rows
from expfam_jax._glm.naming import find_term
from expfam_jax._rows.sources import Dense, Source, as_array, as_sparse
from expfam_jax._tables.coding import Formula, Rows
from expfam_jax._tables.expressions import columns_in
from expfam_jax._tables.factors import Factors, require_factor, require_seen
from expfam_jax._tables.formula import Parsed
from expfam_jax._tables.tables import Table, is_name, is_table, near_match
from expfam_jax._tables.terms import Term, features_of, without_factor


class Predictors(NamedTuple):
    values: Any
    """An array of shape (rows, columns), or a `Source` with a column for every level."""
    table: Table | None = None
    names: tuple[Any, ...] | None = None
    factors: Factors = ()
    interactions: tuple[Term, ...] = ()
    formula: Formula | None = None
    """With one, `names` and `factors` are the table's columns that it reads."""
    offset: np.ndarray | None = None
    """The sum of the formula's offset(...) terms."""

    def at(self, x: Any, others: dict[str, Any], *, quiet: bool = False) -> "Predictors":
        """The same columns, for other rows. If `quiet`, a spline is extrapolated unannounced."""
        if self.formula is None:
            return read_predictors(x, others, self.names, self.factors, self.interactions)
        if (table := read_table(x, others, self.names)) is None:
            raise TypeError("`x` must be a table, since the fit has a formula.")
        return _of_formula(self.formula, self.factors, Rows(table, self.factors, quiet))

    def labels(self, intercept: bool) -> tuple[Any, ...]:
        """One for each coefficient: a column's name, "name=level", or such joined by "*"."""
        return tuple(label for _, label, fitted in self._columns(intercept) if fitted)

    def groups(self, intercept: bool) -> dict[Any, list[int]]:
        """For each term of the model, such as a factor, the positions of its coefficients."""
        found: dict[Any, list[int]] = {}
        for j, term in enumerate(term for term, _, fitted in self._columns(intercept) if fitted):
            found.setdefault(term, []).append(j)
        return found

    def group(self, name: Any, intercept: bool) -> list[int]:
        """Those of one term, however it is spelt."""
        groups, levels = self.groups(intercept), dict(self.factors)
        if self.formula is None:
            terms = {n: [n] for n in self.names or ()}
            terms |= {"*".join(map(str, term.name)): term.name for term in self.interactions}
            parts = {t: [(str(n), [n], n in levels) for n in each] for t, each in terms.items()}
        else:
            parts = {
                effect.name: [
                    (v.text, columns_in(v.tree), bool(v.levels)) for v in effect.variables
                ]
                for effect in self.formula.effects
            }
        return groups[find_term(name, {term: parts[term] for term in groups})]

    def _columns(self, intercept: bool) -> Iterator[tuple[Any, Any, bool]]:
        if self.formula is None:
            return _columns(self.names, self.factors, intercept, self.interactions)
        return self.formula.columns(intercept)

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
        if not self.factors and self.formula is None:
            return np.ones(self.values.shape[1], bool)
        return np.array([fitted for _, _, fitted in self._columns(intercept)], bool)

    def largest_factor(self, least: int) -> tuple[Source, np.ndarray, slice] | None:
        """If it has more than so many levels: the other columns, its codes, and its own place."""
        if self.table is None or self.values.shape[1] <= least:
            return None
        if self.formula is None:
            alone = [name for name, _ in self.factors]
        else:
            alone = [e.name for e in self.formula.effects if len(e.factors) == len(e.variables)]
        columns = list(self._columns(True))
        sizes, references = (
            Counter(t for t, *_ in columns),
            Counter(t for t, _, f in columns if not f),
        )
        name = max((n for n in alone if references[n] <= 1), key=sizes.__getitem__, default=None)
        if sizes[name] <= least:
            return None
        start = [term for term, *_ in columns].index(name)
        rest, codes = without_factor(self.values, start)
        return rest, codes.astype(np.int32), slice(start, start + sizes[name])

    def vector(self, name: str, value: Any) -> Any:
        """Numbers, or those in the column of the table that `value` names."""
        if self.table is not None and (names_column(name, value) or np.ndim(value) == 1):
            return value if is_traced(value) else self.table.numbers(value, name)
        if isinstance(value, str):
            raise TypeError(f"`{name}` is {value!r}, but `x` is no table that could hold it.")
        return as_numbers(name, value)

    def response(self, y: Any) -> Any:
        """A formula's response goes by the formula, by its own text, or by its column's name."""
        if self.formula is not None and self.table is not None:
            response = self.formula.response
            names = columns_in(response.tree)
            if is_name(y) and y in (self.formula.text, response.text, *names):
                return Rows(self.table).values(response)
            if (
                response.tree[0] != "column"
                and is_name(n := getattr(y, "name", None))
                and n in names
            ):
                raise ValueError(
                    f"The response is {response.text}, and `y` is named after column {n!r}. Pass "
                    f"y={n!r} to have it transformed, or the transformed values as a NumPy array."
                )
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


def as_table(x: Any) -> Table | None:
    return x if isinstance(x, Table) else Table(x, "x") if is_table(x) else None


def read_table(x: Any, others: dict[str, Any], names: Any = None) -> Table | None:
    """`x`, if it is a table, once it agrees with the other arguments. `names` are predictors."""
    require_same_rows(x=x, **others, renumbered=True)
    if (table := as_table(x)) is not None:
        _require_unambiguous(others, [name for name in table.names if name not in (names or ())])
    return table


def read_formula(table: Table, text: str, parsed: Parsed) -> Predictors:
    rows = Rows(table)
    return _of_formula(*rows.learn(text, parsed), rows)


def _of_formula(formula: Formula, factors: Factors, rows: Rows) -> Predictors:
    source, table = rows.features(formula), rows.reader.table
    return Predictors(source, table, formula.names, factors, (), formula, rows.offset(formula))


def read_predictors(
    x: Any,
    others: dict[str, Any],
    names: tuple[Any, ...] | None = None,
    factors: Factors = (),
    interactions: Any = (),
    taken: Any = (),
    chosen: list[Any] | None = None,
) -> Predictors:
    """A table's `chosen` columns, or all but those `taken` or in `others`; or a fit's `names`."""
    if (table := read_table(x, others, names or chosen)) is not None:
        taken = [*taken, *(value for name, value in others.items() if names_column(name, value))]
        if names is None:
            names = tuple([n for n in table.names if n not in taken] if chosen is None else chosen)
            text = [name for name in names if not table.is_numeric(name)]
            known = {name: require_factor(table.levels(name), table, name) for name in text}
            factors = tuple((name, tuple(found.names)) for name, found in known.items())
            interactions = tuple(_interaction(table, each, names, factors) for each in interactions)
            _require_lower_terms(interactions, factors)
        else:
            crossed = [(term.factor, term.levels) for term in interactions if term.levels]
            known = {
                n: require_seen(table.levels(n), levels, f"Column {n!r} of `{table.argument}`")
                for n, levels in (*factors, *crossed)
            }
        source = features_of(table, _terms(names, factors, interactions), known)
        return Predictors(source, table, names, factors, interactions)
    if chosen is not None:
        raise TypeError("`x` must be a table, since `predictors` are the names of its columns.")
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
