"""Fitting a density: solve on quadrature nodes, check the result between and beyond them, repeat.

On a line the nodes cover a window that grows until the mass outside it is negligible. Nodes far
beyond the mass would swamp the solver's whitening, so out there they only check.
"""

from dataclasses import replace

import numpy as np

from expfam_jax._core.errors import ConvergenceError, Status
from expfam_jax._rows.sources import Dense
from expfam_jax._rows.whitening import whiten_source
from expfam_jax.maxent._density import failure, quadrature, search
from expfam_jax.maxent._density.input import EPS, Request, require_features
from expfam_jax.maxent._density.quadrature import Cells
from expfam_jax.maxent._density.tilt import Fitted, Tilt
from expfam_jax.maxent._dual.fit import Fit, Settings
from expfam_jax.maxent._dual.problem import Problem, attempt
from expfam_jax.optimize._drivers import OnStep

_MAX_ROUNDS = 120
# Many, because a slight bump far out in a tail moves only a little with each step.
_MAX_STEPS = 12_000
_MAX_NODES = {1: 100_000, 2: 400_000, 3: 1_000_000}
# The features' own rounding may raise the tolerance this far.
_MAX_ROUNDING = 1e-6
# With this much rounding in the log density, the targets cannot be told from those of a point mass.
_ATOM = 5e-4
_MAX_WIDENINGS = 18
_NARROW = 1e5


def fit_density(request: Request, tolerance: float, on_step: OnStep = None) -> Fitted:
    """The maximum-entropy density, or the error that says why there is none."""
    with np.errstate(all="ignore"):
        active = np.isfinite(request.bounds.lower) | np.isfinite(request.bounds.upper)
        box = request.box
        if len(box) > 1:
            cells = Cells(box[None, :, 0], box[None, :, 1]).halve(np.ones((1, len(box)), bool))
            return _Fitting(request, tolerance, active, cells, np.zeros(0)).run(on_step)
        roots = [_roots(request, int(j)) for j in np.flatnonzero(active)]
        cuts = np.concatenate([[], *roots])
        cells = Cells.between(np.linspace(*search.first_window(roots, box), 5)).cut(cuts)
        return _Fitting(request, tolerance, active, cells, cuts).run(on_step)


def _roots(request: Request, column: int) -> np.ndarray:
    """Where a feature crosses its target. For an indicator, these are its jumps."""
    lower, upper, error = (part[column] for part in request.bounds)
    found, least, most = search.crossings(request, column, upper if upper < np.inf else lower)
    if not error and least < most and (lower >= most or upper <= least):
        direction = np.eye(len(request.offset))[column]
        raise failure.infeasible(request, direction if lower >= most else -direction)
    return found


