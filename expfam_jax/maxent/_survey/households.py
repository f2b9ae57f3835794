"""One weight for each household, as in Lemaître and Dufour (1987).

Every person gets the household's mean features and mean prior, and so its weight. What describes
the household as a whole is shared out among its members.
"""

from functools import partial
from typing import Any, NamedTuple

import numpy as np

from expfam_jax._rows.sources import Source, as_csr, from_csr
from expfam_jax._tables.tables import Table
from expfam_jax._tables.terms import Term, features_of
from expfam_jax.maxent._dual.penalty import Bounds
from expfam_jax.maxent._feasibility.failure import Naming
from expfam_jax.maxent._survey.margins import read_targets


class Households(NamedTuple):
    column: Any
    terms: list[Term]
    """Those of the targets for households."""
    shares: np.ndarray | None
    """Their targets, which are subtracted, unless the number of households is known."""

    def features(self, persons: Source, table: Any, members: np.ndarray) -> Source:
        from scipy import sparse  # late, since it is slow to import

        size, rows = np.bincount(members), np.arange(len(members))
        parts = [sparse.csr_array((np.ones(len(rows)), (members, rows))) @ as_csr(persons)]
        if self.terms:
            _require_constant(table, self.terms, members)
            own = as_csr(features_of(table.take(heads(members)), self.terms))
            parts += [own, np.ones((len(size), 1))] if self.shares is None else [own - self.shares]
        totals = sparse.hstack([sparse.csr_array(part) for part in parts], "csr")
        return from_csr((sparse.diags_array(1 / size) @ totals).tocsr()[members])


def heads(members: np.ndarray) -> np.ndarray:
    """The first row of each household."""
    return np.unique(members, return_index=True)[1]


def shared(prior: np.ndarray | None, members: np.ndarray) -> np.ndarray | None:
    return None if prior is None else (np.bincount(members, prior) / np.bincount(members))[members]


def shared_logs(logs: np.ndarray, members: np.ndarray) -> np.ndarray:
    """`shared`, for the logarithms of a prior."""
    totals = np.full(members.max() + 1, -np.inf)
    np.logaddexp.at(totals, members, logs)
    return totals[members] - np.log(np.bincount(members)[members])


def add_targets(
    homes: Households,
    bounds: Bounds[np.ndarray],
    naming: Naming,
    table: Any,
    members: np.ndarray,
    targets: Any,
    population: float | None,
    rescale: bool,
) -> tuple[Households, Bounds[np.ndarray], Naming]:
    """Put the constraints on households after those on persons."""
    try:
        request = read_targets(table.take(heads(members)), targets, None, None, rescale)
        if request.doubt:
            raise ValueError(f"In `targets`: {request.doubt}")
    except (ValueError, TypeError) as error:
        raise type(error)(str(error).replace("`targets", "`household_targets")) from None
    own, (lower, upper, error_) = Naming.of(request.terms), request.bounds
    labels, owners = [f"households with {label}" for label in own.labels], list(own.owners)
    if request.population is None:
        if np.any(lower < upper) or error_.any():
            raise ValueError(
                "`household_targets` can hold an Interval, a Within or a Soft only if one of its "
                "margins is in counts, which gives the number of households."
            )
        homes, added = Households(homes.column, request.terms, lower), np.zeros((3, len(lower)))
        labels = [f"{label}, less {share:g}" for label, share in zip(labels, lower, strict=True)]
    else:
        if population is None:
            raise ValueError(
                "`household_targets` counts households, so the number of persons is needed too. "
                "Pass `population`, or give a margin of `targets` in counts."
            )
        homes = Households(homes.column, request.terms, None)
        added = np.column_stack([request.bounds, [1, 1, 0]]) * request.population / population
        labels, owners = [*labels, "households"], [*owners, "households"]
    as_targets = partial(_of_persons, naming.as_targets, len(naming.labels))
    naming = Naming([*naming.labels, *labels], [*naming.owners, *owners], as_targets)
    return homes, Bounds(*np.hstack([bounds, added])), naming


def _of_persons(as_targets: Any, count: int, moments: np.ndarray) -> Any:
    return as_targets(moments[:count])


def _require_constant(table: Table, terms: list[Term], members: np.ndarray) -> None:
    first = heads(members)[members]
    for term in terms:
        values = table.numbers(term.name) if term.factor is None else table.levels(term.name).codes
        if (differs := values != values[first]).any():
            row = int(np.argmax(differs))
            raise ValueError(
                f"Column {term.name!r} is in `household_targets`, but differs between rows "
                f"{first[row]} and {row}, which are one household. Move it to `targets`, or give "
                "all members their household's value."
            )
