"""`network`: minimise A(θ) − θᵀ(degrees), with one multiplier for each class of like nodes."""

from typing import Any

import numpy as np

from expfam_jax._core.counts import as_limits
from expfam_jax._core.errors import ConvergenceError, InfeasibleError, Status
from expfam_jax._core.labels import Labels
from expfam_jax._core.outcome import FAILURES, fail
from expfam_jax._core.progress import ProgressOption, reporting
from expfam_jax._tables.tables import near_match, some
from expfam_jax.maxent._network import boundary
from expfam_jax.maxent._network.dual import Dual
from expfam_jax.maxent._network.nodes import classes_of, read_degrees
from expfam_jax.maxent._network.pairs import EDGES, Side
from expfam_jax.maxent._network.result import Network

_MOST_CLASSES = 50_000


def network(
    degrees: Any,
    *,
    in_degrees: Any = None,
    other_side: Any = None,
    edges: str = "binary",
    tolerance: float = 1e-9,
    max_steps: int = 200,
    progress: ProgressOption = False,
    throw: bool = True,
) -> Network:
    """The random graph of greatest entropy with these expected degrees, in float64.

    Args:
        degrees: One for each node, as an array, a Series or a dict. They need not be whole.
        in_degrees: Makes the graph directed. `degrees` then counts the edges that leave a node.
        other_side: Makes the graph bipartite: the degrees of a second set of nodes, which the
            edges join to the first.
        edges: "binary", or for edges with weights "integer" or "real". With weights, a degree is
            a node's strength: the sum of the weights of its edges.
        tolerance: On the relative gap between each expected degree and its target.
        max_steps: Of the solver.
        progress: Report each step on stderr, or to a function of the step's number and error.
        throw: If False, a failure gives a result that is not `ok`, with NaN figures, and no error.

    Raises:
        InfeasibleError: No graph has these degrees, even on average. The message names the nodes.
        ConvergenceError: The solver stopped short of the tolerance.
    """
    tolerance, max_steps = as_limits(tolerance, max_steps)
    if not isinstance(edges, str) or edges not in EDGES:
        raise ValueError(f"`edges` cannot be {edges!r}. {near_match(edges, EDGES)}")
    if in_degrees is not None and other_side is not None:
        raise ValueError("Pass `in_degrees` or `other_side`, not both.")
    out, labels = read_degrees("degrees", degrees)
    if other_side is not None:
        kind, (into, others) = "bipartite", read_degrees("other_side", other_side)
        classes, members = zip(classes_of(out), classes_of(into), strict=True)
    else:
        kind, into = "undirected", out
        if in_degrees is not None:
            numbered = tuple(range(len(out))) if hasattr(degrees, "keys") else None
            kind, (into, named) = (
                "directed",
                read_degrees("in_degrees", in_degrees, labels or numbered),
            )
            if len(into) != len(out):
                raise ValueError(
                    f"`in_degrees` has {len(into):,} nodes, but `degrees` has {len(out):,}. For "
                    "two sets of nodes, use `other_side`."
                )
            labels = labels or (None if numbered else named)
        found = classes_of(out) if in_degrees is None else classes_of(out, into)
        (classes, members), others = zip(found, found, strict=True), labels
    if (count := max(map(len, members))) > _MOST_CLASSES:
        raise ValueError(
            f"There are {count:,} distinct degrees, and the limit is {_MOST_CLASSES:,}, since the "
            "time grows with their square. Round them to fewer digits."
        )

    try:
        into = _same_total(
            "other_side" if kind == "bipartite" else "in_degrees", into, out, tolerance
        )
        targets = out[members[0]], into[members[1]]
        sizes = np.bincount(classes[0]).astype(float), np.bincount(classes[1]).astype(float)
        ranks = (boundary.binary if edges == "binary" else boundary.weighted)(
            sizes,
            *targets,
            same_nodes=kind != "bipartite",
            refuse=_refusal(out, classes[0], labels, edges),
        )
        if kind == "undirected":
            ranks = (ranks[0] + ranks[1],) * 2
        firsts = 0, len(sizes[0]) * (kind == "bipartite")
        rows, columns = (
            Side(size, first + np.arange(len(size)), rank, 0 * size)
            for size, first, rank in zip(sizes, firsts, ranks, strict=True)
        )
        with reporting(progress) as on_step:
            dual = Dual(edges, (rows, columns), targets, symmetric=kind == "undirected")
            sides, error, steps = dual.solve(tolerance, max_steps, on_step)
        if not error <= tolerance:
            status = Status.MAX_STEPS if steps >= max_steps else Status.STALLED
            raise ConvergenceError(
                f"After {steps} steps, an expected degree is still off by {error:.1e} of its "
                "target. Raise `max_steps` or `tolerance`.",
                status=status,
                steps=steps,
            )
    except FAILURES as failure:
        fail(failure, throw)
        nodes = {"_sides": None, "_classes": classes, "_labels": (labels, others)}
        return Network._failed(failure, kind=kind, edges=edges, error=np.nan, **nodes)
    return Network(kind, edges, error, steps, sides, classes, (labels, others))


def _same_total(name: str, into: np.ndarray, out: np.ndarray, tolerance: float) -> np.ndarray:
    """Take out what rounding has made of the difference."""
    sent, received = out.sum(), into.sum()
    if abs(sent - received) > tolerance / 10 * sent:
        raise InfeasibleError(
            f"Every edge has two ends, so `degrees` and `{name}` must have one sum, but theirs are "
            f"{sent:.12g} and {received:.12g}. If that is rounding, rescale either."
        )
    return into if abs(sent - received) <= 2e-15 * sent else into * (sent / received)


def _refusal(out: np.ndarray, classes: np.ndarray, labels: Labels, edges: str) -> boundary.Refusal:
    def refuse(marked: np.ndarray, most: float) -> InfeasibleError:
        nodes = np.flatnonzero(marked[classes])
        names = nodes.tolist() if labels is None else [labels[i] for i in nodes]
        return InfeasibleError(
            f"No graph has these degrees. Those of the node{'s' * (len(names) > 1)} {some(names)} "
            f"come to {out[nodes].sum():.12g}, but the other nodes leave room for at most "
            f"{most:.12g}. No node links to itself."
            + " If they are sums of weights, set `edges`."
            * (edges == "binary"),
            constraints=names,
        )

    return refuse
