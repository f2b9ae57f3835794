"""Raking a large table: on six factors, and on many thousands of levels beside numbers."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from benchmarks import maxent_peers as peers
from benchmarks.limits import Work
from benchmarks.race import Race, in_fresh_process, peak_memory, race
from expfam_jax import maxent

LEVELS = [2, 8, 20, 51, 120, 300]


def races(scale: float) -> Iterator[Race]:
    rows = int(1_000_000 * scale)
    yield _raking(rows, 0.6, 2.5 if scale == 1 else None)
    yield _raking(rows, 0.0, None)
    yield _many(rows)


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
        f"Raking {rows:,} rows on six {'correlated' if correlation else 'independent'} factors "
        f"with {sum(LEVELS)} levels in all",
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


def _many_levels(rows: int) -> tuple[dict, dict]:
    """Three factors with a level for every fifty rows between them, and twenty numbers."""
    rng, sizes = np.random.default_rng(0), [rows * 3 // 200, rows * 49 // 10_000, rows // 10_000]
    table = {f"x{j}": rng.standard_normal(rows) for j in range(20)}
    scores = sum(table.values()) / 10
    for name, levels in zip("abc", sizes, strict=True):
        table[name] = rng.permutation(rows) % levels
        scores += rng.normal(0, 0.3, levels)[table[name]]
    weights = np.exp(scores) / np.exp(scores).sum()
    margins = {n: dict(enumerate(np.bincount(table[n], weights).tolist())) for n in "abc"}
    return table, {n: weights @ table[n] for n in table} | margins


def _many(rows: int) -> Race:
    """We know of no peer that takes this problem."""
    peak = in_fresh_process(_many_memory, rows)
    table, targets = _many_levels(rows)

    def judge(weights: np.ndarray, ours: np.ndarray) -> tuple[float, str]:
        shares = np.array(list(targets["a"].values()))
        error = max(abs(np.bincount(table["a"], weights) - shares) / np.sqrt(shares))
        error = max(error, abs(weights @ table["x0"] - targets["x0"]))
        return error, "" if error <= peers.TOLERANCE else "missed the moments"

    result = race(
        f"Calibrating {rows:,} rows, {rows // 50:,} levels and 20 numeric columns",
        {"maxent.calibrate": lambda: maxent.calibrate(table, targets).weights},
        {},
        judge,
        rounds=2,
    )
    result.notes.append(f"peak memory of a first call, beyond the input: {peak / 1e6:,.0f} MB")
    return result


def _many_memory(rows: int) -> int:
    problem = _many_levels(rows)
    before = peak_memory()
    maxent.calibrate(*problem)
    return peak_memory() - before
