"""Run by test_sharding.py in processes of their own, since devices are fixed when JAX starts.

spread.py OUTPUT                  four CPU devices
spread.py OUTPUT ADDRESS RANK     one of two processes, with two devices each
"""

import itertools
import pickle
import re
import sys

import jax
import numpy as np
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from expfam_jax import InfeasibleError, families, kernels, maxent, models

ROWS, SPARE = 1100, 3
COLLECTIVE = re.compile(
    r"= (.*?) (all-reduce|all-gather|all-to-all|collective-permute|reduce-scatter)(?:-start)?\("
)


def data(rows=ROWS):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(rows, 3))
    return x, 1.0 * rng.poisson(np.exp(x[:, 0] / 2)), rng.uniform(1, 2, rows)


JOBS = {
    "solve": lambda x, y, w: maxent.solve(x, np.full(3, 0.2), prior=w).weights,
    "fit": lambda x, y, w: families.MultivariateNormal.fit(x, w).covariance_matrix,
    "fit by the solver": lambda x, y, w: families.Gamma.fit(y + 1, w).natural,
    "glm": lambda x, y, w: models.glm("poisson", x, y, weights=w).coefficients,
    "matvec": lambda x, y, w: kernels.matvec(kernels.RBF(), x, w),
    "ridge": lambda x, y, w: models.kernel_ridge(kernels.RBF(), x, y, weights=w, tol=1e-10).predict(
        x
    ),
    "ridge on centres": lambda x, y, w: models.kernel_ridge(
        kernels.RBF(), x, y, weights=w, inducing=np.eye(3)
    ).predict(x),
}


def collectives(job, sharding, rows):
    """The kind and the shape of each collective in the compiled program."""
    shapes = [jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=sharding) for a in data(rows)]
    text = jax.jit(job).lower(*shapes).compile().as_text()
    return sorted(
        (kind, re.findall(r"\[([\d,]*)\]", shape)) for shape, kind in COLLECTIVE.findall(text)
    )


def message(kind, call):
    try:
        call()
    except kind as error:
        return str(error)


def by_rows(kind):
    return NamedSharding(jax.make_mesh((4,), ("rows",), axis_types=(kind,)), PartitionSpec("rows"))


def main(output, address=None, rank=0):
    rank, processes = int(rank), 2 if address else 1
    jax.config.update("jax_enable_x64", True)
    jax.config.update("jax_num_cpu_devices", 4 // processes)
    if address:
        jax.distributed.initialize(
            address,
            2,
            rank,
            coordinator_bind_address=address,
            cluster_detection_method="deactivate",
        )
    sharding = by_rows(AxisType.Auto if address else AxisType.Explicit)

    def spread(array):
        return jax.make_array_from_process_local_data(sharding, np.split(array, processes)[rank])

    # The last rows are padding: copies of a real row, with no weight.
    x, y, w = (np.pad(a[:-SPARE], [(0, SPARE)] + [(0, 0)] * (a.ndim - 1), "edge") for a in data())
    w[-SPARE:] = 0
    found = {}
    for name, job in JOBS.items():
        result = job(*map(spread, (x, y, w)))
        assert result.sharding.mesh == sharding.mesh
        found[name] = [(shard.index, np.asarray(shard.data)) for shard in result.addressable_shards]
    y[ROWS - 9] = np.nan
    found["refusal"] = message(ValueError, lambda: models.glm("poisson", spread(x), spread(y)))
    far = np.full(3, 9.0)
    found["conflict"] = message(
        InfeasibleError, lambda: maxent.solve(spread(x), far, prior=spread(w))
    )
    if not address:
        kinds = itertools.cycle([AxisType.Explicit, AxisType.Auto])
        found["collectives"] = {
            name: collectives(job, by_rows(next(kinds)), 40_028) for name, job in JOBS.items()
        }
    with open(output, "wb") as file:
        pickle.dump(found, file)


if __name__ == "__main__":
    main(*sys.argv[1:])
