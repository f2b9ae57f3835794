"""A random graph with independent edges, as `network` returns it."""

from typing import Any

import jax
import numpy as np

from expfam_jax._core.arrays import as_numbers
from expfam_jax._core.errors import Status
from expfam_jax._core.labels import Labels, columns_of, rows_of
from expfam_jax._core.memory import require_room
from expfam_jax._core.outcome import Outcome
from expfam_jax._core.pytree import Pytree, static
from expfam_jax._tables.tables import require_one_order
from expfam_jax.families._base import require_key
from expfam_jax.maxent._network import draws, pairs
from expfam_jax.maxent._network.nodes import classes_of, positions
from expfam_jax.maxent._network.pairs import Pairs, Side


class Network(Pytree, Outcome):
    """The graph of greatest entropy with given expected degrees. Its arrays are NumPy's.

    A node goes by its label if the degrees had labels, and otherwise by its position. Where all
    labels are text, positions work too.

    Attributes:
        kind: "undirected", "directed" or "bipartite".
        edges: "binary", "integer" or "real".
        error: The largest relative gap between an expected degree and its target.
        steps: Those of Newton's method.
        status: A `Status`. Unless it is OK, `error` is NaN and the methods raise an error.
    """

    kind: str = static()
    edges: str = static()
    error: float
    steps: int
    _sides: tuple[Side, Side]
    _classes: tuple[np.ndarray, np.ndarray]
    _labels: tuple[Labels, Labels] = static()  # type: ignore[misc]
    status: Status = Status.OK

    @property
    def shape(self) -> tuple[int, int]:
        """That of the matrix of edges."""
        return len(self._classes[0]), len(self._classes[1])

    def probability(self, i: Any, j: Any) -> np.ndarray:
        """The chance of an edge from i to j. Arrays broadcast, and no node links to itself."""
        return draws.chance(self.edges, self._between(*self._positions(i, j)))[()]

    def mean(self, i: Any, j: Any) -> np.ndarray:
        """The expected weight of that edge, which for binary edges is its chance."""
        found = self._between(*self._positions(i, j))
        if self.edges == "real":
            return (found.free / -found.eta)[()]
        chance = draws.chance(self.edges, found)
        return (chance if self.edges == "binary" else chance / -np.expm1(found.eta))[()]

    def entropy(self) -> float:
        """In nats. Edges that are sure, or surely absent, add nothing."""
        self._require_ok()
        return self._total(pairs.entropy, self._sides)

    def kl(self, other: "Network") -> float:
        """The divergence KL(self ‖ other), from a network of the same kind on the same nodes."""
        if not isinstance(other, Network):
            raise TypeError(f"`other` must be a Network, but it is {type(other).__name__}.")
        self._require_ok()
        other._require_ok()
        ours, theirs = ((each.kind, each.edges, each.shape) for each in (self, other))
        if ours != theirs:
            raise ValueError(f"`other` must be like this network, {ours}, but it is {theirs}.")
        p, q = [], []
        for end in range(2):
            own, their = self._classes[end], other._classes[end]
            their = their[np.argsort(self._order("other", other._labels[end], end))]
            joint, member = classes_of(own, their)
            number = np.arange(len(member)) + end * (self.kind == "bipartite") * self.shape[0]
            shared = {"size": np.bincount(joint), "number": number}
            p.append(self._sides[end].take(own[member])._replace(**shared))
            q.append(other._sides[end].take(their[member])._replace(**shared))
        return self._total(pairs.kl, p, q)

    def log_prob(self, graph: Any) -> float:
        """The log chance of a matrix of edges, dense or sparse; for real weights, its density.

        A graph that cannot occur, such as one that lacks a sure edge, gives −inf.
        """
        i, j, weight = self._edge_list(graph)
        found = self._between(i, j)
        whole = {"binary": weight == 1, "integer": weight == weight.round(), "real": True}
        possible = np.all((found.free | found.sure) & (weight > 0) & whole[self.edges])
        if not possible or found.sure.sum() < pairs.partners(*self._sides)[1].sum():
            return -np.inf
        linear = float(np.sum(found.eta * weight, where=found.free)) * self._share
        return linear - self._total(pairs.log_partition, self._sides)

    def sample(self, key: jax.Array) -> Any:
        """One graph, as a SciPy `csr_array` in the order of the degrees."""
        from scipy import sparse  # late, since it is slow to import

        self._require_ok()
        require_key(key)
        self._require_room()
        rng = np.random.default_rng(np.asarray(jax.random.key_data(key)))
        i, j = np.hstack(list(draws.edge_lists(self.edges, self._sides, self._classes, rng)))
        if self.kind != "bipartite":
            kept = i < j if self.kind == "undirected" else i != j
            i, j = i[kept], j[kept]
        weights = draws.weights(self.edges, self._between(i, j).eta, rng)
        graph = sparse.csr_array((weights, (i, j)), self.shape)
        return graph + graph.T if self.kind == "undirected" else graph

    @property
    def _share(self) -> float:
        """Sums over ordered pairs count an undirected edge twice."""
        return 0.5 if self.kind == "undirected" else 1.0

    def _total(self, terms: Any, *networks: Any, term: int = 0) -> float:
        return float(pairs.over_pairs(terms, self.edges, *networks)[0][term].sum()) * self._share

    def _require_room(self) -> None:
        free, sure = (each.sum() * self._share for each in pairs.partners(*self._sides))
        if self.edges != "real" and free > 2**22:
            free = min(free, self._total(pairs.log_partition, self._sides, term=1))
        require_room(
            "The edges", (int(free + sure),), float, "Use `probability` or `mean`.", 16, host=True
        )

    def _at(self, name: str, nodes: Any, end: int) -> np.ndarray:
        return positions(name, nodes, self._labels[end], self.shape[end])

    def _order(self, name: str, labels: Labels, end: int) -> np.ndarray:
        """Our position for each of another's nodes. Those without labels count from zero."""
        numbers = range(self.shape[end])
        ours, theirs = (numbers if each is None else each for each in (self._labels[end], labels))
        if set(ours) != set(theirs) and tuple(numbers) in (tuple(ours), tuple(theirs)):
            return np.array(numbers)
        return self._at(name, np.fromiter(theirs, object if self._labels[end] else int), end)

    def _positions(self, i: Any, j: Any) -> tuple[np.ndarray, np.ndarray]:
        require_one_order(i=i, j=j)
        i, j = self._at("i", i, 0), self._at("j", j, 1)
        shape = np.broadcast_shapes(i.shape, j.shape)
        require_room("The result", shape, float, "Ask for fewer pairs at a time.", 5, host=True)
        return i, j

    def _between(self, i: np.ndarray, j: np.ndarray) -> Pairs[np.ndarray]:
        """With each node as a class of its own."""
        self._require_ok()
        columns: Any
        rows, columns = (
            side.take(classes[nodes])._replace(size=1, number=nodes)  # type: ignore[arg-type]
            for side, classes, nodes in zip(self._sides, self._classes, (i, j), strict=True)
        )
        return Pairs.of(rows, columns._replace(number=-1) if self.kind == "bipartite" else columns)

    def _edge_list(self, graph: Any) -> tuple[np.ndarray, ...]:
        from scipy import sparse

        matrix = graph if sparse.issparse(graph) else np.asarray(as_numbers("graph", graph))
        if matrix.shape != self.shape:
            raise ValueError(f"`graph` must have shape {self.shape}, but has shape {matrix.shape}.")
        i, j, weight = sparse.find(sparse.csr_array(matrix, dtype=float))
        if not (finite := np.isfinite(weight)).all():
            at = finite.argmin()
            raise ValueError(
                f"`graph` must be finite, but graph[{i[at]}, {j[at]}] is {weight[at]}."
            )
        ends = [i, j]
        for end, labels in enumerate([rows_of(graph), columns_of(graph)]):
            ends[end] = self._order("graph", labels, end)[ends[end]]
        if self.kind == "undirected":
            ordered = sparse.csr_array((weight, tuple(ends)), self.shape)
            if (odd := np.transpose((ordered != ordered.T).nonzero())).size:
                raise ValueError(
                    f"`graph` must be symmetric, but is not at {odd[0].tolist()}. If it lists "
                    "each edge once, pass `graph + graph.T`."
                )
        return *ends, weight
