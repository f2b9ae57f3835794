"""A prior given by its logarithms: checking it, and what can be said of it without them."""

from typing import Any

import numpy as np

from expfam_jax._core.arrays import Kind, as_numbers, is_traced, readable, require
from expfam_jax._tables.tables import Table, is_name

LEAST = 1e-300
"""What stands for a smaller weight, outside the solver, so that its row still counts as allowed."""
# A total's variance holds its square.
_LARGEST_LOG = 300


def require_one(prior: Any, log_prior: Any) -> None:
    if prior is not None and log_prior is not None:
        raise ValueError("Give `prior` or `log_prior`, which is its logarithm, but not both.")


def checked(log_prior: Any, rows: int) -> Any:
    """In its own dtype."""
    logs = as_numbers("log_prior", log_prior)
    if logs.shape != (rows,):
        raise ValueError(
            f"`log_prior` must have one entry per row, shape ({rows},), but has shape {logs.shape}."
        )
    if not is_traced(logs):
        host = readable(logs)
        require(
            "log_prior", host < np.inf, "be finite or -inf", host, "Use -inf to leave a row out."
        )
        if not (host > -np.inf).any():
            raise ValueError("`log_prior` is -inf in every row. Give at least one a finite value.")
    return logs


def of_table(table: Table, log_prior: Any) -> np.ndarray:
    """From an array, or the name of a column."""
    if is_traced(log_prior):
        raise TypeError("`log_prior` is traced, but calibrate runs eagerly. Use maxent.solve.")
    values = table.column(log_prior, "log_prior") if is_name(log_prior) else log_prior
    return np.asarray(checked(values, table.rows), np.float64)


def log_total(logs: Kind) -> Any:
    xp, top = logs.__array_namespace__(), logs.max()
    return top + xp.log(xp.exp(logs - top).sum())


def normalised(logs: np.ndarray) -> np.ndarray:
    logs = logs - logs.max()  # first, so that a large offset costs no digits
    return logs - log_total(logs)


def exponentials(logs: np.ndarray) -> tuple[np.ndarray, bool]:
    """The prior, and whether float64 has room for its total. If not, it is scaled."""
    top = logs.max()
    held = bool(abs(top) <= _LARGEST_LOG)
    logs = logs if held else (logs - top) + np.sign(top) * _LARGEST_LOG
    return np.where(logs > -np.inf, np.maximum(np.exp(logs), LEAST), 0), held
