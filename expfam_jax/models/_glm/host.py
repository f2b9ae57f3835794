"""Fitting from data on the host: in float64, a block at a time, and with no copy of the columns."""

from typing import Any

import jax
import numpy as np

from expfam_jax._core.blocks import own_threads
from expfam_jax._core.errors import Status
from expfam_jax.maxent import _passes
from expfam_jax.maxent._features import Columns, Dense, Features, Projected
from expfam_jax.maxent._host_whiten import whiten
from expfam_jax.models._glm import terms
from expfam_jax.models._glm.blocks import Blocks, place
from expfam_jax.models._glm.objective import (
    Design,
    Objective,
    Scale,
    conclude,
    culprits,
    judge,
    least_norm,
    scale_of,
)
from expfam_jax.models._glm.response import Response
from expfam_jax.optimize._loop import Minimum, Stopping, minimize_on_host

# Sums of raw squares lose the square of this factor, which standard errors can still spare.
_GAIN = 300.0
# Many rows get their own Hessian at this whitened gradient, one Newton step from the end.
_NEAR = 4e-6


class Unsupported(Exception):
    """Some response cannot occur. The first pass shows that, so none is spent on checking."""


def fit(
    response: Response,
    features: Features,
    cases: terms.Cases,
    count: float,
    alpha: float,
    intercept: bool,
    tolerance: float,
    max_steps: int,
) -> dict[str, Any]:
    """To be called under `host_float64`."""
    with np.errstate(all="ignore"), own_threads(features.shape[0], features.width):
        placed = place(cases)
        survey = terms.survey(response, placed)
        if survey.unsupported:
            raise Unsupported
        scale = Scale(*map(np.asarray, scale_of(response, survey)))
        softness = np.sqrt(alpha) * scale.softness
        features, design = _whitened(features, cases.shares, intercept, softness)
        drawn = _passes.sample(features, cases.shares, least=100, most=1000)
        rows = Blocks(features, placed, exact=drawn is None)
        objective = Objective.of(rows, design, scale, response, alpha)

        offsets = [survey.offset]
        if cases.offset is not None:  # one of these keeps η in a domain with one end
            offsets += [cases.offset.min(axis=0), cases.offset.max(axis=0)]
        starts, sample = objective.starts(np.array(offsets)), None
        if drawn is not None:
            some = jax.tree.map(lambda leaf: leaf[drawn[0].index], cases)._replace(shares=drawn[1])
            sample = objective._replace(rows=Blocks(drawn[0].take(slice(None)), place(some)))
        result = _minimize(objective, sample, starts, objective.stopping(tolerance, max_steps))

        hessian = objective.hessian(result.x)
        verdict = judge(objective, starts[0], result.x, hessian, result.status)
        ending = {"status": verdict.status, "steps": np.asarray(result.steps)}
        if verdict.status not in (Status.OK, Status.INFEASIBLE):
            return ending
        figures = conclude(objective, result.x, hessian, verdict.flat, count)
        return figures | ending | {"separating": culprits(objective, verdict.runaway)}


def _whitened(
    features: Features, shares: np.ndarray, intercept: bool, softness: float
) -> tuple[Features, Design]:
    columns = features.shape[1]
    frame = whiten(
        features, shares, np.ones(columns, bool),
        softness=np.full(columns, softness), quick=False, about_mean=intercept,
        single=_in_float32(features),
    )  # fmt: skip
    frame, centre = least_norm(frame), frame.mean * intercept
    inner, rank = (centre, frame.basis), frame.basis.shape[1]
    if frame.delicate or frame.gain > _GAIN:
        features = _passes.kept(Projected(features, *inner))
        inner = np.zeros(rank), np.eye(rank)
    return features, Design.of(frame, centre, frame.mean, inner, intercept)


def _in_float32(features: Features) -> np.ndarray:
    """Such columns are collinear within their own rounding, which float64 would take for signal."""
    assert isinstance(features, Columns | Dense)
    columns = features.columns if isinstance(features, Columns) else features.values.T
    return np.array([column.dtype == np.float32 for column in columns], bool)


def _minimize(
    objective: Objective, sample: Objective | None, starts: np.ndarray, stopping: Stopping
) -> Minimum:
    """A sample of many rows gives a better start, and a Hessian for all but the last step."""
    evaluate, candidates, hessians = _Remembering(objective), list(starts), []
    if sample is not None:
        plain, rough = sample.value_and_grad(starts[0]), Stopping(tolerance=3e-3, max_steps=12)
        guess = minimize_on_host(sample.value_and_grad, starts[0], rough, sample.hessian, reuse=0.5)
        # Rows that the sample missed can make its answer worse than none.
        if guess.status == Status.OK and _is_near(evaluate(guess.x), plain):
            candidates, hessians = [guess.x], [sample.hessian(guess.x)]
    x = next((x for x in candidates if np.isfinite(evaluate(x)[0])), None)
    if x is None or not np.isfinite(evaluate(x)[1]).all():
        raise _passes.NotFinite
    if sample is None:
        return minimize_on_host(evaluate, x, stopping, objective.hessian)

    def hessian(x: np.ndarray) -> np.ndarray:
        return hessians.pop() if hessians else objective.hessian(x)

    near = stopping._replace(tolerance=max(_NEAR, stopping.tolerance))
    first = minimize_on_host(evaluate, x, near, hessian, reuse=0.3)
    if first.status == Status.MAX_STEPS:
        return first
    rest = stopping._replace(max_steps=stopping.max_steps - first.steps)
    last = minimize_on_host(evaluate, first.x, rest, objective.hessian, reuse=0.3)
    return last._replace(steps=first.steps + last.steps)


def _is_near(whole: tuple[float, np.ndarray], plain: tuple[float, np.ndarray]) -> bool:
    """Whether the gradient at a guess is no worse than one spread, or than at the plain start."""
    bound = max(1.0, float(np.linalg.norm(plain[1])))
    return bool(np.isfinite(whole[0]) and np.linalg.norm(whole[1]) < bound)


class _Remembering:
    """The objective's value and gradient, without a second pass for the same point."""

    def __init__(self, objective: Objective) -> None:
        self._objective, self._x = objective, np.empty(0)

    def __call__(self, x: np.ndarray) -> tuple[float, np.ndarray]:
        if not np.array_equal(x, self._x):
            self._x, self._answer = x, self._objective.value_and_grad(x)
        return self._answer
