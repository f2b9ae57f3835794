"""The penalised loss in whitened coordinates, and what its minimum tells, for NumPy and JAX."""

from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from expfam_jax._core.errors import Status
from expfam_jax._core.namespace import Array, branch, dot, namespace
from expfam_jax.models._glm import terms
from expfam_jax.models._glm.response import Response
from expfam_jax.optimize._factor import inverse_factor
from expfam_jax.optimize._loop import Stopping

# A direction of no return is followed this many times further, to see that the loss stays down.
_PROBE = 4.0


class Rows(Protocol):
    """The data, wherever they lie."""

    @property
    def cases(self) -> terms.Cases: ...

    def predictor(self, coefficients: Array) -> Array:
        """[1, x]·coefficients."""

    def loss_and_sums(self, response: Response, coefficients: Array) -> tuple[Array, Array]:
        """The mean loss, and [1, x]ᵀ times the rows' weighted slopes."""

    def moments(self, weights: Array) -> Array:
        """[1, x]ᵀ diag(w) [1, x] for each row w of `weights`."""


def bordered(mass: Array, first: Array, second: Array) -> Array:
    return namespace(second).block([[mass.reshape(1, 1), first[None]], [first[:, None], second]])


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


@jax.jit
def scale_of(response: Response, survey: terms.Survey) -> Scale:
    response, mean = response.knowing(survey.known), survey.statistic
    core, eps = response.core, jnp.finfo(mean.dtype).eps
    eta, status = core._invert(mean, eps * abs(mean))
    eta = jnp.where(status == Status.OK, eta, core._start(mean.dtype))
    fisher = response.curvature(eta)
    factor = jax.lax.rsqrt(fisher) if core._size == 1 else inverse_factor(fisher)
    square = jnp.sum(factor * dot(survey.square, factor))
    spread = jnp.maximum(square - jnp.sum(dot(mean, factor) ** 2), 8 * eps * square) / core._size
    spread = jnp.where(spread > 0, spread, 1) if response.dispersed else jnp.maximum(spread, 1)
    noise = 8 * eps * dot(jnp.sqrt(jnp.diagonal(survey.square) / spread), abs(factor))
    softness = jnp.exp(-jnp.mean(jnp.log(jnp.diagonal(fisher))) / 2)
    return Scale(eta, factor * jnp.sqrt(spread), spread, noise, softness)


def least_norm(frame: Any) -> Any:
    """Take the null directions out of the basis, which picks one answer for collinear columns."""
    xp, size = namespace(frame.basis), frame.size[:, None]
    lengths = xp.linalg.norm(size * frame.null, axis=0)
    null = size * frame.null / xp.where(lengths > 0, lengths, 1)  # orthonormal in these units
    return frame._replace(basis=frame.basis - dot(null, dot(null.T, size * frame.basis)) / size)


class Design(NamedTuple):
    """Whitened columns z, of which the first is the constant if there is an intercept."""

    summed: Array
    """z = [1, x]·summed, for the x that `Rows` sums over."""
    given: Array
    """The same for the caller's x."""
    constant: Array
    """The combination of z that is nearest to the constant 1."""
    collinear: Array
    """For the intercept and each column, whether others can stand in for it."""
    size: Array
    """The spread of the caller's columns, after a 1 for the intercept."""
    magnitude: Array
    """Their root mean square, likewise."""

    @classmethod
    def of(
        cls, frame: Any, centre: Array, mean: Array, inner: tuple[Array, Array], intercept: bool
    ) -> "Design":
        """`inner` is the centre and the basis that whiten the x that is summed over."""
        xp = namespace(centre)

        def affine(centre: Array, basis: Array) -> Array:
            full = xp.concatenate([-dot(centre, basis)[None], basis])
            first = xp.eye(len(full), 1, dtype=full.dtype)
            return xp.concatenate([first, full], axis=1) if intercept else full

        one = xp.ones(1, centre.dtype)
        constant = dot(mean, frame.basis)
        if intercept:
            constant = xp.concatenate([one, 0 * constant])
        null = xp.concatenate([dot(centre, frame.null)[None], frame.size[:, None] * frame.null])
        faint = xp.finfo(centre.dtype).eps ** (1 / 3) * xp.max(abs(null), axis=0)
        size = xp.concatenate([one, xp.where(frame.spread > 0, frame.spread, frame.size)])
        collinear = xp.any(abs(null) > faint, axis=1)
        given, magnitude = affine(centre, frame.basis), xp.concatenate([one, frame.size])
        return cls(affine(*inner), given, constant, collinear, size, magnitude)


