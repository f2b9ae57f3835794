"""A formula as it was fitted: its knots and levels, and the columns that its terms give."""

import contextlib
import functools
from collections.abc import Iterator
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from expfam_jax._core.names import stored_as
from expfam_jax._rows.sources import Source
from expfam_jax._tables.bases import spans_constant
from expfam_jax._tables.expressions import OUTERMOST, Reader, Tree, bound, columns_in, constant
from expfam_jax._tables.factors import Factors, level_named, require_factor, require_seen
from expfam_jax._tables.formula import Operand, Parsed
from expfam_jax._tables.levels import crossed, encode, renumbered
from expfam_jax._tables.spelling import Spellings
from expfam_jax._tables.tables import Levels, Table, some
from expfam_jax._tables.terms import Term, features_of


@stored_as("FormulaVariable")
class Variable(NamedTuple):
    text: str
    tree: Tree
    levels: tuple[Any, ...] = ()
    """Of a factor, with the reference first."""
    width: int = 0
    """The columns of a spline or a polynomial."""

    @property
    def has_reference(self) -> bool:
        """Whether its columns span the constant, so that a lower term stands in for the first."""
        return bool(self.levels) or (self.tree[0] == "basis" and spans_constant(*self.tree[2:]))

    def label(self, choice: Any) -> str:
        """Of a level, or of a column by its position."""
        name = str(self.tree[1]) if self.tree[0] == "column" else self.text
        return (
            f"{name}={choice}" if self.levels else f"{name}[{choice + 1}]" if self.width else name
        )


@stored_as("FormulaTerm")
class Effect(NamedTuple):
    """A main effect or an interaction."""

    variables: tuple[Variable, ...]
    cells: tuple[tuple[Any, ...], ...] = ()
    """The combinations of its factors' levels that occur."""

    @property
    def name(self) -> str:
        return ":".join(variable.text for variable in self.variables)

    @property
    def factors(self) -> list[Variable]:
        return [variable for variable in self.variables if variable.levels]

    def products(self) -> Iterator[tuple[tuple[Tree, int], ...]]:
        """Each choice of one column from each numeric variable. The first varies fastest."""
        each = [[(v.tree, j) for j in range(v.width or 1)] for v in self.variables if not v.levels]
        return (choice[::-1] for choice in product(*each[::-1]))


@stored_as("FittedFormula")
class Formula(NamedTuple):
    text: str
    response: Variable
    effects: tuple[Effect, ...]
    offsets: tuple[Variable, ...]

    @property
    def names(self) -> tuple[Any, ...]:
        """The table's columns that a prediction reads."""
        variables = *(v for effect in self.effects for v in effect.variables), *self.offsets
        return tuple(columns_in(*(variable.tree for variable in variables)))

    def columns(self, intercept: bool) -> Iterator[tuple[str, str, bool]]:
        """Each column's term and label, and whether it has a coefficient.

        It has none if an earlier term with the same numbers has all the factors that are off their
        reference in this column. That gives R's contrasts, and full rank in any other case too.
        """
        earlier: dict[frozenset[Tree], list[set[Tree]]] = {frozenset(): [set()] * intercept}
        for effect in self.effects:
            name, variables = effect.name, effect.variables
            keys = [(bool(v.levels), v.tree) for v in variables]
            coded = {key for key, v in zip(keys, variables, strict=True) if v.has_reference}
            lower = earlier.setdefault(frozenset(keys) - coded, [])
            for numbers, cell in product(effect.products(), effect.cells or [()]):
                levels, places = iter(cell), (j for _, j in numbers)
                chosen = [(v, next(levels if v.levels else places)) for v in variables]
                off = {
                    key
                    for key, (v, choice) in zip(keys, chosen, strict=True)
                    if v.has_reference and choice != (v.levels or (0,))[0]
                }
                label = "*".join(v.label(choice) for v, choice in chosen)
                yield name, label, not any(off <= factors for factors in lower)
            lower.append(coded)  # type: ignore[arg-type]


