"""The Bessel function I of order d/2 − 1, as it normalises exp(κ cos θ) on the sphere in ℝᵈ.

F(κ) = log E exp(κ cos θ) = log(Γ(d/2) (2/κ)^(d/2 − 1) I(κ)) for a uniform direction, and its
slope is the ratio R(κ) of I at the next order to I. With m = (d − 1)/2, c = m + 1 and
s = √(κ² + c²), Amos's bound κ/(m + s) matches R at both ends. What it leaves is small and smooth
in x = (c + 5)/(s + 5), which runs from 1 to 0. So one polynomial, fitted once for each dimension,
serves every κ ≥ 0, and there is no switch of formula.
"""

import decimal
import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.polynomial import Chebyshev, chebyshev
from numpy.polynomial import polynomial as monomial

from expfam_jax._special.functions import elementary
from expfam_jax._special.functions.differences import itakura_saito
from expfam_jax._special.functions.elementary import is_double, log1p, polynomial

_OFFSET = 5  # gives about the shortest polynomials in the worst dimension, which is 2

Coefficients = tuple[float, ...]


def log_sphere_area(d: int) -> float:
    return math.log(2) + d / 2 * math.log(math.pi) - math.lgamma(d / 2)


def log_scaled(d: int, kappa: Array) -> Array:
    """F(κ) − κ."""
    m, c, s, x = _variables(d, kappa)
    rest = (s - c) / (c + _OFFSET) * x * _series(_fits(d, is_double(s)).quotient, x)
    return rest - 2 * c * (kappa / (s + kappa + c)) - m * jnp.log(1 + (s - c) / d)


def entropy(d: int, kappa: Array) -> Array:
    """F(κ) − κ R(κ), the entropy less that of the uniform distribution."""
    m, c, s, x = _variables(d, kappa)
    rise = kappa * (kappa / (s + c))  # s − c
    rest = rise / (c + _OFFSET) * x * _series(_fits(d, is_double(s)).entropy, x)
    return rest - m * log1p(rise / d)


def ratio(d: int, kappa: Array) -> Array:
    """R(κ)."""
    s, x = _variables(d, kappa)[2:]
    return _ratios(d, kappa, s, _shortfall(d, s, x))[0]


def ratio_complement(d: int, kappa: Array) -> Array:
    """1 − R(κ)."""
    s, x = _variables(d, kappa)[2:]
    return _ratios(d, kappa, s, _shortfall(d, s, x))[1]


def ratio_per_kappa(d: int, kappa: Array) -> Array:
    """R(κ)/κ, which is 1/d at zero."""
    m, _, s, x = _variables(d, kappa)
    return 1 / (m + s) - _shortfall(d, s, x)


def ratio_slope(d: int, kappa: Array) -> Array:
    """R′(κ)."""
    return _curvatures(d, _variables(d, kappa)[2])[0]


def divergence(d: int, kappa: Array, other: Array, step: Array) -> tuple[Array, Array]:
    """F(other) − F(κ) − R(κ) step for step = other − κ, and R(κ).

    The chain rule for Bregman divergences takes a factor step² out of every term.
    """
    m, c, s, x = _variables(d, kappa)
    _, _, t, y = _variables(d, other)
    slope, bend = elementary.divided_differences(
        _fits(d, is_double(s)).remainder, 2 * x - 1, 2 * y - 1
    )

    i, j, inverse = x / (c + _OFFSET), y / (c + _OFFSET), 1 / (m + s)
    rise = step * ((kappa + other) / (s + t))  # t − s
    shortfall = 2 * slope * x * i / s
    products = (s * i) * (t * j) + (c * i) * (c * j) + (kappa * i) * (other * j)
    of_root = (inverse - shortfall) * (step * i) * (c * c * (step * j) / products)
    of_log = m * itakura_saito(m + t, m + s, rise)
    of_rest = (rise * i) * (rise * i * y) * (4 * bend * y + 2 * slope)
    return of_root + of_log + of_rest, _ratios(d, kappa, s, shortfall)[0]


