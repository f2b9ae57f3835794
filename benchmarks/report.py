"""Write the table and the chart of docs/speed.md from the JSON of one run."""

import argparse
import json
import re
import statistics
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt

from benchmarks.__main__ import SUITES

DOCS = Path(__file__).parents[1] / "docs"
_HEAD = """\
| Job | Steady, ms | First call, ms | Fastest peer | Its time, ms | Speed | Target |
|---|--:|--:|---|--:|--:|--:|
"""
# These have too many races for a row each.
_SUMMED = {
    "family_values": "`log_prob`, `entropy` and `kl` of a million values",
    "family_inverses": "Mean to natural parameters",
    "family_draws": "A million draws",
}
_TOPICS = {
    "Dense calibration": ["maxent_dense", "maxent_jobs"],
    "Raking and surveys": ["raking", "surveys"],
    "Densities, entropies and KL": ["family_values"],
    "Mean to natural, and fitting": ["family_inverses", "family_fits"],
    "Random draws": ["family_draws"],
    "Distribution functions, quantiles": ["tails"],
    "Regression": ["glm", "regression"],
    "Mixtures": ["mixtures"],
    "Chains, networks and spins": ["chains", "networks", "spins"],
    "Gram matrices and products": ["kernel_matrices"],
    "Kernel models": ["kernel_models"],
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.report", description=__doc__)
    parser.add_argument("results", type=Path, nargs="?", default="benchmarks/results/latest.json")
    races = json.loads(parser.parse_args().results.read_text())["races"]
    races.sort(key=lambda race: SUITES.index(race["suite"]))
    table = _HEAD + "".join(f"| {' | '.join(row)} |\n" for row in _rows(races))
    page = DOCS / "speed.md"
    page.write_text(re.sub(r"^\| Job .*\n(\|.*\n)+", lambda _: table, page.read_text(), flags=re.M))
    _chart([race for race in races if race["ratio"] and race["suite"] != "startup"])


def _rows(races: list[Any]) -> Iterator[list[str]]:
    for suite, own in groupby(races, lambda race: race["suite"]):
        if suite in _SUMMED:
            yield _summed(_SUMMED[suite], [race for race in own if race["ratio"]])
        else:
            yield from map(_first_call if suite == "startup" else _row, own)


def _row(race: Any) -> list[str]:
    ours, ratio, target = race["entries"][0], race["ratio"], race["target"]
    row = [race["title"], _ms(_best(ours)), _ms(ours["first"])]
    if not ratio:
        return [*row, "", "", "", ""]
    peer = min((e for e in race["entries"] if e["rival"] and not e["failure"]), key=_best)
    goal = f"{target:g}×{_missed(ratio < target)}" if target else ""
    return [*row, peer["name"], _ms(_best(peer)), f"{_figure(ratio)}×", goal]


def _first_call(race: Any) -> list[str]:
    (ours, unit), ratio, target = map(_best, race["entries"]), race["ratio"], race["target"]
    goal = f"{1 / target:.2g} imports{_missed(ratio < target)}" if target else ""
    return [
        race["title"],
        "",
        _ms(ours),
        "`import jax`",
        _ms(unit),
        f"{1 / ratio:.1f} imports",
        goal,
    ]


def _summed(title: str, races: list[Any]) -> list[str]:
    ratios = [race["ratio"] for race in races]
    first = statistics.median(race["entries"][0]["first"] for race in races)
    missed = sum(race["ratio"] < race["target"] for race in races)
    spread = f"{_figure(min(ratios))}× to {_figure(max(ratios))}×"
    speed = f"{_figure(statistics.median(ratios))}× ({spread})"
    goal = f"**{missed} missed**" if missed else "All met"
    return [f"{title}: median of {len(races)} jobs", "", _ms(first), "Varies", "", speed, goal]


def _chart(races: list[Any]) -> None:
    lines = {suite: line for line, suites in enumerate(_TOPICS.values()) for suite in suites}
    figure, axes = plt.subplots(figsize=(7.5, 5), layout="constrained")
    for race in races:
        colour = "tab:blue" if race["ratio"] >= 1 else "tab:red"
        axes.plot(race["ratio"], lines[race["suite"]], "o", color=colour, alpha=0.5)
    axes.axvline(1, color="black", linewidth=1)
    axes.set_yticks(range(len(_TOPICS)), list(_TOPICS))
    axes.set(xscale="log", xlabel="The fastest peer's time over ours, once compiled")
    axes.xaxis.set_major_formatter("{x:,g}×")
    axes.invert_yaxis()
    axes.grid(alpha=0.25)
    figure.savefig(DOCS / "speed.png", dpi=110)


def _best(entry: Any) -> float:
    return min([entry["first"], *entry["times"]])


def _ms(seconds: float) -> str:
    return _figure(seconds * 1e3)


def _figure(value: float) -> str:
    return f"{value:,.{0 if value >= 20 else 1 if value >= 3 else 2}f}"


def _missed(missed: bool) -> str:
    return ", **missed**" * missed


if __name__ == "__main__":
    main()
