"""The jobs that users bring: LaLonde's data, its bootstrap, and tables of growing size."""

import contextlib
import io
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import empirical_calibration
import jax
import numpy as np
from ebal import ebal_bin

from benchmarks import maxent_peers as peers
from benchmarks.limits import Work
from benchmarks.maxent_dense import moment_judge, passes
from benchmarks.race import Race, race
from examples import lalonde
from expfam_jax import maxent


def races(scale: float) -> Iterator[Race]:
    full = scale == 1
    yield _cps(1.0 if full else None)
    yield _bootstrap(max(2, int(1000 * scale)), 3.0 if full else None)
    yield _growth(int(1_000_000 * scale))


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


def _growth(rows: int) -> Race:
    """Our own time at two sizes."""

    def contender(rows: int) -> dict[str, Callable[[], Any]]:
        rng = np.random.default_rng(0)
        table = {f"x{j}": rng.lognormal(0, 0.5, rows) for j in range(10)}
        table["g"] = rng.integers(0, 10, rows)
        targets = dict.fromkeys(table, 1.2) | {"g": dict.fromkeys(range(10), 0.1)}
        return {f"{rows:,} rows": lambda: maxent.calibrate(table, targets).weights @ table["x0"]}

    def judge(mean: float, ours: float) -> tuple[float, str]:
        return abs(mean - 1.2), "" if abs(mean - 1.2) < 1e-8 else "missed the moments"

    title = f"Calibrating {rows:,} rows on 10 numeric columns and a factor"
    result = race(title, contender(rows), {}, judge, beside=contender(rows // 10))
    growth = result.entries[0].best / result.entries[1].best
    result.notes.append(f"ten times the rows took {growth:.1f} times as long; target at most 12")
    return result
