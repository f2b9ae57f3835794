"""Conjugate gradients for (S K S + alpha) z = b, with a Nyström preconditioner and without K."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from expfam_jax._core.arrays import dot
from expfam_jax._core.compiling import compiled
from expfam_jax._core.padding import can_pad, unpadded
from expfam_jax._core.progress import Progress
from expfam_jax.kernels._features.nystrom import pivoted_cholesky
from expfam_jax.kernels._kernel import checked_diagonal
from expfam_jax.kernels._matrices.matvec import _matvec
from expfam_jax.models._ridge.system import Solved, System, TooFewDigits
from expfam_jax.optimize import _cg
from expfam_jax.optimize._drivers import Driver, Eager, Traced

# The preconditioner's default rank is this times √n, up to a number of entries in all.
_RANK_PER_ROOT, _FACTOR_ENTRIES = 7, 2**26


class _Preconditioner(NamedTuple):
    """FᵀF + shift, where F Fᵀ has these eigenvalues and eigenvectors."""

    factor: Array
    values: Array
    vectors: Array
    shift: Array

    def __call__(self, columns: Array) -> Array:
        """Its inverse times `shift`."""
        inner = dot(self.vectors.T, dot(self.factor, columns)) / (self.values[:, None] + self.shift)
        return columns - dot(dot(self.vectors, inner).T, self.factor).T


class InPlace(Eager):
    """Keeps the caller's precision, and leaves all arrays but scalars on their devices."""

    def run(self, fn: Callable[..., Any], *arguments: Any) -> Any:
        return jax.tree.map(lambda a: a if a.ndim else np.asarray(a), compiled(fn)(*arguments))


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
    preconditioner = precondition(system, count, rank)
    if system.x.dtype == np.float32:
        # Beyond this the steps in float32 are many, and their answer is mostly rounding.
        shift, largest = float(np.min(system.alpha)), np.asarray(preconditioner.values)[-1]
        if np.finfo(np.float32).eps * largest > shift / 8 > 0:
            raise TooFewDigits
    options = tol, max_steps, lambda _, new: line.step(new.excess)
    solved = solve(InPlace(), system, preconditioner, None, *options)
    coefficients, status, steps, error = _judge(system, *solved)
    return unpadded(coefficients, count), status, steps, error


@compiled(static_argnames="rank")
def by_traced_cg(system: System, rank: int, tol: float, max_steps: int) -> Solved:
    """The same steps in a compiled loop. A derivative costs one more solve."""
    fixed = lax.stop_gradient(system)
    preconditioner = _precondition(fixed, rank, rank)

    def inverse(_: Any, b: Array) -> Any:
        return solve(Traced(), fixed, preconditioner, b, tol, max_steps)

    apply = functools.partial(_apply, system)
    solved = lax.custom_linear_solve(apply, system.b, inverse, symmetric=True, has_aux=True)
    return _judge(system, *solved)


def solve(
    driver: Driver,
    system: System,
    preconditioner: _Preconditioner,
    b: Array | None,
    tol: float,
    max_steps: int,
    on_step: Callable[[_cg.Iterate, _cg.Iterate], Any] | None = None,
) -> tuple[Array, tuple[Array | np.ndarray, Array | np.ndarray]]:
    """z for `b`, or else for the system's own, with the status and the steps."""
    rhs, target, unit = _scaled(system, b, tol)
    scaled = _cg.System(rhs, target, preconditioner, max_steps=max_steps)
    found = _cg.conjugate_gradients(driver, functools.partial(_apply, system), scaled, on_step)
    return _in_units(found.x, unit), (found.status, found.steps)


@compiled
def _apply(system: System, v: Array) -> Array:
    """(S K S + alpha) v."""
    scaled = system.scale * v
    product = _matvec(system.kernel, system.x, scaled[:, 0] if v.shape[1] == 1 else scaled, None)
    return system.scale * product.reshape(v.shape) + system.alpha * v


@compiled
def _judge(system: System, z: Array, outcome: tuple[Array, Array]) -> Solved:
    # The recurrence's residual falls on where the true one is held up by rounding.
    fixed = lax.stop_gradient(system)
    *found, error = system.judge(z, _apply(fixed, lax.stop_gradient(z)), *outcome, _reach(fixed))
    return *found, lax.stop_gradient(error)  # type: ignore[return-value]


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
def _scaled(system: System, b: Array | None, tol: float) -> tuple[Array, Array, Array]:
    """b and its residual's target, each column in a unit that keeps squares in range; the units."""
    b = system.b if b is None else b
    unit = jnp.where(b.any(axis=0), jnp.abs(b).max(axis=0), 1)
    b, scale, eps = b / unit, system.scale, jnp.finfo(b.dtype).eps
    total, size = jnp.sum(scale**2), _norm(b)
    spread = _norm(b - scale * jnp.sum(scale * b, axis=0) / total)
    spread = jnp.where(spread > 16 * eps * size, spread, size) / jnp.sqrt(total)
    target = tol * spread / _reach(system)
    return b, jnp.maximum(target, eps * jnp.maximum(size, 1)).astype(b.dtype), unit


@compiled
def _in_units(z: Array, unit: Array) -> Array:
    return z * unit


def _reach(system: System) -> Array:
    """A residual r moves the prediction at z by at most |r| · √(k(z, z) / 4 alpha)."""
    peak = jnp.abs(checked_diagonal(system.kernel, system.x)).max()
    return jnp.sqrt(jnp.where(peak == 0, 1, peak) / system.alpha) / 2


def _norm(columns: Array) -> Array:
    return jnp.sqrt(jnp.sum(columns**2, axis=0))
