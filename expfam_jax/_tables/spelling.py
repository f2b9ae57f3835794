"""Matching names and levels that differ only in type, letter case or padding."""

import contextlib
import datetime
import re
import unicodedata
from collections.abc import Iterable
from decimal import Decimal
from functools import cached_property
from typing import Any

_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)")
_DATE = re.compile(r"\d{4}-\d\d-\d\d")
_TRUTH = {"false": 0, "true": 1}


def plain(name: Any) -> Any:
    """What is left of a name without its type, case and padding: 1, 1.0 and " 01" are alike."""
    if isinstance(name, tuple):
        return tuple(map(plain, name))
    if isinstance(name, float):
        return Decimal(str(name))
    text = name.decode(errors="replace") if isinstance(name, bytes) else str(name)
    text = " ".join(unicodedata.normalize("NFC", text).split())
    if _NUMBER.fullmatch(text):
        return Decimal(text)
    if _DATE.match(text):
        with contextlib.suppress(ValueError):
            return datetime.datetime.fromisoformat(text)
    return _TRUTH.get(text.casefold(), text.casefold())


class Spellings:
    """Some names, to be found by any spelling."""

    def __init__(self, names: Iterable[Any]) -> None:
        self._exact = {name: name for name in names}

    def readings(self, name: Any) -> list[Any]:
        """The names that `name` could stand for. An exact match rules out the others."""
        return [self._exact[name]] if name in self._exact else self._alike.get(plain(name), [])

    def __contains__(self, name: Any) -> bool:
        return bool(self.readings(name))

    def own(self, name: Any) -> Any:
        """The only reading of `name`, or else `name` itself."""
        readings = self.readings(name)
        return readings[0] if len(readings) == 1 else name

    @cached_property
    def _alike(self) -> dict[Any, list[Any]]:
        groups: dict[Any, list[Any]] = {}
        for name in self._exact:
            groups.setdefault(plain(name), []).append(name)
        return groups
