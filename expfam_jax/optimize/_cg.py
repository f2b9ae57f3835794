"""Preconditioned conjugate gradients, for a matrix that is known only by its products."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from expfam_jax._core.arrays import Array, Scalar
from expfam_jax._core.errors import Status
from expfam_jax.optimize._drivers import Driver
from expfam_jax.optimize._newton import damping
from expfam_jax.optimize._objective import Products, Solved
from expfam_jax.optimize._stopping import RUNNING


class Diagonal(NamedTuple):
    """The simplest preconditioner."""

    entries: Scalar

    def __call__(self, residual: Array) -> Array:
        return residual / self.entries


class System(NamedTuple):
    """All but A of (A + shift)x = rhs. A matrix `rhs` holds one system in each column."""

    rhs: Array
    target: Scalar
    """For the length of the residual times `unit`."""
    precondition: Any
    """A pytree that applies an approximate inverse, up to a constant factor."""
    shift: Scalar = 0.0
    unit: Scalar = 1.0
    max_steps: Scalar = 500


class Iterate(NamedTuple):
    x: Array
    residual: Array
    direction: Array
    product: Array
    """That of the residual with its preconditioned self."""
    length: Array
    """That of the last step, as a multiple of its direction."""
    excess: Array
    """The greatest ratio of a residual to its target."""
    steps: Array
    status: Array


def conjugate_gradients(
    driver: Driver,
    times: Callable[[Array], Array],
    system: System,
    on_step: Callable[[Iterate, Iterate], Any] | None = None,
) -> Iterate:
    """`times` is the product with A. The status is STALLED if that is not positive definite.

    `on_step` is given the iterates before and after each step.
    """

    def step(state: Iterate) -> Iterate:
        new = driver.run(_step, system, state, times(state.direction))
        if on_step is not None:
            on_step(state, new)
        return new

    return driver.loop(lambda state: state.status == RUNNING, step, driver.run(_start, system))


def _start(system: System) -> Iterate:
    zero, none = jnp.zeros_like(system.rhs), jnp.int32(0)
    each = zero.sum(axis=0)
    state = Iterate(zero, system.rhs, zero, 1 + each, each, zero.sum(), none, none)
    return _aim(system, state, ~jnp.all(jnp.isfinite(system.target)))


def _step(system: System, state: Iterate, image: jax.Array) -> Iterate:
    image = image + system.shift * state.direction
    curvature = jnp.sum(state.direction * image, axis=0)
    positive = (curvature > 0) & (state.product > 0) & jnp.isfinite(curvature)
    length = jnp.where(positive, state.product / curvature, 0)
    broken = jnp.any(jnp.any(state.direction != 0, axis=0) & ~positive)
    x, residual = state.x + length * state.direction, state.residual - length * image
    state = state._replace(x=x, residual=residual, length=length, steps=state.steps + 1)
    return _aim(system, state, broken)


def _aim(system: System, state: Iterate, broken: jax.Array) -> Iterate:
    """The next direction, which is zero in a column that has met its target."""
    size = jnp.linalg.norm(state.residual * system.unit, axis=0)
    unmet, smoothed = ~(size <= system.target), system.precondition(state.residual)
    product = jnp.sum(state.residual * smoothed, axis=0)
    direction = jnp.where(unmet, smoothed + product / state.product * state.direction, 0)
    status = jnp.where(state.steps < system.max_steps, RUNNING, Status.MAX_STEPS)
    status = jnp.where(broken, Status.STALLED, jnp.where(jnp.any(unmet), status, Status.OK))
    excess = jnp.max(size / system.target).astype(size.dtype)
    return state._replace(
        direction=direction, product=product, excess=excess, status=status.astype(np.int32)
    )


def newton_direction(
    driver: Driver, x: Array, grad: Array, hessian: Products[Array], tolerance: Scalar
) -> Solved:
    system = driver.run(_newton_system, x, grad, hessian.diagonal, tolerance)
    direction = conjugate_gradients(driver, hessian.times, system).x
    return Solved(direction, driver.run(_length, system, direction), hessian.diagonal)


def _newton_system(
    x: jax.Array, grad: jax.Array, diagonal: jax.Array, tolerance: jax.Array
) -> System:
    added, tiny = damping(x, grad), jnp.finfo(x.dtype).tiny ** 0.9
    diagonal = diagonal + added + tiny
    unit = diagonal**-0.5
    # Far from the minimum a rough direction will do, and also just short of the tolerance.
    error = jnp.linalg.norm(grad * unit)
    share = jnp.maximum(jnp.sum(grad**2) ** 0.25, tolerance / (10 * error + tiny)).clip(1e-3, 0.1)
    return System(grad, share * error, Diagonal(diagonal), added, unit)


def _length(system: System, direction: jax.Array) -> jax.Array:
    return jnp.sqrt(abs(jnp.sum(direction * (system.rhs - system.shift * direction))))
