"""Overlap weights (Li, Morgan and Zaslavsky, 2018): each row's chance of being in the other arm.

The chances are a logistic regression's, whose score equations say that the arms are balanced.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from expfam_jax._core.errors import ConvergenceError, InfeasibleError, Status
from expfam_jax._core.public import Late
from expfam_jax._glm import host
from expfam_jax._glm.problem import Problem as GLMProblem
from expfam_jax._inference.regression import Regression
from expfam_jax._rows import passes
from expfam_jax._rows.sources import Source, subset
from expfam_jax._tables.tables import Table, some
from expfam_jax._tables.terms import Term, features_of
from expfam_jax.maxent._balance.arms import Arm
from expfam_jax.maxent._dual.fit import Fit, Settings
from expfam_jax.maxent._dual.penalty import Bounds
from expfam_jax.maxent._feasibility.failure import Naming
from expfam_jax.maxent._weighting import Weighting, fingerprint_of, pose, require_finite_rows

special = Late("scipy.special")

# A factor with more levels is absorbed. The GLM waits longer, for the covariance that it reports.
_MANY_LEVELS = 100


class Regressors(NamedTuple):
    """The terms, with the members that the GLM's solver asks of its predictors."""

    table: Table
    terms: Sequence[Term]
    source: Source

    def fitted(self, intercept: bool) -> np.ndarray:
        """All columns but each plain factor's first level, for which the intercept stands."""
        return np.array([bool(t.numeric or i) for t in self.terms for i in range(len(t.labels))])

    def largest_factor(self, least: int) -> tuple[Source, np.ndarray, slice] | None:
        """So that very many levels cost no Hessian of their own."""
        sizes = [0 if term.numeric else len(term.levels) for term in self.terms]
        if sizes[at := int(np.argmax(sizes))] <= min(least, _MANY_LEVELS):
            return None
        before, after = self.terms[:at], self.terms[at + 1 :]
        start = sum(len(term.labels) for term in before)
        codes = self.table.levels(self.terms[at].factor).codes.astype(np.int32)
        return features_of(self.table, [*before, *after]), codes, slice(start, start + sizes[at])


def overlap_arms(
    regressors: Regressors, members: dict[Any, np.ndarray], prior: np.ndarray, settings: Settings
) -> tuple[dict[Any, Arm], np.ndarray, np.ndarray]:
    """The two arms; weights on all rows for the population that they share; and its means."""
    features, signs = regressors.source, np.ones(len(prior))
    signs[next(iter(members.values()))] = -1
    centre, shares = passes.mean(features, prior / prior.sum()), prior / prior.sum()
    logits, slopes, intercept, steps = _logistic(regressors, centre, signs, shares, settings)
    reference = shares * special.expit(-signs * logits)
    reference /= reference.sum()
    target, arms = passes.mean(features, reference), {}
    bounds, spread = Bounds(target, target, 0 * target), passes.spread(features)
    for name, rows in members.items():
        part, sign = subset(features, rows), signs[rows[0]]
        own, other = (shares[rows] @ special.expit(s * logits[rows]) for s in (sign, -sign))
        # These are the weights of the logit distance, between ratios of 0 and 1 + own/other.
        weights, rate = reference[rows] / reference[rows].sum(), own / (own + other)
        fit = Fit(
            status=Status.OK, steps=steps, weights=weights[prior[rows] > 0],
            multipliers=-sign * rate * slopes,
            intercept=rate * (np.log(own / other) - sign * intercept), centre=centre,
            moments=passes.mean(part, weights), binding=np.ones(len(target), bool),
            size=abs(centre) + spread, scale=spread, distorted=False,
        )  # fmt: skip
        within, _, problem = pose(part, bounds, prior[rows], (0, 1 + own / other), "logit")
        weighting = Weighting(part, within, weights, problem, fit, [], fingerprint_of(part))
        arms[name] = Arm(rows, weighting, float(prior[rows].sum()))
    return arms, reference, target


