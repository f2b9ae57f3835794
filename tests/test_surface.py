"""Every public name and signature is a promise, and `surface.txt` lists them.

After adding one, rewrite that file with `python -m tests.test_surface`, and read the diff.
"""

import ast
import dataclasses
import enum
import functools
import importlib
import inspect
import pkgutil
import textwrap
import typing
from pathlib import Path

import jax
import numpy as np
import pytest

import expfam_jax
from expfam_jax import families, kernels

PINNED = Path(__file__).with_name("surface.txt")
SUBPACKAGES = sorted(m.name for m in pkgutil.iter_modules(expfam_jax.__path__) if m.name[0] != "_")
PACKAGES = ["expfam_jax", *(f"expfam_jax.{name}" for name in SUBPACKAGES)]
OPERATORS = {f"__{name}__" for name in ("add", "radd", "mul", "rmul", "pow")}
OPERATORS |= {f"__{name}__" for name in ("bool", "call", "contains", "getitem", "iter", "len")}
# Users get these from functions, so their constructors are no part of the promise.
RESULTS = """
    Balance Calibration Counterexample Density Distribution DoseResponse Estimate FeatureMap
    FitResult GLMFit Kernel KernelFamilyFit MixtureFit MomentReport PCAFit PSDReport PerceptronFit
    PermutationTest Replicates RidgeFit SVMFit Solution Summary CRFFit GibbsDraws HMMFit Network
    SpinFit Forecast Truncated GLMPath GaussianProcessFit SVRFit
"""


def exported():
    """Each public object by its path below `expfam_jax`."""
    found = {}
    for package in map(importlib.import_module, PACKAGES):
        for name in sorted(package.__all__):
            found[f"{package.__name__}.{name}".partition(".")[2]] = getattr(package, name)
    return found


def subtypes():
    """The results whose class has more to offer than the return annotation says."""
    k, x, key = kernels.RBF(), np.arange(2, dtype=np.float32), jax.random.key(0)
    results = {
        "families.Family.from_natural": families.on_points(lambda x: x, x).from_natural([0.0]),
        "kernels.Kernel.__add__": k + k,
        "kernels.Kernel.__mul__": k * k,
        "kernels.Kernel.__pow__": k**2,
        "kernels.Kernel.on_columns": k.on_columns(0),
        "kernels.Kernel.on_transformed": k.on_transformed(abs),
        "kernels.from_features": kernels.from_features(abs),
        "kernels.from_function": kernels.from_function(lambda a, b: a * b),
        "kernels.kernel_centred_on_point": kernels.kernel_centred_on_point(k, x),
        "kernels.polynomial_features": kernels.polynomial_features(kernels.Polynomial()),
        "kernels.random_fourier_features": kernels.random_fourier_features(k, x, key, size=2),
        "kernels.sample_features": kernels.sample_features(k, x),
    }
    return {path: type(result) for path, result in results.items()}


def is_ours(thing):
    return getattr(thing, "__module__", "").startswith("expfam_jax")


def signature(function, *, bound=False):
    parameters = list(inspect.signature(function).parameters.values())[bound:]
    return str(inspect.Signature([p.replace(annotation=p.empty) for p in parameters]))


def assigned(function):
    """The names in `self.name = ...`, which only an instance would show."""
    tree = ast.parse(textwrap.dedent(inspect.getsource(function)))
    for node in ast.walk(tree):
        stores = isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
        if stores and ast.unparse(node.value) == "self":
            yield node.attr


