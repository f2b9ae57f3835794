"""A survey's table of domain means and its logistic regression, against svy and R's survey.

Each time includes stating the design. R runs if `Rscript` is on the PATH, and is timed inside R.
"""

import shutil
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
import svy

from benchmarks.race import Entry, Race, race
from expfam_jax import maxent

COLUMNS = [f"x{j}" for j in range(30)]

_SCRIPT = """
suppressMessages(library(survey))
columns <- readLines("names.txt")
p <- as.data.frame(matrix(readBin("rows.bin", "double", file.size("rows.bin") / 8),
    ncol = length(columns), dimnames = list(NULL, columns)))
time <- system.time({
  d <- svydesign(~psu, strata = ~stratum, weights = ~w, data = p)
  e <- %s
})[["elapsed"]]
writeBin(c(time, rbind(coef(e), SE(e))), "out.bin")
"""


def races(scale: float) -> Iterator[Race]:
    rows, domains = int(1e6 * scale), max(int(1000 * scale), 10)
    table = _sample(rows, domains)
    narrow, wide = table.drop("voted", *COLUMNS), table.drop("domain", "pay")

    def their_means() -> np.ndarray:
        found = _theirs(narrow).estimation.mean("pay", by="domain").estimates
        found = sorted(found, key=lambda each: int(each.by_level[0]))
        return np.array([(each.est, each.se) for each in found])

    def their_fit() -> np.ndarray:
        fit = _theirs(wide).glm.fit(y="voted", x=COLUMNS, family="binomial")
        return np.array([(each.est, each.se) for each in fit.coefs])

    yield _race(
        f"{domains:,} domain means with errors, from {rows:,} rows in 2,000 clusters",
        narrow,
        lambda s: s.mean("pay", by="domain"),
        their_means,
        "svyby(~pay, ~domain, d, svymean)",
    )
    yield _race(
        f"A survey's logistic regression, {rows:,} rows of 30 columns in 2,000 clusters",
        wide,
        lambda s: s.glm("bernoulli", "voted", COLUMNS),
        their_fit,
        'svyglm(reformulate(paste0("x", 0:29), "voted"), d, family = quasibinomial)',
    )


def _sample(rows: int, domains: int) -> pl.DataFrame:
    """Domains cut across the clusters, and the columns have correlation 0.3."""
    rng = np.random.default_rng(0)
    psu = np.sort(rng.integers(0, 2000, rows))
    shared = rng.normal(0, 0.5, 2000)[psu]
    x = 0.7**0.5 * rng.standard_normal((30, rows)) + 0.3**0.5 * rng.standard_normal(rows)
    table = {"psu": psu, "stratum": psu // 10, "w": rng.lognormal(4, 0.5, rows)}
    table |= {"domain": rng.integers(0, domains, rows), "pay": 10 + shared + x[0]}
    table["voted"] = 1.0 * (rng.logistic(size=rows) < shared + rng.normal(0, 0.2, 30) @ x)
    return pl.DataFrame(table | dict(zip(COLUMNS, x, strict=True)))


def _theirs(table: pl.DataFrame) -> Any:
    return svy.Sample(table, svy.Design(stratum="stratum", psu="psu", wgt="w"))


def _race(title: str, table: pl.DataFrame, job: Callable, theirs: Callable, in_r: str) -> Race:
    def ours() -> np.ndarray:
        found = job(maxent.survey(table, weights="w", cluster="psu", strata="stratum")).table()
        return np.column_stack([found["estimate"], found["standard_error"]])

    def judge(answer: np.ndarray, wanted: np.ndarray) -> tuple[float, str]:
        error = float(np.max(abs(answer - wanted) / wanted[:, 1:]))
        return error, "" if error < 1e-3 else "differs by over 0.001 standard errors"

    result = race(title, {"maxent.survey": ours}, {"svy": theirs}, judge, target=2.0)
    if shutil.which("Rscript") is not None:
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            (folder / "names.txt").write_text("\n".join(table.columns) + "\n")
            table.to_numpy().astype(float).T.tofile(folder / "rows.bin")
            (folder / "race.R").write_text(_SCRIPT % in_r)
            subprocess.run(["Rscript", "race.R"], cwd=folder, check=True)
            seconds, *answer = np.fromfile(folder / "out.bin")
        error, failure = judge(np.reshape(answer, (-1, 2)), ours())
        result.entries.append(
            Entry("R's survey", False, seconds, error=error, failure=failure, rival=True)
        )
        result.notes.append(f"{seconds / result.entries[0].best:.0f}× R's survey; target 10×")
    return result
