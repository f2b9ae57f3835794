"""Sums over the rows of a device array that keep their digits in float32."""

import jax
import jax.numpy as jnp

from expfam_jax._core.arrays import HIGHEST

_RUN = 64
_SHORT = 512


def pad_rows(values: jax.Array) -> jax.Array:
    """Add rows of zeros up to a whole number of runs, once, to save `weighted_sum` its copies."""
    spare = -len(values) % _RUN if len(values) > _SHORT else 0
    return jnp.pad(values, [(0, spare)] + [(0, 0)] * (values.ndim - 1))


def weighted_sum(weights: jax.Array, values: jax.Array) -> jax.Array:
    """Σᵢ weights[i]·values[i]. A plain product over a million float32 rows can be 1% off.

    Never pass a constant for `values`: under vmap, JAX 0.10 on CPU compiles that to garbage.
    """
    if len(weights) <= _SHORT:
        return jnp.tensordot(weights, values, 1, precision=HIGHEST)
    weights, values = pad_rows(weights), pad_rows(values)
    weights = weights.reshape(-1, _RUN)
    values = values.reshape(*weights.shape, *values.shape[1:])
    return jnp.einsum("ri,ri...->r...", weights, values, precision=HIGHEST).sum(axis=0)