@functools.cache
def members(cls):
    """By name, the line that pins a member and the annotation of what it gives."""
    if issubclass(cls, enum.Enum):
        return {entry.name: (f"{entry.name} = {entry.value}", None) for entry in cls}
    found = {}
    for owner in filter(is_ours, reversed(cls.__mro__)):
        found |= {name: (name, gives) for name, gives in inspect.get_annotations(owner).items()}
        for name, value in vars(owner).items():
            function = inspect.unwrap(value) if hasattr(value, "__wrapped__") else value
            if isinstance(value, property | functools.cached_property):
                getter = value.fget if isinstance(value, property) else value.func
                found[name] = name, inspect.get_annotations(getter).get("return")
            elif inspect.isfunction(function) and is_ours(function):
                kind = type(value).__name__ if isinstance(value, classmethod | staticmethod) else ""
                line = f"{name}{signature(function, bound=kind != 'staticmethod')} {kind}".strip()
                found[name] = line, inspect.get_annotations(function).get("return")
                if not dataclasses.is_dataclass(owner) and not issubclass(owner, tuple):
                    found |= {field: (field, None) for field in assigned(function)}
            elif not type(value).__module__.startswith("sklearn"):  # which adds its own methods
                found.setdefault(name, (name, None))
    return {name: found[name] for name in sorted(found) if name[0] != "_" or name in OPERATORS}


def classes_in(annotation):
    if inspect.isclass(annotation) and is_ours(annotation):
        yield annotation
    for argument in typing.get_args(annotation):
        yield from classes_in(argument)


def surface():
    """The lines of `surface.txt`.

    A class leaves out what it shares with a public base. One that is not exported goes by the
    call that first returns it, so that it may be renamed or moved.
    """
    objects = exported()
    public = {thing: path for path, thing in objects.items() if inspect.isclass(thing)}
    seen = set(public)

    def describe_class(path, cls, constructor=""):
        base = next((base for base in cls.__mro__[1:] if base in public), None)
        foreign = {
            b.__name__ for c in cls.__mro__ if is_ours(c) for b in c.__bases__ if not is_ours(b)
        }
        parents = [public[base]] if base else []
        parents += sorted(foreign - {"object", "Generic"})
        yield f"{path}{constructor}" + (f" < {', '.join(parents)}" if parents else "")
        shared = {line for line, _ in members(base).values()} if base else set()
        own = {name: member for name, member in members(cls).items() if member[0] not in shared}
        if fields := [line for name, (line, _) in own.items() if line == name]:
            yield from textwrap.wrap(
                " ".join(fields), 100, initial_indent="  ", subsequent_indent="  "
            )
        yield from (f"  {line}" for name, (line, _) in own.items() if line != name)
        for name, (_, gives) in own.items():
            yield from describe_results(f"{path}.{name}", gives)

    def describe_results(path, annotation):
        for cls in classes_in(annotation):
            if cls not in seen:
                seen.add(cls)
                yield from describe_class(f"result of {path}", cls)

    for path, thing in objects.items():
        if inspect.isclass(thing):
            built = is_ours(thing.__init__) and thing.__name__ not in RESULTS.split()
            yield from describe_class(path, thing, signature(thing.__init__, bound=True) * built)
        elif callable(thing):
            yield path + signature(thing)
            yield from describe_results(path, inspect.signature(thing).return_annotation)
        else:
            yield path
    for path, cls in subtypes().items():
        yield from describe_class(f"result of {path}", cls)


@pytest.mark.quick
def test_names_and_signatures_are_as_pinned():
    assert list(surface()) == PINNED.read_text(encoding="utf-8").splitlines(), __doc__


@pytest.mark.parametrize("name", PACKAGES)
def test_a_package_shows_only_what_it_exports(name):
    package = importlib.import_module(name)
    shown = {name for name in {*dir(package), *vars(package)} if name[0] != "_"}
    # Importing a subpackage binds it in its parent. Those that need an extra are not in `__all__`.
    allowed = {*package.__all__, *(SUBPACKAGES if package is expfam_jax else ())}
    modules = {m.name for m in pkgutil.iter_modules(package.__path__) if m.name[0] != "_"}
    assert (shown | modules) - allowed == set()


if __name__ == "__main__":
    PINNED.write_text("".join(f"{line}\n" for line in surface()), encoding="utf-8")
