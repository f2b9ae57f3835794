"""Divergences from the Jensen gap of A, αA(η) + (1 − α)A(η′) − A(αη + (1 − α)η′).

Those three terms cancel. But with m the member at the mixed η, the gap is also
α KL(m ‖ p) + (1 − α) KL(m ‖ q), and as m minimises that sum, rounding m costs only second order.
Where p and q are so close that even this shows, A is a cubic between them, which the two KL
divergences of p and q determine.
"""

import functools
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import stop_gradient

from expfam_jax._core.arrays import as_float, is_traced, readable, require
from expfam_jax._core.compiling import compiled
from expfam_jax._core.errors import PrecisionWarning, nan_unless, warn
from expfam_jax._core.rounding import prefers_float64
from expfam_jax.families._base import POSITIVE, broadcast_batches, mix, same_values, trailing
from expfam_jax.families._base.batching import batch_leaves, broadcast_member, with_leaves
from expfam_jax.families._base.rows import over_rows
from expfam_jax.families._distribution import Distribution
from expfam_jax.families._divergences.kl import in_one_family, kl, require_same_values

# Rounding the mixed member is worth a warning when it may add this share to a gap above 0.1.
_NOISE_SHARE = 1e-2


@prefers_float64
def renyi(p: Distribution, q: Distribution, order: Any) -> Array:
    """The Rényi divergence log ∫ p^α q^(1 − α) / (α − 1) of order α, for members of one family.

    Order 1 is `kl`. Above 1 the result is inf where the integral diverges.

    Args:
        p: A member, or a batch.
        q: Another, with the same known parameters.
        order: Positive and finite. It broadcasts with both batches.

    Raises:
        TypeError: They are not members of the same family.
        ValueError: Their families differ in an array or a known parameter, `order` is out of range,
            or the dtype cannot hold the member at the mixed η. Under a transform these give NaN.
    """
    return _checked(p, q, order)


@prefers_float64
def bhattacharyya(p: Distribution, q: Distribution) -> Array:
    """The Bhattacharyya distance −log ∫ √(pq). The arguments are checked as by `renyi`."""
    return over_rows(_halved, (_checked(p, q, 0.5), 0))


@prefers_float64
def hellinger(p: Distribution, q: Distribution) -> Array:
    """The Hellinger distance √(1 − ∫ √(pq)), in [0, 1]. The arguments are checked as by `renyi`.

    It has a corner at p = q, where its gradient is taken to be zero.
    """
    return over_rows(_hellinger, (bhattacharyya(p, q), 0))


@prefers_float64
def jeffreys(p: Distribution, q: Distribution) -> Array:
    """KL(p ‖ q) + KL(q ‖ p). The arguments are checked as by `kl`."""
    return over_rows(_added, (kl(p, q), 0), (kl(q, p), 0))


def log_overlap(p: Distribution, q: Distribution) -> Array:
    """log ∫ √(pq) to an absolute accuracy, unchecked, for members of one dtype and batch shape."""

    def one(p: Distribution, q: Distribution) -> Array:
        p, q, mixed, _ = _around_mix(p, q, jnp.full(p.batch_shape, 0.5, p._dtype()))
        return -0.5 * (mixed._kl(p) + mixed._kl(q))

    return functools.reduce(operator.add, map(one, p._independent_parts(), q._independent_parts()))


class _Outcome(NamedTuple):
    value: Array
    same: Array
    computed: Array
    """False where valid arguments gave NaN."""
    accurate: Array


def _checked(p: Distribution, q: Distribution, order: Any) -> Array:
    p, q = in_one_family(p, q)
    order = as_float("order", order, p._dtype(*jax.tree.leaves(q)), advice=None)
    if not is_traced(order):
        require("order", POSITIVE.holds(np.asarray(order)), POSITIVE.must, order)
    orders = {"order": order.shape} if order.ndim else {}
    broadcast_batches(p=p.batch_shape, q=q.batch_shape, **orders)
    outcome = over_rows(_renyi, p, q, (order, 0), costly=True)
    require_same_values(outcome.same, p)
    wider = ", or use float64" if order.dtype == np.float32 else ""
    must = f"be computable in {order.dtype}, which has to hold the member at the mixed η"
    require("result", outcome.computed, must, cure=p._domain_cure or f"Rescale the members{wider}.")
    if not is_traced(outcome.accurate) and not readable(outcome.accurate).all():
        warn(
            f"The members are so concentrated that rounding them to {order.dtype} distorts "
            f"their divergence. Rescale or decorrelate them{wider}.",
            PrecisionWarning,
        )
    return outcome.value


_halved, _added = compiled(lambda a: a / 2), compiled(lambda a, b: a + b)


@compiled
def _hellinger(distance: Array) -> Array:
    apart = distance != 0
    return jnp.where(apart, jnp.sqrt(-jnp.expm1(-jnp.where(apart, distance, 1))), 0)