def inverse_ratio(d: int, spread: Array) -> Array:
    """κ/R at the κ for which 1 − R² = spread, which is in (0, 1]. It needs no iteration."""
    m, c = (d - 1) / 2, (d + 1) / 2
    amos = (m + jnp.sqrt(m * m + d * spread)) / spread
    x = (c + _OFFSET) / (amos + (_OFFSET - m))
    # Clenshaw's rule: this series falls too slowly to be written in powers.
    first, *rest = _fits(d, is_double(spread)).inverse
    twice, last, before = 4 * x - 2, jnp.zeros_like(x), jnp.zeros_like(x)
    for coefficient in reversed(rest):
        last, before = twice * last + (coefficient - before), last
    return amos + (0.5 * twice * last + (first - before))


@jax.custom_jvp
def log_of_norm(eta: Array) -> Array:
    """F(‖η‖) for one vector, with derivatives that hold at zero and far from it."""
    d = len(eta)
    m, c, s, x = _vector_variables(eta)
    rise = jnp.sum(eta * (eta / (s + c)))
    rest = rise / (c + _OFFSET) * x * _series(_fits(d, is_double(s)).quotient, x)
    return rise - m * log1p(rise / d) + rest


@jax.custom_jvp
def _gradient(eta: Array) -> Array:
    m, _, s, x = _vector_variables(eta)
    return eta * (1 / (m + s) - _shortfall(len(eta), s, x))


def _hessian_product(tangent: Array, _: Array, eta: Array) -> Array:
    s = _vector_variables(eta)[2]
    along, across = _curvatures(len(eta), s)
    # ‖v‖² t − v (v·t), with the largest entry's two terms, which would cancel, left out.
    v, top = eta / s, jnp.arange(len(eta)) == jnp.argmax(abs(eta))

    def total(terms: Array) -> Array:
        return jnp.where(top, jnp.sum(jnp.where(top, 0, terms)), jnp.sum(terms))

    return along * tangent + across * (total(v * v) * tangent - v * total(v * tangent))


log_of_norm.defjvps(lambda tangent, _, eta: jnp.sum(tangent * _gradient(eta)))
_gradient.defjvps(_hessian_product)


def _variables(d: int, kappa: Array) -> tuple[float, float, Array, Array]:
    """m, c, s and x."""
    c = (d + 1) / 2
    huge = kappa > jnp.finfo(kappa.dtype).max ** 0.5 / 2
    s = jnp.where(huge, kappa, jnp.sqrt(jnp.where(huge, 0, kappa) ** 2 + c * c))
    return c - 1, c, s, (c + _OFFSET) / (s + _OFFSET)


def _vector_variables(eta: Array) -> tuple[float, float, Array, Array]:
    c = (len(eta) + 1) / 2
    large = jnp.finfo(eta.dtype).max ** 0.375
    unit = jnp.where(jnp.max(abs(eta)) > large, 2.0 ** round(1.6 * math.log2(large)), 1)
    s = unit * jnp.sqrt(jnp.sum((eta / unit) ** 2) + (c / unit) ** 2)
    return c - 1, c, s, (c + _OFFSET) / (s + _OFFSET)


def _shortfall(d: int, s: Array, x: Array) -> Array:
    """1/(m + s) − R/κ."""
    slope = _series(_derivative(_fits(d, is_double(s)).remainder), x)
    return slope * x * x / ((d + 1) / 2 + _OFFSET) / s


def _ratios(d: int, kappa: Array, s: Array, shortfall: Array) -> tuple[Array, Array]:
    """R and 1 − R. Where R is near one, only the complement has an accurate derivative."""
    m, c = (d - 1) / 2, (d + 1) / 2
    inverse = 1 / (m + s)
    complement = (m + c * c / (s + kappa)) * inverse + kappa * shortfall
    return jnp.where(kappa < 2 * c, kappa * (inverse - shortfall), 1 - complement), complement


