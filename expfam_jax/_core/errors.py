"""How a computation says that it failed: an exception when eager, a status and NaN when traced."""

import contextlib
import contextvars
import enum
import os
import sys
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


class Status(enum.IntEnum):
    """The outcome of an iterative solve. Results hold it as an integer array."""

    OK = 0
    INFEASIBLE = 1
    """No solution exists."""
    MAX_STEPS = 2
    """The step limit came before the tolerance."""
    STALLED = 3
    """The optimiser could go no further, short of the tolerance."""
    INVALID_INPUT = 4
    """A traced argument held a value that an eager call would have refused."""


class InfeasibleError(ValueError):
    """No distribution has the requested moments.

    Attributes:
        certificate: A vector v, one entry per constraint, with vᵀ(moments − targets) < 0 for
            every permitted distribution. None for a family's inverse map.
        constraints: The constraints in conflict, by column name or by index. None of them can be
            left out of the conflict, though the targets may hold other conflicts too.
        nearest: The closest targets that can be met, in the form in which they were given.
    """

    status, steps = Status.INFEASIBLE, 0

    def __init__(
        self,
        message: str,
        *,
        certificate: np.ndarray | None = None,
        constraints: Sequence[Any] = (),
        nearest: Any = None,
    ) -> None:
        super().__init__(message)
        self.certificate = certificate
        self.constraints = list(constraints)
        self.nearest = nearest


class ConvergenceError(RuntimeError):
    """The solver stopped short of its tolerance, though a solution may exist.

    Attributes:
        status: `Status.MAX_STEPS` or `Status.STALLED`.
        steps: How many the solver took, or 0 if they were not counted.
    """

    def __init__(self, message: str, *, status: Any = Status.STALLED, steps: Any = 0) -> None:
        super().__init__(message)
        self.status, self.steps = Status(int(status)), int(steps)


class PrecisionWarning(UserWarning):
    """The dtype that was passed in has too few digits for this result."""


class RoundedError(ValueError):
    """A cast to float32 would show. The user sees it only if float64 cannot be used instead."""


def nan_unless(ok: Any, value: Any) -> jax.Array:
    """Return `value`, or NaN where not `ok`, in its derivatives too.

    `where(ok, value, nan)` would give a failed result a gradient of zero.
    """
    value = jnp.asarray(value)
    return value * jnp.where(ok, jax.lax.full_like(value, 1, shape=()), jnp.nan)


_withheld = contextvars.ContextVar[list[tuple[str, type[Warning]]] | None]("withheld", default=None)


@contextlib.contextmanager
def withheld_warnings() -> Iterator[list[tuple[str, type[Warning]]]]:
    """Gather what `warn` is given, so that many warnings of one kind can become one."""
    found: list[tuple[str, type[Warning]]] = []
    token = _withheld.set(found)
    try:
        yield found
    finally:
        _withheld.reset(token)


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """Warn, pointing at the first caller outside this package."""
    if (withheld := _withheld.get()) is not None:
        withheld.append((message, category))
        return
    package = os.path.dirname(os.path.dirname(__file__)) + os.sep
    frame, level = sys._getframe(), 1
    while frame.f_back is not None and frame.f_code.co_filename.startswith(package):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)
