"""The logarithms of both tails of the beta and gamma distributions, with all their derivatives.

One continued fraction serves both, since a gamma tail is a limit of a beta tail. It takes a fixed
number of terms, so that it vectorises. That is too few near the mean of a large shape, where the
density is integrated instead. And where a small shape puts the near tail next to one, a series
keeps the digits of its logarithm, and so of the other tail.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from expfam_jax._special.functions.beta import dirichlet_log_density
from expfam_jax._special.functions.differences import product_difference
from expfam_jax._special.functions.elementary import alike, is_double, log1p, log_ratio, only_where
from expfam_jax._special.functions.exponents import exp_gap
from expfam_jax._special.functions.gamma import gamma_log_density, lgamma
from expfam_jax._special.functions.normal_tails import Pair, both_tails
from expfam_jax._special.quadrature import gauss

_SMALL, _LARGE, _CENTRAL, _REACH = 0.25, 100.0, 3.0, 12.0
# The near tail is taken up to this many counts past the mean, where the other converges sooner.
_PAST = 1.5
_UNROLLED = 8


class _Side(NamedTuple):
    """The tail I_x(a, b), in terms that have a limit as a or b grows without bound."""

    inverse: Array
    """1 / (a + 1)."""
    x: Array
    bx: Array
    gap: Array
    """a − (a + b) x."""


def gamma_tails(a: Array, rate: Any, x: Array) -> Pair:
    a, rate, x = alike(a, rate, x)
    lower = rate * x < a + _PAST
    return both_tails(_gamma_tail(a, rate, x), lower)


def beta_tails(a: Array, b: Array, x: Array, y: Array) -> Pair:
    """y is 1 − x. The smaller of the two is taken as exact."""
    a, b, x, y = alike(a, b, x, y)
    lower = (b + _PAST) * x < (a + _PAST) * y
    a, b, x, y = (jnp.where(lower, u, v) for u, v in ((a, b), (b, a), (x, y), (y, x)))
    return both_tails(_beta_tail(a, b, x, y), lower)


Function = Callable[..., Array]


def _slope(fn: Function, i: int) -> Function:
    def slope(*values: Array) -> Array:
        along = lambda v: fn(*values[:i], v, *values[i + 1 :])  # noqa: E731
        return jax.jvp(along, (values[i],), (jnp.ones_like(values[i]),))[1]

    return slope


def _elementwise(fn: Function, known: dict[int, Function]) -> Function:
    """Differentiate in forward mode only, which keeps no terms and no NaN of an unused branch.

    The slopes in some arguments are `known`, and cost the compiler less.
    """
    wrapped = jax.custom_jvp(jax.jit(fn))

    @functools.cache
    def partial(i: int) -> Function:
        return known.get(i) or _elementwise(
            _slope(fn, i), {j: _slope(f, i) for j, f in known.items()}
        )

    def rule(values: Any, tangents: Any) -> Pair:
        moved = [
            i
            for i, t in enumerate(tangents)
            if not isinstance(t, jax.custom_derivatives.SymbolicZero)
        ]
        return wrapped(*values), sum(
            (partial(i)(*values) * tangents[i] for i in moved), 0 * values[0]
        )

    wrapped.defjvp(rule, symbolic_zeros=True)
    return wrapped


def _near_gamma_tail(a: Array, rate: Array, x: Array) -> Array:
    y, gap = rate * x, product_difference(a, jnp.ones_like(a), rate, x)
    lower, front = y < a + _PAST, gamma_log_density(a, rate, x) + log_ratio(x, 1.0)
    side = _Side(
        lower / (a + 1),
        1 - lower.astype(a.dtype),
        jnp.where(lower, y, a),
        jnp.where(lower, gap, -gap),
    )
    value = front - log_ratio(_fraction(side) * jnp.where(lower, a / (a + 1), 1), 1.0)

    def small() -> Array:
        power = a * (jnp.log(rate) + jnp.log(x)) - _rise(jnp.ones_like(a), a)
        return power + _series(a, 0 * x, y)

    def central() -> Array:
        sign = jnp.where(lower, -1, 1)
        return front + _integral(lambda t: sign * gap * t - y * exp_gap(sign * t), a)

    value = only_where(lower & (a < _SMALL), small, value)
    value = only_where((a > _LARGE) & (abs(gap) < _CENTRAL * jnp.sqrt(a)), central, value)
    return jnp.where(y < jnp.inf, value, -jnp.inf)


def _near_beta_tail(a: Array, b: Array, x: Array, y: Array) -> Array:
    lost = lax.stop_gradient((1 - abs(jnp.maximum(x, y))) - jnp.minimum(x, y))
    lost_x, lost_y = jnp.where(x > y, lost, 0), jnp.where(x > y, 0, lost)
    gap = product_difference(a, y, b, x) + (a * lost_y - b * lost_x)
    front = dirichlet_log_density([a[None], b[None]], [x[None], y[None]], [lost_x, lost_y])
    front += log_ratio(x * y, 1.0)
    value = front - log_ratio(_fraction(_Side(1 / (a + 1), x, b * x, gap)) * (a / (a + 1)), 1.0)
    information = a * (b / (a + b))

    def small() -> Array:
        power = a * jnp.log(x) + _rise(b, a) - _rise(jnp.ones_like(a), a)
        return power + _series(a, x, b * x)

    def central() -> Array:
        def fall(t: Array) -> Array:
            return -gap * t - (a + b) * log1p(y * exp_gap(x * t) + x * exp_gap(-y * t))

        return front + _integral(fall, information)

    value = only_where(a < _SMALL, small, value)
    near = (information > _LARGE) & (abs(gap) < _CENTRAL * jnp.sqrt(information))
    return only_where(near, central, value)


def _gamma_hazard(a: Array, rate: Array, x: Array) -> Array:
    """The slope of the near tail's logarithm in log x."""
    size = jnp.exp(gamma_log_density(a, rate, x) + jnp.log(x) - _gamma_tail(a, rate, x))
    return jnp.where(rate * x < a + _PAST, size, -size)


