"""Fitting on a device: traceable, differentiable, and with sharded rows left where they are."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from expfam_jax._core.errors import Status
from expfam_jax._core.namespace import dot
from expfam_jax._core.sums import weighted_sum
from expfam_jax.maxent._device import Frame, power_of_two, whiten
from expfam_jax.maxent._dual import reuse_for
from expfam_jax.maxent._penalty import Bounds
from expfam_jax.models._glm import terms
from expfam_jax.models._glm.objective import (
    Design,
    Objective,
    bordered,
    conclude,
    culprits,
    judge,
    least_norm,
    scale_of,
)
from expfam_jax.models._glm.response import Response
from expfam_jax.optimize import newton
from expfam_jax.optimize._implicit import implicit_root
from expfam_jax.optimize._loop import minimize
from expfam_jax.optimize._search import with_gradient

stop = jax.lax.stop_gradient


class Whole(NamedTuple):
    x: Array
    cases: terms.Cases

    def predictor(self, coefficients: Array) -> Array:
        return dot(self.x, coefficients[1:]) + coefficients[0]

    def loss_and_sums(self, response: Response, coefficients: Array) -> tuple[Array, Array]:
        loss, total, slopes = terms.slopes(response, self.cases, self.predictor(coefficients))
        return loss, jnp.vstack([total, jax.vmap(weighted_sum, (1, None), 1)(slopes, self.x)])

    def moments(self, weights: Array) -> Array:
        def one(w: Array) -> Array:
            return bordered(w.sum(), weighted_sum(w, self.x), dot(self.x.T * w, self.x))

        return jax.lax.map(one, weights)


@jax.jit(static_argnames="intercept")
def fit(
    response: Response,
    rows: Whole,
    alpha: Array,
    intercept: bool,
    tolerance: Array,
    max_steps: Array,
) -> dict[str, Array]:
    """`rows.cases.shares` holds the weights as given, or None."""
    x, cases = rows
    weights = jnp.ones_like(x, shape=len(x)) if cases.shares is None else cases.shares
    count = weights.sum()
    cases = cases._replace(shares=weights / count)
    survey = terms.survey(*stop((response, cases)))
    valid = ~survey.unsupported & (alpha >= 0) & jnp.all(cases.shares >= 0) & (count > 0)
    for leaf in jax.tree.leaves((x, cases, alpha)):
        valid &= jnp.all(jnp.isfinite(leaf))

    scale = scale_of(stop(response), survey)
    block, design = _whitened(x, cases.shares, intercept, jnp.sqrt(stop(alpha)) * scale.softness)
    objective = Objective.of(Whole(block, cases), design, scale, response, alpha)
    fixed = stop(objective)
    start = _start(fixed, survey.offset, stop(cases.offset))
    stopping = fixed.stopping(tolerance, jnp.where(valid, max_steps, 1))
    optimizer = newton(reuse=reuse_for(len(x), start.size))
    result = minimize(
        with_gradient(fixed.value_and_grad), start, stopping, optimizer, fixed.hessian
    )

    best = implicit_root(lambda x: objective.value_and_grad(x)[1], result.x)
    hessian = objective.hessian(best)
    verdict = judge(fixed, start, result.x, stop(hessian), result.status)
    return conclude(objective, best, hessian, verdict.flat, count) | {
        "status": jnp.where(valid, verdict.status, Status.INVALID_INPUT).astype(jnp.int32),
        "steps": result.steps,
        "separating": culprits(fixed, verdict.runaway),
    }


def _whitened(x: Array, shares: Array, intercept: bool, softness: Array) -> tuple[Array, Design]:
    columns, shares = x.shape[1], stop(shares)
    if not columns:  # a column of zeros stands in, and is cut off again
        block, design = _whitened(jnp.zeros_like(shares)[:, None], shares, intercept, softness)
        cut = {name: getattr(design, name)[:1] for name in ("given", "size", "magnitude")}
        return block, design._replace(collinear=jnp.zeros(1, bool), **cut)
    used = (shares > 0)[:, None]
    unit = power_of_two(jnp.max(abs(stop(x)), axis=0, where=used, initial=0))
    mean = weighted_sum(shares, stop(x) / unit)
    centre, zeros = mean * intercept, jnp.zeros_like(mean)
    centred = x / unit - centre
    bounds = Bounds(zeros, zeros, softness / unit)
    frame = whiten(stop(centred) * used, centre, shares, bounds, about_mean=intercept)
    frame = least_norm(frame)
    block = dot(centred, frame.basis)
    per = unit[:, None]
    frame = Frame(frame.basis / per, frame.null / per, frame.size * unit, frame.spread * unit)
    inner = zeros, jnp.eye(columns, dtype=x.dtype)
    return block, Design.of(frame, centre * unit, mean * unit, inner, intercept)


def _start(objective: Objective, mean: Array, offset: Array | None) -> Array:
    if offset is None:
        return objective.starts(mean[None])[0]
    # One of these keeps η in a domain with one end.
    starts = objective.starts(jnp.stack([mean, offset.min(axis=0), offset.max(axis=0)]))
    return starts[jnp.argmin(jax.lax.map(lambda x: objective.value_and_grad(x)[0], starts))]
