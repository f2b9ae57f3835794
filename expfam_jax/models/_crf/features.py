"""A CRF's features as one matrix, from an array, a sparse matrix or a table."""

from typing import Any, NamedTuple

import numpy as np

from expfam_jax._core.arrays import as_numbers, is_traced, require_finite
from expfam_jax._rows import sources
from expfam_jax._tables.spelling import Spellings
from expfam_jax._tables.tables import Table, is_table
from expfam_jax._tables.terms import Term


class Features(NamedTuple):
    values: Any
    """A NumPy array or a CSR array, in float64."""
    terms: tuple[Term, ...] | None = None
    """Those of a table."""


def read(x: Any, terms: tuple[Term, ...] | None = None, without: Any = None) -> Features:
    """The columns of a table are a fit's `terms`, or all but the one named `without`."""
    if is_traced(x):
        raise TypeError("A CRF cannot be traced. For a loss in JAX, use families.Chain.")
    if is_table(x):
        table = Table(x, "x")
        if terms is None:
            terms = tuple(_term(table, name) for name in table.names if name != without)
        return Features(_of_table(table, terms), terms)
    if any(term.factor is not None for term in terms or ()):
        raise TypeError("`x` must be a table, since the fit has columns of text.")
    if (sparse := sources.as_sparse("x", x)) is not None:
        values = sparse.values.astype(float, copy=False)
        if not (finite := np.isfinite(values.data)).all():
            row = np.searchsorted(values.indptr, finite.argmin(), "right") - 1
            raise ValueError(f"`x` must be finite, but row {row} is not. Fill such entries first.")
        return Features(values)
    if isinstance(x, list) and x and isinstance(x[0], dict):
        raise TypeError(
            "`x` is a list of dicts. Pass a table of them, such as pandas.DataFrame(x)."
        )
    values = np.asarray(as_numbers("x", x), float)
    if values.ndim != 2 or not values.size:
        raise ValueError(
            f"`x` must have shape (tokens, features), but has shape {values.shape}. Put the "
            "sequences end to end, and pass their `lengths`."
        )
    require_finite("x", values)
    return Features(values)


def _term(table: Table, name: Any) -> Term:
    if table.is_numeric(name):
        return Term(name, (name,))
    return Term(name, (), name, tuple(table.levels(name).names))


def _of_table(table: Table, terms: tuple[Term, ...]) -> Any:
    from scipy import sparse  # late, since it is slow to import

    if all(term.factor is None for term in terms):
        return np.column_stack([table.numbers(term.name) for term in terms]).astype(float)

    def columns(term: Term) -> Any:
        if term.factor is None:
            return sparse.csr_array(table.numbers(term.name)[:, None].astype(float))
        found, spellings = table.levels(term.name), Spellings(term.levels)
        place = {level: i for i, level in enumerate(term.levels)}
        # A level that training never saw has the weight that the penalty gives it: zero.
        readings = map(spellings.readings, found.names)
        codes = np.array([place[r[0]] if len(r) == 1 else -1 for r in readings])[found.codes]
        rows = np.flatnonzero(codes >= 0)
        return sparse.csr_array((np.ones(len(rows)), (rows, codes[rows])), (table.rows, len(place)))

    return sparse.hstack([columns(term) for term in terms], "csr")
