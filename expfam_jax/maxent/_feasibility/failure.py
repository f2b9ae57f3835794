"""The errors that a failed solve raises, in the user's own terms."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from expfam_jax._core.errors import ConvergenceError, InfeasibleError, Status
from expfam_jax._rows import passes
from expfam_jax._tables.terms import Term
from expfam_jax.maxent._dual.fit import Fit, Settings
from expfam_jax.maxent._dual.problem import Problem
from expfam_jax.maxent._feasibility.conflict import Conflict, find_conflict

_LISTED = 12


class Naming(NamedTuple):
    """How to speak of the constraints."""

    labels: Sequence[str]
    """One for each constraint, such as "age" or "region=N"."""
    owners: Sequence[Any]
    """The key of the targets that each constraint belongs to."""
    as_targets: Callable[[np.ndarray], Any] = np.array
    """Puts moments in the form in which the targets were given."""
    rows: str = "these rows"
    cure: str = "Loosen or drop a target named here"

    @classmethod
    def by_index(cls, k: int) -> "Naming":
        return cls([f"column {j}" for j in range(k)], range(k))

    @classmethod
    def of(cls, terms: Sequence[Term]) -> "Naming":
        pairs = [(label, term.name) for term in terms for label in term.labels]
        return cls([label for label, _ in pairs], [owner for _, owner in pairs])


def explain(
    problem: Problem, fit: Fit[np.ndarray], settings: Settings, naming: Naming
) -> Exception:
    """InfeasibleError if the targets can be proved impossible, and else ConvergenceError."""
    keys = {owner: i for i, owner in enumerate(dict.fromkeys(naming.owners))}
    groups = np.array([keys[owner] for owner in naming.owners], int)
    conflict = find_conflict(problem, fit, settings, groups)
    if conflict is None:
        miss = np.abs(problem.bounds.nearest(fit.moments) - fit.moments) / fit.scale
        j = int(np.argmax(np.where(problem.hard, miss, 0)))
        worst = f"The worst miss is {miss[j]:.2g} standard deviations, in {naming.labels[j]}."
        advice = f"{worst} Loosen `tolerance` to accept less."
        if problem.bounds.standard_error.any():
            advice = "Soft targets that conflict may need larger standard errors."
        return not_converged(fit.status, fit.steps, advice)
    return InfeasibleError(
        _describe(problem, conflict, naming),
        certificate=conflict.certificate,
        constraints=list(dict.fromkeys(naming.owners[j] for j in conflict.columns)),
        nearest=naming.as_targets(conflict.nearest),
    )


def not_converged(status: Status, steps: int, advice: str) -> ConvergenceError:
    what = (
        f"ran out of steps after {steps}; raise `max_steps`"
        if status == Status.MAX_STEPS
        else f"could make no more progress after {steps} steps"
    )
    message = f"The solver {what}. The targets were not shown impossible. {advice}"
    return ConvergenceError(message, status=status, steps=steps)


def require_reachable(
    lower: float, upper: float, mean: float = 1.0, *, strictly: bool = False
) -> None:
    """Ratios whose weighted mean is fixed cannot all lie to one side of it."""
    if not lower <= mean <= upper or (strictly and mean in (lower, upper)):
        raise InfeasibleError(
            f"No weights can keep within ratio_bounds=({lower:g}, {upper:g}). These bound the "
            f"ratio of each weight to its prior, not the weight itself, and the totals make the "
            f"mean ratio {mean:g}. Choose bounds on either side of that.",
            constraints=["ratio_bounds"],
        )


def _describe(problem: Problem, conflict: Conflict, naming: Naming) -> str:
    columns, (lower, upper, _) = conflict.columns, problem.bounds
    edge = problem.bounds.edge(conflict.certificate)

    def demand(j: int) -> str:
        sign = "" if lower[j] == upper[j] else "at least " if edge[j] == lower[j] else "at most "
        return f"{naming.labels[j]} ({sign}{_apart(edge[j], conflict.nearest[j])[0]})"

    def offer(j: int) -> str:
        return f"{naming.labels[j]} ({_apart(edge[j], conflict.nearest[j])[1]})"

    bounded = problem.ratio_bounds is not None
    start = f"No weights on {naming.rows}{' within `ratio_bounds`' * bounded} can meet the"
    if len(columns) == 1:
        low, high = (side[columns[0]] for side in passes.extent(problem.features))
        text = f"{start} target for {demand(columns[0])}"
        if low == high:
            text += f": it is {low:.10g} in all of those rows"
        elif not low <= edge[columns[0]] <= high:
            text += f": its values range from {low:.10g} to {high:.10g}"
    else:
        text = f"{start} targets for {_listing(columns, demand)} together"
        text += ", though they can meet all but any one of them" * conflict.irreducible
    return (
        f"{text}. {naming.cure}{', or widen `ratio_bounds`' * bounded}. The nearest targets that "
        f"can be met have {_listing(columns, offer)}; the error's `nearest` holds them all."
    )


def _apart(a: Any, b: Any) -> tuple[str, str]:
    """Print two numbers with enough digits to tell them apart."""
    digits = next((d for d in range(6, 13) if f"{a:.{d}g}" != f"{b:.{d}g}"), 6)
    return f"{a:.{digits}g}", f"{b:.{digits}g}"


def _listing(columns: list[int], show: Callable[[int], str]) -> str:
    parts = [show(j) for j in columns[:_LISTED]]
    if len(columns) > _LISTED:
        parts.append(f"{len(columns) - _LISTED} more")
    return " and ".join(filter(None, [", ".join(parts[:-1]), parts[-1]]))
