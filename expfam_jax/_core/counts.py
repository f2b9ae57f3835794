"""Arguments that count something, such as a size, a shape or a limit on steps."""

from typing import Any

import numpy as np

from expfam_jax._core.arrays import is_traced

Shape = tuple[int, ...]


def as_count(name: str, value: Any, least: int = 1) -> int:
    """Accept a whole number of any dtype, also a float such as 1e6."""
    if is_traced(value):
        raise TypeError(f"`{name}` cannot be traced. Pass a Python integer, or mark it static.")
    number = np.asarray(value)
    if number.dtype.kind not in "biuf" and not isinstance(value, int):
        raise TypeError(f"`{name}` must be a whole number, but it is {value!r}.")
    if number.ndim or not float(number).is_integer() or number < least:
        raise ValueError(f"`{name}` must be a whole number of at least {least}, but it is {value}.")
    return int(value)


def as_shape(shape: Any) -> Shape:
    """The shape of a sample, from one size or from several."""
    sizes = shape if isinstance(shape, tuple | list) else (shape,)
    return tuple(as_count("shape", size, 0) for size in sizes)


def as_limits(tolerance: Any, max_steps: Any) -> tuple[Any, Any]:
    """A solver's two limits, either of which may be traced."""
    if not is_traced(tolerance) and not (np.ndim(tolerance) == 0 and 0 < tolerance < 1):
        raise ValueError(f"`tolerance` must lie between 0 and 1, but it is {tolerance!r}.")
    return tolerance, max_steps if is_traced(max_steps) else as_count("max_steps", max_steps)
