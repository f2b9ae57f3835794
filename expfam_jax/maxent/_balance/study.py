"""A balanced study, and the same one balanced again on fewer rows or fewer terms."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from expfam_jax._inference.regression import Regression
from expfam_jax._rows.sources import Source, subset
from expfam_jax._tables.tables import Table
from expfam_jax._tables.terms import Term, features_of
from expfam_jax.maxent._balance.arms import Arm, regression_on, weigh_arm
from expfam_jax.maxent._balance.overlap import Propensity, Regressors, overlap_arms
from expfam_jax.maxent._dual.fit import Settings
from expfam_jax.maxent._dual.penalty import Bounds
from expfam_jax.maxent._dual.problem import Problem
from expfam_jax.maxent._feasibility.failure import Naming


@dataclass(frozen=True, eq=False)
class Study:
    terms: Sequence[Term]
    features: Source
    arms: dict[Any, Arm]
    reference: np.ndarray
    """The weights that give the `target` means of the `features`."""
    target: np.ndarray
    adjusts: bool
    """Whether the regressions correct the means for what is left unbalanced."""
    overlap: bool
    """Whether the arms have overlap weights, or had them before `answering`."""
    settings: Settings

    @cached_property
    def weights(self) -> np.ndarray:
        weights = self.reference.copy()
        for arm in self.arms.values():
            if arm.weighting is not None:
                weights[arm.rows] = arm.weighting.weights
        return weights

    @cached_property
    def prior(self) -> np.ndarray:
        prior = np.zeros(len(self.reference))
        for rows, weighting, total in self.arms.values():
            prior[rows] = total * (weighting.shares if weighting else self.reference[rows])
        return prior

    @cached_property
    def regressions(self) -> dict[Any, Regression]:
        fitted = {name: arm.weighting for name, arm in self.arms.items() if arm.weighting}
        return {
            n: regression_on(w.features, w, w.fit.binding | self.adjusts) for n, w in fitted.items()
        }

    @cached_property
    def propensity(self) -> Propensity | None:
        return Propensity(self.features, self.arms) if self.overlap else None

    @property
    def problem(self) -> Problem:
        """That of any weighted arm. They differ only in their rows."""
        return next(arm.weighting.problem for arm in self.arms.values() if arm.weighting)

    def answering(self, answered: np.ndarray, names: Iterable[Any]) -> "Study":
        """In each of the arms named, weight the rows that answered to the targets of all."""
        arms, problem = {}, self.problem
        start, limits = (self.weights, None) if self.overlap else (self.prior, problem.ratio_bounds)
        for name in names:
            arm = self.arms[name]
            prior = start[arm.rows] * answered[arm.rows]
            if (count := np.count_nonzero(prior)) == np.count_nonzero(start[arm.rows]):
                continue
            if not count:
                raise ValueError(f"Arm {name!r} has no weight in the rows with an outcome.")
            softness = problem.bounds.standard_error * np.sqrt(problem.rows / count)
            weighting = weigh_arm(
                name, subset(self.features, arm.rows),
                problem.bounds._replace(standard_error=softness), prior, limits, self.settings,
                Naming.of(self.terms), " that have an outcome",
            )  # fmt: skip
            arms[name] = arm._replace(weighting=weighting)
        return replace(self, arms=self.arms | arms) if arms else self

    def on_terms(self, table: Table, kept: list[bool]) -> "Study":
        """Balanced on only some of the terms."""
        terms = [term for term, keep in zip(self.terms, kept, strict=True) if keep]
        features, naming, columns = features_of(table, terms), Naming.of(terms), self.columns(kept)
        fewer = replace(self, terms=terms, features=features, target=self.target[columns])
        if self.overlap:
            members = {name: arm.rows for name, arm in self.arms.items()}
            arms, reference, target = overlap_arms(
                Regressors(table, terms, features), members, self.prior, self.settings
            )
            return replace(fewer, arms=arms, reference=reference, target=target)
        arms = dict(self.arms)
        for name, (rows, weighting, total) in self.arms.items():
            if weighting is not None:
                bounds = Bounds(*(part[columns] for part in weighting.problem.bounds))
                weighting = weigh_arm(
                    name, subset(features, rows), bounds, weighting.prior,
                    weighting.problem.ratio_bounds, self.settings, naming,
                )  # fmt: skip
                arms[name] = Arm(rows, weighting, total)
        return replace(fewer, arms=arms)

    def columns(self, kept: list[bool]) -> np.ndarray:
        """A mask of the features, from one of the terms."""
        return np.repeat(kept, [len(term.levels) or 1 for term in self.terms])
