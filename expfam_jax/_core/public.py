"""A package's public names, each imported when it is first used.

Pickles name a class by its module, and must outlive a move of the private files. So all that a
package exports has that package as its module.
"""

import importlib
import sys
from collections.abc import Callable
from typing import Any

# For each name whose file has not been imported yet: by the file and the name, its package.
_waiting: dict[tuple[str, str], str] = {}


def publish(namespace: dict[str, Any]) -> None:
    """Given the `globals()` of a package that has imported all that it exports."""
    for thing in map(namespace.get, namespace["__all__"]):
        if "._" in getattr(thing, "__module__", ""):
            thing.__module__ = namespace["__name__"]
    _publish_imported()


def publish_late(
    package: str, files: dict[str, str]
) -> tuple[Callable[[str], Any], Callable[[], list[str]]]:
    """The `__getattr__` and `__dir__` of a package, given the names in each file."""
    homes = {
        name: file if file.startswith("expfam_jax.") else f"{package}.{file}"
        for file, names in files.items()
        for name in names.split()
    }
    _waiting.update({(file, name): package for name, file in homes.items()})

    def get(name: str) -> Any:
        if name not in homes:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        thing = getattr(importlib.import_module(homes[name]), name)
        _publish_imported()
        return thing

    return get, lambda: sorted({*vars(sys.modules[package]), *homes})


def is_ours(thing: Any) -> bool:
    """Of a class or a function."""
    return str(getattr(thing, "__module__", None)).partition(".")[0] == "expfam_jax"


def is_private(thing: Any) -> bool:
    """Whether it is ours, and no package exports it."""
    if not is_ours(thing):
        return False
    if (thing.__module__, thing.__name__) in _waiting:
        _publish_imported()
    return "._" in thing.__module__


def _publish_imported() -> None:
    """A function's results are of classes that nobody need have asked for by name."""
    for (file, name), package in list(_waiting.items()):
        if (thing := getattr(sys.modules.get(file), name, None)) is not None:
            thing.__module__ = package
            setattr(sys.modules[package], name, thing)
            _waiting.pop((file, name), None)


class Late:
    """Stands for a module that is slow to import, until something in it is needed."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, attribute: str) -> Any:
        if attribute.startswith("_"):
            raise AttributeError(attribute)
        value = vars(self)[attribute] = getattr(importlib.import_module(self._name), attribute)
        return value
