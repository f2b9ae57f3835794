"""The derivative of a formula's variable in one column of the table, by the chain rule.

A function's own slope is the imaginary part of its value a tiny imaginary step away. Nothing is
subtracted, so that is exact in any units. At a kink it is the mean of the slopes on both sides.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from expfam_jax._tables.bases import BASES
from expfam_jax._tables.coding import Rows, Variable
from expfam_jax._tables.expressions import _BY_ROW, Reader, Tree, columns_in
from expfam_jax._tables.tables import Table

_STEP = 2.0**-300
_FLAT = "sign", "floor", "ceil", "round", "//"
_OF_COMPLEX: dict[str, Any] = {name: fn for name, fn in _BY_ROW.items() if name not in _FLAT} | {
    "abs": lambda z: np.maximum(z, -z),
    "cbrt": lambda z: np.where(z.real < 0, -((-z) ** (1 / 3)), z ** (1 / 3)),
    "%": lambda a, b: a - b * (np.real(a) // np.real(b)),
}


class SlopedRows(Rows):
    """Rows in which one variable gives way to its slope in the column `name`."""

    def __init__(self, table: Table, variable: Variable, name: Any) -> None:
        super().__init__(table, quiet=True)
        self._values[variable.tree] = slope_of(table, variable, name)


def slope_of(table: Table, variable: Variable, name: Any) -> np.ndarray:
    shape = (table.rows, variable.width) if variable.width else (table.rows,)
    with np.errstate(all="ignore"):
        slope = np.broadcast_to(_slope(Reader(table, quiet=True), variable.tree, name), shape)
    if not (finite := np.isfinite(slope)).all():
        row = np.nonzero(~finite)[0][0]
        raise ValueError(
            f"{variable.text} has no finite slope in row {row}, where {name!r} is "
            f"{table.numbers(name)[row]:g}. Leave it out of `variables`, and compare its "
            "`predicted_means` at chosen values."
        )
    return slope


def has_steps(tree: Tree, name: Any) -> bool:
    if tree[0] == "basis":
        return has_steps(tree[1], name)
    if tree[0] != "call" or name not in columns_in(tree):
        return False
    inner = *tree[2], *(value for _, value in tree[3])
    return tree[1] not in _OF_COMPLEX or any(has_steps(each, name) for each in inner)


def _slope(reader: Reader, tree: Tree, name: Any) -> Any:
    kind, first, *rest = tree
    if name not in columns_in(tree) or (kind == "call" and first not in _OF_COMPLEX):
        return 0.0
    if kind == "column":
        return 1.0
    if kind == "basis":
        own = _of_basis(reader.values(first).astype(float), *rest)
        return (own.T * _slope(reader, first, name)).T
    trees, keys = (*rest[0], *(value for _, value in rest[1])), [key for key, _ in rest[1]]
    pairs = [(reader._values(each), _slope(reader, each, name)) for each in trees]

    def at(step: complex) -> Any:
        moved = [value + step * slope if np.any(slope) else value for value, slope in pairs]
        options = dict(zip(keys, moved[len(rest[0]) :], strict=True))
        return _OF_COMPLEX[first](*moved[: len(rest[0])], **options)

    return _imaginary(at) if any(np.any(slope) for _, slope in pairs) else 0.0


def _imaginary(at: Callable[[complex], Any]) -> np.ndarray:
    """Inf where the quotient grows as the step shrinks, as for a root at zero."""
    right, left, wider = (at(1j * step).imag / step for step in (_STEP, -_STEP, 2**20 * _STEP))
    return np.where(abs(right) > 2 * abs(wider), np.inf, (right + left) / 2)


def _of_basis(x: np.ndarray, basis: str, arguments: tuple[Any, ...]) -> np.ndarray:
    if not basis.endswith("_spline"):
        return _imaginary(lambda step: BASES[basis](x + step, *arguments))
    # SciPy's splines take no complex numbers, but their knots tell the scale for a real step.
    knots = np.unique(arguments[0])
    outside = np.maximum(knots[0] - x, x - knots[-1])
    step = np.maximum(1e-6 * np.maximum(np.diff(knots).min(), outside), 2 * abs(np.spacing(x)))
    low, high = x - step, x + step
    return (BASES[basis](high, *arguments) - BASES[basis](low, *arguments)) / (high - low)[:, None]
