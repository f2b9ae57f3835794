"""How a GLM's columns change with one of the variables that they are made from."""

from collections import Counter
from collections.abc import Iterator
from itertools import accumulate
from typing import Any

import numpy as np

from expfam_jax._glm.predictors import Predictors, _terms
from expfam_jax._rows.sources import Source
from expfam_jax._tables.coding import Formula
from expfam_jax._tables.expressions import columns_in
from expfam_jax._tables.slopes import SlopedRows, has_steps, slope_of
from expfam_jax._tables.terms import features_of


def places_of(layout: Predictors) -> dict[Any, slice]:
    """The columns of each variable that has a plain term of its own, and is in no other."""
    if (formula := layout.formula) is None:
        terms = _terms(layout.names, layout.factors, layout.interactions)
        plain = dict(zip(layout.variables, _spans(len(t.levels) or 1 for t in terms), strict=False))
        shared = {name for term in layout.interactions for name in term.name}
        return {name: place for name, place in plain.items() if name not in shared}
    variables = *(v for effect in formula.effects for v in effect.variables), *formula.offsets
    uses = Counter(name for v in variables for name in columns_in(v.tree))
    return {
        first.tree[1]: place
        for ((first, *others), _), place in zip(formula.effects, _places(formula), strict=True)
        if not others and first.tree[0] == "column" and uses[first.tree[1]] == 1
    }


def in_terms(layout: Predictors) -> list[Any]:
    """The variables, less those that are only in an offset."""
    if layout.formula is None:
        return list(layout.variables)
    return list(layout.formula._replace(offsets=()).names)


def stepped(layout: Predictors, name: Any) -> list[str]:
    """The parts of a formula that jump as a numeric variable changes."""
    effects = () if layout.formula is None else layout.formula.effects
    own = {v.text: v for e in effects for v in e.variables if name in columns_in(v.tree)}
    return [text for text, v in own.items() if v.levels or has_steps(v.tree, name)]


def with_values(x: Predictors, values: dict[Any, Any]) -> Predictors:
    if not values:
        return x
    assert x.table is not None
    columns = {name: np.full(x.table.rows, value) for name, value in values.items()}
    levels = x.variables
    try:
        return x.at(x.table.with_columns(columns), {}, quiet=all(levels[n] for n in values))
    except ValueError as error:
        raise ValueError(
            f"The fit cannot predict with {values!r} in all rows, so choose other `variables`, "
            f"values in `at`, or rows. {error}"
        ) from None


def derivatives(x: Predictors, name: Any) -> Iterator[tuple[Source, np.ndarray]]:
    """The product rule's summands for the columns' slopes, each with the columns that it is for."""
    assert x.table is not None
    if (formula := x.formula) is None:
        terms = _terms(x.names, x.factors, x.interactions)
        for term, place in zip(terms, _spans(len(t.levels) or 1 for t in terms), strict=True):
            if name in (rest := list(term.numeric)):
                power = {("power", name): np.full(x.table.rows, float(rest.count(name)))}
                rest.remove(name)
                lowered = term._replace(numeric=(*power, *rest))
                yield features_of(x.table.with_columns(power), [lowered]), np.r_[place]
        return
    places = dict(zip(formula.effects, _places(formula), strict=True))
    for variable in dict.fromkeys(v for effect in places for v in effect.variables):
        if not variable.levels and name in columns_in(variable.tree):
            own = tuple(effect for effect in places if variable in effect.variables)
            source = SlopedRows(x.table, variable, name).features(formula._replace(effects=own))
            yield source, np.r_[tuple(places[effect] for effect in own)]


def offset_slope(x: Predictors, name: Any) -> Any:
    assert x.table is not None
    offsets = () if x.formula is None else x.formula.offsets
    slopes = [slope_of(x.table, v, name)[:, None] for v in offsets if name in columns_in(v.tree)]
    return np.sum(slopes, axis=0)


def _places(formula: Formula) -> list[slice]:
    return _spans(len(list(e.products())) * (len(e.cells) or 1) for e in formula.effects)


def _spans(widths: Any) -> list[slice]:
    ends = list(accumulate(widths))
    return list(map(slice, [0, *ends], ends))
