"""Large dense problems under both drivers: time against hand-written solvers, and memory."""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import maxent_peers as peers
from benchmarks.limits import Work
from benchmarks.race import Race, in_fresh_process, peak_memory, race, reset_peak_memory
from expfam_jax import maxent

# The targets of `calibrate`, and of `solve` under jit.
SIZES = {(1_000_000, 50): (4.5, 3.0), (200_000, 200): (4.0, 2.5)}


def problem(n: int, k: int, seed: int = 0) -> tuple[np.ndarray, np.ndarray]:
    """Correlated columns, a third each normal, skewed and binary, and the means under a tilt.

    The tilt's scores have a standard deviation of one. No temporary is larger than a block.
    """
    rng = np.random.default_rng(seed)
    lags = np.abs(np.subtract.outer(np.arange(k), np.arange(k)))
    mixing = np.linalg.cholesky(0.8**lags).T
    x = np.empty((n, k))
    for start in range(0, n, 2000):
        block = x[start : start + 2000]
        block[:] = rng.standard_normal(block.shape) @ mixing
        block[:, 1::3] = np.exp(0.5 * block[:, 1::3])
        block[:, 2::3] = block[:, 2::3] > 0.5
    scores = x @ rng.standard_normal(k)
    weights = np.exp((scores - scores.mean()) / scores.std())
    return x, weights @ x / weights.sum()


def moment_judge(x: np.ndarray, targets: np.ndarray) -> Callable[[Any, Any], tuple[float, str]]:
    """The worst miss in standard deviations; the weights must also agree with ours."""
    spread = x.std(axis=0)

    def judge(weights: Any, ours: Any) -> tuple[float, str]:
        weights = np.asarray(weights, np.float64).ravel()
        weights = weights / weights.sum()
        error = float(np.max(np.abs(weights @ x - targets) / spread))
        if not error <= 1.01 * peers.TOLERANCE:
            return error, "missed the moments"
        return error, "" if np.abs(weights - ours).sum() < 1e-5 else "gave other weights"

    return judge


def passes(x: np.ndarray, steps: int) -> Work:
    """One read for each step and one before them, each with a product in both directions."""
    return Work((steps + 1) * x.nbytes, (steps + 1) * 4 * x.size)


def races(scale: float) -> Iterator[Race]:
    for (rows, k), goals in SIZES.items():
        yield from _both(int(rows * scale), k, goals if scale == 1 else (None, None))


def _both(n: int, k: int, goals: tuple[float | None, ...]) -> Iterator[Race]:
    """One race, told once for each of our entries."""
    peaks = [in_fresh_process(_extra_memory, n, k, resident) for resident in (False, True)]
    x, targets = problem(n, k)
    on_device = jnp.asarray(x), jnp.asarray(targets)
    compiled = jax.jit(_weights)
    result = race(
        "",
        {
            "calibrate on a NumPy array": lambda: maxent.calibrate(x, targets).weights,
            "solve under jit": lambda: compiled(*on_device),
        },
        {
            "NumPy Newton": lambda: peers.numpy_newton(x, targets),
            "SciPy L-BFGS-B": lambda: peers.scipy_lbfgsb(x, targets),
            "optax.lbfgs": lambda: peers.optax_lbfgs(*on_device),
        },
        moment_judge(x, targets),
    )
    floor = passes(x, maxent.calibrate(x, targets).steps).floor()
    for entry, goal, peak in zip(result.entries[:2], goals, peaks, strict=True):
        entry.peak_bytes = peak
        note = f"peak memory beyond the input and the compiler: {peak / 1e6:,.0f} MB"
        title = f"{entry.name}, {n:,} × {k}"
        yield Race(title, [entry, *result.entries[2:]], goal, [note], floor)


def _weights(x: jax.Array, targets: jax.Array) -> jax.Array:
    return maxent.solve(x, targets).weights


def _extra_memory(n: int, k: int, resident: bool) -> int:
    """Of a second call, so that the compiler's own memory does not count."""
    jax.config.update("jax_enable_x64", True)
    given = problem(n, k)
    given, run = (
        (jax.device_put(given), jax.jit(_weights)) if resident else (given, maxent.calibrate)
    )
    jax.block_until_ready(run(*given))
    before = reset_peak_memory()
    jax.block_until_ready(run(*given))
    return peak_memory() - before
