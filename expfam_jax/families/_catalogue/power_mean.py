"""A summary block for families whose statistic is a power of x."""

from typing import Self

import jax
import jax.numpy as jnp
from jax import Array

from expfam_jax._special.functions.elementary import log1p, log_ratio
from expfam_jax._special.functions.exponents import scaled_exp
from expfam_jax.families._base.batching import average, trailing
from expfam_jax.families._fitting.moments import Block


class PowerMean(Block):
    """mean(xᵏ)^(1/k) of positive values. The power is never formed, and so cannot overflow."""

    value: Array
    power: Array

    @classmethod
    def of(cls, weights: Array, values: Array, power: Array) -> Self:
        counted = trailing(weights > 0, values.ndim)
        top = jax.lax.stop_gradient(jnp.max(jnp.where(counted, values, 0), axis=0))
        # A row with no weight may hold anything, but its power must not turn 0 into NaN.
        logs = jnp.minimum(power * log_ratio(values, top), 40)
        mean, less_one = average(weights, jnp.exp(logs)), average(weights, jnp.expm1(logs))
        log_mean = jnp.where(mean < 0.5, jnp.log(mean), log1p(jnp.maximum(less_one, -0.75)))
        return cls(scaled_exp(top, log_mean / power), power)

    def merge(self, other: Self, share: Array) -> Self:
        weights = jnp.stack([1 - share, share])
        return self.of(weights, jnp.stack([self.value, other.value]), self.power)
