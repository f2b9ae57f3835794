"""One line on stderr that says how a long computation is going."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Self


class Progress:
    """Rewrites its line on a terminal. Elsewhere, as in a log, it adds one every five seconds."""

    def __init__(self, label: str, enabled: bool) -> None:
        self._label, self._enabled, self._line = label, enabled, ""
        self._start = self._shown = time.monotonic()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._line:
            print(self._line, file=sys.stderr, flush=True)

    def update(self, text: str) -> None:
        if not self._enabled:
            return
        now, terminal = time.monotonic(), sys.stderr.isatty()
        self._line = f"{self._label}: {text} ({now - self._start:.1f} s)".ljust(len(self._line))
        if now - self._shown > (0.1 if terminal else 5):
            print(self._line, end="\r" if terminal else "\n", file=sys.stderr, flush=True)
            self._shown = now


@contextmanager
def reporting(progress: Any) -> Iterator[Callable[[float], None] | None]:
    """Yield what the solver calls after each step: a line on stderr, or the user's function."""
    if not progress:
        yield None
        return
    steps = 0

    def on_step(error: float) -> None:
        nonlocal steps
        steps += 1
        if callable(progress):
            progress(steps, float(error))
        else:
            print(f"\rstep {steps}: error {error:.1e}", end="", file=sys.stderr, flush=True)

    try:
        yield on_step
    finally:
        if steps and not callable(progress):
            print(file=sys.stderr)
