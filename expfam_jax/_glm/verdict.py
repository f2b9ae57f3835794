"""Where a search ended: at a minimum, or at separation, where x runs off to infinity."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from expfam_jax._core.arrays import Array, Scalar, dot
from expfam_jax._core.errors import Status
from expfam_jax._glm.model import Setup
from expfam_jax._rows.objective import Objective
from expfam_jax._rows.rounding import epsilon
from expfam_jax.optimize._loop import Minimum
from expfam_jax.optimize._objective import Evaluation

# A direction of no return is followed this many times further, to see that the loss stays down.
_PROBE = 4.0


class Verdict(NamedTuple):
    status: Array | np.int32
    runaway: Array
    """A direction in which the likelihood rises for ever, or zeros."""
    flat: Array
    """The projector onto the directions that are then without curvature."""

    @classmethod
    def of(cls, found: Minimum[Array]) -> "Verdict":
        """The optimiser's own, where no direction is flat."""
        x = found.x
        return cls(found.status, np.zeros(x.size, x.dtype), np.zeros((x.size, x.size), x.dtype))


class Solution(NamedTuple):
    setup: Setup
    x: Array
    hessian: Array
    scores: Array
    """Each row's η less its offset, in the solver's units."""
    verdict: Verdict
    steps: Array | np.int32
    absorbed: Scalar = 0.0
    """The effective number of parameters that x leaves out."""
    barrier: float | None = None
    """Its relative height, if one keeps some means from the edge of their domain."""


def judge(objective: Objective, start: Array, found: Minimum[Array], end: Evaluation) -> Verdict:
    rows, x, status, eps = objective.rows, found.x, found.status, epsilon(found.x)
    curvatures, vectors = rows.run(_spectrum, end.hessian)
    plain = Verdict.of(found)

    def along(cut: float, otherwise: Verdict) -> Verdict:
        flat = dot(vectors * (curvatures < cut), vectors.T)
        move = dot(flat, x - start)
        rise = objective(x + _PROBE * move, False).value - end.value
        slack = 64 * eps * (1 + abs(end.value)) + _PROBE * dot(abs(end.grad), abs(move))
        endless = (rise <= slack) & (curvatures[0] < cut)
        separated = Verdict(np.int32(Status.INFEASIBLE), move, flat)
        return rows.branch(endless, lambda: separated, lambda: otherwise)

    def probe() -> Verdict:
        unresolved = (status == Status.OK) & (curvatures[0] < 16 * eps)
        verdict = plain._replace(status=status + unresolved * np.int32(Status.STALLED))
        # The stricter cut leaves out directions that are merely weak, and would hide the rise.
        return along(eps**0.5, along(100 * eps, verdict))

    return rows.branch(curvatures[0] < eps**0.5, probe, lambda: plain)


def is_curved(hessian: jax.Array) -> jax.Array:
    """If so, `judge` would find no flat direction. This costs far less than the spectrum."""
    cut = epsilon(hessian) ** 0.5 * jnp.maximum(jnp.trace(hessian), 1)
    lowered = hessian - cut * np.eye(len(hessian))
    return jnp.isfinite(jnp.linalg.cholesky(lowered, symmetrize_input=False).sum())


def _spectrum(hessian: jax.Array) -> tuple[jax.Array, jax.Array]:
    curvatures, vectors = jnp.linalg.eigh(jnp.where(jnp.isfinite(hessian), hessian, 0))
    return curvatures / jnp.maximum(curvatures[-1], 1), vectors
