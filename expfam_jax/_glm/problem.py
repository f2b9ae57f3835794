"""All that `glm` is given, checked, and in the form that its solvers take."""

from contextlib import nullcontext
from typing import Any

import jax
import numpy as np

from expfam_jax import families
from expfam_jax._core.arrays import (
    as_numbers,
    float_dtype,
    is_traced,
    require_finite,
    require_weights,
)
from expfam_jax._core.devices import host_float64, is_on_host
from expfam_jax._core.errors import warn
from expfam_jax._glm import inputs, links, terms
from expfam_jax._glm.predictors import (
    Predictors,
    as_table,
    read_formula,
    read_predictors,
    read_table,
)
from expfam_jax._glm.response import Response, response_of
from expfam_jax._glm.series import taken_from
from expfam_jax._glm.weights import UNSTATED, read_kind, unstated
from expfam_jax._inference.sandwich import Robust
from expfam_jax._tables.formula import is_formula, parse
from expfam_jax._tables.tables import Table, as_names, is_name

_BY_POWER = {0.0: "normal", 1.0: "quasipoisson", 2.0: "gamma", 3.0: "inversegaussian"}


class DesignWarning(UserWarning):
    """The columns leave some coefficients of a GLM undetermined."""


class Problem:
    """The arguments are those of `glm`. An array's columns may be given `names`, and without
    `absorb` even a factor of very many levels has its whole covariance."""

    def __init__(
        self,
        family: Any,
        x: Any,
        y: Any,
        known: dict[str, Any],
        *,
        weights: Any = None,
        weight_kind: Any = None,
        offset: Any = None,
        exposure: Any = None,
        intercept: bool = True,
        link: Any = None,
        predictors: Any = None,
        interactions: Any = (),
        shared: Any = (),
        errors: Any = None,
        cluster: Any = None,
        names: Any = None,
        throw: bool = True,
        absorb: bool = True,
    ) -> None:
        if not isinstance(intercept, bool | np.bool_):
            raise TypeError(f"`intercept` must be True or False, but it is {intercept!r}.")
        self.intercept, self.weight_kind = bool(intercept), read_kind(weight_kind, weights)
        self.throw, self.absorb = throw, absorb
        family, kind, known, link = self._read_name(family, dict(known), link)
        others = {"y": y, "weights": weights, "offset": offset, "exposure": exposure}
        others |= {"cluster": cluster} | known
        predictors = self._read_columns(x, others, predictors, interactions, names)
        self.predictors: Predictors = predictors
        rows, y = predictors.values.shape[0], predictors.response(y)
        require_finite("y", y)
        if weights is not None:
            weights = predictors.vector("weights", weights)
            require_weights("weights", weights, rows)
        known = {n: v if n == "num_classes" else predictors.vector(n, v) for n, v in known.items()}
        single = inputs.is_tabulated_in_float32(family)
        traced = is_traced(family, predictors.values, y, weights, offset, exposure, known)
        self.on_host = not traced and is_on_host(predictors.values) and not single
        with host_float64() if self.on_host else nullcontext():
            family = inputs.read_family(family, y, known)
            inputs.require_one_point_per_row(family, y, rows)
        inputs.require_every_class(family, y)
        common, varying = inputs.split_known(family._known, rows)
        family = family._replace(_known=common)
        response = links.with_link(response_of(family) if kind is None else kind(family), link)
        self.response = response._replace(shared=self._read_shared(shared, response))
        self.has_offset, self.has_exposure = offset is not None, exposure is not None
        offset = inputs.read_offset(offset, exposure, predictors, response)
        weights = inputs.with_trials(weights, family._replace(_known=common | varying))
        self.errors = self._read_errors(errors, cluster, weights)
        self.cases = terms.Cases(y, weights, offset, varying)
        values = predictors.values if hasattr(predictors.values, "dtype") else None
        self.dtype = np.dtype(np.float32) if single else float_dtype(values, y)

    def require_host(self, what: str, *others: Any) -> None:
        if not self.on_host or is_traced(others):
            raise TypeError(f"{what} needs NumPy arrays or a table, and cannot be traced.")

    def _read_name(self, family: Any, known: dict[str, Any], link: Any) -> tuple[Any, ...]:
        """The family, the class of its response if that is not the usual one, and the defaults."""
        name = inputs.plain_name(family)
        kind: Any = None
        if name == "tweedie":
            power = as_numbers("power", known.pop("power", np.nan)) * 1.0
            if power.ndim or is_traced(power) or not (power == 0 or 1 <= power < np.inf):
                raise ValueError(
                    "'tweedie' needs one `power` of 0, or of 1 or more. Between 1 and 2, as with "
                    "power=1.5, y may be zero or positive."
                )
            link = link or ("identity" if power == 0 else "log")
            name = _BY_POWER.get(float(power))
            family = name or links.Tweedie.family_of(np.asarray(power))
            kind = None if name else links.Tweedie
        if name in ("quasipoisson", "quasibinomial"):
            family = name.removeprefix("quasi")
            kind = links.QuasiPoisson if family == "poisson" else links.QuasiBinomial
        inputs.require_known_names(family, known)
        named = None if isinstance(family, families.Family) else inputs.family_class(family)
        self.fits_count = named is families.NegativeBinomial and not known
        if self.fits_count:
            known, link = {"total_count": 1.0}, link or "log"
        return family, kind, known, link

    def _read_columns(
        self, x: Any, others: dict[str, Any], chosen: Any, interactions: Any, names: Any
    ) -> Predictors:
        y = others["y"]
        if is_formula(y, None) and is_formula(y, as_table(x)):
            if chosen is not None or len(interactions):
                given = "interactions" if chosen is None else "predictors"
                raise ValueError(f"The formula gives the terms, so leave out `{given}`.")
            predictors = self._read_formula(x, others)
        elif chosen is None:
            taken = _taken(x, others)
            predictors = read_predictors(x, others, interactions=interactions, taken=taken)
        else:
            chosen, response = as_names("predictors", chosen), y if is_name(y) else None
            if response in chosen:
                raise ValueError(f"`predictors` has the response, {response!r}. Leave it out.")
            predictors = read_predictors(x, others, interactions=interactions, chosen=chosen)
        if not (predictors.values.shape[1] or self.intercept):
            raise ValueError(
                "`x` has no columns and `intercept` is False, which leaves nothing to fit."
            )
        return predictors if names is None else predictors._replace(names=tuple(names))

    def _read_formula(self, x: Any, others: dict[str, Any]) -> Predictors:
        if (table := read_table(x, others)) is None:
            raise TypeError("`x` must be a table, since a formula goes by the columns' names.")
        parsed = parse(others["y"], table, lambda: _taken(x, others), self.intercept)
        self.intercept = parsed.intercept
        return read_formula(table, others["y"], parsed)

    def _read_shared(self, shared: Any, response: Response) -> tuple[int, ...]:
        entries, size = np.atleast_1d(shared), response.core._size
        valid = entries.dtype.kind in "iu" and set(entries.tolist()) < set(range(size))
        if entries.size and not valid:
            raise ValueError(
                f"`shared` must list some, but not all, of the entries 0 to {size - 1} "
                f"of η, but it is {shared!r}."
            )
        if entries.size and not self.intercept:
            raise ValueError(
                "`shared` entries of η are their intercepts, so `intercept` must be True."
            )
        return tuple(sorted(set(entries.tolist())))

    def _read_errors(self, errors: Any, cluster: Any, weights: Any) -> Robust | None:
        if errors not in (None, "model", "robust") or (errors == "model" and cluster is not None):
            raise ValueError(
                f'`errors` must be "robust", or without `cluster` "model", but it is {errors!r}.'
            )
        if self.weight_kind == UNSTATED and (errors is not None or cluster is not None):
            raise unstated("Standard errors depend")
        if errors == "model" and self.weight_kind == "sampling":
            raise ValueError(
                '`errors` cannot be "model" with sampling weights, which need robust errors. Leave '
                "it out, or if the weights are precisions, say so in `weight_kind`."
            )
        if cluster is None:
            return Robust() if errors == "robust" or self.weight_kind == "sampling" else None
        self.require_host("`cluster`", cluster)
        rows = self.predictors.values.shape[0]
        if self.predictors.table is None and is_name(cluster):
            raise TypeError(f"`cluster` is {cluster!r}, but `x` is no table that could hold it.")
        cluster = np.asarray(cluster) if isinstance(cluster, jax.Array) else cluster
        codes = (self.predictors.table or Table({}, "x", rows)).levels(cluster, "cluster").codes
        used = np.bincount(codes, None if weights is None else np.asarray(weights)) > 0
        if used.sum() < 2:
            raise ValueError("`cluster` must have two clusters or more with weight, but has one.")
        return Robust(np.maximum(used.cumsum() - 1, 0)[codes])


def _taken(x: Any, others: dict[str, Any]) -> list[Any]:
    taken, doubts = taken_from(x, others)
    for doubt in doubts:
        warn(doubt, DesignWarning)
    return taken
