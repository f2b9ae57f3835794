"""One calibration problem: the whole sample, or one group of it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from expfam_jax._core.arrays import as_numbers, is_traced, require
from expfam_jax._core.errors import ConvergenceError, InfeasibleError
from expfam_jax._rows.sources import Dense, Source, as_sparse
from expfam_jax._tables.tables import Answers, Table, is_name
from expfam_jax._tables.terms import Term, features_of
from expfam_jax.maxent import _log_prior, _targets
from expfam_jax.maxent._dual.fit import Settings
from expfam_jax.maxent._feasibility.failure import Naming, require_reachable
from expfam_jax.maxent._survey import households, nonresponse
from expfam_jax.maxent._survey.margins import read_targets
from expfam_jax.maxent._weighting import Weighting, require_finite_rows, weigh_rows


class Options(NamedTuple):
    """What all the groups of a call share."""

    settings: Settings
    prior: Any
    """The name of its column, if it has one."""
    ratio_bounds: Any
    distance: str
    rescale: bool
    omit: bool
    household: Any
    """Likewise."""
    prior_is_size: bool = True
    """False if a `log_prior` was scaled to fit in float64."""


class Part(NamedTuple):
    weighting: Weighting
    naming: Naming
    read_rows: Callable[[Any, Any], tuple[Source, np.ndarray]]
    population: float | None
    size_is_known: bool
    prior_total: float | None
    rows: Any = slice(None)
    share: float = 1.0
    """Of the weight of the whole sample."""
    group: Any = None
    doubt: str | None = None
    """Why the size of the population is unknown, if the margins may or may not give it."""
    log_total: float | None = None
    """Of a prior that was given by its logarithms, as that of new rows must then be."""


def solve_part(
    data: Table | Source,
    targets: Any,
    prior: np.ndarray | None,
    population: Any,
    options: Options,
    members: np.ndarray | None = None,
    household_targets: Any = None,
    logs: np.ndarray | None = None,
) -> Part:
    """`members` numbers each row's household. The prior and its `logs` have been checked."""
    population, terms, fills, homes = as_population(population), None, None, None
    doubt = None
    if isinstance(data, Table):
        table = Answers(data) if options.omit else data.advising_omit()
        request = read_targets(table, targets, options.prior, population, options.rescale)
        terms, features, bounds, population = request[:4]
        if request.doubt and (prior is None or not np.isclose(prior.sum(), population or 0)):
            doubt, population = request.doubt, None
            if household_targets is not None or (options.ratio_bounds and prior is not None):
                raise ValueError(doubt)
        naming = Naming.of(terms)._replace(as_targets=request.as_targets)
        if isinstance(table, Answers):
            fills = nonresponse.fills_for(request)
            features = nonresponse.filled(features, terms, table.absent, fills)
    else:
        if isinstance(targets, dict):
            raise TypeError("`targets` names columns, but `data` is an array. Pass one mean each.")
        features, count = data, data.shape[1]
        bounds = _targets.array_bounds(targets, count, _targets.as_float64, population)
        naming = Naming.by_index(count)
    if members is not None:
        homes = households.Households(options.household, [], np.zeros(0))
        if household_targets is not None:
            given = data, members, household_targets, population, options.rescale
            homes, bounds, naming = households.add_targets(homes, bounds, naming, *given)
        features, prior = homes.features(features, data, members), households.shared(prior, members)
        logs = None if logs is None else households.shared_logs(logs, members)

    prior_total = None if prior is None else float(prior.sum())
    limits = relative_bounds(options, population, prior_total)
    weighting = weigh_rows(
        features, bounds, prior, limits, options.settings, naming, options.distance, logs
    )
    if members is not None:  # equal rows may still round differently
        weighting.weights[:] = weighting.weights[households.heads(members)][members]
    known = terms, features.shape, options.prior, prior_total
    read_rows = partial(new_rows, *known, fills=fills, homes=homes)
    log_total = None if logs is None else float(_log_prior.log_total(logs))
    if logs is not None:
        read_rows = partial(read_rows, log_total=log_total)
    sized = population is not None
    size = None if doubt else population or (prior_total if options.prior_is_size else None)
    return Part(
        weighting, naming, read_rows, size, sized, prior_total, doubt=doubt, log_total=log_total
    )