class _Fitting:
    """One search, under the constraints that `active` marks."""

    def __init__(
        self, request: Request, tolerance: float, active: np.ndarray, cells: Cells, cuts: np.ndarray
    ) -> None:
        self.request, self.tolerance, self.active = request, tolerance, active
        self.first = self.cells = cells
        self.box, self.cuts = request.box, cuts
        self.start: Fit[np.ndarray] | None = None
        self.widenings = self.failures = self.steps = 0
        self.entropy = np.inf
        """As it was at the last widening."""
        self.tried_without = False
        self.outside: list[Cells] = []
        self.trouble: ConvergenceError = failure.unsolved()
        """What to raise if the cells can be improved no further."""

    def run(self, on_step: OnStep = None) -> Fitted:
        if not self.active.any() and not np.isfinite(self.box).all():
            raise failure.spreading()
        self.on_step = on_step
        try:
            return self._refine()
        except failure.FAILURES as error:
            error.steps = self.steps
            raise

    def _refine(self) -> Fitted:
        for _ in range(_MAX_ROUNDS):
            before = len(self.cells.low)
            if before * quadrature.nodes_per_cell(len(self.box)) > _MAX_NODES[len(self.box)]:
                break
            fitted = self._round(self.on_step)
            if fitted is not None:
                return fitted
            if self.steps > _MAX_STEPS:
                self.trouble.status = Status.MAX_STEPS
            if len(self.cells.low) == before or self.steps > _MAX_STEPS:
                break
        raise self.trouble

    def _round(self, on_step: OnStep) -> Fitted | None:
        """Solve on the present cells; then return the answer, or improve the cells."""
        nodes, weights = self.cells.rule()
        points, volume = nodes.reshape(-1, len(self.box)), weights.sum()
        values = self.request.statistic(points)
        require_features(values, points, search.UNDEFINED)
        prior = np.maximum(weights.ravel() / volume, np.finfo(float).tiny)
        problem = Problem(Dense(values), self.request.bounds, prior).with_only(self.active)
        settings = Settings(max(self.tolerance / 100, 1e-13), _MAX_STEPS // 4, on_step)
        fit = attempt(problem, settings, self.start.rule if self.start else None)
        self.steps += int(fit.steps)
        self.start, self.outside = None, self._outside()
        if fit.status != Status.OK:
            self.trouble = failure.unsolved()
            self._seek_feasibility(fit)
            self.start = fit if fit.status == Status.MAX_STEPS else None
            self.failures += 1
            # A conflict among the slower features has no certificate that the fastest is part of.
            return self._without_fastest(fit.scale) if self.failures == 12 else None

        multipliers = np.where(fit.binding, fit.multipliers, 0)
        tilt = Tilt(self.request.statistic, fit.moments, multipliers)
        heights = tilt.of(values) + np.log(prior)
        mass = np.exp(heights - heights.max())
        intercept = -heights.max() - np.log(mass.sum() * volume)
        tilt = Tilt(tilt.statistic, tilt.centre, multipliers, intercept)
        self.start = fit
        return self._check(tilt, points, values, mass / mass.sum())

    def _check(
        self, tilt: Tilt, points: np.ndarray, values: np.ndarray, mass: np.ndarray
    ) -> Fitted | None:
        frame = whiten_source(Dense(values), mass, np.ones(len(self.active), bool), exact=True)
        mean = mass @ values
        spread = np.maximum(np.sqrt(mass @ (values - mean) ** 2), 8 * EPS * frame.size)
        location = mass @ points
        rounded = EPS * frame.size @ np.abs(tilt.multipliers)
        if rounded > _ATOM:
            raise failure.infeasible(self.request, tilt.multipliers)
        offset = np.abs(location) / np.sqrt(mass @ (points - location) ** 2)
        gain = frame.size @ np.abs(frame.basis)
        noise = max(rounded, EPS * gain.max(initial=0), EPS * np.nanmax(offset, initial=0))
        # A slight bump far out carries a moment, and its log density is a sum of huge terms.
        leverage = mass * np.abs((values - mean) @ frame.basis).max(axis=1, initial=0)
        noise = max(noise, EPS * leverage @ np.abs(values) @ np.abs(tilt.multipliers) / 2)
        # A feature that differs from a mix of the others only by rounding would go unheeded.
        varies = self.active & (frame.spread > 0)
        narrowness = (frame.size[varies] / frame.spread[varies]).max(initial=0)
        if narrowness > _NARROW and np.count_nonzero(frame.basis.any(axis=0)) < varies.sum():
            raise failure.too_rounded(1.0)
        goal = max(self.tolerance, min(2 * noise, _ATOM))

        def integrand(x: np.ndarray) -> np.ndarray:
            found = tilt.statistic(x)
            white = np.column_stack([np.ones(len(x)), (found - mean) @ frame.basis])
            return np.exp(tilt.of(found))[:, None] * white

        error = quadrature.errors(self.cells, integrand)
        tails = [self._tail(tilt, side, spread) for side in self.outside]
        lost = sum(tail.sum() for tail in tails)
        worst = np.argmax(error.sum(axis=1))
        where = (self.cells.low[worst] + self.cells.high[worst]) / 2
        self.trouble = failure.inaccurate(error.sum() + lost, self.tolerance, where)
        if error.sum() > goal / 2 and not (lost > 1 and error.sum() < 1e-3):
            passes = 4 if error.sum() > 0.1 and len(self.box) > 1 else 24
            self.cells = quadrature.refine(self.cells, error, integrand, goal / 8, passes)
        if lost > goal / 1000:
            return self._follow_tails(tilt, tails, spread, goal / 2000)
        if error.sum() > goal / 2 or self._refine_hidden_peaks(tilt):
            return None

        if noise > max(self.tolerance, _MAX_ROUNDING):
            raise failure.too_rounded(noise)
        if np.any(self._miss(mean, tilt) > 10 * goal * spread + 16 * EPS * frame.size):
            raise failure.unsolved()
        cells = self._everywhere()
        cells = cells.pick(tilt.on(cells)[1].sum(axis=1) > 0)
        # A feature that is not constrained may have much of its mean outside the window.
        found = tilt.statistic(cells.rule()[0].reshape(-1, len(self.box)))
        moments = mean + tilt.on(cells)[1].ravel() @ (found - mean)
        return Fitted(
            tilt, cells, moments, spread, float(max(error.sum() + lost, noise)), self.steps
        )

    def _miss(self, moments: np.ndarray, tilt: Tilt) -> np.ndarray:
        bounds = self.request.bounds
        aim = bounds.nearest(moments) - bounds.standard_error**2 * tilt.multipliers
        return np.abs(aim - moments) * self.active

    def _outside(self) -> list[Cells]:
        """The cells below and above the window; a box has none."""
        if len(self.box) > 1:
            return []
        low, high = self.cells.low[0, 0], self.cells.high[-1, 0]
        return [
            search.beyond(self.request, edge, end, high - low, self.cuts)
            for edge, end in zip((low, high), self.box[0], strict=True)
        ]

    def _everywhere(self) -> Cells:
        cells = self.cells
        for side in self.outside:
            cells = cells.join(side)
        return cells

    def _tail(self, tilt: Tilt, cells: Cells, spread: np.ndarray) -> np.ndarray:
        """What each cell would add to the mass, or to a moment in standard deviations."""
        if not len(cells.low):
            return np.zeros(0)
        # Lobatto's nodes too, since a peak's last slope may hug the edge of a long cell.
        nodes, weights = map(np.hstack, zip(cells.rule(), cells.rule(0), strict=True))
        values = tilt.statistic(nodes.reshape(-1, 1))
        reach = np.abs((values - tilt.centre) / spread)[:, self.active].max(axis=1, initial=1)
        parts = (np.exp(tilt.of(values)) * reach).reshape(weights.shape) * weights
        return np.nan_to_num(parts.sum(axis=1) / 2, nan=1e200, posinf=1e200)

    def _widen(self, side: int, doublings: int, most: int | None = None) -> None:
        """Take in the nearest cells on one side, but no more than `most` of them."""
        outer, low, high = self.outside[side], self.cells.low[0, 0], self.cells.high[-1, 0]
        gaps = outer.low[:, 0] - high if side else low - outer.high[:, 0]
        near = np.flatnonzero(gaps < (high - low) * (2.0**doublings - 1.5) / 4)
        self.cells = self.cells.join(outer.pick((near if side else near[::-1])[:most]))

    def _follow_tails(
        self, tilt: Tilt, tails: list[np.ndarray], spread: np.ndarray, goal: float
    ) -> Fitted | None:
        self.widenings += 1
        endless = rising = False
        for side, tail in enumerate(tails):
            tail = tail if side else tail[::-1]
            needed = int(np.count_nonzero(np.cumsum(tail[::-1]) > goal))
            if not needed:
                continue
            if needed == len(tail) and np.isinf(self.box[0, side]):
                endless, rising = True, rising or tail[-1] >= tail[len(tail) // 2]
            # Go slowly at first: each solve shortens the tails that the window's edge lengthened.
            self._widen(side, max(2, self.widenings - 6), needed)
            if tail.sum() > 1:
                self.start = None
        # The tilt is centred at its own moments, so its intercept is minus the entropy.
        gained, self.entropy = -tilt.intercept - self.entropy, -tilt.intercept
        if endless and self.widenings > _MAX_WIDENINGS:
            raise failure.spreading() if rising and gained > 0.01 else failure.unsolved()
        return self._without_fastest(spread) if endless and self.widenings >= 3 else None

    def _without_fastest(self, spread: np.ndarray) -> Fitted | None:
        """Settle whether the optimum has a zero multiplier on the fastest-growing feature.

        That multiplier's sign decides whether the density can be normalised, so zero is the edge
        of the dual's domain. An optimum there is a density only if it meets that target unaided.
        """
        if self.tried_without or np.isfinite(self.box).all():
            return None
        self.tried_without, everywhere = True, self._everywhere()
        ends = np.array([everywhere.low[0], everywhere.high[-1]])[np.isinf(self.box[0])]
        far = self.request.statistic(ends * (1 - 1e-3))
        growth = (far - self.request.statistic(self.first.rule()[0][0, :1])) / spread
        j = int(np.argmax(np.nan_to_num(np.abs(growth)).max(axis=0) * self.active))
        rest = self.active & (np.arange(len(spread)) != j)
        others = np.abs(growth[:, rest]).max(axis=1, initial=1)
        signs = set(np.sign(growth[np.abs(growth[:, j]) > 1e6 * others, j]))
        if not signs:
            return None
        without = _Fitting(self.request, self.tolerance, rest, self.first, self.cuts)
        try:
            fitted = without.run(self.on_step)
        except failure.NoMaximum:
            if len(signs) == 2:  # either sign of the multiplier blows up at one end
                raise
            return None
        except ConvergenceError:
            return None
        miss = (self.request.bounds.nearest(fitted.moments) - fitted.moments)[j]
        allowed = 10 * max(self.tolerance, fitted.error) * fitted.spread[j]
        if abs(miss) <= allowed + self.request.rounding[j]:
            return replace(fitted, steps=self.steps + fitted.steps)
        if np.sign(miss) in signs:
            raise failure.escaping(j)
        return None

    def _seek_feasibility(self, fit: Fit[np.ndarray]) -> None:
        """Add nodes where they could meet the targets, or prove that there is no such place."""
        lower, upper, error = self.request.bounds
        direction = np.where(self.active & (error == 0), fit.multipliers, 0)
        edge = np.asarray(np.where(direction > 0, lower, upper))
        direction = np.where(np.isfinite(edge), direction, 0)
        edge = np.where(direction != 0, edge, 0)
        if not (np.isfinite(direction).all() and direction.any()):
            return
        tilt = Tilt(self.request.statistic, edge, direction)

        def excess(points: np.ndarray) -> np.ndarray:
            values = tilt.statistic(points)
            return tilt.of(values) - 4 * EPS * (np.abs(values) + np.abs(edge)) @ np.abs(direction)

        points, tops, _ = search.summits(excess, self._everywhere(), self.box)
        if tops.max() <= 0:
            raise failure.infeasible(self.request, direction)
        self._look_at(points[tops > 0] if len(self.box) == 1 else points[tops >= tops.max() / 2])

    def _refine_hidden_peaks(self, tilt: Tilt) -> bool:
        """Refine where the density rises far above the nodes around it."""
        cells = self._everywhere()
        points, tops, seen = search.summits(tilt, cells, self.box)
        volumes = (cells.high - cells.low).prod(axis=1)
        room = np.array([volumes[cells.around(p[None])[:, 0]].max(initial=0) for p in points])
        # A singularity has no summit. It is left to the error estimate, which its slopes alert.
        inward = np.where(points > cells.low.min(axis=0) / 2 + cells.high.max(axis=0) / 2, -1, 1)
        beside = tilt(points + 1e-6 * inward * room[:, None] ** (1 / len(self.box)))
        smooth = tops - beside < 1e-3 * (tops - seen)
        hidden = (tops > seen + 5) & (tops + np.log(room) > np.log(self.tolerance / 100)) & smooth
        if hidden.any():
            self.start = None
            self._look_at(points[hidden])
        return bool(hidden.any())

    def _look_at(self, points: np.ndarray) -> None:
        inside = (
            (points >= self.cells.low.min(axis=0)) & (points <= self.cells.high.max(axis=0))
        ).all(axis=1)
        below, above = points[:, 0] < self.cells.low[0, 0], points[:, 0] > self.cells.high[-1, 0]
        for _ in range(2 if len(self.box) == 1 else 1):
            self.cells = self.cells.halve(self.cells.around(points[inside]))
        for side, wanted in enumerate((below, above)):
            if wanted.any():
                self._widen(side, 2)
