"""Marginal effects and predicted means, as estimates."""

import itertools
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from expfam_jax import families
from expfam_jax._core.errors import Status, warn
from expfam_jax._glm import changes
from expfam_jax._glm.averages import Average
from expfam_jax._glm.kept import remember
from expfam_jax._glm.links import Tweedie
from expfam_jax._glm.population import Axis, Population, read_population
from expfam_jax._glm.scenario import Setting, over_settings
from expfam_jax._inference.estimate import Estimate, Figure, collect
from expfam_jax._inference.wald import special
from expfam_jax._rows.streamed import sending_once
from expfam_jax._tables.tables import as_names, some

__all__ = ["marginal_effects", "predicted_means", "read_population", "remember"]

_CHANCES = families.Bernoulli, families.Binomial, families.Categorical, families.Multinomial
_POSITIVE = (
    families.Poisson, families.NegativeBinomial, families.Geometric, families.Exponential,
    families.Gamma, families.InverseGaussian,
)  # fmt: skip


@sending_once()
def predicted_means(population: Population, at: Any) -> Estimate:
    settings, axis = population.settings(at)
    found = _means(population, settings)
    wholes = np.broadcast_to(_wholes(population)[:, None], found.value.shape).ravel()
    figures = list(map(_within, _figures(population, found), wholes.tolist()))
    return _collected(population, figures, axis)


@sending_once()
def marginal_effects(population: Population, variables: Any, at: Any) -> Estimate:
    layout = population.fit._named_layout
    given = changes.in_terms(layout) if variables is None else as_names("variables", variables)
    names = [population.variable(name, "variables") for name in given]
    settings, axis = population.settings(at)
    levels = {
        n: (False, True) if population.is_boolean(n) else population.variables[n] for n in names
    }
    numeric, slopes = [name for name in names if levels[name] is None], {}
    if steps := [text for name in numeric for text in changes.stepped(layout, name)]:
        warn(
            f"A slope leaves out the jumps of {some(steps)}. To include them, compare "
            "`predicted_means` at chosen values."
        )
    if numeric:
        each = over_settings(population, settings, lambda s: s.slopes(numeric), len(numeric))
        slopes = dict(zip(numeric, each, strict=True))
    effects: list[tuple[Any, Average]] = []
    for name, own in levels.items():
        effects += _differences(population, name, own, settings) if own else [(name, slopes[name])]
    if not effects:
        raise ValueError("There are no `variables` that vary, so there are no effects.")
    labels, parts = zip(*effects, strict=True)
    found = Average(*map(np.concatenate, zip(*parts, strict=True)))
    first = Axis(("variable",), tuple((label,) for label in labels))
    return _collected(population, list(_figures(population, found)), first, axis)


def _means(population: Population, settings: list[Setting]) -> Average:
    return over_settings(population, settings, lambda scenario: [scenario.means()])[0]


def _differences(
    population: Population, name: Any, levels: tuple[Any, ...], settings: list[Setting]
) -> Iterator[tuple[Any, Average]]:
    found = _means(population, [each | {name: level} for level in levels for each in settings])
    if int(population.fit.status) == Status.INFEASIBLE:
        # The gradient of a mean that ran off to an edge is too small to show in a difference.
        lost = population.delta.undetermined(_flat(population, found))
        found.gradient[lost.reshape(found.value.shape)] = np.nan
    values, gradients = (part.reshape(len(levels), -1, *part.shape[1:]) for part in found)
    for level, value, gradient in zip(levels[1:], values[1:], gradients[1:], strict=True):
        label = name if level is True else f"{name}={level}"
        yield label, Average(value - values[0], gradient - gradients[0])


def _flat(population: Population, found: Average) -> np.ndarray:
    fitted = np.append(True, population.fitted)
    return found.gradient[:, :, :, fitted].reshape(found.value.size, -1)


def _figures(population: Population, found: Average) -> Iterator[Figure]:
    if not np.isfinite(found.value).all():
        raise ValueError(
            "With these values, the η of some row is outside the family's domain. The model does "
            "not reach so far beyond the rows that it was fitted to, so choose another `x` or "
            "`at`, or fewer `variables`."
        )
    return population.delta.figures(found.value.ravel(), _flat(population, found))


def _collected(population: Population, figures: list[Figure], *axes: Axis) -> Estimate:
    """A group is a tuple of its labels, or its only one."""
    axes = *axes, population.by
    if (entries := len(figures) // int(np.prod([len(axis.labels) for axis in axes]))) > 1:
        classes = population.fit._response.family._member in _CHANCES
        axes += (Axis(("class" if classes else "entry",), tuple((i,) for i in range(entries))),)
    headings = [heading for axis in axes for heading in axis.headings]
    cells = [sum(cell, ()) for cell in itertools.product(*(axis.labels for axis in axes))]
    groups = [cell[0] for cell in cells] if len(headings) == 1 else cells
    return collect(
        figures.__getitem__, groups if headings else None, population.delta.sample, headings
    )


def _wholes(population: Population) -> np.ndarray:
    """Each group's greatest possible mean if the means are positive, and else NaN."""
    response, cases, groups = population.averager
    if response.family._member not in _CHANCES:
        positive = response.family._member in _POSITIVE or isinstance(response.canonical, Tweedie)
        return np.full(len(groups), np.inf if positive else np.nan)
    trials = cases.shares * (response.family._known | cases.known).get("total_count", 1)
    return np.array([trials[rows].sum() for rows in groups])


def _within(figure: Figure, whole: float) -> Figure:
    """With its interval on the scale of log odds, or of the logarithm if there is no `whole`."""
    value, uncertainty = figure.value, figure.uncertainty
    if not 0 < value < whole:
        return figure
    rest = 1 - value / whole
    back = np.exp if whole == np.inf else partial(_part_of, whole)
    centre = np.log(value) if whole == np.inf else np.log(value / whole / rest)
    spread, origin = uncertainty.spread / (value * rest), (float(centre), back)
    return figure._replace(uncertainty=uncertainty._replace(spread=spread, origin=origin))


def _part_of(whole: float, log_odds: np.ndarray) -> np.ndarray:
    return whole * special.expit(log_odds)
