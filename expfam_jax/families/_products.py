"""Products, quotients and powers of members, which are sums of their natural parameters."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from expfam_jax._core.arrays import as_float, dot, is_traced, require, require_finite
from expfam_jax._core.compiling import compiled
from expfam_jax._core.errors import nan_unless
from expfam_jax._core.rounding import prefers_float64
from expfam_jax.families._base import broadcast_batches, same_values, spoil_unless
from expfam_jax.families._base.batching import broadcast_member
from expfam_jax.families._base.rows import over_rows
from expfam_jax.families._catalogue.binomial import Bernoulli
from expfam_jax.families._catalogue.conway_maxwell_poisson import ConwayMaxwellPoisson
from expfam_jax.families._catalogue.generalized_inverse_gaussian import GeneralizedInverseGaussian
from expfam_jax.families._catalogue.inverse_gaussian import InverseGaussian
from expfam_jax.families._catalogue.multinomial import Categorical
from expfam_jax.families._catalogue.poisson import Poisson
from expfam_jax.families._custom.product import Product
from expfam_jax.families._distribution import Distribution, require_member
from expfam_jax.families._divergences.kl import in_one_family, require_same_values
from expfam_jax.families._family import NaturalMember
from expfam_jax.families._scalar.panels import magnitudes

Scaled = tuple[Distribution, Array]
# Logits must be finite, and at these the other outcome's chance underflows.
_SURE = 1e30


@prefers_float64
def multiply(p: Distribution, q: Distribution) -> Scaled:
    """The member r and the number c for which p(x) q(x) = exp(c) r(x). Batches broadcast.

    r is stored as p is, by `probs` or `scale_tril` say, so it can be the carry of a loop.
    Poisson members give a `ConwayMaxwellPoisson`, inverse Gaussian ones a
    `GeneralizedInverseGaussian`, and chi-square ones a `Gamma`.

    Raises:
        TypeError: They are not of one family, or no family here holds the product.
        ValueError: The product has no finite integral. Under a transform the result is NaN.
    """
    return _combined("p * q", in_one_family(_closed("p", p), _closed("q", q)), (1.0, 1.0))


@prefers_float64
def divide(p: Distribution, q: Distribution) -> Scaled:
    """The member r and the number c for which p(x) / q(x) = exp(c) r(x). See `multiply`."""
    return _combined("p / q", in_one_family(_closed("p", p), _closed("q", q)), (1.0, -1.0))


@prefers_float64
def power(p: Distribution, exponent: Any) -> Scaled:
    """The member r and the number c for which p(x)^exponent = exp(c) r(x). See `multiply`."""
    p = _closed("p", p)
    exponent = as_float("exponent", exponent, p._dtype(exponent), advice=None)
    require_finite("exponent", exponent)
    return _combined("p ** exponent", (p,), (exponent,))


def _closed(name: str, member: Distribution) -> Distribution:
    """The same distribution in a family whose log h is linear in φ, if there is one."""
    require_member(name, member)
    wider: Any = member
    if isinstance(member, Product):
        wider = member._replace(members=tuple(_closed(name, part) for part in member.members))
    elif isinstance(member, Poisson):
        wider = ConwayMaxwellPoisson._unchecked(rate=member.rate, decay=jnp.ones_like(member.rate))
    elif isinstance(member, InverseGaussian):
        shape = member.concentration
        wider = GeneralizedInverseGaussian._unchecked(
            p=0 * shape - 0.5, a=shape / member.loc**2, b=shape
        )
    elif member._base_slopes() is None:
        wider = member._generalised() or member
    return wider._named(member._labels)


def _combined(what: str, members: Sequence[Distribution], exponents: Sequence[Any]) -> Scaled:
    first, last = members[0], members[-1]
    broadcast_batches(p=first.batch_shape, q=last.batch_shape, exponent=np.shape(exponents[0]))
    core = functools.partial(_combine, exponents=exponents, slopes=_slopes(first))
    if np.ndim(exponents[0]):
        found = core(members)
    else:
        found = over_rows(lambda *padded: core(padded), *members)
    member, log_normaliser, same, valid, fallback = found
    if fallback and not is_traced(found) and not np.all(np.asarray(fallback[1])):
        member = fallback[0]
    require_same_values(same, first)
    cause = "Usually its integral is infinite, as for a wide normal divided by a narrow one."
    require(what, valid, "be a multiple of a member of the family", cure=cause)
    return member._attach(first._own_family())._named(first._labels or last._labels), log_normaliser


def _slopes(member: Distribution) -> Any:
    if isinstance(member, Product):
        return [_slopes(part) for part in member.members]
    slopes = member._base_slopes()
    if slopes is None and isinstance(member, NaturalMember) and member._is_scalar():
        slopes = _fitted_slopes(member)
    if slopes is None:
        raise TypeError(
            f"A product, quotient or power of members of {member.family} is not in that family, "
            "since its log h is not linear in φ. Use a family that has log h as an entry of φ, "
            "such as one from `on_points` or `on_interval`."
        )
    return np.asarray(slopes, float)


def _fitted_slopes(member: NaturalMember) -> np.ndarray | None:
    """Of a user's log h on φ, if that regression is exact at many points of the support."""
    family, dtype = member._family, member._dtype()
    if is_traced(family):
        raise TypeError(
            "The family's arrays are traced. Close over the family, or drop `log_base`."
        )
    sizes = np.append(magnitudes(dtype)[12:-12, None] * np.linspace(1, 2, 9)[:-1], np.arange(64))
    x = np.append(sizes, -sizes).astype(dtype)
    with jax.core.eval_context():
        x = x[np.asarray(family._over(lambda f, x: f._in_support(x, dtype), (jnp.asarray(x), 0)))]
        phi, log_h = (np.asarray(a, float) for a in family._terms(jnp.asarray(x), dtype, 0))
    rows = np.column_stack([phi, np.ones(len(x)), log_h])
    rows /= abs(rows).max(axis=1, keepdims=True)
    slopes, noise = np.linalg.lstsq(rows[:, :-1], rows[:, -1])[0], 1000 * np.finfo(dtype).eps
    exact = len(x) > 2 * len(slopes) and abs(rows[:, :-1] @ slopes - rows[:, -1]).max() < noise
    halves = np.round(2 * slopes) / 2
    return np.where(abs(slopes - halves) < noise, halves, slopes)[:-1] if exact else None


