"""How a GLM's columns change with one of the variables that they are made from."""

from typing import Any

import numpy as np

from expfam_jax._glm.population import as_dict
from expfam_jax._glm.predictors import Predictors, _terms
from expfam_jax._rows.sources import Source
from expfam_jax._tables.terms import features_of


def places_of(layout: Predictors) -> dict[Any, slice]:
    """The columns of each variable that has a plain term of its own, and is in no other."""
    shared, places, start = {n for term in layout.interactions for n in term.name}, {}, 0
    for name, levels in layout.variables.items():
        places[name] = slice(start, start := start + len(levels or [None]))
    return {name: place for name, place in places.items() if name not in shared}


def with_values(x: Predictors, values: dict[Any, Any]) -> Predictors:
    if not values:
        return x
    assert x.table is not None
    columns = {name: np.full(x.table.rows, value) for name, value in values.items()}
    return x.at(as_dict(x.table.with_columns(columns)), {})


def derivative(x: Predictors, name: Any) -> Source:
    """Of every column, by the product rule."""
    assert x.table is not None
    terms, added = [], {}
    for term in _terms(x.names, x.factors, x.interactions):
        rest, power = list(term.numeric), term.numeric.count(name)
        rest.remove(name) if power else rest.clear()
        added[key := ("times", power, None)] = np.broadcast_to(float(power), x.table.rows)
        terms.append(term._replace(numeric=(key, *rest)))
    return features_of(x.table.with_columns(added), terms)
