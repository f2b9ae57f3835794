"""What a solution tells, in the caller's units: coefficients, errors and measures of fit."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from expfam_jax._core.arrays import Array, dot
from expfam_jax._glm import terms
from expfam_jax._glm.model import Model
from expfam_jax._glm.verdict import Solution
from expfam_jax._glm.weights import Size
from expfam_jax._inference.sandwich import Meat
from expfam_jax._inference.unseen import is_unseen
from expfam_jax._inference.wald import Covariance
from expfam_jax._rows.fold import Rows, add
from expfam_jax._rows.rounding import epsilon


class Means(NamedTuple):
    """Over the rows. Pearson's statistic has its place by what it estimates, if anything."""

    deviance: Array
    likelihood: Array
    dispersion: Array | None
    overdispersion: Array | None


class Totals(NamedTuple):
    deviance: Array | np.floating
    log_likelihood: Array | np.floating
    dispersion: Array | np.floating
    overdispersion: Array | np.floating | None
    observations: Array | np.floating
    freedom: Array | np.floating


class ByTerm(NamedTuple):
    """Each has a row for the intercept and for each column. The last three ask for a warning."""

    coefficients: Array
    errors: Array
    collinear: Array
    separating: Array
    unseen: Array

    @classmethod
    def without_errors(cls, coefficients: np.ndarray) -> "ByTerm":
        none = np.zeros(len(coefficients), bool)
        return cls(coefficients, np.full(coefficients.shape, np.nan), none, none, none)


class Figures(NamedTuple):
    by_term: ByTerm
    totals: Totals
    cancellation: Array | np.floating
    status: Array | np.int32
    steps: Array | np.int32
    covariance: Covariance = Covariance()
    edge: Any = None
    """The rows whose means lie on the edge of their domain."""

    def only(self, fitted: np.ndarray) -> "Figures":
        """Leave out the other columns."""
        if fitted.all():
            return self
        kept = np.flatnonzero(np.append(True, fitted))
        (matrix, basis, white), k = self.covariance, self.by_term.errors.shape[1]
        if matrix is not None:
            flat = (kept[:, None] * k + np.arange(k)).ravel()
            matrix, basis = matrix[flat][:, flat], basis[flat]  # type: ignore[index]
        by_term = ByTerm._make(each[kept] for each in self.by_term)
        return self._replace(by_term=by_term, covariance=Covariance(matrix, basis, white))


def means_of(rows: Rows, cases: terms.Cases, loss: Any, scores: Array) -> Means:
    sums = rows.bare().fold(terms.misfit, add, (cases, scores), loss)[0]
    (deviance, pearson, likelihood), response = sums, loss.response
    excess = pearson if terms.is_counted(response) else None
    return Means(deviance, likelihood, pearson if response.dispersed else None, excess)


def totals_of(model: Model, means: Means, freedom: Array) -> Totals:
    return model.rows.run(_totals, _with_likelihood(model, means), model.size, freedom)


def conclude(model: Model, solution: Solution, means: Means, meat: Meat | None = None) -> Figures:
    """With a `meat`, the errors are those of a sandwich."""
    means, short = _with_likelihood(model, means), solution._replace(scores=None)  # type: ignore[arg-type]
    return model.rows.run(_conclude, short, means, model.size, meat, model.free)


def _with_likelihood(model: Model, means: Means) -> Means:
    """With a dispersion, the likelihood follows from the final deviance."""
    rows, response, cases, size, _ = model
    if not response.has_likelihood:
        return means._replace(likelihood=means.likelihood * np.nan)
    if not response.dispersed:
        return means
    peak = rows.bare().fold(terms.peak, add, cases, response, means.deviance, size)[0]
    return means._replace(likelihood=(peak - 0.5) * (size.count / size.total))


def _totals(means: Means, size: Size, freedom: Array) -> Totals:
    (deviance, likelihood, pearson, excess), total = means, size.total
    per_freedom = total / jnp.where(freedom > 1e-6 * size.count, freedom, jnp.nan)
    dispersion: Array = jnp.ones_like(deviance)
    if pearson is not None:
        dispersion, likelihood = pearson * per_freedom, jnp.where(deviance > 0, likelihood, jnp.inf)
    excess = None if excess is None else excess * per_freedom
    return Totals(deviance * total, likelihood * total, dispersion, excess, size.count, freedom)


def _conclude(
    solution: Solution, means: Means, size: Size, meat: Meat | None, free: Array | None
) -> Figures:
    design, verdict, x = solution.setup.design, solution.verdict, solution.x
    scale, k = design.scale, len(design.scale.whitener)
    hessian = solution.hessian + verdict.flat
    inverse, parameters = jnp.linalg.inv(hessian), x.size + solution.absorbed
    if free is not None:
        inverse, parameters = inverse * (free & free[:, None]), parameters - jnp.sum(~free)
    parameters -= jnp.sum(inverse * solution.setup.ridge.hessian)
    totals = _totals(means, size, size.count - parameters)
    if meat is None:
        white = inverse * (totals.dispersion / size.total)
    else:  # the last term passes on a dispersion of NaN
        factor = meat.correction(size.count, totals.freedom)
        white = meat.between(inverse) * factor / size.total + 0 * totals.dispersion

    # From x to the coefficients times their columns' spreads, so that no spread is squared.
    back = jnp.kron(design.given * design.size[:, None], scale.whitener / jnp.sqrt(scale.spread))
    influence, usual = dot(back, inverse), jnp.sum(back**2, axis=1)
    unseen = jnp.zeros(len(back), bool)
    if solution.barrier is not None:  # the means on the edge fix these
        unseen = jnp.sum(influence * back, axis=1) < 1e3 * solution.barrier * usual
    if meat is not None:
        unseen |= is_unseen(influence, hessian, meat.unseen)
    endless = jnp.sum(dot(back, verdict.flat) ** 2, axis=1) > epsilon(x) ** 0.5 * usual
    collinear, spread = jnp.repeat(design.collinear, k), jnp.repeat(design.size, k)
    unseen &= ~(endless | collinear)
    void = jnp.where(collinear | unseen, jnp.nan, jnp.where(endless, jnp.inf, 0)).astype(x.dtype)

    scaled = dot(back, dot(white, back.T))
    variance, matrix = jnp.diagonal(scaled), scaled / spread / spread[:, None]
    errors = jnp.sqrt(jnp.where(variance == 0, 1, variance)) * (variance != 0) / spread + void
    covariance = Covariance(matrix + (void + void[:, None]), back / spread[:, None], white)
    coefficients, unseen = design.coefficients(x), unseen.reshape(-1, k).any(axis=1)
    separating = design.culprits(verdict.runaway)
    by_term = ByTerm(coefficients, errors.reshape(-1, k), design.collinear, separating, unseen)
    summands = dot(design.magnitude, abs(coefficients))
    cancellation = jnp.max(summands / jnp.linalg.norm(scale.whitener, axis=1))
    return Figures(by_term, totals, cancellation, verdict.status, solution.steps, covariance)
