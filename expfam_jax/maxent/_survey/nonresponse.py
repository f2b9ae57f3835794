"""Margins with missing values, whose targets then hold among the rows that answered.

That is so exactly when a row without an answer has the targets themselves as its features.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from expfam_jax._rows.sources import Source, as_csr, from_csr
from expfam_jax._tables.terms import Term
from expfam_jax.maxent._survey.margins import Request


def fills_for(request: Request) -> np.ndarray:
    """Each column's target, or NaN if that is no single mean or share."""
    lower, upper, error = request.bounds
    fills = np.where((lower == upper) & (error == 0), lower, np.nan)
    for (term, columns), unit in zip(_spans(request.terms), request.units, strict=True):
        if term.factor is None and unit != 1:
            fills[columns] = np.nan
    return fills


def filled(
    features: Source, terms: Sequence[Term], absent: dict[Any, np.ndarray], fills: np.ndarray
) -> Source:
    from scipy import sparse  # late, since it is slow to import

    if not any(term.name in absent for term in terms):
        return features
    whole, parts = as_csr(features).tocsc(), []
    for term, columns in _spans(terms):
        parts.append(whole[:, columns])
        if (missing := absent.get(term.name)) is None:
            continue
        if np.isnan(fills[columns]).any():
            raise ValueError(
                f"Column {term.name!r} is missing in row {np.argmax(missing)}, so its target must "
                "be a plain mean or margin, and no Total, Interval, Within or Soft."
            )
        added = sparse.csr_array(missing[:, None] * 1.0) @ sparse.csr_array(fills[None, columns])
        parts[-1] = sparse.diags_array(~missing * 1.0) @ parts[-1] + added
    return from_csr(sparse.hstack(parts, "csr"))


def _spans(terms: Sequence[Term]) -> Iterator[tuple[Term, slice]]:
    end = 0
    for term in terms:
        start, end = end, end + max(len(term.levels), 1)
        yield term, slice(start, end)
