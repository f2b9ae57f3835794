"""The names by which pickles know private classes and functions, whichever file holds them.

Such a name is the definition's own, without leading underscores, unless `stored_as` gives another.
"""

import functools
import importlib
import re
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from expfam_jax._core.public import is_private

T = TypeVar("T")

_DEFINITION = re.compile(r'\n(?:@stored_as\("(\w+)"\)\n(?:@.*\n)*)?(?:class|def) (\w+)')
_given: dict[str, Any] = {}


def stored_as(name: str) -> Callable[[T], T]:
    """For a definition that shares its name with another, or was renamed. Put it outermost."""

    def give(thing: T) -> T:
        _given[name] = thing
        return thing

    return give


def stored_name(thing: Any) -> str:
    """That of a public class has its package, as in "families.Normal"."""
    if not is_private(thing):
        return f"{thing.__module__}.{thing.__name__}".partition(".")[2]
    given = (name for name, each in list(_given.items()) if each is thing)
    return next(given, thing.__name__.lstrip("_"))


def find(name: str) -> Any:
    """Imports only the files that define something of this name."""
    if name in _given:
        return _given[name]
    places = definitions().get(name, [])
    things = [getattr(importlib.import_module(module), own) for module, own in places]
    found = list(filter(is_private, things))
    if len(found) != 1:
        raise LookupError(f"expfam_jax has {len(found)} definitions that are stored as {name!r}.")
    return found[0]


@functools.cache
def definitions() -> dict[str, list[tuple[str, str]]]:
    """By stored name, each module that defines it and its name there.

    They are read from the source, so that there is no table to keep and nothing to import.
    """
    package = Path(__file__).parents[1]
    given: defaultdict[str, list[tuple[str, str]]] = defaultdict(list)
    others = given.copy()
    for path in package.rglob("*.py"):
        module = ".".join(path.relative_to(package.parent).with_suffix("").parts)
        for name, own in _DEFINITION.findall(path.read_text("utf-8")):
            places = given[name] if name else others[own.lstrip("_")]
            places.append((module.removesuffix(".__init__"), own))
    return {**others, **given}
