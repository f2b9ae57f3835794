"""Rao and Scott's (1984) test of independence in a weighted two-way table."""

from typing import Any

import numpy as np

from expfam_jax._core.public import Late
from expfam_jax._inference.hypotheses import HypothesisTest, rao_scott_test
from expfam_jax._tables.tables import is_name
from expfam_jax.maxent._survey.domains import Domains
from expfam_jax.maxent._survey.errors import Errors

linalg = Late("scipy.linalg")

_MOST_CELLS = 2500


def rao_scott(errors: Errors, domains: Domains, first: Any, second: Any) -> HypothesisTest:
    given = {"first": first, "second": second}
    read = {argument: domains.levels(name, argument) for argument, name in given.items()}
    answered = read["first"][1] & read["second"][1]
    domain = errors.domain(np.flatnonzero(answered & (errors.weights != 0)), "The table")
    if not len(domain.rows) or domain.weights.min() < 0:
        raise ValueError("A test needs rows that have both columns, and no negative weights.")
    places, shape, names = [], [], []
    for argument, ((codes, _), _) in read.items():
        levels, place = np.unique(codes[domain.rows], return_inverse=True)
        names.append(repr(given[argument]) if is_name(given[argument]) else f"`{argument}`")
        if len(levels) < 2:
            raise ValueError(f"{names[-1]} has one level in the rows that count. A test needs two.")
        places.append(place)
        shape.append(len(levels))
    if (size := shape[0] * shape[1]) > _MOST_CELLS:
        raise ValueError(
            f"The table has {shape[0]:,} by {shape[1]:,} cells, and the limit is {_MOST_CELLS:,}. "
            "Merge levels, or cut numbers into bands."
        )
    if domain.design is not None:
        domain.design.unless_single(domain.weights != 0, domain.name, refuse=True)
    cells, ones = places[0] * shape[1] + places[1], np.ones(len(domain.rows))
    shares = np.bincount(cells, domain.weights, size) / domain.weights.sum()
    filled = np.flatnonzero(shares)
    deviations = np.array([errors.ratio(domain, (cells == j) * ones, ones)[1] for j in filled])

    table = shares.reshape(shape)
    expected = np.outer(table.sum(axis=1), table.sum(axis=0))
    pearson = np.sum((table - expected) ** 2 / expected)
    # The design effects of the interactions are `effects` times the rows, which cancel.
    roots = np.sqrt(shares[filled])[:, None]
    contrasts = linalg.orth(np.kron(*map(linalg.helmert, shape)).T[filled] / roots)
    moves = (contrasts / roots).T @ deviations
    effects = (
        np.linalg.eigvalsh(moves @ moves.T) if np.isfinite(moves).all() else np.full(1, np.nan)
    )
    if effects.sum() <= 1e-20:
        raise ValueError(
            f"The table of {' by '.join(names)} has no sampling error, as in a census or where the "
            "weights were calibrated to its cells, so there is nothing to test."
        )
    below = errors.freedom(domain) * effects.sum() ** 2 / np.sum(effects**2)
    name = f"Rao and Scott's test that {' and '.join(names)} are independent"
    return rao_scott_test(name, pearson, effects, below)
