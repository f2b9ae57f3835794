"""`balance`: entropy balancing of treatment arms."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from expfam_jax._core.arrays import require
from expfam_jax._core.outcome import FAILURES, fail
from expfam_jax._core.progress import ProgressOption, reporting
from expfam_jax._rows import passes
from expfam_jax._rows.sources import subset
from expfam_jax._rows.streamed import sending_once
from expfam_jax._tables.tables import Table, as_names, is_name, near_match, some
from expfam_jax._tables.terms import Term, features_of
from expfam_jax.maxent import _targets
from expfam_jax.maxent._balance.arms import Arm, warn_if_concentrated, weigh_arm
from expfam_jax.maxent._balance.covariates import centred, crossed, expand, require_overlap
from expfam_jax.maxent._balance.effects import Balance
from expfam_jax.maxent._balance.kernel import SOFTNESS, KernelColumns
from expfam_jax.maxent._balance.overlap import Regressors, overlap_arms
from expfam_jax.maxent._dual.fit import Settings
from expfam_jax.maxent._dual.penalty import Bounds
from expfam_jax.maxent._feasibility.failure import Naming, require_reachable


@sending_once()
def balance(
    data: Any,
    *,
    treatment: Any,
    covariates: Sequence[Any],
    estimand: str = "att",
    treated: Any = None,
    control: Any = None,
    categorical: Sequence[Any] = (),
    moments: int | Mapping[Any, int] = 1,
    interactions: bool | Sequence[tuple[Any, ...]] = False,
    by: Any = None,
    kernel: Any = None,
    rank: int = 256,
    key: Any = None,
    within: float = 0.0,
    prior: Any = None,
    ratio_bounds: Any = None,
    tolerance: float = 1e-9,
    max_steps: int = 500,
    progress: ProgressOption = False,
    throw: bool = True,
) -> Balance:
    """Weight the arms of a study so that their covariates have the same moments.

    Args:
        data: A pandas, Polars or Arrow table, or a dict of columns.
        treatment: The column that gives each row's arm. There may be more than two.
        covariates: The columns to balance. Those that are not numbers balance every level.
        estimand: Whose moments all arms are given: the treated's ("att"), the controls' ("atc"),
            or those of all rows ("ate"). "ato" gives two arms overlap weights, from a logistic
            propensity score on the terms; its population is the rows that could be in either.
        treated: The treated arm's level. Only 0 and 1, or booleans, have a default.
        control: The control arm's level; needed only among three arms or more.
        categorical: Covariates whose numbers are to be taken as levels.
        moments: Balance the powers of numeric covariates up to this one, at most 20. A dict
            chooses it by covariate.
        interactions: True for the products of all pairs of covariates, or a list of tuples.
        by: The name of a column of subgroups, or a tuple of names. Every term is balanced within
            each subgroup, so that `effect` can be asked for by subgroup.
        kernel: Also balance a kernel's features, and with them all smooth functions of the
            covariates. True is a Gaussian kernel. It sees numbers standardised, and a 0 or 1 for
            each level.
        rank: The most features of the kernel to use.
        key: A random key for the rows that those features are built on. By default, a fixed one.
        within: Let each term miss its target by this many of its standard deviations in the
            group that sets the targets.
        prior: Design weights, one per row, or the name of their column.
        ratio_bounds: (lower, upper) for each weight's ratio to its share of its arm's prior.
        tolerance: As in `calibrate`.
        max_steps: As in `calibrate`.
        progress: As in `calibrate`.
        throw: As in `calibrate`.

    Raises:
        InfeasibleError: An arm cannot reach the moments. The message names it. For "ato",
            the covariates separate the arms.
    """
    settings, table = Settings.checked(tolerance, max_steps), Table(data, "data")
    table = table.paired_with(treatment=treatment, prior=prior)
    if not isinstance(estimand, str) or estimand.lower() not in ("att", "atc", "ate", "ato"):
        raise ValueError(
            f'`estimand` must be "att", "atc", "ate" or "ato", but it is {estimand!r}.'
        )
    estimand, arms = estimand.lower(), table.levels(treatment, "treatment")
    if len(arms.names) > max(table.rows // 2, 10):
        raise ValueError(
            f"`treatment` has {len(arms.names):,} levels in {table.rows:,} rows, too few for each "
            "to be an arm. Merge its levels, or cut it into bands."
        )
    treated = _treated_of(arms.names, estimand, treated, control)
    control = _control_of(arms.names, estimand, treated, control)
    width = _targets.as_float64("within", within)
    require("within", width.ndim == 0 and 0 <= width < np.inf, "be one number, not negative")
    if ratio_bounds is not None:
        ratio_bounds = _targets.ratio_limits(ratio_bounds, _targets.as_float64)
    covariates = as_names("covariates", covariates)
    if is_name(treatment) and treatment in covariates:
        raise ValueError(f"`covariates` must not include the treatment, {treatment!r}.")
    terms, known = expand(
        table, covariates, as_names("categorical", categorical), moments, interactions
    )

    smooth = kernel is not None and kernel is not False
    if not smooth and (rank != 256 or key is not None):
        raise TypeError("`rank` and `key` have no meaning without `kernel`. Leave them out.")
    if by is not None and (not is_name(by) or smooth or width > 0):
        raise ValueError(
            "`by` must name a column, and cannot go with `kernel` or `within`. For those, call "
            "balance on each subgroup's rows."
        )
    if estimand == "ato":
        bounded = ratio_bounds is not None
        _require_plain(arms.names, kernel=smooth, within=width > 0, ratio_bounds=bounded)
    factors = {term.name: term.factor is not None for term in terms[: len(covariates)]}

    design = table.weights(prior, "prior")
    base = np.ones(table.rows) if design is None else design
    members = {name: np.flatnonzero(arms.codes == i) for i, name in enumerate(arms.names)}
    for name, rows in members.items():
        if not base[rows].any():
            raise ValueError(f"`prior` is zero in all of arm {name!r}. Drop the arm's rows.")
    fixed = {"att": [treated], "atc": [control]}.get(estimand, [])
    reference = base * (arms.codes == arms.names.index(fixed[0])) if fixed else base
    reference = reference / reference.sum()
    require_overlap(known, members, reference)
    terms, extra, size = centred(terms, table, reference), None, 0.0
    if by is not None:
        terms = crossed(terms, table, by)
    if smooth:
        extra = KernelColumns.fit(table, terms[: len(covariates)], kernel, rank, key)
        columns = extra.of(table)
        table, terms = table.with_columns(columns), terms + [Term(n, (n,)) for n in columns]
        size = sum(reference @ column**2 for column in columns.values())
    features, naming = features_of(table, terms, known), Naming.of(terms)
    target = passes.mean(features, reference)
    scale = passes.spread(features)
    if width > 0:
        # What only rounding makes vary in the target group is constant there.
        own = passes.spread(features, reference)
        scale = np.where(own > 1e-7 * scale, own, 0)
    soft = np.arange(len(target)) >= len(target) - (len(columns) if smooth else 0)
    room = width * scale * ~soft

    def entropy_arm(name: Any, settings: Settings) -> Arm:
        rows, weighting = members[name], None
        if name not in fixed:
            softness = soft * np.sqrt(SOFTNESS * size / np.count_nonzero(base[rows]))
            weighting = weigh_arm(
                name, subset(features, rows), Bounds(target - room, target + room, softness),
                None if design is None else design[rows], ratio_bounds, settings, naming,
            )  # fmt: skip
        return Arm(rows, weighting, float(base[rows].sum()))

    try:
        if ratio_bounds is not None:
            require_reachable(*ratio_bounds)
        with reporting(progress) as on_step:
            watched = replace(settings, on_step=on_step)
            if estimand == "ato":
                regressors = Regressors(table, terms, features)
                results, reference, target = overlap_arms(regressors, members, base, watched)
            else:
                results = {name: entropy_arm(name, watched) for name in members}
    except FAILURES as error:
        fail(error, throw)
        return Balance._without_weights(error, members, estimand)
    for name, arm in results.items():
        warn_if_concentrated(name, arm, table.rows)
    return Balance(
        table, terms, features, results, reference, target, scale,
        estimand=estimand, treated=treated, control=control, treatment=treatment, prior=prior,
        adjusts=bool(width > 0), covariates=factors, by=by, extra=extra, settings=settings,
    )  # fmt: skip


def _require_plain(arms: list[Any], **options: Any) -> None:
    """Overlap weights have no freedom to spend on options, and balance only two arms exactly."""
    if len(arms) > 2:
        raise ValueError(
            f'estimand="ato" needs two arms, but `treatment` has {some(arms)}. Keep the rows of '
            "the two to compare, or choose another estimand."
        )
    for name, given in options.items():
        if given:
            raise ValueError(
                f'`{name}` cannot go with estimand="ato", whose weights are bounded already and '
                "balance every term exactly. Leave it out, or choose another estimand."
            )


def _treated_of(arms: list[Any], estimand: str, treated: Any, control: Any) -> Any:
    """The treated arm where it is beyond doubt, or else None if the estimand can do without."""
    if treated is not None or len(arms) < 2:
        return treated
    if control is not None and control not in arms:
        raise _no_level("control", control, arms)
    if len(arms) == 2 and control is not None:
        return arms[1 - arms.index(control)]
    if len(arms) == 2 and 0 in arms and 1 in arms:
        return arms[arms.index(1)]
    if estimand == "att" or (estimand == "atc" and len(arms) == 2):
        raise ValueError(
            f"`treatment` has the levels {some(arms)}. Pass `treated` to say which is the treated "
            "arm; only 0 and 1, or booleans, have a default."
        )
    return None


def _no_level(argument: str, level: Any, arms: list[Any]) -> ValueError:
    return ValueError(
        f"`{argument}` is {level!r}, which is no level of `treatment`. {near_match(level, arms)}"
    )


def _control_of(arms: list[Any], estimand: str, treated: Any, control: Any) -> Any:
    """Check the arms that the estimand needs, and infer the control where there are only two."""
    if len(arms) < 2:
        raise ValueError(f"`treatment` must have two levels or more, but has only {some(arms)}.")
    for argument, level in (("treated", treated), ("control", control)):
        if level is not None and level not in arms:
            raise _no_level(argument, level, arms)
    if control is not None and control == treated:
        raise ValueError(f"`treated` and `control` are both {control!r}. Name two different arms.")
    if control is None and len(arms) == 2 and treated in arms:
        return arms[1 - arms.index(treated)]
    if control is None and estimand == "atc":
        raise ValueError(f"The ATC needs `control`, to choose among the arms {some(arms)}.")
    return control
