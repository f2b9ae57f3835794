"""Small areas: a region's files to whole households, a nation's weights, and growth with the areas.

The first needs the CALM files in ../shared/data, and PopulationSim's own Python in the variable
POPULATIONSIM_PYTHON. See `populationsim_peer.py`.
"""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd

from benchmarks.race import Entry, Race, in_fresh_process, peak_memory, race, reset_peak_memory
from expfam_jax import maxent

ROOT = Path(__file__).parents[1]
DATA = ROOT.parent / "shared" / "data"
MISS, _MOST_STEPS = 1e-3, 20_000


def races(scale: float) -> Iterator[Race]:
    if DATA.exists():
        yield _region()
    yield _nation(max(int(436 * scale), 8), 12_000)
    for count in (1000, 10_000, 100_000):
        yield in_fresh_process(_many, max(int(count * scale), 100))


def _region() -> Race:
    """Whole processes, of which each has run once before."""
    pythons: dict[str, Any] = {
        "allocate and synthesize": (sys.executable, ROOT / "examples" / "region.py")
    }
    if peer := os.environ.get("POPULATIONSIM_PYTHON"):
        # With this folder on its path, it would take our `tables` for PyTables.
        pythons["PopulationSim"] = peer, "-P", ROOT / "benchmarks" / "populationsim_peer.py"
    entries = []
    with tempfile.TemporaryDirectory() as folder:
        out, settings = Path(folder) / "out.csv", os.environ | {"EXPFAM_JAX_CACHE": folder}
        for name, command in pythons.items():
            times, ours = [], not entries
            for _ in range(4 if ours else 2):
                start = time.perf_counter()
                subprocess.run([*command, DATA, out], env=settings, check=True, capture_output=True)
                times.append(time.perf_counter() - start)
            entries.append(Entry(name, ours, times[1], times[1:], _misplaced(out), rival=not ours))
            entries[-1].very_first = times[0]
    misplaced = " against ".join(f"{entry.error:.0f}" for entry in entries)
    title = "The CALM files to 62,041 whole households, as a script"
    return Race(title, entries, 10.0, [f"misplaced counts: {misplaced}; target half"])


def _misplaced(file: Path) -> float:
    drawn = pd.read_csv(file)[["row", "zone", "tract"]]
    drawn, total = drawn.join(pd.read_csv(DATA / "calm_households.csv"), on="row"), 0.0
    for level in ("zone", "tract"):
        for variable, own in pd.read_csv(DATA / f"calm_{level}s.csv").groupby("variable"):
            counts = drawn.groupby([level, variable]).size().rename_axis([level, "level"])
            total += own.set_index([level, "level"])["value"].sub(counts, fill_value=0).abs().sum()
    return total


def _long(totals: np.ndarray, terms: list[tuple[str, Any]], level: str | None) -> dict[str, Any]:
    names, levels = (np.tile(np.array(each), len(totals)) for each in zip(*terms, strict=True))
    areas = {} if level is None else {level: np.arange(len(totals)).repeat(len(terms))}
    return areas | {"variable": names, "level": levels, "value": totals.ravel()}


