"""Logistic and softmax functions whose values and derivatives survive a dominant logit."""

import jax
import jax.numpy as jnp
from jax import Array

from expfam_jax._core.xla import stored
from expfam_jax._special.functions.differences import exact_difference, expm1_gap
from expfam_jax._special.functions.elementary import (
    across,
    atanh_series,
    is_double,
    log1p,
    log1p_unit,
)

Pair = tuple[Array, Array]


@jax.custom_jvp
def sigmoid(x: Array) -> Array:
    return jax.nn.sigmoid(x)


sigmoid.defjvps(lambda t, y, x: t * (y * sigmoid(-x)))  # JAX's y (1 − y) is 0 once y rounds to 1


@jax.custom_jvp
def softplus(x: Array) -> Array:
    return jnp.where(x > 0, x, 0) + log1p_unit(jnp.exp(-abs(x)))


softplus.defjvps(lambda t, _, x: t * sigmoid(x))


@jax.custom_jvp
def quotient(x: Array, y: Array) -> Array:
    """x / y, with a derivative that does not square a tiny y."""
    return x / y


quotient.defjvps(lambda t, _, x, y: quotient(t, y), lambda t, r, x, y: -r * quotient(t, y))


def log_or_minus_inf(x: Array) -> Array:
    """log x for x ≥ 0, with a zero gradient at 0."""
    return jnp.where(x > 0, jnp.log(jnp.where(x > 0, x, 1)), -jnp.inf)


def x_log_x(x: Array) -> Array:
    return x * jnp.log(jnp.where(x > 0, x, 1))


@jax.custom_jvp
def logistic_entropy(x: Array) -> Array:
    """The entropy of one trial with log odds x."""
    odds = jnp.exp(-abs(x))
    return log1p_unit(odds) + abs(x) * odds / (1 + odds)


logistic_entropy.defjvps(lambda t, _, x: t * (-x * sigmoid(x) * sigmoid(-x)))


def logistic_kl(a: Array, b: Array, scale: Array | float = 1.0) -> Array:
    """`scale` times the KL divergence between trials with log odds a and b."""
    # Swapping the outcomes changes nothing, so let p be the rarer one.
    a, b = jnp.where(a > 0, -a, a), jnp.where(a > 0, -b, b)
    odds, other = jnp.exp(a), jnp.exp(jnp.where(b > 0, -b, b))
    q = 1 / (1 + odds)
    p, step = odds * q, b - a
    far = jnp.where(b > 0, b, 0) + log1p_unit((other - odds) * q) - p * step

    near = abs(step) < 0.5
    step = jnp.where(near, step, 0)
    gap = expm1_gap(step, half=True)
    close = gap - (step + gap) * _log_gap_share(p * (step + gap))
    return jnp.where(near, (scale * p) * close, scale * far)


def relative_entropy(p: Array, q: Array, step: Array, scale: Array | float = 1.0) -> Array:
    """`scale` times p log(p/q) − p + q, given step = q − p. Any of p, q and scale may be zero."""
    both = (p > 0) & (q > 0)
    log_ratio = jnp.log(quotient(jnp.where(both, p, 1), jnp.where(both, q, 1)))
    value = count_deviance(p, step, log_ratio, scale)
    return jnp.where((p > 0) & (q == 0) & (scale > 0), jnp.inf, value)


def count_deviance(x: Array, step: Array, log_ratio: Array, scale: Array | float = 1.0) -> Array:
    """`scale` times x log(x/y) − x + y for x ≥ 0, given step = y − x and a finite log(x/y)."""
    near = abs(step) < 0.3 * x
    share = _log_gap_share(quotient(jnp.where(near, step, 0), jnp.where(near, x, 1)))
    return jnp.where(near, (scale * step) * share, scale * (step + x * log_ratio))


def _log_gap_share(u: Array) -> Array:
    """1 − log(1 + u)/u for −0.3 ≤ u ≤ 0.4, from the series of 2 atanh(u / (2 + u))."""
    inverse = 1 / (2 + u)
    s = u * inverse
    return s * (1 - s * inverse * atanh_series(s, 10 if is_double(u) else 4, 1))


# The functions below work over the last axis, whose entries may be −inf. Their values need no
# argmax, which is slow. Their derivative rules use one, so that nothing cancels against its 1.


@jax.custom_jvp
def log_softmax(x: Array) -> Array:
    peak, rest = _peak_and_rest(x)
    return _below(peak, x) - log1p(rest)


@log_softmax.defjvp
def _log_softmax_jvp(primals: tuple[Array], tangents: tuple[Array]) -> Pair:
    value = log_softmax(*primals)
    return value, _centred(tangents[0], jnp.exp(value), largest(*primals))


@jax.custom_jvp
def log_softmax_at(x: Array, labels: Array) -> Array:
    """`entries(log_softmax(x), labels)`, without the other classes' logarithms."""
    peak, rest = _peak_and_rest(x)
    # A gather would keep the loop that it is fused with from vectorising.
    return _below(peak, stored(entries(x, labels))) - log1p(rest)


