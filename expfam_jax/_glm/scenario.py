"""A population in which some variables have the same value in all rows.

A variable with only a term of its own just shifts η, so its values share a pass over the rows. For
any other, the columns are built again.
"""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from expfam_jax._core.memory import require_room
from expfam_jax._glm import averages, changes
from expfam_jax._glm.averages import Average
from expfam_jax._glm.population import Population
from expfam_jax._rows import passes

Setting = dict[Any, Any]


class Scenario:
    """For `settings` that differ only in the variables that have `places` of their own."""

    def __init__(
        self, population: Population, places: dict[Any, slice], settings: list[Setting]
    ) -> None:
        fit, self._averager, self._centre = population.fit, population.averager, population.centre
        fitted, stacked = population.fitted, fit._stacked(np).astype(float)
        self._slopes = np.zeros((len(fitted), stacked.shape[1]))
        self._slopes[fitted], self._places = stacked[1:], places
        self._x = changes.with_values(
            population.x, {name: v for name, v in settings[0].items() if name not in places}
        )
        self._pinned, rows = np.zeros(len(fitted), bool), np.zeros((len(settings), len(fitted)))
        variables = population.variables
        for name in settings[0].keys() & places.keys():
            values, place = [setting[name] for setting in settings], places[name]
            self._pinned[place] = True
            if (levels := variables[name]) is None:
                rows[:, place.start] = values
            else:
                codes = {level: place.start + i for i, level in enumerate(levels)}
                rows[np.arange(len(rows)), [codes[value] for value in values]] = 1
        self._pins = (rows - self._centre)[:, self._pinned]
        self._shifts = self._pins @ self._slopes[self._pinned]
        self._shifts += stacked[0] + self._centre @ self._slopes
        free = self._slopes * ~self._pinned[:, None]
        self._eta = passes.scores(self._x.source, self._centre, free)
        if self._x.offset is not None:  # the cases hold that of the population
            self._eta = self._eta + (self._x.offset - population.x.offset)[:, None]

    def means(self) -> Average:
        return self._average(averages.of_means)

    def slopes(self, names: list[Any]) -> Iterator[Average]:
        rates = None
        for name in names:
            if name not in self._places:
                yield self._through_terms(name)
                continue
            if rates is None:
                value, gradient = self._average(averages.of_rates)
                shape = *value.shape[:2], -1, self._slopes.shape[1]
                rates = value.reshape(shape), gradient.reshape(*shape, *gradient.shape[3:])
            column = self._places[name].start
            gradient = np.einsum("sgcapk,a->sgcpk", rates[1], self._slopes[column])
            gradient[:, :, :, 1 + column] += rates[0]
            yield Average(rates[0] @ self._slopes[column], gradient)

    def _through_terms(self, name: Any) -> Average:
        """The coefficients move the slope through η, and through η's own slope."""
        parts = [(s, c, np.zeros(len(c))) for s, c in changes.derivatives(self._x, name)]
        along = np.zeros_like(self._eta) + changes.offset_slope(self._x, name)
        along += sum(passes.scores(s, zeros, self._slopes[c]) for s, c, zeros in parts)
        found, where = self._average(averages.of_slopes, along), (self._eta, self._shifts)
        for source, columns, zeros in parts:
            direct = self._averager.average(averages.of_means, source, zeros, *where)
            found.gradient[:, :, :, 1 + columns] += direct.gradient[:, :, :, 1:]
        return found

    def _average(self, fn: Any, along: Any = None) -> Average:
        given = self._x.source, self._centre, self._eta, self._shifts
        value, gradient = self._averager.average(fn, *given, along)
        pins = self._pins[:, None, None, :, None] * gradient[:, :, :, :1]
        gradient[:, :, :, 1 + np.flatnonzero(self._pinned)] = pins
        return Average(value, gradient)


def over_settings(
    population: Population,
    settings: list[Setting],
    compute: Callable[[Scenario], Any],
    count: int = 1,
) -> list[Average]:
    """The `count` averages that `compute` gives, each with a first axis for the `settings`."""
    size = population.fit._response.core._size
    shape = count * len(settings) * len(population.by.labels) * size, len(population.centre) * size
    cure = "Ask for fewer `variables`, values in `at` or groups in `by` at once."
    require_room("The effects' gradients", shape, float, cure, copies=6, host=True)
    places, alike = changes.places_of(population.fit._named_layout), dict[Any, list[int]]()
    for i, setting in enumerate(settings):
        alike.setdefault(tuple(v for n, v in setting.items() if n not in places), []).append(i)
    found = [
        list(compute(Scenario(population, places, [settings[i] for i in some])))
        for some in alike.values()
    ]
    order = np.argsort(np.concatenate(list(alike.values())))
    return [
        Average(*(np.concatenate(parts)[order] for parts in zip(*each, strict=True)))
        for each in zip(*found, strict=True)
    ]