class Objective(NamedTuple):
    """The unknown is Θ, flattened, with η = zΘSᵀ + offset."""

    rows: Rows
    response: Response
    design: Design
    scale: Scale
    penalty: Array
    """The Hessian of the ridge, which also pins the coordinates that stand for no column."""

    @classmethod
    def of(
        cls, rows: Rows, design: Design, scale: Scale, response: Response, alpha: Array
    ) -> "Objective":
        xp, slopes, s = namespace(design.given), design.given[1:], scale.whitener
        metric = dot(s.T, dot(response.ridge_metric().astype(s.dtype), s)) / scale.spread
        ridge = xp.kron(dot(alpha * slopes.T, slopes), metric)
        idle = xp.repeat(xp.all(design.given == 0, axis=0), len(s))
        return cls(rows, response, design, scale, ridge + xp.diag(idle.astype(s.dtype)))

    def coefficients(self, x: Array, transform: Array) -> Array:
        s = self.scale.whitener
        return dot(transform, dot(x.reshape(-1, len(s)), s.T))

    def over_rows(self, kernel: Any, x: Array) -> Any:
        eta = self.rows.predictor(self.coefficients(x, self.design.summed))
        return jax.tree.map(namespace(x).asarray, kernel(self.response, self.rows.cases, eta))

    def value_and_grad(self, x: Array) -> tuple[Array, Array]:
        coefficients = self.coefficients(x, self.design.summed)
        loss, sums = self.rows.loss_and_sums(self.response, coefficients)
        grad = dot(self.design.summed.T, dot(sums, self.scale.whitener)).reshape(-1)
        pull, spread = dot(self.penalty, x), self.scale.spread
        return loss / spread + dot(x, pull) / 2, grad / spread + pull

    def hessian(self, x: Array) -> Array:
        t, s = self.design.summed, self.scale.whitener / self.scale.spread**0.5
        (a, b), place = np.triu_indices(len(s)), np.zeros(s.shape, np.int32)
        place[a, b] = place[b, a] = range(len(a))
        curvatures = self.over_rows(terms.curvatures, x)
        pairs = curvatures[:, a, b].T if len(s) > 1 else curvatures.reshape(1, -1)
        blocks = dot(t.T, dot(self.rows.moments(pairs), t))[place].transpose(2, 3, 0, 1)
        blocks = dot(s.T, dot(blocks, s)).transpose(0, 2, 1, 3)
        return blocks.reshape(x.size, x.size) + self.penalty

    def starts(self, offsets: Array) -> Array:
        """For each of some typical offsets, the x at which η is as near the best constant."""
        xp = namespace(offsets)
        theta = xp.linalg.solve(self.scale.whitener, (self.scale.eta - offsets).T).T
        return (self.design.constant[:, None] * theta[:, None, :]).reshape(len(offsets), -1)

    def stopping(self, tolerance: Array, max_steps: Array) -> Stopping:
        xp = namespace(self.penalty)
        noise = xp.tile(self.scale.noise, len(self.design.constant))
        # Without a dispersion, the likelihood itself says what is small.
        unit = 1 if self.response.dispersed else xp.sqrt(self.scale.spread)
        return Stopping(tolerance=tolerance / unit, gradient_noise=noise, max_steps=max_steps)


class Verdict(NamedTuple):
    status: Array
    runaway: Array
    """A direction in which the likelihood rises for ever, or zeros."""
    flat: Array
    """The projector onto the directions that are then without curvature."""