@compiled
def _renyi(p: Distribution, q: Distribution, order: Array) -> _Outcome:
    p, q = p._cast(order.dtype), q._cast(order.dtype)
    same = same_values(p._own_family(), q._own_family())
    valid = p._valid() & q._valid() & same & POSITIVE.holds(order)
    p, q = broadcast_member(p, valid.shape), broadcast_member(q, valid.shape)
    order = jnp.broadcast_to(order, valid.shape)
    pairs = zip(p._independent_parts(), q._independent_parts(), strict=True)
    values, accuracies = zip(*(_of_part(a, b, order) for a, b in pairs), strict=True)
    value = functools.reduce(operator.add, values)
    computed, accurate = ~jnp.isnan(value) | ~valid, jnp.all(jnp.stack(accuracies), axis=0)
    return _Outcome(
        nan_unless(valid, value),
        jnp.broadcast_to(same, valid.shape) if same.ndim else same,
        computed,
        accurate,
    )


def _of_part(p: Distribution, q: Distribution, order: Array) -> tuple[Array, Array]:
    """The Rényi divergence, and where rounding leaves it accurate."""
    one = order == 1
    rest = jnp.where(one, 1, 1 - order)
    a, b, mixed, outside = _around_mix(p, q, order)
    fixed = stop_gradient(mixed)
    to_p, to_q, noise = _kls((mixed, a), (mixed, b), (fixed, fixed._perturbed()))
    far = jnp.where(outside | (to_q == jnp.inf), jnp.inf, to_q + order / rest * to_p)

    # How far rounding may have moved that.
    noise = jnp.where(jnp.isfinite(noise), noise, 0)  # at the edge of the dtype or the domain
    noise, size = stop_gradient((noise, abs(order / rest) * to_p + to_q))
    error = noise * jnp.maximum(order, 1) ** 2 / abs(rest)
    if len({jax.tree.structure(member) for member in (a, b, mixed)}) > 1:
        # Between logits and probs, say, a KL divergence rounds both its members to one form.
        error += stop_gradient(jnp.sqrt(noise) * (jnp.sqrt(to_q) + order / abs(rest) * to_p**0.5))
    imprecise = one | ((error > jnp.finfo(order.dtype).eps * size) & (far < jnp.inf))

    p, q = (_frozen_unless(imprecise, member) for member in (p, q))
    forward, backward = _kls((p, q), (q, p))
    usable = imprecise & jnp.isfinite(forward + backward)
    cubic = order * mix(order, jnp.where(usable, forward, 0), jnp.where(usable, backward, 0))
    value = jnp.where(usable & (abs(cubic - far) <= 2 * error), cubic, far)

    # At order 1 the slope in the order is half that of KL(m ‖ q).
    drift = jnp.where(jnp.isfinite(to_q - forward), (to_q - forward) / 2, 0)
    value = jnp.where(one, forward + (drift - stop_gradient(drift)), value)
    inaccurate = ~one & (noise > _NOISE_SHARE * jnp.maximum(abs(rest) * far, 0.1))
    return jnp.where(value < 0, 0, value), ~inaccurate


def _around_mix(
    p: Distribution, q: Distribution, order: Array
) -> tuple[Distribution, Distribution, Distribution, Array]:
    """p, q, and what `_mixed` gives, with any location measured from that of the mixed member."""
    if p._located:
        ends = (_moved(member, _loc(p))._natural() for member in (p, q))
        eta = mix(jnp.minimum(order, 1)[..., None], *ends)
        step = _loc(p._from_natural(p._own_family(), eta))
        origin = stop_gradient(_loc(p) + jnp.where(jnp.isfinite(step), step, 0))
        p, q = _moved(p, origin), _moved(q, origin)
    return p, q, *p._mixed(q, order)


def _loc(member: Distribution) -> Array:
    return member._arguments()["loc"]


def _moved(member: Distribution, origin: Array) -> Distribution:
    return member._replace(loc=_loc(member) - origin)


def _frozen_unless(wanted: Array, member: Distribution) -> Distribution:
    """Keep the derivatives of a value that is not wanted, which may be NaN, from the member."""
    return member._map(lambda a: jnp.where(trailing(wanted, a.ndim), a, stop_gradient(a)))


def _kls(*pairs: tuple[Distribution, Distribution]) -> Sequence[Array]:
    """The KL divergence of each pair, compiled only once if the pairs have one structure."""
    if len({jax.tree.structure(pair) for pair in pairs}) > 1:
        return [p._kl(q) for p, q in pairs]
    p, q = (
        with_leaves(side[0], map(jnp.stack, zip(*map(batch_leaves, side), strict=True)))
        for side in zip(*pairs, strict=True)
    )
    return jnp.unstack(p._kl(q))
