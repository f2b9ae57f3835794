"""Integrating and drawing from q(x) exp(ηᵀφ(x)), both through one heavy-tailed proposal."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from expfam_jax._core.arrays import dot
from expfam_jax._core.compiling import compiled
from expfam_jax._core.counts import Shape
from expfam_jax._core.names import stored_as
from expfam_jax._core.pytree import Pytree
from expfam_jax.families import Distribution
from expfam_jax.families._base import trailing
from expfam_jax.families._custom.table import sum_over_rows
from expfam_jax.kernels._features.nystrom import Nystrom
from expfam_jax.kernels._kernel import checked_diagonal
from expfam_jax.kernels._matrices.tiles import _gram

SETS = 3
"""One set of nodes to fit on, and two to check on."""

_BITS = 23  # what float32 holds, with one to spare for the middle of a cell
_PROPOSALS, _STORED = 4096, 2**17
# A node sees a landmark if the kernel between them is this share of its peak.
_SEEN = 0.9


def sobol(count: int, dimension: int) -> Any:
    """Independently scrambled sets of points in the unit cube, as integers.

    A few are a program's constant, which loads in a hundredth of the time that SciPy imports in.
    """
    with jax.core.eval_context():
        return (_stored_sobol if count * dimension <= _STORED else _sobol)(count, dimension)


@compiled(static_argnums=(0, 1))
def _stored_sobol(count: int, dimension: int) -> Array:
    return jnp.asarray(_sobol(count, dimension))


@functools.lru_cache(maxsize=4)
def _sobol(count: int, dimension: int) -> np.ndarray:
    from scipy.stats import qmc  # slow to import

    sets = [qmc.Sobol(dimension, bits=_BITS, seed=seed).random(count) for seed in range(SETS)]
    return np.ldexp(sets, _BITS).astype(np.uint32)


@stored_as("KernelRule")
class Rule(Pytree):
    """Sets of nodes, along the first axis, and what the landmarks would weigh if they were nodes.

    Each is given by φ, and by the log of its mass under the base.
    """

    features: Array
    log_mass: Array
    landmark_features: Array
    landmark_log_mass: Array
    unseen: Array

    def log_partition(self, eta: Array) -> Array:
        return sum_over_rows(self.features[0], self.log_mass[0], eta)

    def weights(self, eta: Array) -> Array:
        """The probabilities of the first set's nodes."""
        return jax.nn.softmax(dot(self.features[0], eta) + self.log_mass[0])

    def error(self, eta: Array) -> Array:
        """An estimate of |log ∫p|.

        Fresh nodes do not show a spike that all of them miss. It would sit at a landmark, with
        less mass than a node there would get.
        """
        logits, at_landmarks = self._logits(eta)
        own, *fresh = jax.nn.logsumexp(logits, axis=1)
        missed = jnp.max(at_landmarks, where=self.unseen, initial=-jnp.inf)
        return jnp.maximum(jnp.abs(jnp.stack(fresh) - own).max(), jax.nn.softplus(missed - own))

    def log_ceiling(self, eta: Array) -> Array:
        """The largest ratio of q exp(ηᵀφ) to the proposal that the nodes know of."""
        logits, at_landmarks = self._logits(eta)
        return jnp.maximum(logits.max(), at_landmarks.max()) + math.log(logits.shape[1])

    def _logits(self, eta: Array) -> tuple[Array, Array]:
        at_landmarks = dot(self.landmark_features, eta) + self.landmark_log_mass
        return dot(self.features, eta) + self.log_mass, at_landmarks


