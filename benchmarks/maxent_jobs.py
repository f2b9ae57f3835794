"""The jobs that users bring: LaLonde's data, its bootstrap, and raking a large table."""

import contextlib
import io
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import empirical_calibration
import jax
import numpy as np
import pandas as pd
from ebal import ebal_bin

from benchmarks import maxent_peers as peers
from benchmarks.limits import Work
from benchmarks.maxent_dense import moment_judge, passes
from benchmarks.race import Race, in_fresh_process, peak_memory, race
from examples import lalonde
from expfam_jax import maxent

LEVELS = [2, 8, 20, 51, 120, 300]


def races(scale: float) -> Iterator[Race]:
    full = scale == 1
    yield _cps(1.0 if full else None)
    yield _bootstrap(max(2, int(1000 * scale)), 3.0 if full else None)
    rows = int(1_000_000 * scale)
    yield _raking(rows, 0.6, 1.5 if full else None)
    yield _raking(rows, 0.0, 1.5 if full else None)
    yield _growth(rows)


def _matrix(columns: dict[str, np.ndarray]) -> np.ndarray:
    return np.column_stack(list(columns.values()))


def _newton(x: np.ndarray, steps: int) -> Work:
    """Data that stay in cache are read once, and each step takes a symmetric product."""
    return Work(x.nbytes, passes(x, steps).flops + steps * x.size * x.shape[-1])


def _quietly(run: Callable[[], Any]) -> Any:
    with warnings.catch_warnings(), contextlib.redirect_stdout(io.StringIO()):
        warnings.simplefilter("ignore")
        return run()


def _cps(target: float | None) -> Race:
    treated, x = (_matrix(lalonde.terms(men)) for men in lalonde.load())
    targets, both = treated.mean(axis=0), np.vstack([x, treated])
    arm = np.arange(len(both)) >= len(x)

    def with_ebal() -> np.ndarray:
        # Its tolerance is absolute, so standardise; its default PCA would drop terms.
        solver = ebal_bin(PCA=False, constraint_tolerance=peers.TOLERANCE, print_level=-1)
        return solver.ebalance(1 * arm, (both - targets) / x.std(axis=0), both[:, 0])["w"][~arm]

    def with_empirical_calibration() -> np.ndarray:
        objective = empirical_calibration.Objective.ENTROPY
        return empirical_calibration.calibrate(x, treated, objective=objective)[0]

    return race(
        "Entropy balancing of LaLonde's CPS controls, 15,992 × 52",
        {"maxent.calibrate": lambda: maxent.calibrate(x, targets).weights},
        {
            "NumPy Newton": lambda: peers.numpy_newton(x, targets),
            "SciPy L-BFGS-B": lambda: peers.scipy_lbfgsb(x, targets),
            "optax.lbfgs": lambda: peers.optax_lbfgs(x, targets),
            "ebal": partial(_quietly, with_ebal),
            "empirical_calibration": partial(_quietly, with_empirical_calibration),
        },
        moment_judge(x, targets),
        target=target,
        rounds=30,
        work=lambda: _newton(x, maxent.calibrate(x, targets).steps),
    )


def _bootstrap(replicates: int, target: float | None) -> Race:
    """Each replicate resamples both arms of the experiment, and balances eight covariates."""
    treated, x = (_matrix(lalonde.terms(men))[:, :8] for men in lalonde.load(experimental=True))
    rng = np.random.default_rng(0)
    drawn = rng.integers(0, len(x), (replicates, len(x)))
    features = x[drawn]
    targets = treated[rng.integers(0, len(treated), (replicates, len(treated)))].mean(axis=1)
    solve_all = jax.jit(jax.vmap(lambda x, t: maxent.solve(x, t).weights))

    def judge(weights: Any, ours: Any) -> tuple[float, str]:
        pairs = zip(features, targets, np.asarray(weights), np.asarray(ours), strict=True)
        verdicts = [moment_judge(x, t)(w, reference) for x, t, w, reference in pairs]
        return max(error for error, _ in verdicts), max(failure for _, failure in verdicts)

    return race(
        f"{replicates:,} bootstrap replicates of LaLonde's experiment, 260 × 8",
        {"vmap of maxent.solve": lambda: solve_all(features, targets)},
        {"a loop over NumPy Newton": lambda: list(map(peers.numpy_newton, features, targets))},
        judge,
        target=target,
        rounds=10,
        work=lambda: _newton(features, maxent.calibrate(features[0], targets[0]).steps),
    )


