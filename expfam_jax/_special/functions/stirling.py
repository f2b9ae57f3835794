"""R(x) = log Γ(x) − (x − ½) log x + x − ½ log 2π on x ≥ 1, as one polynomial for each derivative.

The asymptotic series would need ten steps of the recurrence, and logarithms for them. A polynomial
in u = 1/(x + ½) needs neither. Its coefficients are interpolated on first use, in fifty digits.
"""

import functools
import math
from decimal import Decimal, localcontext

from jax import Array

from expfam_jax._special.functions.elementary import divided_differences, is_double, polynomial

BERNOULLI = (1, 6), (-1, 30), (1, 42), (-1, 30), (5, 66), (-691, 2730), (7, 6), (-3617, 510)


def remainder_from_one(x: Array, order: int = 0) -> Array:
    """The derivative of R of this order."""
    u, terms = 1 / (x + 0.5), 18 + 2 * order if is_double(x) else 7 + order
    return u ** (order + 1) * polynomial(_interpolate(order, order + 1, terms), 3 * u - 1)


def remainder_divergence(x: Array, y: Array, step: Array) -> Array:
    """R(x) − R(y) − R′(y)·step for step = x − y, by divided differences, which do not cancel."""
    u, v = 1 / (x + 0.5), 1 / (y + 0.5)
    coefficients = _interpolate(0, 0, 23 if is_double(x) else 10)
    slope, bend = divided_differences(coefficients, 3 * v - 1, 3 * u - 1)
    return (step * v) * (step * u) * v * (9 * bend * u + 3 * slope)


@functools.cache
def _interpolate(order: int, power: int, terms: int) -> list[float]:
    """The derivative over uᵖᵒʷᵉʳ, in powers of z = 3u − 1, through Chebyshev's nodes."""
    with localcontext(prec=50):
        nodes = [Decimal(math.cos(math.pi * (j + 0.5) / terms)) for j in range(terms)]
        table = [
            _exact(3 / (z + 1) - Decimal("0.5"), order) * (3 / (z + 1)) ** power for z in nodes
        ]
        for level in range(1, terms):
            for j in reversed(range(level, terms)):
                table[j] = (table[j] - table[j - 1]) / (nodes[j] - nodes[j - level])
        powers: list[Decimal] = []
        for node, entry in zip(reversed(nodes), reversed(table), strict=True):
            powers = [
                a - node * b for a, b in zip([entry, *powers], [*powers, Decimal()], strict=True)
            ]
        return [float(c) for c in powers]


def _exact(x: Decimal, order: int) -> Decimal:
    """By the series at x + 40, and the recurrence."""

    def log(t: Decimal, n: int) -> Decimal:
        if n < 0:
            return t * t.ln() - t
        return t.ln() if n == 0 else (-1) ** (n - 1) * math.factorial(n - 1) / t**n

    def stirling(t: Decimal) -> Decimal:
        return log(t, order - 1) - log(t, order) / 2

    y, passed = x + 40, [x + j for j in range(40)]
    steps = (
        sum(log(t, order) for t in passed) if order else log(math.prod(passed, start=Decimal(1)), 0)
    )
    series = sum(
        Decimal(top * math.factorial(2 * n + order))
        / (bottom * math.factorial(2 * n + 2) * y ** (2 * n + 1 + order))
        for n, (top, bottom) in enumerate(BERNOULLI)
    )
    return (-1) ** order * series + stirling(y) - stirling(x) - steps
