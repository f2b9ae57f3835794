"""Rows of spins, and the features in which all methods of fitting them work."""

import functools
from typing import Any

import numpy as np

from expfam_jax._core.arrays import Array
from expfam_jax.families._structured import boundary
from expfam_jax.families._structured.enumeration import Space


class Data:
    """Checked `codes` of shape (rows, spins), with weights that sum to one.

    A spin's features are its row of `basis`: contrasts with unit variance under equal chances. They
    favour no value, so neither does a penalty on their couplings. For two values they are ∓1.
    """

    def __init__(self, space: Space, codes: np.ndarray, weights: np.ndarray, names: Any) -> None:
        self.space, self.codes, self.weights, self.names = space, codes, weights, names
        self.shares = boundary.pair_shares(codes, space.values, weights)
        value, k = np.arange(space.values)[:, None], np.arange(1, space.values)
        self.basis = (k * (value == k) - (value < k)) * np.sqrt(space.values / (k * (k + 1)))
        self.between = space.owners[:, None] != space.owners
        """Which entries of a matrix over the features join different spins."""

    @functools.cached_property
    def mean(self) -> np.ndarray:
        return (np.einsum("iviv->iv", self.shares) @ self.basis).ravel()

    @functools.cached_property
    def covariance(self) -> np.ndarray:
        second = np.einsum("ivjw,va,wb->iajb", self.shares, self.basis, self.basis, optimize=True)
        return second.reshape(self.space.width, -1) - np.outer(self.mean, self.mean)

    def by_spin(self, sizes: np.ndarray) -> np.ndarray:
        return abs(sizes).reshape(self.space.spins, -1).max(axis=1)


def features(basis: Array, codes: Array) -> Array:
    """Of shape (rows, spins × (values − 1))."""
    if len(basis) == 2:  # several times quicker than a gather
        return 2.0 * codes - 1
    return basis[codes.astype(np.int32)].reshape(len(codes), -1)
