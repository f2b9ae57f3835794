"""The last digits of least squares, from residuals with more precision than float64.

The solver stops relative to the spread of y, and rounds relative to the terms of η. Both may be far
above the residuals, which set the standard errors. This is NumPy, since XLA may reorder exact sums.
"""

import math
from typing import Any

import numpy as np

from expfam_jax._core.arrays import Array
from expfam_jax._glm.model import Model
from expfam_jax._glm.terms import Cases
from expfam_jax._glm.verdict import Solution
from expfam_jax._rows.sources import Source

# With more entries than this, the passes are spent only where the terms dwarf the residuals.
_CHEAP, _CANCELLING = 2**18, 1e4
_ROUNDS, _BITS, _BLOCK_ROWS = 3, 22, 1024


def refine(source: Source, model: Model, solution: Solution, deviance: Array) -> tuple[Any, Any]:
    """The coefficients and the mean squared residual, by Newton's steps from the solution."""
    design = solution.setup.design
    first, used = design.coefficients(solution.x), source.shape[1] + 1
    summands = design.magnitude @ abs(first[:, 0])
    if math.prod(source.shape) > _CHEAP and summands < _CANCELLING * deviance**0.5:
        return first, deviance
    whole, given = np.array(first), design.given[:used]
    beta, ridge = whole[:used, 0], model.alpha * (np.arange(used) > 0)
    for _ in range(_ROUNDS):
        squares, products = _residual_sums(source, model.cases, beta)
        slope = given.T @ (products - ridge * beta)
        move = np.linalg.solve(solution.hessian, slope)
        step = given @ move
        # At the end of the step itself, which the coefficients can only round.
        squares -= slope @ move + (ridge * step) @ (2 * beta + step)
        beta += step
    if not np.isfinite(squares + beta.sum()):
        return first, deviance
    return whole, np.maximum(squares, 0)


def _residual_sums(source: Source, cases: Cases, beta: np.ndarray) -> tuple[float, np.ndarray]:
    """The means of r² and of r·[1, x], where r = y − offset − [1, x]·beta."""
    rows, k = source.shape
    signs, squares = np.append(-beta, [1, -1]), 0.0
    total, lost = np.zeros(k + 1), np.zeros(k + 1)
    for start in range(0, rows, _BLOCK_ROWS):
        part = slice(start, start + _BLOCK_ROWS)
        shares = cases.shares[part]
        block = np.zeros((len(shares), k + 3), order="F")
        source.take(part).write(block[:, 1:-2])
        block[:, 0], block[:, -2] = 1, cases.y[part]  # type: ignore[index]
        if cases.offset is not None:
            block[:, -1] = cases.offset[part, 0]
        block[shares == 0] = 0
        high, low, unit = _split(block, _BITS)
        residuals = np.add(*_product(high, low, signs * unit))
        squares += (shares * residuals) @ residuals
        for more in _product(high.T, low.T, shares * residuals):
            total, error = _two_sum(total, (more * unit)[:-2])
            lost += error
    return squares, total + lost


def _split(values: np.ndarray, bits: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each column as (high + low)·unit, where `high` holds whole numbers of so many bits."""
    top = abs(values).max(axis=0)
    unit = np.ldexp(1.0, np.frexp(top)[1] - bits)
    scaled = values / unit
    high = np.rint(scaled)
    return high, scaled - high, unit * (top > 0)


def _product(
    high: np.ndarray, low: np.ndarray, vector: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """(high + low)·vector as an exact part and a small one, after Ozaki et al. (2012)."""
    whole, rest, unit = _split(vector, 53 - _BITS - len(vector).bit_length())
    return high @ whole * unit, high @ rest * unit + low @ vector


def _two_sum(a: np.ndarray, b: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    total = a + b
    moved = total - a
    return total, (a - (total - moved)) + (b - moved)
