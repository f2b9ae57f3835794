"""Sums over the rows of a device array that keep float32's digits, and leave shards in place."""

from functools import partial

import jax
import jax.numpy as jnp

from expfam_jax._core.arrays import HIGHEST, Array, Kind
from expfam_jax._core.compiling import compiled
from expfam_jax._core.devices import is_accelerated, mesh_of

_RUN = 64
_SHORT = 512


@compiled(static_argnums=0)
def contract(subscripts: str, a: jax.Array, b: jax.Array) -> jax.Array:
    """`einsum` with every digit, for a product with a vector.

    A CPU keeps every digit at DEFAULT. At HIGHEST, JAX 0.12 also keeps the order of the terms,
    which makes such a product up to twenty times as slow.
    """
    reordered = partial(jnp.einsum, subscripts, precision=jax.lax.Precision.DEFAULT)
    if b.dtype == jnp.float64:
        return reordered(a, b)
    exact = partial(jnp.einsum, subscripts, precision=HIGHEST)
    return jax.lax.platform_dependent(a, b, cpu=reordered, default=exact)


def pad_rows(*arrays: Kind) -> tuple[Kind | jax.Array, ...]:
    """Add rows of zeros up to a whole number of runs, once, to save `weighted_sum` its copies."""
    rows = len(arrays[0])
    if rows <= _SHORT or mesh_of(*arrays) is not None:  # that would shift rows between devices
        return arrays
    return tuple(jnp.pad(a, [(0, -rows % _RUN)] + [(0, 0)] * (a.ndim - 1)) for a in arrays)


def weighted_sum(weights: jax.Array, values: jax.Array) -> jax.Array:
    """Σᵢ weights[i]·values[i]. A plain product over a million float32 rows can be 1% off.

    Never pass a constant for `values`: under vmap, JAX 0.10 on CPU compiles that to garbage.
    """
    if is_accelerated() or mesh_of(weights, values) is not None:
        # XLA's tree of additions, which fuses with whatever computes the values.
        return jnp.sum(jnp.expand_dims(weights, range(1, values.ndim)) * values, axis=0)
    if len(weights) <= _SHORT:
        return contract("i,i...->...", weights, values)
    weights, values = pad_rows(weights, values)
    weights = weights.reshape(-1, _RUN)
    values = values.reshape(*weights.shape, *values.shape[1:])
    return contract("ri,ri...->r...", weights, values).sum(axis=0)


def heaviest_row(weights: jax.Array, values: jax.Array) -> jax.Array:
    """`values[argmax(weights)]`. Sharded rows are summed, since an index would gather them."""
    index = jnp.arange(len(weights))
    if len(weights) <= _SHORT:
        heaviest = jnp.argmax(weights)
    else:  # two plain reductions vectorise, and argmax does not
        heaviest = jnp.min(jnp.where(weights < weights.max(), len(index) - 1, index))
    if mesh_of(weights, values) is None:
        return values[heaviest]
    chosen = jnp.arange(len(values)) == heaviest
    return jnp.sum(jnp.where(jnp.expand_dims(chosen, range(1, values.ndim)), values, 0), axis=0)


def row_products(values: Array, vector: jax.Array) -> jax.Array:
    """values·vector, written so that its transpose, and so a gradient, sums as `weighted_sum`."""
    rows, columns = values.shape
    if vector.ndim == 1 and (is_accelerated() or mesh_of(values) is not None):
        return jnp.sum(values * vector, axis=1)
    if rows <= _SHORT or values.dtype == jnp.float64 or mesh_of(values) is not None:
        return contract("ik,k...->i...", values, vector)
    runs = pad_rows(values)[0].reshape(-(-rows // _RUN), _RUN, columns)
    copies = jnp.broadcast_to(vector, (len(runs), *vector.shape))
    products = contract("rik,rk...->ri...", runs, copies)
    return products.reshape(-1, *vector.shape[1:])[:rows]