def judge(objective: Objective, start: Array, x: Array, hessian: Array, status: Array) -> Verdict:
    """Tell a minimum from separation, where the gradient vanishes only as x goes to infinity."""
    xp = namespace(x)
    eps = xp.finfo(x.dtype).eps
    curvatures, vectors = xp.linalg.eigh(xp.where(xp.isfinite(hessian), hessian, 0))
    curvatures = curvatures / xp.maximum(curvatures[-1], 1)
    status = xp.asarray(status, xp.int32)

    def probe() -> Verdict:
        value, grad = objective.value_and_grad(x)
        unresolved = (status == Status.OK) & (curvatures[0] < 16 * eps)
        verdict = plain()._replace(status=xp.where(unresolved, Status.STALLED, status))
        # The stricter cut leaves out directions that are merely weak, and would hide the rise.
        for cut in (100 * eps, eps**0.5):
            flat = dot(vectors * (curvatures < cut), vectors.T)
            move = dot(flat, x - start)
            rise = objective.value_and_grad(x + _PROBE * move)[0] - value
            slack = 64 * eps * (1 + abs(value)) + _PROBE * dot(abs(grad), abs(move))
            endless = (rise <= slack) & (curvatures[0] < cut)
            found = Verdict(xp.asarray(Status.INFEASIBLE), move, flat)
            pairs = zip(found, verdict, strict=True)
            verdict = Verdict(*(xp.where(endless, a, b) for a, b in pairs))
        return verdict._replace(status=verdict.status.astype(xp.int32))

    def plain() -> Verdict:
        return Verdict(status, xp.zeros_like(x), xp.zeros_like(hessian))

    return branch(curvatures[0] < eps**0.5, probe, plain)


def conclude(
    objective: Objective, x: Array, hessian: Array, flat: Array, count: Array
) -> dict[str, Array]:
    """The fit's figures in the caller's units. `count` is the total weight."""
    xp, design, scale = namespace(x), objective.design, objective.scale
    inverse = xp.linalg.inv(hessian + flat)
    parameters = x.size - xp.sum(inverse * objective.penalty)
    deviance, pearson, likelihood = objective.over_rows(terms.misfit, x)
    freedom, dispersion = count - parameters, xp.ones((), x.dtype)
    if objective.response.dispersed:
        dispersion = pearson * count / xp.where(freedom > 1e-6 * count, freedom, xp.nan)
        peak = xp.asarray(terms.peak(objective.response, objective.rows.cases, deviance))
        likelihood = xp.where(deviance > 0, peak - 0.5, xp.inf)

    # Relative to the columns' sizes, so that no square of a size is formed.
    back = xp.kron(design.given * design.size[:, None], scale.whitener / xp.sqrt(scale.spread))
    covariance = dot(back, dot(inverse, back.T)) * (dispersion / count)
    lost = xp.sum(dot(back, flat) ** 2, axis=1) > xp.finfo(x.dtype).eps ** 0.5 * xp.sum(back**2, 1)
    k = len(scale.whitener)
    doubt = xp.where(xp.repeat(design.collinear, k), xp.nan, xp.where(lost, xp.inf, 0))
    doubt, size = doubt.astype(x.dtype), xp.repeat(design.size, k)
    variance = xp.diagonal(covariance)
    errors = xp.sqrt(xp.where(variance == 0, 1, variance)) * (variance != 0) / size + doubt
    coefficients = objective.coefficients(x, design.given)
    summands = dot(design.magnitude, abs(coefficients))
    return {
        "coefficients": coefficients,
        "_cancellation": xp.max(summands / xp.linalg.norm(scale.whitener, axis=1)),
        "errors": errors.reshape(-1, k),
        "covariance": covariance / size / size[:, None] + (doubt + doubt[:, None]),
        "dispersion": dispersion,
        "deviance": deviance * count,
        "log_likelihood": likelihood * count,
        "count": count,
        "degrees_of_freedom": freedom,
        "collinear": design.collinear,
    }


def culprits(objective: Objective, runaway: Array) -> Array:
    """For the intercept and each column, whether it has a large part in the runaway direction."""
    xp, design = namespace(runaway), objective.design
    parts = xp.max(abs(objective.coefficients(runaway, design.given)), axis=1) * design.size
    largest = xp.max(parts[1:], initial=0)
    alone = largest < 1e-3 * parts[0]
    return xp.concatenate([alone[None], ~alone & (parts[1:] > largest / 5)])