class Rows:
    """A formula's variables in the rows of one table, each evaluated once."""

    def __init__(self, table: Table, seen: Factors = (), quiet: bool = False) -> None:
        self.reader = Reader(table, seen, quiet)
        self._values: dict[Tree, np.ndarray] = {}
        self._cells: dict[tuple[str, ...], Levels] = {}

    def learn(self, text: str, parsed: Parsed) -> tuple[Formula, Factors]:
        """The formula with what it takes from these rows, and the levels of the table's columns."""
        variable, effects, offsets = functools.cache(self._variable), [], []
        response, earlier = _response(parsed.response, self.reader.table), dict[Any, str]()
        for term in parsed.terms:
            effect = Effect(tuple(map(variable, term)))
            key = frozenset((bool(v.levels), v.tree) for v in effect.variables)
            if any(part.tree[:2] == ("call", "offset") for part in term):
                if len(term) > 1:
                    raise ValueError(f"An offset cannot be in an interaction, as in {effect.name}.")
                offsets.append(effect.variables[0])
                continue
            if any(part.tree == parsed.response.tree for part in term):
                raise ValueError(f"The formula has {response.text} on both sides of `~`.")
            if key in earlier or len(key) < len(term):
                raise ValueError(
                    f"The formula has a variable twice, in {earlier.get(key, 'one term')} and "
                    f"{effect.name}. Write it one way; after `.`, subtract the column first."
                )
            earlier[key] = effect.name
            cells = tuple(self._crossed(effect).names) if effect.factors else ()
            effects.append(effect._replace(cells=cells))
        levels = {name: tuple(found.names) for name, found in self.reader.factors.items()}
        factors = [v for effect in effects[::-1] for v in effect.factors if v.tree[0] == "column"]
        levels |= {v.tree[1]: v.levels for v in factors}
        return Formula(text, response, tuple(effects), tuple(offsets)), tuple(levels.items())

    def features(self, formula: Formula) -> Source:
        numbers, known, terms = dict[Any, np.ndarray](), {}, []
        for i, effect in enumerate(formula.effects):
            for v in effect.variables:
                if not v.levels:
                    columns = self.values(v).T if v.width else [self.values(v)]
                    numbers |= {(v.tree, j): column for j, column in enumerate(columns)}
            if effect.factors:
                known[i] = require_seen(self._crossed(effect), effect.cells, f"`{effect.name}`")
            factor = i if effect.factors else None
            terms += [Term(effect.name, each, factor, effect.cells) for each in effect.products()]
        table = self.reader.table
        return features_of(Table(numbers, table.argument, table.rows), terms, known)

    def offset(self, formula: Formula) -> Any:
        each = [self.values(variable).astype(float) for variable in formula.offsets]
        return sum(each) if each else None

    def values(self, variable: Variable) -> np.ndarray:
        if variable.tree not in self._values:
            with _blaming(variable.text):
                self._values[variable.tree] = self.reader.values(variable.tree)
        return self._values[variable.tree]

    def _levels(self, variable: Variable) -> Levels:
        if variable.tree[0] == "column":
            return self.reader.levels(variable.tree[1])
        return encode(self.values(variable))

    def _crossed(self, effect: Effect) -> Levels:
        """As in R, the first factor varies fastest."""
        if (key := tuple(v.text for v in effect.factors)) not in self._cells:
            parts = []
            for v in effect.factors[::-1]:
                codes, names = require_seen(self._levels(v), v.levels, f"`{v.text}`")
                position = {level: i for i, level in enumerate(v.levels)}
                parts.append(Levels(renumbered(codes, [position[n] for n in names]), [*v.levels]))
            codes, names = crossed(parts)
            self._cells[key] = Levels(codes, [n[::-1] if len(key) > 1 else (n,) for n in names])
        return self._cells[key]

    def _variable(self, part: Operand) -> Variable:
        (text, tree), table, reference, order = part, self.reader.table, None, None
        outer = tree[1] if tree[0] == "call" and tree[1] in OUTERMOST else None
        with _blaming(text):
            if outer:
                tree, reference, order = bound(_OPTIONS[outer], *tree[2:])
            variable = Variable(text, self.reader.settled(tree))
            reference, order = (t and constant(self.reader.settled(t)) for t in (reference, order))
        kind, name = variable.tree[:2]
        is_factor = outer not in (None, "offset")
        if kind == "column" and not outer and not table.is_numeric(name):
            require_factor(self._levels(variable), table, name)
        elif kind != "column" or not is_factor:
            values = self.values(variable)
            is_text = values.dtype.kind not in "biuf"
            if outer and (values.ndim > 1 or (is_text and not is_factor)):
                raise ValueError(f"In the formula, {text} must hold one column of numbers.")
            if outer == "offset" or not (is_factor or is_text or values.dtype == bool):
                return variable._replace(width=values.shape[1] if values.ndim > 1 else 0)
        names = self._levels(variable).names
        with _blaming(text):
            return variable._replace(levels=_ordered(names, reference, order))


