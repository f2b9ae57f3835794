"""The rows over which a GLM's effects are averaged, and the values that their columns are given."""

import itertools
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from expfam_jax._core.arrays import as_numbers, is_traced, require_weights
from expfam_jax._core.labels import require_same_rows
from expfam_jax._glm import inputs
from expfam_jax._glm.averages import Averager
from expfam_jax._glm.delta import Delta
from expfam_jax._glm.kept import kept_by, sample_of
from expfam_jax._glm.predictors import Predictors
from expfam_jax._glm.terms import Cases
from expfam_jax._tables.spelling import Spellings
from expfam_jax._tables.tables import Table, is_name, near_match


class Axis(NamedTuple):
    """A part of the groups of an estimate. With no headings, it has one empty label."""

    headings: tuple[Any, ...] = ()
    labels: tuple[tuple[Any, ...], ...] = ((),)


class Population(NamedTuple):
    fit: Any
    x: Predictors
    fitted: np.ndarray
    """Which of its columns have a coefficient."""
    centre: np.ndarray
    """A typical row of the columns."""
    averager: Averager
    by: Axis
    delta: Delta

    @property
    def variables(self) -> dict[Any, tuple[Any, ...] | None]:
        return self.fit._named_layout.variables

    def variable(self, name: Any, argument: str) -> Any:
        if name not in self.variables:
            raise ValueError(
                f"`{argument}` names {name!r}, which is no variable of the fit. "
                f"{near_match(name, self.variables)}"
            )
        return name

    def is_boolean(self, name: Any) -> bool:
        if self.x.table is None:
            return getattr(self.x.source, "values", np.zeros(0)).dtype == bool
        levels = self.variables[name]
        return (self.x.table.numbers(name) if levels is None else np.array(levels)).dtype == bool

    def settings(self, at: Any) -> tuple[list[dict[Any, Any]], Axis]:
        """Each combination of the values in `at`. Those that were listed make the labels."""
        if not isinstance(at := {} if at is None else at, Mapping):
            raise TypeError(f'`at` must be a dict, as in {{"age": [30, 60]}}, but it is {at!r}.')
        values, listed = {}, []
        for name, given in at.items():
            several = not isinstance(given, str | bytes) and hasattr(given, "__len__")
            several = several and getattr(given, "shape", None) != ()
            each = list(given) if several else [given]
            values[name] = found = self._values(self.variable(name, "at"), each)
            if not found or len(set(found)) < len(found):
                raise ValueError(f"`at` must list one value or more for {name!r}, each once.")
            listed += [name] * several
        cells = [dict(zip(at, cell, strict=True)) for cell in itertools.product(*values.values())]
        return cells, Axis(tuple(listed), tuple(tuple(c[n] for n in listed) for c in cells))

    def _values(self, name: Any, given: list[Any]) -> list[Any]:
        if (levels := self.variables[name]) is None:
            numbers = np.asarray(as_numbers(f"at[{name!r}]", given))
            if numbers.ndim > 1 or not np.isfinite(numbers).all():
                raise ValueError(f"`at` must give {name!r} finite numbers, but has {given!r}.")
            return numbers.tolist()
        spellings = Spellings(levels)
        for level in given:
            if len(spellings.readings(level)) != 1:
                raise ValueError(
                    f"`at` gives {name!r} the level {level!r}, which the fit did not see. "
                    f"{near_match(level, levels)}"
                )
        return list(map(spellings.own, given))


def read_population(
    fit: Any, x: Any, by: Any, weights: Any, offset: Any, exposure: Any, known: dict[str, Any]
) -> Population:
    """The arguments are those of `GLMFit.predicted_means`."""
    _require_errors(fit, x, weights, offset, exposure, known)
    own = own_rows(fit, needed=x is None)
    require_same_rows(x=x, weights=weights, by=None if _are_names(by) else by, renumbered=True)
    if x is not None:
        predictors, response, cases = fit._read(x, offset, known, exposure)
        if weights is None and (fit._by_design or fit._weight_kind == "sampling"):
            raise ValueError(
                "The fit had sampling weights, so pass the `weights` of `x`; with 1, its rows "
                "count equally."
            )
    else:
        assert own is not None
        (predictors, cases), response = own, fit._response
        if fit._weight_kind == "precision" and cases.shares is not None:
            cases = cases._replace(shares=cases.shares > 0)  # each row is still one unit
        if known or offset is not None or exposure is not None:
            response, cases = _with_given(fit, predictors, cases, offset, exposure, known)
    count = predictors.values.shape[0]
    shares = np.ones(count) if cases.shares is None else np.asarray(cases.shares, float)
    if weights is not None:
        shares = np.asarray(inputs.read_precisions(weights, predictors, zero=True), float)
        require_weights("weights", shares, count)
    shares, groups, axis = _grouped(predictors, shares, by)
    response, cases = jax.tree.map(np.asarray, (response, cases._replace(y=None, shares=shares)))
    centre = sample_of(predictors.source).mean(axis=0) * fit._has_intercept
    fitted, averager = predictors.fitted(fit._has_intercept), Averager(response, cases, groups)
    return Population(
        fit, predictors, fitted, centre, averager, axis, Delta(fit, centre[fitted], own)
    )


