"""Checking and converting the arrays that `solve` and `family` are given."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from expfam_jax._core.arrays import (
    as_float,
    as_jax,
    as_numbers,
    as_weights,
    is_traced,
    readable,
    require_finite,
)
from expfam_jax._core.devices import has_x64, is_on_host
from expfam_jax._core.errors import PrecisionWarning, RoundedError, warn
from expfam_jax._core.internals import is_transforming
from expfam_jax._core.labels import Labels, columns_of, labels_of
from expfam_jax._core.padding import own_rows, reshaped
from expfam_jax._rows import rounding
from expfam_jax._rows.sources import Dense
from expfam_jax._rows.whitening import whiten_source
from expfam_jax._tables.tables import require_one_order
from expfam_jax.maxent import _log_prior, _targets

FLOAT64_DOOR = "Use maxent.calibrate, which always works in float64, or turn on jax_enable_x64."
# Up to so many entries, a decomposition takes less time than compiling the whitening.
_SCREENED = 2**18
_LOG_ROUNDING = 2e-6


def read_rows(
    features: Any, prior: Any, dtype: np.dtype, *, to_pad: bool = False
) -> tuple[jax.Array, jax.Array | None]:
    """Check and convert the features and the prior."""
    given = as_numbers("features", features)
    features = as_float("features", given, dtype, advice=FLOAT64_DOOR, to_pad=to_pad)
    require_finite("features", features)
    features = _targets.as_matrix(
        "features",
        reshaped(features, (-1, 1)) if features.ndim == 1 and len(features) else features,
    )
    features = features if to_pad else as_jax(features)
    if isinstance(given, np.ndarray) and given.dtype.itemsize > dtype.itemsize and given.size:
        _refuse_if_nearly_collinear(given.reshape(features.shape))
    elif dtype == np.float32 and not is_traced(features):
        _warn_if_narrow(_some_rows(features))
    if prior is not None:
        prior = as_weights("prior", prior, dtype, len(features))
    return features, prior


def read_log_prior(log_prior: Any, rows: int, dtype: np.dtype) -> jax.Array:
    """Check and convert logarithms, of which only the differences matter."""
    logs = _log_prior.checked(log_prior, rows)
    if isinstance(logs, np.ndarray):
        logs = logs.astype(np.float64)
        logs = logs - logs.max()
        finite = logs > -np.inf
        logs[finite] = np.maximum(logs[finite], np.finfo(dtype).min)
        moved = np.abs(logs[finite].astype(dtype) - logs[finite]).max()
        if moved > _LOG_ROUNDING and not (has_x64() or is_transforming()):
            raise RoundedError(f"Casting `log_prior` to {dtype} would show. {FLOAT64_DOOR}")
    return as_float("log_prior", logs, dtype, advice=None)


def require_same_order(features: Any, targets: Any, prior: Any, log_prior: Any = None) -> None:
    """Rows and columns go by position here, which must not contradict labels on both sides."""
    require_one_order(features=features, prior=prior, log_prior=log_prior)
    ours = list(map(str, columns_of(features) or ()))
    for labels in _labels_within(targets) if ours else ():
        if ours != (theirs := list(map(str, labels or ()))) and set(ours) & set(theirs):
            raise ValueError(
                f"`features` has the columns {ours}, but `targets` has {theirs}. Put them in one "
                "order, or use maxent.calibrate, which goes by name."
            )


def _labels_within(targets: Any) -> list[Labels]:
    if isinstance(targets, _targets.Sample):
        return [columns_of(targets.rows)]
    parts = vars(targets).values() if isinstance(targets, _targets.RELAXED) else [targets]
    return [tuple(part) if isinstance(part, dict) else labels_of(part) for part in parts]


def _some_rows(features: jax.Array) -> np.ndarray:
    """Up to a thousand of those that this process holds."""
    rows = features if is_on_host(features) else readable(features.addressable_shards[0].data)
    rows = np.asarray(rows) if is_on_host(rows) else rows
    return np.asarray(rows[:: -(-len(rows) // 1000)], np.float64)


def _warn_if_narrow(rows: np.ndarray) -> None:
    """A column that varies only in its last bits is taken for a rounded constant."""
    size, spread = np.abs(rows).max(axis=0).astype(np.float32), rows.std(axis=0)
    narrow = np.flatnonzero((spread > np.spacing(size) / 4) & ~rounding.varies(size, spread))
    if narrow.size:
        warn(
            f"Column {narrow[0]} of `features` varies only in the last bits of float32, and "
            f"counts as constant. Subtract its offset first. {FLOAT64_DOOR}",
            PrecisionWarning,
        )


def _refuse_if_nearly_collinear(exact: np.ndarray) -> None:
    """A cast can keep each column's spread, and still lose that of a mix of them."""
    n, k = exact.shape
    if exact.size <= _SCREENED and _is_well_spread(exact):
        return
    frame = whiten_source(Dense(exact), np.full(n, 1 / n), np.ones(k, bool))
    ulp = np.finfo(np.float32).eps * frame.size
    lost = np.abs(ulp[:, None] * frame.basis)
    if (
        lost.size
        and lost.max() > 3e-3
        and np.all((ulp < 3e-3 * frame.spread) | (frame.spread == 0))
    ):
        columns = np.flatnonzero(lost.max(axis=1) > lost.max() / 10).tolist()
        raise RoundedError(
            f"Columns {columns} of `features` are so nearly collinear that casting them to "
            f"float32 loses what tells them apart. {FLOAT64_DOOR}"
        )


def _is_well_spread(exact: np.ndarray) -> bool:
    """Whether every mix of the columns varies by a thousand roundings. It compiles nothing."""
    ulp = np.finfo(np.float32).eps * abs(exact).max(axis=0)
    scaled = (exact - exact.mean(axis=0)) / np.where(ulp > 0, ulp, 1)
    return bool(np.linalg.svd(scaled, compute_uv=False).min() > 1000 * len(exact) ** 0.5)


def shares_of(prior: jax.Array | None, features: jax.Array) -> jax.Array:
    if prior is None:
        return jnp.full(len(features), 1 / len(features), features.dtype)
    if not prior.ndim:  # so many rows of equal weight, and then padding
        return jnp.where(own_rows(len(features), prior), 1 / prior.astype(features.dtype), 0)
    prior = prior / jax.lax.stop_gradient(prior.max())  # first, so that the sum cannot overflow
    return prior / prior.sum()


def log_shares_of(log_prior: jax.Array) -> jax.Array:
    logs = log_prior - jax.lax.stop_gradient(log_prior.max())
    return logs - jnp.log(jnp.exp(logs).sum())
