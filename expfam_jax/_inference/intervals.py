"""Confidence intervals that hold with few clusters, uneven weights and rare outcomes.

A fit draws the residuals of heavy rows towards zero, and a variance that rests on a few units is
itself uncertain. So each unit's residual is scaled up for its leverage, and the quantile is
Student's, on Satterthwaite's degrees of freedom. This follows Bell and McCaffrey (2002).
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from expfam_jax._core.arrays import Scalar
from expfam_jax._core.names import stored_as
from expfam_jax._inference.wald import Wald, critical, special


class Share(NamedTuple):
    """Marks an estimate as a share of `whole`, from so many `rows` and Kish's `size`."""

    whole: float
    rows: int
    size: float
    floor: float = 0.0
    """What a share of zero stands for."""

    @classmethod
    def of(cls, weights: np.ndarray, whole: float = 1.0) -> "Share":
        size = weights.sum() ** 2 / (weights @ weights)
        return cls(whole, int(np.count_nonzero(weights)), float(size))


@stored_as("EstimateTally")
class Tally(NamedTuple):
    """What a published table says of an estimate, and what its conventional interval needs."""

    freedom: float
    """The units that its rows lie in, less their strata."""
    sample_freedom: float
    """The same for the whole sample, which a contrast of several estimates takes."""
    rows: int | None = None
    design_effect: float | None = None
    error: float | None = None
    """The plain standard error on the scale of an `origin`."""
    centre: float | None = None
    """Where the conventional interval is centred on that scale, if not at the origin."""


class Uncertainty(NamedTuple):
    """What one estimate's interval is made of."""

    spread: float
    """The standard error, corrected for leverage."""
    freedom: float = np.inf
    share: Share | None = None
    shift: float = 0.0
    """How far the estimate would move if the targets that have room were met at their middles."""
    origin: tuple[float, Callable[[Any], Any]] | None = None
    """If the interval is formed on another scale: the estimate there, and the way back."""
    tally: Tally | None = None
    is_ratio: bool = False
    """Whether no effect is a value of 1, and the `origin` is the logarithm."""

    def rescaled(self, slope: float, constant: float) -> "Uncertainty":
        """Of slope · estimate + constant, whose interval is this one's, rescaled."""
        if self.origin is not None:
            back = functools.partial(_rescaled_ends, self.origin[1], slope, constant)
            return self._replace(origin=(self.origin[0], back), is_ratio=False)
        share = self.share
        if share is not None:
            floor = slope * share.floor + constant + min(slope * share.whole, 0)
            share = share._replace(whole=abs(slope) * share.whole, floor=floor)
        return self._replace(spread=abs(slope) * self.spread, shift=slope * self.shift, share=share)

    def conventional(self, standard_error: float) -> "Uncertainty":
        """R's: the plain standard error, and Student's t on the design's degrees of freedom."""
        tally = self.tally or Tally(self.freedom, self.freedom)
        if self.origin is None or tally.error is None:
            return Uncertainty(standard_error, tally.freedom)
        origin = self.origin[0] if tally.centre is None else tally.centre, self.origin[1]
        return Uncertainty(tally.error, tally.freedom, origin=origin, is_ratio=self.is_ratio)

    def p_value(self, estimate: float, standard_error: float) -> float:
        """Two-sided: it is below 1 − level where the interval leaves out no effect."""
        spread = self.spread
        if self.origin is not None:
            estimate, spread = (
                (self.origin[0], spread) if self.is_ratio else (estimate, standard_error)
            )
        if self.shift * estimate < 0:
            estimate = np.maximum(abs(estimate) - abs(self.shift), 0)
        if estimate == spread == 0:
            return 1.0
        with np.errstate(divide="ignore"):
            return float(Wald(np.float64(estimate), spread, self.freedom).test()[1])

    def interval(self, estimate: float, level: float) -> tuple[float, float]:
        if self.origin is not None:
            centre, back = self.origin
            ends = back(np.array(self._replace(origin=None).interval(centre, level)))
            return float(np.min(ends)), float(np.max(ends))
        if self.share is not None and (floor := self.share.floor):
            above = self._replace(share=self.share._replace(floor=0.0))
            lower, upper = above.interval(estimate - floor, level)
            return lower + floor, upper + floor
        lower, upper = map(float, self._around(estimate, level))
        lower, upper = lower + min(self.shift, 0), upper + max(self.shift, 0)
        if self.share is not None:
            lower, upper = np.clip([lower, upper], 0, self.share.whole)
        return float(lower), float(upper)

    def _around(self, estimate: float, level: float) -> tuple[Scalar, Scalar]:
        plain = Wald(estimate, self.spread, self.freedom).interval(level)
        if self.share is None or np.isnan(self.spread):
            return plain
        # Korn and Graubard's: the exact binomial interval, at the effective sample size.
        whole, rows, size, _ = self.share
        p, variance = estimate / whole, (self.spread / whole) ** 2
        if not 1e-12 < p < 1 - 1e-12:
            p = float(p > 0.5)
        elif variance > 1e-12 * p * (1 - p):
            size = p * (1 - p) / variance
        else:  # the targets fix it
            return plain
        size *= (critical(max(rows - 1, 1), level) / critical(self.freedom, level)) ** 2
        hits, misses, tail = size * p, size * (1 - p), (1 - level) / 2
        lower = special.betaincinv(hits, misses + 1, tail) if hits else 0.0
        upper = special.betaincinv(hits + 1, misses, 1 - tail) if misses else 1.0
        return min(whole * lower, estimate), max(whole * upper, estimate)


def _rescaled_ends(back: Callable[[Any], Any], slope: float, constant: float, ends: Any) -> Any:
    return slope * back(ends) + constant


def is_binary(values: np.ndarray) -> bool:
    return bool(np.all((values == 0) | (values == 1)))
