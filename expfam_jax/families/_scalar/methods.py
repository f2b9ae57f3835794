"""The checks and the compiled work behind a member's `cdf`, `quantile` and their kin."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from expfam_jax._core.arrays import as_float, as_numbers, is_traced, readable, require
from expfam_jax._core.casts import spoil_if
from expfam_jax._core.compiling import compiled
from expfam_jax._core.errors import ConvergenceError, nan_unless
from expfam_jax._special import log1p, log_ratio
from expfam_jax.families._base import broadcast_batches
from expfam_jax.families._base.rows import over_rows


def tail(member: Any, x: Any, *, upper: bool, log: bool) -> Array:
    member, x = require_scalar(member), member._by_name(x)
    dtype, given = member._dtype(x), as_numbers("x", x)
    if not is_traced(given):
        require(
            "x",
            readable(given) == readable(given),
            "not be NaN",
            given,
            "Drop or fill such entries first.",
        )
    broadcast_batches(member=member.batch_shape, x=given.shape)
    points = as_float("x", x, dtype, advice=None), 0
    value = over_rows(lambda *given: _tail(*given, upper, log), member, points, costly=True)
    return spoil_if(member._check_cast("x", x, dtype), resolved(member, value))


def quantile(member: Any, p: Any, upper: bool) -> Array:
    member, p = require_scalar(member), member._by_name(p)
    given = as_numbers("p", p)
    if not is_traced(given):
        host = readable(given)
        require("p", (host >= 0) & (host <= 1), "lie in [0, 1]", host, "Divide percentages by 100.")
    broadcast_batches(member=member.batch_shape, p=given.shape)
    chances = as_float("p", p, member._dtype(p), advice=None), 0
    value = over_rows(lambda *given: _quantile(*given, bool(upper)), member, chances, costly=True)
    return resolved(member, value)


def require_scalar(member: Any) -> Any:
    """The member, once it knows whether it is discrete."""
    if not member._is_scalar():
        raise TypeError(
            f"This needs a distribution of one number, but a point of {type(member).__name__} has "
            "several. Use a marginal, or draw a sample."
        )
    return member._classified()


def resolved(member: Any, value: Array) -> Array:
    if not is_traced(value) and member._numerical and np.isnan(readable(value)).any():
        cure = (
            " Or check that A suits φ, h and `support`. For a narrow support or several narrow "
            "peaks, use `on_interval` with edges there."
        )
        raise ConvergenceError(
            "The quadrature failed: the tails are too heavy for this moment, which may be "
            "infinite, or the mass that it found is not one."
            + cure * getattr(member, "base", member)._user_defined
            + " Or use float64." * (value.dtype == np.float32)
        )
    return value


@compiled(static_argnums=(2, 3))
def _tail(member: Any, x: Array, upper: bool, log: bool) -> Array:
    member = member._cast(x.dtype)
    x = jnp.broadcast_to(x, jnp.broadcast_shapes(x.shape, member.batch_shape))
    value = member._tails().at(x)[upper]
    return nan_unless(member._valid() & (x == x), value if log else jnp.exp(value))


@compiled(static_argnums=2)
def _quantile(member: Any, p: Array, upper: bool) -> Array:
    member, eps = member._cast(p.dtype), jnp.finfo(p.dtype).eps
    p = jnp.broadcast_to(p, jnp.broadcast_shapes(p.shape, member.batch_shape))
    tails, valid = member._tails(), member._valid() & (p >= 0) & (p <= 1)
    inner = jnp.where((p > 0) & (p < 1), p, 0.5)
    own, other = log_ratio(inner, 1.0), log1p(-inner)
    if tails.discrete:  # so that the quantile of a rounded cdf(k) is k
        sign = 1 if upper else -1
        own += sign * 16 * eps * (1 - own)
        other -= sign * (16 * eps * (1 - other) + jnp.minimum(eps / (1 - inner), 0.5))
    own = jnp.where(p == 0, -np.inf, jnp.where(p == 1, 0, own))
    other = jnp.where(p == 1, -np.inf, jnp.where(p == 0, 0, other))
    return nan_unless(valid, tails.quantile(*((other, own) if upper else (own, other))))
