"""Sequences that lie end to end, as `lengths` describes them."""

from typing import Any

import numpy as np

from expfam_jax._core.arrays import as_numbers, is_traced, require


def as_lengths(lengths: Any, rows: int) -> np.ndarray:
    if lengths is None:
        return np.array([rows])
    if is_traced(lengths):
        raise TypeError("`lengths` cannot be traced. Pass a list or a NumPy array.")
    given = np.asarray(as_numbers("lengths", lengths))
    if given.ndim != 1:
        raise ValueError(
            f"`lengths` must have one entry for each sequence, but has shape {given.shape}."
        )
    whole = (given >= 1) & (given == np.round(given))
    require("lengths", whole, "be whole numbers of at least 1", given, "Drop empty sequences.")
    if given.sum() != rows:
        raise ValueError(
            f"`lengths` must sum to the {rows:,} rows of `x`, but sums to {given.sum():,}. Put the "
            "sequences end to end, with no padding."
        )
    return given.astype(int)


def first_steps(lengths: np.ndarray) -> np.ndarray:
    """A mark on the first row of each sequence."""
    first = np.zeros(lengths.sum(), bool)
    first[lengths.cumsum() - lengths] = True
    return first
