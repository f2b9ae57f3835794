"""Imports run one way, public names hide the private files, and importing changes nothing."""

import ast
import collections
import functools
import graphlib
import importlib
import inspect
import pickle
import subprocess
import sys
from pathlib import Path

import pytest

from tests.test_surface import exported

PACKAGE = Path(__file__).parents[1] / "expfam_jax"
LAYERS = [
    "_core",
    "_special",
    "optimize",
    "_rows",
    "_tables",
    "families",
    "kernels",
    "_inference",
    "_glm",
    "maxent",
    "models",
    "estimators",
    "plot",
    "interop",
]
FILES = {path.relative_to(PACKAGE).with_suffix("").parts: path for path in PACKAGE.rglob("*.py")}


@functools.cache
def imports(file):
    return list(find_imports(file))


def find_imports(file):
    """The package's files that one imports, also inside a function or for type checkers only."""
    for node in ast.walk(ast.parse(FILES[file].read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            assert not getattr(node, "level", 0), f"{FILES[file]} has a relative import"
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for top, *name in ((prefix + alias.name).split(".") for alias in node.names):
                if top == PACKAGE.name:
                    guesses = [name, [*name, "__init__"], name[:-1], [*name[:-1], "__init__"]]
                    yield next(guess for guess in map(tuple, guesses) if guess in FILES)


def siblings(folder):
    """For each file or subfolder of a folder, those beside it from which it imports."""
    graph, depth = collections.defaultdict(set), len(folder)
    for file in (file for file in FILES if file[:depth] == folder and len(file) > depth):
        for other in imports(file):
            if other[:depth] == folder and other[depth] != file[depth]:
                graph[file[depth]].add(other[depth])
    return graph


@pytest.mark.parametrize("folder", sorted({file[0] for file in FILES if len(file) > 1}))
def test_a_folder_imports_only_from_those_above_it(folder):
    assert siblings(())[folder] <= set(LAYERS[: LAYERS.index(folder)])


@pytest.mark.parametrize("folder", sorted({file[:-1] for file in FILES}), ids="/".join)
def test_files_and_subfolders_form_no_cycle(folder):
    graphlib.TopologicalSorter(siblings(folder)).prepare()


def test_public_names_are_pickled_by_their_public_module():
    for path, thing in exported().items():
        if not inspect.ismodule(thing):
            assert f"{thing.__module__}.{thing.__name__}" == f"expfam_jax.{path}"
            assert pickle.loads(pickle.dumps(thing)) is thing


@pytest.mark.parametrize("package", ["families", "kernels", "maxent", "models", "optimize"])
def test_type_checkers_see_the_names_that_are_imported_late(package):
    tree = ast.parse(FILES[package, "__init__"].read_text(encoding="utf-8"))
    (block,) = (node.body for node in tree.body if isinstance(node, ast.If))
    homes = {alias.name: node.module for node in block for alias in node.names}
    module = importlib.import_module(f"expfam_jax.{package}")
    assert sorted(homes) == sorted(module.__all__) == [n for n in dir(module) if n[0] != "_"]
    for name, home in homes.items():
        assert getattr(module, name) is getattr(importlib.import_module(home), name)


def test_a_call_imports_what_it_needs_and_its_result_has_a_public_class():
    script = """
import sys
from expfam_jax import models
fit = models.glm("poisson", [0.0, 1.0, 2.0], [1, 0, 4])
assert type(fit).__module__ == "expfam_jax.models"
assert not {"narwhals", "expfam_jax.kernels", "expfam_jax.families._check"} & set(sys.modules)
assert models.glm("rayleigh", [0.0, 1.0, 2.0], [1.0, 1.2, 1.5]).ok, "a name not yet imported"
"""
    subprocess.run([sys.executable, "-c", script], check=True, cwd=PACKAGE.parent)


@pytest.mark.quick
def test_import_needs_no_extra_and_leaves_jax_alone():
    script = """
import sys, chex, jax, optax
before = dict(jax.config.values)
import expfam_jax
assert "expfam_jax.families" not in sys.modules
from expfam_jax import *
assert not {"scipy.linalg", "scipy.special", "jax.experimental.pallas"} & set(sys.modules)
assert {k: v for k, v in jax.config.values.items() if k in before} == before
assert not {"pandas", "polars", "pyarrow", "matplotlib", "sklearn"} & set(sys.modules)
assert not jax.live_arrays()
"""
    subprocess.run([sys.executable, "-c", script], check=True, cwd=PACKAGE.parent)
