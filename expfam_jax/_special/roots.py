"""The search for where a rising function crosses zero, entry by entry, inside a bracket."""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

# After so many steps every second one bisects, so the search ends whatever is proposed.
_TRUSTED_STEPS = 8


class Bracket(NamedTuple):
    """Each root lies between `low` and `high`. The next point to try is x, or once `done` the root.

    The arrays may be NumPy's, for a function that JAX cannot trace.
    """

    x: Any
    low: Any
    high: Any
    done: Any
    steps: Any = 0

    def narrowed(
        self, gap: Any, proposal: Any = np.nan, met: Any = False, *, whole: bool = False
    ) -> Self:
        """Given the function's value at x, go to a `proposal` such as Newton's, or else bisect.

        A proposal that has `met` the tolerance is the root. If `whole`, only whole numbers count.
        """
        x, low, high, done, steps = self
        xp = x.__array_namespace__()
        low, high = xp.where(gap < 0, x, low), xp.where(gap > 0, x, high)
        middle = _middle(low, high, whole)
        trusted = (steps < _TRUSTED_STEPS) | (steps % 2 == 1)
        new = xp.where(met | (trusted & (proposal > low) & (proposal < high)), proposal, middle)
        new = xp.where(gap == 0, x, xp.where(gap == gap, new, np.nan))
        ended = met | (gap == 0) | ~((middle > low) & (middle < high) & (new == new))
        return type(self)(xp.where(done, x, new), low, high, done | ended, steps + 1)


def bisect(
    is_past: Callable[[Array], Array], low: Array, high: Array, *, whole: bool = False
) -> tuple[Array, Array]:
    """The last number that is not past and the first that is, or else the ends. No derivatives."""

    def halve(bracket: Bracket) -> Bracket:
        side = jnp.where(is_past(bracket.x), 1, -1)
        return bracket.narrowed(jnp.where(bracket.done, 0, side), whole=whole)

    low, high = lax.stop_gradient((low, high))
    start = Bracket(_middle(low, high, whole), low, high, ~(low < high))
    found = lax.while_loop(lambda bracket: ~bracket.done.all(), halve, start)
    return found.low, found.high


def _middle(low: Any, high: Any, whole: bool) -> Any:
    """Settles the sign, then the exponent, then the digits: in all, about a step for each bit."""
    xp = low.__array_namespace__()
    least = 1 if whole else xp.finfo(low.dtype).tiny
    size = xp.sqrt(xp.maximum(abs(low), least)) * xp.sqrt(xp.maximum(abs(high), least))
    middle = xp.where(high - low < size, low + (high - low) / 2, xp.where(low < 0, -size, size))
    return xp.where((low < 0) & (high > 0), 0, xp.round(middle) if whole else middle)
