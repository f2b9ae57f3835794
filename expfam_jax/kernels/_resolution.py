"""Whether points that may have been rounded to float32 still say where they lie.

A transform rounds its arguments before the library sees them, so only their size is known.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from expfam_jax._core.compiling import compiled
from expfam_jax._core.devices import has_x64
from expfam_jax.kernels._kernel import Kernel

# The share of a lengthscale, and of a column's spread, by which rounding may move a point.
_OF_LENGTHSCALE, _OF_SPREAD = 1e-3, 2.5e-4
# An RBF's correlation at one lengthscale.
_CORRELATED = 0.6
# A kernel may test a small whole number for equality.
_CODES = 1024


def may_be_rounded(points: Any) -> bool:
    """Whether they are traced floats while x64 is off."""
    return not has_x64() and any(
        isinstance(leaf, jax.core.Tracer) and jnp.issubdtype(leaf.dtype, jnp.floating)
        for leaf in jax.tree.leaves(points)
    )


def keeps_spread(values: Array, least: Any = 0.0) -> Array:
    """Whether rounding is slight beside the spread of each column, taken to be `least` or more."""
    spread = jnp.maximum(jnp.std(values - values[0], axis=0), least)
    return jnp.all((_rounding(values).max(axis=0) <= _OF_SPREAD * spread) | (spread == 0))


@compiled
def resolves(kernel: Kernel, x: Array, new: Array | None = None) -> Array:
    """Whether rounding is slight for the points `x`, or else for each `new` point beside them.

    A new point that the kernel cannot relate to the old ones may be as coarse as it likes.
    """
    kernel, x, new = jax.lax.stop_gradient((kernel, x, new))
    terms: list[Kernel] = []
    kernel._map_terms(lambda term: terms.append(term) or term)  # type: ignore[func-returns-value]
    fine = keeps_spread(x)
    for term in terms:
        fine &= ~_blurred(term, x).any()
        if new is not None:
            related = (term._block(new, x[:: -(-len(x) // 8)]) != 0).any(axis=1)
            fine &= ~(_blurred(term, new) & related)
    return fine if new is None else jnp.broadcast_to(fine, len(new))


def _blurred(kernel: Kernel, x: Array) -> Array:
    """A kernel need not state its scale, so move each point by many times its rounding error."""
    error = jnp.where((x == jnp.round(x)) & (abs(x) < _CODES), 0, _rounding(x))
    own, found = kernel._diagonal(x), jnp.zeros(len(x), bool)
    for share in (1.0, 0.618, 0.271):  # one step alone might be a whole period
        moved = x - jnp.sign(x) * error * (share / _OF_LENGTHSCALE)
        mean = (own + kernel._diagonal(moved)) / 2
        found |= mean - jax.vmap(kernel._pair)(x, moved) > (1 - _CORRELATED) * abs(mean)
    return found


def _rounding(x: Array) -> Array:
    """Half of float32's last place."""
    return jnp.where(x == 0, 0, jnp.exp2(jnp.floor(jnp.log2(abs(x))))) * (np.finfo("f").eps / 2)
