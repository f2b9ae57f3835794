"""A fitted mixture, as a density and as a clustering."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from expfam_jax._core.arrays import require
from expfam_jax._core.casts import as_read, narrowed_by, spoil_if
from expfam_jax._core.compiling import compiled
from expfam_jax._core.counts import Shape, as_shape
from expfam_jax._core.labels import (
    Labels,
    by_name,
)
from expfam_jax._core.outcome import Outcome
from expfam_jax._core.padding import first_rows, padded, reshaped, size_for, unpadded
from expfam_jax._core.pytree import Pytree, static
from expfam_jax._core.rounding import computes_as_given
from expfam_jax._special import log_or_minus_inf
from expfam_jax.families import Categorical, Distribution
from expfam_jax.families._base import require_key, trailing
from expfam_jax.models._mixture.passes import in_blocks


class LatentFit(Pytree, Outcome):
    """What EM returns: components, and the chances with which a row is drawn from each."""

    components: Distribution
    _row_shape: Shape = static(kw_only=True)
    _columns: Labels = static(default=None, kw_only=True)

    def _shares(self) -> tuple[Array, ...]:
        """The fields that hold those chances."""
        raise NotImplementedError

    def _is_held(self) -> bool:
        """Whether float32 rounds no chance to zero, which would rule out what is only unlikely."""
        return not any(((a > 0) & (as_read(a) == 0)).any() for a in map(np.asarray, self._shares()))

    def _require_one(self) -> None:
        if self._shares()[0].ndim != 1:
            raise ValueError("This is a batch of fits. Call its methods inside `jax.vmap`.")

    def _rows(self, x: Any) -> tuple[Array, Shape, Any]:
        """The padded rows along one axis, their batch shape, and a mask for `spoil_if`."""
        self._require_one()
        x = by_name("x", x, self._columns) if self._row_shape else x
        dtype, row = self.components._dtype(x), self._row_shape
        points = self.components._own_family()._as_points(x, dtype)
        batch = points.shape[: max(points.ndim - len(row), 0)]
        if points.shape != batch + row:
            raise ValueError(
                f"`x` must end in axes {row}, as in training, but has shape {points.shape}."
            )
        moved = None
        if narrowed_by("x", x, dtype) is not None:
            each = np.expand_dims(np.asarray(x), len(batch))  # against every component
            moved = self.components._check_cast("x", each, dtype)
        rows = points if len(batch) == 1 else reshaped(points, (-1, *row))
        return (
            padded(rows, size_for(rows, self, width=self.components.batch_shape[0])),
            batch,
            moved,
        )


class MixtureFit(LatentFit):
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

    weights: Array
    log_likelihood: Array
    history: Array
    bic: Array
    steps: Array
    collapsed: Array
    status: Array

    @computes_as_given
    def log_prob(self, x: Any) -> Array:
        """The log density or mass: −inf outside the support."""
        return self._at(x, _log_prob, any_row=True)

    @computes_as_given
    def responsibilities(self, x: Any) -> Array:
        """Each component's chance of having drawn x, of shape (..., components).

        Where x has no density: ValueError, or NaN under a transform.
        """
        return self._at(x, _chances)

    @computes_as_given
    def predict(self, x: Any) -> Array:
        """The likeliest component. Where x has no density: ValueError, or −1 under a transform."""
        return self._at(x, _likeliest)

    def sample(self, key: Array, shape: int | Shape = ()) -> Array:
        """Draws, shaped `shape` + the shape of a row."""
        self._require_one()
        require_key(key)
        return _sample(self.components, self.weights, key, as_shape(shape))

    def _at(self, x: Any, fn: Callable[[Array], Array], *, any_row: bool = False) -> Array:
        """`fn` of the log of each component's share times its density, along a last axis."""
        rows, batch, moved = self._rows(x)
        value, possible = _of_joint(fn, self.components, self.weights, rows, moved)
        count = math.prod(batch)
        if not any_row:
            possible = first_rows(possible, count).reshape(batch)
            require("x", possible, "be possible under some component", cure="Drop such rows.")
        return unpadded(value, count, batch)

    def _shares(self) -> tuple[Array, ...]:
        return (self.weights,)


@compiled(static_argnums=0)
def _of_joint(
    fn: Callable[[Array], Array], components: Distribution, weights: Array, x: Array, moved: Any
) -> tuple[Array, Array]:
    joint = spoil_if(moved, log_densities(components, x)) + log_or_minus_inf(weights)
    return fn(joint), joint.max(axis=-1) != -np.inf


def _log_prob(joint: Array) -> Array:
    return jax.nn.logsumexp(joint, axis=-1)


def _chances(joint: Array) -> Array:
    return jax.nn.softmax(joint, axis=-1)


def _likeliest(joint: Array) -> Array:
    return jnp.where(joint.max(axis=-1) > -jnp.inf, joint.argmax(axis=-1), -1)


def _component(components: Distribution, index: Array) -> Distribution:
    return components._map(lambda leaf: leaf[index])


def log_densities(components: Distribution, x: Array) -> Array:
    """Of shape (rows, components)."""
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
