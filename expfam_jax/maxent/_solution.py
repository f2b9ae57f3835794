"""What `solve` returns, made differentiable through the conditions that it meets."""

import jax
import jax.numpy as jnp

from expfam_jax._core.errors import Status, nan_unless
from expfam_jax._core.namespace import dot
from expfam_jax._core.pytree import Pytree
from expfam_jax.maxent._device import Progress, whiten
from expfam_jax.maxent._dual import BoundedLink, Link, divergence, entropy
from expfam_jax.maxent._features import sum_rows
from expfam_jax.maxent._penalty import Bounds
from expfam_jax.optimize._implicit import implicit_root

# Rows that the prior excludes matter only to derivatives in the prior. Keep those finite.
_LARGEST_EXCLUDED_SCORE = 30.0


class Solution(Pytree):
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

    @property
    def ok(self) -> jax.Array:
        return self.status == Status.OK


def assemble(
    end: Progress,
    centred: jax.Array,
    centre: jax.Array,
    unit: jax.Array,
    prior: jax.Array,
    bounds: Bounds,
    link: Link,
    *,
    differentiable: bool,
) -> Solution:
    """Turn the solver's last state, found on stopped inputs, into a function of the inputs.

    `centred`, `centre` and `bounds` are in multiples of `unit`. Unless it is to be
    `differentiable`, the terms that are zero and only carry derivatives are left out.
    """
    stop, allowed = jax.lax.stop_gradient, prior > 0
    dual, edge = end.dual, bounds.lower
    base = jnp.where(allowed, end.scores, 0)
    if dual.penalty is not None:  # nearby, the intervals that bind act as equalities
        binding = ~dual.penalty.slack(dual.multipliers)
        above = dual.penalty.aim(dual.multipliers) >= dual.penalty.bounds.upper
        edge = jnp.where(binding, jnp.where(above, bounds.upper, bounds.lower), 0)
        dual = dual._replace(multipliers=dual.multipliers * binding)
        if differentiable:
            shares = (allowed / allowed.sum()).astype(centre.dtype)
            fixed = Bounds(centre, centre, stop(bounds.standard_error))
            rows = stop(centred) * allowed[:, None] * binding
            basis = whiten(rows, centre * binding, shares, fixed).basis
            dual = dual._replace(basis=basis * binding[:, None])
    if differentiable:
        scores = dot(centred, dual.multipliers) + dual.intercept
        base = jnp.where(allowed, base + (scores - stop(scores)), scores)
    log_prior = jnp.log(jnp.where(allowed, prior, 1))

    def weigh(scores: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        """The weights, their log ratios to the prior, and the log of the normaliser."""
        if isinstance(link, BoundedLink):
            scores = jnp.clip(scores, link.log_lower, link.log_upper)
        peak = stop(jnp.max(jnp.where(allowed, scores + log_prior, -jnp.inf)))
        scores = scores - peak
        scores = jnp.where(allowed, scores, jnp.minimum(scores, _LARGEST_EXCLUDED_SCORE))
        raw = jnp.exp(scores + log_prior) * jnp.where(allowed, 1, prior)
        mass = raw.sum()
        return raw / mass, scores - jnp.log(mass), peak + jnp.log(mass)

    def gradient(x: jax.Array) -> jax.Array:
        shift, theta = dual.split(x)
        whitened = dot(centred, dual.basis)
        weights, _, log_mass = weigh(base + dot(whitened, theta) + shift)
        aim = edge - centre - bounds.standard_error**2 * dual.moved(x).multipliers
        if not link.intercepts:
            return sum_rows(weights, whitened) - dot(aim, dual.basis)
        miss = jnp.exp(log_mass) * sum_rows(weights, whitened) - dot(aim, dual.basis)
        return jnp.concatenate([jnp.expm1(log_mass)[None], miss])

    final, scores = dual, base
    if differentiable:
        x = implicit_root(gradient, jnp.zeros(dual.size, centre.dtype))
        (shift, theta), final = dual.split(x), dual.moved(x)
        scores = base + dot(centred, dot(dual.basis, theta)) + shift
    weights, log_ratio, log_mass = weigh(scores)
    fields = (
        weights,
        final.multipliers / unit,
        log_mass - final.intercept + dot(centre, final.multipliers),
        entropy(weights),
        divergence(weights, prior, log_ratio),
    )
    ok = end.status == Status.OK
    return Solution(*(nan_unless(ok, f) for f in fields), status=end.status, steps=end.steps)  # type: ignore[misc]
