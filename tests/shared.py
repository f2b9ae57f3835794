"""Access to the reference cases and data that sit beside the checkout, where they do."""

import importlib.util
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2] / "shared"


def path(name):
    if not (ROOT / name).exists():
        pytest.skip(f"the reference file ../shared/{name} is absent")
    return ROOT / name


def module(name):
    """Import `cases/<name>.py`."""
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, path(f"cases/{name}.py"))
        sys.modules[name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[name])
    return sys.modules[name]
