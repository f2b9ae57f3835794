"""Exact sums over all the states of a few spins, without a list of them.

The spins are cut in two halves. A state's energy is that of each half plus a bilinear term, so the
table of all energies is one matrix product of the halves' own short lists.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from expfam_jax._core.arrays import dot
from expfam_jax._core.errors import Status
from expfam_jax._special import logsumexp
from expfam_jax.optimize._drivers import Traced
from expfam_jax.optimize._loop import minimize
from expfam_jax.optimize._objective import Evaluation
from expfam_jax.optimize._stopping import Stopping

MOST_STATES = 2**24
_BLOCK_STATES = 2**16


@dataclasses.dataclass(frozen=True)
class Space:
    """So many `spins` with so many `values` each, numbered from zero.

    A spin's features are ±1 if `signed`, and else the indicators of all its values but the last.
    η holds a field for each feature, then a coupling for each two features of different spins.
    Arrays that are kept hold 32 bits, since JAX shares a constant between its two precisions.
    """

    spins: int
    values: int
    signed: bool

    @property
    def basis(self) -> np.ndarray:
        """The features of each value."""
        return np.array([[-1], [1]]) if self.signed else np.eye(self.values, dtype=int)[:, :-1]

    @property
    def width(self) -> int:
        return self.spins * (self.values - 1)

    @property
    def size(self) -> int:
        return self.width + self.width * (self.width - self.values + 1) // 2

    @property
    def listable(self) -> bool:
        return self.values**self.spins <= MOST_STATES

    @functools.cached_property
    def owners(self) -> np.ndarray:
        """The spin of each feature."""
        return np.arange(self.spins).repeat(self.values - 1)

    @functools.cached_property
    def pairs(self) -> tuple[np.ndarray, ...]:
        return tuple(np.int32(np.nonzero(self.owners[:, None] < self.owners)))  # type: ignore[arg-type]

    def features(self, codes: Any, dtype: Any) -> Array:
        return jnp.asarray(self.basis, dtype)[codes].reshape(*codes.shape[:-1], -1)

    def pack(self, vector: Array, matrix: Array) -> Array:
        return jnp.concatenate([vector, matrix[..., self.pairs[0], self.pairs[1]]], axis=-1)

    def unpack(self, eta: Array) -> tuple[Array, Array]:
        """The fields, and the couplings as a symmetric matrix."""
        upper = jnp.zeros((*eta.shape[:-1], self.width, self.width), eta.dtype)
        upper = upper.at[..., self.pairs[0], self.pairs[1]].set(eta[..., self.width :])
        return eta[..., : self.width], upper + upper.mT

    @functools.cached_property
    def halves(self) -> list[np.ndarray]:
        """All the states of each half."""
        if not self.listable:
            raise ValueError(
                f"{self.spins} spins have {self.values}^{self.spins} states, and an exact result "
                "needs a sum over them, which is limited to 2^24. Use the member's `gibbs` for "
                "draws, `estimate_log_partition` for A, and models.ising or models.potts to fit."
            )
        counts = self.spins - self.spins // 2, self.spins // 2
        return [
            np.array([*itertools.product(range(self.values), repeat=n)], np.int32) for n in counts
        ]


def energies(space: Space, eta: Array) -> Array:
    """ηᵀφ, with an axis for the states of each half."""
    left, right = _factors(space, eta)
    return dot(left, right.T)


def log_partition(space: Space, eta: Array) -> Array:
    left, right = _factors(space, eta)
    rows = len(left)
    while rows * len(right) > _BLOCK_STATES and rows > 1:
        rows //= space.values
    block = jax.checkpoint(lambda own: logsumexp(dot(own, right.T).ravel()), prevent_cse=False)
    return logsumexp(jax.lax.map(block, left.reshape(-1, rows, left.shape[1])))


def chances(space: Space, eta: Array) -> Array:
    """In the shape of `energies`."""
    return jax.nn.softmax(energies(space, eta), axis=None)


def codes_at(space: Space, row: Array, column: Array) -> Array:
    first, second = (jnp.asarray(half, np.int32) for half in space.halves)
    return jnp.concatenate([first[row], second[column]], axis=-1)


def draw(space: Space, eta: Array, uniforms: Array) -> Array:
    """States from two uniforms each: a row of the table, and then a column in it."""
    table = chances(space, eta)
    by_row, within = jnp.cumsum(table.sum(axis=1)), jnp.cumsum(table, axis=1)
    row = jnp.searchsorted(by_row, uniforms[..., 0] * by_row[-1])
    goal, column = uniforms[..., 1] * within[row, -1], jnp.zeros_like(row)
    for bit in range(table.shape[1].bit_length())[::-1]:
        further = jnp.minimum(column + 2**bit, table.shape[1])
        column = jnp.where(within[row, further - 1] < goal, further, column)
    return codes_at(space, row, column)


def solve(
    space: Space, mu: Array, penalty: Callable[[Array], Array] | None = None
) -> tuple[Array, Array, Array, Array]:
    """The η with the moments μ, a status, the direction in which A is flattest, and the steps.

    On the boundary the gradient vanishes too, but so does the curvature along the way out.
    """
    eps = jnp.finfo(mu.dtype).eps

    def evaluate(eta: Array, _: bool) -> Evaluation:
        value, mean = jax.value_and_grad(log_partition, 1)(space, eta)
        hessian = _second_moments(space, chances(space, eta)) - jnp.outer(mean, mean)
        value, grad = value - dot(eta, mu), mean - mu
        if penalty is not None:
            value, grad = value + penalty(eta), grad + jax.grad(penalty)(eta)
            hessian += jax.hessian(penalty)(eta)
        return Evaluation(value, grad, hessian, hessian)

    stopping = Stopping(tolerance=0.0, gradient_noise=4 * eps, floor=-1.0, checked_elsewhere=True)
    result = minimize(Traced(), evaluate, jnp.zeros_like(mu), stopping)
    curvatures, directions = jnp.linalg.eigh(result.aux)
    flat = ~(curvatures[0] > eps**0.7)
    status = jnp.where(flat, Status.INFEASIBLE, result.status)
    return result.x, status, directions[:, 0], result.steps


def _factors(space: Space, eta: Array) -> tuple[Array, Array]:
    """Two matrices, whose rows have the energies as their inner products."""
    fields, couplings = space.unpack(eta)
    a, b = (space.basis[half].reshape(len(half), -1).astype(eta.dtype) for half in space.halves)
    cut = a.shape[1]

    def own(x: Any, part: slice) -> Array:
        return jnp.sum(x * (fields[part] + dot(x, couplings[part, part]) / 2), axis=1)

    left = [dot(a, couplings[:cut, cut:]), own(a, slice(cut)), jnp.ones_like(eta, shape=len(a))]
    right = [b, jnp.ones_like(eta, shape=len(b)), own(b, slice(cut, None))]
    return jnp.column_stack(left), jnp.column_stack(right)


def _second_moments(space: Space, table: Array) -> Array:
    """E[φφᵀ], the Gram matrix of φ under the chances, at the cost of two matrix products.

    Each entry of φφᵀ is a function of one half times one of the other, and few of those differ.
    """
    (left, rows), (right, columns) = _products(space)
    return dot(dot(left.T.astype(table.dtype), table), right.astype(table.dtype))[rows, columns]


@functools.lru_cache(maxsize=4)
def _products(space: Space) -> list[tuple[np.ndarray, np.ndarray]]:
    """For each half: those functions at each of its states, and which goes with each entry."""
    # A function names one feature of each spin, counting from one, or zero for none.
    single = np.zeros((space.width, space.spins), np.int16)
    single[np.arange(space.width), space.owners] = np.arange(space.width) % (space.values - 1) + 1
    names = np.vstack([single, single[space.pairs[0]] + single[space.pairs[1]]])
    values, out = np.column_stack([np.ones(space.values), space.basis]).astype(np.int8), []
    for half, part in zip(
        space.halves, np.split(names, [space.halves[0].shape[1]], 1), strict=True
    ):
        part, place = np.unique(part, axis=0, return_inverse=True)
        a, b = part[:, None], part[None]
        # The square of ±1 is one. Two indicators of one spin are equal, or never both hold.
        product = a ^ b if space.signed else np.maximum(a, b)
        never = ((a != b) & (a > 0) & (b > 0)).any(axis=-1)
        powers = space.values ** np.arange(part.shape[1])
        distinct, index = np.unique(np.where(never, -1, product @ powers), return_inverse=True)
        functions = np.tile((distinct >= 0).astype(np.int8), (len(half), 1))
        for spin, power in enumerate(powers):
            functions *= values[half[:, spin, None], distinct // power % space.values]
        out.append(
            (
                functions,
                index.astype(np.int32).reshape(never.shape)[np.ix_(place.ravel(), place.ravel())],
            )
        )
    return out
