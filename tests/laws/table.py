"""The table of every public function, fit and method. `entries/` holds it, a file for each area.

`python -m tests.laws.table` lists the public names that it lacks.
"""

import functools
import importlib
import re
from pathlib import Path

import pytest

from tests.test_surface import surface


@functools.cache
def table():
    """Each entry, by its file and its name."""
    files = sorted(path.stem for path in (Path(__file__).parent / "entries").glob("*.py"))
    modules = {name: importlib.import_module(f"tests.laws.entries.{name}") for name in files}
    return [(f"{file}-{call.name}", call) for file in files for call in modules[file].CALLS]


def each(*laws, where=lambda call: True):
    """Parametrise a test's `call` by the entries to which the laws apply."""
    narrowed = ((name, call.under(*laws)) for name, call in table())
    chosen = [pytest.param(call, id=name) for name, call in narrowed if call.uses and where(call)]
    return pytest.mark.parametrize("call", chosen)


def public_calls():
    """Functions, constructors and methods. An exception's constructor computes nothing."""
    found, owner = set(), ""
    for line in surface():
        name, called = re.match(r"\s*((?:result of )?[\w.]+)(\(?)", line).groups()
        if not line.startswith(" "):
            owner = name
        if called and not owner.endswith("Error"):
            found.add(f"{owner}.{name}" if line.startswith(" ") else name)
    return found


def missing():
    return sorted(public_calls().difference(*(call.names() for _, call in table())))


if __name__ == "__main__":
    print("\n".join(missing()))
