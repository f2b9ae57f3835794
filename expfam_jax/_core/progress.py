"""What `progress` does: nothing, a line on stderr, or a call to the user's function."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Self, SupportsFloat

import numpy as np

ProgressOption = bool | Callable[[int, float], Any]


class Progress:
    """Rewrites its line on a terminal. Elsewhere, as in a log, it adds one every five seconds.

    The steps are counted here, so that they go on rising through groups, restarts and stages.
    """

    def __init__(self, label: str, progress: ProgressOption) -> None:
        if not (isinstance(progress, bool | np.bool_) or callable(progress)):
            raise TypeError(
                "`progress` must be True, False or a function of (step, error), but it is "
                f"{progress!r}."
            )
        self._function = progress if callable(progress) else None
        self._prints = self._function is None and progress
        self._prefix, self._line, self._steps = label and f"{label}: ", "", 0
        self._start = self._shown = time.monotonic()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._line:
            print(self._line, file=sys.stderr, flush=True)

    def step(self, error: SupportsFloat, steps: int = 1, note: str = "") -> None:
        """So many more steps have been taken, and have left this error."""
        self._steps += steps
        if self._prints:
            self.update(f"step {self._steps:,}: error {float(error):.1e}{note and ', '}{note}")
        elif self._function is not None and steps:
            self._function(self._steps, float(error))

    def count(self, done: int, total: int, unit: str) -> None:
        """For work of a known length, whose error is the share that is left."""
        self.update(f"{done:,} of {total:,} {unit}")
        if self._function is not None:
            self._function(done, 1 - done / total)

    def update(self, text: str) -> None:
        """Show a stage that has no steps. The user's function does not hear of it."""
        if not self._prints:
            return
        now, terminal = time.monotonic(), sys.stderr.isatty()
        self._line = f"{self._prefix}{text} ({now - self._start:.1f} s)".ljust(len(self._line))
        if now - self._shown > (0.1 if terminal else 5):
            print(self._line, end="\r" if terminal else "\n", file=sys.stderr, flush=True)
            self._shown = now


@contextmanager
def reporting(progress: ProgressOption) -> Iterator[Callable[[SupportsFloat], None] | None]:
    """Yield what a solver calls with its error after each step, or None if nobody is listening."""
    with Progress("", progress) as line:
        yield None if progress is False else line.step