def _logistic(
    regressors: Regressors,
    centre: np.ndarray,
    signs: np.ndarray,
    shares: np.ndarray,
    settings: Settings,
) -> tuple[np.ndarray, np.ndarray, float, int]:
    """Each row's log odds of the sign +1, their slopes, their value at `centre`, and the steps."""
    features, naming = regressors.source, Naming.of(regressors.terms)
    if not np.isfinite(centre).all():
        require_finite_rows("data", features, naming)
    chosen = (signs + 1) / 2
    is_level = np.array([not term.numeric for term in regressors.terms for _ in term.labels])
    has = [passes.total(features, shares * (signs == sign)) > 0 for sign in (-1, 1)]
    if (alone := is_level & (has[0] != has[1])).any():
        cure = "Drop its rows, which have no counterpart, or merge levels"
        raise _separation(np.flatnonzero(alone), "A level occurs in only one arm", cure, naming)
    problem: Any = GLMProblem("bernoulli", np.empty((len(signs), 0)), chosen, {}, weights=shares)
    problem.predictors = regressors
    figures = host.fit(problem, 0.0, (settings.tolerance, settings.max_steps), settings.on_step)
    status, steps = Status(int(figures.status)), int(figures.steps)
    coefficients = np.asarray(figures.by_term.coefficients)[:, 0]
    fitted = np.flatnonzero(regressors.fitted(True))
    slopes = np.bincount(fitted, coefficients[1:], len(centre))
    intercept = coefficients[0] + centre @ slopes
    logits = passes.scores(features, centre, slopes) + intercept
    if status == Status.INFEASIBLE:
        which, cure = "some rows", "Drop the rows that have no counterpart, or balance fewer terms"
        if np.all((signs * logits)[shares > 0] > 0):
            which, cure = "every row", "Drop a covariate that gives the treatment away"
        cause = f"The terms tell for certain the arm of {which}"
        raise _separation(fitted[figures.by_term.separating[1:]], cause, cure, naming)
    if status != Status.OK:
        raise ConvergenceError(
            f"The propensity score stopped short of a maximum after {steps} steps "
            f"({status.name}). Raise `max_steps`, or balance fewer terms.",
            status=status,
            steps=steps,
        )
    # The intercept has lost digits if a column lies far from zero.
    chances = special.expit(logits)
    lost = shares @ (chosen - chances) / (shares @ (chances * (1 - chances)))
    return logits + lost, slopes, intercept + lost, steps


def _separation(columns: np.ndarray, cause: str, cure: str, naming: Naming) -> InfeasibleError:
    return InfeasibleError(
        f"The arms are separated, mainly by {some([naming.labels[j] for j in columns])}. {cause}, "
        f"so no logistic propensity score fits. {cure}.",
        constraints=list(dict.fromkeys(naming.owners[j] for j in columns)),
    )


class Propensity:
    """How overlap weights move with the rows that their logistic regression was fitted to."""

    def __init__(self, features: Source, arms: dict[Any, Arm]) -> None:
        rows, count = features.shape
        self._signed, curvature = np.zeros((2, rows))
        for sign, arm in zip((-1, 1), arms.values(), strict=True):
            own: Any = arm.weighting
            most = own.problem.ratio_bounds[1] * np.where(own.shares > 0, own.shares, 1)
            self._signed[arm.rows] = sign * own.weights
            curvature[arm.rows] = own.weights * np.maximum(1 - own.weights / most, 1e-16)
        self._regression = Regression(features, curvature, np.ones(count, bool), np.zeros(count))

    def influence(self, terms: np.ndarray) -> np.ndarray:
        """What its fit adds to the `terms` that an estimate would have if the chances were known.

        The stacked estimating equations reduce to a regression under the logistic curvature.
        """
        signed = self._signed
        values = np.divide(terms, signed, out=np.zeros(len(terms)), where=signed != 0)
        return signed * self._regression.fit(values)[0] - terms