@compiled
def _combine(members: Sequence[Any], exponents: Sequence[Any], slopes: Any) -> Any:
    dtype = members[0]._dtype(*jax.tree.leaves(members), *exponents)
    batch = np.broadcast_shapes(*(m.batch_shape for m in members), *map(np.shape, exponents))
    members = [broadcast_member(m._cast(dtype), batch) for m in members]
    exponents = [jnp.broadcast_to(jnp.asarray(t, dtype), batch) for t in exponents]
    same = same_values(members[0]._own_family(), members[-1]._own_family())
    member, value = _unchecked(members, exponents, slopes)
    valid = (
        member._valid() & members[0]._valid() & members[-1]._valid() & same & jnp.isfinite(value)
    )
    member = member._map(lambda a: spoil_unless(valid, a))
    kept, held = _in_form_of(members[0], member)
    return (
        kept._attach(None),
        nan_unless(valid, value),
        jnp.broadcast_to(same, batch) if same.ndim else same,
        valid,
        None if held is None else (member._attach(None), held),
    )


def _in_form_of(first: Any, member: Any) -> tuple[Any, Array | None]:
    """Stored as `first` is, which the carry of a loop needs. And where `probs` keep its digits."""
    if isinstance(first, Product):
        parts, flags = zip(*map(_in_form_of, first.members, member.members), strict=True)
        held = [flag for flag in flags if flag is not None]
        return member._replace(members=parts), jnp.stack(held).all(axis=0) if held else None
    form = first._kept_form()
    kept = member._in_form(form) if form else member
    if form != "probs":
        return kept, None
    if isinstance(member, Bernoulli):  # an outcome that was ruled out has lost nothing
        sure = abs(member.logits) >= _SURE
        kept = kept._replace(_probs=jnp.where(sure, member.probs, kept.probs))
    ours, theirs = (getattr(each, "base", each).logits for each in (member, kept))
    close = (abs(ours - theirs) < jnp.finfo(ours.dtype).eps ** 0.65) | (abs(ours) >= _SURE)
    return kept, close.reshape(*member.batch_shape, -1).all(axis=-1)