@log_softmax_at.defjvp
def _log_softmax_at_jvp(primals: Pair, tangents: Pair) -> Pair:
    value, slope = _log_softmax_jvp(primals[:1], tangents[:1])
    return entries(value, primals[1]), entries(slope, primals[1])


@jax.custom_jvp
def logsumexp(x: Array) -> Array:
    peak, rest = _peak_and_rest(x)
    return (peak + log1p(rest))[..., 0]


logsumexp.defjvps(lambda t, _, x: jnp.sum(t * jnp.exp(log_softmax(x)), axis=-1))


@jax.custom_jvp
def softmax_entropy(x: Array) -> Array:
    peak, rest = _peak_and_rest(x)
    tilt = across(jnp.add, x, lambda x: jnp.exp(_below(peak, x)) * finite_part(_below(peak, x)))
    return (log1p(rest) - tilt / (1 + rest))[..., 0]


@softmax_entropy.defjvp
def _softmax_entropy_jvp(primals: tuple[Array], tangents: tuple[Array]) -> Pair:
    (x,), top = primals, largest(*primals)
    p = jnp.exp(log_softmax(x))
    slope = -p * _centred(finite_part(x - pick(top, x)), p, top)
    return softmax_entropy(x), jnp.sum(slope * tangents[0], axis=-1)


@jax.custom_jvp
def softmax_kl(x: Array, y: Array) -> Array:
    """KL(softmax x ‖ softmax y) = log(1 + Σ p (exp u − 1 − u)), u the centred change in logits."""
    # Unless it is stored, what belongs to a member is computed again for each of its classes.
    x, x_lost = exact_difference(x, stored(across(jnp.maximum, x)))
    y, y_lost = exact_difference(y, stored(across(jnp.maximum, y)))
    in_p, in_q = x > -jnp.inf, y > -jnp.inf
    weights = jnp.exp(x)
    change = jnp.where(in_p & in_q, (y - x) + (y_lost - x_lost), 0)
    inverse = 1 / total(weights)
    mean = total(weights * change) * inverse

    # p exp(u) = exp(y) exp(−mean) / Σ exp(x). Where that could overflow, nothing cancels.
    factor = jnp.where(mean > -20, jnp.exp(-mean) * inverse, inverse)
    inverse, mean, factor = stored((inverse, mean, factor))
    p, u, near, tilted = weights * inverse, change - mean, mean > -20, jnp.exp(y) * factor
    terms = jnp.where(in_p & (abs(u) < 0.5), p * expm1_gap(u, half=True), tilted - p * (1 + u))
    terms = total(jnp.where(in_p & ~in_q, jnp.inf, jnp.where(near, terms, tilted)))
    return jnp.where(near, log1p(terms), jnp.log(terms) - mean)[..., 0]


@softmax_kl.defjvp
def _softmax_kl_jvp(primals: Pair, tangents: Pair) -> Pair:
    value = softmax_kl(*primals)
    x, y = jnp.broadcast_arrays(*primals)
    p, q = jnp.exp(log_softmax(x)), jnp.exp(log_softmax(y))
    both, top = (x > -jnp.inf) & (y > -jnp.inf), largest(x)
    moved, lost = exact_difference(jnp.where(both, y, 0), jnp.where(both, x, 0))
    u = _centred((moved - pick(top, moved)) + (lost - pick(top, lost)), p, top)
    log_ratio = u - value[..., None]
    small = both & (abs(log_ratio) < 1)
    gain = jnp.where(small, p * jnp.expm1(jnp.where(small, log_ratio, 0)), q - p)
    return value, jnp.sum(gain * tangents[1] - p * u * tangents[0], axis=-1)


def largest(x: Array) -> Array:
    """A mask of the first largest entry."""
    return jnp.arange(x.shape[-1]) == jnp.argmax(x, axis=-1, keepdims=True)


def pick(mask: Array, x: Array) -> Array:
    """The entry that `mask` marks, with its axis kept."""
    return total(jnp.where(mask, x, 0))


def entries(x: Array, labels: Array) -> Array:
    return jnp.take_along_axis(x, labels, axis=-1, mode="clip")


def total(x: Array) -> Array:
    return across(jnp.add, x)


def _peak_and_rest(x: Array) -> Pair:
    """The maximum, and Σ exp(x − maximum) − 1."""
    peak = across(jnp.maximum, x)
    others = across(jnp.add, x, lambda x: jnp.where(x >= peak, 0, jnp.exp(x - peak)))
    return peak, others + (across(jnp.add, x, lambda x: (x >= peak).astype(x.dtype)) - 1)


def _below(peak: Array, x: Array) -> Array:
    return jnp.where(x >= peak, 0, x - peak)


def _centred(values: Array, p: Array, top: Array) -> Array:
    """values − Σ p values."""
    values = jnp.where(top, 0, values - pick(top, values))
    return values - total(p * values)


def finite_part(x: Array) -> Array:
    """Zero in place of −inf, for a logarithm that is about to be multiplied by zero."""
    return jnp.where(x == -jnp.inf, 0, x)
