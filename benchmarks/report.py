"""Write the tables of docs/speed.md from the JSON of a run. What it lacks stays as it is."""

import argparse
import json
import re
import statistics
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib.pyplot as plt

DOCS = Path(__file__).parents[1] / "docs"
# The head of a table or of a topic stays as the page has it, and is known by its first cell.
_TABLE = r"^(\| {} \|.*\n(?:\|-.*\n)?)((?:\| [^*].*\n)*)"
_TOPICS = {
    "Calibration": ["maxent_dense", "maxent_jobs"],
    "Raking and surveys": ["raking", "surveys"],
    "Survey estimates and effects": ["estimates", "effects"],
    "Small areas and tables": ["areas", "tables"],
    "Densities, entropies and KL": ["family_values"],
    "Random draws": ["family_draws"],
    "Fitting a family": ["family_inverses", "family_fits"],
    "Distribution functions": ["tails"],
    "Regression": ["glm", "regression"],
    "Mixtures": ["mixtures"],
    "Chains, networks and spins": ["chains", "networks", "spins"],
    "Gram matrices and products": ["kernel_matrices"],
    "Kernel models": ["kernel_models"],
    "Kernel models on many rows": ["inducing"],
    "From a file": ["mapped"],
}
# These have too many races for a row each, so only their losses get one.
_POOLED = "family_values", "family_draws", "family_inverses"
_LOSS = 0.95


class Result(NamedTuple):
    """One of our entries in a race. Times are in seconds."""

    suite: str
    title: str
    steady: float
    first: float
    floor: float | None
    peer: str = ""
    peer_time: float | None = None
    systems: tuple[float, float] = 0.0, 0.0
    """Our time in the kernel, and the peer's."""

    @property
    def speed(self) -> float:
        return (self.peer_time or float("nan")) / self.steady

    def row(self) -> list[str]:
        ours, theirs = map(_with_system, (self.steady, self.peer_time), self.systems)
        times = ours, _ms(self.first), _ms(self.floor)
        return [self.title, *times, self.peer, theirs, _times(self.speed)]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.report", description=__doc__)
    parser.add_argument("results", type=Path, nargs="?", default="benchmarks/results/latest.json")
    races = json.loads(parser.parse_args().results.read_text())["races"]
    results = [result for race in races for result in _results(race)]
    _fill("Script", (_script(race) for race in races if race["suite"] == "scripts"))
    _fill("Call", (_first_call(race) for race in races if race["suite"] == "first_calls"))
    _fill("Size", (_size(race) for race in races if race["suite"] == "sizes"))
    for topic, suites in _TOPICS.items():
        if {result.suite for result in results} >= set(suites):
            _fill(re.escape(f"**{topic}**"), _rows(results, suites))
    _chart()


def _fill(first_cell: str, rows: Iterator[list[str]]) -> None:
    page, body = DOCS / "speed.md", "".join(f"| {' | '.join(row)} |\n" for row in rows)
    table = re.compile(_TABLE.format(first_cell), re.M)
    if body:
        page.write_text(table.sub(lambda found: found[1] + body, page.read_text()))


def _size(race: Any) -> list[str]:
    first, *table = _results(race)
    times = _ms(first.steady), _ms(first.first), first.peer, _ms(first.peer_time)
    return [race["title"], *times, _times(first.speed), "".join(_times(r.speed) for r in table)]


def _script(race: Any) -> list[str]:
    ours, peer, *precise = race["entries"]
    seconds = [_best(entry) for entry in (ours, peer, *precise)]
    speeds = [_times(theirs / seconds[0]) for theirs in seconds[1:]]
    times = [f"{value:.2f}" for value in (seconds[0], ours["very_first"], seconds[1])]
    return [race["title"], *times[:2], peer["name"], times[2], speeds[0], "".join(speeds[1:])]


def _first_call(race: Any) -> list[str]:
    (entry,) = race["entries"]
    return [race["title"], *map(_ms, (_best(entry), entry["first"], entry["very_first"]))]


