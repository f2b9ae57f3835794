"""`calibrate` and `fit` on a file of 4 GB, with the private memory of the whole process."""

import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path

import jax
import numpy as np

from benchmarks.limits import Work
from benchmarks.maxent_dense import problem
from benchmarks.race import Entry, Race, in_fresh_process
from expfam_jax import families, maxent

COLUMNS, PARTS = 50, 10
_STATUS = Path("/proc/self/status")


def races(scale: float) -> Iterator[Race]:
    if not _STATUS.exists():  # only Linux tells private pages from those of a file
        return
    part = int(1e6 * scale)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "rows.npy"
        x = np.lib.format.open_memmap(path, "w+", np.float64, (PARTS * part, COLUMNS))
        for seed in range(PARTS):
            x[seed * part : (seed + 1) * part], targets = problem(part, COLUMNS, seed)
        x.flush()
        for job in ("maxent.calibrate", "MultivariateNormal.fit"):
            (first, *rest), peak, error, passes = in_fresh_process(_run, job, path, targets)
            if not error < 1e-8:
                raise SystemExit(f"{job} from a file is off by {error:.1e}")
            yield Race(
                f"{job} from a mapped file, {len(x):,} × {COLUMNS}",
                [Entry(job, True, first, rest, error, peak_bytes=peak)],
                None,
                [f"peak private memory of the process: {peak / 1e6:,.0f} MB; target under 1 GB"],
                Work(passes * x.nbytes, x.size * COLUMNS * (passes == 1)).floor(),
            )


def _run(job: str, path: Path, targets: np.ndarray) -> tuple[list[float], int, float, int]:
    """The times of two calls, the peak, the error, and the least number of passes."""
    jax.config.update("jax_enable_x64", True)
    x, seen, done, times = np.load(path, mmap_mode="r"), [0], threading.Event(), []

    def watch() -> None:
        while not done.wait(0.005):
            seen.append(1024 * int(_STATUS.read_text().split("RssAnon:")[1].split()[0]))

    threading.Thread(target=watch, daemon=True).start()
    for _ in range(2):
        result, start = None, time.perf_counter()
        if job == "maxent.calibrate":
            result = maxent.calibrate(x, targets)
        else:
            result = jax.block_until_ready(families.MultivariateNormal.fit(x))
        times.append(time.perf_counter() - start)
    done.set()
    if job == "maxent.calibrate":
        return times, max(seen), abs(result.weights @ x - targets).max(), result.steps + 1
    mean = x.mean(axis=0)
    covariance = x.T @ x / len(x) - np.outer(mean, mean)
    return times, max(seen), float(abs(result.covariance_matrix - covariance).max()), 1
