"""Spin data on the boundary, where a likelihood has no maximum: finding it, and naming it."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from expfam_jax._core.errors import InfeasibleError
from expfam_jax._tables.tables import some

_BLOCK_ENTRIES = 2**20


def pair_shares(codes: np.ndarray, values: int, weights: np.ndarray) -> np.ndarray:
    """The share of the rows in which spin i has value a and spin j value b, at [i, a, j, b]."""
    rows, spins = codes.shape
    total, step = np.zeros((spins * values,) * 2), max(_BLOCK_ENTRIES // (spins * values), 256)
    for start in range(0, rows, step):
        part = slice(start, start + step)
        marks = (codes[part, :, None] == np.arange(values)).reshape(-1, spins * values)
        marks = marks * np.sqrt(weights[part, None])
        total += marks.T @ marks
    return total.reshape(spins, values, spins, values) / weights.sum()


def require_every_value(shares: np.ndarray, names: Sequence[Any], values: Sequence[Any]) -> None:
    if (absent := np.argwhere(np.einsum("iaia->ia", shares) == 0)).size:
        spins = list(dict.fromkeys(names[i] for i in absent[:, 0]))
        raise InfeasibleError(
            f"Spin {spins[0]!r} is never {values[absent[0, 1]]}, so its field would be infinite. "
            f"Leave out, or merge the values of, such spins: {some(spins)}."
            + " If the values count from 1, subtract 1."
            * (not shares[:, 0].any() and values[0] == 0),
            constraints=spins,
        )


def require_every_pair(shares: np.ndarray, names: Sequence[Any], values: Sequence[Any]) -> None:
    require_every_value(shares, names, values)
    absent = np.argwhere(shares == 0)
    if (absent := absent[absent[:, 0] < absent[:, 2]]).size:
        pairs = list(dict.fromkeys((names[i], names[j]) for i, _, j, _ in absent))
        i, a, j, b = absent[0]
        others = f" The same holds for the pairs {some(pairs[1:])}." * (len(pairs) > 1)
        raise InfeasibleError(
            f"Spin {names[i]!r} is never {values[a]} while spin {names[j]!r} is {values[b]}, so "
            f"their coupling would be infinite.{others} {_CURE}",
            constraints=pairs,
        )


def runs_off(sizes: np.ndarray, names: Sequence[Any]) -> InfeasibleError:
    """`sizes` is each spin's part in a direction in which the likelihood rises for ever."""
    spins = [names[i] for i in np.flatnonzero(sizes >= sizes.max() / 5).tolist()]
    return InfeasibleError(
        f"Some joint values of the spins {some(spins)} never occur, so that their couplings would "
        f"be infinite. {_CURE}",
        constraints=spins,
    )


_CURE = "Leave such spins out, add data, or set `alpha` above 0 in models.ising or models.potts."
