"""Conjugate gradients for (S K S + alpha) z = b, with a Nyström preconditioner and without K."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from expfam_jax._core.arrays import dot
from expfam_jax._core.compiling import compiled
from expfam_jax._core.errors import Status
from expfam_jax._core.padding import can_pad, unpadded
from expfam_jax._core.progress import Progress
from expfam_jax.kernels._features.nystrom import pivoted_cholesky
from expfam_jax.kernels._kernel import checked_diagonal
from expfam_jax.kernels._matrices.matvec import _matvec
from expfam_jax.models._ridge.system import Solved, System, TooFewDigits

# The preconditioner's default rank is this times √n, up to a number of entries in all.
_RANK_PER_ROOT, _FACTOR_ENTRIES = 7, 2**26


class _Preconditioner(NamedTuple):
    """FᵀF + shift, where F Fᵀ has these eigenvalues and eigenvectors."""

    factor: Array
    values: Array
    vectors: Array
    shift: Array

    def smooth(self, columns: Array) -> Array:
        """Its inverse times `shift`."""
        inner = dot(self.vectors.T, dot(self.factor, columns)) / (self.values[:, None] + self.shift)
        return columns - dot(dot(self.vectors, inner).T, self.factor).T


class _State(NamedTuple):
    """One column per output, each in its own `unit` so that squares stay in range."""

    solution: Array
    residual: Array
    direction: Array
    product: Array
    target: Array
    unit: Array
    steps: Array
    breakdown: Array
    length: Array
    """That of the last step, or zero."""


def default_rank(n: int) -> int:
    return min(n, max(64, min(_RANK_PER_ROOT * math.isqrt(n), _FACTOR_ENTRIES // n)))


def precondition(padded: System, count: int, rank: int) -> _Preconditioner:
    """With room for the default rank of any `count` of points that is padded to this size."""
    size, room = len(padded.x), rank
    if rank == default_rank(count) and can_pad(padded):
        room = max(rank, default_rank(size), default_rank(size * 8 // 9))
    return _precondition(padded, np.int32(rank), room)


def by_cg(system: System, rank: int, tol: float, max_steps: int, line: Progress) -> Solved:
    """The steps in a loop on the host, which reports and which Ctrl-C stops."""
    line.update(f"building a preconditioner of rank {rank}")
    count, system = len(system.x), system.padded()
    preconditioner, state = precondition(system, count, rank), _start(system, None, tol)
    if system.x.dtype == np.float32:
        # Beyond this the steps in float32 are many, and their answer is mostly rounding.
        shift, largest = float(np.min(system.alpha)), np.asarray(preconditioner.values)[-1]
        if np.finfo(np.float32).eps * largest > shift / 8 > 0:
            raise TooFewDigits
    while _unfinished(state, max_steps):
        state = _step(system, preconditioner, state)
        line.step(_excess(state))
    coefficients, status, steps = _judge(system, *_finish(state))
    return unpadded(coefficients, count), status, steps


@compiled(static_argnames="rank")
def by_traced_cg(system: System, rank: int, tol: float, max_steps: int) -> Solved:
    """The same steps in a compiled loop. A derivative costs one more solve."""
    fixed = lax.stop_gradient(system)
    step = functools.partial(_step, fixed, _precondition(fixed, rank, rank))

    def solve(_: Any, b: Array) -> Any:
        start = _start(fixed, b, tol)
        return _finish(lax.while_loop(lambda state: _unfinished(state, max_steps), step, start))

    apply = functools.partial(_apply, system)
    solved = lax.custom_linear_solve(apply, system.b, solve, symmetric=True, has_aux=True)
    return _judge(system, *solved)


def _apply(system: System, v: Array) -> Array:
    """(S K S + alpha) v."""
    scaled = system.scale * v
    product = _matvec(system.kernel, system.x, scaled[:, 0] if v.shape[1] == 1 else scaled, None)
    return system.scale * product.reshape(v.shape) + system.alpha * v


@compiled
def _judge(system: System, z: Array, outcome: tuple[Array, Array]) -> Solved:
    # The recurrence's residual falls on where the true one is held up by rounding.
    return system.judge(z, _apply(*lax.stop_gradient((system, z))), *outcome)


@compiled(static_argnames="room")
def _precondition(system: System, rank: Any, room: int) -> _Preconditioner:
    # A fixed key: the pivots change the number of steps, and the answer only within the tolerance.
    given = system.kernel, system.x, system.scale[:, 0], jax.random.key(0)
    partial = pivoted_cholesky(*given, rank, room)
    values, vectors = jnp.linalg.eigh(dot(partial.factor, partial.factor.T))
    shift = system.alpha + jnp.maximum(partial.residual, 0).sum() / (system.weights > 0).sum()
    # With a smaller shift, rounding would make the inverse indefinite.
    shift = jnp.maximum(shift, 32 * jnp.finfo(values.dtype).eps * values[-1])
    return _Preconditioner(partial.factor, jnp.maximum(values, 0), vectors, shift)


@compiled
def _start(system: System, b: Array | None, tol: float) -> _State:
    b = system.b if b is None else b
    unit = jnp.where(b.any(axis=0), jnp.abs(b).max(axis=0), 1)
    b, scale, eps = b / unit, system.scale, jnp.finfo(b.dtype).eps
    total, size = jnp.sum(scale**2), _norm(b)
    spread = _norm(b - scale * jnp.sum(scale * b, axis=0) / total)
    spread = jnp.where(spread > 16 * eps * size, spread, size) / jnp.sqrt(total)
    # A residual r moves the prediction at z by at most |r| · √(k(z, z) / 4 alpha).
    peak = jnp.abs(checked_diagonal(system.kernel, system.x)).max()
    target = tol * spread * 2 * jnp.sqrt(system.alpha / jnp.where(peak == 0, 1, peak))
    target = jnp.maximum(target, eps * jnp.maximum(size, 1)).astype(b.dtype)
    zero, breakdown = jnp.zeros_like(b), ~jnp.isfinite(target).all()
    return _State(
        zero, b, zero, jnp.ones_like(unit), target, unit, jnp.int32(0), breakdown, 0 * unit
    )


@compiled
def _step(system: System, preconditioner: _Preconditioner, state: _State) -> _State:
    residual, active = state.residual, _norm(state.residual) > state.target
    smoothed = preconditioner.smooth(residual)
    product = jnp.sum(residual * smoothed, axis=0)
    direction = jnp.where(active, smoothed + product / state.product * state.direction, 0)
    image = _apply(system, direction)
    curvature = jnp.sum(direction * image, axis=0)
    positive = (curvature > 0) & (product > 0) & jnp.isfinite(curvature)
    length = jnp.where(positive, product / curvature, 0)
    return state._replace(
        solution=state.solution + length * direction,
        residual=residual - length * image,
        direction=direction,
        product=product,
        length=length,
        steps=state.steps + 1,
        breakdown=jnp.any(active & ~positive),
    )


@compiled
def _unfinished(state: _State, max_steps: int) -> Array:
    unmet = jnp.any(_norm(state.residual) > state.target)
    return unmet & ~state.breakdown & (state.steps < max_steps)


@compiled
def _finish(state: _State) -> tuple[Array, tuple[Array, Array]]:
    met = jnp.all(_norm(state.residual) <= state.target)
    status = jnp.where(state.breakdown, Status.STALLED, jnp.where(met, Status.OK, Status.MAX_STEPS))
    return state.solution * state.unit, (status.astype(np.int32), state.steps)


@compiled
def _excess(state: _State) -> Array:
    return jnp.max(_norm(state.residual) / state.target)


def _norm(columns: Array) -> Array:
    return jnp.sqrt(jnp.sum(columns**2, axis=0))
