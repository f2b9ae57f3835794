"""A GLM with one factor of very many levels, in memory linear in them.

That factor's block of the Hessian is diagonal, so Newton's step and the standard errors need only
its Schur complement, a matrix over the other columns.
"""

from typing import Any, NamedTuple

import numpy as np

from expfam_jax._core.errors import Status
from expfam_jax._core.memory import require_room
from expfam_jax._glm import solver, terms, unseen
from expfam_jax._glm.sandwich import Errors, group_sums
from expfam_jax._rows.fold import add
from expfam_jax._rows.sources import Source
from expfam_jax._rows.whitening import Roles
from expfam_jax.optimize._newton import Solved, damping
from expfam_jax.optimize._products import Local, minimize_by_products

_FLAT = 1e-9


class Levels(NamedTuple):
    codes: np.ndarray
    fitted: np.ndarray
    """Which levels have a coefficient."""


class _Blocks(NamedTuple):
    rest: np.ndarray
    cross: np.ndarray
    diagonal: np.ndarray

    def complement(self) -> np.ndarray:
        return self.rest - self.cross.T @ (self.cross / self.diagonal[:, None])


def fit(
    model: solver.Model,
    survey: terms.Survey,
    roles: Roles,
    limits: tuple[Any, Any],
    source: Source,
    levels: Levels,
    errors: Errors | None,
    on_step: Any,
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The figures of the other columns, as `solver.fit` has them, and those of the levels."""
    problem = _Problem(model, solver.Setup(model, survey, roles), source, levels)
    setup, size, count = problem.setup, problem.size, len(levels.fitted)
    start = np.append(setup.start, np.zeros(count))
    first = problem(start)
    if not np.isfinite(first.value):
        raise solver.no_start()
    problem.pinned = _flat(problem.blocks(start).complement())
    noise = np.append(setup.noise, setup.noise[0] * np.sqrt(problem.masses))
    result = minimize_by_products(
        problem, start, setup.stopping(*limits)._replace(gradient_noise=noise), on_step
    )

    x, scale = result.x, setup.design.scale
    blocks = problem.blocks(x, "observed" if errors else "expected")
    complement = blocks.complement() + problem.pinned
    flat, runs = _flat(complement), levels.fitted & (blocks.diagonal < _FLAT * problem.masses)
    status = Status.INFEASIBLE if flat.any() or runs.any() else result.status
    verdict = solver.Verdict(np.int32(status), flat @ (x - start)[:size], flat)
    inverse, leaning = np.linalg.inv(complement + flat), blocks.cross / blocks.diagonal[:, None]
    cases, scores = problem.at(x)
    means = solver.means_of(model._replace(cases=cases), setup.loss, scores)
    middle, own = None, 1 / blocks.diagonal + np.sum(leaning @ inverse * leaning, axis=1)
    unknown = np.zeros(count, bool)
    if errors is not None:
        meat, squares, robust = problem.sandwich(x, errors, blocks, inverse)
        whole = complement + flat, meat, flat + problem.pinned, means, errors
        middle = solver.middle_of(
            setup, model, *whole, lambda f: problem.information(x, leaning, f)
        )
        through, lone = leaning @ inverse, problem.lone_levels(errors, squares / blocks.diagonal)
        lost = lone / blocks.diagonal + np.sum(through @ middle.unseen * through, axis=1)
        unknown, own = lost > unseen.SHARE * own, robust
    more = np.sum((1 - problem.ridge / blocks.diagonal)[levels.fitted]) - np.trace(problem.pinned)
    moved = abs(setup.design.given @ problem.pinned).max(axis=1) * setup.design.size
    design = setup.design._replace(collinear=setup.design.collinear | (moved > 1e-6))
    given = design, setup.ridge, x[:size], complement, verdict, means, model.size, middle, more
    figures = solver.corrected(model.rows.run(solver.conclude, *given), errors)
    factor = (
        figures["dispersion"]
        if errors is None
        else errors.correction(model.size.count, figures["degrees_of_freedom"])
    )
    level_errors = abs(problem.unit) * np.sqrt(own * factor / scale.spread / model.size.total)
    runs |= abs(leaning @ flat).max(axis=1) > 1e-6
    collinear = abs(leaning @ problem.pinned).max(axis=1) > 1e-6
    unknown &= ~(runs | collinear)
    level_errors = np.where(collinear | unknown, np.nan, np.where(runs, np.inf, level_errors))
    of_levels = {
        "coefficients": problem.unit * x[size:, None],
        "errors": level_errors[:, None],
        "unseen": unknown,
        "collinear": collinear,
        "separating": runs,
    }
    return figures | {"status": verdict.status, "steps": result.steps}, of_levels


def _flat(hessian: np.ndarray) -> np.ndarray:
    """The projector onto the directions without curvature."""
    curvatures, vectors = np.linalg.eigh(hessian)
    return vectors * (curvatures < _FLAT * 1e-2) @ vectors.T


class _Problem:
    """x holds the solver's coordinates for the other columns, and then one for each level."""

    def __init__(
        self, model: solver.Model, setup: solver.Setup, source: Source, levels: Levels
    ) -> None:
        self.model, self.setup, self.source, self.levels = model, setup, source, levels
        self.size, scale = len(setup.start), setup.design.scale
        require_room(
            "The levels' sums",
            (len(levels.fitted), self.size),
            float,
            "Use fewer other columns.",
            6,
            host=True,
        )
        self.unit, self.weights = scale.whitener[0, 0], model.cases.shares / scale.spread
        self.ridge = model.alpha * self.unit**2 / scale.spread
        self.masses = np.bincount(levels.codes, model.cases.shares, len(levels.fitted))
        self.given, self.pinned = (
            setup.design.given[: source.shape[1] + 1],
            np.zeros((self.size,) * 2),
        )
        self._last: Any = None, None

    def at(self, x: np.ndarray) -> tuple[terms.Cases, np.ndarray]:
        cases, found, _ = self._look(x)
        return cases, found.aux[0]

    def __call__(self, x: np.ndarray) -> Local:
        (_, found, (slopes, _)), own = self._look(x), x[self.size :]
        grad = self._by_level(slopes[:, 0] * self.weights * self.unit) + self.ridge * own
        grad = np.append(found.grad, grad * self.levels.fitted)

        def solved() -> Solved:
            (rest, cross, diagonal), added = self.blocks(x), damping(x, grad)
            blocks = _Blocks(
                rest + np.diag(added[: self.size]), cross, diagonal + added[self.size :]
            )
            alone = grad[self.size :] / blocks.diagonal
            matrix = blocks.complement() + self.pinned + 1e-15 * np.eye(self.size)
            first = np.linalg.solve(matrix, grad[: self.size] - cross.T @ alone)
            direction = np.append(first, alone - cross @ first / blocks.diagonal)
            return Solved(
                direction, abs(direction @ grad) ** 0.5, np.append(rest.diagonal(), diagonal)
            )

        return Local(found.value + self.ridge * (own @ own) / 2, grad, solved)

    def blocks(self, x: np.ndarray, information: str = "expected", factors: Any = 1.0) -> _Blocks:
        """With `factors` on the rows' weights."""
        cases, found, derivatives = self._look(x)
        loss = self.setup.loss._replace(information=information)
        if information != "expected":
            derivatives = self._derivatives(cases, found.aux[0], terms.observed)
        curvatures = np.nan_to_num(derivatives[1][:, 0, 0]) * self.weights * factors * self.unit**2
        cases = cases._replace(shares=cases.shares * factors)
        rest = self.setup.objective_of(self.model._replace(cases=cases), loss=loss)(
            x[: self.size], True
        )
        sums = np.vstack(
            list(group_sums(self.source, self.levels.codes, len(self.masses), curvatures))
        )
        fitted = self.levels.fitted
        diagonal = np.where(fitted, np.maximum(sums[:, 0] + self.ridge, 1e-300), 1)
        return _Blocks(rest.hessian, sums @ self.given * fitted[:, None], diagonal)

    def information(self, x: np.ndarray, leaning: np.ndarray, factors: np.ndarray) -> np.ndarray:
        """Of the other columns less their `leaning` on the levels, with `factors` on the rows."""
        rest, cross, diagonal = self.blocks(x, factors=factors)
        mixed, own = cross.T @ leaning, leaning.T * (diagonal - self.ridge) @ leaning
        return rest - self.setup.ridge.hessian - mixed - mixed.T + own

    def lone_levels(self, errors: Errors, squares: np.ndarray) -> np.ndarray:
        """Those that lie within one cluster, or whose mean `squares` of scores vanish."""
        lone, used = squares <= 1e-9 * squares.mean(), self.weights > 0
        if errors.clusters is not None:
            codes, clusters = self.levels.codes[used], errors.clusters[used]
            any_one = np.zeros(len(lone), clusters.dtype)
            any_one[codes] = clusters
            lone |= np.bincount(codes, any_one[codes] != clusters, len(lone)) == 0
        return lone & self.levels.fitted

    def sandwich(self, x: np.ndarray, errors: Errors, blocks: _Blocks, inverse: np.ndarray) -> Any:
        """The meat for the complement, that of each level alone, and each level's variance."""
        from scipy import sparse  # late, since it is slow to import

        shares, size, codes = self.model.cases.shares, self.model.size, self.levels.codes
        scores = self._look(x)[2][0][:, 0] * self.unit / np.sqrt(self.setup.design.scale.spread)
        alone = errors.clusters is None
        scores = np.nan_to_num(scores) * np.sqrt(
            size.squared(shares) if alone else shares**2 * size.total
        )
        groups = np.arange(len(codes)) if errors.clusters is None else errors.clusters
        within = sparse.csr_array(
            (scores * self.levels.fitted[codes], (groups, codes)),
            (groups.max() + 1, len(self.masses)),
        )
        leaning = blocks.cross / blocks.diagonal[:, None]
        meat, mixed, start = np.zeros_like(inverse), np.zeros_like(leaning), 0
        for sums in group_sums(self.source, groups, within.shape[0], scores):
            part, start = within[start : start + len(sums)], start + len(sums)
            left = sums @ self.given - part @ leaning
            meat, mixed = meat + left.T @ left, mixed + part.T @ left
        through, squares = leaning @ inverse, (within**2).sum(axis=0)
        variances = squares / blocks.diagonal**2 + np.sum(through @ meat * through, axis=1)
        variances -= 2 * np.sum(mixed * through, axis=1) / blocks.diagonal
        return meat, squares, np.maximum(variances, 0)

    def _look(self, x: np.ndarray) -> Any:
        if not np.array_equal(x, self._last[0]):
            cases = self.model.cases
            offset = (self.unit * x[self.size :])[self.levels.codes, None]
            cases = cases._replace(offset=offset if cases.offset is None else offset + cases.offset)
            found = self.setup.objective_of(self.model._replace(cases=cases))(x[: self.size], False)
            self._last = (
                x,
                (cases, found, self._derivatives(cases, found.aux[0], terms.derivatives)),
            )
        return self._last[1]

    def _derivatives(self, cases: terms.Cases, scores: np.ndarray, which: Any) -> Any:
        data = cases, self.unit * scores[:, None]
        return self.model.rows.bare().fold(which, add, data, self.model.response)[1]

    def _by_level(self, values: np.ndarray) -> np.ndarray:
        return np.bincount(
            self.levels.codes, np.where(self.weights > 0, values, 0), len(self.masses)
        )
