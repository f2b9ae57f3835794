"""`version-N.txt` pins the names and fields that a pickle of that version holds.

To add the lines of a new class or function, run `python -m tests.stored.format`. If a pinned line
no longer holds, first follow "Changing what is stored" in docs/contributing.md.
"""

import functools
import inspect
import io
import pickle
import pickletools
import sys
import warnings
from pathlib import Path

import jax

import expfam_jax
from expfam_jax import kernels, optimize
from expfam_jax._core import pickling
from expfam_jax._core.names import stored_name
from expfam_jax._core.public import is_ours
from tests.laws.call import taken_by
from tests.laws.table import table
from tests.stored.make import SAMPLES

PINNED = Path(__file__).with_name(f"version-{pickling.VERSION}.txt")


def pinned():
    return set(PINNED.read_text(encoding="utf-8").splitlines()) if PINNED.exists() else set()


def name_in(line):
    return line.replace("(", ":").partition(":")[0]


def globals_of(data):
    """Each (module, name) that a pickle imports, read without loading it."""
    memo, pushed = [], [None]
    for operation, argument, _ in pickletools.genops(data):
        if operation.name == "MEMOIZE":
            memo.append(pushed[-1])
        elif operation.name.endswith("BINGET"):
            pushed.append(memo[argument])
        elif operation.name != "FRAME":
            if operation.name == "STACK_GLOBAL":
                yield tuple(pushed[-2:])
            pushed.append(argument)


def private_names(data):
    """Those of this library's globals and JAX's that are not public."""
    paths = {".".join(pair) for pair in globals_of(data)}
    return {p for p in paths if p.startswith(("expfam_jax", "jax")) and "._" in p}


def layout(data):
    """A line for each class and its fields, and for each function and its parameters."""
    lines = set()

    def note(name, thing):
        named = "" if inspect.isclass(thing) else ", ".join(inspect.signature(thing).parameters)
        lines.add(f"{name}({named})" if named else name)
        return thing

    def upgraded(version, cls, fields):
        if is_ours(cls):
            lines.add(" ".join([f"{stored_name(cls)}:", *sorted(set(fields) - optional(cls))]))
        return fields

    def restore(version, name):
        thing = note(name, expfam_jax.restore(version, name))
        return upgraded if name == "upgraded" else thing

    def attribute(owner, name):
        cls, thing = owner if inspect.isclass(owner) else type(owner), getattr(owner, name)
        return note(f"{stored_name(cls)}.{name}", thing) if is_ours(cls) else thing

    class Spy(pickle.Unpickler):
        def find_class(self, module, name):
            found = super().find_class(module, name)
            return (
                restore if found is expfam_jax.restore else attribute if found is getattr else found
            )

    Spy(io.BytesIO(data)).load()
    return lines


def unpinned(lines):
    """A class that is stored itself, with no instance, needs only its name."""
    return lines - pinned() - set(map(name_in, pinned()))


def optional(cls):
    """What an instance may lack: its caches, and the marks that any pytree may have."""
    members = inspect.getmembers_static(cls)
    return {
        "_labels",
        "_unheld",
        *(n for n, m in members if isinstance(m, functools.cached_property)),
    }


def assert_in_format(data):
    assert private_names(data) == set(), "see `versioned` and `stored_as`"
    assert unpinned(layout(data)) == set(), __doc__


def results_of(call):
    """This library's objects among what an entry of the laws makes, and what its uses give."""
    made = call.build(call.inputs)
    given = [use(made, **taken_by(use, call.inputs)) for use in call.uses.values()]
    parts = jax.tree.leaves([made, *given], is_leaf=lambda part: is_ours(type(part)))
    return [part for part in parts if is_ours(type(part))]


def everything():
    yield optimize.newton().init(jax.numpy.ones(2))
    yield kernels.from_function(jax.tree_util.Partial(functools.partial(max), jax.random.key(0)))
    for name, (build, _) in SAMPLES.items():
        with jax.enable_x64(not name.startswith("float32/")):
            yield build()
    for _, call in table():
        if (call := call.under("storage")).uses:
            with jax.enable_x64(True):
                yield from results_of(call)


def main():
    warnings.simplefilter("ignore")
    old, new = pinned(), set().union(*(layout(pickle.dumps(thing)) for thing in everything()))
    new -= {name_in(line) for line in new if ":" in line}
    known = set(map(name_in, old))
    if changed := (old - new) | {line for line in new - old if name_in(line) in known}:
        sys.exit("\n".join(["These need a new version:", *sorted(changed)]))
    PINNED.write_text("".join(f"{line}\n" for line in sorted(new)), encoding="utf-8")


if __name__ == "__main__":
    main()