def _with_given(
    fit: Any, x: Predictors, own: Cases, offset: Any, exposure: Any, known: dict[str, Any]
) -> tuple[Any, Cases]:
    """For the fitted rows. Only the sum of their offset and their log exposure is kept."""
    if stays := offset is None and exposure is None:
        offset, exposure = own.offset, 1.0 if fit._has_exposure else None
    _, response, cases = fit._read(x.table or x.values, offset, own.known | known, exposure)
    return response, own._replace(offset=own.offset if stays else cases.offset, known=cases.known)


def _require_errors(fit: Any, *given: Any) -> None:
    if is_traced(fit, given) or np.ndim(fit.status):
        raise TypeError(
            "Effects and their errors are computed for one fit, outside any transform. Under one, "
            "differentiate `predict`."
        )
    fit._require_kind("The errors of effects depend")
    if not np.isfinite(fit._stacked(np)).all():
        raise ValueError("The fit failed, so it has no effects. See its `status`.")
    if fit._covariance is None:
        raise ValueError(
            "The errors of effects need the coefficients' covariance, which a fit lacks under an "
            "L1 penalty, or with over 2,000 levels in a factor. For the means alone, use `predict`."
        )


def own_rows(fit: Any, *, needed: bool) -> tuple[Predictors, Cases] | None:
    """Other rows need them only to tell what a fit with collinear columns determines."""
    kept = kept_by(fit)
    if kept is None and needed:
        raise ValueError(
            "A copy or a pickle of a fit holds no data, so pass the rows to average over as `x`, "
            "with their `weights` if they have any."
        )
    if kept is None or not (needed or not np.isfinite(np.diagonal(fit._covariance)).all()):
        return None
    x = Predictors(kept.x)
    if isinstance(kept.x, Table):
        x = fit._layout.at(kept.x, {}, quiet=True)
    if kept.is_unchanged(fit, x):
        return x, kept.cases
    if needed:
        raise ValueError(
            "The data have been changed in place since the fit. Pass the rows to average over as "
            "`x`, or fit again."
        )
    return None


def _are_names(by: Any) -> bool:
    return is_name(by) or (isinstance(by, list) and all(map(is_name, by)))


def _grouped(x: Predictors, weights: np.ndarray, by: Any) -> tuple[np.ndarray, list[Any], Axis]:
    """Each row's share of its group, the rows of each group that has weight, and their labels."""
    if by is None:
        return weights / weights.sum(), [slice(None)], Axis()
    if x.table is None and is_name(by):
        raise TypeError(f"`by` is {by!r}, but `x` is no table that could hold it.")
    table = x.table or Table({}, "x", len(weights))
    if not {*(table.crossing(by) or [by] * is_name(by))} <= {*table.names}:
        table = table.current()  # the caller may have added it since the fit
    by = np.asarray(by) if isinstance(by, jax.Array) else by
    (codes, names), crossed = table.levels(by, "by"), table.crossing(by)
    totals, rows = np.bincount(codes, weights), np.flatnonzero(weights)
    rows = rows[np.argsort(codes[rows], kind="stable")]
    groups = np.split(rows, np.flatnonzero(np.diff(codes[rows])) + 1)
    headings = crossed or (by if is_name(by) else "group",)
    labels = (names[i] if len(headings) > 1 else (names[i],) for i in np.flatnonzero(totals))
    return weights / np.where(totals > 0, totals, 1)[codes], groups, Axis(headings, tuple(labels))
