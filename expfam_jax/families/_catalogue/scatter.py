"""Summaries of vectors and of positive definite matrices, which merge without cancelling.

What is the same in every row has a spread of exactly zero, so that a fit can tell.
"""

from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array

from expfam_jax._core.arrays import HIGHEST
from expfam_jax._core.devices import mesh_of
from expfam_jax._core.sums import heaviest_row
from expfam_jax._core.xla import stored
from expfam_jax._special import Definite, exact_difference
from expfam_jax._special.functions import matrices
from expfam_jax.families._base import average, trailing
from expfam_jax.families._fitting.moments import Block, Deviation, Information, Mean, Variety

_RUN = 256


class Scatter(Block):
    """A mean vector and the covariance about it."""

    mean: Mean
    value: Array

    @classmethod
    def of(cls, weights: Array, x: Array) -> Self:
        mean = _settled(Mean.of(weights, x), Variety.of(weights, x, 0).varies)
        centred = mean.offset(x)
        return cls(mean, matrices.symmetric(_cross(trailing(weights, x.ndim) * centred, centred)))

    def merge(self, other: Self, share: Array) -> Self:
        step = self.mean.towards(other.mean)
        value = self.value + share * (
            other.value - self.value + (1 - share) * matrices.outer(step, step)
        )
        return type(self)(self.mean.merge(other.mean, share), value)


class Harmonic(Block):
    """The harmonic mean H of matrices X, and log det mean(X⁻¹) − mean log det X⁻¹.

    The inverses only weight differences of the X, so their rounding does not hide a small spread.
    """

    mean: Mean
    value: Array

    @classmethod
    def of(cls, weights: Array, x: Array, low: Any = 0) -> Self:
        inverses = matrices.invert(x)
        harmonic = matrices.invert(average(weights, inverses))
        rough = jax.lax.stop_gradient(harmonic)
        pull = average(weights, matrices.product(inverses, (rough - x) - low))
        mean = Mean(*exact_difference(rough, matrices.symmetric(matrices.product(harmonic, pull))))
        return cls(mean, average(weights, _divergence(mean.value, x, -mean.offset(x) - low)))

    def merge(self, other: Self, share: Array) -> Self:
        weights, both = _paired(self, other, share)
        between = self.of(weights, both.mean.high, both.mean.low)
        return between._replace(value=between.value + average(weights, both.value))


class Location(Block):
    """For pairs (μ, Λ): the mean of Λ, the Λ-weighted mean m of μ, and that of (μ − m)ᵀΛ(μ − m)."""

    precision: Array
    mean: Mean
    value: Array

    @classmethod
    def of(cls, weights: Array, x: Array, precisions: Array, low: Any = 0) -> Self:
        precision = average(weights, precisions)
        covariance = matrices.invert(precision)

        def excess(centre: Array) -> Array:
            return matrices.apply(
                covariance, average(weights, matrices.apply(precisions, (centre - x) - low))
            )

        anchor = heaviest_row(weights, x)
        rough = jax.lax.stop_gradient(anchor - excess(anchor))
        mean = Mean(*exact_difference(rough, excess(rough)))
        step = mean.offset(x) + low
        weighted = trailing(weights, x.ndim) * step
        return cls(
            precision,
            mean,
            jnp.sum(matrices.total(weighted * matrices.apply(precisions, step)), axis=0),
        )

    def merge(self, other: Self, share: Array) -> Self:
        weights, both = _paired(self, other, share)
        between = self.of(weights, both.mean.high, both.precision, both.mean.low)
        return between._replace(value=between.value + average(weights, both.value))


def deviations(weights: Array, x: Array) -> Deviation:
    """The mean and standard deviation of each entry."""
    block, differs = Deviation.of(weights, x), Variety.of(weights, x, 0).varies
    return Deviation(_settled(block.mean, differs), jnp.where(differs, block.scale, 0))


def log_det_information(weights: Array, x: Array) -> Information:
    """The mean of matrices X, and log det mean(X) − mean log det X."""
    mean = _settled(Mean.of(weights, x), Variety.of(weights, x, 0).varies)
    gaps = _divergence(x, mean.value, mean.offset(x))
    return Information(mean, average(weights, gaps), _divergence)


def _divergence(x: Array, centre: Array, step: Array) -> Array:
    return matrices.burg(Definite(x), Definite(centre), step=step)


def _settled(mean: Mean, differs: Array) -> Mean:
    return Mean(mean.high, jnp.where(differs, mean.low, 0))


def _paired(a: Block, b: Block, share: Array) -> tuple[Array, Any]:
    """Two blocks as two weighted rows."""
    return jnp.stack([1 - share, share]), jax.tree.map(lambda *pair: jnp.stack(pair), a, b)


def _cross(u: Array, v: Array) -> Array:
    """Σᵢ uᵢvᵢᵀ by matrix products over runs of rows: one long product loses float32's digits."""
    mesh = mesh_of(u, v)  # a run must not span two devices
    parts = mesh.size if mesh is not None and len(u) % mesh.size == 0 else 1
    rows = len(u) // parts
    run = min(rows, max(_RUN, 4 * u.shape[-1]))
    padding = [(0, 0), (0, -rows % run)] + [(0, 0)] * (u.ndim - 1)
    u, v = (
        jnp.pad(a.reshape(parts, rows, *a.shape[1:]), padding).reshape(parts, -1, run, *a.shape[1:])
        for a in (u, v)
    )
    # Fused with the sum, the products take twice as long on a CPU.
    runs = stored(jnp.einsum("prn...i,prn...j->pr...ij", u, v, precision=HIGHEST))
    return runs.sum(axis=(0, 1))
