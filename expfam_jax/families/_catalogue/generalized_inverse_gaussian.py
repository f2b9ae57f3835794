"""The generalised inverse Gaussian family, whose A is a trapezoid rule in log x."""

from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from expfam_jax._core.arrays import is_traced, readable, require
from expfam_jax._core.errors import nan_unless
from expfam_jax._special import log_ratio, samplers
from expfam_jax._special.functions.exponents import exp_gap
from expfam_jax._special.samplers.rejection import first_accepted
from expfam_jax.families._base.batching import trailing
from expfam_jax.families._catalogue import POSITIVE, REAL, Distribution, Family, Shape
from expfam_jax.families._scalar import charts, numerical

_NODES, _DROP, _LEAST = 320, 45.0, 1e-20


class GeneralizedInverseGaussian(Distribution):
    """The distribution on x > 0 with density proportional to x^(p − 1) exp(−(a x + b/x)/2).

    η = (p, −a/2, −b/2), φ = (log x, x, 1/x), h = 1/x and A = log(2 Kₚ(√(ab))) + (p/2) log(b/a). The
    product ab must be at least 1e-20; its limits are `Gamma` and `InverseGamma`. SciPy's
    `geninvgauss` takes p, √(ab) and the scale √(b/a).
    """

    p: Array
    a: Array
    b: Array
    _constraints: ClassVar = {"p": REAL, "a": POSITIVE, "b": POSITIVE}
    _multiples: ClassVar = {"p": 1, "a": -0.5, "b": -0.5}
    _numerical: ClassVar = True
    _exact_domain: ClassVar = False
    _domain_cure: ClassVar = (
        "The best fit may be a limit of the family: try Gamma and InverseGamma."
    )

    def __init__(self, p: Any, a: Any, b: Any) -> None:
        self._assign(p=p, a=a, b=b)
        if not is_traced(self):
            product = readable(self.a).astype(float) * readable(self.b)
            require(
                "a * b",
                product >= _LEAST,
                f"be at least {_LEAST}",
                product,
                "Use Gamma or InverseGamma.",
            )

    @classmethod
    def _spreads(cls, **given: Any) -> dict[str, Any]:
        sharpness = (1 + abs(given["p"]) + (given["a"] * given["b"]) ** 0.5) ** 0.5
        return {"p": sharpness, "a": given["a"] / sharpness, "b": given["b"] / sharpness}

    @classmethod
    def _shared_family(cls) -> Family:
        return Family._of(
            log_partition=lambda eta: _Nodes(eta[0], -2 * eta[1], -2 * eta[2]).log_partition(),
            statistic=lambda x: jnp.stack([jnp.log(x), x, 1 / x]),
            init=[0.0, -0.5, -0.5],
            log_base=lambda x: -jnp.log(x),
            support=lambda x: x > 0,
            domain=lambda eta: (eta[1] < 0) & (4 * eta[1] * eta[2] >= _LEAST),
        )

    def _nodes(self) -> "_Nodes":
        return _Nodes(self.p, self.a, self.b)

    def _mean(self) -> Array:
        nodes = self._nodes()
        return nodes.peak * nodes.mean(jnp.exp(nodes.u))

    def _variance(self) -> Array:
        nodes = self._nodes()
        steps = jnp.expm1(nodes.u)
        return nodes.peak**2 * nodes.mean((steps - nodes.mean(steps)) ** 2)

    def _likeliest(self) -> Array:
        return _peak(self.p - 1, self.a, self.b)

    def _landmarks(self) -> Any:
        return [self._likeliest()]

    def _base_slopes(self) -> Any:
        return [-1, 0, 0]

    def _log_prob(self, x: Array, supported: Array) -> Array:
        nodes = self._nodes()
        return nodes.logit(log_ratio(x, nodes.peak)) - nodes.log_total - jnp.log(x)

    def _entropy(self) -> Array:
        nodes = self._nodes()
        return nodes.log_total + jnp.log(nodes.peak) + nodes.mean(nodes.u - nodes.logit(nodes.u))

    def _chart(self) -> charts.Chart:
        terms = (1, lambda x: self.a * x / 2), (-1, lambda x: self.b / x / 2)
        return charts.powers(_peak(self.p, self.a, self.b), self.p, *terms)

    def _sample(self, key: Array, shape: Shape) -> Array:
        """By Devroye's (1984) envelope for a log-concave density, here that of log x."""

        def propose(key: Array, *given: Array) -> tuple[Array, Array]:
            *terms, width = given
            side, place, height = (
                samplers.uniform(key, width.shape, width.dtype, i) for i in range(3)
            )
            flat = abs(side - 0.5) < 0.25
            u = jnp.where(side < 0.5, -width, width) * jnp.where(flat, place, 1 - jnp.log(place))
            return u, ~(jnp.log(height * jnp.where(flat, 1, place)) > _logit(u, *terms))

        nodes = jax.lax.stop_gradient(self)._nodes()
        given = (jnp.nan_to_num(a, nan=1.0) for a in (*nodes.terms, jnp.exp(nodes.log_total)))
        u = first_accepted(key, propose, *given, shape=shape)
        return numerical.with_slopes(self, nodes.peak * jnp.exp(u))


class _Nodes:
    """Even steps in u = log(x / peak), along a first axis, over all that two moments of φ need."""

    def __init__(self, p: Array, a: Array, b: Array) -> None:
        self.p, self.peak = p, jax.lax.stop_gradient(_peak(p, a, b))
        rising, falling = a * self.peak / 2, b / self.peak / 2
        self.terms = rising, falling, p - rising + falling
        fixed = jax.lax.stop_gradient(self.terms)
        sides = trailing(np.array([-1, 1], p.dtype), p.ndim + 1)

        def narrow(i: Array, reach: Array) -> Array:
            trial = reach * jnp.exp(-16 / 2.0**i).astype(p.dtype)
            return jnp.where(_logit(sides * trial, *fixed) + 2 * trial < -_DROP, trial, reach)

        left, right = jax.lax.fori_loop(0, 12, narrow, 80 + 0 * sides * fixed[0])
        step = (left + right) / (_NODES - 1)
        self.u = step * trailing(jnp.arange(_NODES, dtype=p.dtype), p.ndim + 1) - left
        total = jnp.exp(self.logit(self.u)).sum(axis=0)
        self.log_total = nan_unless(step < 0.34, jnp.log(total * step))
        self.weights = jnp.exp(self.logit(self.u) - self.log_total) * step

    def logit(self, u: Array) -> Array:
        return _logit(u, *self.terms)

    def mean(self, values: Array) -> Array:
        return jnp.sum(self.weights * values, axis=0)

    def log_partition(self) -> Array:
        return self.p * jnp.log(self.peak) - self.terms[0] - self.terms[1] + self.log_total


def _logit(u: Array, rising: Array, falling: Array, slope: Array) -> Array:
    return slope * u - rising * exp_gap(u) - falling * exp_gap(-u)


def _peak(p: Array, a: Array, b: Array) -> Array:
    """Of xᵖ exp(−(a x + b/x)/2)."""
    root = jnp.hypot(p, jnp.sqrt(a) * jnp.sqrt(b)) + jnp.where(p < 0, -p, p)
    return jnp.where(p < 0, b / root, root / a)