def _results(race: Any) -> Iterator[Result]:
    ours, suite = [entry for entry in race["entries"] if entry["ours"]], race["suite"]
    # NumPy's draws and SciPy's densities are no part of a target, but they are peers.
    peers = [
        (_best(entry), entry["name"], entry["system"])
        for entry in race["entries"]
        if not entry["failure"] and (entry["rival"] or (suite in _POOLED and not entry["ours"]))
    ]
    time, name, system = min(peers, default=(None, "", 0.0))
    for entry in ours:
        title = race["title"] + f": {entry['name']}" * (len(ours) > 1)
        if suite == "mapped":
            title += f", peak memory {entry['peak_bytes'] / 1e6:,.0f} MB"
        floor = race["floor"] and race["floor"][0]
        systems = entry["system"], system
        yield Result(suite, title, _best(entry), entry["first"], floor, name, time, systems)


def _rows(results: list[Result], suites: list[str]) -> Iterator[list[str]]:
    for suite in suites:
        own = [result for result in results if result.suite == suite]
        yield from _pooled(own) if suite in _POOLED else (result.row() for result in own)


def _pooled(results: list[Result]) -> Iterator[list[str]]:
    """Titles start with the family, and those that agree after it are one job."""
    jobs, results = defaultdict(list), [result for result in results if result.peer]
    for result in results:
        jobs[result.title.split(" ", 1)[1]].append(result)
    for job, own in jobs.items():
        if len(own) == 1:
            yield own[0].row()
            continue
        steady, first, floor, theirs, speed = (
            statistics.median(getattr(result, name) for result in own)
            for name in ("steady", "first", "floor", "peer_time", "speed")
        )
        speeds, peers = [result.speed for result in own], {result.peer for result in own}
        yield [
            f"{len(own)} families, {job}",
            *map(_ms, (steady, first, floor)),
            ", ".join(sorted(peers, key=str.lower)),
            _ms(theirs),
            f"{_times(speed)} ({_times(min(speeds))} to {_times(max(speeds))})",
        ]
    yield from (result.row() for result in results if result.speed < _LOSS)


def _chart() -> None:
    """Of the speeds in the page's table of jobs."""
    figure, axes = plt.subplots(figsize=(7.5, 4.6), layout="constrained")
    page, speeds = (DOCS / "speed.md").read_text(), {}
    for topic in _TOPICS:
        rows = re.findall(_TABLE.format(re.escape(f"**{topic}**")), page, re.M)[0][1]
        found = re.findall(r"^(?!.*our own).*\| ([\d.,]+)×[^|]*\|$", rows, re.M)
        if found:
            speeds[topic] = [float(speed.replace(",", "")) for speed in found]
    for line, own in enumerate(speeds.values()):
        colours = ["tab:blue" if speed >= 1 else "tab:orange" for speed in own]
        axes.scatter(own, [line] * len(own), color=colours, alpha=0.6)
    axes.axvline(1, color="black", linewidth=1)
    axes.set_yticks(range(len(speeds)), list(speeds))
    axes.set(xscale="log", xlabel="The fastest peer's time divided by ours (logarithmic scale)")
    axes.xaxis.set_major_formatter("{x:,g}×")
    axes.invert_yaxis()
    axes.grid(alpha=0.25)
    figure.savefig(DOCS / "speed.png", dpi=110)


def _best(entry: Any) -> float:
    return min([entry["first"], *entry["times"]])


def _ms(seconds: float | None) -> str:
    return _figure(seconds * 1e3) if seconds else ""


def _with_system(seconds: float | None, system: float) -> str:
    large = seconds and system > max(0.2 * seconds, 0.01)
    return _ms(seconds) + (f" ({_ms(system)} system)" if large else "")


def _times(speed: float) -> str:
    return f"{_figure(speed)}×" if speed == speed else ""


def _figure(value: float) -> str:
    return f"{value:,.{0 if value >= 20 else 1 if value >= 2 else 2 if value >= 0.01 else 3}f}"


if __name__ == "__main__":
    main()
