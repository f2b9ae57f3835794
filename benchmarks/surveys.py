"""Raking on five margins against the packages made for it; then replicates, and many groups.

R's survey runs if `Rscript` is on the PATH with that package. It is timed inside R.
"""

import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import leafblower
import numpy as np
import pandas as pd
import polars as pl
import svy

from benchmarks.race import Entry, Race, race
from expfam_jax import maxent

LEVELS = {"sex": 2, "age": 6, "region": 4, "education": 5, "income": 5}
TOLERANCE = 1e-9

Margins = dict[str, dict[int, float]]


def races(scale: float) -> Iterator[Race]:
    sizes = (2000, 1.0), (100_000, 4.0), (1_000_000, 10.0)
    for rows, target in sizes if sys.version_info >= (3, 12) else ():
        yield _raking(max(int(rows * scale), 2000), target if scale == 1 else None)
    yield _replicates(int(100_000 * scale), 500)
    yield _groups(max(int(1000 * scale), 40), 1000)


def _poll(rows: int, seed: int = 0) -> tuple[dict[str, np.ndarray], Margins]:
    """Answers cut from normal scores with correlation 0.3, and the margins under a tilt."""
    rng = np.random.default_rng(seed)
    common, scores, table = rng.standard_normal(rows), np.zeros(rows), {}
    for name, levels in LEVELS.items():
        latent = 0.3**0.5 * common + 0.7**0.5 * rng.standard_normal(rows)
        cuts = np.quantile(latent, np.cumsum(rng.dirichlet(np.full(levels, 12.0)))[:-1])
        table[name] = np.searchsorted(cuts, latent)
        scores += rng.normal(0, 0.25, levels)[table[name]]
    weights = np.exp(scores) / np.exp(scores).sum()
    return table, {n: dict(enumerate(np.bincount(table[n], weights).tolist())) for n in table}


def _miss(table: dict[str, np.ndarray], margins: Margins, weights: Any) -> float:
    """The largest, in standard deviations."""
    weights, worst = np.asarray(weights) / np.sum(np.asarray(weights)), 0.0
    for name, margin in margins.items():
        shares = np.array(list(margin.values()))
        misses = abs(np.bincount(table[name], weights) - shares) / np.sqrt(shares - shares**2)
        worst = max(worst, misses.max())
    return worst


def _verdict(error: float) -> tuple[float, str]:
    return error, "" if error <= 2 * TOLERANCE else "missed the margins"


def _raking(rows: int, target: float | None) -> Race:
    """Each package gets the kind of table that it reads fastest."""
    import rimpy  # late, since it needs Python 3.12

    table, margins = _poll(rows)
    frame, counts = pl.DataFrame(table), _scaled(margins, rows)
    sample = svy.Sample(frame.with_columns(w=pl.lit(1.0)), svy.Design(wgt="w"))
    text = pd.DataFrame({n: pd.Categorical(c.astype(str)) for n, c in table.items()})
    named = {n: {str(level): share for level, share in m.items()} for n, m in margins.items()}
    strict = {"convergence": {"absolute": TOLERANCE / 4}, "max_weight": 1e6}
    result = race(
        f"Raking {rows:,} rows on five small margins, with at most 1,200 distinct rows",
        {"maxent.calibrate": lambda: maxent.calibrate(frame, margins).weights},
        {
            "rimpy": lambda: rimpy.rake(frame, margins, convergence_threshold=TOLERANCE)["weight"],
            "leafblower": lambda: leafblower.harvest(text, named, attach_weights=False, **strict)[
                "weights"
            ],
            "svy": lambda: sample.weighting.rake(controls=counts, tol=TOLERANCE).data["rk_wgt"],
        },
        lambda weights, _: _verdict(_miss(table, margins, weights)),
        target=target,
        rounds=100 if rows < 10_000 else 7,
        pause=0.002 if rows < 10_000 else 0.15,
    )
    result.entries += _in_r(table, margins, replicates=0)
    return result


