"""When a minimisation ends, and with what status."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from expfam_jax._core.arrays import Array, Flag, Scalar
from expfam_jax._core.errors import Status
from expfam_jax.optimize._drivers import Driver, Eager
from expfam_jax.optimize._newton import Metric
from expfam_jax.optimize._objective import Evaluation

RUNNING = -1


class Stopping(NamedTuple):
    """A point is accepted when it meets both tolerances, or when its gradient is within rounding
    of zero and a further step no longer improves it.

    Attributes:
        tolerance: On the whitened gradient, the root of gᵀH⁻¹g. Never taken below epsilon.
        gradient_tolerance: On the length of the gradient itself.
        checked_elsewhere: Accept a gradient within rounding even where that leaves the whitened
            gradient large, because the caller will judge whether x is well determined.
        gradient_noise: The rounding in each entry of the gradient that comes from the data.
        floor: A value below this proves that there is no minimum.
    """

    tolerance: Any = 1e-9
    gradient_tolerance: Scalar = float("inf")
    checked_elsewhere: Any = False
    gradient_noise: Scalar = 0.0
    floor: Any = -float("inf")
    max_steps: Scalar = 200

    def under(self, driver: Driver, size: int) -> "Stopping":
        """If eager, in one form, so that all solves of a size share their program."""
        if not isinstance(driver, Eager):
            return self
        return Stopping(*map(np.float64, self._replace(gradient_noise=0.0)))._replace(
            checked_elsewhere=np.bool_(self.checked_elsewhere),
            gradient_noise=np.full(size, self.gradient_noise, float),
            max_steps=np.int64(self.max_steps),
        )

    def value_noise(self, x: Array) -> jax.Array:
        """The rounding of the value that comes from the data."""
        return jnp.sum(abs(x) * self.gradient_noise).astype(x.dtype)

    def rounding(self, x: Array, scale: Array) -> Array:
        """How far from zero rounding can hold the gradient: in its own sums, and through x."""
        limits = jnp.finfo(x.dtype)
        own = 32 * limits.eps * scale * (1 + jnp.linalg.norm(x * scale))
        return self.gradient_noise + own + limits.tiny


class Progress(NamedTuple):
    """As of the last point that was accepted."""

    error: Scalar
    """The whitened gradient's length."""
    excess: Scalar
    """The gradient as a multiple of its rounding if the point is acceptable, else infinity."""
    stalls: Array | np.int32
    """How many steps in a row have not changed x."""
    steps: Array | np.int32
    status: Array | np.int32

    @classmethod
    def start(cls, dtype: np.dtype) -> "Progress":
        unknown, none = dtype.type(np.inf), np.int32(0)
        return cls(unknown, unknown, none, none, np.int32(RUNNING))

    def after_step(self, changed: jax.Array | bool) -> "Progress":
        return self._replace(steps=self.steps + 1, stalls=jnp.where(changed, 0, self.stalls + 1))


def judge(
    progress: Progress,
    x: Array,
    found: Evaluation,
    metric: Metric,
    stopping: Stopping,
    new: Flag | bool,
) -> tuple[Progress, jax.Array]:
    """The progress at x, and whether the answer is the point before, which was better.

    A point is not `new` if it is the first, or is seen again with its Hessian.
    """
    eps, grad = jnp.finfo(x.dtype).eps, found.grad
    error = jnp.linalg.norm(metric.white(grad))
    small = jnp.linalg.norm(grad) <= jnp.maximum(stopping.gradient_tolerance, eps)
    met = (error <= jnp.maximum(stopping.tolerance, eps)) & small

    excess = jnp.max(abs(grad) / stopping.rounding(x, metric.scale), initial=0).astype(x.dtype)
    acceptable = (excess <= 1) & ((error <= eps**0.25) | stopping.checked_elsewhere)
    excess = jnp.where(acceptable, excess, jnp.inf)
    settled = new & (progress.excess < jnp.inf) & ~(excess < 0.9 * progress.excess)

    spent = progress.steps >= stopping.max_steps
    stuck = ~jnp.isfinite(found.value + jnp.sum(x + grad)) | (progress.stalls > 2)
    status = jnp.where(stuck, Status.STALLED, jnp.where(spent, Status.MAX_STEPS, RUNNING))
    status = jnp.where(found.value < stopping.floor, Status.INFEASIBLE, status)
    status = jnp.where(met | settled | (spent & acceptable), Status.OK, status)
    worse = settled & ~met & (excess > progress.excess)
    return progress._replace(error=error, excess=excess, status=status.astype(np.int32)), worse