def _unchecked(members: Sequence[Any], exponents: Sequence[Array], slopes: Any) -> Scaled:
    first, pairs = members[0], list(zip(exponents, members, strict=True))
    if isinstance(first, Product):
        groups = zip(*(m.members for m in members), slopes, strict=True)
        parts = [_unchecked(group[:-1], exponents, group[-1]) for group in groups]
        return first._replace(members=tuple(m for m, _ in parts)), sum(c for _, c in parts)  # type: ignore[return-value]
    if isinstance(first, Bernoulli | Categorical):
        return _of_classes(pairs)
    family = first._own_family()
    eta = sum(t[..., None] * m._natural() for t, m in pairs)
    eta += jnp.expand_dims(sum(exponents) - 1, -1) * jnp.asarray(slopes, first._dtype())
    inside = family._over(lambda f, eta: f._in_domain(eta), (eta, 1))
    member = first._from_natural(family, jnp.where(inside[..., None], eta, first._natural()))
    # The densities at any one point give the constant, and keep the digits that A would lose.
    if isinstance(first, NaturalMember):
        return member, nan_unless(inside, _by_partitions(member, pairs, slopes))
    x = (
        jax.lax.stop_gradient(member)
        ._sample(jax.random.key(0), first.batch_shape)
        .astype(eta.dtype)
    )
    value = sum(t * m._log_prob(x, inside) for t, m in pairs) - member._log_prob(x, inside)
    return member, nan_unless(inside, value)


def _by_partitions(member: NaturalMember, pairs: Sequence[Any], slopes: Any) -> Array:
    """A user's family may be unable to draw."""
    family, dtype = member._family, member._dtype()
    x: Any = jnp.zeros(family._event_shape or (), dtype)
    if np.ndim(slopes):
        x = np.append(magnitudes(dtype)[12:-12], -magnitudes(dtype)[12:-12])
        supported = family._over(lambda f, x: f._in_support(x, dtype), (jnp.asarray(x), 0))
        x = jnp.asarray(x)[jnp.argmin(jnp.where(supported, abs(np.log(abs(x))), np.inf))]
    constant = family._log_h(x, dtype) - (
        dot(family._phi(x, dtype), slopes) if np.ndim(slopes) else 0
    )

    def partition(each: Any) -> Array:
        return family._over(lambda f, eta: f._a(eta), (each._natural(), 1)) - constant

    return partition(member) - sum(t * partition(m) for t, m in pairs)


def _of_classes(pairs: Sequence[Any]) -> Scaled:
    """A class that is ruled out has no η. It stays ruled out, even in 0 / 0."""
    first = pairs[0][1]
    two = isinstance(first, Bernoulli)
    logs = [
        jnp.stack(m._log_chances()[::-1], -1) if two else jax.nn.log_softmax(m.logits)
        for _, m in pairs
    ]
    possible = logs[0] > -np.inf
    total = sum(
        t[..., None] * jnp.where(possible, own, 0) for (t, _), own in zip(pairs, logs, strict=True)
    )
    total = jnp.where(possible, total, -np.inf)
    value = jax.nn.logsumexp(total, axis=-1)
    if not two:
        return first._from_logits(total - value[..., None]), value
    return first._from_logits(jnp.clip(total[..., 1] - total[..., 0], -_SURE, _SURE)), value
