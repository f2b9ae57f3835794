"""Timing contenders against each other, and reporting the result."""

import ctypes
import multiprocessing
import resource
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import jax

from benchmarks.limits import Work


@dataclass
class Entry:
    """One contender's showing. Times are in seconds."""

    name: str
    ours: bool
    first: float
    times: list[float] = field(default_factory=list)
    error: float = float("nan")
    """By the race's own measure."""
    failure: str = ""
    """Why its answer does not count."""
    peak_bytes: int | None = None
    rival: bool = False
    """Whether the ratio is taken against it."""
    system: float = 0.0
    """The part of the best call that its threads spent in the kernel, mostly on fresh memory."""
    very_first: float | None = None
    """The first call on a machine that has no stored program."""

    @property
    def best(self) -> float:
        return min([self.first, *self.times])


@dataclass
class Race:
    title: str
    entries: list[Entry]
    target: float | None
    """For the first entry's speed, as a multiple of the fastest peer's."""
    notes: list[str] = field(default_factory=list)
    floor: tuple[float, str] | None = None
    """The least time that the hardware allows the first entry, and why."""
    suite: str = ""

    def ratio(self, entry: Entry) -> float:
        peers = [e.best for e in self.entries if e.rival and not e.failure]
        return min(peers, default=float("nan")) / entry.best

    def __str__(self) -> str:
        lines = [self.title, f"  {'':34}{'steady':>11}{'first call':>13}{'error':>10}{'speed':>8}"]
        for e in self.entries:
            verdict = f"  {e.failure}" if e.failure else f"{self.ratio(e):7.2f}×"
            times = f"{e.best * 1e3:8,.2f} ms{e.first * 1e3:10,.0f} ms"
            error = f"{e.error:10.1e}".replace("nan", "   ")
            line = f"  {e.name:34}{times}{error}{verdict.replace('nan×', '')}".rstrip()
            if e.system > max(0.2 * e.best, 0.01):
                line += f"  system {e.system * 1e3:,.0f} ms"
            if e.very_first is not None:
                line += f"  very first {e.very_first * 1e3:,.0f} ms"
            lines.append(line)
        if self.floor is not None:
            seconds, cause = self.floor
            share = seconds / self.entries[0].best
            lines.append(f"  floor {seconds * 1e3:,.2f} ms, {share:.0%} of our time: {cause}")
        if self.target is not None:
            ratio = self.ratio(self.entries[0])
            outcome = "met" if ratio >= self.target else "MISSED"
            lines.append(f"  {ratio:.2f}× the fastest peer; target {self.target:.2g}×: {outcome}")
        return "\n".join(lines + [f"  {note}" for note in self.notes])


def race(
    title: str,
    ours: Mapping[str, Callable[[], Any]],
    peers: Mapping[str, Callable[[], Any]],
    judge: Callable[[Any, Any], tuple[float, str]],
    *,
    target: float | None = None,
    rounds: int = 5,
    beside: Mapping[str, Callable[[], Any]] | None = None,
    pause: float = 0.15,
    work: Work | Callable[[], Work] | None = None,
) -> Race:
    """Run every contender once, then in turn for two spells of calls that follow one another.

    A machine may take freed memory back during a pause, so that the next call pays to get it
    again. Within a spell there is no pause, and the best of all `rounds` counts.

    `judge(answer, our_answer)` gives an error, and a reason if the answer does not count. A wrong
    answer of ours stops the run. A peer ten times slower than the best peer has only one spell,
    and none if its call takes ten seconds. No call that takes half a minute is repeated.
    Those `beside` are shown, but are no part of the ratio. If finding the `work` takes a call of
    ours, pass a function, so that the first call is not warmed.
    """
    contenders, entries, reference = {**ours, **peers, **(beside or {})}, [], None
    for name, run in contenders.items():
        start = time.perf_counter()
        try:
            answer = jax.block_until_ready(run())
        except Exception as error:
            if name in ours:
                raise
            failure = f"raised {type(error).__name__}"
            entries.append(Entry(name, False, time.perf_counter() - start, failure=failure))
            continue
        entry = Entry(name, name in ours, time.perf_counter() - start)
        entry.rival = name in peers
        reference = answer if reference is None else reference
        entry.error, entry.failure = judge(answer, reference)
        if entry.ours and entry.failure:
            raise SystemExit(f"{title}: {name} {entry.failure} (error {entry.error:.1e})")
        entries.append(entry)
    result = Race(title, entries, target)
    for _ in range(2):
        for entry in entries:
            slow = result.ratio(entry) < 0.1
            if entry.failure or entry.best > 30 or ((entry.times or entry.best > 10) and slow):
                continue
            time.sleep(pause)  # BLAS threads spin on after a call, at the next contender's cost
            for _ in range(2 if slow else max(2, (rounds + 1) // 2)):
                _time(entry, contenders[entry.name])
    if work is not None:
        result.floor = (work() if callable(work) else work).floor()
    return result


def _time(entry: Entry, run: Callable[[], Any]) -> None:
    system, start = resource.getrusage(resource.RUSAGE_SELF).ru_stime, time.perf_counter()
    jax.block_until_ready(run())
    entry.times.append(time.perf_counter() - start)
    if entry.times[-1] <= min(entry.times):
        entry.system = resource.getrusage(resource.RUSAGE_SELF).ru_stime - system


def in_fresh_process(fn: Callable[..., Any], *arguments: Any) -> Any:
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(fn, arguments)


def peak_memory() -> int:
    """This process's peak resident memory in bytes."""
    status = Path("/proc/self/status")
    if status.exists():  # on Linux, getrusage also counts the parent's peak
        return 1024 * int(status.read_text().split("VmHWM:")[1].split()[0])
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def reset_peak_memory() -> int:
    """On Linux, hand freed memory back and count the peak anew. Returns what is in use."""
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    return peak_memory()


def summary(races: list[Race]) -> str:
    """One line for each race that has a target."""
    lines = [f"{'Job':76}{'ours':>11}{'peer':>11}{'speed':>8}{'target':>8}"]
    for race in (race for race in races if race.target is not None):
        entry = race.entries[0]
        ours, ratio = entry.best * 1e3, race.ratio(entry)
        figures = f"{ours:8,.1f} ms{ours * ratio:8,.1f} ms{ratio:7.2f}×{race.target:7.2f}×"
        line = f"{race.title[:75]:76}{figures}  {'met' if ratio >= race.target else 'MISSED':6}"
        if entry.very_first is not None:
            line += f"  very first run {entry.very_first * 1e3:,.0f} ms"
        lines.append(line.rstrip())
    return "\n".join(lines)
