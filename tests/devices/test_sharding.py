"""Sharded rows give the answers of one device, and stay where they are."""

import math
import os
import pickle
import socket
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

from tests.devices import spread

PER_ROW = {"solve", "matvec", "ridge", "ridge on centres"}


def launch(folder, *each):
    """Run `spread.py` once for each list of arguments, all at the same time."""
    root = Path(__file__).parents[2]
    env = os.environ | {"JAX_PLATFORMS": "cpu", "PYTHONPATH": str(root)}
    outputs = [folder / f"{rank}.pickle" for rank in range(len(each))]
    running = [
        subprocess.Popen([sys.executable, spread.__file__, output, *arguments], env=env)
        for output, arguments in zip(outputs, each, strict=True)
    ]
    try:
        assert [process.wait(400) for process in running] == [0] * len(each)
    finally:
        for process in running:
            process.kill()
    return [pickle.loads(output.read_bytes()) for output in outputs]


@pytest.fixture(scope="module")
def four_devices(tmp_path_factory):
    return launch(tmp_path_factory.mktemp("devices"), [])


@pytest.fixture(scope="module")
def two_processes(tmp_path_factory):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    return launch(tmp_path_factory.mktemp("processes"), [address, "0"], [address, "1"])


@pytest.fixture(params=["four_devices", pytest.param("two_processes", marks=pytest.mark.long)])
def runs(request):
    return request.getfixturevalue(request.param)


@pytest.mark.parametrize("name", spread.JOBS)
def test_padded_shards_agree_with_one_device(runs, name):
    real = spread.ROWS - spread.SPARE
    with jax.enable_x64(True):
        expected = np.asarray(spread.JOBS[name](*(a[:real] for a in spread.data())))
    shards = [shard for run in runs for shard in run[name]]
    assert len(shards) == 4
    if name in PER_ROW:
        assert [len(values) for _, values in shards] == [spread.ROWS // 4] * 4
        shards = [((), np.concatenate([values for _, values in shards])[:real])]
    for _, values in shards:
        assert_allclose(values, expected, rtol=1e-7, atol=1e-8 * abs(expected).max())


def test_every_process_raises_the_same_errors(runs):
    for run in runs:
        assert f"y[{spread.ROWS - 9}] is nan" in run["refusal"]
        assert run["conflict"]


@pytest.mark.parametrize("name", spread.JOBS)
def test_traffic(four_devices, name):
    """Compiled for 40,028 rows of three columns, so 10,007 on each device."""
    found = four_devices[0]["collectives"][name]
    sizes = [math.prod(map(int, shape.split(","))) for _, each in found for shape in each if shape]
    if name in ("matvec", "ridge"):  # the points go to every device, but no matrix of them does
        assert max(sizes) <= 3 * 40_028 + 1400**2 * (name == "ridge")
    else:
        assert "all-reduce" in {kind for kind, _ in found}
        assert max(sizes, default=1) <= 16
