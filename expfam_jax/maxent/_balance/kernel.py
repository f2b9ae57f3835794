"""A kernel's features as columns, so that balancing them balances every smooth function at once."""

from typing import Any, NamedTuple

import jax
import numpy as np

from expfam_jax import kernels
from expfam_jax._core.compiling import compiled
from expfam_jax._core.devices import in_float64
from expfam_jax._core.memory import require_room
from expfam_jax._rows.sources import as_array
from expfam_jax._tables.tables import Table
from expfam_jax._tables.terms import Term, features_of

SOFTNESS = 0.1
"""A feature's squared standard error, times an arm's rows, over the kernel's diagonal.

The weights then minimise the squared maximum mean discrepancy plus this share of their variance
factor, Σw², to first order.
"""


class KernelColumns(NamedTuple):
    terms: list[Term]
    """Of the covariates."""
    centre: np.ndarray
    scale: np.ndarray
    features: Any

    @classmethod
    def fit(
        cls, table: Table, terms: list[Term], kernel: Any, rank: int, key: Any
    ) -> "KernelColumns":
        source = features_of(table, terms)
        require_room(
            "The kernel's points", source.shape, float, "Merge some levels.", copies=3, host=True
        )
        points = as_array(source)
        # Two rows are then as far apart in a number, on average, as in two levels of a factor.
        numeric = np.concatenate([[t.factor is None] * max(len(t.levels), 1) for t in terms])
        centre, spread = points.mean(axis=0), points.std(axis=0)
        scale = np.where(numeric & (spread > 0), spread, 1)
        with in_float64():
            kernel = kernels.RBF(len(terms) ** 0.5) if kernel is True else kernel
            key = _default_key() if key is None else key
            features = kernels.nystrom(kernel, (points - centre) / scale, key, rank=rank)
        return cls(terms, centre, scale, jax.tree.map(np.asarray, features))

    def of(self, table: Table) -> dict[str, np.ndarray]:
        points = (as_array(features_of(table, self.terms)) - self.centre) / self.scale
        with in_float64():
            values = np.array(np.asarray(self.features.transform(points)).T)
        return {f"kernel feature {j}": column for j, column in enumerate(values)}


_default_key = compiled(lambda: jax.random.key(0))