def _nation(areas: int, rows: int) -> Race:
    """Each area has households by band of income, income in each band, and people by age."""
    rng = np.random.default_rng(0)
    wealth, age = rng.standard_normal((2, rows))
    income = np.exp(10.5 + 0.9 * wealth)
    band = np.searchsorted(np.quantile(income, np.arange(1, 15) / 15), income)
    sample = {f"income {j}": income * (band == j) for j in range(15)}
    for j, centre in enumerate(np.linspace(-2, 2, 18)):
        sample[f"aged {j}"] = rng.poisson(0.35 * np.exp(-((age - centre) ** 2) / 2))
    own = [("band", float(j)) for j in range(15)] + [(name, np.nan) for name in sample]
    x = np.column_stack([band[:, None] == np.arange(15), *sample.values()])
    z = rng.lognormal(8 + 0.3 * wealth, 1, (12, rows)).T * (rng.random((rows, 12)) < 0.3)
    sample |= {"band": band} | {f"benefit {j}": z[:, j] for j in range(12)}
    prior = rng.lognormal(0, 0.7, rows)
    tilts = rng.normal(0, 0.35, (areas, 2)) @ [wealth, age] + rng.normal(0, 0.3, (areas, rows))
    truth = prior * np.exp(tilts + 0.2 * (z > 0) @ rng.standard_normal(12))
    truth *= 300_000 / truth.sum(axis=1, keepdims=True)
    wanted = truth @ x, truth.sum(axis=0) @ z
    national = _long(wanted[1][None], [(f"benefit {j}", np.nan) for j in range(12)], None)
    targets = {"area": _long(wanted[0], own, "area"), None: national}

    def ours() -> np.ndarray:
        table = maxent.allocate(sample, targets, prior=prior, tolerance=1e-6).balance_table()
        return np.max(abs(table["miss"] / table["target"]))

    start = np.log(300_000 * prior / prior.sum()) * np.ones((areas, 1))
    given = jax.tree.map(lambda a: jnp.asarray(a, np.float32), (start, x, z, wanted))
    return race(
        f"Allocating {rows:,} rows to {areas:,} areas, with 48 targets each and 12 national ones",
        {"maxent.allocate": ours},
        {
            "Adam, tuned": lambda: _adam(*given, 0.01, 0.9),
        },
        lambda miss, _: (float(miss), "" if miss <= MISS else "missed the targets"),
        target=50.0,
        rounds=2,
    )


@jax.jit
def _adam(start: jax.Array, x: jax.Array, z: jax.Array, wanted: Any, rate: Any, decay: Any) -> Any:
    """microcalibrate's loss and float32, at the best rates tried, until no target is 0.1% off."""
    optimizer = optax.adam(np.float32(1) * rate, b2=np.float32(1) * decay)

    def loss(logs: jax.Array) -> tuple[jax.Array, jax.Array]:
        weights = jnp.exp(logs)
        ratios = jnp.append(weights @ x / wanted[0], weights.sum(axis=0) @ z / wanted[1])
        return jnp.sum((ratios - 1) ** 2), jnp.max(abs(ratios - 1))

    def step(carry: Any) -> Any:
        logs, state, _, count = carry
        grad, miss = jax.grad(loss, has_aux=True)(logs)
        updates, state = optimizer.update(grad, state)
        return logs + updates, state, miss, count + 1

    first = start, optimizer.init(start), np.float32(1), 0
    return jax.lax.while_loop(lambda c: (c[2] > MISS) & (c[3] < _MOST_STEPS), step, first)[2]


def _many(zones: int) -> Race:
    """Zones of 50 households, with three margins; and two more for each tract of 25 zones."""
    rng, rows = np.random.default_rng(0), 5000
    scores = 0.5 * rng.standard_normal(rows) + rng.standard_normal((5, rows))
    codes = np.searchsorted([-0.8, 0, 0.8], scores)
    sample, totals = dict(zip("abcde", codes, strict=True)), np.zeros((zones, 20))
    for drawn in rng.integers(0, rows, (50, zones)):
        np.add.at(totals, (np.arange(zones), codes[:, drawn] + 4 * np.arange(5)[:, None]), 1)
    terms = [(name, level) for name in sample for level in range(4)]
    by_tract = totals[:, 12:].reshape(-1, 25, 8).sum(axis=1)
    targets = {"zone": _long(totals[:, :12], terms[:12], "zone")}
    targets["tract"] = _long(by_tract, terms[12:], "tract")
    areas = {"zone": np.arange(zones), "tract": np.arange(zones) // 25}

    times, before = [], reset_peak_memory()
    for _ in range(2):
        start = time.perf_counter()
        a = maxent.allocate(sample, targets, areas=areas)
        times.append(time.perf_counter() - start)
    peak, start = peak_memory() - before, time.perf_counter()
    missed = abs(a.synthesize(jax.random.key(0)).balance_table()["miss"]).sum()
    note = f"then synthesize: {time.perf_counter() - start:.1f} s, {missed:.0f} misplaced counts"
    title = (
        f"Allocating {rows:,} rows to {zones:,} zones in tracts, peak memory {peak / 1e6:,.0f} MB"
    )
    return Race(title, [Entry("maxent.allocate", True, times[0], times[1:])], None, [note])