def started_from(part: Part, prior: np.ndarray, sizes: bool) -> Part:
    """Solve again a part that had no prior. With `sizes`, the prior sums to a population."""
    weighting, problem, prior = part.weighting, part.weighting.problem, prior[part.rows]
    if np.ptp(prior) > 0:
        if problem.ratio_bounds is not None:
            raise ValueError(
                "`fpc` gives the rows unequal design weights, which `ratio_bounds` knew nothing "
                "of. Pass those weights to calibrate as `prior`."
            )
        with within("the calibration from the design weights that `fpc` gives"):
            given = weighting.features, problem.bounds, prior, None, Settings(), part.naming
            weighting = weigh_rows(*given, problem.distance)
    total = float(prior.sum())
    size = part.population or (total if sizes and not part.doubt else None)
    return part._replace(weighting=weighting, population=size, prior_total=total)


def with_shares(parts: list[Part]) -> list[Part]:
    """Each group's share follows its population, or else its prior, or else its rows."""
    masses = [p.population or p.prior_total or len(p.weighting.weights) for p in parts]
    shares = (np.array(masses) / sum(masses)).tolist()
    return [part._replace(share=share) for part, share in zip(parts, shares, strict=True)]


def size_of(parts: list[Part]) -> float | None:
    """That of the population, for what depends on it."""
    if parts[0].doubt:
        raise ValueError(parts[0].doubt)
    return parts[0].population and sum(part.population or 0 for part in parts)


def as_population(value: Any) -> float | None:
    if value is None:
        return None
    size = _targets.as_float64("population", value)
    require("population", size.ndim == 0 and 0 < size < np.inf, "be a positive number")
    return float(size)


def relative_bounds(options: Options, population: Any, prior_total: Any) -> Any:
    """The bounds on the ratios of shares, from those on the ratios of population weights."""
    if options.ratio_bounds is None:
        return None
    lower, upper = options.ratio_bounds
    mean = population / prior_total if population and prior_total else 1.0
    require_reachable(lower, upper, mean, strictly=options.distance == "logit")
    return lower / mean, upper / mean


@contextmanager
def within(where: str) -> Iterator[None]:
    """Say in which group or replicate an error arose."""
    try:
        yield
    except (ValueError, TypeError, ConvergenceError, InfeasibleError) as error:
        error.args = (f"In {where}: {error}",)
        raise


def array_features(name: str, data: Any) -> Source:
    if is_traced(data):
        raise TypeError(f"`{name}` is traced, but calibrate runs eagerly. Use maxent.solve.")
    return as_sparse(name, data) or Dense(
        _targets.as_matrix(name, np.asarray(as_numbers(name, data)))
    )


def new_rows(
    terms: Sequence[Term] | None,
    shape: tuple[int, int],
    prior_column: Any,
    prior_total: float | None,
    rows: Any,
    prior: Any,
    *,
    fills: np.ndarray | None = None,
    homes: households.Households | None = None,
    log_total: float | None = None,
) -> tuple[Source, np.ndarray]:
    """The features of new rows, and their prior on the scale of the calibrated rows' shares.

    With a `log_total`, the prior is given and returned as logarithms.
    """
    if terms is None:
        features = array_features("rows", rows)
        if features.shape[1] != shape[1]:
            raise ValueError(
                f"`rows` must have shape (rows, {shape[1]}), but has {features.shape[1]} columns."
            )
        require_finite_rows("rows", features, Naming.by_index(shape[1]))
        table = Table({}, "rows", features.shape[0])
    else:
        table = rows if isinstance(rows, Table) else Table(rows, "rows")
        answers = Answers(table)
        features = features_of(table if fills is None else answers, terms)
        if fills is not None:
            features = nonresponse.filled(features, terms, answers.absent, fills)
    table = table.paired_with(rows=rows)
    given, log = prior_column if prior is None else prior, log_total is not None
    if (given is None) != (prior_total is None):
        name = "log_prior" if log else "prior"
        raise ValueError(f"Pass `{name}` for new rows if, and only if, the calibration had one.")
    weights: Any = _log_prior.of_table(table, given) if log else table.weights(given, "prior")
    if homes is not None:
        if not is_name(homes.column):
            raise ValueError("New rows can be weighed only if `household` named a column.")
        members = table.levels(homes.column, "household").codes
        features = homes.features(features, table, members)
        weights = (households.shared_logs if log else households.shared)(weights, members)
    if prior_total is None:
        return features, np.full(table.rows, 1 / shape[0])
    return features, weights - log_total if log else weights / prior_total
