"""Checking a kernel model's labels and options."""

import numbers
from collections.abc import Collection
from typing import Any

import numpy as np

from expfam_jax._core.arrays import as_numbers, is_traced, require, require_finite
from expfam_jax._core.devices import has_x64
from expfam_jax._core.errors import RoundedError


def require_concrete(name: str, *arguments: Any) -> None:
    if is_traced(arguments):
        raise TypeError(
            f"`{name}` cannot be traced, since the size of its result depends on the data. "
            "Fit outside `jit`, `vmap` and `grad`; the fitted model works inside them."
        )


def repeat_in_float64(dtype: Any, cause: str) -> None:
    """For work that float32's rounding has spoiled. With x64 on, the caller chose that dtype."""
    if dtype == np.float32 and not has_x64():
        raise RoundedError(f"{cause} in float32. Turn on jax_enable_x64.")


def encode(y: Any, rows: int) -> tuple[np.ndarray, np.ndarray]:
    """The sorted classes, and each row's position among them."""
    labels = np.asarray(as_numbers("y", y))
    if labels.shape != (rows,):
        raise ValueError(
            f"`y` must have one label for each point, shape ({rows},), but has shape "
            f"{labels.shape}."
        )
    require_finite("y", labels)
    wide = labels.astype(np.float64)
    whole = (wide == np.round(wide)) & (np.abs(wide) < 2**31)
    require("y", whole, "hold whole numbers of 32 bits", labels, "Number the classes 0, 1, 2, ...")
    classes, codes = np.unique(labels.astype(np.int32), return_inverse=True)
    if len(classes) < 2:
        raise ValueError("`y` holds only one class. Give points of at least two classes.")
    return classes, codes


def require_positive(name: str, value: Any, *, whole: bool = False) -> None:
    number, wanted = np.asarray(value)[()], numbers.Integral if whole else numbers.Real
    if not (isinstance(number, wanted) and 0 < number < np.inf):
        kind = "whole" if whole else "finite"
        raise ValueError(f"`{name}` must be a positive, {kind} number, but it is {value!r}.")


def require_choice(name: str, value: Any, choices: Collection[str]) -> None:
    if value not in choices:
        raise ValueError(f"`{name}` must be one of {list(choices)}, but it is {value!r}.")
