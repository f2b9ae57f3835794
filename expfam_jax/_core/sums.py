"""Sums over the rows of a device array that keep their digits in float32."""

import jax
import jax.numpy as jnp

from expfam_jax._core.arrays import HIGHEST

RUN = 64
"""Rows are summed in runs of this many. Pad to a multiple beforehand to save a copy per sum."""


def pad_rows(values: jax.Array) -> jax.Array:
    """Add rows of zeros, up to a whole number of runs."""
    spare = -len(values) % RUN if len(values) > RUN else 0
    return jnp.pad(values, [(0, spare)] + [(0, 0)] * (values.ndim - 1))


def weighted_sum(weights: jax.Array, values: jax.Array) -> jax.Array:
    """Σᵢ weights[i]·values[i]. A plain product over a million float32 rows can be 1% off."""
    weights, values = pad_rows(weights), pad_rows(values)
    runs = (-1, min(RUN, len(weights)))
    weights = weights.reshape(runs)
    values = values.reshape(*weights.shape, *values.shape[1:])
    return jnp.einsum("ri,ri...->r...", weights, values, precision=HIGHEST).sum(axis=0)
