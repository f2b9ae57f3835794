"""The dual of maximum entropy, A(λ) − λᵀt with A = log Σᵢ qᵢ exp(λᵀfᵢ), for NumPy and JAX alike.

Features are centred at the targets and whitened, so the unknown is θ with λ = Wθ, and for plain
equalities the dual is A alone. Its least value is minus the solution's divergence from the prior.
"""

from typing import NamedTuple

import numpy as np

from expfam_jax._core.errors import Status
from expfam_jax._core.namespace import Array, dot, namespace
from expfam_jax._core.pytree import Pytree
from expfam_jax.maxent._penalty import Penalty

# optax's line searches measure their slack relative to the value, which would start at zero.
OFFSET = -1.0

ROUND_STEPS = 80
"""After this many steps the whitening is renewed, in case it is what holds the solve back."""

_RENEWALS = 2
"""How many times the whitening may be renewed under the weights reached."""


class Tally(NamedTuple):
    """Sums over some rows, each in units of exp(peak)."""

    peak: Array
    mass: Array
    potential: Array
    moment: Array

    def merge(self, other: "Tally") -> "Tally":
        peak = np.maximum(self.peak, other.peak)
        a, b = np.exp(self.peak - peak), np.exp(other.peak - peak)
        return Tally(peak, *(a * x + b * y for x, y in zip(self[1:], other[1:], strict=True)))


class Link(Pytree):
    """How a row's score s becomes its weight: in proportion to q·exp(s)."""

    intercepts = 0
    """How many leading entries of the unknown are added to every score."""

    def weigh(self, scores: Array, log_prior: Array) -> tuple[Array, Array, Array]:
        """Return the weights in units of exp(peak), the peak, and the rows' summed potential."""
        xp = namespace(scores)
        if xp.ndim(log_prior) == 0:
            peak = scores.max()
            # Besides the guard, this keeps XLA from a fusion whose exponential is six times slower.
            peak = xp.where(xp.isfinite(peak), peak, 0)
            return xp.exp(scores - peak), peak + log_prior, 0.0
        return self.weigh(scores + log_prior, 0.0)

    def free(self, scores: Array, weights: Array) -> Array:
        """The weights of the rows that respond to their score; zero for the others."""
        return weights

    def value_and_grad(self, tally: Tally, intercept: Array) -> tuple[Array, Array]:
        return tally.peak + namespace(tally.moment).log(tally.mass), tally.moment / tally.mass

    def hessian(self, mass: Array, first: Array, second: Array) -> Array:
        """From the moments of order 0, 1 and 2 under the `free` weights."""
        mean = first / mass
        return second / mass - mean[:, None] * mean[None, :]


class BoundedLink(Link):
    """The weight is q·clip(exp(s)). Clipping rules out normalising, so an intercept does it."""

    log_lower: Array
    log_upper: Array

    intercepts = 1

    def weigh(self, scores: Array, log_prior: Array) -> tuple[Array, Array, Array]:
        xp = namespace(scores)
        log_ratio = xp.clip(scores, self.log_lower, self.log_upper)
        weights = xp.exp(log_ratio + log_prior)
        return weights, xp.zeros((), scores.dtype), (weights * (scores - log_ratio + 1)).sum()

    def free(self, scores: Array, weights: Array) -> Array:
        return weights * ((scores >= self.log_lower) & (scores <= self.log_upper))

    def value_and_grad(self, tally: Tally, intercept: Array) -> tuple[Array, Array]:
        xp = namespace(tally.moment)
        grad = xp.concatenate([xp.reshape(tally.mass - 1, (1,)), tally.moment])
        return tally.potential - intercept - 1, grad

    def hessian(self, mass: Array, first: Array, second: Array) -> Array:
        xp = namespace(first)
        return xp.block([[xp.reshape(mass, (1, 1)), first[None, :]], [first[:, None], second]])


class Dual(Pytree):
    """Turns sums over the rows into the dual's value, gradient and Hessian.

    A solve may take several rounds. Each starts at x = 0, from the `multipliers` and the
    `intercept` reached so far.
    """

    link: Link
    penalty: Penalty | None
    basis: Array
    multipliers: Array
    intercept: Array

    @property
    def size(self) -> int:
        return self.link.intercepts + self.basis.shape[1]

    def split(self, x: Array) -> tuple[Array, Array]:
        """The change of intercept, and θ."""
        return x[: self.link.intercepts].sum(), x[self.link.intercepts :]

    def moved(self, x: Array) -> "Dual":
        shift, theta = self.split(x)
        return self._replace(
            multipliers=self.multipliers + dot(self.basis, theta), intercept=self.intercept + shift
        )

    def value_and_grad(self, x: Array, tally: Tally) -> tuple[Array, Array]:
        here = self.moved(x)
        value, grad = self.link.value_and_grad(tally, here.intercept)
        if self.penalty is not None:
            extra, slope = self.penalty.value_and_grad(here.multipliers)
            value, grad = value + extra, grad + dot(slope, self.padded_basis())
        return value + OFFSET, grad

    def hessian(self, x: Array, grad: Array, mass: Array, first: Array, second: Array) -> Array:
        hessian = self.link.hessian(mass, first, second)
        if self.penalty is None:
            return hessian
        error = namespace(grad).linalg.norm(grad)
        root = self.padded_basis().T * self.penalty.root_curvature(self.moved(x).multipliers, error)
        return hessian + dot(root, root.T)

    def padded_basis(self) -> Array:
        """The map from the whole unknown to the multipliers."""
        return namespace(self.basis).pad(self.basis, ((0, 0), (self.link.intercepts, 0)))


def next_round(
    status: Array, moving: Array, distorted: Array, renewals: Array
) -> tuple[Array, Array]:
    """Whether to whiten anew, and whether there is a reason for another round at all.

    `moving` says that an interval's multiplier is still on its way.
    """
    xp = namespace(moving)
    troubled = xp.logical_or(distorted, status != Status.OK)
    renewed = ~moving & troubled & (renewals < _RENEWALS)
    return renewed, (moving | renewed | (status == Status.MAX_STEPS)) & (
        status != Status.INFEASIBLE
    )


def reuse_for(rows: int, columns: int) -> float:
    """`newton`'s option: recycle Hessians where one costs several passes."""
    return 0.25 if rows * columns**2 > 2_000_000 else 0.0


def floor(least_log_prior: Array, penalty: Penalty | None, low: Array, high: Array) -> Array:
    """A value that the dual of a feasible problem stays above, with a margin for rounding.

    No weights diverge from the prior by more than −log of its least entry. `low` and `high` are
    the range of the centred features.
    """
    worst = 0 if penalty is None else penalty.largest(low, high)
    return 1.01 * (least_log_prior - worst) - 0.1 + OFFSET


def entropy(weights: Array) -> Array:
    xp = namespace(weights)
    return 0 - (weights * xp.log(xp.where(weights > 0, weights, 1))).sum()


def divergence(weights: Array, prior: Array, log_ratio: Array) -> Array:
    """Σ w log(w/q), from terms that are each non-negative, so that a small one keeps its digits."""
    xp = namespace(weights)
    near = xp.abs(log_ratio) < 1
    excess = xp.where(near, prior * xp.expm1(xp.where(near, log_ratio, 0)), weights - prior)
    terms = weights * log_ratio - excess
    return xp.where(terms < 0, 0, terms).sum()
