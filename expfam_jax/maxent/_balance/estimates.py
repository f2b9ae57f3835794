"""From outcomes, subgroups and a design to an `Estimate` of the arms' means or contrasts."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from expfam_jax._core.choices import as_choice
from expfam_jax._inference.design import Design, DesignOptions
from expfam_jax._inference.estimate import Estimate, Figure, collect
from expfam_jax._inference.regression import Regression
from expfam_jax._rows import passes
from expfam_jax._rows.sources import Source, subset
from expfam_jax._tables.tables import Table, as_names, is_name
from expfam_jax._tables.terms import Term, features_of
from expfam_jax.maxent._balance.arms import regression_on, warn_if_concentrated
from expfam_jax.maxent._balance.covariates import crossed, expand
from expfam_jax.maxent._balance.means import ArmMeans
from expfam_jax.maxent._balance.study import Study
from expfam_jax.maxent._feasibility.failure import Naming
from expfam_jax.maxent._survey.domains import Domains


class Estimator(NamedTuple):
    study: Study
    table: Table
    treatment: Any
    by: Any
    """The subgroups that were balanced."""
    has_prior: bool
    token: int
    check: Callable[[], None]

    def estimate(
        self,
        outcome: Any,
        compared: list[Any],
        headings: list[str],
        by: Any,
        scale: str,
        adjust: Sequence[Any],
        missing: str,
        options: DesignOptions,
    ) -> Estimate:
        """Each of `compared` is one arm or two. Without `headings`, there is just one."""
        scale = as_choice("scale", scale, ("difference", "risk_ratio", "odds_ratio"))
        table, study = self.table.paired_with(outcome=outcome, **options), self.study
        domains, several = Domains(table, None, None, missing), lists_outcomes(outcome)
        outcomes = list(dict.fromkeys(outcome)) if several else [outcome]
        columns = [domains.numbers(each, "outcome") for each in outcomes]
        design, (codes, subgroups, names) = Design.of(table, options), self._subgroups(by)
        if not self.has_prior:
            design.require_prior([study.reference > 0, *(a.rows for a in study.arms.values())])
        further = self._further(as_names("adjust", adjust), outcomes)
        used = list(dict.fromkeys(itertools.chain(*compared)))
        means = [self._means(answered, used, further, design) for _, answered in columns]
        cases = list(itertools.product(range(len(outcomes)), range(len(subgroups)), compared))

        def figure(i: int) -> Figure:
            j, subgroup, arms = cases[i]
            where = f" in subgroup {subgroups[subgroup]!r}" * bool(names)
            where += f" for {outcomes[j]!r}" if several else ""
            return means[j].figure(columns[j][0], arms, codes == subgroup, scale, where)

        labels = [
            (*[outcomes[j]] * several, *subgroups[s], *arms[: len(headings)])
            for j, s, arms in cases
        ]
        titles = ["outcome"] * several + names + headings
        groups = [label[0] for label in labels] if len(titles) == 1 else labels
        sample = self.token, design.checksum
        return collect(figure, groups if titles else None, sample, titles, self.check)

    def _subgroups(self, by: Any) -> tuple[np.ndarray, list[Any], list[Any]]:
        """Each row's code, each subgroup's levels, and the columns that those are of."""
        table = self.table
        if by is None:
            return np.zeros(table.rows, np.int8), [()], []
        names = list(table.crossing(by) or [by])
        if not all(is_name(name) and name in self.balanced_by for name in names):
            raise ValueError(
                "The arms were not balanced within the subgroups of `by`, so effects there would "
                f"be confounded. Pass by={by if is_name(by) else 'that column'!r} to balance too."
            )
        codes, levels = table.levels(by, "by")
        return codes, levels if len(names) > 1 else [(level,) for level in levels], names

    @property
    def balanced_by(self) -> tuple[Any, ...]:
        return () if self.by is None else self.table.crossing(self.by) or (self.by,)

    def _further(self, adjust: list[Any], outcomes: list[Any]) -> list[Term]:
        for name in (*outcomes, self.treatment):
            if is_name(name) and name in adjust:
                raise ValueError(
                    f"`adjust` must not include the outcome or the treatment, {name!r}."
                )
        terms = expand(self.table, adjust, [], 1, False)[0]
        return crossed(terms, self.table, self.by) if terms and self.by is not None else terms

    def _means(
        self, answered: np.ndarray, used: list[Any], further: list[Term], design: Design
    ) -> ArmMeans:
        study = self.study.answering(answered, used)
        for name, arm in study.arms.items():
            if arm is not self.study.arms[name]:
                warn_if_concentrated(name, arm, self.table.rows)
        shared = study.arms, study.weights, study.reference, self.study.propensity, design
        if not further:
            return ArmMeans(*shared, study.features, study.target, study.regressions, study.adjusts)
        return ArmMeans(*shared, *_adjusting(study, self.table, further), True)


def lists_outcomes(outcome: Any) -> bool:
    """An outcome's values are numbers, so a list of text names several."""
    return isinstance(outcome, list) and bool(outcome) and all(isinstance(n, str) for n in outcome)


def _adjusting(
    study: Study, table: Table, further: list[Term]
) -> tuple[Source, np.ndarray, dict[Any, Regression]]:
    """The balanced features and the further ones, their targets, and each arm's regression."""
    terms = [*study.terms, *further]
    features, regressions = features_of(table, terms), {}
    target, labels = passes.mean(features, study.reference), Naming.of(terms).labels
    for name, (rows, weighting, _) in study.arms.items():
        if weighting is not None:
            own = subset(features, rows)
            low, high = passes.extent(subset(features, rows[weighting.weights > 0]))
            if (stuck := (low == high) & ~np.isclose(low, target, rtol=1e-8, atol=1e-12)).any():
                raise ValueError(
                    f"{labels[stuck.argmax()]} does not vary in arm {name!r}, so no regression "
                    "can adjust for it. Merge levels, or drop it from `adjust`."
                )
            regressions[name] = regression_on(own, weighting, np.ones(len(target), bool))
    return features, target, regressions
