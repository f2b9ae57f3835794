"""Rows with the same levels get the same ratio to their prior, so one row can stand for them."""

import math
from typing import Any, NamedTuple

import numpy as np

from expfam_jax._rows.sources import Coded, Factor, Source

# Up to this many joint cells, a table of them all is quicker than sorting the rows.
_TABLE = 2**16 - 1


class Cells(NamedTuple):
    """The combinations of levels that occur."""

    features: Source
    codes: np.ndarray
    """Each row's entry in a table of `size` entries, of which the cells are those at `places`."""
    size: int
    places: np.ndarray
    counts: np.ndarray

    def totals(self, values: np.ndarray) -> np.ndarray:
        return np.bincount(self.codes, values, self.size).take(self.places)

    def of_rows(self, values: np.ndarray) -> np.ndarray:
        """For each row, its cell's value."""
        table = np.empty(self.size)
        table[self.places] = values
        return table.take(self.codes, mode="wrap")


def are_margins(source: Source) -> bool:
    return isinstance(source, Coded) and all(f.values is None for f in source.factors)


def _joint_code(outer: np.ndarray, inner: np.ndarray, levels: int) -> np.ndarray:
    code = np.multiply(outer, levels, dtype=np.uint16, casting="unsafe")
    return np.add(code, inner, out=code, dtype=np.uint16, casting="unsafe")


def grouped(source: Coded) -> tuple[list[np.ndarray], list[tuple[int, ...]]]:
    """The joint codes of runs of factors whose table is small beside the rows, and its shape."""
    most, joint, shapes = min(_TABLE, source.shape[0] // 16), list[Any](), list[Any]()
    for codes, levels, _ in source.factors:
        if shapes and math.prod(shapes[-1]) * levels <= most:
            joint[-1], shapes[-1] = _joint_code(joint[-1], codes, levels), (*shapes[-1], levels)
        else:
            joint.append(codes)
            shapes.append((levels,))
    return joint, shapes


def cells_of(source: Source, *, sort: bool = False) -> Cells | None:
    """None unless the columns are factors, with few joint cells or with leave to `sort`."""
    if not (isinstance(source, Coded) and are_margins(source)):
        return None
    shape = [factor.levels for factor in source.factors]
    if (size := math.prod(shape)) > _TABLE:
        return _by_sorting(source) if sort else None
    codes = source.factors[0].codes
    for inner, levels, _ in source.factors[1:]:
        codes = _joint_code(codes, inner, levels)
    counts = np.bincount(codes, minlength=size)
    rest = places = np.flatnonzero(counts)
    factors = []
    for levels in shape[::-1]:
        rest, own = np.divmod(rest, levels)
        factors.append(Factor(own, levels))
    return Cells(Coded(factors[::-1]), codes, size, places, counts.take(places))


def _by_sorting(source: Coded) -> Cells:
    codes, span = np.zeros(source.shape[0], np.intp), 1
    for inner, levels, _ in source.factors:
        if span * levels > 2**60:
            codes, span = np.unique(codes, return_inverse=True)[1], len(codes)
        codes, span = codes * levels + inner, span * levels
    _, first, codes, counts = np.unique(codes, True, True, True)
    return Cells(source.take(first), codes, len(first), np.arange(len(first)), counts)
