"""Do the characters of Les Misérables form more triangles than their degrees explain?

Two are linked if they appear in one chapter. The data are Donald Knuth's (The Stanford GraphBase,
1993), as NetworkX ships them. Run `python examples/characters.py [picture.png]`. It needs
matplotlib too.
"""

import sys

import jax
import networkx as nx
import numpy as np
from matplotlib.figure import Figure
from scipy import sparse

from expfam_jax import maxent


def triangles(edges: sparse.csr_array) -> int:
    return int((edges @ edges * edges).sum()) // 6


graph = nx.les_miserables_graph()
model = maxent.network(dict(graph.degree))
observed = triangles(nx.to_scipy_sparse_array(graph, weight=None))
drawn = [triangles(model.sample(key)) for key in jax.random.split(jax.random.key(0), 1000)]
print(f"{observed} triangles, against {np.mean(drawn):.0f} ± {np.std(drawn):.0f} by chance")

names = np.array(sorted(graph, key=graph.degree, reverse=True))
figure = Figure(figsize=(9, 3.8), layout="constrained")
left, right = figure.subplots(1, 2)
image = left.imshow(model.probability(names[:, None], names), cmap="Blues", vmin=0, vmax=1)
left.scatter(*nx.to_numpy_array(graph, names).nonzero(), s=2, color="#d9600b")
left.set(title="Chance of a link, and the real links", xlabel="Characters, by falling degree")
figure.colorbar(image)
right.hist(drawn, 30, color="#1f6fb2", label="1,000 random graphs")
right.axvline(observed, color="#d9600b", label="The novel")
right.set(title="Triangles", yticks=[])
right.legend(loc=(0.5, 0.8))
figure.savefig(sys.argv[1] if len(sys.argv) > 1 else "characters.png", dpi=90)
