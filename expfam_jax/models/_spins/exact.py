"""The maximum of the likelihood, with A summed over all states."""

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial

from expfam_jax._core.devices import in_float64
from expfam_jax._core.errors import Status
from expfam_jax._core.memory import require_room
from expfam_jax.families._structured import spins
from expfam_jax.models._spins.data import Data


def fit(data: Data, alpha: float) -> tuple[np.ndarray, np.ndarray, Status, int]:
    """The fields and couplings of the family's own features, the status and the steps."""
    space = data.space
    space.halves  # noqa: B018, refuses too many states
    require_room(
        "The Hessian", (space.size,) * 2, float, 'Use method="pseudolikelihood".', 12, host=True
    )
    # An indicator is a constant plus these multiples of the contrasts.
    multiples = np.eye(1) if space.signed else data.basis[:-1] / space.values
    metric = np.kron(np.eye(space.spins), multiples @ multiples.T) * np.sqrt(alpha)
    with in_float64():
        penalty = Partial(_penalty, space.pairs, metric) if alpha else None
        moments = spins.moments_of(space, data.shares)
        eta, status, flattest, steps = spins.solve(space, moments, penalty)
        if int(status) == Status.INFEASIBLE:
            raise spins.flat_spins(space, flattest, data.names)
        fields, couplings = spins.unpack(space, eta)
    return np.array(fields), np.array(couplings), Status(int(status)), int(steps)


def _penalty(pairs: tuple[Array, Array], metric: Array, eta: Array) -> Array:
    upper = jnp.zeros_like(metric).at[pairs].set(eta[len(metric) :])
    return jnp.sum((metric @ upper) * (upper @ metric)) / 2
