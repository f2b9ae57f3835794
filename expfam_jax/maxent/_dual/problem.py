"""A maximum-entropy problem over host data, and attempts to solve it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from expfam_jax._core.errors import Status
from expfam_jax._core.names import stored_as
from expfam_jax._rows import passes
from expfam_jax._rows.sources import Source, subset
from expfam_jax._rows.streamed import Streamed
from expfam_jax.maxent._dual.fit import Fit, Settings
from expfam_jax.maxent._dual.links import Distance, link_of
from expfam_jax.maxent._dual.penalty import Bounds
from expfam_jax.maxent._dual.solver import Solver, State
from expfam_jax.maxent._dual.tempering import temper


@stored_as("DualProblem")
@dataclass(frozen=True, eq=False)
class Problem:
    """Every row has a positive prior. A constraint with infinite bounds is ignored."""

    features: Source
    bounds: Bounds[np.ndarray]
    prior: np.ndarray | None
    """Shares of a total of one, less the rows left out; None is uniform."""
    ratio_bounds: tuple[float, float] | None = None
    distance: str = "exponential"
    log_prior: np.ndarray | None = None
    """The logarithms of the shares, if those are so uneven that the solver must go by these."""

    @property
    def rows(self) -> int:
        return self.features.shape[0]

    @property
    def shares(self) -> np.ndarray:
        return np.full(self.rows, 1 / self.rows) if self.prior is None else self.prior

    @property
    def link(self) -> Distance:
        return link_of(self.distance, self.ratio_bounds)

    @property
    def constrained(self) -> np.ndarray:
        return np.isfinite(self.bounds.lower) | np.isfinite(self.bounds.upper)

    @property
    def loose(self) -> np.ndarray:
        """The intervals."""
        return self.constrained & (self.bounds.lower < self.bounds.upper)

    @property
    def hard(self) -> np.ndarray:
        """The constraints that can make a problem infeasible."""
        return self.constrained & (self.bounds.standard_error == 0)

    def on_rows(self, index: np.ndarray) -> "Problem":
        features = subset(self.features, index)
        logs = None if self.log_prior is None else self.log_prior[index]
        return replace(self, features=features, prior=self.shares[index], log_prior=logs)

    def with_only(self, columns: np.ndarray) -> "Problem":
        """Keep the constraints that the mask `columns` marks."""
        lower, upper, error = self.bounds
        bounds = Bounds(
            np.where(columns, lower, -np.inf), np.where(columns, upper, np.inf), error * columns
        )
        return replace(self, bounds=bounds)


def attempt(
    problem: Problem,
    settings: Settings,
    start: tuple[np.ndarray, float] | None = None,
    until: Callable[[Fit[np.ndarray]], bool | np.bool_] = lambda _: False,
) -> Fit[np.ndarray]:
    """Minimise the dual. Failure is only a status.

    `start` is a `Fit.rule`, and `until` is as for `Solver.run`.
    """
    source, bounds, link, k = problem.features, problem.bounds, problem.link, len(problem.hard)
    rows, centre = Streamed.near_zero(source), bounds.lower
    if not np.array_equal(bounds.lower, bounds.upper):
        centre = bounds.nearest(passes.total(source, problem.shares / problem.shares.sum()))
    uniform, rows.on_step = problem.prior is None, settings.on_step
    if (log_prior := problem.log_prior) is None:
        log_prior = rows.full(-np.log(rows.count)) if uniform else np.log(problem.shares)
    solver = Solver(
        rows,
        log_prior,
        Bounds(*map(rows.pad, bounds)),
        rows.pad(problem.constrained),
        rows.pad(centre),
        link,
        relaxed=bool(problem.loose.any() or bounds.standard_error.any()),
        uniform=uniform,
        settings=settings,
    )

    def unpadded(fit: Fit[np.ndarray]) -> Fit[np.ndarray]:
        columns = ("multipliers", "centre", "moments", "binding", "size", "scale")
        return fit._replace(
            status=Status(fit.status), steps=int(fit.steps), intercept=float(fit.intercept),
            weights=np.require(fit.weights, requirements="W"),
            **{name: np.array(getattr(fit, name)[:k]) for name in columns},
        )  # fmt: skip

    def tempered(state: State, until: Callable[[Fit], Any]) -> State:
        return temper(solver, state, warm=start is not None, until=until)[0]

    with np.errstate(all="ignore"):
        state = solver.start()
        if start is not None:
            intercept = np.float64(0 if link.normalised else start[1] + centre @ start[0])
            scores = passes.scores(source, centre, start[0]) + intercept
            value = scores.max() * link.normalised
            point = state.point._replace(
                multipliers=rows.pad(start[0]), intercept=intercept, value=value
            )
            state = state._replace(point=point, scores=scores - value)
        run = solver.run if problem.log_prior is None else tempered
        fit = unpadded(solver.fit(run(state, lambda fit: until(unpadded(fit)))))
    if not fit.steps and start is None and not np.isfinite(fit.moments).all():
        raise passes.NotFinite
    return fit


def stiffening(
    problem: Problem, scale: np.ndarray, settings: Settings, softened: np.ndarray
) -> Iterator[tuple[Fit[np.ndarray], bool]]:
    """Solve with the `softened` targets very soft and then ever less so, each from the last fit.

    Targets far out of reach need huge multipliers, which only such a path finds. Yields each
    fit, and whether its targets are as stiff as the problem's own.
    """
    errors, path = problem.bounds.standard_error, list[Any]()
    # Soft targets keep their proportions, so that the path does not turn at its end.
    unit = np.where(errors > 0, errors, scale)[softened]
    first, last_share = np.max(scale[softened] / unit), float(errors[softened].all())
    for share in np.maximum(first * 0.3 ** np.arange(32), last_share):
        widened, stiffness = errors.copy(), share**-2
        widened[softened] = share * unit
        bounds = problem.bounds._replace(standard_error=widened)
        start = path[-1][1].rule if path else None
        if len(path) > 1:
            (before, older), (last, fit) = path[-2:]
            # Once the targets are out of reach, the multipliers are linear in the stiffness.
            if np.abs(fit.multipliers) @ scale > 5 * np.abs(older.multipliers) @ scale:
                ahead = (stiffness - last) / (last - before) if last > before else 0
                start = tuple(
                    b + ahead * (b - a) for a, b in zip(older.rule, fit.rule, strict=True)
                )
        fit = attempt(replace(problem, bounds=bounds), settings, start)
        final = np.array_equal(widened, errors)
        yield fit, final
        if final or fit.status != Status.OK:
            return
        path = [*path[-1:], (stiffness, fit)]


def by_stiffening(problem: Problem, fit: Fit[np.ndarray], settings: Settings) -> Fit[np.ndarray]:
    """Go on from a `fit` that is slow to reach its soft targets."""
    steps = fit.steps
    for stage, final in stiffening(problem, fit.scale, settings, problem.bounds.standard_error > 0):
        fit, steps = stage if final else fit, steps + stage.steps
    return replace(fit, steps=steps)
