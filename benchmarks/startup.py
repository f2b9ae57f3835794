"""What a new user waits for: the import, and a first call on small data, each in a new process.

Times are set against `import jax` in the same process, so that they compare across machines.
"""

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from typing import NamedTuple

from benchmarks.race import Entry, Race


class Job(NamedTuple):
    call: str
    imports: float | None = None
    """The target, in imports of JAX."""
    setup: str = "from expfam_jax import families, maxent, models"


_SCRIPT = """
import time
start = time.perf_counter()
import jax
unit = time.perf_counter() - start
import jax.numpy as jnp, numpy as np
rng = np.random.default_rng(0)
x, y = rng.gamma(3.0, size=(1000, 3)), rng.poisson(2.0, 1000)
clusters = x[:, 0] * np.where(np.arange(1000) % 2, 1, 10)
{setup}
start = time.perf_counter()
jax.block_until_ready({call})
print(unit, time.perf_counter() - start)
"""
_OWN_FAMILY = """
from expfam_jax import families, models
gamma = families.Family(
    log_partition=lambda eta: jax.lax.lgamma(eta[0] + 1) - (eta[0] + 1) * jnp.log(-eta[1]),
    statistic=lambda x: jnp.stack([jnp.log(x), x]),
    init=[0.0, -1.0],
    support=lambda x: x > 0,
    domain=lambda eta: (eta[0] > -1) & (eta[1] < 0),
)
"""
_BETA_KL = """
from expfam_jax import families
kl = lambda ab: families.kl(families.Beta(ab[0], ab[1]), families.Beta(2.0, 3.0))
"""
_GRID = """
from sklearn import datasets, model_selection, svm
from expfam_jax import estimators
digits, grid = datasets.load_digits(return_X_y=True), {"C": [1, 10], "gamma": [1e-4, 1e-3]}
search = lambda svc: model_selection.GridSearchCV(svc, grid).fit(*digits).best_score_
"""
JOBS = {
    "Importing families, maxent and kernels": Job(
        "exec('from expfam_jax import families, kernels, maxent')", 0.5, ""
    ),
    "Gamma.fit": Job("families.Gamma.fit(x[:, 0])", 0.5),
    "calibrate": Job("maxent.calibrate(x, np.full(3, 3.1))", 1.5),
    "A Poisson GLM": Job("models.glm('poisson', x, y)", 1.5),
    "solve": Job("maxent.solve(x, np.full(3, 3.1))", 2.3),
    "A normal mixture": Job(
        "models.mixture(families.Normal, clusters, 2, key=jax.random.key(0))", 3.5
    ),
    "A mixture of a user's family": Job(
        "models.mixture(gamma, clusters, 2, key=jax.random.key(0))", None, _OWN_FAMILY
    ),
    "The Hessian of a Beta kl": Job("jax.hessian(kl)(jnp.array([2.5, 3.5]))", None, _BETA_KL),
    "A grid search of SVC on the digits": Job("search(estimators.SVC())", None, _GRID),
    "The same with scikit-learn's SVC": Job("search(svm.SVC())", None, _GRID),
}


def races(scale: float) -> Iterator[Race]:
    with tempfile.TemporaryDirectory() as bytecode:
        for title, job in JOBS.items():
            # An untimed run compiles the modules, as installing them does.
            _run(job._replace(call="None") if job.setup else job, bytecode)
            units, times = zip(
                *(_run(job, bytecode) for _ in range(3 if scale == 1 else 1)), strict=True
            )
            entries = [
                Entry("first call", True, times[0], list(times[1:])),
                Entry("import jax", False, units[0], list(units[1:]), rival=True),
            ]
            note = f"{min(times) / min(units):.2f} imports of JAX"
            yield Race(f"New process: {title}", entries, job.imports and 1 / job.imports, [note])


def _run(job: Job, bytecode: str) -> tuple[float, ...]:
    env = os.environ | {"PYTHONPYCACHEPREFIX": bytecode, "JAX_ENABLE_COMPILATION_CACHE": "false"}
    env.pop("PYTHONDONTWRITEBYTECODE", None)
    script = _SCRIPT.format(setup=job.setup, call=job.call)
    return tuple(
        map(float, subprocess.check_output([sys.executable, "-c", script], env=env).split())
    )
