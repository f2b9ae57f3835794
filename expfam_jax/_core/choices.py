"""Arguments that name one of a few options."""

from collections.abc import Iterable
from typing import Any


def as_choice(name: str, value: Any, options: Iterable[str]) -> str:
    if not isinstance(value, str) or value.lower() not in options:
        *others, last = (f'"{option}"' for option in options)
        raise ValueError(f"`{name}` must be {', '.join(others)} or {last}, but it is {value!r}.")
    return value.lower()
