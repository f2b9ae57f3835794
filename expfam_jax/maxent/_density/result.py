"""`Density`: what `density` returns."""

import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from expfam_jax._core.arrays import is_traced, require
from expfam_jax._core.compiling import compiled
from expfam_jax._core.counts import as_shape
from expfam_jax._core.errors import Status
from expfam_jax._core.labels import Labels, by_name
from expfam_jax._core.outcome import Outcome
from expfam_jax._core.pickling import versioned
from expfam_jax._special.roots import Bracket
from expfam_jax.maxent._density.input import Request
from expfam_jax.maxent._density.quadrature import Cells
from expfam_jax.maxent._density.tilt import Fitted
from expfam_jax.maxent._targets import as_float64

_BLOCK = 16_384


@versioned
class Density(Outcome):
    """The density exp(multipliersᵀ·features(x) − log_partition) on `support`.

    Its methods run eagerly and return NumPy float64. They refuse NaN and traced arguments.

    Attributes:
        multipliers: One per feature.
        log_partition: The log of the normalising constant.
        support: A pair (low, high), or a tuple of pairs for a box.
        quadrature_error: The estimated error of the total mass and of the whitened moments.
        status: A `Status`. Unless it is OK, the figures are NaN and the methods raise an error.
        steps: Those of the solver, over all refinements of the quadrature.
    """

    status: Status = Status.OK
    steps: int = 0
    _columns: Labels = None
    """In a box, those of the table that it was fitted to."""

    def __init__(self, request: Request, fitted: Fitted, columns: Labels) -> None:
        tilt, self._columns = fitted.log_density, columns
        self.support, self.steps = request.support, fitted.steps
        self.multipliers: np.ndarray = tilt.multipliers @ request.mixing
        self.log_partition = float(
            tilt.multipliers @ (tilt.centre - request.offset) - tilt.intercept
        )
        self.quadrature_error = fitted.error
        self._box, self._tilt, self._cells = request.box, tilt, fitted.cells
        heights, mass = tilt.on(fitted.cells)
        self._entropy = float(-mass[mass > 0] @ heights[mass > 0])
        self._tops, self._mass = heights.max(axis=1), mass.sum(axis=1)
        self._below = np.append(0, np.cumsum(self._mass))

    def log_prob(self, x: Any) -> np.ndarray:
        """The log density, −inf outside the support. In a box, x has shape (..., dimensions)."""
        self._require_ok()
        x, dimensions = self._read("x", by_name("x", x, self._columns)), len(self._box)
        if dimensions > 1 and x.shape[-1:] != (dimensions,):
            raise ValueError(f"`x` must have shape (..., {dimensions}), but has shape {x.shape}.")
        points = x.reshape(-1, dimensions)
        low, high = self._box.T
        inside = ((points >= low) & (points <= high) & np.isfinite(points)).all(axis=1)
        result = np.full(len(points), -np.inf)
        result[inside] = _in_blocks(self._tilt, points[inside])
        # Features that overflow give inf − inf, beyond the last cell with any mass.
        far = (points < self._cells.low.min(axis=0)) | (points > self._cells.high.max(axis=0))
        result[far.any(axis=1) & ~np.isfinite(result)] = -np.inf
        return result.reshape(x.shape if dimensions == 1 else x.shape[:-1])[()]

    def cdf(self, x: Any) -> np.ndarray:
        """P(X ≤ x), to about `quadrature_error`. In one dimension only."""
        self._require_line("cdf")
        x = self._read("x", x)
        return _in_blocks(self._cdf, x.ravel()).reshape(x.shape)[()]

    def quantile(self, p: Any) -> np.ndarray:
        """The inverse of `cdf`; 0 and 1 give the support's ends. In one dimension only."""
        self._require_line("quantile")
        p = self._read("p", p)
        require("p", (p >= 0) & (p <= 1), "lie between 0 and 1", p)
        x = _in_blocks(self._quantile, np.where(p % 1 == 0, 0.5, p).ravel()).reshape(p.shape)
        return np.where(p == 0, self._box[0, 0], np.where(p == 1, self._box[0, 1], x))[()]

    def sample(self, key: jax.Array, shape: int | tuple[int, ...] = ()) -> np.ndarray:
        """Independent draws, of shape `shape`, or `shape` + (dimensions,) in a box."""
        self._require_ok()
        if is_traced(key):
            raise TypeError("`key` is traced, but a Density runs eagerly. Sample outside jit.")
        shape = as_shape(list(shape) if np.iterable(shape) else shape)
        rng = np.random.default_rng(np.asarray(_seed(key)))
        (low, high), count = self._cells, math.prod(shape)
        ceiling, kept = self._tops + 0.25, [low[:0]]
        while (missing := count - sum(map(len, kept))) > 0:
            odds = np.exp(ceiling + np.log(high - low).sum(axis=1))
            cell = rng.choice(len(odds), min(4 * missing + 16, 8 * _BLOCK), p=odds / odds.sum())
            points = rng.uniform(low[cell], high[cell])
            heights = self._tilt(points)
            over = (heights > ceiling[cell]) & (heights < np.inf)
            if over.any():  # the draws so far came from too low a ceiling, so start again
                np.maximum.at(ceiling, cell[over], heights[over] + 0.25)
                kept = kept[:1]
            else:
                kept.append(points[ceiling[cell] - heights < rng.exponential(size=len(cell))])
        event = () if len(self._box) == 1 else (len(self._box),)
        return np.vstack(kept)[:count].reshape(shape + event)[()]

    def entropy(self) -> float:
        """The differential entropy, in nats."""
        self._require_ok()
        return self._entropy

    def __repr__(self) -> str:
        if not self.ok:
            return self._describe_failure()
        support = " × ".join(f"({low:g}, {high:g})" for low, high in self._box)
        return (
            f"Maximum-entropy density on {support}\n"
            f"  features          {len(self.multipliers)}\n"
            f"  entropy           {self._entropy:.6g}\n"
            f"  quadrature error  {self.quadrature_error:.1g}"
        )

    def _read(self, name: str, value: Any) -> np.ndarray:
        if is_traced(value):
            raise TypeError(f"`{name}` is traced, but a Density runs eagerly. Use its multipliers.")
        array = as_float64(name, value)
        require(name, ~np.isnan(array), "not be NaN", array, "Drop or fill such entries first.")
        return array

    def _require_line(self, method: str) -> None:
        self._require_ok()
        if len(self._box) > 1:
            raise ValueError(f"`{method}` needs one dimension. In a box, estimate it by `sample`.")

    def _mass_to(self, cell: np.ndarray, x: np.ndarray) -> np.ndarray:
        """The mass from the start of each cell to x."""
        low = self._cells.low[cell]
        mass = self._tilt.on(Cells(low, x[:, None]))[1].sum(axis=1)
        return np.where(x > np.nextafter(low[:, 0], np.inf), np.minimum(mass, self._mass[cell]), 0)

    def _cdf(self, x: np.ndarray) -> np.ndarray:
        low, high = self._cells.low[:, 0], self._cells.high[:, 0]
        cell = np.maximum(np.searchsorted(low, x, side="right") - 1, 0)
        part = self._mass_to(cell, np.clip(x, low[cell], high[cell]))
        part = np.where(x >= high[cell], self._mass[cell], part)
        return (self._below[cell] + part) / self._below[-1]

    def _quantile(self, p: np.ndarray) -> np.ndarray:
        total = p * self._below[-1]
        cell = np.clip(np.searchsorted(self._below, total) - 1, 0, len(self._mass) - 1)
        wanted = np.clip(total - self._below[cell], 0, self._mass[cell])
        low, high = self._cells.low[cell, 0], self._cells.high[cell, 0]
        bracket = Bracket((low + high) / 2, low, high, np.zeros(len(p), bool))
        while not bracket.done.all():
            x = bracket.x
            miss = self._mass_to(cell, x) - wanted
            miss[np.abs(miss) <= 1e-14 * total] = 0
            with np.errstate(all="ignore"):
                newton = x - miss * np.exp(-self._tilt(x[:, None]))
            bracket = bracket.narrowed(miss, newton, newton == x)
        return bracket.x


def _in_blocks(function: Callable[[np.ndarray], np.ndarray], x: np.ndarray) -> np.ndarray:
    return np.concatenate([[], *(function(x[i : i + _BLOCK]) for i in range(0, len(x), _BLOCK))])


_seed = compiled(lambda key: jax.random.bits(key, (4,), np.uint32))
