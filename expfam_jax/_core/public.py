"""Pickles name a class by its module, and must outlive a move of the private files."""

from typing import Any


def publish(namespace: dict[str, Any]) -> None:
    """Given a package's `globals()`, name it as the module of all that it exports."""
    for thing in map(namespace.get, namespace["__all__"]):
        if "._" in getattr(thing, "__module__", ""):
            thing.__module__ = namespace["__name__"]