def _replicates(rows: int, count: int) -> Race:
    """The loop is given the bootstrap's priors. R draws its own, outside its time."""
    table, margins = _poll(rows)
    options: Any = {"key": jax.random.key(0), "count": count}
    priors = maxent.calibrate(table, {}).replicates("bootstrap", **options).weights.T

    def ours() -> np.ndarray:
        return maxent.calibrate(table, margins).replicates("bootstrap", **options).weights.T

    result = race(
        f"{count} sets of replicate weights for {rows:,} rows, each calibrated",
        {"Calibration.replicates": ours},
        {
            "our own calibrate in a loop": lambda: [
                maxent.calibrate(table, margins, prior=q).weights for q in priors
            ]
        },
        lambda weights, _: _verdict(max(_miss(table, margins, w) for w in weights[::50])),
        target=3.0,
        rounds=3,
    )
    for entry in _in_r(table, margins, replicates=count):
        result.entries.append(entry)
        result.notes.append(f"{entry.best / result.entries[0].best:.0f}× R's survey; target 10×")
    return result


def _groups(count: int, rows: int) -> Race:
    """The loop is given each group's rows as a table of their own."""
    tables, margins = zip(*(_poll(rows, seed) for seed in range(count)), strict=True)
    whole = {name: np.concatenate([table[name] for table in tables]) for name in LEVELS}
    whole["group"], targets = np.repeat(np.arange(count), rows), dict(enumerate(margins))

    def ours() -> np.ndarray:
        return maxent.calibrate(whole, targets, by="group").weights.reshape(count, rows)

    return race(
        f"Calibrating {count:,} groups of {rows:,} rows",
        {"calibrate with by": ours},
        {
            "our own calibrate in a loop": lambda: [
                c.weights for c in map(maxent.calibrate, tables, margins)
            ]
        },
        lambda weights, _: _verdict(max(map(_miss, tables, margins, weights))),
        target=5.0,
    )


def _scaled(margins: Margins, total: float) -> Margins:
    return {n: {level: total * share for level, share in m.items()} for n, m in margins.items()}


_SCRIPT = """
suppressMessages(library(survey))
p <- read.csv("rows.csv", colClasses = "factor"); totals <- scan("totals.txt", quiet = TRUE)
count <- as.integer(commandArgs(TRUE)[1]); columns <- names(p); p$w <- 1
d <- svydesign(~1, weights = ~w, data = p)
if (count) d <- svrepdesign(data = p, weights = ~w, type = "bootstrap", repweights =
    replicate(count, tabulate(sample(nrow(p), replace = TRUE), nrow(p))), degf = count - 1)
shares <- split(totals, rep(seq_along(columns), sapply(p[columns], nlevels)))
margins <- Map(function(n, t) setNames(data.frame(levels(p[[n]]), t), c(n, "Freq")),
    columns, shares)
first <- c(sum(shares[[1]]), unlist(lapply(shares, function(t) t[-1]), use.names = FALSE))
newton <- function() calibrate(d, reformulate(columns), first, calfun = "raking", epsilon = 1e-10,
    compress = FALSE)
sweeps <- function() rake(d, lapply(columns, reformulate), margins,
    list(maxit = 200, epsilon = 1e-9))
best <- Inf
for (fit in if (count || nrow(p) > 1e5) c(newton) else rep(c(newton, sweeps), 3)) {
  time <- system.time(fitted <- fit())[["elapsed"]]
  if (time < best) { best <- time; w <- weights(fitted, if (count) "analysis" else "sampling") }
}
writeBin(c(best, as.matrix(w)[, 1]), "out.bin")
"""


def _in_r(table: dict[str, np.ndarray], margins: Margins, *, replicates: int) -> list[Entry]:
    """The quicker of survey's `calibrate` and `rake`."""
    if shutil.which("Rscript") is None:
        return []
    with tempfile.TemporaryDirectory() as name:
        folder, counts = Path(name), _scaled(margins, len(table["sex"]))
        pl.DataFrame(table).write_csv(folder / "rows.csv")
        np.savetxt(
            folder / "totals.txt", [v for margin in counts.values() for v in margin.values()]
        )
        (folder / "race.R").write_text(_SCRIPT)
        subprocess.run(["Rscript", "race.R", str(replicates)], cwd=folder, check=True)
        seconds, *weights = np.fromfile(folder / "out.bin")
    error, failure = _verdict(_miss(table, margins, weights))
    return [Entry("R's survey", False, seconds, error=error, failure=failure, rival=True)]
