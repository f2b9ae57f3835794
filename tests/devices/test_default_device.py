"""CRFs, spins and networks use JAX's default device, and send it their data once."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.devices import structured

each_fit = pytest.mark.parametrize("name", structured.FITS)


@pytest.fixture(scope="module")
def reports():
    flags = os.environ.get("XLA_FLAGS", "") + " --xla_force_host_platform_device_count=2"
    root = str(Path(__file__).parents[2])
    env = os.environ | {"JAX_PLATFORMS": "cpu", "PYTHONPATH": root, "XLA_FLAGS": flags}
    command = [sys.executable, structured.__file__]
    lines = subprocess.check_output(command, env=env, text=True, timeout=600).splitlines()
    return {report["name"]: report for report in map(json.loads, lines)}


@each_fit
def test_every_program_runs_on_the_default_device(reports, name):
    assert reports[name]["devices"] == [1]
    assert reports[name]["error"] < 1e-12


@pytest.mark.parametrize(
    ("name", "entries"),
    [
        ("crf", structured.X.size // 8),  # which threads may share
        ("sparse crf", structured.WORDS.nnz),
        ("pseudolikelihood", structured.SPINS.size),
        ("network", 128**2),  # the least tile
    ],
)
def test_the_data_are_sent_once(reports, name, entries):
    short, long = reports[name]["runs"]
    assert short["steps"] < long["steps"] and short["sent"] == long["sent"]
    assert reports[name]["largest"] < entries


@each_fit
def test_every_program_lowers_for_cuda(reports, name):
    assert reports[name]["callbacks"] == []
    assert reports[name]["rounded"] == []
