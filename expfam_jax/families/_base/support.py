"""Noticing that a family which was given no support lives on a few integers.

φ is finite at a class that does not exist, as JAX clamps an index and a one-hot vector is zero.
But A tells: the classes that do exist have used up all the mass.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from expfam_jax._core.arrays import dot, is_traced
from expfam_jax._core.compiling import compiled
from expfam_jax.families._base import introspection
from expfam_jax.families._base.definition import Definition

_POINTS, _MOST_ENTRIES = 4096, 1024


def counted_range(family: Definition) -> tuple[int, int] | None:
    """The integers from 0 or 1 whose masses sum to one, if later ones would add to that."""
    if "support" in family._functions or family._event_shape or is_traced(family):
        return None
    dtype = np.int32 if family._indexed else family._dtype()
    sizes = {"statistic": family._size, "log_base": 1}
    given = sizes.keys() & family._functions.keys()
    scalar = all(introspection.accepts(family._functions[n], sizes[n], (), dtype) for n in given)
    if not scalar or family._size > _MOST_ENTRIES:
        return None
    with jax.core.eval_context():
        logs, partitions = (np.asarray(v, float) for v in _log_masses(family))
    masses = np.exp(np.where(np.isfinite(logs), np.minimum(logs, 1), -np.inf))
    for first in (0, 1):
        excess = np.cumsum(masses[first:], axis=0) - 1
        (ends,) = np.nonzero(np.all(abs(excess) < 1e-5 * (1 + abs(partitions)), axis=1))
        if ends.size and ends[0] > 0 and np.all(excess[-1] > 0.01):
            return first, first + int(ends[-1])
    return None


@compiled
def _log_masses(family: Definition) -> tuple[Array, Array]:
    """At three η, since one might fit by chance."""
    dtype = family._dtype()
    steps = 0.2 * np.sin(np.outer(np.arange(3), np.arange(1, family._size + 1)))
    etas = family._start(dtype) + steps.astype(dtype)
    phi, log_h = family._terms(jnp.arange(_POINTS, dtype=dtype), dtype, 0)
    partitions = jax.vmap(family._a)(etas)
    return dot(phi, etas.T) + log_h[:, None] - partitions, partitions