@stored_as("KernelSpace")
class Space(Pytree):
    """φ, q, and the proposal loc + root · t, in which each entry of t is Student's with ν = 2.

    Nodes drawn from q would never visit a far region to which the tilt has moved mass. These
    tails do, and they make the integrand vanish on the cube's faces, which suits Sobol points.
    """

    features: Nystrom
    base: Distribution
    loc: Array
    root: Array

    @property
    def event_shape(self) -> Shape:
        return self.features.landmarks.shape[1:]

    def evaluate(self, x: Array) -> tuple[Array, Array]:
        """φ and log q for rows of points."""
        log_base = self.base.log_prob(x).astype(x.dtype)
        return self.features.transform(self._usable(x, log_base)), log_base

    def nodes(self, cube: Array, key: Array) -> Array:
        """The sets of `sobol` points, each under a random digital shift, through the proposal."""
        shift = jax.random.bits(key, (SETS, 1, self.loc.size), np.uint32) >> (32 - _BITS)
        cells = (cube ^ shift).astype(self.loc.dtype)
        return self._place(_quantile((cells + 0.5) / 2**_BITS))

    def rule(self, sets: Array) -> Rule:
        kernel, landmarks = self.features.kernel, self.features.landmarks
        nodes, count = sets.reshape(-1, *self.event_shape), sets.shape[1]
        features, log_ratio = self._weigh(jnp.concatenate([nodes, landmarks]))
        log_mass, end = log_ratio - math.log(count), len(nodes)
        fresh = log_mass[count:end]
        cross = _gram(kernel, self._usable(nodes[count:], fresh), landmarks)
        nearest = jnp.max(cross, axis=0, where=fresh[:, None] > -jnp.inf, initial=-jnp.inf)
        return Rule(
            features[:end].reshape(SETS, count, -1),
            log_mass[:end].reshape(SETS, count),
            features[end:],
            log_mass[end:],
            nearest < _SEEN * checked_diagonal(kernel, landmarks),
        )

    def is_bounded(self) -> Array:
        """Whether k(x, x), which bounds |φ(x)|², has stopped growing far out in q's support."""
        directions = np.random.default_rng(0).standard_normal((32, self.loc.size))
        t = np.concatenate([sign * far * directions for far in (1, 1e3, 1e6) for sign in (1, -1)])
        x = self._place(t.astype(self.loc.dtype))
        sizes = checked_diagonal(self.features.kernel, self._usable(x, self.base.log_prob(x)))
        near, far, furthest = sizes.reshape(3, -1).max(axis=1)
        return (furthest < jnp.inf) & (furthest <= 1.5 * jnp.maximum(near, far))

    def draw(self, eta: Array, log_ceiling: Array, key: Array, count: int) -> Array:
        """Rejection sampling. A proposal above the ceiling raises it, and starts the draws anew."""
        dtype = self.loc.dtype

        def unfinished(state: Any) -> Array:
            _, filled, log_ceiling, _ = state
            return (filled < count) & jnp.isfinite(log_ceiling)

        def extend(state: Any) -> Any:
            draws, filled, log_ceiling, key = state
            key, where, whether = jax.random.split(key, 3)
            u = jax.random.uniform(where, (_PROPOSALS, self.loc.size), dtype)
            x = self._place(_quantile(u + jnp.finfo(dtype).eps / 2))
            features, log_ratio = self._weigh(x)
            log_ratio += dot(features, eta)
            holds = log_ratio.max() <= log_ceiling
            threshold = log_ceiling - jax.random.exponential(whether, log_ratio.shape, dtype)
            accept = holds & (log_ratio > threshold)
            slots = jnp.where(accept, filled + jnp.cumsum(accept, dtype=np.int32) - 1, count)
            return (
                draws.at[slots].set(x, mode="drop"),
                jnp.where(holds, filled + accept.sum(dtype=np.int32), 0),
                jnp.where(holds, log_ceiling, log_ratio.max() + 0.2),
                key,
            )

        empty = jnp.zeros((count, *self.event_shape), dtype)
        if count == 0:
            return empty
        draws, _, end, _ = lax.while_loop(
            unfinished, extend, (empty, np.int32(0), log_ceiling + 0.2, key)
        )
        return jnp.where(jnp.isfinite(end), draws, jnp.nan)

    def _place(self, t: Any) -> Array:
        return (self.loc + dot(t, self.root.T)).reshape(t.shape[:-1] + self.event_shape)

    def _weigh(self, x: Array) -> tuple[Array, Array]:
        """φ, and the log of q's ratio to the proposal."""
        features, log_base = self.evaluate(x)
        t = jax.scipy.linalg.solve_triangular(
            self.root, (x.reshape(len(x), -1) - self.loc).T, lower=True
        )
        log_volume = jnp.log(jnp.diagonal(self.root)).sum()
        return features, log_base + 1.5 * jnp.log(2 + t**2).sum(axis=0) + log_volume

    def _usable(self, x: Array, log_base: Array) -> Array:
        """Where q is zero the kernel need not be defined, so a landmark stands in."""
        return jnp.where(trailing(log_base == -jnp.inf, x.ndim), self.features.landmarks[0], x)


def _quantile(u: Array) -> Array:
    """Of the density (2 + t²)^(−3/2)."""
    return (2 * u - 1) * lax.rsqrt(2 * u * (1 - u))
