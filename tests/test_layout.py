"""Imports run one way, and importing the package changes nothing."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[1] / "expfam_jax"
LAYERS = [
    "_core",
    "_special",
    "optimize",
    "families",
    "maxent",
    "kernels",
    "models",
    "estimators",
    "plot",
]


def imported_layers(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            assert not getattr(node, "level", 0), f"{path} has a relative import"
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            names = [(prefix + alias.name).split(".") for alias in node.names]
            yield from (name[1] for name in names if name[0] == "expfam_jax")


@pytest.mark.parametrize("folder", sorted({path.parent.name for path in PACKAGE.glob("*/*.py")}))
def test_a_folder_imports_only_from_those_above_it(folder):
    allowed = set(LAYERS[: LAYERS.index(folder) + 1])
    for path in (PACKAGE / folder).rglob("*.py"):
        assert set(imported_layers(path)) <= allowed, path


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
