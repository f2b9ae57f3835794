"""Logarithms of a ratio and near one, and polynomials and short sums that fuse.

The logarithms are e log 2 + 2 atanh s, with s = (x − y 2ᵉ) / (x + y 2ᵉ) at most 0.2 in size.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from expfam_jax._core.compiling import compiled
from expfam_jax._core.xla import reinterpret


def is_double(x: Array) -> bool:
    return x.dtype.itemsize == 8


def polynomial(coefficients: Sequence[float], x: Array) -> Array:
    """Σ coefficients[i] xⁱ, unrolled so that it fuses with its neighbours."""
    total = jnp.full_like(x, coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = total * x + coefficient
    return total


def atanh_series(s: Array, terms: int, skip: int = 0) -> Array:
    """2 atanh s = Σ 2s²ⁿ⁺¹/(2n + 1) from n = `skip` on, divided by its lowest power of s."""
    return polynomial([2 / (2 * n + 1) for n in range(skip, skip + terms)], s * s)


def divided_differences(coefficients: Sequence[float], x: Array, y: Array) -> tuple[Array, Array]:
    """A polynomial's slope at x and its divided difference at (x, x, y), by Horner's rule."""
    *lower, top = coefficients
    value, slope, bend = jnp.full_like(x, top), jnp.zeros_like(x), jnp.zeros_like(x * y)
    for coefficient in reversed(lower):
        value, slope, bend = value * x + coefficient, slope * x + value, bend * y + slope
    return slope, bend


def sum_rows(x: Array) -> Array:
    """Over the first axis. Fused into a short reduction, what feeds it would not vectorise."""
    if len(x) == 1 or len(x) > 64:
        return jnp.sum(x, axis=0)
    return jax.lax.scan(lambda total, row: (total + row, None), jnp.zeros_like(x[0]), x)[0]


def across(op: Any, x: Array, term: Callable[[Array], Array] = lambda x: x) -> Array:
    """Reduce the last axis of the elementwise `term(x)` by a ufunc such as `jnp.add`, and keep it.

    Written out, a short reduction fuses with its neighbours, and vectorises over the members. Under
    JAX 0.10 that makes a KL divergence twice as slow.
    """
    if x.ndim == 1 or not 0 < x.shape[-1] <= 16 or jax.__version_info__ < (0, 11):
        return op.reduce(term(x), axis=-1, keepdims=True)
    return functools.reduce(op, map(term, jnp.split(x, x.shape[-1], axis=-1)))


def only_where(wanted: Array, fn: Callable[[], Any], otherwise: Any) -> Any:
    """`jnp.where` over trees, which skips `fn` if no entry wants it, under `jax.vmap` too."""

    def chosen() -> Any:
        return jax.tree.map(lambda a, b: jnp.where(wanted, a, b), fn(), otherwise)

    return jax.lax.cond(_any(wanted), chosen, lambda: otherwise)


_any = jax.custom_batching.custom_vmap(lambda mask: jnp.any(mask))
_any.def_vmap(lambda size, batched, mask: (_any(mask), False))


def exponent_of(bits: Array) -> Array:
    """The signed integer above a float's mantissa. AVX2 can shift and convert only 32 bits so."""
    if not is_double(bits):
        return bits >> 23
    return jax.lax.shift_right_logical(bits, np.int64(32)).astype(np.int32) >> 20


class Ratio(NamedTuple):
    """log(x/y) = `value`, which is 2s + `tail` where x and y are `near`."""

    value: Array
    near: Array
    s: Array
    tail: Array


def split_ratio(x: Array, y: Array, step: Array | None = None, *, valid: bool = False) -> Ratio:
    """`step` is x − y, if the caller knows it better. Not for differentiation.

    `valid` promises positive normal numbers, as a member's arguments are, and saves the tests.
    """
    x, y = jnp.broadcast_arrays(x, y)
    limits = np.finfo(x.dtype)
    integer = np.int64 if is_double(x) else np.int32
    high, low = (reinterpret(v, integer) for v in (x, y))
    # The bits of a float are nearly its logarithm, so their difference rounds to e.
    moved = (high - low + (1 << limits.nmant - 1)) & -(1 << limits.nmant)
    to_one = (high & -(1 << limits.nmant)) - np.ones((), x.dtype).view(integer)
    a, b = (jax.lax.bitcast_convert_type(v - to_one, x.dtype) for v in (high, low + moved))
    e = exponent_of(moved).astype(x.dtype)
    near = e == 0
    if step is None:
        s = (a - b) / (a + b)
    else:
        s = jnp.where(near, 0.5 * step, a - b) / jnp.where(near, 0.5 * x + 0.5 * y, a + b)
    tail = s * (s * s) * atanh_series(s, 11 if is_double(x) else 5, 1)
    value = e * math.log(2) + (2 * s + tail)
    if valid:
        return Ratio(value, near, s, tail)
    regular = (x >= limits.tiny) & (x <= limits.max) & (y >= limits.tiny) & (y <= limits.max)
    extreme = jnp.where((x < 0) | (y < 0), np.nan, (x - y) * np.inf)
    return Ratio(jnp.where(regular, value, extreme), near & regular, s, tail)


@jax.custom_jvp
@compiled
def _log_ratio(x: Array, y: Array) -> Array:
    return split_ratio(x, y).value


_log_ratio.defjvps(lambda t, _, x, y: t / x, lambda t, _, x, y: -t / y)


def log_ratio(x: Array, y: Array | float) -> Array:
    """log(x / y) for positive x and y, also where the ratio is near one or out of range."""
    return _log_ratio(*alike(x, y))


def log_sum(x: Array, small: Array) -> Array:
    """log(x + small), where x is 1 or `small` is 0. Not for differentiation."""
    return split_ratio(x + small, jnp.ones_like(x), (x - 1) + small).value


@jax.custom_jvp
@compiled
def _log1p(x: Array) -> Array:
    return split_ratio(1 + x, jnp.ones_like(x), x).value


_log1p.defjvps(lambda t, _, x: t / (1 + x))


def log1p(x: Array) -> Array:
    """In float64, that of JAX 0.10 is a hundred roundings off near −0.41."""
    return _log1p(*alike(x))


@jax.custom_jvp
def log1p_unit(x: Array) -> Array:
    """log(1 + x) for −1/2 ≤ x ≤ 1, where e is −1, 0 or 1, and so needs no look at the bits."""
    above, below = x > math.sqrt(2) - 1, x < math.sqrt(0.5) - 1
    shift = jnp.where(above, -1, jnp.where(below, 0.5, jnp.zeros_like(x)))  # 1 − 2ᵉ
    s = (x + shift) / (x + (2 - shift))
    whole = jnp.where(above, math.log(2), jnp.where(below, -math.log(2), jnp.zeros_like(x)))
    return whole + s * atanh_series(s, 10 if is_double(x) else 5)


log1p_unit.defjvps(lambda t, _, x: t / (1 + x))


def alike(*values: Array | float) -> list[Array]:
    """Broadcast, in one floating dtype."""
    dtype = jnp.result_type(*values, float)
    return list(jnp.broadcast_arrays(*(jnp.asarray(value, dtype) for value in values)))
