"""Gauss's rule, which every integral of the library is made of."""

from typing import Any

import numpy as np


def gauss(count: int, dtype: Any = np.float64, ndim: int = 0) -> np.ndarray:
    """The nodes and the weights on [0, 1], stacked. Each has `ndim` further axes, to broadcast."""
    nodes, weights = np.polynomial.legendre.leggauss(count)
    return (np.stack([1 + nodes, weights]) / 2).astype(dtype).reshape(2, count, *[1] * ndim)