def _beta_hazard(a: Array, b: Array, x: Array, y: Array) -> Array:
    density = dirichlet_log_density([a[None], b[None]], [x[None], y[None]], [0.0, 0.0])
    return jnp.exp(density - _beta_tail(a, b, x, y))


_gamma_tail = _elementwise(
    _near_gamma_tail,
    {1: lambda *v: _gamma_hazard(*v) / v[1], 2: lambda *v: _gamma_hazard(*v) / v[2]},
)
_beta_tail = _elementwise(_near_beta_tail, {2: _beta_hazard, 3: lambda *v: jnp.zeros_like(v[0])})


def _fraction(side: _Side) -> Array:
    """DiDonato and Morris's (1992), over a/(a + 1), from its last term back to its first."""
    inverse, x, bx, gap = side

    def terms(n: Any) -> Pair:
        """The nth denominator and numerator, where the latter still lacks the factor `share`."""
        before, after = (inverse / (1 + 2 * m * inverse) for m in (n - 1, n))
        share, left = 1 - n * before, n * (bx - n * x)
        below = n + left * before + (1 - (n + 1) * after) * (gap + 1 + n * (2 - x))
        return below, jnp.where(n == 1, 1, share) * (share * x + bx * before) * left

    def some(i: Array, rest: Array) -> Array:
        last = (count - i * _UNROLLED).astype(x.dtype)
        for back in range(_UNROLLED):
            below, above = terms(last - back)
            rest = above / (below + rest)
        return rest

    count = 56 if is_double(x) else 16
    return gap + 1 + lax.fori_loop(0, count // _UNROLLED, some, jnp.zeros_like(x))


def _rise(b: Array, a: Array) -> Array:
    """log Γ(b + a) − log Γ(b) for a small a, to relative accuracy, as an integral of digamma."""
    nodes, weights = gauss(5 if is_double(a) else 3, a.dtype, a.ndim)
    mean = jnp.tensordot(weights.ravel(), lgamma(b + 2 + a * nodes, 1), 1, precision="highest")
    return a * mean - log1p(a / b) - log1p(a / (b + 1))


def _series(a: Array, x: Array, bx: Array) -> Array:
    """log(1 + a Σ (1 − b)ₙ xⁿ / (n! (a + n)))."""

    def add(i: Array, rest: Array) -> Array:
        n = (count - i).astype(x.dtype)
        return (x - bx / n) * (1 / (a + n) + rest)

    count = 60 if is_double(x) else 28
    return log1p(a * lax.fori_loop(0, count, add, jnp.zeros_like(x)))


def _integral(log_ratio_at: Callable[[Array], Array], information: Array) -> Array:
    """The logarithm of ∫ exp over t > 0, for a function that falls as −information·t²/2."""
    width = _REACH * lax.rsqrt(lax.stop_gradient(information))

    def add(total: Array, node: Any) -> tuple[Array, None]:
        return total + node[1] * jnp.exp(log_ratio_at(width * node[0])), None

    return jnp.log(width * lax.scan(add, jnp.zeros_like(width), gauss(32, width.dtype).T)[0])
