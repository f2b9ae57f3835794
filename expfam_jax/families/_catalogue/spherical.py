"""What the von Mises and von Mises–Fisher families share: φ is a unit vector, and η = κ μ."""

from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jax import Array

from expfam_jax._special.functions.bessel import (
    bessel_divergence,
    bessel_entropy,
    bessel_ratio,
    bessel_ratio_slope,
    inverse_bessel_ratio,
    log_bessel_of_norm,
    log_scaled_bessel,
    log_sphere_area,
)
from expfam_jax._special.functions.sphere import inner
from expfam_jax.families._base.definition import Definition
from expfam_jax.families._base.parameters import Constraint
from expfam_jax.families._distribution import Distribution
from expfam_jax.families._fitting.inverse import found
from expfam_jax.families._fitting.moments import Information

CONCENTRATION = Constraint("be finite and at least 0", lambda v: (v >= 0) & (v < np.inf))


class Spherical(Distribution):
    """A subclass supplies `_dimension`, `_mode` and `_versine`."""

    concentration: Array

    @property
    def _dimension(self) -> int:
        raise NotImplementedError

    @property
    def _mode(self) -> Array:
        """The most likely x."""
        raise NotImplementedError

    def _versine(self, x: Array) -> Array:
        """1 − cos of the angle between x and the mode."""
        raise NotImplementedError

    def _log_prob(self, x: Array, supported: Array) -> Array:
        d, kappa = self._dimension, self.concentration
        return -kappa * self._versine(x) - (log_scaled_bessel(d, kappa) + log_sphere_area(d))

    def _entropy(self) -> Array:
        d = self._dimension
        return bessel_entropy(d, self.concentration) + log_sphere_area(d)

    def _kl(self, other: Self) -> Array:
        ours, theirs = self.concentration, other.concentration
        radial, ratio = bessel_divergence(self._dimension, ours, theirs, theirs - ours)
        return radial + theirs * ratio * self._versine(other._mode)

    @classmethod
    def _summarize(cls, family: Definition, x: Array, weights: Array) -> Any:
        phi = family._over(lambda f, x: f._phi(x, weights.dtype), (x, cls._event_ndim))
        return (Information.of(weights, phi, _square),)

    @classmethod
    def _from_summary(cls, family: Definition, blocks: Any, varies: Array) -> tuple[Self, Array]:
        mu = blocks[0].mean.value
        # The variances of a unit vector sum to 1 − ‖μ‖², without the cancellation.
        spread = jnp.sum(blocks[0].value, axis=-1)
        eta = mu * inverse_bessel_ratio(mu.shape[-1], spread)[..., None]
        resolved = spread > (2 * jnp.finfo(mu.dtype).eps) ** 2
        return cls._from_natural(family, eta), found(varies & resolved)

    def _polar_errors(self) -> tuple[Array, Array]:
        """The standard errors of an angle across the mode, and of the concentration."""
        d, kappa = self._dimension, self.concentration
        return (kappa * bessel_ratio(d, kappa)) ** -0.5, bessel_ratio_slope(d, kappa) ** -0.5


def log_partition(eta: Array) -> Array:
    return log_bessel_of_norm(eta) + log_sphere_area(len(eta))


def inverse(mu: Array) -> Array:
    spread = 1 - inner(mu, mu)
    resolved = spread > 4 * jnp.finfo(mu.dtype).eps
    return mu * inverse_bessel_ratio(len(mu), jnp.where(resolved, spread, jnp.nan))


def _square(x: Array, centre: Array, step: Array) -> Array:
    return step * step
