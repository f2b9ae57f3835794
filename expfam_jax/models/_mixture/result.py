"""A fitted mixture, as a density and as a clustering."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from expfam_jax._core.arrays import require
from expfam_jax._core.compiling import compiled
from expfam_jax._core.counts import Shape, as_shape
from expfam_jax._core.errors import Status
from expfam_jax._core.labels import (
    Labels,
    by_name,
)
from expfam_jax._core.pytree import Pytree, static
from expfam_jax._core.rounding import computes_as_given, narrowed_by, spoil_if
from expfam_jax._special import log_or_minus_inf
from expfam_jax.families import Categorical, Distribution
from expfam_jax.families._base import require_key, trailing
from expfam_jax.models._mixture.passes import in_blocks


class MixtureFit(Pytree):
    """The weighted sum of its components. Its methods take any batch axes before a row.

    Attributes:
        components: A member whose first batch axis runs over the components: the heaviest first,
            or in the order of `init`.
        weights: Their shares, which sum to one.
        log_likelihood: The sum over the training rows of their weight times log p.
        history: That at the start and after each step, with `max_steps` + 1 entries. Those after
            `steps` repeat the last.
        bic: −2 `log_likelihood` + the number of parameters times the log of the total weight.
        steps: The EM steps taken.
        collapsed: Which components have collapsed or hold no row.
        status: `Status.OK`; `MAX_STEPS`; `INFEASIBLE` if a component has collapsed; `STALLED` if
            rounding spoiled a step; or, under a transform, `INVALID_INPUT`.
    """

    components: Distribution
    weights: Array
    log_likelihood: Array
    history: Array
    bic: Array
    steps: Array
    collapsed: Array
    status: Array
    _row_shape: Shape = static()
    _columns: Labels = static(default=None)

    @property
    def ok(self) -> Array:
        """Whether EM converged, with no component collapsed."""
        return self.status == Status.OK

    @computes_as_given
    def log_prob(self, x: Any) -> Array:
        """The log density or mass: −inf outside the support."""
        return jax.nn.logsumexp(self._joint(x), axis=-1)

    @computes_as_given
    def responsibilities(self, x: Any) -> Array:
        """Each component's chance of having drawn x, of shape (..., components).

        Where x has no density: ValueError, or NaN under a transform.
        """
        return jax.nn.softmax(self._possible(x), axis=-1)

    @computes_as_given
    def predict(self, x: Any) -> Array:
        """The likeliest component. Where x has no density: ValueError, or −1 under a transform."""
        joint = self._possible(x)
        return jnp.where(joint.max(axis=-1) > -jnp.inf, joint.argmax(axis=-1), -1)

    def sample(self, key: Array, shape: int | Shape = ()) -> Array:
        """Draws, shaped `shape` + the shape of a row."""
        self._require_one()
        require_key(key)
        return _sample(self.components, self.weights, key, as_shape(shape))

    def _joint(self, x: Any) -> Array:
        self._require_one()
        return log_densities(self, x) + log_or_minus_inf(self.weights)

    def _possible(self, x: Any) -> Array:
        joint = self._joint(x)
        possible = joint.max(axis=-1) != -np.inf
        require("x", possible, "be possible under some component", cure="Drop such rows.")
        return joint

    def _require_one(self) -> None:
        if self.weights.ndim != 1:
            raise ValueError("This is a batch of fits. Call its methods inside `jax.vmap`.")


def log_densities(fit: Any, x: Any) -> Array:
    """Those of each of a fit's components, along a last axis."""
    x = by_name("x", x, fit._columns) if fit._row_shape else x
    dtype, row = fit.components._dtype(x), fit._row_shape
    points = fit.components._own_family()._as_points(x, dtype)
    batch = points.shape[: max(points.ndim - len(row), 0)]
    if points.shape != batch + row:
        raise ValueError(
            f"`x` must end in axes {row}, as in training, but has shape {points.shape}."
        )
    moved = None
    if narrowed_by("x", x, dtype) is not None:
        each = np.expand_dims(np.asarray(x), len(batch))  # against every component
        moved = fit.components._check_cast("x", each, dtype)
    return spoil_if(moved, _scores(fit.components, points.reshape(-1, *row)).reshape(*batch, -1))


def _component(components: Distribution, index: Array) -> Distribution:
    return components._map(lambda leaf: leaf[index])


@compiled
def _scores(components: Distribution, x: Array) -> Array:
    count = components.batch_shape[0]

    def block(x: Array) -> Array:
        scores = jax.vmap(lambda k: _component(components, k).log_prob(x))(jnp.arange(count))
        return scores.reshape(count, len(x), -1).sum(axis=-1).T

    blocks = in_blocks(x, count, math.prod(x.shape[1:]), x[0], components._dtype())
    return jax.lax.map(block, blocks).reshape(-1, count)[: len(x)]


@compiled(static_argnums=3)
def _sample(components: Distribution, weights: Array, key: Array, shape: Shape) -> Array:
    label_key, key = jax.random.split(key)
    labels = Categorical(probs=jnp.append(weights, 0)).sample(label_key, shape)
    return emit(components, labels, key)


def emit(components: Distribution, labels: Array, key: Array) -> Array:
    """A component at a time, since a member for each draw could be far larger than the draws."""

    def draw(k: Array) -> Array:
        return _component(components, k).sample(jax.random.fold_in(key, k), labels.shape)

    def add(k: Array, x: Array) -> Array:
        # The first fills every place, so that a failed fit gives its NaN.
        return jnp.where(trailing((labels == k) | (k == 0), x.ndim), draw(k), x)

    zeros = jnp.zeros_like(jax.eval_shape(draw, 0))
    return jax.lax.fori_loop(0, components.batch_shape[0], add, zeros)
