"""The degree model against each of NEMtropy's solvers, on degrees with a power-law tail.

An answer counts if it has the expected degrees to 1e-6, relatively. NEMtropy's solvers are called
alone, since its public `solve_tool` spends nearly all its time on a closing check over all pairs.
"""

import warnings
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
from NEMtropy import UndirectedGraph

from benchmarks.race import Race, race
from expfam_jax import maxent

Chances = Callable[[int], np.ndarray]


def races(scale: float) -> Iterator[Race]:
    nodes = int(100_000 * scale)
    tail = 3 * (1 + np.random.default_rng(0).pareto(1.5, nodes))
    degrees, everyone = np.minimum(tail, nodes / 20).round(), np.arange(nodes)

    def ours() -> Chances:
        return partial(maxent.network(degrees).probability, j=everyone)

    def nemtropy(method: str) -> Chances:
        graph = UndirectedGraph(degree_sequence=degrees)
        with warnings.catch_warnings(action="ignore"):
            graph._solve_problem("chung_lu", "cm_exp", method, max_steps=1000)
        return chances_of(graph)

    def chances_of(graph: UndirectedGraph) -> Chances:
        return lambda i: (everyone != i) / (1 + 1 / (graph.x[i] * graph.x))

    def judge(chances: Chances, _: Chances) -> tuple[float, str]:
        some = np.unique(degrees, return_index=True)[1]
        error = max(abs(chances(i).sum() / degrees[i] - 1) for i in some)
        return error, "" if error < 1e-6 else "misses the degrees"

    methods = "newton", "quasinewton", "fixed-point"
    title = f"A network of {nodes:,} nodes with given degrees"
    yield race(
        title,
        {"maxent.network": ours},
        {f"NEMtropy, {method}": partial(nemtropy, method) for method in methods},
        judge,
        target=3,
    )
