"""Allocations and their populations. They run eagerly."""

import jax
import numpy as np

from expfam_jax import maxent, plot
from tests.laws.entries.maxent import drawn
from tests.laws.entries.surveys import Eager, numbers, pick

AREAS = {"zone": [0, 1, 2], "tract": ["n", "n", "s"]}
ZONES = {"zone": np.repeat([0, 1, 2], 2), "variable": ["g"] * 6, "level": ["a", "b"] * 3}
ZONES["value"] = [10, 20, 0, 15, 30, 5]
ROWS = pick("g", "z", "w") | {"total": 120.0}


def allocated(g, z, w, total, persons=None):
    targets = {"zone": ZONES, None: {"variable": ["z"], "value": [total]}}
    sample = {"g": g, "z": z, "id": np.arange(len(w))}
    return maxent.allocate(
        sample, targets, areas=AREAS, prior=w, persons=persons, household=persons and "id"
    )


def population(g, z, w, total):
    persons = {"id": np.arange(2 * len(w)) // 2}
    return allocated(g, z, w, total, persons).synthesize(jax.random.key(0))


CALLS = [
    Eager(
        "maxent.allocate",
        allocated,
        ROWS | pick("y", "h"),
        of="maxent.Allocation",
        covers=("maxent.Allocation", "result of maxent.Allocation.balance_table.to_frame"),
        uses={
            "weights": lambda a: a.weights(1),
            "total": lambda a, y: a.total(y)["total"],
            "mean": lambda a, y: a.mean(y)["mean"],
            "counts": lambda a, h: numbers(a.counts(h)),
            "balance_table": lambda a: a.balance_table().to_frame()["fitted"].to_numpy()[:6],
            "misses": lambda a: np.array(len(a.misses()["miss"])),
        },
        tolerance=1e-7,
        units=lambda inputs, a, b: {
            "z": a * inputs["z"] + b,
            "total": a * inputs["total"] + 80 * b,
        },
        rows=("g", "z", "w", "y", "h"),
        per_row=("weights",),
        weights="w",
        repeats=True,
        rescales=True,
    ),
    Eager(
        "maxent.Allocation.synthesize",
        population,
        ROWS,
        of="maxent.SyntheticPopulation",
        covers=("maxent.SyntheticPopulation", "maxent.SyntheticPopulation.__len__"),
        uses={
            "to_frame": lambda p: p.to_frame()["zone"].to_numpy(),
            "persons": lambda p: p.persons()["household"].to_numpy(),
            "balance_table": lambda p: p.balance_table()["fitted"][:6],
        },
        rows=("g", "z", "w"),
        weights="w",
        rescales=True,
    ),
    drawn("plot.misses", plot.misses, allocated, ROWS),
]
