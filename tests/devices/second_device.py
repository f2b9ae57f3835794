"""Run with two CPU devices: fits follow the default device, and send their rows there once."""

import re
import sys
import tempfile
from os import dup2

import jax
import numpy as np

from expfam_jax import maxent, models
from expfam_jax._core import compiling

rng = np.random.default_rng(0)
x, codes = rng.normal(size=(40_000, 12)), rng.integers(0, 200, (3, 40_000))
y = rng.random(40_000) < 0.4
table = {str(j): column for j, column in enumerate(x.T)} | {"y": y}
factors = dict(zip("abc", codes, strict=True))
margins = {name: dict.fromkeys(range(200), 1 / 200) for name in factors}
covariates = list(table)[:-1]

# Each call, and the most copies of `x` that it may send, with padding.
JOBS = {
    "calibrate": (lambda: maxent.calibrate(x, np.full(12, 0.1)).weights, 2),
    "intervals": (lambda: maxent.calibrate(x, maxent.Interval(0.1, 0.2)).weights, 2),
    "raking": (lambda: maxent.calibrate(factors, margins).weights, 1),
    "glm": (lambda: models.glm("bernoulli", x, y).coefficients, 2),
    # The table, for its means and for its spreads, and then one arm.
    "balance": (lambda: maxent.balance(table, treatment="y", covariates=covariates).weights, 4.5),
}
used, run = set(), compiling._Program.run


def watched(*given):
    found = run(*given)
    used.update(device for leaf in jax.tree.leaves(found) for device in leaf.devices())
    return found


compiling._Program.run = watched
second = jax.devices()[1]
for name, (job, copies) in JOBS.items():
    expected = job()
    used.clear()
    with tempfile.TemporaryFile() as log, jax.default_device(second):
        dup2(log.fileno(), 2)  # the guard writes there, and explicit transfers show only so
        with (
            jax.transfer_guard_device_to_device("disallow_explicit"),
            jax.transfer_guard_host_to_device("log_explicit"),
        ):
            found = job()
        dup2(sys.stdout.fileno(), 2)
        log.seek(0)
        shapes = re.findall(r"(?:shape=\(|\d\[)([\d, ]+)", log.read().decode())
    sizes = [np.prod([int(n) for n in re.findall(r"\d+", shape)]) for shape in shapes]
    sent = sum(size for size in sizes if size > 2**16) / x.size
    np.testing.assert_allclose(found, expected, rtol=1e-9)
    assert used == {second}, (name, used)
    assert 0 < sent <= copies, (name, sent)