def _curvatures(d: int, s: Array) -> tuple[Array, Array]:
    """R′, and (R/κ − R′) s²/κ², which is −s times the slope of R/κ in s."""
    m, c = (d - 1) / 2, (d + 1) / 2
    shortfall, slope = jax.jvp(lambda s: _shortfall(d, s, (c + _OFFSET) / (s + _OFFSET)), [s], [s])
    inverse = 1 / (m + s)
    along = (m + c * c / s) * inverse * inverse - shortfall - (1 - (c / s) ** 2) * slope
    return along, s * inverse * inverse + slope


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _series(coefficients: Coefficients, x: Array) -> Array:
    """A polynomial in 2x − 1. Its derivative rule keeps the graphs of higher derivatives small."""
    return polynomial(coefficients, 2 * x - 1)


@_series.defjvp
def _series_jvp(
    coefficients: Coefficients, primals: tuple[Array], tangents: tuple[Array]
) -> tuple[Array, Array]:
    slope = _series(_derivative(coefficients), *primals)
    return _series(coefficients, *primals), tangents[0] * slope


def _derivative(coefficients: Coefficients) -> Coefficients:
    return tuple(monomial.polyder(coefficients, scl=2).tolist())


class _Fits(NamedTuple):
    remainder: Coefficients  # P = F − (s − c) + m log((m + s)/d)
    quotient: Coefficients  # P/(1 − x)
    entropy: Coefficients  # (F − κR + m log((m + s)/d))/(1 − x)
    inverse: Coefficients  # κ/R less Amos's value for the same R, in the x of Amos's κ


@functools.cache
def _fits(d: int, double: bool) -> _Fits:
    def fit(x: np.ndarray, values: np.ndarray, tolerance: float) -> Chebyshev:
        series = Chebyshev.fit(x, values, 56, domain=[0, 1])
        series += Chebyshev.fit(x, values - series(x), 56, domain=[0, 1])  # the solver's rounding
        return series.trim(tolerance)

    nodes = (chebyshev.chebpts1(96) + 1) / 2
    slope, entropy, amos_x, inverse = np.array([_exact(d, node) for node in nodes]).T
    tolerance = 1e-14 if double else 1e-7
    remainder, whole = (fit(nodes, slope, cut).integ(lbnd=1) for cut in (4 * tolerance, 0))
    fall = Chebyshev([0.5, -0.5], domain=[0, 1])  # 1 − x
    fits = remainder, remainder // fall, fit(nodes, (whole // fall)(nodes) + entropy, tolerance)
    powers = [chebyshev.cheb2poly(series.coef) for series in fits]
    inverse = fit(amos_x, inverse, tolerance * d / 2).coef
    return _Fits(*(tuple(map(float, series)) for series in (*powers, inverse)))


def _exact(d: int, node: float) -> list[float]:
    """What `_fits` interpolates at one x, from Perron's continued fraction in 50 digits."""
    with decimal.localcontext(decimal.Context(prec=50)):
        x, m = decimal.Decimal(node), decimal.Decimal(d - 1) / 2
        c = m + 1
        s = (c + _OFFSET) / x - _OFFSET
        kappa, tail = (s * s - c * c).sqrt(), decimal.Decimal(0)
        for n in range(120, 0, -1):
            tail = (d + 2 * n - 1) * kappa / (d + n + 2 * kappa - tail)
        per_ratio = d + kappa - tail
        ratio = kappa / per_ratio
        spread = 1 - ratio * ratio
        amos = (m + (m * m + d * spread).sqrt()) / spread
        values = (
            (1 / (m + s) - 1 / per_ratio) * s * (c + _OFFSET) / (x * x),
            (s - c - kappa * ratio) / (1 - x),
            (c + _OFFSET) / (amos - m + _OFFSET),
            per_ratio - amos,
        )
        return [float(value) for value in values]
