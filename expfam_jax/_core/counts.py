"""Arguments that count something, such as a size, a shape or a limit on steps.

The checks differ in what they accept and in what they raise, and users may rely on both.
"""

import numbers
import operator
from typing import Any

from expfam_jax._core.arrays import as_numbers, is_traced

Shape = tuple[int, ...]


def as_count(name: str, value: Any, least: int) -> int:
    """Accept a whole number, also as a float such as 1e6."""
    if is_traced(value):
        raise TypeError(f"`{name}` sets a size, so it cannot be traced. Make it static.")
    try:
        count = int(value) if isinstance(value, float) and value % 1 == 0 else operator.index(value)
    except TypeError:
        raise TypeError(f"`{name}` must be a whole number, but it is {value!r}.") from None
    if count < least:
        raise ValueError(f"`{name}` must be at least {least}, but it is {count}.")
    return count


def as_shape(shape: Any) -> Shape:
    """The shape of a sample, from one size or from several."""
    sizes = shape if isinstance(shape, tuple | list) else (shape,)
    return tuple(as_count("shape", size, 0) for size in sizes)


def whole_number(name: str, value: Any) -> int:
    """Accept a positive, whole value of any dtype. A fraction is a ValueError here."""
    if is_traced(value):
        raise TypeError(f"`{name}` cannot be traced. Pass a Python integer, or mark it static.")
    number = as_numbers(name, value)
    if number.ndim or not (float(number).is_integer() and float(number) >= 1):
        raise ValueError(f"`{name}` must be a whole number of at least 1, but it is {value}.")
    return int(value)


def require_integer(name: str, value: Any) -> None:
    """Accept only a positive integer of Python or NumPy. All else is a ValueError."""
    if not isinstance(value, numbers.Integral) or value < 1:
        raise ValueError(f"`{name}` must be an integer of at least 1, but it is {value!r}.")
