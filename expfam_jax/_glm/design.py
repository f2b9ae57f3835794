"""The coordinates in which a GLM is solved, and the way back to the caller's.

The unknown is Θ, flattened, with η = zΘSᵀ + offset: z is a constant and the whitened columns, and
S whitens the entries of η.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from expfam_jax._core.arrays import Array, Flag, Scalar, dot
from expfam_jax._core.errors import Status
from expfam_jax._glm import terms
from expfam_jax._glm.response import Response
from expfam_jax._rows.whitening import Frame
from expfam_jax.optimize._factor import inverse_factor


class Scale(NamedTuple):
    """What the responses alone say."""

    eta: Array
    """The best η for all rows at once."""
    whitener: Array
    """S, for which η = Sθ gives the loss over `spread` a unit Hessian there."""
    spread: Array
    noise: Array
    """The rounding of that loss's slope in each entry of θ."""
    softness: Array
    """The spread that a penalty of 1 adds to each column."""
    offset: Array
    """The mean of the rows' offsets."""


def scale_of(response: Response, survey: terms.Survey) -> Scale:
    linked, mean = response.knowing(survey.known), survey.statistic
    response = linked.canonical
    core, eps = response.core, jnp.finfo(mean.dtype).eps
    eta, status = core._invert(mean, eps * abs(mean))
    eta = jnp.where(status == Status.OK, eta, core._start(mean.dtype))
    fisher = response.curvature(eta)
    factor = jax.lax.rsqrt(fisher) if core._size == 1 else _whitener(fisher, response.shared)
    square = jnp.sum(factor * dot(survey.square, factor))
    spread = jnp.maximum(square - jnp.sum(dot(mean, factor) ** 2), 8 * eps * square) / core._size
    spread = jnp.where(spread > 0, spread, 1) if response.dispersed else jnp.maximum(spread, 1)
    noise = 8 * eps * dot(jnp.sqrt(jnp.diagonal(survey.square) / spread), abs(factor))
    softness = jnp.exp(-jnp.mean(jnp.log(jnp.diagonal(fisher))) / 2)
    eta = linked.predictor(eta)
    rate = abs(jax.jvp(linked.natural, (eta,), (jnp.ones_like(eta),))[1][0])
    whitener = factor * jnp.sqrt(spread) / rate
    return Scale(eta, whitener, spread, noise, softness / rate, survey.offset)


def _whitener(fisher: jax.Array, shared: tuple[int, ...]) -> jax.Array:
    """Triangular with the `shared` entries last, so that no other entry of θ moves them."""
    order = np.argsort(np.isin(np.arange(len(fisher)), shared), kind="stable")
    back = np.ix_(np.argsort(order), np.argsort(order))
    return inverse_factor(fisher[np.ix_(order, order)])[back] if shared else inverse_factor(fisher)


class Design(NamedTuple):
    """Each vector has an entry for the intercept, and then one for each column."""

    given: Array
    """z = [1, x]·given."""
    constant: Array
    """The combination of z that is nearest to the constant 1."""
    collinear: Array
    """Whether other columns can stand in for this one."""
    size: Array
    """The spread of the caller's columns."""
    magnitude: Array
    """Their root mean square."""
    scale: Scale

    @classmethod
    def of(cls, frame: Frame, scale: Scale, intercept: Flag | bool) -> "Design":
        # Taking the null directions out of the basis picks one answer for collinear columns.
        size, centre = frame.size[:, None], frame.mean * intercept
        lengths = jnp.linalg.norm(size * frame.null, axis=0)
        unit = size * frame.null / jnp.where(lengths > 0, lengths, 1)  # orthonormal in these units
        basis = frame.basis - dot(unit, dot(unit.T, size * frame.basis)) / size

        def after(first: Flag | int, rest: Array) -> jax.Array:
            return jnp.append(jnp.asarray(first, centre.dtype), rest)

        given = jnp.pad(basis, (1, 0)).at[0].set(after(intercept, -dot(centre, basis)))
        constant = after(intercept, dot(frame.mean - centre, basis))
        null = abs(jnp.vstack([dot(centre, frame.null), size * frame.null]))
        faint = jnp.finfo(centre.dtype).eps ** (1 / 3) * jnp.max(null, axis=0)
        spread = jnp.where(frame.spread > 0, frame.spread, frame.size)
        collinear = jnp.any(null > faint, axis=1)
        return cls(given, constant, collinear, after(1, spread), after(1, frame.size), scale)

    def coefficients(self, x: Array) -> Array:
        s = self.scale.whitener
        return dot(self.given, dot(x.reshape(-1, len(s)), s.T))

    def starts(self, offsets: tuple[Array, ...]) -> tuple[Array, Array]:
        """For each typical offset, the x at which η is as near the best constant; and x's noise."""
        theta = jnp.linalg.solve(self.scale.whitener, (self.scale.eta - jnp.stack(offsets)).T).T
        starts = (self.constant[:, None] * theta[:, None, :]).reshape(len(offsets), -1)
        return starts, jnp.tile(self.scale.noise, len(self.constant))

    def culprits(self, runaway: Array) -> Array:
        """Which terms have a large part in a direction in which the likelihood rises for ever."""
        parts = jnp.max(abs(self.coefficients(runaway)), axis=1) * self.size
        largest = jnp.max(parts[1:], initial=0)
        alone = largest < 1e-3 * parts[0]
        return jnp.concatenate([alone[None], ~alone & (parts[1:] > largest / 5)])


class Ridge(NamedTuple):
    """The penalty, which also pins the coordinates that stand for no column."""

    hessian: Array

    @classmethod
    def of(cls, design: Design, response: Response, alpha: Scalar) -> "Ridge":
        slopes, s = design.given[1:], design.scale.whitener
        metric = dot(s.T, dot(response.ridge_metric().astype(s.dtype), s)) / design.scale.spread
        pinned = jnp.repeat(jnp.all(design.given == 0, axis=0), len(s))
        penalty = jnp.kron(dot(alpha * slopes.T, slopes), metric)
        return cls(penalty + jnp.diag(pinned.astype(s.dtype)))

    def __call__(self, x: jax.Array) -> jax.Array:
        return dot(x, dot(self.hessian, x)) / 2

    def curvature(self, x: jax.Array, grad: jax.Array, v: jax.Array) -> jax.Array:
        return dot(self.hessian, v)
