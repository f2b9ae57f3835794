"""The table that sets each target beside what was fitted to it."""

from typing import Any

import numpy as np

from expfam_jax._core.report import Report
from expfam_jax.maxent._areas.controls import Controls, label_of
from expfam_jax.maxent._areas.geography import Geography


def fit_report(
    geography: Geography, controls: list[Controls], totals: list[np.ndarray], shown: Any = None
) -> Report:
    """`shown` has a mask for each level. By default, all that have a target are."""
    labels: dict[str, list[Any]] = {"geography": [], "area": [], "term": []}
    targets, fitted = [], []
    for i, (level, (_, names)) in enumerate(geography.levels.items()):
        terms, bounds, _ = controls[i]
        mask = np.isfinite(bounds.lower) | np.isfinite(bounds.upper) if shown is None else shown[i]
        areas, columns = np.nonzero(mask)
        labels["geography"] += [level] * len(areas)
        labels["area"] += map(names.__getitem__, areas.tolist())
        labels["term"] += map(list(map(label_of, terms)).__getitem__, columns.tolist())
        targets.append(bounds.nearest(totals[i])[mask])
        fitted.append(totals[i][mask])
    target, found = np.concatenate(targets), np.concatenate(fitted)
    return Report(labels, target=target, fitted=found, miss=found - target)
