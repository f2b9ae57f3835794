"""What a new user waits for: the import, and a first call on small data, each in a new process."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator

from benchmarks.race import Entry, Race

_SETUP = """
import time, jax, jax.numpy as jnp, numpy as np, optax
x = np.random.default_rng(0).gamma(3.0, size=(500, 3)).astype("float32")
"""
_LBFGS = """
@jax.jit
def run(x):
    optimizer, dual = optax.lbfgs(), lambda m: jax.nn.logsumexp((x - 3.1) @ m)
    def step(carry):
        m, state = carry
        value, grad = optax.value_and_grad_from_state(dual)(m, state=state)
        updates, state = optimizer.update(grad, state, m, value=value, grad=grad, value_fn=dual)
        return m + updates, state
    unmet = lambda carry: optax.tree.get(carry[1], "count") < 10
    return jax.lax.while_loop(unmet, step, (jnp.zeros(3), optimizer.init(jnp.zeros(3))))[0]
jax.block_until_ready(run(x))
"""
# The parts are imported on first use, so each call pays for its own.
_CALLS = {
    "calibrate": "ef.maxent.calibrate(x, np.full(3, 3.1))",
    "Normal.fit": "jax.block_until_ready(ef.families.Normal.fit(x[:, 0]))",
    "Gamma.fit": "jax.block_until_ready(ef.families.Gamma.fit(x[:, 0]))",
    "MultivariateNormal.fit": "jax.block_until_ready(ef.families.MultivariateNormal.fit(x))",
    "gram": "jax.block_until_ready(ef.kernels.gram(ef.kernels.RBF(), x))",
}
_CALIBRATE = """
import time
start = time.perf_counter()
import jax
imported = time.perf_counter() - start
import numpy as np
from expfam_jax import maxent
x, times = np.random.default_rng(0).gamma(3.0, size=(2500, 5)), [imported]
for rows in (2000, 2500):
    start = time.perf_counter()
    maxent.calibrate(x[:rows], np.full(5, 3.1))
    times.append(time.perf_counter() - start)
print(*times)
"""
_IMPORTS = ["import expfam_jax", "from expfam_jax import families, kernels, maxent"]


def races(scale: float) -> Iterator[Race]:
    rounds = 3 if scale == 1 else 1
    with tempfile.TemporaryDirectory() as bytecode:
        _seconds(bytecode, _IMPORTS[1])  # compiles the modules, as installing them does

        def entry(name: str, code: str, *, ours: bool = True) -> Entry:
            first, *rest = (_seconds(bytecode, code) for _ in range(rounds))
            return Entry(name, ours, first, rest, rival=not ours)

        runs = [_output(bytecode, _CALIBRATE).split() for _ in range(2 * rounds)]
        jax, first, similar = ([float(run[i]) for run in runs] for i in range(3))
        yield Race(
            "The first calibrate of a process, on 2,000 rows",
            [
                Entry("calibrate", True, first[0], first[1:]),
                Entry("import jax", False, jax[0], jax[1:], rival=True),
            ],
            1 / 1.5,
            [f"the next, on 2,500 rows, takes {min(similar) * 1e3:.1f} ms"],
        )
        imports = [entry(code[:33], code) for code in _IMPORTS]
        yield Race("Importing, after jax and optax", imports, None, ["target under 200 ms"])
        peer = entry("a bare jitted optax.lbfgs loop", _LBFGS, ours=False)
        calls = [entry(name, f"import expfam_jax as ef; {code}") for name, code in _CALLS.items()]
    calls.sort(key=lambda entry: -entry.best)
    yield Race("First calls on 500 rows, with the import", [*calls, peer], 1 / 1.5)


def _seconds(bytecode: str, code: str) -> float:
    timed = f"{_SETUP}start = time.perf_counter()\n{code}\nprint(time.perf_counter() - start)"
    return float(_output(bytecode, timed))


def _output(bytecode: str, code: str) -> bytes:
    env = os.environ | {"PYTHONPYCACHEPREFIX": bytecode, "JAX_ENABLE_COMPILATION_CACHE": "false"}
    env.pop("PYTHONDONTWRITEBYTECODE", None)
    return subprocess.check_output([sys.executable, "-c", code], env=env)
