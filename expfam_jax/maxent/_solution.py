"""What `solve` returns, made differentiable through the conditions that it meets."""

from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp

from expfam_jax._core.arrays import dot
from expfam_jax._core.compiling import compiled
from expfam_jax._core.errors import Status, nan_unless
from expfam_jax._core.outcome import Outcome
from expfam_jax._core.pytree import Pytree
from expfam_jax._core.sums import row_products
from expfam_jax._rows.whitening import Roles, whiten
from expfam_jax._special import log_or_minus_inf
from expfam_jax.maxent._dual.fit import Fit
from expfam_jax.maxent._dual.links import BoundedLink, Link, divergence, entropy
from expfam_jax.maxent._dual.penalty import Bounds
from expfam_jax.maxent._dual.solver import Solver, State
from expfam_jax.optimize._implicit import implicit_root

# Rows that the prior excludes matter only to derivatives in the prior. Keep those finite.
_LARGEST_EXCLUDED_SCORE = 30.0


class Solution(Pytree, Outcome):
    """The distribution closest to the prior that meets the targets. NaN unless `ok`.

    Attributes:
        weights: One per row, summing to one: wᵢ = qᵢ exp(λᵀfᵢ − A), with q the prior's shares.
        multipliers: λ, one per column. Not unique if columns are collinear.
        log_partition: A = log Σ qᵢ exp(λᵀfᵢ). Under `ratio_bounds`, the constant that makes the
            clipped weights sum to one.
        entropy: −Σ wᵢ log wᵢ.
        kl: Σ wᵢ log(wᵢ/qᵢ), the divergence from the prior.
        status: A `Status`, as an integer.
        steps: How many steps the optimiser took.
    """

    weights: jax.Array
    multipliers: jax.Array
    log_partition: jax.Array
    entropy: jax.Array
    kl: jax.Array
    status: jax.Array
    steps: jax.Array
    _log_weights: jax.Array | None = None

    @property
    def log_weights(self) -> jax.Array:
        """log wᵢ. If `log_prior` was given, it is also right where wᵢ underflows."""
        return _logs(self.weights) if self._log_weights is None else self._log_weights

    def _with_rows(self, cut: Callable[[jax.Array], jax.Array]) -> Self:
        logs = None if self._log_weights is None else cut(self._log_weights)
        return self._replace(weights=cut(self.weights), _log_weights=logs)


@compiled
def _logs(weights: jax.Array) -> jax.Array:
    return nan_unless(weights == weights, log_or_minus_inf(weights))


def assemble(
    solver: Solver,
    end: State,
    fit: Fit[jax.Array],
    features: jax.Array,
    prior: jax.Array,
    bounds: Bounds[jax.Array],
    link: Link | BoundedLink,
    differentiable: bool,
    sharp: tuple[jax.Array, Any] | None,
) -> Solution:
    """Turn the solver's last state, found on stopped inputs, into a function of the inputs.

    Unless it is to be `differentiable`, the terms that are zero and only carry derivatives are
    left out. `sharp` holds the logarithms of the prior, and the tilts of `temper`.
    """
    stop, centre = jax.lax.stop_gradient, fit.centre
    allowed = prior > 0 if sharp is None else sharp[0] > -jnp.inf
    multipliers, intercept, scores = end.point.multipliers * fit.binding, fit.intercept, end.scores
    weights, log_mass = end.weights, jnp.zeros_like(intercept)
    log_ratio = jnp.where(allowed, link.log_ratios(scores), 0)
    if sharp is None:
        log_prior = jnp.log(jnp.where(allowed, prior, 1))
    else:
        log_prior = jnp.where(allowed, sharp[0] + sharp[1], 0)

    def weigh(scores: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        """The weights, their log ratios to the prior, and the log of the normaliser."""
        scores = link.log_ratios(scores)
        peak = stop(jnp.max(jnp.where(allowed, scores + log_prior, -jnp.inf)))
        scores = scores - peak
        scores = jnp.where(allowed, scores, jnp.minimum(scores, _LARGEST_EXCLUDED_SCORE))
        raw = jnp.exp(scores + log_prior) * jnp.where(allowed, 1, prior)
        mass = raw.sum()
        return raw / mass, scores - jnp.log(mass), peak + jnp.log(mass)

    if differentiable:
        basis, edge = end.frame.basis, bounds.lower
        if end.point.proximal is not None:  # nearby, the intervals that bind act as equalities
            above = end.point.proximal.aim(end.point.multipliers) >= end.point.proximal.bounds.upper
            edge = jnp.where(fit.binding, jnp.where(above, bounds.upper, bounds.lower), 0)
            roles = Roles.of(fit.binding, solver.bounds.standard_error)
            basis = whiten(solver.rows, solver.start().weights, roles).basis
        centred = features - centre
        limit = 1e9 * jnp.maximum(fit.size, abs(centre))
        centred = jnp.where(allowed[:, None], centred, jnp.clip(centred, -limit, limit))
        whitened, moving = dot(centred, basis), dot(centred, multipliers) + intercept
        base = jnp.where(allowed, scores + (moving - stop(moving)), moving)

        def scores_at(x: jax.Array) -> jax.Array:
            return base + row_products(whitened, x[1:]) + (0 if link.normalised else x[0])

        def dual(x: jax.Array) -> jax.Array:
            """As the solver's, but with the prior as a factor, so that a zero has a derivative."""
            scores, change = scores_at(x), dot(basis, x[1:])
            weights, _, value = weigh(scores)
            if not link.normalised:
                beyond = scores - link.log_ratios(scores)
                value = jnp.exp(value) * (1 + jnp.sum(weights * beyond)) - x[0]
            soft = bounds.standard_error * (multipliers + change)
            return value + jnp.sum(soft**2) / 2 - dot(edge - centre, change)

        x = implicit_root(jax.grad(dual), jnp.zeros(1 + len(centre), centre.dtype))
        weights, log_ratio, log_mass = weigh(scores_at(x))
        multipliers = multipliers + dot(basis, x[1:])
        intercept = intercept + (0 if link.normalised else x[0])
    log_partition = log_mass - intercept + dot(centre, multipliers)
    log_weights = None
    if sharp is not None:
        log_weights = jnp.where(allowed, log_prior + log_ratio, -jnp.inf)
        log_ratio = jnp.where(allowed, log_ratio + sharp[1], 0)
    fields = (
        weights,
        multipliers,
        log_partition,
        entropy(weights),
        divergence(weights, prior, log_ratio),
    )
    ok = fit.status == Status.OK
    *figures, logs = jax.tree.map(lambda field: nan_unless(ok, field), (*fields, log_weights))
    return Solution(*[*figures, fit.status, fit.steps, logs])