def _survey(rows: int, correlation: float) -> tuple[pd.DataFrame, dict[str, dict[int, float]]]:
    """Six factors cut from normal scores with this correlation, and margins under a tilt."""
    rng = np.random.default_rng(0)
    common, scores, table = rng.standard_normal(rows), np.zeros(rows), {}
    for name, levels in zip("abcdef", LEVELS, strict=True):
        latent = np.sqrt(correlation) * common + np.sqrt(1 - correlation) * rng.standard_normal(
            rows
        )
        cuts = np.quantile(latent, np.cumsum(rng.dirichlet(np.full(levels, 8.0)))[:-1])
        codes = np.searchsorted(cuts, latent)
        scores += rng.normal(0, 0.3, levels)[codes]
        table[name] = pd.Categorical(codes)
    frame, weights = pd.DataFrame(table), np.exp(scores) / np.exp(scores).sum()
    return frame, {n: dict(enumerate(np.bincount(frame[n].cat.codes, weights))) for n in frame}


def _raking(rows: int, correlation: float, target: float | None) -> Race:
    peak = in_fresh_process(_raking_memory, rows, correlation)
    frame, margins = _survey(rows, correlation)
    codes = [frame[name].cat.codes.to_numpy().astype(np.intp) for name in frame]
    shares = [np.array(list(margin.values())) for margin in margins.values()]

    def judge(weights: np.ndarray, ours: np.ndarray) -> tuple[float, str]:
        pairs = zip(codes, shares, strict=True)
        error = max(
            np.max(np.abs(np.bincount(c, weights) - s) / np.sqrt(s - s * s)) for c, s in pairs
        )
        if not error <= 1.01 * peers.TOLERANCE:
            return error, "missed the margins"
        return error, "" if np.abs(weights - ours).sum() < 1e-5 else "gave other weights"

    result = race(
        f"Raking {rows:,} rows on six factors, {sum(LEVELS)} levels, correlation {correlation}",
        {"maxent.calibrate": lambda: maxent.calibrate(frame, margins).weights},
        {"np.bincount proportional fitting": lambda: peers.proportional_fitting(codes, shares)},
        judge,
        target=target,
        # A step reads two bytes for each code, and writes each weight.
        work=lambda: Work(
            (maxent.calibrate(frame, margins).steps + 1) * rows * (2 * len(LEVELS) + 8)
        ),
    )
    result.entries[0].peak_bytes = peak
    result.notes.append(
        f"peak memory of the whole process: {peak / 1e6:,.0f} MB; target under 1 GB"
    )
    return result


def _raking_memory(rows: int, correlation: float) -> int:
    maxent.calibrate(*_survey(rows, correlation))
    return peak_memory()


def _growth(rows: int) -> Race:
    """Our own time at two sizes; the smaller one stands as the peer."""

    def contender(rows: int) -> dict[str, Callable[[], Any]]:
        rng = np.random.default_rng(0)
        table = {f"x{j}": rng.lognormal(0, 0.5, rows) for j in range(10)}
        table["g"] = rng.integers(0, 10, rows)
        targets = dict.fromkeys(table, 1.2) | {"g": dict.fromkeys(range(10), 0.1)}
        return {f"{rows:,} rows": lambda: maxent.calibrate(table, targets).weights @ table["x0"]}

    def judge(mean: float, ours: float) -> tuple[float, str]:
        return abs(mean - 1.2), "" if abs(mean - 1.2) < 1e-8 else "missed the moments"

    result = race("Growth with the rows of a table", contender(rows), contender(rows // 10), judge)
    growth = 1 / result.ratio(result.entries[0])
    result.notes.append(f"ten times the rows took {growth:.1f} times as long; target at most 12")
    return result