def _response(part: Operand, table: Table) -> Variable:
    text, tree = part
    if tree[0] == "column" and not table.is_numeric(tree[1]):
        levels = table.levels(tree[1]).names
        raise TypeError(
            f"The response {text} must hold numbers, but has {some(levels)}. Say which level to "
            f'model, as in "I({text} == {levels[-1]!r}) ~ ...", or code classes as 0, 1, 2.'
        )
    with _blaming(text):
        return Variable(text, Reader(table).settled(tree))


def _ordered(names: list[Any], reference: Any, order: Any) -> tuple[Any, ...]:
    if order is not None:
        if not isinstance(order, tuple) or not order:
            raise ValueError(f"`levels` must be a list, but it is {order!r}.")
        reference = order[0] if reference is None else reference
        listed = dict.fromkeys(map(Spellings(names).own, order))
        if left_out := [name for name in names if name not in listed]:
            raise ValueError(f"`levels` lacks {some(left_out)}. Add them, or drop their rows.")
        present = set(names)
        names = [name for name in listed if name in present]
    if len(names) < 2:
        raise ValueError(f"It is {names[0]!r} in every row. Leave it out.")
    first = names[0] if reference is None else level_named(reference, names)
    return first, *(name for name in names if name != first)


def _contrasts(x: Tree, contrasts: Any = None, levels: Any = None, ref: Any = None) -> Any:
    if contrasts is None:
        return x, ref, levels
    if contrasts[:2] not in (("call", "Treatment"), ("call", "contr.treatment")):
        raise ValueError(
            "Only treatment contrasts are offered, and others give the same predictions. Choose "
            "the reference as in C(g, Treatment('b'))."
        )
    chosen = bound(lambda reference=None, *, base=None: reference or base, *contrasts[2:])
    if chosen and ref:
        raise ValueError("It names the reference twice.")
    return x, chosen or ref, levels


_OPTIONS: dict[str, Any] = {
    "C": _contrasts,
    "factor": lambda x, levels=None: (x, None, levels),
    "as.factor": lambda x: (x, None, None),
    "relevel": lambda x, ref: (_unwrapped(x), ref, None),
    "offset": lambda x: (x, None, None),
}


def _unwrapped(tree: Tree) -> Tree:
    """R needs relevel(factor(x), ...) for a column that is no factor yet."""
    is_wrapped = tree[0] == "call" and tree[1] in ("C", "factor", "as.factor")
    return bound(lambda x: x, *tree[2:]) if is_wrapped else tree


@contextlib.contextmanager
def _blaming(text: str) -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError) as error:
        kind = TypeError if isinstance(error, TypeError) else ValueError
        raise kind(f"In the formula, {text}: {error}") from None
