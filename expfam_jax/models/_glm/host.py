"""Fitting from data on the host: in float64, a block at a time, and with no copy of the columns."""

from typing import Any, NamedTuple

import jax
import numpy as np

from expfam_jax._core.blocks import own_threads, reduce_blocks
from expfam_jax._core.errors import Status
from expfam_jax._core.namespace import host_float64
from expfam_jax.maxent import _passes
from expfam_jax.maxent._features import Features, Projected
from expfam_jax.maxent._host_whiten import whiten
from expfam_jax.models._glm import terms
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
from expfam_jax.optimize._loop import Stopping, minimize_on_host

# Sums of raw squares lose the square of this factor, which standard errors can still spare.
_GAIN = 300.0


class Unsupported(Exception):
    """Some response cannot occur. The first pass shows that, so none is spent on checking."""


class Blocks(NamedTuple):
    response: Response
    features: Features
    cases: terms.Cases

    def total(self, fn: Any, coefficients: np.ndarray | None) -> Any:
        def one(rows: slice) -> Any:
            x = None if coefficients is None else self.features.take(rows).values  # type: ignore[attr-defined]
            return fn(self.response, take(self.cases, rows), x, coefficients)

        def add(a: Any, b: Any) -> Any:
            return jax.tree.map(np.add, a, b)

        return reduce_blocks(one, add, self.features.shape[0], self.features.width)


def take(cases: terms.Cases, rows: Any) -> terms.Cases:
    return jax.tree.map(lambda leaf: np.asarray(leaf[rows], np.float64), cases)


def fit(
    rows: Blocks, count: float, alpha: float, intercept: bool, tolerance: float, max_steps: int
) -> dict[str, Any]:
    with np.errstate(all="ignore"), own_threads(rows.features.shape[0], rows.features.width):
        response = rows.response
        survey = rows.total(lambda response, cases, *_: terms.survey(response, cases), None)
        if survey.unsupported:
            raise Unsupported
        with host_float64():
            scale = Scale(*map(np.asarray, scale_of(response, survey)))
        rows, design = _whitened(rows, intercept, np.sqrt(alpha) * scale.softness)
        objective = Objective.of(rows, design, scale, response, alpha)
        stopping = objective.stopping(response, tolerance, max_steps)
        start, result = _minimize(objective, rows, survey.offset, stopping)
        hessian = objective.hessian(result.x)
        verdict = judge(objective, start, result.x, hessian, result.status)
        ending = {"status": verdict.status, "steps": np.asarray(result.steps)}
        if verdict.status not in (Status.OK, Status.INFEASIBLE):
            return ending
        figures = conclude(objective, response, result.x, hessian, verdict.flat, count)
        return figures | ending | {"separating": culprits(objective, verdict.runaway)}


def _whitened(rows: Blocks, intercept: bool, softness: float) -> tuple[Blocks, Design]:
    features, shares, columns = rows.features, rows.cases.shares, rows.features.shape[1]
    frame = whiten(
        features, shares, np.ones(columns, bool),
        softness=np.full(columns, softness), quick=False, about_mean=intercept,
    )  # fmt: skip
    frame, centre = least_norm(frame), frame.mean * intercept
    inner, rank = (centre, frame.basis), frame.basis.shape[1]
    if frame.delicate or frame.gain > _GAIN:
        rows = rows._replace(features=_passes.kept(Projected(features, *inner)))
        inner = np.zeros(rank), np.eye(rank)
    return rows, Design.of(frame, centre, frame.mean, inner, intercept)


def _minimize(
    objective: Objective, rows: Blocks, offset: np.ndarray, stopping: Stopping
) -> tuple[np.ndarray, Any]:
    """Return the plain start and the minimum. A sample of many rows gives a better start, and the
    Hessian for as long as BFGS keeps it good."""
    offsets = [offset]
    if rows.cases.offset is not None:  # one of these keeps η in a domain with one end
        offsets += [rows.cases.offset.min(axis=0), rows.cases.offset.max(axis=0)]
    starts = objective.starts(np.array(offsets))
    evaluate, hessians = _Remembering(objective), []
    candidates = list(starts)
    drawn = _passes.sample(rows.features, rows.cases.shares, least=100, most=600)
    if drawn is not None:
        cases = take(rows.cases, drawn[0].index)._replace(shares=drawn[1])
        small = objective._replace(rows=Blocks(rows.response, _passes.kept(drawn[0]), cases))
        rough = Stopping(tolerance=3e-3, max_steps=12)
        guess = minimize_on_host(small.value_and_grad, starts[0], rough, small.hessian, reuse=0.5)
        # Rows that the sample missed can make its answer worse than none.
        if guess.status == Status.OK and _is_near(
            evaluate(guess.x), small.value_and_grad(starts[0])
        ):
            candidates, hessians = [guess.x], [small.hessian(guess.x)]
    first = next((x for x in candidates if np.isfinite(evaluate(x)[0])), None)
    if first is None or not np.isfinite(evaluate(first)[1]).all():
        raise _passes.NotFinite

    def hessian(x: np.ndarray) -> np.ndarray:
        return hessians.pop() if hessians else objective.hessian(x)

    reuse = 0.0 if drawn is None else 0.3
    return starts[0], minimize_on_host(evaluate, first, stopping, hessian, reuse=reuse)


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
