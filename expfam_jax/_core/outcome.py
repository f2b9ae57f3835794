"""How an iterative fit ends: the `ok` of its result, and what `throw` does with a failure."""

from typing import Any, Self

import numpy as np

from expfam_jax._core.arrays import is_ok, is_traced
from expfam_jax._core.errors import ConvergenceError, InfeasibleError, Status, warn

Failure = InfeasibleError | ConvergenceError
FAILURES = InfeasibleError, ConvergenceError


class Outcome:
    """A result that has a `status` and `steps`."""

    status: Any

    @property
    def ok(self) -> Any:
        """Whether `status` is `Status.OK`."""
        return is_ok(self.status)

    @classmethod
    def _failed(cls, error: Failure, /, **figures: Any) -> Self:
        """A result with only these attributes. Its methods must begin with `_require_ok`."""
        result = object.__new__(cls)
        vars(result).update(figures, status=error.status, steps=error.steps)
        return result

    def _require_ok(self) -> None:
        if is_traced(self.status) or (status := Status(int(self.status))) == Status.OK:
            return
        raise (InfeasibleError if status == Status.INFEASIBLE else ConvergenceError)(
            f"This {type(self).__name__} failed ({status.name}), so nothing follows from it. Test "
            "its `ok` first, or fit again with throw=True to learn why."
        )

    def _describe_failure(self) -> str:
        return f"{type(self).__name__} that failed ({Status(int(self.status)).name})"


def fail(
    error: Failure,
    throw: bool | None,
    *,
    usable: bool = False,
    category: type[Warning] = RuntimeWarning,
) -> None:
    """Raise the error of an eager fit, or return so that the caller can hand back its result.

    None is the default of the fits whose last iterate may be `usable`, and then only warns.
    """
    if throw is None and usable:
        warn(str(error), category)
    elif throw is None or throw:
        raise error


def error_of(status: Any, steps: Any, message: str) -> Failure:
    """The error that goes with a status."""
    if int(status) == Status.INFEASIBLE:
        return InfeasibleError(message)
    return ConvergenceError(message, status=status, steps=np.max(np.asarray(steps)))
