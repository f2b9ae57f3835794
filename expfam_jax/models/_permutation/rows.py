"""Means and permutations of the rows that come before some padding."""

import math
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from expfam_jax._core.padding import own_rows, size_for
from expfam_jax._core.pytree import Pytree, static


class Rows(Pytree):
    count: Any
    size: int = static()
    """With the padding."""
    rounds: int = static()
    """Of sorting by 32 random bits, after which two rows that still tie have a chance of 1/n."""

    @classmethod
    def of(cls, points: Any, *others: Any) -> Self:
        n = len(points)
        return cls(
            np.int32(n), size_for(points, others, degree=2), math.ceil(3 * math.log2(n) / 32)
        )

    @property
    def own(self) -> Array:
        return own_rows(self.size, self.count)

    def mean(self, values: Array) -> Array:
        """Along the last axis."""
        return jnp.sum(values, axis=-1, where=self.own) / self.count

    def permuted(self, key: Array, values: Array) -> Array:
        """In the order that `jax.random.permutation` gives these rows without their padding."""
        for _ in range(self.rounds):
            key, own = jax.random.split(key)
            bits = jnp.where(self.own, jax.random.bits(own, (self.size,), np.uint32), ~np.uint32(0))
            values = jax.lax.sort_key_val(bits, values)[1]
        return values
