"""A GLM as an objective in whitened coordinates, and where to start the search for its minimum."""

from typing import Any, NamedTuple

import numpy as np

from expfam_jax._core.arrays import Array, Flag, Scalar
from expfam_jax._core.errors import ConvergenceError
from expfam_jax._glm import terms
from expfam_jax._glm.design import Design, Ridge, Scale, scale_of
from expfam_jax._glm.response import Response
from expfam_jax._glm.weights import Size
from expfam_jax._rows.fold import Rows, add
from expfam_jax._rows.objective import Coordinates, Objective, Terms, reuse_for
from expfam_jax._rows.pilot import Sample, guess_from, pilot_of
from expfam_jax._rows.whitening import Frame, Roles, gain_limit, whiten
from expfam_jax.optimize._loop import Guess
from expfam_jax.optimize._stopping import Stopping

# Sums of raw squares lose the square of this factor, which standard errors can still spare.
_GAIN = 300.0

Limits = tuple[Scalar, Scalar]
"""The tolerance and the most steps."""


class Model(NamedTuple):
    """What a fit is a function of."""

    rows: Rows
    response: Response
    cases: terms.Cases
    size: Size
    alpha: Array | np.floating

    @property
    def free(self) -> np.ndarray | None:
        """Which entries of x may move, if not all: a shared entry of η has no slopes."""
        if not self.response.shared:
            return None
        slopes = ~np.isin(np.arange(self.response.core._size), self.response.shared)
        return np.append(slopes | True, np.tile(slopes, self.rows.columns))

    def survey(self) -> tuple[Scale, Array]:
        """The scale of the responses, and how many of them cannot occur."""
        return self.rows.bare().stage(_survey, self.cases, self.response)[0]

    def at_rows(self, fn: Any, eta: Array) -> Any:
        """What a pass of `terms` gives for each row, from its η less the offset."""
        return self.rows.bare().fold(fn, add, (self.cases, eta), self.response)[1]

    def weighted(self, factors: Array) -> "Model":
        return self._replace(cases=self.cases.times(factors))


class Setup(NamedTuple):
    """The coordinates, and a start at which the loss is finite. It holds only short arrays."""

    design: Design
    ridge: Ridge
    coordinates: Coordinates
    projected: Flag
    start: Array
    noise: Array
    """The rounding of the gradient."""

    def loss(self, model: Model, information: str = "expected") -> terms.Likelihood:
        scale = self.design.scale
        return terms.Likelihood(model.response, scale.whitener, scale.spread, information)

    def objective(self, model: Model, information: str = "expected") -> Objective:
        """Its Hessian is of a kind that `terms.Likelihood` names."""
        loss, k = self.loss(model, information), len(self.design.scale.eta)
        own = Terms(loss, self.coordinates, self.ridge, model.free, () if k == 1 else (k,))
        return Objective(model.rows, own, model.cases, self.projected)

    def information(self, model: Model, x: Array, kind: str) -> Array:
        """A Hessian of the rows alone, without the penalty."""
        unpenalised = self._replace(ridge=Ridge(0 * self.ridge.hessian))
        return unpenalised.objective(model, kind)(x, True).hessian

    def stopping(self, model: Model, limits: Limits) -> Stopping:
        # Without a dispersion, the likelihood itself says what is small.
        unit = 1 if model.response.dispersed else self.design.scale.spread**0.5
        return Stopping(tolerance=limits[0] / unit, gradient_noise=self.noise, max_steps=limits[1])


def set_up(model: Model, scale: Scale, roles: Roles) -> tuple[Setup, Sample | None]:
    """Whiten the columns. Also gives the pilot sample that was used for it, if any."""
    rows, response, cases, _, alpha = model
    pilot = pilot_of(rows, factors=True)
    roles = roles._replace(softness=roles.active * alpha**0.5 * scale.softness)
    frame = whiten(rows, cases.shares, roles, sample=pilot, exact=True)
    offsets: Any = (scale.offset,)
    if cases.offset is not None:  # one of these keeps η in a domain with one end
        offsets += cases.offset.min(axis=0), cases.offset.max(axis=0)
    design, ridge, starts, noise = rows.run(_plan, frame, scale, roles, response, alpha, offsets)
    # Whitening a block would make its factors dense, so those get more latitude.
    projected = frame.gain > min(gain_limit(rows.dtype), _GAIN if rows.dense else np.inf)
    to = Coordinates(frame.mean * roles.centred - rows.origin, design.given[1:, 1:], roles.centred)
    setup = Setup(design, ridge, to, projected, starts[0], noise)
    if len(starts) == 1:
        return setup, pilot
    objective = setup.objective(model)

    def outside(i: Array | np.int32) -> Flag:
        return (i < len(starts) - 1) & ~(abs(objective(starts[i], False).value) < np.inf)

    return setup._replace(start=starts[rows.loop(outside, lambda i: i + 1, np.int32(0))]), pilot


def prepare(
    model: Model, scale: Scale, roles: Roles, limits: Limits
) -> tuple[Setup, Stopping, Guess | None]:
    """All that Newton's method needs."""
    setup, pilot = set_up(model, scale, roles)
    stopping = setup.stopping(model, limits).under(model.rows, setup.start.size)
    guess, start, cases = None, setup.start, model.cases
    if pilot is not None:
        guess = guess_from(pilot, setup.objective(model), terms.Cases.times, start, stopping.floor)
    elif reuse_for(model.rows) and roles.centred and cases.offset is None and not cases.known:
        # All rows start with one curvature, which the coordinates have whitened.
        guess = Guess(start, np.eye(start.size, dtype=start.dtype), np.True_)
    return setup, stopping, guess


def no_start() -> Exception:
    return ConvergenceError(
        "No coefficients were found at which every row's η is in the family's domain and its loss "
        "is finite. Fit an intercept, and check the scale of `y` and `offset`."
    )


def _survey(rows: Rows, cases: terms.Cases, response: Response) -> tuple[tuple[Scale, Array], None]:
    sums = rows.fold(terms.survey, add, cases, response)[0]
    return (rows.run(scale_of, response, sums), sums.unsupported), None


def _plan(
    frame: Frame, scale: Scale, roles: Roles, response: Response, alpha: Array, offsets: Any
) -> tuple[Design, Ridge, Array, Array]:
    design = Design.of(frame, scale, roles.centred)
    return design, Ridge.of(design, response, alpha), *design.starts(offsets)
